//! What has been acknowledged survives as promised, and what a drive fails is never acknowledged.

use std::sync::Arc;

use shunt_dataplane::sim::{Addressing, Storage};
use shunt_fabric::host::command;
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_pcie::sim::Fault;
use shunt_nvme_spec::registers::{Cc, Csts};
use shunt_nvme_spec::{Command, Status, log, nvm};
use zerocopy::FromBytes;

use crate::rig::{ENABLED, Rig, deallocate, drive, get_log, pattern, read, write, zeros};

fn with_flags(command: Command, flags: u32) -> Command {
    Command { cdw12: (command.cdw12.get() | flags).into(), ..command }
}

#[test]
fn a_power_cut_keeps_what_was_flushed_on_another_core_or_forced() {
    // In the capsule, and after an R2T.
    for blocks in [8, 256] {
        let (mut rig, drive) = Rig::with_drive(2);
        let host = rig.host();
        let session = rig.connect(&host);
        let queues: Vec<_> = (2..10).map(|qid| rig.io_queue(&host, session.controller, qid)).collect();
        let old = pattern(1, blocks);
        for (extent, &queue) in queues.iter().enumerate() {
            rig.run(queue, write(extent as u64 * 256, blocks), &old);
        }
        assert!(rig.world.snapshot().cores.iter().all(|core| core.io.writes > 0));
        rig.run(session.io, command::flush(1), &[]);
        let new = pattern(2, blocks);
        rig.run(session.io, with_flags(write(0, blocks), nvm::FUA), &new);
        rig.run(session.io, write(256, blocks), &new);
        rig.run(session.io, with_flags(command::write_zeroes(1, 512, blocks), nvm::FUA), &[]);
        rig.run(session.io, command::write_zeroes(1, 768, blocks), &[]);
        drive.cut_power();
        let expected = [&new, &old, &zeros(blocks), &old, &old, &old, &old, &old];
        for (extent, expected) in expected.into_iter().enumerate() {
            assert!(drive.contents(extent as u64 * 256, blocks) == *expected, "extent {extent}");
        }
    }
}

#[test]
fn a_flush_of_all_namespaces_and_a_shutdown_each_reach_every_drive() {
    for by_shutdown in [false, true] {
        let drives = [drive(Addressing::Prp), drive(Addressing::ByteSgl)];
        let mut rig = Rig::new(1, drives.iter().map(Arc::clone).map(Storage::Drive).collect());
        let host = rig.host();
        let session = rig.connect(&host);
        for nsid in [1, 2] {
            rig.run(session.io, command::write(nsid, 0, 8, 9, false), &pattern(nsid.into(), 8));
        }
        rig.world.drive_pace = 0;
        if by_shutdown {
            rig.set_cc(session.admin, ENABLED.with_shn(Cc::SHN_NORMAL));
        } else {
            rig[session.io].submit(command::flush(u32::MAX), &[]);
        }
        for drive in &drives {
            rig.wait(MILLISECOND);
            assert!(rig[session.io].answers.is_empty());
            assert_ne!(rig.csts(session.admin).shst(), Csts::SHST_COMPLETE);
            assert_eq!(drive.step(8), 1);
        }
        rig.wait(MILLISECOND);
        if by_shutdown {
            assert_eq!(rig.csts(session.admin).shst(), Csts::SHST_COMPLETE);
        } else {
            assert_eq!(rig[session.io].answers.pop_first().unwrap().1.status, Status::SUCCESS);
        }
        for (drive, nsid) in drives.iter().zip(1..) {
            drive.cut_power();
            assert!(drive.contents(0, 8) == pattern(nsid, 8));
        }
    }
}

