//! Makes a NIC deliver the frames of our VLANs with their tags, and undoes that.

use std::io;

use nix::sys::socket::SockProtocol;

use super::features::Feature;
use super::netlink::{self, attribute};
use super::{Nic, XdpError};

const STRIPPING: &str = "rx-vlan-hw-parse";
const OUTER_STRIPPING: &str = "rx-vlan-stag-hw-parse";
const FILTERING: &str = "rx-vlan-filter";
const IFLA_VLAN_ID: u16 = 1;
const LINK_HEADER: usize = 16;

/// What was changed on one NIC. Dropping it changes that back.
pub struct Vlans {
    nic: String,
    /// The kinds that we turned off.
    stripping: Vec<Feature>,
    /// The VLAN devices that the NIC's filter needs, and whether each is ours to delete.
    devices: Vec<(String, bool)>,
}

impl Vlans {
    pub fn admit(nic: &Nic, ids: &[u16]) -> Result<Self, XdpError> {
        let name = &nic.name;
        let mut vlans = Self { nic: name.clone(), stripping: Vec::new(), devices: Vec::new() };
        let find = |feature| {
            Feature::find_on(name, feature).map_err(XdpError::during(format!("list the offloads of {name}")))
        };
        if let Some(stripping) = find(STRIPPING)? {
            let outer = find(OUTER_STRIPPING)?;
            let action = format!("make {name} leave VLAN tags on (`ethtool -K {name} rxvlan off`)");
            stripping.set(name, false).map_err(XdpError::during(action))?;
            vlans.stripping.push(stripping);
            // bnxt has both kinds or neither. With this one still wanted, attaching a program turns both back on.
            vlans.stripping.extend(outer.filter(|outer| outer.set(name, false).is_ok()));
        }
        if find(FILTERING)?.is_none() {
            return Ok(vlans);
        }
        // Only a VLAN device makes the kernel enter an id into the filter. It may stay down.
        for &id in ids {
            let device = format!("shunt{:x}.{id}", nic.index & 0xf_ffff);
            let is_ours = match create(&device, nic.index, id) {
                Ok(()) => true,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
                Err(cause) => {
                    let action =
                        format!("let VLAN {id} through the filter of {name}, which needs the 8021q module");
                    return Err(XdpError::System { action, cause });
                }
            };
            vlans.devices.push((device, is_ours));
        }
        Ok(vlans)
    }

    /// Once the NIC is ours, so is any device that a killed shunt left on it.
    pub fn adopt_leftovers(&mut self) {
        self.devices.iter_mut().for_each(|device| device.1 = true);
    }
}

impl Drop for Vlans {
    fn drop(&mut self) {
        for (device, _) in self.devices.iter().filter(|device| device.1) {
            // There is none if the kernel has the VLAN under a name of its own.
            if let Err(error) = ask(libc::RTM_DELLINK, 0, &[name_attribute(device)])
                && error.raw_os_error() != Some(libc::ENODEV)
            {
                tracing::warn!("cannot delete {device}: {error}");
            }
        }
        for error in self.stripping.iter().filter_map(|stripping| stripping.set(&self.nic, true).err()) {
            tracing::warn!("cannot make {} strip VLAN tags again: {error}", self.nic);
        }
    }
}

fn create(name: &str, parent: u32, id: u16) -> io::Result<()> {
    let data = attribute(libc::IFLA_INFO_DATA, &attribute(IFLA_VLAN_ID, &id.to_ne_bytes()));
    let info = attribute(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, b"vlan\0"), data].concat());
    let attributes = [name_attribute(name), attribute(libc::IFLA_LINK, &parent.to_ne_bytes()), info];
    ask(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &attributes)
}

fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, &[name.as_bytes(), b"\0"].concat())
}

/// Sends a request about a link, and waits for its verdict.
fn ask(kind: u16, flags: i32, attributes: &[Vec<u8>]) -> io::Result<()> {
    let body = [vec![0; LINK_HEADER], attributes.concat()].concat();
    netlink::ask(SockProtocol::NetlinkRoute, kind, libc::NLM_F_ACK | flags, &body).map(drop)
}
