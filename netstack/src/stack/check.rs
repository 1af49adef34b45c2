//! What a stack's configuration must be like, so that no packet finds the mistake later.

use super::{Listener, MAX_CORES, StackConfig};
use crate::ip::{Address, VLANS};

/// Every packet's destination is looked for among them, one by one.
const MAX_ADDRESSES: usize = 1024;
const MAX_DSCP: u8 = 63;

impl StackConfig {
    pub(super) fn check(&self, cores: usize) -> Result<(), String> {
        if !(1..=MAX_CORES).contains(&cores) {
            return Err(format!("a stack runs on 1 to {MAX_CORES} cores, not {cores}"));
        }
        if self.addresses.len() > MAX_ADDRESSES {
            return Err(format!(
                "an interface takes {MAX_ADDRESSES} addresses, not {}",
                self.addresses.len()
            ));
        }
        for (index, address) in self.addresses.iter().enumerate() {
            check_address(address, &self.addresses[..index])?;
        }
        for (index, listener) in self.listeners.iter().enumerate() {
            self.check_listener(listener, &self.listeners[..index])?;
        }
        Ok(())
    }

    fn check_listener(&self, listener: &Listener, earlier: &[Listener]) -> Result<(), String> {
        let &Listener { address, port, service } = listener;
        let Some(Address { ip, .. }) = self.addresses.get(address) else {
            return Err(format!("port {port} is on address number {address}, which does not exist"));
        };
        if port == 0 {
            Err(format!("{ip} cannot listen on port 0"))
        } else if service.dscp > MAX_DSCP {
            Err(format!("port {port} of {ip} has DSCP {}, and the highest is {MAX_DSCP}", service.dscp))
        } else if earlier.iter().any(|other| (other.address, other.port) == (address, port)) {
            Err(format!("port {port} of {ip} is listed twice"))
        } else {
            Ok(())
        }
    }
}

fn check_address(address: &Address, earlier: &[Address]) -> Result<(), String> {
    let &Address { ip, prefix_len, gateway, vlan } = address;
    let bits = if ip.is_ipv6() { 128 } else { 32 };
    if ip.is_multicast() || ip.is_loopback() {
        Err(format!("{ip} cannot be a machine's address on a network"))
    } else if prefix_len > bits {
        Err(format!("{ip} has a prefix of {prefix_len} bits, and the longest is {bits}"))
    } else if let Some(gateway) =
        gateway.filter(|&to| to.is_ipv6() != ip.is_ipv6() || !address.may_answer(to))
    {
        Err(format!("{gateway} cannot be the gateway of {ip}"))
    } else if let Some(vlan) = vlan.filter(|vlan| !VLANS.contains(vlan)) {
        Err(format!("{ip} is on VLAN {vlan}, but VLANs are numbered from 1 to {}", VLANS.end()))
    } else if earlier.iter().any(|other| (other.ip, other.vlan) == (ip, vlan)) {
        Err(format!("{ip} is listed twice"))
    } else {
        Ok(())
    }
}
