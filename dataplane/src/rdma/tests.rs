//! The target's RDMA lane and shunt's host, on the simulated fabric.

use allocation_counter::measure;
use shunt_fabric::host::{Error, Network, Op, Options};
use shunt_fabric::rdma::Request;
use shunt_netstack::{MILLISECOND, Nanos, SECOND};
use shunt_nvme_spec::{Command, SglDescriptor, Status, opcode};
use zerocopy::IntoBytes;

use crate::host::Recipient;
use crate::load::LoadConfig;
use crate::sim::{
    self, Abilities, Addressing, Conduct, Halted, Pace, Setup, SimConfig, SimDrive, SimHost, Storage, World,
};

const RDMA: usize = 1;

/// Port 0 is on TCP.
fn halted(storage: Storage) -> Halted {
    let mut halted = Halted::new(Setup { seed: 1, cores: 2, mtu: 1500, storage: vec![storage] });
    halted.add_port();
    halted.use_rdma(RDMA);
    halted
}

fn ram() -> World {
    halted(Storage::Ram { size: 64 << 20 }).start().unwrap()
}

fn drive(addressing: Addressing) -> Storage {
    Storage::Drive(SimDrive::new(SimConfig { addressing, pace: Pace::Stepped, ..SimConfig::default() }))
}

fn load(depth: usize, io_size: usize) -> LoadConfig {
    LoadConfig { target: sim::port_address(RDMA), io_size, queues: 2, ..sim::load(depth) }
}

/// It only reads, so it spoils nothing that another verifies.
fn neighbour() -> LoadConfig {
    LoadConfig { read_percent: 100, verify: false, ..load(4, 4096) }
}

fn options(machine: u8) -> Options {
    let host = format!("nqn.2026-12.org.example:host{machine}").parse().unwrap();
    Options {
        io_queues: 2,
        keep_alive_ms: 2000,
        timeout_ms: 1000,
        ..Options::new(host, [machine; 16], sim::subsystem())
    }
}

#[track_caller]
fn until(world: &mut World, host: &mut SimHost, holds: impl Fn(&mut World, &mut SimHost) -> bool) {
    let start = world.now;
    while !holds(world, host) {
        assert!(world.now < start + 60 * SECOND, "{:?}", host.initiator().ending());
        let limit = if host.step(world.now) { 0 } else { MILLISECOND };
        world.round(limit).unwrap();
    }
}

fn connect(world: &mut World, port: usize, machine: u8) -> SimHost {
    let mut host = world.boot_host(machine, port, options(machine)).unwrap();
    until(world, &mut host, |_, host| host.is_live());
    host
}

#[track_caller]
fn run(world: &mut World, host: &mut SimHost, op: Op, buffer: Vec<u8>) -> Vec<u8> {
    host.initiator().submit(0, op, buffer, 0).unwrap();
    until(world, host, |_, host| host.initiator().completed() > 0);
    let completion = host.initiator().completion().unwrap();
    completion.result.unwrap();
    completion.buffer
}

fn pass(world: &mut World, time: Nanos) {
    let until = world.now + time;
    while world.now < until {
        world.round(10 * MILLISECOND).unwrap();
    }
}

fn free_frames(world: &mut World) -> u64 {
    world.snapshot().ports[RDMA].frames_free
}

fn write(lba: u64) -> Op {
    Op::Write { lba, fua: false }
}

