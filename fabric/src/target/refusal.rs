//! Why a Connect fails, and what its host is told.

use std::mem::offset_of;

use shunt_nvme_spec::Status;
use shunt_nvme_spec::fabrics::{Connect, ConnectData};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the command is fused, or its PSDT is reserved")]
    Flags,
    #[error("unknown record format")]
    RecordFormat,
    #[error("the host's name is not a valid NQN")]
    HostName,
    #[error("no such subsystem")]
    UnknownSubsystem,
    #[error("this port serves only discovery")]
    DiscoveryOnly,
    #[error("this port does not serve the subsystem")]
    OtherPort,
    #[error("the subsystem does not allow this host")]
    HostNotAllowed,
    #[error("DH-HMAC-CHAP needs the host's NQN to differ from the subsystem's")]
    SameName,
    #[error("the host must use TLS, and came in the clear")]
    NeedsTls,
    #[error("its TLS identity names another host or subsystem")]
    OtherIdentity,
    #[error("its TLS key has been revoked")]
    TlsKeyRevoked,
    #[error("unsupported queue size")]
    QueueSize,
    #[error("the queue id is out of range")]
    QueueId,
    #[error("controllers are dynamic, and the host asked for a particular one")]
    StaticController,
    #[error("the subsystem has no such controller")]
    UnknownController,
    #[error("the controller's admin queue is on another port")]
    ControllerOnOtherPort,
    #[error("the controller is another host's")]
    OtherHost,
    #[error("the host id differs from the controller's")]
    OtherHostId,
    #[error("the controller is not enabled")]
    NotReady,
    #[error("the target has no room for another controller")]
    TooManyControllers,
    #[error("the host has too many controllers")]
    TooManyForHost,
    #[error("the host's address has too many controllers")]
    TooManyForAddress,
    #[error("the host has too many I/O queues")]
    TooManyQueues,
    #[error("the queue id is still in use")]
    QueueInUse,
    #[error("the host's earlier commands are still running")]
    StillDraining,
    #[error("the key that it authenticated with has just been removed")]
    KeyRemoved,
    #[error("another controller took its id while it authenticated")]
    IdTaken,
}

impl Refusal {
    pub fn is_about_tls(self) -> bool {
        matches!(self, Self::NeedsTls | Self::OtherIdentity | Self::TlsKeyRevoked)
    }

    /// The status and the result. DNR stops a host from reconnecting for good, so it marks only what another
    /// try cannot cure.
    pub(super) fn response(self) -> (Status, u64) {
        const INVALID: Status = Status::CONNECT_INVALID_PARAMETERS;
        let in_command = |offset: usize| offset as u64;
        let in_data = |offset: usize| offset as u64 | Connect::BAD_FIELD_IN_DATA;
        match self {
            Self::RecordFormat => (Status::CONNECT_INCOMPATIBLE_FORMAT.dnr(), 0),
            Self::Flags => (INVALID.dnr(), in_command(offset_of!(Connect, flags))),
            Self::HostNotAllowed | Self::SameName | Self::NeedsTls | Self::OtherIdentity => {
                (Status::CONNECT_INVALID_HOST.dnr(), 0)
            }
            // The host may have the next key by its next try.
            Self::TlsKeyRevoked => (Status::CONNECT_INVALID_HOST, 0),
            Self::HostName => (INVALID.dnr(), in_data(offset_of!(ConnectData, host_nqn))),
            Self::UnknownSubsystem | Self::DiscoveryOnly | Self::OtherPort => {
                (INVALID.dnr(), in_data(offset_of!(ConnectData, subsystem_nqn)))
            }
            Self::StaticController => (INVALID.dnr(), in_data(offset_of!(ConnectData, controller_id))),
            Self::QueueSize => (INVALID.dnr(), in_command(offset_of!(Connect, queue_size))),
            Self::QueueId => (INVALID.dnr(), in_command(offset_of!(Connect, queue_id))),
            // The host's controller may have just ended, and its id gone to another.
            Self::UnknownController | Self::ControllerOnOtherPort => {
                (INVALID, in_data(offset_of!(ConnectData, controller_id)))
            }
            Self::OtherHost => (INVALID, in_data(offset_of!(ConnectData, host_nqn))),
            Self::OtherHostId => (INVALID, in_data(offset_of!(ConnectData, host_id))),
            Self::NotReady => (INVALID, in_command(offset_of!(Connect, queue_id))),
            Self::QueueInUse => (Status::COMMAND_SEQUENCE_ERROR, 0),
            Self::TooManyControllers
            | Self::TooManyForHost
            | Self::TooManyForAddress
            | Self::TooManyQueues
            | Self::KeyRemoved
            | Self::IdTaken
            | Self::StillDraining => (Status::CONNECT_CONTROLLER_BUSY, 0),
        }
    }
}
