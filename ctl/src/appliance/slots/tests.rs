//! The slots are plain files, and [`Machine::boot`] stands in for GRUB.

use std::process::Command;

use anyhow::anyhow;
use shunt_dataplane::stats::{DriveStats, NamespaceStats, PortStats, Snapshot};
use tempfile::TempDir;

use super::contents::BLOCK;
use super::*;
use crate::config::Settings;

const SLOT_BYTES: usize = 64 << 10;
const SLOT_START: usize = 32 << 10;
const ROOT_BYTES: usize = 20_000;
const TRIAL_1: &str = include_str!("fixtures/trial-1.json");
const NQN: &str = "nqn.2026-12.org.example:db";

fn slot_with(version: &str) -> Vec<u8> {
    let mut slot: Vec<u8> = version.bytes().cycle().take(ROOT_BYTES).collect();
    let sha256 = contents::sha256(&slot[..]).unwrap();
    slot.resize(SLOT_BYTES - BLOCK, 0);
    let manifest =
        json!({"format": 1, "version": version, "built": "now", "bytes": ROOT_BYTES, "sha256": sha256});
    slot.extend(manifest.to_string().bytes());
    slot.resize(SLOT_BYTES, 0);
    slot
}

fn image_with(version: &str) -> Vec<u8> {
    let mut image = vec![0; SLOT_START];
    image[512..520].copy_from_slice(b"EFI PART");
    let entry = &mut image[1024 + 2 * 128..];
    entry[32..40].copy_from_slice(&(SLOT_START as u64 / 512).to_le_bytes());
    entry[40..48].copy_from_slice(&((SLOT_START + SLOT_BYTES) as u64 / 512 - 1).to_le_bytes());
    entry[56..70].copy_from_slice(b"s\0h\0u\0n\0t\0-\0a\0");
    [image, slot_with(version), vec![0; SLOT_BYTES]].concat()
}

struct Machine {
    folder: TempDir,
    slots: Slots,
}

impl Machine {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let layout = Layout { root: folder.path().into() };
        fs::create_dir_all(layout.run("")).unwrap();
        fs::write(layout.run("a"), slot_with("1.0")).unwrap();
        fs::write(layout.run("b"), [0; SLOT_BYTES]).unwrap();
        fs::write(folder.path().join("grubenv"), format!("{:#<1024}", "# GRUB Environment Block\nslot=a\n"))
            .unwrap();
        let slots = Slots { layout, grubenv: Grubenv::File(folder.path().join("grubenv")), running: Slot::A };
        Self { folder, slots }
    }

    fn upgraded() -> Self {
        let mut machine = Self::new();
        machine.upgrade(&image_with("2.0")).unwrap();
        assert!(machine.boot(None));
        machine.slots.conclude(Ok(())).unwrap();
        machine
    }

    fn upgrade(&self, image: &[u8]) -> Result<Outcome> {
        let path = self.folder.path().join("image");
        fs::write(&path, image).unwrap();
        self.slots.upgrade(&path, vec![Service::Ssh])
    }

    fn roll_back(&self) -> Result<Outcome> {
        self.slots.roll_back(|| Ok(Vec::new()))
    }

    fn grub(&mut self, menu: Option<Slot>) {
        let choice = self.choice();
        if choice.trial.is_some() {
            self.slots.grubenv.write(Choice { trial: None, tried: choice.trial, ..choice }).unwrap();
        }
        self.slots.running = menu.or(choice.trial).unwrap_or(choice.good);
    }

    /// Says whether the judge takes it for a trial.
    fn boot(&mut self, menu: Option<Slot>) -> bool {
        self.grub(menu);
        self.slots.review().unwrap()
    }

    fn choice(&self) -> Choice {
        self.slots.grubenv.read().unwrap()
    }

    fn slot(&self, name: &str) -> Vec<u8> {
        fs::read(self.slots.layout.run(name)).unwrap()
    }

    fn notice(&self) -> String {
        crate::sysfs::attribute(self.slots.layout.kept(NOTICE))
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, reason: &str) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(error.contains(reason), "{error}");
}

fn packed(program: &str, image: &[u8]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, image).unwrap();
    let output = Command::new(program).arg("-c").arg(file.path()).output();
    output.unwrap_or_else(|error| panic!("{program}, which `make test` installs: {error}")).stdout
}

