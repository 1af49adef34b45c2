//! Each host's controllers, so that a Connect looks at no other's.

use std::collections::{BTreeMap, BTreeSet};

use super::Key;
use crate::Nqn;

#[derive(Default)]
pub struct Hosts {
    /// Each with its index.
    by_name: BTreeMap<Nqn, (usize, BTreeSet<Key>)>,
    free_indices: BTreeSet<usize>,
}

impl Hosts {
    pub fn controllers(&self, host: &Nqn) -> impl Iterator<Item = &Key> + use<'_> {
        self.by_name.get(host).into_iter().flat_map(|(_, keys)| keys)
    }

    /// Returns the host's index. A new host gets the lowest that is free.
    pub fn add(&mut self, host: &Nqn, key: Key) -> usize {
        let next = self.by_name.len();
        let new = || (self.free_indices.pop_first().unwrap_or(next), BTreeSet::new());
        let (index, keys) = self.by_name.entry(host.clone()).or_insert_with(new);
        keys.insert(key);
        *index
    }

    pub fn remove(&mut self, host: &Nqn, key: Key) {
        let (index, keys) = self.by_name.get_mut(host).expect("it has a controller");
        keys.remove(&key);
        if keys.is_empty() {
            self.free_indices.insert(*index);
            self.by_name.remove(host);
        }
    }
}
