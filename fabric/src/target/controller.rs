//! A controller's life: enabling, reset, shutdown, its timer and its end.

use std::collections::BTreeMap;

use shunt_nvme_spec::Status;
use shunt_nvme_spec::registers::{Cc, Csts};

use super::ana;
use super::events::{Event, Events};
use super::features::Features;
use super::logs::ErrorLog;
use super::reservations::Notifications;
use super::{Action, CloseReason, ControllerSummary, Notice, Origin, Outbox, QueueKey, Refusal};
use crate::Nqn;
use crate::io::View;
use crate::keys::DhchapKey;
use crate::limits::{IDLE_TIMEOUT, TRAFFIC_REPORT_LAG};

#[derive(Clone)]
pub struct Host {
    pub nqn: Nqn,
    pub id: [u8; 16],
    /// It has shown that it has a key of this name's.
    pub is_proven: bool,
}

struct IoQueue {
    key: QueueKey,
    /// Closed, or told to close, but not yet drained.
    is_closing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shutdown {
    None,
    Draining,
    Flushing(u64),
    /// The flush failed, so the shutdown never completes.
    Failed,
    Complete,
}

pub struct Controller {
    pub id: u16,
    pub host: Host,
    pub host_index: usize,
    /// None for discovery.
    pub subsystem: Option<usize>,
    pub subsystem_nqn: Nqn,
    pub origin: Origin,
    pub admin_queue: QueueKey,
    /// What each queue last authenticated with, by its id.
    pub keys: BTreeMap<u16, DhchapKey>,
    pub features: Features,
    pub events: Events,
    pub errors: ErrorLog,
    pub ana: ana::Log,
    pub notifications: Notifications,
    pub resets: u64,
    pub has_ended: bool,
    pub last_admin_command: u64,
    /// When a command last came on any queue.
    pub last_traffic: u64,
    view: View,
    cc: Cc,
    is_ready: bool,
    is_resetting: bool,
    shutdown: Shutdown,
    io_queues: BTreeMap<u16, IoQueue>,
}

impl Controller {
    pub fn new(id: u16, host_index: usize, attempt: &super::Attempt, now: u64) -> Self {
        Self {
            id,
            host: attempt.host.clone(),
            host_index,
            subsystem: attempt.subsystem,
            subsystem_nqn: attempt.subsystem_nqn.clone(),
            origin: attempt.origin,
            admin_queue: attempt.queue,
            keys: attempt.proof.iter().map(|proof| (0, proof.key.clone())).collect(),
            features: Features::new(attempt.command.keep_alive_ms.get(), attempt.subsystem.is_none()),
            events: Events::default(),
            errors: ErrorLog::default(),
            ana: ana::Log::default(),
            notifications: Notifications::default(),
            resets: 0,
            view: View::default(),
            has_ended: false,
            last_admin_command: now,
            last_traffic: now,
            cc: Cc(0),
            is_ready: false,
            is_resetting: false,
            shutdown: Shutdown::None,
            io_queues: BTreeMap::new(),
        }
    }

    /// Whether it takes admin commands and new I/O queues.
    pub fn is_running(&self) -> bool {
        self.is_ready && !self.is_resetting && self.shutdown == Shutdown::None && !self.has_ended
    }

    /// Whether the commands of this queue may still start.
    pub fn is_open(&self, qid: u16) -> bool {
        self.is_running() && (qid == 0 || self.io_queues.get(&qid).is_some_and(|queue| !queue.is_closing))
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn set_view(&mut self, view: View, outbox: &mut Outbox) {
        if view != self.view {
            for queue in self.io_queues.values().filter(|queue| !queue.is_closing) {
                outbox.push(Action::View { queue: queue.key, view: view.clone() });
            }
            self.view = view;
        }
    }

    pub fn is_discovery(&self) -> bool {
        self.subsystem.is_none()
    }

    /// Whether a command of a closed queue may still be at a backend.
    pub fn is_draining(&self) -> bool {
        self.io_queues.values().any(|queue| queue.is_closing)
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended && self.io_queues.is_empty()
    }

    /// Why a new queue cannot have this id yet.
    pub fn check_queue_id(&self, qid: u16) -> Result<(), Refusal> {
        match self.io_queues.get(&qid) {
            None => Ok(()),
            Some(queue) if queue.is_closing => Err(Refusal::StillDraining),
            Some(_) => Err(Refusal::QueueInUse),
        }
    }

    /// Those that are draining too.
    pub fn io_queues(&self) -> usize {
        self.io_queues.len()
    }

    pub fn open_io_queues(&self) -> usize {
        self.io_queues.values().filter(|queue| !queue.is_closing).count()
    }

    pub fn summary(&self) -> ControllerSummary<'_> {
        let io_queues = self.open_io_queues();
        ControllerSummary { id: self.id, host: &self.host.nqn, subsystem: self.subsystem, io_queues }
    }

    /// When the controller ends unless its host is heard from, and why.
    pub fn expiry(&self) -> Option<(u64, CloseReason)> {
        let keep_alive = u64::from(self.features.keep_alive_ms()) * 1_000_000;
        if self.has_ended {
            None
        } else if self.is_running() && keep_alive > 0 {
            let lag = if self.io_queues.is_empty() { 0 } else { TRAFFIC_REPORT_LAG };
            Some((self.last_traffic.saturating_add(keep_alive + lag), CloseReason::KeepAliveExpired))
        } else if self.is_running() && !self.is_discovery() {
            None
        } else {
            Some((self.last_admin_command.saturating_add(IDLE_TIMEOUT), CloseReason::Idle))
        }
    }

