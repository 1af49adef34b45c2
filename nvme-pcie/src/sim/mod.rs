//! A strict in-memory drive, behind the same seam as a real one.
//!
//! It checks all that the specification lets a drive check. A breach fails the command, and is recorded:
//! a drive that is dropped with violations that nobody took panics, so no test can overlook one.

mod admin;
mod audit;
mod controller;
mod faults;
mod io;
mod iommu;
mod media;
mod pointer;
mod queues;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shunt_nvme_spec::Status;
use shunt_nvme_spec::registers::Vs;

pub use self::audit::{Errors, Landing};
use self::controller::State;
pub use self::faults::Cure;
use crate::{Addressing, Device, Dma, Error};

pub use iommu::QueueMemory;

/// The drive's only namespace.
pub const NSID: u32 = 1;

/// When the drive carries out I/O commands. Admin commands never wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// As the doorbell rings.
    Instant,
    /// In [`SimDrive::step`], in order.
    Stepped,
    /// In [`SimDrive::step`], in an order drawn from the seed.
    Shuffled { seed: u64 },
}

/// Fields named after the specification's hold its raw values.
#[derive(Clone, Debug)]
pub struct SimConfig {
    pub pace: Pace,
    /// If false the drive has no media: it checks every pointer, and reads and writes no payload.
    pub move_data: bool,
    pub addressing: Addressing,
    pub block_size: u32,
    pub blocks: u64,
    pub metadata_bytes: u16,
    pub volatile_cache: bool,
    pub write_zeroes: bool,
    pub deallocate: bool,
    pub compare: bool,
    pub verify: bool,
    pub copy: bool,
    /// In kelvins.
    pub temperature: u16,
    pub percentage_used: u8,
    pub serial: String,
    pub nguid: [u8; 16],
    pub version: Vs,
    pub queue_pairs: u16,
    /// How many reads of CSTS a reset, an enable or a shutdown takes.
    pub transition_reads: u32,
    pub mqes: u16,
    pub dstrd: u8,
    pub mpsmin: u8,
    pub mdts: u8,
    pub wzsl: u8,
    pub vsl: u8,
    pub mssrl: u16,
    pub mcl: u32,
    pub msrc: u8,
    pub dmrl: u8,
    pub dmrsl: u32,
    pub dmsl: u64,
}

