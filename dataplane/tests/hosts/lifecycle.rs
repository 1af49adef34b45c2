//! Resets, expiry, shutdown and restart, with writes still at a slow drive.

use std::collections::BTreeSet;

use shunt_dataplane::sim::{Cure, Pace, Setup, SimConfig, SimDrive, Storage, World};
use shunt_fabric::host::command;
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_spec::Status;
use shunt_nvme_spec::fabrics::ANY_CONTROLLER;
use shunt_nvme_spec::registers::{Cc, Csts};

use crate::commands::copy;
use crate::fused::submit_pair;
use crate::rig::{BLOCKS, ENABLED, Host, QueueId, Rig, Session, deallocate, pattern, write, zeros};

const QUEUES: u16 = 6;
const WRITES: u64 = QUEUES as u64 * 120;

/// Stops the drive, and writes the first [`WRITES`] blocks: more commands than its queues hold.
fn pile_up(rig: &mut Rig, host: &Host) -> (Session, Vec<QueueId>) {
    let session = rig.connect(host);
    let mut queues = vec![session.io];
    queues.extend((2..=QUEUES).map(|qid| rig.io_queue(host, session.controller, qid)));
    rig.world.drive_pace = 0;
    for lba in 0..WRITES {
        rig[queues[lba as usize % queues.len()]].submit(write(lba, 1), &pattern(1, 1));
    }
    rig.wait(10 * MILLISECOND);
    (session, queues)
}

/// Lets the drive go on slowly until `is_over`, and checks that no old write comes after that.
#[track_caller]
fn assert_no_write_follows(rig: &mut Rig, drive: &SimDrive, mut is_over: impl FnMut(&mut Rig) -> bool) {
    rig.wait(100 * MILLISECOND);
    while !is_over(rig) {
        assert_eq!(drive.step(1), 1, "the drive is idle, and the host is kept waiting");
        rig.wait(MILLISECOND);
    }
    let written = drive.counters().commands;
    assert!((1..WRITES).contains(&written), "{written} writes: those that only waited are dropped");
    rig.world.drive_pace = 8;
    rig.wait(100 * MILLISECOND);
    assert_eq!(drive.counters().commands, written);
}

fn reconnects_after_the_last_write(mut rig: Rig, drive: &SimDrive, host: &Host) {
    let (admin, connect) = rig.begin_connect(host, ANY_CONTROLLER, 0);
    assert_no_write_follows(&mut rig, drive, |rig| rig[admin].outstanding() == 0);
    assert_eq!(rig.answer(admin, connect).status, Status::SUCCESS);
    let io = rig.connect(host).io;
    rig.assert_serves(io);
    rig.finish();
}

#[test]
fn a_retry_on_a_controller_that_was_there_before_waits_for_the_expired_ones_writes() {
    for cores in [1, 2] {
        let (mut rig, drive) = Rig::with_drive(cores);
        let mut host = rig.host();
        let other_path = rig.connect(&host).io;
        host.options.keep_alive_ms = 1000;
        let (session, _) = pile_up(&mut rig, &host);
        rig.until(|rig| rig[session.admin].has_ended);
        rig.wait(MILLISECOND);
        (0..120).for_each(|lba| _ = rig[other_path].submit(write(lba, 1), &[2; 512]));
        rig.wait(MILLISECOND);
        rig.world.drive_pace = 1;
        rig.until(|rig| rig[other_path].outstanding() == 0);
        rig.wait(100 * MILLISECOND);
        assert!(drive.contents(0, 120) == [2; 120 * 512]);
        rig.finish();
    }
}

#[test]
fn only_a_closed_queues_write_holds_commands_and_only_its_own_hosts() {
    for (cores, orphan, data) in
        [(1, write(0, 1), zeros(1)), (2, write(0, 1), zeros(1)), (2, command::flush(1), vec![])]
    {
        let (mut rig, drive) = Rig::with_drive(cores);
        let (host, neighbour) = (rig.host(), rig.host());
        let [lost, other_path, neighbour] = [&host, &host, &neighbour].map(|host| rig.connect(host).io);
        drive.hang_command(0, Cure::Abort);
        rig[lost].submit(orphan, &data);
        rig.wait(MILLISECOND);
        rig.reset(lost);
        rig.wait(MILLISECOND);
        let retry = rig[other_path].submit(write(0, 1), &pattern(1, 1));
        rig.assert_serves(neighbour);
        rig.wait(SECOND);
        assert_eq!((rig[other_path].outstanding() == 0, drive.counters().aborts), (data.is_empty(), 0));
        assert_eq!(rig.answer(other_path, retry).status, Status::SUCCESS);
        rig.until(|_| drive.counters().aborts == 1);
        rig.finish();
    }
}

