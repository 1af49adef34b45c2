//! The host against a whole target, on a simulated clock and network.

use std::cell::Cell;
use std::rc::Rc;

use allocation_counter::measure;
use shunt_fabric::host::Options;
use shunt_netstack::link::memory::Faults;
use shunt_netstack::{MILLISECOND, SECOND};

use super::*;
use crate::sim::{self, Pace, Setup, SimConfig, SimDrive, Storage, World};

const PAGE: usize = 4096;

struct Rig {
    world: World,
    host: Pump<Vec<u8>>,
    /// The wire drops everything.
    cut: Rc<Cell<bool>>,
    /// By the host.
    allocations: u64,
}

fn options() -> Options {
    let host = "nqn.2026-12.org.example:host".parse().unwrap();
    Options { keep_alive_ms: 2000, timeout_ms: 1000, ..Options::new(host, [1; 16], sim::subsystem()) }
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

fn write(lba: u64) -> Op {
    Op::Write { lba, fua: false }
}

impl Rig {
    fn new(options: Options) -> Self {
        Self::on(Storage::Ram { size: 64 << 20 }, options)
    }

    fn on(storage: Storage, options: Options) -> Self {
        let mut world = World::new(Setup { seed: 1, cores: 1, mtu: 1500, storage: vec![storage] }).unwrap();
        let host = Pump::new(options, carrier(world.add_machine(), sim::TARGET, ())).unwrap();
        let cut = Rc::new(Cell::new(false));
        let is_cut = Rc::clone(&cut);
        world.wire.set_filter(move |_| !is_cut.get());
        let mut rig = Self { world, host, cut, allocations: 0 };
        rig.until(|host| host.is_live());
        rig
    }

    fn round(&mut self) {
        let (now, mut busy) = (self.world.now, false);
        self.allocations += measure(|| busy = self.host.receive(now) | self.host.transmit(now)).count_total;
        let due = if busy { now } else { self.host.deadline().unwrap_or(Nanos::MAX) };
        self.world.round(due.saturating_sub(now).min(100 * MILLISECOND)).unwrap();
    }

    /// Returns how many milliseconds it took.
    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Initiator<Vec<u8>>) -> bool) -> u64 {
        let start = self.world.now;
        while !holds(&self.host.initiator) {
            assert!(self.world.now < start + 200 * SECOND, "{:?}", self.host.initiator.ending());
            self.round();
        }
        (self.world.now - start) / MILLISECOND
    }

    fn pass(&mut self, time: Nanos) {
        let until = self.world.now + time;
        while self.world.now < until {
            self.round();
        }
    }

    fn submit(&mut self, op: Op, buffer: Vec<u8>) {
        self.host.initiator.submit(0, op, buffer, 0).unwrap();
    }

    #[track_caller]
    fn next(&mut self) -> Completion<Vec<u8>> {
        self.until(|host| host.completed() > 0);
        self.host.initiator.completion().unwrap()
    }

    #[track_caller]
    fn run(&mut self, op: Op, buffer: Vec<u8>) -> Vec<u8> {
        self.submit(op, buffer);
        let completion = self.next();
        completion.result.unwrap();
        completion.buffer
    }

    /// Writes `count` extents from all queues at once, and reads them back. Calls `meanwhile` after each.
    fn verify(&mut self, queues: usize, count: u64, len: usize, mut meanwhile: impl FnMut(&mut Self, u64)) {
        for is_write in [true, false] {
            for tag in 0..count {
                let lba = tag * len as u64 / 512;
                let (op, buffer) =
                    if is_write { (write(lba), pattern(tag, len)) } else { (Op::Read { lba }, vec![0; len]) };
                self.host.initiator.submit(tag as usize % queues, op, buffer, tag).unwrap();
            }
            for index in 0..count {
                let Completion { tag, queue, buffer, result, .. } = self.next();
                assert_eq!((result, queue), (Ok(0), tag as usize % queues));
                assert!(buffer == pattern(tag, len));
                meanwhile(self, index);
            }
        }
    }
}

#[test]
fn data_survives_a_bad_network_with_any_options() {
    for (index, len) in [512, 8192, 8704, 128 << 10].into_iter().enumerate() {
        let digests = Digests { header: index & 1 != 0, data: index & 2 != 0 };
        let sq_flow_control = index % 3 == 0;
        let mut rig =
            Rig::new(Options { io_queues: 3, digests, sq_flow_control, timeout_ms: 30_000, ..options() });
        rig.world.wire.faults =
            Faults { loss: 0.02, corruption: 0.01, reordering: 0.02, lateness: 300_000, ..Faults::default() };
        rig.verify(3, 90, len, |_, _| ());
        assert_eq!(rig.host.initiator.reconnections(), 0);
    }
}

