//! A state folder in memory, whose writes can be made to fail.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::World;
use crate::state::{MemoryStore, StateError, Store};

/// How the writes of state files fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderFault {
    /// The old file stays.
    Full,
    /// The new file is in place, and could not be synced.
    Unsynced,
}

#[derive(Default)]
struct Trouble {
    fault: Option<FolderFault>,
    failed_writes: u64,
}

/// Clones are the same folder.
#[derive(Clone, Default)]
pub(super) struct Folder {
    files: MemoryStore,
    trouble: Arc<Mutex<Trouble>>,
}

impl Folder {
    fn trouble(&self) -> MutexGuard<'_, Trouble> {
        self.trouble.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store for Folder {
    fn name(&self, file: &str) -> String {
        self.files.name(file)
    }

    fn load(&self, file: &str) -> Result<Option<Vec<u8>>, StateError> {
        self.files.load(file)
    }

    fn save(&mut self, file: &str, bytes: &[u8]) -> Result<(), StateError> {
        let fault = self.trouble().fault;
        if fault != Some(FolderFault::Full) {
            self.files.save(file, bytes)?;
        }
        let Some(fault) = fault else { return Ok(()) };
        self.trouble().failed_writes += 1;
        Err(StateError::Store(format!("cannot write the state file {}: {fault:?}", self.name(file))))
    }
}

impl World {
    /// Returns how many writes have failed since the last call.
    pub fn set_folder_fault(&mut self, fault: Option<FolderFault>) -> u64 {
        std::mem::replace(&mut *self.store.trouble(), Trouble { fault, failed_writes: 0 }).failed_writes
    }
}
