//! A whole target and its hosts on one thread, with a simulated clock, network and drive. A seed replays it.

mod bays;
mod folder;
mod host;
mod machines;
mod restart;
mod schedule;
mod setup;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shunt_netstack::link::memory::{MemoryLink, Wire};
use shunt_netstack::{Listener, MICROSECOND, Nanos, Pool, Region, Service, Stack, StackConfig};
pub use shunt_nvme_pcie::Addressing;
pub use shunt_nvme_pcie::sim::{Cure, Errors, Fault, Landing, Pace, SimConfig, SimDrive};

use self::bays::Bays;
use self::folder::Folder;
pub use self::folder::FolderFault;
pub use self::host::SimHost;
pub use self::restart::Halted;
pub use self::setup::{Setup, Storage, TARGET, load, mac, port_address, subsystem};
use self::setup::{address, config, port};
use crate::Error;
use crate::backend;
pub use crate::backend::pmem::stand_in::PmemStandIn;
pub use crate::backend::sim::instant;
use crate::config::{BackendConfig, Config, Drive, NamespaceConfig, PortConfig};
use crate::control::{Control, PortEntry};
use crate::core_loop::Core;
pub use crate::handshake::{Failure, Handshake, Outcome, Progress};
use crate::inventory::Inventory;
use crate::lane::Door;
use crate::load::Generator;
use crate::mail::Post;
use crate::messages::Report;
use crate::rdma;
pub use crate::rdma::sim::{Abilities, Conduct, Fabric};
use crate::state::State;
use crate::stats::{PortStats, Snapshot};
use crate::step::Step;
use crate::volumes::{Listing, Order};
use crate::wiring::Wiring;

/// How far the clock moves in a round that finds work.
const ROUND: Nanos = 2 * MICROSECOND;

pub struct World {
    pub now: Nanos,
    pub wire: Wire,
    /// Commands that each stepped drive completes in a round.
    pub drive_pace: usize,
    /// None without an RDMA port.
    fabric: Option<Fabric>,
    mtu: usize,
    rng: fastrand::Rng,
    control: Control,
    reports: Post<Report>,
    cores: Vec<Core>,
    bays: Bays,
    loads: Vec<Generator>,
    machines: u8,
    lane_frames: usize,
    store: Folder,
    inventory: Inventory,
}

/// What `shunt volume` does when no target runs.
pub fn volumes(drive: &Arc<SimDrive>, order: &Order) -> Result<Listing, Error> {
    let open = &mut |_: &NamespaceConfig, _| backend::sim::open_known(drive, 0, None, true);
    crate::volumes::run_alone(&Drive::Serial(String::new()), order, open)
}

impl World {
    pub fn new(setup: Setup) -> Result<Self, Error> {
        Halted::new(setup).start()
    }

    /// Ends the target without warning, and starts another on the state that it had saved, in a new network.
    pub fn crash_and_restart(self, setup: Setup) -> Result<Self, Error> {
        let store = self.store.clone();
        drop(self);
        Halted { store, ..Halted::new(setup) }.start()
    }

    fn start(halted: Halted) -> Result<Self, Error> {
        let Halted { now, mut wire, config, lane_frames, rdma, cores, mtu, mut rng, drives, machines, store } =
            halted;
        let frames = lane_frames + StackConfig::reserve(cores) + MemoryLink::FRAMES;
        let rdma_frames = config.ports.iter().any(PortConfig::is_rdma).then_some(lane_frames + rdma::RESERVE);
        let region = Region::anonymous(cores * (frames + rdma_frames.unwrap_or(0)), 1 << 32)
            .map_err(Error::general)?;
        let (fabric, seats) = rdma_frames.map(|frames| Fabric::new(rdma, &region, cores, frames)).unzip();
        let mut seats = seats.into_iter().flatten();
        let mut bays = Bays { cores, region: Arc::clone(&region), drives: BTreeMap::new() };
        drives.into_iter().for_each(|(serial, drive)| bays.plug(serial, drive));
        let mut inventory = Inventory::new(&config);
        let state = State::open(Box::new(store.clone()), rng.fork()).map_err(Error::general)?;
        let known = state.known_drives(&config);
        let (draft, handover) = inventory.prepare(&config, &known, &mut |namespace, read_only| {
            bays.open(namespace, read_only, known.of(namespace))
        })?;
        let lane_of = |port: usize| usize::from(config.ports[port].is_rdma());
        let entry = |number| PortEntry { number, lane: lane_of(number), stats: PortStats::default() };
        let (cpus, ports) = (Vec::from_iter(0..cores), (0..config.ports.len()).map(entry).collect());
        let Wiring { control, reports, cores: seeds, served } =
            Wiring::new(now, &config, &cpus, handover, ports, state)?;
        inventory.commit(draft, &config, served);

        let door = |port: usize| Door {
            address: port_address(port),
            port,
            discovery_only: false,
            tls: config.ports[port].tls,
        };
        let (doors, rdma_doors): (Vec<_>, Vec<_>) =
            (0..config.ports.len()).map(door).partition(|door| lane_of(door.port) == 0);
        let listener =
            |door: &Door| Listener { address: 0, port: door.address.port(), service: Service::default() };
        let listeners = doors.iter().map(listener).collect();
        let stack =
            StackConfig { addresses: vec![address(1)], listeners, secret: rng.u128(..).to_le_bytes() };
        let core = |(seed, stack): (crate::wiring::CoreSeed, _)| {
            let link = wire.link(mac(1), mtu, Pool::new(region.share(frames)));
            let lane = seed.berth(0).lane(Stack::new(stack, link), doors.clone());
            let rdma_lane = seats.next().map(|seat| seed.berth(1).rdma_lane(seat, rdma_doors.clone()));
            seed.into_core([lane].into_iter().chain(rdma_lane).collect())
        };
        let cores = seeds.into_iter().zip(stack.seeds(cores).map_err(Error::general)?).map(core).collect();
        Ok(Self {
            now,
            wire,
            drive_pace: 8,
            fabric,
            mtu,
            rng,
            control,
            reports,
            cores,
            bays,
            loads: Vec::new(),
            machines,
            lane_frames,
            store,
            inventory,
        })
    }

