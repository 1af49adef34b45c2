//! A host that knows what every block of its namespace should hold, and drops its connections now and then.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use shunt_dataplane::host::{Digests, Host, Link, Op, Options};
use shunt_dataplane::sim;

use crate::server::ADDRESS;

const BLOCK: usize = 512;
const QUEUES: usize = 2;
/// Each has one command at a time, on blocks of its own.
const WORKERS: usize = 16;
const BLOCKS_EACH: usize = 4096;
pub const VERIFIED_BYTES: u64 = (WORKERS * BLOCKS_EACH * BLOCK) as u64;
const MAX_REPORTED: u64 = 20;

#[derive(Default)]
pub struct Tally {
    pub commands: AtomicU64,
    /// In blocks, as is the next.
    pub verified: AtomicU64,
    pub mismatches: AtomicU64,
    pub reconnects: AtomicU64,
    pub is_over: AtomicBool,
}

#[derive(Clone, Copy)]
struct Job {
    op: Op,
    lba: usize,
    blocks: usize,
}

/// What seeds each block's bytes, once the commands in flight have ended. 0 stands for zeros.
struct Model {
    seeds: Vec<u64>,
    rng: Rng,
}

impl Model {
    fn next(&mut self, worker: usize) -> Job {
        let most = [1, 8, 16, 64, 256][self.rng.usize(..5)];
        let blocks = self.rng.usize(1..=most);
        let first = worker * BLOCKS_EACH + self.rng.usize(..=BLOCKS_EACH - blocks);
        let (lba, seeds) = (first as u64, &mut self.seeds[first..first + blocks]);
        let op = match self.rng.u8(..100) {
            0 => Op::Flush,
            1..4 => {
                seeds.fill(0);
                Op::WriteZeroes { lba, blocks: blocks as u32 }
            }
            4..8 => Op::Compare { lba },
            8..50 => {
                seeds.fill_with(|| self.rng.u64(1..));
                Op::Write { lba, fua: self.rng.u8(..20) == 0 }
            }
            _ => Op::Read { lba },
        };
        Job { op, lba: first, blocks }
    }

    fn data(&self, job: Job) -> Vec<u8> {
        let mut data = vec![0; job.blocks * BLOCK];
        let blocks = data.chunks_mut(BLOCK).zip(&self.seeds[job.lba..]);
        blocks.filter(|&(_, &seed)| seed != 0).for_each(|(block, &seed)| Rng::with_seed(seed).fill(block));
        data
    }

    fn submit(&self, host: &mut Host, worker: usize, job: Job) -> Result<()> {
        let data = if let Op::Read { .. } = job.op { vec![0xee; job.blocks * BLOCK] } else { self.data(job) };
        host.submit(worker % QUEUES, job.op, data, worker as u64)
            .map_err(|refused| anyhow!("{}", refused.reason))
    }

    fn verify(&self, nsid: u32, job: Job, found: &[u8], tally: &Tally) {
        tally.verified.fetch_add(job.blocks as u64, Relaxed);
        for (lba, (found, expected)) in (job.lba..).zip(found.chunks(BLOCK).zip(self.data(job).chunks(BLOCK)))
        {
            if found != expected && tally.mismatches.fetch_add(1, Relaxed) < MAX_REPORTED {
                eprintln!("block {lba} of namespace {nsid} read back wrong");
            }
        }
    }
}

/// A controller lasts up to twice `life`. What was in flight at its end is sent again, as any host would.
pub fn run(nsid: u32, life: Duration, tally: &Tally) -> Result<()> {
    let name = format!("nqn.2026-12.org.example:soak-{nsid}").parse()?;
    let mut options = Options::new(name, [nsid as u8; 16], sim::subsystem());
    (options.nsid, options.io_queues) = (Some(nsid), QUEUES as u16);
    // A connection that the target drops is a fault, and so is not ridden out.
    options.reconnect_ms = 0;
    let mut model = Model { seeds: vec![0; WORKERS * BLOCKS_EACH], rng: Rng::with_seed(nsid.into()) };
    let mut jobs: Vec<_> = (0..WORKERS).map(|worker| model.next(worker)).collect();
    loop {
        options.digests = Digests { header: model.rng.bool(), data: model.rng.bool() };
        options.sq_flow_control = model.rng.bool();
        let mut host = Host::connect(Link::kernel(), ADDRESS, &options)?;
        jobs.iter().enumerate().try_for_each(|(worker, &job)| model.submit(&mut host, worker, job))?;
        let until = Instant::now() + life.mul_f64(2.0 * model.rng.f64());
        while Instant::now() < until {
            if tally.is_over.load(Relaxed) {
                return Ok(host.shut_down()?);
            }
            host.wait(Duration::from_millis(10))?;
            while let Some(completion) = host.completion() {
                let (worker, job) = (completion.tag as usize, jobs[completion.tag as usize]);
                completion
                    .result
                    .map_err(|failure| anyhow!("{:?} on namespace {nsid}: {failure}", job.op))?;
                if let Op::Read { .. } = job.op {
                    model.verify(nsid, job, &completion.buffer, tally);
                }
                tally.commands.fetch_add(1, Relaxed);
                jobs[worker] = model.next(worker);
                model.submit(&mut host, worker, jobs[worker])?;
            }
        }
        host.send();
        tally.reconnects.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_bit_is_one_mismatch() {
        let (model, tally) = (Model { seeds: vec![0, 7, 8], rng: Rng::with_seed(1) }, Tally::default());
        let job = Job { op: Op::Read { lba: 0 }, lba: 0, blocks: 3 };
        let mut found = model.data(job);
        found[2 * BLOCK] ^= 1;
        model.verify(1, job, &found, &tally);
        assert_eq!((tally.verified.into_inner(), tally.mismatches.into_inner()), (3, 1));
    }
}
