//! A stack's connections, by id and by their endpoints, both in constant time.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Index, IndexMut};

use foldhash::fast::FixedState;

use super::framer::Path;
use super::placement::Detours;
use crate::ConnId;
use crate::ip::Mac;
use crate::tcp::Connection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Flow {
    remote: Ipv6Addr,
    pub remote_port: u16,
    pub local_port: u16,
    /// Which of our addresses.
    pub address: u16,
    v6: bool,
}

impl Flow {
    #[inline]
    pub fn new(address: usize, local_port: u16, remote: IpAddr, remote_port: u16) -> Self {
        let (remote, v6) = match remote {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), false),
            IpAddr::V6(ip) => (ip, true),
        };
        Self { remote, remote_port, local_port, address: address as u16, v6 }
    }

    pub fn remote(&self) -> IpAddr {
        if self.v6 { self.remote.into() } else { self.remote.to_canonical() }
    }
}

impl Hash for Flow {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(u128::from_ne_bytes(self.remote.octets()));
        hasher.write_u64(
            u64::from(self.address) << 32 | u64::from(self.local_port) << 16 | u64::from(self.remote_port),
        );
    }
}

pub(super) struct Slot {
    pub tcp: Connection,
    pub path: Path,
    pub flow: Flow,
    /// A hash of the peer's address, for its share of the frames behind holes.
    pub group: u8,
    /// Where the last segment came from. A change hints that the peer has moved.
    pub last_source: Mac,
    /// The generation of the neighbour table that the path is up to date with.
    pub generation: u64,
    /// The path has its next hop's link address.
    pub resolved: bool,
    /// The user has the id, and has not released it.
    pub held: bool,
    /// A peer began it, and has not finished the handshake.
    pub half_open: bool,
    pub touched: bool,
    pub backlogged: bool,
    pub detours: Detours,
}

pub(super) struct Table {
    slots: Vec<Option<Box<Slot>>>,
    free: Vec<ConnId>,
    by_flow: HashMap<Flow, ConnId, FixedState>,
    /// Segments come in runs.
    last: Option<(Flow, ConnId)>,
}

impl Table {
    pub fn new(seed: u64) -> Self {
        let by_flow = HashMap::with_hasher(FixedState::with_seed(seed));
        Self { slots: Vec::new(), free: Vec::new(), by_flow, last: None }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.slots.iter_mut().filter_map(|slot| slot.as_deref_mut())
    }

    /// The same on every core of the interface.
    #[inline]
    pub fn hash(&self, value: impl Hash) -> u64 {
        self.by_flow.hasher().hash_one(value)
    }

    #[inline]
    pub fn find(&mut self, flow: Flow) -> Option<ConnId> {
        if let Some((last, id)) = self.last
            && last == flow
        {
            return Some(id);
        }
        let id = *self.by_flow.get(&flow)?;
        self.last = Some((flow, id));
        Some(id)
    }

    pub fn insert(&mut self, slot: Slot) -> ConnId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            ConnId(self.slots.len() as u32 - 1)
        });
        self.by_flow.insert(slot.flow, id);
        self.slots[id.index()] = Some(Box::new(slot));
        id
    }

    /// Lets the connection's endpoints be used again, and returns whether they were still its own.
    pub fn unlist(&mut self, id: ConnId) -> bool {
        let flow = self[id].flow;
        self.last = None;
        self.by_flow.get(&flow) == Some(&id) && self.by_flow.remove(&flow).is_some()
    }

    /// Frees an unlisted connection.
    pub fn remove(&mut self, id: ConnId) {
        self.slots[id.index()] = None;
        self.free.push(id);
    }
}

impl Index<ConnId> for Table {
    type Output = Slot;

    #[inline]
    fn index(&self, id: ConnId) -> &Slot {
        self.slots[id.index()].as_ref().expect("the connection has not been released")
    }
}

impl IndexMut<ConnId> for Table {
    #[inline]
    fn index_mut(&mut self, id: ConnId) -> &mut Slot {
        self.slots[id.index()].as_mut().expect("the connection has not been released")
    }
}
