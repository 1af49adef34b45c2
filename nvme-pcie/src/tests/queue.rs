//! The queue pair: admission, completion, doorbells and durability.

use super::*;
use crate::Error;
use crate::sim::Fault;

#[test]
fn a_batch_rings_each_doorbell_once() {
    let mut rig = Rig::new(stepped());
    for token in 0..20 {
        rig.submit(token, read(token, 1), &[(rig.base, 512)]).unwrap();
    }
    assert_eq!(rig.drive.step(100), 0);
    rig.queue.kick();
    rig.queue.kick();
    assert!(rig.poll().is_empty());
    assert_eq!((rig.drive.step(100), rig.poll().len(), rig.poll().len()), (20, 20, 0));
    let counters = rig.drive.counters();
    assert_eq!((counters.submission_doorbells, counters.completion_doorbells), (1, 1));
}

#[test]
fn a_small_queue_wraps_many_times_out_of_order() {
    let mut rig = Rig::new(SimConfig { mqes: 6, mdts: 3, pace: Pace::Shuffled { seed: 5 }, ..stepped() });
    let (mut rng, mut next, mut done) = (fastrand::Rng::with_seed(9), 0, Vec::new());
    while next < 2000 {
        match rig.submit(next, read(0, rng.u32(1..=256)), &[(rig.base, 128 << 10)]) {
            Ok(()) => next += 1,
            Err(refusal) => {
                assert_eq!(refusal, Refusal::Full);
                rig.queue.kick();
                rig.drive.step(rng.usize(..7));
                rig.queue.poll(rng.usize(..7), |token, status| done.push((token, status)));
            }
        }
    }
    done.extend(rig.drain());
    assert!(!done.is_sorted_by_key(|done| done.0));
    done.sort_by_key(|done| done.0);
    assert!(done.into_iter().eq((0..2000).map(|token| (token, Status::SUCCESS))));
}

#[test]
fn a_request_that_does_not_fit_leaves_no_trace() {
    let mut rig = Rig::new(SimConfig { mqes: 4, mdts: 3, ..stepped() });
    let data = [(rig.base, 256 << 10)];
    rig.scatter(&data, &[1; 256 << 10]);
    assert_eq!(rig.submit(0, write(0, 512), &data), Err(Refusal::Layout));
    rig.submit(1, Op::Flush, &[]).unwrap();
    assert_eq!(rig.submit(2, write(0, 256), &data), Err(Refusal::Full));
    rig.submit(3, write(256, 192), &data).unwrap();
    assert_eq!(rig.submit(4, Op::Flush, &[]), Err(Refusal::Full));
    assert_eq!(rig.drain(), [(1, Status::SUCCESS), (3, Status::SUCCESS)]);
    assert!(rig.holds(0, 256, 0) && rig.holds(256, 192, 1));
}

#[test]
fn a_split_request_ends_once_after_its_last_command_with_its_first_error() {
    let mut rig = Rig::new(SimConfig { mdts: 3, ..stepped() });
    rig.drive.fail_command(1, Status::UNRECOVERED_READ_ERROR);
    rig.drive.fail_command(2, Status::INTERNAL_ERROR);
    rig.submit(9, read(0, 256), &[(rig.base, 128 << 10)]).unwrap();
    rig.queue.kick();
    assert!(rig.drive.step(3) == 3 && rig.poll().is_empty());
    assert_eq!(rig.drain(), [(9, Status::UNRECOVERED_READ_ERROR)]);
    rig.run(read(0, 256), &[(rig.base, 128 << 10)]);
}

#[test]
fn wrong_requests_never_reach_the_drive() {
    let mut rig = Rig::new(SimConfig { blocks: 100, write_zeroes: false, deallocate: false, ..stepped() });
    for (op, status) in [
        (read(100, 1), Status::LBA_OUT_OF_RANGE),
        (write(u64::MAX, 2), Status::LBA_OUT_OF_RANGE),
        (write(0, 0), Status::INVALID_FIELD),
        (write(0, 3), Status::DATA_SGL_LENGTH_INVALID),
        (Op::WriteZeroes { lba: 99, blocks: 2, fua: false, deallocate: false }, Status::LBA_OUT_OF_RANGE),
        (Op::Deallocate { lba: 0, blocks: 1 }, Status::INVALID_OPCODE),
    ] {
        assert_eq!(rig.submit(0, op, &[(rig.base, 1024)]), Err(Refusal::Invalid(status)));
    }
    rig.run(read(99, 1), &[(rig.base, 512)]);
    assert_eq!(rig.drive.counters().commands, 1);
}

