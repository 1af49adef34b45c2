//! A connection's beginning and end.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;

use shunt_fabric::io::Op;
use shunt_fabric::limits::{MAX_TAGS, TRAFFIC_REPORT_LAG};
use shunt_fabric::target::Origin;
use shunt_netstack::{Nanos, SECOND};

use super::budget::Account;
use super::wire::Wire;
use super::{Connection, Door, Queues, Role, Stage};
use crate::engine::Engine;
use crate::messages::{Offence, QueueHome, Report};

const CONNECT_TIMEOUT: Nanos = 30 * SECOND;
/// For data that a host has announced, has been asked for, or has been offered. Hosts give up on a command sooner.
const DATA_TIMEOUT: Nanos = 60 * SECOND;
const SWEEP_INTERVAL: Nanos = TRAFFIC_REPORT_LAG / 2;

fn changes_blocks(op: Op) -> bool {
    match op {
        Op::Write { .. } | Op::FusedWrite { .. } | Op::Copy { .. } => true,
        Op::WriteZeroes { .. } | Op::Deallocate { .. } => true,
        Op::Read { .. } | Op::Compare { .. } | Op::FusedCompare { .. } | Op::Verify { .. } => false,
        Op::Flush | Op::FlushAll | Op::Nothing | Op::Forward => false,
    }
}

