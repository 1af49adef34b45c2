//! What a snapshot costs a target. `shunt top` takes one each second.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use shunt_dataplane::host::{self, Host, Op};
use shunt_dataplane::sim;

use crate::idle::{SERVERS, apart};
use crate::link::{self, HOST, HOST_END, Link};
use crate::server::{ADDRESS, Running};
use crate::setup::Setup;
use crate::{Options, cpu};

/// With its admin queue, a host has ten connections.
const IO_QUEUES: u16 = 9;
/// By then the core has gone to sleep, and its time has been added up.
const REST: Duration = Duration::from_millis(40);

pub fn run(options: &Options) -> Result<()> {
    link::allow_many_sockets()?;
    let (most_hosts, snapshots) = if options.brief { (2, 1) } else { (100, 60) };
    println!("| Case | Data core, µs | At one a second, % of it | Other threads, µs |\n|---|---|---|---|");
    for (transport, server) in SERVERS {
        for hosts in [1, most_hosts] {
            let name = format!("{} connections, {transport}", u16::from(hosts) * (IO_QUEUES + 1));
            if name.contains(&options.only) {
                let setup = Setup { namespace_size: 64 << 20, ..Setup::default().with(server.clone()) };
                let [core, others] = apart(|| mean_micros(&setup, hosts, snapshots))?;
                println!("| {name} | {core:.0} | {:.4} | {others:.0} |", core / 1e4);
            }
        }
    }
    Ok(())
}

/// The CPU time of the data core and of the rest, which makes the JSON. Each snapshot has a read on every
/// queue to report. It finds the core asleep, so the cost of waking is in it, which a busy core does not pay.
fn mean_micros(setup: &Setup, hosts: u8, snapshots: u32) -> Result<[f64; 2]> {
    let (host_cpu, target_cpu) = cpu::pair()?;
    let link = Link::new(setup.mtu, setup.offloads)?;
    let running = Running::start(setup, &[target_cpu])?;
    let Running::Shunt(target) = &running else { unreachable!("both servers are shunt") };
    let monitor = target.monitor();
    cpu::pin(host_cpu)?;
    let spent = link.at_host(|| {
        link::run(&format!("ip address add {HOST}/24 dev {HOST_END}"))?;
        let mut hosts = (1..=hosts).map(connect).collect::<Result<Vec<_>>>()?;
        let mut spent = [0; 2];
        for _ in 0..snapshots {
            hosts.iter_mut().try_for_each(|host| read_on_each_queue(host, setup.io_size))?;
            // Past the delayed ACKs too.
            thread::sleep(2 * REST);
            let before = thread_times()?;
            let snapshot = monitor.snapshot().context("the target does not answer")?;
            ensure!(
                snapshot.connections.len() == hosts.len() * usize::from(IO_QUEUES + 1),
                "some are missing"
            );
            std::hint::black_box(serde_json::to_vec(&serde_json::to_value(snapshot)?)?);
            thread::sleep(REST);
            let after = thread_times()?;
            spent = [0, 1].map(|kind| spent[kind] + after[kind].saturating_sub(before[kind]));
        }
        Ok(spent)
    })?;
    running.stop().map(|()| spent.map(|ns| ns as f64 / 1e3 / f64::from(snapshots)))
}

fn connect(number: u8) -> Result<Host> {
    let name = format!("nqn.2026-12.org.example:watched-{number}").parse()?;
    let mut options = host::Options::new(name, [number; 16], sim::subsystem());
    (options.io_queues, options.keep_alive_ms) = (IO_QUEUES, 0);
    Ok(Host::connect(host::Link::kernel(), ADDRESS, &options)?)
}

fn read_on_each_queue(host: &mut Host, size: usize) -> Result<()> {
    for queue in 0..IO_QUEUES.into() {
        host.submit(queue, Op::Read { lba: 0 }, vec![0; size], 0)
            .map_err(|refused| anyhow!("{}", refused.reason))?;
    }
    let mut left = IO_QUEUES;
    while left > 0 {
        host.poll()?;
        while let Some(completion) = host.completion() {
            completion.result.map_err(|failure| anyhow!("{failure}"))?;
            left -= 1;
        }
    }
    Ok(())
}

/// The nanoseconds that the data core's thread has run for, and those of all the others.
fn thread_times() -> Result<[u64; 2]> {
    let mut times = [0; 2];
    for task in fs::read_dir("/proc/self/task")? {
        let path = task?.path();
        let is_core = fs::read_to_string(path.join("comm"))?.starts_with("shunt-core");
        let figures = fs::read_to_string(path.join("schedstat"))?;
        times[usize::from(!is_core)] += figures.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    ensure!(times[0] > 0, "the kernel gives no time for the data core");
    Ok(times)
}
