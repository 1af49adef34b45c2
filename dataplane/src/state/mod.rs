//! What must outlive the process: serials, namespace identities, the controller id cursor and reservations.
//!
//! Hosts know a disk by its NSID and UUID. So a known NSID never comes to point at other data unasked.

mod drives;
mod format;
mod replace;
mod reservations;
mod rules;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use shunt_fabric::target::Reservation;
use uuid::Uuid;

use drives::Drives;
pub(crate) use drives::KnownDrives;
use format::{Namespace, Remembered, Subsystem};
use reservations::Reservations;
pub(crate) use store::{FolderStore, MemoryStore, Store};

const FILE_NAME: &str = "state.json";

/// The highest controller id that the specification leaves to a subsystem.
const MAX_CONTROLLER_ID: u16 = 0xffef;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StateError {
    /// The folder or its file cannot be used.
    #[error("{0}")]
    Store(String),
    /// An entry, by its index in those given to [`State::resolve`], is at odds with what hosts have seen.
    #[error("{message}")]
    Namespace { index: usize, message: String },
}

/// A configured namespace, with what its device says of itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry<'a> {
    pub nsid: u32,
    pub uuid: Option<Uuid>,
    /// Names the data: see `DeviceInfo::identity`.
    pub identity: &'a str,
    pub block_size: u32,
}

