//! Runs a namespace's reservation commands, one at a time.
//!
//! A change first takes away the rights that it ends, and waits for the commands that had them. Then it is
//! saved. Only then does it grant new rights, so a failed save leaves nothing to undo on the media. It completes
//! once every core knows of those.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use shunt_nvme_spec::{Command, Status};

use super::command::{self, Work};
use super::rules::{News, Rule};
use super::state::{Reservation, Rights};
use crate::Tag;
use crate::capsule::require;
use crate::limits::{MAX_WAITING_RESERVATIONS, MAX_WAITING_RESERVATIONS_PER_HOST};
use crate::target::controller::Controller;
use crate::target::events::Event;
use crate::target::{Action, ControllerKey, Namespace, QueueKey, Request, Target};

type Uuid = [u8; 16];
pub type Ledgers = BTreeMap<Uuid, Ledger>;

#[derive(Default)]
pub struct Ledger {
    state: Reservation,
    pub persists: bool,
    running: Option<Running>,
    waiting: VecDeque<Job>,
}

struct Job {
    queue: QueueKey,
    tag: Tag,
    command: Command,
    work: Work,
    /// As in a [`Binding`](crate::target::Binding).
    host: usize,
    /// The controller's count of resets when the command came.
    resets: u64,
    /// The namespaces that it has yet to be done on, the current one last.
    nsids: Vec<u32>,
}

struct Running {
    job: Job,
    handle: usize,
    next: Reservation,
    persists: bool,
    news: News,
    stage: Stage,
    /// Of the action that the stage waits for.
    token: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Fencing,
    Saving,
    Granting,
}

impl Ledger {
    pub fn is_idle(&self) -> bool {
        self.running.is_none()
    }

    pub fn rights(&self, host_id: [u8; 16]) -> Rights {
        let now = self.state.rights(host_id);
        let next = self.running.as_ref().map_or(now, |running| running.next.rights(host_id));
        Rights { read: now.read && next.read, write: now.write && next.write }
    }
}

impl Target {
    pub(in crate::target) fn open_ledgers(&mut self) {
        for namespace in self.config.namespaces() {
            self.ledgers.entry(namespace.uuid).or_insert_with(|| Ledger {
                state: namespace.reservation.clone().unwrap_or_default(),
                persists: namespace.reservation.is_some(),
                ..Ledger::default()
            });
        }
    }

    pub(in crate::target) fn close_ledgers(&mut self) {
        let uuids: BTreeSet<_> = self.config.namespaces().map(|namespace| namespace.uuid).collect();
        self.ledgers.retain(|uuid, ledger| uuids.contains(uuid) || !ledger.is_idle());
    }

    pub(in crate::target) fn reservation_command(&mut self, key: ControllerKey, request: Request<'_>) {
        match Work::decode(request) {
            Ok(work) => self.reservation_work(key, request, work, vec![request.command.nsid.get()]),
            Err(status) => {
                self.io_failed(request.queue, request.command, status);
                self.outbox.fail(request.queue, request.tag, status);
            }
        }
    }

    /// Does `work` on each of the namespaces, and completes `request`.
    pub(in crate::target) fn reservation_work(
        &mut self,
        key: ControllerKey,
        request: Request<'_>,
        work: Work,
        nsids: Vec<u32>,
    ) {
        let (Request { queue, tag, command, .. }, controller) = (request, &self.controllers[&key]);
        let (host, resets) = (controller.host_index, controller.resets);
        let uuid = self.enqueue(Job { queue, tag, command: *command, work, host, resets, nsids });
        self.run_waiting(uuid.into_iter().collect());
    }

    /// Takes the answer to a drain or a save.
    pub(in crate::target) fn reservation_step(&mut self, token: u64, has_succeeded: bool) {
        let found = self.ledgers.iter_mut().find_map(|(&uuid, ledger)| {
            ledger.running.take_if(|running| running.token == token).map(|running| (uuid, running))
        });
        let Some((uuid, running)) = found else { return };
        let next = if has_succeeded {
            self.proceed(uuid, running)
        } else {
            self.refresh_views_of(uuid);
            self.answer(&running.job, Err(Status::INTERNAL_ERROR));
            None
        };
        self.run_waiting([uuid].into_iter().chain(next).collect());
    }

    /// The sender of a job, and its current namespace, as long as the one may use the other.
    fn parties(&self, job: &Job) -> Result<(&Controller, &Namespace), Status> {
        let sender = self.queues.get(&job.queue).map(|&(key, qid)| (&self.controllers[&key], qid));
        let sender =
            sender.filter(|(controller, qid)| controller.is_open(*qid) && controller.resets == job.resets);
        let (controller, _) = sender.ok_or(Status::ABORTED_SQ_DELETION)?;
        let subsystem = self.config.serving(controller).ok_or(Status::ABORTED_SQ_DELETION)?;
        Ok((controller, subsystem.reachable(job.nsids.last().copied().unwrap_or(0), controller)?))
    }

    /// Returns the namespace that it waits for, unless it has been refused.
    fn enqueue(&mut self, job: Job) -> Option<Uuid> {
        let admitted = self.parties(&job).and_then(|(_, namespace)| {
            let waiting = &self.ledgers[&namespace.uuid].waiting;
            let has_room = waiting.len() < MAX_WAITING_RESERVATIONS
                && waiting.iter().filter(|it| it.host == job.host).count()
                    < MAX_WAITING_RESERVATIONS_PER_HOST;
            if has_room { Ok(namespace.uuid) } else { Err(Status::NAMESPACE_NOT_READY) }
        });
        match admitted {
            Ok(uuid) => self.ledger(uuid).waiting.push_back(job),
            Err(status) => self.answer(&job, Err(status)),
        }
        admitted.ok()
    }

