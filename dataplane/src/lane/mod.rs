//! A lane is one transport on one core: its connections, its pool, and the commands that came through it.
//!
//! A [`Wire`] (`tcp` or `rdma`) brings commands and data. `io` takes a read or a write from there to the engine
//! and back, and knows neither. The other modules are for what leaves that short way.

mod admin;
mod budget;
mod connection;
mod door;
mod fused;
mod io;
mod life;
mod limited;
mod others;
mod peers;
mod postponed;
mod rdma;
mod survey;
mod task;
mod tcp;
mod trace;
mod view;
mod wire;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use shunt_fabric::Tag;
use shunt_fabric::target::QueueKey;
use shunt_netstack::{Buf, Nanos, Transport};
use shunt_nvme_spec::Status;

use self::budget::Budget;
use self::connection::{Connection, Connections, Role};
pub(crate) use self::door::{Door, DoorChange};
use self::task::{Stage, Task};
use self::wire::Wire;
use crate::engine::Engine;
use crate::idle::Demand;
use crate::limits::{Limits, Lines};
use crate::mail::Post;
use crate::messages::{ConnectionReading, LaneReading, Move, QueueHome, QueueOrder, Report};
use crate::rdma::Seat;
use crate::slab::Slab;

/// Frames that a lane's commands may hold. Its pool has these, and its transport's own.
pub(crate) const LANE_FRAMES: usize = 12_288;
/// Left free for packets that are being put together.
const SPARE_FRAMES: usize = 64;

/// What a core asks of a lane, whatever its transport.
pub(crate) trait Lane {
    /// Takes in a batch, and starts its commands. Returns whether there was any work.
    fn receive(&mut self, now: Nanos, engine: &mut Engine) -> bool;
    /// The engine has ended a task.
    fn finish(&mut self, engine: &mut Engine, task: u32, status: Status, data: Vec<Buf>);
    /// Sends a batch. Returns whether it did, or has, work that needs another step.
    fn transmit(&mut self, engine: &mut Engine) -> bool;
    fn obey(&mut self, now: Nanos, engine: &mut Engine, queue: QueueKey, order: QueueOrder);
    /// Resets the connections to an address that is no longer ours, and takes them at the new one.
    fn move_address(&mut self, now: Nanos, engine: &mut Engine, change: Move);
    /// Resets the connections whose door has gone.
    fn change_doors(&mut self, now: Nanos, engine: &mut Engine, change: &DoorChange);
    /// Refuses new connections, and closes each that there is once its answers have been sent.
    fn stop(&mut self, now: Nanos, engine: &mut Engine);
    fn set_tap(&mut self, tap: Option<Box<shunt_netstack::Tap>>);
    fn use_nic(&mut self, now: Nanos, nic: usize);
    fn read(&self) -> LaneReading;
    /// Appends its connections, until there are `limit` readings.
    fn survey(&mut self, readings: &mut Vec<ConnectionReading>, limit: usize);
    fn set_limits(&mut self, now: Nanos, limits: &Arc<Limits>);
    /// A namespace's drive is back or has been given up, so its commands need wait no more to be retried.
    fn hurry(&mut self, namespace: usize);
    fn demand(&self) -> Demand;
    /// Whether commands wait for frames.
    #[cfg(feature = "sim")]
    fn is_starved(&self) -> bool;
    fn deadline(&self) -> Option<Nanos>;
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;
    fn doze(&mut self) -> bool;
}

/// Makes a lane on its core's thread.
pub(crate) type LaneSeed = Box<dyn FnOnce(Berth) -> Box<dyn Lane> + Send>;

/// Where a lane will be.
pub(crate) struct Berth {
    pub core: usize,
    pub position: usize,
    pub reports: Post<Report>,
}

impl Berth {
    pub fn lane(self, transport: impl Transport + 'static, doors: Vec<Door>) -> Box<dyn Lane> {
        Box::new(Queues::new(tcp::Tcp::new(transport), doors, self))
    }

