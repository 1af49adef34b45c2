//! A lane's connections, counted by the address that they come from.

use std::collections::BTreeMap;
use std::net::IpAddr;

use shunt_netstack::{MILLISECOND, Nanos, SECOND};

/// On one lane, so that an address that leaks connections leaves room for the others.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 4096;
/// A connection costs the core as much as many reads do. So each that ends puts its address this much in debt,
const DEBT_PER_CONNECTION: Nanos = MILLISECOND;
/// and the address's Connects wait while it owes more than this.
const CREDIT: Nanos = SECOND;

#[derive(Default)]
pub(super) struct Peers {
    /// Each with its number, and its count of connections.
    by_address: BTreeMap<IpAddr, (usize, usize)>,
    free_numbers: Vec<usize>,
    connections: usize,
    /// When each address's debt will have run out.
    debts: BTreeMap<IpAddr, Nanos>,
}

impl Peers {
    pub fn connections(&self) -> usize {
        self.connections
    }

    pub fn has_room_for(&self, address: IpAddr) -> bool {
        self.by_address.get(&address).is_none_or(|&(_, count)| count < MAX_CONNECTIONS_PER_ADDRESS)
    }

    /// Only for a connection that has had its turn, so that the debt is bounded.
    pub fn charge(&mut self, now: Nanos, address: IpAddr) {
        let until = self.debts.entry(address).or_default();
        *until = now.max(*until) + DEBT_PER_CONNECTION;
    }

    pub fn may_connect_at(&self, address: IpAddr) -> Nanos {
        self.debts.get(&address).map_or(0, |until| until.saturating_sub(CREDIT))
    }

    pub fn forget_old_debts(&mut self, now: Nanos) {
        self.debts.retain(|_, until| now < *until);
    }

    /// Returns the address's number, which is below the most connections that there have been at once.
    pub fn add(&mut self, address: IpAddr) -> usize {
        let next = self.by_address.len();
        let (number, count) =
            self.by_address.entry(address).or_insert_with(|| (self.free_numbers.pop().unwrap_or(next), 0));
        *count += 1;
        self.connections += 1;
        *number
    }

    pub fn remove(&mut self, address: IpAddr) {
        let (number, count) = self.by_address.get_mut(&address).expect("it was counted");
        *count -= 1;
        self.connections -= 1;
        if *count == 0 {
            self.free_numbers.push(*number);
            self.by_address.remove(&address);
        }
    }
}
