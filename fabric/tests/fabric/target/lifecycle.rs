//! Properties, reset, shutdown and the timers.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use shunt_fabric::host::command;
use shunt_fabric::limits::IDLE_TIMEOUT;
use shunt_fabric::target::{CloseReason, Notice};
use shunt_nvme_spec::{Command, Status};

use super::rig::*;

const READY: u64 = 1;
const FATAL: u64 = 2;
const SHUTTING_DOWN: u64 = 4;
const SHUTDOWN_COMPLETE: u64 = 8;
const WATCHED: Connect = Connect { keep_alive_ms: 5000, ..ALICE_DB };

#[test]
fn linux_writes_cc_twice() {
    let mut rig = Rig::new();
    let admin = rig.connect(ALICE_DB);
    let cap = rig.property(admin, 0);
    assert_eq!(
        (cap & 0xffff, cap >> 37 & 0xff, cap >> 48 & 0xff),
        (127, 1, 0),
        "MQES, CSS and the page sizes"
    );
    assert_eq!(rig.property(admin, 0x08), 0x2_0000);
    rig.set_cc(admin, DISABLED);
    assert_eq!((rig.property(admin, CC), rig.property(admin, CSTS)), (DISABLED.into(), 0));
    assert_eq!(rig.identify(admin, 1, 0), Err(Status::COMMAND_SEQUENCE_ERROR.dnr()));
    rig.set_cc(admin, ENABLED);
    assert_eq!(
        (cap >> 59 & 3, rig.property(admin, 0x68)),
        (1, cap >> 24 & 0xff),
        "CRMS brings a read of CRTO"
    );
    assert_eq!(rig.property(admin, CSTS), READY);
    assert!(rig.identify(admin, 1, 0).is_ok());
}

#[test]
fn a_bad_property_changes_nothing() {
    let mut rig = Rig::new();
    let admin = rig.connect(ALICE_DB);
    let sized = |size: u32, command| Command { cdw10: size.into(), ..command };
    let bad_values =
        [ENABLED | 6 << 4, ENABLED | 1 << 7, ENABLED | 1 << 11, ENABLED | 3 << 14, 0x47_0001, 0x56_0001];
    let commands = [
        sized(0, command::get_property(0)),
        sized(1, command::get_property(CSTS)),
        command::get_property(0x24),
        command::set_property(CSTS, 1),
        command::set_property(0x20, 0x4e56_4d65),
        sized(1, command::set_property(CC, ENABLED)),
    ];
    for command in commands.into_iter().chain(bad_values.map(|value| command::set_property(CC, value))) {
        assert_eq!(rig.run(admin.queue, command).status, Status::INVALID_FIELD.dnr(), "{command:?}");
    }
    assert_eq!((rig.property(admin, CC), rig.property(admin, CSTS)), (0, 0));
}

#[test]
fn an_unknown_command_is_refused() {
    let (mut rig, admin) = Rig::running();
    for command in [command::new(0x80, 1, 0), command::new(0x01, 0, 0), command::new(0x7f, 0x08, 0)] {
        assert_eq!(rig.run(admin.queue, command).status, Status::INVALID_OPCODE.dnr());
    }
    let with_prps = Command { flags: 0, ..command::identify(1, 0) };
    let reserved_fabrics_type = command::new(0x7f, 0x0c, 0);
    for command in [with_prps, reserved_fabrics_type] {
        assert_eq!(rig.run(admin.queue, command).status, Status::INVALID_FIELD.dnr());
    }
}

#[test]
fn a_reset_completes_only_after_every_queue_has_drained() {
    let (mut rig, admin) = Rig::running();
    let queues = [1, 2].map(|qid| rig.io_queue(admin, qid));
    rig.set_cc(admin, DISABLED);
    assert_eq!(rig.closes(), queues.map(|queue| (queue, CloseReason::Reset)));
    rig.close(queues[0]);
    rig.drain(queues[1]);
    assert_eq!(rig.property(admin, CSTS), READY);
    assert!(!rig.refusal(admin.io(3)).0.has_dnr());
    rig.drain(queues[0]);
    assert_eq!(rig.property(admin, CSTS), 0);
    rig.set_cc(admin, ENABLED);
    rig.io_queue(admin, 1);
}

