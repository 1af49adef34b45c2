//! One core's commands on their way through the backends. It sees requests and buffers, and no transport.

mod barrier;
mod disk;
mod errand;
mod meter;
mod steps;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;

use shunt_fabric::target::QueueKey;
use shunt_netstack::{Buf, Nanos};
use shunt_nvme_spec::Status;

pub(crate) use barrier::Scope;
pub(crate) use meter::{Reading, histogram};
pub(crate) use tally::Tally;

use self::barrier::Barriers;
use self::disk::Disk;
pub(crate) use self::disk::{Backing, DiskSeed};
use self::errand::Errand;
pub(crate) use self::errand::{Chore, Plan, scratch_frames};
use self::meter::Meter;
use crate::backend::{Finished, Request, Shape, Started};
use crate::slab::Slab;

/// Who hears of the end of some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ticket {
    Lane {
        lane: u8,
        task: u32,
    },
    Control(u64),
    /// The work is one of several that end together.
    Group(u32),
    /// The work is a step of an errand.
    Step(u32),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum News {
    /// The commands older than the barrier have finished.
    Quiet { barrier: u64 },
    /// Raise this on every core, and grant it here once all are quiet.
    Claim { barrier: u64, scope: Scope },
    /// Lower it again, granted or not.
    Release { barrier: u64 },
    /// The backend has been dropped.
    Removed { handle: usize },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Issuer {
    pub queue: QueueKey,
    pub host: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub ticket: Ticket,
    /// None for the target itself.
    pub issuer: Option<Issuer>,
    /// Its handle.
    pub namespace: usize,
    pub request: Request,
}

pub(crate) struct Done {
    pub ticket: Ticket,
    pub status: Status,
    pub data: Vec<Buf>,
}

/// Work that has not ended.
#[derive(Default)]
struct Job {
    /// None if the entry is free.
    work: Option<Work>,
    /// Its data while it waits.
    data: Vec<Buf>,
    /// While it is held, the serial of the last barrier that was raised before it came. Otherwise 0.
    behind: u64,
}

#[derive(Default)]
struct Group {
    ticket: Option<Ticket>,
    left: usize,
    failure: Option<Status>,
}

#[derive(Default)]
pub(crate) struct Engine {
    /// By handle.
    disks: Vec<Disk>,
    /// Those to be removed.
    leaving: Vec<usize>,
    /// The disks that have jobs.
    active: Vec<usize>,
    jobs: Slab<Job>,
    groups: Slab<Group>,
    errands: Slab<Errand>,
    /// Those that can take their next step.
    ready: VecDeque<u32>,
    barriers: Barriers,
    news: VecDeque<News>,
    finished: Vec<Finished>,
    done: Vec<Done>,
    pub meter: Meter,
    pub tracer: Option<Box<crate::trace::Tracer>>,
    /// How long a drive that is away is waited for.
    pub grace: Nanos,
    /// Its core's index.
    pub core: usize,
}

impl Engine {
    pub fn new(core: usize, cores: usize) -> Self {
        Self { core, barriers: Barriers::new(core, cores), ..Self::default() }
    }

    #[inline]
    pub fn shape(&self, namespace: usize) -> Shape {
        self.disks[namespace].shape
    }

    /// Returns the status if the work has ended already. If not, `data` is taken until it does.
    #[inline]
    pub fn start(&mut self, now: Nanos, work: Work, data: &mut Vec<Buf>) -> Option<Status> {
        if !self.barriers.are_down() && self.hold_if_barred(work, data) {
            return None;
        }
        let index = self.jobs.take();
        let (volume, runner) = (self.disks[work.namespace].volume, self.runner(work.namespace));
        let disk = &mut self.disks[runner];
        let is_next = disk.waiting.is_empty();
        let started =
            if is_next { disk.start(volume, now, index, work.request, data) } else { Started::Busy };
        let job = &mut self.jobs[index];
        match started {
            Started::Done(status) => {
                self.jobs.give_back(index);
                return Some(status);
            }
            Started::InFlight => disk.in_flight += 1,
            Started::Busy => {
                job.data = mem::take(data);
                disk.waiting.push_back(index);
            }
        }
        job.work = Some(work);
        self.activate(runner);
        None
    }

    #[cold]
    fn hold_if_barred(&mut self, work: Work, data: &mut Vec<Buf>) -> bool {
        let behind = self.barriers.last_serial;
        let is_barred = self.barriers.hold(&work, behind);
        if is_barred {
            let index = self.jobs.take();
            self.jobs[index] = Job { work: Some(work), data: mem::take(data), behind };
            self.barriers.held_jobs.push(index);
        }
        is_barred
    }

    #[inline]
    fn activate(&mut self, namespace: usize) {
        if !mem::replace(&mut self.disks[namespace].active, true) {
            self.active.push(namespace);
        }
    }

    /// `ticket` hears once, from `poll`, when all the flushes have ended.
    pub fn flush_all(
        &mut self,
        now: Nanos,
        ticket: Ticket,
        issuer: Option<Issuer>,
        namespaces: impl Iterator<Item = usize>,
    ) {
        let group = self.groups.take();
        self.groups[group] = Group { ticket: Some(ticket), left: 1, failure: None };
        let ticket = Ticket::Group(group);
        for namespace in namespaces {
            self.groups[group].left += 1;
            let work = Work { ticket, issuer, namespace, request: Request::Flush };
            if let Some(status) = self.start(now, work, &mut Vec::new()) {
                self.announce(ticket, status, Vec::new());
            }
        }
        self.announce(ticket, Status::SUCCESS, Vec::new());
    }

    pub fn flush_subsystem(&mut self, now: Nanos, ticket: Ticket, subsystem: usize) {
        let handles = (0..self.disks.len()).filter(|&it| self.disks[it].subsystem == Some(subsystem));
        self.flush_all(now, ticket, None, Vec::from_iter(handles).into_iter());
    }

    #[inline]
    fn end(&mut self, index: u32, status: Status, data: Vec<Buf>) {
        let work = self.jobs[index].work.take().expect("a job ends once");
        self.jobs.give_back(index);
        self.announce(work.ticket, status, data);
    }

    #[inline]
    fn announce(&mut self, ticket: Ticket, status: Status, data: Vec<Buf>) {
        match ticket {
            Ticket::Lane { .. } => self.done.push(Done { ticket, status, data }),
            _ => self.announce_within(ticket, status, data),
        }
    }

    #[cold]
    fn announce_within(&mut self, ticket: Ticket, status: Status, data: Vec<Buf>) {
        let index = match ticket {
            Ticket::Group(index) => index,
            Ticket::Step(errand) => return self.end_step(errand, status, data),
            _ => return self.done.push(Done { ticket, status, data }),
        };
        let group = &mut self.groups[index];
        group.left -= 1;
        group.failure = group.failure.or((!status.is_success()).then_some(status));
        if let Some(ticket) = group.ticket.take_if(|_| group.left == 0) {
            self.done.push(Done { ticket, status: group.failure.unwrap_or(Status::SUCCESS), data });
            self.groups.give_back(index);
        }
    }

    /// Hands the devices what has been started, and swaps what has ended into `done`, which is empty.
    #[inline]
    pub fn poll(&mut self, now: Nanos, done: &mut Vec<Done>) {
        if self.has_steps() {
            self.advance_errands(now);
        }
        let mut position = 0;
        while let Some(&namespace) = self.active.get(position) {
            self.poll_disk(now, namespace);
            let disk = &mut self.disks[namespace];
            disk.active = disk.in_flight > 0 || !disk.waiting.is_empty();
            if disk.active {
                position += 1;
            } else {
                self.active.swap_remove(position);
            }
        }
        if !self.done.is_empty() {
            mem::swap(&mut self.done, done);
        }
    }

    fn poll_disk(&mut self, now: Nanos, namespace: usize) {
        while let Some(&index) = self.disks[namespace].waiting.front() {
            let job = &mut self.jobs[index];
            let work = job.work.as_ref().expect("a waiting job has work");
            let (volume, disk) = (self.disks[work.namespace].volume, &mut self.disks[namespace]);
            match disk.start(volume, now, index, work.request, &mut job.data) {
                Started::Busy => break,
                Started::InFlight => disk.in_flight += 1,
                Started::Done(status) => {
                    let data = mem::take(&mut job.data);
                    self.end(index, status, data);
                }
            }
            self.disks[namespace].waiting.pop_front();
        }
        let (disk, mut finished) = (&mut self.disks[namespace], mem::take(&mut self.finished));
        disk.backend.submit();
        disk.backend.poll(now, &mut finished);
        disk.in_flight -= finished.len();
        for Finished { token, status, data } in finished.drain(..) {
            self.end(token as u32, status, data);
        }
        self.finished = finished;
    }

    /// Whether `poll` has nothing to do until more work is started.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.done.is_empty() && !self.has_steps()
    }

    /// Ends the jobs of a queue that has closed, but for those that a backend has.
    pub fn cancel(&mut self, queue: QueueKey) {
        self.withdraw(|_, issuer| (issuer?.queue == queue).then_some(Status::ABORTED_SQ_DELETION));
    }

    /// Ends each job that no backend has with the status that `verdict` gives it, if it gives one. An errand
    /// ends after the steps that a backend has.
    pub fn withdraw(&mut self, verdict: impl Fn(Ticket, Option<Issuer>) -> Option<Status>) {
        self.withdraw_errands(&verdict);
        let mut withdrawn = Vec::new();
        let mut stays = |&index: &u32| {
            let Work { ticket, issuer, .. } = self.jobs[index].work.expect("a listed job has work");
            let status = match ticket {
                Ticket::Group(group) => {
                    verdict(self.groups[group].ticket.expect("a group outlives its jobs"), issuer)
                }
                Ticket::Step(errand) => self.errands[errand].fail_if_objected_to(),
                _ => verdict(ticket, issuer),
            };
            status.inspect(|&status| withdrawn.push((index, status))).is_none()
        };
        self.barriers.held_jobs.retain(&mut stays);
        for &namespace in &self.active {
            self.disks[namespace].waiting.retain(&mut stays);
        }
        for (index, status) in withdrawn {
            let job = &mut self.jobs[index];
            job.behind = 0;
            let data = mem::take(&mut job.data);
            self.end(index, status, data);
        }
    }

    /// The next thing that the control thread must hear of.
    #[inline]
    pub fn next_news(&mut self) -> Option<News> {
        if self.news.is_empty() && !(self.barriers.are_down() && self.leaving.is_empty()) {
            self.gather_news();
        }
        self.news.pop_front()
    }

    #[cold]
    fn gather_news(&mut self) {
        self.answer_barriers();
        self.drop_unused_backends();
    }

    /// Whether an errand can take a step at once.
    #[inline]
    pub fn has_steps(&self) -> bool {
        !self.ready.is_empty()
    }
}
