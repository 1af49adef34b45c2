//! The log pages of an I/O controller.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use shunt_fabric::Transfer;
use shunt_fabric::host::command;
use shunt_fabric::io::{Geometry, decode};
use shunt_fabric::limits::{ERROR_LOG_ENTRIES, MAX_TRANSFER};
use shunt_fabric::target::Usage;
use shunt_nvme_spec::log::Health;
use shunt_nvme_spec::{Command, Status};

use super::events::{notice, post};
use super::rig::*;
use crate::{le16, le32, le64, put};

const PAGES: [(u32, u32); 9] =
    [(0, 1024), (1, 4096), (2, 512), (3, 512), (4, 4096), (5, 4096), (0x0c, 8208), (0x12, 1024), (0x80, 64)];

#[test]
fn exactly_the_pages_in_the_list_can_be_read() {
    let mut rig = Rig::new();
    for (name, expected) in [(DB, &PAGES.map(|(page, _)| page)[..]), (DISCOVERY, &[0, 0x12, 0x70])] {
        let admin = rig.enabled(Connect::admin(ALICE, name));
        let list = rig.log(admin, 0, 0, 1024).unwrap();
        for page in 0..256 {
            assert_eq!(le32(&list, page as usize * 4) == 1, expected.contains(&page));
            let error = rig.log(admin, page, 0, 4).err();
            assert_eq!(error, (!expected.contains(&page)).then_some(Status::INVALID_LOG_PAGE.dnr()));
        }
    }
}

#[test]
fn exactly_the_commands_in_the_effects_log_are_known() {
    let (mut rig, admin) = Rig::running();
    let log = rig.log(admin, 5, 0, 4096).unwrap();
    let for_another_command_set = Command { cdw14: (2 << 24).into(), ..get_log(5, 0, 4096) };
    assert_eq!(rig.run(admin.queue, for_another_command_set).data, log, "CC.CSS has chosen it");
    let unknown = Status::INVALID_OPCODE.dnr();
    for opcode in (0..=255).filter(|&opcode| opcode != 0x7f) {
        let (command, at) = (command::new(opcode, 1, 0), usize::from(opcode) * 4);
        let pending = rig.send(admin.queue, command, &[]);
        let is_known = rig.answer(pending).is_none_or(|answer| answer.status != unknown);
        assert_eq!(le32(&log, at), is_known.into(), "admin {opcode:#x}");

        let is_known =
            decode(&command, Transfer::None, Some(&shunt_fabric::io::Access::full(0, Geometry::default())))
                != Err(unknown);
        let changes_blocks = [1, 8, 9, 0x19].contains(&opcode);
        assert_eq!(
            le32(&log, 1024 + at),
            u32::from(is_known) + 2 * u32::from(changes_blocks),
            "I/O {opcode:#x}"
        );
    }
}

#[test]
fn health_shows_the_usage_of_its_subsystem() {
    let (mut rig, admin) = Rig::running();
    let usage = Usage { reads: 7, writes: 8, bytes_read: 512_000, bytes_written: 512_001, media_errors: 9 };
    rig.target.set_usage(1, usage);
    rig.target.set_usage(9, Usage { reads: 99, ..usage });
    rig.identify(admin, 0xff, 0).unwrap_err();
    let log = rig.log(admin, 2, 0, 512).unwrap();
    assert_eq!((log[0], log[3]), (0, 100), "no warning, and all spare left");
    assert_eq!([32, 48, 64, 80, 160, 176].map(|at| le64(&log, at)), [1, 2, 7, 8, 9, 1]);
}

#[test]
fn the_firmware_slot_matches_identify() {
    let (mut rig, admin) = Rig::running();
    let log = rig.log(admin, 3, 0, 512).unwrap();
    assert_eq!((log[0], &log[8..16]), (1, &rig.identify(admin, 1, 0).unwrap()[64..72]));
}

#[test]
fn the_error_log_keeps_the_newest_of_its_own_controller() {
    let (mut rig, admin) = Rig::running();
    let (io, bob) = (rig.io_queue(admin, 3), rig.enabled(Connect::admin(BOB, DB)));
    for _ in 0..99 {
        rig.identify(admin, 0xff, 0).unwrap_err();
    }
    let read = Command { id: 0xbeef.into(), ..command::read(5, 1 << 40, 1, 12) };
    rig.target.io_failed(io, &read, Status::UNRECOVERED_READ_ERROR);
    assert_eq!(usize::from(rig.identify(admin, 1, 0).unwrap()[262]) + 1, ERROR_LOG_ENTRIES);
    let log = rig.log(admin, 1, 0, 8192).unwrap();
    let counts: Vec<_> = log.chunks(64).map(|entry| le64(entry, 0)).take_while(|&count| count != 0).collect();
    assert_eq!(counts, (1..=100).rev().take(ERROR_LOG_ENTRIES).collect::<Vec<_>>());
    assert_eq!([8, 10, 12].map(|at| le16(&log, at)), [3, 0xbeef, 0x281 << 1]);
    assert_eq!((le64(&log, 16), le32(&log, 24)), (1 << 40, 5));
    assert_eq!(rig.log(bob, 1, 0, 64), Ok(vec![0; 64]));
}