#[test]
fn a_shutdown_drains_then_flushes_then_completes() {
    let mut rig = Rig::new();
    let admin = rig.enabled(Connect::admin(ALICE, PUBLIC));
    let io = rig.io_queue(admin, 1);
    rig.set_cc(admin, SHUT_DOWN);
    assert_eq!((rig.closes(), rig.flushes()), (vec![(io, CloseReason::Shutdown)], vec![]));
    rig.drain(io);
    let [(token, 1)] = rig.flushes()[..] else { panic!("no flush of the subsystem") };
    assert_eq!(rig.property(admin, CSTS), READY | SHUTTING_DOWN);
    rig.target.flushed(token, Status::SUCCESS);
    assert_eq!(rig.property(admin, CSTS), READY | SHUTDOWN_COMPLETE);
    assert!(!rig.refusal(admin.io(1)).0.has_dnr());
    rig.close(admin.queue);
    assert_eq!(rig.closes(), []);
    assert!(matches!(rig.notices.last(), Some(Notice::Ended { reason: CloseReason::Shutdown, .. })));
}

#[test]
fn a_failed_flush_is_never_reported_as_a_clean_shutdown() {
    let (mut rig, admin) = Rig::running();
    rig.set_cc(admin, SHUT_DOWN);
    let (token, _) = rig.flushes()[0];
    rig.target.flushed(token, Status::WRITE_FAULT);
    assert_eq!(rig.property(admin, CSTS), READY | SHUTTING_DOWN | FATAL);
    assert_eq!(
        rig.notices.last(),
        Some(&Notice::FlushFailed { controller: admin.id, status: Status::WRITE_FAULT })
    );
    rig.set_cc(admin, DISABLED);
    rig.set_cc(admin, ENABLED);
    assert_eq!(rig.property(admin, CSTS), READY);
}

#[test]
fn shutdowns_during_a_flush_share_the_next_one() {
    let (mut rig, alice) = Rig::running();
    let bob = rig.enabled(Connect::admin(BOB, DB));
    for value in [SHUT_DOWN, DISABLED, ENABLED].repeat(10).into_iter().chain([SHUT_DOWN]) {
        rig.set_cc(alice, value);
    }
    rig.set_cc(bob, SHUT_DOWN);
    for expected in [SHUTTING_DOWN, SHUTDOWN_COMPLETE] {
        let [(token, 0)] = rig.flushes()[..] else { panic!("not exactly one flush") };
        rig.target.flushed(token, Status::SUCCESS);
        assert_eq!([alice, bob].map(|admin| rig.property(admin, CSTS)), [READY | expected; 2]);
    }
    assert_eq!(rig.flushes(), []);
}

#[test]
fn a_discovery_controller_shuts_down_at_once() {
    let mut rig = Rig::new();
    let admin = rig.enabled(Connect::admin(ALICE, DISCOVERY));
    rig.set_cc(admin, SHUT_DOWN);
    assert_eq!((rig.property(admin, CSTS), rig.flushes()), (READY | SHUTDOWN_COMPLETE, vec![]));
}

#[test]
fn losing_the_admin_queue_ends_only_that_controller() {
    let (mut rig, admin) = Rig::running();
    let other = rig.enabled(ALICE_DB);
    let [lost, left, _] = [(admin, 1), (admin, 2), (other, 1)].map(|(admin, qid)| rig.io_queue(admin, qid));
    rig.drain(lost);
    assert_eq!((rig.closes(), rig.property(admin, CSTS)), (vec![], READY));
    rig.close(admin.queue);
    assert_eq!(rig.closes(), [(left, CloseReason::AdminQueueClosed)]);
    assert_eq!(rig.controller_ids(), [other.id]);
}

#[test]
fn keep_alive_expiry_stops_the_io_queues_first() {
    let mut rig = Rig::new();
    let (admin, bob) = (rig.enabled(WATCHED), rig.enabled(Connect::admin(BOB, DB)));
    let io = rig.io_queue(admin, 1);
    for _ in 0..3 {
        rig.wait(5 * SECOND - 1);
        assert_eq!(rig.run(admin.queue, command::keep_alive()).result(), Ok(0));
    }
    for _ in 0..3 {
        rig.wait(5 * SECOND);
        rig.target.heard_from(io, rig.now);
        rig.wait(5 * SECOND);
        rig.identify(admin, 1, 0).unwrap();
    }
    rig.wait(5 * SECOND + shunt_fabric::limits::TRAFFIC_REPORT_LAG - 1);
    assert_eq!(rig.closes(), []);
    rig.wait(1);
    assert_eq!(rig.closes(), [io, admin.queue].map(|queue| (queue, CloseReason::KeepAliveExpired)));
    assert_eq!(rig.controller_ids(), [bob.id]);
    assert!(!rig.run(admin.queue, command::keep_alive()).status.is_success());

    rig.drain(admin.queue);
    let again = rig.dial(WATCHED);
    assert_eq!(rig.answer(again), None);
    rig.drain(io);
    assert!(rig.answer(again).unwrap().status.is_success());
}

