//! Command ids, and the requests that they belong to.
//!
//! An id is a slot's index under a count of its uses, so that a repeated completion cannot end the slot's
//! next command. A request's first slot leads it, and is held until all of its commands have ended.

use shunt_nvme_spec::Status;

use crate::Queues;

const GENERATION: u16 = 1 << 12;
/// Its index is past every slot, so no completion matches it.
const IDLE: u16 = u16::MAX;
const UNSEEN: u64 = u64::MAX;

const _: () = assert!(Queues::MAX_DEPTH < GENERATION - 1);

#[inline]
pub(super) fn index(id: u16) -> usize {
    usize::from(id % GENERATION)
}

#[derive(Clone, Copy)]
struct Slot {
    /// The command that the drive holds, or [`IDLE`].
    id: u16,
    leader: u16,
    first_seen: u64,
    // These three count only in a leader.
    token: u64,
    unfinished: u16,
    status: Status,
}

pub(super) struct Slots {
    slots: Box<[Slot]>,
    /// The free ids follow the first `in_use` entries. The last freed is the next used, and is in the cache.
    ids: Box<[u16]>,
    in_use: usize,
}

impl Slots {
    pub fn new(depth: u16) -> Self {
        let idle = Slot {
            id: IDLE,
            leader: 0,
            first_seen: UNSEEN,
            token: 0,
            unfinished: 0,
            status: Status::SUCCESS,
        };
        Self { slots: vec![idle; depth.into()].into(), ids: (0..depth).collect(), in_use: 0 }
    }

    #[inline]
    pub fn depth(&self) -> usize {
        self.ids.len()
    }

    #[inline]
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// The id that [`Self::claim`] will give to the `nth` command of the next request.
    #[inline]
    pub fn free_id(&self, nth: u16) -> Option<u16> {
        self.ids.get(self.in_use + usize::from(nth)).copied()
    }

    #[inline]
    pub fn claim(&mut self, count: u16, token: u64) {
        let ids = &self.ids[self.in_use..][..count.into()];
        for &id in ids {
            self.slots[index(id)] = Slot {
                id,
                leader: ids[0],
                first_seen: UNSEEN,
                token,
                unfinished: count,
                status: Status::SUCCESS,
            };
        }
        self.in_use += ids.len();
    }

    #[inline]
    pub fn is_outstanding(&self, id: u16) -> bool {
        self.slots.get(index(id)).is_some_and(|slot| slot.id == id)
    }

    pub fn outstanding_at(&self, index: usize) -> Option<u16> {
        Some(self.slots[index].id).filter(|&id| id != IDLE)
    }

    /// Keeps the slot of a request's only command for another, under a new id.
    pub fn renew(&mut self, id: u16) -> u16 {
        let id = id.wrapping_add(GENERATION);
        let slot = &mut self.slots[index(id)];
        *slot = Slot { id, leader: id, first_seen: UNSEEN, ..*slot };
        id
    }

    /// Ends an outstanding command. If it was its request's last, returns the token and the status.
    #[inline]
    pub fn complete(&mut self, id: u16, status: Status) -> Option<(u64, Status)> {
        let slot = &mut self.slots[index(id)];
        slot.id = IDLE;
        let leader_id = slot.leader;
        if leader_id != id {
            self.free(id);
        }
        let leader = &mut self.slots[index(leader_id)];
        if leader.status.is_success() {
            leader.status = status;
        }
        leader.unfinished -= 1;
        if leader.unfinished > 0 {
            return None;
        }
        let outcome = (leader.token, leader.status);
        self.free(leader_id);
        Some(outcome)
    }

    #[inline]
    fn free(&mut self, id: u16) {
        self.in_use -= 1;
        self.ids[self.in_use] = id.wrapping_add(GENERATION);
    }

    /// As of the last [`Self::oldest_age`].
    pub fn oldest_id(&self) -> Option<u16> {
        self.slots
            .iter()
            .filter(|slot| slot.id != IDLE)
            .min_by_key(|slot| slot.first_seen)
            .map(|slot| slot.id)
    }

    pub fn oldest_age(&mut self, now: u64) -> u64 {
        let mut oldest = now;
        for slot in self.slots.iter_mut().filter(|slot| slot.id != IDLE) {
            slot.first_seen = slot.first_seen.min(now);
            oldest = oldest.min(slot.first_seen);
        }
        now - oldest
    }
}
