//! A target on real threads, devices and links.

mod changer;
mod claims;
mod cores;
mod doors;
mod failover;
mod ports;
mod roster;
pub(crate) mod survey;
pub(crate) mod taps;
mod watch;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use shunt_netstack::link::xdp::XdpInterface;

pub use self::changer::Changer;
use self::claims::{Claims, Keeper};
use self::cores::Choice;
pub(crate) use self::doors::stack_address;
use self::ports::Plan;
pub(crate) use self::ports::{random_secret, xdp_options};
use self::roster::Roster;
use self::taps::Taps;
use self::watch::Watch;
use crate::backend::{self, Opener, ProbeError};
use crate::catalog::{Offer, refuse_blank_pools, with_grown_files};
use crate::config::{Config, NamespaceConfig, Nqn};
use crate::inventory::Inventory;
use crate::lane::LaneSeed;
use crate::mail::Post;
use crate::messages::Report;
use crate::state::{FolderStore, KnownDrives, MemoryStore, State, StateError, Store};
use crate::stats::Snapshot;
use crate::step;
use crate::wiring::{CoreSeed, Wiring};
use crate::{Error, Place};

/// Longer than the control thread waits for a drain, and then connections for their hosts.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(5);

/// A running target. Dropping it stops it too.
pub struct Target {
    reports: Post<Report>,
    /// Disconnects when every thread has ended. None once stopped.
    running: Option<mpsc::Receiver<()>>,
    changer: Changer,
    taps: Box<Taps>,
    /// None without an xdp port.
    watch: Option<Watch>,
    _keeper: Keeper,
    _interfaces: Vec<XdpInterface>,
}

/// Reads a running target's statistics, from any thread.
#[derive(Clone)]
pub struct Monitor(Post<Report>);

#[derive(Debug, PartialEq, Eq)]
pub struct Findings {
    /// One about each port and each namespace that is there, and one about the cores.
    pub lines: Vec<String>,
    /// What is amiss, but would not stop a start.
    pub warnings: Vec<String>,
}

/// Finds what it can of what would stop [`Target::start`], and changes nothing.
pub fn check(config: &Config) -> Result<Findings, Error> {
    let plan = Plan::new(config)?;
    let cores = Choice::new(config, &plan.nics())?;
    let ports = plan.probe(config, cores.cpus.len())?;

    let state = open_state(config, FolderStore::open_read_only)?;
    let (grown, warnings) = with_grown_files(config, &state);
    let found = check_namespaces(&grown, &state.known_drives(config), state)?;
    Ok(Findings {
        lines: [ports, found.lines, vec![cores.line()]].concat(),
        warnings: [warnings, found.warnings].concat(),
    })
}

/// Returns warnings. Unlike a start, a change neither waits for a drive nor takes a file that has grown.
pub(crate) fn check_additions(config: &Config) -> Result<Vec<String>, Error> {
    let state = open_state(config, FolderStore::open_read_only)?;
    Ok(check_namespaces(config, &KnownDrives::default(), state)?.warnings)
}

fn check_namespaces(config: &Config, known: &KnownDrives, mut state: State) -> Result<Findings, Error> {
    // First, as no advice on making a disk anew applies to one that has gone missing.
    let (mut warnings, mut lines) = (Offer::check(config, &mut state)?, Vec::new());
    for (place, name, namespace) in namespaces(config) {
        match backend::probe(&namespace.backend, namespace.block_size, namespace.read_only) {
            Ok(found) => lines.push(format!("{name}: {found}")),
            Err(ProbeError::Drive(error)) if error.is_outage() && known.of(namespace).is_some() => {
                warnings.push(format!("{name} would wait for its drive: {error}"));
            }
            Err(error) => return Err(Error::at(place, error)),
        }
    }
    Ok(Findings { lines, warnings })
}

/// The NSIDs that a subsystem has ever shown to hosts, according to the state folder.
pub fn known_nsids(config: &Config, subsystem: &Nqn) -> Result<Vec<u32>, Error> {
    Ok(open_state(config, FolderStore::open_read_only)?.nsids(subsystem.as_str()).collect())
}

impl Target {
    /// Returns once hosts can connect. The target's threads inherit this one's signal mask and namespaces.
    pub fn start(config: &Config) -> Result<Self, Error> {
        Self::start_with(config, || Ok(()))
    }