#[test]
fn the_timer_starts_on_enabling_and_follows_its_feature() {
    let mut rig = Rig::new();
    let admin = rig.connect(WATCHED);
    rig.wait(20 * SECOND);
    rig.set_cc(admin, ENABLED);
    assert_eq!(rig.target.deadline(), Some(rig.now + 5 * SECOND));
    rig.wait(SECOND);
    for (asked, granted) in [(250, Some(300)), (u32::MAX, Some(u32::MAX.into())), (0, None)] {
        assert_eq!(rig.set_feature(admin, 0x0f, asked), Ok(0));
        assert_eq!(rig.target.deadline(), granted.map(|ms: u64| rig.now + ms * MILLISECOND));
    }
}

#[test]
fn discovery_honours_its_timeout_and_idle_controllers_do_not_linger() {
    let mut rig = Rig::new();
    let discovery = Connect::admin(ALICE, DISCOVERY);
    let persistent = rig.enabled(Connect { keep_alive_ms: 30_000, ..discovery });
    let idle = [rig.enabled(discovery), rig.connect(ALICE_DB)];
    let untimed = rig.enabled(ALICE_DB);
    rig.wait(30 * SECOND);
    assert_eq!(rig.closes(), [(persistent.queue, CloseReason::KeepAliveExpired)]);
    rig.wait(IDLE_TIMEOUT - 30 * SECOND);
    assert_eq!(rig.closes(), idle.map(|admin| (admin.queue, CloseReason::Idle)));
    assert_eq!((rig.controller_ids(), rig.target.deadline()), (vec![untimed.id], None));
}

#[derive(Clone, Debug)]
enum Move {
    Admin,
    Io { controller: u16, qid: u16 },
    SetCc(Index, u32),
    Close(Index),
    Drain(Index),
    Flush,
    Wait(u64),
}

fn moves() -> impl Strategy<Value = Move> {
    let values = select(&[ENABLED, ENABLED, ENABLED, DISABLED, SHUT_DOWN, DISABLED | 1 << 15][..]);
    prop_oneof![
        1 => Just(Move::Admin),
        4 => (1..4u16, 1..3u16).prop_map(|(controller, qid)| Move::Io { controller, qid }),
        4 => (any::<Index>(), values).prop_map(|(queue, value)| Move::SetCc(queue, value)),
        1 => any::<Index>().prop_map(Move::Close),
        1 => any::<Index>().prop_map(Move::Drain),
        1 => Just(Move::Flush),
        1 => (0..3 * SECOND).prop_map(Move::Wait),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn in_any_order_a_stopped_controller_has_drained_and_nothing_leaks(moves in vec(moves(), 1..60)) {
        let mut rig = Rig::new();
        let first = rig.enabled(WATCHED);
        let (mut queues, mut drained) = (vec![first.queue], Vec::new());
        for step in moves {
            match step {
                Move::Admin => queues.push(rig.dial(WATCHED).0),
                Move::Io { controller, qid } => queues.push(rig.dial(Connect { controller, ..first.io(qid) }).0),
                Move::SetCc(at, value) => _ = rig.run(*at.get(&queues), command::set_property(CC, value)),
                Move::Close(at) => rig.close(*at.get(&queues)),
                Move::Drain(at) => {
                    drained.push(*at.get(&queues));
                    rig.drain(*at.get(&queues));
                }
                Move::Flush => rig.flushes().iter().for_each(|flush| rig.target.flushed(flush.0, Status::SUCCESS)),
                Move::Wait(time) => rig.wait(time),
            }
            for &queue in &queues {
                let Ok(csts) = rig.run(queue, command::get_property(CSTS)).result() else { continue };
                let id = rig.bindings[&queue].controller;
                let mut io = rig.bindings.iter().filter(|(_, bound)| bound.controller == id && bound.qid != 0);
                let has_stopped = csts & READY == 0 || csts & SHUTDOWN_COMPLETE != 0;
                prop_assert!(!has_stopped || io.all(|(queue, _)| drained.contains(queue)));
            }
        }
        queues.into_iter().for_each(|queue| rig.drain(queue));
        prop_assert_eq!((rig.controller_ids(), rig.target.deadline()), (vec![], None));
        rig.connect(WATCHED);
    }
}
