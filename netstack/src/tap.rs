//! Copies packets off a core, through a ring. When that is full a packet is counted, and the core goes on.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::link::Part;
use crate::sync::{AtomicU64, Consumer, Producer, RingBuffer};
use crate::{Buf, Nanos};

/// In front of each packet in the ring: its time, the bytes kept, and its length.
const HEADER_LEN: usize = 16;

/// The core's end.
pub struct Tap {
    ring: Producer<u8>,
    lost: Arc<AtomicU64>,
    snap_len: usize,
    peer: Option<IpAddr>,
    clock: fn() -> Nanos,
}

/// The other end.
pub struct TapReader {
    ring: Consumer<u8>,
    lost: Arc<AtomicU64>,
    /// Taken from the ring. The last packet may not be whole yet.
    bytes: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct TappedPacket {
    pub time: Nanos,
    /// On the wire.
    pub len: u32,
    pub bytes: Vec<u8>,
}

impl Tap {
    /// Keeps the first `snap_len` bytes of each packet, or of those from and to `peer`, in a ring of `room` bytes.
    pub fn new(
        room: usize,
        snap_len: usize,
        peer: Option<IpAddr>,
        clock: fn() -> Nanos,
    ) -> (Self, TapReader) {
        let ((mut producer, mut consumer), lost) = (RingBuffer::new(room), Arc::<AtomicU64>::default());
        // One lap here, so that the core takes no page faults.
        producer.write_chunk(room).expect("it is empty").commit_all();
        consumer.read_chunk(room).expect("it is full").commit_all();
        let reader = TapReader { ring: consumer, lost: Arc::clone(&lost), bytes: Vec::new() };
        (Self { ring: producer, lost, snap_len, peer, clock }, reader)
    }

    #[cold]
    pub(crate) fn received(&mut self, parts: &[Part]) {
        for packet in parts.split_inclusive(|part| !part.more) {
            self.record(&packet[0].buf, packet[1..].iter().map(|part| &part.buf[..]));
        }
    }

    /// The first `lead` bytes are for the NIC, and do not go on the wire.
    #[cold]
    pub(crate) fn sent(&mut self, parts: &[Buf], lead: usize) {
        self.record(&parts[0][lead..], parts[1..].iter().map(|buf| &buf[..]));
    }

    fn record<'a>(&mut self, first: &'a [u8], rest: impl Iterator<Item = &'a [u8]> + Clone) {
        if self.peer.is_some_and(|peer| !involves(first, peer)) {
            return;
        }
        let parts = [first].into_iter().chain(rest);
        let len: usize = parts.clone().map(<[u8]>::len).sum();
        let mut left = len.min(self.snap_len);
        if self.ring.slots() < HEADER_LEN + left {
            self.lost.fetch_add(1, Ordering::Relaxed);
            return;
        }
        let header = u128::from((self.clock)()) | (left as u128) << 64 | (len as u128) << 96;
        self.put(&header.to_le_bytes());
        for part in parts {
            let kept = part.len().min(left);
            self.put(&part[..kept]);
            left -= kept;
        }
    }

    fn put(&mut self, bytes: &[u8]) {
        self.ring.write_all(bytes).expect("room was checked");
    }
}

impl TapReader {
    /// Appends the packets that have come.
    pub fn take(&mut self, packets: &mut Vec<TappedPacket>) {
        let start = self.bytes.len();
        self.bytes.resize(start + self.ring.slots(), 0);
        self.ring.read_exact(&mut self.bytes[start..]).expect("they were counted");
        let mut rest = &self.bytes[..];
        while let Some((header, body)) = rest.split_first_chunk::<HEADER_LEN>() {
            let header = u128::from_le_bytes(*header);
            let Some((bytes, after)) = body.split_at_checked((header >> 64) as u32 as usize) else { break };
            packets.push(TappedPacket {
                time: header as u64,
                len: (header >> 96) as u32,
                bytes: bytes.into(),
            });
            rest = after;
        }
        let whole = self.bytes.len() - rest.len();
        self.bytes.drain(..whole);
    }

    /// Packets that found the ring full.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }
}

