//! TLS 1.3 with pre-shared keys, as NVMe/TCP uses it. The handshake is the caller's: it takes a [`Psk`], and
//! yields a [`Session`].

mod keyring;
mod psk;
mod record;
mod schedule;

pub use keyring::{IdentityError, Keyring};
pub use psk::{Credential, Encoding, Psk, Version};
pub use record::{RecordError, Records, Side};
pub use schedule::{Session, Suite, Traffic};