#[test]
fn more_queues_and_depth_than_the_target_has_wait_in_the_host() {
    let mut rig = Rig::new(Options { io_queues: 130, depth: 300, ..options() });
    let controller = rig.host.initiator.controller();
    assert_eq!((controller.io_queues, controller.max_depth), (128, 127));
    rig.verify(1, 300, 512, |_, _| ());
    // These need more frames than the host has.
    rig.verify(130, 3000, 8192, |_, _| ());
}

#[test]
fn a_warm_host_allocates_nothing_per_io() {
    for len in [PAGE, 32 << 10] {
        let mut rig = Rig::new(Options { digests: Digests { header: true, data: true }, ..options() });
        (0..32).for_each(|index| rig.submit(write(index * 64), vec![1; len]));
        for index in 0..3000 {
            rig.allocations *= u64::from(index != 2000);
            let (buffer, lba) = (rig.next().buffer, index % 32 * 64);
            let op = if index % 128 < 64 { write(lba) } else { Op::Read { lba } };
            rig.allocations += measure(|| rig.submit(op, buffer)).count_total;
        }
        assert_eq!(rig.allocations, 0, "{len} bytes");
    }
}

#[test]
fn an_idle_controller_is_kept_alive_and_then_shut_down_after_its_commands() {
    let mut rig = Rig::new(options());
    rig.pass(60 * SECOND);
    rig.submit(write(0), pattern(1, 64 << 10));
    rig.host.initiator.shut_down();
    assert_eq!(rig.host.initiator.submit(0, Op::Flush, vec![], 0).unwrap_err().reason, Refusal::Ended);
    rig.until(|host| host.ending() == Some(&Error::ShutDown));
    assert_eq!((rig.next().result, rig.host.initiator.reconnections()), (Ok(0), 0));
    rig.pass(SECOND);
    assert_eq!(rig.world.snapshot().controllers, []);
}

#[test]
fn outages_under_load_lose_nothing() {
    let mut rig = Rig::new(Options { io_queues: 2, ..options() });
    rig.verify(2, 64, 32 << 10, |rig, index| {
        if index == 5 {
            rig.cut.set(true);
            rig.pass(20 * SECOND);
            rig.cut.set(false);
        }
    });
    assert_eq!(rig.host.initiator.reconnections(), 2);
}

#[test]
fn a_write_is_retried_only_once_the_silent_controller_has_expired() {
    for (op, is_held) in [(write(0), true), (Op::Read { lba: 0 }, false)] {
        let mut rig = Rig::new(options());
        // Until all is acknowledged, so that no retransmission of the target's draws a reset later.
        rig.pass(300 * MILLISECOND);
        rig.cut.set(true);
        rig.submit(op, pattern(1, PAGE));
        assert_eq!(rig.until(|host| !host.is_live()), 1000);
        // The resets are lost, and the old controller lives on.
        rig.pass(10 * MILLISECOND);
        rig.cut.set(false);
        let waited = rig.until(|host| host.completed() > 0);
        assert!(if is_held { waited >= 5800 } else { waited < 1000 }, "{waited} ms");
        assert_eq!(rig.world.snapshot().controllers.len(), if is_held { 1 } else { 2 });
        let done = rig.next();
        assert_eq!(done.result, Ok(0));
        assert!(rig.run(Op::Read { lba: 0 }, vec![9; PAGE]) == done.buffer);
    }
}

#[test]
fn a_raw_command_is_not_sent_twice() {
    let mut rig = Rig::new(options());
    let raw = Op::Raw(shunt_fabric::host::command::write(0, 0, 8, 9, false).into());
    rig.run(raw, pattern(1, PAGE));
    rig.cut.set(true);
    rig.submit(raw, pattern(2, PAGE));
    rig.until(|host| !host.is_live());
    rig.cut.set(false);
    assert_eq!(rig.next().result, Err(Failure::Interrupted));
    assert!(rig.run(Op::Read { lba: 0 }, vec![0; PAGE]) == pattern(1, PAGE));
}

#[test]
fn a_command_that_hangs_the_target_ends_after_its_retries() {
    let drive = SimDrive::new(SimConfig { pace: Pace::Stepped, ..SimConfig::default() });
    let mut rig = Rig::on(Storage::Drive(drive), Options { retries: 0, ..options() });
    rig.world.drive_pace = 0;
    rig.submit(Op::Read { lba: 0 }, vec![0; PAGE]);
    assert!(rig.until(|host| !host.is_live()) >= 1000);
    rig.world.drive_pace = 8;
    assert_eq!(rig.next().result, Err(Failure::Interrupted));
    rig.run(Op::Read { lba: 0 }, vec![0; PAGE]);
}