    pub fn rdma_lane(self, seat: Seat, doors: Vec<Door>) -> Box<dyn Lane> {
        Box::new(Queues::new(rdma::Rdma::new(seat), doors, self))
    }
}

/// The NVMe queues on one wire.
struct Queues<W: Wire> {
    wire: W,
    doors: Vec<Door>,
    /// With the serial of the last queue.
    home: QueueHome,
    reports: Post<Report>,
    now: Nanos,
    connections: Connections<W>,
    peers: peers::Peers,
    /// The connections that have yet to send a Connect that succeeds, by their time limits.
    unbound: BTreeSet<(Nanos, usize)>,
    tasks: Slab<Task>,
    budget: Budget,
    limits: Arc<Limits>,
    lines: Lines,
    postponed: postponed::Postponed,
    /// I/O commands that no limit has held.
    prompt_commands: u64,
    /// Connections with tasks that wait for frames, the one served longest ago first.
    starved: VecDeque<usize>,
    /// Scratch lists for serving them.
    served: VecDeque<usize>,
    fed: Vec<usize>,
    /// Connections whose admin commands wait, for their hosts to read or for their addresses' turn, and when to
    /// look at them again.
    throttled: Vec<usize>,
    next_retry: Nanos,
    next_sweep: Nanos,
    copied_bytes: u64,
    refused: u64,
    protocol_errors: u64,
    payload_bytes: u64,
    surveys: usize,
}

impl<W: Wire> Queues<W> {
    fn new(wire: W, doors: Vec<Door>, Berth { core, position: lane, reports }: Berth) -> Self {
        Self {
            budget: Budget::new(wire.pool().capacity() - wire.reserve() - SPARE_FRAMES, wire.receive_room()),
            wire,
            doors,
            home: QueueHome { core: core as u8, lane: lane as u8, connection: 0, serial: 0 },
            reports,
            now: 0,
            connections: Connections(Vec::new()),
            peers: Default::default(),
            unbound: BTreeSet::new(),
            tasks: Slab::default(),
            limits: Arc::default(),
            lines: Lines::default(),
            postponed: Default::default(),
            prompt_commands: 0,
            starved: VecDeque::new(),
            served: VecDeque::new(),
            fed: Vec::new(),
            throttled: Vec::new(),
            next_retry: Nanos::MAX,
            next_sweep: Nanos::MAX,
            copied_bytes: 0,
            refused: 0,
            protocol_errors: 0,
            payload_bytes: 0,
            surveys: 0,
        }
    }

    /// The transport has let go of some of a connection's frames.
    #[inline]
    fn on_sent(&mut self, index: usize, frames: usize) {
        if let Some(connection) = self.connections.find(index).filter(|found| !found.disconnected) {
            connection.frames_queued -= frames;
            connection.frames_to_read = connection.frames_to_read.saturating_sub(frames);
            self.budget.give_back(&mut connection.account, frames);
        }
    }

    /// Takes a command on any queue but a plain I/O queue, and returns whether it goes the usual way.
    #[cold]
    fn screen(&mut self, engine: &mut Engine, index: usize, tag: Tag) -> bool {
        let connection = self.connections.get(index);
        if connection.role != Role::Watched {
            self.on_admin_command(engine, index, tag);
            return false;
        }
        (connection.role, connection.heard) = (Role::Io, true);
        self.check_pairing(engine, index, tag);
        self.connections.get(index).role != Role::Closing
    }
}

impl<W: Wire> Lane for Queues<W> {
    fn receive(&mut self, now: Nanos, engine: &mut Engine) -> bool {
        self.now = now;
        let mut worked = W::receive(self, engine);
        if self.lines.next_turn().is_some_and(|turn| turn <= now) {
            self.release_limited(engine);
            worked = true;
        }
        if !self.starved.is_empty() && self.budget.changed {
            worked |= self.feed_starved(engine);
        }
        if now >= self.next_sweep {
            self.sweep(engine);
        }
        if now >= self.next_retry {
            self.retry_throttled();
        }
        if self.postponed.deadline().is_some_and(|due| due <= now) {
            worked |= self.answer_postponed(engine);
        }
        worked
    }

