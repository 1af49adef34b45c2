//! One core's requests to a file, from start to finish.

use std::fs::File;
use std::sync::Arc;
use std::{io, mem};

use shunt_netstack::{Buf, Nanos};
use shunt_nvme_spec::Status;

use super::disk::Disk;
use super::job::{Job, Next};
use super::ring::{DEPTH, Ring, SYNC, Uring};
use crate::backend::complaints::Complaints;
use crate::backend::{Abilities, Backend, Finished, Request, Shape, Started};

const POLL_BUDGET: usize = 64;

pub(super) struct Queue {
    ring: Ring,
    disk: Arc<Disk>,
    sync_handle: File,
    /// By slot, each with its token.
    jobs: Box<[(u64, Job)]>,
    free: Vec<usize>,
    /// Slots that end with the sync in flight. There is only one at a time: of two, the kernel would tell
    /// only one of an error.
    syncing: Vec<usize>,
    /// Slots that came too late for it, and will share the next.
    awaiting_sync: Vec<usize>,
    /// As of the last `start` or `poll`.
    now: Nanos,
    complaints: Complaints,
}

impl Queue {
    pub fn new(uring: Uring, disk: Arc<Disk>, sync_handle: File) -> Self {
        Self {
            ring: Ring::new(uring),
            complaints: Complaints::new(disk.name()),
            disk,
            sync_handle,
            jobs: vec![(0, Job::FLUSH); DEPTH].into(),
            free: (0..DEPTH).rev().collect(),
            syncing: Vec::with_capacity(DEPTH),
            awaiting_sync: Vec::with_capacity(DEPTH),
            now: 0,
        }
    }

    /// Takes a request's next step, and returns its status if that was its last.
    fn proceed(&mut self, slot: usize, next: Next) -> Option<Status> {
        match next {
            Next::Call(call) => self.ring.push(slot, &self.disk.file, call),
            Next::Sync => self.awaiting_sync.push(slot),
            Next::Done => return Some(Status::SUCCESS),
            Next::Failed { errno } => return Some(self.failure(self.jobs[slot].1, errno)),
        }
        None
    }

    #[cold]
    fn failure(&mut self, job: Job, errno: i32) -> Status {
        if job.may_have_lost_writes(errno) {
            self.lose_writes(errno);
        }
        let cause = io::Error::from_raw_os_error(errno);
        self.complaints.limited(self.now, format_args!("cannot {}: {cause}", job.verb()));
        job.status(errno)
    }

    #[cold]
    fn lose_writes(&mut self, errno: i32) {
        if self.disk.note_lost_writes() {
            let cause = io::Error::from_raw_os_error(errno);
            self.complaints.always(format_args!(
                "a flush failed ({cause}), so writes may be lost; every flush fails until shunt is restarted"
            ));
        }
    }

    fn end_sync(&mut self, result: Result<u32, i32>, finished: &mut Vec<Finished>) {
        if let Err(errno) = result {
            self.lose_writes(errno);
        }
        let status = if self.disk.has_lost_writes() { Status::WRITE_FAULT.dnr() } else { Status::SUCCESS };
        while let Some(slot) = self.syncing.pop() {
            finished.push(self.end(slot, status));
        }
    }

    fn end(&mut self, slot: usize, status: Status) -> Finished {
        self.free.push(slot);
        Finished { token: self.jobs[slot].0, status, data: mem::take(self.ring.data(slot)) }
    }
}

impl Backend for Queue {
    fn shape(&self) -> Shape {
        Shape::Pages
    }

    fn abilities(&self) -> Abilities {
        Abilities { long_zeroes: true, ..Abilities::default() }
    }

    fn start(&mut self, now: Nanos, token: u64, request: Request, data: &mut Vec<Buf>) -> Started {
        self.now = now;
        let Some(slot) = self.free.pop() else { return Started::Busy };
        let job = Job::new(request, self.disk.block_size, self.disk.direct);
        self.jobs[slot] = (token, job);
        *self.ring.data(slot) = mem::take(data);
        let Some(status) = self.proceed(slot, job.next()) else { return Started::InFlight };
        *data = self.end(slot, status).data;
        Started::Done(status)
    }

    fn submit(&mut self) {
        if self.syncing.is_empty() && !self.awaiting_sync.is_empty() {
            mem::swap(&mut self.syncing, &mut self.awaiting_sync);
            self.ring.push_sync(&self.sync_handle);
        }
        if let Err(error) = self.ring.submit() {
            self.complaints.limited(self.now, format_args!("io_uring takes no work for now: {error}"));
        }
    }

    fn poll(&mut self, now: Nanos, finished: &mut Vec<Finished>) {
        if self.free.len() == DEPTH {
            return;
        }
        self.now = now;
        for _ in 0..POLL_BUDGET {
            let Some((slot, result)) = self.ring.pop() else { break };
            if slot == SYNC {
                self.end_sync(result, finished);
                continue;
            }
            let next = self.jobs[slot].1.advance(result);
            if let Some(status) = self.proceed(slot, next) {
                finished.push(self.end(slot, status));
            }
        }
        // Later steps must not wait for the core to start something new.
        self.submit();
    }

    fn copied_bytes(&self) -> u64 {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::paths::PathEntry;
    use crate::backend::tests::run;

    #[test]
    fn after_one_flush_has_failed_none_succeeds_on_any_core() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("disk");
        let entry = PathEntry { path, size: Some(4096), block_size: 512, read_only: false };
        let disk = Arc::new(Disk::open(entry).unwrap());
        let queue = |sync_handle| Queue::new(Uring::new().unwrap(), disk.clone(), sync_handle);
        // A pipe cannot be synced.
        let pipe = std::os::fd::OwnedFd::from(io::pipe().unwrap().0);
        let (mut sound, mut failing) = (queue(disk.sync_handle().unwrap()), queue(pipe.into()));
        let flush = |queue: &mut Queue| run(queue, Request::Flush, &mut Vec::new());
        assert_eq!((flush(&mut sound), disk.sync()), (Status::SUCCESS, Ok(())));
        assert_eq!([flush(&mut failing), flush(&mut sound)], [Status::WRITE_FAULT.dnr(); 2]);
        assert!(disk.sync().unwrap_err().contains("an earlier flush failed"));
    }
}
