//! Reservations: the order of their steps, their report, notifications and features.

use shunt_fabric::host::command;
use shunt_fabric::limits::*;
use shunt_fabric::target::{
    Ana, AnaState, ConfigError, QueueKey, Registrant, Reservation, ReservationType, Target,
};
use shunt_nvme_spec::{Command, Status};

use super::events::{notice, post};
use super::rig::*;
use crate::{le16, le32, le64};

pub const REGISTER: u8 = 0x0d;
pub const ACQUIRE: u8 = 0x11;
pub const RELEASE: u8 = 0x15;
pub const IGNORE_KEY: u32 = 1 << 3;
pub const CONFLICT: Status = Status::RESERVATION_CONFLICT.dnr();
const PERSIST: u32 = 3 << 30;
const PREEMPT_AND_ABORT: u32 = 2;
const EXCLUSIVE: u32 = 2 << 8;
const FENCED: Option<[Status; 2]> = Some([CONFLICT; 2]);
const LOG_AVAILABLE: Option<u64> = Some(0x80_0006);

#[derive(Clone, Copy)]
pub struct Host {
    pub admin: Admin<'static>,
    pub io: QueueKey,
}

/// Each byte of its host id is `id`.
pub fn host(rig: &mut Rig, id: u8) -> Host {
    let admin =
        rig.enabled(Connect { host_id: [id; 16], ..Connect::admin([BOB, ALICE][usize::from(id % 2)], DB) });
    Host { admin, io: rig.io_queue(admin, 1) }
}

/// For namespace 1, with 16 bytes whatever the opcode, as Linux sends it.
pub fn send(rig: &mut Rig, host: Host, opcode: u8, dword10: u32, keys: [u64; 2]) -> Pending {
    let command = Command { cdw10: dword10.into(), ..command::new(opcode, 1, 16) };
    rig.send(host.io, command, keys.map(u64::to_le_bytes).as_flattened())
}

fn run(rig: &mut Rig, host: Host, opcode: u8, dword10: u32, keys: [u64; 2]) -> Status {
    let pending = send(rig, host, opcode, dword10, keys);
    rig.settle();
    rig.answer(pending).unwrap().status
}

pub fn report(len: u32) -> Command {
    Command { cdw10: (len / 4 - 1).into(), cdw11: 1.into(), ..command::new(0x0e, 1, len) }
}

fn feature(opcode: u8, feature: u32, nsid: u32, value: u32) -> Command {
    Command { cdw10: feature.into(), cdw11: value.into(), ..command::new(opcode, nsid, 0) }
}

/// Hosts 1 and 2 have those keys, and the first has exclusive access, which persists.
fn cluster() -> (Rig, Host, Host) {
    let mut rig = Rig::new();
    let [a, b] = [1, 2].map(|id| host(&mut rig, id));
    for (host, opcode, dword10, keys) in
        [(a, REGISTER, PERSIST, [0, 1]), (b, REGISTER, 0, [0, 2]), (a, ACQUIRE, EXCLUSIVE, [1, 0])]
    {
        assert_eq!(run(&mut rig, host, opcode, dword10, keys), Status::SUCCESS);
    }
    (rig, a, b)
}

#[test]
fn a_preempt_fences_drains_saves_and_grants_before_it_completes() {
    for action in [1, PREEMPT_AND_ABORT] {
        let (mut rig, a, b) = cluster();
        let other_path = host(&mut rig, 1);
        let preempt = send(&mut rig, b, ACQUIRE, EXCLUSIVE | action, [2, 1]);
        assert_eq!([a, other_path, b].map(|it| rig.access(it.io, 1)), [FENCED; 3]);
        assert_eq!((rig.access(a.io, 5), rig.saves.len()), (FULL, 0));
        assert_eq!((rig.finish_drains(), rig.answer(preempt), rig.access(b.io, 1)), (vec![1], None, FENCED));
        assert_eq!((rig.finish_saves(true), rig.answer(preempt), rig.access(b.io, 1)), (1, None, FULL));
        assert_eq!(rig.finish_drains(), [1]);
        assert_eq!((rig.answer(preempt).unwrap().status, rig.access(a.io, 1)), (Status::SUCCESS, FENCED));
    }
}

#[test]
fn a_preempt_waits_for_the_commands_of_a_host_that_has_gone() {
    let (mut rig, a, b) = cluster();
    rig.close(a.admin.queue);
    send(&mut rig, b, ACQUIRE, EXCLUSIVE | PREEMPT_AND_ABORT, [2, 1]);
    assert_eq!((rig.finish_saves(true), rig.finish_drains()), (0, vec![1]));
}

