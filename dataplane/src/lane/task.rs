//! A command, from its arrival to its response.

use shunt_fabric::Tag;
use shunt_fabric::io::Op;
use shunt_netstack::{Buf, Nanos};

use crate::frames::Gather;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Free,
    /// It is in a line, and waits for its turn under a limit.
    Limited,
    /// For frames.
    Waiting,
    /// Its data is arriving in frames.
    Gathering,
    /// Its data is arriving on the heap.
    Buffering,
    /// It is fused, and waits for its other half.
    Pairing,
    /// The engine has it.
    Running,
}

#[derive(Default)]
pub(super) struct Task {
    pub stage: Stage,
    pub connection: usize,
    pub tag: Tag,
    /// None for an admin command.
    pub op: Option<Op>,
    pub namespace: usize,
    /// Of its data.
    pub len: u32,
    pub arrived: Nanos,
    /// Since when its data has been expected.
    pub asked: Nanos,
    /// When the engine got it, if it is a plain read or write.
    pub started: Nanos,
    /// Taken from the budget.
    pub frames: usize,
    pub data: Vec<Buf>,
    pub gather: Gather,
    pub buffer: Vec<u8>,
    /// It is an I/O command whose data goes to `buffer`, and counts against its host.
    pub in_backlog: bool,
    /// It is a write whose data comes only once it is asked for, and has not all come.
    pub is_solicited: bool,
    /// A fused command's other half, until the engine has them.
    pub partner: Option<u32>,
}

impl Task {
    /// Takes data that has to wait, or that is no payload. Returns the payload bytes that this has copied.
    pub fn take_on_heap(&mut self, bytes: &[u8]) -> usize {
        self.buffer.extend_from_slice(bytes);
        if matches!(self.op, Some(Op::Write { .. })) { bytes.len() } else { 0 }
    }
}
