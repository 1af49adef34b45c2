//! The keys that hosts prove themselves with. None is ever printed by accident, and each is wiped when dropped.

#[cfg(test)]
mod tests;
mod text;

use std::fmt;
use std::ops::{Deref, DerefMut};

use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;
use zeroize::{Zeroize, Zeroizing};

pub use text::KeyError;

pub use crate::auth::Group;

/// Bytes that are compared in constant time. They stay in one place on the heap, so a move leaves no copy.
#[derive(Clone)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// To be filled in place.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl From<&[u8]> for Secret {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

impl Deref for Secret {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Secret {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && openssl::memcmp::eq(self, other)
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Numbered as in keys, PSK identities and DH-HMAC-CHAP's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    pub const ALL: [Self; 3] = [Self::Sha256, Self::Sha384, Self::Sha512];

    pub fn id(self) -> u8 {
        self as u8
    }

    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|hash| hash.id() == id)
    }

    /// The bytes of a digest.
    pub fn size(self) -> usize {
        match self {
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }

    pub(crate) fn digest(self, bytes: &[u8]) -> Secret {
        let mut digest = hash(self.algorithm(), bytes).expect("OpenSSL has SHA-2");
        let secret = Secret::from(&digest[..]);
        digest[..].zeroize();
        secret
    }

    /// Of `parts`, one after the other.
    pub(crate) fn hmac(self, key: &[u8], parts: &[&[u8]]) -> Secret {
        let hmac = PKey::hmac(key).and_then(|key| {
            let mut signer = Signer::new(self.algorithm(), &key)?;
            parts.iter().try_for_each(|part| signer.update(part))?;
            signer.sign_to_vec()
        });
        hmac.expect("OpenSSL has HMAC with SHA-2").into()
    }

    fn algorithm(self) -> MessageDigest {
        match self {
            Self::Sha256 => MessageDigest::sha256(),
            Self::Sha384 => MessageDigest::sha384(),
            Self::Sha512 => MessageDigest::sha512(),
        }
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SHA-{}", 8 * self.size())
    }
}

/// Written as `DHHC-1:xx:...:`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DhchapKey {
    /// 32, 48 or 64 bytes, whatever the transform.
    pub secret: Secret,
    /// What binds the secret to its owner's NQN before it is used.
    pub transform: Option<Hash>,
}

/// A configured PSK, written as `NVMeTLSkey-1:xx:...:`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsKey {
    /// As long as the hash.
    pub secret: Secret,
    /// SHA-256 or SHA-384.
    pub hash: Hash,
}

/// What one host has in one subsystem. A list has two keys while a rotation overlaps, the older first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostKeys {
    pub dhchap: Vec<DhchapKey>,
    /// The controller answers with the one in the position of the host's key, or else with the last.
    pub dhchap_ctrl: Vec<DhchapKey>,
    /// The only one that DH-HMAC-CHAP may use. By default any.
    pub dhchap_hash: Option<Hash>,
    /// Likewise.
    pub dhchap_group: Option<Group>,
    pub tls: Vec<TlsKey>,
    /// A version 0 identity's PSK is derived as libnvme did before it followed RFC 8446.
    pub tls_compat: bool,
}
