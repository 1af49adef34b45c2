//! `shunt serve`

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde::Serialize;
use shunt_dataplane::config::{Config, PortConfig};
use shunt_dataplane::stats::Snapshot;
use shunt_dataplane::{Monitor, Target};
use tracing::{Level, info, warn};

use crate::change::{Locked, Served};
use crate::config::Settings;
use crate::control::{Reply, Request, Server};
use crate::privileges::Needs;
use crate::restart::patiently;
use crate::signals::Signals;
use crate::supervisor::Supervisor;
use crate::{connect, output};

const MAX_CONNECT_LINES: usize = 32;
/// How often to look whether DHCP has changed an address.
const LEASE_WATCH: Duration = Duration::from_secs(1);

/// Anyone who can read the file can lock it, which must not keep the target down.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(file: Option<&Path>) -> Result<()> {
    // A command that changed the file now would find no target, and this one would miss the change.
    let starting = file.and_then(|file| Locked::take(file, LOCK_PATIENCE).ok());
    let mut settings = Settings::load(file)?;
    output::start_log(Level::INFO)?;
    let signals = Signals::catch()?;
    // The socket comes first, so that a second shunt gives up before it touches a device.
    let needs = Needs::of(&settings.target);
    let server = needs
        .confine(|| Server::start(&settings.control_socket, |_| Err("shunt is still starting".into())))
        .map_err(|error| settings.locate_socket_error(error))?;
    let scrapers = patiently(server.follows_a_crash(), || crate::metrics::listen(&settings))?;
    let once_open = || needs.drop_the_rest().map_err(|error| format!("{error:#}"));
    let target = patiently(server.follows_a_crash(), || {
        output::log_if_ok(|| Target::start_with(&settings.target, once_open))
    })
    .map_err(|error| settings.locate(&error))?;

    let monitor = target.monitor();
    let leased = announce(&settings, &monitor);
    let changes = Arc::new(Served::new(target.changer(), file, &settings));
    settings.forget_keys();
    let reloader = Arc::clone(&changes);
    let (taps, state_dir) = (target.taps(), settings.target.state_dir.clone());
    if let Some(listener) = scrapers {
        crate::metrics::serve(listener, &target, state_dir.clone())?;
    }
    server.stream_with(move |request, client| crate::tap::answer(&taps, request, client));
    let taps = target.taps();
    server.answer_with(move |request| {
        taps.step_aside();
        answer(&monitor, &changes, state_dir.as_deref(), request)
    });
    drop(starting);
    let waited = wait_for_stop(&signals, &target.monitor(), &reloader, leased);

    server.answer_with(|_| Err("shunt is stopping".into()));
    target.stop().map_err(|error| settings.locate(&error))?;
    info!("stopped");
    waited
}

fn answer(monitor: &Monitor, changes: &Served, state_dir: Option<&Path>, request: Request) -> Reply {
    match request {
        Request::Health => crate::health::answer(monitor, state_dir),
        Request::Trace(_) | Request::Capture(_) => Err("that is a stream".into()),
        Request::Apply(proposal) => reply(changes.apply(&proposal)?),
        Request::Plan(proposal) => reply(changes.plan(&proposal)?),
        Request::AcceptLoss { serial } => reply(changes.accept_loss(&serial)?),
        Request::Volumes { drive, order } => reply(changes.volumes(&drive, &order)?),
        Request::Stats => reply(monitor.snapshot().ok_or("the data plane does not answer")?),
    }
}

fn reply(result: impl Serialize) -> Reply {
    serde_json::to_value(result).map_err(|error| error.to_string())
}

fn has_leases(config: &Config) -> bool {
    config.ports.iter().filter_map(PortConfig::xdp).any(|xdp| xdp.dhcp)
}

/// With the addresses that DHCP has given. None if there are none, or the target does not answer.
fn with_leases(monitor: &Monitor, config: &Config) -> Option<Config> {
    let snapshot = has_leases(config).then(|| monitor.snapshot()).flatten()?;
    Some(with_addresses(config, &snapshot))
}

pub fn with_addresses(config: &Config, snapshot: &Snapshot) -> Config {
    let mut config = config.clone();
    for (port, stats) in config.ports.iter_mut().zip(&snapshot.ports) {
        port.address = stats.address.parse().unwrap_or(port.address);
    }
    config
}

fn leases(config: &Config) -> BTreeSet<IpAddr> {
    config
        .ports
        .iter()
        .filter(|port| port.xdp().is_some_and(|xdp| xdp.dhcp))
        .map(|port| port.address)
        .collect()
}

fn wait_for_stop(
    signals: &Signals,
    monitor: &Monitor,
    changes: &Served,
    mut leased: BTreeSet<IpAddr>,
) -> Result<()> {
    let supervisor = Supervisor::ready(monitor.clone())?;
    let patience = if leased.is_empty() { Duration::MAX } else { LEASE_WATCH };
    loop {
        match signals.wait(patience)? {
            None => {
                let now = changes.inspect(|config| with_leases(monitor, config)).flatten();
                if let Some(now) = now.filter(|now| leases(now) != leased) {
                    leased = leases(&now);
                    print_ways_in("DHCP has changed an address.", &now);
                }
            }
            Some(Signal::SIGHUP) => match supervisor.reloading(|| changes.reload(LOCK_PATIENCE)) {
                Ok(()) => info!("SIGHUP: shunt matches its file"),
                Err(error) => warn!("SIGHUP: nothing was changed: {error:#}"),
            },
            Some(signal) => {
                info!("{signal}: finishing the commands in flight, and flushing");
                return Ok(());
            }
        }
    }
}

/// Returns the addresses that DHCP has given.
fn announce(settings: &Settings, monitor: &Monitor) -> BTreeSet<IpAddr> {
    let served = with_leases(monitor, &settings.target).unwrap_or_else(|| settings.target.clone());
    settings.warnings.iter().for_each(|warning| warn!("{warning}"));
    let heading = match settings.is_built_in() {
        true => "With no configuration file, shunt is serving one ram namespace. Its data is lost at exit.",
        false => "shunt is serving.",
    };
    print_ways_in(heading, &served);
    leases(&served)
}

fn print_ways_in(heading: &str, config: &Config) {
    let mut lines = vec![heading.to_owned()];
    let mut commands = connect::commands(config);
    let shown = Vec::from_iter(commands.by_ref().take(MAX_CONNECT_LINES));
    lines.extend((!shown.is_empty()).then(|| connect::invitation(&shown)));
    lines.extend(shown.iter().map(|command| format!("  {}", command.line)));
    lines.extend(commands.next().map(|_| "  ... and more, which `nvme discover` lists".into()));
    if config.subsystems.iter().any(|subsystem| !subsystem.host_keys.is_empty()) {
        lines.push("A host that has keys needs each in the file that its line names.".into());
    }
    // Hosts are served whether or not anyone reads this.
    if let Err(error) = output::print(lines) {
        warn!("{error:#}");
    }
}
