//! On a made-up sysfs, with a kernel that binds and unbinds as Linux does.

use std::cell::Cell;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::Parser;
use shunt_dataplane::config::{BackendConfig, Drive, Interface};
use tempfile::TempDir;

use super::Machine;
use super::moves::{self, Kernel};
use crate::config::Settings;
use crate::setup::init::Init;
use crate::sysfs::attribute;

const A: &str = "0000:01:00.0";
const B: &str = "0000:02:00.0";

struct Fake {
    root: TempDir,
    vfio_refuses: Cell<bool>,
}

impl Fake {
    /// Drive A is nvme1 with the serial S1, and B is nvme2 with S2. Each has its own group.
    fn new() -> Self {
        let fake = Self { root: tempfile::tempdir().unwrap(), vfio_refuses: Cell::new(false) };
        fake.put("sys/bus/pci/drivers/nvme/unbind", "");
        fake.put("run/other", "");
        for (address, group) in [(A, 1), (B, 2)] {
            fake.plug(address, "0x010802", group);
            fake.bind(address, "nvme");
        }
        fake
    }

    fn at(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn put(&self, path: &str, text: &str) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), format!("{text}\n")).unwrap();
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        let _ = fs::remove_file(self.at(path));
        symlink(target, self.at(path)).unwrap();
    }

    fn plug(&self, address: &str, class: &str, group: u32) {
        let group = format!("sys/kernel/iommu_groups/{group}");
        self.put(&format!("sys/bus/pci/devices/{address}/class"), class);
        self.put(&format!("{group}/devices/{address}"), "");
        self.link(&format!("sys/bus/pci/devices/{address}/iommu_group"), self.at(&group));
    }

    fn bind(&self, address: &str, driver: &str) {
        let (device, n) = (format!("sys/bus/pci/devices/{address}"), &address[6..7]);
        self.link(&format!("{device}/driver"), self.at(&format!("sys/bus/pci/drivers/{driver}")));
        if driver == "nvme" {
            self.put(&format!("{device}/nvme/nvme{n}/serial"), &format!("S{n}      "));
            self.put(&format!("{device}/nvme/nvme{n}/model"), "Fast Drive");
            self.put(&format!("{device}/nvme/nvme{n}/nvme{n}c{n}n1/hidden"), "1");
            for (name, value) in [("size", "2048"), ("nsid", "1"), ("dev", &format!("259:{n}"))] {
                self.put(&format!("sys/block/nvme{n}n1/{name}"), value);
            }
            self.put(&format!("dev/nvme{n}n1"), "");
            fs::write(self.at(&format!("dev/nvme{n}n1")), [0; 4096]).unwrap();
        }
    }

    fn machine(&self) -> Machine {
        Machine::under(self.root.path())
    }

    fn drivers(&self) -> [String; 2] {
        [A, B].map(|address| self.machine().driver(address).unwrap_or_default())
    }

    fn attach(&self, names: &str) -> Result<Vec<String>, String> {
        let names: Vec<_> = names.split(' ').map(String::from).collect();
        moves::attach(&self.machine(), self, &names).map_err(|error| format!("{error:#}"))
    }

    fn detach(&self, name: &str) -> Result<Vec<String>, String> {
        moves::detach(&self.machine(), self, &[name.into()]).map_err(|error| format!("{error:#}"))
    }

    #[track_caller]
    fn assert_refused(&self, names: &str, cause: &str) {
        let message = self.attach(names).unwrap_err();
        assert!(message.contains(cause), "{message}");
        assert_eq!(self.drivers(), ["nvme", "nvme"]);
    }
}

impl Kernel for Fake {
    fn write(&self, path: &Path, value: &str) -> io::Result<()> {
        let device = self.machine().device(value);
        match path.file_name().unwrap().to_str().unwrap() {
            "unbind" => {
                let _ = fs::remove_dir_all(device.join("nvme"));
                return fs::remove_file(device.join("driver"));
            }
            "drivers_probe" => match attribute(device.join("driver_override")).as_str() {
                "" => self.bind(value, "nvme"),
                _ if self.vfio_refuses.get() => {}
                driver => self.bind(value, driver),
            },
            _ => return fs::write(path, value),
        }
        Ok(())
    }

    fn load(&self, module: &str) {
        self.put(&format!("sys/bus/pci/drivers/{module}/unbind"), "");
    }
}

#[test]
fn a_drive_goes_and_comes_back_by_any_name_and_the_other_stays() {
    let fake = Fake::new();
    for name in ["S1", "1:00.0", "/dev/nvme1n1", "nvme1"] {
        fake.attach(name).unwrap();
        fake.attach("S1").unwrap();
        assert_eq!(fake.drivers(), ["vfio-pci", "nvme"]);
        let drive = &fake.machine().drives()[0];
        assert_eq!((drive.serial.as_deref(), drive.size_bytes), (Some("S1"), Some(1 << 20)));
        fake.detach("S1").and_then(|_| fake.detach("S1")).unwrap();
        assert_eq!(fake.drivers(), ["nvme", "nvme"]);
    }
    fake.assert_refused("S9", "no NVMe drive is known as");
}