#[test]
fn a_host_that_resets_its_connections_gets_back_in_after_its_last_write() {
    for (cores, only_admin) in [(1, false), (2, false), (2, true)] {
        let (mut rig, drive) = Rig::with_drive(cores);
        let host = rig.host();
        let (session, queues) = pile_up(&mut rig, &host);
        rig.reset(session.admin);
        queues.iter().filter(|_| !only_admin).for_each(|&queue| rig.reset(queue));
        reconnects_after_the_last_write(rig, &drive, &host);
    }
}

#[test]
fn keep_alive_expiry_stops_a_controllers_commands() {
    let (mut rig, drive) = Rig::with_drive(2);
    let mut host = rig.host();
    host.options.keep_alive_ms = 3000;
    let (session, queues) = pile_up(&mut rig, &host);
    for _ in 0..3 {
        rig.wait(2 * SECOND);
        rig.run(session.admin, command::keep_alive(), &[]);
    }
    let lasted = rig.until(|rig| rig[session.admin].has_ended);
    assert!(lasted.abs_diff(3 * SECOND + shunt_fabric::limits::TRAFFIC_REPORT_LAG) < MILLISECOND, "{lasted}");
    rig.wait(MILLISECOND);
    assert!(queues.iter().all(|&queue| rig[queue].has_ended && rig[queue].answers.is_empty()));
    reconnects_after_the_last_write(rig, &drive, &host);
}

#[test]
fn keep_alive_expiry_stops_the_steps_that_wait_for_room_at_the_drive() {
    let drive = SimDrive::new(SimConfig { pace: Pace::Stepped, blocks: BLOCKS, ..SimConfig::default() });
    let mut rig = Rig::new(1, vec![Storage::Drive(drive.clone())]);
    let (mut host, other) = (rig.host(), rig.host());
    host.options.keep_alive_ms = 1000;
    let (session, old) = (rig.connect(&host), pattern(2, 64));
    rig.run(session.io, write(1000, 64), &old);
    rig.world.drive_pace = 0;
    submit_pair(&mut rig, session.io, 1000, &old[..512], &zeros(1));
    rig.wait(MILLISECOND);
    let (_, queues) = pile_up(&mut rig, &other);
    // The pair's read ends, so its write joins the wait.
    assert_eq!(drive.step(1), 1);
    let zeroes = (command::write_zeroes(1, 1010, 4), vec![]);
    for (command, data) in [zeroes, deallocate(&[(1020, 8), (1032, 8)]), copy(1050, &[(2000, 4)], 0)] {
        rig[session.io].submit(command, &data);
    }
    rig.until(|rig| rig[session.io].has_ended);
    // Nothing of its own is at the drive, so it need not wait for that.
    let io = rig.connect(&host).io;
    rig.world.drive_pace = 8;
    rig.until(|rig| queues.iter().all(|&queue| rig[queue].outstanding() == 0));
    rig.assert_serves(io);
    assert!(drive.contents(1000, 64) == old);
    rig.finish();
}

#[test]
fn a_shutdown_takes_less_than_five_seconds_while_another_host_keeps_the_drive_full() {
    let (mut rig, drive) = Rig::with_drive(2);
    let (host, other) = (rig.host(), rig.host());
    let admin = pile_up(&mut rig, &host).0.admin;
    let (_, queues) = pile_up(&mut rig, &other);
    let since = rig.world.now;
    rig.set_cc(admin, ENABLED.with_shn(Cc::SHN_NORMAL));
    while rig.csts(admin).shst() != Csts::SHST_COMPLETE {
        assert!(rig.world.now - since < 5 * SECOND);
        assert_eq!(drive.step(8), 8);
        rig.wait(MILLISECOND);
        for &queue in &queues {
            while rig[queue].outstanding() < 120 {
                rig[queue].submit(write(WRITES, 1), &zeros(1));
            }
        }
    }
    rig.finish();
}

