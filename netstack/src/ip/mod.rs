//! Ethernet and IP: reading packets, writing headers, and finding neighbours.

mod icmp;
mod neighbours;
mod parse;
mod resolution;
mod route;

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use smoltcp::wire::IpCidr;

pub(crate) use icmp::{Icmp, Problem};
pub(crate) use neighbours::{Neighbour, Neighbours};
pub(crate) use parse::{Datagram, Frame, Payload, Unfit};
pub(crate) use resolution::Resolution;
pub(crate) use route::{MAX_ROUTE_HEADER, Route};

pub type Mac = [u8; 6];

pub const VLANS: RangeInclusive<u16> = 1..=4094;

/// One of our addresses, and the network that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix_len: u8,
    pub gateway: Option<IpAddr>,
    pub vlan: Option<u16>,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix_len)?;
        self.gateway.map_or(Ok(()), |gateway| write!(f, " with the gateway {gateway}"))
    }
}

impl Address {
    /// For a packet's source, where the network does not matter.
    pub(crate) fn alone(ip: IpAddr) -> Self {
        Self { ip, prefix_len: 0, gateway: None, vlan: None }
    }

    /// Whether a machine on this address's link can have `ip`.
    pub fn has_neighbour(&self, ip: IpAddr) -> bool {
        let network = IpCidr::new(self.ip.into(), self.prefix_len);
        let fits = match (network, ip) {
            (IpCidr::Ipv4(network), IpAddr::V4(ip)) => {
                let is_edge =
                    network.broadcast().is_some_and(|last| ip == last || ip == network.network().address());
                network.contains_addr(&ip) && !is_edge && !ip.is_broadcast()
            }
            (IpCidr::Ipv6(network), IpAddr::V6(ip)) => {
                (network.contains_addr(&ip) || ip.is_unicast_link_local()) && ip.to_ipv4_mapped().is_none()
            }
            _ => false,
        };
        fits && !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
    }

    /// Who takes packets for `remote`, if anyone does.
    pub(crate) fn next_hop(&self, remote: IpAddr) -> Option<IpAddr> {
        let link_local = matches!(remote, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let on_link =
            link_local || IpCidr::new(self.ip.into(), self.prefix_len).contains_addr(&remote.into());
        if on_link { Some(remote) } else { self.gateway }
    }

    /// Whether a packet from `source` can be from one other machine, and so may be answered.
    pub(crate) fn may_answer(&self, source: IpAddr) -> bool {
        let broadcast = match (IpCidr::new(self.ip.into(), self.prefix_len), source) {
            (IpCidr::Ipv4(network), IpAddr::V4(ip)) => ip.is_broadcast() || network.broadcast() == Some(ip),
            _ => false,
        };
        !(broadcast
            || source == self.ip
            || source.is_multicast()
            || source.is_unspecified()
            || source.is_loopback())
    }
}
