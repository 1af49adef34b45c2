//! What a user chooses. The protocol has options of its own, which are free to change.

use std::str::FromStr;

use shunt_fabric::keys::{self, HostKeys, KeyError};
use shunt_fabric::{host as protocol, tls};

use super::{Digests, Error, Nqn};

/// Who connects to what, and how. Start with [`new`](Self::new), and set the fields that should differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// This host's name.
    pub host: Nqn,
    /// This host's UUID, which must not be all zeros. Reservations belong to it.
    pub host_id: [u8; 16],
    /// The subsystem to connect to.
    pub subsystem: Nqn,
    /// The namespace to use. By default the first.
    pub nsid: Option<u32>,
    /// From 1, the default, to 1,024. If the target grants fewer, they share its connections.
    pub io_queues: u16,
    /// Unfinished commands on each queue: 32 by default, and up to 4,096. Those that the target has no room for
    /// wait in the host.
    pub depth: u16,
    /// By default none.
    pub digests: Digests,
    /// On by default. Without it a read needs no response (the SUCCESS flag), but a target may refuse that.
    pub sq_flow_control: bool,
    /// The controller's timer: 10 s by default. 0 turns it off.
    pub keep_alive_ms: u32,
    /// The longest wait for any one answer: 30 s by default. Past it the controller is taken to be lost.
    pub timeout_ms: u32,
    /// How long to go on trying to get a lost controller back: 10 minutes by default. With 0 a loss is final.
    pub reconnect_ms: u32,
    /// How often a command is sent again, after a lost controller or a bad data digest: 4 times by default.
    pub retries: u8,
    /// Proves this host, if the target asks.
    pub dhchap_key: Option<DhchapKey>,
    /// Has the controller prove itself too. It needs `dhchap_key`.
    pub dhchap_ctrl_key: Option<DhchapKey>,
    /// With it the host speaks only TLS.
    pub tls_key: Option<TlsKey>,
    /// By default version 1.
    pub tls_identity: TlsIdentity,
    /// Derives the PSK as libnvme did before mid-2025, and not as RFC 8446 says.
    pub tls_key_compat: bool,
}

/// A key for DH-HMAC-CHAP, parsed from `DHHC-1:...`. `Debug` hides it, and dropping it wipes it.
#[derive(Clone, Debug)]
pub struct DhchapKey(keys::DhchapKey);

/// A pre-shared key for TLS, parsed from `NVMeTLSkey-1:...`. `Debug` hides it, and dropping it wipes it.
#[derive(Clone, Debug)]
pub struct TlsKey(keys::TlsKey);

/// The form of the PSK identity that a host presents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TlsIdentity {
    /// It names the host, the subsystem and the hash. SPDK's target knows no other.
    V0,
    /// It also has a digest of the key.
    V1,
}

impl Options {
    /// With every default, and no keys.
    pub fn new(host: Nqn, host_id: [u8; 16], subsystem: Nqn) -> Self {
        let defaults = protocol::Options::new(host, host_id, subsystem);
        Self {
            host: defaults.host,
            host_id,
            subsystem: defaults.subsystem,
            nsid: defaults.nsid,
            io_queues: defaults.io_queues,
            depth: defaults.depth,
            digests: defaults.digests,
            sq_flow_control: defaults.sq_flow_control,
            keep_alive_ms: defaults.keep_alive_ms,
            timeout_ms: defaults.timeout_ms,
            reconnect_ms: defaults.reconnect_ms,
            retries: defaults.retries,
            dhchap_key: None,
            dhchap_ctrl_key: None,
            tls_key: None,
            tls_identity: TlsIdentity::V1,
            tls_key_compat: false,
        }
    }

    /// Internal: the benchmarks give a target the keys of its host.
    #[doc(hidden)]
    pub fn keys(&self) -> HostKeys {
        HostKeys {
            dhchap: self.dhchap_key.iter().map(|key| key.0.clone()).collect(),
            dhchap_ctrl: self.dhchap_ctrl_key.iter().map(|key| key.0.clone()).collect(),
            tls: self.tls_key.iter().map(|key| key.0.clone()).collect(),
            tls_compat: self.tls_key_compat,
            ..HostKeys::default()
        }
    }

    pub(super) fn for_protocol(&self) -> protocol::Options {
        protocol::Options {
            nsid: self.nsid,
            io_queues: self.io_queues,
            depth: self.depth,
            digests: self.digests,
            sq_flow_control: self.sq_flow_control,
            keep_alive_ms: self.keep_alive_ms,
            timeout_ms: self.timeout_ms,
            reconnect_ms: self.reconnect_ms,
            retries: self.retries,
            keys: self.keys(),
            tls_identity: match self.tls_identity {
                TlsIdentity::V0 => tls::Version::V0,
                TlsIdentity::V1 => tls::Version::V1,
            },
            ..protocol::Options::new(self.host.clone(), self.host_id, self.subsystem.clone())
        }
    }
}

impl FromStr for DhchapKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self).map_err(bad_key)
    }
}

impl FromStr for TlsKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self).map_err(bad_key)
    }
}

fn bad_key(error: KeyError) -> Error {
    Error::Setup(error.to_string())
}
