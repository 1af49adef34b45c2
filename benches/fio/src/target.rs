//! A target, through a host for each job.
//!
//! A host works only while it is polled, and on AF_XDP it also passes on its neighbours' packets. But a job may
//! start late, pause or end early. So a job that waits polls the hosts that are neglected, and a thread does that
//! now and then, for the keep-alives, in case no job is waiting.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use shunt_dataplane::host::{self, Error, Host, Link, Op, Refusal, Status};

use crate::device::{Command, Device, Ended, Failure, Geometry, Kind, Queue};
use crate::ffi::{Memory, MovableHost, Window};
use crate::settings::Way;
use crate::share::{Member, lock};

/// More commands than this wait in the job.
const MAX_DEPTH: u16 = 4096;
const NEGLECT: Duration = Duration::from_micros(50);
const ROUNDS: Duration = Duration::from_millis(100);

/// Aligned, so that no two jobs write to one cache line.
#[repr(align(128))]
struct Station {
    host: Mutex<MovableHost>,
    /// When its job last polled it, in nanoseconds since the epoch.
    polled: AtomicU64,
}

struct Stations {
    all: Vec<Station>,
    epoch: Instant,
}

impl Stations {
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    fn poll_neglected(&self, now: u64) {
        for station in &self.all {
            if now > station.polled.load(Ordering::Relaxed) + NEGLECT.as_nanos() as u64
                && let Ok(mut host) = station.host.try_lock()
            {
                // Completions and errors stay in the host, for its job.
                let _ = host.0.poll();
            }
        }
    }
}

pub struct Hosts {
    stations: Arc<Stations>,
    /// The thread ends when the sender is dropped.
    keeper: (mpsc::Sender<()>, JoinHandle<()>),
}

impl Hosts {
    pub fn connect(members: &[Member]) -> Result<Self> {
        let count = members.len();
        let links = match &members[0].place.way {
            Way::Xdp(xdp) => Link::xdp(xdp, count)
                .with_context(|| format!("cannot open {} for {count} job(s)", members[0].place.way))?,
            Way::Rdma => members.iter().map(|_| Link::rdma()).collect(),
            _ => members.iter().map(|_| Link::kernel()).collect(),
        };
        let hosts = together(links.into_iter().zip(members), |(link, member), meeting| {
            let mut host = connect(link, member);
            meeting.wait(host.as_mut().ok());
            host
        });
        let station = |host: Result<_>| Ok(Station { host: Mutex::new(host?), polled: AtomicU64::new(0) });
        let all = hosts.into_iter().map(station).collect::<Result<_>>()?;
        let stations = Arc::new(Stations { all, epoch: Instant::now() });

        let ((stop, stopped), kept) = (mpsc::channel(), stations.clone());
        let keeper = thread::Builder::new().spawn(move || {
            while stopped.recv_timeout(ROUNDS) == Err(RecvTimeoutError::Timeout) {
                kept.poll_neglected(kept.now());
            }
        });
        Ok(Self { stations, keeper: (stop, keeper.context("cannot start a thread")?) })
    }
}

fn connect(link: Link, member: &Member) -> Result<MovableHost> {
    let (address, options) = member.place.target.as_ref().expect("a link's members have targets");
    let mut options = options.clone();
    options.depth = member.commands.min(MAX_DEPTH);
    Host::connect(link, *address, &options).map(MovableHost).map_err(|error| {
        let hint = match &error {
            Error::Failed { status, .. } if status.code() == Status::CONNECT_INVALID_HOST => {
                format!(": this host is {}, and `hostnqn` names another", options.host)
            }
            _ => String::new(),
        };
        anyhow!("{} at {address}: {error}{hint}", options.subsystem)
    })
}

/// Counts the hosts that are still in a blocking call.
struct Meeting(AtomicUsize);

impl Meeting {
    /// Passes on the others' packets until they have all come.
    fn wait(&self, mut host: Option<&mut MovableHost>) {
        self.0.fetch_sub(1, Ordering::Relaxed);
        while let Some(host) = host.as_mut().filter(|_| self.0.load(Ordering::Relaxed) > 0) {
            let _ = host.0.poll();
            thread::yield_now();
        }
    }
}

