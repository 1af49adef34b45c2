//! The real host, TCP, controller, loops and NVMe driver on one thread, with faults, against a model.
//!
//! A seed decides everything. `SHUNT_SIM_SEED` is the first seed, and `SHUNT_SIM_FAULTS` how many faults must
//! take effect before the last.

mod alarms;
mod blocks;
mod checks;
mod drives;
mod faults;
mod hosts;
mod model;
mod plan;
mod simulation;
mod switch;
mod tally;

use std::io::Write;
use std::thread;

use plan::Kind;
use tally::Tally;

/// About a minute's worth on two cores.
const FAULTS_IN_CI: u64 = 150_000;
/// Each on a thread of its own. The count is fixed, so that every machine runs the same seeds.
const SEEDS_AT_ONCE: u64 = 6;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

#[test]
fn faults_of_every_kind_break_no_promise() {
    let (first, wanted) = (setting("SHUNT_SIM_SEED").unwrap_or(0), setting("SHUNT_SIM_FAULTS"));
    let (mut total, mut seed) = (Tally::default(), first);
    while let left @ 1.. = wanted.unwrap_or(FAULTS_IN_CI).saturating_sub(total.faults()) {
        let seeds = seed..seed + left.min(SEEDS_AT_ONCE);
        seed = seeds.end;
        let runs = Vec::from_iter(seeds.map(|seed| thread::spawn(move || plan::run(seed))));
        runs.into_iter().for_each(|run| total.add(&run.join().expect("a seed has failed")));
    }
    // Past the harness, which shows only a failed test's output.
    writeln!(std::io::stderr(), "\nseeds {first} to {}\n{total}", seed - 1).unwrap();
    if total.faults() >= FAULTS_IN_CI {
        for kind in Kind::all() {
            assert!(total.faults_of(kind) > 0, "{kind:?} never took effect");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in [1 << 32, 1 << 33] {
        let first = plan::run(seed);
        assert_eq!(first, plan::run(seed));
        assert_ne!(first.history, Tally::default().history);
    }
}