    /// What is being served.
    pub fn config(&self) -> &Config {
        self.inventory.config()
    }

    /// Plugs a drive in, and returns what a namespace would call it.
    pub fn add_drive(&mut self, drive: Arc<SimDrive>) -> BackendConfig {
        let serial = format!("spare-{}", self.bays.drives.len());
        self.bays.plug(serial.clone(), drive);
        BackendConfig::Nvme { drive: Drive::Serial(serial), sgl: true, nsid: None }
    }

    /// Begins what `shunt apply` asks for, and returns its warnings.
    pub fn apply(&mut self, config: &Config) -> Result<Vec<String>, Error> {
        if config.ports != self.config().ports {
            let message = format!("port {} is all that a simulation has", self.config().ports[0].label());
            return Err(Error::at(crate::Place::Port(0), message));
        }
        let open = &mut |namespace: &NamespaceConfig, read_only| self.bays.open(namespace, read_only, None);
        self.inventory.apply(config, open, |change| self.control.change(self.now, *change))
    }

    /// What `shunt volume` asks for.
    pub fn volumes(&mut self, drive: &Drive, order: &Order) -> Result<Listing, Error> {
        self.inventory.obey(drive, order, &mut |entry, read_only| self.bays.open(entry, read_only, None))
    }

    /// What `shunt drive accept-loss` asks for.
    pub fn accept_loss(&mut self, serial: &str) -> Result<bool, Error> {
        let (reply, answer) = mpsc::channel();
        self.control.accept_loss(self.now, serial.into(), reply);
        answer.try_recv().expect("a simulation saves on the spot")
    }

    /// Closes the devices that changes have let go of, and returns whether every change has finished.
    pub fn has_settled(&mut self) -> Result<bool, Error> {
        match self.inventory.settle(Duration::ZERO).pop() {
            Some(failure) => Err(Error::general(failure)),
            None => Ok(self.inventory.is_settled()),
        }
    }

    /// Steps the target's cores once, and nothing else. Returns whether they had work.
    pub fn step_cores(&mut self) -> bool {
        self.cores.iter_mut().fold(false, |busy, core| core.step(self.now) | busy)
    }

    /// Steps the cores, and returns how many of them would not then sleep.
    pub fn cores_awake(&mut self) -> usize {
        let now = self.now;
        let is_awake = |core: &mut Core| {
            core.step(now) || core.keeps_polling(now) || core.deadline().is_some_and(|at| at <= now)
        };
        self.cores.iter_mut().map(is_awake).filter(|&is_awake| is_awake).count()
    }

    /// Steps everything else once, and moves the clock a little. Returns whether there was work.
    pub fn step_rest(&mut self) -> Result<bool, Error> {
        let mut busy = self.control.step(self.now) | self.wire.carry(self.now);
        for drive in self.bays.drives.values() {
            busy |= drive.step(self.drive_pace) > 0;
        }
        for load in self.loads.iter_mut().filter(|load| !load.has_ended()) {
            busy |= load.step(self.now)?;
        }
        busy |= self.fabric.as_ref().is_some_and(Fabric::step);
        self.now += ROUND;
        Ok(self.wire.carry(self.now) || busy)
    }

    /// Steps everything once. If nothing had work, moves the clock to the next deadline, or by `limit`.
    pub fn round(&mut self, limit: Nanos) -> Result<(), Error> {
        if !(self.step_cores() | self.step_rest()?) {
            // As a thread does, so that a core's polling is counted from when it was earned.
            self.cores.iter_mut().for_each(|core| _ = core.keeps_polling(self.now));
            let cores = self
                .cores
                .iter()
                .filter_map(Core::deadline)
                .map(|at| if at == 0 { self.now + limit } else { at });
            let loads = self.loads.iter().filter(|load| !load.has_ended()).map(Generator::deadline);
            let deadlines = cores.chain(loads).chain(self.control.deadline()).chain(self.wire.deadline());
            self.now = deadlines.fold(self.now + limit, Nanos::min).max(self.now);
        }
        Ok(())
    }

    /// Replaces a file in the state folder, for the next start to find.
    pub fn plant_state_file(&mut self, name: &str, bytes: &[u8]) {
        crate::state::Store::save(&mut self.store, name, bytes).expect("memory takes it");
    }

    /// Begins the shutdown that SIGTERM asks for.
    pub fn ask_to_stop(&self) {
        self.reports.send(Report::StopWanted);
    }

    pub fn has_stopped(&self) -> bool {
        self.cores.iter().all(Core::has_ended)
    }

    pub fn snapshot(&mut self) -> Snapshot {
        let (reply, snapshot) = mpsc::channel();
        self.reports.send(Report::SnapshotWanted(reply));
        loop {
            self.control.step(self.now);
            self.step_cores();
            if let Ok(snapshot) = snapshot.try_recv() {
                return snapshot;
            }
        }
    }
}