#[test]
fn upgrades_take_turns_in_the_slots() {
    let mut machine = Machine::upgraded();
    assert_eq!([machine.slot("a"), machine.slot("b")], ["1.0", "2.0"].map(slot_with));
    assert_eq!(Trial::read(&machine.slots.layout).unwrap().served, [Service::Ssh]);
    assert!(!machine.boot(None));
    assert_eq!((machine.slots.running, machine.notice()), (Slot::B, String::new()));

    machine.upgrade(&image_with("3.0")).unwrap();
    assert_eq!([machine.slot("a"), machine.slot("b")], ["3.0", "2.0"].map(slot_with));
    let block = fs::read_to_string(machine.folder.path().join("grubenv")).unwrap();
    assert_eq!(block.trim_end_matches('#'), "# GRUB Environment Block\nslot=b\ntrial=a\ntried=\n");
    assert_eq!(block.len(), 1024);
}

#[test]
fn a_compressed_image_is_unpacked_and_half_of_one_is_refused() {
    for program in ["xz", "zstd", "gzip"] {
        let (machine, image) = (Machine::new(), packed(program, &image_with("2.0")));
        assert_refused(machine.upgrade(&image[..image.len() / 2]), "nothing was changed");
        machine.upgrade(&image).unwrap();
        assert_eq!(machine.slot("b"), slot_with("2.0"), "{program}");
    }
}

