//! On a made-up root, whose `config` folder stands for the FAT partition.

use std::cell::{Cell, RefCell};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use shunt_dataplane::diagnosis::{NicSurvey, Survey};
use tempfile::TempDir;

use super::system::System;
use super::{Layout, Standing, follow, media, prepare, tuning};
use crate::config::{Management, Settings};
use crate::doctor::HUGEPAGES;
use crate::setup::init::Choices;
use crate::sysfs::{attribute, names_in};

const TRUTH: &str = "etc/shunt/shunt.toml";
const COPY: &str = "config/shunt.toml";
const PORT: &str = "[[port]]\ntransport = \"xdp\"\ninterface = \"eth1\"\naddress = \"192.0.2.10/24\"\n";
const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

struct Fake {
    root: TempDir,
    calls: RefCell<Vec<String>>,
    is_unmountable: Cell<bool>,
}

impl Fake {
    fn new() -> Self {
        let fake = Self {
            root: tempfile::tempdir().unwrap(),
            calls: RefCell::default(),
            is_unmountable: false.into(),
        };
        for file in [
            "run/shunt-appliance/slot",
            "config/other",
            "proc/sys/kernel/hostname",
            "proc/sys/net/ipv4/other",
        ] {
            fake.put(file, "");
        }
        fake
    }

    fn layout(&self) -> Layout {
        Layout::find(self.root.path()).unwrap()
    }

    fn at(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    fn put(&self, file: &str, text: &str) {
        fs::create_dir_all(self.at(file).parent().unwrap()).unwrap();
        fs::write(self.at(file), text).unwrap();
    }

    fn get(&self, file: &str) -> String {
        attribute(self.at(file))
    }

    fn boot(&self) {
        follow::adopt(&self.layout(), self).unwrap();
    }

    /// Returns what was run.
    fn save(&self, text: &str) -> Vec<String> {
        self.put(TRUTH, text);
        follow::mirror(&self.layout(), self).unwrap();
        self.calls.take()
    }

    fn network(&self, name: &str) -> String {
        self.get(&format!("run/systemd/network/{name}"))
    }

    fn plug_nic(&self) {
        for (name, value) in
            [("type", "1"), ("address", "02:00:00:00:00:01"), ("ifindex", "2"), ("device/x", "")]
        {
            self.put(&format!("sys/class/net/eth1/{name}"), value);
        }
        symlink("ice", self.at("sys/class/net/eth1/device/driver")).unwrap();
    }
}

impl System for Fake {
    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.calls.borrow_mut().push(format!("{program} {}", arguments.join(" ")));
        Ok(String::new())
    }

    fn mount_fat(&self, _: &Path, _: &Path, _: bool) -> Result<()> {
        ensure!(!self.is_unmountable.get(), "no FAT");
        Ok(())
    }

