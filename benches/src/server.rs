//! A target at one end of a link: shunt in this process, or SPDK's beside it.

use std::net::SocketAddr;
use std::num::NonZeroU64;

use anyhow::{Context, Result};
use shunt_dataplane::config::{
    BackendConfig, Config, Interface, NamespaceConfig, Poll, PortConfig, SubsystemConfig, TransportConfig,
    XdpConfig,
};
use shunt_dataplane::{Target, sim};

use crate::link::{self, TARGET, TARGET_END};
use crate::setup::{Backend, Counts, Server, Setup};
use crate::spdk::SpdkTarget;

pub const ADDRESS: SocketAddr = SocketAddr::new(TARGET, 4420);

pub enum Running {
    Shunt(Target),
    Spdk(SpdkTarget),
}

pub fn config(transport: TransportConfig, namespaces: Vec<NamespaceConfig>, cpus: &[usize]) -> Config {
    let ports = vec![PortConfig::new(transport, TARGET, ADDRESS.port(), ADDRESS.port())];
    let subsystem = SubsystemConfig::open(sim::subsystem(), namespaces);
    Config { cores: cpus.into(), ..Config::new(ports, vec![subsystem]) }
}

/// Prepares the target's end of the link for it.
pub fn transport(server: &Server) -> Result<TransportConfig> {
    match server {
        Server::Xdp => {
            return Ok(TransportConfig::Xdp(XdpConfig::new(Interface::Name(TARGET_END.into()), 24)));
        }
        Server::TunedKernel => std::fs::write("/proc/sys/net/ipv4/tcp_rto_min_us", "2000")
            .context("the retransmission floor can be set from Linux 6.11 on")?,
        Server::Kernel | Server::Spdk(_) => {}
    }
    link::run(&format!("ip address add {TARGET}/24 dev {TARGET_END}")).map(|()| TransportConfig::Kernel)
}

/// The bytes that a process has in memory, hugepages included.
pub fn memory_of(process: u32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let kib = |key| -> Option<u64> {
        status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
    };
    Ok((kib("VmRSS:").context("the target has ended")? + kib("HugetlbPages:").unwrap_or(0)) << 10)
}

impl Running {
    /// Call it at the target's end.
    pub fn start(setup: &Setup, cpus: &[usize]) -> Result<Self> {
        let transport = transport(&setup.server)?;
        if let Server::Spdk(spdk) = &setup.server {
            return SpdkTarget::start(spdk, setup, ADDRESS, cpus).map(Self::Spdk);
        }
        let backend = match (setup.backend, setup.namespace_size) {
            (Backend::Ram, size) => BackendConfig::Ram { size },
            (Backend::Null, size) => BackendConfig::Null { size },
        };
        let mut namespace = NamespaceConfig::new(1, backend);
        namespace.limit.iops = NonZeroU64::new(setup.max_iops);
        let poll = if setup.always_poll { Poll::Always } else { Poll::Adaptive };
        Self::shunt(Config { poll, ..config(transport, vec![namespace], cpus) }, setup)
    }

    /// It takes only the host and its keys from `setup`. A kernel port needs the address to be the kernel's.
    pub fn shunt(mut config: Config, setup: &Setup) -> Result<Self> {
        let guest = setup.guest()?;
        let (keys, host) = (guest.keys(), guest.host);
        if keys != Default::default() {
            config.ports[0].tls = !keys.tls.is_empty();
            config.subsystems[0].hosts.push(host.clone());
            config.subsystems[0].host_keys.insert(host, keys);
        }
        Ok(Self::Shunt(Target::start(&config)?))
    }

    pub fn counts(&mut self) -> Result<Counts> {
        let target = match self {
            Self::Shunt(target) => target,
            Self::Spdk(target) => return target.counts(),
        };
        let snapshot = target.monitor().snapshot().context("the target does not answer")?;
        Ok(Counts {
            commands: snapshot.totals.reads + snapshot.totals.writes,
            busy_ns: snapshot.cores.iter().map(|core| core.busy_ns).sum(),
        })
    }

    pub fn memory(&self) -> Result<u64> {
        memory_of(if let Self::Spdk(target) = self { target.process_id() } else { std::process::id() })
    }

    pub fn stop(self) -> Result<()> {
        if let Self::Shunt(target) = self { Ok(target.stop()?) } else { Ok(()) }
    }
}
