//! Barriers over all cores. Every core hears of them in the same order, so no two wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use crate::engine::Scope;
use crate::mail::Post;
use crate::messages::Order;

#[derive(Clone, Copy)]
enum Purpose {
    Drain {
        token: u64,
    },
    /// That core is to have the blocks to itself.
    Claim {
        core: usize,
    },
    /// A host's commands on a namespace wait for those of a queue that it has lost.
    Succession {
        host: usize,
        handle: usize,
    },
}

/// The ids of drains count from 1. A core names its own claims, apart from all others.
#[derive(Default)]
pub(super) struct Barriers {
    /// With the number of cores that have yet to answer.
    unanswered: BTreeMap<u64, (Purpose, usize)>,
    last_drain: u64,
    /// The hosts and handles that have such a barrier. It covers every queue that closes until it is lowered.
    successions: BTreeSet<(usize, usize)>,
}

impl Barriers {
    /// Waits for the commands that have started on a namespace. [`Self::quiet`] returns the token then.
    pub fn drain(&mut self, cores: &[Post<Order>], token: u64, handle: usize) {
        self.last_drain += 1;
        let scope = Scope { namespace: Some(handle), ..Scope::default() };
        self.raise(cores, self.last_drain, &scope, Purpose::Drain { token });
    }

    /// Keeps a host's retry on another controller from overtaking a command of a queue that has closed.
    pub fn follow_orphans(&mut self, cores: &[Post<Order>], host: usize, handle: usize) {
        if self.successions.insert((host, handle)) {
            self.last_drain += 1;
            let scope = Scope { host: Some(host), namespace: Some(handle), blocks: None };
            self.raise(cores, self.last_drain, &scope, Purpose::Succession { host, handle });
        }
    }

    pub fn claim(&mut self, cores: &[Post<Order>], core: usize, barrier: u64, scope: &Scope) {
        self.raise(cores, barrier, scope, Purpose::Claim { core });
    }

    fn raise(&mut self, cores: &[Post<Order>], barrier: u64, scope: &Scope, purpose: Purpose) {
        self.unanswered.insert(barrier, (purpose, cores.len()));
        cores.iter().for_each(|core| core.send(Order::Raise { barrier, scope: scope.clone() }));
    }

    /// Takes one core's answer, and returns the token of a drain that this ends.
    pub fn quiet(&mut self, cores: &[Post<Order>], barrier: u64) -> Option<u64> {
        let (_, cores_left) = self.unanswered.get_mut(&barrier)?;
        *cores_left -= 1;
        if *cores_left > 0 {
            return None;
        }
        match self.unanswered.remove(&barrier)?.0 {
            Purpose::Drain { token } => {
                self.lower(cores, barrier);
                Some(token)
            }
            Purpose::Succession { host, handle } => {
                self.successions.remove(&(host, handle));
                self.lower(cores, barrier);
                None
            }
            Purpose::Claim { core } => {
                cores[core].send(Order::Grant { barrier });
                None
            }
        }
    }

    /// Answered or not.
    pub fn lower(&mut self, cores: &[Post<Order>], barrier: u64) {
        self.unanswered.remove(&barrier);
        cores.iter().for_each(|core| core.send(Order::Lower { barrier }));
    }
}
