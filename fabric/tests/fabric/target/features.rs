//! Get Features and Set Features.

use shunt_fabric::host::command;
use shunt_fabric::limits::MAX_IO_QUEUES;
use shunt_nvme_spec::{Command, Status};

use super::rig::*;
use crate::le32;

const CURRENT: u32 = 0;
const DEFAULT: u32 = 1;
const SAVED: u32 = 2;
const CAPABILITIES: u32 = 3;

fn get_command(feature: u8, select: u32, dword11: u32, len: u32) -> Command {
    let cdw10 = (select << 8 | u32::from(feature)).into();
    Command { cdw10, cdw11: dword11.into(), ..command::new(0x0a, 0, len) }
}

fn get(rig: &mut Rig, admin: Admin, feature: u8, select: u32) -> Result<u64, Status> {
    rig.run(admin.queue, get_command(feature, select, 0, 0)).result()
}

#[test]
fn exactly_the_features_in_the_log_answer() {
    let mut rig = Rig::new();
    for (name, expected) in
        [(DB, &[1, 2, 4, 5, 6, 7, 0x0a, 0x0b, 0x0f, 0x81, 0x82, 0x83][..]), (DISCOVERY, &[0x0b, 0x0f])]
    {
        let admin = rig.enabled(Connect::admin(ALICE, name));
        let log = rig.log(admin, 0x12, 0, 1024).unwrap();
        for feature in 0..=255 {
            let scope = if [5, 0x82, 0x83].contains(&feature) { 1 << 20 } else { 1 << 21 };
            let effects = if expected.contains(&feature) { 1 | scope } else { 0 };
            assert_eq!(le32(&log, usize::from(feature) * 4), effects, "{feature:#x}");
            let error = get(&mut rig, admin, feature, CAPABILITIES).err();
            assert_eq!(error, (!expected.contains(&feature)).then_some(Status::INVALID_FIELD.dnr()));
        }
    }
}

#[test]
fn a_change_lasts_until_reset_and_touches_one_controller() {
    let mut rig = Rig::new();
    let [admin, other] = [(); 2].map(|()| rig.enabled(Connect { keep_alive_ms: 5000, ..ALICE_DB }));
    for (feature, default, value) in
        [(4, 0xffff, 350), (7, 0x7f_007f, 0x3_0003), (0x0b, 0, 0x100), (0x0f, 5000, 900)]
    {
        assert!(rig.set_feature(admin, feature, value).is_ok());
        let values =
            [CURRENT, DEFAULT, SAVED, CAPABILITIES].map(|select| get(&mut rig, admin, feature, select));
        assert_eq!(values, [value.into(), default, default, 4].map(Ok));
        assert_eq!(get(&mut rig, other, feature, CURRENT), Ok(default));
        rig.set_cc(admin, DISABLED);
        rig.set_cc(admin, ENABLED);
        assert_eq!(get(&mut rig, admin, feature, CURRENT), Ok(default));
    }
}

#[test]
fn a_fixed_feature_takes_only_its_own_value() {
    let (mut rig, admin) = Rig::running();
    for (feature, value) in [(1, 7), (2, 0), (5, 0), (6, 1), (0x0a, 0)] {
        assert_eq!(rig.set_feature(admin, feature, value), Ok(0));
        assert_eq!(rig.set_feature(admin, feature, value ^ 1), Err(Status::FEATURE_NOT_CHANGEABLE.dnr()));
        assert_eq!(get(&mut rig, admin, feature, CURRENT), Ok(value.into()));
        assert_eq!(get(&mut rig, admin, feature, CAPABILITIES), Ok(if feature == 5 { 2 } else { 0 }));
    }
}

#[test]
fn the_number_of_queues_is_capped_and_then_enforced() {
    let (mut rig, admin) = Rig::running();
    assert_eq!(rig.set_feature(admin, 7, 0xfffe_fffe), Ok(u64::from(MAX_IO_QUEUES - 1) * 0x1_0001));
    rig.set_cc(admin, DISABLED);
    rig.set_cc(admin, ENABLED);
    assert_eq!(rig.set_feature(admin, 7, 0xffff), Err(Status::INVALID_FIELD.dnr()));
    assert_eq!(rig.set_feature(admin, 7, 0x9_0001), Ok(0x1_0001));
    assert_eq!(rig.set_feature(admin, 7, 0), Ok(0x1_0001), "it holds until a reset");
    assert_eq!(rig.refusal(admin.io(3)), (Status::CONNECT_INVALID_PARAMETERS.dnr(), 42));
    rig.io_queue(admin, 2);
    assert_eq!(rig.set_feature(admin, 7, 0), Err(Status::COMMAND_SEQUENCE_ERROR.dnr()));
}

#[test]
fn notices_that_are_not_offered_are_dropped_without_an_error() {
    let (mut rig, admin) = Rig::running();
    assert_eq!(rig.set_feature(admin, 0x0b, 0x8000_0b1f), Ok(0));
    assert_eq!(get(&mut rig, admin, 0x0b, CURRENT), Ok(0x91f));
}

#[test]
fn the_host_id_is_the_one_from_connect() {
    let (mut rig, admin) = Rig::running();
    assert_eq!(rig.run(admin.queue, get_command(0x81, CURRENT, 1, 16)).data(), Ok(vec![0xa1; 16]));
    assert_eq!(rig.run(admin.queue, get_command(0x81, CURRENT, 0, 8)).status, Status::INVALID_FIELD.dnr());
    assert_eq!(get(&mut rig, admin, 0x81, CAPABILITIES), Ok(4));
    assert_eq!(rig.set_feature(admin, 0x81, 1), Err(Status::COMMAND_SEQUENCE_ERROR.dnr()));
}

#[test]
fn a_refused_change_changes_nothing() {
    let (mut rig, admin) = Rig::running();
    let set = command::set_feature(4, 350);
    let cases = [
        (Command { cdw10: (1 << 31 | 4).into(), ..set }, Status::FEATURE_NOT_SAVEABLE),
        (Command { nsid: 1.into(), ..set }, Status::FEATURE_NOT_NAMESPACE_SPECIFIC),
        (command::set_feature(4, 1 << 16 | 350), Status::INVALID_FIELD),
        (command::set_feature(4, 2 << 20 | 350), Status::INVALID_FIELD),
        (command::set_feature(0x0c, 0), Status::INVALID_FIELD),
        (get_command(4, 4, 0, 0), Status::INVALID_FIELD),
    ];
    for (command, status) in cases {
        assert_eq!(rig.run(admin.queue, command).status, status.dnr());
    }
    assert_eq!(get(&mut rig, admin, 4, CURRENT), Ok(0xffff));
}

#[test]
fn discovery_with_a_keep_alive_timeout_has_its_notice_enabled() {
    let mut rig = Rig::new();
    for (keep_alive_ms, enabled) in [(0, 0), (30_000, 1 << 31)] {
        let admin = rig.enabled(Connect { keep_alive_ms, ..Connect::admin(ALICE, DISCOVERY) });
        assert_eq!([CURRENT, DEFAULT].map(|select| get(&mut rig, admin, 0x0b, select)), [Ok(enabled); 2]);
    }
}
