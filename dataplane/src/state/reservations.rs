//! The reservations that hosts have asked to outlast a loss of power, by namespace UUID.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shunt_fabric::target::{Registrant, Reservation, ReservationType};
use uuid::Uuid;

use super::{StateError, Store, format};

const FILE_NAME: &str = "reservations.json";

/// The order of the fields, here and below, is part of the format: the checksum depends on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reservations {
    namespaces: BTreeMap<Uuid, Record>,
    /// A write has failed, so the file may hold anything that was tried.
    #[serde(skip)]
    is_in_doubt: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    generation: u32,
    #[serde(rename = "type")]
    kind: Kind,
    registrants: Vec<Host>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Host {
    host_id: Uuid,
    key: u64,
    holds: bool,
}

/// NVMe's code for the type, or 0 for none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
struct Kind(Option<ReservationType>);

impl TryFrom<u8> for Kind {
    type Error = &'static str;

    fn try_from(code: u8) -> Result<Self, Self::Error> {
        let kind = ReservationType::from_code(code);
        if kind.is_some() || code == 0 { Ok(Self(kind)) } else { Err("no such reservation type") }
    }
}

impl From<Kind> for u8 {
    fn from(Kind(kind): Kind) -> Self {
        kind.map_or(0, |kind| kind as Self)
    }
}

impl From<Reservation> for Record {
    fn from(Reservation { generation, kind, registrants }: Reservation) -> Self {
        let host =
            |Registrant { host_id, key, holds }| Host { host_id: Uuid::from_bytes(host_id), key, holds };
        Self { generation, kind: Kind(kind), registrants: registrants.into_iter().map(host).collect() }
    }
}

impl Reservations {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StateError> {
        const WITHOUT: &str = "let every fenced host write again";
        let saved: Self = format::load(store, FILE_NAME, WITHOUT)?.unwrap_or_default();
        if saved.namespaces.keys().filter_map(|&namespace| saved.of(namespace)).all(|it| it.is_consistent()) {
            return Ok(saved);
        }
        Err(format::Fault::Damaged("a reservation contradicts itself".into())
            .refusal(store, FILE_NAME, WITHOUT))
    }

    pub fn of(&self, namespace: Uuid) -> Option<Reservation> {
        let Record { generation, kind, registrants } = self.namespaces.get(&namespace)?;
        let registrant =
            |&Host { host_id, key, holds }| Registrant { host_id: host_id.into_bytes(), key, holds };
        let registrants = registrants.iter().map(registrant).collect();
        Some(Reservation { generation: *generation, kind: kind.0, registrants })
    }

