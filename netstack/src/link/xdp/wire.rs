//! ARP, ICMPv6 and DHCP on one VLAN through a packet socket, for the control side.
//!
//! The socket gets copies of what our XDP program passes, so the kernel misses nothing.

#![allow(unsafe_code)]

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
};
use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use socket2::{Domain, SockFilter, Socket, Type};

use super::filter::solicited_node_mac;
use super::{Nic, XdpError, sys};
use crate::Mac;

const MAX_FRAME: usize = 2048;

pub struct Wire {
    socket: Socket,
    /// In order of preference.
    nics: Vec<Nic>,
    active: usize,
    vlan: Option<u16>,
}

impl Wire {
    /// Uses whichever of `nics` is the first to have a carrier.
    pub fn open(nics: &[Nic], vlan: Option<u16>) -> Result<Self, XdpError> {
        let open = || {
            // With no protocol, it receives nothing until it is bound.
            let socket = Socket::new(Domain::PACKET, Type::from(libc::SOCK_RAW).nonblocking(), None)?;
            socket.attach_filter(&filter(vlan))?;
            sys::set_option(socket.as_fd(), libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
            bind(&socket, &nics[0])?;
            io::Result::Ok(Self { socket, nics: nics.to_vec(), active: 0, vlan })
        };
        open().map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => XdpError::Privilege("CAP_NET_RAW".into()),
            _ => XdpError::during(format!("open a packet socket on {}", nics[0].name))(error),
        })
    }

    /// Lets in what others ask about `ip`.
    pub fn listen_for(&self, ip: IpAddr) -> Result<(), XdpError> {
        let Some(group) = solicited_node_mac(ip) else { return Ok(()) };
        let join = |nic: &Nic| sys::join_multicast(&self.socket, nic.index, group);
        self.nics.iter().try_for_each(join).map_err(XdpError::during(format!("join the group of {ip}")))
    }

    /// Moves to the best interface that has a carrier, if there is a choice.
    pub fn follow_carrier(&mut self) {
        if self.nics.len() > 1
            && let Some(best) = self.nics.iter().position(Nic::has_carrier)
            && bind(&self.socket, &self.nics[best]).is_ok()
        {
            self.active = best;
        }
    }

    pub fn mac(&self) -> Mac {
        self.nics[self.active].mac
    }

    /// Adds the tag. A link that is down or full loses the frame, as the network may.
    pub fn send(&self, frame: &[u8]) {
        let tag = self.vlan.map(|id| [[0x81, 0], id.to_be_bytes()].concat()).unwrap_or_default();
        let _ = self.socket.send(&[&frame[..12], &tag, &frame[12..]].concat());
    }

    /// A frame that has come, without its tag.
    pub fn receive(&self) -> Option<Vec<u8>> {
        let mut frame = vec![0; MAX_FRAME];
        let len = (&self.socket).read(&mut frame).ok()?;
        frame.truncate(len);
        Some(frame)
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The interface on which the kernel has `ip`.
pub fn kernel_interface_with(ip: IpAddr) -> Option<String> {
    let found = getifaddrs().ok()?.find(|entry| super::nic::ip_address(entry) == Some(ip))?;
    Some(found.interface_name).filter(|name| !name.contains(char::is_control))
}

fn bind(socket: &Socket, nic: &Nic) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        // Only with this does the socket see a frame's VLAN.
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: nic.index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the kernel reads at most `len` bytes.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(())
}

/// A classic BPF program. The kernel has moved a frame's tag out of its bytes before this runs.
fn filter(vlan: Option<u16>) -> [SockFilter; 18] {
    const ACCEPT: u8 = 16;
    const DROP: u8 = 17;
    let step = |code: u32, value: u32| SockFilter::new(code as u16, 0, 0, value);
    let ancillary = |field: i32| step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + field) as u32);
    // Instruction `at` goes on at `yes` if the accumulator holds `value`, and else at `no`.
    let branch = |at: u8, value: i32, yes: u8, no: u8| {
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, yes - at - 1, no - at - 1, value as u32)
    };
    [
        ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
        branch(1, 0, 4, 2),
        ancillary(libc::SKF_AD_VLAN_TAG),
        step(BPF_ALU | BPF_AND, 0xfff),
        branch(4, vlan.unwrap_or(0).into(), 5, DROP),
        step(BPF_LD | BPF_H | BPF_ABS, 12), // The EtherType.
        branch(6, libc::ETH_P_ARP, ACCEPT, 7),
        branch(7, libc::ETH_P_IPV6, 8, 10),
        step(BPF_LD | BPF_B | BPF_ABS, 20), // The next header.
        branch(9, libc::IPPROTO_ICMPV6, ACCEPT, DROP),
        branch(10, libc::ETH_P_IP, 11, DROP),
        step(BPF_LD | BPF_B | BPF_ABS, 23), // The protocol.
        branch(12, libc::IPPROTO_UDP, 13, DROP),
        step(BPF_LDX | BPF_B | BPF_MSH, 14), // The header's length.
        step(BPF_LD | BPF_H | BPF_IND, 16),  // The destination port.
        branch(15, smoltcp::wire::DHCP_CLIENT_PORT.into(), ACCEPT, DROP),
        step(BPF_RET, MAX_FRAME as u32),
        step(BPF_RET, 0),
    ]
}