#[test]
fn a_failed_save_changes_nothing() {
    let (mut rig, a, b) = cluster();
    let before = rig.run(a.io, report(256));
    for (host, opcode, dword10, keys) in [(b, ACQUIRE, EXCLUSIVE | 1, [2, 1]), (a, RELEASE, 1, [1, 0])] {
        let pending = send(&mut rig, host, opcode, dword10, keys);
        rig.finish_drains();
        assert_eq!((rig.access(b.io, 1), rig.finish_saves(false)), (FENCED, 1));
        assert_eq!(rig.answer(pending).unwrap().status, Status::INTERNAL_ERROR);
        assert_eq!([a, b].map(|it| rig.access(it.io, 1)), [FULL, FENCED]);
        assert_eq!(rig.run(a.io, report(256)), before);
        assert_eq!([a, b].map(|it| rig.log(it.admin, 0x80, 0, 64).unwrap()), [[0; 64]; 2]);
    }
}

#[test]
fn saved_state_fences_after_a_restart_and_the_report_shows_it() {
    let mut config = config();
    namespace(&mut config, 1).reservation = cluster().0.saved[&[1; 16]].clone();
    let mut rig = Rig::with(config);
    let b = host(&mut rig, 2);
    assert_eq!(rig.access(b.io, 1), FENCED);
    let whole = rig.run(b.io, report(256)).data;
    assert_eq!((le32(&whole, 0), whole[4], le16(&whole, 5), whole[9]), (2, 2, 2, 1));
    let entry =
        |at| (le16(&whole, at), whole[at + 2], le64(&whole, at + 8), whole[at + 16..at + 32].to_vec());
    assert_eq!([64, 128].map(entry), [(0xffff, 1, 1, vec![1; 16]), (b.admin.id, 0, 2, vec![2; 16])]);
    assert_eq!((&whole[192..], rig.run(b.io, report(64)).data), (&[0; 64][..], whole[..64].to_vec()));
}

#[test]
fn saved_state_is_checked_and_registrants_are_limited() {
    let registrant = |id| Registrant { host_id: (id as u128 + 1).to_le_bytes(), key: 9, holds: false };
    let full = Reservation {
        generation: u32::MAX,
        kind: None,
        registrants: (0..MAX_REGISTRANTS).map(registrant).collect(),
    };
    let mut config = config();
    namespace(&mut config, 1).reservation =
        Some(Reservation { kind: Some(ReservationType::WriteExclusive), ..full.clone() });
    assert_eq!(Target::new(config.clone()).err(), Some(ConfigError::Reservation(DB.parse().unwrap(), 1)));
    namespace(&mut config, 1).reservation = Some(full);
    let mut rig = Rig::with(config);
    let a = host(&mut rig, 1);
    assert_eq!(run(&mut rig, a, REGISTER, 0, [0, 1]), Status::INTERNAL_ERROR.dnr());
}

#[test]
fn commands_take_turns_and_a_flood_keeps_no_other_host_out() {
    let (mut rig, a, b) = cluster();
    send(&mut rig, a, REGISTER, 2, [1, 7]);
    let flood: Vec<_> =
        (0..MAX_WAITING_RESERVATIONS_PER_HOST).map(|_| rig.send(a.io, report(64), &[])).collect();
    assert_eq!(rig.run(a.io, report(64)).status, Status::NAMESPACE_NOT_READY);
    assert_eq!(rig.run(a.io, Command { nsid: 5.into(), ..report(64) }).status, Status::SUCCESS);
    assert_eq!(run(&mut rig, b, ACQUIRE, EXCLUSIVE | 1, [2, 7]), Status::SUCCESS);
    assert!(flood.into_iter().all(|pending| le32(&rig.answer(pending).unwrap().data, 0) == 3));
    assert_eq!(rig.access(a.io, 1), FENCED);
}

#[test]
fn a_waiting_command_dies_with_its_queue_or_its_namespace() {
    let (mut rig, a, b) = cluster();
    send(&mut rig, a, REGISTER, 0, [0, 1]);
    send(&mut rig, b, RELEASE, 1, [2, 0]);
    rig.close(b.io);
    rig.settle();
    assert_eq!(le16(&rig.run(a.io, report(64)).data, 5), 2);

    let pending = [(); 2].map(|()| send(&mut rig, a, REGISTER, 0, [0, 1]));
    let token = rig.change(|config| config.subsystems[0].namespaces.clear());
    rig.finish_drains();
    assert_eq!(rig.finished_changes, [], "its state is still being saved");
    rig.settle();
    assert_eq!(
        pending.map(|it| rig.answer(it).unwrap().status),
        [Status::SUCCESS, Status::INVALID_NAMESPACE.dnr()]
    );
    assert_eq!(rig.finished_changes, [token]);
}

