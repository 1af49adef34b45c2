//! Who is registered with a namespace, and who has reserved it.

use std::collections::BTreeSet;

use shunt_nvme_spec::reservation::Type;

use crate::limits::MAX_REGISTRANTS;

/// A namespace's reservation state, as plain data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    pub generation: u32,
    /// None while the namespace is not reserved.
    pub kind: Option<Type>,
    pub registrants: Vec<Registrant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registrant {
    pub host_id: [u8; 16],
    pub key: u64,
    /// Whether it holds the reservation.
    pub holds: bool,
}

#[derive(Clone, Copy)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
}

impl Reservation {
    pub(super) fn registrant(&self, host_id: [u8; 16]) -> Option<&Registrant> {
        self.registrants.iter().find(|registrant| registrant.host_id == host_id)
    }

    pub(super) fn rights(&self, host_id: [u8; 16]) -> Rights {
        let Some(kind) = self.kind else { return Rights { read: true, write: true } };
        let write = self.registrant(host_id).is_some_and(|it| it.holds || kind.admits_registrants());
        Rights { read: write || !kind.excludes_readers(), write }
    }

    /// Whether commands could have led to it.
    pub fn is_consistent(&self) -> bool {
        let (all, mut ids) = (&self.registrants, BTreeSet::from([[0; 16]]));
        let holders = all.iter().filter(|registrant| registrant.holds).count();
        let expected = self.kind.map_or(0, |kind| if kind.is_held_by_all() { all.len().max(1) } else { 1 });
        holders == expected && all.len() <= MAX_REGISTRANTS && all.iter().all(|it| ids.insert(it.host_id))
    }
}