#[test]
fn any_size_reaches_any_drive_without_a_copy_and_within_the_devices_limits() {
    let small = Abilities { depth: 3, reads: 1, pieces: 1, receives: 4 };
    for abilities in [Abilities::default(), small, Abilities { depth: 17, reads: 3, pieces: 5, receives: 64 }]
    {
        for (addressing, io_size) in [
            (Addressing::Prp, 512),
            (Addressing::DwordSgl, 4096),
            (Addressing::DwordSgl, 4608),
            (Addressing::Prp, 128 << 10),
        ] {
            let mut halted = halted(drive(addressing));
            halted.rdma = abilities;
            let mut world = halted.start().unwrap();
            pass(&mut world, MILLISECOND);
            let free = free_frames(&mut world);
            world.add_load(&load(32, io_size)).unwrap();
            world.run(if io_size > 8192 { 400 } else { 3000 }).unwrap();
            assert!(world.stop_load(0).unwrap().verified > 0);
            pass(&mut world, SECOND);
            assert_eq!(world.snapshot().totals.io.copied_bytes, 0, "{abilities:?} {io_size}");
            assert_eq!((world.fabric().queue_pairs(), free_frames(&mut world)), (0, free));
        }
    }
}

#[test]
fn commands_that_wait_for_frames_lose_nothing() {
    for io_size in [4096, 128 << 10] {
        let mut halted = halted(drive(Addressing::Prp));
        halted.lane_frames = 1024;
        let mut world = halted.start().unwrap();
        world.drive_pace = 1;
        world
            .add_load(&LoadConfig { queues: 6, ..load(if io_size == 4096 { 127 } else { 8 }, io_size) })
            .unwrap();
        world.run(if io_size == 4096 { 5000 } else { 400 }).unwrap();
        assert!(world.stop_load(0).unwrap().verified > 0);
    }
}

#[test]
fn both_transports_have_the_same_data_and_the_same_fused_commands() {
    let mut world = ram();
    let (mut tcp, mut rdma) = (connect(&mut world, 0, 2), connect(&mut world, RDMA, 3));
    for len in [512, 4096, 16 << 10] {
        let [old, new] = [1, 2].map(|byte| vec![byte; len]);
        run(&mut world, &mut tcp, write(0), old.clone());
        rdma.initiator().submit_fused(1, 0, [old, new.clone()], [0, 1]).unwrap();
        until(&mut world, &mut rdma, |_, host| host.initiator().completed() == 2);
        assert!(std::iter::from_fn(|| rdma.initiator().completion()).all(|done| done.result.is_ok()));
        assert_eq!(run(&mut world, &mut tcp, Op::Read { lba: 0 }, vec![0; len]), new);
    }
    run(&mut world, &mut rdma, Op::Trim { lba: 0, blocks: 8 }, Vec::new());
    run(&mut world, &mut rdma, Op::Flush, Vec::new());
}

#[test]
fn a_warm_core_allocates_nothing_per_io() {
    for (io_size, read_percent) in [(4096, 0), (4096, 100), (32 << 10, 0), (32 << 10, 100)] {
        let mut world = halted(drive(Addressing::Prp)).start().unwrap();
        world.add_load(&LoadConfig { read_percent, ..load(8, io_size) }).unwrap();
        world.run(4000).unwrap();
        let (until, mut allocations) = (world.completed() + 1000, 0);
        while world.completed() < until {
            allocations += measure(|| _ = world.step_cores()).count_total;
            world.step_rest().unwrap();
        }
        assert_eq!(allocations, 0, "{io_size}");
    }
}

#[test]
fn a_bad_key_or_a_vanished_host_ends_only_its_own_queues_and_frees_their_frames() {
    for (conduct, cause) in [(Conduct::Keyless, "refuses a key"), (Conduct::Silent, "no longer answers")] {
        for op in [write(0), Op::Read { lba: 0 }] {
            let mut world = ram();
            let mut host = connect(&mut world, RDMA, 9);
            let mut other = connect(&mut world, RDMA, 10);
            run(&mut world, &mut other, write(0), vec![7; 64 << 10]);
            world.fabric().set_conduct(0, Conduct::Stalled);
            host.initiator().submit(0, op, vec![1; 64 << 10], 0).unwrap();
            host.step(world.now);
            pass(&mut world, MILLISECOND);
            let free = free_frames(&mut world);
            world.fabric().set_conduct(0, conduct);
            until(&mut world, &mut other, |world, _| world.fabric().queue_pairs() == 3);
            assert_eq!(run(&mut world, &mut other, Op::Read { lba: 0 }, vec![0; 64 << 10]), [7; 64 << 10]);
            assert_eq!((other.initiator().reconnections(), free_frames(&mut world)), (0, free + 16 + 3 * 2));
            let events = format!("{:?}", world.snapshot().events);
            assert!(conduct == Conduct::Silent || events.contains(cause), "{events}");
        }
    }
}

