//! Keys as nvme-cli prints them: a prefix, a hash's number, and the secret with its CRC-32 in base64.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use crc_fast::crc32_iso_hdlc;
use zeroize::Zeroizing;

use super::{DhchapKey, Hash, Secret, TlsKey};

const CRC_LEN: usize = 4;
/// Above that of any key.
const MAX_TEXT_LEN: usize = 128;

/// Why text is no key. It quotes none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("a DH-HMAC-CHAP key begins with {}", DhchapKey::PREFIX)]
    NotDhchap,
    #[error("a TLS key begins with {}", TlsKey::PREFIX)]
    NotTls,
    #[error("a key has three colons, and ends with the last: it may have been cut short")]
    Shape,
    #[error("the key's transform is not 00, 01, 02 or 03")]
    Transform,
    #[error("the key's hash is not 01 (SHA-256) or 02 (SHA-384)")]
    Hash,
    #[error("the key is not base64: a character is missing, or does not belong")]
    Base64,
    #[error("the key has {found} bytes, and must have {wanted}")]
    Length { found: usize, wanted: &'static str },
    #[error("the key's checksum does not match: a character is wrong")]
    Checksum,
}

impl DhchapKey {
    pub const PREFIX: &str = "DHHC-1:";

    pub fn reveal(&self) -> Zeroizing<String> {
        encode(Self::PREFIX, self.transform.map_or(0, Hash::id), &self.secret)
    }
}

impl FromStr for DhchapKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let (id, body) = split(text.trim().strip_prefix(Self::PREFIX).ok_or(KeyError::NotDhchap)?)?;
        let transform = match id {
            Some(0) => None,
            id => Some(id.and_then(Hash::from_id).ok_or(KeyError::Transform)?),
        };
        Ok(Self { secret: decode(body, &Hash::ALL.map(Hash::size), "32, 48 or 64")?, transform })
    }
}

impl TlsKey {
    pub const PREFIX: &str = "NVMeTLSkey-1:";

    pub fn reveal(&self) -> Zeroizing<String> {
        encode(Self::PREFIX, self.hash.id(), &self.secret)
    }
}

impl FromStr for TlsKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let (id, body) = split(text.trim().strip_prefix(Self::PREFIX).ok_or(KeyError::NotTls)?)?;
        let (hash, wanted) = match id.and_then(Hash::from_id) {
            Some(hash @ Hash::Sha256) => (hash, "32 for SHA-256"),
            Some(hash @ Hash::Sha384) => (hash, "48 for SHA-384"),
            _ => return Err(KeyError::Hash),
        };
        Ok(Self { secret: decode(body, &[hash.size()], wanted)?, hash })
    }
}

/// What follows the prefix: the hash's number, if it is one, and the base64.
fn split(rest: &str) -> Result<(Option<u8>, &str), KeyError> {
    let parts = rest.strip_suffix(':').and_then(|rest| rest.split_once(':'));
    let (id, body) = parts.filter(|(_, body)| !body.contains(':')).ok_or(KeyError::Shape)?;
    Ok((id.parse().ok().filter(|_| id.len() == 2 && id.starts_with('0')), body))
}

fn decode(body: &str, lens: &[usize], wanted: &'static str) -> Result<Secret, KeyError> {
    let mut bytes = Secret::zeroed(body.len());
    let len = BASE64.decode_slice(body, &mut bytes).map_err(|_| KeyError::Base64)?;
    let (secret, crc) = bytes[..len].split_at(len.saturating_sub(CRC_LEN));
    if !lens.contains(&secret.len()) {
        return Err(KeyError::Length { found: secret.len(), wanted });
    }
    if crc32_iso_hdlc(secret).to_le_bytes() != crc {
        return Err(KeyError::Checksum);
    }
    Ok(secret.into())
}

fn encode(prefix: &str, id: u8, secret: &[u8]) -> Zeroizing<String> {
    let bytes = Secret::from([secret, &crc32_iso_hdlc(secret).to_le_bytes()].concat());
    // It never grows, which would leave a copy.
    let mut text = Zeroizing::new(String::with_capacity(MAX_TEXT_LEN));
    text.push_str(&format!("{prefix}{id:02}:"));
    BASE64.encode_string(&*bytes, &mut text);
    text.push(':');
    text
}
