//! Whether a driver finishes the checksums of what AF_XDP sends, as generic netlink's `netdev` family tells.

use std::io;

use nix::sys::socket::SockProtocol;

use super::netlink::{self, attribute, find_attribute};

const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XSK_FEATURES: u16 = 6;
const NETDEV_XSK_FLAGS_TX_CHECKSUM: u64 = 2;

/// What takes the TCP checksums of packets that are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Checksums {
    Software,
    Nic,
    /// The kernel, in a NIC's place. Older ones sum only a packet's first part.
    #[cfg(feature = "sim")]
    Emulated,
}

/// A kernel before 6.8 does not say, and cannot.
pub(super) fn driver_has_it(interface: u32) -> bool {
    xsk_features(interface).is_ok_and(|features| features & NETDEV_XSK_FLAGS_TX_CHECKSUM != 0)
}

fn xsk_features(interface: u32) -> io::Result<u64> {
    let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0");
    let answer = ask(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, &name)?;
    let family = u16::from_ne_bytes(find_attribute(&answer, libc::CTRL_ATTR_FAMILY_ID as u16)?);
    let answer = ask(family, NETDEV_CMD_DEV_GET, &attribute(NETDEV_A_DEV_IFINDEX, &interface.to_ne_bytes()))?;
    find_attribute(&answer, NETDEV_A_DEV_XSK_FEATURES).map(u64::from_ne_bytes)
}

/// Returns the answer's attributes.
fn ask(family: u16, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
    let header = [command, 1, 0, 0]; // With the version.
    let answer = netlink::ask(SockProtocol::NetlinkGeneric, family, 0, &[&header, attributes].concat())?;
    Ok(answer.get(header.len()..).unwrap_or_default().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::xdp::sys::kernel_version;

    #[test]
    fn loopback_is_known_to_have_no_offload() {
        assert!(!driver_has_it(1) && xsk_features(i32::MAX as u32).is_err());
        assert!(xsk_features(1).is_ok_and(|features| features == 0) || kernel_version() < [6, 8]);
    }
}
