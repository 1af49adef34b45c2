//! A read or a write: it gets its frames, then its data, runs, and is answered.

use shunt_fabric::io::{self, Op};
use shunt_fabric::{Tag, Transfer};
use shunt_netstack::{Buf, ReadLayout};
use shunt_nvme_spec::Status;

use super::budget::Budget;
use super::wire::{Protocol, Wire};
use super::{Connection, Queues, Role, Stage, Task};
use crate::backend::{Request, Shape, TRY_LATER};
use crate::engine::{Engine, Issuer, Ticket, Work};
use crate::frames::{Gather, lay_out};
use crate::messages::{Offence, Report};
use crate::slab::Slab;

impl<W: Wire> Connection<W> {
    /// Whether the budget lets the task start that has waited longest.
    fn may_start_next(&self, budget: &Budget, tasks: &Slab<Task>) -> bool {
        budget.admits(&self.account) && (!self.next_is_solicited(tasks) || budget.may_solicit(&self.account))
    }

    fn next_is_solicited(&self, tasks: &Slab<Task>) -> bool {
        self.waiting.front().is_some_and(|&id| tasks[id].is_solicited)
    }
}

impl<W: Wire> Queues<W> {
    #[inline]
    pub(super) fn on_io_command(&mut self, engine: &mut Engine, index: usize, tag: Tag) {
        let connection = self.connections.get(index);
        let is_limited = connection.standing.is_limited;
        self.prompt_commands += u64::from(!is_limited);
        let (command, transfer) = (connection.protocol.command(tag), connection.protocol.transfer(tag));
        let Some(access) = connection.view.get(command.nsid.get()) else {
            return self.on_other_command(engine, index, tag);
        };
        let Some(op) = io::decode_read_or_write(command, transfer, access) else {
            return self.on_other_command(engine, index, tag);
        };
        let namespace = access.handle;
        let is_solicited = matches!(transfer, Transfer::FromHost(_));
        let may_start = self.budget.admits(&connection.account)
            && (!is_solicited || self.budget.may_solicit(&connection.account));
        let is_next = self.starved.is_empty() || self.budget.may_overtake(&connection.account);
        let id = self.new_task(index, tag, transfer);
        let task = &mut self.tasks[id];
        (task.op, task.namespace, task.is_solicited) = (Some(op), namespace, is_solicited);
        match transfer {
            // Data that is on its way cannot wait its turn.
            Transfer::InCapsule(_) if may_start && (!is_limited || self.passes_limits(id)) => {
                self.admit(engine, id)
            }
            Transfer::InCapsule(_) => self.add_to_backlog(engine, id),
            _ if is_limited && !self.passes_limits(id) => self.wait_for_turn(id),
            _ if may_start && is_next => self.admit(engine, id),
            _ => self.wait_for_frames(id),
        }
    }

    #[inline]
    pub(super) fn new_task(&mut self, index: usize, tag: Tag, transfer: Transfer) -> u32 {
        let id = self.tasks.take();
        let task = &mut self.tasks[id];
        (task.connection, task.tag, task.len, task.arrived) = (index, tag, transfer.bytes(), self.now);
        self.connections.get(index).task_of_tag[usize::from(tag)] = id;
        id
    }

    #[inline]
    fn end_soliciting(&mut self, id: u32) {
        let task = &mut self.tasks[id];
        if std::mem::take(&mut task.is_solicited) && task.stage == Stage::Gathering {
            self.budget.end_soliciting(&mut self.connections.get(task.connection).account, task.len);
        }
    }

    #[inline]
    pub(super) fn free_task(&mut self, id: u32) {
        self.end_soliciting(id);
        let task = &mut self.tasks[id];
        task.stage = Stage::Free;
        task.data.clear();
        if std::mem::take(&mut task.in_backlog) {
            self.budget.remove_backlog(&self.connections.get(task.connection).account, task.len);
        }
        let frames = std::mem::take(&mut task.frames);
        if frames > 0 {
            self.budget.give_back(&mut self.connections.get(task.connection).account, frames);
        }
        self.tasks.give_back(id);
    }

    /// A stream cannot be held back, so a host that sends too much unasked loses the connection, and retries.
    pub(super) fn add_to_backlog(&mut self, engine: &mut Engine, id: u32) {
        let task = &mut self.tasks[id];
        task.in_backlog = true;
        let index = task.connection;
        if self.budget.add_backlog(&self.connections.get(index).account, task.len) {
            self.buffer(id);
        } else {
            self.free_task(id);
            self.expel(engine, index, Offence::Backlog);
        }
    }

