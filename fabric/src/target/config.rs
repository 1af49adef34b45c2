//! What the target serves.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use shunt_nvme_spec::Status;

use super::controller::Controller;
use super::{AnaState, Reservation};
use crate::io::Geometry;
use crate::keys::{DhchapKey, HostKeys, TlsKey};
use crate::{Nqn, Profile};

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Each key is the caller's number for a port, which stays as others come and go.
    pub ports: BTreeMap<usize, Port>,
    pub subsystems: Vec<Subsystem>,
    /// Other discovery services, which discovery shows to every host.
    pub referrals: Vec<Referral>,
    /// Where controller ids start: the last run's [`next_controller_id`](super::Target::next_controller_id),
    /// or any random number.
    pub first_controller_id: u16,
}

/// Where I/O queues are accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// An unspecified address stands for all of the machine's.
    pub address: SocketAddr,
    /// The address is not one of the machine's, so no port with an unspecified address answers there.
    pub owns_address: bool,
    pub transport: Profile,
    /// It takes only TLS. Otherwise it takes none.
    pub tls: bool,
}

#[derive(Clone, Debug)]
pub struct Subsystem {
    /// The caller's name for it, which stays as others come and go. It may go to another subsystem once
    /// the removal has finished.
    pub number: usize,
    pub nqn: Nqn,
    /// Up to 20 printable ASCII characters.
    pub serial: String,
    pub allow_any_host: bool,
    pub hosts: Vec<Nqn>,
    /// Of those hosts that have any.
    pub host_keys: BTreeMap<Nqn, HostKeys>,
    pub namespaces: Vec<Namespace>,
    /// Keys of [`Config::ports`]; by default all.
    pub ports: Option<Vec<usize>>,
    /// A group is optimized on each port for which it has no entry.
    pub ana: Vec<Ana>,
    /// The controller ids to hand out; by default all. Appliances that share a subsystem need disjoint ranges.
    pub controller_ids: Option<RangeInclusive<u16>>,
}

/// The state of an ANA group on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ana {
    pub group: u32,
    /// A key of [`Config::ports`].
    pub port: usize,
    pub state: AnaState,
}

/// Another discovery service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Referral {
    pub transport: Profile,
    pub address: SocketAddr,
    /// Usually [`Nqn::discovery`].
    pub nqn: Nqn,
    /// It takes only TLS.
    pub tls: bool,
}

/// In bytes, and each a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteUnits {
    /// A write up to this long is whole or absent, to a reader and after a power cut, wherever it starts.
    pub atomic: u32,
    /// A write that is not aligned to this costs more.
    pub preferred: u32,
}

#[derive(Clone, Debug)]
pub struct Namespace {
    /// The caller's name for it, unique in the target. It may go to another namespace once the removal has
    /// finished.
    pub handle: usize,
    pub nsid: u32,
    pub block_size: u32,
    pub blocks: u64,
    pub uuid: [u8; 16],
    pub nguid: [u8; 16],
    /// Unless this is set, hosts may send no Flush and no FUA.
    pub volatile_cache: bool,
    /// Without them, only a write of one block is atomic.
    pub write_units: Option<WriteUnits>,
    pub read_only: bool,
    /// The hosts that see it; by default all that the subsystem allows.
    pub hosts: Option<Vec<Nqn>>,
    /// From 1 to [`MAX_ANA_GROUP`](crate::limits::MAX_ANA_GROUP).
    pub ana_group: u32,
    /// What the last [`Action::Persist`](super::Action::Persist) for this UUID gave. It is read only when the
    /// namespace first appears.
    pub reservation: Option<Reservation>,
}

impl Config {
    /// Hosts and namespaces are looked up by bisection, so this comes first.
    pub(super) fn sort(&mut self) {
        for subsystem in &mut self.subsystems {
            subsystem.namespaces.sort_by_key(|namespace| namespace.nsid);
            subsystem.hosts.sort();
            subsystem.namespaces.iter_mut().flat_map(|it| &mut it.hosts).for_each(|hosts| hosts.sort());
        }
    }

