//! One host fences another with a reservation, as a cluster does, and later lifts the fence.

use shunt_netstack::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use shunt_nvme_spec::Command;
use shunt_nvme_spec::opcode::nvm;
use shunt_nvme_spec::reservation::{self as spec, Type};

use super::changes::Change;
use crate::model::{Cause, CommandId};
use crate::plan::{Kind, one_of, spread};
use crate::simulation::Simulation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    RegisterVictim,
    RegisterRival,
    Acquire,
    Preempt,
    /// Any step that fails leads here.
    RegisterToClear,
    Clear,
}

pub struct Preempt {
    victim: usize,
    rival: usize,
    kind: Type,
    action: u8,
    step: Step,
    sent: Option<CommandId>,
    /// The step waits until then.
    pub(super) until: Nanos,
}

impl Preempt {
    /// The step's host, command and keys.
    fn command(&self) -> (usize, Command, [u64; 2]) {
        let key = |host: usize| host as u64 + 1;
        // The reservation must outlast restarts.
        let register = u32::from(spec::REPLACE) | spec::IGNORE_KEY | spec::PERSIST << 30;
        let acquire = |action: u8| u32::from(action) | (self.kind as u32) << 8;
        let holder = if self.kind.admits_registrants() { self.rival } else { self.victim };
        let (host, opcode, cdw10, other) = match self.step {
            Step::RegisterVictim => (self.victim, nvm::RESERVATION_REGISTER, register, key(self.victim)),
            Step::RegisterRival | Step::RegisterToClear => {
                (self.rival, nvm::RESERVATION_REGISTER, register, key(self.rival))
            }
            Step::Acquire => (holder, nvm::RESERVATION_ACQUIRE, acquire(spec::ACQUIRE), 0),
            Step::Preempt => (self.rival, nvm::RESERVATION_ACQUIRE, acquire(self.action), key(self.victim)),
            Step::Clear => (self.rival, nvm::RESERVATION_RELEASE, spec::CLEAR.into(), 0),
        };
        (host, Command { opcode, cdw10: cdw10.into(), ..Command::default() }, [key(host), other])
    }
}

impl Simulation {
    pub(super) fn begin_preempt(&mut self, victim: usize) {
        let namespace = self.hosts[victim].namespace;
        let rival =
            self.hosts.iter().position(|it| it.namespace == namespace && it.index != victim && it.is_live());
        let is_free =
            self.faults.preempt.is_none() && !self.faults.change.as_ref().is_some_and(Change::is_removal);
        let Some(rival) = rival.filter(|_| is_free && self.hosts[victim].is_live()) else { return };
        let kinds = [Type::WriteExclusive, Type::ExclusiveAccess, Type::WriteExclusiveRegistrantsOnly];
        let kind = one_of(&mut self.rng, &kinds);
        let action = one_of(&mut self.rng, &[spec::PREEMPT, spec::PREEMPT_AND_ABORT]);
        self.model.begin_trouble(namespace, Cause::Reservation);
        self.faults.preempt =
            Some(Preempt { victim, rival, kind, action, step: Step::RegisterVictim, sent: None, until: 0 });
    }

    pub(super) fn tend_preempt(&mut self) -> bool {
        let now = self.world.now;
        let Some(preempt) = self.faults.preempt.as_mut().filter(|it| now >= it.until) else { return false };
        let (namespace, step) = (self.hosts[preempt.rival].namespace, preempt.step);
        let Some(sent) = preempt.sent else {
            let (host, command, keys) = preempt.command();
            preempt.until = 0;
            if !self.hosts[host].is_live() {
                return false;
            }
            self.model.bar(namespace, Cause::Reservation, 0);
            preempt.sent = Some(self.hosts[host].submit_reservation(now, &mut self.model, command, keys));
            if step == Step::Preempt {
                self.hosts[preempt.victim].backlog = 8;
            }
            self.note(format_args!("{step:?}, host {host}"));
            return true;
        };
        let Some(succeeded) = self.model.outcome(sent) else { return false };
        preempt.sent = None;
        preempt.step = match step {
            _ if !succeeded => {
                preempt.until = now + 50 * MILLISECOND;
                Step::RegisterToClear
            }
            Step::RegisterVictim => Step::RegisterRival,
            Step::RegisterRival => Step::Acquire,
            Step::Acquire => Step::Preempt,
            Step::Preempt => {
                self.model.bar(namespace, Cause::Reservation, !(1 << preempt.rival));
                self.tally.count(Kind::Preempt, 1);
                preempt.until = now + spread(&mut self.rng, 100 * MICROSECOND..=SECOND);
                Step::RegisterToClear
            }
            Step::RegisterToClear => Step::Clear,
            Step::Clear => {
                self.model.end_trouble(now, namespace, Cause::Reservation);
                self.faults.preempt = None;
                return true;
            }
        };
        true
    }
}
