//! A veth pair between two network namespaces that end with the process.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub const TARGET_END: &str = "target";
pub const HOST_END: &str = "host";
pub const TARGET_MAC: &str = "02:00:00:00:00:01";
pub const HOST_MAC: &str = "02:00:00:00:00:02";
pub const TARGET: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub struct Link {
    host_namespace: File,
}

impl Link {
    /// Leaves this thread at the target's end. Both ends are up, with no addresses.
    pub fn new(mtu: usize, offloads: bool) -> Result<Self> {
        Self::with_queues(mtu, offloads, 1)
    }

    pub fn with_queues(mtu: usize, offloads: bool, queues: usize) -> Result<Self> {
        let enter_new = || unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace needs root");
        enter_new()?;
        let link = Self { host_namespace: namespace()? };
        enter_new()?;
        let other = format!("/proc/{}/fd/{}", process::id(), link.host_namespace.as_raw_fd());
        let shape = format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
        run(&format!(
            "ip link add {TARGET_END} {shape} address {TARGET_MAC} \
             type veth peer name {HOST_END} {shape} address {HOST_MAC} netns {other}"
        ))?;
        raise(TARGET_END, offloads)?;
        link.at_host(|| raise(HOST_END, offloads))?;
        Ok(link)
    }

    /// Threads that `work` starts stay at the host's end.
    pub fn at_host<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let here = namespace()?;
        setns(&self.host_namespace, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(here, CloneFlags::CLONE_NEWNET)?;
        result
    }
}

fn namespace() -> Result<File> {
    Ok(File::open("/proc/thread-self/ns/net")?)
}

pub fn allow_many_sockets() -> Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?)
}

/// Call it at the host's end: a sender would learn of a drop at its own.
pub fn lose(percent: u8) -> Result<()> {
    run("nft add table ip loss")?;
    run("nft add chain ip loss input { type filter hook input priority 0 ; }")?;
    run(&format!("nft add rule ip loss input numgen random mod 100 < {percent} drop"))
}

pub fn raise(end: &str, offloads: bool) -> Result<()> {
    // The one algorithm that every kernel has, and on a link without loss the fastest.
    std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno")?;
    if !offloads {
        run(&format!("ethtool -K {end} tx off tso off gso off gro off"))?;
    }
    run(&format!("ip link set {end} up"))
}

/// Runs a command whose words hold no spaces.
pub fn run(line: &str) -> Result<()> {
    let (program, arguments) = line.split_once(' ').expect("the command has arguments");
    let output = Command::new(program)
        .args(arguments.split(' '))
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