    fn unmount(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn bring_up(&self, nic: &str) -> Result<()> {
        self.run("up", &[nic]).map(drop)
    }

    fn confine(&self, thread: i32, cpus: &[usize]) {
        self.calls.borrow_mut().push(format!("{thread} on {cpus:?}"));
    }
}

fn managed() -> String {
    format!(
        "{PORT}[management]\ninterface = \"02-00-00-00-00-0A\"\nvlan = 7\naddress = \"192.0.2.5/24\"\n\
         gateway = \"192.0.2.1\"\ndns = [\"192.0.2.53\"]\nhostname = \"box\"\ntime_server = \"ntp.example\"\n\
         ssh_keys = [\n  \"{KEY} me@there\",\n]\nconsole_shell = false\n"
    )
}

fn parse(text: &str) -> Result<Settings, String> {
    Settings::parse(Path::new("f"), text).map_err(|error| error.to_string())
}

#[test]
fn an_edit_on_either_side_reaches_the_other() {
    let fake = Fake::new();
    fake.put(COPY, "# 1");
    fake.boot();
    assert_eq!(fake.get(TRUTH), "# 1");
    fake.save("# 2");
    assert_eq!(fake.get(COPY), "# 2");
    // The power went before the mirror ran.
    fake.put(TRUTH, "# 3");
    fake.boot();
    assert_eq!([TRUTH, COPY].map(|file| fake.get(file)), ["# 3"; 2]);
    fake.put(COPY, "# 4");
    fake.boot();
    assert_eq!([TRUTH, "etc/shunt/shunt.toml.previous"].map(|file| fake.get(file)), ["# 4", "# 3"]);
    fs::remove_file(fake.at(COPY)).unwrap();
    fake.boot();
    assert_eq!([TRUTH, COPY].map(|file| fake.get(file)), ["# 4"; 2]);
    assert_eq!(fake.get("run/shunt-appliance/complaint"), "");
}

#[test]
fn a_torn_copy_never_passes_for_an_edit() {
    let new = "# new";
    for torn in (0..=new.len()).map(|len| &new[..len]).chain(["# old", "\0\0\0"]) {
        let fake = Fake::new();
        fake.save("# old");
        // A folder in the draft's place stops the mirror halfway.
        fake.put("config/shunt.new/x", "");
        fake.save(new);
        fs::remove_dir_all(fake.at("config/shunt.new")).unwrap();
        fake.put(COPY, torn);
        fake.boot();
        assert_eq!([TRUTH, COPY].map(|file| fake.get(file)), [new; 2], "{torn:?}");
        fake.put(COPY, "# edit");
        fake.boot();
        assert_eq!(fake.get(TRUTH), "# edit");
    }
}

#[test]
fn an_edit_that_was_not_taken_is_set_aside_and_a_bad_partition_stops_nothing() {
    let fake = Fake::new();
    fake.save("# old");
    fake.put(COPY, "# edit");
    fake.put(TRUTH, &managed());
    fake.is_unmountable.set(true);
    fake.boot();
    assert_eq!(
        [fake.get("run/shunt-appliance/complaint"), fake.get("proc/sys/kernel/hostname")],
        ["no FAT", "box"]
    );
    fake.is_unmountable.set(false);
    fake.save("# new");
    assert_eq!([COPY, "config/unused.toml"].map(|file| fake.get(file)), ["# new", "# edit"]);
}

#[test]
fn management_becomes_files_and_is_taken_up_live() {
    let fake = Fake::new();
    let told = fake.save(&managed());
    let restart_time = "systemctl --no-block try-restart systemd-timesyncd.service";
    assert_eq!(told, ["networkctl reload", restart_time, "systemctl --no-block start ssh.service"]);
    let trunk = fake.network("10-shunt-trunk.network");
    assert!(
        trunk.contains("\nMACAddress=02:00:00:00:00:0a\n") && trunk.ends_with("\nVLAN=mgmt.7"),
        "{trunk}"
    );
    let own = "[Match]\nName=mgmt.7\n[Network]\nAddress=192.0.2.5/24\nGateway=192.0.2.1\nDNS=192.0.2.53\n";
    assert!(fake.network("10-shunt-management.network").starts_with(own));
    assert!(!fake.network("30-shunt-others.network").contains("DHCP"));
    assert_eq!(fake.get("run/shunt-appliance/authorized_keys"), KEY);
    assert_eq!(fake.get("run/systemd/timesyncd.conf.d/shunt.conf"), "[Time]\nNTP=ntp.example");
    assert_eq!(fake.get("proc/sys/net/ipv4/ip_nonlocal_bind"), "1");
    assert_eq!(fake.save(&(managed() + "# no change\n")), [""; 0]);

    assert_eq!(fake.save(PORT), ["networkctl reload", restart_time, "systemctl --no-block stop ssh.service"]);
    assert_eq!(
        names_in(fake.at("run/systemd/network")),
        ["20-shunt-port-eth1.network", "30-shunt-others.network"]
    );
    assert!(!fake.network("20-shunt-port-eth1.network").contains("DHCP"));
    assert!(fake.network("30-shunt-others.network").contains("\nDHCP=ipv4\n"));
    assert!(!fake.layout().run("ssh").exists() && !fake.layout().run("authorized_keys").exists());
}

#[test]
fn management_outlasts_any_typo() {
    let (fake, text) = (Fake::new(), managed());
    let good = parse(&text).unwrap().management.unwrap();
    let in_force = || Standing::read(&fake.layout()).management;
    assert_eq!(Management::read_alone(Path::new("f"), good.text().as_bytes()).unwrap().as_ref(), Some(&good));
    for spoilt in [format!("not toml\n{text}[[port]\n\""), text.replace("xdp", "xpd")] {
        fake.put(TRUTH, &spoilt);
        assert_eq!(in_force(), good, "{spoilt}");
    }
    // With no earlier one to go by.
    fake.put(TRUTH, &text.replace("vlan", "vlam"));
    assert!(!in_force().has_shell());

    fake.save(&text);
    let typos = [
        ("[management]", "[managment]"),
        ("[management]", "[management"),
        ("[management]\n", ""),
        ("console_shell", "consol_shell"),
        ("console_shell", "[[port]]\nconsole_shell"),
        ("false", "flase"),
        ("5/24", "5"),
        (&text, ""),
    ];
    for (old, new) in typos {
        fake.save(&text.replace(old, new));
        assert_eq!(in_force(), good, "{new}");
    }
    fake.save(&text.replace("false", "true").replace("xdp", "xpd"));
    assert!(in_force().has_shell());
}

#[test]
fn no_value_can_add_a_line_or_a_pattern() {
    let key_and_more = format!("[\"{KEY} a\\n{KEY}\"]");
    let with_options = format!("['command=\"id\" {KEY}']");
    let cases = [
        ("interface", "'eth*'"),
        ("interface", "'eth0\\'"),
        ("interface", "\"a\\nDHCP=yes\""),
        ("hostname", "\"a\\nb\""),
        ("time_server", "\"a\\nNTP=b\""),
        ("time_server", "'a b'"),
        ("dns", "[\"192.0.2.1\\nx\"]"),
        ("ssh_keys", &key_and_more),
        ("ssh_keys", &with_options),
        ("ssh_keys", "['ssh-ed25519 AAAAC3NzaC1lZDI1NTE5']"),
        ("ssh_keys", "['-----BEGIN OPENSSH PRIVATE KEY----- hidden']"),
        ("address", "'192.0.2.5/24'"),
        ("address", "'192.0.2.10/24'\ninterface = 'eth0'"),
        ("vlan", "7"),
        ("gateway", "'192.0.2.1'"),
    ];
    for (key, value) in cases {
        let error = parse(&format!("{PORT}[management]\n{key} = {value}")).unwrap_err();
        assert!(error.starts_with(&format!("f:6: {key}: ")) && !error.contains("hidden"), "{error}");
    }
}

#[test]
fn init_names_the_nic_by_mac_and_keeps_ssh_reachable() {
    let fake = Fake::new();
    fake.plug_nic();
    fake.save(&format!("[management]\nssh_keys = ['{KEY}']"));
    let choices = Choices { address: "dhcp".into(), ..Choices::default() };
    let text = choices.draft(fake.root.path(), &fake.at(TRUTH)).unwrap().text;
    assert!(text.contains("\ninterface = \"02:00:00:00:00:01\"\n"), "{text}");
    assert!(
        text.ends_with(&format!("[management]\ninterface = \"02:00:00:00:00:01\"\nssh_keys = [\"{KEY}\"]\n")),
        "{text}"
    );
}

#[test]
fn prepare_waits_for_what_is_named_and_refuses_the_boot_disk() {
    let fake = Fake::new();
    let config = |namespace: &str| {
        let text =
            format!("{PORT}[[subsystem]]\nnqn = 'nqn.2026-12.a:b'\n[[subsystem.namespace]]\n{namespace}");
        parse(&text).unwrap().target
    };
    let (drive, device) = (config("backend = 'nvme'\nserial = 'S1'"), "sys/bus/pci/devices/0000:01:00.0");
    fake.plug_nic();
    fake.put("run/udev/data/n2", "");
    fake.put(&format!("{device}/class"), "0x010802");
    fake.put(&format!("{device}/nvme/nvme0/serial"), "S1");
    assert!(!prepare::has_devices(fake.root.path(), &drive));
    fake.put(&format!("{device}/nvme/nvme0/nvme0n1/size"), "8");
    assert!(prepare::has_devices(fake.root.path(), &drive));
    assert!(media::refuse_unfit(&fake.layout(), &drive).is_ok());

    for (name, node) in [("disk", "dev/nvme0n1"), ("b", "dev/nvme0n1p4")] {
        fake.put(node, "");
        symlink(fake.at(node), fake.layout().run(name)).unwrap();
    }
    for config in [drive, config("backend = 'file'\npath = '/dev/nvme0n1p4'")] {
        let error = media::refuse_unfit(&fake.layout(), &config).unwrap_err().to_string();
        assert!(error.contains("holds the appliance itself"), "{error}");
    }

    symlink("/dev/shm", fake.at("tmp")).unwrap();
    let file =
        |path| media::refuse_unfit(&fake.layout(), &config(&format!("backend = 'file'\npath = '{path}'")));
    assert!(file("/tmp/new/disk.img").unwrap_err().to_string().contains("is in memory"));
    file("/dev/md0").unwrap();
}

#[test]
fn neither_a_key_file_nor_the_state_may_be_in_memory() {
    let fake = Fake::new();
    // Unlike any folder that a test may write to, /proc is never a tmpfs or an overlay.
    for (name, place) in [("tmp", "/dev/shm"), ("data", "/proc")] {
        symlink(place, fake.at(name)).unwrap();
    }
    let judge = |state: &str, key: &str| {
        let host = format!("[[subsystem.host]]\nnqn = 'nqn.2026-12.a:host'\ndhchap_key_file = '{key}'");
        let text = format!("state_dir = '{state}'\n{PORT}[[subsystem]]\nnqn = 'nqn.2026-12.a:b'\n{host}");
        media::refuse_fleeting(&fake.layout(), &Settings::outline(&fake.at(TRUTH), &text).unwrap())
    };
    judge("/data/state", "/data/host.key").unwrap();
    for (state, key, culprit) in
        [("/data/state", "/tmp/host.key", "/tmp/host.key"), ("/tmp/state", "/data/host.key", "/tmp/state")]
    {
        let error = judge(state, key).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{culprit} is in memory")), "{error}");
    }
}

#[test]
fn the_cores_get_their_cpus_and_the_hugepages_that_fit() {
    let fake = Fake::new();
    let nics = vec![NicSurvey { name: "eth1".into(), ..NicSurvey::default() }];
    let survey = Survey { cpus: (1..33).collect(), nics, frame_bytes: 200 << 20, ..Survey::default() };
    let files = [
        "sys/devices/virtual/workqueue/cpumask",
        "proc/irq/8/smp_affinity_list",
        "proc/irq/9/smp_affinity_list",
    ];
    let others =
        ["sys/class/net/eth1/device/msi_irqs/9", "proc/1/cmdline", "proc/1/task/1/x", "proc/2/task/2/x"];
    files.iter().chain(&others).for_each(|file| fake.put(file, "as it was"));
    fake.put("sys/devices/system/cpu/online", "0-33");
    tuning::isolate(fake.root.path(), &fake, &survey);
    assert_eq!(files.map(|file| fake.get(file)), ["2,1", "0,33", "as it was"]);
    assert_eq!(fake.calls.take(), ["1 on [0, 33]"]);

    // It has a ram namespace of 256 MiB.
    let config = crate::config::defaults::target();
    for (free_mib, pages) in [(4096, "292"), (700, "164"), (400, "0")] {
        fake.put(HUGEPAGES, "0");
        fake.put("proc/meminfo", &format!("MemAvailable: {} kB", free_mib << 10));
        tuning::reserve_hugepages(fake.root.path(), &config, &survey);
        assert_eq!(fake.get(HUGEPAGES), pages);
    }
}
