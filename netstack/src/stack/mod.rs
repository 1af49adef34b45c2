//! Our own TCP/IP on one core of one link, as a [`Transport`].

mod check;
mod control;
mod directory;
mod framer;
mod input;
mod mesh;
#[cfg(all(test, feature = "loom"))]
mod models;
mod open;
mod output;
mod placement;
mod run;
mod stamp;
mod table;
mod wheel;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use mesh::MAX_CORES;
pub use placement::Wishes;

use self::control::Presence;
use self::framer::Framer;
use self::mesh::Mesh;
use self::table::Table;
use self::wheel::Wheel;
use crate::ip::{Address, Neighbours};
use crate::link::{Link, MAX_RECEIVED_PARTS, Part, RECEIVE_BATCH};
use crate::tcp::{CongestionControl, REASSEMBLY_FRAMES, Reassembly, Secret};
use crate::{
    Buf, ConnId, Counters, Entrance, Event, MAX_CONNECTIONS, Nanos, PathReading, Pool, RateLimit, ReadLayout,
    SendQueue, Transport,
};

/// How a connection's packets behave in the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub congestion: CongestionControl,
    pub dscp: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    /// An index into [`StackConfig::addresses`].
    pub address: usize,
    pub port: u16,
    pub service: Service,
}

#[derive(Clone)]
pub struct StackConfig {
    pub addresses: Vec<Address>,
    pub listeners: Vec<Listener>,
    /// Random, and kept from peers: sequence numbers, cookies and hashes follow from it.
    pub secret: [u8; 16],
}

/// What one core makes its [`Stack`] from.
pub struct StackSeed {
    config: StackConfig,
    cores: usize,
    mesh: Option<Mesh>,
    cookies_until: Arc<AtomicU64>,
}

impl StackConfig {
    /// A seed for each core. Core `n` must have share `n` of the link's region.
    pub fn seeds(self, cores: usize) -> io::Result<Vec<StackSeed>> {
        self.check(cores).map_err(|mistake| io::Error::new(io::ErrorKind::InvalidInput, mistake))?;
        let cookies_until = Arc::default();
        let seed =
            |mesh| StackSeed { config: self.clone(), cores, mesh, cookies_until: Arc::clone(&cookies_until) };
        if cores == 1 {
            return Ok(vec![seed(None)]);
        }
        Ok(Mesh::between(cores, cores * MAX_CONNECTIONS)?.into_iter().map(Some).map(seed).collect())
    }

    /// Frames that each of `cores` stacks needs for itself, beside its link's.
    pub fn reserve(cores: usize) -> usize {
        let batches = if cores > 1 { 1 + (4 * cores).div_ceil(RECEIVE_BATCH) } else { 1 };
        REASSEMBLY_FRAMES + batches * RECEIVE_BATCH * MAX_RECEIVED_PARTS + mesh::frames_for_loans(cores)
    }
}

pub struct Stack<L> {
    framer: Framer<L>,
    addresses: Vec<Address>,
    listeners: Vec<Listener>,
    secret: Secret,
    table: Table,
    wheel: Wheel,
    neighbours: Neighbours,
    presence: Presence,
    mesh: Option<Mesh>,
    cores: usize,
    /// Connections that may have something new to send, or a new deadline.
    touched: Vec<ConnId>,
    /// Connections with more to send than one turn allows.
    backlog: VecDeque<ConnId>,
    /// Connections that wait to learn their next hop's link address.
    unresolved: Vec<ConnId>,
    half_open: usize,
    /// Until when an ACK may carry a SYN cookie that some core gave out.
    cookies_until: Arc<AtomicU64>,
    ports_tried: u64,
    reassembly: Reassembly,
    /// For resets and echo replies.
    replies: RateLimit,
    resolutions: RateLimit,
    counters: Counters,
    received: Vec<Part>,
    packet: Vec<Buf>,
}

impl<L: Link> Stack<L> {
    pub fn new(seed: StackSeed, link: L) -> Self {
        let secret = Secret::new(&seed.config.secret);
        Self {
            framer: Framer::new(link),
            addresses: seed.config.addresses,
            listeners: seed.config.listeners,
            table: Table::new(secret.hash("table")),
            secret,
            wheel: Wheel::new(),
            neighbours: Neighbours::default(),
            presence: Presence::new(),
            mesh: seed.mesh,
            cores: seed.cores,
            touched: Vec::new(),
            backlog: VecDeque::new(),
            unresolved: Vec::new(),
            half_open: 0,
            cookies_until: seed.cookies_until,
            ports_tried: 0,
            reassembly: Reassembly::new(),
            replies: RateLimit::new(20_000, 2_000),
            resolutions: RateLimit::new(20_000, 2_000),
            counters: Counters::default(),
            received: Vec::with_capacity(2 * RECEIVE_BATCH * MAX_RECEIVED_PARTS),
            packet: Vec::with_capacity(MAX_RECEIVED_PARTS),
        }
    }

