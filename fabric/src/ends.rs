//! What the end of a queue gives its caller, on any transport.

use shunt_nvme_spec::Status;

use crate::tcp::Fault;

/// The sending side of a connection.
pub trait Output {
    fn write(&mut self, bytes: &[u8]);
}

impl Output for Vec<u8> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// The end of a connection. Send what has been written, then close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fatal {
    /// The peer broke NVMe/TCP, and the termination request that says so is written.
    #[error("protocol error: {0}")]
    Sent(Fault),
    /// The peer sent a termination request.
    #[error("terminated by the peer: {0}")]
    Received(Fault),
    /// The peer broke NVMe/RDMA, which has no way to tell it.
    #[error("protocol error: {0}")]
    Capsule(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostEvent {
    /// The controller has answered, and commands can be submitted.
    Ready,
    /// The controller asks for the command's data: call `begin_data`.
    DataWanted { cid: u16 },
    /// The last `len` consumed bytes belong at `offset` in the command's buffer.
    Data { cid: u16, offset: u32, len: usize },
    /// The command's id is free again. A bad data digest shows as a transient transport error.
    Complete { cid: u16, status: Status, result: u64 },
    /// Further input is discarded, and nothing more is written.
    Fatal(Fatal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submitted {
    /// Below the connection's depth, so it can index an array.
    pub cid: u16,
    /// The command's data must follow at once, and then `end_data`.
    pub in_capsule: bool,
}