impl<W: Wire> Queues<W> {
    /// The door of a new connection, unless that is to be turned away.
    #[cold]
    pub(super) fn door_for(
        &mut self,
        engine: &mut Engine,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> Option<Door> {
        let door = *self.doors.iter().find(|door| door.takes(local))?;
        let crowded = !self.peers.has_room_for(peer.ip());
        if crowded || self.reports.is_overwhelmed() {
            self.refused += 1;
            self.complain(peer, if crowded { Offence::TooManyConnections } else { Offence::Overload });
            return None;
        }
        if let Some(&(_, oldest)) = self.unbound.first().filter(|_| self.unbound.len() >= W::MAX_UNBOUND) {
            self.refused += 1;
            self.expel(engine, oldest, Offence::Crowded);
            self.disconnect(engine, oldest);
        }
        Some(door)
    }

    #[cold]
    pub(super) fn add_connection(
        &mut self,
        index: usize,
        Door { port, discovery_only, .. }: Door,
        (local, peer): (SocketAddr, SocketAddr),
        protocol: W::Protocol,
    ) {
        let origin = Origin { port, local, peer: peer.ip(), discovery_only, transport: W::TRANSPORT.into() };
        let (until, account) = (self.now + CONNECT_TIMEOUT, Account::at(self.peers.add(peer.ip())));
        self.unbound.insert((until, index));
        self.home.serial = self.home.serial.wrapping_add(1);
        self.next_sweep = self.next_sweep.min(self.now + SWEEP_INTERVAL);
        let slots = &mut self.connections.0;
        slots.resize_with(slots.len().max(index + 1), || None);
        slots[index] = Some(Box::new(Connection {
            key: QueueHome { connection: index as u16, ..self.home }.key(),
            role: Role::Unbound { until },
            protocol,
            view: Default::default(),
            heard: false,
            first_half: None,
            account,
            standing: Default::default(),
            frames_queued: 0,
            frames_to_read: 0,
            read_by: 0,
            running: 0,
            waiting: VecDeque::new(),
            task_of_tag: [0; MAX_TAGS],
            origin,
            peer,
            traced: Default::default(),
            admin: Default::default(),
            disconnected: false,
            binding: None,
            traffic: Default::default(),
            path: None,
        }));
    }

    fn complain(&self, peer: SocketAddr, offence: Offence) {
        self.reports.offer(Report::Dropped { peer, offence });
    }

    #[cold]
    pub(super) fn expel(&mut self, engine: &mut Engine, index: usize, offence: Offence) {
        self.protocol_errors += u64::from(match offence {
            Offence::Record(error) => error.is_fault(),
            _ => matches!(offence, Offence::Protocol(_) | Offence::Rdma(_) | Offence::LongHandshake),
        });
        let peer = self.connections.get(index).peer;
        self.complain(peer, offence);
        self.close(engine, index);
    }

    /// Drops the commands that no backend has, and ends the stream after what has been written to it.
    #[cold]
    pub(super) fn close(&mut self, engine: &mut Engine, index: usize) {
        let Some(connection) = self.connections.find(index).filter(|found| found.role != Role::Closing)
        else {
            return;
        };
        if let Role::Unbound { until } = std::mem::replace(&mut connection.role, Role::Closing) {
            self.unbound.remove(&(until, index));
        }
        if !connection.waiting.is_empty() {
            connection.waiting.clear();
            self.starved.retain(|&starved| starved != index);
        }
        self.postponed.forget(index);
        self.throttled.retain(|&throttled| throttled != index);
        self.wire.shutdown(self.now, &mut connection.protocol);
        if connection.running > 0 {
            engine.cancel(connection.key);
        }
        if connection.admin.reported {
            self.peers.charge(self.now, connection.peer.ip());
            let report = if connection.running > 0 { Report::Closed } else { Report::Drained };
            self.reports.send(report(connection.key));
        }
        let (host, mut handles) = (connection.account.host, BTreeSet::new());
        for id in self.tasks_of(index) {
            match &self.tasks[id] {
                task if task.stage != Stage::Running => self.free_task(id),
                task if task.op.is_some_and(changes_blocks) => _ = handles.insert(task.namespace),
                _ => {}
            }
        }
        handles.into_iter().for_each(|handle| self.reports.send(Report::Orphans { host, handle }));
        self.prune_lines(index);
    }

    /// The transport has ended the connection, and emptied its send queue.
    #[cold]
    pub(super) fn disconnect(&mut self, engine: &mut Engine, index: usize) {
        self.close(engine, index);
        let Some(connection) = self.connections.find(index) else { return };
        // Answers may have been queued between the transport's event and our hearing of it.
        if !self.wire.abort(&mut connection.protocol) {
            return;
        }
        connection.disconnected = true;
        self.budget.give_back(&mut connection.account, std::mem::take(&mut connection.frames_queued));
        if connection.running == 0 {
            self.remove(index);
        }
    }

    /// Ports may share a discovery door, whose connections stay for as long as any of them does.
    pub(super) fn disconnect_doorless(&mut self, engine: &mut Engine) {
        for index in 0..self.connections.0.len() {
            let Some(connection) = self.connections.find(index) else { continue };
            let (origin, tls) = (connection.origin, self.wire.is_secured(&connection.protocol));
            let mut doors = self.doors.iter().filter(|door| door.takes(origin.local) && door.tls == tls);
            if !doors.any(|door| origin.discovery_only || door.port == origin.port) {
                self.disconnect(engine, index);
            }
        }
    }

    /// A task of a closing connection has come back from the engine.
    #[cold]
    pub(super) fn on_closing_progress(&mut self, index: usize) {
        let connection = self.connections.get(index);
        if connection.running == 0 {
            self.reports.send(Report::Drained(connection.key));
            if connection.disconnected {
                self.remove(index);
            }
        }
    }

    fn remove(&mut self, index: usize) {
        let connection = self.connections.0[index].take().expect("it is removed once");
        self.wire.release(connection.protocol);
        self.peers.remove(connection.peer.ip());
        debug_assert!(self.peers.connections() > 0 || self.budget.is_unused());
    }

    /// Feeds the keep-alive timers of the queues that have had commands.
    fn report_traffic(&mut self) {
        let mut heard = Vec::new();
        for connection in self.connections.0.iter_mut().flatten() {
            heard.extend(std::mem::take(&mut connection.heard).then_some(connection.key));
            if connection.role == Role::Io {
                connection.role = Role::Watched;
            }
        }
        if !heard.is_empty() {
            self.reports.send(Report::Heard(heard));
        }
    }

    /// Ends the connections whose hosts keep us waiting, and frees the heap that a backlog needed.
    #[cold]
    pub(super) fn sweep(&mut self, engine: &mut Engine) {
        self.report_traffic();
        self.expire_first_halves(engine);
        self.peers.forget_old_debts(self.now);
        self.wire.sweep();
        let (mut late, is_last) = (Vec::new(), self.peers.connections() == 0);
        for task in self.tasks.iter_mut() {
            match task.stage {
                Stage::Free if is_last || self.now - task.arrived > SWEEP_INTERVAL => {
                    task.buffer = Vec::new()
                }
                Stage::Gathering | Stage::Buffering if self.now - task.asked > DATA_TIMEOUT => {
                    late.push((task.connection, Offence::NoData));
                }
                _ => {}
            }
        }
        let overdue = self.unbound.iter().take_while(|&&(until, _)| self.now >= until);
        late.extend(overdue.map(|&(_, index)| (index, Offence::NoConnect)));
        for connection in self.connections.0.iter_mut().flatten() {
            if connection.frames_to_read == 0 {
                (connection.frames_to_read, connection.read_by) =
                    (connection.frames_queued, self.now + DATA_TIMEOUT);
            } else if self.now >= connection.read_by {
                late.push((QueueHome::of(connection.key).connection.into(), Offence::SlowReading));
            }
        }
        for (index, offence) in late {
            if self.connections.get(index).role != Role::Closing {
                self.expel(engine, index, offence);
            }
        }
        self.next_sweep = if is_last { Nanos::MAX } else { self.now + SWEEP_INTERVAL };
    }
}
