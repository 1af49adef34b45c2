//! Volumes on a whole target, with the strict drive.

use std::sync::Arc;

use shunt_fabric::host::{Failure, Op, Options};
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_spec::Status;

use super::GRAIN;
use crate::config::{BackendConfig, Config, Drive, NamespaceConfig};
use crate::sim::{self, Addressing, Halted, Pace, Setup, SimConfig, SimDrive, SimHost, Storage, World};
use crate::stats::DriveState;
use crate::volumes::{Listing, Order};

const G: usize = GRAIN as usize;

fn new_drive(addressing: Addressing, bytes: u64) -> Arc<SimDrive> {
    SimDrive::new(SimConfig { addressing, blocks: bytes / 512, pace: Pace::Stepped, ..SimConfig::default() })
}

fn bay() -> Drive {
    Drive::Serial("bay-1".into())
}

fn create(name: &str, size: u64) -> Order {
    Order::Create { name: name.into(), size, erase: false }
}

fn halted(drive: &Arc<SimDrive>, volumes: &[(&str, u64)]) -> Halted {
    // A start that was refused has left its frames mapped.
    drive.detach();
    let mut halted =
        Halted::new(Setup { seed: 1, cores: 2, mtu: 1500, storage: vec![Storage::Drive(Arc::clone(drive))] });
    (1..).zip(volumes).for_each(|(nsid, (name, size))| halted.use_volume(nsid, name, *size));
    halted
}

fn refusal(halted: Halted) -> String {
    halted.start().err().expect("it starts").to_string()
}

fn apply(world: &mut World, edit: impl FnOnce(&mut Vec<NamespaceConfig>)) -> Result<(), String> {
    let mut config: Config = world.config().clone();
    edit(&mut config.subsystems[0].namespaces);
    world.apply(&config).map_err(|error| error.to_string())?;
    while !world.has_settled().unwrap() {
        world.round(MILLISECOND).unwrap();
    }
    Ok(())
}

fn entry(nsid: u32, name: &str, size: u64) -> NamespaceConfig {
    NamespaceConfig::new(nsid, BackendConfig::Volume { drive: bay(), name: name.into(), size })
}

fn list(world: &mut World) -> Listing {
    world.volumes(&bay(), &Order::List).unwrap()
}

struct Tenant(SimHost);

impl Tenant {
    fn of(world: &mut World, nsid: u32) -> Self {
        let name = format!("nqn.2026-12.org.example:tenant{nsid}").parse().unwrap();
        let options = Options {
            nsid: Some(nsid),
            keep_alive_ms: 0,
            ..Options::new(name, [nsid as u8; 16], sim::subsystem())
        };
        let mut tenant = Self(world.boot_host(10 + nsid as u8 % 100, 0, options).unwrap());
        tenant.until(world, |host| host.is_live());
        tenant
    }

    fn until(&mut self, world: &mut World, holds: impl Fn(&mut SimHost) -> bool) {
        let start = world.now;
        while !holds(&mut self.0) {
            assert!(world.now < start + 100 * SECOND, "{:?}", self.0.initiator().ending());
            let limit = if self.0.step(world.now) { 0 } else { 10 * MILLISECOND };
            world.round(limit).unwrap();
        }
    }

    fn run(&mut self, world: &mut World, op: Op, buffer: Vec<u8>) -> Result<Vec<u8>, Failure> {
        self.0.initiator().submit(0, op, buffer, 0).unwrap();
        self.until(world, |host| host.initiator().completed() > 0);
        let done = self.0.initiator().completion().unwrap();
        done.result.map(|_| done.buffer)
    }

    fn write(&mut self, world: &mut World, offset: usize, data: &[u8]) {
        for (at, piece) in (offset..).step_by(G).zip(data.chunks(G)) {
            self.run(world, Op::Write { lba: at as u64 / 512, fua: false }, piece.into()).unwrap();
        }
    }

    fn read(&mut self, world: &mut World, offset: usize, len: usize) -> Vec<u8> {
        let read = |at: usize| {
            self.run(world, Op::Read { lba: at as u64 / 512 }, vec![0; G.min(offset + len - at)]).unwrap()
        };
        (offset..offset + len).step_by(G).map(read).collect::<Vec<_>>().concat()
    }
}