#[test]
fn attempts_slow_down_and_then_end_with_every_buffer_returned() {
    let mut rig = Rig::new(Options { reconnect_ms: 60_000, ..options() });
    let attempts = Rc::new(Cell::new(0));
    let (count, mut ports) = (Rc::clone(&attempts), std::collections::BTreeSet::new());
    rig.world.wire.set_filter(move |packet| {
        if packet.len() > 47 && packet[12..14] == [8, 0] && packet[47] & 2 != 0 {
            ports.insert([packet[34], packet[35]]);
            count.set(ports.len());
        }
        // Only ARP goes through.
        packet[12..14] == [8, 6]
    });
    rig.submit(write(0), pattern(1, PAGE));
    rig.until(|host| !host.is_live());
    rig.submit(write(8), pattern(2, PAGE));
    let took = rig.until(|host| host.ending().is_some());
    assert!((59_900..=61_100).contains(&took), "{took} ms");
    // Each takes its second, after pauses of 0.1, 0.2, ... 3.2, 5, 5, ... seconds.
    assert!((8..=15).contains(&attempts.get()), "{attempts:?}");
    assert_eq!(rig.host.initiator.ending(), Some(&Error::TimedOut("starting NVMe/TCP")));
    for seed in [1, 2] {
        let Completion { buffer, result, .. } = rig.next();
        assert!(result == Err(Failure::Interrupted) && buffer == pattern(seed, PAGE));
    }
}

#[test]
fn a_bad_data_digest_costs_a_retry_in_either_direction() {
    for (op, retries) in [(write(0), 1), (Op::Read { lba: 0 }, 1), (write(0), 0), (Op::Read { lba: 0 }, 0)] {
        let mut rig =
            Rig::new(Options { digests: Digests { header: true, data: true }, retries, ..options() });
        let data = rig.run(write(0), pattern(1, PAGE));
        let mut is_spoilt = false;
        // Swapping two words keeps TCP's checksum.
        rig.world.wire.set_filter(move |packet| {
            if packet.len() > 1000 && !std::mem::replace(&mut is_spoilt, true) {
                packet[900..904].rotate_left(2);
            }
            true
        });
        rig.submit(op, data.clone());
        let done = rig.next();
        match retries {
            0 => assert_eq!(done.result, Err(Failure::Status(Status::TRANSIENT_TRANSPORT_ERROR))),
            _ => assert!(done.result.is_ok() && done.buffer == data),
        }
    }
}

#[test]
fn what_cannot_be_sent_is_refused_with_its_buffer() {
    let mut rig = Rig::new(Options { depth: 1, ..options() });
    let fabrics = RawCommand::new(0x7f);
    for (queue, op, len, why) in [
        (1, Op::Flush, 0, "no such queue"),
        (0, Op::Read { lba: 0 }, 0, "whole number of blocks"),
        (0, write(0), 513, "whole number of blocks"),
        (0, write(0), (128 << 10) + 512, "longer than one command"),
        (0, Op::Trim { lba: 0, blocks: 0 }, 0, "at least one block"),
        (0, Op::WriteZeroes { lba: 0, blocks: 65_537 }, 0, "1 to 65,536"),
        (0, Op::Raw(fabrics), 0, "the host's own"),
        (0, Op::Raw(RawCommand::new(0)), 512, "does not move data"),
    ] {
        let refused = rig.host.initiator.submit(queue, op, vec![0; len], 0).unwrap_err();
        assert!(refused.to_string().contains(why) && refused.buffer.len() == len, "{op:?}: {refused}");
    }
    rig.submit(Op::Read { lba: u64::MAX }, vec![0; 512]);
    assert_eq!(rig.host.initiator.submit(0, Op::Flush, vec![], 0).unwrap_err().reason, Refusal::Full);
    assert_eq!(rig.next().result, Err(Failure::Status(Status::LBA_OUT_OF_RANGE.dnr())));
}

#[test]
fn fused_pairs_stay_together_in_a_full_queue_and_are_not_sent_twice() {
    let mut rig = Rig::new(Options { depth: 400, ..options() });
    let swap = |rig: &mut Rig, lba, old, new| {
        rig.host.initiator.submit_fused(0, lba, [vec![old; 512], vec![new; 512]], [0, 1]).unwrap()
    };
    // The target's queue has an odd number of places.
    (0..200).for_each(|lba| swap(&mut rig, lba, 0, 1));
    (0..400).for_each(|_| assert_eq!(rig.next().result, Ok(0)));
    rig.run(Op::Compare { lba: 0 }, vec![1; 200 * 512]);

    swap(&mut rig, 0, 0, 2);
    let mut halves = [rig.next(), rig.next()];
    halves.sort_by_key(|half| half.tag);
    let codes = halves
        .map(|half| if let Err(Failure::Status(status)) = half.result { Some(status.code()) } else { None });
    assert_eq!(codes, [Some(Status::COMPARE_FAILURE), Some(Status::ABORTED_FAILED_FUSED)]);

    rig.cut.set(true);
    swap(&mut rig, 0, 1, 3);
    rig.until(|host| !host.is_live());
    rig.cut.set(false);
    assert_eq!([rig.next().result, rig.next().result], [Err(Failure::Interrupted); 2]);
    rig.run(Op::Compare { lba: 0 }, vec![1; 512]);
}
