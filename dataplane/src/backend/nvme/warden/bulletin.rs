//! What the cores and the operator are told of a drive, and the grace time of one that is not serving.

use shunt_netstack::Nanos;

use crate::backend::nvme::{Absence, Lease};
use crate::backend::{Finding, Turn};
use crate::stats::{DriveCondition, DriveState};

#[derive(Default)]
pub(super) struct Bulletin {
    serial: String,
    cores: u16,
    down_since: Option<Nanos>,
    has_given_up: bool,
    is_refused: bool,
    condition: DriveCondition,
    reported: DriveCondition,
    findings: Vec<Finding>,
}

impl Bulletin {
    pub fn new(serial: String, cores: u16) -> Self {
        Self { serial, cores, ..Self::default() }
    }

    /// Why the drive is not serving.
    pub fn reason(&self) -> &str {
        self.condition.reason.as_deref().unwrap_or_default()
    }

    pub fn explain(&mut self, reason: String) {
        if self.condition.reason.as_ref() != Some(&reason) {
            self.warn(&format!("is not serving: {reason}"));
            self.condition.reason = Some(reason);
        }
    }

    pub fn note_absence(&mut self, absence: Absence) {
        self.is_refused = matches!(absence, Absence::Stranger(_));
        self.explain(match absence {
            Absence::Missing(reason) | Absence::Broken(reason) => reason,
            Absence::Stranger(reason) => {
                format!("{reason}, which is refused until `shunt drive replace` adopts it")
            }
        });
    }

    pub fn note_abort(&mut self) {
        self.condition.aborts += 1;
        self.warn("is asked to abort a late command");
    }

    pub fn note_reset(&mut self) {
        self.condition.resets += 1;
    }

    /// Ends an outage, and hands each core its lease.
    pub fn note_return(&mut self, leases: Vec<Lease>) {
        (self.down_since, self.has_given_up, self.is_refused) = (None, false, false);
        self.condition.reason = None;
        let turns = leases.into_iter().map(|lease| Turn::Serve(Box::new(lease)));
        self.findings.push(Finding::Turns(turns.collect()));
        self.findings
            .push(Finding::Event { warning: false, line: format!("drive {} serves again", self.serial) });
    }

    pub fn tell_cores(&mut self, turn: impl Fn() -> Turn) {
        self.findings.push(Finding::Turns((0..self.cores).map(|_| turn()).collect()));
    }

    /// Gives a drive that is not serving up once its time has run out. Returns when that will be.
    pub fn keep_time(&mut self, now: Nanos, grace: Nanos) -> Nanos {
        if self.has_given_up {
            return Nanos::MAX;
        }
        let end = *self.down_since.get_or_insert(now) + grace;
        if now < end {
            return end;
        }
        self.has_given_up = true;
        self.tell_cores(|| Turn::GiveUp);
        self.warn("has failed");
        Nanos::MAX
    }

    /// Appends all that is new.
    pub fn publish(&mut self, is_serving: bool, lost_writes: bool, findings: &mut Vec<Finding>) {
        self.condition.lost_writes = lost_writes;
        self.condition.state = match is_serving {
            true => DriveState::Serving,
            false if self.is_refused => DriveState::Refused,
            false if self.has_given_up => DriveState::Failed,
            false => DriveState::Recovering,
        };
        if lost_writes && !self.reported.lost_writes {
            self.warn(
                "may have lost writes that were not flushed: every flush fails until `shunt drive accept-loss`",
            );
        }
        if self.condition != self.reported {
            self.reported.clone_from(&self.condition);
            // Before any turn, so that a loss is on its way to the disk before a host hears anything.
            findings.push(Finding::Condition(self.condition.clone()));
        }
        findings.append(&mut self.findings);
    }

    fn warn(&mut self, predicate: &str) {
        self.findings
            .push(Finding::Event { warning: true, line: format!("drive {} {predicate}", self.serial) });
    }
}
