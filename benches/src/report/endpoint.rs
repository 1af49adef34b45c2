//! Where the generator connects, and what it may overwrite there.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use shunt_dataplane::config::Loop;
use shunt_dataplane::host::arguments::{IO_PORT, resolve};
use shunt_dataplane::host::{Digests, Host, Link, Namespace, Nqn, Options};
use uuid::Uuid;

use super::record::Work;
use crate::keys::KeyFlags;

/// A side is frozen while the others take their turns.
const KEEP_ALIVE_MS: u32 = 120_000;

/// A target that somebody else runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub is_rdma: bool,
    pub address: SocketAddr,
    pub subsystem: String,
    pub nsid: Option<u32>,
}

impl Remote {
    pub fn parse(text: &str) -> Result<Self> {
        let (is_rdma, text) = text.strip_prefix("rdma:").map_or((false, text), |rest| (true, rest));
        let (address, subsystem, nsid) = match text.split(',').collect::<Vec<_>>()[..] {
            [address, subsystem] => (address, subsystem, None),
            [address, subsystem, nsid] => {
                (address, subsystem, Some(nsid.parse().context("the NSID is no number")?))
            }
            _ => bail!("write it as [rdma:]ADDRESS[:PORT],NQN[,NSID]"),
        };
        subsystem.parse::<Nqn>()?;
        let address = resolve(address, IO_PORT)?[0];
        Ok(Self { is_rdma, address, subsystem: subsystem.into(), nsid })
    }
}

#[derive(Clone)]
pub enum Permit {
    /// The report made the namespace.
    Own,
    /// By `--destroy`.
    Named(Vec<Uuid>),
}

impl Permit {
    /// Fails, saying why, unless the namespace may be overwritten.
    pub fn check(&self, namespace: &Namespace) -> Result<()> {
        let Self::Named(named) = self else { return Ok(()) };
        let uuid = namespace.uuid.map(Uuid::from_bytes).filter(|uuid| !uuid.is_nil());
        let uuid = uuid.context("the namespace has no UUID for --destroy to name")?;
        ensure!(named.contains(&uuid), "they would destroy its data, which only `--destroy {uuid}` allows");
        ensure!(!namespace.read_only, "the namespace is read-only");
        Ok(())
    }
}

#[derive(Clone)]
pub struct Endpoint {
    /// With neither, kernel sockets.
    pub place: Option<Loop>,
    pub is_rdma: bool,
    pub address: SocketAddr,
    pub subsystem: Nqn,
    pub nsids: Vec<Option<u32>>,
    pub host: Nqn,
    pub host_id: Uuid,
    pub keys: KeyFlags,
    pub permit: Permit,
    /// Work stays within this many bytes from each namespace's start.
    pub span: u64,
}

impl Endpoint {
    /// Every connection is made here, so work that writes is checked against the very namespace that it reaches.
    pub fn connect(&self, nsid: Option<u32>, work: &Work, queues: usize) -> Result<Host> {
        let mut options = Options::new(self.host.clone(), self.host_id.into_bytes(), self.subsystem.clone());
        (options.nsid, options.io_queues, options.depth) = (nsid, queues.try_into()?, work.depth.try_into()?);
        options.digests = Digests { header: work.digests, data: work.digests };
        (options.keep_alive_ms, options.reconnect_ms) = (KEEP_ALIVE_MS, 0);
        self.keys.apply(&mut options)?;
        let link = self
            .place
            .as_ref()
            .map_or_else(if self.is_rdma { Link::rdma } else { Link::kernel }, Link::in_process);
        let host = Host::connect(link, self.address, &options)?;
        if work.writes() {
            self.permit.check(host.namespace())?;
        }
        Ok(host)
    }

    pub fn span_of(&self, namespace: &Namespace) -> u64 {
        self.span.min(namespace.blocks.saturating_mul(namespace.block_size.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_leave_its_port_out() {
        let address = |text| Remote::parse(&format!("{text},nqn.2026-12.org.example:a")).unwrap().address;
        assert_eq!(
            ["127.0.0.1", "127.0.0.1:9", "::1", "[::1]:9"].map(|text| address(text).to_string()),
            ["127.0.0.1:4420", "127.0.0.1:9", "[::1]:4420", "[::1]:9"]
        );
        assert_eq!(address("rdma:[::1]:9"), address("[::1]:9"));
        assert!(Remote::parse("rdma:127.0.0.1,nqn.2026-12.org.example:a").unwrap().is_rdma);
        assert!(Remote::parse("127.0.0.1").is_err());
    }
}
