//! The ports that a target has open, and the slow half of adding and removing them.

mod lanes;
mod rules;

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use shunt_netstack::kernel::Listening;
use shunt_netstack::link::xdp::{Addresses, Vlans};
use shunt_netstack::{Entrance, Region};

use super::Monitor;
use super::claims::Claims;
use super::doors::{Front, endpoint, port_stats, service, stack_address};
use super::ports::Ports;
use crate::backend::Opener;
use crate::config::{Config, PortConfig};
use crate::control::{PortEntry, PortHandover};
use crate::lane::{Door, DoorChange};
use crate::mail::Post;
use crate::messages::Report;
use crate::rdma::{Acceptor, AcceptorSeed, Listener};
use crate::stats::{PortMode, PortStats};
use crate::{Error, Place};

/// What the ports of one lane share. A lane outlasts its ports.
pub(super) struct Carrier {
    /// The interface and any backup, each with the addresses that it hands us. Only an xdp lane has any.
    pub nics: Vec<(String, Addresses)>,
    pub stats: PortStats,
}

#[derive(Clone, Copy)]
struct Seat {
    number: usize,
    lane: usize,
}

/// A configuration's ports, and a seat for each.
struct Seating {
    config: Config,
    seats: Vec<Seat>,
    /// Where the search for an unused number begins.
    next_number: usize,
    /// The kinds of the lanes that it adds.
    new_lanes: Vec<PortMode>,
}

pub(super) struct Roster {
    seating: Seating,
    /// By lane.
    carriers: Vec<Carrier>,
    sockets: Vec<Listening>,
    listeners: Vec<Arc<Listener>>,
    acceptor: Option<Acceptor>,
    cores: usize,
    regions: Vec<Arc<Region>>,
    /// Those of them that changes have made, each with the kind of its lane.
    late_regions: Vec<(PortMode, Arc<Region>)>,
    /// What changes have done to the NICs, and for which lanes and VLANs. It is undone at exit.
    vlans: Vec<Vlans>,
    admitted: BTreeSet<(usize, u16)>,
}

/// An address in one NIC's filter.
type Taken = (Addresses, IpAddr, Option<u16>);

/// What has been done to the machine for a change that may yet be refused. Dropping it undoes that.
pub(super) struct Draft {
    seating: Seating,
    /// Of the new lanes.
    carriers: Vec<Carrier>,
    sockets: Vec<Listening>,
    listeners: Vec<Arc<Listener>>,
    acceptor: Option<Acceptor>,
    vlans: Vec<Vlans>,
    taken: Vec<Taken>,
    to_give_up: Vec<Taken>,
}

impl Seating {
    fn new(ports: &[PortConfig], seats: Vec<Seat>, next_number: usize) -> Self {
        Self { config: Config::new(ports.into(), Vec::new()), seats, next_number, new_lanes: Vec::new() }
    }

    /// Leaves out those with a lease, whose doors the lanes move by themselves.
    fn ports_on(&self, lane: usize) -> Vec<usize> {
        let is_on = |&index: &usize| self.seats[index].lane == lane && !is_leased(&self.config.ports[index]);
        (0..self.seats.len()).filter(is_on).collect()
    }

    /// Each with its port's index.
    fn doors(&self, lane: usize) -> Vec<(usize, Door)> {
        let doors = Front { config: &self.config, ports: &self.ports_on(lane) }.doors();
        doors
            .into_iter()
            .map(|door| (door.port, Door { port: self.seats[door.port].number, ..door }))
            .collect()
    }

    /// The ports of an xdp lane whose address `other` does not have there, each with that address.
    fn addresses_not_in(&self, other: &Self, lane: usize) -> Vec<(usize, IpAddr, Option<u16>)> {
        let list = |it: &Self| -> Vec<_> {
            let ports = it.ports_on(lane).into_iter().map(|index| (index, &it.config.ports[index]));
            ports.filter_map(|(index, port)| Some((index, port.address, port.xdp()?.vlan))).collect()
        };
        let (mut own, others) = (list(self), list(other));
        own.retain(|own| others.iter().all(|it| (it.1, it.2) != (own.1, own.2)));
        own
    }
}

fn rdma_ports(config: &Config) -> Vec<usize> {
    (0..config.ports.len()).filter(|&index| config.ports[index].is_rdma()).collect()
}

