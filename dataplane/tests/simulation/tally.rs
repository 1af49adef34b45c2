//! What a run has done.

use std::collections::BTreeMap;
use std::fmt;

use shunt_netstack::{Nanos, SECOND};

use crate::plan::Kind;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The faults that took effect, and what they hit.
    by_kind: BTreeMap<Kind, (u64, u64)>,
    pub commands: u64,
    pub blocks_checked: u64,
    pub time: Nanos,
    /// A digest of every answer and its time.
    pub history: u32,
}

impl Tally {
    /// A fault that hit nothing does not count.
    pub fn count(&mut self, kind: Kind, hits: u64) {
        let entry = self.by_kind.entry(kind).or_default();
        *entry = (entry.0 + u64::from(hits > 0), entry.1 + hits);
    }

    pub fn count_answer(&mut self, now: Nanos, tag: u64, succeeded: bool) {
        self.commands += 1;
        let words = [now, tag, succeeded.into()].map(u64::to_le_bytes);
        self.history = crc32c::crc32c_append(self.history, words.as_flattened());
    }

    pub fn faults(&self) -> u64 {
        self.by_kind.values().map(|(faults, _)| faults).sum()
    }

    pub fn faults_of(&self, kind: Kind) -> u64 {
        self.by_kind.get(&kind).map_or(0, |(faults, _)| *faults)
    }

    pub fn add(&mut self, other: &Self) {
        for (&kind, (faults, hits)) in &other.by_kind {
            let entry = self.by_kind.entry(kind).or_default();
            *entry = (entry.0 + faults, entry.1 + hits);
        }
        self.commands += other.commands;
        self.blocks_checked += other.blocks_checked;
        self.time += other.time;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, (faults, hits)) in &self.by_kind {
            writeln!(f, "{:<16}{faults:>9} took effect, on {hits} {}", format!("{kind:?}"), kind.victims())?;
        }
        let (faults, seconds) = (self.faults(), self.time / SECOND);
        let Self { commands, blocks_checked, .. } = self;
        write!(
            f,
            "{faults} faults, {commands} commands, {blocks_checked} blocks read, {seconds} simulated seconds"
        )
    }
}
