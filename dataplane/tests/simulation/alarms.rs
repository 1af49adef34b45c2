//! Each check can fail: it is shown a history, or a fault that nobody has announced, which breaks its promise.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use shunt_dataplane::sim::{Errors, mac};
use shunt_fabric::host::Failure;
use shunt_netstack::SECOND;
use shunt_nvme_pcie::Device;
use shunt_nvme_spec::Status;
use shunt_nvme_spec::registers::offset;

use crate::model::{Action, Cause, CommandId, HostSet, Medium, Model};
use crate::plan::Machines;
use crate::simulation::Simulation;
use crate::switch::TARGET;

const ZEROS: [u8; 512] = [0; 512];
const CACHED: Action = Action::Write { fua: false };
const DURABLE: Action = Action::Write { fua: true };

#[track_caller]
fn assert_alarm(words: &str, act: impl FnOnce()) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(act)) else { panic!("nothing says {words:?}") };
    let message = panic.downcast_ref::<String>().expect("it is formatted");
    assert!(message.contains(words), "{message}");
}

/// One host's commands of one block each.
struct History(Model);

impl History {
    fn on(medium: Medium) -> Self {
        let mut model = Model::default();
        model.add_namespace(ZEROS.len(), 4, medium);
        Self(model)
    }

    fn begin(&mut self, action: Action, lba: u64) -> (CommandId, Vec<u8>) {
        self.0.begin(SECOND, 0, 0, action, lba..lba + 1)
    }

    fn answer(&mut self, id: CommandId, data: &[u8]) {
        self.0.judge(id, Ok(0), data);
        self.0.end(id, true, "it was answered");
    }

    fn run(&mut self, action: Action, lba: u64) -> Vec<u8> {
        let (id, data) = self.begin(action, lba);
        self.answer(id, &[]);
        data
    }

    fn read(&mut self, lba: u64, found: &[u8]) {
        let (id, _) = self.begin(Action::Read, lba);
        self.answer(id, found);
    }
}

#[test]
fn a_read_must_find_the_newest_write_to_its_own_block() {
    let mut history = History::on(Medium::Cached);
    let [old, new, neighbour] = [0, 0, 1].map(|lba| history.run(CACHED, lba));
    let torn = [&new[..256], &old[256..]].concat();
    history.read(0, &new);
    assert_alarm("lost write", || history.read(0, &old));
    assert_alarm("lost write", || history.read(0, &ZEROS));
    assert_alarm("foreign bytes", || history.read(0, &neighbour));
    assert_alarm("foreign bytes", || history.read(0, &torn));
    assert_alarm("foreign bytes", || history.0.check_landing(0, 0, &neighbour));
    history.run(Action::WriteZeroes, 0);
    assert_alarm("lost write", || history.read(0, &new));
}

#[test]
fn a_power_cut_excuses_only_what_was_cached() {
    for (medium, actions, is_durable) in [
        (Medium::Cached, &[CACHED][..], false),
        (Medium::Cached, &[Action::Flush, CACHED], false),
        (Medium::Cached, &[CACHED, Action::Flush], true),
        (Medium::Cached, &[DURABLE], true),
        (Medium::Uncached, &[CACHED], true),
        (Medium::Ram, &[DURABLE, Action::Flush], false),
    ] {
        let mut history = History::on(medium);
        actions.iter().for_each(|&action| drop(history.run(action, 0)));
        history.0.lose_cache(0);
        if is_durable {
            assert_alarm("lost write", || history.read(0, &ZEROS));
        } else {
            history.read(0, &ZEROS);
        }
    }
}

#[test]
fn a_copy_must_bring_the_newest_write_to_its_source_in_time() {
    let mut history = History::on(Medium::Cached);
    let [old, new, other, replaced] = [0, 0, 1, 2].map(|lba| history.run(CACHED, lba));
    let copy = history.0.begin_copy(SECOND, 0, 0, false, 2, vec![0]);
    history.0.check_landing(0, 2, &new);
    history.answer(copy, &[]);
    history.read(2, &new);
    let later = history.run(CACHED, 0);
    for stale in [&old, &later, &replaced] {
        assert_alarm("lost write", || history.read(2, stale));
    }
    assert_alarm("foreign bytes", || history.read(2, &other));
    assert_alarm("late write", || history.0.check_landing(0, 2, &new));
}

