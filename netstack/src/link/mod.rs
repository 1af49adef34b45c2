//! Links move Ethernet frames: a NIC through AF_XDP, or a wire in memory.

#[cfg(feature = "sim")]
pub mod memory;
pub mod steering;
pub mod xdp;

use std::os::fd::BorrowedFd;

use crate::tcp::CHECKSUM_AT;
use crate::{Buf, Nanos, Pool};

/// Where a received packet starts in its frame: XDP's headroom, and two bytes that align the IP header and so
/// the TCP payload to a dword. A cache line more keeps it clear of the offset that the kernel copies from:
/// on AMD CPUs a copy to a few bytes further into another page is several times slower.
pub const RECEIVE_OFFSET: usize = 256 + 64 + 2;

/// The most packets that one [`Link::receive`] yields.
pub const RECEIVE_BATCH: usize = 64;

/// A packet of the largest MTU comes in this many frames.
pub(crate) const MAX_RECEIVED_PARTS: usize = 3;

/// The length of a [`checksum_request`].
pub(crate) const REQUEST_LEN: usize = 16;

/// Asks for the checksum of the TCP segment at `tcp_start` in a packet, whose checksum field holds the sum of
/// the pseudo-header, or for nothing. It is the start of AF_XDP's `struct xsk_tx_metadata`.
#[inline]
pub(crate) fn checksum_request(tcp_start: Option<usize>) -> [u8; REQUEST_LEN] {
    let mut request = [0; REQUEST_LEN];
    if let Some(start) = tcp_start {
        request[..8].copy_from_slice(&u64::from(libc::XDP_TXMD_FLAGS_CHECKSUM).to_ne_bytes());
        request[8..10].copy_from_slice(&(start as u16).to_ne_bytes());
        request[10..12].copy_from_slice(&(CHECKSUM_AT as u16).to_ne_bytes());
    }
    request
}

/// A packet, or a piece of one that spans frames.
#[derive(Debug)]
pub struct Part {
    pub buf: Buf,
    /// The packet goes on in the next part.
    pub more: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct LinkInfo {
    pub mac: [u8; 6],
    /// The largest IP packet.
    pub mtu: usize,
    /// The most parts in a packet that is sent; 1 where the link cannot gather.
    pub max_parts: usize,
    /// The link finishes the TCP checksums of what it sends, and verifies none. A packet's first part then
    /// starts with a request, and each further part has as many bytes of its frame before it.
    pub checksum_offload: bool,
    /// The most frames that the link holds at once, to receive into and while it sends.
    pub frames: usize,
}

/// One core's end of a link.
pub trait Link {
    fn info(&self) -> LinkInfo;

    fn pool(&self) -> &Pool;

    /// Whether a further part costs more than copying a frame does.
    fn pays_by_the_part(&self) -> bool {
        false
    }

    /// Appends whole packets, each part the only reference to its frame, and takes fresh frames from the pool
    /// to receive into.
    fn receive(&mut self, now: Nanos, parts: &mut Vec<Part>);

    /// How many frames can fill between two calls of `receive`, before packets are dropped.
    fn depth(&self) -> usize {
        self.info().frames / 2
    }

    /// How many parts `send` will take now.
    fn room(&self) -> usize;

    /// Queues a part, which lies in the pool's region, and holds it until the NIC is done with it.
    fn send(&mut self, part: Part);

    /// Starts what was queued on its way, and lets go of what has been sent. Returns whether the link needs
    /// another call soon, which no waker would announce.
    fn flush(&mut self, now: Nanos) -> bool;

    /// A carrier has come or gone. A link of two NICs goes on through this one, and `info` has its address.
    fn use_nic(&mut self, _now: Nanos, _nic: usize) {}

    /// When `receive` will next have work that no waker announces.
    fn deadline(&self) -> Option<Nanos> {
        None
    }

    /// Descriptors that turn readable when a packet has come.
    fn wakers(&self) -> Vec<BorrowedFd<'_>>;

    /// Packets that the link had no room to receive.
    fn dropped(&self) -> u64;

    /// Those of them that found a receive ring full.
    fn ring_full(&self) -> u64 {
        0
    }
}