    pub fn cc(&self) -> Cc {
        self.cc
    }

    pub fn csts(&self) -> Csts {
        let shst = match self.shutdown {
            Shutdown::None => 0,
            Shutdown::Complete => Csts::SHST_COMPLETE,
            Shutdown::Draining | Shutdown::Flushing(_) | Shutdown::Failed => Csts::SHST_OCCURRING,
        };
        Csts(0).with_ready(self.is_ready).with_shst(shst).with_fatal(self.shutdown == Shutdown::Failed)
    }

    pub fn set_cc(&mut self, cc: Cc, outbox: &mut Outbox, now: u64) {
        let old = std::mem::replace(&mut self.cc, cc);
        if old.enabled() && !cc.enabled() {
            self.reset(outbox);
        }
        if !old.enabled() && cc.enabled() {
            self.shutdown = Shutdown::None;
        }
        if old.shn() == 0 && cc.shn() != 0 {
            self.shutdown = Shutdown::Draining;
            self.close_io_queues(CloseReason::Shutdown, outbox);
        }
        self.advance(outbox, now);
    }

    fn reset(&mut self, outbox: &mut Outbox) {
        self.is_resetting = true;
        self.shutdown = Shutdown::None;
        self.close_io_queues(CloseReason::Reset, outbox);
        self.features.reset();
        self.errors.clear();
        self.ana.restart_counts();
        self.notifications = Notifications::default();
        self.resets += 1;
        // The specification has these go unanswered, but the transport holds a tag for each.
        // Hosts do not post a request again after this status.
        for tag in std::mem::take(&mut self.events).into_requests() {
            outbox.fail(self.admin_queue, tag, Status::ABORTED_SQ_DELETION);
        }
    }

    /// Takes the steps that wait for every I/O queue to drain.
    fn advance(&mut self, outbox: &mut Outbox, now: u64) {
        if !self.io_queues.is_empty() {
            return;
        }
        if std::mem::take(&mut self.is_resetting) {
            self.is_ready = false;
        }
        if self.cc.enabled() && !self.is_ready {
            self.is_ready = true;
            self.last_traffic = now;
        }
        if self.shutdown == Shutdown::Draining {
            self.shutdown = match self.subsystem {
                Some(subsystem) => Shutdown::Flushing(outbox.flush(subsystem)),
                None => Shutdown::Complete,
            };
        }
    }

    pub fn flushed(&mut self, token: u64, status: Status, outbox: &mut Outbox) {
        if self.shutdown != Shutdown::Flushing(token) {
            return;
        }
        if status.is_success() {
            self.shutdown = Shutdown::Complete;
        } else {
            self.shutdown = Shutdown::Failed;
            outbox.push(Action::Notice(Notice::FlushFailed { controller: self.id, status }));
        }
    }

    pub fn end(&mut self, reason: CloseReason, outbox: &mut Outbox) {
        self.has_ended = true;
        self.close_io_queues(reason, outbox);
        // A host that has shut down goes on to close its admin queue.
        let is_orderly = reason == CloseReason::AdminQueueClosed && self.shutdown == Shutdown::Complete;
        outbox.push(Action::Notice(Notice::Ended {
            controller: self.id,
            host: self.host.nqn.clone(),
            subsystem: self.subsystem_nqn.clone(),
            reason: if is_orderly { CloseReason::Shutdown } else { reason },
        }));
    }

    pub fn add_io_queue(&mut self, qid: u16, attempt: &super::Attempt) {
        self.io_queues.insert(qid, IoQueue { key: attempt.queue, is_closing: false });
        self.keys.extend(attempt.proof.iter().map(|proof| (qid, proof.key.clone())));
    }

    pub fn io_queue_closed(&mut self, qid: u16) {
        self.io_queues.entry(qid).and_modify(|queue| queue.is_closing = true);
    }

    pub fn io_queue_drained(&mut self, qid: u16, outbox: &mut Outbox, now: u64) {
        self.io_queues.remove(&qid);
        self.keys.remove(&qid);
        self.advance(outbox, now);
    }

    fn close_io_queues(&mut self, reason: CloseReason, outbox: &mut Outbox) {
        for queue in self.io_queues.values_mut().filter(|queue| !queue.is_closing) {
            queue.is_closing = true;
            outbox.push(Action::CloseQueue { queue: queue.key, reason });
        }
    }

    /// A host that has yet to enable the controller will read everything afresh.
    pub fn raise(&mut self, event: Event, outbox: &mut Outbox) {
        if self.is_running() {
            self.events.raise(event);
            self.deliver_events(outbox);
        }
    }

    pub fn namespace_changed(&mut self, nsid: u32, outbox: &mut Outbox) {
        if self.is_running() {
            self.events.changed_namespaces.insert(nsid);
            self.raise(Event::NamespaceChanged, outbox);
        }
    }

    pub fn deliver_events(&mut self, outbox: &mut Outbox) {
        while let Some((tag, result)) = self.events.take_notice(self.features.enabled_events()) {
            outbox.complete(self.admin_queue, tag, Status::SUCCESS, result.into());
        }
    }
}
