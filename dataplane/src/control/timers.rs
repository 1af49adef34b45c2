//! When the control plane's timers are next due. Finding out takes a look at every controller, so a stream of
//! commands must not cause a look each.

use shunt_fabric::target::Target;
use shunt_netstack::{MILLISECOND, Nanos};

const LOOK_INTERVAL: Nanos = 10 * MILLISECOND;

#[derive(Default)]
pub(super) struct Timers {
    due: Option<Nanos>,
    next_look: Nanos,
    /// Something has happened since the last look.
    pub is_stale: bool,
}

impl Timers {
    /// Runs those that have been due for `grace`.
    pub fn run(&mut self, target: &mut Target, now: Nanos, grace: Nanos) {
        if self.deadline().is_none_or(|at| now < at) {
            return;
        }
        self.due = target.deadline();
        if self.due.is_some_and(|due| now >= due + grace) {
            target.tick(now);
            self.due = target.deadline();
        }
        (self.next_look, self.is_stale) = (now + LOOK_INTERVAL, false);
    }

    pub fn deadline(&self) -> Option<Nanos> {
        self.due.into_iter().chain(self.is_stale.then_some(self.next_look)).min()
    }
}
