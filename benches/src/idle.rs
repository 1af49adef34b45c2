//! What a target takes of a CPU while it has little to do, and what its sleeping costs under load.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::time::{ClockId, clock_gettime};
use shunt_dataplane::host::{self, Host, Op};
use shunt_dataplane::sim;

use crate::link::{self, HOST, HOST_END, Link};
use crate::server::{ADDRESS, Running};
use crate::setup::{Server, Setup};
use crate::turns::{self, Pairs};
use crate::{Options, cpu};

const QUIET_HOSTS: u8 = 32;
const LIMIT: u64 = 1000;
pub const SERVERS: [(&str, Server); 2] = [("AF_XDP", Server::Xdp), ("kernel", Server::Kernel)];

pub fn run(options: &Options) -> Result<()> {
    let base = Setup { namespace_size: if options.brief { 64 << 20 } else { 1 << 30 }, ..Setup::default() };
    let both = |setup: Setup| [false, true].map(|always_poll| Setup { always_poll, ..setup.clone() });

    println!("| Case | adaptive, % of a CPU | always, % of a CPU |\n|---|---|---|");
    for (transport, server) in SERVERS {
        let cases =
            [(format!("{QUIET_HOSTS} quiet hosts"), 0), (format!("a host held to {LIMIT} IOPS"), LIMIT)];
        for (case, max_iops) in cases {
            let name = format!("{case}, {transport}");
            if name.contains(&options.only) {
                let setups = both(Setup { max_iops, ..base.with(server.clone()) });
                let [adaptive, always] = setups.map(|setup| apart(|| cpu_percent(&setup, options.brief)));
                println!("| {name} | {:.3} | {:.3} |", adaptive?, always?);
            }
        }
    }
    println!();
    turns::print_heading("adaptive", "always");
    for (transport, server) in SERVERS {
        for (queues, depth) in [(1, 1), (2, 64)] {
            let name = format!("depth {}, {transport}", queues * depth);
            if name.contains(&options.only) {
                Pairs::measure(&both(Setup { queues, depth, ..base.with(server.clone()) }), options)?
                    .print(&name);
            }
        }
    }
    Ok(())
}

/// On a thread of its own, which takes its network namespace and its affinity with it.
pub fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The hosts run on this thread, so all the process's other time is the target's.
fn target_time() -> Result<Duration> {
    let own = Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?);
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?) - own)
}

/// With a limit, one host keeps its queue full of reads. Otherwise many send only keep-alives.
fn cpu_percent(setup: &Setup, brief: bool) -> Result<f64> {
    let (host_cpu, target_cpu) = cpu::pair()?;
    let link = Link::new(setup.mtu, setup.offloads)?;
    let target = Running::start(setup, &[target_cpu])?;
    cpu::pin(host_cpu)?;
    let percent = link.at_host(|| {
        link::run(&format!("ip address add {HOST}/24 dev {HOST_END}"))?;
        let count = if setup.max_iops > 0 || brief { 1 } else { QUIET_HOSTS };
        let mut hosts = (1..=count).map(connect).collect::<Result<Vec<_>>>()?;
        let read = |host: &mut Host, buffer| {
            host.submit(0, Op::Read { lba: 0 }, buffer, 0).map_err(|refused| anyhow!("{}", refused.reason))
        };
        if setup.max_iops > 0 {
            (0..32).try_for_each(|_| read(&mut hosts[0], vec![0; setup.io_size]))?;
        }
        let (start, before) = (Instant::now(), target_time()?);
        while start.elapsed() < Duration::from_millis(if brief { 600 } else { 10_000 }) {
            for host in &mut hosts {
                host.poll()?;
                while let Some(completion) = host.completion() {
                    completion.result.map_err(|failure| anyhow!("{failure}"))?;
                    read(host, completion.buffer)?;
                }
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(100.0 * (target_time()? - before).div_duration_f64(start.elapsed()))
    })?;
    target.stop().map(|()| percent)
}

fn connect(number: u8) -> Result<Host> {
    let name = format!("nqn.2026-12.org.example:idle-{number}").parse()?;
    let mut options = host::Options::new(name, [number; 16], sim::subsystem());
    options.io_queues = 4;
    // Each has its own period, so that keep-alives do not come together and share a wake-up.
    options.keep_alive_ms = 2000 + 20 * u32::from(number);
    Ok(Host::connect(host::Link::kernel(), ADDRESS, &options)?)
}