#[test]
fn zeroing_and_deallocating_touch_only_their_blocks() {
    for max_in_capsule in [0, 8192] {
        let (mut rig, _drive) = Rig::with_drive(1);
        let host = rig.host();
        let io = rig.connect(&host).io;
        rig[io].protocol.set_max_in_capsule(max_in_capsule);
        let mut expected = pattern(1, 64);
        rig.run(io, write(0, 64), &expected);
        rig.run(io, command::write_zeroes(1, 3, 5), &[]);
        rig.run(io, with_flags(command::write_zeroes(1, 10, 1), nvm::DEAC), &[]);
        let (trim, ranges) = deallocate(&[(20, 4), (30, 0), (60, 2)]);
        rig.run(io, trim, &ranges);
        let (trim, ranges) = deallocate(&[(0, 64)]);
        let only_hints = Command { cdw11: 0.into(), ..trim };
        rig.run(io, only_hints, &ranges);
        for blocks in [3..8, 10..11, 20..24, 60..62] {
            expected[blocks.start * 512..blocks.end * 512].fill(0);
        }
        assert!(rig.run(io, read(0, 64), &[]).data == expected);
        rig.finish();
    }
}

#[test]
fn a_drives_error_reaches_its_command_the_logs_and_the_counts() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = rig.host();
    let session = rig.connect(&host);
    let cases = [
        ((read(0, 256), vec![]), Status::UNRECOVERED_READ_ERROR.dnr(), Status::UNRECOVERED_READ_ERROR.dnr()),
        ((write(0, 256), pattern(1, 256)), Status::WRITE_FAULT, Status::WRITE_FAULT),
        ((command::flush(u32::MAX), vec![]), Status::WRITE_FAULT, Status::WRITE_FAULT),
        (deallocate(&[(0, 1), (8, 1)]), Status::INVALID_FIELD, Status::INTERNAL_ERROR),
    ];
    for ((command, data), failure, expected) in cases {
        drive.fail_command(0, failure);
        let number = rig[session.io].submit(command, &data);
        let answer = rig.answer(session.io, number);
        assert!(answer.status == expected && answer.data == data, "{}", answer.status);
        rig.assert_serves(session.io);
    }
    let page = rig.run(session.admin, get_log(log::HEALTH, 512), &[]).data;
    let health = log::Health::ref_from_bytes(&page).unwrap();
    assert_eq!((health.media_errors.get(), health.error_entries.get()), (3, 4));
    // The log's count of reads is the drive's own.
    let totals = rig.world.snapshot().totals;
    assert_eq!((totals.errors, totals.reads), (4, 4));

    drive.fail_command(0, Status::WRITE_FAULT);
    rig.set_cc(session.admin, ENABLED.with_shn(Cc::SHN_NORMAL));
    rig.wait(SECOND);
    let csts = rig.csts(session.admin);
    assert!(csts.fatal() && csts.shst() != Csts::SHST_COMPLETE);
    rig.finish();
}

#[test]
fn a_dead_drive_fails_every_command_for_good_and_spares_the_other_namespace() {
    // The second does not come back from its reset.
    for fault in [Fault::Removed, Fault::FrozenStatus] {
        let drives = [drive(Addressing::DwordSgl), drive(Addressing::DwordSgl)];
        let mut rig = Rig::new(1, drives.iter().map(Arc::clone).map(Storage::Drive).collect());
        let host = rig.host();
        let io = rig.connect(&host).io;
        drives[1].inject(fault);
        drives[1].hang_command(0, shunt_nvme_pcie::sim::Cure::Reset);
        assert!(!rig.status(io, command::flush(2), &[]).has_dnr());
        rig.wait(31 * SECOND);
        // More than there are frames for.
        for _ in 0..60 {
            rig[io].submit(command::write(2, 0, 256, 9, false), &zeros(256));
            rig[io].submit(command::read(2, 0, 256, 9), &[]);
        }
        rig.until(|rig| rig[io].outstanding() == 0);
        let broken = Status::INTERNAL_ERROR.dnr();
        assert!(rig[io].answers.values().all(|answer| answer.status == broken));
        assert_eq!(rig.status(io, command::flush(u32::MAX), &[]), broken);
        rig.assert_serves(io);
        rig.finish();
    }
}
