//! A network in memory, with seeded faults, for tests and benchmarks.
//!
//! Nothing moves until [`Wire::carry`], which stands in for the NICs' DMA and the switch between them.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use super::{Link, LinkInfo, Part, RECEIVE_BATCH, RECEIVE_OFFSET};
use crate::{FRAME_SIZE, MILLISECOND, Mac, Nanos, Pool};

/// Parts that each of a link's two rings holds.
const RING: usize = 1024;
const ETHERNET_HEADER: usize = 14;
/// NICs are told the size of their buffers in units of 128 bytes.
const RECEIVE_BUFFER: usize = (FRAME_SIZE - RECEIVE_OFFSET) / 128 * 128;

/// What happens to packets. Each share is between 0 and 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    /// A loss takes up to this many more packets with it, of those sent within a millisecond.
    pub burst: u32,
    pub duplication: f64,
    /// One bit of an IP packet flips.
    pub corruption: f64,
    pub delay: Nanos,
    /// This share of packets is late, by up to `lateness`.
    pub reordering: f64,
    pub lateness: Nanos,
    /// This share of packets reaches any queue of its NIC; the rest reach the first.
    pub scatter: f64,
}

/// How many packets each of the [`Faults`] has hit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hits {
    pub lost: u64,
    pub duplicated: u64,
    pub corrupted: u64,
    pub late: u64,
    /// Parts that a stalled NIC has held.
    pub held: u64,
}

#[derive(Default)]
struct Rings {
    received: VecDeque<Part>,
    sent: VecDeque<Part>,
    /// The bytes of the first parts of `sent`, as they were when a stalled NIC got them.
    held: VecDeque<Vec<u8>>,
    dropped: u64,
}

enum Queue {
    Link(Rc<RefCell<Rings>>, Pool, LinkInfo),
    Tap(VecDeque<Vec<u8>>),
}

/// Sees each packet first, may change it, and says whether it goes on.
type Filter = Box<dyn FnMut(&mut Vec<u8>) -> bool>;

pub struct Wire {
    pub faults: Faults,
    pub hits: Hits,
    /// NICs that send nothing for now. It panics if a frame changes while one of them holds it.
    pub stalled: Vec<Mac>,
    rng: fastrand::Rng,
    filter: Option<Filter>,
    nics: Vec<(Mac, Vec<Queue>)>,
    /// By when they arrive, and then in the order sent.
    in_flight: BTreeMap<(Nanos, u64), Vec<u8>>,
    sent: u64,
    burst_left: u32,
    burst_ends: Nanos,
    packet: Vec<u8>,
}

impl Wire {
    pub fn new(seed: u64) -> Self {
        Self {
            faults: Faults::default(),
            hits: Hits::default(),
            stalled: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
            filter: None,
            nics: Vec::new(),
            in_flight: BTreeMap::new(),
            sent: 0,
            burst_left: 0,
            burst_ends: 0,
            packet: Vec::new(),
        }
    }

    pub fn set_filter(&mut self, filter: impl FnMut(&mut Vec<u8>) -> bool + 'static) {
        self.filter = Some(Box::new(filter));
    }

    /// Adds a queue to the NIC with this address. One with a jumbo MTU gathers.
    pub fn link(&mut self, mac: Mac, mtu: usize, pool: Pool) -> MemoryLink {
        let max_parts = if mtu + ETHERNET_HEADER + 4 > RECEIVE_BUFFER { 17 } else { 1 };
        let info = LinkInfo { mac, mtu, max_parts, checksum_offload: false, frames: MemoryLink::FRAMES };
        let rings = Rings {
            received: VecDeque::with_capacity(RING),
            sent: VecDeque::with_capacity(RING),
            ..Rings::default()
        };
        let rings = Rc::new(RefCell::new(rings));
        self.plug(mac, Queue::Link(Rc::clone(&rings), pool.clone(), info));
        MemoryLink { rings, pool, info }
    }

    /// Keeps the packets for this address, for `next_for`.
    pub fn tap(&mut self, mac: Mac) {
        self.plug(mac, Queue::Tap(VecDeque::new()));
    }

    fn plug(&mut self, mac: Mac, queue: Queue) {
        match self.nics.iter_mut().find(|(address, _)| *address == mac) {
            Some((_, queues)) => queues.push(queue),
            None => self.nics.push((mac, vec![queue])),
        }
    }

    /// Takes a NIC away, with what its rings hold.
    pub fn unplug(&mut self, mac: Mac) {
        self.nics.retain(|(address, _)| *address != mac);
    }

    pub fn next_for(&mut self, tap: Mac) -> Option<Vec<u8>> {
        match &mut self.nics.iter_mut().find(|(address, _)| *address == tap)?.1[0] {
            Queue::Tap(packets) => packets.pop_front(),
            Queue::Link(..) => None,
        }
    }

    /// When the next packet arrives.
    pub fn deadline(&self) -> Option<Nanos> {
        self.in_flight.first_key_value().map(|((due, _), _)| *due)
    }

