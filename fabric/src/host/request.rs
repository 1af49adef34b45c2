//! A user's commands, from their submission until they are taken back.

use std::collections::VecDeque;

use shunt_nvme_spec::Command;
use shunt_nvme_spec::nvm::{DSM_DEALLOCATE, DsmRange, MAX_BLOCKS};
use shunt_nvme_spec::opcode::{self, TO_CONTROLLER, TO_HOST, nvm};
use zerocopy::IntoBytes;

use super::{Buffer, Completion, Controller, Failure, Namespace, Op, Options, Refusal, command};
use crate::capsule::direction;

fn require(condition: bool, otherwise: &'static str) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal::Invalid(otherwise)) }
}

/// A command that is ready to be sent.
pub(super) struct Prepared {
    pub command: Command,
    /// A trim's data, which is sent in place of the buffer.
    range: Option<DsmRange>,
    /// Running it twice does what running it once does.
    repeatable: bool,
}

impl Prepared {
    #[inline]
    pub fn new(op: Op, len: usize, controller: &Controller, namespace: &Namespace) -> Result<Self, Refusal> {
        let (nsid, shift) = (namespace.nsid, namespace.block_size.trailing_zeros() as u8);
        let bytes = || {
            require(len <= controller.max_transfer as usize, "the buffer is longer than one command can move")
                .map(|()| len as u32)
        };
        let whole_blocks = || {
            let is_whole = len != 0 && len.trailing_zeros() >= shift.into();
            require(is_whole, "the buffer is not a whole number of blocks")?;
            Ok(bytes()? >> shift)
        };
        let mut range = None;
        let command = match op {
            Op::Read { lba } => command::read(nsid, lba, whole_blocks()?, shift),
            Op::Write { lba, fua } => command::write(nsid, lba, whole_blocks()?, shift, fua),
            Op::Compare { lba } => {
                Command { opcode: nvm::COMPARE, ..command::read(nsid, lba, whole_blocks()?, shift) }
            }
            Op::Flush => command::flush(nsid),
            Op::Trim { lba, blocks } => {
                require(blocks > 0, "a trim covers at least one block")?;
                range = Some(DsmRange::new(lba, blocks));
                let command = command::new(nvm::DATASET_MANAGEMENT, nsid, size_of::<DsmRange>() as u32);
                Command { cdw11: DSM_DEALLOCATE.into(), ..command }
            }
            Op::WriteZeroes { lba, blocks } => {
                require((1..=MAX_BLOCKS).contains(&blocks), "write zeroes covers 1 to 65,536 blocks")?;
                command::write_zeroes(nsid, lba, blocks)
            }
            Op::Raw(raw) => {
                require(raw.opcode != opcode::FABRICS, "Fabrics commands are the host's own")?;
                let command = raw.build(nsid, bytes()?);
                let moves_data = matches!(direction(&command), TO_HOST | TO_CONTROLLER);
                require(len == 0 || moves_data, "the opcode does not move data one way")?;
                command
            }
        };
        Ok(Self { command, range, repeatable: !matches!(op, Op::Raw(_)) })
    }

    /// As one half of a fused pair. A pair that ran unseen would fail its comparison if it ran again.
    pub fn fused(mut self, half: u8) -> Self {
        self.command.flags |= half;
        Self { repeatable: false, ..self }
    }
}

pub(super) struct Request<B> {
    pub prepared: Prepared,
    pub buffer: B,
    pub queue: u16,
    pub sends: u16,
    tag: u64,
}

impl<B: Buffer> Request<B> {
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.prepared.range.as_ref().map_or_else(|| self.buffer.bytes(), IntoBytes::as_bytes)
    }
}

/// Names an unfinished request.
pub(super) type Slot = u32;

pub(super) struct Requests<B> {
    slots: Vec<Option<Request<B>>>,
    free: Vec<Slot>,
    /// How many more each of the user's queues takes.
    pub room: Vec<u16>,
    retries: u16,
    pub done: VecDeque<Completion<B>>,
}

impl<B> Requests<B> {
    pub fn new(options: &Options) -> Self {
        let room = vec![options.depth; options.io_queues.into()];
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            room,
            retries: options.retries.into(),
            done: VecDeque::new(),
        }
    }

    pub fn unfinished(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    #[inline]
    pub fn add(&mut self, queue: usize, prepared: Prepared, buffer: B, tag: u64) -> Slot {
        self.room[queue] -= 1;
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as Slot - 1
        });
        self.slots[slot as usize] = Some(Request { prepared, buffer, queue: queue as u16, sends: 0, tag });
        slot
    }

    #[inline]
    pub fn get(&mut self, slot: Slot) -> &mut Request<B> {
        self.slots[slot as usize].as_mut().expect("the request is unfinished")
    }

    pub fn may_send(&mut self, slot: Slot) -> bool {
        let retries = self.retries;
        let request = self.get(slot);
        request.sends == 0 || request.prepared.repeatable && request.sends <= retries
    }

    #[inline]
    pub fn finish(&mut self, slot: Slot, result: Result<u64, Failure>) {
        let Request { buffer, queue, tag, .. } = self.slots[slot as usize].take().expect("it finishes once");
        self.free.push(slot);
        self.room[usize::from(queue)] += 1;
        self.done.push_back(Completion { tag, queue: queue.into(), buffer, result });
    }
}