    fn run_waiting(&mut self, mut uuids: Vec<Uuid>) {
        while let Some(uuid) = uuids.pop() {
            while self.ledger(uuid).is_idle()
                && let Some(job) = self.ledger(uuid).waiting.pop_front()
            {
                uuids.extend(self.start(uuid, job));
            }
        }
    }

    /// This and the steps after it return the namespace that the job has moved on to, if any.
    fn start(&mut self, uuid: Uuid, job: Job) -> Option<Uuid> {
        let planned = self.parties(&job).and_then(|(controller, namespace)| {
            require(namespace.uuid == uuid, Status::INVALID_NAMESPACE)?;
            let state = &self.ledgers[&uuid].state;
            let is_feature = matches!(job.work, Work::Change { rule: None, .. });
            require(is_feature || controller.host.id != [0; 16], Status::HOST_ID_NOT_INITIALIZED)?;
            let Work::Change { rule: Some(rule), .. } = job.work else {
                return Ok((namespace.handle, (state.clone(), News::new())));
            };
            Ok((namespace.handle, state.after(controller.host.id, rule)?))
        });
        let (handle, (next, news)) = planned.inspect_err(|&status| self.answer(&job, Err(status))).ok()?;
        let ledger = &self.ledgers[&uuid];
        let (rule, persists) = match job.work {
            Work::Change { rule, persists } => (rule, persists.unwrap_or(ledger.persists)),
            Work::Report { len } => {
                let mut report = command::report(&next, ledger.persists, |id| self.controller_of(uuid, id));
                report.resize(len as usize, 0);
                self.answer(&job, Ok(report));
                return None;
            }
        };
        if next == ledger.state && persists == ledger.persists {
            return self.conclude(job);
        }
        // Even if no view changes: a host that has gone may have left commands at the backend.
        let fences = matches!(rule, Some(Rule::Preempt { .. })) || next.kind.is_some();
        let mut running = Running { job, handle, next, persists, news, stage: Stage::Fencing, token: 0 };
        if !fences {
            return self.proceed(uuid, running);
        }
        let token = self.outbox.token();
        running.token = token;
        self.ledger(uuid).running = Some(running);
        self.refresh_views_of(uuid);
        self.outbox.push(Action::Drain { token, handle });
        None
    }

    /// Goes on from a stage that has ended.
    fn proceed(&mut self, uuid: Uuid, mut running: Running) -> Option<Uuid> {
        if running.stage == Stage::Granting {
            self.notify(uuid, &running.news);
            return self.conclude(running.job);
        }
        if running.stage == Stage::Fencing && (running.persists || self.ledger(uuid).persists) {
            (running.stage, running.token) = (Stage::Saving, self.outbox.token());
            let state = running.persists.then(|| running.next.clone());
            self.outbox.push(Action::Persist { token: running.token, uuid, state });
        } else {
            let ledger = self.ledger(uuid);
            (ledger.state, ledger.persists) = (running.next.clone(), running.persists);
            running.stage = Stage::Granting;
            if !self.refresh_views_of(uuid) {
                return self.proceed(uuid, running);
            }
            let handle = self.config.find(uuid).map_or(running.handle, |(_, namespace)| namespace.handle);
            running.token = self.outbox.drain(handle);
        }
        self.ledger(uuid).running = Some(running);
        None
    }

    fn conclude(&mut self, mut job: Job) -> Option<Uuid> {
        job.nsids.pop();
        if !job.nsids.is_empty() {
            return self.enqueue(job);
        }
        self.answer(&job, Ok(Vec::new()));
        None
    }

    fn answer(&mut self, job: &Job, outcome: Result<Vec<u8>, Status>) {
        let Job { queue, tag, .. } = *job;
        match outcome {
            Ok(data) => self.outbox.succeed(queue, tag, data),
            Err(status) => {
                self.io_failed(queue, &job.command, status);
                self.outbox.fail(queue, tag, status);
            }
        }
    }

    fn notify(&mut self, uuid: Uuid, news: &News) {
        let Some((subsystem, namespace)) = self.config.find(uuid) else { return };
        for controller in self.controllers.values_mut().filter(|it| it.subsystem == Some(subsystem.number)) {
            if let Some(&(_, kind)) = news.iter().find(|(host_id, _)| *host_id == controller.host.id)
                && controller.is_running()
                && namespace.is_visible_to(&controller.host.nqn)
                && controller.notifications.add(namespace.nsid, kind)
            {
                controller.raise(Event::Reservation, &mut self.outbox);
            }
        }
    }

    fn controller_of(&self, uuid: Uuid, host_id: [u8; 16]) -> Option<u16> {
        let subsystem = Some(self.config.find(uuid)?.0.number);
        let mut controllers = self.controllers.values();
        controllers
            .find(|it| it.subsystem == subsystem && it.host.id == host_id && !it.has_ended)
            .map(|it| it.id)
    }

    fn ledger(&mut self, uuid: Uuid) -> &mut Ledger {
        self.ledgers.get_mut(&uuid).expect("a ledger outlives its commands")
    }
}