    /// Takes the task's data to the heap. It is at most a capsule's worth.
    pub(super) fn buffer(&mut self, id: u32) {
        let task = &mut self.tasks[id];
        task.stage = Stage::Buffering;
        task.buffer.clear();
        task.buffer.reserve_exact(task.len as usize);
        self.ask_for_data(id);
    }

    #[inline]
    fn ask_for_data(&mut self, id: u32) {
        let task = &mut self.tasks[id];
        task.asked = self.now;
        let connection = self.connections.get(task.connection);
        if let Transfer::FromHost(_) = connection.protocol.transfer(task.tag) {
            self.wire.request_data(connection, task);
        }
    }

    pub(super) fn wait_for_frames(&mut self, id: u32) {
        let task = &mut self.tasks[id];
        task.stage = Stage::Waiting;
        let waiting = &mut self.connections.get(task.connection).waiting;
        if waiting.is_empty() {
            self.starved.push_back(task.connection);
            self.budget.changed = true;
        }
        waiting.push_back(id);
    }

    /// Starts waiting commands, one from each connection in turn. One that gets none keeps its place.
    pub(super) fn feed_starved(&mut self, engine: &mut Engine) -> bool {
        self.budget.begin_look();
        self.starved.retain(|&index| {
            let admitted = self.connections.get(index).may_start_next(&self.budget, &self.tasks);
            if admitted {
                self.served.push_back(index);
            }
            !admitted
        });
        let mut first_round = self.served.len();
        let worked = first_round > 0;
        while let Some(index) = self.served.pop_front() {
            let had_none = first_round > 0;
            first_round = first_round.saturating_sub(1);
            // Answering a command may have closed the connection.
            let Some(connection) = self.connections.find(index).filter(|found| !found.waiting.is_empty())
            else {
                continue;
            };
            if !connection.may_start_next(&self.budget, &self.tasks) {
                if had_none {
                    self.starved.push_back(index)
                } else {
                    self.fed.push(index)
                }
                continue;
            }
            let id = connection.waiting.pop_front().expect("it is not empty");
            if !connection.waiting.is_empty() {
                self.served.push_back(index);
            }
            match self.tasks[id].op {
                Some(Op::Read { .. } | Op::Write { .. }) => self.admit(engine, id),
                _ => self.admit_other(engine, id),
            }
        }
        self.starved.extend(self.fed.drain(..));
        let waiting = self.starved.iter().filter_map(|&index| self.connections.0[index].as_deref());
        self.budget
            .end_look(waiting.map(|waiting| (waiting.account, waiting.next_is_solicited(&self.tasks))));
        worked
    }

    /// Gives a read or a write its frames, which the budget has allowed.
    #[inline]
    fn admit(&mut self, engine: &mut Engine, id: u32) {
        let task = &mut self.tasks[id];
        let (connection, shape) = (self.connections.get(task.connection), engine.shape(task.namespace));
        if let Some(Op::Read { .. }) = task.op {
            let layout = match shape {
                Shape::Pages => ReadLayout::PAGES,
                Shape::Aligned(_) => self.wire.read_layout(&connection.protocol),
            };
            lay_out(self.wire.pool(), layout, task.len as usize, &mut task.data);
            task.frames = task.data.len();
            self.budget.take(&mut connection.account, task.frames);
            return self.run(engine, id);
        }
        if self.gather(id, shape) {
            self.run(engine, id);
        }
    }

    /// Takes frames for a task's data, and returns whether that is in them already.
    #[inline(always)]
    pub(super) fn gather(&mut self, id: u32, shape: Shape) -> bool {
        let task = &mut self.tasks[id];
        let connection = self.connections.get(task.connection);
        task.gather = Gather::new(W::write_shape(shape), task.len as usize);
        task.frames = task.gather.frames();
        task.data.reserve(task.frames);
        self.budget.take(&mut connection.account, task.frames);
        if task.in_backlog {
            self.copied_bytes += task.gather.copy(self.wire.pool(), &mut task.data, &task.buffer) as u64;
            return true;
        }
        task.stage = Stage::Gathering;
        if task.is_solicited {
            self.budget.solicit(&mut connection.account, task.len);
        }
        self.ask_for_data(id);
        false
    }

    #[inline]
    pub(super) fn on_data_complete(&mut self, engine: &mut Engine, id: u32, digest_ok: bool) {
        self.end_soliciting(id);
        let task = &self.tasks[id];
        match task.op {
            Some(Op::Write { .. }) if digest_ok && task.stage == Stage::Gathering => self.run(engine, id),
            _ => self.on_other_data(engine, id, digest_ok),
        }
    }

