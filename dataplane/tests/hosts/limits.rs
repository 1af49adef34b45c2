//! The time-outs and limits of a connection.

use shunt_dataplane::sim::Storage;
use shunt_fabric::host::command;
use shunt_netstack::{MILLISECOND, Nanos, SECOND};
use shunt_nvme_spec::Status;
use shunt_nvme_spec::fabrics::ANY_CONTROLLER;

use crate::rig::{BLOCKS, QueueId, Rig, deallocate, pattern, read, write, zeros};

fn on_ram() -> Rig {
    Rig::new(1, vec![Storage::Ram { size: BLOCKS * 512 }])
}

/// Checks that all of `queues` last for `time`, and end within the next sweep.
#[track_caller]
fn assert_end_after(rig: &mut Rig, queues: &[QueueId], time: Nanos) {
    rig.wait(time - 100 * MILLISECOND);
    assert!(queues.iter().all(|&queue| !rig[queue].has_ended));
    rig.wait(1200 * MILLISECOND);
    assert!(queues.iter().all(|&queue| rig[queue].has_ended));
}

#[test]
fn a_connection_has_thirty_seconds_for_a_connect_that_succeeds() {
    let mut rig = on_ram();
    let host = rig.host();
    let session = rig.connect(&host);
    let silent = rig.dial(&host);
    rig[silent].out.clear();
    let greeted = rig.open(&host);
    let (refused, connect) = rig.begin_connect(&host, ANY_CONTROLLER, 1);
    assert_eq!(rig.answer(refused, connect).status, Status::CONNECT_INVALID_PARAMETERS);
    assert_end_after(&mut rig, &[silent, greeted, refused], 30 * SECOND);
    rig.assert_serves(session.io);
    rig.finish();
}

#[test]
fn a_command_has_a_minute_for_its_data() {
    let mut rig = on_ram();
    let host = rig.host();
    let session = rig.connect(&host);
    let [asked, cut_short, ranges] = [2, 3, 4].map(|qid| rig.io_queue(&host, session.controller, qid));
    rig.wait(45 * SECOND);
    rig[asked].withholds_data = true;
    rig[asked].submit(write(0, 256), &[]);
    rig[cut_short].submit(write(0, 8), &pattern(1, 8));
    let (trim, data) = deallocate(&[(0, 8)]);
    rig[ranges].submit(trim, &data);
    for queue in [cut_short, ranges] {
        rig[queue].out.pop();
    }
    assert_end_after(&mut rig, &[asked, cut_short, ranges], 60 * SECOND);
    assert!(rig.run(session.io, read(0, 8), &[]).data == zeros(8));
    rig.finish();
}

#[test]
fn a_host_that_reads_nothing_is_dropped_in_time_or_at_once_if_it_sends_on() {
    let mut rig = on_ram();
    let host = rig.host();
    let session = rig.connect(&host);
    let [quiet, chatty] = [2, 3].map(|qid| rig.io_queue(&host, session.controller, qid));
    let unbound = rig.open(&host);
    [quiet, chatty, unbound].into_iter().for_each(|queue| rig.stop_reading(queue));
    rig[quiet].submit(read(0, 256), &[]);
    for (queue, command) in [(chatty, command::flush(1)), (unbound, read(0, 1000))] {
        rig[queue].submit(command, &[]);
        rig[queue].out = rig[queue].out.repeat(3000);
    }
    rig.wait(3 * SECOND);
    assert_eq!(rig.connections(), 3);
    rig.wait(30 * SECOND);
    assert_eq!(rig.connections(), 2);
    rig.assert_serves(session.io);
    rig.finish();
}

#[test]
fn one_address_cannot_take_every_connection() {
    let mut rig = on_ram();
    let (leaky, other) = (rig.host(), rig.host());
    let mut queues = Vec::new();
    for _ in 0..32 {
        queues.extend((0..128).map(|_| rig.dial(&leaky)));
        rig.until(|rig| queues.iter().rev().take(128).all(|&queue| rig[queue].is_ready));
    }
    let extra = rig.dial(&leaky);
    rig.until(|rig| rig[extra].has_ended);
    assert_eq!((rig[extra].is_ready, rig.world.snapshot().ports[0].connections_refused), (false, 1));
    rig.reset(queues[0]);
    rig.open(&leaky);
    let io = rig.connect(&other).io;
    rig.assert_serves(io);
    rig.finish();
}

