//! New files, and the text of a new configuration.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path};

use anyhow::{Result, anyhow};
use tempfile::NamedTempFile;
use toml_edit::Value;

use crate::text::printable;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// Writes all of a file or none, durably, and never over another.
pub fn create(path: &Path, text: &str, mode: u32) -> Result<()> {
    write(path, text.as_bytes(), mode, false)
}

pub fn replace(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    write(path, contents.as_ref(), mode, true)
}

fn write(path: &Path, bytes: &[u8], mode: u32, may_replace: bool) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let path = path::absolute(path)?;
        let folder = path.parent().ok_or(ErrorKind::IsADirectory)?;
        make_folder(folder, 0o755)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        if may_replace { file.persist(&path) } else { file.persist_noclobber(&path) }?;
        File::open(folder)?.sync_all()
    };
    attempt().map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => anyhow!("{} exists: move it away, or name another file", path.display()),
        _ => anyhow!("cannot write {}: {error}", path.display()),
    })
}

/// A new folder survives a power cut only once its parent is synced. `folder` is absolute.
pub fn make_folder(folder: &Path, mode: u32) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    make_folder(parent, 0o755)?;
    DirBuilder::new().recursive(true).mode(mode).create(folder)?;
    File::open(parent)?.sync_all()
}

/// One `[[table]]` of a configuration.
#[derive(Clone)]
pub struct Entry(String);

impl Entry {
    pub fn new(table: &str) -> Self {
        Self(format!("[[{table}]]\n"))
    }

    pub fn key(self, key: &str, value: impl Into<Value>) -> Self {
        Self(format!("{}{key} = {}\n", self.0, value.into()))
    }

    pub fn optional(self, key: &str, value: Option<impl Into<Value>>) -> Self {
        match value {
            Some(value) => self.key(key, value),
            None => self,
        }
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn commented_out(&self) -> String {
        self.0.lines().map(comment).collect()
    }
}

/// Whatever `text` holds, it stays on its line.
pub fn comment(text: &str) -> String {
    format!("# {}\n", printable(text))
}
