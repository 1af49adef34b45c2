//! Collects the cores' counts, and keeps what else the statistics need.

mod ports;
mod snapshot;

use std::collections::BTreeMap;
use std::ops::AddAssign;

use hdrhistogram::Histogram;
use shunt_fabric::Nqn;
use shunt_fabric::target::Usage;
use shunt_netstack::Nanos;
use shunt_nvme_spec::log::Health;

pub(crate) use self::ports::PortEntry;
use super::drives::DriveEntry;
use super::events::Events;
use crate::backend::Label;
use crate::backend::volumes::Published;
use crate::catalog::Offer;
use crate::engine::{Reading, Tally, histogram};
use crate::mail::Post;
use crate::messages::{LaneReading, LinkState, Measurement, Order};
use crate::stats::{DriveCondition, IoCounts, NamespaceStats, RdmaStats};

/// In one snapshot, shared equally among the cores.
const MAX_LISTED_CONNECTIONS: usize = 16_384;

struct CoreEntry {
    cpu: usize,
    /// None while the core has it.
    latest: Option<Box<Measurement>>,
    latencies: [Histogram<u64>; 2],
}

pub(crate) struct Census {
    started: Nanos,
    cores: Vec<CoreEntry>,
    pub(super) ports: Vec<PortEntry>,
    /// By lane: the latest news, for ports that come later.
    links: BTreeMap<usize, LinkState>,
    /// By address: the RDMA port that has it.
    rdma: BTreeMap<String, Option<RdmaStats>>,
    /// By number. A name stays until its number is used again.
    subsystems: BTreeMap<usize, Nqn>,
    /// Each with its handle.
    namespaces: Vec<(usize, NamespaceStats)>,
    /// By handle: the latencies of reads and of writes on all cores.
    tallies: BTreeMap<usize, [Tally; 2]>,
    /// By handle.
    drives: BTreeMap<usize, DriveEntry>,
    /// By a volume's handle, that of its drive.
    volumes: BTreeMap<usize, usize>,
    pub(super) events: Events,
    pub(super) auth_failures: u64,
    pub(super) tls_failures: u64,
}

impl Census {
    pub fn new(now: Nanos, cpus: &[usize], ports: Vec<PortEntry>, offer: &Offer) -> Self {
        let lanes = ports.iter().map(|port| port.lane + 1).max().unwrap_or(0);
        let entry = |(core, &cpu)| {
            let (engine, lanes) = (Reading::new(offer.namespaces.len()), vec![LaneReading::default(); lanes]);
            let latest = Some(Box::new(Measurement {
                core,
                busy_ns: 0,
                engine,
                lanes,
                connection_limit: 0,
                connections: Vec::new(),
            }));
            CoreEntry { cpu, latest, latencies: [histogram(), histogram()] }
        };
        let mut census = Self {
            started: now,
            cores: cpus.iter().enumerate().map(entry).collect(),
            ports,
            links: BTreeMap::new(),
            rdma: BTreeMap::new(),
            subsystems: BTreeMap::new(),
            namespaces: offer.namespaces.clone(),
            tallies: BTreeMap::new(),
            drives: BTreeMap::new(),
            volumes: BTreeMap::new(),
            events: Events::new(now),
            auth_failures: 0,
            tls_failures: 0,
        };
        census.follow(now, offer);
        census
    }

    pub(super) fn follow(&mut self, now: Nanos, offer: &Offer) {
        self.subsystems.extend(offer.fabric.subsystems.iter().map(|own| (own.number, own.nqn.clone())));
        let [old, new] = [&self.namespaces, &offer.namespaces]
            .map(|list| BTreeMap::from_iter(list.iter().map(|(handle, namespace)| (*handle, namespace))));
        for (these, those, what) in [(&old, &new, "removed"), (&new, &old, "added")] {
            for (_, own) in these.iter().filter(|(handle, _)| !those.contains_key(handle)) {
                self.events.record(
                    now,
                    false,
                    format_args!("namespace {} of {} {what}", own.nsid, own.subsystem),
                );
            }
        }
        self.volumes.retain(|handle, _| new.contains_key(handle));
        self.drives.retain(|handle, _| {
            new.contains_key(handle) || self.volumes.values().any(|drive| drive == handle)
        });
        let kept = |&handle: &usize| (handle, self.tallies.remove(&handle).unwrap_or_default());
        self.tallies = new.keys().map(kept).collect();
        self.namespaces.clone_from(&offer.namespaces);
    }