impl Default for SimConfig {
    fn default() -> Self {
        Self {
            pace: Pace::Instant,
            move_data: true,
            addressing: Addressing::DwordSgl,
            block_size: 512,
            blocks: 16 << 10,
            metadata_bytes: 0,
            volatile_cache: true,
            write_zeroes: true,
            deallocate: true,
            compare: true,
            verify: true,
            copy: true,
            temperature: 310,
            percentage_used: 3,
            serial: "SIM0001".into(),
            nguid: [0; 16],
            version: Vs::new(2, 0, 0),
            queue_pairs: 64,
            transition_reads: 2,
            mqes: 1023,
            dstrd: 0,
            mpsmin: 0,
            mdts: 5,
            wzsl: 0,
            vsl: 0,
            mssrl: 128,
            mcl: 1024,
            msrc: 15,
            dmrl: 0,
            dmrsl: 0,
            dmsl: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Every register reads as all ones.
    Removed,
    /// CSTS.CFS is set and no command runs, until a reset.
    Fatal,
    /// CSTS never changes again.
    FrozenStatus,
    /// Admin commands are ignored.
    DeafAdminQueue,
}

/// Of the I/O queues, since the drive was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub commands: u64,
    pub flushes: u64,
    pub compares: u64,
    pub verifies: u64,
    pub copies: u64,
    pub aborts: u64,
    /// Commands that [`Errors`] have failed.
    pub errors: u64,
    pub submission_doorbells: u64,
    pub completion_doorbells: u64,
    /// Shutdowns that ran to their end, with the queues deleted first.
    pub clean_shutdowns: u64,
}

/// It allocates nothing per command.
pub struct SimDrive(Mutex<State>);

impl SimDrive {
    pub fn new(config: SimConfig) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State::new(config))))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets the drive reach `len` bytes of `memory` at `iova`. It keeps `owner` for as long as it lives.
    ///
    /// # Safety
    /// The memory must stay allocated while `owner` lives. The drive reads or writes any part of it that a
    /// command names, so nothing else may use that part until the command has completed.
    #[allow(unsafe_code)]
    pub unsafe fn map(&self, iova: u64, memory: *mut u8, len: usize, owner: Box<dyn Send>) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.state().iommu.map(iova, memory, len, owner) }
    }

    /// Carries out up to `limit` waiting I/O commands, DMA included, and returns how many.
    pub fn step(&self, limit: usize) -> usize {
        self.state().run_io(limit)
    }

    /// The blocks as a read would return them.
    pub fn contents(&self, lba: u64, blocks: u32) -> Vec<u8> {
        self.state().media.blocks(lba, blocks).to_vec()
    }

    /// Makes the namespace larger, as some drives can while they run.
    pub fn grow(&self, blocks: u64) {
        let state = &mut *self.state();
        assert!(blocks >= state.config.blocks);
        state.config.blocks = blocks;
        state.media.fit(&state.config);
    }

    /// Loses the volatile cache and all commands, and comes back disabled.
    pub fn cut_power(&self) {
        self.state().cut_power();
    }

    pub fn inject(&self, fault: Fault) {
        self.state().fault = Some(fault);
    }

    /// After `skip` more I/O commands, fails one with `status` instead of carrying it out.
    pub fn fail_command(&self, skip: u64, status: Status) {
        let mut state = self.state();
        let number = state.counters.commands + skip;
        state.planned_failures.push((number, status));
    }

    /// Posts a successful completion that no command asked for.
    pub fn post_stray_completion(&self, queue: u16, id: u16) {
        self.state().complete(queue, id, Ok(0));
    }

    pub fn counters(&self) -> Counters {
        self.state().counters
    }

    /// Whether the controller is disabled and may not start DMA.
    pub fn is_stopped(&self) -> bool {
        let state = self.state();
        !state.cc.enabled() && !state.bus_master
    }

    /// The driver's breaches of the specification since the last call.
    pub fn take_violations(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.state().violations)
    }
}

impl Device for SimDrive {
    fn read(&self, offset: u32) -> u32 {
        self.state().read_register(offset)
    }

    fn write(&self, offset: u32, value: u32) {
        self.state().write_register(offset, value);
    }

    fn allocate(&self, len: usize) -> Result<Dma, Error> {
        self.state().iommu.allocate(len)
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        let mut state = self.state();
        state.audit_last_moment();
        state.bus_master = on;
        Ok(())
    }

    fn is_wanted_back(&self) -> bool {
        self.state().troubles.is_wanted_back
    }
}

impl Drop for SimDrive {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.take_violations(), [""; 0], "the driver broke the specification");
            let freed_in_use = self.state().fault != Some(Fault::Removed) && !self.is_stopped();
            assert!(!freed_in_use, "DMA memory is freed under a running drive");
        }
    }
}

#[cfg(test)]
impl SimDrive {
    pub(crate) fn poke(&self, iova: u64, bytes: &[u8]) {
        self.state().iommu.write(iova, bytes).unwrap();
    }

    pub(crate) fn peek(&self, iova: u64, bytes: &mut [u8]) {
        self.state().iommu.read(iova, bytes).unwrap();
    }
}

/// Why a command failed.
#[derive(Clone, Copy, Debug)]
struct Failure {
    status: Status,
    /// The rule that the driver broke, if it is to blame.
    rule: Option<&'static str>,
}

impl Failure {
    fn breach(status: Status, rule: &'static str) -> Self {
        Self { status, rule: Some(rule) }
    }
}

fn require(holds: bool, status: Status, rule: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::breach(status, rule)) }
}
