//! Why a connection ends.

/// A fatal transport error, as a termination request carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("invalid PDU header field at byte {0}")]
    InvalidField(u32),
    #[error("PDU out of sequence")]
    Sequence,
    /// Holds the digest as it was received.
    #[error("header digest error")]
    HeaderDigest(u32),
    #[error("data transfer out of range")]
    OutOfRange,
    #[error("data transfer limit exceeded")]
    LimitExceeded,
    #[error("unsupported parameter at byte {0}")]
    Unsupported(u32),
    #[error("fatal error status {0:#x}")]
    Unknown(u16),
}

impl Fault {
    /// The fatal error status and information (FES, FEI).
    pub(super) fn to_wire(self) -> (u16, u32) {
        match self {
            Self::InvalidField(offset) => (1, offset),
            Self::Sequence => (2, 0),
            Self::HeaderDigest(digest) => (3, digest),
            Self::OutOfRange => (4, 0),
            Self::LimitExceeded => (5, 0),
            Self::Unsupported(offset) => (6, offset),
            Self::Unknown(status) => (status, 0),
        }
    }

    pub(super) fn from_wire(status: u16, information: u32) -> Self {
        match status {
            1 => Self::InvalidField(information),
            2 => Self::Sequence,
            3 => Self::HeaderDigest(information),
            4 => Self::OutOfRange,
            5 => Self::LimitExceeded,
            6 => Self::Unsupported(information),
            _ => Self::Unknown(status),
        }
    }
}

#[inline]
pub(super) fn check(condition: bool, fault: Fault) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(fault) }
}