fn is_leased(port: &PortConfig) -> bool {
    port.xdp().is_some_and(|xdp| xdp.dhcp)
}

impl Roster {
    pub fn new(config: &Config, ports: &mut Ports) -> Self {
        let seats = ports.entries.iter().map(|&PortEntry { number, lane, .. }| Seat { number, lane });
        Self {
            seating: Seating::new(&config.ports, seats.collect(), config.ports.len()),
            carriers: mem::take(&mut ports.carriers),
            sockets: mem::take(&mut ports.sockets),
            listeners: Vec::new(),
            acceptor: None,
            cores: ports.lanes.len(),
            regions: ports.regions.clone(),
            late_regions: Vec::new(),
            vlans: Vec::new(),
            admitted: BTreeSet::new(),
        }
    }

    /// Opens the RDMA ports, which the others' privileges must not be used for.
    pub fn start_acceptor(
        &mut self,
        seed: AcceptorSeed,
        reports: Post<Report>,
        cpus: Vec<usize>,
    ) -> Result<(), Error> {
        let config = &self.seating.config;
        let ports = rdma_ports(config);
        let acceptor = seed.start(reports, cpus).map_err(|error| Error::at(Place::Port(ports[0]), error))?;
        self.listeners = Front { config, ports: &ports }.listen_with(self.acceptor.insert(acceptor))?;
        Ok(())
    }

    /// Finds what it can of what would make [`Self::prepare`] refuse, and sends no packet.
    pub fn rehearse(&self, config: &Config) -> Result<(), Error> {
        let new = self.seat(config)?;
        for lane in 0..self.carriers.len() + new.new_lanes.len() {
            let (change, wanted) = self.compare(&new, lane);
            for (index, door) in wanted {
                let port = &config.ports[index];
                if port.xdp().is_some() || port.is_rdma() {
                    Front { config, ports: &[index] }.probe("")?;
                } else {
                    let tried = endpoint(port, door.address).rehearse(&self.leaving(&change));
                    tried.map_err(|error| Error::at(Place::Port(index), error))?;
                }
            }
        }
        Ok(())
    }

    /// Opens the new ports. Nothing is served there until the control step takes the handover.
    pub fn prepare(
        &mut self,
        config: &Config,
        opener: &mut Opener,
        monitor: &Monitor,
    ) -> Result<(Draft, PortHandover), Error> {
        let mut draft = Draft {
            seating: self.seat(config)?,
            carriers: Vec::new(),
            sockets: self.sockets.clone(),
            listeners: Vec::new(),
            acceptor: None,
            vlans: Vec::new(),
            taken: Vec::new(),
            to_give_up: Vec::new(),
        };
        let mut handover = PortHandover::default();
        for lane in 0..self.carriers.len() + draft.seating.new_lanes.len() {
            let (mut change, wanted) = self.compare(&draft.seating, lane);
            if change.closed.is_empty() && change.opened.is_empty() {
                continue;
            }
            let leaving = self.leaving(&change);
            draft.sockets.retain(|socket| leaving.iter().all(|it| it.address != socket.address));
            for (index, Door { address, .. }) in wanted.into_iter().filter(|it| !config.ports[it.0].is_rdma())
            {
                let port = &config.ports[index];
                change.entrances.push(if let Some(xdp) = port.xdp() {
                    Entrance::Stack {
                        address: stack_address(xdp, port.address),
                        port: address.port(),
                        service: service(port),
                    }
                } else {
                    let socket = endpoint(port, address).listen(&leaving);
                    let socket = socket.map_err(|error| Error::at(Place::Port(index), error))?;
                    draft.sockets.push(socket.clone());
                    Entrance::Kernel(socket)
                });
            }
            handover.doors.push(Arc::new(change));
        }
        self.claim_addresses(&mut draft, monitor)?;
        for (lane, mode) in (self.carriers.len()..).zip(draft.seating.new_lanes.clone()) {
            let index =
                draft.seating.seats.iter().position(|seat| seat.lane == lane).expect("a port wants it");
            let seeds = self.add_lane(mode, &mut draft, opener, monitor);
            handover.lanes.push(seeds.map_err(|error| Error::at(Place::Port(index), error))?);
        }
        if let Some(acceptor) = self.acceptor.as_ref().or(draft.acceptor.as_ref()) {
            draft.listeners = Front { config, ports: &rdma_ports(config) }.listen_with(acceptor)?;
        }
        let carriers: Vec<_> = self.carriers.iter().chain(&draft.carriers).collect();
        for (port, &Seat { number, lane }) in config.ports.iter().zip(&draft.seating.seats) {
            handover.entries.push(PortEntry {
                number,
                lane,
                stats: port_stats(port, carriers[lane].stats.clone()),
            });
        }
        Ok((draft, handover))
    }

