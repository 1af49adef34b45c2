//! Challenges, and the responses that only a key's holder can make.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use openssl::rand::rand_bytes;

use super::SOUND;
use crate::Nqn;
use crate::keys::{DhchapKey, Hash, Secret};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Challenge {
    /// Never 0.
    pub sequence: u32,
    /// As long as the hash.
    pub value: Vec<u8>,
}

impl Challenge {
    pub fn new(hash: Hash) -> Self {
        static SEQUENCE: LazyLock<AtomicU32> = LazyLock::new(|| {
            let mut first = [0; 4];
            rand_bytes(&mut first).expect(SOUND);
            u32::from_le_bytes(first).into()
        });
        let mut value = vec![0; hash.size()];
        rand_bytes(&mut value).expect(SOUND);
        let next = || SEQUENCE.fetch_add(1, Ordering::Relaxed);
        Self { sequence: Some(next()).filter(|&sequence| sequence != 0).unwrap_or_else(next), value }
    }
}

/// What the two ends have agreed on, and both their responses depend on.
pub(super) struct Terms<'a> {
    pub host: &'a Nqn,
    pub subsystem: &'a Nqn,
    pub transaction: u16,
    pub hash: Hash,
    /// Of Diffie-Hellman.
    pub shared: Option<Secret>,
}

impl Terms<'_> {
    pub fn host_response(&self, key: &DhchapKey, challenge: &Challenge) -> Secret {
        self.response(key, challenge, "HostHost", self.host, self.subsystem)
    }

    pub fn controller_response(&self, key: &DhchapKey, challenge: &Challenge) -> Secret {
        self.response(key, challenge, "Controller", self.subsystem, self.host)
    }

    fn response(&self, key: &DhchapKey, challenge: &Challenge, role: &str, own: &Nqn, other: &Nqn) -> Secret {
        const NO_CONCATENATION: u8 = 0;
        let (own, other) = (own.as_str().as_bytes(), other.as_str().as_bytes());
        let transformed = key.transform.map(|hash| hash.hmac(&key.secret, &[own, b"NVMe-over-Fabrics"]));
        let augmented =
            self.shared.as_ref().map(|shared| self.hash.hmac(&self.hash.digest(shared), &[&challenge.value]));
        let parts: [&[u8]; 8] = [
            augmented.as_deref().unwrap_or(&challenge.value),
            &challenge.sequence.to_le_bytes(),
            &self.transaction.to_le_bytes(),
            &[NO_CONCATENATION],
            role.as_bytes(),
            own,
            &[0],
            other,
        ];
        self.hash.hmac(transformed.as_ref().unwrap_or(&key.secret), &parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from Python's `hmac`, given the specification's formulas.
    #[test]
    fn responses_are_the_specifications() {
        let (host, subsystem) = ("nqn.2026-12.a:host".parse().unwrap(), "nqn.2026-12.a:db".parse().unwrap());
        let cases = [
            (Hash::Sha256, None, None, ["6daecf59dd4451ed", "016598fbeb8cf9cb"]),
            (Hash::Sha384, Some(Hash::Sha512), None, ["d848bd14cad7a3f1", "c87ffd7554dabc50"]),
            (
                Hash::Sha512,
                Some(Hash::Sha256),
                Some(vec![0, 9, 9].into()),
                ["8021754a752ad17d", "f73adfae149c8d27"],
            ),
        ];
        for (hash, transform, shared, expected) in cases {
            let terms = Terms { host: &host, subsystem: &subsystem, transaction: 0x0102, hash, shared };
            let key = DhchapKey { secret: vec![7; 48].into(), transform };
            let challenge = Challenge { sequence: 0x0304_0506, value: vec![8; hash.size()] };
            let start =
                |response: Secret| String::from_iter(response[..8].iter().map(|it| format!("{it:02x}")));
            let found = [terms.host_response(&key, &challenge), terms.controller_response(&key, &challenge)];
            assert_eq!(found.map(start), expected);
        }
    }
}
