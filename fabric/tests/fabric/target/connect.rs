//! Who gets a queue, who waits for one, and which controller id they get.

use std::ops::RangeInclusive;

use shunt_fabric::host::command;
use shunt_fabric::limits::*;
use shunt_fabric::target::{Binding, Config, Notice, Refusal};
use shunt_nvme_spec::{Command, Status};

use super::rig::*;

const INVALID: Status = Status::CONNECT_INVALID_PARAMETERS;
const BUSY: (Status, u64) = (Status::CONNECT_CONTROLLER_BUSY, 0);
const OUT_OF_SEQUENCE: Status = Status::COMMAND_SEQUENCE_ERROR;
const IN_DATA: u64 = 1 << 16;

#[test]
fn each_queue_is_bound_as_its_connect_asks() {
    let (mut rig, admin) = Rig::running();
    let bound =
        Binding { qid: 0, size: 32, sq_flow_control: true, controller: 1, subsystem: Some(0), host: 0 };
    assert_eq!(rig.bindings[&admin.queue], bound);
    let io = rig.connect(Connect { attributes: 4, size: 1, ..admin.io(7) });
    assert_eq!(rig.bindings[&io.queue], Binding { qid: 7, size: 2, sq_flow_control: false, ..bound });
    let view = rig.target.controllers().next().unwrap();
    assert_eq!((view.id, view.host.as_str(), view.subsystem, view.io_queues), (1, ALICE, Some(0), 1));
}

#[test]
fn a_host_may_dial_every_queue_at_once() {
    let (mut rig, admin) = Rig::running();
    let pending: Vec<_> = (1..=MAX_IO_QUEUES).rev().map(|qid| rig.dial(admin.io(qid))).collect();
    for connect in pending {
        assert_eq!(rig.answer(connect).unwrap().result(), Ok(admin.id.into()));
    }
}

#[test]
fn a_subsystem_is_closed_except_to_its_hosts() {
    let mut rig = Rig::new();
    for (host, subsystem) in [(STRANGER, DB), (ALICE, CLOSED), ("nqn.2026-12.org.example:bo", DB)] {
        assert_eq!(rig.refusal(Connect::admin(host, subsystem)), (Status::CONNECT_INVALID_HOST.dnr(), 0));
    }
    assert_eq!(rig.controller_ids(), []);
    for (host, name, subsystem) in
        [(BOB, DB, Some(0)), (STRANGER, PUBLIC, Some(1)), (STRANGER, DISCOVERY, None)]
    {
        let admin = rig.connect(Connect::admin(host, name));
        assert_eq!(rig.bindings[&admin.queue].subsystem, subsystem);
    }
}

#[test]
fn a_bad_parameter_is_named_by_its_offset() {
    let (mut rig, admin) = Rig::running();
    let discovery = rig.enabled(Connect::admin(ALICE, DISCOVERY));
    let unterminated = format!("{DB:x<256}");
    let cases = [
        (Connect { size: 0, ..ALICE_DB }, 44),
        (Connect { size: 128, ..ALICE_DB }, 44),
        (Connect { size: 0, ..admin.io(1) }, 44),
        (Connect { size: 0xffff, ..admin.io(1) }, 44),
        (admin.io(MAX_IO_QUEUES + 1), 42),
        (discovery.io(1), 42),
        (Connect { controller: 1, ..ALICE_DB }, IN_DATA | 16),
        (Connect::admin(ALICE, "nqn.2026-12.org.example:none"), IN_DATA | 256),
        (Connect::admin(ALICE, &unterminated), IN_DATA | 256),
        (Connect::admin("alice", PUBLIC), IN_DATA | 512),
        (Connect::admin(&unterminated, PUBLIC), IN_DATA | 512),
    ];
    for (connect, offset) in cases {
        assert_eq!(rig.refusal(connect), (INVALID.dnr(), offset), "{connect:?}");
    }
    assert_eq!(
        rig.refusal(Connect { format: 1, ..ALICE_DB }),
        (Status::CONNECT_INCOMPATIBLE_FORMAT.dnr(), 0)
    );
}

#[test]
fn a_host_without_a_name_goes_by_its_id() {
    let (mut rig, nameless) = (Rig::new(), Connect { host_id: [0x0a; 16], ..Connect::admin("", PUBLIC) });
    let admin = rig.enabled(nameless);
    rig.io_queue(admin, 1);
    let name = rig.target.controllers().next().unwrap().host.to_string();
    assert_eq!(name, "nqn.2014-08.org.nvmexpress:uuid:0a0a0a0a-0a0a-0a0a-0a0a-0a0a0a0a0a0a");
    assert_eq!(rig.refusal(Connect { subsystem: DB, ..nameless }).0, Status::CONNECT_INVALID_HOST.dnr());
}