#[test]
fn a_bad_image_changes_nothing() {
    let (machine, good) = (Machine::upgraded(), image_with("3.0"));
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let manifest = |text: &str| with(SLOT_START + SLOT_BYTES - BLOCK, format!("{text}\0").as_bytes());
    let sized = |bytes| {
        manifest(&json!({"format": 1, "version": "", "built": "", "bytes": bytes, "sha256": ""}).to_string())
    };
    for (image, reason) in [
        (Vec::new(), "no appliance image"),
        (with(512, b"MBR"), "no appliance image"),
        (with(1024 + 2 * 128 + 40, &[0xff; 8]), "no appliance image"),
        (with(1024 + 2 * 128 + 40, &[0; 8]), "no appliance image"),
        (good[..SLOT_START + SLOT_BYTES - 1].into(), "cut short"),
        (with(SLOT_START + ROOT_BYTES - 1, b"!"), "does not match its checksum"),
        (manifest(""), "no manifest"),
        (manifest(r#"{"format":2}"#), "has format 2"),
        (manifest(r#"{"format":1}"#), "manifest is damaged"),
        (sized(1), "no file system"),
        (sized(SLOT_BYTES - BLOCK + 1), "a slot of this disk holds 61440"),
    ] {
        assert_refused(machine.upgrade(&image), reason);
        assert_eq!((machine.slot("a"), machine.choice()), (slot_with("1.0"), Choice::settled(Slot::B)));
    }
    assert_refused(machine.slots.upgrade(machine.folder.path(), Vec::new()), "neither a file nor a disk");
}

#[test]
fn a_slot_that_was_not_written_whole_is_empty() {
    let new = slot_with("3.0");
    let manifest = Manifest::parse(&new[SLOT_BYTES - BLOCK..]).unwrap();
    for contents in [&[], &new[..BLOCK], &new[..ROOT_BYTES - 1], &slot_with("4.0")] {
        let machine = Machine::upgraded();
        assert!(machine.slots.spare().unwrap().1.fill(&manifest, contents).is_err());
        assert_eq!(machine.slot("a")[..BLOCK], [0; BLOCK]);
        assert_refused(machine.roll_back(), "nothing to go back to in slot a: it has no manifest");
    }
}

#[test]
fn only_one_works_at_a_time_and_none_during_a_trial() {
    let mut machine = Machine::new();
    let lock = machine.slots.wait_for_lock().unwrap();
    assert_refused(machine.upgrade(&image_with("2.0")), "another upgrade");
    assert_refused(machine.roll_back(), "another upgrade");
    drop(lock);
    machine.upgrade(&image_with("2.0")).unwrap();
    assert!(machine.boot(None));
    assert_refused(machine.upgrade(&image_with("3.0")), "slot b is still on trial");
    assert_refused(machine.roll_back(), "slot b is still on trial");
    assert_eq!(machine.slot("a"), slot_with("1.0"));
}

#[test]
fn a_failed_trial_leaves_its_reason_for_one_boot() {
    for (verdict, reason) in
        [(Some("it did\nnot serve"), "it did\\u000anot serve"), (None, "slot b did not finish booting")]
    {
        let mut machine = Machine::new();
        machine.upgrade(&image_with("2.0")).unwrap();
        machine.grub(None);
        if let Some(verdict) = verdict {
            machine.slots.conclude(Err(anyhow!(verdict))).unwrap();
        }
        assert!(!machine.boot(None));
        assert_eq!(machine.notice(), format!("The upgrade to 2.0 was undone: {reason}."));
        assert_eq!((machine.slots.running, machine.choice()), (Slot::A, Choice::settled(Slot::A)));
        machine.boot(None);
        assert_eq!(machine.notice(), "");
    }
}

#[test]
fn a_trial_that_grub_could_not_begin_is_pointed_out() {
    let mut machine = Machine::new();
    machine.upgrade(&image_with("2.0")).unwrap();
    assert!(!machine.slots.review().unwrap());
    assert_eq!(machine.notice(), "If a reboot does not try slot b, choose it in the boot menu.");
    machine.slots.running = Slot::B;
    assert!(machine.slots.review().unwrap());
    assert_eq!(machine.notice(), "");
}

#[test]
fn a_roll_back_is_a_trial_of_a_sound_slot() {
    assert_refused(Machine::new().roll_back(), "nothing to go back to in slot b");
    let machine = Machine::upgraded();
    for _ in 0..2 {
        assert!(matches!(machine.roll_back(), Ok(Outcome::Try(Slot::A, old)) if old.version == "1.0"));
        assert_eq!(machine.choice(), Choice { trial: Some(Slot::A), ..Choice::settled(Slot::B) });
    }
    let machine = Machine::upgraded();
    fs::write(machine.slots.layout.run("a"), [b"!", &slot_with("1.0")[1..]].concat()).unwrap();
    assert_refused(machine.roll_back(), "does not match its checksum");
}

#[test]
fn a_roll_back_calls_off_an_upgrade_that_has_not_booted() {
    let machine = Machine::new();
    machine.upgrade(&image_with("2.0")).unwrap();
    assert_eq!(
        (machine.roll_back().unwrap(), machine.choice()),
        (Outcome::Stay(Slot::A), Choice::settled(Slot::A))
    );
}

#[test]
fn a_slot_from_the_menu_stays_after_either_command() {
    let mut machine = Machine::upgraded();
    assert!(!machine.boot(Some(Slot::A)));
    assert!(machine.notice().contains("shunt rollback") && machine.choice().good == Slot::B);
    assert_eq!(machine.roll_back().unwrap(), Outcome::Stay(Slot::A));
    assert_eq!((machine.choice(), machine.notice()), (Choice::settled(Slot::A), String::new()));

    machine.boot(Some(Slot::B));
    machine.upgrade(&image_with("3.0")).unwrap();
    assert_eq!(machine.choice(), Choice { trial: Some(Slot::A), ..Choice::settled(Slot::B) });
}

/// What the fixture of a trial says was served.
fn survey() -> Survey {
    let file = format!(
        "state_dir = '/state'\n\
         [[port]]\ntransport = 'xdp'\ninterface = 'eth0'\naddress = '192.0.2.10/24'\n\
         [[port]]\ntransport = 'xdp'\ninterface = 'eth1'\naddress = 'dhcp'\n\
         [[subsystem]]\nnqn = '{NQN}'\n\
         [[subsystem.namespace]]\nbackend = 'nvme'\nserial = 'one'\n\
         [[subsystem.namespace]]\nbackend = 'ram'\nsize = '1MiB'\n"
    );
    let namespace = |nsid, backend: &str| NamespaceStats {
        subsystem: NQN.into(),
        nsid,
        uuid: "0f01fb42-9f7f-4856-b0b3-51e60b8de349".into(),
        backend: backend.into(),
        ..Default::default()
    };
    let port = |address: &str| PortStats { address: address.into(), port: 4420, ..Default::default() };
    let snapshot = Snapshot {
        uptime_ns: judge::STEADY.as_nanos() as u64,
        namespaces: vec![namespace(1, "nvme"), namespace(2, "ram")],
        ports: vec![port("192.0.2.10"), port("198.51.100.7")],
        drives: vec![DriveStats { subsystem: NQN.into(), nsid: 1, ..Default::default() }],
        ..Default::default()
    };
    let config = Settings::parse(Path::new("/shunt.toml"), &file).unwrap().target;
    Survey { snapshot: Some(snapshot), config: Some(config), has_ssh_keys: true, ssh_listens: true }
}

#[test]
fn the_judge_misses_what_served_and_is_still_asked_for() {
    let before = survey().services();
    let after = |change: fn(&mut Snapshot)| {
        let mut now = survey();
        change(now.snapshot.as_mut().unwrap());
        judge::compare(&before, &now)
    };
    after(|now| now.ports[1].address = "198.51.100.8".into()).unwrap();
    after(|now| now.namespaces[1].uuid.clear()).unwrap();
    assert_refused(after(|now| now.namespaces[0].uuid.clear()), "did not serve namespace 1 of nqn");
    assert_refused(after(|now| now.drives[0].failed = true), "did not serve namespace 1 of nqn");
    assert_refused(after(|now| now.ports[0].link_up = Some(false)), "did not serve port 192.0.2.10:4420");
    assert_refused(after(|now| now.ports[1].lease_lost = true), "did not serve port 4420 (DHCP)");
    assert_refused(after(|now| now.uptime_ns = 1), "kept restarting");
    assert_refused(judge::compare(&before, &Survey { ssh_listens: false, ..survey() }), "did not serve SSH");
    assert_refused(judge::compare(&before, &Survey::default()), "port 192.0.2.10:4420, and 1 more");
    judge::compare(&[Service::Unknown], &Survey::default()).unwrap();

    let mut trimmed = Survey { has_ssh_keys: false, ssh_listens: false, ..survey() };
    let (config, snapshot) = (trimmed.config.as_mut().unwrap(), trimmed.snapshot.as_mut().unwrap());
    config.ports.pop();
    snapshot.ports.pop();
    config.subsystems[0].namespaces.pop();
    snapshot.namespaces.pop();
    judge::compare(&before, &trimmed).unwrap();
}

#[test]
fn ssh_is_a_listener_on_port_22() {
    let lines = [
        "0: 00000000:0016 00000000:0000 0A 0",
        "1: 0100007F:0016 0100007F:9C40 01 0",
        "2: 00000000:1144 00000000:0000 0A 0",
    ];
    assert_eq!(lines.map(serving::is_ssh_listener), [true, false, false]);
}

#[test]
fn a_disk_of_the_first_layout_is_still_read() {
    use std::os::unix::fs::FileExt;

    let machine = Machine::new();
    let path = machine.folder.path().join("disk");
    fs::write(&path, include_bytes!("fixtures/partitions-1.bin")).unwrap();
    let (disk, start, end) = (File::options().write(true).open(&path).unwrap(), 49 << 20, 817 << 20);
    disk.set_len(end).unwrap();
    disk.write_all_at(&[b'x'; 9000], start).unwrap();
    disk.write_all_at(include_bytes!("fixtures/manifest-1.json"), end - BLOCK as u64).unwrap();
    let image = Image::open(&path).unwrap();
    image.manifest.check(image.contents().unwrap()).unwrap();

    // No upgrade replaces GRUB, so this is also what must still be written.
    let (path, block) = (machine.folder.path().join("grubenv"), include_str!("fixtures/grubenv-1"));
    let choice = Choice { trial: Some(Slot::B), ..Choice::settled(Slot::A) };
    machine.slots.grubenv.write(choice).unwrap();
    assert_eq!(
        (fs::read_to_string(path).unwrap().as_str(), machine.slots.grubenv.read().unwrap()),
        (block, choice)
    );
}

#[test]
fn a_trial_of_a_later_format_is_refused() {
    let machine = Machine::new();
    let layout = &machine.slots.layout;
    fs::create_dir_all(layout.kept("")).unwrap();
    fs::write(layout.kept(TRIAL), r#"{"format":2}"#).unwrap();
    assert!(format!("{:#}", Trial::read(layout).unwrap_err()).contains("has format 2"));
}

#[test]
fn the_first_formats_are_still_read() {
    let manifest = Manifest::parse(include_bytes!("fixtures/manifest-1.json")).unwrap();
    assert_eq!(manifest.title(), "shunt 0.1.0 (built 2026-12-01T08:00:00Z)");
    manifest.check(&[b'x'; 9000][..]).unwrap();

    let trial =
        Trial { format: 1, cause: Cause::Upgrade, version: "0.2.0".into(), served: survey().services() };
    assert_eq!(serde_json::from_str::<Trial>(TRIAL_1).unwrap(), trial);
    let later: Trial = serde_json::from_str(&TRIAL_1.replace("ssh", "later")).unwrap();
    assert_eq!(later.served.last(), Some(&Service::Unknown));
}
