//! Each host's controllers, and how many each address has, so that a Connect looks at no other's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::ControllerKey;
use super::controller::Host;
use crate::Nqn;

#[derive(Default)]
pub struct Hosts {
    /// Each with its index. One that has proven its name shares nothing with those that only state it.
    by_name: BTreeMap<(Nqn, bool), (usize, BTreeSet<ControllerKey>)>,
    free_indices: BTreeSet<usize>,
    by_address: BTreeMap<IpAddr, Counts>,
}

/// Of the controllers whose admin queues came from one address.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub all: usize,
    pub discovery: usize,
}

impl Hosts {
    pub fn at(&self, address: IpAddr) -> Counts {
        self.by_address.get(&address).copied().unwrap_or_default()
    }

    pub fn controllers(&self, host: &Nqn, is_proven: bool) -> impl Iterator<Item = &ControllerKey> + use<'_> {
        self.by_name.get(&(host.clone(), is_proven)).into_iter().flat_map(|(_, keys)| keys)
    }

    /// Returns the host's index. A new host gets the lowest that is free.
    pub fn add(&mut self, host: &Host, address: IpAddr, key @ (_, subsystem): ControllerKey) -> usize {
        let counts = self.by_address.entry(address).or_default();
        counts.all += 1;
        counts.discovery += usize::from(subsystem.is_none());
        let next = self.by_name.len();
        let new = || (self.free_indices.pop_first().unwrap_or(next), BTreeSet::new());
        let (index, keys) = self.by_name.entry((host.nqn.clone(), host.is_proven)).or_insert_with(new);
        keys.insert(key);
        *index
    }

    pub fn remove(&mut self, host: &Host, address: IpAddr, key @ (_, subsystem): ControllerKey) {
        let counts = self.by_address.get_mut(&address).expect("it was counted");
        counts.all -= 1;
        counts.discovery -= usize::from(subsystem.is_none());
        if counts.all == 0 {
            self.by_address.remove(&address);
        }
        let host = &(host.nqn.clone(), host.is_proven);
        let (index, keys) = self.by_name.get_mut(host).expect("it has a controller");
        keys.remove(&key);
        if keys.is_empty() {
            self.free_indices.insert(*index);
            self.by_name.remove(host);
        }
    }
}
