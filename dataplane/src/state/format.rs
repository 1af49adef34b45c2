//! The state files' bytes, as `docs/configuration.md` describes them.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Entry, NamespaceIdentity, StateError, Store};

const VERSION: u64 = 1;

/// The order of the fields, here and below, is part of the format: the checksum depends on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Remembered {
    pub controller_cursor: u16,
    pub subsystems: BTreeMap<String, Subsystem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Subsystem {
    pub serial: String,
    pub namespaces: BTreeMap<u32, Namespace>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Namespace {
    pub uuid: Uuid,
    #[serde(with = "uuid::serde::simple")]
    nguid: Uuid,
    pub block_size: u32,
    pub data: String,
}

impl Namespace {
    pub fn new(identity: NamespaceIdentity, entry: &Entry<'_>) -> Self {
        Self {
            uuid: identity.uuid,
            nguid: Uuid::from_bytes(identity.nguid),
            block_size: entry.block_size,
            data: entry.identity.to_owned(),
        }
    }

    pub fn identity(&self) -> NamespaceIdentity {
        NamespaceIdentity { uuid: self.uuid, nguid: self.nguid.into_bytes() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<T> {
    format: u64,
    crc32c: String,
    state: T,
}

/// The one field that every version has.
#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("has format version {0}, and this shunt reads version {VERSION}: run a newer shunt")]
    Newer(u64),
    #[error("is damaged ({0}): restore it from a backup")]
    Damaged(String),
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(format!("it cannot be understood at line {}", error.line()))
    }
}

/// `without` says what it would mean to do without a damaged file.
pub(super) fn load<T: Serialize + DeserializeOwned>(
    store: &dyn Store,
    file: &str,
    without: &str,
) -> Result<Option<T>, StateError> {
    let state = store.load(file)?.map(|bytes| decode(&bytes)).transpose();
    state.map_err(|fault| fault.refusal(store, file, without))
}

impl Fault {
    pub(super) fn refusal(&self, store: &dyn Store, file: &str, without: &str) -> StateError {
        let way_out = match self {
            Self::Newer(_) => String::new(),
            Self::Damaged(_) => format!(", or move it away to {without}"),
        };
        StateError::Store(format!("the state file {} {self}{way_out}", store.name(file)))
    }
}

impl Remembered {
    /// A right checksum does not show that shunt wrote the file, so its values are checked too.
    pub(super) fn load(store: &dyn Store, file: &str) -> Result<Option<Self>, StateError> {
        const WITHOUT: &str = "start with new identities";
        let saved: Option<Self> = load(store, file, WITHOUT)?;
        let subsystems = || saved.iter().flat_map(|saved| saved.subsystems.values());
        let is_nil = |namespace: &Namespace| namespace.uuid.is_nil() || namespace.nguid.is_nil();
        let why = if !subsystems().all(|it| shunt_fabric::target::Subsystem::is_serial(&it.serial)) {
            "a serial number is not valid"
        } else if subsystems().any(|it| it.namespaces.values().any(is_nil)) {
            "an identity is all zeros"
        } else {
            return Ok(saved);
        };
        Err(Fault::Damaged(why.into()).refusal(store, file, WITHOUT))
    }
}

pub(super) fn encode(state: &impl Serialize) -> Vec<u8> {
    let file = File { format: VERSION, crc32c: checksum(state), state };
    let mut bytes = serde_json::to_vec_pretty(&file).expect("strings and numbers are valid JSON");
    bytes.push(b'\n');
    bytes
}

pub(super) fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    let damaged = |why: &str| Err(Fault::Damaged(why.to_owned()));
    if bytes.is_empty() {
        return damaged("it is empty");
    }
    match serde_json::from_slice::<Header>(bytes)?.format {
        VERSION => {}
        0 => return damaged("its format version is 0"),
        newer => return Err(Fault::Newer(newer)),
    }
    let file: File<T> = serde_json::from_slice(bytes)?;
    if file.crc32c != checksum(&file.state) {
        return damaged("its checksum does not match");
    }
    Ok(file.state)
}

/// Over the compact form, so that white space does not count.
fn checksum(state: &impl Serialize) -> String {
    let compact = serde_json::to_vec(state).expect("strings and numbers are valid JSON");
    format!("{:08x}", crc32c::crc32c(&compact))
}