#[test]
fn requests_cross_extents_without_a_copy_and_never_reach_a_neighbour() {
    for addressing in [Addressing::Prp, Addressing::DwordSgl, Addressing::ByteSgl] {
        let mut world =
            halted(&new_drive(addressing, 4 << 20), &[("a", GRAIN), ("b", GRAIN)]).start().unwrap();
        for grains in 2..=4 {
            apply(&mut world, |all| {
                *all = vec![entry(1, "a", grains * GRAIN), entry(2, "b", grains * GRAIN)]
            })
            .unwrap();
        }
        assert!(list(&mut world).volumes.iter().all(|volume| volume.extents == 4));
        let (mut a, mut b) = (Tenant::of(&mut world, 1), Tenant::of(&mut world, 2));
        b.write(&mut world, 0, &[0xbb; 4 * G]);
        let (mut rng, mut model) = (fastrand::Rng::with_seed(1), vec![0; 4 * G]);
        for _ in 0..60 {
            let len = 512 * rng.usize(1..=256);
            let at = 512 * rng.usize(..=(4 * G - len) / 512);
            rng.fill(&mut model[at..at + len]);
            a.write(&mut world, at, &model[at..at + len]);
            let at = 512 * rng.usize(..=(4 * G - len) / 512);
            assert!(a.read(&mut world, at, len) == model[at..at + len]);
        }
        assert_eq!(world.snapshot().namespaces[0].io.copied_bytes, 0);
        a.run(&mut world, Op::WriteZeroes { lba: 100, blocks: 800 }, Vec::new()).unwrap();
        model[100 * 512..900 * 512].fill(0);
        assert!(a.read(&mut world, 0, 4 * G) == model);
        a.run(&mut world, Op::Trim { lba: 0, blocks: 1024 }, Vec::new()).unwrap();
        assert!(b.read(&mut world, 0, 4 * G) == [0xbb; 4 * G]);
    }
}

#[test]
fn only_delete_frees_a_volume_and_its_successor_reads_zeros() {
    let drive = new_drive(Addressing::DwordSgl, 3 << 20);
    let mut world = halted(&drive, &[("a", 4 * GRAIN), ("b", 4 * GRAIN)]).start().unwrap();
    Tenant::of(&mut world, 2).write(&mut world, 0, &[0xbb; 4 * G]);
    let delete = Order::Delete { name: "b".into() };
    assert!(world.volumes(&bay(), &delete).unwrap_err().to_string().contains("is being served"));
    assert!(apply(&mut world, |all| all[1] = entry(2, "b", GRAIN)).unwrap_err().contains("would lose data"));
    assert!(apply(&mut world, |all| all.push(entry(3, "c", GRAIN))).unwrap_err().contains("0 are free"));

    apply(&mut world, Vec::clear).unwrap();
    assert!(drive.is_stopped() && list(&mut world).volumes.len() == 2);
    assert!(apply(&mut world, |all| all.push(entry(2, "b", GRAIN))).unwrap_err().contains("would lose data"));
    apply(&mut world, |all| *all = vec![entry(1, "a", 4 * GRAIN), entry(2, "b", 4 * GRAIN)]).unwrap();
    assert!(Tenant::of(&mut world, 2).read(&mut world, 0, 4 * G) == [0xbb; 4 * G]);

    apply(&mut world, |all| all.truncate(1)).unwrap();
    assert_eq!(world.volumes(&bay(), &delete).unwrap().free_bytes, 4 * GRAIN);
    // Hosts know that NSID, and the refusal leaves nothing behind.
    let both = |all: &mut Vec<_>| *all = vec![entry(1, "a", 5 * GRAIN), entry(2, "b", GRAIN)];
    assert!(apply(&mut world, both).unwrap_err().contains("its volume is missing"));
    assert_eq!(list(&mut world).free_bytes, 4 * GRAIN);
    apply(&mut world, |all| *all = vec![entry(1, "a", 6 * GRAIN), entry(3, "c", 2 * GRAIN)]).unwrap();
    for (nsid, len) in [(1, 6 * G), (3, 2 * G)] {
        assert!(Tenant::of(&mut world, nsid).read(&mut world, 0, len) == vec![0; len]);
    }
    let drives = world.snapshot().drives;
    assert_eq!(
        Vec::from_iter(drives.iter().map(|drive| drive.volumes.map(|it| (it.count, it.free_bytes)))),
        [Some((2, 0))]
    );
}

