//! What a user submits, and gets back.

use std::fmt;

use shunt_nvme_spec::{Command, Status};

use super::command;

/// A command's memory. The host owns it until the completion gives it back, and no device or socket ever
/// points into it. `Vec<u8>`, `Box<[u8]>` and `&mut [u8]` are buffers.
pub trait Buffer {
    /// What is sent. Its length, which must not change, is also that of a read.
    fn bytes(&self) -> &[u8];
    /// Takes the next piece of a read. A read that is retried starts again at 0.
    fn store(&mut self, offset: usize, piece: &[u8]);
}

impl<T: AsRef<[u8]> + AsMut<[u8]>> Buffer for T {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self.as_ref()
    }

    #[inline]
    fn store(&mut self, offset: usize, piece: &[u8]) {
        self.as_mut()[offset..][..piece.len()].copy_from_slice(piece);
    }
}

/// An I/O command. Reads, writes and compares cover the whole buffer, which must be a whole number of blocks.
/// Flush, trim and write zeroes ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Fills the buffer.
    Read {
        /// The first block.
        lba: u64,
    },
    /// Writes the buffer.
    Write {
        /// The first block.
        lba: u64,
        /// It completes only once the data is on the media.
        fua: bool,
    },
    /// Fails with [`Status::COMPARE_FAILURE`] unless the blocks equal the buffer.
    Compare {
        /// The first block.
        lba: u64,
    },
    /// Puts the writes that have completed on the media.
    Flush,
    /// Lets the target forget what blocks hold.
    Trim {
        /// The first block.
        lba: u64,
        /// At least 1.
        blocks: u32,
    },
    /// Zeroes blocks, and sends no data.
    WriteZeroes {
        /// The first block.
        lba: u64,
        /// From 1 to 65,536.
        blocks: u32,
    },
    /// Any I/O command, which moves the buffer the way that its opcode says. It is never sent twice.
    Raw(RawCommand),
}

/// The fields of an I/O command that are its sender's to choose. Each `cdw` is that dword, as the specification
/// has it for the opcode. Start with [`new`](Self::new).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawCommand {
    /// Any but that of Fabrics commands.
    pub opcode: u8,
    /// 0 stands for the host's namespace.
    pub nsid: u32,
    pub cdw2: u32,
    pub cdw3: u32,
    pub cdw10: u32,
    pub cdw11: u32,
    pub cdw12: u32,
    pub cdw13: u32,
    pub cdw14: u32,
    pub cdw15: u32,
}

impl RawCommand {
    /// With 0 in every other field.
    pub fn new(opcode: u8) -> Self {
        Command { opcode, ..Command::default() }.into()
    }

    pub(super) fn build(self, own_nsid: u32, len: u32) -> Command {
        Command {
            cdw2: self.cdw2.into(),
            cdw3: self.cdw3.into(),
            cdw10: self.cdw10.into(),
            cdw11: self.cdw11.into(),
            cdw12: self.cdw12.into(),
            cdw13: self.cdw13.into(),
            cdw14: self.cdw14.into(),
            cdw15: self.cdw15.into(),
            ..command::new(self.opcode, if self.nsid == 0 { own_nsid } else { self.nsid }, len)
        }
    }
}

#[doc(hidden)]
impl From<Command> for RawCommand {
    fn from(command: Command) -> Self {
        Self {
            opcode: command.opcode,
            nsid: command.nsid.get(),
            cdw2: command.cdw2.get(),
            cdw3: command.cdw3.get(),
            cdw10: command.cdw10.get(),
            cdw11: command.cdw11.get(),
            cdw12: command.cdw12.get(),
            cdw13: command.cdw13.get(),
            cdw14: command.cdw14.get(),
            cdw15: command.cdw15.get(),
        }
    }
}

/// A command that has finished.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<B> {
    /// As it was submitted.
    pub tag: u64,
    /// As it was submitted.
    pub queue: usize,
    /// After a read that failed, it may hold anything.
    pub buffer: B,
    /// Dwords 0 and 1 of the answer.
    pub result: Result<u64, Failure>,
}

/// Why a command that was taken did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The target's answer.
    #[error("{0}")]
    Status(Status),
    /// No answer came, so it may or may not have run.
    #[error("the controller was lost, and the command may or may not have run")]
    Interrupted,
}

/// A command that was not taken.
#[derive(thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Refused<B> {
    /// Why not.
    pub reason: Refusal,
    /// Untouched.
    pub buffer: B,
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

/// Why a command was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The queue has as many unfinished commands as its depth. Try again once one has finished.
    #[error("the queue is full")]
    Full,
    /// It cannot be sent as it is.
    #[error("{0}")]
    Invalid(&'static str),
    /// The host has lost its controller for good, or is shutting down.
    #[error("the host has no controller")]
    Ended,
}
