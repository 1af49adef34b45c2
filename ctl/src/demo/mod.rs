//! `shunt demo`: a target and a host in one process, which leave nothing behind.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, unshare};
use nix::unistd::{Pid, geteuid};
use shunt_dataplane::Target;
use shunt_dataplane::config::{Config, Interface, PortConfig, TransportConfig, XdpConfig};
use shunt_dataplane::load::{Load, LoadConfig, LoadReport};
use shunt_dataplane::stats::Snapshot;
use tracing::Level;

use crate::config::defaults;
use crate::signals::Signals;
use crate::stats::percentiles;
use crate::top::{self, Screen};
use crate::{netlink, output, port_status, text};

const TARGET_INTERFACE: &str = "demo-target";
const HOST_INTERFACE: &str = "demo-host";
const TARGET_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 10));
const HOST_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 20));
const PREFIX_LEN: u8 = 24;

const QUEUES: usize = 2;
const DEPTH: usize = 8;
const IO_SIZE: usize = 4096;
const READ_PERCENT: u8 = 70;

const TIME_WITHOUT_TERMINAL: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);

pub fn run(time: Option<Duration>) -> Result<()> {
    output::start_log(Level::WARN)?;
    let signals = Signals::catch()?;
    let (target, load, title) = start()?;

    let has_screen = Screen::is_available();
    let deadline = time.or((!has_screen).then_some(TIME_WITHOUT_TERMINAL)).map(|time| Instant::now() + time);
    let is_over = |patience| {
        Ok(signals.wait(patience)?.is_some()
            || load.failed()
            || deadline.is_some_and(|at| Instant::now() >= at))
    };
    let monitor = target.monitor();
    let sample = move || monitor.snapshot().context("the target does not answer");
    let watched = match has_screen {
        true => top::show(title, sample.clone(), || is_over(Duration::ZERO)),
        false => wait_until(|| is_over(TICK)),
    };

    let (report, snapshot) = (load.stop(), sample());
    let stopped = target.stop();
    let report = report.context("the demo's host failed")?;
    stopped?;
    watched?;
    output::print(summary(&report, &snapshot?))
}

fn wait_until(is_over: impl Fn() -> Result<bool>) -> Result<()> {
    while !is_over()? {}
    Ok(())
}

/// Both ends, and a title that says if they are not on AF_XDP.
fn start() -> Result<(Target, Load, &'static str)> {
    let obstacle = match start_on_xdp() {
        Ok((target, load)) => return Ok((target, load, "shunt demo")),
        Err(obstacle) => obstacle,
    };
    output::remark(&format!("Using kernel sockets on 127.0.0.1, not AF_XDP: {obstacle:#}"));
    let (target, load) = start_on_kernel_sockets()?;
    Ok((target, load, if geteuid().is_root() { "shunt demo (no AF_XDP)" } else { "shunt demo (not root)" }))
}

fn start_on_xdp() -> Result<(Target, Load)> {
    ensure!(geteuid().is_root(), "that needs root, so try `sudo shunt demo`");
    // It has no name, so the kernel removes it and all that is in it however the process ends.
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    // First, so that kernel sockets still work if the rest fails.
    netlink::bring_up("lo")?;
    netlink::add_veth_pair(TARGET_INTERFACE, HOST_INTERFACE)?;
    let end = |name: &str| XdpConfig::new(Interface::Name(name.into()), PREFIX_LEN);
    let mut config = defaults::target();
    config.ports[0].transport = TransportConfig::Xdp(end(TARGET_INTERFACE));
    config.ports[0].address = TARGET_ADDRESS;
    start_ends(config, Some((end(HOST_INTERFACE), HOST_ADDRESS)))
}

fn start_on_kernel_sockets() -> Result<(Target, Load)> {
    let mut config = defaults::target();
    let port = &mut config.ports[0];
    (port.port, port.discovery_port) = free_ports(port.address).context("cannot find free TCP ports")?;
    start_ends(config, None)
}

/// A real target may be using the usual ones.
fn free_ports(address: IpAddr) -> std::io::Result<(u16, u16)> {
    let (first, second) = (TcpListener::bind((address, 0))?, TcpListener::bind((address, 0))?);
    Ok((first.local_addr()?.port(), second.local_addr()?.port()))
}

fn start_ends(mut config: Config, link: Option<(XdpConfig, IpAddr)>) -> Result<(Target, Load)> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).context("cannot list the CPUs")?;
    let mut cpus = (0..CpuSet::count()).rev().filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    config.cores.extend(cpus.next());
    let (host, subsystem) = (defaults::example_nqn("demo-host"), &mut config.subsystems[0]);
    (subsystem.allow_any_host, subsystem.hosts) = (false, vec![host.clone()]);
    let PortConfig { address, port, .. } = config.ports[0];
    let load = LoadConfig {
        keys: Default::default(),
        link,
        target: SocketAddr::new(address, port),
        subsystem: subsystem.nqn.clone(),
        host,
        queues: QUEUES,
        depth: DEPTH,
        io_size: IO_SIZE,
        read_percent: READ_PERCENT,
        digests: false,
        verify: true,
        cpu: cpus.next(),
    };
    let target = Target::start(&config)?;
    match Load::start(&load) {
        Ok(load) => Ok((target, load)),
        Err(error) => {
            target.stop()?;
            Err(error).context("the demo's host cannot start")
        }
    }
}

fn summary(report: &LoadReport, snapshot: &Snapshot) -> Vec<String> {
    let seconds = report.elapsed_ns.max(1) as f64 / 1e9;
    let iops = (report.reads + report.writes) as f64 / seconds;
    let (size, totals) = (IO_SIZE >> 10, &snapshot.totals);
    let mut lines: Vec<_> =
        snapshot.ports.iter().map(|port| format!("Target      {}", port_status::title(port))).collect();
    lines.extend([
        format!("Load        {size} KiB, {READ_PERCENT}% reads, {QUEUES} queues of depth {DEPTH}, on a ram namespace"),
        format!("Done        {} reads and {} writes in {seconds:.1} s", report.reads, report.writes),
        format!("Verified    {} reads, with no mismatch", report.verified),
        format!("Speed       {} IOPS, {}/s", text::count(iops), text::bytes(iops * IO_SIZE as f64)),
        format!("p50 / p99   {}, as the host saw it", percentiles(&report.latency)),
        format!("Copied      {} of the payload (ram's one copy stands in for a drive's DMA)", text::share(totals.copied_bytes, totals.payload_bytes)),
    ]);
    lines
}
