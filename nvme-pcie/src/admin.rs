//! The admin queue, one command at a time, and the commands that the driver sends on it.

use std::sync::Arc;

use shunt_nvme_spec::opcode::admin;
use shunt_nvme_spec::registers::{Cap, Cc, offset};
use shunt_nvme_spec::{Command, Status, features, log};
use zerocopy::{FromBytes, IntoBytes};

use crate::ring::Ring;
use crate::{Device, Dma, Error, MILLISECOND, PAGE_SIZE};

/// Some drives need a submission queue of whole pages.
const ENTRIES: u16 = (PAGE_SIZE / size_of::<Command>()) as u16;
/// In dword 11 of both Create commands. The bit beside it, which enables interrupts, stays clear.
const CONTIGUOUS: u32 = 1;
/// In dword 11 of Create Submission Queue.
const MEDIUM_PRIORITY: u32 = 0b10 << 1;

/// A time limit, and the words that finish "the drive did not ...".
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub action: &'static str,
    /// The drive is left alone until then.
    pub since: u64,
    pub limit: u64,
}

impl Wait {
    pub fn check(self, now: u64) -> Result<(), Error> {
        if now.saturating_sub(self.since) < self.limit {
            return Ok(());
        }
        Err(Error::Timeout { action: self.action, limit: self.limit })
    }
}

pub(crate) struct Reply {
    pub status: Status,
    pub result: u32,
}

/// Owns the controller: dropping it disables the drive and stops its DMA.
pub(crate) struct Admin {
    pub cap: Cap,
    ring: Ring,
    page: Dma,
    last_id: u16,
}

impl Admin {
    pub fn new(device: Arc<dyn Device>, cap: Cap) -> Result<Self, Error> {
        Ok(Self {
            cap,
            page: device.allocate(PAGE_SIZE)?,
            ring: Ring::new(device, cap, 0, ENTRIES)?,
            last_id: 0,
        })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        self.ring.device()
    }

    /// How long CSTS.RDY may take to follow CC.EN.
    pub fn ready_limit(&self) -> u64 {
        // CAP.TO is too narrow for the slowest drives, which state their time in CRTO.
        let with_media =
            if self.cap.ready_with_media() { self.device().read(offset::CRTO) as u16 } else { 0 };
        (u64::from(with_media.max(self.cap.timeout().into())) + 1) * 500 * MILLISECOND
    }

    pub fn configuration(&self) -> Cc {
        Cc(self.device().read(offset::CC))
    }

    /// Starts a disabled controller.
    pub fn enable(&self) -> Result<(), Error> {
        let device = self.device();
        device.set_bus_master(true)?;
        device.write(offset::AQA, u32::from(ENTRIES - 1) << 16 | u32::from(ENTRIES - 1));
        device.write_wide(offset::ASQ, self.ring.commands_iova());
        device.write_wide(offset::ACQ, self.ring.completions_iova());
        let cc = Cc(0).with_css(Cc::CSS_NVM).with_iosqes(Cc::IOSQES).with_iocqes(Cc::IOCQES);
        device.write(offset::CC, cc.0);
        device.write(offset::CC, cc.with_enabled(true).0);
        Ok(())
    }

    /// Begins a reset, and returns the wait for its end.
    pub fn reset(&self, now: u64) -> Wait {
        let limit = self.ready_limit();
        Wait { action: "reset", since: now + self.device().disable(), limit }
    }

    pub fn submit(&mut self, mut command: Command) {
        // An id of all ones stands for "no command" in the drive's error log.
        self.last_id = (self.last_id + 1) % u16::MAX;
        command.id.set(self.last_id);
        self.ring.push(command);
        self.ring.announce_commands();
    }

    /// The reply to the last command, once it has come. Any other completion is dropped.
    pub fn poll(&mut self, wait: Wait, now: u64) -> Result<Option<Reply>, Error> {
        let completion = self.ring.pop().filter(|completion| completion.id.get() == self.last_id);
        self.ring.release_completions();
        let Some(completion) = completion else {
            self.device().healthy_status()?;
            return wait.check(now).map(|()| None);
        };
        let status = Status::from_wire(completion.status.get());
        Ok(Some(Reply { status, result: completion.result.get() as u32 }))
    }

    /// An Identify command, whose answer [`Self::identified`] reads.
    pub fn identify(&self, cns: u8, nsid: u32) -> Command {
        let mut identify = command(admin::IDENTIFY, cns.into(), 0, self.page.iova());
        identify.nsid.set(nsid);
        identify
    }

    /// Asks for the whole drive's health log, which [`Self::identified`] reads too.
    pub fn health_log(&self) -> Command {
        let dwords = size_of::<log::Health>() as u32 / 4;
        let cdw10 = (dwords - 1) << 16 | u32::from(log::HEALTH);
        Command { nsid: u32::MAX.into(), ..command(admin::GET_LOG_PAGE, cdw10, 0, self.page.iova()) }
    }

    pub fn identified<T: FromBytes>(&self) -> T {
        let words: [u64; PAGE_SIZE / 8] = std::array::from_fn(|word| self.page.read(word));
        T::read_from_prefix(words.as_bytes()).expect("every answer fits a page").0
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        if self.device().status().is_err() {
            return;
        }
        self.device().disable();
        if let Err(error) = self.device().set_bus_master(false) {
            tracing::warn!("{error}");
        }
    }
}

pub(crate) fn abort(queue: u16, id: u16) -> Command {
    command(admin::ABORT, u32::from(id) << 16 | u32::from(queue), 0, 0)
}

pub(crate) fn set_queue_count(pairs: u16) -> Command {
    let count = u32::from(pairs - 1);
    command(admin::SET_FEATURES, features::NUMBER_OF_QUEUES.into(), count << 16 | count, 0)
}

pub(crate) fn create_completion_queue(id: u16, ring: &Ring) -> Command {
    command(admin::CREATE_CQ, size_and_id(id, ring), CONTIGUOUS, ring.completions_iova())
}

pub(crate) fn create_submission_queue(id: u16, ring: &Ring) -> Command {
    let priority = if ring.device().quirks().needs_medium_priority { MEDIUM_PRIORITY } else { 0 };
    let cdw11 = u32::from(id) << 16 | priority | CONTIGUOUS;
    command(admin::CREATE_SQ, size_and_id(id, ring), cdw11, ring.commands_iova())
}

pub(crate) fn delete_submission_queue(id: u16) -> Command {
    command(admin::DELETE_SQ, id.into(), 0, 0)
}

pub(crate) fn delete_completion_queue(id: u16) -> Command {
    command(admin::DELETE_CQ, id.into(), 0, 0)
}

fn size_and_id(id: u16, ring: &Ring) -> u32 {
    u32::from(ring.entries() - 1) << 16 | u32::from(id)
}

fn command(opcode: u8, cdw10: u32, cdw11: u32, prp1: u64) -> Command {
    let mut command = Command { opcode, cdw10: cdw10.into(), cdw11: cdw11.into(), ..Command::default() };
    command.data.address.set(prp1);
    command
}
