//! The driver against the strict in-memory drive, and set-up against a made-up sysfs.

mod layouts;
mod lifecycle;
mod queue;
mod quirks;
mod strictness;
mod sysfs;

use std::sync::Arc;

use shunt_nvme_spec::Status;

use crate::sim::{NSID, Pace, SimConfig, SimDrive};
use crate::{Addressing, Controller, Device, Namespace, Op, QueuePair, Queues, Refusal};

const MEMORY: usize = 4 << 20;
const EVERY_ADDRESSING: [Addressing; 3] = [Addressing::Prp, Addressing::DwordSgl, Addressing::ByteSgl];

type Piece = (u64, u32);

fn stepped() -> SimConfig {
    SimConfig { pace: Pace::Stepped, ..SimConfig::default() }
}

fn write(lba: u64, blocks: u32) -> Op {
    Op::Write { lba, blocks, fua: false }
}

fn read(lba: u64, blocks: u32) -> Op {
    Op::Read { lba, blocks, fua: false }
}

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A running drive, one of its queues, and [`MEMORY`] bytes at `base` for data.
struct Rig {
    drive: Arc<SimDrive>,
    controller: Controller,
    queue: QueuePair,
    namespace: Namespace,
    base: u64,
}

impl Rig {
    fn new(config: SimConfig) -> Self {
        Self::on(SimDrive::new(SimConfig { transition_reads: 0, ..config }))
    }

    fn on(drive: Arc<SimDrive>) -> Self {
        let mut controller = Controller::start(drive.clone(), Queues::for_cores(1)).unwrap();
        let (queue, namespace) = (controller.take_queues().remove(0), controller.namespace(NSID).unwrap());
        Self { base: drive.allocate(MEMORY).unwrap().iova(), drive, controller, queue, namespace }
    }

    fn submit(&mut self, token: u64, op: Op, pieces: &[Piece]) -> Result<(), Refusal> {
        self.queue.submit(token, &self.namespace, op, pieces.iter().copied())
    }

    fn poll(&mut self) -> Vec<(u64, Status)> {
        let mut done = Vec::new();
        self.queue.poll(usize::MAX, |token, status| done.push((token, status)));
        done
    }

    fn drain(&mut self) -> Vec<(u64, Status)> {
        self.queue.kick();
        let mut done = self.poll();
        for _ in 0..10_000 {
            if self.queue.is_idle() {
                return done;
            }
            self.drive.step(3);
            done.extend(self.poll());
        }
        panic!("the queue never drains");
    }

    fn run(&mut self, op: Op, pieces: &[Piece]) {
        self.submit(7, op, pieces).unwrap();
        assert_eq!(self.drain(), [(7, Status::SUCCESS)], "{:?}", self.drive.take_violations());
    }

    fn scatter(&self, pieces: &[Piece], mut bytes: &[u8]) {
        for &(iova, len) in pieces {
            self.drive.poke(iova, bytes.split_off(..len as usize).unwrap());
        }
    }

    fn gather(&self, pieces: &[Piece]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &(iova, len) in pieces {
            let start = bytes.len();
            bytes.resize(start + len as usize, 0);
            self.drive.peek(iova, &mut bytes[start..]);
        }
        bytes
    }

    /// Writes blocks that hold nothing but `byte`.
    fn fill(&mut self, lba: u64, blocks: u32, byte: u8, fua: bool) {
        let piece = [(self.base, blocks * self.namespace.block_size())];
        self.scatter(&piece, &vec![byte; piece[0].1 as usize]);
        self.run(Op::Write { lba, blocks, fua }, &piece);
    }

    fn holds(&self, lba: u64, blocks: u32, byte: u8) -> bool {
        self.drive.contents(lba, blocks).iter().all(|&found| found == byte)
    }
}
