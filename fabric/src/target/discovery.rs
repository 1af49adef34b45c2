//! The discovery log: the subsystems that a host may use, at the addresses that it can reach.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use shunt_nvme_spec::fabrics::{ANY_CONTROLLER, DiscoveryEntry, DiscoveryHeader};
use zerocopy::{FromZeros, IntoBytes};

use super::events::Event;
use super::{Config, Origin, Port, Referral, Subsystem, Target, padded};
use crate::limits::{MAX_QUEUE_SIZE, MIN_ADMIN_QUEUE_SIZE};
use crate::{Nqn, Profile};

/// What the log depends on, beside the configuration.
#[derive(Clone, Default)]
pub struct Directory {
    /// How often some host's log may have changed.
    changes: u64,
    /// Addresses of ports that the target does not have at the moment.
    withdrawn: BTreeSet<IpAddr>,
}

#[derive(PartialEq, Eq)]
struct Listing<'a> {
    kind: u8,
    nqn: &'a Nqn,
    port: usize,
    address: SocketAddr,
    transport: Profile,
    tls: bool,
}

impl Directory {
    pub fn page(&self, config: &Config, host: &Nqn, origin: Origin) -> Vec<u8> {
        let entries: Vec<_> = self.listings(config, host, origin).iter().map(entry).collect();
        let mut header = DiscoveryHeader::new_zeroed();
        header.generation.set(1 + self.changes);
        header.entries.set(entries.len() as u64);
        [header.as_bytes(), entries.as_bytes()].concat()
    }

    fn listings<'a>(&self, config: &'a Config, host: &Nqn, origin: Origin) -> Vec<Listing<'a>> {
        let ports: Vec<_> = (config.ports.iter())
            .filter(|(_, port)| !self.withdrawn.contains(&port.address.ip()))
            .filter_map(|(&number, port)| Some((number, port, advertised(config, number, origin)?)))
            .collect();
        let mut listings = Vec::new();
        for subsystem in config.subsystems.iter().filter(|subsystem| subsystem.allows(host)) {
            // A host with a key may use only the ports with TLS, and any other host only those without.
            let has_key = !subsystem.tls_keys(host).is_empty();
            for &(port, &Port { transport, tls, .. }, address) in &ports {
                if subsystem.is_on(port) && tls == has_key {
                    let (kind, nqn) = (DiscoveryEntry::NVM_SUBSYSTEM, &subsystem.nqn);
                    listings.push(Listing { kind, nqn, port, address, transport, tls });
                }
            }
        }
        let after_ports = config.ports.last_key_value().map_or(0, |(last, _)| last + 1);
        for (&Referral { address, ref nqn, transport, tls }, port) in
            config.referrals.iter().zip(after_ports..)
        {
            listings.push(Listing { kind: DiscoveryEntry::REFERRAL, nqn, port, address, transport, tls });
        }
        listings
    }
}

impl Target {
    /// Discovery shows the ports at `from` at another address, or else not until the next call.
    pub fn move_address(&mut self, from: IpAddr, to: Option<IpAddr>) {
        let (old, old_directory) = (self.config.clone(), self.directory.clone());
        if let Some(to) = to {
            self.directory.withdrawn.remove(&from);
            let addresses = self.config.ports.values_mut().map(|port| &mut port.address);
            addresses.filter(|address| address.ip() == from).for_each(|address| address.set_ip(to));
        } else {
            self.directory.withdrawn.insert(from);
        }
        self.announce(&old, &old_directory);
    }

    /// Follows a new configuration.
    pub(super) fn review_discovery(&mut self, old: &Config) {
        if differs(old, &self.config) {
            self.announce(old, &self.directory.clone());
        }
    }

    /// Starts a generation, and tells the hosts whose log now has other entries.
    fn announce(&mut self, old: &Config, old_directory: &Directory) {
        self.directory.changes += 1;
        for controller in self.controllers.values_mut().filter(|controller| controller.is_discovery()) {
            let (host, origin) = (&controller.host.nqn, controller.origin);
            if old_directory.listings(old, host, origin)
                != self.directory.listings(&self.config, host, origin)
            {
                controller.raise(Event::DiscoveryChanged, &mut self.outbox);
            }
        }
    }
}

/// Whether some host's log could differ between two configurations.
fn differs(old: &Config, new: &Config) -> bool {
    fn shown(config: &Config) -> impl Iterator<Item = impl PartialEq> {
        let ports = |it: &Subsystem| Vec::from_iter(config.ports.keys().filter(|&&port| it.is_on(port)));
        config.subsystems.iter().map(move |it| {
            let with_tls = Vec::from_iter(it.host_keys.keys().filter(|host| !it.tls_keys(host).is_empty()));
            (&it.nqn, it.allow_any_host, &it.hosts, with_tls, ports(it))
        })
    }
    old.referrals != new.referrals || old.ports != new.ports || shown(old).ne(shown(new))
}

/// Where a host that came in at `origin` finds a port, unless that is of no use to it.
fn advertised(config: &Config, number: usize, origin: Origin) -> Option<SocketAddr> {
    let (address, reached) = (config.ports[&number].address, origin.local.ip().to_canonical());
    if !address.ip().is_unspecified() {
        return (reached.is_loopback() || !address.ip().is_loopback()).then_some(address);
    }
    let is_owned = config.ports.values().any(|port| port.owns_address && port.address.ip() == reached);
    let is_covered = !is_owned && address.is_ipv4() == reached.is_ipv4();
    (number == origin.port || is_covered).then_some(SocketAddr::new(reached, address.port()))
}

fn entry(&Listing { kind, nqn, port, address, transport, tls }: &Listing<'_>) -> DiscoveryEntry {
    // Nothing is known of another service but what every one must offer.
    let (requirements, queue_size) = match kind {
        DiscoveryEntry::REFERRAL => (0, MIN_ADMIN_QUEUE_SIZE),
        _ => (DiscoveryEntry::SQ_FLOW_CONTROL_OPTIONAL, MAX_QUEUE_SIZE),
    };
    let (security, subtype) = match tls {
        true => (DiscoveryEntry::SECURE_CHANNEL_REQUIRED, transport.subtype_with_tls),
        false => (0, transport.subtype),
    };
    let mut entry = DiscoveryEntry::new_zeroed();
    entry.transport = transport.kind;
    entry.transport_specific[..subtype.len()].copy_from_slice(&subtype);
    entry.address_family = if address.is_ipv4() { DiscoveryEntry::IPV4 } else { DiscoveryEntry::IPV6 };
    entry.subsystem_type = kind;
    entry.requirements = requirements | security;
    entry.port_id.set((port + 1) as u16);
    entry.controller_id.set(ANY_CONTROLLER);
    entry.max_admin_queue_size.set(queue_size);
    entry.service = padded(&address.port().to_string());
    entry.subsystem_nqn = nqn.to_wire();
    entry.address = padded(&address.ip().to_string());
    entry
}
