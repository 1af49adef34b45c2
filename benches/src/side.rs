//! One side of a comparison: a group of processes with a link, a target on one CPU, and a load on another.
//!
//! It answers each line of its input with a figure. When the input ends it stops, and prints its outcome.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use shunt_dataplane::config::{Interface, XdpConfig};
use shunt_dataplane::load::{Load, LoadConfig};
use shunt_dataplane::sim;

use crate::link::{self, HOST, HOST_END, Link};
use crate::server::{ADDRESS, Running};
use crate::setup::{Client, Counts, Outcome, Server, Setup};
use crate::spdk::{self, Perf};
use crate::{cpu, delay};

const MEMORY: &str = "memory";

enum Generator {
    Ours(Load),
    Spdk(Perf),
}

pub fn serve(setup: &Setup) -> Result<()> {
    // It may be frozen when its parent is interrupted.
    set_pdeathsig(Signal::SIGKILL)?;
    if matches!(setup.server, Server::Spdk(_)) || matches!(setup.client, Client::SpdkPerf(_)) {
        spdk::confine()?;
    }
    let (host_cpu, target_cpu) = cpu::pair()?;
    let link = Link::new(setup.mtu, setup.offloads)?;
    link.at_host(|| match (setup.delay_us, &setup.client) {
        (_, Client::Xdp) => Ok(()),
        (0, _) => link::run(&format!("ip address add {HOST}/24 dev {HOST_END}")),
        (delay, _) => delay::start(Duration::from_micros(delay), setup.mtu, host_cpu),
    })?;
    if setup.loss_percent > 0 {
        link.at_host(|| link::lose(setup.loss_percent))?;
    }
    let mut target = Running::start(setup, &[target_cpu])?;
    let mut generator = link.at_host(|| generate(setup, host_cpu))?;
    while let Generator::Spdk(perf) = &mut generator
        && target.counts()?.commands < 100
    {
        perf.check()?;
        thread::sleep(Duration::from_millis(10));
    }
    for line in io::stdin().lines() {
        match &line?[..] {
            MEMORY => println!("{}", target.memory()?),
            _ => println!("{}", serde_json::to_string(&target.counts()?)?),
        }
    }
    let outcome = match generator {
        Generator::Spdk(perf) => perf.stop()?,
        Generator::Ours(load) => {
            let report = load.stop()?;
            let iops = (report.reads + report.writes) as f64 * 1e9 / report.elapsed_ns as f64;
            Outcome { iops, buckets: report.latency.buckets }
        }
    };
    println!("{}", serde_json::to_string(&outcome)?);
    target.stop()
}

fn generate(setup: &Setup, cpu: usize) -> Result<Generator> {
    let link = match &setup.client {
        Client::SpdkPerf(spdk) => return Perf::start(spdk, setup, ADDRESS, cpu).map(Generator::Spdk),
        Client::Kernel => None,
        Client::Xdp => Some((XdpConfig::new(Interface::Name(HOST_END.into()), 24), HOST)),
    };
    let &Setup { queues, io_size, read_percent, digests, .. } = setup;
    let guest = setup.guest()?;
    let (keys, host) = (guest.keys(), guest.host);
    let base = LoadConfig {
        link,
        target: ADDRESS,
        host,
        keys,
        verify: false,
        cpu: Some(cpu),
        ..sim::load(setup.depth)
    };
    Ok(Generator::Ours(Load::start(&LoadConfig { queues, io_size, read_percent, digests, ..base })?))
}

/// The parent's handle.
pub struct Side {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Side {
    /// Returns once I/O runs.
    pub fn start(setup: &Setup) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["side", &serde_json::to_string(setup)?]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.process_group(0).spawn()?;
        let mut side = Self { output: BufReader::new(process.stdout.take().expect("it is piped")), process };
        side.counts().map(|_| side)
    }

    pub fn counts(&mut self) -> Result<Counts> {
        self.ask("")
    }

    /// The target's, in bytes. Our own load's would be counted with shunt's.
    pub fn memory(&mut self) -> Result<u64> {
        self.ask(MEMORY)
    }

    fn ask<T: DeserializeOwned>(&mut self, question: &str) -> Result<T> {
        let mut line = String::new();
        if writeln!(self.process.stdin.as_ref().expect("it is piped"), "{question}").is_err()
            || self.output.read_line(&mut line)? == 0
        {
            bail!("a target or its load has failed");
        }
        Ok(serde_json::from_str(&line)?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(killpg(Pid::from_raw(self.process.id() as i32), signal)?)
    }

    pub fn stop(mut self) -> Result<Outcome> {
        self.signal(Signal::SIGCONT)?;
        drop(self.process.stdin.take());
        let outcome = io::read_to_string(self.output)?;
        if !self.process.wait()?.success() {
            bail!("a target or its load has failed");
        }
        Ok(serde_json::from_str(&outcome)?)
    }
}
