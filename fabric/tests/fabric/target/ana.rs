//! Asymmetric Namespace Access.

use shunt_fabric::limits::MAX_TRANSFER;
use shunt_fabric::target::{Ana, AnaState};
use shunt_nvme_spec::Status;

use super::events::{notice, post};
use super::rig::*;
use crate::{le16, le32, le64};

const ANA_CHANGED: Option<u64> = Some(0x0c_0302);
const GROUPS_ONLY: u32 = 1 << 8;

/// A group's id, its state and its namespaces.
type Group = (u32, u8, Vec<u32>);

/// Reads as much as Linux does. Returns the change count too.
fn groups(rig: &mut Rig, admin: Admin, flags: u32) -> (u64, Vec<Group>) {
    let id = rig.identify(admin, 1, 0).unwrap();
    let log = rig.log(admin, 0x0c | flags, 0, 16 + 32 * le32(&id, 348) + 4 * le32(&id, 540)).unwrap();
    let mut at = 16;
    let groups = (0..le16(&log, 8)).map(|_| {
        let (start, count) = (at, le32(&log, at + 4) as usize);
        at += 32 + 4 * count;
        (
            le32(&log, start),
            log[start + 16],
            (0..count).map(|index| le32(&log, start + 32 + 4 * index)).collect(),
        )
    });
    (le64(&log, 0), groups.collect())
}

/// Alice has a controller on each port.
fn paths() -> (Rig, [Admin<'static>; 2]) {
    let mut rig = Rig::with(two_ports());
    let admins = [0, 1].map(|port| {
        rig.origin.port = port;
        let admin = rig.enabled(ALICE_DB);
        rig.set_feature(admin, 0x0b, 1 << 11).unwrap();
        admin
    });
    (rig, admins)
}

fn set_second_path(rig: &mut Rig, state: AnaState) {
    rig.change(|config| config.subsystems[0].ana = vec![Ana { group: 1, port: 1, state }]);
}

#[test]
fn identify_passes_the_checks_of_linux() {
    let (mut rig, admin) = Rig::running();
    let id = rig.identify(admin, 1, 0).unwrap();
    assert_eq!((id[342], id[343], le32(&id, 344), le32(&id, 348)), (10, 0x1f, 128, 128));
    assert!((1..=le32(&id, 516)).contains(&le32(&id, 540)), "MNAN");
    assert!(16 + 32 * le32(&id, 348) + 4 * le32(&id, 540) <= MAX_TRANSFER);
}

#[test]
fn the_log_lists_what_the_host_sees_in_ascending_order() {
    let (mut rig, [admin, _]) = paths();
    assert_eq!(groups(&mut rig, admin, 0), (0, vec![(1, 1, vec![1, 5])]));
    let request = post(&mut rig, admin, 1);
    rig.change(|config| namespace(config, 1).ana_group = 128);
    assert_eq!(notice(&mut rig, request), ANA_CHANGED);
    assert_eq!(groups(&mut rig, admin, 0), (1, vec![(1, 1, vec![5]), (128, 1, vec![1])]));
    assert_eq!(groups(&mut rig, admin, GROUPS_ONLY).1, [(1, 1, vec![]), (128, 1, vec![])]);
    assert_eq!([(0, 92), (8, 4)].map(|(cns, at)| le32(&rig.identify(admin, cns, 1).unwrap(), at)), [128; 2]);
    rig.change(|config| namespace(config, 5).hosts = Some(vec![]));
    assert_eq!(groups(&mut rig, admin, 0), (2, vec![(128, 1, vec![1])]));
}

#[test]
fn a_state_touches_only_its_port_and_never_sets_dnr() {
    let (mut rig, admins) = paths();
    let queues = [0, 1].map(|port| {
        rig.origin.port = port;
        rig.io_queue(admins[port], 1)
    });
    let quiet = post(&mut rig, admins[0], 1);
    for (state, code, status) in [
        (AnaState::NonOptimized, 2, Status::SUCCESS),
        (AnaState::Inaccessible, 3, Status::ANA_INACCESSIBLE),
        (AnaState::PersistentLoss, 4, Status::ANA_PERSISTENT_LOSS),
        (AnaState::Optimized, 1, Status::SUCCESS),
    ] {
        let (before, request) = (groups(&mut rig, admins[1], 0).0, post(&mut rig, admins[1], 1));
        set_second_path(&mut rig, state);
        assert_eq!(queues.map(|queue| rig.access(queue, 1)), [FULL, Some([status; 2])]);
        rig.settle();
        assert_eq!([quiet, request].map(|it| notice(&mut rig, it)), [None, ANA_CHANGED]);
        let (count, groups) = groups(&mut rig, admins[1], 0);
        assert_eq!((count > before, groups[0].1), (true, code));
        let used = le64(&rig.identify(admins[1], 0, 1).unwrap(), 16);
        assert_eq!(used, if status.is_success() { 2048 } else { 0 }, "NUSE");
    }
    assert_eq!(groups(&mut rig, admins[0], 0), (0, vec![(1, 1, vec![1, 5])]));
}

#[test]
fn the_change_state_ends_within_anatt_even_if_the_drive_is_stuck() {
    let (mut rig, [_, admin]) = paths();
    let request = post(&mut rig, admin, 1);
    set_second_path(&mut rig, AnaState::Inaccessible);
    assert_eq!((groups(&mut rig, admin, 0).1[0].1, notice(&mut rig, request)), (0x0f, None));
    let anatt = rig.identify(admin, 1, 0).unwrap()[342];
    rig.wait(u64::from(anatt) * SECOND / 2);
    assert_eq!((notice(&mut rig, request), groups(&mut rig, admin, 0).1[0].1), (ANA_CHANGED, 3));
    assert_eq!(rig.finished_changes, []);
}

#[test]
fn a_masked_notice_does_not_hold_back_another_kind() {
    let (mut rig, [_, admin]) = paths();
    rig.set_feature(admin, 0x0b, 1 << 11 | 1 << 8).unwrap();
    let requests = [1, 2, 3].map(|cid| post(&mut rig, admin, cid));
    set_second_path(&mut rig, AnaState::NonOptimized);
    groups(&mut rig, admin, 1 << 15);
    set_second_path(&mut rig, AnaState::Optimized);
    rig.resize(1, 4096);
    assert_eq!(requests.map(|it| notice(&mut rig, it)), [ANA_CHANGED, Some(0x04_0002), None]);
}
