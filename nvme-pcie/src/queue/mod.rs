//! One core's I/O queue pair: the hot path.

mod pointer;
mod slots;
mod sweep;

use shunt_nvme_spec::opcode::nvm as opcode;
use shunt_nvme_spec::{Command, Status, nvm};

use self::pointer::{Cursor, Lists};
use self::slots::Slots;
use self::sweep::Sweep;
use crate::admin::Admin;
use crate::info::SweepLimits;
use crate::ring::Ring;
use crate::{Addressing, Dma, DriveInfo, Error, Namespace, PAGE_SIZE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    Write {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    Flush,
    /// With `deallocate` the drive may also free the blocks, which still read as zeros. A drive without the
    /// command is sent writes of zeros.
    WriteZeroes {
        lba: u64,
        blocks: u32,
        fua: bool,
        deallocate: bool,
    },
    Deallocate {
        lba: u64,
        blocks: u32,
    },
    /// With the pieces, as a write has them.
    Compare {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    Verify {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    /// The two ranges must not overlap.
    Copy {
        from: u64,
        to: u64,
        blocks: u32,
        fua: bool,
    },
}

/// Why a request was not taken. Nothing has changed, and its token will not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Try again after a completion.
    Full,
    /// The drive cannot be pointed at these pieces (see [`Addressing`]): copy them to whole pages.
    Layout,
    /// The request is wrong, or the drive lacks the command.
    Invalid(Status),
}

/// A polled queue pair. It allocates nothing and takes no lock.
pub struct QueuePair {
    ring: Ring,
    slots: Slots,
    lists: Lists,
    /// By slot: what is left of a request without data.
    sweeps: Box<[Option<Sweep>]>,
    addressing: Addressing,
    max_transfer: u32,
    /// Only for a drive without Write Zeroes.
    zero_page: Option<Dma>,
    deallocate: bool,
    compare: bool,
    verify: bool,
    copy: bool,
    sweep_limits: SweepLimits,
}

impl QueuePair {
    pub(crate) fn new(admin: &Admin, info: &DriveInfo, id: u16, depth: u16) -> Result<Self, Error> {
        Ok(Self {
            ring: Ring::new(admin.device().clone(), admin.cap, id, depth + 1)?,
            slots: Slots::new(depth),
            lists: Lists::new(admin.device().as_ref(), info.addressing, depth)?,
            sweeps: vec![None; depth.into()].into(),
            addressing: info.addressing,
            max_transfer: info.max_transfer,
            zero_page: (!info.write_zeroes).then(|| admin.device().allocate(PAGE_SIZE)).transpose()?,
            deallocate: info.deallocate,
            compare: info.compare,
            verify: info.verify,
            copy: info.copy,
            sweep_limits: info.sweep_limits,
        })
    }

    pub(crate) fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Queues a request, which the drive sees at the next [`Self::kick`], and which completes once.
    ///
    /// `pieces` are the IOVAs and lengths of a read's or a write's data, in order; what exceeds the
    /// blocks is left alone. They belong to the drive until [`Self::poll`] returns the token.
    #[inline]
    pub fn submit<P>(&mut self, token: u64, namespace: &Namespace, op: Op, pieces: P) -> Result<(), Refusal>
    where
        P: IntoIterator<Item = (u64, u32), IntoIter: Clone>,
    {
        let (opcode, lba, blocks, fua) = match op {
            Op::Read { lba, blocks, fua } => (opcode::READ, lba, blocks, fua),
            Op::Write { lba, blocks, fua } => (opcode::WRITE, lba, blocks, fua),
            Op::Compare { lba, blocks, fua } if self.compare => (opcode::COMPARE, lba, blocks, fua),
            _ => return self.submit_without_data(token, namespace, op),
        };
        check_range(namespace, lba, blocks)?;
        let cdw12 = if fua { nvm::FUA } else { 0 };
        let template =
            Command { opcode, nsid: namespace.id.into(), cdw12: cdw12.into(), ..Command::default() };
        let (pieces, len) = (pieces.into_iter(), u64::from(blocks) << namespace.block_shift);
        if len <= u64::from(self.max_transfer)
            && let Some(id) = self.slots.free_id(0)
            && let Some(pointer) =
                self.lists.of(id).describe_plain(self.addressing, pieces.clone(), len as u32)
        {
            self.ring.push(pointer.command(template, id, lba, blocks));
            self.slots.claim(1, token);
            return Ok(());
        }
        let count = self.stage_transfer(template, namespace, lba, blocks, Cursor::new(pieces))?;
        self.slots.claim(count, token);
        self.ring.commit(count);
        Ok(())
    }

    /// Writes a transfer's commands past the tail, using free slots without claiming them, and counts them.
    #[inline(never)]
    fn stage_transfer(
        &mut self,
        template: Command,
        namespace: &Namespace,
        mut lba: u64,
        mut blocks: u32,
        mut cursor: Cursor<impl Iterator<Item = (u64, u32)> + Clone>,
    ) -> Result<u16, Refusal> {
        let shift = namespace.block_shift;
        let mut count = 0;
        while blocks > 0 {
            let Some(id) = self.slots.free_id(count) else {
                // Waiting cannot help a request that needs more than the whole queue.
                return Err(if self.slots.in_use() == 0 { Refusal::Layout } else { Refusal::Full });
            };
            let wanted = blocks.min(self.max_transfer >> shift) << shift;
            let pointer = self.lists.of(id).describe(self.addressing, &mut cursor, wanted, 1 << shift)?;
            let covered = pointer.len >> shift;
            self.ring.stage(count, pointer.command(template, id, lba, covered));
            count += 1;
            lba += u64::from(covered);
            blocks -= covered;
        }
        Ok(count)
    }

    fn submit_without_data(&mut self, token: u64, namespace: &Namespace, op: Op) -> Result<(), Refusal> {
        let sweep = match op {
            Op::WriteZeroes { lba, blocks, fua, deallocate } => {
                check_range(namespace, lba, blocks)?;
                Some(match &self.zero_page {
                    Some(page) => Sweep::writes(namespace, lba, blocks, fua, page.iova(), self.max_transfer),
                    None => Sweep::zeroes(namespace, lba, blocks, fua, deallocate),
                })
            }
            Op::Deallocate { lba, blocks } if self.deallocate => {
                check_range(namespace, lba, blocks)?;
                Some(Sweep::deallocation(namespace, lba, blocks))
            }
            Op::Verify { lba, blocks, fua } if self.verify => {
                check_range(namespace, lba, blocks)?;
                Some(Sweep::verification(namespace, lba, blocks, fua))
            }
            Op::Copy { from, to, blocks, fua } if self.copy && namespace.max_copy > 0 => {
                check_range(namespace, from, blocks).and(check_range(namespace, to, blocks))?;
                Some(Sweep::copy(namespace, from, to, blocks, fua))
            }
            Op::Flush => None,
            _ => return Err(Refusal::Invalid(Status::INVALID_OPCODE)),
        };
        let id = self.slots.free_id(0).ok_or(Refusal::Full)?;
        self.slots.claim(1, token);
        match sweep {
            Some(sweep) => self.push_sweep(id, sweep),
            None => {
                let nsid = namespace.id.into();
                self.ring.push(Command { opcode: opcode::FLUSH, id: id.into(), nsid, ..Command::default() });
            }
        }
        Ok(())
    }

    fn push_sweep(&mut self, id: u16, mut sweep: Sweep) {
        let command = sweep.next_command(&self.sweep_limits, self.lists.page_of(id));
        self.ring.push(Command { id: id.into(), ..command });
        self.sweeps[slots::index(id)] = (!sweep.is_done()).then_some(sweep);
    }

    /// Rings the doorbell for everything submitted since the last call, if anything was.
    #[inline]
    pub fn kick(&mut self) {
        self.ring.announce_commands();
    }

    /// Reads up to `budget` of the drive's completions, and returns how many there were.
    ///
    /// `done` gets the token of each request that has ended, with the first error among its commands.
    #[inline]
    pub fn poll(&mut self, budget: usize, mut done: impl FnMut(u64, Status)) -> usize {
        // A whole turn of the ring would look like no progress to the doorbell.
        let budget = budget.min(self.slots.depth());
        let (mut count, mut continued) = (0, false);
        while count < budget {
            let Some(completion) = self.ring.pop() else { break };
            count += 1;
            let (id, status) = (completion.id.get(), Status::from_wire(completion.status.get()));
            if !self.slots.is_outstanding(id) {
                continue;
            }
            if self.sweeps[slots::index(id)].is_some() && self.continue_sweep(id, status) {
                continued = true;
            } else if let Some((token, status)) = self.slots.complete(id, status) {
                done(token, status);
            }
        }
        self.ring.release_completions();
        if continued {
            self.kick();
        }
        count
    }

    /// Sends a sweep's next command in the slot of its last, unless that failed.
    #[cold]
    fn continue_sweep(&mut self, id: u16, status: Status) -> bool {
        let Some(sweep) = self.sweeps[slots::index(id)].take().filter(|_| status.is_success()) else {
            return false;
        };
        let id = self.slots.renew(id);
        self.push_sweep(id, sweep);
        true
    }

    /// The most commands, and so the most requests, that can be in flight.
    #[inline]
    pub fn depth(&self) -> usize {
        self.slots.depth()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.slots.in_use() == 0
    }

    /// How long the oldest command has been in flight, counted from the first call that saw it.
    ///
    /// Submission reads no clock. Call this about once a second instead: it scans the queue.
    pub fn oldest_age(&mut self, now: u64) -> u64 {
        self.slots.oldest_age(now)
    }

    /// The id of the command that [`Self::oldest_age`] spoke of.
    pub fn oldest_id(&self) -> Option<u16> {
        self.slots.oldest_id()
    }

    /// Whether the drive has failed or is gone. It reads a register, which is too slow for every poll.
    pub fn health(&self) -> Result<(), Error> {
        self.ring.device().healthy_status().map(drop)
    }

    /// Gives up on a drive that has failed: forbids its DMA, for every queue, and then ends each request
    /// with `status`. Submit nothing afterwards. After an error the drive still holds its requests.
    pub fn abandon(&mut self, status: Status, mut done: impl FnMut(u64, Status)) -> Result<(), Error> {
        match self.ring.device().set_bus_master(false) {
            Ok(()) | Err(Error::Removed) => {}
            Err(error) => return Err(error),
        }
        self.sweeps.fill(None);
        for index in 0..self.slots.depth() {
            let ended = self.slots.outstanding_at(index).and_then(|id| self.slots.complete(id, status));
            if let Some((token, status)) = ended {
                done(token, status);
            }
        }
        Ok(())
    }
}

#[inline]
fn check_range(namespace: &Namespace, lba: u64, blocks: u32) -> Result<(), Refusal> {
    if blocks == 0 {
        return Err(Refusal::Invalid(Status::INVALID_FIELD));
    }
    if u64::from(blocks) > namespace.blocks.saturating_sub(lba) {
        return Err(Refusal::Invalid(Status::LBA_OUT_OF_RANGE));
    }
    Ok(())
}
