//! shunt's host and target, with verified data.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use allocation_counter::measure;
use shunt_dataplane::load::LoadConfig;
use shunt_dataplane::sim::{self, Addressing, Pace, SimConfig, SimDrive, SimHost, Storage, World};
use shunt_dataplane::stats::Snapshot;
use shunt_fabric::host::{Error, Op, Options};
use shunt_fabric::keys::Hash;
use shunt_netstack::link::memory::Faults;
use shunt_netstack::{MICROSECOND, MILLISECOND, SECOND};

use crate::peer::{keys, world};

const RAM: Storage = Storage::Ram { size: 8 << 20 };

fn drive(addressing: Addressing) -> Arc<SimDrive> {
    SimDrive::new(SimConfig { addressing, pace: Pace::Stepped, blocks: 1 << 16, ..SimConfig::default() })
}

fn load(hash: Hash, depth: usize) -> LoadConfig {
    LoadConfig { keys: keys(hash), ..sim::load(depth) }
}

/// Runs a load to its end, and checks that the target has let go of everything.
fn serve(world: &mut World, load: &LoadConfig, commands: u64) -> Snapshot {
    let index = world.add_load(load).unwrap();
    world.run(commands).unwrap();
    let report = world.stop_load(index).unwrap();
    assert!(report.verified > 0 || !load.verify, "{report:?}");
    let until = world.now + 60 * SECOND;
    while world.now < until {
        world.round(SECOND).unwrap();
    }
    let snapshot = world.snapshot();
    assert_eq!(snapshot.ports[0].frames_free, snapshot.ports[0].frames);
    assert!(snapshot.controllers.is_empty() && snapshot.totals.errors == 0);
    snapshot
}

#[test]
fn every_size_verifies_on_every_drive_and_sgls_cost_no_copy() {
    for (addressing, hash) in [(Addressing::Prp, Hash::Sha256), (Addressing::DwordSgl, Hash::Sha384)] {
        for (mtu, io_size, digests) in
            [(1500, 512, true), (1500, 4096, false), (9000, 12_800, true), (1500, 128 << 10, true)]
        {
            let drive = drive(addressing);
            let mut world = world(1, mtu, Storage::Drive(Arc::clone(&drive)), keys(hash));
            let totals = serve(&mut world, &LoadConfig { io_size, digests, ..load(hash, 8) }, 200).totals;
            assert_eq!(drive.take_violations(), [""; 0]);
            if (addressing, mtu) == (Addressing::DwordSgl, 1500) {
                assert_eq!(totals.copied_bytes, 0, "{io_size} bytes");
            }
        }
    }
}

#[test]
fn a_write_that_ends_its_record_is_opened_straight_into_pages() {
    let mut world = world(1, 1500, Storage::Drive(drive(Addressing::Prp)), keys(Hash::Sha256));
    let load = LoadConfig { io_size: 8192, read_percent: 0, verify: false, ..load(Hash::Sha256, 1) };
    assert_eq!(serve(&mut world, &load, 50).totals.copied_bytes, 0);
}

#[test]
fn the_seams_between_records_take_no_packets_of_their_own() {
    for (io_size, segments) in [(4096, 3), (128 << 10, 93)] {
        let mut world = world(1, 1500, Storage::Null { size: 64 << 20 }, keys(Hash::Sha256));
        world
            .add_load(&LoadConfig { io_size, read_percent: 100, verify: false, ..load(Hash::Sha256, 1) })
            .unwrap();
        let mut packets = || world.run(20).map(|()| world.snapshot().ports[0].packets_sent).unwrap();
        let (before, after) = (packets(), packets());
        assert!(after - before <= 21 * segments, "{} packets for {io_size} bytes", after - before);
    }
}