    /// Connections held, in any state.
    pub fn connections(&self) -> usize {
        self.table.len()
    }

    #[inline]
    fn touch(&mut self, id: ConnId) {
        if !std::mem::replace(&mut self.table[id].touched, true) {
            self.touched.push(id);
        }
    }
}

impl<L: Link> Transport for Stack<L> {
    #[inline]
    fn pool(&self) -> &Pool {
        &self.framer.pool
    }

    fn reserve(&self) -> usize {
        self.framer.info.frames + StackConfig::reserve(self.cores)
    }

    #[inline]
    fn receive(&mut self, now: Nanos, events: &mut Vec<Event>) -> bool {
        let mut worked = self.receive_from_link(now, events);
        if self.mesh.is_some() {
            worked |= self.receive_from_cores(now, events);
        }
        if now >= self.wheel.deadline() {
            worked |= self.run_timers(now, events);
        }
        if now >= self.presence.due {
            self.repeat_announcement(now);
        }
        worked
    }

    #[inline]
    fn transmit(&mut self, now: Nanos, _: &mut Vec<Event>) -> bool {
        let sent = !(self.touched.is_empty() && self.backlog.is_empty()) && self.send_batch(now);
        let pending = self.framer.link.flush(now);
        if let Some(mesh) = &mut self.mesh {
            mesh.flush(&self.framer.pool);
        }
        sent || pending
    }

    #[inline]
    fn send_queue(&mut self, conn: ConnId) -> &mut SendQueue {
        self.touch(conn);
        self.table[conn].tcp.queue()
    }

    #[inline]
    fn read_layout(&self, conn: ConnId) -> ReadLayout {
        self.framer.read_layout(self.table[conn].tcp.mss())
    }

    fn endpoints(&self, conn: ConnId) -> (SocketAddr, SocketAddr) {
        let flow = self.table[conn].flow;
        (
            SocketAddr::new(self.address(flow).ip, flow.local_port),
            SocketAddr::new(flow.remote(), flow.remote_port),
        )
    }

    fn path(&self, conn: ConnId) -> Option<PathReading> {
        Some(self.table[conn].tcp.path_reading())
    }

    fn connect(&mut self, now: Nanos, remote: SocketAddr) -> io::Result<ConnId> {
        self.open_to(now, remote)
    }

    fn shutdown(&mut self, now: Nanos, conn: ConnId) {
        self.table[conn].tcp.shutdown(now + Self::LINGER);
        self.touch(conn);
    }

    fn abort(&mut self, conn: ConnId) {
        self.table[conn].tcp.abort(&mut self.reassembly);
        self.touch(conn);
    }

    fn release(&mut self, conn: ConnId) {
        self.abort(conn);
        self.table[conn].held = false;
    }

    fn move_address(&mut self, from: IpAddr, to: Option<Address>) {
        self.replace_address(from, to);
    }

    fn set_tap(&mut self, tap: Option<Box<crate::Tap>>) {
        self.framer.tap = tap;
    }

    fn change_entrances(&mut self, closed: &[SocketAddr], opened: &[Entrance]) {
        closed.iter().for_each(|&local| self.close_listener(local));
        for entrance in opened {
            if let &Entrance::Stack { address, port, service } = entrance {
                let address = self.take_address(address);
                self.listeners.push(Listener { address, port, service });
            }
        }
    }

    fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    fn receive_room(&self) -> usize {
        self.framer.link.depth() * (self.framer.info.mtu / self.framer.info.mtu.div_ceil(crate::FRAME_SIZE))
    }

    fn use_nic(&mut self, now: Nanos, nic: usize) {
        self.move_to_nic(now, nic);
    }

    fn deadline(&self) -> Option<Nanos> {
        let deadline = self
            .wheel
            .deadline()
            .min(self.presence.due)
            .min(self.framer.link.deadline().unwrap_or(Nanos::MAX));
        (deadline != Nanos::MAX).then_some(deadline)
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        let mut wakers = self.framer.link.wakers();
        wakers.extend(self.mesh.as_ref().map(Mesh::waker));
        wakers
    }

    fn doze(&mut self) -> bool {
        self.mesh.as_ref().is_none_or(Mesh::doze)
    }

    fn handovers(&self) -> u64 {
        self.counters.handovers
    }

    fn counters(&self) -> Counters {
        Counters {
            // Read first, so that it is never above the drops that it is a part of.
            ring_full: self.framer.link.ring_full(),
            packets_sent: self.framer.packets,
            packets_dropped: self.counters.packets_dropped + self.framer.link.dropped(),
            copied_bytes: self.counters.copied_bytes + self.framer.copied_bytes,
            ..self.counters
        }
    }
}
