//! The load, from Connect to shutdown, as a step.

use std::fmt::Display;
use std::rc::Rc;

use hdrhistogram::Histogram;
use shunt_fabric::host::Options;
use shunt_netstack::Nanos;

use super::worker::Worker;
use super::{LoadConfig, LoadReport};
use crate::Error;
use crate::control::summarise;
use crate::engine::histogram;
use crate::host::{self, Carrier, Completion, Digests, Pump};

/// When verifying, each worker keeps to this many extents, so that most reads find one that was written.
const VERIFIED_EXTENTS: u64 = 256;

pub(crate) struct Generator {
    host: Pump<Box<Worker>>,
    config: LoadConfig,
    rng: fastrand::Rng,
    report: LoadReport,
    latency: Histogram<u64>,
    started: Option<Nanos>,
    last_answer: Nanos,
    stopping: bool,
}

impl Generator {
    pub fn new(carrier: Box<dyn Carrier>, config: &LoadConfig, seed: u64) -> Result<Self, Error> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let options = Options {
            io_queues: config.queues as u16,
            depth: config.depth as u16,
            digests: Digests { header: config.digests, data: config.digests },
            // A load is there to show faults, not to ride them out.
            reconnect_ms: 0,
            retries: 0,
            keys: config.keys.clone(),
            ..Options::new(config.host.clone(), rng.u128(1..).to_ne_bytes(), config.subsystem.clone())
        };
        Ok(Self {
            host: Pump::new(options, carrier).map_err(Error::general)?,
            config: config.clone(),
            rng,
            report: LoadReport::default(),
            latency: histogram(),
            started: None,
            last_answer: 0,
            stopping: false,
        })
    }

    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        self.host.initiator.shut_down();
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.host.initiator.ending(), Some(host::Error::ShutDown))
    }

    #[cfg(feature = "sim")]
    pub fn completed(&self) -> u64 {
        self.report.reads + self.report.writes
    }

    #[cfg(feature = "sim")]
    pub fn deadline(&self) -> Nanos {
        self.host.deadline().unwrap_or(Nanos::MAX)
    }

    pub fn report(&self) -> LoadReport {
        let elapsed_ns = self.started.map_or(0, |started| self.last_answer - started);
        LoadReport { elapsed_ns, latency: summarise(&self.latency), ..self.report.clone() }
    }

    /// Returns whether there was any work.
    pub fn step(&mut self, now: Nanos) -> Result<bool, Error> {
        let busy = self.host.receive(now);
        let outcome = self.refill(now);
        if outcome.is_err() {
            self.host.abandon(now);
        }
        outcome.map(|()| self.host.transmit(now) || busy)
    }

    fn refill(&mut self, now: Nanos) -> Result<(), Error> {
        if let Some(error) = self.host.initiator.ending().filter(|_| !self.has_ended()) {
            return Err(self.failure(error));
        }
        if self.started.is_none() && self.host.initiator.is_live() && !self.stopping {
            self.start(now)?;
        }
        while let Some(Completion { queue, buffer: worker, result, .. }) = self.host.initiator.completion() {
            result.map_err(|failure| self.failure(format_args!("an I/O command failed: {failure}")))?;
            if worker.mismatch {
                return Err(self.failure(format_args!("block {} read back wrong", worker.lba)));
            }
            *(if worker.reading { &mut self.report.reads } else { &mut self.report.writes }) += 1;
            self.report.verified += u64::from(worker.checked);
            self.latency.saturating_record(now - worker.since);
            self.last_answer = now;
            if !self.stopping {
                self.submit(now, queue, worker)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, now: Nanos) -> Result<(), Error> {
        let namespace = self.host.initiator.namespace();
        let LoadConfig { queues, depth, io_size, verify, .. } = self.config;
        let blocks = (io_size as u64).div_ceil(namespace.block_size.into());
        let extents = namespace.blocks / blocks / (queues * depth) as u64;
        if extents == 0 {
            return Err(
                self.failure(format!("the namespace does not take that many commands of {io_size} bytes"))
            );
        }
        let extents = if verify { extents.min(VERIFIED_EXTENTS) } else { extents };
        let mut filler = vec![0; io_size];
        fastrand::Rng::with_seed(1).fill(&mut filler);
        let filler = Rc::from(filler);
        (self.started, self.last_answer) = (Some(now), now);
        (0..queues * depth).try_for_each(|number| {
            let worker = Worker::new(number as u64, extents, blocks, &filler, verify);
            self.submit(now, number / depth, Box::new(worker))
        })
    }

    #[inline]
    fn submit(&mut self, now: Nanos, queue: usize, mut worker: Box<Worker>) -> Result<(), Error> {
        let op = worker.next(now, &self.config, &mut self.rng);
        self.host.initiator.submit(queue, op, worker, 0).map_err(|refusal| self.failure(refusal))
    }

    #[cold]
    fn failure(&self, cause: impl Display) -> Error {
        Error::general(format!("{}: {cause}", self.config.target))
    }
}
