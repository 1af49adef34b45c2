//! How a controller is got, watched, lost, got back and shut down.

use std::mem;

use shunt_nvme_spec::opcode::nvm;

use super::{Initiator, Route};
use crate::host::io_queue::IoQueue;
use crate::host::{AdminQueue, Buffer, Error, Failure, MILLISECOND, Network, Stream};
use crate::limits::MIN_ADMIN_QUEUE_SIZE;
use crate::rdma::Request;

const FIRST_PAUSE: u64 = 100 * MILLISECOND;
const LONGEST_PAUSE: u64 = 5_000 * MILLISECOND;
/// A controller whose timer is fed by traffic may take two keep-alive timeouts to notice silence. The third
/// is for packets and commands that are under way.
const TIMEOUTS_TO_EXPIRE: u64 = 3;

pub(super) enum Phase {
    /// Before an attempt to connect.
    Resting {
        until: u64,
    },
    /// The admin queue is bringing the controller up.
    Starting,
    /// The I/O queues are connecting.
    Joining {
        deadline: u64,
    },
    Live,
    Stopping,
    Ended(Error),
}

/// From the loss of a live controller until the next is live.
pub(super) struct Outage {
    cause: Error,
    give_up_at: u64,
    pause: u64,
    /// Until then the old controller may still run a write of ours. A retry that completed sooner could be
    /// followed by a newer write, which the old one would then undo.
    hold_until: u64,
}

impl<B: Buffer> Initiator<B> {
    /// When [`tick`](Self::tick) next has work.
    #[inline]
    pub fn deadline(&self) -> Option<u64> {
        (self.due != u64::MAX).then_some(self.due)
    }

    #[inline]
    pub fn tick(&mut self, now: u64, net: &mut dyn Network) {
        if now >= self.due {
            match self.advance(now, net) {
                Ok(due) => self.due = due,
                Err(error) => self.lose(error, now, net),
            }
        }
    }

    /// A connection has ended.
    pub fn closed(&mut self, connection: usize, error: Error, now: u64, net: &mut dyn Network) {
        if matches!(self.routes.get(connection), Some(Some(_))) {
            // A target may hang up as soon as it has confirmed a shutdown.
            let is_done = self.admin.as_ref().is_some_and(|(_, admin)| admin.is_shut_down());
            let objection = self.admin.as_ref().and_then(|(_, admin)| admin.objection());
            let error =
                objection.or_else(|| self.queues.iter().find_map(IoQueue::objection)).unwrap_or(error);
            self.lose(if is_done { Error::ShutDown } else { error }, now, net);
        }
    }

    /// Takes no more commands, lets those that it has finish, and then shuts the controller down.
    pub fn shut_down(&mut self) {
        if !mem::replace(&mut self.draining, true) {
            self.due = 0;
        }
    }

    /// Resets every connection, for good.
    pub fn abandon(&mut self, now: u64, net: &mut dyn Network) {
        self.lose(Error::ShutDown, now, net);
    }

    /// Does what is due, and returns when there will next be something.
    #[cold]
    fn advance(&mut self, now: u64, net: &mut dyn Network) -> Result<u64, Error> {
        let is_drained = self.draining && self.requests.unfinished() == 0;
        if let Some(outage) = self.outage.as_ref().filter(|_| is_drained) {
            return Err(outage.cause.clone());
        }
        let due = match self.phase {
            Phase::Resting { until } if now < until => until,
            Phase::Resting { .. } => {
                let connection =
                    net.open(now, Request { qid: 0, size: MIN_ADMIN_QUEUE_SIZE, controller: 0 })?;
                let admin = AdminQueue::new(self.options.clone(), now, &mut Stream(net, connection));
                (self.admin, self.phase) = (Some((connection, admin)), Phase::Starting);
                self.route(connection, Route::Admin);
                u64::MAX
            }
            Phase::Starting => self.join(now, net)?,
            Phase::Joining { deadline } if !self.queues.iter().all(IoQueue::is_connected) => {
                if now >= deadline {
                    return Err(Error::TimedOut("connecting an I/O queue"));
                }
                deadline
            }
            Phase::Joining { .. } => match &self.outage {
                Some(outage) if now < outage.hold_until => outage.hold_until,
                _ => self.go_live(now),
            },
            Phase::Live if is_drained => {
                self.close_queues(net);
                self.admin.iter_mut().for_each(|(_, admin)| admin.shut_down());
                self.phase = Phase::Stopping;
                u64::MAX
            }
            Phase::Live => {
                let oldest = self.queues.iter().flat_map(IoQueue::sent).map(|(_, since)| since).min();
                let deadline = oldest.map_or(u64::MAX, |since| since + self.options.timeout());
                if now >= deadline {
                    return Err(Error::TimedOut("an I/O command"));
                }
                deadline
            }
            Phase::Stopping | Phase::Ended(_) => u64::MAX,
        };
        let Some((connection, admin)) = &mut self.admin else { return Ok(due) };
        if admin.is_shut_down() {
            return Err(Error::ShutDown);
        }
        admin.tick(now, &mut Stream(net, *connection))?;
        Ok(due.min(admin.deadline().unwrap_or(u64::MAX)))
    }

