//! Why a controller could not be had, or was lost.

use shunt_nvme_spec::Status;

use crate::Fatal;
use crate::auth;
use crate::tcp::Fault;

/// Why a controller could not be had, or was lost. Its text is for people, and has none of the target's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options, a key or the link are unusable.
    #[error("{0}")]
    Setup(String),
    /// The target cannot be reached, or no longer.
    #[error("the connection failed: {0}")]
    Connection(String),
    /// A handshake failed, or a record was bad.
    #[error("TLS with the target failed: {0}")]
    Tls(String),
    /// The target closed or reset a connection.
    #[error("the target closed the connection")]
    Closed,
    /// One end found that the other had broken NVMe/TCP or NVMe/RDMA.
    #[error(transparent)]
    Protocol(ProtocolError),
    /// The target refused one of the host's own commands.
    #[error("{step} failed: {status}")]
    Failed {
        /// What the host was doing.
        step: &'static str,
        /// The target's answer.
        status: Status,
    },
    /// One end did not accept the other in DH-HMAC-CHAP.
    #[error("authentication failed: {0}")]
    Authentication(String),
    /// An answer did not come in time.
    #[error("{0} timed out")]
    TimedOut(&'static str),
    /// The controller has set CSTS.CFS.
    #[error("the controller reports a fatal error")]
    ControllerFatal,
    /// The namespace does not exist, or this host cannot see it.
    #[error("the subsystem has no such namespace")]
    NoNamespace,
    /// After a reconnection, the namespace's id names other data. Nothing was sent to it.
    #[error("the namespace is not the one that was there before the connection was lost")]
    NamespaceChanged,
    /// The controller needs what this host lacks, or gave an answer that cannot be right.
    #[error("unsupported controller: {0}")]
    Unsupported(&'static str),
    /// The host was asked to shut down, and has.
    #[error("the controller has been shut down")]
    ShutDown,
}

/// A breach of the transport's protocol. Its text says which, and who found it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProtocolError(Fatal);

#[doc(hidden)]
impl From<Fatal> for Error {
    fn from(fatal: Fatal) -> Self {
        Self::Protocol(ProtocolError(fatal))
    }
}

#[doc(hidden)]
impl From<auth::Failure> for Error {
    fn from(failure: auth::Failure) -> Self {
        Self::Authentication(failure.to_string())
    }
}

impl Error {
    /// Whether connecting again cannot help.
    pub(super) fn is_final(&self) -> bool {
        match self {
            Self::Failed { status, .. } => status.has_dnr(),
            Self::Protocol(ProtocolError(Fatal::Sent(fault) | Fatal::Received(fault))) => {
                !matches!(fault, Fault::HeaderDigest(_))
            }
            Self::Protocol(_) | Self::Authentication(_) => true,
            Self::Setup(_) | Self::NamespaceChanged | Self::Unsupported(_) | Self::ShutDown => true,
            _ => false,
        }
    }

    /// Whether a termination request waits to tell the target.
    pub(super) fn has_last_words(&self) -> bool {
        matches!(self, Self::Protocol(ProtocolError(Fatal::Sent(_))))
    }
}

pub(super) fn support(condition: bool, otherwise: &'static str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error::Unsupported(otherwise)) }
}
