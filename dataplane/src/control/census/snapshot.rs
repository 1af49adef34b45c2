//! Puts a finished census together for a monitor.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use shunt_fabric::target::Target;
use shunt_netstack::Nanos;

use super::{Census, CoreEntry, total};
use crate::control::latency;
use crate::limits::{Gate, Limits};
use crate::messages::{ConnectionReading, Measurement};
use crate::stats::{
    ConnectionStats, ControllerStats, CoreStats, LimitStats, NamespaceStats, QueueStats, Snapshot, TcpStats,
    Totals,
};

impl Census {
    pub fn snapshot(&self, now: Nanos, target: &Target, limits: &Limits) -> Snapshot {
        let cores: Vec<_> = self
            .cores
            .iter()
            .zip(self.measurements())
            .map(|(entry, latest)| core_stats(entry, latest))
            .collect();
        let namespaces = || self.namespaces.iter();
        let mut listed = BTreeSet::new();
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
