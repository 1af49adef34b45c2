//! From the configured ports to each core's lanes: one for every XDP interface or loop, one for kernel sockets, and
//! one for RDMA.

use std::sync::Arc;

use shunt_netstack::kernel::{KernelTransport, Listening};
use shunt_netstack::link::xdp::{self, Nic, NicId, XdpInterface, XdpLink, XdpMode, XdpOptions};
use shunt_netstack::local::{LoopSeed, LoopTransport};
use shunt_netstack::{Address, Pool, Region, Stack, StackConfig, Transport};

use super::doors::{Front, port_stats};
use super::roster::Carrier;
use super::watch::Watched;
use crate::config::{Config, Interface, Loop, TransportConfig};
use crate::control::PortEntry;
use crate::lane::{LANE_FRAMES, LaneSeed};
use crate::rdma::{self, AcceptorSeed};
use crate::stats::{PortMode, PortStats};
use crate::{Error, Place};

/// Drives see the regions one after another from here, clear of the addresses that an IOMMU reserves.
const FIRST_IOVA: u64 = 1 << 32;
const IOVA_ALIGNMENT: u64 = 1 << 21;
const MAX_INTERFACES: usize = 16;

/// The ports that share a lane.
struct Group {
    /// Only for XDP.
    nic: Option<Nic>,
    backup: Option<Nic>,
    place: Option<Loop>,
    is_rdma: bool,
    ports: Vec<usize>,
}

pub(super) struct Plan(Vec<Group>);

#[derive(Default)]
pub(super) struct Ports {
    /// By core.
    pub lanes: Vec<Vec<LaneSeed>>,
    /// In the configuration's order.
    pub entries: Vec<PortEntry>,
    pub regions: Vec<Arc<Region>>,
    pub interfaces: Vec<XdpInterface>,
    pub watched: Vec<Watched>,
    /// By lane.
    pub carriers: Vec<Carrier>,
    pub sockets: Vec<Listening>,
    pub acceptor: Option<AcceptorSeed>,
}

impl Plan {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let mut groups: Vec<Group> = Vec::new();
        for (index, port) in config.ports.iter().enumerate() {
            let find = |interface: Option<&Interface>| {
                let found = interface.map(|interface| Nic::find(&nic_id(interface))).transpose();
                found.map_err(|error| Error::at(Place::Port(index), error))
            };
            let nic = find(port.xdp().map(|xdp| &xdp.interface))?;
            let backup = find(port.xdp().and_then(|xdp| xdp.backup.as_ref()))?;
            let place =
                if let TransportConfig::Loop(place) = &port.transport { Some(place.clone()) } else { None };
            let new = Group { nic, backup, place, is_rdma: port.is_rdma(), ports: vec![index] };
            if let Some(group) = groups
                .iter_mut()
                .find(|it| it.names() == new.names() && it.place == new.place && it.is_rdma == new.is_rdma)
            {
                group.ports.push(index);
                continue;
            }
            for group in &groups {
                if let Some(name) = new.names().into_iter().find(|name| group.names().contains(name)) {
                    let other = group.names().join(" backed up by ");
                    return Err(Error::at(
                        Place::Port(index),
                        format!(
                            "another port is on {other}: ports that share {name} need the same `interface` and \
                             `backup_interface`"
                        ),
                    ));
                }
            }
            groups.push(new);
            if groups.iter().filter(|group| group.nic.is_some()).count() > MAX_INTERFACES {
                return Err(Error::at(
                    Place::Port(index),
                    format!("shunt serves at most {MAX_INTERFACES} interfaces"),
                ));
            }
        }
        Ok(Self(groups))
    }

    pub fn nics(&self) -> Vec<&Nic> {
        self.0.iter().flat_map(Group::nics).collect()
    }

    /// A port that is in use is no error, as a running target may be serving it.
    pub fn probe(&self, config: &Config, cores: usize) -> Result<Vec<String>, Error> {
        let mut lines = Vec::new();
        for group in &self.0 {
            if group.place.is_some() {
                lines.extend(group.ports.iter().map(|&port| format!("{}: loop", config.ports[port].label())));
                continue;
            }
            let mut carrier = "kernel sockets".to_owned();
            if let Some(nic) = &group.nic {
                carrier = format!("AF_XDP on {}, MTU {}", group.names().join(" backed up by "), nic.mtu);
                carrier.extend(
                    group.nics().filter(|it| !it.carrier).map(|it| format!(", no carrier on {}", it.name)),
                );
                match xdp::probe(&group.options(config, nic, cores, FIRST_IOVA)) {
                    Err(xdp::XdpError::Occupied { id, .. }) => {
                        carrier += &format!(", now taken by XDP program {id}")
                    }
                    result => drop(result.map_err(|error| group.error(error))?),
                }
            }
            lines.extend(group.front(config).probe(&carrier)?);
        }
        Ok(lines)
    }

    pub fn open(&self, config: &Config, cores: usize) -> Result<Ports, Error> {
        let mut ports = Ports { lanes: (0..cores).map(|_| Vec::new()).collect(), ..Ports::default() };
        let mut entries = Vec::new();
        for (lane, group) in self.0.iter().enumerate() {
            let iova = iova_after(&ports.regions);
            let shared = match &group.nic {
                Some(nic) => group.open_xdp(config, &group.options(config, nic, cores, iova), &mut ports)?,
                None if let Some(place) = &group.place => group.open_loop(config, place, iova, &mut ports)?,
                None if group.is_rdma => group.open_rdma(config, iova, &mut ports)?,
                None => group.open_kernel(config, iova, &mut ports)?,
            };
            let shared = PortStats { hugepages: ports.regions[lane].on_hugepages(), ..shared };
            for &index in &group.ports {
                let stats = port_stats(&config.ports[index], shared.clone());
                entries.push((index, PortEntry { number: index, lane, stats }));
            }
            let interface = ports.interfaces.last().filter(|_| group.nic.is_some());
            ports.carriers.push(Carrier {
                nics: interface.into_iter().flat_map(XdpInterface::addresses).collect(),
                stats: shared,
            });
        }
        entries.sort_by_key(|(index, _)| *index);
        ports.entries = entries.into_iter().map(|(_, entry)| entry).collect();
        Ok(ports)
    }
}