#[test]
fn another_target_shows_the_same_disks_and_none_serves_the_drive_whole() {
    let drive = new_drive(Addressing::Prp, 4 << 20);
    let mut world = halted(&drive, &[("a", GRAIN)]).start().unwrap();
    let uuid = world.snapshot().namespaces.remove(0).uuid;
    assert_eq!(list(&mut world).volumes[0].uuid.to_string(), uuid);
    let whole = NamespaceConfig::new(2, BackendConfig::Nvme { drive: bay(), sgl: true, nsid: None });
    assert!(apply(&mut world, |all| all.push(whole)).unwrap_err().contains("cannot be served whole"));
    drop(world.kill());
    assert!(refusal(halted(&drive, &[])).contains("has volumes, so it cannot be served whole"));
    assert_eq!(halted(&drive, &[("a", GRAIN)]).start().unwrap().snapshot().namespaces[0].uuid, uuid);

    sim::volumes(&drive, &Order::Delete { name: "a".into() }).unwrap();
    assert!(drive.contents(0, 2048) == [0; 1 << 20]);
    let mut world = halted(&drive, &[]).start().unwrap();
    assert!(world.volumes(&bay(), &create("a", GRAIN)).unwrap_err().to_string().contains("is served whole"));
    let mut tenant = Tenant::of(&mut world, 1);
    tenant.write(&mut world, 0, &[1; 4096]);
    drop(world.kill());
    assert!(refusal(halted(&drive, &[("a", GRAIN)])).contains("--erase"));
    assert_eq!(drive.contents(0, 8), [1; 4096]);
    sim::volumes(&drive, &Order::Create { name: "a".into(), size: GRAIN, erase: true }).unwrap();
    assert_ne!(halted(&drive, &[("a", GRAIN)]).start().unwrap().snapshot().namespaces[0].uuid, uuid);
}

#[test]
fn a_drive_that_is_away_is_waited_for_and_its_table_is_read_anew() {
    let drive = new_drive(Addressing::DwordSgl, 4 << 20);
    let mut world = halted(&drive, &[("a", GRAIN), ("b", GRAIN)]).start().unwrap();
    let mut a = Tenant::of(&mut world, 1);
    a.write(&mut world, 0, &[0xaa; G]);
    a.run(&mut world, Op::Flush, Vec::new()).unwrap();
    let halted = world.kill();
    // As on another machine.
    sim::volumes(&drive, &Order::Delete { name: "b".into() }).unwrap();
    sim::volumes(&drive, &create("other", GRAIN)).unwrap();
    drive.pull();
    let mut world = halted.start().unwrap();
    let (mut a, mut b) = (Tenant::of(&mut world, 1), Tenant::of(&mut world, 2));
    assert_eq!(world.snapshot().drives[0].condition.state, DriveState::Recovering);
    drive.plug_in();
    let until = world.now + 2 * SECOND;
    while world.now < until {
        world.round(10 * MILLISECOND).unwrap();
    }
    assert_eq!(world.snapshot().drives[0].condition.state, DriveState::Serving);
    assert!(a.read(&mut world, 0, G) == [0xaa; G]);
    let refused = b.run(&mut world, Op::Write { lba: 0, fua: false }, vec![1; 512]);
    assert_eq!(refused, Err(Failure::Status(Status::INTERNAL_ERROR.dnr())));
    assert!(refusal(world.kill()).contains("volume b is a disk that hosts know, and is missing"));
}

#[test]
fn a_whole_drive_that_returns_with_volumes_is_refused() {
    let drive = new_drive(Addressing::Prp, 4 << 20);
    let halted = halted(&drive, &[]).start().unwrap().kill();
    // As on another machine.
    sim::volumes(&drive, &create("a", GRAIN)).unwrap();
    drive.pull();
    let mut world = halted.start().unwrap();
    let (mut host, table) = (Tenant::of(&mut world, 1), drive.contents(0, 8));
    drive.plug_in();
    assert!(host.run(&mut world, Op::Write { lba: 0, fua: true }, vec![1; 4096]).is_err());
    let until = world.now + 10 * SECOND;
    while world.snapshot().drives[0].condition.state != DriveState::Refused {
        assert!(world.now < until);
        world.round(10 * MILLISECOND).unwrap();
    }
    assert!(world.snapshot().drives[0].condition.reason.as_ref().unwrap().contains("has volumes"));
    assert!(drive.contents(0, 8) == table);
}