    /// Takes over a draft that the control step has accepted.
    pub fn commit(&mut self, mut draft: Draft) {
        // What has gone is given up as the draft is dropped.
        draft.taken = mem::take(&mut draft.to_give_up);
        mem::swap(&mut self.seating, &mut draft.seating);
        self.sockets = mem::take(&mut draft.sockets);
        self.listeners = mem::take(&mut draft.listeners);
        self.acceptor = self.acceptor.take().or(draft.acceptor.take());
        self.carriers.append(&mut draft.carriers);
        let (known, ports) = (self.admitted.len(), self.seating.config.ports.iter().zip(&self.seating.seats));
        self.admitted.extend(ports.filter_map(|(port, seat)| Some((seat.lane, port.xdp()?.vlan?))));
        // Letting a VLAN in again changed nothing, so there is nothing to keep.
        if self.admitted.len() > known {
            self.vlans.append(&mut draft.vlans);
        }
    }

    /// A lane's change, still without its entrances, and the doors that need one, each with its port's index.
    fn compare(&self, new: &Seating, lane: usize) -> (DoorChange, Vec<(usize, Door)>) {
        let mut closed: Vec<_> = self.seating.doors(lane).into_iter().map(|(_, door)| door).collect();
        let (kept, mut wanted): (Vec<_>, Vec<_>) =
            new.doors(lane).into_iter().partition(|(_, door)| closed.contains(door));
        closed.retain(|door| kept.iter().all(|(_, kept)| kept != door));
        let opened = wanted.iter().map(|&(_, door)| door).collect();
        let mut unheard: Vec<_> = closed.iter().map(|door| door.address).collect();
        // A discovery socket passes to the next port as it is, with the connections that wait in it.
        let inherits = |(index, door): &mut (usize, Door)| {
            door.discovery_only && new.config.ports[*index].xdp().is_none() && unheard.contains(&door.address)
        };
        let heirs: Vec<_> = wanted.extract_if(.., inherits).map(|(_, door)| door.address).collect();
        unheard.retain(|address| !heirs.contains(address));
        (DoorChange { lane, closed, opened, unheard, entrances: Vec::new() }, wanted)
    }

    fn leaving(&self, change: &DoorChange) -> Vec<Listening> {
        // An RDMA port may have a socket's address.
        let is_kernel = self.carriers.get(change.lane).is_some_and(|it| it.stats.mode == PortMode::Kernel);
        self.sockets
            .iter()
            .filter(|socket| is_kernel && change.unheard.contains(&socket.address))
            .cloned()
            .collect()
    }

    /// Checks that nobody has the new xdp addresses, and has the NICs hand us their packets.
    fn claim_addresses(&self, draft: &mut Draft, monitor: &Monitor) -> Result<(), Error> {
        for (lane, Carrier { nics, .. }) in self.carriers.iter().enumerate() {
            for (_, ip, vlan) in self.seating.addresses_not_in(&draft.seating, lane) {
                draft.to_give_up.extend(nics.iter().map(|(_, table)| (table.clone(), ip, vlan)));
            }
            let fresh = draft.seating.addresses_not_in(&self.seating, lane);
            if fresh.is_empty() {
                continue;
            }
            let ports: Vec<_> = fresh.iter().map(|&(index, ..)| index).collect();
            self.refuse_leased(&draft.seating.config, &ports, monitor)?;
            draft.vlans.extend(Claims::check(&draft.seating.config, &ports)?);
            for (index, ip, vlan) in fresh {
                for (_, table) in nics {
                    table.add(ip, vlan).map_err(|error| Error::at(Place::Port(index), error))?;
                    draft.taken.push((table.clone(), ip, vlan));
                }
            }
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.taken.iter().for_each(|(table, ip, vlan)| table.remove(*ip, *vlan));
    }
}