#[test]
fn a_reset_empties_the_error_log_but_keeps_its_count_and_restarts_anas() {
    let (mut rig, admin) = Rig::running();
    rig.identify(admin, 0xff, 0).unwrap_err();
    rig.change(|config| namespace(config, 1).ana_group = 2);
    let counts = |rig: &mut Rig| [0, 24].map(|at| le64(&rig.log(admin, 0x0c, 0, 32).unwrap(), at));
    assert_eq!(counts(&mut rig), [1, 2]);
    rig.set_cc(admin, DISABLED);
    rig.set_cc(admin, ENABLED);
    assert_eq!((rig.log(admin, 1, 0, 64), counts(&mut rig)), (Ok(vec![0; 64]), [0, 1]));
    rig.identify(admin, 0xff, 0).unwrap_err();
    assert_eq!(le64(&rig.log(admin, 1, 0, 64).unwrap(), 0), 2);
}

#[test]
fn a_bad_read_of_a_log_is_refused() {
    let (mut rig, admin) = Rig::running();
    let health = get_log(2, 0, 512);
    let cases = [
        (get_log(2, 2, 4), Status::INVALID_FIELD),
        (get_log(2, 516, 4), Status::INVALID_FIELD),
        (get_log(2, 1 << 32, 4), Status::INVALID_FIELD),
        (get_log(2, 0, MAX_TRANSFER + 4), Status::INVALID_FIELD),
        (Command { cdw10: 0xffff_0002.into(), cdw11: 0xffff.into(), ..health }, Status::INVALID_FIELD),
        (Command { cdw14: (1 << 23).into(), ..health }, Status::INVALID_FIELD),
        (Command { nsid: 2.into(), ..health }, Status::INVALID_FIELD),
        (Command { nsid: 1025.into(), ..health }, Status::INVALID_NAMESPACE),
        (Command { cdw10: 2.into(), ..health }, Status::DATA_SGL_LENGTH_INVALID),
    ];
    for (command, status) in cases {
        assert_eq!(rig.run(admin.queue, command).status, status.dnr(), "{command:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn any_part_of_a_page_can_be_read((page, size) in select(&PAGES[..]), at: Index, dwords in 1..1200u32) {
        let (mut rig, admin) = Rig::running();
        rig.identify(admin, 0xff, 0).unwrap_err();
        let offset = at.index(size as usize / 4 + 1) * 4;
        let mut expected = rig.log(admin, page, 0, size).unwrap().split_off(offset);
        expected.resize(dwords as usize * 4, 0);
        prop_assert_eq!(rig.log(admin, page, offset as u64, dwords * 4), Ok(expected));
    }

    #[test]
    fn any_admin_command_gets_one_well_formed_answer(
        opcode in select(&[0x02, 0x06, 0x08, 0x09, 0x0a, 0x18, 0x7f][..]),
        words in prop::array::uniform6(prop_oneof![0..20u32, any::<u32>(), Just(ALL)]),
        len in select(&[0, 4, 16, 4096][..]),
    ) {
        let (mut rig, admin) = Rig::running();
        let [nsid, cdw10, cdw11, cdw12, cdw13, cdw14] = words.map(Into::into);
        let command = Command { nsid, cdw10, cdw11, cdw12, cdw13, cdw14, ..command::new(opcode, 0, len) };
        let status = rig.run(admin.queue, command).status;
        prop_assert!(status.is_success() || status.has_dnr());
    }
}

fn drive(warning: u8, kelvins: u16, spare: u8) -> Health {
    let mut page = [0; 512];
    put(&mut page, 0, &[warning, kelvins as u8, (kelvins >> 8) as u8, spare, 10, 100 - spare]);
    (page[32], page[128]) = (40, spare);
    zerocopy::transmute!(page)
}

#[test]
fn a_warning_is_an_event_once_it_is_enabled_or_a_threshold_brings_it() {
    let (mut rig, admin) = Rig::running();
    rig.target.set_health(1, drive(1, 320, 5));
    for (feature, value, expected) in
        [(0x0b, 2, None), (0x0b, 3, Some(0x02_0201)), (4, 310, Some(0x02_0101)), (4, 300, None)]
    {
        let request = post(&mut rig, admin, 1);
        rig.set_feature(admin, feature, value).unwrap();
        assert_eq!(notice(&mut rig, request), expected);
        rig.run(admin.queue, Command { cdw10: (1 << 16).into(), ..command::new(0x08, 0, 0) });
        rig.log(admin, 2, 0, 4).unwrap();
    }
}

#[test]
fn health_is_the_drives_own_and_a_new_warning_is_an_event() {
    let (mut rig, admin) = Rig::running();
    rig.set_feature(admin, 0x0b, 0x1f).unwrap();
    let requests = [1, 2].map(|cid| post(&mut rig, admin, cid));
    rig.target.set_health(9, drive(4, 400, 1));
    rig.target.set_health(1, drive(0, 320, 90));
    assert_eq!(notice(&mut rig, requests[0]), None);
    rig.target.set_health(5, drive(1, 300, 5));
    assert_eq!(notice(&mut rig, requests[0]), Some(0x02_0201));
    let mut read = |nsid: u32| {
        let log = rig.run(admin.queue, Command { nsid: nsid.into(), ..get_log(2, 0, 512) }).data;
        (log[0], le16(&log, 1), log[3], log[5], le64(&log, 32), le64(&log, 128))
    };
    assert_eq!([read(1), read(ALL)], [(0, 320, 90, 10, 40, 90), (1, 320, 5, 95, 80, 90)]);
    rig.target.set_health(5, drive(1, 300, 5));
    assert_eq!(notice(&mut rig, requests[1]), None);
    rig.set_feature(admin, 4, 330).unwrap();
    rig.target.set_health(1, drive(0, 330, 90));
    assert_eq!(notice(&mut rig, requests[1]), Some(0x02_0101));
    assert_eq!(rig.log(admin, 2, 0, 4).unwrap()[0], 0b11);
}