    /// Namespaces that are not `known` are forgotten.
    pub(super) fn save(
        &mut self,
        store: &mut dyn Store,
        changes: impl IntoIterator<Item = (Uuid, Option<Reservation>)>,
        known: &BTreeSet<Uuid>,
    ) -> Result<(), StateError> {
        let mut next = Self { namespaces: self.namespaces.clone(), is_in_doubt: false };
        for (namespace, state) in changes {
            match state {
                Some(state) => next.namespaces.insert(namespace, state.into()),
                None => next.namespaces.remove(&namespace),
            };
        }
        next.namespaces.retain(|namespace, _| known.contains(namespace));
        if next == *self {
            return Ok(());
        }
        if let Err(error) = store.save(FILE_NAME, &format::encode(&next)) {
            // The new file may be in place although it could not be synced.
            self.is_in_doubt = store.save(FILE_NAME, &format::encode(self)).is_err();
            return Err(error);
        }
        *self = next;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::state::{Entry, FolderStore, MemoryStore, State};

    const FIXTURE: &[u8] = include_bytes!("fixtures/reservations-1.json");
    const DISK: Uuid = uuid::uuid!("6b1f3c52-8d0e-4a77-9c41-2e5f7a90b3d6");

    fn fence() -> Reservation {
        let registrants = vec![
            Registrant { host_id: [0x11; 16], key: u64::MAX, holds: true },
            Registrant { host_id: [0x22; 16], key: 7, holds: false },
        ];
        Reservation { generation: 3, kind: Some(ReservationType::WriteExclusiveRegistrantsOnly), registrants }
    }

    /// A target that serves these ram namespaces, as NSID and UUID.
    fn start(store: impl Store + 'static, namespaces: &[(u32, Uuid)]) -> Result<State, StateError> {
        let mut state = State::open(Box::new(store), fastrand::Rng::with_seed(1))?;
        let entry = |&(nsid, uuid)| Entry { nsid, uuid: Some(uuid), identity: "ram", block_size: 512 };
        state.resolve("nqn.2026-12.org.example:db", None, &Vec::from_iter(namespaces.iter().map(entry)))?;
        state.save().map(|()| state)
    }

    #[test]
    fn version_1_is_written_and_read_and_no_flipped_bit_changes_it() {
        let store = MemoryStore::default();
        start(store.clone(), &[(1, DISK)]).unwrap().save_reservations([(DISK, Some(fence()))]).unwrap();
        assert_eq!(store.load(FILE_NAME).unwrap().unwrap(), FIXTURE);
        let good = Reservations::load(&store).unwrap();
        assert_eq!(good.of(DISK), Some(fence()));
        for bit in 0..FIXTURE.len() * 8 {
            let mut bytes = FIXTURE.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(format::decode::<Reservations>(&bytes).ok().is_none_or(|read| read == good), "bit {bit}");
        }
    }

    #[test]
    fn a_fence_outlasts_its_namespaces_absence_but_not_its_replacement() {
        let (store, other) = (MemoryStore::default(), Uuid::from_u128(2));
        let run = |namespaces: &[_], fenced| {
            start(store.clone(), namespaces).unwrap().save_reservations([(fenced, Some(fence()))]).unwrap();
            Reservations::load(&store).unwrap().of(DISK)
        };
        run(&[(1, DISK)], DISK);
        assert_eq!(run(&[(2, other)], other), Some(fence()));
        assert_eq!(run(&[(1, Uuid::from_u128(3)), (2, other)], other), None);
    }

    #[test]
    fn a_bad_file_stops_the_start_and_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let edited = String::from_utf8_lossy(FIXTURE).replace("true", "false");
        for (text, cause) in [("", "fenced host"), (&edited, "checksum"), (r#"{"format":2}"#, "newer")] {
            fs::write(folder.path().join(FILE_NAME), text).unwrap();
            let message = start(FolderStore::open(folder.path()).unwrap(), &[]).err().unwrap().to_string();
            assert!(message.contains(cause) && message.contains(FILE_NAME), "{message}");
            assert_eq!(fs::read_to_string(folder.path().join(FILE_NAME)).unwrap(), text);
        }
    }

    #[test]
    fn a_fence_that_nobody_holds_is_refused_by_the_files_name() {
        let (store, unheld) = (MemoryStore::default(), Reservation { registrants: Vec::new(), ..fence() });
        start(store.clone(), &[(1, DISK)]).unwrap().save_reservations([(DISK, Some(unheld))]).unwrap();
        let message = start(store, &[]).err().unwrap().to_string();
        assert!(message.contains(FILE_NAME) && message.contains("contradicts itself"), "{message}");
    }

    #[test]
    fn after_a_failed_write_the_old_fence_stands() {
        let folder = tempfile::tempdir().unwrap();
        let mut state = start(FolderStore::open(folder.path()).unwrap(), &[(1, DISK)]).unwrap();
        let on_disk = || Reservations::load(&FolderStore::open_read_only(folder.path()).unwrap()).unwrap();
        state.save_reservations([(DISK, Some(fence()))]).unwrap();
        let obstacle = folder.path().join("reservations.json.new");
        fs::create_dir(&obstacle).unwrap();
        assert!(state.save_reservations([(DISK, None)]).is_err());
        assert_eq!([state.reservations.of(DISK), on_disk().of(DISK)], [Some(fence()), Some(fence())]);
        fs::remove_dir(obstacle).unwrap();
        state.save_reservations([(DISK, None)]).unwrap();
        assert_eq!(on_disk().of(DISK), None);
    }
}