/// Whether an IP or ARP packet is from or to `peer`. It need not be sound.
fn involves(frame: &[u8], peer: IpAddr) -> bool {
    let kind_at = if frame.get(12..14) == Some(&[0x81, 0]) { 16 } else { 12 };
    let Some((kind, packet)) = frame.get(kind_at..).and_then(<[u8]>::split_first_chunk) else { return false };
    let is_at = |places: [usize; 2], address: &[u8]| {
        places.iter().any(|&at| packet.get(at..at + address.len()) == Some(address))
    };
    match (u16::from_be_bytes(*kind), peer) {
        (0x0800, IpAddr::V4(peer)) => is_at([12, 16], &peer.octets()),
        (0x0806, IpAddr::V4(peer)) => is_at([14, 24], &peer.octets()),
        (0x86dd, IpAddr::V6(peer)) => is_at([8, 24], &peer.octets()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Pool, Region};

    fn taken(reader: &mut TapReader) -> Vec<(u32, Vec<u8>)> {
        let mut packets = Vec::new();
        reader.take(&mut packets);
        assert!(packets.iter().all(|packet| packet.time == 7));
        packets.into_iter().map(|packet| (packet.len, packet.bytes)).collect()
    }

    #[test]
    fn parts_are_joined_and_cut_and_the_nics_lead_is_left_out() {
        let pool = Pool::new(Region::anonymous(8, 0).unwrap().share(8));
        let buf = |bytes: &[u8]| {
            let mut buf = pool.take().unwrap();
            buf.set_range(0, 0);
            buf.append(bytes);
            buf
        };
        let (mut tap, mut reader) = Tap::new(1000, 5, None, || 7);
        let part = |bytes: &[u8], more| Part { buf: buf(bytes), more };
        tap.received(&[part(b"abc", true), part(b"defg", false), part(b"h", false)]);
        tap.sent(&[buf(b"--ij"), buf(b"k")], 2);
        assert_eq!(taken(&mut reader), [(7, b"abcde".into()), (1, b"h".into()), (3, b"ijk".into())]);
    }

    #[test]
    fn a_full_ring_loses_whole_packets_and_counts_them() {
        let (mut tap, mut reader) = Tap::new(100, 1500, None, || 7);
        for lap in 1..=20 {
            (0..5).for_each(|index| tap.record(&[index; 21], [].into_iter()));
            assert_eq!(taken(&mut reader), [(21, vec![0; 21]), (21, vec![1; 21])]);
            assert_eq!(reader.lost(), 3 * lap);
        }
    }

    #[test]
    fn a_peer_is_found_in_either_place_and_a_short_frame_is_no_fault() {
        let (v4, v6) = (IpAddr::from([9; 4]), IpAddr::from([9_u8; 16]));
        let cases = [(0x0800_u16, v4, [12, 16]), (0x0806, v4, [14, 24]), (0x86dd, v6, [8, 24])];
        for ((kind, peer, places), tag) in cases.into_iter().flat_map(|case| [(case, 0), (case, 4)]) {
            for at in places.map(|at| 14 + tag + at) {
                let mut frame = [0; 64];
                frame[12] = 0x81;
                frame[12 + tag..][..2].copy_from_slice(&kind.to_be_bytes());
                assert!(!involves(&frame, peer));
                let end = at + if peer.is_ipv4() { 4 } else { 16 };
                frame[at..end].fill(9);
                (0..64).for_each(|len| assert_eq!(involves(&frame[..len], peer), len >= end));
            }
        }
    }
}

#[cfg(all(test, feature = "loom"))]
mod models {
    use super::*;
    use crate::sync::model::{check, spawn};

    /// The tap has no ordering of its own to weaken: this is about a reader that finds half a packet.
    #[test]
    fn each_packet_is_read_whole_or_counted_as_lost() {
        check(|| {
            let ((mut tap, mut reader), mut packets) = (Tap::new(HEADER_LEN + 8, 9, None, || 7), Vec::new());
            let core = spawn(move || (0..2).for_each(|_| tap.record(b"ab", [&b"c"[..]].into_iter())));
            (0..2).for_each(|_| reader.take(&mut packets));
            core.join().unwrap();
            reader.take(&mut packets);
            let sent = TappedPacket { time: 7, len: 3, bytes: b"abc".into() };
            packets.iter().all(|packet| *packet == sent) && packets.len() as u64 + reader.lost() == 2
        });
    }
}