#[test]
fn notifications_queue_up_behind_one_event_and_can_be_masked() {
    let (mut rig, a, b) = cluster();
    let deaf = host(&mut rig, 1).admin;
    assert_eq!(rig.run(deaf.queue, feature(0x09, 0x82, ALL, 0xff)).result(), Ok(0));
    assert_eq!(rig.run(deaf.queue, feature(0x0a, 0x82, 5, 0)).result(), Ok(0b1110));
    let requests = [a.admin, a.admin, b.admin, deaf].map(|admin| post(&mut rig, admin, 1));
    run(&mut rig, b, ACQUIRE, EXCLUSIVE | 1, [2, 1]);
    run(&mut rig, a, REGISTER, 0, [0, 1]);
    run(&mut rig, b, RELEASE, 1, [2, 0]);
    assert_eq!(requests.map(|it| notice(&mut rig, it)), [LOG_AVAILABLE, None, None, None]);
    for expected in [(1, 1, 1, 1), (2, 3, 0, 1), (0, 0, 0, 0)] {
        let log = rig.log(a.admin, 0x80, 0, 64).unwrap();
        assert_eq!((le64(&log, 0), log[8], log[9], le32(&log, 12)), expected);
    }
    assert_eq!(notice(&mut rig, requests[1]), LOG_AVAILABLE);
}

#[test]
fn the_persistence_feature_saves_or_forgets_every_namespace() {
    let (mut rig, a, _) = cluster();
    for value in [1, 0] {
        let pending = rig.send(a.admin.queue, feature(0x09, 0x83, ALL, value), &[]);
        assert_eq!(rig.answer(pending), None);
        rig.settle();
        assert_eq!(rig.answer(pending).unwrap().result(), Ok(0));
        for nsid in [1, 5] {
            assert_eq!(rig.run(a.admin.queue, feature(0x0a, 0x83, nsid, 0)).result(), Ok(value.into()));
            assert_eq!(rig.saved[&[nsid as u8; 16]].is_some(), value == 1);
        }
    }
    assert_eq!(rig.run(a.admin.queue, feature(0x0a, 0x83, ALL, 0)).status, Status::INVALID_FIELD.dnr());
    assert_eq!(rig.run(a.admin.queue, feature(0x09, 0x83, 2, 1)).status, Status::INVALID_FIELD.dnr());
    assert_eq!(rig.run(a.admin.queue, feature(0x09, 0x83, 0, 1)).status, Status::INVALID_NAMESPACE.dnr());
}

#[test]
fn a_host_without_an_id_must_set_one_first() {
    let (mut rig, ..) = cluster();
    let late = host(&mut rig, 0);
    assert_eq!(run(&mut rig, late, REGISTER, 0, [0, 3]), Status::HOST_ID_NOT_INITIALIZED.dnr());
    assert_eq!(rig.run(late.io, report(64)).status, Status::HOST_ID_NOT_INITIALIZED.dnr());
    assert_eq!(rig.access(late.io, 1), FENCED);
    let set = Command { cdw10: 0x81.into(), cdw11: 1.into(), ..command::new(0x09, 0, 16) };
    for (id, status) in
        [(0, Status::INVALID_FIELD.dnr()), (1, Status::SUCCESS), (2, Status::COMMAND_SEQUENCE_ERROR.dnr())]
    {
        let pending = rig.send(late.admin.queue, set, &[id; 16]);
        assert_eq!(rig.answer(pending).unwrap().status, status);
    }
    assert_eq!(rig.access(late.io, 1), FULL);
}

#[test]
fn a_bad_command_gets_its_status_and_an_entry_in_the_error_log() {
    let (mut rig, a, _) = cluster();
    for (opcode, dword10) in [
        (REGISTER, 3),
        (REGISTER, 1 << 30),
        (ACQUIRE, 0),
        (ACQUIRE, 7 << 8),
        (ACQUIRE, EXCLUSIVE | 3),
        (RELEASE, 2),
    ] {
        assert_eq!(run(&mut rig, a, opcode, dword10, [1, 1]), Status::INVALID_FIELD.dnr());
    }
    for (command, len, status) in [
        (command::new(REGISTER, 1, 8), 8, Status::DATA_SGL_LENGTH_INVALID),
        (command::new(RELEASE, 1, 8), 8, CONFLICT),
        (command::new(RELEASE, ALL, 8), 8, Status::INVALID_FIELD),
        (Command { cdw10: ALL.into(), ..report(64) }, 0, Status::DATA_SGL_LENGTH_INVALID),
        (Command { cdw11: 0.into(), ..report(64) }, 0, Status::HOST_ID_INCONSISTENT_FORMAT),
    ] {
        let pending = rig.send(a.io, command, &vec![0; len]);
        assert_eq!(rig.answer(pending).unwrap().status, status.dnr());
    }
    assert_eq!(le64(&rig.log(a.admin, 1, 0, 64).unwrap(), 0), 11);
    rig.change(|config| {
        config.subsystems[0].ana = vec![Ana { group: 1, port: 0, state: AnaState::Inaccessible }]
    });
    assert_eq!(run(&mut rig, a, RELEASE, 1, [1, 0]), Status::ANA_INACCESSIBLE);
}