#[test]
fn an_address_that_connects_and_drops_in_a_loop_is_slowed_and_no_other_is() {
    let mut rig = on_ram();
    let (restless, other) = (rig.host(), rig.host());
    let kept: Vec<_> = (0..100).map(|_| rig.controller(&restless).1).collect();
    let mut cycle = |count| {
        let since = rig.world.now;
        for _ in 0..count {
            let admin = rig.controller(&restless).1;
            rig.reset(admin);
        }
        (rig.world.now - since) / MILLISECOND
    };
    let (first, rest) = (cycle(1000), cycle(500));
    assert!(first < 250 && (495..505).contains(&(first + rest)), "{first} and {rest} ms");
    kept.into_iter().for_each(|admin| rig.reset(admin));
    let (waiting, connect) = rig.begin_connect(&restless, ANY_CONTROLLER, 0);
    let (since, io) = (rig.world.now, rig.connect(&other).io);
    rig.assert_serves(io);
    assert!(rig[waiting].answers.is_empty());
    assert_eq!(rig.answer(waiting, connect).status, Status::SUCCESS);
    assert!((90..110).contains(&((rig.world.now - since) / MILLISECOND)));
    rig.finish();
}

#[test]
fn one_host_cannot_fill_the_heap() {
    // Of 4 KiB each, in 256 MiB.
    const ALLOWED: usize = 65_536;
    let mut rig = on_ram();
    let (greedy, other) = (rig.host(), rig.host());
    let (trim, ranges) = deallocate(&[(0, 0); 256]);
    let (mut queues, mut controller) = (Vec::new(), 0);
    for index in 0..=ALLOWED / 128 {
        if index % 128 == 0 {
            controller = rig.controller(&greedy).0;
        }
        let queue = rig.io_queue(&greedy, controller, index as u16 % 128 + 1);
        rig[queue].protocol.set_max_in_capsule(0);
        rig[queue].withholds_data = true;
        (0..128).for_each(|_| _ = rig[queue].submit(trim, &[]));
        queues.push(queue);
    }
    rig.wait(100 * MILLISECOND);
    assert_eq!(queues.iter().filter(|&&queue| rig[queue].has_ended).count(), 1);
    let io = rig.connect(&other).io;
    rig.run(io, trim, &ranges);
    rig.finish();
}

#[test]
fn a_host_that_reads_a_trickle_has_a_minute_for_what_it_asked_for() {
    let mut rig = on_ram();
    let host = rig.host();
    let session = rig.connect(&host);
    let slow = rig.io_queue(&host, session.controller, 2);
    rig.stop_reading(slow);
    (0..100).for_each(|_| _ = rig[slow].submit(read(0, 256), &[]));
    let since = rig.world.now;
    // Often enough for TCP, which asks only for some progress.
    for _ in 0..3 {
        rig.wait(17 * SECOND);
        let received = rig[slow].received;
        rig.resume_reading();
        rig.until(|rig| rig[slow].received > received);
        rig.stop_reading(slow);
    }
    rig.until(|rig| rig[slow].has_ended);
    assert!((60 * SECOND..64 * SECOND).contains(&(rig.world.now - since)), "{}", rig.world.now - since);
    assert!(rig.world.snapshot().events.iter().any(|event| event.message.contains("did not read")));
    rig.assert_serves(session.io);
    rig.finish();
}

#[test]
fn addresses_that_never_connect_lose_their_oldest_connections_to_a_newcomer() {
    let mut rig = on_ram();
    let (old, new) = (rig.host(), rig.host());
    let (session, mut queues) = (rig.connect(&old), Vec::new());
    for silent in [rig.host(), rig.host()] {
        for _ in 0..32 {
            queues.extend((0..128).map(|_| rig.dial(&silent)));
            rig.until(|rig| queues.iter().rev().take(128).all(|&queue| rig[queue].is_ready));
        }
    }
    let io = rig.connect(&new).io;
    [io, session.io].into_iter().for_each(|io| rig.assert_serves(io));
    let ended: Vec<_> = (0..queues.len()).filter(|&number| rig[queues[number]].has_ended).collect();
    assert!(matches!(ended[..], [0..128]), "{ended:?}");
    assert_eq!(rig.world.snapshot().ports[0].connections_refused, 1);
    rig.finish();
}