impl Entry<'_> {
    /// A volume's, which is in the name of its data.
    fn own_uuid(&self) -> Option<Uuid> {
        self.identity.strip_prefix(crate::backend::volumes::IDENTITY)?.parse().ok()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SubsystemIdentity {
    pub serial: String,
    /// In the order of the entries.
    pub namespaces: Vec<NamespaceIdentity>,
    /// One for each entry that keeps its identity but names its data anew.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NamespaceIdentity {
    pub uuid: Uuid,
    pub nguid: [u8; 16],
}

pub(crate) struct State {
    store: Box<dyn Store>,
    rng: Rng,
    remembered: Remembered,
    /// What the store holds, if anything.
    saved: Option<Remembered>,
    /// The subsystem and NSID that each UUID is served under.
    served: BTreeMap<Uuid, (String, u32)>,
    pub reservations: Reservations,
    drives: Drives,
    saved_drives: Option<Drives>,
}

/// The identities as they were at some time.
pub(crate) struct Checkpoint(BTreeMap<String, Subsystem>, BTreeMap<Uuid, (String, u32)>, Drives);

impl State {
    /// New identities come from `rng`, so outside a simulation the operating system should seed it.
    pub fn open(store: Box<dyn Store>, mut rng: Rng) -> Result<Self, StateError> {
        let saved = Remembered::load(&*store, FILE_NAME)?;
        let reservations = Reservations::load(&*store)?;
        let remembered = saved.clone().unwrap_or_else(|| Remembered {
            controller_cursor: rng.u16(1..=MAX_CONTROLLER_ID),
            subsystems: BTreeMap::new(),
        });
        let drives = Drives::load(&*store)?;
        let saved_drives = Some(drives.clone());
        Ok(Self {
            store,
            rng,
            remembered,
            saved,
            served: BTreeMap::new(),
            reservations,
            drives,
            saved_drives,
        })
    }

    /// Gives a subsystem and all of its namespaces their identities, which must be saved before a host sees
    /// them. An error changes nothing.
    pub fn resolve(
        &mut self,
        nqn: &str,
        serial: Option<&str>,
        entries: &[Entry<'_>],
    ) -> Result<SubsystemIdentity, StateError> {
        let mut subsystem = self.subsystem(nqn, serial);
        let mut served = BTreeMap::new();
        let (mut namespaces, mut warnings) = (Vec::with_capacity(entries.len()), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            let refuse = |message| StateError::Namespace { index, message };
            let kept = rules::judge(&self.remembered, nqn, entry, &mut warnings).map_err(refuse)?;
            let identity = kept.unwrap_or_else(|| self.new_identity(entry.uuid.or(entry.own_uuid())));
            let uuid = identity.uuid;
            let elsewhere = self.served.get(&uuid).filter(|(owner, _)| owner != nqn).cloned();
            if let Some((other, nsid)) = served.insert(uuid, (nqn.to_owned(), entry.nsid)).or(elsewhere) {
                return Err(refuse(format!(
                    "NSID {} of {nqn} and NSID {nsid} of {other} would share the uuid {uuid}: \
                     give one of them a new `uuid`",
                    entry.nsid
                )));
            }
            subsystem.namespaces.insert(entry.nsid, Namespace::new(identity, entry));
            namespaces.push(identity);
        }
        let serial = subsystem.serial.clone();
        let before = self.remembered.subsystems.insert(nqn.to_owned(), subsystem);
        for old in before.iter().flat_map(|before| before.namespaces.values()) {
            if self.served.get(&old.uuid).is_some_and(|(owner, _)| owner == nqn) {
                self.served.remove(&old.uuid);
            }
        }
        self.served.extend(served);
        Ok(SubsystemIdentity { serial, namespaces, warnings })
    }

    /// Comes before every subsystem is resolved anew.
    pub fn serve_nothing(&mut self) {
        self.served.clear();
    }

    pub fn is_served(&self, namespace: Uuid) -> bool {
        self.served.contains_key(&namespace)
    }

    /// Those of the past too.
    pub fn nsids(&self, nqn: &str) -> impl Iterator<Item = u32> {
        self.remembered.subsystems.get(nqn).into_iter().flat_map(|known| known.namespaces.keys().copied())
    }

    /// Whether hosts would take an entry for a disk that they have seen.
    pub fn is_known(&self, nqn: &str, nsid: u32, uuid: Option<Uuid>) -> bool {
        let mut all = self.remembered.subsystems.values().flat_map(|known| known.namespaces.values());
        match uuid {
            Some(uuid) => all.any(|known| known.uuid == uuid),
            None => {
                self.remembered.subsystems.get(nqn).is_some_and(|known| known.namespaces.contains_key(&nsid))
            }
        }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.remembered.subsystems.clone(), self.served.clone(), self.drives.clone())
    }

    pub fn go_back_to(&mut self, Checkpoint(subsystems, served, drives): Checkpoint) {
        (self.remembered.subsystems, self.served) = (subsystems, served);
        self.drives.go_back_to(drives);
    }

    /// Where the next run starts to number its controllers. At first it is random, in 1..=0xffef.
    pub fn controller_cursor(&self) -> u16 {
        self.remembered.controller_cursor
    }

    pub fn set_controller_cursor(&mut self, cursor: u16) {
        self.remembered.controller_cursor = cursor;
    }

    /// Makes the state durable, if it has changed.
    pub fn save(&mut self) -> Result<(), StateError> {
        if self.saved.as_ref() != Some(&self.remembered) {
            // After a failure the file may hold either.
            self.saved = None;
            self.store.save(FILE_NAME, &format::encode(&self.remembered))?;
            self.saved = Some(self.remembered.clone());
        }
        self.save_drives()
    }

    /// Makes the changes durable together. After a failure the old reservations stand.
    pub fn save_reservations(
        &mut self,
        changes: impl IntoIterator<Item = (Uuid, Option<Reservation>)>,
    ) -> Result<(), StateError> {
        // A namespace that is only left out for a while keeps its identity, and with that its fences.
        let namespaces = self.remembered.subsystems.values().flat_map(|known| known.namespaces.values());
        let known: BTreeSet<_> = namespaces.map(|namespace| namespace.uuid).collect();
        self.reservations.save(&mut *self.store, changes, &known)
    }

    fn subsystem(&mut self, nqn: &str, serial: Option<&str>) -> Subsystem {
        let known = self.remembered.subsystems.get(nqn);
        let serial = serial.or(known.map(|known| known.serial.as_str()));
        Subsystem {
            serial: serial.map_or_else(|| format!("{:016x}", self.rng.u64(..)), str::to_owned),
            namespaces: known.map(|known| known.namespaces.clone()).unwrap_or_default(),
        }
    }

    /// The NGUID is the UUID's bytes, so that one `uuid` makes the same disk on any machine.
    fn new_identity(&mut self, configured: Option<Uuid>) -> NamespaceIdentity {
        let uuid = configured
            .unwrap_or_else(|| uuid::Builder::from_random_bytes(self.rng.u128(..).to_le_bytes()).into_uuid());
        NamespaceIdentity { uuid, nguid: uuid.into_bytes() }
    }
}