    /// Hands the engine a read or a write that has all it needs.
    #[inline]
    fn run(&mut self, engine: &mut Engine, id: u32) {
        let task = &mut self.tasks[id];
        let connection = self.connections.get(task.connection);
        let ticket = Ticket::Lane { lane: self.home.lane, task: id };
        let (issuer, namespace) =
            (Some(Issuer { queue: connection.key, host: connection.account.host }), task.namespace);
        let request = match task.op {
            Some(Op::Read { lba, blocks, fua }) => Request::Read { lba, blocks, fua },
            Some(Op::Write { lba, blocks, fua }) => Request::Write { lba, blocks, fua },
            _ => unreachable!("the others go another way"),
        };
        task.started = self.now;
        let ended = engine.start(self.now, Work { ticket, issuer, namespace, request }, &mut task.data);
        match ended {
            Some(status) => self.answer(engine, id, status),
            None => {
                task.stage = Stage::Running;
                connection.running += 1;
            }
        }
    }

    #[inline]
    pub(super) fn on_engine_done(&mut self, engine: &mut Engine, id: u32, status: Status, data: Vec<Buf>) {
        let task = &mut self.tasks[id];
        if data.capacity() > 0 {
            task.data = data;
        }
        let index = task.connection;
        let connection = self.connections.get(index);
        connection.running -= 1;
        if connection.role == Role::Closing {
            self.free_task(id);
            self.on_closing_progress(index);
        } else {
            self.answer(engine, id, status);
        }
    }

    #[inline]
    pub(super) fn answer(&mut self, engine: &mut Engine, id: u32, status: Status) {
        let task = &mut self.tasks[id];
        let (index, tag, op) = (task.connection, task.tag, task.op.expect("it is an I/O command"));
        if !status.is_success() {
            return self.answer_failure(engine, id, status);
        }
        engine.meter.succeeded(task.namespace, op, task.len, task.arrived);
        let connection = self.connections.get(index);
        if let Op::Read { .. } | Op::Write { .. } = op {
            let (is_write, traffic) = (matches!(op, Op::Write { .. }), &mut connection.traffic);
            *(if is_write { &mut traffic.writes } else { &mut traffic.reads }) += 1;
            traffic.payload_bytes += u64::from(task.len);
            self.payload_bytes += u64::from(task.len);
            if self.now != task.arrived {
                engine.meter.spent(task.namespace, is_write, task.time_split(self.now));
            }
        }
        if let Op::Read { .. } = op {
            self.wire.send_data(&mut connection.protocol, tag, task.len, &mut task.data);
            connection.frames_queued += std::mem::take(&mut task.frames);
        }
        self.free_task(id);
        self.complete(engine, index, tag, status, 0);
    }

    #[cold]
    fn answer_failure(&mut self, engine: &mut Engine, id: u32, status: Status) {
        let (partner, task) = (self.unpair(id), &self.tasks[id]);
        let (index, tag) = (task.connection, task.tag);
        let on_media = status.is_media_error() && status.code() != Status::COMPARE_FAILURE;
        engine.meter.failed(Some(task.namespace), on_media);
        let (arrived, namespace) = (task.arrived, task.namespace);
        self.free_task(id);
        if status == TRY_LATER {
            self.postponed.add(arrived, engine.grace, index, tag, namespace);
        } else {
            self.fail(engine, index, tag, status);
        }
        if let Some(partner) = partner.filter(|_| self.connections.get(index).role != Role::Closing) {
            self.abort(engine, partner, Status::ABORTED_FAILED_FUSED);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, engine: &mut Engine, index: usize, tag: Tag, status: Status) {
        let connection = self.connections.get(index);
        connection.traffic.errors += 1;
        // The error log may miss entries when they come faster than it takes them.
        let command = *connection.protocol.command(tag);
        self.reports.offer(Report::IoFailed { queue: connection.key, command, status });
        self.complete(engine, index, tag, status, 0);
    }

    #[inline]
    pub(super) fn complete(
        &mut self,
        engine: &mut Engine,
        index: usize,
        tag: Tag,
        status: Status,
        result: u64,
    ) {
        if let Some(tracer) = &mut engine.tracer {
            self.trace(tracer, index, tag, status);
        }
        if !self.wire.complete(self.connections.get(index), tag, status, result) {
            self.expel(engine, index, Offence::NotReading);
        }
    }
}
