//! What the backends that have a `path` do with it alike.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};

/// A namespace's entry.
#[derive(Clone, Copy)]
pub(super) struct PathEntry<'a> {
    pub path: &'a Path,
    pub size: Option<u64>,
    pub block_size: u32,
    pub read_only: bool,
}

impl PathEntry<'_> {
    /// Whether what is there could be written, if it has to be.
    pub fn check_access(&self) -> Result<(), String> {
        if self.read_only {
            return Ok(());
        }
        eaccess(self.path, AccessFlags::W_OK).map_err(|errno| explain("write to it", &errno.into()))
    }
}

/// Puts the path before a refusal.
pub(super) fn named<T>(path: &Path, work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    work().map_err(|refusal| format!("{}: {refusal}", shown(path)))
}

pub(super) fn size_to_create(size: Option<u64>) -> Result<u64, String> {
    size.ok_or_else(|| "it does not exist: correct `path`, or give a `size` to have it created".into())
}

pub(super) fn check_creatable(path: &Path) -> Result<(), String> {
    eaccess(folder(path), AccessFlags::W_OK | AccessFlags::X_OK)
        .map_err(|errno| explain("create it", &errno.into()))
}

pub(super) fn check_size(found: u64, size: Option<u64>) -> Result<(), String> {
    match size {
        Some(size) if size != found => {
            Err(format!("it holds {found} bytes and `size` says {size}: correct `size`, or remove it"))
        }
        _ => Ok(()),
    }
}

pub(super) fn leads_to(path: &Path, file: &File) -> bool {
    let inode = |found: Metadata| (found.dev(), found.ino());
    matches!((path.metadata().map(inode), file.metadata().map(inode)), (Ok(a), Ok(b)) if a == b)
}

/// None if nothing is there, and a file may be created. `lister` is the command that lists the devices.
pub(super) fn look_at(path: &Path, lister: &str) -> Result<Option<Metadata>, String> {
    match fs::metadata(path) {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(explain("look at it", &error)),
        Err(_) if path.is_symlink() => Err("it is a link to nothing: mend the link, or remove it".into()),
        // A mistyped or absent device would otherwise become a file in memory.
        Err(_) if path.starts_with("/dev") && !path.starts_with("/dev/shm") => {
            Err(format!("there is no such device: `{lister}` lists them"))
        }
        Err(_) => Ok(None),
    }
}

pub(super) fn lock(file: &File) -> Result<(), String> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => {
            "another process or namespace has it: `fuser -v` on it names the process".into()
        }
        TryLockError::Error(error) => explain("lock it", &error),
    })
}

/// False if a target has it. Otherwise none can take it, until it is closed.
pub(super) fn lock_to_read(file: &File) -> bool {
    !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
}

pub(super) fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn shown(path: &Path) -> String {
    path.to_string_lossy().escape_debug().to_string()
}

pub(super) fn explain(action: &str, error: &io::Error) -> String {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => "; run as a user who may, or change its owner",
        ErrorKind::NotFound => "; make its folder first",
        ErrorKind::ResourceBusy => {
            "; it is mounted or otherwise held, and `lsblk` or `fuser -v` shows by what"
        }
        ErrorKind::ReadOnlyFilesystem => "; choose a `path` that can be written",
        ErrorKind::FileTooLarge => "; lower `size`",
        _ => "",
    };
    format!("cannot {action}: {error}{advice}")
}