#[test]
fn unknown_idle_and_repeated_completions_end_nothing() {
    let mut rig = Rig::new(stepped());
    rig.run(Op::Flush, &[]);
    rig.submit(1, Op::Flush, &[]).unwrap();
    // The first is the id of the finished command, whose slot the new one has taken.
    for id in [0, 1, 5000, u16::MAX] {
        rig.drive.post_stray_completion(1, id);
    }
    assert_eq!(rig.queue.poll(usize::MAX, |token, _| panic!("{token} has ended")), 4);
    assert_eq!(rig.drain(), [(1, Status::SUCCESS)]);
}

#[test]
fn only_fua_and_flush_survive_a_power_cut() {
    let mut rig = Rig::new(SimConfig { mdts: 1, ..stepped() });
    rig.fill(0, 64, 1, false);
    rig.fill(64, 64, 2, false);
    rig.run(Op::Flush, &[]);
    rig.run(Op::WriteZeroes { lba: 0, blocks: 32, fua: true, deallocate: false }, &[]);
    rig.fill(64, 64, 3, false);
    rig.fill(128, 64, 4, true);
    rig.fill(192, 64, 5, false);
    rig.drive.cut_power();
    assert!(rig.holds(0, 32, 0) && rig.holds(32, 32, 1) && rig.holds(64, 64, 2));
    assert!(rig.holds(128, 64, 4) && rig.holds(192, 64, 0));
}

#[test]
fn sweeps_keep_to_the_drives_limits_in_a_queue_of_one() {
    let zeroes = Op::WriteZeroes { lba: 1, blocks: 998, fua: false, deallocate: true };
    let deallocate = Op::Deallocate { lba: 1, blocks: 998 };
    let small = || SimConfig { mqes: 1, ..stepped() };
    for (config, op, commands) in [
        (SimConfig { wzsl: 1, ..small() }, zeroes, 63),
        (SimConfig { deallocate: false, ..small() }, zeroes, 4),
        (small(), deallocate, 1),
        (SimConfig { dmrl: 4, dmrsl: 10, ..small() }, deallocate, 25),
        (SimConfig { dmrsl: 30, dmsl: 100, ..small() }, deallocate, 10),
        (SimConfig { dmrsl: 1, addressing: Addressing::Prp, ..small() }, deallocate, 4),
    ] {
        let mut rig = Rig::new(config);
        (0..4).for_each(|quarter| rig.fill(quarter * 250, 250, 1, false));
        rig.run(op, &[]);
        assert!(rig.holds(0, 1, 1) && rig.holds(1, 998, 0) && rig.holds(999, 1, 1));
        assert_eq!(rig.drive.counters().commands - 4, commands);
    }
}

#[test]
fn every_slot_has_a_whole_page_for_its_ranges() {
    for addressing in EVERY_ADDRESSING {
        let mut rig = Rig::new(SimConfig { addressing, ..stepped() });
        let depth = rig.queue.depth();
        (0..depth as u64).for_each(|lba| rig.submit(lba, Op::Deallocate { lba, blocks: 1 }, &[]).unwrap());
        assert_eq!(rig.drain().iter().filter(|(_, status)| status.is_success()).count(), depth);
    }
}