    /// Each subsystem's position, by its name.
    pub(super) fn positions(&self) -> BTreeMap<Nqn, usize> {
        self.subsystems.iter().map(|subsystem| subsystem.nqn.clone()).zip(0..).collect()
    }

    pub(super) fn subsystem(&self, number: usize) -> Option<&Subsystem> {
        // Until subsystems have come and gone, each one's number is its position.
        let is_it = |subsystem: &&Subsystem| subsystem.number == number;
        self.subsystems.get(number).filter(is_it).or_else(|| self.subsystems.iter().find(is_it))
    }

    /// The controller's subsystem, as long as that is for its host and on its port.
    pub(super) fn serving(&self, controller: &Controller) -> Option<&Subsystem> {
        let subsystem = self.subsystem(controller.subsystem?)?;
        (subsystem.allows(&controller.host.nqn) && subsystem.is_on(controller.origin.port))
            .then_some(subsystem)
            .filter(|subsystem| subsystem.is_convinced_by(controller))
    }

    pub(super) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.iter().flat_map(|subsystem| &subsystem.namespaces)
    }

    pub(super) fn find(&self, uuid: [u8; 16]) -> Option<(&Subsystem, &Namespace)> {
        (self.subsystems.iter())
            .find_map(|subsystem| Some((subsystem, subsystem.namespaces.iter().find(|it| it.uuid == uuid)?)))
    }
}

impl Subsystem {
    pub(super) fn allows(&self, host: &Nqn) -> bool {
        self.allow_any_host || self.hosts.binary_search(host).is_ok()
    }

    pub(super) fn dhchap_keys(&self, host: &Nqn) -> &[DhchapKey] {
        self.host_keys.get(host).map_or(&[], |keys| &keys.dhchap)
    }

    pub(super) fn tls_keys(&self, host: &Nqn) -> &[TlsKey] {
        self.host_keys.get(host).map_or(&[], |keys| &keys.tls)
    }

    /// Whether each of its queues has authenticated with a key that its host still has, or none needs to.
    pub(super) fn is_convinced_by(&self, controller: &Controller) -> bool {
        let keys = self.dhchap_keys(&controller.host.nqn);
        keys.is_empty() == controller.keys.is_empty()
            && controller.keys.values().all(|key| keys.contains(key))
    }

    pub(super) fn is_on(&self, port: usize) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }

    pub(super) fn ana_state(&self, group: u32, port: usize) -> AnaState {
        self.ana.iter().find(|it| (it.group, it.port) == (group, port)).map(|it| it.state).unwrap_or_default()
    }

    pub(super) fn namespace(&self, nsid: u32) -> Option<&Namespace> {
        Some(&self.namespaces[self.namespaces.binary_search_by_key(&nsid, |it| it.nsid).ok()?])
    }

    pub(super) fn visible_to(&self, host: &Nqn) -> impl Iterator<Item = &Namespace> {
        self.namespaces.iter().filter(move |namespace| namespace.is_visible_to(host))
    }

    /// A namespace that the controller's host sees, and its port serves.
    pub(super) fn reachable(&self, nsid: u32, controller: &Controller) -> Result<&Namespace, Status> {
        let found = self.namespace(nsid).filter(|namespace| namespace.is_visible_to(&controller.host.nqn));
        let namespace = found.ok_or(Status::INVALID_NAMESPACE.dnr())?;
        let path = self.ana_state(namespace.ana_group, controller.origin.port).status();
        if path.is_success() { Ok(namespace) } else { Err(path) }
    }
}

impl Namespace {
    pub(super) fn is_visible_to(&self, host: &Nqn) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.binary_search(host).is_ok())
    }

    pub fn geometry(&self) -> Geometry {
        Geometry { block_shift: self.block_size.trailing_zeros() as u8, blocks: self.blocks }
    }
}
