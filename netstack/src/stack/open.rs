//! Connections begin: on which core, with which state, and whether at all.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use smoltcp::wire::{IpProtocol, TCP_HEADER_LEN};

use super::framer::Path;
use super::input::{Arrival, strip};
use super::placement::Detours;
use super::table::{Flow, Slot};
use super::{Service, Stack};
use crate::ip::{Address, Datagram, Mac, Route, Unfit};
use crate::link::Link;
use crate::tcp::{COOKIE_LIFETIME, Connection, Flags, Local, Segment};
use crate::{ConnId, MAX_CONNECTIONS, Nanos};

/// Past this many unfinished handshakes on a core, SYNs are answered with cookies.
const MAX_HALF_OPEN: usize = 1024;
const EPHEMERAL_PORTS: std::ops::Range<u16> = 32_768..61_000;

impl<L: Link> Stack<L> {
    pub(super) fn address(&self, flow: Flow) -> &Address {
        &self.addresses[usize::from(flow.address)]
    }

    fn path(&self, flow: Flow, next_hop: Mac, dscp: u8) -> Path {
        let local = (self.framer.info.mac, self.address(flow));
        let route = Route::new(local, (next_hop, flow.remote()), IpProtocol::Tcp, dscp);
        Path { route, local_port: flow.local_port, remote_port: flow.remote_port }
    }

    fn local(&self, now: Nanos, flow: Flow, path: &Path, service: Service) -> Local {
        let mss = self.framer.info.mtu - path.route.ip_header_len() - TCP_HEADER_LEN;
        self.secret.local(now, flow, mss as u16, service.congestion)
    }

    /// Handles a segment that has no connection, or only one in TIME-WAIT that yields to it.
    #[cold]
    pub(super) fn on_stranger(
        &mut self,
        arrival: &mut Arrival<'_>,
        datagram: &Datagram,
        (flow, old): (Flow, Option<ConnId>),
        segment: &Segment,
    ) -> Result<(), Unfit> {
        let ports_are_real = flow.local_port != 0 && flow.remote_port != 0;
        let verdict = self.verify(arrival, datagram).and_then(|()| {
            (ports_are_real && self.address(flow).may_answer(datagram.source))
                .then_some(())
                .ok_or(Unfit::Malformed)
        });
        if let (Ok(()), Some(old)) = (verdict, old) {
            self.table[old].tcp.end_time_wait();
            self.unlist(old);
            self.touch(old);
        }
        let kept = verdict.is_ok() && self.admit(arrival, datagram, flow, segment);
        // The core that chose us for this connection has claimed it in our name.
        if !kept && arrival.handed_over && self.table.find(flow).is_none() {
            self.release_claim(flow);
        }
        verdict
    }

    /// Returns whether the connection now exists, here or on its way to another core.
    fn admit(
        &mut self,
        arrival: &mut Arrival<'_>,
        datagram: &Datagram,
        flow: Flow,
        segment: &Segment,
    ) -> bool {
        let now = arrival.now;
        let listener = self
            .listeners
            .iter()
            .find(|on| on.address == usize::from(flow.address) && on.port == flow.local_port);
        let service = listener.map(|listener| listener.service);
        let path = self.path(flow, arrival.source, service.unwrap_or_default().dscp);
        let syn = if segment.is_syn() { Some(*segment) } else { self.redeem_cookie(now, flow, segment) };
        let (Some(service), Some(syn)) = (service, syn) else { return self.refuse(now, &path, segment) };
        let mut local = self.local(now, flow, &path, service);
        if segment.is_syn() && self.half_open >= MAX_HALF_OPEN {
            self.cookies_until.store(now + COOKIE_LIFETIME, Ordering::Relaxed);
            if self.framer.has_room() {
                self.framer.send_bare(&path, &self.secret.answer_with_cookie(now, flow, local, &syn));
            }
            return false;
        }
        let owner = self.claim(flow, arrival);
        if let Some(owner) = owner.filter(|&owner| owner != self.core()) {
            self.hand_over(arrival, owner);
            return true;
        }
        if owner.is_none() || self.table.len() >= MAX_CONNECTIONS {
            self.release_claim(flow);
            self.counters.connections_refused += 1;
            return self.refuse(now, &path, segment);
        }
        if segment.is_syn() {
            self.insert(flow, path, Connection::accept(now, local, &syn), true);
        } else {
            local.initial_sequence = segment.ack.wrapping_sub(1);
            let id = self.insert(flow, path, Connection::accept_late(now, local, &syn), true);
            strip(arrival.parts, datagram, datagram.len - segment.len as usize);
            self.deliver(arrival, id, segment);
        }
        true
    }