    /// Calls `once_open` when the devices and TCP ports are open, before it starts a thread or reads a host's byte.
    pub fn start_with(
        config: &Config,
        once_open: impl FnOnce() -> Result<(), String>,
    ) -> Result<Self, Error> {
        let plan = Plan::new(config)?;
        let choice = Choice::new(config, &plan.nics())?;
        tracing::info!("{}", choice.line());
        let cpus = choice.cpus;
        let state = open_state(config, FolderStore::open)?;
        refuse_blank_pools(config, &state)?;
        let mut opener = Opener::new(cpus.len());
        let mut inventory = Inventory::new(config);
        let known = state.known_drives(config);
        let (grown, warnings) = with_grown_files(config, &state);
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let (mut draft, handover) = inventory.prepare(&grown, &known, &mut |namespace, read_only| {
            opener.open_known(&namespace.backend, namespace.block_size, read_only, known.of(namespace))
        })?;
        let as_written = config;
        let (claims, ref config) = Claims::make(config)?;
        // Last, so that no host is let in by a target that then fails to start.
        let mut ports = plan.open(config, cpus.len())?;
        ports.regions.iter().try_for_each(|region| opener.map_region(region)).map_err(Error::general)?;
        let names = ports.interfaces.iter().map(|it| it.nics().map(|nic| nic.name.clone()).collect());
        let nics = Taps::nics_by_lane(&ports.entries, names);
        let mut roster = Roster::new(as_written, &mut ports);
        let Wiring { mut control, reports, cores, served } =
            Wiring::new(step::now(), config, &cpus, handover, ports.entries, state)?;
        draft.keep_disks();
        once_open().map_err(Error::general)?;
        let others: Vec<_> = step::allowed_cpus().into_iter().filter(|cpu| !cpus.contains(cpu)).collect();
        ports
            .acceptor
            .map(|seed| roster.start_acceptor(seed, reports.clone(), others.clone()))
            .transpose()?;
        draft.begin(&others)?;
        inventory.commit(draft, as_written, served);
        let _keeper = claims.keep(&ports.interfaces, reports.clone(), others.clone())?;

        let changer = Changer::new(reports.clone(), others.clone(), inventory, opener, roster)?;
        let taps = Box::new(Taps::new(Monitor(reports.clone()), &cpus, &others, nics));
        let mut target = Self {
            reports,
            running: None,
            changer,
            taps,
            watch: None,
            _keeper,
            _interfaces: ports.interfaces,
        };
        // Made after the target, so that a failure drops it first, and the target waits only for threads.
        let (alive, running) = mpsc::channel();
        target.running = Some(running);
        control
            .start_scribe(target.reports.clone(), others.clone())
            .and_then(|()| control.start_worker(target.reports.clone(), others.clone()))
            .map_err(|error| Error::general(format!("cannot start a thread: {error}")))?;
        spawn("shunt-control".into(), others.clone(), alive.clone(), move || step::run(&mut control))?;
        if !ports.watched.is_empty() {
            let watch = Watch::start(ports.watched, target.reports.clone(), others);
            target.watch =
                Some(watch.map_err(|error| Error::general(format!("cannot watch the links: {error}")))?);
        }
        for ((seed, lanes), &cpu) in cores.into_iter().zip(ports.lanes).zip(&cpus) {
            spawn(format!("shunt-core-{cpu}"), vec![cpu], alive.clone(), move || run_core(seed, lanes))?;
        }
        Ok(target)
    }

    pub fn changer(&self) -> Changer {
        self.changer.clone()
    }

    pub fn taps(&self) -> Taps {
        Taps::clone(&self.taps)
    }

    pub fn monitor(&self) -> Monitor {
        Monitor(self.reports.clone())
    }

    /// Finishes the commands that have started, closes the connections, and flushes and closes the devices.
    pub fn stop(mut self) -> Result<(), Error> {
        self.halt()
    }

    fn halt(&mut self) -> Result<(), Error> {
        let Some(running) = self.running.take() else { return Ok(()) };
        self.reports.send(Report::StopWanted);
        let stuck = running.recv_timeout(STOP_TIMEOUT) == Err(RecvTimeoutError::Timeout);
        self.changer.close_devices()?;
        if stuck {
            return Err(Error::general(
                "a device did not finish its commands, and none of those was acknowledged",
            ));
        }
        Ok(())
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Err(error) = self.halt() {
            tracing::error!("{error}");
        }
    }
}

impl Monitor {
    /// Whether the control thread and every core answer within five seconds. None of them waits for a disk.
    pub fn has_pulse(&self) -> bool {
        let (reply, pulse) = mpsc::channel();
        self.0.send(Report::PulseWanted(reply));
        pulse.recv_timeout(SNAPSHOT_TIMEOUT).is_ok()
    }

    /// None if the target has stopped, or does not answer.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let (reply, snapshot) = mpsc::channel();
        self.0.send(Report::SnapshotWanted(reply));
        snapshot.recv_timeout(SNAPSHOT_TIMEOUT).ok()
    }
}

fn run_core(seed: CoreSeed, lanes: Vec<LaneSeed>) {
    let lanes = lanes.into_iter().enumerate().map(|(position, lane)| lane(seed.berth(position))).collect();
    step::run(&mut seed.into_core(lanes));
}

/// Runs `work` on `cpus`, if there are any, and holds `alive` until it has ended.
fn spawn(
    name: String,
    cpus: Vec<usize>,
    alive: mpsc::Sender<()>,
    work: impl FnOnce() + Send + 'static,
) -> Result<(), Error> {
    let body = move || {
        step::settle_on(&cpus);
        work();
        drop(alive);
    };
    let thread = thread::Builder::new().name(name).spawn(body);
    thread.map(drop).map_err(|error| Error::general(format!("cannot start a thread: {error}")))
}

fn namespaces(config: &Config) -> impl Iterator<Item = (Place, String, &NamespaceConfig)> {
    config.subsystems.iter().enumerate().flat_map(|(index, subsystem)| {
        subsystem.namespaces.iter().enumerate().map(move |(position, namespace)| {
            let name = format!("{} namespace {}", subsystem.nqn, namespace.nsid);
            (Place::Namespace { subsystem: index, namespace: position }, name, namespace)
        })
    })
}

fn open_state(
    config: &Config,
    open: fn(&std::path::Path) -> Result<FolderStore, StateError>,
) -> Result<State, Error> {
    let unusable = |error| Error::at(Place::StateDir, error);
    let store: Box<dyn Store> = match &config.state_dir {
        Some(folder) => Box::new(open(folder).map_err(unusable)?),
        None => Box::new(MemoryStore::default()),
    };
    let seed = u128::from_ne_bytes(random_secret()?) as u64;
    State::open(store, fastrand::Rng::with_seed(seed)).map_err(unusable)
}
