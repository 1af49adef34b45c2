//! An interface that is ours. The control thread opens it, and everything that can fail happens then.

use std::net::IpAddr;
use std::sync::Arc;

use super::bpf::Attachment;
use super::filter::Addresses;
use super::numa::Preference;
use super::setup::{Member, Setup};
use super::{Nic, NicId, XdpError, XdpMode, XdpSeed};
use crate::Region;

#[derive(Clone, Debug)]
pub struct XdpOptions {
    pub interface: NicId,
    /// Can take over from `interface`, with the same frames.
    pub backup: Option<NicId>,
    /// Ours, on no VLAN.
    pub addresses: Vec<IpAddr>,
    pub cores: usize,
    /// Frames for each core's pool, beyond those that its link holds.
    pub frames_per_core: usize,
    /// Where drives will see the region.
    pub iova: u64,
}

/// An interface, and any backup, with our program on it. That stays until this and all the seeds and links
/// are gone.
pub struct XdpInterface {
    _attachments: Arc<[Attachment]>,
    members: Vec<Member>,
    first_active: usize,
    region: Arc<Region>,
    mode: XdpMode,
    reason: Option<String>,
    checksum_offload: bool,
}

/// Finds what would stop [`XdpInterface::open`], and changes nothing.
pub fn probe(options: &XdpOptions) -> Result<Nic, XdpError> {
    Ok(Setup::new(options)?.members.swap_remove(0).nic)
}

impl XdpInterface {
    /// Takes the interface in the best mode that it and its backup both have. Seed n has share n of the region,
    /// sends on queue n, and receives on every queue whose number leaves n when divided by the number of cores.
    pub fn open(options: &XdpOptions) -> Result<(Self, Vec<XdpSeed>), XdpError> {
        Self::open_with(Setup::new(options)?)
    }

    /// The same, with the kernel in the place of a NIC that finishes checksums. For jumbo packets it does so
    /// only on an interface whose own checksum offload is off.
    #[cfg(feature = "sim")]
    pub fn open_emulating_offload(options: &XdpOptions) -> Result<(Self, Vec<XdpSeed>), XdpError> {
        use super::offload::Checksums;
        let setup = Setup::new(options)?;
        let checksums = if setup.members[0].nic.is_jumbo() { Checksums::Nic } else { Checksums::Emulated };
        Self::open_with(Setup { checksums, ..setup })
    }

    fn open_with(mut setup: Setup<'_>) -> Result<(Self, Vec<XdpSeed>), XdpError> {
        let options = setup.options;
        let _near_the_nic = setup.members[0].nic.node.and_then(Preference::new);
        let (mut attachments, mut no_driver) = (Vec::new(), None);
        for member in &mut setup.members {
            let (attachment, reason) = member.attach()?;
            attachments.push(attachment);
            no_driver = no_driver.or(reason);
            member.nic.check_cores(options.cores)?;
        }
        let attachments = attachments.into();
        let (mode, reason, mut sockets) = match no_driver {
            Some(reason) => (XdpMode::Generic, Some(reason), setup.bind_copy()?),
            None => match setup.bind_zero_copy()? {
                Ok(sockets) => (XdpMode::ZeroCopy, None, sockets),
                Err(reason) => (XdpMode::Copy, Some(reason), setup.bind_copy()?),
            },
        };
        // Intel's drivers reset the link for a program. Whoever watches it must know, to wake them when it is back.
        setup.members.iter_mut().for_each(|member| member.nic.carrier = member.nic.has_carrier());
        let first_active = setup.members.iter().position(|member| member.nic.carrier).unwrap_or(0);
        let seeds = setup.deal(&mut sockets, &attachments, mode == XdpMode::ZeroCopy, first_active)?;
        let (members, region, checksum_offload) =
            (setup.members, sockets.memory.region, sockets.memory.takes_requests);
        let mut interface =
            Self { _attachments: attachments, members, first_active, region, mode, reason, checksum_offload };
        options.addresses.iter().try_for_each(|&address| interface.add_address(address, None))?;
        Ok((interface, seeds))
    }

    /// The NIC that links begin on: the first that had a carrier.
    pub fn nic(&self) -> &Nic {
        &self.members[self.first_active].nic
    }

    /// The interface, and then any backup.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.members.iter().map(|member| &member.nic)
    }

    /// The UMEM.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub fn mode(&self) -> XdpMode {
        self.mode
    }

    /// Why the mode is not zero-copy.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Whether the NICs finish the TCP checksums of what is sent.
    pub fn checksum_offload(&self) -> bool {
        self.checksum_offload
    }

    /// Takes the packets for one more address. Those on a VLAN arrive with their tag.
    pub fn add_address(&mut self, address: IpAddr, vlan: Option<u16>) -> Result<(), XdpError> {
        let added = self.members.iter().try_for_each(|it| it.filter.addresses().add(address, vlan));
        added.inspect_err(|_| self.remove_address(address, vlan))
    }

    pub fn remove_address(&mut self, address: IpAddr, vlan: Option<u16>) {
        self.members.iter().for_each(|member| member.filter.addresses().remove(address, vlan));
    }

    /// For changes from another thread: each NIC's name, and its addresses.
    pub fn addresses(&self) -> impl Iterator<Item = (String, Addresses)> {
        self.members.iter().map(|member| (member.nic.name.clone(), member.filter.addresses().clone()))
    }
}
