//! A host that misbehaves leaves a neighbour at least half of its commands. They are counted over steps of the
//! core, each of which does a bounded batch, and `make bench ARGS=neighbours` measures the same in real time.

use shunt_dataplane::load::LoadConfig;
use shunt_dataplane::sim;
use shunt_fabric::host::command;
use shunt_netstack::MILLISECOND;
use shunt_nvme_spec::Command;
use shunt_nvme_spec::fabrics::ANY_CONTROLLER;

use crate::rig::{BLOCKS, Host, QueueId, Rig, read, write};

const ROUNDS: usize = 1500;

/// The commands that a verified load completes, alone and then beside what `begin` starts and `go_on` keeps up.
#[track_caller]
fn assert_half_is_left<T>(begin: impl Fn(&mut Rig) -> T, go_on: impl Fn(&mut Rig, &mut T)) {
    for (depth, io_size) in [(1, 4096), (32, 4096), (4, 128 << 10)] {
        let [alone, beside] = [false, true].map(|is_troubled| {
            let (mut rig, _drive) = Rig::with_drive(1);
            let mut trouble = is_troubled.then(|| begin(&mut rig));
            rig.wait(10 * MILLISECOND);
            let load = rig.world.add_load(&LoadConfig { io_size, ..sim::load(depth) }).unwrap();
            rig.until(|rig| rig.world.completed() >= 50);
            let before = rig.world.completed();
            for _ in 0..ROUNDS {
                trouble.iter_mut().for_each(|trouble| go_on(&mut rig, trouble));
                rig.round(0);
            }
            let completed = rig.world.completed() - before;
            rig.world.stop_load(load).unwrap();
            completed
        });
        println!("depth {depth} of {io_size} bytes: {alone} alone, {beside} beside it");
        assert!(alone >= 50 && 2 * beside >= alone);
    }
}

fn stall(rig: &mut Rig, host: &Host, queues: u16, command: Command) {
    let (controller, _) = rig.controller(host);
    for qid in 1..=queues {
        let queue = rig.io_queue(host, controller, qid);
        rig[queue].withholds_data = true;
        rig.stop_reading(queue);
        (0..32).for_each(|_| _ = rig[queue].submit(command, &[]));
    }
}

#[test]
fn one_that_never_finishes_a_handshake() {
    let begin = |rig: &mut Rig| {
        let host = rig.host();
        for number in 0..1000 {
            let queue = rig.dial(&host);
            // Nothing, half of its first PDU, or all of that and no Connect.
            rig[queue].out.truncate(number % 3 * 64);
            rig.round(0);
        }
    };
    assert_half_is_left(begin, |_, ()| ());
}

#[test]
fn one_that_never_answers_an_r2t() {
    let begin = |rig: &mut Rig| {
        let host = rig.host();
        stall(rig, &host, 128, write(BLOCKS - 256, 256));
    };
    assert_half_is_left(begin, |_, ()| ());
}

#[test]
fn one_that_never_reads() {
    let begin = |rig: &mut Rig| {
        let host = rig.host();
        stall(rig, &host, 128, read(BLOCKS - 256, 256));
    };
    assert_half_is_left(begin, |_, ()| ());
}

#[test]
fn one_that_never_reads_and_states_many_names() {
    let begin = |rig: &mut Rig| {
        let mut host = rig.host();
        for name in 0..16 {
            host.options.host = format!("nqn.2026-12.org.example:alias-{name}").parse().unwrap();
            stall(rig, &host, 4, read(BLOCKS - 256, 256));
        }
    };
    assert_half_is_left(begin, |_, ()| ());
}

#[test]
fn one_that_connects_and_drops_in_a_loop() {
    let begin = |rig: &mut Rig| {
        let host = rig.host();
        let queues: Vec<_> = (0..16).map(|_| rig.dial(&host)).collect();
        (host, queues)
    };
    assert_half_is_left(begin, |rig, (host, queues): &mut (Host, Vec<QueueId>)| {
        for queue in queues {
            if !rig[*queue].answers.is_empty() || rig[*queue].has_ended {
                rig.reset(*queue);
                *queue = rig.dial(host);
            } else if rig[*queue].is_ready && rig[*queue].outstanding() == 0 {
                let (connect, data) = command::connect(&host.options, ANY_CONTROLLER, 0, 32);
                rig[*queue].submit(connect, &data);
            }
        }
    });
}
