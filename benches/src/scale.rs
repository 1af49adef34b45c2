//! Time and memory at ten times the usual size. The target has a process to itself.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use shunt_dataplane::Target;
use shunt_dataplane::config::{BackendConfig, Config, NamespaceConfig, Nqn, SubsystemConfig};
use shunt_fabric::host::command;

use crate::idle::{SERVERS, apart};
use crate::link::{self, Link};
use crate::plain::{self, PlainHost, Queue};
use crate::setup::Server;
use crate::{Options, cpu, server};

/// With its admin queue, a host has ten connections.
const IO_QUEUES: u16 = 9;
const ROUNDS: usize = 3;
/// Longer than a core polls after its last I/O.
const REST: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub struct Size {
    server: Server,
    subsystems: usize,
    /// Of each subsystem.
    namespaces: u32,
    /// Dealt out to the subsystems.
    hosts: usize,
    cpu_time: bool,
}

impl Size {
    fn clock(&self, target: u32) -> Result<ClockId> {
        Ok(match self.cpu_time {
            true => ClockId::pid_cpu_clock_id(Pid::from_raw(target as i32))?,
            false => ClockId::CLOCK_MONOTONIC,
        })
    }
}

/// Start, connect, I/O, a change, a snapshot and stop in milliseconds, and then MiB after the start and at the end.
type Figures = [f64; 8];

pub fn run(cpu_time: bool, options: &Options) -> Result<()> {
    link::allow_many_sockets()?;
    println!(
        "| Case | Start, ms | Connect | I/O | A change | A snapshot | Stop | Started, MiB | In use, MiB |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let (usual, rounds) = if options.brief { (1, 1) } else { (100, ROUNDS) };
    for (transport, server) in SERVERS {
        for what in ["connections", "namespaces", "subsystems"] {
            if !format!("{what}, {transport}").contains(&options.only) {
                continue;
            }
            let row = |count: usize| -> Result<Figures> {
                let least = Size { server: server.clone(), subsystems: 1, namespaces: 1, hosts: 1, cpu_time };
                let (size, count) = match what {
                    "connections" => (Size { hosts: count, ..least }, count * usize::from(IO_QUEUES + 1)),
                    "namespaces" => (Size { namespaces: count as u32, ..least }, count),
                    _ => (Size { subsystems: count, hosts: count, ..least }, count),
                };
                let all = (0..rounds).map(|_| apart(|| measure(&size))).collect::<Result<Vec<_>>>()?;
                let best = std::array::from_fn(|at| all.iter().map(|one| one[at]).fold(f64::MAX, f64::min));
                print_row(&format!("{count} {what}, {transport}"), best);
                Ok(best)
            };
            let (small, large) = (row(usual)?, row(10 * usual)?);
            print_row("Times as much", std::array::from_fn(|at| large[at] / small[at]));
        }
    }
    Ok(())
}

fn print_row(name: &str, figures: Figures) {
    println!("| {name} | {} |", figures.map(|figure| format!("{figure:.1}")).join(" | "));
}

fn nqn(subsystem: usize) -> Nqn {
    format!("nqn.2026-12.org.example:scale-{subsystem}").parse().expect("it is valid")
}

fn timed<T>(clock: ClockId, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let since = clock.now()?;
    Ok((work()?, Duration::from(clock.now()? - since).as_secs_f64() * 1e3))
}

/// The I/O is a read of every namespace on every queue, one at a time.
fn measure(size: &Size) -> Result<Figures> {
    let link = Link::new(1500, false)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["scaled", &serde_json::to_string(size)?]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut target = command.spawn()?;
    let mut lines = BufReader::new(target.stdout.take().expect("it is piped")).lines();
    let mut hear = || -> Result<Vec<f64>> {
        Ok(serde_json::from_str(&lines.next().context("the target has failed")??)?)
    };
    let (started, clock) = (hear()?, size.clock(target.id())?);
    cpu::pin(cpu::pair()?.0)?;
    let figures = link.at_host(|| {
        plain::add_addresses()?;
        let connect = |host| PlainHost::new(host, nqn(host % size.subsystems)).connect(IO_QUEUES);
        let (mut hosts, connect) = timed(clock, || (0..size.hosts).map(connect).collect::<Result<Vec<_>>>())?;
        let ((), io) = timed(clock, || {
            hosts.iter_mut().flat_map(|queues| &mut queues[1..]).try_for_each(|queue| {
                (1..=size.namespaces)
                    .try_for_each(|nsid| queue.run(&command::read(nsid, 0, 8, 9), &[]).map(drop))
            })
        })?;
        writeln!(target.stdin.as_ref().expect("it is piped"))?;
        hosts.into_iter().flatten().try_for_each(Queue::outlast)?;
        let rest = hear()?;
        Ok([started[0], connect, io, rest[0], rest[1], rest[2], started[1], rest[3]])
    });
    // `wait` closes its input, which ends a target whose hosts have failed.
    ensure!(target.wait()?.success(), "the target has failed");
    figures
}

/// The target's process. It starts, and does the rest with its hosts connected, when a line comes.
pub fn serve(size: &Size) -> Result<()> {
    let namespace = |nsid| NamespaceConfig::new(nsid, BackendConfig::Ram { size: 64 << 10 });
    let subsystem = |number| SubsystemConfig {
        allow_any_host: false,
        hosts: (number..size.hosts).step_by(size.subsystems).map(plain::name).collect(),
        ..SubsystemConfig::open(nqn(number), (1..=size.namespaces).map(namespace).collect())
    };
    let folder = tempfile::tempdir()?;
    let mut config = Config {
        subsystems: (0..size.subsystems).map(subsystem).collect(),
        state_dir: Some(folder.path().into()),
        ..server::config(server::transport(&size.server)?, Vec::new(), &[cpu::pair()?.1])
    };
    let mebibytes = || server::memory_of(std::process::id()).map(|bytes| bytes as f64 / f64::from(1 << 20));
    let clock = size.clock(std::process::id())?;
    let (target, start) = timed(clock, || Ok(Target::start(&config)?))?;
    let snapshot = || target.monitor().snapshot().context("the target does not answer");
    // By then its core has made its lanes.
    snapshot()?;
    println!("{:?}", [start, mebibytes()?]);
    if io::stdin().lines().next().is_none() {
        return Ok(());
    }
    thread::sleep(REST);
    let in_use = mebibytes()?;
    config.subsystems[0].namespaces.push(namespace(size.namespaces + 1));
    let (_, change) = timed(clock, || Ok(target.changer().apply(&config)?))?;
    let (_, snapshot) = timed(clock, || Ok(serde_json::to_vec(&snapshot()?)?))?;
    let ((), stop) = timed(clock, || Ok(target.stop()?))?;
    println!("{:?}", [change, snapshot, stop, in_use]);
    Ok(())
}
