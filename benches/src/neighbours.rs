//! What a host that misbehaves leaves of a neighbour's IOPS.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_dataplane::load::{Load, LoadConfig};
use shunt_dataplane::sim;
use shunt_fabric::host::command;
use shunt_fabric::limits::MAX_IO_QUEUES;
use shunt_nvme_spec::Command;

use crate::idle::{SERVERS, apart};
use crate::link::{self, HOST, HOST_END, Link};
use crate::plain::{self, PlainHost, Queue};
use crate::ratio::Ratio;
use crate::server::{ADDRESS, Running};
use crate::setup::Setup;
use crate::{Options, cpu};

#[derive(Clone, Copy, PartialEq)]
enum Vice {
    NoHandshake,
    NoData,
    NoReading,
    Reconnecting,
}

const VICES: [(&str, Vice); 4] = [
    ("no handshake", Vice::NoHandshake),
    ("no answer to R2T", Vice::NoData),
    ("no reading", Vice::NoReading),
    ("connect and drop", Vice::Reconnecting),
];

pub fn run(options: &Options) -> Result<()> {
    link::allow_many_sockets()?;
    println!("| Case | Alone, K IOPS | Beside it, K IOPS | Ratio |\n|---|---|---|---|");
    for (transport, server) in SERVERS {
        for (name, vice) in VICES {
            for depth in if options.brief { &[32][..] } else { &[1, 32] } {
                let name = format!("{name}, depth {depth}, {transport}");
                if name.contains(&options.only) {
                    let setup = Setup { namespace_size: 64 << 20, depth: *depth, ..Setup::default() };
                    let pairs = apart(|| measure(&setup.with(server.clone()), vice, options))?;
                    let [alone, beside] = [1, 0].map(|side| {
                        pairs.iter().map(|pair| pair[side]).sum::<f64>() / pairs.len() as f64 / 1e3
                    });
                    println!("| {name} | {alone:.2} | {beside:.2} | {} |", Ratio::of(pairs.into_iter()));
                }
            }
        }
    }
    Ok(())
}

/// IOPS beside the other host and without it, in alternating runs.
fn measure(setup: &Setup, vice: Vice, options: &Options) -> Result<Vec<[f64; 2]>> {
    let (pairs, length) = if options.brief { (2, 20) } else { (options.pairs, 250) };
    let (length, (host_cpu, target_cpu)) = (Duration::from_millis(length), cpu::pair()?);
    let link = Link::new(setup.mtu, setup.offloads)?;
    let mut target = Running::start(setup, &[target_cpu])?;
    // The other host must not take the core's CPU.
    cpu::pin(host_cpu)?;
    let pairs = link.at_host(|| {
        link::run(&format!("ip address add {HOST}/24 dev {HOST_END}"))?;
        plain::add_addresses()?;
        let other = PlainHost::new(0, sim::subsystem());
        let config =
            LoadConfig { target: ADDRESS, verify: false, cpu: Some(host_cpu), ..sim::load(setup.depth) };
        let mut iops = |is_reconnecting: bool| -> Result<f64> {
            let pass = |time| -> Result<()> {
                let since = Instant::now();
                while is_reconnecting && since.elapsed() < time {
                    other.connect(1)?;
                }
                thread::sleep(time.saturating_sub(since.elapsed()));
                Ok(())
            };
            let load = Load::start(&config)?;
            // An address is slowed only once it has used up its burst.
            pass(if is_reconnecting { 4 * length } else { length / 4 })?;
            let (before, since) = (target.counts()?.commands, Instant::now());
            pass(length)?;
            let iops = (target.counts()?.commands - before).max(1) as f64 / since.elapsed().as_secs_f64();
            Ok(load.stop().map(|_| iops)?)
        };
        let pair = |_| {
            let (alone, _stalled) = (iops(false)?, stall(&other, vice, options.brief)?);
            Ok([iops(vice == Vice::Reconnecting)?, alone])
        };
        (0..pairs).map(pair).collect()
    });
    target.stop().and(pairs)
}

/// The connections that it leaves hanging.
fn stall(host: &PlainHost, vice: Vice, brief: bool) -> Result<Vec<Queue>> {
    let (silent, io_queues) = if brief { (20, 4) } else { (1000, MAX_IO_QUEUES) };
    let fill = |command: Command| {
        let mut queues = host.connect(io_queues)?;
        for queue in &mut queues[1..] {
            (0..32).try_for_each(|_| queue.submit(&command, &[]))?;
        }
        Ok(queues)
    };
    match vice {
        Vice::NoHandshake => (0..silent).map(|_| host.dial()).collect(),
        Vice::NoData => fill(command::write(1, 0, 256, 9, false)),
        Vice::NoReading => fill(command::read(1, 0, 256, 9)),
        Vice::Reconnecting => Ok(Vec::new()),
    }
}
