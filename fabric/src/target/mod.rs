//! The control plane: subsystems, controllers and discovery, for every transport.
//!
//! One [`Target`] takes each command that is not on a bound I/O queue, and answers with [`Action`]s. Report
//! every queue that has sent it a command to [`Target::queue_closed`] when it closes, whoever closed it, and
//! to [`Target::queue_drained`] once none of its commands is at a backend. Resets, shutdowns and a host's
//! reconnection wait for the latter, so that a late write never lands after the host's retry. Cryptography comes
//! out of [`Target::poll_job`], to be done elsewhere.
//!
//! | Job | Modules |
//! |---|---|
//! | What goes in and out | `messages`, `outbox` |
//! | What is served | `config`, `validation`, `changes` |
//! | Who is let in | `connect`, `refusal`, `controller_ids`, `hosts` |
//! | Proof of who it is | `authentication`, `candidates`, `crowd`, `channels`, `rotation` |
//! | A controller's life | `controller`, `properties`, `events` |
//! | Admin commands | `admin`, `identify`, `features`, `logs`, `health`, `discovery` |
//! | What an I/O queue may do | `views`, `ana`, `reservations` |

mod admin;
mod ana;
mod authentication;
mod candidates;
mod changes;
mod channels;
mod config;
mod connect;
mod controller;
mod controller_ids;
mod crowd;
mod discovery;
mod events;
mod features;
mod health;
mod hosts;
mod identify;
mod logs;
mod messages;
mod outbox;
mod properties;
mod refusal;
mod reservations;
mod rotation;
mod validation;
mod views;

use std::collections::{BTreeMap, VecDeque};

use shunt_nvme_spec::opcode::nvm;
use shunt_nvme_spec::{Command, Status};

pub use authentication::{Job, Outcome, Ticket};
pub use config::{Ana, Config, Namespace, Port, Referral, Subsystem, WriteUnits};
pub use crowd::Crowd;
pub use messages::{
    Action, Binding, CloseReason, ControllerSummary, Notice, Origin, QueueKey, Request, Usage,
};
pub use refusal::Refusal;
pub use reservations::{Registrant, Reservation};
pub use shunt_nvme_spec::ana::State as AnaState;
pub use shunt_nvme_spec::reservation::Type as ReservationType;
pub use validation::ConfigError;

use connect::Attempt;
use controller::Controller;
use outbox::Outbox;

/// A controller's id and its subsystem. Subsystems with ranges of their own may use the same ids.
type ControllerKey = (u16, Option<usize>);

pub struct Target {
    config: Config,
    /// Of the subsystems in `config`.
    positions: BTreeMap<crate::Nqn, usize>,
    directory: discovery::Directory,
    meters: health::Meters,
    ledgers: reservations::Ledgers,
    /// A controller that has ended stays, and keeps its id, until its queues have drained.
    controllers: BTreeMap<ControllerKey, Controller>,
    hosts: hosts::Hosts,
    channels: channels::Channels,
    /// The controller and queue id of each admin queue that is open, and each I/O queue not yet drained.
    queues: BTreeMap<QueueKey, (ControllerKey, u16)>,
    /// Connects that wait for older queues or for a change, oldest first.
    held: Vec<Attempt>,
    candidates: candidates::Candidates,
    exchanges: authentication::Exchanges,
    jobs: VecDeque<Job>,
    /// Those that have not finished, oldest first.
    changes: VecDeque<changes::Change>,
    transitions: Vec<ana::Transition>,
    next_id: u16,
    /// The last time that the caller gave.
    now: u64,
    outbox: Outbox,
}

impl Target {
    pub fn new(mut config: Config) -> Result<Self, ConfigError> {
        config.check()?;
        config.sort();
        let mut target = Self {
            positions: config.positions(),
            directory: Default::default(),
            meters: Default::default(),
            ledgers: BTreeMap::new(),
            controllers: BTreeMap::new(),
            hosts: Default::default(),
            channels: channels::Channels::new(&config),
            queues: BTreeMap::new(),
            held: Vec::new(),
            candidates: Default::default(),
            exchanges: BTreeMap::new(),
            jobs: VecDeque::new(),
            changes: VecDeque::new(),
            transitions: Vec::new(),
            next_id: controller_ids::wrap_into(
                &controller_ids::ALL,
                config.first_controller_id.max(1).into(),
            ),
            now: 0,
            outbox: Outbox::default(),
            config,
        };
        target.open_ledgers();
        Ok(target)
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.pop()
    }

    pub fn command(&mut self, request: Request<'_>, now: u64) {
        self.now = now;
        self.heard_from(request.queue, now);
        match self.queues.get(&request.queue) {
            None if self.candidates.get(request.queue).is_some() => self.candidate_command(request),
            None => self.unbound_command(request, now),
            Some(&(key, qid)) if request.command.is_authentication() => {
                self.reauthenticate(key, qid, request)
            }
            Some(&(key, 0)) => self.admin_command(key, request, now),
            Some(&(key, _)) if nvm::RESERVATIONS.contains(&request.command.opcode) => {
                self.reservation_command(key, request);
            }
            // It was sent before the queue's Connect had completed.
            Some(_) => self.outbox.fail(request.queue, request.tag, Status::COMMAND_SEQUENCE_ERROR),
        }
    }

