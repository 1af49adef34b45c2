//! Who may hold how many of a pool's frames.
//!
//! The more frames are taken, the lower everyone's limit, so whoever stalls always leaves some for the rest:
//! one queue can hold a third, one host two thirds, and one address eight ninths, whatever names it states.

use shunt_fabric::limits::{MAX_CONTROLLERS, MAX_IN_CAPSULE, MAX_IO_QUEUES, MAX_QUEUE_SIZE};
use shunt_netstack::MAX_CONNECTIONS;

use crate::backend::MAX_PIECES;

/// Bytes of one host's commands that may wait on the heap: every queue of two controllers, full of capsules.
const MAX_BACKLOG: u32 = 2 * MAX_IO_QUEUES as u32 * MAX_QUEUE_SIZE as u32 * MAX_IN_CAPSULE;
const MAX_BACKLOG_OF_ADDRESS: u32 = 2 * MAX_BACKLOG;
/// A host, and an address, may hold this many times what is free.
const HOST_SHARE: usize = 2;
const ADDRESS_SHARE: usize = 8;

/// A queue's frames.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    pub host: usize,
    address: usize,
    held: usize,
    /// Bytes that it has been asked for, of commands whose data is not yet whole.
    solicited: u32,
}

impl Account {
    /// `address` is its number among the lane's peers.
    pub fn at(address: usize) -> Self {
        Self { address, ..Self::default() }
    }
}

/// The sums of a host's accounts, or of an address's.
#[derive(Clone, Copy, Default)]
struct Sums {
    held: u32,
    backlog: u32,
    solicited: u32,
    /// The last look that left a command waiting for these to fall.
    awaited_in: u32,
}

pub(super) struct Budget {
    free: usize,
    hosts: Box<[Sums]>,
    addresses: Box<[Sums]>,
    max_solicited: usize,
    /// Counts the looks at the waiting commands.
    look: u32,
    /// With fewer frames free, a command that the last look left waiting needs its own sums to fall.
    enough: usize,
    /// A waiting command may now be able to start. So a host that is stuck costs the others no look.
    pub changed: bool,
}

impl Budget {
    /// `receive_room` is the transport's.
    pub fn new(frames: usize, receive_room: usize) -> Self {
        assert!(frames >= 2 * MAX_PIECES, "the pool has frames beyond its transport's");
        Self {
            free: frames,
            hosts: vec![Sums::default(); MAX_CONTROLLERS].into(),
            addresses: vec![Sums::default(); MAX_CONNECTIONS].into(),
            max_solicited: receive_room / 2,
            look: 0,
            enough: 0,
            changed: false,
        }
    }

    /// Whether a write's data may be asked for. A host that is asked for more than the NIC's ring holds overflows
    /// it, and another's lost command then waits for that host's timer. No queue waits for another's data.
    #[inline]
    pub fn may_solicit(&self, account: &Account) -> bool {
        account.solicited == 0 || (self.hosts[account.host].solicited as usize) < self.max_solicited
    }

    #[inline]
    pub fn solicit(&mut self, account: &mut Account, bytes: u32) {
        account.solicited += bytes;
        self.hosts[account.host].solicited += bytes;
    }

    #[inline]
    pub fn end_soliciting(&mut self, account: &mut Account, bytes: u32) {
        account.solicited -= bytes;
        let host = &mut self.hosts[account.host];
        host.solicited -= bytes;
        self.changed |= host.awaited_in == self.look || self.enough == 0;
    }

    /// Whether a command may start. Its size does not matter, so that small ones cannot starve a large one.
    #[inline]
    pub fn admits(&self, account: &Account) -> bool {
        self.free >= self.own_need(account).max(self.need_of_address(account))
    }

    /// The frames that must be free for the queue's and the host's shares to allow a command.
    #[inline]
    fn own_need(&self, account: &Account) -> usize {
        MAX_PIECES.max(2 * account.held + 1).max(self.hosts[account.host].held as usize / HOST_SHARE + 1)
    }

    #[inline]
    fn need_of_address(&self, account: &Account) -> usize {
        self.addresses[account.address].held as usize / ADDRESS_SHARE + 1
    }

    /// Whether a new command would take nothing that a waiting one could have.
    #[inline]
    pub fn may_overtake(&self, account: &Account) -> bool {
        !self.changed && self.hosts[account.host].awaited_in != self.look
    }

    /// Begins a look at the waiting commands, during which all that comes back calls for another.
    pub fn begin_look(&mut self) {
        (self.look, self.enough, self.changed) = (self.look.wrapping_add(1), 0, false);
    }

