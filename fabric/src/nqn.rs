//! NVMe qualified names.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use shunt_nvme_spec::fabrics::{DISCOVERY_NQN, MAX_NQN_LEN};

/// The name of a host or a subsystem. It holds no space and no control character, so it is safe to log;
/// a shell still needs it quoted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nqn(Arc<str>);

/// Why text is no NQN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NqnError {
    #[error("an NQN has at most {MAX_NQN_LEN} bytes, and this has {0}")]
    TooLong(usize),
    #[error("an NQN cannot contain '{}'", .0.escape_default())]
    Character(char),
    #[error(
        "an NQN starts with nqn., a year and month, and a reversed domain, as in nqn.2026-12.org.example:db"
    )]
    Form,
}

impl Nqn {
    /// The well-known name of the discovery subsystem.
    pub fn discovery() -> Self {
        Self(DISCOVERY_NQN.into())
    }

    /// The name that the specification makes of a UUID.
    pub fn of_host_id(id: [u8; 16]) -> Self {
        let hex = format!("{:032x}", u128::from_be_bytes(id));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
        Self(format!("nqn.2014-08.org.nvmexpress:uuid:{}", groups.join("-")).into())
    }

    pub fn is_discovery(&self) -> bool {
        self.as_str() == DISCOVERY_NQN
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Reads a field that a NUL ends.
    pub(crate) fn from_wire(field: &[u8; 256]) -> Result<Self, NqnError> {
        String::from_utf8_lossy(until_nul(field)).parse()
    }

    pub(crate) fn to_wire(&self) -> [u8; 256] {
        let mut field = [0; 256];
        field[..self.0.len()].copy_from_slice(self.0.as_bytes());
        field
    }
}

/// A name from the wire that may be no NQN at all, made safe to log.
pub(crate) fn escaped(field: &[u8; 256]) -> String {
    until_nul(field).escape_ascii().to_string()
}

fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl FromStr for Nqn {
    type Err = NqnError;

    fn from_str(text: &str) -> Result<Self, NqnError> {
        const START: &[u8] = b"nqn.####-##.";
        if text.len() > MAX_NQN_LEN {
            return Err(NqnError::TooLong(text.len()));
        }
        if let Some(bad) = text.chars().find(|c| !c.is_ascii_graphic() && !c.is_alphanumeric()) {
            return Err(NqnError::Character(bad));
        }
        let fits =
            |(&wanted, byte): (&u8, u8)| if wanted == b'#' { byte.is_ascii_digit() } else { byte == wanted };
        if text.len() <= START.len() || !START.iter().zip(text.bytes()).all(fits) {
            return Err(NqnError::Form);
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