    fn finish(&mut self, engine: &mut Engine, task: u32, status: Status, data: Vec<Buf>) {
        self.on_engine_done(engine, task, status, data);
    }

    fn transmit(&mut self, engine: &mut Engine) -> bool {
        W::transmit(self, engine) || (self.budget.changed && !self.starved.is_empty())
    }

    fn obey(&mut self, now: Nanos, engine: &mut Engine, queue: QueueKey, order: QueueOrder) {
        self.now = now;
        let index = QueueHome::of(queue).connection.into();
        if self.connections.find(index).is_some_and(|found| found.key == queue && found.role != Role::Closing)
        {
            self.on_order(engine, index, order);
        }
    }

    fn move_address(&mut self, now: Nanos, engine: &mut Engine, Move { from, to }: Move) {
        self.now = now;
        self.wire.move_address(Move { from, to });
        if let Some(to) = to {
            let doors = self.doors.iter_mut().filter(|door| door.address.ip() == from);
            doors.for_each(|door| door.address.set_ip(to.ip));
        }
        let is_gone = to.is_none_or(|to| to.ip != from);
        for index in 0..self.connections.0.len() {
            if is_gone && self.connections.find(index).is_some_and(|found| found.origin.local.ip() == from) {
                self.disconnect(engine, index);
            }
        }
    }

    fn change_doors(&mut self, now: Nanos, engine: &mut Engine, change: &DoorChange) {
        self.now = now;
        self.doors.retain(|door| !change.closed.contains(door));
        self.doors.extend(&change.opened);
        self.disconnect_doorless(engine);
        self.wire.change_entrances(change);
    }

    fn stop(&mut self, now: Nanos, engine: &mut Engine) {
        self.now = now;
        self.wire.stop_listening();
        self.doors.clear();
        (0..self.connections.0.len()).for_each(|index| self.close(engine, index));
    }

    fn set_tap(&mut self, tap: Option<Box<shunt_netstack::Tap>>) {
        self.wire.set_tap(tap);
    }

    fn use_nic(&mut self, now: Nanos, nic: usize) {
        self.wire.use_nic(now, nic);
    }

    fn read(&self) -> LaneReading {
        let (mut transport, pool) = (self.wire.counters(), self.wire.pool());
        transport.copied_bytes += self.copied_bytes;
        transport.connections_refused += self.refused;
        LaneReading {
            transport,
            connections: self.peers.connections() as u64,
            frames: pool.capacity() as u64,
            frames_free: pool.available() as u64,
            protocol_errors: self.protocol_errors,
            payload_bytes: self.payload_bytes,
        }
    }

    fn survey(&mut self, readings: &mut Vec<ConnectionReading>, limit: usize) {
        self.list_connections(readings, limit);
    }

    fn set_limits(&mut self, now: Nanos, limits: &Arc<Limits>) {
        self.now = now;
        self.change_limits(Arc::clone(limits));
    }

    #[cfg(feature = "sim")]
    fn is_starved(&self) -> bool {
        let is_refused =
            |index: usize| self.connections.0[index].as_ref().map(|it| !self.budget.admits(&it.account));
        self.starved.iter().any(|&index| is_refused(index) == Some(true))
    }

    fn hurry(&mut self, namespace: usize) {
        self.postponed.hurry(namespace);
    }

    fn demand(&self) -> Demand {
        Demand { commands: self.prompt_commands, handovers: self.wire.handovers() }
    }

    fn deadline(&self) -> Option<Nanos> {
        let own = Some(self.next_sweep.min(self.next_retry)).filter(|&at| at != Nanos::MAX);
        self.wire
            .deadline()
            .into_iter()
            .chain(own)
            .chain(self.lines.next_turn())
            .chain(self.postponed.deadline())
            .min()
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.wire.wakers()
    }

    fn doze(&mut self) -> bool {
        self.wire.doze()
    }
}