#[test]
fn a_drive_in_use_is_refused_and_so_are_those_named_with_it() {
    let mounts = "proc/self/mountinfo";
    for (path, text, cause) in [
        (mounts, "30 1 259:2 / / rw - ext4 /dev/root rw", "nvme2n1 is mounted on /"),
        (mounts, "30 1 0:40 / /srv rw shared:1 - btrfs /dev/nvme2n1p1 rw", "nvme2n1p1 is mounted on /srv"),
        ("proc/swaps", "Filename Type\n/dev/nvme2n1p1 partition", "nvme2n1p1 is swap"),
        ("sys/block/nvme2n1/nvme2n1p1/holders/md0", "", "nvme2n1p1 is part of md0"),
    ] {
        let fake = Fake::new();
        fake.put("sys/block/nvme2n1/nvme2n1p1/dev", "259:9");
        fake.put(path, text);
        fake.assert_refused("S1 S2", cause);
    }
    for node in ["/dev/nvme2n1", "/dev/nvme2", "/dev/ng2n1"] {
        let fake = Fake::new();
        fake.put("proc/77/comm", "fio");
        fake.link("proc/77/fd/3", node);
        fake.assert_refused("S2", &format!("process 77 (fio) has {node} open"));
    }
}

#[test]
fn a_group_moves_whole_or_not_at_all() {
    let fake = Fake::new();
    fake.plug("0000:00:01.0", "0x060400", 1);
    fake.bind("0000:00:01.0", "pcieport");
    fake.plug(B, "0x010802", 1);
    fake.assert_refused("S1", "an idle drive: name both");
    fake.put("proc/swaps", "/dev/nvme2n1 partition");
    fake.assert_refused("S1", "which is in use (nvme2n1 is swap)");
    fake.put("proc/swaps", "");
    fake.plug("0000:03:00.0", "0x020000", 1);
    fake.bind("0000:03:00.0", "ice");
    fake.assert_refused("S1 S2", "the kernel's ice driver");
    fake.bind("0000:03:00.0", "pci-stub");
    fake.attach("S1 S2").unwrap();
    assert_eq!(fake.drivers(), ["vfio-pci", "vfio-pci"]);
}

#[test]
fn a_drive_that_vfio_cannot_have_stays_the_kernels() {
    let fake = Fake::new();
    fake.vfio_refuses.set(true);
    fake.assert_refused("S1", "it is now with nvme");
    fs::remove_file(fake.machine().device(B).join("iommu_group")).unwrap();
    fake.assert_refused("S2", "behind no IOMMU");
}

#[test]
fn a_served_drive_is_not_detached() {
    let fake = Fake::new();
    fake.attach("S1").unwrap();
    fake.put("proc/9/comm", "shunt");
    fake.link("proc/9/fd/5", "/dev/vfio/1");
    assert!(fake.detach("S1").unwrap_err().contains("process 9 (shunt)"));
    assert_eq!(fake.drivers()[0], "vfio-pci");
}

#[test]
fn only_a_drive_that_is_seen_to_be_blank_has_no_owner() {
    let fake = Fake::new();
    let sign = || fake.machine().sign_of_owner(&fake.machine().drives()[0]);
    let len = 8 << 20;
    // Where ext4, btrfs, ZFS and md's older formats have their marks.
    for (erased, mark) in [(0, 1080), (0xff, 65600), (0, 128 << 10), (0, len - 8192)] {
        let mut bytes = vec![erased; len];
        fs::write(fake.at("dev/nvme1n1"), &bytes).unwrap();
        assert_eq!(sign(), None);
        bytes[mark] = 0x53;
        fs::write(fake.at("dev/nvme1n1"), &bytes).unwrap();
        assert_eq!(sign().unwrap(), "nvme1n1 has data on it");
    }
    fs::remove_file(fake.at("dev/nvme1n1")).unwrap();
    assert!(sign().unwrap().contains("cannot be read"));
    fake.bind(A, "vfio-pci");
    fs::remove_dir_all(fake.machine().device(A).join("nvme")).unwrap();
    assert!(sign().unwrap().contains("cannot be seen"));
}