#[test]
fn a_flush_must_not_hide_a_loss() {
    let mut history = History::on(Medium::Cached);
    history.run(CACHED, 0);
    history.0.lose_cache_alone(0, &ZEROS.repeat(4));
    assert_alarm("false flush", || drop(history.run(Action::Flush, 0)));
    history.0.accept_loss(0);
    history.run(Action::Flush, 0);
}

#[test]
fn nothing_lands_behind_a_fence() {
    for action in [CACHED, Action::WriteZeroes] {
        let mut history = History::on(Medium::Cached);
        let (id, mut data) = history.begin(action, 0);
        data.resize(ZEROS.len(), 0);
        for cause in [Cause::Reservation, Cause::Change] {
            history.0.bar(0, cause, 1);
            assert_alarm("late write", || history.0.check_landing(0, 0, &data));
            history.0.bar(0, cause, !1);
            history.0.check_landing(0, 0, &data);
        }
        history.answer(id, &[]);
        assert_alarm("late write", || history.0.check_landing(0, 0, &data));
    }
}

#[test]
fn an_error_must_be_true_and_have_its_own_cause() {
    let failed = |status| Err(Failure::Status(status));
    let mut history = History::on(Medium::Cached);
    let (id, data) = history.begin(Action::FusedWrite, 0);
    history.0.judge(id, failed(Status::ABORTED_FAILED_FUSED), &[]);
    history.0.check_landing(0, 0, &data);
    assert_alarm("aborted write", || history.0.judge(id, failed(Status::ABORTED_FAILED_FUSED), &[]));

    history.0.begin_trouble(0, Cause::Drive);
    history.0.judge(id, failed(Status::WRITE_FAULT), &[]);
    assert_alarm("error without a cause", || history.0.judge(id, failed(Status::RESERVATION_CONFLICT), &[]));
    history.0.end_trouble(0, 0, Cause::Drive);
    assert_alarm("error without a cause", || history.0.judge(id, failed(Status::WRITE_FAULT), &[]));
}

/// A calm target whose first namespace is on a drive with a cache, and has just had FUA writes.
fn calm() -> Simulation {
    let mut rng = Rng::with_seed(0);
    let mut draws = std::iter::repeat_with(|| Machines::draw(&mut rng));
    let machines = draws.find(|it| it.drives.first().is_some_and(|drive| drive.volatile_cache)).unwrap();
    let mut simulation = Simulation::new(machines, rng);
    simulation.check_recovery();
    simulation
}

#[test]
fn the_checks_see_what_the_machines_do() {
    type Harm = fn(&mut Simulation);
    let harms: [(&str, Harm); 5] = [
        ("lost write", |it| {
            let id = it.hosts[0].submit(it.world.now, &mut it.model, CACHED, 0..1);
            assert!(it.run_for(SECOND, |it| it.model.outcome(id) == Some(true)));
            it.world.restart(|world| {
                let halted = world.kill();
                it.drives[0].cut_power(0.0);
                halted
            });
        }),
        ("late write", |it| it.model.bar(0, Cause::Change, HostSet::MAX)),
        ("error without a cause", |it| {
            it.drives[0].device.set_errors(Some(Errors {
                status: Status::WRITE_FAULT,
                share: 1.0,
                late: false,
            }))
        }),
        ("stuck", |it| it.switch.borrow_mut().target_is_down = true),
        ("the drive complains", |it| _ = it.drives[0].device.read(offset::DOORBELLS)),
    ];
    for (words, harm) in harms {
        let mut simulation = calm();
        harm(&mut simulation);
        assert_alarm(words, || simulation.check_recovery());
    }
}

#[test]
fn frames_that_a_nic_never_returns_are_a_leak() {
    let mut simulation = calm();
    simulation.world.wire.stalled.push(mac(TARGET));
    simulation.hosts[0].submit(simulation.world.now, &mut simulation.model, Action::Read, 0..8);
    simulation.run_for(SECOND / 10, |_| false);
    assert_alarm("leak", || drop(simulation.check_departure()));
}
