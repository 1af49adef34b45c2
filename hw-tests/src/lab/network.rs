//! Two NICs of one machine, set up so that traffic between them crosses the wire.
//!
//! It is shunt's NIC that moves to a network namespace. The host's cannot: the kernel makes the
//! connections of a controller that it resets from the initial namespace.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::Value;

use crate::process::wait_for;
use crate::{attempt, run};

/// Where shunt and its NIC live.
pub const NAMESPACE: &str = "shunt-hw";
/// shunt's own address on an `xdp` port.
pub const SHUNT_ADDRESS: &str = "192.0.2.10";
/// The kernel's address on shunt's NIC.
pub const KERNEL_ADDRESS: &str = "192.0.2.1";
pub const HOST_ADDRESS: &str = "192.0.2.2";
const HOST_VLAN: &str = "shunt-hw-vlan";
pub const PREFIX_LENGTH: u8 = 24;

/// A physical link takes seconds to come up.
const LINK_LIMIT: Duration = Duration::from_secs(30);

pub struct Network {
    /// shunt's NIC.
    pub interface: String,
    pub(super) host_interface: String,
    /// The kernel patches its receive path when the first socket wants timestamps, as ping's does, and when the last
    /// closes. Under traffic QEMU may go on running the half-patched code. This one keeps them on.
    _timestamps: UdpSocket,
}

impl Network {
    /// Refuses a NIC that has an address or is part of a bond or bridge, as the machine may depend on it.
    pub(super) fn take(interface: &str, host_interface: &str) -> Result<Self> {
        for nic in [interface, host_interface] {
            let link: Value = serde_json::from_str(&run!("ip -json address show dev {nic}")?)?;
            let mut addresses = link[0]["addr_info"].as_array().into_iter().flatten();
            let is_free = addresses.all(|address| address["scope"] == "link") && link[0]["master"].is_null();
            ensure!(is_free, "{nic} is in use: it has an address, or is part of a bond or bridge");
        }
        let timestamps = UdpSocket::bind("127.0.0.1:0")?;
        setsockopt(&timestamps, sockopt::ReceiveTimestamp, &true)?;
        run!("ip netns add {NAMESPACE}")?;
        let network = Self {
            interface: interface.into(),
            host_interface: host_interface.into(),
            _timestamps: timestamps,
        };
        run!("ip link set {interface} netns {NAMESPACE}")?;
        run!("ip -n {NAMESPACE} address add {KERNEL_ADDRESS}/{PREFIX_LENGTH} dev {interface}")?;
        run!("ip -n {NAMESPACE} link set lo up")?;
        run!("ip -n {NAMESPACE} link set {interface} up")?;
        run!("ip address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {host_interface}")?;
        run!("ip link set {host_interface} up")?;
        wait_for(&format!("a link between {interface} and {host_interface}"), LINK_LIMIT, || {
            let ping = attempt!("ping -n -c 1 -W 1 -I {host_interface} {KERNEL_ADDRESS}")?;
            Ok(ping.status.success().then_some(()))
        })?;
        Ok(network)
    }

    /// Every one of a few echo requests must be answered, with the payload that it carried.
    pub fn ping(&self, address: &str, payload_bytes: usize) -> Result<()> {
        let nic = &self.host_interface;
        let report = run!("ping -n -c 3 -i 0.2 -W 5 -s {payload_bytes} -I {nic} {address}")?;
        let is_damaged =
            ["wrong data", "BAD CHECKSUM", "DUP!", "truncated"].iter().any(|s| report.contains(s));
        ensure!(report.contains(" 3 received") && !is_damaged, "{report}");
        Ok(())
    }

    /// Runs `test` while the host has an IPv6 address, with its prefix, on a VLAN.
    pub fn with_host_on_vlan(&self, id: u16, address: &str, test: impl FnOnce() -> Result<()>) -> Result<()> {
        run!("ip link add link {} name {HOST_VLAN} type vlan id {id}", self.host_interface)?;
        let outcome = run!("ip link set {HOST_VLAN} up")
            .and_then(|_| run!("ip address add {address} dev {HOST_VLAN} nodad"))
            .and_then(|_| test());
        outcome.and(run!("ip link del {HOST_VLAN}").map(drop))
    }

    /// Runs `test` while whatever the host sends to `address` is lost without a word.
    pub fn with_path_cut(&self, address: &str, test: impl FnOnce() -> Result<()>) -> Result<()> {
        run!("ip route add blackhole {address}")?;
        test().and(run!("ip route del blackhole {address}").map(drop))
    }

    /// The same for soft-RoCE, which passes such a route by.
    pub fn with_frames_astray(&self, address: &str, test: impl FnOnce() -> Result<()>) -> Result<()> {
        run!("ip neighbour replace {address} lladdr 02:00:00:00:00:99 dev {}", self.host_interface)?;
        test().and(run!("ip neighbour del {address} dev {}", self.host_interface).map(drop))
    }

    /// Those in shunt's namespace.
    pub fn has_vlan_devices(&self) -> Result<bool> {
        Ok(!run!("ip -n {NAMESPACE} link show type vlan")?.trim().is_empty())
    }

    pub fn has_xdp_program(&self) -> Result<bool> {
        let link: Value =
            serde_json::from_str(&run!("ip -n {NAMESPACE} -json link show {}", self.interface)?)?;
        Ok(!link[0]["xdp"].is_null())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = attempt!("ip address del {HOST_ADDRESS}/{PREFIX_LENGTH} dev {}", self.host_interface);
        // This returns a physical NIC to the initial namespace.
        let _ = attempt!("ip netns del {NAMESPACE}");
    }
}
