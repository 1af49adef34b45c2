//! What hosts cause to be saved: reservations, and how far controller ids have been handed out.

use std::collections::BTreeMap;

use shunt_fabric::target::{QueueKey, Reservation};
use shunt_netstack::Nanos;
use shunt_nvme_spec::fabrics::MAX_CONTROLLER_ID;
use uuid::Uuid;

use super::Control;
use crate::messages::QueueOrder;

/// The saved cursor runs this far ahead of the controller ids in use, and is moved when half has gone.
const ID_RESERVE: u32 = 256;
const IDS: u32 = MAX_CONTROLLER_ID as u32;

#[derive(Default)]
pub(super) struct Saving {
    /// Those that wait to be written, each with its token and its namespace.
    pub reservations: Vec<(u64, Uuid, Option<Reservation>)>,
    writes_reservations: bool,
    /// As the disk has it.
    cursor: u16,
    writes_cursor: bool,
    /// The admin queues of controllers whose ids a crash would hand out again.
    unannounced: BTreeMap<QueueKey, Withheld>,
}

#[derive(Default)]
struct Withheld {
    answers: Vec<QueueOrder>,
    /// The write under way has its id.
    is_covered: bool,
}

impl Saving {
    pub fn new(cursor: u16) -> Self {
        Self { cursor, ..Self::default() }
    }

    pub fn forget(&mut self, queue: QueueKey) {
        self.unannounced.remove(&queue);
    }
}

impl Control {
    /// One write serves all the reservations that have changed since the last. Returns whether it began one.
    pub(super) fn save_reservations(&mut self, now: Nanos) -> bool {
        if self.saving.reservations.is_empty()
            || std::mem::replace(&mut self.saving.writes_reservations, true)
        {
            return false;
        }
        let (tokens, changes): (Vec<_>, Vec<_>) =
            self.saving.reservations.drain(..).map(|(token, uuid, state)| (token, (uuid, state))).unzip();
        self.with_state(
            now,
            |state| state.save_reservations(changes),
            |control, now, saved| {
                control.saving.writes_reservations = false;
                tokens.into_iter().for_each(|token| control.target.persisted(token, saved.is_ok()));
                control.log_failure(now, saved);
            },
        );
        true
    }

    /// Keeps the saved cursor ahead, so that after a crash no id is handed out that a host may still have.
    pub(super) fn reserve_controller_id(&mut self, now: Nanos, admin: QueueKey) {
        let ahead = (u32::from(self.saving.cursor) + IDS - u32::from(self.target.next_controller_id())) % IDS;
        if ahead > ID_RESERVE {
            self.saving.unannounced.insert(admin, Withheld::default());
        }
        if !(ID_RESERVE / 2..=ID_RESERVE).contains(&ahead) && !self.saving.writes_cursor {
            self.save_cursor(now);
        }
    }

    fn save_cursor(&mut self, now: Nanos) {
        let cursor = ((u32::from(self.target.next_controller_id()) + ID_RESERVE - 1) % IDS + 1) as u16;
        self.saving.writes_cursor = true;
        self.saving.unannounced.values_mut().for_each(|withheld| withheld.is_covered = true);
        self.with_state(
            now,
            move |state| {
                state.set_controller_cursor(cursor);
                state.save()
            },
            move |control, now, saved| {
                let saving = &mut control.saving;
                (saving.cursor, saving.writes_cursor) =
                    (if saved.is_ok() { cursor } else { saving.cursor }, false);
                // A full disk must not keep hosts out. The next controller tries again.
                let covered: Vec<_> = saving.unannounced.extract_if(.., |_, it| it.is_covered).collect();
                for (queue, withheld) in covered {
                    withheld.answers.into_iter().for_each(|answer| control.tell(queue, answer));
                }
                control.log_failure(now, saved);
                if !control.saving.unannounced.is_empty() {
                    control.save_cursor(now);
                }
            },
        );
    }

    pub(super) fn answer(&mut self, queue: QueueKey, answer: QueueOrder) {
        match self.saving.unannounced.get_mut(&queue) {
            Some(withheld) => withheld.answers.push(answer),
            None => self.tell(queue, answer),
        }
    }
}
