//! Reads what `nvmetcli save` writes: configfs's attributes, in groups named by their prefixes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use super::{Entry, Found, Keys, Subsystem, device_block_size, is_set, list, number, text};
use crate::sysfs::names_in;

const KERNEL_HOSTS: &str = "/sys/kernel/config/nvmet/hosts";

/// The kernel's target gives a file its filesystem's blocks, up to this size.
const MAX_FILE_BLOCK: u64 = 4096;

pub fn read(top: &Value) -> Found {
    let (mut found, mut ports) = (Found::default(), Vec::new());
    for port in list(&top["ports"]) {
        ports.extend(found.port(&port["addr"], needs_tls(&port["addr"])).map(|socket| (socket, port)));
        for referral in list(&port["referrals"]).iter().filter(|own| is_set(&own["enable"])) {
            found.referral(&referral["addr"], needs_tls(&referral["addr"]), None);
        }
    }
    if !found.tls_ports.is_empty() {
        found.note("the kernel keeps only what it derives from TLS keys: give each host its own with `shunt key add`".into());
    }
    for source in list(&top["subsystems"]) {
        let (nqn, attributes) = (text(&source["nqn"]).unwrap_or_default(), &source["attr"]);
        let ids = number(&attributes["cntlid_min"]).zip(number(&attributes["cntlid_max"]));
        let mut subsystem = Subsystem {
            nqn: nqn.into(),
            serial: text(&attributes["serial"]).map(String::from),
            allow_any_host: is_set(&attributes["allow_any_host"]),
            controller_ids: ids.map(Into::into),
            ..Subsystem::default()
        };
        found.model(nqn, &attributes["model"]);
        if is_set(&attributes["pi_enable"]) {
            found.leave_out(&format!("the protection information of {nqn}"), "shunt has none");
        }
        if list(&source["passthru"]).iter().any(|own| is_set(&own["enable"])) {
            found.leave_out(&format!("the passthrough controller of {nqn}"), "add its drive as a namespace");
        }
        for host in list(&source["allowed_hosts"]).iter().filter_map(text) {
            let keys = keys(top, host).unwrap_or_else(|| {
                found.note(format!(
                    "the file does not say whether host {host} has a key: shunt admits it by its name alone"
                ));
                Keys::new()
            });
            subsystem.host(host, keys);
        }
        let namespaces = list(&source["namespaces"]).iter();
        let groups: BTreeSet<_> =
            namespaces.filter_map(|own| namespace(&mut found, &mut subsystem, own)).collect();
        for (socket, port) in &ports {
            if list(&port["subsystems"]).iter().any(|own| text(own) == Some(nqn)) {
                subsystem.ports.push(*socket);
                subsystem.parts.extend(groups.iter().filter_map(|&group| ana(nqn, *socket, port, group)));
            }
        }
        found.subsystems.push(subsystem);
    }
    found
}

/// Only some versions of nvmetcli save keys. The kernel's target knows, if it is still set up.
fn keys(top: &Value, host: &str) -> Option<Keys> {
    let saved = list(&top["hosts"]).iter().find(|own| text(&own["nqn"]) == Some(host));
    let both = match saved.and_then(|own| own.get("dhchap")) {
        Some(keys) => ["key", "ctrl_key"].map(|name| text(&keys[name]).unwrap_or_default().to_owned()),
        None => {
            let known = names_in(KERNEL_HOSTS).into_iter().find(|own| own == host)?;
            let read = |name| fs::read_to_string(format!("{KERNEL_HOSTS}/{known}/dhchap_{name}")).ok();
            [read("key")?, read("ctrl_key")?].map(|key| key.trim().to_owned())
        }
    };
    // The controller's key means nothing without the host's.
    Some(
        ["dhchap_key", "dhchap_ctrl_key"]
            .into_iter()
            .zip(both)
            .take_while(|(_, key)| !key.is_empty())
            .collect(),
    )
}

fn needs_tls(address: &Value) -> bool {
    text(&address["tsas"]) == Some("tls1.3") && text(&address["treq"]) != Some("not required")
        || text(&address["treq"]) == Some("required")
}

/// Returns its ANA group.
fn namespace(found: &mut Found, subsystem: &mut Subsystem, source: &Value) -> Option<i64> {
    let (nsid, device) = (number(&source["nsid"]).unwrap_or(0), &source["device"]);
    let name = format!("namespace {nsid} of {}", subsystem.nqn);
    let Some(path) = text(&device["path"]).filter(|_| is_set(&source["enable"])) else {
        found.leave_out(&name, "it is not enabled");
        return None;
    };
    if is_set(&source["resv"]["enable"]) {
        found.note(format!("{name} is carried without its reservations"));
    }
    let file = fs::metadata(path).ok().filter(|own| own.is_file());
    let block_size =
        file.map(|file| file.blksize().min(MAX_FILE_BLOCK) as i64).or_else(|| device_block_size(path));
    let group = number(&source["ana"]["grpid"]).or(number(&source["ana_grpid"])).filter(|&group| group > 1);
    let entry = found.namespace(&name, nsid, &device["uuid"], &device["nguid"]);
    let entry = found.file(&name, entry, path, block_size).optional("ana_group", group);
    subsystem.parts.push((name, entry));
    Some(group.unwrap_or(1))
}

/// A group that a port does not list is inaccessible there, except the first.
fn ana(nqn: &str, socket: super::Place, port: &Value, group: i64) -> Option<(String, Entry)> {
    let listed = list(&port["ana_groups"]).iter().find(|own| number(&own["grpid"]) == Some(group));
    let state = match listed.map(|own| text(&own["ana"]["state"])) {
        Some(Some("optimized") | None) => return None,
        None if group == 1 => return None,
        Some(Some("change")) | None => "inaccessible",
        Some(Some(state)) => state,
    };
    let entry =
        Entry::new("subsystem.ana").key("group", group).key("port", socket.to_string()).key("state", state);
    Some((format!("the state of group {group} of {nqn} on {socket}"), entry))
}