#[test]
fn an_io_queue_must_match_its_controller_and_may_try_again() {
    let (mut rig, admin) = Rig::running();
    let disabled = rig.connect(ALICE_DB);
    let cases = [
        (Connect { controller: 99, ..admin.io(1) }, IN_DATA | 16),
        (Connect { controller: 0xffff, ..admin.io(1) }, IN_DATA | 16),
        (Connect { subsystem: PUBLIC, ..admin.io(1) }, IN_DATA | 16),
        (Connect { host: BOB, ..admin.io(1) }, IN_DATA | 512),
        (Connect { host_id: [2; 16], ..admin.io(1) }, IN_DATA),
        (disabled.io(1), 42),
    ];
    for (connect, offset) in cases {
        assert_eq!(rig.refusal(connect), (INVALID, offset), "{connect:?}");
    }
    assert_eq!(rig.connect(Connect { host_id: [0; 16], ..admin.io(1) }).id, admin.id);
}

#[test]
fn an_io_queue_must_come_to_its_controllers_port() {
    let mut rig = Rig::with(two_ports());
    let admin = rig.enabled(ALICE_DB);
    rig.origin.port = 1;
    assert_eq!(rig.refusal(admin.io(1)), (INVALID, IN_DATA | 16));
    rig.origin.port = 0;
    rig.io_queue(admin, 1);
}

#[test]
fn connect_comes_first_and_once() {
    let (mut rig, admin) = Rig::running();
    let (unbound, io) = (rig.new_queue(), rig.io_queue(admin, 1));
    for command in [command::get_property(CSTS), command::identify(1, 0), command::read(1, 0, 1, 9)] {
        assert_eq!(rig.run(unbound, command).status, OUT_OF_SEQUENCE.dnr());
    }
    let (connect, data) = ALICE_DB.build();
    let mut status = |queue, command, data| {
        let pending = rig.send(queue, command, data);
        rig.answer(pending).unwrap().status
    };
    assert_eq!(status(admin.queue, connect, &data), OUT_OF_SEQUENCE.dnr());
    assert_eq!(status(io, connect, &data), OUT_OF_SEQUENCE);
    assert_eq!(status(unbound, connect, &data[..512]), Status::DATA_SGL_LENGTH_INVALID.dnr());
    assert_eq!(status(unbound, connect, &data), Status::SUCCESS);
}

#[test]
fn a_fabrics_command_may_have_any_psdt_but_the_reserved_one() {
    let (mut rig, admin) = Rig::running();
    let (connect, data) = ALICE_DB.build();
    for (flags, is_valid) in [(0, true), (0x40, true), (0x80, true), (0xc0, false), (0x41, false)] {
        let property = rig.run(admin.queue, Command { flags, ..command::get_property(CSTS) });
        assert_eq!(property.result(), if is_valid { Ok(1) } else { Err(Status::INVALID_FIELD.dnr()) });
        let queue = rig.new_queue();
        let pending = rig.send(queue, Command { flags, ..connect }, &data);
        let answer = rig.answer(pending).unwrap();
        let refusal = (!answer.status.is_success()).then_some((answer.status, answer.result));
        assert_eq!(refusal, (!is_valid).then_some((INVALID.dnr(), 1)), "Connect never has Invalid Field");
    }
}

#[test]
fn an_admin_queue_may_be_as_small_as_any() {
    let mut rig = Rig::new();
    let admin = rig.enabled(Connect { size: 1, ..ALICE_DB });
    assert_eq!(rig.bindings[&admin.queue].size, 2);
}

