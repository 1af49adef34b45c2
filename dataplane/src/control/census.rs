//! Collects the cores' counts, and puts them together.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::ops::AddAssign;

use hdrhistogram::Histogram;
use shunt_fabric::Nqn;
use shunt_fabric::target::{Target, Usage};
use shunt_netstack::Nanos;
use shunt_nvme_spec::log::Health;

use super::drives::DriveEntry;
use super::events::Events;
use super::latency;
use crate::backend::Label;
use crate::backend::volumes::Published;
use crate::catalog::Offer;
use crate::engine::{Reading, Tally, histogram};
use crate::limits::{Gate, Limits};
use crate::mail::Post;
use crate::messages::{ConnectionReading, LaneReading, LinkState, Measurement, Move, Order};
use crate::stats::{
    ConnectionStats, ControllerStats, CoreStats, DriveCondition, IoCounts, LimitStats, NamespaceStats,
    PortMode, PortStats, QueueStats, RdmaStats, Snapshot, TcpStats, Totals,
};

/// In one snapshot, shared equally among the cores.
const MAX_LISTED_CONNECTIONS: usize = 16_384;

/// A port, with the figures that never change filled in.
#[derive(Clone)]
pub(crate) struct PortEntry {
    /// It stays as other ports come and go.
    pub number: usize,
    pub lane: usize,
    pub stats: PortStats,
}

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

    /// A port that stays keeps its statistics, which may have a leased address. Only its name can change.
    pub(super) fn follow_ports(&mut self, now: Nanos, mut ports: Vec<PortEntry>) {
        for (these, those, what) in [(&self.ports, &ports, "removed"), (&ports, &self.ports, "added")] {
            for PortEntry { stats, .. } in
                these.iter().filter(|own| those.iter().all(|it| it.number != own.number))
            {
                let name =
                    stats.name.clone().unwrap_or_else(|| format!("{} of {}", stats.port, stats.address));
                self.events.record(now, false, format_args!("port {name} {what}"));
            }
        }
        for port in &mut ports {
            if let Some(old) = self.ports.iter().find(|old| old.number == port.number) {
                port.stats = PortStats { name: port.stats.name.take(), ..old.stats.clone() };
            } else if let Some(state) = self.links.get(&port.lane) {
                show_link(&mut port.stats, state);
            }
        }
        self.ports = ports;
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

    pub(super) fn move_address(&mut self, now: Nanos, Move { from, to }: Move) {
        match to {
            Some(to) => {
                self.events.record(now, false, format_args!("{} is leased in place of {from}", to.ip))
            }
            None => self.events.record(now, true, format_args!("the lease of {from} is lost")),
        }
        for port in self.ports.iter_mut().filter(|port| port.stats.address == from.to_string()) {
            port.stats.address = to.map_or(from, |to| to.ip).to_string();
            port.stats.lease_lost = to.is_none();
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

    pub(super) fn set_link(&mut self, now: Nanos, lane: usize, state: &LinkState) {
        if let Some(PortEntry { stats, .. }) = self.ports.iter().find(|port| port.lane == lane) {
            let LinkState { interface, up, .. } = state;
            if stats.interface.as_ref().is_some_and(|old| old != interface) {
                self.events.record(now, true, format_args!("{} has moved to {interface}", stats.address));
            } else if stats.link_up.unwrap_or(true) != *up {
                let carrier = if *up { "a" } else { "no" };
                self.events.record(now, !up, format_args!("{interface} has {carrier} carrier"));
            }
        }
        for PortEntry { stats, .. } in self.ports.iter_mut().filter(|port| port.lane == lane) {
            show_link(stats, state);
        }
        self.links.insert(lane, state.clone());
    }

    pub(super) fn set_rdma(&mut self, now: Nanos, address: IpAddr, stats: Option<RdmaStats>) {
        let state = |stats: &Option<RdmaStats>| stats.as_ref().map(|stats| stats.active);
        let (old, new) = (self.rdma.get(&address.to_string()).map_or(Some(true), state), state(&stats));
        if old != new {
            let news = match new {
                Some(true) => "is active",
                Some(false) => "is down",
                None => "has gone, or has lost the address",
            };
            self.events.record(now, new != Some(true), format_args!("the RDMA port of {address} {news}"));
        }
        self.rdma.insert(address.to_string(), stats);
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

    pub(super) fn snapshot(&self, now: Nanos, target: &Target, limits: &Limits) -> Snapshot {
        let cores: Vec<_> = self
            .cores
            .iter()
            .zip(self.measurements())
            .map(|(entry, latest)| core_stats(entry, latest))
            .collect();
        let namespaces = || self.namespaces.iter();
        let mut listed = std::collections::BTreeSet::new();
        let drives = namespaces()
            .map(|(handle, own)| (self.drive_of(*handle), own))
            .filter(|(drive, _)| listed.insert(*drive));
        let on_older_keys = target.on_older_keys();
        let controllers = target.controllers().map(|controller| ControllerStats {
            on_older_key: on_older_keys.contains(&(controller.id, controller.subsystem)),
            id: controller.id,
            subsystem: self.subsystem_name(controller.subsystem).to_string(),
            host: controller.host.to_string(),
            io_queues: controller.io_queues as u32,
        });
        Snapshot {
            uptime_ns: now - self.started,
            totals: Totals {
                io: total(cores.iter().map(|core| core.io)),
                auth_failures: self.auth_failures,
                tls_failures: self.tls_failures,
            },
            cores,
            ports: self.ports.iter().map(|port| self.port_stats(port)).collect(),
            namespaces: namespaces().map(|(handle, fixed)| self.namespace_stats(*handle, fixed)).collect(),
            controllers: controllers.collect(),
            connections: self.connections(target),
            drives: drives.filter_map(|(drive, own)| Some(self.drives.get(&drive)?.stats(own))).collect(),
            events: self.events.list(),
            limits: self.limits(limits),
        }
    }

    fn limits(&self, limits: &Limits) -> Vec<LimitStats> {
        let stats = |gate: &Gate, subsystem, nsid, host| LimitStats {
            subsystem,
            nsid,
            host,
            max_iops: gate.limit.iops.map(NonZeroU64::get),
            max_bandwidth: gate.limit.bandwidth.map(NonZeroU64::get),
            held: gate.held(),
        };
        let of_namespaces = self.namespaces.iter().filter_map(|(handle, own)| {
            Some(stats(limits.of_namespace(*handle)?, own.subsystem.clone(), Some(own.nsid), None))
        });
        let of_hosts = limits.hosts().filter_map(|((number, host), gate)| {
            Some(stats(gate, self.subsystems.get(number)?.to_string(), None, Some(host.to_string())))
        });
        of_namespaces.chain(of_hosts).collect()
    }

    fn namespace_stats(&self, handle: usize, fixed: &NamespaceStats) -> NamespaceStats {
        let [read_latency, write_latency] = [0, 1].map(|direction| {
            let times = self.measurements().filter_map(|core| core.engine.times.get(handle));
            latency::of_namespace(&self.tallies[&handle][direction], total(times.map(|both| both[direction])))
        });
        NamespaceStats { io: self.counts(handle), read_latency, write_latency, ..fixed.clone() }
    }

    fn connections(&self, target: &Target) -> Vec<ConnectionStats> {
        let hosts: BTreeMap<_, _> =
            target.controllers().map(|own| ((own.subsystem, own.id), own.host)).collect();
        let stats = |cpu, reading: &ConnectionReading| ConnectionStats {
            id: reading.key.0,
            cpu,
            local: reading.local.to_string(),
            peer: reading.peer.to_string(),
            queue: reading.binding.and_then(|binding| {
                Some(QueueStats {
                    host: hosts.get(&(binding.subsystem, binding.controller))?.to_string(),
                    subsystem: self.subsystem_name(binding.subsystem).to_string(),
                    controller: binding.controller,
                    qid: binding.qid,
                })
            }),
            traffic: reading.traffic,
            tcp: reading.path.map(|path| TcpStats {
                round_trip_ns: path.round_trip,
                retransmissions: path.retransmissions,
                congestion_window_bytes: path.congestion_window,
                peer_window_bytes: path.peer_window,
            }),
        };
        let mut list = Vec::new();
        for (entry, latest) in self.cores.iter().zip(self.measurements()) {
            list.extend(latest.connections.iter().map(|reading| stats(entry.cpu, reading)));
        }
        list
    }

    fn port_stats(&self, port: &PortEntry) -> PortStats {
        let mut stats = port.stats.clone();
        if let Some(rdma) = self.rdma.get(&stats.address).filter(|_| stats.mode == PortMode::Rdma) {
            (stats.link_up, stats.rdma) = (Some(rdma.as_ref().is_some_and(|it| it.active)), rdma.clone());
        }
        // A core may have been measured before it had the lane.
        for lane in self.measurements().filter_map(|measurement| measurement.lanes.get(port.lane)) {
            stats.frames += lane.frames;
            stats.frames_free += lane.frames_free;
            stats.packets_received += lane.transport.packets_received;
            stats.packets_sent += lane.transport.packets_sent;
            stats.packets_malformed += lane.transport.packets_malformed;
            stats.packets_dropped += lane.transport.packets_dropped;
            stats.ring_full += lane.transport.ring_full;
            stats.payload_bytes += lane.payload_bytes;
            stats.copied_bytes += lane.transport.copied_bytes;
            stats.retransmissions += lane.transport.retransmissions;
            stats.handovers += lane.transport.handovers;
            stats.address_conflicts += lane.transport.address_conflicts;
            stats.connections_refused += lane.transport.connections_refused;
            stats.protocol_errors += lane.protocol_errors;
        }
        stats
    }
}

fn show_link(stats: &mut PortStats, state: &LinkState) {
    stats.interface = Some(state.interface.clone());
    (stats.link_up, stats.steering_rules) = (Some(state.up), state.steering_rules);
}

fn total<T: Default + AddAssign>(counts: impl Iterator<Item = T>) -> T {
    counts.fold(T::default(), |mut total, counts| {
        total += counts;
        total
    })
}

fn core_stats(entry: &CoreEntry, latest: &Measurement) -> CoreStats {
    let mut io = total(latest.engine.namespaces.iter().copied());
    io += latest.engine.retired;
    io.errors += latest.engine.refused;
    io.copied_bytes += latest.lanes.iter().map(|lane| lane.transport.copied_bytes).sum::<u64>();
    let [read_latency, write_latency] = [0, 1].map(|direction| {
        let times = latest.engine.times.iter().chain([&latest.engine.retired_times]);
        latency::of_core(&entry.latencies[direction], total(times.map(|both| both[direction])))
    });
    CoreStats {
        cpu: entry.cpu,
        io,
        busy_ns: latest.busy_ns,
        connections: latest.lanes.iter().map(|lane| lane.connections).sum(),
        read_latency,
        write_latency,
    }
}
