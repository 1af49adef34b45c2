//! What a seed makes: the machines, and the order of faults, work and calm.

use std::ops::RangeInclusive;

use fastrand::Rng;
use shunt_dataplane::sim::{self, Addressing, Pace, SimConfig};
use shunt_fabric::host::Options;
use shunt_fabric::tcp::Digests;
use shunt_netstack::{MICROSECOND, MILLISECOND, Nanos, SECOND};

use crate::simulation::Simulation;
use crate::tally::Tally;

const STORMS: usize = 4;
const FAULTS_IN_A_STORM: usize = 150;
/// Small, so that commands meet.
pub const NAMESPACE_BYTES: u64 = 512 << 10;
/// The host's wait for its old controller to expire leaves room for late packets only if this is over 3 s.
pub const KEEP_ALIVE: Nanos = 4 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Loss,
    Duplication,
    Reordering,
    Corruption,
    /// Corruption that TCP's checksum misses, for hosts with digests.
    Garbling,
    Cut,
    /// The packets of a host's connections are held back, and then all arrive.
    Detour,
    NicStall,
    ThreadStall,
    HostStall,
    HostVanishes,
    /// A host resets its connections, and connects again at once.
    HostResets,
    PoolExhaustion,
    DriveErrors,
    DriveStall,
    /// A command is never answered, and it takes an abort or a reset to end it.
    DriveTimeOut,
    DriveFatal,
    /// The drive is pulled, loses its cache, and returns within the grace time or after it.
    DriveRemoval,
    /// State files cannot be written.
    StateFolder,
    PowerCut,
    Kill,
    /// SIGTERM and a new start, at times with a power cut between.
    Restart,
    Revocation,
    Change,
    Preempt,
}

/// Each kind, its weight, and what its hits count.
const KINDS: &[(Kind, u32, &str)] = &[
    (Kind::Loss, 60, "packets"),
    (Kind::Duplication, 40, "packets"),
    (Kind::Reordering, 60, "packets"),
    (Kind::Corruption, 40, "packets"),
    (Kind::Garbling, 15, "packets"),
    (Kind::Cut, 25, "packets"),
    (Kind::Detour, 20, "packets"),
    (Kind::NicStall, 30, "frames"),
    (Kind::ThreadStall, 30, "commands"),
    (Kind::HostStall, 20, "commands"),
    (Kind::HostVanishes, 5, "commands"),
    (Kind::HostResets, 15, "commands"),
    (Kind::PoolExhaustion, 3, "pools"),
    (Kind::DriveErrors, 25, "commands"),
    (Kind::DriveStall, 25, "commands"),
    (Kind::DriveTimeOut, 3, "commands"),
    (Kind::DriveFatal, 4, "drives"),
    (Kind::DriveRemoval, 4, "drives"),
    (Kind::StateFolder, 6, "writes"),
    (Kind::PowerCut, 4, "cached blocks"),
    (Kind::Kill, 3, "commands"),
    (Kind::Restart, 2, "hosts"),
    (Kind::Revocation, 8, "hosts"),
    (Kind::Change, 25, "configurations"),
    (Kind::Preempt, 25, "hosts"),
];

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        KINDS.iter().map(|&(kind, ..)| kind)
    }

    pub fn victims(self) -> &'static str {
        KINDS.iter().find(|(kind, ..)| *kind == self).expect("every kind is listed").2
    }

    pub fn needs_a_drive(self) -> bool {
        use Kind::*;
        matches!(self, PoolExhaustion | DriveErrors | DriveStall | DriveTimeOut | DriveFatal | DriveRemoval)
    }

    fn draw(rng: &mut Rng) -> Self {
        let mut left = rng.u32(..KINDS.iter().map(|(_, weight, _)| weight).sum::<u32>());
        let is_hit =
            |&&(_, weight, _): &&(_, u32, _)| left.checked_sub(weight).map(|rest| left = rest).is_none();
        KINDS.iter().find(is_hit).expect("the weights add up").0
    }
}

pub fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Each power of two in the range is about as likely as another.
pub fn spread(rng: &mut Rng, range: RangeInclusive<u64>) -> u64 {
    let power = rng.u32(range.start().ilog2()..=range.end().ilog2());
    rng.u64(1 << power..2 << power).clamp(*range.start(), *range.end())
}

