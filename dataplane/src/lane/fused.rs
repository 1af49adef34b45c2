//! Pairs a fused Compare with the Write that arrives next, and gets the data of both.
//!
//! A pair is given all its frames at once, so none holds some while it waits for more. It reaches the engine
//! only with all its data, so a host that withholds any keeps no blocks from another.

use std::{iter, mem};

use shunt_fabric::io::{self, Op};
use shunt_fabric::{Tag, Transfer};
use shunt_netstack::{Nanos, SECOND};
use shunt_nvme_spec::Status;

use super::wire::{Protocol, Wire};
use super::{Queues, Role, Stage};
use crate::backend::Shape;
use crate::engine::{Chore, Engine, Ticket};

/// A host sends both halves at once, so this is only for one that never sends the second.
const PARTNER_TIMEOUT: Nanos = 10 * SECOND;

/// What has become of a queue's last command, which was the first of a pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FirstHalf {
    Waiting(u32),
    Failed,
}

impl<W: Wire> Queues<W> {
    /// Fails a first half that the command at `tag` does not go with.
    pub(super) fn check_pairing(&mut self, engine: &mut Engine, index: usize, tag: Tag) {
        if !io::is_fused_second(self.connections.get(index).protocol.command(tag)) {
            self.drop_first_half(engine, index);
        }
    }

    fn drop_first_half(&mut self, engine: &mut Engine, index: usize) {
        if let Some(FirstHalf::Waiting(id)) = self.connections.get(index).first_half.take() {
            self.abort(engine, id, Status::ABORTED_MISSING_FUSED);
        }
    }

    pub(super) fn expire_first_halves(&mut self, engine: &mut Engine) {
        for index in 0..self.connections.0.len() {
            if let Some(connection) = self.connections.find(index).filter(|it| it.role != Role::Closing)
                && let Some(FirstHalf::Waiting(id)) = connection.first_half
                && self.tasks[id].stage == Stage::Pairing
                && self.now - self.tasks[id].asked > PARTNER_TIMEOUT
            {
                self.drop_first_half(engine, index);
            }
        }
    }

    pub(super) fn on_half(
        &mut self,
        engine: &mut Engine,
        index: usize,
        tag: Tag,
        namespace: Option<usize>,
        decoded: Result<Op, Status>,
    ) {
        let connection = self.connections.get(index);
        let (is_first, transfer) =
            (io::is_fused_first(connection.protocol.command(tag)), connection.protocol.transfer(tag));
        let partner = match connection.first_half.take() {
            _ if is_first => {
                (connection.role, connection.first_half) = (Role::Watched, Some(FirstHalf::Failed));
                Ok(None)
            }
            Some(FirstHalf::Waiting(first)) => Ok(Some(first)),
            Some(FirstHalf::Failed) => Err(Status::ABORTED_FAILED_FUSED),
            None => Err(Status::ABORTED_MISSING_FUSED),
        };
        let place = |op, namespace| match op {
            Some(Op::FusedCompare { lba, blocks, .. } | Op::FusedWrite { lba, blocks, .. }) => {
                Some((namespace, lba, blocks))
            }
            _ => None,
        };
        let mismatch = Status::INVALID_FIELD.dnr();
        let (first, status) = match (partner, decoded) {
            (Err(status), _) | (Ok(None), Err(status)) => (None, status),
            (Ok(Some(first)), Err(status)) => (Some((first, Status::ABORTED_FAILED_FUSED)), status),
            (Ok(Some(first)), Ok(op))
                if place(Some(op), namespace)
                    != place(self.tasks[first].op, Some(self.tasks[first].namespace)) =>
            {
                (Some((first, mismatch)), mismatch)
            }
            (Ok(partner), Ok(op)) => {
                let id = self.new_task(index, tag, transfer);
                let task = &mut self.tasks[id];
                (task.op, task.namespace) = (Some(op), namespace.expect("the command is valid"));
                return self.add_half(engine, id, partner, transfer);
            }
        };
        if let Some((first, status)) = first {
            self.abort(engine, first, status);
        }
        if self.connections.get(index).role != Role::Closing {
            self.refuse(engine, index, tag, namespace, status);
        }
    }

    fn add_half(&mut self, engine: &mut Engine, id: u32, partner: Option<u32>, transfer: Transfer) {
        self.tasks[id].partner = partner;
        match partner {
            Some(first) => self.tasks[first].partner = Some(id),
            None => self.connections.get(self.tasks[id].connection).first_half = Some(FirstHalf::Waiting(id)),
        }
        if let Transfer::InCapsule(_) = transfer {
            self.add_to_backlog(engine, id);
        } else {
            self.on_half_ready(engine, id);
        }
    }

    /// A half has all the data that it can have so far.
    pub(super) fn on_half_ready(&mut self, engine: &mut Engine, id: u32) {
        let task = &mut self.tasks[id];
        (task.stage, task.asked) = (Stage::Pairing, self.now);
        let is_write = matches!(task.op, Some(Op::FusedWrite { .. }));
        let Some(other) = task.partner.filter(|&other| self.tasks[other].stage == Stage::Pairing) else {
            return;
        };
        let [compare, write] = if is_write { [other, id] } else { [id, other] };
        if self.tasks[write].frames > 0 {
            return self.run_pair(engine, compare, write);
        }
        // The write waits for both.
        self.tasks[write].is_solicited = !self.tasks[compare].in_backlog || !self.tasks[write].in_backlog;
        self.go_on_within_limits(engine, write);
    }

    pub(super) fn admit_pair(&mut self, engine: &mut Engine, write: u32) {
        let compare = self.tasks[write].partner.expect("a half that fails ends the other");
        for id in [compare, write] {
            self.tasks[id].is_solicited = !self.tasks[id].in_backlog;
            // Whole pages suit every backend, and keep a pair within what one command may hold.
            if self.gather(id, Shape::Pages) {
                self.tasks[id].stage = Stage::Pairing;
            }
        }
        self.reserve_scratch(compare, self.tasks[compare].len.into());
        if self.tasks[write].stage == Stage::Pairing {
            self.on_half_ready(engine, write);
        }
    }

    fn run_pair(&mut self, engine: &mut Engine, compare: u32, write: u32) {
        let (Some(Op::FusedCompare { lba, blocks, fua }), Some(Op::FusedWrite { fua: write_fua, .. })) =
            (self.tasks[compare].op, self.tasks[write].op)
        else {
            unreachable!("they were paired as such");
        };
        let ticket = Ticket::Lane { lane: self.home.lane, task: write };
        let plan = self.plan(compare, Chore::CompareAndWrite { ticket, fua: write_fua }, fua);
        let data = [compare, write].map(|id| {
            // The engine answers each from here on.
            self.tasks[id].partner = None;
            self.mark_running(id);
            mem::take(&mut self.tasks[id].data)
        });
        engine.start_errand(plan, iter::once((lba, blocks)), self.wire.pool(), data);
    }

    /// Parts a task that is failing from its other half. Returns that, as it must fail too.
    pub(super) fn unpair(&mut self, id: u32) -> Option<u32> {
        let task = &mut self.tasks[id];
        if !matches!(task.op, Some(Op::FusedCompare { .. } | Op::FusedWrite { .. })) {
            return None;
        }
        let first_half = &mut self.connections.get(task.connection).first_half;
        if *first_half == Some(FirstHalf::Waiting(id)) {
            *first_half = Some(FirstHalf::Failed);
        }
        task.partner.take().inspect(|&other| self.tasks[other].partner = None)
    }
}