#[test]
fn data_survives_a_bad_network_on_one_core_and_on_three() {
    for (cores, mtu, io_size) in [(1, 9000, 64 << 10), (3, 1500, 32 << 10), (3, 576, 4096)] {
        let mut world = world(cores, mtu, RAM, keys(Hash::Sha256));
        world.wire.faults = Faults {
            loss: 0.01,
            burst: 3,
            duplication: 0.01,
            corruption: 0.01,
            delay: 10 * MICROSECOND,
            reordering: 0.02,
            lateness: 300 * MICROSECOND,
            scatter: 0.5,
        };
        let snapshot = serve(&mut world, &LoadConfig { io_size, queues: 3, ..load(Hash::Sha256, 8) }, 500);
        assert!(snapshot.ports[0].retransmissions > 0);
    }
}

#[test]
fn more_work_than_the_pool_holds_waits_and_nothing_fails() {
    let mut world = world(1, 1500, Storage::Drive(drive(Addressing::DwordSgl)), keys(Hash::Sha256));
    world.drive_pace = 1;
    serve(&mut world, &LoadConfig { io_size: 128 << 10, queues: 2, ..load(Hash::Sha256, 127) }, 500);
}

#[test]
fn a_core_allocates_nothing_per_io() {
    for (io_size, mtu, storage) in
        [(4096, 1500, RAM), (32 << 10, 9000, Storage::Drive(drive(Addressing::Prp)))]
    {
        let mut world = world(1, mtu, storage, keys(Hash::Sha256));
        world.add_load(&LoadConfig { io_size, queues: 2, verify: false, ..load(Hash::Sha256, 16) }).unwrap();
        world.run(6000).unwrap();
        let (until, mut allocations) = (world.completed() + 2000, 0);
        while world.completed() < until {
            allocations += measure(|| _ = world.step_cores()).count_total;
            world.step_rest().unwrap();
        }
        assert_eq!(allocations, 0, "{io_size} bytes at MTU {mtu}");
    }
}

#[test]
fn no_data_is_on_the_wire_in_the_clear() {
    let mut world = world(1, 1500, Storage::Null { size: 8 << 20 }, keys(Hash::Sha256));
    let bytes = Rc::new(Cell::new(0));
    let count = Rc::clone(&bytes);
    // Reads are zeros, as is most of every PDU.
    world.wire.set_filter(move |packet| {
        count.set(count.get() + packet.len());
        assert!(!packet.get(54..).unwrap_or_default().windows(24).any(|run| run == [0; 24]));
        true
    });
    world.add_load(&LoadConfig { verify: false, ..load(Hash::Sha256, 4) }).unwrap();
    world.run(40).unwrap();
    assert!(bytes.get() > 40 * 4096);
}

fn until(world: &mut World, host: &mut SimHost, holds: fn(&mut SimHost) -> bool) {
    let start = world.now;
    while !holds(host) {
        assert!(world.now < start + 10 * SECOND);
        let limit = if host.step(world.now) { 0 } else { MILLISECOND };
        world.round(limit).unwrap();
    }
}

#[test]
fn the_host_takes_no_forged_record_and_connects_again() {
    let mut world = world(1, 1500, RAM, keys(Hash::Sha256));
    let options =
        Options { keys: keys(Hash::Sha256), ..Options::new(sim::load(1).host, [1; 16], sim::subsystem()) };
    for reconnect_ms in [0, 1000] {
        let mut host = world.boot_host(2, 0, Options { reconnect_ms, ..options.clone() }).unwrap();
        until(&mut world, &mut host, |host| host.is_live());
        let mut is_spoilt = false;
        // Swapping two words keeps TCP's checksum.
        world.wire.set_filter(move |packet| {
            if packet.len() > 1000 && !std::mem::replace(&mut is_spoilt, true) {
                packet[900..908].rotate_left(2);
            }
            true
        });
        host.initiator().submit(0, Op::Read { lba: 0 }, vec![9; 4096], 0).unwrap();
        until(&mut world, &mut host, |host| host.initiator().completed() > 0);
        let done = host.initiator().completion().unwrap();
        if reconnect_ms == 0 {
            let forged = Error::Tls("a TLS record was forged or damaged".into());
            assert!(
                done.result.is_err()
                    && done.buffer == [9; 4096]
                    && host.initiator().ending() == Some(&forged)
            );
        } else {
            assert!(done.result.is_ok() && done.buffer == [0; 4096] && host.initiator().reconnections() == 1);
        }
    }
}