    /// Takes what the links have sent, and delivers what is due. Returns whether anything moved.
    pub fn carry(&mut self, now: Nanos) -> bool {
        let (mut moved, mut packet) = (false, std::mem::take(&mut self.packet));
        while let Some(due) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= now) {
            let due = due.remove();
            self.deliver(&due);
            moved = true;
        }
        for nic in 0..self.nics.len() {
            if self.stalled.contains(&self.nics[nic].0) {
                self.hits.held += self.nics[nic].1.iter().map(Queue::hold).sum::<u64>();
                continue;
            }
            for queue in 0..self.nics[nic].1.len() {
                while self.nics[nic].1[queue].take_sent(&mut packet) {
                    self.send(now, &mut packet);
                    moved = true;
                }
            }
        }
        self.packet = packet;
        moved
    }

    /// Puts a packet on the wire, where the faults may change it.
    pub fn send(&mut self, now: Nanos, packet: &mut Vec<u8>) {
        let faults = self.faults;
        if self.filter.as_mut().is_some_and(|filter| !filter(packet)) {
            return;
        } else if self.is_lost(now) {
            return self.hits.lost += 1;
        }
        // A real link's own check would catch what no checksum covers: addresses, ARP and IPv6's header.
        let covered = match packet.get(12..ETHERNET_HEADER) {
            Some([0x08, 0x00]) => ETHERNET_HEADER,
            _ => ETHERNET_HEADER + 44,
        };
        if self.happens(faults.corruption) && packet.len() > covered.max(60) {
            let at = self.rng.usize(covered..packet.len());
            packet[at] ^= 1 << self.rng.u8(..8);
            self.hits.corrupted += 1;
        }
        for copy in 0..1 + u64::from(self.happens(faults.duplication)) {
            let late = if self.happens(faults.reordering) { self.rng.u64(..=faults.lateness) } else { 0 };
            self.sent += 1;
            self.hits.duplicated += copy;
            self.hits.late += u64::from(late > 0);
            match faults.delay + late {
                0 => self.deliver(packet),
                delay => drop(self.in_flight.insert((now + delay, self.sent), packet.clone())),
            }
        }
    }

    fn happens(&mut self, share: f64) -> bool {
        share > 0.0 && self.rng.f64() < share
    }

    fn is_lost(&mut self, now: Nanos) -> bool {
        if self.burst_left > 0 && now < self.burst_ends {
            self.burst_left -= 1;
            return true;
        }
        let lost = self.happens(self.faults.loss);
        if lost {
            (self.burst_left, self.burst_ends) = (self.rng.u32(..=self.faults.burst), now + MILLISECOND);
        }
        lost
    }

    fn deliver(&mut self, packet: &[u8]) {
        let to_group = packet.first().is_none_or(|byte| byte & 1 == 1);
        let scattered = self.happens(self.faults.scatter);
        for (mac, queues) in &mut self.nics {
            if packet.starts_with(mac) || (to_group && packet.get(6..12) != Some(mac)) {
                let index = if scattered { self.rng.usize(..queues.len()) } else { 0 };
                queues[index].receive(packet);
            }
        }
    }
}

impl Queue {
    /// Notes the bytes of the parts that are new in the ring, and returns their number.
    fn hold(&self) -> u64 {
        let Self::Link(rings, ..) = self else { return 0 };
        let Rings { sent, held, .. } = &mut *rings.borrow_mut();
        let known = held.len();
        held.extend(sent.range(known..).map(|part| part.buf.to_vec()));
        (held.len() - known) as u64
    }

    fn take_sent(&mut self, packet: &mut Vec<u8>) -> bool {
        let Self::Link(rings, _, info) = self else { return false };
        packet.clear();
        let (mut rings, mut parts) = (rings.borrow_mut(), 0);
        while let Some(part) = rings.sent.pop_front() {
            let is_intact = rings.held.pop_front().is_none_or(|bytes| *bytes == *part.buf);
            assert!(is_intact, "a frame was used again while the NIC held it");
            packet.extend_from_slice(&part.buf);
            parts += 1;
            if !part.more {
                assert!(parts <= info.max_parts && packet.len() <= ETHERNET_HEADER + 4 + info.mtu);
                return true;
            }
        }
        assert_eq!(parts, 0, "packets are sent whole");
        false
    }

    fn receive(&mut self, packet: &[u8]) {
        let (mut rings, pool, info) = match self {
            Self::Link(rings, pool, info) => (rings.borrow_mut(), pool, info),
            Self::Tap(packets) => return packets.push_back(packet.to_vec()),
        };
        let chunks = packet.chunks(RECEIVE_BUFFER);
        let count = chunks.len();
        if count > pool.available().min(RING - rings.received.len())
            || packet.len() > ETHERNET_HEADER + 4 + info.mtu
        {
            rings.dropped += 1;
            return;
        }
        for (index, chunk) in chunks.enumerate() {
            let mut buf = pool.take().expect("the frames were counted");
            buf.set_range(RECEIVE_OFFSET, 0);
            buf.append(chunk);
            rings.received.push_back(Part { buf, more: index + 1 < count });
        }
    }
}

pub struct MemoryLink {
    rings: Rc<RefCell<Rings>>,
    pool: Pool,
    info: LinkInfo,
}

impl MemoryLink {
    /// The most frames that a link holds.
    pub const FRAMES: usize = 2 * RING;
}

impl Link for MemoryLink {
    fn info(&self) -> LinkInfo {
        self.info
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn receive(&mut self, _: Nanos, parts: &mut Vec<Part>) {
        let (mut rings, mut packets) = (self.rings.borrow_mut(), 0);
        while packets < RECEIVE_BATCH
            && let Some(part) = rings.received.pop_front()
        {
            packets += usize::from(!part.more);
            parts.push(part);
        }
    }

    #[inline]
    fn room(&self) -> usize {
        RING - self.rings.borrow().sent.len()
    }

    #[inline]
    fn send(&mut self, part: Part) {
        debug_assert!(self.room() > 0 && !part.buf.is_empty() && self.pool.shares_region_with(&part.buf));
        self.rings.borrow_mut().sent.push_back(part);
    }

    #[inline]
    fn flush(&mut self, _: Nanos) -> bool {
        !self.rings.borrow().received.is_empty()
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn dropped(&self) -> u64 {
        self.rings.borrow().dropped
    }
}