    /// Ends it. Each queue that still waits says whether it does so to ask for data.
    pub fn end_look(&mut self, waiting: impl Iterator<Item = (Account, bool)>) {
        self.enough = usize::MAX;
        for (account, is_solicited) in waiting {
            self.hosts[account.host].awaited_in = self.look;
            let (own, of_address) = (self.own_need(&account), self.need_of_address(&account));
            if of_address > own {
                self.addresses[account.address].awaited_in = self.look;
            }
            if !is_solicited || self.may_solicit(&account) {
                self.enough = self.enough.min(own.max(of_address));
            }
        }
    }

    #[inline]
    pub fn take(&mut self, account: &mut Account, frames: usize) {
        self.free -= frames;
        account.held += frames;
        self.hosts[account.host].held += frames as u32;
        self.addresses[account.address].held += frames as u32;
    }

    #[inline]
    pub fn give_back(&mut self, account: &mut Account, frames: usize) {
        self.free += frames;
        account.held -= frames;
        let (host, address) = (&mut self.hosts[account.host], &mut self.addresses[account.address]);
        host.held -= frames as u32;
        address.held -= frames as u32;
        self.changed |=
            self.free >= self.enough || host.awaited_in == self.look || address.awaited_in == self.look;
    }

    /// Whether everything has been given back.
    pub fn is_unused(&self) -> bool {
        self.hosts.iter().all(|sums| sums.held | sums.backlog | sums.solicited == 0)
    }

    /// Counts bytes that go to the heap, and returns whether the host is still within its limits.
    pub fn add_backlog(&mut self, account: &Account, bytes: u32) -> bool {
        let (host, address) = (&mut self.hosts[account.host], &mut self.addresses[account.address]);
        host.backlog += bytes;
        address.backlog += bytes;
        host.backlog <= MAX_BACKLOG && address.backlog <= MAX_BACKLOG_OF_ADDRESS
    }

    pub fn remove_backlog(&mut self, account: &Account, bytes: u32) {
        self.hosts[account.host].backlog -= bytes;
        self.addresses[account.address].backlog -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(host: usize, address: usize) -> Account {
        Account { host, ..Account::at(address) }
    }

    #[test]
    fn no_command_that_could_start_goes_unnoticed() {
        let (mut rng, mut skipped) = (fastrand::Rng::with_seed(1), 0);
        let mut budget = Budget::new(3000, 64);
        let mut accounts: Vec<_> = (0..40).map(|queue| account(queue / 2, queue / 30)).collect();
        let mut waiting: Vec<(usize, bool)> = Vec::new();
        for _ in 0..50_000 {
            let (queue, is_solicited) = (rng.usize(..40), rng.bool());
            let may_start = |budget: &Budget, account: &Account, is_solicited: bool| {
                budget.admits(account) && (!is_solicited || budget.may_solicit(account))
            };
            let own = &mut accounts[queue];
            match rng.u8(..8) {
                0 => budget.give_back(own, rng.usize(..=own.held / 4)),
                1 => budget.end_soliciting(own, own.solicited),
                _ if may_start(&budget, own, is_solicited) => {
                    budget.take(own, rng.usize(..=MAX_PIECES.min(100)));
                    budget.solicit(own, 20 * u32::from(is_solicited));
                }
                _ if waiting.len() < 3 => (_, budget.changed) = (waiting.push((queue, is_solicited)), true),
                _ => {}
            }
            let (before, has_changed) = (waiting.len(), budget.changed);
            waiting.retain(|&(queue, is_solicited)| !may_start(&budget, &accounts[queue], is_solicited));
            assert!(has_changed || waiting.len() == before);
            skipped += usize::from(!has_changed && before > 0);
            if has_changed {
                budget.begin_look();
                budget.end_look(waiting.iter().map(|&(queue, is_solicited)| (accounts[queue], is_solicited)));
            }
        }
        assert!(skipped > 10_000, "{skipped}");
    }

    #[test]
    fn a_stuck_hosts_commands_are_not_looked_at_for_anothers() {
        let mut budget = Budget::new(12_000, usize::MAX);
        let (mut stuck, mut other) = (account(0, 0), account(1, 0));
        while budget.admits(&stuck) {
            budget.take(&mut stuck, 32);
        }
        budget.begin_look();
        budget.end_look([(stuck, false)].into_iter());
        budget.take(&mut other, 32);
        budget.give_back(&mut other, 32);
        assert!(budget.may_overtake(&other) && !budget.may_overtake(&stuck));
        budget.give_back(&mut stuck, 32);
        assert!(budget.changed);
    }

    #[test]
    fn an_address_has_one_backlog_whatever_names_it_states() {
        let mut budget = Budget::new(12_000, usize::MAX);
        let fits = [(0, 0), (1, 0), (2, 0), (3, 1)]
            .map(|(host, at)| budget.add_backlog(&account(host, at), MAX_BACKLOG));
        assert_eq!(fits, [true, true, false, true]);
    }
}
