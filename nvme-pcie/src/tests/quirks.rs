//! Drives that depart from the specification.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shunt_nvme_spec::registers::{Cc, Vs, offset};

use super::*;
use crate::{BringUp, Dma, Error, Halt, MILLISECOND, PciId, Shutdown, admin};

const PM1725A: PciId = (0x144d, 0xa822);

/// The strict drive under another name, and with some bits of one register flipped.
struct Branded {
    drive: Arc<SimDrive>,
    id: PciId,
    lie: (u32, u32),
    /// CC.EN has been cleared, and no register has been read since.
    is_resting: AtomicBool,
}

fn branded(id: PciId, config: SimConfig, lie: (u32, u32)) -> Arc<Branded> {
    let drive = SimDrive::new(SimConfig { transition_reads: 0, ..config });
    Arc::new(Branded { drive, id, lie, is_resting: false.into() })
}

fn start(drive: &Arc<Branded>) -> Controller {
    Controller::start(drive.clone(), Queues::for_cores(1)).unwrap()
}

impl Device for Branded {
    fn read(&self, register: u32) -> u32 {
        self.is_resting.store(false, Relaxed);
        self.drive.read(register) ^ if register == self.lie.0 { self.lie.1 } else { 0 }
    }

    fn write(&self, register: u32, value: u32) {
        self.is_resting.store(register == offset::CC && !Cc(value).enabled(), Relaxed);
        self.drive.write(register, value);
    }

    fn allocate(&self, len: usize) -> Result<Dma, Error> {
        self.drive.allocate(len)
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        self.drive.set_bus_master(on)
    }

    fn pci_id(&self) -> PciId {
        self.id
    }
}

#[test]
fn what_a_drive_is_known_to_get_wrong_is_not_used() {
    for (id, write_zeroes, addressing, priority) in [
        ((0x1b36, 0x0010), true, Addressing::DwordSgl, 0),
        ((0x19e5, 0x3714), true, Addressing::Prp, 0),
        ((0x8086, 0xf1a5), false, Addressing::DwordSgl, 0b10),
        (PM1725A, false, Addressing::DwordSgl, 0),
    ] {
        let mut controller = start(&branded(id, stepped(), (0, 0)));
        assert_eq!(
            (controller.info().write_zeroes, controller.info().addressing),
            (write_zeroes, addressing)
        );
        let creation = admin::create_submission_queue(1, controller.take_queues()[0].ring());
        assert_eq!(creation.cdw11.get() >> 1 & 0b11, priority);
    }
}

#[test]
fn a_pm1725_that_states_no_queue_size_gets_64_entries() {
    let drive = branded(PM1725A, SimConfig { mqes: 63, ..stepped() }, (offset::CAP, 63));
    assert_eq!(start(&drive).take_queues()[0].depth(), 63);
}

#[test]
fn a_drive_that_is_slow_to_disable_is_left_alone_in_a_halt_a_reset_and_a_shutdown() {
    const REST: u64 = 2500 * MILLISECOND;
    let drive = branded(PM1725A, stepped(), (0, 0));
    let controller = start(&drive);
    let halt = Halt::new(drive.clone(), 0);
    assert!(!halt.step(REST - 1).unwrap() && !halt.is_fatal(REST - 1) && drive.is_resting.load(Relaxed));
    assert!(halt.step(REST).unwrap());
    drop(controller);

    std::mem::forget(start(&drive));
    let bring_up = BringUp::new(drive.clone(), Queues::for_cores(1)).unwrap();
    let bring_up = bring_up.step(0).unwrap().continue_value().unwrap();
    let bring_up = bring_up.step(REST - 1).unwrap().continue_value().unwrap();
    assert!(drive.is_resting.load(Relaxed));
    let shutdown = Shutdown::new(bring_up.step(REST).unwrap().break_value().unwrap());

    let shutdown = shutdown.step(0).unwrap().continue_value().unwrap();
    let shutdown = shutdown.step(REST - 1).unwrap().continue_value().unwrap();
    assert!(drive.is_resting.load(Relaxed) && shutdown.step(REST).unwrap().is_break());
}

#[test]
fn a_last_shutdown_leaves_such_a_drive_to_rest_alone() {
    let drive = branded(PM1725A, stepped(), (0, 0));
    start(&drive).shut_down().unwrap();
    assert!(drive.is_resting.load(Relaxed));
}

#[test]
fn such_a_drive_is_watched_for_a_fatal_status_after_its_rest() {
    const REST: u64 = 2500 * MILLISECOND;
    let stuck_and_fatal = (offset::CSTS, 0b11);
    let drive = branded(PM1725A, stepped(), (0, 0));
    let _controller = start(&drive);
    let failing =
        Branded { drive: drive.drive.clone(), id: PM1725A, lie: stuck_and_fatal, is_resting: false.into() };
    let halt = Halt::new(Arc::new(failing), 0);
    assert!(!halt.step(REST).unwrap() && halt.is_fatal(REST));
}

#[test]
fn a_drive_that_cannot_list_its_namespaces_is_asked_for_each() {
    let (real, claimed) = (Vs::new(1, 0, 0), Vs::new(1, 2, 0));
    let drive = branded((0, 0), SimConfig { version: real, ..stepped() }, (offset::VS, real.0 ^ claimed.0));
    assert!(start(&drive).namespace_ids().eq([NSID]));
    assert_eq!(drive.drive.take_violations(), ["an Identify that is not supported"]);
}

#[test]
fn blocks_are_deallocated_in_place_of_zeroing_only_if_they_then_read_as_zeros() {
    use zerocopy::FromZeros;
    for (dlfeat, deallocates) in [(0b1001, true), (0b1000, false), (0b1010, false), (0b0001, false)] {
        let mut id = shunt_nvme_spec::identify::Namespace::new_zeroed();
        (id.nsze, id.dlfeat) = (1.into(), dlfeat);
        assert_eq!(Namespace::new(1, &id).unwrap().zeroes_deallocate, deallocates);
    }
}