/// Does `work` for all at once, each on a thread.
fn together<T: Send, R: Send>(
    items: impl ExactSizeIterator<Item = T>,
    work: impl Fn(T, &Meeting) -> R + Sync,
) -> Vec<R> {
    let (meeting, work) = (&Meeting(AtomicUsize::new(items.len())), &work);
    thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(move || work(item, meeting))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a host has panicked")).collect()
    })
}

impl Device for Hosts {
    fn queue(&mut self, seat: usize) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue { stations: self.stations.clone(), seat, memory: None }))
    }

    fn close(self: Box<Self>) -> Result<()> {
        let (stop, keeper) = self.keeper;
        drop(stop);
        keeper.join().expect("a host has panicked");
        let outcomes = together(self.stations.all.iter(), |station, meeting| {
            let mut host = lock(&station.host);
            let outcome = host.0.shut_down();
            meeting.wait(Some(&mut host));
            outcome
        });
        outcomes.into_iter().collect::<Result<(), _>>().context("cannot shut the controller down")
    }
}

struct HostQueue {
    stations: Arc<Stations>,
    seat: usize,
    memory: Option<Arc<Memory>>,
}

impl Queue for HostQueue {
    fn geometry(&self) -> Geometry {
        let host = &lock(&self.stations.all[self.seat].host).0;
        let &host::Namespace { block_size, blocks, .. } = host.namespace();
        Geometry { block_size, blocks, max_transfer: host.controller().max_transfer }
    }

    fn set_memory(&mut self, memory: Arc<Memory>) -> Result<()> {
        self.memory = Some(memory);
        Ok(())
    }

    fn send(&mut self, commands: &mut VecDeque<Command>, ended: &mut Ended) {
        let host = &mut lock(&self.stations.all[self.seat].host).0;
        while let Some(&Command { tag, kind, lba, blocks, start, len }) = commands.front() {
            let op = match kind {
                Kind::Read => Op::Read { lba },
                Kind::Write { fua } => Op::Write { lba, fua },
                Kind::Trim => Op::Trim { lba, blocks },
                Kind::Flush => Op::Flush,
            };
            let window = Window::new(self.memory.clone(), start, len);
            match host.submit(0, op, window, tag.into()).map_err(|refused| refused.reason) {
                Ok(()) => {}
                Err(Refusal::Full) => break,
                Err(Refusal::Ended) => {
                    collect(host, ended);
                    ended.push((tag, Err(loss(host))));
                }
                Err(cause) => ended.push((tag, Err(Failure::invalid(cause)))),
            }
            commands.pop_front();
        }
        host.send();
    }

    fn poll(&mut self, ended: &mut Ended) {
        let (station, now) = (&self.stations.all[self.seat], self.stations.now());
        station.polled.store(now, Ordering::Relaxed);
        {
            let host = &mut lock(&station.host).0;
            // An error comes only when no command is left, and the next one reports it.
            let _ = host.poll();
            collect(host, ended);
        }
        if ended.is_empty() {
            self.stations.poll_neglected(now);
        }
    }
}

fn collect(host: &mut Host<Window>, ended: &mut Ended) {
    let mut interrupted = Vec::new();
    while let Some(completion) = host.completion() {
        let tag = completion.tag as u32;
        match completion.result {
            Ok(_) => ended.push((tag, Ok(()))),
            Err(host::Failure::Interrupted) => interrupted.push(tag),
            Err(failure) => ended.push((tag, Err(Failure::io(failure)))),
        }
    }
    ended.extend(interrupted.into_iter().map(|tag| (tag, Err(loss(host)))));
}

/// The host names the cause once its completions have been taken.
fn loss(host: &mut Host<Window>) -> Failure {
    match host.poll() {
        Err(cause) => Failure::io(format_args!("the controller is lost: {cause}")),
        Ok(_) => Failure::io(host::Failure::Interrupted),
    }
}
