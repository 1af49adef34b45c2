//! Verified mixed I/O over veth for a long time, with loss, reconnects and changes of configuration.

mod host;

use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use shunt_dataplane::config::{AnaConfig, AnaState, BackendConfig, Config, NamespaceConfig, PortConfig};
use shunt_dataplane::{Target, sim};

use self::host::{Tally, VERIFIED_BYTES};
use crate::link::{self, HOST, HOST_END, Link};
use crate::setup::Server;
use crate::{Options, cpu, server};

const ROWS: u32 = 10;
const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Arguments {
    /// How long it runs
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Serve on kernel sockets, not on AF_XDP
    #[arg(long)]
    kernel: bool,
}

pub fn run(arguments: &Arguments, options: &Options) -> Result<()> {
    let (time, pause) = match options.brief {
        true => (Duration::from_secs(1), Duration::from_millis(50)),
        false => (arguments.time, Duration::from_millis(500)),
    };
    // Unlike /tmp, this is on a disk.
    let (folder, link) = (tempfile::tempdir_in("/var/tmp")?, Link::new(1500, false)?);
    let transport = server::transport(if arguments.kernel { &Server::Kernel } else { &Server::Xdp })?;
    let file = BackendConfig::File { path: folder.path().join("disk.img"), size: Some(VERIFIED_BYTES) };
    let namespaces = vec![
        NamespaceConfig::new(1, BackendConfig::Ram { size: VERIFIED_BYTES }),
        NamespaceConfig::new(2, file),
    ];
    let config = server::config(transport, namespaces, &[cpu::pair()?.1]);
    let config = Config { state_dir: Some(folder.path().join("state")), ..config };
    let (target, tally) = (Target::start(&config)?, &Tally::default());
    thread::scope(|scope| {
        let hosts = link.at_host(|| {
            link::run(&format!("ip address add {HOST}/24 dev {HOST_END}"))?;
            link::lose(1)?;
            Ok([1, 2].map(|nsid| scope.spawn(move || host::run(nsid, 4 * pause, tally))))
        })?;
        let goes_on = || hosts.iter().all(|host| !host.is_finished());
        let watched = watch(&target, config, folder.path(), (time, pause), tally, goes_on);
        tally.is_over.store(true, Relaxed);
        hosts.into_iter().try_for_each(|host| host.join().expect("a host does not panic")).and(watched)
    })?;
    let [verified, mismatches] = [&tally.verified, &tally.mismatches].map(|count| count.load(Relaxed));
    println!("\n{verified} blocks were verified, with {mismatches} mismatches.");
    ensure!(mismatches == 0, "a host has read what it did not write");
    Ok(target.stop()?)
}

/// Changes the target after every `pause`, and prints the rows.
fn watch(
    target: &Target,
    mut config: Config,
    folder: &Path,
    (time, pause): (Duration, Duration),
    tally: &Tally,
    goes_on: impl Fn() -> bool,
) -> Result<()> {
    println!(
        "| Seconds | Memory, MiB | Heap, MiB | Commands | Mismatches | Retransmissions | Reconnects | Changes |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let (since, mut rng, mut changes) = (Instant::now(), Rng::with_seed(1), 0);
    for row in 1..=ROWS {
        while since.elapsed() < time * row / ROWS || tally.verified.load(Relaxed) == 0 {
            ensure!(goes_on(), "a host has ended");
            thread::sleep(pause);
            change(&mut config, folder, &mut rng);
            let warnings = target.changer().apply(&config)?;
            ensure!(warnings.is_empty(), "a change has warned: {warnings:?}");
            changes += 1;
        }
        let snapshot = target.monitor().snapshot().context("the target does not answer")?;
        let [commands, mismatches, reconnects] =
            [&tally.commands, &tally.mismatches, &tally.reconnects].map(|count| count.load(Relaxed));
        println!(
            "| {} | {:.1} | {:.1} | {commands} | {mismatches} | {} | {reconnects} | {changes} |",
            since.elapsed().as_secs(),
            server::memory_of(std::process::id())? as f64 / MIB,
            heap()? as f64 / MIB,
            snapshot.ports[0].retransmissions + kernel_retransmissions()?,
        );
    }
    Ok(())
}

/// At this thread's end of the link. A kernel port does not count its own.
fn kernel_retransmissions() -> Result<u64> {
    let table = std::fs::read_to_string("/proc/thread-self/net/snmp")?;
    let mut rows = table.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next().into_iter().flatten().zip(rows.next().into_iter().flatten());
    let found = columns.find(|&(name, _)| name == "RetransSegs");
    Ok(found.context("the kernel counts no retransmissions")?.1.parse()?)
}

/// Bytes in memory outside the large mappings. A pool's frames come into memory as they are first used, which is
/// no leak and could hide one.
fn heap() -> Result<u64> {
    const LARGE_KIB: u64 = 16 << 10;
    let (mut total, mut is_counted) = (0, false);
    let (maps, mut is_heap) = (std::fs::read_to_string("/proc/self/smaps")?, false);
    for line in maps.lines() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next().and_then(|kib| kib.parse::<u64>().ok())) {
            (Some("Size:"), Some(kib)) => is_counted = is_heap || kib < LARGE_KIB,
            (Some("Anonymous:"), Some(kib)) if is_counted => total += kib << 10,
            _ => is_heap = line.ends_with("[heap]"),
        }
    }
    Ok(total)
}

/// Does or undoes one thing that leaves the two verified namespaces served.
fn change(config: &mut Config, folder: &Path, rng: &mut Rng) {
    let subsystem = &mut config.subsystems[0];
    match rng.u8(..5) {
        0 if subsystem.namespaces.len() > 2 => subsystem.namespaces.truncate(2),
        0 => {
            let file = BackendConfig::File { path: folder.join("spare.img"), size: Some(1 << 20) };
            let ram = BackendConfig::Ram { size: 1 << 20 };
            subsystem.namespaces.extend([NamespaceConfig::new(3, file), NamespaceConfig::new(4, ram)]);
        }
        1 => subsystem.namespaces[rng.usize(..2)].limit.iops = NonZeroU64::new(rng.u64(..2) * 2000),
        2 => {
            let state = [AnaState::Optimized, AnaState::NonOptimized][rng.usize(..2)];
            subsystem.ana = vec![AnaConfig { group: 1, port: 0, state }];
        }
        3 if config.ports.len() > 1 => config.ports.truncate(1),
        3 => config.ports.push(PortConfig { port: 4421, discovery_port: 4421, ..config.ports[0].clone() }),
        _ if config.subsystems.len() > 1 => config.subsystems.truncate(1),
        _ => {
            let nqn = format!("{}-spare", sim::subsystem()).parse().expect("it is valid");
            config.subsystems.push(shunt_dataplane::config::SubsystemConfig::open(nqn, Vec::new()));
        }
    }
}
