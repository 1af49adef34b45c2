//! The XDP program once it is loaded, and the maps that steer it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use libbpf_sys::{BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_XSKMAP};
use socket2::{Domain, Socket, Type};

use super::bpf::{self, Attachment, Map};
use super::program::{self, KEY_SIZE};
use super::{Nic, VLANS, XdpError, sys};

/// The most addresses on one interface.
pub(super) const MAX_ADDRESSES: usize = 256;

pub(super) struct Filter {
    program: OwnedFd,
    addresses: Addresses,
    sockets: Map<4>,
}

/// The addresses whose packets an interface's program takes. Any thread but a core's may change them.
#[derive(Clone)]
pub struct Addresses(Arc<Mutex<Table>>);

struct Table {
    nic: Nic,
    map: Map<KEY_SIZE>,
    /// What `map` holds, with what keeps an IPv6 address's solicited-node group joined.
    taken: HashMap<[u8; KEY_SIZE], Option<Socket>>,
}

impl Filter {
    pub(super) fn load(nic: &Nic) -> Result<Self, XdpError> {
        let jumbo = nic.is_jumbo();
        let load = || {
            let addresses = Map::new(BPF_MAP_TYPE_HASH, c"shunt_addresses", MAX_ADDRESSES)?;
            let sockets = Map::new(BPF_MAP_TYPE_XSKMAP, c"shunt_sockets", nic.max_queues())?;
            let program =
                bpf::load_xdp(&program::assemble(addresses.as_fd(), sockets.as_fd(), jumbo), jumbo)?;
            let table = Table { nic: nic.clone(), map: addresses, taken: HashMap::new() };
            io::Result::Ok(Self { program, addresses: Addresses(Arc::new(Mutex::new(table))), sockets })
        };
        load().map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => XdpError::Privilege("CAP_BPF on the host, not only in a container".into()),
            // The verifier of some kernels lets only such a user compare pointers into a packet.
            Some(libc::EACCES) => XdpError::Privilege("CAP_PERFMON on this kernel".into()),
            Some(libc::EINVAL) if jumbo => XdpError::Mtu { name: nic.name.clone(), mtu: nic.mtu },
            _ => XdpError::during("load the XDP program")(error),
        })
    }

    pub(super) fn attach(&self, nic: &Nic, in_driver: bool) -> io::Result<Attachment> {
        Attachment::new(self.program.as_fd(), nic.index, in_driver)
    }

    pub(super) fn set_socket(&self, queue: usize, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.sockets.insert((queue as u32).to_ne_bytes(), socket.as_raw_fd() as u32)
    }

    pub(super) fn addresses(&self) -> &Addresses {
        &self.addresses
    }
}

impl Addresses {
    /// Takes the packets for one more address. Those on a VLAN arrive with their tag.
    pub fn add(&self, address: IpAddr, vlan: Option<u16>) -> Result<(), XdpError> {
        if let Some(id) = vlan.filter(|id| !VLANS.contains(id)) {
            return Err(XdpError::BadVlan(id));
        }
        let Table { nic, map, taken } = &mut *self.0.lock().expect("no holder panics");
        nic.check_address(address)?;
        let key = program::key(address, vlan);
        if taken.len() == MAX_ADDRESSES && !taken.contains_key(&key) {
            return Err(XdpError::TooManyAddresses);
        }
        let join = |group| {
            // With no protocol, it receives nothing.
            let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
            sys::join_multicast(&socket, nic.index, group).map(|()| socket)
        };
        let membership = solicited_node_mac(address).map(join).transpose();
        let membership = membership.map_err(XdpError::during(format!("join the group of {address}")))?;
        map.insert(key, 0).map_err(XdpError::during(format!("take {address}")))?;
        taken.insert(key, membership);
        Ok(())
    }

    pub fn remove(&self, address: IpAddr, vlan: Option<u16>) {
        let (key, mut table) = (program::key(address, vlan), self.0.lock().expect("no holder panics"));
        if table.taken.remove(&key).is_some() {
            table.map.remove(key).expect("the map holds what was taken");
        }
    }
}

/// Where neighbours send their solicitations (RFC 4291 and RFC 2464).
pub(super) fn solicited_node_mac(address: IpAddr) -> Option<[u8; 6]> {
    let IpAddr::V6(address) = address else { return None };
    let [.., a, b, c] = address.octets();
    Some([0x33, 0x33, 0xff, a, b, c])
}
