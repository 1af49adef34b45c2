//! Where the state's bytes are kept.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use nix::unistd::{AccessFlags, eaccess};

use super::StateError;
use super::replace::{Folder, replace};

/// Room for about 250,000 namespaces.
const MAX_FILE_BYTES: u64 = 64 << 20;

pub(crate) trait Store: Send {
    /// For messages.
    fn name(&self, file: &str) -> String;

    /// `None` if nothing was ever saved.
    fn load(&self, file: &str) -> Result<Option<Vec<u8>>, StateError>;

    /// Replaces the bytes, durably. A crash leaves the old ones or the new.
    fn save(&mut self, file: &str, bytes: &[u8]) -> Result<(), StateError>;
}

/// Clones share their bytes, so that a simulation can restart on them.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryStore(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

impl Store for MemoryStore {
    fn name(&self, file: &str) -> String {
        format!("{file} in memory")
    }

    fn load(&self, file: &str) -> Result<Option<Vec<u8>>, StateError> {
        Ok(self.0.lock().unwrap_or_else(PoisonError::into_inner).get(file).cloned())
    }

    fn save(&mut self, file: &str, bytes: &[u8]) -> Result<(), StateError> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(file.to_owned(), bytes.to_vec());
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct FolderStore {
    path: PathBuf,
    /// The folder itself, locked. `None` when read-only.
    locked: Option<File>,
}

impl FolderStore {
    /// Creates the folder if it is missing, and keeps other shunts out of it until dropped.
    pub fn open(path: &Path) -> Result<Self, StateError> {
        let folder = create_durably(path)
            .and_then(|()| check_writable(path))
            .and_then(|()| File::open(path))
            .map_err(|error| unusable(path, &error))?;
        match folder.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), locked: Some(folder) }),
            Err(TryLockError::Error(error)) => Err(unusable(path, &error)),
            Err(TryLockError::WouldBlock) => Err(StateError::Store(format!(
                "another shunt is using the state folder {path:?}: stop it, or set another `state_dir`"
            ))),
        }
    }

    /// Takes no lock and creates nothing, but fails where `open` would lack permission.
    pub fn open_read_only(path: &Path) -> Result<Self, StateError> {
        check_writable(nearest_existing(path)).map_err(|error| unusable(path, &error))?;
        Ok(Self { path: path.to_owned(), locked: None })
    }

    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        // A link to a file that is gone is not a first start.
        if path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(None);
        }
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        check_size(metadata.len())?;
        fs::read(path).map(Some)
    }

    fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let folder = self.locked.as_ref().ok_or(io::Error::other("it is open read-only"))?;
        check_size(bytes.len() as u64)?;
        replace(&mut OnDisk { path: &self.path, folder }, name, bytes)
    }
}

struct OnDisk<'a> {
    path: &'a Path,
    folder: &'a File,
}

impl Folder for OnDisk<'_> {
    type File = File;

    fn remove(&mut self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn create(&mut self, name: &str) -> io::Result<File> {
        File::options().write(true).create_new(true).mode(0o600).open(self.path.join(name))
    }

    fn write(&mut self, file: &mut File, bytes: &[u8]) -> io::Result<()> {
        file.write_all(bytes)
    }

    fn sync_file(&mut self, file: &File) -> io::Result<()> {
        file.sync_all()
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.folder.sync_all()
    }
}

impl Store for FolderStore {
    fn name(&self, file: &str) -> String {
        format!("{:?}", self.path.join(file))
    }

    fn load(&self, file: &str) -> Result<Option<Vec<u8>>, StateError> {
        self.read(file).map_err(|error| {
            StateError::Store(format!("cannot read the state file {}: {error}", self.name(file)))
        })
    }

    fn save(&mut self, file: &str, bytes: &[u8]) -> Result<(), StateError> {
        self.replace(file, bytes).map_err(|error| {
            StateError::Store(format!("cannot write the state file {}: {error}", self.name(file)))
        })
    }
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."))
}

/// A new folder survives a power cut only once its parent is synced.
fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let existing = nearest_existing(&path);
    if existing == path {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    let mut parents = path.ancestors().skip(1).take_while(|parent| parent.starts_with(existing));
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}

fn check_writable(folder: &Path) -> io::Result<()> {
    if !folder.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    Ok(eaccess(folder, AccessFlags::W_OK | AccessFlags::X_OK)?)
}

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(())
}

fn unusable(path: &Path, error: &io::Error) -> StateError {
    StateError::Store(format!(
        "cannot use the state folder {path:?}: {error}; set `state_dir` to a folder that this user can write"
    ))
}
