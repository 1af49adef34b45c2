//! The drive's side of the queues: doorbells, fetching commands and posting completions.

use std::collections::VecDeque;

use shunt_nvme_spec::{Command, Completion, Status};
use zerocopy::IntoBytes;

use super::controller::State;
use super::{Failure, Fault, Pace};

pub(super) struct SubmissionQueue {
    pub completion_queue: u16,
    iova: u64,
    entries: u32,
    head: u32,
    tail: u32,
    fetched: VecDeque<Command>,
    /// A bit for each id among the fetched commands.
    ids: Box<[u64]>,
}

impl SubmissionQueue {
    pub fn new(iova: u64, entries: u32, completion_queue: u16) -> Self {
        let (fetched, ids) = (VecDeque::with_capacity(entries as usize), vec![0; (1 << 16) / 64].into());
        Self { completion_queue, iova, entries, head: 0, tail: 0, fetched, ids }
    }

    /// Marks an id as used or free, and says whether that is a change.
    fn mark(&mut self, id: u16, used: bool) -> bool {
        let (word, bit) = (&mut self.ids[usize::from(id / 64)], 1 << (id % 64));
        let before = *word;
        *word = if used { before | bit } else { before & !bit };
        *word != before
    }
}

pub(super) struct CompletionQueue {
    iova: u64,
    entries: u32,
    head: u32,
    tail: u32,
    phase: u16,
}

impl CompletionQueue {
    pub fn new(iova: u64, entries: u32) -> Self {
        Self { iova, entries, head: 0, tail: 0, phase: 1 }
    }

    fn is_full(&self) -> bool {
        (self.tail + 1) % self.entries == self.head
    }
}

fn distance(from: u32, to: u32, entries: u32) -> u32 {
    (to + entries - from) % entries
}

impl State {
    pub fn ring_doorbell(&mut self, doorbell: u32, value: u32) {
        if self.fault == Some(Fault::Fatal)
            || !self.expect(self.is_running(), "a doorbell of a disabled drive")
        {
            return;
        }
        let queue = doorbell as usize / 2;
        let outcome = if doorbell.is_multiple_of(2) {
            self.move_tail(queue, value)
        } else {
            self.move_head(queue, value)
        };
        if let Err(rule) = outcome {
            self.expect(false, rule);
        } else if queue == 0 {
            while self.fault != Some(Fault::DeafAdminQueue) && self.run_one(0) {}
        } else if self.config.pace == Pace::Instant {
            while self.run_one(queue as u16) {}
        }
    }

    fn move_tail(&mut self, id: usize, tail: u32) -> Result<(), &'static str> {
        let queue =
            self.submission_queues.get_mut(id).and_then(Option::as_mut).ok_or("a doorbell of no queue")?;
        if tail >= queue.entries {
            return Err("a tail past the end of the queue");
        }
        if distance(queue.head, tail, queue.entries) <= distance(queue.head, queue.tail, queue.entries) {
            return Err("a tail that stands still or overruns the head");
        }
        if self.cc.shn() != 0 {
            return Err("a command after shutdown");
        }
        let (old_tail, iova, entries) = (std::mem::replace(&mut queue.tail, tail), queue.iova, queue.entries);
        if id != 0 && self.audit.is_some() {
            for slot in (old_tail..).take(distance(old_tail, tail, entries) as usize) {
                self.audit_submission(
                    id as u16,
                    iova + u64::from(slot % entries) * size_of::<Command>() as u64,
                );
            }
        }
        self.counters.submission_doorbells += u64::from(id != 0);
        Ok(())
    }

    fn move_head(&mut self, id: usize, head: u32) -> Result<(), &'static str> {
        let queue =
            self.completion_queues.get_mut(id).and_then(Option::as_mut).ok_or("a doorbell of no queue")?;
        let posted = distance(queue.head, queue.tail, queue.entries);
        if head >= queue.entries || !(1..=posted).contains(&distance(queue.head, head, queue.entries)) {
            return Err("a head that stands still or passes the tail");
        }
        queue.head = head;
        self.counters.completion_doorbells += u64::from(id != 0);
        Ok(())
    }

    /// Serves the I/O queues in turn.
    pub fn run_io(&mut self, limit: usize) -> usize {
        let mut count = 0;
        loop {
            let before = count;
            for queue in 1..=self.granted_pairs {
                count += usize::from(count < limit && self.is_running() && self.run_one(queue));
            }
            if count == before {
                return count;
            }
        }
    }

    /// Carries out one of a queue's commands, if there is one and its completion has room.
    fn run_one(&mut self, id: u16) -> bool {
        if let Err(Failure { rule: Some(rule), .. }) = self.fetch(id) {
            self.expect(false, rule);
        }
        let Some(queue) = &mut self.submission_queues[usize::from(id)] else { return false };
        let completions = &self.completion_queues[usize::from(queue.completion_queue)];
        if queue.fetched.is_empty() || completions.as_ref().is_none_or(CompletionQueue::is_full) {
            return false;
        }
        let shuffled = matches!(self.config.pace, Pace::Shuffled { .. });
        let index = if shuffled { self.rng.usize(..queue.fetched.len()) } else { 0 };
        let command = queue.fetched.swap_remove_front(index).expect("the index is in range");
        queue.mark(command.id.get(), false);
        if id != 0 && self.hangs(id, &command) {
            return true;
        }
        self.audit_start(id, &command);
        let outcome =
            if id == 0 { self.execute_admin(&command) } else { self.execute_io(&command).map(|()| 0) };
        self.complete(id, command.id.get(), outcome);
        true
    }

    fn fetch(&mut self, id: u16) -> Result<(), Failure> {
        let Some(queue) = &mut self.submission_queues[usize::from(id)] else { return Ok(()) };
        while queue.head != queue.tail {
            super::require(self.bus_master, Status::INTERNAL_ERROR, "a command without bus mastering")?;
            let command: Command =
                self.iommu.load(queue.iova + u64::from(queue.head) * size_of::<Command>() as u64)?;
            queue.head = (queue.head + 1) % queue.entries;
            queue.fetched.push_back(command);
            let fresh = queue.mark(command.id.get(), true) && command.id != u16::MAX;
            super::require(fresh, Status::COMMAND_ID_CONFLICT, "a command id that is in use or reserved")?;
        }
        Ok(())
    }

    pub fn complete(&mut self, queue_id: u16, id: u16, outcome: Result<u32, Failure>) {
        if let Err(Failure { rule: Some(rule), .. }) = outcome {
            self.expect(false, rule);
        }
        let source = self.submission_queues[usize::from(queue_id)].as_ref().expect("the queue exists");
        let queue =
            self.completion_queues[usize::from(source.completion_queue)].as_mut().expect("so does its pair");
        let status = outcome.map_or_else(|failure| failure.status, |_| Status::SUCCESS);
        let completion = Completion {
            result: u64::from(outcome.unwrap_or(0)).into(),
            sq_head: (source.head as u16).into(),
            sq_id: queue_id.into(),
            id: id.into(),
            status: (status.to_wire() | queue.phase).into(),
        };
        let iova = queue.iova + u64::from(queue.tail) * size_of::<Completion>() as u64;
        queue.tail = (queue.tail + 1) % queue.entries;
        queue.phase ^= u16::from(queue.tail == 0);
        // The last dword holds the phase tag, and so goes last.
        let (body, tag) = completion.as_bytes().split_at(12);
        let written = self.iommu.write(iova, body).and_then(|()| {
            std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
            self.iommu.write(iova + 12, tag)
        });
        self.expect(written.is_ok(), "a completion queue is not mapped");
    }
}