#[test]
fn only_a_drive_that_is_not_serving_is_replaced_and_only_by_another() {
    use shunt_dataplane::stats::{DriveCondition, DriveState, DriveStats};
    let fake = Fake::new();
    let head =
        "[[port]]\ntransport = \"kernel\"\naddress = \"::1\"\n[[subsystem]]\nnqn = \"nqn.2026-12.a:b\"";
    let choose = |key: &str, serial: &str, state, old, new| {
        let text = format!("{head}\n[[subsystem.namespace]]\nbackend = \"nvme\"\n{key}\n");
        let config = Settings::parse(&fake.at("shunt.toml"), &text).unwrap().target;
        let (subsystem, condition) =
            ("nqn.2026-12.a:b".into(), DriveCondition { state, ..Default::default() });
        let own = DriveStats { subsystem, nsid: 1, serial: serial.into(), condition, ..Default::default() };
        let other = DriveStats {
            nsid: 2,
            serial: if serial == "SWAPPED" { "S1" } else { "S9" }.into(),
            ..own.clone()
        };
        let served = [own, other];
        let chosen = super::replace::choose(&fake.machine(), &config, &served, old, new);
        chosen.map(|(_, _, drive)| drive).map_err(|error| error.to_string())
    };
    let (slot, named) = ("pci = \"1:00.0\"", "serial = \"S0\"");
    assert_eq!(choose(slot, "S0", DriveState::Refused, "S0", None), Ok(Drive::Pci(A.parse().unwrap())));
    assert_eq!(choose(slot, "S0", DriveState::Failed, A, Some("S2")), Ok(Drive::Pci(B.parse().unwrap())));
    assert_eq!(
        choose(named, "S0", DriveState::Failed, "S0", Some("nvme2n1")),
        Ok(Drive::Serial("S2".into()))
    );
    for (refusal, cause) in [
        (choose(slot, "S0", DriveState::Serving, A, Some("S2")), "is serving"),
        (choose(slot, "S1", DriveState::Failed, A, None), "is the drive that hosts know"),
        (choose(slot, "SWAPPED", DriveState::Refused, A, None), "holds namespace 2"),
        (choose(named, "S0", DriveState::Failed, "S0", None), "name the new drive too"),
        (choose(named, "S0", DriveState::Failed, "S7", None), "no namespace is on"),
        (choose("pci = \"7:00.0\"", "S0", DriveState::Failed, "S0", None), "is empty"),
    ] {
        assert!(refusal.as_ref().unwrap_err().contains(cause), "{refusal:?}");
    }
    fake.bind(A, "vfio-pci");
    fs::remove_dir_all(fake.machine().device(A).join("nvme")).unwrap();
    assert!(choose(slot, "S0", DriveState::Refused, A, None).unwrap_err().contains("may hold namespace 2"));
}

#[test]
fn a_files_drive_that_is_missing_or_that_another_tool_has_bound_does_not_stop_the_rest() {
    let fake = Fake::new();
    let entry = |serial| format!("[[subsystem.namespace]]\nbackend = \"nvme\"\nserial = \"{serial}\"\n");
    let head =
        "[[port]]\ntransport = \"kernel\"\naddress = \"::1\"\n[[subsystem]]\nnqn = \"nqn.2026-12.a:b\"";
    fake.put("shunt.toml", &format!("{head}\n{}{}", entry("S1"), entry("S2")));
    let attach = || super::attach_configured(&fake.machine(), &fake, &fake.at("shunt.toml"));
    fs::remove_dir_all(fake.machine().device(A).join("nvme")).unwrap();
    assert_eq!(attach().unwrap()[0], "drive S1 is missing");
    assert_eq!(fake.drivers(), ["nvme", "vfio-pci"]);
    fake.bind(A, "vfio-pci");
    attach().unwrap();
    assert_eq!(fake.drivers(), ["vfio-pci", "vfio-pci"]);
}

#[test]
fn init_takes_the_fastest_nic_and_the_idle_drives_by_serial() {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        init: Init,
    }
    let fake = Fake::new();
    fake.put("proc/swaps", "/dev/nvme1n1 partition");
    fake.put(&format!("sys/bus/pci/devices/{B}/nvme/nvme2/model"), "Odd\n[[port]]");
    for (name, speed, carrier) in [("eth0", "1000", "1"), ("eth1", "25000", "1"), ("eth2", "100000", "0")] {
        for (key, value) in [("type", "1"), ("speed", speed), ("carrier", carrier)] {
            fake.put(&format!("sys/class/net/{name}/{key}"), value);
        }
        fake.link(&format!("sys/class/net/{name}/device/driver"), "ice");
    }
    let file = fake.at("etc/shunt/shunt.toml");
    let line =
        ["init", "--address", "192.0.2.10/24", "--host", "nqn.2026-12.a:host", "-c", file.to_str().unwrap()];
    let init = Line::parse_from(line).init;
    init.run(fake.root.path()).unwrap();

    let Settings { target, warnings, text, .. } = Settings::load(Some(&file)).unwrap();
    assert!(warnings.is_empty() && text.contains("left out, as nvme1n1 is swap"), "{text}");
    let interfaces: Vec<_> = target.ports.iter().map(|port| port.xdp().unwrap().interface.clone()).collect();
    assert_eq!(interfaces, [Interface::Name("eth1".into())]);
    let [namespace] = &target.subsystems[0].namespaces[..] else { panic!("{text}") };
    assert_eq!(
        namespace.backend,
        BackendConfig::Nvme { drive: Drive::Serial("S2".into()), sgl: true, nsid: None }
    );
    assert!(namespace.uuid.is_some());

    assert!(init.run(fake.root.path()).err().unwrap().to_string().contains("exists"));
    assert_eq!(fs::read_to_string(&file).unwrap(), text);

    fs::remove_file(&file).and_then(|()| fs::remove_dir_all(fake.at("sys/class/net"))).unwrap();
    assert!(init.run(fake.root.path()).unwrap().warnings[0].contains("no NIC is free"));
}