#[test]
fn a_refused_name_is_logged_escaped() {
    let mut rig = Rig::new();
    rig.refusal(Connect::admin("a\x1b[2J\n\"", DB));
    let line =
        format!(r#"refused queue 0 of host "a\x1b[2J\n\"" on "{DB}": the host's name is not a valid NQN"#);
    assert_eq!(rig.notices.iter().map(Notice::to_string).collect::<Vec<_>>(), [line]);
}

#[test]
fn a_reused_queue_id_waits_for_the_old_queue_to_drain() {
    let (mut rig, admin) = Rig::running();
    let old = rig.io_queue(admin, 1);
    let held = rig.dial(admin.io(1));
    rig.wait(CONNECT_HOLD - 1);
    rig.close(old);
    assert_eq!(rig.answer(held), None);
    let (command, data) = admin.io(2).build();
    let second = rig.send(held.0, command, &data);
    assert_eq!(rig.answer(second).unwrap().status, OUT_OF_SEQUENCE.dnr());
    rig.io_queue(admin, 2);
    rig.drain(old);
    assert_eq!(rig.answer(held).unwrap().result(), Ok(admin.id.into()));
    assert_eq!(rig.target.deadline(), None);
}

#[test]
fn a_held_connect_fails_in_time_without_dnr() {
    let (mut rig, admin) = Rig::running();
    let [_open, closed] = [1, 2].map(|qid| rig.io_queue(admin, qid));
    rig.close(closed);
    let held = [1, 2].map(|qid| rig.dial(admin.io(qid)));
    rig.wait(CONNECT_HOLD);
    assert_eq!(held.map(|connect| rig.answer(connect).unwrap().status), [OUT_OF_SEQUENCE, BUSY.0]);
}

#[test]
fn a_held_connect_is_forgotten_with_its_queue() {
    let (mut rig, admin) = Rig::running();
    let old = rig.io_queue(admin, 1);
    let held = rig.dial(admin.io(1));
    rig.close(held.0);
    rig.drain(old);
    assert_eq!((rig.answer(held), rig.target.deadline()), (None, None));
}

#[test]
fn only_so_many_connects_are_held() {
    let (mut rig, admin) = Rig::running();
    let old = rig.io_queue(admin, 1);
    rig.close(old);
    let held: Vec<_> = (0..MAX_HELD_CONNECTS).map(|_| rig.dial(admin.io(1))).collect();
    assert_eq!(rig.refusal(admin.io(1)), BUSY);
    rig.drain(old);
    let answered: Vec<_> = held.iter().filter(|&&connect| rig.answer(connect).is_some()).collect();
    assert_eq!(answered, [&held[0]]);
}

#[test]
fn a_reconnecting_host_waits_for_its_old_writes_and_others_do_not() {
    let (mut rig, old) = Rig::running();
    let io = rig.io_queue(old, 1);
    rig.close(old.queue);
    let held = rig.dial(ALICE_DB);
    rig.connect(Connect::admin(BOB, DB));
    rig.connect(Connect::admin(ALICE, PUBLIC));
    assert_eq!(rig.answer(held), None);
    rig.drain(io);
    assert_eq!(rig.answer(held).unwrap().result(), Ok(4));
}

#[test]
fn its_io_queues_wait_too_if_the_old_controller_ends_late() {
    let (mut rig, old) = Rig::running();
    let io = rig.io_queue(old, 1);
    let new = rig.enabled(ALICE_DB);
    rig.close(old.queue);
    let held = rig.dial(new.io(1));
    assert_eq!(rig.answer(held), None);
    rig.drain(io);
    assert_eq!(rig.answer(held).unwrap().result(), Ok(new.id.into()));
}

fn with_ids(ids: RangeInclusive<u16>, first_controller_id: u16) -> Rig {
    let mut config = Config { first_controller_id, ..config() };
    config.subsystems[0].controller_ids = Some(ids);
    Rig::with(config)
}

#[test]
fn controller_ids_go_round_their_range_and_skip_those_in_use() {
    let mut rig = with_ids(10..=12, 11);
    let [first, second] = [(); 2].map(|()| rig.enabled(ALICE_DB));
    let io = rig.io_queue(second, 1);
    rig.close(first.queue);
    rig.close(second.queue);
    let bob = Connect::admin(BOB, DB);
    assert_eq!([first.id, second.id, rig.connect(bob).id, rig.connect(bob).id], [11, 12, 10, 11]);
    assert_eq!(rig.refusal(bob), BUSY, "12 is still draining");
    rig.drain(io);
    assert_eq!(rig.connect(bob).id, 12);
}

#[test]
fn controller_ids_carry_on_after_a_restart() {
    let mut before = Rig::with(Config { first_controller_id: 0xffee, ..config() });
    assert_eq!(before.connect(ALICE_DB).id, 0xffee);
    let mut after = Rig::with(Config { first_controller_id: before.target.next_controller_id(), ..config() });
    assert_eq!([after.connect(ALICE_DB).id, after.connect(ALICE_DB).id], [0xffef, 1]);
    for first_controller_id in [0, 99, 0xffff] {
        let mut rig = with_ids(100..=199, first_controller_id);
        assert!((100..=199).contains(&rig.connect(ALICE_DB).id));
    }
}

#[test]
fn a_host_keeps_one_dense_index() {
    let mut rig = Rig::new();
    let admins =
        [(ALICE, DB), (BOB, DB), (ALICE, PUBLIC)].map(|(host, name)| rig.connect(Connect::admin(host, name)));
    assert_eq!(admins.map(|admin| rig.bindings[&admin.queue].host), [0, 1, 0]);
    rig.close(admins[1].queue);
    let stranger = rig.connect(Connect::admin(STRANGER, PUBLIC));
    assert_eq!(rig.bindings[&stranger.queue].host, 1);
}

#[test]
fn one_host_cannot_take_every_controller() {
    let mut rig = Rig::new();
    for _ in 0..MAX_CONTROLLERS_PER_HOST {
        rig.connect(ALICE_DB);
    }
    assert_eq!(rig.refusal(ALICE_DB), BUSY);
    assert!(matches!(rig.notices.last(), Some(Notice::Refused { reason: Refusal::TooManyForHost, .. })));
    rig.connect(Connect::admin(BOB, DB));
}

#[test]
fn discovery_leaves_room_and_the_total_is_bounded() {
    let mut rig = Rig::new();
    for (indices, subsystem) in
        [(0..MAX_DISCOVERY_CONTROLLERS, DISCOVERY), (MAX_DISCOVERY_CONTROLLERS..MAX_CONTROLLERS, PUBLIC)]
    {
        for machine in indices.map(|index| index / MAX_CONTROLLERS_PER_HOST) {
            rig.origin.peer = [198, 51, 100, machine as u8].into();
            rig.connect(Connect::admin(&format!("{STRANGER}-{machine}"), subsystem));
        }
        rig.origin = origin();
        assert_eq!(rig.refusal(Connect::admin(ALICE, subsystem)), BUSY);
        assert!(matches!(
            rig.notices.last(),
            Some(Notice::Refused { reason: Refusal::TooManyControllers, .. })
        ));
    }
}

#[test]
fn a_machine_that_states_many_names_leaves_controllers_for_the_others() {
    for (subsystem, most) in
        [(PUBLIC, MAX_CONTROLLERS_PER_ADDRESS), (DISCOVERY, MAX_DISCOVERY_CONTROLLERS_PER_ADDRESS)]
    {
        let mut rig = Rig::new();
        let names: Vec<_> = (0..most).map(|index| format!("{STRANGER}-{index}")).collect();
        let admins: Vec<_> = names.iter().map(|name| rig.connect(Connect::admin(name, subsystem))).collect();
        assert_eq!(rig.refusal(Connect::admin(ALICE, subsystem)), BUSY);
        assert!(matches!(
            rig.notices.last(),
            Some(Notice::Refused { reason: Refusal::TooManyForAddress, .. })
        ));
        rig.drain(admins[0].queue);
        rig.connect(Connect::admin(ALICE, subsystem));
        assert_eq!(rig.refusal(Connect::admin(BOB, subsystem)), BUSY);
        rig.origin.peer = [198, 51, 100, 1].into();
        rig.connect(Connect::admin(BOB, subsystem));
    }
}

#[test]
fn each_subsystem_has_the_whole_of_its_own_range() {
    let mut config = config();
    config.subsystems.iter_mut().for_each(|subsystem| subsystem.controller_ids = Some(2..=3));
    let mut rig = Rig::with(config);
    for name in [DB, PUBLIC] {
        let admins = [(); 2].map(|()| rig.enabled(Connect::admin(ALICE, name)));
        assert_eq!(admins.map(|admin| admin.id), [3, 2]);
        assert_eq!(rig.refusal(Connect::admin(ALICE, name)).0, Status::CONNECT_CONTROLLER_BUSY);
        let io = rig.io_queue(admins[0], 1);
        assert_eq!(rig.access(io, 5).is_some(), name == DB);
    }
}

#[test]
fn one_hosts_queues_are_bounded_over_all_its_controllers() {
    let mut rig = Rig::new();
    let mut queues = Vec::new();
    while queues.len() < MAX_IO_QUEUES_PER_HOST {
        let admin = rig.enabled(ALICE_DB);
        queues.extend((1..=MAX_IO_QUEUES).map(|qid| rig.io_queue(admin, qid)));
    }
    let (admin, other) = (rig.enabled(ALICE_DB), rig.enabled(Connect::admin(BOB, DB)));
    assert_eq!(rig.refusal(admin.io(1)), BUSY);
    assert!(matches!(rig.notices.last(), Some(Notice::Refused { reason: Refusal::TooManyQueues, .. })));
    rig.io_queue(other, 1);
    rig.drain(queues[0]);
    rig.io_queue(admin, 1);
}