    /// Opens the I/O queues, if the controller has come up.
    fn join(&mut self, now: u64, net: &mut dyn Network) -> Result<u64, Error> {
        let (_, admin) = self.admin.as_ref().expect("it is starting");
        let Some((controller, namespace)) = admin.controller() else { return Ok(u64::MAX) };
        if self.lives > 0 && !self.namespace.is_still(namespace, controller.serial == self.controller.serial)
        {
            return Err(Error::NamespaceChanged);
        }
        (self.controller, self.namespace) = (controller.clone(), namespace.clone());
        // Another namespace may be the first by the next time.
        self.options.nsid = Some(namespace.nsid);
        for qid in 1..=self.controller.io_queues {
            let queue = IoQueue::open(qid, &self.options, &self.controller, now, net)?;
            self.route(queue.connection, Route::Io(self.queues.len()));
            self.queues.push(queue);
        }
        self.phase = Phase::Joining { deadline: now + self.options.timeout() };
        Ok(now)
    }

    fn go_live(&mut self, now: u64) -> u64 {
        (self.phase, self.outage) = (Phase::Live, None);
        self.lives += 1;
        for slot in mem::take(&mut self.parked) {
            if self.requests.may_send(slot) {
                let queue = self.requests.get(slot).queue;
                self.enqueue(queue.into(), slot);
            } else {
                self.requests.finish(slot, Err(Failure::Interrupted));
            }
        }
        now
    }

    fn route(&mut self, connection: usize, route: Route) {
        self.routes.resize(self.routes.len().max(connection + 1), None);
        self.routes[connection] = Some(route);
    }

    /// Parks their requests, and returns whether the target had any that may change data.
    fn close_queues(&mut self, net: &mut dyn Network) -> bool {
        let mut was_writing = false;
        self.ready.clear();
        for queue in self.queues.drain(..) {
            net.close(queue.connection);
            self.routes[queue.connection] = None;
            for (slot, _) in queue.sent() {
                let opcode = self.requests.get(slot).prepared.command.opcode;
                was_writing |= !matches!(opcode, nvm::READ | nvm::COMPARE | nvm::FLUSH);
                self.parked.push(slot);
            }
            self.parked.extend(queue.waiting);
        }
        was_writing
    }

    /// Gives the controller up, and either plans the next attempt or ends.
    #[cold]
    pub(super) fn lose(&mut self, error: Error, now: u64, net: &mut dyn Network) {
        if self.ending().is_some() {
            return;
        }
        if error.has_last_words() {
            net.last_words(now);
        }
        let was_writing = self.close_queues(net);
        if let Some((connection, _)) = self.admin.take() {
            net.close(connection);
            self.routes[connection] = None;
        }
        if self.is_live() {
            // Even a hang-up proves nothing: it may be a firewall's, and it ends only one connection.
            let expiry = TIMEOUTS_TO_EXPIRE * self.controller.keep_alive(self.options.keep_alive_ms);
            self.outage = Some(Outage {
                cause: error.clone(),
                give_up_at: now + u64::from(self.options.reconnect_ms) * MILLISECOND,
                pause: FIRST_PAUSE,
                hold_until: if was_writing { now + expiry } else { now },
            });
        }
        let is_wanted = !self.draining || self.requests.unfinished() > 0;
        if let Some(outage) = &mut self.outage
            && now < outage.give_up_at
            && is_wanted
            && !error.is_final()
        {
            let until = (now + outage.pause).min(outage.give_up_at);
            outage.pause = (2 * outage.pause).min(LONGEST_PAUSE);
            (self.phase, self.due) = (Phase::Resting { until }, until);
        } else {
            self.parked.drain(..).for_each(|slot| self.requests.finish(slot, Err(Failure::Interrupted)));
            (self.phase, self.due, self.outage) = (Phase::Ended(error), u64::MAX, None);
        }
    }
}
