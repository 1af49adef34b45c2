//! DH-HMAC-CHAP, for both ends.
//!
//! The host offers hashes and groups (Negotiate), and the controller picks one of each (Challenge). The host
//! proves that it has its key, and may challenge in turn (Reply). The controller accepts, with a proof of its
//! own if it was asked for one (Success1), which the host then accepts (Success2).

mod group;
mod message;
mod proof;
mod prover;
mod verifier;

pub use group::Group;
pub(crate) use prover::{Move, Prover};
pub(crate) use verifier::{Verdict, Verifier};

/// Why one end does not accept the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the response does not match the key")]
    WrongResponse,
    #[error("the host's challenge is the controller's own")]
    Reflected,
    #[error("there is no dhchap_key for this host")]
    NoKey,
    #[error("the host wants the controller to authenticate, and there is no dhchap_ctrl_key for it")]
    NoControllerKey,
    #[error("the controller did not authenticate itself")]
    NoResponse,
    #[error("DH-HMAC-CHAP was not offered")]
    Protocol,
    #[error("secure channel concatenation is not supported")]
    Concatenation,
    #[error("the two ends have no hash in common")]
    Hash,
    #[error("the two ends have no Diffie-Hellman group in common")]
    Group,
    #[error("a message is malformed")]
    Payload,
    #[error("a message came out of turn")]
    Turn,
    /// With the reason code explanation that it gave.
    #[error("the other end refused: {}", explanation(*.0))]
    Refused(u8),
    #[error("it sent another command before it had authenticated")]
    Skipped,
    #[error("it ended, or ran out of time, before it had authenticated: the host may have no key")]
    Abandoned,
    #[error("too many newer queues wait to authenticate")]
    Crowded,
    #[error("its key has just been removed")]
    KeyRemoved,
}

impl Failure {
    /// The reason code explanation that tells the other end.
    fn code(self) -> u8 {
        match self {
            Self::Protocol => 2,
            Self::Concatenation => 3,
            Self::Hash => 4,
            Self::Group => 5,
            Self::Payload => 6,
            Self::Turn => 7,
            _ => 1,
        }
    }
}

fn explanation(code: u8) -> &'static str {
    match code {
        1 => "the keys do not match",
        2 => "it cannot use the protocol",
        3 => "it disagrees on secure channel concatenation",
        4 => "it cannot use the hash",
        5 => "it cannot use the Diffie-Hellman group",
        6 => "it found a message malformed",
        7 => "it got a message out of turn",
        _ => "it gave no known reason",
    }
}

fn ensure(condition: bool, otherwise: Failure) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// For calls to OpenSSL whose arguments are known to be sound.
const SOUND: &str = "OpenSSL has memory and randomness";
