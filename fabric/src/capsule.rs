//! What every command capsule says, whichever queue it is on.

use shunt_nvme_spec::opcode::{TO_CONTROLLER, TO_HOST};
use shunt_nvme_spec::{Command, Completion, SglDescriptor, Status, opcode};

use crate::limits::{MAX_QUEUE_SIZE, MAX_TRANSFER, QUEUE_SLACK};

/// What carries a queue's capsules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Transport {
    #[default]
    Tcp,
    Rdma,
}

impl Transport {
    /// As nvme-cli has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        }
    }
}

/// Names a command from its arrival to its response. Tags are small and dense, so they can index an array.
pub type Tag = u16;

/// PSDT 01b, the only way that Fabrics describes data, and no fused operation.
pub(crate) const PLAIN_FLAGS: u8 = 0x40;
pub(crate) const FUSE: u8 = 0x03;
pub(crate) const PSDT: u8 = 0xc0;

/// How a command's data moves. Lengths are never 0 and never above [`MAX_TRANSFER`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    None,
    /// The data follows the command unasked.
    InCapsule(u32),
    /// The host sends the data once it is asked to.
    FromHost(u32),
    ToHost(u32),
    /// The SGL is bad: complete the command with this status, whichever queue it is on.
    Invalid(Status),
}

impl Transfer {
    /// Reads the SGL of a command that arrived with `in_capsule` bytes of data.
    #[inline]
    pub(crate) fn of(command: &Command, in_capsule: u32) -> Self {
        let invalid = |status: Status| Self::Invalid(status.dnr());
        let len = command.data.length.get();
        match (command.data.kind, direction(command)) {
            _ if len == 0 && in_capsule == 0 => Self::None,
            (SglDescriptor::TRANSPORT, _) if in_capsule != 0 => invalid(Status::SGL_TYPE_INVALID),
            (SglDescriptor::TRANSPORT, _) if len > MAX_TRANSFER => invalid(Status::INVALID_FIELD),
            (SglDescriptor::TRANSPORT, TO_HOST) => Self::ToHost(len),
            (SglDescriptor::TRANSPORT, TO_CONTROLLER) => Self::FromHost(len),
            (SglDescriptor::TRANSPORT, _) => invalid(Status::DATA_SGL_LENGTH_INVALID),
            (SglDescriptor::IN_CAPSULE, TO_CONTROLLER) if command.data.address.get() != 0 => {
                invalid(Status::SGL_OFFSET_INVALID)
            }
            (SglDescriptor::IN_CAPSULE, TO_CONTROLLER) if len == in_capsule => Self::InCapsule(len),
            (SglDescriptor::IN_CAPSULE, TO_CONTROLLER) => invalid(Status::DATA_SGL_LENGTH_INVALID),
            _ => invalid(Status::SGL_TYPE_INVALID),
        }
    }

    /// The bytes that move, in either direction.
    #[inline]
    pub const fn bytes(self) -> u32 {
        match self {
            Self::InCapsule(len) | Self::FromHost(len) | Self::ToHost(len) => len,
            Self::None | Self::Invalid(_) => 0,
        }
    }
}

/// The submission queue that a host imagines, as responses tell of it.
#[derive(Default)]
pub(crate) struct Ring {
    pub id: u16,
    /// 0 until Connect.
    size: u16,
    head: u16,
    pub lacks_flow_control: bool,
}

impl Ring {
    /// `size` counts entries.
    pub fn set(&mut self, id: u16, size: u16, flow_control: bool) {
        let size = size.clamp(1, MAX_QUEUE_SIZE);
        *self = Self { id, size, head: self.head % size, lacks_flow_control: !flow_control };
    }

    /// How many commands it may hold.
    pub fn tags(&self) -> Tag {
        self.size + QUEUE_SLACK
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
        if self.head == self.size {
            self.head = 0;
        }
    }

    #[inline(always)]
    pub fn completion(&self, command: &Command, status: Status, result: u64) -> Completion {
        const NO_SQ_HEAD: u16 = 0xffff;
        Completion {
            result: result.into(),
            sq_head: if self.lacks_flow_control { NO_SQ_HEAD } else { self.head }.into(),
            sq_id: self.id.into(),
            id: command.id,
            status: status.to_wire().into(),
        }
    }
}

/// [`TO_CONTROLLER`], [`TO_HOST`], both or neither.
#[inline]
pub fn direction(command: &Command) -> u8 {
    let code = if command.opcode == opcode::FABRICS { command.fabrics_type() } else { command.opcode };
    code & (TO_CONTROLLER | TO_HOST)
}

/// Refuses fused operations and PRPs. A Fabrics command has a PSDT of its own, 10b with data or 00b, though Linux
/// and SPDK send 01b as for any other.
#[inline]
pub(crate) fn check_flags(command: &Command) -> Result<(), Status> {
    let flags = command.flags & (FUSE | PSDT);
    let is_fabrics = command.opcode == opcode::FABRICS && flags & FUSE == 0 && flags != PSDT;
    require(flags == PLAIN_FLAGS || is_fabrics, Status::INVALID_FIELD)
}

/// Fails for good with `status` unless `condition` holds.
#[inline]
pub(crate) fn require(condition: bool, status: Status) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(status.dnr()) }
}
