//! From a configured key to the PSK and the identity that a handshake uses.

use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::pkey_ctx::HkdfMode;

use super::schedule::{Suite, hkdf, hkdf_label};
use crate::Nqn;
use crate::keys::{Hash, Secret, TlsKey};

/// Of a PSK identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// It names the host, the subsystem and the hash.
    V0,
    /// It also has a digest of the key.
    V1,
}

/// How a label goes into HKDF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Rfc8446,
    /// As libnvme had it before mid-2025: the length is little-endian, and the strings have none.
    Compat,
}

/// What the peer has shown by finishing a handshake: that it has this host's key for this subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    pub host: Nqn,
    pub subsystem: Nqn,
    pub key: TlsKey,
}

#[derive(Clone, Debug)]
pub struct Psk {
    identity: String,
    suite: Suite,
    secret: Secret,
    credential: Credential,
}

impl Psk {
    /// There is none for a version 0 identity of more than 255 bytes, which RFC 8446 cannot encode.
    pub fn derive(
        key: &TlsKey,
        host: &Nqn,
        subsystem: &Nqn,
        version: Version,
        encoding: Encoding,
    ) -> Option<Self> {
        let suite = if key.hash == Hash::Sha384 { Suite::Aes256GcmSha384 } else { Suite::Aes128GcmSha256 };
        let hash = format!("{:02}", key.hash.id());
        let retained = encoding.derive(suite, &key.secret, "HostNQN", host.as_str())?;
        let (identity, context) = match version {
            Version::V0 => {
                let identity = format!("NVMe0R{hash} {host} {subsystem}");
                (identity.clone(), identity)
            }
            Version::V1 => {
                let names = format!("{host} {subsystem} NVMe-over-Fabrics");
                let digest = BASE64_STANDARD.encode(&*key.hash.hmac(&retained, &[names.as_bytes()]));
                (format!("NVMe1R{hash} {host} {subsystem} {digest}"), format!("{hash} {digest}"))
            }
        };
        let secret = encoding.derive(suite, &retained, "nvme-tls-psk", &context)?;
        let credential = Credential { host: host.clone(), subsystem: subsystem.clone(), key: key.clone() };
        Some(Self { identity, suite, secret, credential })
    }

    /// It crosses the network in the clear.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    pub fn suite(&self) -> Suite {
        self.suite
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    pub fn credential(&self) -> &Credential {
        &self.credential
    }
}

impl Encoding {
    fn derive(self, suite: Suite, input: &[u8], label: &str, context: &str) -> Option<Secret> {
        let len = suite.hash_len();
        let info = match self {
            Self::Rfc8446 => hkdf_label(len, label, context.as_bytes())?,
            Self::Compat => {
                [&(len as u16).to_le_bytes()[..], b"tls13 ", label.as_bytes(), context.as_bytes()].concat()
            }
        };
        let mut out = Secret::zeroed(len);
        hkdf(suite, HkdfMode::EXTRACT_THEN_EXPAND, input, &info, &mut out);
        Some(out)
    }
}
