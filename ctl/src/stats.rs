//! `shunt stats`

use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use shunt_dataplane::stats::{Latency, LimitStats, PortMode, PortStats, Snapshot};

use crate::control::{self, Request};
use crate::text::{self, table};
use crate::{config, output, port_status};

pub fn run(file: Option<&Path>, json: bool) -> Result<()> {
    let socket = config::control_socket(file)?;
    if json {
        // Passed on untyped, so that the fields of a newer target are kept.
        let snapshot: Value = control::call(&socket, Request::Stats)?;
        return output::print(serde_json::to_string_pretty(&snapshot)?.lines());
    }
    output::print(report(&control::call(&socket, Request::Stats)?))
}

fn report(snapshot: &Snapshot) -> Vec<String> {
    let totals = &snapshot.totals;
    let mut summary = vec![
        format!("Up {}.", text::uptime(snapshot.uptime_ns)),
        format!(
            "{} reads, {} writes, {} other commands, {} errors.",
            totals.reads, totals.writes, totals.others, totals.errors
        ),
        format!(
            "{} read, {} written, {} copied.",
            text::bytes(totals.read_bytes as f64),
            text::bytes(totals.written_bytes as f64),
            text::bytes(totals.copied_bytes as f64)
        ),
    ];
    if totals.auth_failures + totals.tls_failures > 0 {
        summary.push(format!(
            "{} failures of DH-HMAC-CHAP, {} of TLS.",
            totals.auth_failures, totals.tls_failures
        ));
    }
    let mut parts =
        vec![summary, cores(snapshot), ports(snapshot), namespaces(snapshot), controllers(snapshot)];
    parts.extend((!snapshot.limits.is_empty()).then(|| limits(snapshot)));
    parts.join(&String::new())
}

fn limits(snapshot: &Snapshot) -> Vec<String> {
    let rows = snapshot.limits.iter().map(|limit| {
        let whose = limit.nsid.map(|nsid| format!("NSID {nsid}")).or_else(|| limit.host.clone());
        [rates(limit), limit.held.to_string(), limit.subsystem.clone(), whose.unwrap_or_default()]
    });
    table(["Limit", "Commands held", "Subsystem", "Namespace or host"], rows)
}

/// Such as `500 IOPS and 200 MiB/s`.
pub fn rates(limit: &LimitStats) -> String {
    let iops = limit.max_iops.map(|iops| format!("{iops} IOPS"));
    let bandwidth = limit.max_bandwidth.map(|bytes| text::bytes(bytes as f64) + "/s");
    Vec::from_iter(iops.into_iter().chain(bandwidth)).join(" and ")
}

fn cores(snapshot: &Snapshot) -> Vec<String> {
    let rows = snapshot.cores.iter().map(|core| {
        [
            core.cpu.to_string(),
            text::share(core.busy_ns, snapshot.uptime_ns),
            core.connections.to_string(),
            core.io.reads.to_string(),
            core.io.writes.to_string(),
            percentiles(&core.read_latency),
            percentiles(&core.write_latency),
        ]
    });
    table(["CPU", "Busy", "Connections", "Reads", "Writes", "Read p50 / p99", "Write p50 / p99"], rows)
}

pub fn percentiles(latency: &Latency) -> String {
    match latency.count {
        0 => "-".into(),
        _ => format!("{} / {}", text::duration(latency.p50_ns), text::duration(latency.p99_ns)),
    }
}

fn ports(snapshot: &Snapshot) -> Vec<String> {
    let describe = |port: &PortStats| {
        let reason = port.mode_reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        let has_packets = !matches!(port.mode, PortMode::Kernel | PortMode::Rdma);
        let packets = format!(
            "  packets: {} received, {} sent, {} retransmitted, {} malformed, {} dropped, {} handed over",
            port.packets_received,
            port.packets_sent,
            port.retransmissions,
            port.packets_malformed,
            port.packets_dropped,
            port.handovers
        );
        [
            Some(format!("Port {}{reason}", port_status::title(port))),
            Some(packets).filter(|_| has_packets),
            Some(format!("  address conflicts: {}", port.address_conflicts)).filter(|_| has_packets),
            port.rdma
                .as_ref()
                .map(|rdma| format!("  the device's errors: {}", port_status::rdma_errors(rdma))),
            Some(format!(
                "  connections: {} refused, {} ended for a malformed PDU",
                port.connections_refused, port.protocol_errors
            )),
            Some(format!(
                "  frames: {} of {} free, {} hugepages",
                port.frames_free,
                port.frames,
                if port.hugepages { "on" } else { "not on" }
            )),
        ]
    };
    snapshot.ports.iter().flat_map(describe).flatten().collect()
}

fn namespaces(snapshot: &Snapshot) -> Vec<String> {
    let rows = snapshot.namespaces.iter().map(|namespace| {
        [
            namespace.subsystem.clone(),
            namespace.nsid.to_string(),
            namespace.backend.clone(),
            text::bytes(namespace.size_bytes as f64),
            namespace.io.reads.to_string(),
            namespace.io.writes.to_string(),
            namespace.io.errors.to_string(),
        ]
    });
    table(["Subsystem", "NSID", "Backend", "Size", "Reads", "Writes", "Errors"], rows)
}

fn controllers(snapshot: &Snapshot) -> Vec<String> {
    if snapshot.controllers.is_empty() {
        return vec!["No host is connected.".into()];
    }
    let rows = snapshot.controllers.iter().map(|controller| {
        [
            controller.id.to_string(),
            controller.io_queues.to_string(),
            controller.subsystem.clone(),
            controller.host.clone() + if controller.on_older_key { " (on its older key)" } else { "" },
        ]
    });
    table(["Controller", "I/O queues", "Subsystem", "Host"], rows)
}