    pub(super) fn subsystem_name(&self, number: Option<usize>) -> Nqn {
        number.map_or_else(Nqn::discovery, |number| self.subsystems[&number].clone())
    }

    pub(super) fn add_drive(&mut self, handle: usize, label: Label, volumes: Option<Published>) {
        let mut drive = DriveEntry::new(label);
        drive.volumes = volumes;
        self.drives.insert(handle, drive);
    }

    pub(super) fn add_volume(&mut self, handle: usize, drive: usize) {
        self.volumes.insert(handle, drive);
    }

    pub(super) fn drive_of(&self, namespace: usize) -> usize {
        self.volumes.get(&namespace).copied().unwrap_or(namespace)
    }

    pub(super) fn namespaces_on(&self, drive: usize) -> impl Iterator<Item = usize> {
        self.namespaces
            .iter()
            .map(|(handle, _)| *handle)
            .filter(move |&handle| self.drive_of(handle) == drive)
    }

    pub(super) fn set_health(&mut self, now: Nanos, handle: usize, log: Option<&Health>) {
        if let Some(news) = self.drives.get_mut(&handle).and_then(|drive| drive.set_health(log)) {
            self.events.record(now, true, news);
        }
    }

    pub(super) fn set_condition(&mut self, handle: usize, condition: DriveCondition) {
        if let Some(drive) = self.drives.get_mut(&handle) {
            drive.set_condition(condition);
        }
    }

    /// Only a monitor wants the connections: a host that asks for its health log must not cost that much.
    pub(super) fn begin(&mut self, cores: &[Post<Order>], with_connections: bool) {
        for (entry, core) in self.cores.iter_mut().zip(cores) {
            let mut measurement = entry.latest.take().expect("one census runs at a time");
            let limit = if with_connections { MAX_LISTED_CONNECTIONS / cores.len() } else { 0 };
            measurement.connection_limit = limit;
            measurement.connections.clear();
            measurement.connections.reserve(limit);
            core.send(Order::Measure(measurement));
        }
    }

    /// Returns whether every core has now answered.
    pub(super) fn enter(&mut self, mut measurement: Box<Measurement>) -> bool {
        for bucket in measurement.engine.buckets.drain(..) {
            if let Some(tallies) = self.tallies.get_mut(&bucket.namespace) {
                tallies[bucket.direction].record(bucket.bound, bucket.count);
            }
        }
        let entry = &mut self.cores[measurement.core];
        for (total, recent) in entry.latencies.iter_mut().zip(&mut measurement.engine.latencies) {
            total.add(&*recent).expect("the histograms have the same bounds");
            recent.reset();
        }
        entry.latest = Some(measurement);
        self.cores.iter().all(|entry| entry.latest.is_some())
    }

    fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.cores.iter().filter_map(|entry| entry.latest.as_deref())
    }

    /// A core may have been measured before it had the namespace.
    fn counts(&self, handle: usize) -> IoCounts {
        total(self.measurements().filter_map(|core| core.engine.namespaces.get(handle).copied()))
    }

    /// Each with its namespace's handle.
    pub(super) fn usage(&self) -> impl Iterator<Item = (usize, Usage)> {
        self.namespaces.iter().map(|&(handle, _)| {
            let counts = self.counts(handle);
            let usage = Usage {
                reads: counts.reads,
                writes: counts.writes,
                bytes_read: counts.read_bytes,
                bytes_written: counts.written_bytes,
                media_errors: self
                    .measurements()
                    .filter_map(|core| core.engine.media_errors.get(handle))
                    .sum(),
            };
            (handle, usage)
        })
    }
}

fn total<T: Default + AddAssign>(counts: impl Iterator<Item = T>) -> T {
    counts.fold(T::default(), |mut total, counts| {
        total += counts;
        total
    })
}
