//! The actions that wait for the caller, and the flushes that it has been asked for.

use std::collections::{BTreeMap, VecDeque};

use shunt_nvme_spec::Status;

use super::{Action, QueueKey};
use crate::Tag;

#[derive(Default)]
pub struct Outbox {
    actions: VecDeque<Action>,
    /// By subsystem.
    flushes: BTreeMap<usize, Flushes>,
    last_token: u64,
}

/// A flush under way may miss later writes, so all who ask meanwhile share the next one.
struct Flushes {
    running: u64,
    next: Option<u64>,
}

impl Outbox {
    pub fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn complete(&mut self, queue: QueueKey, tag: Tag, status: Status, result: u64) {
        self.push(Action::Complete { queue, tag, status, result, data: Vec::new() });
    }

    /// With the data that the host asked for, which may be none.
    pub fn succeed(&mut self, queue: QueueKey, tag: Tag, data: Vec<u8>) {
        self.push(Action::Complete { queue, tag, status: Status::SUCCESS, result: 0, data });
    }

    pub fn fail(&mut self, queue: QueueKey, tag: Tag, status: Status) {
        self.complete(queue, tag, status, 0);
    }

    pub fn token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    pub fn drain(&mut self, handle: usize) -> u64 {
        let token = self.token();
        self.push(Action::Drain { token, handle });
        token
    }

    /// Returns the token of a flush that starts now or later.
    pub fn flush(&mut self, subsystem: usize) -> u64 {
        let token = self.token();
        if let Some(flushes) = self.flushes.get_mut(&subsystem) {
            return *flushes.next.get_or_insert(token);
        }
        self.start_flush(subsystem, token);
        token
    }

    pub fn is_flushing(&self, subsystem: usize) -> bool {
        self.flushes.contains_key(&subsystem)
    }

    pub fn flushed(&mut self, token: u64) {
        let done = self.flushes.extract_if(.., |_, flushes| flushes.running == token).next();
        if let Some((subsystem, Flushes { next: Some(next), .. })) = done {
            self.start_flush(subsystem, next);
        }
    }

    fn start_flush(&mut self, subsystem: usize, token: u64) {
        self.flushes.insert(subsystem, Flushes { running: token, next: None });
        self.push(Action::Flush { token, subsystem });
    }
}
