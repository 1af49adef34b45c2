//! Hands out controller ids.

use std::ops::RangeInclusive;

use shunt_nvme_spec::fabrics::MAX_CONTROLLER_ID;

use super::Target;

/// For discovery, and for subsystems without a range of their own.
pub const ALL: RangeInclusive<u16> = 1..=MAX_CONTROLLER_ID;

impl Target {
    /// Where the search for a free controller id starts. Keep it across restarts: hosts refuse an id that
    /// one of their other paths still has.
    pub fn next_controller_id(&self) -> u16 {
        self.next_id
    }

    /// Goes round the range, so that an id rests as long as possible before it is used again. One cursor serves
    /// all ranges, so that it alone has to outlast a restart.
    pub(super) fn take_controller_id(&mut self, subsystem: Option<usize>) -> Option<u16> {
        let ids = self.own_ids(subsystem).unwrap_or(ALL);
        let start = wrap_into(&ids, self.next_id.into());
        let mut round = (start..=*ids.end()).chain(*ids.start()..start).zip(1..);
        let (id, tried) = round.find(|&(id, _)| !self.is_id_taken(id, subsystem))?;
        self.next_id = wrap_into(&ALL, i32::from(self.next_id) + tried);
        Some(id)
    }

    pub(super) fn is_id_taken(&self, id: u16, subsystem: Option<usize>) -> bool {
        match self.own_ids(subsystem) {
            Some(_) => self.controllers.contains_key(&(id, subsystem)),
            None => self.controllers.range((id, None)..).next().is_some_and(|(key, _)| key.0 == id),
        }
    }

    fn own_ids(&self, subsystem: Option<usize>) -> Option<RangeInclusive<u16>> {
        self.config.subsystem(subsystem?)?.controller_ids.clone()
    }
}

/// `number` itself if it is in the range. Consecutive numbers go round the range.
pub fn wrap_into(ids: &RangeInclusive<u16>, number: i32) -> u16 {
    ids.start() + (number - i32::from(*ids.start())).rem_euclid(ids.len() as i32) as u16
}
