//! A core on the near end, a packet socket on either end, and packets to put between them.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use shunt_netstack::FRAME_SIZE;
use shunt_netstack::link::xdp::{NicId, XdpInterface, XdpLink, XdpOptions};
use shunt_netstack::link::{Link, Part, RECEIVE_BATCH, RECEIVE_OFFSET};
use socket2::Socket;

use crate::access_port::packet_socket;

use crate::support::{FAR_MAC, NEAR, NEAR_MAC};

pub const PATIENCE: Duration = Duration::from_secs(20);
pub const OURS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
pub const OTHER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 77);
pub const SPARE_FRAMES: usize = 256;
pub const IPV4: u16 = 0x0800;
/// The source of the frames that tests make, which sets them apart from the kernels' own.
const TEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

pub fn options(cores: usize) -> XdpOptions {
    XdpOptions {
        interface: NicId::Name(NEAR.into()),
        backup: None,
        addresses: vec![IpAddr::V4(OURS)],
        cores,
        frames_per_core: SPARE_FRAMES,
        iova: 1 << 32,
    }
}

pub fn open(cores: usize) -> (XdpInterface, Vec<XdpLink>) {
    let (interface, seeds) = XdpInterface::open(&options(cores)).unwrap();
    (interface, seeds.into_iter().map(XdpLink::new).collect())
}

pub fn open_one() -> (XdpInterface, XdpLink) {
    let (interface, mut links) = open(1);
    (interface, links.remove(0))
}

pub fn is_woken(link: &XdpLink, milliseconds: u16) -> bool {
    let mut wakers: Vec<_> = link.wakers().into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut wakers, milliseconds).unwrap() > 0
}

/// The packets of one call, which must keep to the contract of a link.
pub fn receive_batch(link: &mut XdpLink) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    link.receive(0, &mut parts);
    assert!(parts.iter().all(|part| part.buf.is_unique() && part.buf.headroom() == RECEIVE_OFFSET));
    assert!(parts.last().is_none_or(|last| !last.more));
    let packets = parts.split_inclusive(|part| !part.more);
    let packets: Vec<_> = packets.map(|it| it.iter().flat_map(|part| part.buf.to_vec()).collect()).collect();
    assert!(packets.len() <= RECEIVE_BATCH);
    packets
}

/// Sleeps on the wakers as a real core does, so that a packet which they fail to announce fails the test.
pub fn receive(link: &mut XdpLink, count: usize) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    while packets.len() < count {
        assert!(is_woken(link, 20_000), "{} of {count} packets came", packets.len());
        packets.extend(receive_batch(link));
    }
    packets
}

/// Queues a packet in parts of at most `size` bytes, each `offset` bytes into its frame.
pub fn queue(link: &mut XdpLink, packet: &[u8], offset: usize, size: usize) {
    let mut chunks = packet.chunks(size.min(FRAME_SIZE - offset)).peekable();
    while let Some(chunk) = chunks.next() {
        let mut buf = link.pool().take().unwrap();
        buf.set_range(offset, chunk.len());
        buf.copy_from(chunk);
        link.send(Part { buf, more: chunks.peek().is_some() });
    }
}

pub fn flush(link: &mut XdpLink) {
    let start = Instant::now();
    while link.flush(0) {
        assert!(start.elapsed() < PATIENCE, "the link never finished sending");
    }
}

/// Sees what reaches the kernel on an interface of this thread's namespace, and sends from it.
pub struct Tap(Socket);

impl Tap {
    pub fn new(name: &str) -> Self {
        let socket = packet_socket(name);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    pub fn send(&self, packet: &[u8]) {
        assert_eq!(self.0.send(packet).unwrap(), packet.len());
    }

    /// The next frame that a test made.
    pub fn next(&self) -> Vec<u8> {
        let mut frame = vec![0; 16_384];
        loop {
            let len = (&self.0).read(&mut frame).expect("a frame");
            if frame[6..12] == TEST_MAC {
                return frame[..len].to_vec();
            }
        }
    }
}

pub fn frame(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&NEAR_MAC[..], &TEST_MAC, &ether_type.to_be_bytes(), payload].concat()
}

/// A frame with `len` bytes of IPv4, whose source and contents depend on `seed`.
pub fn ipv4(destination: Ipv4Addr, len: usize, seed: usize) -> Vec<u8> {
    let mut packet = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut packet);
    let [high, low] = (len as u16).to_be_bytes();
    packet[..16].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0, 0, 64, 253, 0, 0, 198, 51, 100, seed as u8]);
    packet[16..20].copy_from_slice(&destination.octets());
    frame(IPV4, &packet)
}

/// A frame for the far end, with `len` bytes that its kernel has no use for.
pub fn outgoing(len: usize, seed: usize) -> Vec<u8> {
    let mut packet = ipv4(OTHER, len, seed);
    packet[..6].copy_from_slice(&FAR_MAC);
    packet
}