#[test]
fn a_controller_reset_and_a_shutdown_complete_after_the_last_write() {
    let (mut rig, drive) = Rig::with_drive(2);
    let host = rig.host();
    let admin = pile_up(&mut rig, &host).0.admin;
    rig.set_cc(admin, Cc(0));
    assert_no_write_follows(&mut rig, &drive, |rig| !rig.csts(admin).ready());
    rig.finish();

    let (mut rig, drive) = Rig::with_drive(2);
    let host = rig.host();
    let admin = pile_up(&mut rig, &host).0.admin;
    rig.set_cc(admin, ENABLED.with_shn(Cc::SHN_NORMAL));
    assert_no_write_follows(&mut rig, &drive, |rig| rig.csts(admin).shst() == Csts::SHST_COMPLETE);
    let before = drive.contents(0, WRITES as u32);
    drive.cut_power();
    assert!(drive.contents(0, WRITES as u32) == before);
}

#[test]
fn a_queue_id_is_reused_after_its_last_write_and_a_long_wait_ends_as_busy() {
    let (mut rig, drive) = Rig::with_drive(1);
    let (host, other) = (rig.host(), rig.host());
    let (session, queues) = pile_up(&mut rig, &host);
    queues.iter().for_each(|&queue| rig.reset(queue));
    let (io, connect) = rig.begin_connect(&host, session.controller, 1);
    assert_eq!(rig.answer(io, connect).status, Status::CONNECT_CONTROLLER_BUSY);
    rig.connect(&other);

    let again: Vec<_> = (1..=QUEUES).map(|qid| rig.begin_connect(&host, session.controller, qid)).collect();
    assert_no_write_follows(&mut rig, &drive, |rig| again.iter().all(|&(io, _)| rig[io].outstanding() == 0));
    for (io, connect) in again {
        assert_eq!(rig.answer(io, connect).status, Status::SUCCESS);
    }
    rig.finish();
}

#[test]
fn stopping_answers_every_command_that_had_started_and_starts_no_more() {
    let (mut rig, drive) = Rig::with_drive(2);
    let host = rig.host();
    let (session, queues) = pile_up(&mut rig, &host);
    rig.world.ask_to_stop();
    rig.wait(MILLISECOND);
    rig[session.io].submit(write(WRITES, 8), &pattern(2, 8));
    rig.wait(SECOND);
    assert!(!rig.world.has_stopped() && !rig[session.io].has_ended);
    rig.world.drive_pace = 1;
    rig.until(|rig| rig.world.has_stopped());
    let answers = queues.iter().flat_map(|&queue| rig[queue].answers.values());
    assert_eq!(answers.map(|answer| answer.status).collect::<Vec<_>>(), [Status::SUCCESS; WRITES as usize]);
    assert!(
        drive.contents(0, WRITES as u32 + 8) == [pattern(1, 1).repeat(WRITES as usize), zeros(8)].concat()
    );
    let late = rig.dial(&host);
    rig.until(|rig| rig[late].has_ended);
    assert!(!rig[late].is_ready);
}

#[test]
fn stopping_outlasts_a_stuck_drive_and_a_host_that_does_not_read() {
    let (mut rig, _drive) = Rig::with_drive(1);
    let host = rig.host();
    let (session, queues) = pile_up(&mut rig, &host);
    rig.stop_reading(session.admin);
    rig[session.admin].submit(command::keep_alive(), &[]);
    rig.world.ask_to_stop();
    let waited = rig.until(|rig| queues.iter().all(|&queue| rig[queue].has_ended));
    assert!(waited.abs_diff(10 * SECOND) < MILLISECOND, "{waited}");
    rig.wait(3 * SECOND);
    assert!(!rig.world.has_stopped(), "the drive still has frames");
    rig.world.drive_pace = 8;
    assert!(rig.until(|rig| rig.world.has_stopped()) < MILLISECOND);
    assert!(queues.iter().all(|&queue| rig[queue].answers.is_empty()));
}

#[test]
fn no_controller_id_comes_again_after_a_crash() {
    let setup = || Setup { seed: 1, cores: 1, mtu: 1500, storage: vec![Storage::Null { size: 1 << 20 }] };
    let (mut world, mut ids) = (World::new(setup()).unwrap(), BTreeSet::new());
    for controllers in [1, 0, 1, 127, 128, 129, 256, 257, 600, 1] {
        let mut rig = Rig::around(world);
        let host = rig.host();
        for _ in 0..controllers {
            let (id, admin) = rig.controller(&host);
            assert!(ids.insert(id), "{id}");
            rig.reset(admin);
        }
        world = rig.world.crash_and_restart(setup()).unwrap();
    }
}
