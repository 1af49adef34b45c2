//! The ways to a target.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use shunt_fabric::host::Error;
use shunt_netstack::kernel::{self, KernelTransport};
use shunt_netstack::link::xdp::{XdpInterface, XdpLink};
use shunt_netstack::local::{LoopSeed, LoopTransport};
use shunt_netstack::{MAX_CORES, Pool, Region, Stack, StackConfig};

use super::carrier::{Carrier, HOST_FRAMES};
use super::rdma::{self, rdma_carrier};
use super::tcp::carrier;
use crate::config::{Interface, Loop, XdpConfig};
use crate::rdma::dialer::SystemDialer;
use crate::runtime::{random_secret, stack_address, xdp_options};

type Opener = Box<dyn FnOnce(SocketAddr) -> Result<Box<dyn Carrier>, Error> + Send>;

/// What carries one host's connections. It can be sent to the thread that will run the host.
pub struct Link(Opener);

/// A host's place on the network, for [`Link::xdp`]. Start with [`new`](Self::new).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct XdpOptions {
    /// The NIC's name.
    pub interface: String,
    /// The host's own, which neither the kernel nor any other machine may have.
    pub address: IpAddr,
    /// Of the address's network, in bits.
    pub prefix_len: u8,
    /// The router, for a target outside that network.
    pub gateway: Option<IpAddr>,
    /// The 802.1Q id.
    pub vlan: Option<u16>,
}

impl XdpOptions {
    /// With no gateway or VLAN.
    pub fn new(interface: &str, address: IpAddr, prefix_len: u8) -> Self {
        Self { interface: interface.into(), address, prefix_len, gateway: None, vlan: None }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}

impl Link {
    /// The kernel's TCP sockets, which need no privilege.
    pub fn kernel() -> Self {
        Self(Box::new(|target| {
            let sockets = kernel::listen(&[], 1).map_err(setup)?.remove(0);
            Ok(carrier(KernelTransport::new(sockets, pool(KernelTransport::RESERVE)?), target, ()))
        }))
    }

    /// NVMe/RDMA, through the system's rdma-core, on the device that has a route to the target. It locks 48 MiB.
    pub fn rdma() -> Self {
        Self(Box::new(|target| {
            let region = region(rdma::FRAMES)?;
            Ok(rdma_carrier(SystemDialer::new(target, &region)?, region))
        }))
    }

    /// Internal: to the ports of this process that have `TransportConfig::Loop(place)`, with no network.
    #[doc(hidden)]
    pub fn in_process(place: &Loop) -> Self {
        let place = place.clone();
        Self(Box::new(move |target| {
            let seed = LoopSeed::new(&place, &[], 1).map_err(setup)?.remove(0);
            Ok(carrier(LoopTransport::new(seed, pool(LoopTransport::RESERVE)?), target, ()))
        }))
    }

    /// shunt's own TCP on AF_XDP, which needs root. The interface is taken until the last of the `count` links,
    /// or its host, is dropped.
    ///
    /// Each link has a share of the NIC's queues, and passes on the packets that are another's. So with more than
    /// one, run each on a thread of its own, and poll them all until all have shut down.
    pub fn xdp(options: &XdpOptions, count: usize) -> Result<Vec<Self>, Error> {
        let plain = XdpConfig::new(Interface::Name(options.interface.clone()), options.prefix_len);
        let config = XdpConfig { gateway: options.gateway, vlan: options.vlan, ..plain };
        Self::on_interface(&config, options.address, count)
    }

    pub(crate) fn on_interface(
        config: &XdpConfig,
        address: IpAddr,
        count: usize,
    ) -> Result<Vec<Self>, Error> {
        if config.dhcp || config.backup.is_some() {
            return Err(setup("a host has no DHCP, and no backup interface"));
        } else if !(1..=MAX_CORES).contains(&count) {
            return Err(setup(format!("an interface has 1 to {MAX_CORES} hosts, not {count}")));
        }
        let addresses = vec![stack_address(config, address)];
        let options = xdp_options(&config.interface, &addresses, count, HOST_FRAMES);
        let (mut interface, links) = XdpInterface::open(&options).map_err(setup)?;
        interface.add_address(address, config.vlan).map_err(setup)?;
        let stack = StackConfig { addresses, listeners: Vec::new(), secret: random_secret().map_err(setup)? };
        let interface = Arc::new(Mutex::new(interface));
        let link = |(stack, link)| {
            let kept = Arc::clone(&interface);
            Self(Box::new(move |target| Ok(carrier(Stack::new(stack, XdpLink::new(link)), target, kept))))
        };
        Ok(stack.seeds(count).map_err(setup)?.into_iter().zip(links).map(link).collect())
    }

    pub(crate) fn open(self, target: SocketAddr) -> Result<Box<dyn Carrier>, Error> {
        self.0(target)
    }
}

fn pool(reserve: usize) -> Result<Pool, Error> {
    let frames = HOST_FRAMES + reserve;
    Ok(Pool::new(region(frames)?.share(frames)))
}

fn region(frames: usize) -> Result<Arc<Region>, Error> {
    Region::anonymous(frames, 0)
        .map_err(|error| setup(format!("cannot set memory aside for frames: {error}")))
}

fn setup(error: impl Display) -> Error {
    Error::Setup(error.to_string())
}