#[test]
fn write_zeroes_is_cut_at_the_largest_block_count_and_stops_at_an_error() {
    let mut rig = Rig::new(SimConfig { mdts: 0, blocks: 1 << 40, move_data: false, ..stepped() });
    let op = Op::WriteZeroes { lba: 1 << 33, blocks: 3 << 16, fua: false, deallocate: false };
    rig.run(op, &[]);
    rig.drive.fail_command(1, Status::WRITE_FAULT);
    rig.submit(1, op, &[]).unwrap();
    assert_eq!(rig.drain(), [(1, Status::WRITE_FAULT)]);
    rig.run(Op::Flush, &[]);
    assert_eq!(rig.drive.counters().commands, 3 + 2 + 1);
}

#[test]
fn a_hung_drive_shows_in_the_age_of_its_oldest_command() {
    let mut rig = Rig::new(stepped());
    assert_eq!(rig.queue.oldest_age(100), 0);
    rig.submit(1, Op::Flush, &[]).unwrap();
    rig.queue.kick();
    assert_eq!(rig.queue.oldest_age(200), 0);
    rig.submit(2, Op::Flush, &[]).unwrap();
    assert_eq!(rig.queue.oldest_age(500), 300);
    assert!(rig.drive.step(1) == 1 && rig.poll().len() == 1);
    assert_eq!(rig.queue.oldest_age(600), 100);
    assert!(rig.queue.health().is_ok());
    rig.drive.inject(Fault::Fatal);
    assert!(matches!(rig.queue.health(), Err(Error::Fatal)));
}

#[test]
fn a_drive_without_write_zeroes_is_sent_zeros() {
    for addressing in EVERY_ADDRESSING {
        let mut rig = Rig::new(SimConfig { addressing, write_zeroes: false, ..stepped() });
        rig.fill(0, 530, 9, true);
        rig.run(Op::WriteZeroes { lba: 1, blocks: 521, fua: true, deallocate: true }, &[]);
        rig.drive.cut_power();
        assert!(rig.holds(0, 1, 9) && rig.holds(1, 521, 0) && rig.holds(522, 8, 9));
    }
}

#[test]
fn sgls_can_be_turned_off() {
    let queues = Queues { sgl: false, ..Queues::for_cores(1) };
    let mut controller = Controller::start(SimDrive::new(stepped()), queues).unwrap();
    let (mut queue, namespace) = (controller.take_queues().remove(0), controller.namespace(NSID).unwrap());
    assert_eq!(controller.info().addressing, Addressing::Prp);
    assert_eq!(queue.submit(0, &namespace, read(0, 1), [(0, 256), (1024, 256)]), Err(Refusal::Layout));
}

#[test]
fn abandoning_a_failed_drive_ends_each_request_once() {
    let mut rig = Rig::new(SimConfig { mdts: 1, ..stepped() });
    let piece = [(rig.base, 32 << 10)];
    rig.submit(1, write(0, 64), &piece).unwrap();
    rig.submit(2, Op::Flush, &[]).unwrap();
    rig.queue.kick();
    rig.drive.step(1);
    assert_eq!(rig.poll(), []);
    rig.drive.inject(Fault::Fatal);
    let mut done = Vec::new();
    rig.queue.abandon(Status::INTERNAL_ERROR, |token, status| done.push((token, status))).unwrap();
    assert_eq!(done, [(1, Status::INTERNAL_ERROR), (2, Status::INTERNAL_ERROR)]);
    assert!(rig.queue.is_idle());
}

#[test]
fn each_core_drives_its_own_queue() {
    let drive = SimDrive::new(SimConfig { dstrd: 2, ..SimConfig::default() });
    let mut controller = Controller::start(drive.clone(), Queues::for_cores(3)).unwrap();
    let namespace = controller.namespace(NSID).unwrap();
    std::thread::scope(|scope| {
        for (core, mut queue) in (1u8..).zip(controller.take_queues()) {
            let iova = drive.allocate(512).unwrap().iova();
            drive.poke(iova, &[core; 512]);
            scope.spawn(move || {
                queue.submit(core.into(), &namespace, write(core.into(), 1), [(iova, 512)]).unwrap();
                queue.kick();
                assert_eq!(queue.poll(8, |token, _| assert_eq!(token, u64::from(core))), 1);
            });
        }
    });
    assert!(drive.contents(1, 3) == [[1; 512], [2; 512], [3; 512]].concat());
}