#[test]
fn a_host_without_keep_alive_is_probed_and_stays_until_it_vanishes() {
    let mut world = ram();
    let mut host = world.boot_host(9, RDMA, Options { keep_alive_ms: 0, ..options(9) }).unwrap();
    until(&mut world, &mut host, |_, host| host.is_live());
    pass(&mut world, 40 * SECOND);
    run(&mut world, &mut host, Op::Flush, Vec::new());
    world.fabric().set_conduct(0, Conduct::Silent);
    pass(&mut world, 20 * SECOND);
    assert_eq!((world.fabric().queue_pairs(), world.snapshot().controllers.len()), (0, 0));
}

#[test]
fn a_frame_is_held_for_as_long_as_the_device_may_use_it() {
    let mut world = ram();
    let mut slow = connect(&mut world, RDMA, 9);
    let data = Vec::from_iter((0..128 << 10).map(|at: u32| (at % 251) as u8));
    run(&mut world, &mut slow, write(0), data.clone());
    world.add_load(&neighbour()).unwrap();
    world.fabric().set_conduct(0, Conduct::Stalled);
    slow.initiator().submit(0, Op::Read { lba: 0 }, vec![0; data.len()], 0).unwrap();
    slow.initiator().submit(1, write(1024), data.clone(), 1).unwrap();
    slow.step(world.now);
    world.run(2000).unwrap();
    world.fabric().set_conduct(0, Conduct::Sound);
    until(&mut world, &mut slow, |_, host| host.initiator().completed() == 2);
    assert!(
        std::iter::from_fn(|| slow.initiator().completion())
            .all(|done| done.result.is_ok() && done.buffer == data)
    );
    assert!(run(&mut world, &mut slow, Op::Read { lba: 1024 }, vec![0; data.len()]) == data);
}

#[test]
fn a_stalled_host_leaves_frames_for_others_and_loses_its_own_in_the_end() {
    let mut halted = halted(Storage::Ram { size: 64 << 20 });
    halted.lane_frames = 1024;
    let mut world = halted.start().unwrap();
    pass(&mut world, MILLISECOND);
    let free = free_frames(&mut world);
    let mut slow = connect(&mut world, RDMA, 9);
    world.fabric().set_conduct(0, Conduct::Stalled);
    for tag in 0..60 {
        let op = if tag % 4 < 2 { write(0) } else { Op::Read { lba: 0 } };
        slow.initiator().submit(tag % 2, op, vec![0; 128 << 10], 0).unwrap();
    }
    slow.step(world.now);
    world.add_load(&neighbour()).unwrap();
    let start = world.now;
    world.run(1000).unwrap();
    assert!(world.now - start < 100 * MILLISECOND);
    world.stop_load(0).unwrap();
    pass(&mut world, 40 * SECOND);
    assert_eq!((world.fabric().queue_pairs(), free_frames(&mut world)), (0, free));
}

