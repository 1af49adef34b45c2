//! Commands that are past a limit wait here, before they have frames, their data or a place in the engine. So they
//! hold nothing that others need, no timer for their data runs, and no barrier waits for them.

use std::sync::Arc;

use shunt_fabric::io::{self, Op};

use super::wire::Wire;
use super::{Connection, Queues, Stage};
use crate::engine::Engine;
use crate::limits::{Cost, Gate, Gates, Limits, Tenant};

/// The most tasks that a step lets go.
const RELEASE_BATCH: usize = 64;

/// What the limits mean for one I/O queue.
#[derive(Default)]
pub(super) struct Standing {
    /// Its commands may meet a gate.
    pub is_limited: bool,
    tenant: Option<Tenant>,
    host_gate: Option<Arc<Gate>>,
}

impl Standing {
    pub fn new(tenant: Tenant, limits: &Limits) -> Self {
        let (is_limited, host_gate) = (limits.concern(&tenant), limits.of_host(&tenant).cloned());
        Self { is_limited, tenant: Some(tenant), host_gate }
    }
}

fn gates<'a, W: Wire>(limits: &'a Limits, connection: &'a Connection<W>, namespace: usize) -> Gates<'a> {
    Gates([connection.standing.host_gate.as_ref(), limits.of_namespace(namespace)])
}

impl<W: Wire> Queues<W> {
    #[cold]
    pub(super) fn change_limits(&mut self, limits: Arc<Limits>) {
        for connection in self.connections.0.iter_mut().flatten() {
            if let Some(tenant) = connection.standing.tenant.take() {
                connection.standing = Standing::new(tenant, &limits);
            }
        }
        self.lines.regate(self.now, |id| {
            let task = &self.tasks[id];
            gates(&limits, self.connections.get(task.connection), task.namespace).0.map(Option::<&_>::cloned)
        });
        self.limits = limits;
    }

    /// None for a command that no limit counts.
    fn cost(&mut self, id: u32) -> Option<Cost> {
        let (commands, bytes) = match self.tasks[id].op? {
            Op::Read { .. } | Op::Write { .. } | Op::Compare { .. } => (1, self.tasks[id].len),
            // The write waits for both halves.
            Op::FusedWrite { .. } => (2, 2 * self.tasks[id].len),
            Op::Verify { blocks, .. } | Op::WriteZeroes { blocks, .. } => {
                (1, blocks << self.geometry(id).block_shift)
            }
            Op::Copy { lba, ranges, .. } => {
                let geometry = self.geometry(id);
                let ranges = io::copied_ranges(&self.tasks[id].buffer, ranges, lba, geometry).ok()?;
                (1, ranges.map(|(_, blocks)| blocks << geometry.block_shift).sum())
            }
            Op::Deallocate { .. } => (1, 0),
            Op::FusedCompare { .. } | Op::Flush | Op::FlushAll | Op::Nothing | Op::Forward => return None,
        };
        Some(Cost { commands, bytes })
    }

    /// Pays for a task of a limited queue if it need not wait, and returns whether it may go on.
    #[inline(never)]
    pub(super) fn passes_limits(&mut self, id: u32) -> bool {
        let Some(cost) = self.cost(id) else { return true };
        let task = &self.tasks[id];
        let connection = self.connections.get(task.connection);
        let key = (connection.account.host, task.namespace);
        let passes = self.lines.pass(self.now, key, gates(&self.limits, connection, task.namespace), cost);
        self.prompt_commands += u64::from(passes);
        passes
    }

    /// Puts a task that did not pass in its line.
    #[inline(never)]
    pub(super) fn wait_for_turn(&mut self, id: u32) {
        let cost = self.cost(id).expect("what costs nothing passes");
        let task = &mut self.tasks[id];
        task.stage = Stage::Limited;
        let connection = self.connections.get(task.connection);
        let key = (connection.account.host, task.namespace);
        self.lines.join(self.now, key, gates(&self.limits, connection, task.namespace), id, cost);
    }

    /// Takes on a task that has no frames, and no data on its way.
    pub(super) fn go_on_within_limits(&mut self, engine: &mut Engine, id: u32) {
        let is_limited = self.connections.get(self.tasks[id].connection).standing.is_limited;
        if is_limited && !self.passes_limits(id) {
            self.wait_for_turn(id);
        } else {
            self.go_on(engine, id);
        }
    }

    fn go_on(&mut self, engine: &mut Engine, id: u32) {
        match self.tasks[id].op {
            Some(Op::WriteZeroes { .. } | Op::Deallocate { .. } | Op::Flush | Op::FlushAll | Op::Nothing) => {
                self.run_other(engine, id)
            }
            _ => self.wait_for_frames(id),
        }
    }

    #[inline(never)]
    pub(super) fn release_limited(&mut self, engine: &mut Engine) {
        for _ in 0..RELEASE_BATCH {
            let Some(id) = self.lines.release(self.now) else { break };
            self.go_on(engine, id);
        }
    }

    /// Call it after ending tasks of a connection that may be in a line, before another task is made.
    pub(super) fn prune_lines(&mut self, index: usize) {
        let host = self.connections.get(index).account.host;
        self.lines.prune(self.now, host, |id| self.tasks[id].stage == Stage::Limited);
    }
}
