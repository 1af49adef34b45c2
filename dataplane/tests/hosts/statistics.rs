//! What a snapshot says of namespaces, connections, drives and events.

use std::collections::BTreeSet;
use std::sync::Arc;

use shunt_dataplane::sim::{Addressing, Storage};
use shunt_dataplane::stats::Traffic;
use shunt_fabric::host::command;
use shunt_netstack::{MILLISECOND, SECOND};

use crate::rig::{Rig, drive, read, write, zeros};

#[test]
fn a_slow_drive_shows_in_its_own_namespace_as_the_drives_time() {
    let mut rig =
        Rig::new(2, vec![Storage::Drive(drive(Addressing::DwordSgl)), Storage::Ram { size: 1 << 20 }]);
    let host = rig.host();
    let io = rig.connect(&host).io;
    rig.world.drive_pace = 0;
    let slow = rig[io].submit(read(0, 8), &[]);
    rig.wait(50 * MILLISECOND);
    rig.world.drive_pace = 8;
    rig.answer(io, slow);
    // Too long for its capsule, so its data is asked for.
    rig.run(io, command::write(2, 0, 256, 9, false), &zeros(256));
    rig.run(io, command::read(2, 0, 8, 9), &[]);

    // Nothing is counted twice.
    rig.world.snapshot();
    let snapshot = rig.world.snapshot();
    let (slow, ram) = (&snapshot.namespaces[0].read_latency, &snapshot.namespaces[1]);
    assert_eq!((slow.count, ram.read_latency.count, ram.write_latency.count), (1, 1, 1));
    assert!(slow.time.drive_ns > 40 * MILLISECOND && slow.time.drive_ns <= slow.time.total_ns, "{slow:?}");
    assert!((slow.time.total_ns..slow.time.total_ns * 17 / 16).contains(&slow.p50_ns), "{slow:?}");
    assert_eq!((slow.time.network_ns, slow.time.waiting_ns), (0, 0));
    let asked = ram.write_latency.time;
    assert!(asked.network_ns > 0 && asked.network_ns <= asked.total_ns && asked.drive_ns == 0, "{asked:?}");
    assert!(ram.read_latency.max_ns < MILLISECOND);

    let core = &snapshot.cores.iter().find(|core| core.io.reads > 0).unwrap().read_latency;
    assert_eq!(core.buckets, [ram.read_latency.buckets[0], slow.buckets[0]]);
    assert_eq!(core.time.total_ns, slow.time.total_ns + ram.read_latency.time.total_ns);
    assert_eq!(snapshot.ports[0].payload_bytes, snapshot.totals.payload_bytes);
    rig.finish();
}

#[test]
fn a_connection_has_its_host_core_counts_and_path() {
    let (mut rig, _drive) = Rig::with_drive(2);
    let host = rig.host();
    let session = rig.connect(&host);
    rig.open(&host);
    rig.run(session.io, write(0, 8), &zeros(8));
    rig.run(session.io, read(0, 16), &[]);
    assert!(!rig.status(session.io, read(u64::MAX / 2, 1), &[]).is_success());

    let snapshot = rig.world.snapshot();
    let with_qid = |qid| snapshot.connections.iter().find(|own| own.queue.as_ref().map(|it| it.qid) == qid);
    assert!(snapshot.connections.len() == 3 && with_qid(None).is_some() && with_qid(Some(0)).is_some());
    let io = with_qid(Some(1)).unwrap();
    assert_eq!(io.traffic, Traffic { reads: 1, writes: 1, payload_bytes: 24 * 512, errors: 1 });
    assert_eq!(io.cpu, snapshot.cores.iter().find(|core| core.io.reads > 0).unwrap().cpu);
    let (queue, tcp) = (io.queue.as_ref().unwrap(), io.tcp.unwrap());
    assert_eq!((queue.controller, &queue.host), (session.controller, &snapshot.controllers[0].host));
    assert!(tcp.round_trip_ns > 0 && tcp.congestion_window_bytes > 0 && tcp.peer_window_bytes > 0, "{tcp:?}");
    assert!(snapshot.events.iter().any(|event| !event.warning && event.message.contains(&queue.host)));

    let mut losses = 1;
    rig.world.wire.set_filter(move |packet| packet.len() < 1000 || std::mem::take(&mut losses) == 0);
    rig.run(session.io, read(0, 16), &[]);
    let later = rig.world.snapshot();
    let resent = later.connections.iter().find(|own| own.id == io.id).unwrap().tcp.unwrap().retransmissions;
    assert!(resent > tcp.retransmissions && resent <= later.ports[0].retransmissions);
    rig.finish();
}

#[test]
fn many_connections_take_turns_to_ask_their_tcp() {
    let (mut rig, _drive) = Rig::with_drive(1);
    let host = rig.host();
    (0..1000).for_each(|_| _ = rig.open(&host));
    let asked = [(); 4].map(|()| rig.world.snapshot().connections.iter().flat_map(|own| own.tcp).count());
    assert_eq!(asked, [250, 500, 750, 1000]);
}

#[test]
fn a_snapshot_of_64_cores_lists_1000_connections_once_each() {
    let mut rig = Rig::new(64, vec![Storage::Null { size: 1 << 20 }]);
    let host = rig.host();
    (0..998).for_each(|_| _ = rig.open(&host));
    let io = rig.connect(&host).io;
    rig.run(io, read(0, 8), &[]);
    let snapshot = rig.world.snapshot();
    let ids = BTreeSet::from_iter(snapshot.connections.iter().map(|own| own.id));
    assert_eq!((snapshot.cores.len(), ids.len(), snapshot.totals.reads), (64, 1000, 1));
    for core in &snapshot.cores {
        let listed = snapshot.connections.iter().filter(|own| own.cpu == core.cpu && own.tcp.is_some());
        assert!(core.connections > 0 && listed.count() as u64 == core.connections, "{core:?}");
    }
}

#[test]
fn a_drive_has_its_health_and_its_failure_is_an_event() {
    let drive = drive(Addressing::DwordSgl);
    let mut rig = Rig::new(2, vec![Storage::Ram { size: 1 << 20 }, Storage::Drive(Arc::clone(&drive))]);
    let host = rig.host();
    let io = rig.connect(&host).io;
    rig.wait(SECOND);
    let drives = rig.world.snapshot().drives;
    assert_eq!(
        (drives.len(), drives[0].nsid, drives[0].serial.as_str(), drives[0].failed),
        (1, 2, "SIM0001", false)
    );
    assert_eq!(drives[0].health.unwrap().available_spare_threshold, 10);

    drive.pull();
    rig.wait(31 * SECOND);
    assert!(!rig.status(io, command::read(2, 0, 8, 9), &[]).is_success());
    rig.world.snapshot();
    let snapshot = rig.world.snapshot();
    assert!(snapshot.drives[0].failed);
    assert_eq!(snapshot.events.iter().filter(|event| event.message == "drive SIM0001 has failed").count(), 1);
    rig.finish();
}