#[test]
fn it_serves_again_when_its_device_returns() {
    let mut world = ram();
    let mut host = connect(&mut world, RDMA, 9);
    for round in 1..=2 {
        (0..20).for_each(|tag| {
            host.initiator().submit(tag % 2, write(64 * tag as u64), vec![round; 32 << 10], 0).unwrap()
        });
        host.step(world.now);
        (0..round + 1).for_each(|_| world.round(0).unwrap());
        world.fabric().set_unplugged(true);
        until(&mut world, &mut host, |world, _| world.fabric().queue_pairs() == 0);
        pass(&mut world, MILLISECOND);
        let port = world.snapshot().ports.remove(RDMA);
        assert_eq!(port.frames_free, port.frames);
        world.fabric().set_unplugged(false);
        until(&mut world, &mut host, |_, host| host.is_live() && host.initiator().completed() == 20);
        assert!(std::iter::from_fn(|| host.initiator().completion()).all(|done| done.result.is_ok()));
        assert_eq!(
            run(&mut world, &mut host, Op::Read { lba: 64 * 19 }, vec![0; 32 << 10]),
            [round; 32 << 10]
        );
    }
}

#[test]
fn a_failed_queue_pair_stays_until_the_device_has_flushed_it_or_has_had_long_enough() {
    for (tells, wait) in [(true, 100 * MILLISECOND), (false, 2 * SECOND)] {
        let mut world = ram();
        let mut net = world.carrier(9, sim::port_address(RDMA));
        let connection = net.open(world.now, Request { qid: 0, size: 32, controller: 0 }).unwrap();
        pass(&mut world, 100 * MILLISECOND);
        world.fabric().set_tells_of_flushes(false);
        net.close(connection);
        pass(&mut world, SECOND);
        assert_eq!(world.fabric().queue_pairs(), 1);
        world.fabric().set_tells_of_flushes(tells);
        pass(&mut world, wait);
        assert_eq!(world.fabric().queue_pairs(), 0);
    }
}

#[test]
fn a_target_that_stops_closes_its_queue_pairs() {
    let mut world = ram();
    let mut host = connect(&mut world, RDMA, 9);
    world.ask_to_stop();
    until(&mut world, &mut host, |world, _| world.has_stopped());
    assert_eq!(world.fabric().queue_pairs(), 0);
}

#[derive(Default)]
struct Heard {
    messages: Vec<Vec<u8>>,
    is_closed: bool,
}

impl Recipient for Heard {
    fn receive(&mut self, _: usize, bytes: &[u8], _: Nanos, _: &mut dyn Network) {
        self.messages.push(bytes.into());
    }

    fn closed(&mut self, _: usize, _: Error, _: Nanos, _: &mut dyn Network) {
        self.is_closed = true;
    }
}

#[test]
fn a_capsule_that_is_too_long_ends_its_queue_and_a_stray_command_only_fails() {
    let mut world = ram();
    world.add_load(&load(4, 4096)).unwrap();
    for (len, is_fatal) in [(4096, false), (4097, true)] {
        let (mut net, mut heard) = (world.carrier(9, sim::port_address(RDMA)), Heard::default());
        let connection = net.open(world.now, Request { qid: 0, size: 32, controller: 0 }).unwrap();
        let mut exchange = |net: &mut dyn crate::host::Carrier, heard: &mut Heard| {
            for _ in 0..1000 {
                net.transmit(world.now);
                world.round(MILLISECOND).unwrap();
                net.deliver(world.now, heard);
            }
        };
        exchange(&mut *net, &mut heard);
        let data = SglDescriptor::new(SglDescriptor::IN_CAPSULE, 0, len);
        net.write(
            connection,
            Command { opcode: opcode::nvm::WRITE, flags: 0x40, data, ..Command::default() }.as_bytes(),
        );
        net.write_payload(connection, &vec![0; len as usize]);
        exchange(&mut *net, &mut heard);
        assert_eq!((heard.is_closed, heard.messages.len()), (is_fatal, if is_fatal { 1 } else { 2 }));
        let status =
            heard.messages.get(1).map(|bytes| Status::from_wire(u16::from_le_bytes([bytes[14], bytes[15]])));
        assert!(status.is_none_or(|status| !status.is_success()));
        net.close(connection);
    }
    assert!(world.stop_load(0).unwrap().verified > 0);
}