    fn redeem_cookie(&self, now: Nanos, flow: Flow, segment: &Segment) -> Option<Segment> {
        let expected = now < self.cookies_until.load(Ordering::Relaxed);
        let plain_ack = segment.flags.has(Flags::ACK) && !segment.flags.has(Flags::SYN | Flags::RST);
        self.secret.redeem_cookie(now, flow, segment).filter(|_| expected && plain_ack)
    }

    fn refuse(&mut self, now: Nanos, path: &Path, segment: &Segment) -> bool {
        if let Some(reset) = segment.reset()
            && self.framer.has_room()
            && self.replies.allows(now)
        {
            self.framer.send_bare(path, &reset);
        }
        false
    }

    fn core(&self) -> usize {
        self.mesh.as_ref().map_or(0, |mesh| mesh.core)
    }

    /// Chooses a new connection's core, and records the choice. `None` if there is no room for that.
    fn claim(&mut self, flow: Flow, arrival: &Arrival<'_>) -> Option<usize> {
        let Some(mesh) = &mut self.mesh else { return Some(0) };
        let hash = self.table.hash(flow);
        if mesh.directory.owner(hash) == Some(mesh.core) {
            return Some(mesh.core);
        }
        let mut owner = mesh.directory.next_core_for(self.table.hash(flow.remote()));
        if owner != mesh.core && (arrival.handed_over || !mesh.can_lend(owner, arrival.parts.len())) {
            owner = mesh.core;
        }
        mesh.directory.claim(hash, owner).then_some(owner)
    }

    fn release_claim(&self, flow: Flow) {
        if let Some(mesh) = &self.mesh {
            mesh.directory.release(self.table.hash(flow), mesh.core);
        }
    }

    pub(super) fn unlist(&mut self, id: ConnId) {
        if self.table.unlist(id) {
            self.give_up_rule(id);
            self.release_claim(self.table[id].flow);
        }
    }

    fn insert(&mut self, flow: Flow, path: Path, tcp: Connection, passive: bool) -> ConnId {
        self.half_open += usize::from(passive);
        let id = self.table.insert(Slot {
            tcp,
            path,
            flow,
            group: self.table.hash(flow.remote()) as u8,
            last_source: path.route.next_hop(),
            generation: self.neighbours.generation(),
            resolved: true,
            held: !passive,
            half_open: passive,
            touched: false,
            backlogged: false,
            detours: Detours::default(),
        });
        self.touch(id);
        id
    }

    pub(super) fn open_to(&mut self, now: Nanos, remote: SocketAddr) -> io::Result<ConnId> {
        let ip = remote.ip();
        let usable =
            || self.addresses.iter().enumerate().filter(|(_, local)| local.ip.is_ipv6() == ip.is_ipv6());
        let on_link = usable().find(|(_, local)| local.next_hop(ip) == Some(ip));
        let (address, local) = on_link
            .or_else(|| usable().find(|(_, local)| local.gateway.is_some()))
            .ok_or(io::ErrorKind::NetworkUnreachable)?;
        if remote.port() == 0 || !local.may_answer(ip) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a port of another machine"));
        }
        if self.table.len() >= MAX_CONNECTIONS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let flow = self.free_flow(address, remote).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let next_hop = self.next_hop(flow).and_then(|neighbour| self.neighbours.get(now, neighbour));
        let path = self.path(flow, next_hop.unwrap_or_default(), 0);
        let tcp = Connection::connect(now, self.local(now, flow, &path, Service::default()));
        let id = self.insert(flow, path, tcp, false);
        if next_hop.is_none() {
            self.table[id].resolved = false;
            self.unresolved.push(id);
            self.ask_for_next_hop(now, id);
        }
        Ok(id)
    }

    /// Finds a local port that a stranger cannot guess (RFC 6056), and claims it for this core.
    fn free_flow(&mut self, address: usize, remote: SocketAddr) -> Option<Flow> {
        let start = self.secret.hash((remote, self.core())) >> 1;
        (0..EPHEMERAL_PORTS.len()).find_map(|_| {
            self.ports_tried += 1;
            let port =
                EPHEMERAL_PORTS.start + ((start + self.ports_tried) % EPHEMERAL_PORTS.len() as u64) as u16;
            let flow = Flow::new(address, port, remote.ip(), remote.port());
            let free = self.table.find(flow).is_none() && self.other_owner(flow).is_none();
            let hash = self.table.hash(flow);
            (free && self.mesh.as_ref().is_none_or(|mesh| mesh.directory.claim(hash, mesh.core)))
                .then_some(flow)
        })
    }
}
