//! The ioctls and socket options that no crate of ours wraps.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use libc::c_int;
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// `struct ethtool_channels`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Channels {
    command: u32,
    pub(super) max_rx: u32,
    pub(super) max_tx: u32,
    max_other: u32,
    pub(super) max_combined: u32,
    pub(super) rx: u32,
    pub(super) tx: u32,
    other: u32,
    pub(super) combined: u32,
}

pub(super) fn channels(name: &str) -> io::Result<Channels> {
    let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
    // SAFETY: this command fills in a `struct ethtool_channels`.
    unsafe { ask_interface(name, libc::SIOCETHTOOL, (&raw mut channels).cast())? };
    Ok(channels)
}

#[cfg(test)]
pub(super) fn kernel_version() -> [u32; 2] {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap());
    [(); 2].map(|()| numbers.next().unwrap())
}

pub(super) fn mtu(name: &str) -> io::Result<usize> {
    // SAFETY: this request follows no pointer, and answers in that field.
    Ok(unsafe { ask_interface(name, libc::SIOCGIFMTU, ptr::null_mut())?.ifr_ifru.ifru_mtu } as usize)
}

/// # Safety
/// `data` is what `request` expects.
pub(super) unsafe fn ask_interface(
    name: &str,
    request: libc::c_ulong,
    data: *mut libc::c_char,
) -> io::Result<libc::ifreq> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: it holds only integers and raw pointers.
    let mut question: libc::ifreq = unsafe { mem::zeroed() };
    for (to, from) in question.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    question.ifr_ifru.ifru_data = data;
    // SAFETY: the request is an `ifreq`, and the caller vouches for what it points to.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw mut question) })?;
    Ok(question)
}

pub(super) fn set_option<T>(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (value, len) = (ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `len` bytes.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) })?;
    Ok(())
}

pub(super) fn ring_offsets(socket: BorrowedFd<'_>) -> io::Result<libc::xdp_mmap_offsets> {
    // SAFETY: it holds only integers.
    unsafe { xdp_option(socket, libc::XDP_MMAP_OFFSETS) }
}

pub(super) fn statistics(socket: BorrowedFd<'_>) -> io::Result<libc::xdp_statistics> {
    // SAFETY: it holds only integers.
    unsafe { xdp_option(socket, libc::XDP_STATISTICS) }
}

/// # Safety
/// Any bits are a valid `T`.
unsafe fn xdp_option<T>(socket: BorrowedFd<'_>, name: c_int) -> io::Result<T> {
    // SAFETY: the caller vouches for it.
    let mut answer: T = unsafe { mem::zeroed() };
    let (value, mut len) = ((&raw mut answer).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    Errno::result(unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_XDP, name, value, &raw mut len) })?;
    Ok(answer)
}

/// A socket that shares the UMEM of `owner` has that one's flags too.
pub(super) fn bind_queue(
    socket: BorrowedFd<'_>,
    (interface, queue): (u32, u32),
    flags: u16,
    owner: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: if owner.is_some() { libc::XDP_SHARED_UMEM } else { flags },
        sxdp_ifindex: interface,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: owner.map_or(0, |owner| owner.as_raw_fd() as u32),
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the kernel reads at most `len` bytes.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(())
}

/// Lets a multicast address through the NIC's filter, for as long as a packet socket lives.
pub(super) fn join_multicast(socket: &Socket, interface: u32, mac: [u8; 6]) -> io::Result<()> {
    let mut request = libc::packet_mreq {
        mr_ifindex: interface as c_int,
        mr_type: libc::PACKET_MR_MULTICAST as u16,
        mr_alen: mac.len() as u16,
        mr_address: [0; 8],
    };
    request.mr_address[..mac.len()].copy_from_slice(&mac);
    set_option(socket.as_fd(), libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &request)
}
