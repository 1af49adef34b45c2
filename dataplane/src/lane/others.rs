//! Every command on an I/O queue but a valid, plain read or write. None of this is on their path.

use std::{iter, mem};

use shunt_fabric::io::{self, Geometry, Op};
use shunt_fabric::limits::MAX_COPY;
use shunt_fabric::{Tag, Transfer};
use shunt_nvme_spec::Status;

use super::wire::{Protocol, Wire};
use super::{Queues, Stage};
use crate::backend::Request;
use crate::engine::{Chore, Engine, Issuer, Plan, Ticket, Work, scratch_frames};

impl<W: Wire> Queues<W> {
    #[cold]
    #[inline(never)]
    pub(super) fn on_other_command(&mut self, engine: &mut Engine, index: usize, tag: Tag) {
        let connection = self.connections.get(index);
        let (command, transfer) = (connection.protocol.command(tag), connection.protocol.transfer(tag));
        let access = connection.view.get(command.nsid.get());
        let namespace = access.map(|access| access.handle);
        let decoded = io::decode(command, transfer, access);
        if io::is_fused_first(command) || io::is_fused_second(command) {
            return self.on_half(engine, index, tag, namespace, decoded);
        }
        let op = match decoded {
            Ok(Op::Forward) => return self.on_admin_command(engine, index, tag),
            Ok(op) => op,
            Err(status) => return self.refuse(engine, index, tag, namespace, status),
        };
        // Only a flush of all namespaces names none. It is counted as the first one's.
        let namespace = namespace.or_else(|| Some(connection.view.iter().next()?.1.handle));
        let id = self.new_task(index, tag, transfer);
        let task = &mut self.tasks[id];
        (task.op, task.namespace) = (Some(op), namespace.unwrap_or(usize::MAX));
        match (op, transfer) {
            (Op::Compare { .. }, Transfer::FromHost(_)) => {
                task.is_solicited = true;
                self.go_on_within_limits(engine, id);
            }
            (Op::Verify { .. }, _) | (_, Transfer::None) => self.go_on_within_limits(engine, id),
            _ => self.add_to_backlog(engine, id),
        }
    }

    /// Fails a command that has no task.
    pub(super) fn refuse(
        &mut self,
        engine: &mut Engine,
        index: usize,
        tag: Tag,
        namespace: Option<usize>,
        status: Status,
    ) {
        engine.meter.failed(namespace, false);
        self.fail(engine, index, tag, status);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn on_other_data(&mut self, engine: &mut Engine, id: u32, digest_ok: bool) {
        let task = &self.tasks[id];
        match task.op {
            None => self.on_admin_data(engine, id, digest_ok),
            _ if !digest_ok => self.answer(engine, id, Status::TRANSIENT_TRANSPORT_ERROR),
            Some(Op::FusedCompare { .. } | Op::FusedWrite { .. }) => self.on_half_ready(engine, id),
            _ if task.stage == Stage::Buffering => self.go_on_within_limits(engine, id),
            _ => self.run_other(engine, id),
        }
    }

    /// Gives a task its frames, which the budget has allowed.
    #[cold]
    pub(super) fn admit_other(&mut self, engine: &mut Engine, id: u32) {
        let task = &self.tasks[id];
        let (bytes, is_ready) = match task.op {
            Some(Op::FusedWrite { .. }) => return self.admit_pair(engine, id),
            Some(Op::Compare { .. }) => (task.len.into(), self.gather(id, engine.shape(task.namespace))),
            Some(Op::Verify { blocks, .. }) => (u64::from(blocks) << self.geometry(id).block_shift, true),
            _ => (MAX_COPY.into(), true),
        };
        self.reserve_scratch(id, bytes);
        if is_ready {
            self.run_other(engine, id);
        }
    }

    pub(super) fn reserve_scratch(&mut self, id: u32, bytes: u64) {
        let (task, frames) = (&mut self.tasks[id], scratch_frames(bytes));
        task.frames += frames;
        self.budget.take(&mut self.connections.get(task.connection).account, frames);
    }

    /// A task whose namespace leaves the view is ended then.
    pub(super) fn geometry(&mut self, id: u32) -> Geometry {
        let task = &self.tasks[id];
        let connection = self.connections.get(task.connection);
        let access = connection.view.get(connection.protocol.command(task.tag).nsid.get());
        access.map(|access| access.geometry).unwrap_or_default()
    }

    pub(super) fn plan(&mut self, id: u32, chore: Chore, fua: bool) -> Plan {
        let block_shift = self.geometry(id).block_shift;
        let task = &self.tasks[id];
        let connection = self.connections.get(task.connection);
        let issuer = Issuer { queue: connection.key, host: connection.account.host };
        let ticket = Ticket::Lane { lane: self.home.lane, task: id };
        Plan { chore, ticket, issuer, namespace: task.namespace, block_shift, fua }
    }

    /// Hands the engine a task that has all it needs.
    pub(super) fn run_other(&mut self, engine: &mut Engine, id: u32) {
        let (geometry, plan) = (self.geometry(id), self.plan(id, Chore::Deallocate, false));
        let Plan { ticket, issuer, namespace, .. } = plan;
        let (task, pool) = (&mut self.tasks[id], self.wire.pool());
        let mut start = |chore, fua, ranges: &mut dyn Iterator<Item = (u64, u32)>| {
            let data = [mem::take(&mut task.data), Vec::new()];
            engine.start_errand(Plan { chore, fua, ..plan }, ranges, pool, data);
            None
        };
        let ended = match task.op.expect("it is an I/O command") {
            Op::Compare { lba, blocks, fua } => start(Chore::Compare, fua, &mut iter::once((lba, blocks))),
            Op::Verify { lba, blocks, fua } => start(Chore::Verify, fua, &mut iter::once((lba, blocks))),
            Op::WriteZeroes { lba, blocks, deallocate, fua } => {
                start(Chore::WriteZeroes { deallocate }, fua, &mut iter::once((lba, blocks)))
            }
            Op::Deallocate { ranges } => io::deallocated_ranges(&task.buffer, ranges, geometry)
                .map_or_else(Some, |mut ranges| start(Chore::Deallocate, false, &mut ranges)),
            Op::Copy { lba, ranges, fua } => io::copied_ranges(&task.buffer, ranges, lba, geometry)
                .map_or_else(Some, |mut ranges| start(Chore::Copy { to: lba }, fua, &mut ranges)),
            Op::Flush => {
                let work = Work { ticket, issuer: Some(issuer), namespace, request: Request::Flush };
                engine.start(self.now, work, &mut Vec::new())
            }
            Op::FlushAll => {
                let view = &self.connections.get(task.connection).view;
                engine.flush_all(
                    self.now,
                    ticket,
                    Some(issuer),
                    view.iter().map(|(_, access)| access.handle),
                );
                None
            }
            Op::Nothing => Some(Status::SUCCESS),
            op => unreachable!("{op:?} goes another way"),
        };
        match ended {
            Some(status) => self.answer(engine, id, status),
            None => self.mark_running(id),
        }
    }

    pub(super) fn mark_running(&mut self, id: u32) {
        self.tasks[id].stage = Stage::Running;
        self.connections.get(self.tasks[id].connection).running += 1;
    }
}
