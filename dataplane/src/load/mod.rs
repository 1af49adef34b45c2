//! A host that keeps a target busy with random reads and writes, for the demo and for benchmarks.
//!
//! **It overwrites the first namespace of the subsystem**, unless it only reads.

mod generator;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use shunt_fabric::keys::HostKeys;
use shunt_fabric::limits::{MAX_IO_QUEUES, MAX_QUEUE_SIZE, MAX_TRANSFER};

pub(crate) use self::generator::Generator;
use crate::config::{Nqn, XdpConfig};
use crate::host::Link;
use crate::runtime::random_secret;
use crate::stats::Latency;
use crate::{Error, step};

#[derive(Clone, Debug)]
pub struct LoadConfig {
    /// An interface and the host's own address on it. Without, the host uses kernel sockets.
    pub link: Option<(XdpConfig, IpAddr)>,
    pub target: SocketAddr,
    pub subsystem: Nqn,
    pub host: Nqn,
    pub keys: HostKeys,
    pub queues: usize,
    /// Commands in flight on each queue.
    pub depth: usize,
    pub io_size: usize,
    pub read_percent: u8,
    pub digests: bool,
    /// Compare each read with what was last written there.
    pub verify: bool,
    pub cpu: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    pub reads: u64,
    pub writes: u64,
    /// Reads that were compared with an earlier write.
    pub verified: u64,
    /// Since the first I/O.
    pub elapsed_ns: u64,
    pub latency: Latency,
}

/// A host on a thread of its own. Dropping it stops it too.
pub struct Load {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<LoadReport, Error>>>,
}

impl Load {
    /// Returns once I/O runs.
    pub fn start(config: &LoadConfig) -> Result<Self, Error> {
        config.check()?;
        let (stop, (started, has_started)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let (config, flag) = (config.clone(), Arc::clone(&stop));
        let thread =
            thread::Builder::new().name("shunt-load".into()).spawn(move || run(&config, &flag, started));
        let thread = thread.map_err(|error| Error::general(format!("cannot start a thread: {error}")))?;
        let load = Self { stop, thread: Some(thread) };
        match has_started.recv() {
            Ok(()) => Ok(load),
            Err(_) => Err(load.stop().expect_err("only a failure ends a load unasked")),
        }
    }

    /// Whether it has ended on its own. [`stop`](Self::stop) says why.
    pub fn failed(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Waits for the commands in flight, and shuts the controller down.
    pub fn stop(mut self) -> Result<LoadReport, Error> {
        self.halt().expect("it is stopped once")
    }

    fn halt(&mut self) -> Option<Result<LoadReport, Error>> {
        self.stop.store(true, Ordering::Relaxed);
        Some(self.thread.take()?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.halt();
    }
}

impl LoadConfig {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let limits = [
            ("queues", self.queues, usize::from(MAX_IO_QUEUES)),
            ("depth", self.depth, usize::from(MAX_QUEUE_SIZE) - 1),
            ("I/O size", self.io_size, MAX_TRANSFER as usize),
        ];
        match limits.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value)) {
            Some((name, value, most)) => {
                Err(Error::general(format!("the load's {name} must be 1 to {most}, not {value}")))
            }
            None => Ok(()),
        }
    }
}

fn run(config: &LoadConfig, stop: &AtomicBool, started: mpsc::Sender<()>) -> Result<LoadReport, Error> {
    if let Some(cpu) = config.cpu {
        step::pin(&[cpu])
            .map_err(|error| Error::general(format!("cannot run the load on CPU {cpu}: {error}")))?;
    }
    let link = match &config.link {
        Some((xdp, address)) => Link::on_interface(xdp, *address, 1).map_err(Error::general)?.remove(0),
        None => Link::kernel(),
    };
    let seed = u128::from_ne_bytes(random_secret()?) as u64;
    let mut generator = Generator::new(link.open(config.target).map_err(Error::general)?, config, seed)?;
    let mut started = Some(started);
    while !generator.has_ended() {
        if stop.load(Ordering::Relaxed) {
            generator.stop();
        }
        let busy = generator.step(step::now())?;
        if let Some(started) = started.take_if(|_| generator.is_running()) {
            let _ = started.send(());
        }
        // Without a CPU of its own, it may be keeping the target from this one.
        if !busy && config.cpu.is_none() {
            thread::yield_now();
        }
    }
    Ok(generator.report())
}
