//! What the console knows of the machine and of shunt.

use std::net::IpAddr;
use std::path::PathBuf;

use nix::ifaddrs::getifaddrs;
use shunt_dataplane::stats::Snapshot;

use super::SERVICE;
use crate::appliance::follow::COMPLAINT;
use crate::appliance::layout::Layout;
use crate::appliance::standing::Standing;
use crate::appliance::system::System;
use crate::config::{self, Settings, defaults};
use crate::control::{self, Request};
use crate::setup::drive::{self, Machine};
use crate::setup::nics::{self, Nic};
use crate::sysfs::attribute;
use crate::{connect, serve};

const MAX_CONNECT_LINES: usize = 16;
/// While shunt serves. A scan reads every process's open files.
const LOOKS_PER_DRIVE_SCAN: u64 = 10;

pub struct Status {
    pub hostname: String,
    /// The kernel's.
    pub addresses: Vec<IpAddr>,
    pub has_shell: bool,
    pub has_file: bool,
    pub is_serving: bool,
    pub is_starting: bool,
    pub snapshot: Option<Snapshot>,
    /// Why shunt does not serve.
    pub error: Option<String>,
    /// For every screen to show.
    pub notices: Vec<String>,
    pub commands: Vec<connect::Command>,
    pub nics: Vec<String>,
    pub drives: Vec<String>,
}

pub struct Watcher {
    layout: Layout,
    /// The last that the file named, since shunt serves on when its file is spoilt.
    socket: PathBuf,
    drives: Vec<String>,
    looks: u64,
}

impl Watcher {
    pub fn new(layout: Layout) -> Self {
        Self { socket: defaults::control_socket(), layout, drives: Vec::new(), looks: 0 }
    }

    pub fn look(&mut self, system: &dyn System) -> Status {
        let (layout, root) = (&self.layout, &self.layout.root);
        if let Ok(socket) = config::control_socket(Some(&layout.config_file())) {
            self.socket = socket;
        }
        let socket = root.join(self.socket.strip_prefix("/").unwrap_or(&self.socket));
        let snapshot = control::call::<Snapshot>(&socket, Request::Stats).ok();
        if snapshot.is_none() || self.looks.is_multiple_of(LOOKS_PER_DRIVE_SCAN) {
            self.drives = drive::short_table(&Machine::under(root).drives());
        }
        self.looks += 1;
        let (standing, addresses) = (Standing::read(layout), addresses());
        let mut fault =
            standing.settings.as_ref().and_then(|read| Some(format!("{:#}", read.as_ref().err()?)));
        let should_serve = snapshot.is_none() && standing.valid().is_some();

        let mut notices = vec![attribute(layout.kept("notice")), attribute(layout.run(COMPLAINT))];
        if snapshot.is_some() {
            notices.extend(fault.take().map(|fault| format!("the next start will fail: {fault}")));
            notices.extend(standing.valid().into_iter().flat_map(|settings| unheard(settings, &addresses)));
        }
        notices.extend(standing.valid().zip(snapshot.as_ref()).and_then(|(settings, snapshot)| {
            let mut ports = serve::with_addresses(&settings.target, snapshot).ports.into_iter();
            let ip = ports.find(|port| port.xdp().is_some() && addresses.contains(&port.address))?.address;
            Some(format!("{ip} is both a port's and the kernel's, so SSH may fail: give one another address"))
        }));
        if standing.is_fallback {
            notices.push("the last good [management] is in force".into());
        }
        notices.retain(|notice| !notice.is_empty());
        let ways_in = |(settings, snapshot): (&Settings, &Snapshot)| {
            let mut config = serve::with_addresses(&settings.target, snapshot);
            for port in
                config.ports.iter_mut().filter(|port| port.xdp().is_none() && port.address.is_unspecified())
            {
                let own = addresses.iter().find(|own| own.is_ipv4() == port.address.is_ipv4());
                port.address = own.copied().unwrap_or(port.address);
            }
            connect::commands(&config).take(MAX_CONNECT_LINES).collect()
        };
        Status {
            hostname: attribute(root.join("proc/sys/kernel/hostname")),
            has_shell: standing.management.has_shell(),
            has_file: standing.settings.is_some(),
            is_serving: snapshot.is_some(),
            is_starting: should_serve && is_starting(system),
            error: fault.or_else(|| should_serve.then(|| last_failure(system)).flatten()),
            notices,
            commands: standing.valid().zip(snapshot.as_ref()).map(ways_in).unwrap_or_default(),
            nics: nics::find(root).iter().map(Nic::summary).collect(),
            drives: self.drives.clone(),
            addresses,
            snapshot,
        }
    }
}

/// Those that another machine could use, IPv4 first.
fn addresses() -> Vec<IpAddr> {
    let ip = |entry: nix::ifaddrs::InterfaceAddress| {
        let address = entry.address?;
        let v6 = address.as_sockaddr_in6().map(|own| own.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|own| IpAddr::V4(own.ip())).or(v6.map(IpAddr::V6))
    };
    let mut all: Vec<_> =
        getifaddrs().into_iter().flatten().filter_map(ip).filter(|ip| !ip.is_loopback()).collect();
    all.sort();
    all
}

/// The appliance may listen on an address that it does not have, which a typo must not hide behind.
fn unheard(settings: &Settings, addresses: &[IpAddr]) -> Option<String> {
    let ports = settings.target.ports.iter().filter(|port| port.xdp().is_none()).map(|port| port.address);
    let mut wanted = ports.chain(settings.metrics.map(|socket| socket.ip()));
    let missing = wanted.find(|ip| !ip.is_unspecified() && !ip.is_loopback() && !addresses.contains(ip))?;
    Some(format!("shunt listens on {missing}, which this machine does not have yet"))
}

fn is_starting(system: &dyn System) -> bool {
    let state = system.run("systemctl", &["show", "--value", "--property=ActiveState", SERVICE]);
    state.is_ok_and(|state| state.trim() == "activating")
}

/// shunt's own last word, or else systemd's, unless it has served since.
fn last_failure(system: &dyn System) -> Option<String> {
    let log = system.run("journalctl", &["--boot", "--output=cat", "--lines=40", "--unit", SERVICE]).ok()?;
    let lines = || log.lines().rev().take_while(|line| !line.starts_with("shunt is serving"));
    let own = lines().find_map(|line| match line.starts_with("Dependency failed") {
        true => Some("/etc/shunt/storage.sh failed, and `journalctl -u shunt-storage` says why"),
        false => line.strip_prefix("error: "),
    });
    own.or_else(|| lines().find(|line| line.contains("Failed with result"))).map(String::from)
}
