//! The part of RFC 8446's key schedule that follows the handshake.

use openssl::error::ErrorStack;
use openssl::md::{Md, MdRef};
use openssl::pkey::Id;
use openssl::pkey_ctx::{HkdfMode, PkeyCtx};

use crate::keys::Secret;

/// The two that NVMe/TCP names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Aes128GcmSha256,
    Aes256GcmSha384,
}

impl Suite {
    fn key_len(self) -> usize {
        match self {
            Self::Aes128GcmSha256 => 16,
            Self::Aes256GcmSha384 => 32,
        }
    }

    pub fn hash_len(self) -> usize {
        self.hash().size()
    }

    fn hash(self) -> &'static MdRef {
        match self {
            Self::Aes128GcmSha256 => Md::sha256(),
            Self::Aes256GcmSha384 => Md::sha384(),
        }
    }
}

/// What a handshake yields. Both directions' sequence numbers start at 0.
#[derive(Debug)]
pub struct Session {
    pub send: Traffic,
    pub receive: Traffic,
}

/// One direction's traffic secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    suite: Suite,
    secret: Secret,
}

impl Traffic {
    pub fn new(suite: Suite, secret: &[u8]) -> Self {
        Self { suite, secret: secret.into() }
    }

    pub fn suite(&self) -> Suite {
        self.suite
    }

    pub fn key(&self) -> Secret {
        self.derive("key", self.suite.key_len())
    }

    pub fn iv(&self) -> [u8; 12] {
        self.derive("iv", 12)[..].try_into().expect("it has that length")
    }

    /// The secret that follows a KeyUpdate.
    pub fn updated(&self) -> Self {
        Self { suite: self.suite, secret: self.derive("traffic upd", self.suite.hash_len()) }
    }

    /// HKDF-Expand-Label, without a context.
    fn derive(&self, label: &str, len: usize) -> Secret {
        let info = hkdf_label(len, label, &[]).expect("the label is short");
        let mut out = Secret::zeroed(len);
        hkdf(self.suite, HkdfMode::EXPAND_ONLY, &self.secret, &info, &mut out);
        out
    }
}

/// RFC 8446's HkdfLabel, unless the context is too long for one. `label` comes without its `tls13 `.
pub(super) fn hkdf_label(len: usize, label: &str, context: &[u8]) -> Option<Vec<u8>> {
    let label = format!("tls13 {label}");
    let (label_len, context_len) = (u8::try_from(label.len()).ok()?, u8::try_from(context.len()).ok()?);
    Some([&(len as u16).to_be_bytes()[..], &[label_len], label.as_bytes(), &[context_len], context].concat())
}

/// Any extraction is without a salt.
pub(super) fn hkdf(suite: Suite, mode: HkdfMode, secret: &[u8], info: &[u8], out: &mut [u8]) {
    let derive = || -> Result<usize, ErrorStack> {
        let mut context = PkeyCtx::new_id(Id::HKDF)?;
        context.derive_init()?;
        context.set_hkdf_mode(mode)?;
        context.set_hkdf_md(suite.hash())?;
        context.set_hkdf_key(secret)?;
        context.add_hkdf_info(info)?;
        context.derive(Some(out))
    };
    derive().expect("OpenSSL has HKDF with SHA-2");
}