#[derive(Debug)]
pub struct Machines {
    pub cores: usize,
    pub mtu: usize,
    pub lane_frames: usize,
    pub delay: Nanos,
    /// The share of packets that reach any core.
    pub scatter: f64,
    /// One for each namespace.
    pub drives: Vec<SimConfig>,
    /// Another namespace is in ram.
    pub has_ram: bool,
    pub hosts: Vec<Options>,
}

impl Machines {
    pub fn draw(rng: &mut Rng) -> Self {
        let hosts = rng.usize(2..=5);
        let namespaces = rng.usize(1..=hosts.div_ceil(2).min(2));
        let has_ram = rng.usize(..8) < 2 * namespaces - 1;
        Self {
            cores: rng.usize(1..=3),
            mtu: one_of(rng, &[1500, 9000]),
            lane_frames: one_of(rng, &[1024, 1024, 3072, 12_288]),
            delay: one_of(rng, &[0, 10 * MICROSECOND, 100 * MICROSECOND]),
            scatter: one_of(rng, &[0.0, 0.1, 1.0]),
            drives: (0..namespaces - usize::from(has_ram)).map(|index| drive(rng, index)).collect(),
            has_ram,
            hosts: (0..hosts).map(|index| host(rng, index, index % namespaces)).collect(),
        }
    }
}

fn drive(rng: &mut Rng, index: usize) -> SimConfig {
    let block_size = one_of(rng, &[512, 4096]);
    SimConfig {
        pace: Pace::Shuffled { seed: rng.u64(..) },
        addressing: one_of(rng, &[Addressing::Prp, Addressing::DwordSgl, Addressing::ByteSgl]),
        block_size,
        blocks: NAMESPACE_BYTES / u64::from(block_size),
        volatile_cache: rng.u8(..5) > 0,
        write_zeroes: rng.bool(),
        deallocate: rng.bool(),
        compare: rng.bool(),
        copy: rng.bool(),
        mqes: one_of(rng, &[15, 1023]),
        mdts: one_of(rng, &[3, 5]),
        serial: format!("SIM{index}"),
        transition_reads: 0,
        ..SimConfig::default()
    }
}

fn host(rng: &mut Rng, index: usize, namespace: usize) -> Options {
    let name = format!("nqn.2026-12.org.example:host-{index}").parse().unwrap();
    Options {
        nsid: Some(namespace as u32 + 1),
        io_queues: rng.u16(1..=3),
        depth: 512,
        digests: Digests { header: rng.u8(..3) > 0, data: rng.u8(..3) > 0 },
        sq_flow_control: rng.bool(),
        keep_alive_ms: (KEEP_ALIVE / MILLISECOND) as u32,
        timeout_ms: one_of(rng, &[1000, 5000, 30_000]),
        ..Options::new(name, [index as u8 + 1; 16], sim::subsystem())
    }
}

/// Says how to see a failure again.
struct Witness(u64);

impl Drop for Witness {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let seed = self.0;
            eprintln!("seed {seed} failed. To replay it:");
            eprintln!(
                "SHUNT_SIM_SEED={seed} SHUNT_SIM_FAULTS=1 cargo test --workspace --test simulation faults"
            );
        }
    }
}

pub fn run(seed: u64) -> Tally {
    let (_witness, mut rng) = (Witness(seed), Rng::with_seed(seed));
    let mut simulation = Simulation::new(Machines::draw(&mut rng), rng.fork());
    for _ in 0..STORMS {
        for _ in 0..FAULTS_IN_A_STORM {
            simulation.give_work();
            // So that the fault finds commands at every stage of their way.
            (0..spread(&mut rng, 1..=64)).for_each(|_| simulation.round(20 * MICROSECOND));
            simulation.inject(Kind::draw(&mut rng));
            let until = simulation.tally.commands + spread(&mut rng, 1..=16);
            let patience = spread(&mut rng, 100 * MICROSECOND..=SECOND);
            simulation.run_for(patience, |it| it.tally.commands >= until);
            if rng.u8(..16) == 0 {
                simulation.run_for(spread(&mut rng, MILLISECOND..=8 * SECOND), |_| false);
            }
            // Outages are long, and most faults would otherwise find nobody at work.
            if rng.u8(..8) > 0 {
                simulation.run_for(5 * SECOND, Simulation::can_work);
            }
        }
        simulation.check_recovery();
    }
    simulation.check_departure()
}