    /// The queue takes no more commands, and wants no more completions. An unknown queue is ignored.
    pub fn queue_closed(&mut self, queue: QueueKey, now: u64) {
        self.now = now;
        self.held.retain(|attempt| attempt.queue != queue);
        self.forget_exchange(queue, crate::auth::Failure::Abandoned);
        match self.queues.get(&queue) {
            Some(&(key, 0)) => {
                self.end(key, CloseReason::AdminQueueClosed);
                self.settle();
            }
            Some(&(key, qid)) => controller(&mut self.controllers, key).io_queue_closed(qid),
            None => {}
        }
    }

    /// The queue has closed, and none of its commands is at a backend. An unknown queue is ignored.
    pub fn queue_drained(&mut self, queue: QueueKey, now: u64) {
        self.queue_closed(queue, now);
        self.channels.forget(queue);
        if let Some((key, qid)) = self.queues.remove(&queue) {
            let controller = controller(&mut self.controllers, key);
            controller.io_queue_drained(qid, &mut self.outbox, now);
            self.remove_if_finished(key);
            self.settle();
        }
    }

    /// Answers an [`Action::Flush`].
    pub fn flushed(&mut self, token: u64, status: Status) {
        for controller in self.controllers.values_mut() {
            controller.flushed(token, status, &mut self.outbox);
        }
        self.outbox.flushed(token);
        self.settle();
    }

    /// Answers an [`Action::Drain`].
    pub fn drained(&mut self, token: u64) {
        self.change_drained(token);
        self.reservation_step(token, true);
        self.settle();
    }

    /// Answers an [`Action::Persist`]. After a failure, what was saved before must still stand.
    pub fn persisted(&mut self, token: u64, is_saved: bool) {
        self.reservation_step(token, is_saved);
        self.settle();
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn deadline(&self) -> Option<u64> {
        let timers = self.controllers.values().filter_map(|controller| Some(controller.expiry()?.0));
        let transitions = self.transitions.iter().map(|transition| transition.until);
        timers.chain(transitions).chain(self.held.first().map(|attempt| attempt.held_until)).min()
    }

    pub fn tick(&mut self, now: u64) {
        self.now = now;
        let expired = self.controllers.iter().filter_map(|(&key, controller)| {
            let (at, reason) = controller.expiry()?;
            (at <= now).then_some((key, reason))
        });
        for (key, reason) in expired.collect::<Vec<_>>() {
            self.disconnect(key, reason);
        }
        self.end_transitions(|transition| transition.until <= now);
        self.settle();
    }

    /// Enters a failed I/O command into its controller's error log. The target enters those that it fails.
    pub fn io_failed(&mut self, queue: QueueKey, command: &Command, status: Status) {
        if let Some(&(key, qid)) = self.queues.get(&queue) {
            controller(&mut self.controllers, key).errors.record(qid, command, status);
        }
    }

    /// An I/O queue has had a command since it was last reported.
    pub fn heard_from(&mut self, queue: QueueKey, now: u64) {
        if let Some(&(key, _)) = self.queues.get(&queue) {
            controller(&mut self.controllers, key).last_traffic = now;
        }
    }

    /// The controllers that have not ended, by id.
    pub fn controllers(&self) -> impl Iterator<Item = ControllerSummary<'_>> {
        self.controllers.values().filter(|controller| !controller.has_ended).map(Controller::summary)
    }

    /// The host whose queue was bound so.
    pub fn host_of(&self, binding: &Binding) -> Option<&crate::Nqn> {
        Some(&self.controllers.get(&(binding.controller, binding.subsystem))?.host.nqn)
    }

    fn disconnect(&mut self, key: ControllerKey, reason: CloseReason) {
        let queue = self.controllers[&key].admin_queue;
        self.end(key, reason);
        self.outbox.push(Action::CloseQueue { queue, reason });
    }

    fn end(&mut self, key: ControllerKey, reason: CloseReason) {
        let controller = controller(&mut self.controllers, key);
        self.queues.remove(&controller.admin_queue);
        controller.end(reason, &mut self.outbox);
        self.remove_if_finished(key);
    }

    fn remove_if_finished(&mut self, key: ControllerKey) {
        if self.controllers[&key].is_finished()
            && let Some(controller) = self.controllers.remove(&key)
        {
            self.hosts.remove(&controller.host, controller.origin.peer, key);
        }
    }
}

fn controller(controllers: &mut BTreeMap<ControllerKey, Controller>, key: ControllerKey) -> &mut Controller {
    controllers.get_mut(&key).expect("a controller outlives its queues")
}

/// An ASCII field, padded with spaces.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(b' '))
}
