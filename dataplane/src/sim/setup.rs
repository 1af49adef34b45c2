//! What a simulation starts from: its storage, its addresses and a plain load.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use shunt_netstack::{Address, Mac};

use super::SimDrive;
use crate::config::{
    BackendConfig, Config, Drive, NamespaceConfig, Nqn, PortConfig, SubsystemConfig, TransportConfig,
};
use crate::load::LoadConfig;

pub const TARGET: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 4420);

pub enum Storage {
    Ram { size: u64 },
    Null { size: u64 },
    Drive(Arc<SimDrive>),
}

pub struct Setup {
    pub seed: u64,
    pub cores: usize,
    pub mtu: usize,
    /// The namespaces of the one subsystem.
    pub storage: Vec<Storage>,
}

pub fn subsystem() -> Nqn {
    "nqn.2026-12.org.example:sim".parse().expect("it is valid")
}

/// One queue of 4 KiB reads and writes, verified.
pub fn load(depth: usize) -> LoadConfig {
    LoadConfig {
        keys: Default::default(),
        link: None,
        target: TARGET,
        subsystem: subsystem(),
        host: "nqn.2026-12.org.example:host".parse().expect("it is valid"),
        queues: 1,
        depth,
        io_size: 4096,
        read_percent: 50,
        digests: false,
        verify: true,
        cpu: None,
    }
}

/// The target is machine 1.
pub fn mac(machine: u8) -> Mac {
    [2, 0, 0, 0, 0, machine]
}

pub(super) fn address(machine: u8) -> Address {
    Address { ip: Ipv4Addr::new(192, 0, 2, machine).into(), prefix_len: 24, gateway: None, vlan: None }
}

pub(super) fn config(storage: &[Storage]) -> Config {
    let namespace = |(storage, nsid): (&Storage, u32)| {
        let backend = match *storage {
            Storage::Ram { size } => BackendConfig::Ram { size },
            Storage::Null { size } => BackendConfig::Null { size },
            Storage::Drive(_) => {
                BackendConfig::Nvme { drive: Drive::Serial(format!("bay-{nsid}")), sgl: true, nsid: None }
            }
        };
        NamespaceConfig::new(nsid, backend)
    };
    let namespaces = storage.iter().zip(1..).map(namespace).collect();
    Config::new(vec![port(0)], vec![SubsystemConfig::open(subsystem(), namespaces)])
}

pub fn port_address(index: usize) -> SocketAddr {
    SocketAddr::new(TARGET.ip(), TARGET.port() + index as u16)
}

pub(super) fn port(index: usize) -> PortConfig {
    PortConfig::new(TransportConfig::Kernel, TARGET.ip(), port_address(index).port(), 8009)
}