#[test]
fn a_drive_is_served_whole_only_if_one_end_can_be_read() {
    let drive = new_drive(Addressing::Prp, 4 << 20);
    (0..3).for_each(|skip| drive.fail_command(skip, Status::UNRECOVERED_READ_ERROR));
    assert!(refusal(halted(&drive, &[])).contains("neither end can be read"));
    assert!(halted(&drive, &[]).start().is_ok());
}

#[test]
fn a_volume_that_a_kill_has_left_larger_than_its_entry_is_all_served() {
    let drive = new_drive(Addressing::Prp, 4 << 20);
    let halted = halted(&drive, &[("a", GRAIN), ("b", GRAIN)]).start().unwrap().kill();
    for name in ["a", "b"] {
        sim::volumes(&drive, &Order::Grow { name: name.into(), size: 2 * GRAIN }).unwrap();
    }
    let sizes =
        |world: &mut World| Vec::from_iter(world.snapshot().namespaces.iter().map(|it| it.size_bytes));
    let mut world = halted.start().unwrap();
    assert_eq!(sizes(&mut world), [2 * GRAIN; 2]);
    apply(&mut world, |all| all[1] = entry(2, "b", 2 * GRAIN)).unwrap();
    let halted = world.kill();
    drive.pull();
    assert_eq!(sizes(&mut halted.start().unwrap()), [2 * GRAIN; 2]);
}

#[test]
fn a_thousand_volumes_are_served_from_one_drive() {
    let (drive, names) =
        (new_drive(Addressing::DwordSgl, 128 << 20), Vec::from_iter((0..1000).map(|n| format!("vm-{n}"))));
    let mut world =
        halted(&drive, &Vec::from_iter(names.iter().map(|name| (name.as_str(), 4096)))).start().unwrap();
    let mut last = Tenant::of(&mut world, 1000);
    last.write(&mut world, 0, &[7; 4096]);
    assert_eq!(last.read(&mut world, 0, 4096), [7; 4096]);
    assert_eq!(Tenant::of(&mut world, 999).read(&mut world, 0, 4096), [0; 4096]);
    assert_eq!((list(&mut world).volumes.len(), world.snapshot().drives.len()), (1000, 1));
}

#[test]
fn a_power_cut_at_any_command_of_a_creation_leaves_it_whole_or_absent() {
    let mut seen = [0, 0];
    for (skip, saved) in (0..12).flat_map(|skip| [0.0, 0.5, 1.0].map(|saved| (skip, saved))) {
        let drive = new_drive(Addressing::DwordSgl, 3 << 20);
        drive.start_audit();
        let mut world = halted(&drive, &[("kept", GRAIN), ("old", 2 * GRAIN)]).start().unwrap();
        for nsid in [1, 2] {
            Tenant::of(&mut world, nsid).write(&mut world, 0, &[nsid as u8; G]);
        }
        apply(&mut world, |all| all.truncate(1)).unwrap();
        world.volumes(&bay(), &Order::Delete { name: "old".into() }).unwrap();
        drive.fail_command(skip, Status::INTERNAL_ERROR);
        if world.volumes(&bay(), &create("new", 2 * GRAIN)).is_ok() {
            break;
        }
        let mut halted = world.kill();
        drive.write_back(saved);
        drive.cut_power();
        let is_there = sim::volumes(&drive, &Order::List).unwrap().volumes.len() == 2;
        seen[usize::from(is_there)] += 1;
        halted.use_volume(3, "new", 2 * GRAIN);
        let mut world = halted.start().unwrap();
        assert!(Tenant::of(&mut world, 1).read(&mut world, 0, G) == [1; G]);
        assert!(Tenant::of(&mut world, 3).read(&mut world, 0, 2 * G) == [0; 2 * G]);
    }
    assert!(seen[0] >= 9 && seen[1] >= 6, "{seen:?}");
}
