//! Where hosts come in.

use std::net::SocketAddr;

use shunt_netstack::Entrance;

/// An address that hosts connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Door {
    pub address: SocketAddr,
    /// The port's number, which stays as others come and go. At the start it is the port's position.
    pub port: usize,
    pub discovery_only: bool,
    pub tls: bool,
}

impl Door {
    pub fn takes(&self, local: SocketAddr) -> bool {
        let wildcard = self.address.ip().is_unspecified() && self.address.is_ipv6() == local.is_ipv6();
        self.address.port() == local.port() && (wildcard || self.address.ip() == local.ip())
    }
}

/// What a change of ports means for one lane.
pub(crate) struct DoorChange {
    pub lane: usize,
    pub closed: Vec<Door>,
    pub opened: Vec<Door>,
    /// These two are for the transport. A door that passes to another port may keep its socket.
    pub unheard: Vec<SocketAddr>,
    pub entrances: Vec<Entrance>,
}
