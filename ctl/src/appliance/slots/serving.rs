//! What the appliance serves, to compare one boot with another.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shunt_dataplane::config::{Config, PortConfig};
use shunt_dataplane::stats::{NamespaceStats, PortStats, Snapshot};

use crate::appliance::layout::Layout;
use crate::config::{self, Settings, defaults};
use crate::control::{self, NotRunning, Request};
use crate::port_status;
use crate::sysfs::attribute;

/// One version writes these and another reads them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Service {
    /// One that keeps no data has no lasting UUID.
    Namespace {
        subsystem: String,
        nsid: u32,
        uuid: Option<String>,
    },
    /// Without an address if DHCP gives it.
    Port {
        address: Option<IpAddr>,
        port: u16,
    },
    Ssh,
    /// Of a later version, and so not ours to judge.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Service {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Namespace { subsystem, nsid, .. } => write!(formatter, "namespace {nsid} of {subsystem}"),
            Self::Port { address: Some(address), port } => {
                write!(formatter, "port {}", SocketAddr::new(*address, *port))
            }
            Self::Port { address: None, port } => write!(formatter, "port {port} (DHCP)"),
            Self::Ssh => write!(formatter, "SSH"),
            Self::Unknown => write!(formatter, "something"),
        }
    }
}

/// One look at the appliance.
#[derive(Default)]
pub struct Survey {
    /// None if the target is not running.
    pub snapshot: Option<Snapshot>,
    /// None if the file is missing or bad.
    pub config: Option<Config>,
    pub has_ssh_keys: bool,
    pub ssh_listens: bool,
}

impl Survey {
    /// Fails if the target runs but does not answer.
    pub fn take(layout: &Layout) -> Result<Self> {
        let file = layout.config_file();
        let socket = config::control_socket(Some(&file)).unwrap_or_else(|_| defaults::control_socket());
        let snapshot = match control::call(&socket, Request::Stats) {
            Err(error) if error.is::<NotRunning>() => None,
            answer => Some(answer.context("cannot tell what is being served")?),
        };
        let sockets = ["tcp", "tcp6"].map(|name| attribute(layout.root.join("proc/net").join(name)));
        Ok(Self {
            snapshot,
            config: Settings::load(Some(&file)).ok().map(|settings| settings.target),
            has_ssh_keys: layout.run("ssh").exists(),
            ssh_listens: sockets.iter().flat_map(|table| table.lines()).any(is_ssh_listener),
        })
    }

    pub fn uptime(&self) -> Option<Duration> {
        self.snapshot.as_ref().map(|snapshot| Duration::from_nanos(snapshot.uptime_ns))
    }

    pub fn services(&self) -> Vec<Service> {
        let mut found = Vec::new();
        if let Some(Snapshot { namespaces, ports, drives, .. }) = &self.snapshot {
            let works = |namespace: &&NamespaceStats| {
                !drives.iter().any(|drive| drive.failed && drive.holds(namespace))
            };
            found.extend(namespaces.iter().filter(works).map(|namespace| Service::Namespace {
                subsystem: namespace.subsystem.clone(),
                nsid: namespace.nsid,
                uuid: (!matches!(namespace.backend.as_str(), "ram" | "null")).then(|| namespace.uuid.clone()),
            }));
            found.extend(ports.iter().filter(|port| port_status::is_up(port)).map(|port| self.port(port)));
        }
        found.extend(self.ssh_listens.then_some(Service::Ssh));
        found
    }

    /// Those of `before` that do not serve, though nobody has taken them out of the file.
    pub fn missing<'a>(&self, before: &'a [Service]) -> Vec<&'a Service> {
        let mut now = self.services();
        // Each counts once, as ports with DHCP look alike.
        let mut claim = |service: &Service| Some(now.swap_remove(now.iter().position(|own| own == service)?));
        before.iter().filter(|service| claim(service).is_none() && self.wants(service)).collect()
    }

    fn wants(&self, service: &Service) -> bool {
        match (service, &self.config) {
            (Service::Unknown, _) => false,
            (Service::Ssh, _) => self.has_ssh_keys,
            (_, None) => true,
            (Service::Port { .. }, Some(config)) => {
                config.ports.iter().any(|port| asked_by(port) == *service)
            }
            (Service::Namespace { subsystem, nsid, .. }, Some(config)) => {
                let owners = config.subsystems.iter().filter(|own| own.nqn.to_string() == *subsystem);
                owners.flat_map(|own| &own.namespaces).any(|namespace| namespace.nsid == *nsid)
            }
        }
    }

    fn port(&self, stats: &PortStats) -> Service {
        let [fixed, leased] =
            [stats.address.parse().ok(), None].map(|address| Service::Port { address, port: stats.port });
        let is_asked =
            |service| self.config.iter().flat_map(|all| &all.ports).any(|port| asked_by(port) == service);
        if !is_asked(fixed.clone()) && is_asked(leased.clone()) { leased } else { fixed }
    }
}

fn asked_by(port: &PortConfig) -> Service {
    let is_leased = port.xdp().is_some_and(|xdp| xdp.dhcp);
    Service::Port { address: (!is_leased).then_some(port.address), port: port.port }
}

/// For a line of /proc/net/tcp, which has ports and states in hexadecimal.
pub fn is_ssh_listener(line: &str) -> bool {
    let fields: Vec<_> = line.split_whitespace().collect();
    matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(":0016"))
}
