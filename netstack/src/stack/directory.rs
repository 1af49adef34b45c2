//! Which core owns each connection of an interface. Any core may receive any segment, and reads this with
//! no lock.

use std::sync::atomic::Ordering;

use crate::sync::{AtomicU32, AtomicU64, sized};

/// An entry is a flow's keyed hash with its owner in place of the low bits, or 0.
const OWNER_BITS: u64 = 0xff;
const WAYS: usize = sized(8, 2);
const HOST_BUCKETS: usize = sized(4096, 1);

/// One cache line.
#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; WAYS]);

pub(super) struct Directory {
    buckets: Box<[Bucket]>,
    /// How many connections each host, by its hash, has opened.
    turns: Box<[AtomicU32]>,
    cores: usize,
}

impl Directory {
    pub fn new(cores: usize, connections: usize) -> Self {
        let buckets = (2 * connections / WAYS).next_power_of_two();
        Self {
            buckets: (0..buckets).map(|_| Bucket::default()).collect(),
            turns: (0..HOST_BUCKETS as u32).map(AtomicU32::new).collect(),
            cores,
        }
    }

    #[inline]
    fn places(&self, flow: u64) -> impl Iterator<Item = &AtomicU64> {
        [flow >> 8, flow >> 36]
            .into_iter()
            .flat_map(|bits| &self.buckets[bits as usize & (self.buckets.len() - 1)].0)
    }

    #[inline]
    pub fn owner(&self, flow: u64) -> Option<usize> {
        let mut entries = self.places(flow).map(|entry| entry.load(Ordering::Acquire));
        entries.find(|entry| entry & !OWNER_BITS == key(flow)).map(|entry| (entry & OWNER_BITS) as usize)
    }

    /// Returns false if there is no room.
    pub fn claim(&self, flow: u64, owner: usize) -> bool {
        let entry = key(flow) | owner as u64;
        self.places(flow)
            .any(|place| place.compare_exchange(0, entry, Ordering::AcqRel, Ordering::Relaxed).is_ok())
    }

    pub fn release(&self, flow: u64, owner: usize) {
        let entry = key(flow) | owner as u64;
        self.places(flow)
            .any(|place| place.compare_exchange(entry, 0, Ordering::AcqRel, Ordering::Relaxed).is_ok());
    }

    /// The core for a host's next connection. Taking turns spreads its queues evenly, whatever RSS makes of
    /// them, and although the first, the admin queue, is idle.
    pub fn next_core_for(&self, host: u64) -> usize {
        self.turns[host as usize % HOST_BUCKETS].fetch_add(1, Ordering::Relaxed) as usize % self.cores
    }
}

#[inline]
fn key(flow: u64) -> u64 {
    flow & !OWNER_BITS | 1 << 63
}