impl Group {
    fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.nic.iter().chain(&self.backup)
    }

    fn names(&self) -> Vec<&str> {
        self.nics().map(|nic| nic.name.as_str()).collect()
    }

    fn error(&self, error: impl std::fmt::Display) -> Error {
        Error::at(Place::Port(self.ports[0]), error)
    }

    fn front<'a>(&'a self, config: &'a Config) -> Front<'a> {
        Front { config, ports: &self.ports }
    }

    fn options(&self, config: &Config, nic: &Nic, cores: usize, iova: u64) -> XdpOptions {
        let interface = Interface::Name(nic.name.clone());
        let backup = self.backup.as_ref().map(|nic| NicId::Name(nic.name.clone()));
        XdpOptions {
            iova,
            backup,
            ..xdp_options(&interface, &self.front(config).addresses(), cores, LANE_FRAMES)
        }
    }

    fn open_xdp(&self, config: &Config, options: &XdpOptions, ports: &mut Ports) -> Result<PortStats, Error> {
        let (mut interface, links) = XdpInterface::open(options).map_err(|error| self.error(error))?;
        let front = self.front(config);
        front.take_addresses(&mut interface)?;
        let (doors, stack) = (front.doors(), front.stack(random_secret()?));
        let mut stacks = stack
            .seeds(options.cores)
            .map_err(|error| self.error(format!("cannot join the cores: {error}")))?;
        let watched =
            Watched::new(ports.regions.len(), &interface, &mut stacks, doors.iter().map(|door| door.address));
        ports.watched.push(watched.map_err(|error| self.error(format!("cannot watch the link: {error}")))?);
        for (core, (stack, link)) in stacks.into_iter().zip(links).enumerate() {
            let doors = doors.clone();
            ports.lanes[core].push(Box::new(move |berth| {
                let mut stack = Stack::new(stack, XdpLink::new(link));
                if core == 0 {
                    stack.announce();
                }
                berth.lane(stack, doors)
            }));
        }
        tracing::info!(
            "{}: AF_XDP in {} mode{}, sending with checksums {}",
            self.names().join(" backed up by "),
            interface.mode(),
            interface.reason().map(|reason| format!(" ({reason})")).unwrap_or_default(),
            if interface.checksum_offload() { "by the NIC" } else { "in software" }
        );
        let stats = PortStats {
            interface: Some(interface.nic().name.clone()),
            link_up: Some(interface.nic().carrier),
            mode: match interface.mode() {
                XdpMode::ZeroCopy => PortMode::ZeroCopy,
                XdpMode::Copy => PortMode::Copy,
                XdpMode::Generic => PortMode::Generic,
            },
            checksum_offload: interface.checksum_offload(),
            mode_reason: interface.reason().map(str::to_owned),
            ..PortStats::default()
        };
        ports.regions.push(Arc::clone(interface.region()));
        ports.interfaces.push(interface);
        Ok(stats)
    }

    fn open_kernel(&self, config: &Config, iova: u64, ports: &mut Ports) -> Result<PortStats, Error> {
        let sockets = self.front(config).listen(ports.lanes.len())?;
        ports.sockets = sockets[0].listeners().into();
        self.add_lanes(config, (iova, KernelTransport::RESERVE), sockets, KernelTransport::new, ports)?;
        Ok(PortStats::default())
    }

    fn open_rdma(&self, config: &Config, iova: u64, ports: &mut Ports) -> Result<PortStats, Error> {
        let (front, region) = (self.front(config), self.region(ports.lanes.len() * rdma::FRAMES, iova)?);
        let (acceptor, seats) =
            AcceptorSeed::new(&region, ports.lanes.len()).map_err(|error| self.error(error))?;
        for (lanes, seat) in ports.lanes.iter_mut().zip(seats) {
            let doors = front.doors();
            lanes.push(Box::new(move |berth| berth.rdma_lane(seat, doors)));
        }
        ports.acceptor = Some(acceptor);
        ports.regions.push(region);
        Ok(PortStats { mode: PortMode::Rdma, ..PortStats::default() })
    }

    fn region(&self, frames: usize, iova: u64) -> Result<Arc<Region>, Error> {
        Region::anonymous(frames, iova)
            .map_err(|error| self.error(format!("cannot set memory aside for frames: {error}")))
    }

    fn open_loop(
        &self,
        config: &Config,
        place: &Loop,
        iova: u64,
        ports: &mut Ports,
    ) -> Result<PortStats, Error> {
        let addresses: Vec<_> = self.front(config).doors().iter().map(|door| door.address).collect();
        let seeds = LoopSeed::new(place, &addresses, ports.lanes.len())
            .map_err(|error| self.error(format!("cannot listen on the loop: {error}")))?;
        self.add_lanes(config, (iova, LoopTransport::RESERVE), seeds, LoopTransport::new, ports)?;
        Ok(PortStats { mode: PortMode::Loop, ..PortStats::default() })
    }

    /// Gives each core a transport from its seed, on plain memory.
    fn add_lanes<S: Send + 'static, T: Transport + 'static>(
        &self,
        config: &Config,
        (iova, reserve): (u64, usize),
        seeds: Vec<S>,
        transport: fn(S, Pool) -> T,
        ports: &mut Ports,
    ) -> Result<(), Error> {
        let (doors, frames) = (self.front(config).doors(), LANE_FRAMES + reserve);
        let region = self.region(seeds.len() * frames, iova)?;
        for (lanes, own) in ports.lanes.iter_mut().zip(seeds) {
            let (doors, share) = (doors.clone(), region.share(frames));
            lanes.push(Box::new(move |berth| berth.lane(transport(own, Pool::new(share)), doors)));
        }
        ports.regions.push(region);
        Ok(())
    }
}

pub(super) fn iova_after(regions: &[Arc<Region>]) -> u64 {
    regions
        .last()
        .map_or(FIRST_IOVA, |last| last.iova() + last.size() as u64)
        .next_multiple_of(IOVA_ALIGNMENT)
}

pub(super) fn nic_id(interface: &Interface) -> NicId {
    match interface {
        Interface::Name(name) => NicId::Name(name.clone()),
        Interface::Mac(mac) => NicId::Mac(*mac),
    }
}

/// For stacks whose users hold up to `frames` frames on each core.
pub(crate) fn xdp_options(
    interface: &Interface,
    addresses: &[Address],
    cores: usize,
    frames: usize,
) -> XdpOptions {
    XdpOptions {
        interface: nic_id(interface),
        backup: None,
        addresses: addresses
            .iter()
            .filter(|address| address.vlan.is_none())
            .map(|address| address.ip)
            .collect(),
        cores,
        frames_per_core: frames + StackConfig::reserve(cores),
        iova: FIRST_IOVA,
    }
}

pub(crate) fn random_secret() -> Result<[u8; 16], Error> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret)
        .map_err(|error| Error::general(format!("cannot get random numbers: {error}")))?;
    Ok(secret)
}
