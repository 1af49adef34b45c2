//! One limit, which all cores draw on.
//!
//! A rate is kept as the time from which it is free. A command moves that on by what it costs, with one atomic
//! add, and so learns when its turn is. No core has a share of its own, so it does not matter where the load is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shunt_netstack::sync::AtomicU64;
use shunt_netstack::{MILLISECOND, Nanos, SECOND};

use crate::config::Limit;

/// How much unused time a rate saves up. A core that wakes late by less loses its hosts nothing.
const BURST: Nanos = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub commands: u32,
    pub bytes: u32,
}

/// On cache lines of its own, as several cores write to it.
#[repr(align(128))]
pub(crate) struct Gate {
    pub limit: Limit,
    /// For commands, and for bytes.
    free_from: [AtomicU64; 2],
    /// Commands that have waited for it, or for the gates that it has replaced.
    held: Arc<AtomicU64>,
}

impl Gate {
    pub fn new(limit: Limit) -> Self {
        Self { limit, free_from: Default::default(), held: Arc::default() }
    }

    pub fn successor(&self, limit: Limit) -> Self {
        Self { held: Arc::clone(&self.held), ..Self::new(limit) }
    }

    pub fn count_held(&self) {
        self.held.fetch_add(1, Relaxed);
    }

    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// The rates that `cost` draws on, each with the time that it takes there.
    fn shares(&self, cost: Cost) -> impl Iterator<Item = (&AtomicU64, Nanos)> {
        let amounts = [(self.limit.iops, cost.commands), (self.limit.bandwidth, cost.bytes)];
        self.free_from.iter().zip(amounts).filter_map(|(free_from, (rate, amount))| {
            let rate = rate.filter(|_| amount > 0)?.get();
            Some((free_from, (u64::from(amount) * SECOND + rate / 2) / rate))
        })
    }

    pub fn is_open(&self, now: Nanos, cost: Cost) -> bool {
        self.shares(cost).all(|(free_from, _)| free_from.load(Relaxed) <= now)
    }

    /// Takes the next turn, and returns when that is.
    pub fn book(&self, now: Nanos, cost: Cost) -> Nanos {
        let earliest = now.saturating_sub(BURST);
        let book = |(free_from, time): (&AtomicU64, Nanos)| {
            if free_from.load(Relaxed) < earliest {
                free_from.fetch_max(earliest, Relaxed);
            }
            free_from.fetch_add(time, Relaxed)
        };
        self.shares(cost).map(book).max().unwrap_or(0)
    }

    /// Gives back a turn that was booked and will not be used.
    pub fn refund(&self, cost: Cost) {
        for (free_from, time) in self.shares(cost) {
            free_from.fetch_sub(time, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use super::*;

    const PAGE: Cost = Cost { commands: 1, bytes: 4096 };

    fn gate(iops: u64, bandwidth: u64) -> Gate {
        Gate::new(Limit { iops: NonZeroU64::new(iops), bandwidth: NonZeroU64::new(bandwidth) })
    }

    #[test]
    fn the_tighter_rate_sets_the_turns_and_a_pause_saves_up_little() {
        for gate in [gate(1000, 0), gate(1000, 1 << 30), gate(9000, 4_096_000)] {
            for now in [SECOND, 100 * SECOND] {
                let turns: Vec<_> = (0..30).map(|_| gate.book(now, PAGE)).collect();
                assert_eq!(turns, Vec::from_iter((0..30).map(|turn| now - BURST + turn * MILLISECOND)));
                assert!(!gate.is_open(now, PAGE));
                gate.refund(PAGE);
                assert_eq!(gate.book(now, PAGE), turns[29]);
            }
        }
    }

    #[test]
    fn threads_never_get_the_same_turn() {
        let gate = gate(1_000_000, 0);
        let book = || Vec::from_iter((0..20_000).map(|_| gate.book(SECOND, PAGE)));
        let mut turns = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(book)).map(|thread| thread.join().unwrap()).concat()
        });
        turns.sort_unstable();
        assert!(turns.into_iter().eq((0..80_000).map(|turn| SECOND - BURST + turn * 1000)));
    }
}

#[cfg(all(test, feature = "loom"))]
mod models {
    use std::num::NonZeroU64;

    use shunt_netstack::sync::model::{check, spawn};

    use super::*;

    #[test]
    fn cores_that_book_and_refund_after_a_pause_lose_no_turn_and_gain_none() {
        const ONE: Cost = Cost { commands: 1, bytes: 0 };
        let caught = check(|| {
            let gate = Arc::new(Gate::new(Limit { iops: NonZeroU64::new(1000), bandwidth: None }));
            let other = Arc::clone(&gate);
            let other = spawn(move || other.book(SECOND, ONE));
            gate.book(SECOND, ONE);
            gate.book(SECOND, ONE);
            gate.refund(ONE);
            other.join().unwrap();
            gate.book(SECOND, ONE) == SECOND - BURST + 2 * MILLISECOND
        });
        assert_eq!(caught, ["split fetch_max", "split fetch_add", "split fetch_sub"]);
    }
}
