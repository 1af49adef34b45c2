//! The thread that does the cryptography of handshakes. Anyone who can connect can cause that work, so it is
//! bounded, addresses take turns, and the thread gives way to all others.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::mpsc;
use std::{io, thread};

use shunt_netstack::Nanos;

use super::{Control, Sequel};
use crate::mail::Post;
use crate::messages::Report;
use crate::step;

/// A connection has one job at a time, and a host may shake hands on all its queues at once.
const MAX_JOBS: usize = 4096;
const MAX_JOBS_PER_ADDRESS: usize = 1024;
/// On a CPU that it must share with a core, it then gets a tenth.
const NICENESS: i32 = 10;

type Job = Box<dyn FnOnce() -> Sequel + Send>;

/// Too much work waits already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Busy;

#[derive(Default)]
pub(super) struct Worker {
    jobs: Option<mpsc::Sender<(IpAddr, Job)>>,
    unfinished: Unfinished,
}

#[derive(Default)]
struct Unfinished {
    all: usize,
    by_address: BTreeMap<IpAddr, usize>,
}

impl Unfinished {
    fn add(&mut self, peer: IpAddr) -> Result<(), Busy> {
        if self.all == MAX_JOBS || self.by_address.get(&peer) == Some(&MAX_JOBS_PER_ADDRESS) {
            return Err(Busy);
        }
        self.all += 1;
        *self.by_address.entry(peer).or_default() += 1;
        Ok(())
    }

    fn remove(&mut self, peer: IpAddr) {
        let count = self.by_address.get_mut(&peer).expect("it was counted");
        (self.all, *count) = (self.all - 1, *count - 1);
        if *count == 0 {
            self.by_address.remove(&peer);
        }
    }
}

/// A line for each address. They are served in turn.
struct Lines<T> {
    lines: BTreeMap<IpAddr, VecDeque<T>>,
    turns: VecDeque<IpAddr>,
}

impl<T> Lines<T> {
    fn new() -> Self {
        Self { lines: BTreeMap::new(), turns: VecDeque::new() }
    }

    fn push(&mut self, (peer, job): (IpAddr, T)) {
        let line = self.lines.entry(peer).or_default();
        if line.is_empty() {
            self.turns.push_back(peer);
        }
        line.push_back(job);
    }

    fn pop(&mut self) -> Option<T> {
        let peer = self.turns.pop_front()?;
        let line = self.lines.get_mut(&peer).expect("it has a turn");
        let job = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&peer);
        } else {
            self.turns.push_back(peer);
        }
        job
    }
}

/// Ends with the control step, whatever still waits.
fn serve(jobs: &mpsc::Receiver<(IpAddr, Job)>, reports: &Post<Report>) {
    let mut lines = Lines::new();
    loop {
        match jobs.try_recv() {
            Ok(job) => lines.push(job),
            Err(mpsc::TryRecvError::Disconnected) => return,
            Err(mpsc::TryRecvError::Empty) => match lines.pop() {
                Some(job) => reports.send(Report::Worked(job())),
                None => jobs.recv().into_iter().for_each(|job| lines.push(job)),
            },
        }
    }
}

#[allow(unsafe_code)]
fn give_way() {
    // SAFETY: it takes no pointer. On Linux it changes this thread alone, and a failure costs only fairness.
    unsafe { libc::nice(NICENESS) };
}

impl Control {
    /// Starts the thread on `cpus`. Without one, as in a simulation, each job is done on the spot.
    pub fn start_worker(&mut self, reports: Post<Report>, cpus: Vec<usize>) -> io::Result<()> {
        let (jobs, waiting) = mpsc::channel();
        thread::Builder::new().name("shunt-crypto".into()).spawn(move || {
            step::settle_on(&cpus);
            give_way();
            serve(&waiting, &reports);
        })?;
        self.worker.jobs = Some(jobs);
        Ok(())
    }

    /// One address's jobs are done in order, and so are their sequels. The connection may have gone by then.
    pub(super) fn offload<T: Send + 'static>(
        &mut self,
        now: Nanos,
        peer: IpAddr,
        work: impl FnOnce() -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, Nanos, T) + Send + 'static,
    ) -> Result<(), Busy> {
        let Some(jobs) = &self.worker.jobs else {
            sequel(self, now, work());
            return Ok(());
        };
        self.worker.unfinished.add(peer)?;
        let job: Job = Box::new(move || {
            let outcome = work();
            Box::new(move |control, now| {
                control.worker.unfinished.remove(peer);
                sequel(control, now, outcome)
            })
        });
        jobs.send((peer, job)).expect("the thread outlives its sender");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn address(last: u8) -> IpAddr {
        [192, 0, 2, last].into()
    }

    #[test]
    fn an_address_with_many_jobs_delays_another_by_one() {
        let mut lines = Lines::new();
        [(1, 10), (1, 11), (1, 12), (2, 20), (3, 30), (2, 21)]
            .into_iter()
            .for_each(|(peer, job)| lines.push((address(peer), job)));
        assert_eq!(Vec::from_iter(iter::from_fn(|| lines.pop())), [10, 20, 30, 11, 21, 12]);
        assert!(lines.lines.is_empty());
    }

    #[test]
    fn jobs_are_bounded_for_each_address_and_in_all() {
        let mut unfinished = Unfinished::default();
        let mut fill = |peer| iter::from_fn(|| unfinished.add(address(peer)).ok()).count();
        assert_eq!([1, 2, 3, 4, 5].map(&mut fill), [1024, 1024, 1024, 1024, 0]);
        unfinished.remove(address(1));
        assert_eq!([2, 5, 5].map(|peer| unfinished.add(address(peer))), [Err(Busy), Ok(()), Err(Busy)]);
    }
}
