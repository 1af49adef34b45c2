//! Turns `[management]` into files for systemd-networkd, timesyncd and sshd.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use shunt_dataplane::config::{Config, Interface};

use super::layout::Layout;
use super::standing::Standing;
use super::system::System;
use crate::config::Management;
use crate::config::management::{interface_text, is_plain};
use crate::setup::writing::{self, PUBLIC};
use crate::sysfs::names_in;

const DEFAULT_HOSTNAME: &str = "shunt";
/// In the name of each of our files for networkd.
const MARK: &str = "-shunt-";
/// A VLAN device has its parent's MAC address.
const PHYSICAL: &str = "Type=ether\nKind=!*\n";
/// Up, so that its carrier shows and a port can have it, but with no address.
const SILENT: &str = "[Link]\nRequiredForOnline=no\n[Network]\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n";

/// The services whose files are no longer what they read.
pub struct Changed {
    network: bool,
    time: bool,
    ssh: Option<bool>,
}

pub fn write(layout: &Layout, standing: &Standing) -> Result<Changed> {
    let (root, management) = (&layout.root, &standing.management);
    let folder = root.join("run/systemd/network");
    let nics = standing.valid().map(|settings| port_nics(&settings.target)).unwrap_or_default();
    let (files, mut network) = (networkd_files(management, &nics), false);
    let old = names_in(&folder).into_iter().filter(|name| name.contains(MARK));
    for name in old.chain(files.keys().cloned()).collect::<BTreeSet<_>>() {
        network |= put(&folder.join(&name), files.get(&name).cloned())?;
    }
    let server = management.time_server.as_ref().map(|server| format!("[Time]\nNTP={server}\n"));
    let time = put(&root.join("run/systemd/timesyncd.conf.d/shunt.conf"), server)?;

    let has_keys = !management.ssh_keys.is_empty();
    put(&layout.run("authorized_keys"), has_keys.then(|| management.ssh_keys.join("\n") + "\n"))?;
    let ssh = put(&layout.run("ssh"), has_keys.then(String::new))?.then_some(has_keys);

    let hostname = management.hostname.as_deref().unwrap_or(DEFAULT_HOSTNAME);
    fs::write(root.join("proc/sys/kernel/hostname"), hostname).context("cannot set the hostname")?;
    // Kernel ports and metrics may then listen on an address before DHCP gives it, so that a DHCP server
    // that is slow or down keeps no other port from serving. A kernel may lack IPv6.
    for family in ["ipv4", "ipv6"] {
        let _ = fs::write(root.join(format!("proc/sys/net/{family}/ip_nonlocal_bind")), "1");
    }
    Ok(Changed { network, time, ssh })
}

impl Changed {
    /// Tells every service, although one may fail.
    pub fn take_up(&self, system: &dyn System) -> Result<()> {
        let systemctl = |verb, unit| system.run("systemctl", &["--no-block", verb, unit]);
        let outcomes = [
            self.network.then(|| system.run("networkctl", &["reload"])),
            self.time.then(|| systemctl("try-restart", "systemd-timesyncd.service")),
            self.ssh.map(|is_on| systemctl(if is_on { "start" } else { "stop" }, "ssh.service")),
        ];
        outcomes.into_iter().flatten().try_for_each(|outcome| outcome.map(drop))
    }
}

pub fn port_nics(config: &Config) -> Vec<&Interface> {
    let xdp = config.ports.iter().filter_map(|port| port.xdp());
    xdp.flat_map(|xdp| [&xdp.interface].into_iter().chain(&xdp.backup)).collect()
}

/// By name. A NIC gets the first that matches it, also if it appears later.
fn networkd_files(management: &Management, port_nics: &[&Interface]) -> BTreeMap<String, String> {
    let matching = |interface: &Interface| match interface {
        Interface::Name(name) => format!("[Match]\nName={name}\n"),
        Interface::Mac(_) => format!("[Match]\nMACAddress={}\n{PHYSICAL}", interface_text(interface)),
    };
    let (addressed, mut files) = (addressing(management), BTreeMap::new());
    let mut add = |rank: u8, name: &str, text: String| files.insert(format!("{rank}{MARK}{name}"), text);
    match (&management.interface, management.vlan) {
        (Some(interface), Some(id)) => {
            let name = format!("mgmt.{id}");
            add(10, "trunk.network", format!("{}{SILENT}VLAN={name}\n", matching(interface)));
            add(10, "vlan.netdev", format!("[NetDev]\nName={name}\nKind=vlan\n[VLAN]\nId={id}\n"));
            add(10, "management.network", format!("[Match]\nName={name}\n{addressed}"));
        }
        (Some(interface), None) => _ = add(10, "management.network", matching(interface) + &addressed),
        (None, _) => {
            for nic in port_nics.iter().filter(|nic| is_plain(nic)) {
                add(20, &format!("port-{}.network", interface_text(nic)), matching(nic) + SILENT);
            }
        }
    }
    let others = if management.interface.is_some() { SILENT } else { &addressed };
    add(30, "others.network", format!("[Match]\n{PHYSICAL}{others}"));
    files
}

fn addressing(management: &Management) -> String {
    let mut lines = vec!["[Network]".to_owned()];
    lines.push(management.address_text().map_or("DHCP=ipv4".into(), |address| format!("Address={address}")));
    lines.extend(management.gateway.map(|gateway| format!("Gateway={gateway}")));
    lines.extend(management.dns.iter().map(|server| format!("DNS={server}")));
    // By MAC address, so that a reservation on the server outlasts a new image.
    lines.push("[DHCPv4]\nClientIdentifier=mac\nUseHostname=no".into());
    lines.extend((!management.dns.is_empty()).then(|| "UseDNS=no".into()));
    lines.extend(management.time_server.as_ref().map(|_| "UseNTP=no".into()));
    lines.join("\n") + "\n"
}

/// Writes or removes a file, and returns whether that changed it.
fn put(file: &Path, text: Option<String>) -> Result<bool> {
    if fs::read_to_string(file).ok() == text {
        return Ok(false);
    }
    match text {
        Some(text) => writing::replace(file, text, PUBLIC)?,
        None => fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?,
    }
    Ok(true)
}
