//! A NIC as a [`Link`](super::Link), through AF_XDP.
//!
//! The control thread calls [`XdpInterface::open`], and each core makes an [`XdpLink`] from one of the seeds.
//! The kernel keeps the NIC: our XDP program takes only the packets for our own addresses.

mod assembler;
mod bpf;
mod carrier;
mod driver;
mod error;
mod features;
mod filter;
mod interface;
mod link;
mod netlink;
mod nic;
mod ntuple;
mod numa;
mod offload;
mod privilege;
mod program;
mod prospects;
mod receiver;
mod ring;
mod sender;
mod setup;
mod socket;
mod sys;
mod virtio;
mod vlan;
mod wire;

use std::fmt;

pub use carrier::{Carrier, CarrierWatch};
pub use error::XdpError;
pub use filter::Addresses;
pub use interface::{XdpInterface, XdpOptions, probe};
pub use link::{XdpLink, XdpSeed};
pub use nic::{Nic, NicId};
pub use ntuple::Ntuple;
pub use prospects::Prospects;
pub use vlan::Vlans;
pub use wire::{Wire, kernel_interface_with};

pub use crate::ip::VLANS;

/// The largest MTU at which drivers keep a packet in one buffer. Most go a little higher, but none says how far.
const ONE_FRAME_MTU: usize = 3000;

/// How packets get between the NIC and the frames, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    /// The NIC reads and writes the frames.
    ZeroCopy,
    /// The driver runs the program, and the kernel copies.
    Copy,
    /// The kernel runs the program too, on packets that it has already taken in.
    Generic,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
            Self::Generic => "generic",
        })
    }
}
