//! The file or the device-DAX node that a pool is in.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FallocateFlags, RenameFlags, fallocate, renameat2};
use nix::sys::statvfs::{Statvfs, fstatvfs, statvfs};

use crate::backend::paths::{self, explain, folder};

pub(super) struct Place {
    pub file: File,
    pub path: PathBuf,
    pub device: Option<DaxDevice>,
}

#[derive(Clone, Copy)]
pub(super) struct DaxDevice {
    pub len: u64,
    /// Memory that keeps its contents is on the NVDIMM bus, even if it is CXL's.
    pub is_persistent: bool,
}

impl Place {
    /// None if nothing is there.
    pub fn open(path: &Path, to_write: bool) -> Result<Option<Self>, String> {
        let Some(found) = paths::look_at(path, "daxctl list")? else { return Ok(None) };
        let device = match found.file_type() {
            kind if kind.is_file() => None,
            kind if kind.is_block_device() => {
                return Err(
                    "it is a block device: mount it with `-o dax` and name a file there, or make it a \
                            device-DAX node with `ndctl create-namespace --mode devdax`"
                        .into(),
                );
            }
            kind => {
                let device = kind.is_char_device().then(|| DaxDevice::of(found.rdev())).flatten();
                Some(device.ok_or("it is neither a file nor a device-DAX node: set `path` to one")?)
            }
        };
        let file = File::options().read(true).write(to_write).open(path);
        Ok(Some(Self { file: file.map_err(|error| explain("open it", &error))?, path: path.into(), device }))
    }

    /// A file that only its owner can read, and that is never there without `start`.
    pub fn create(path: &Path, start: &[u8]) -> Result<(), String> {
        let draft = path.with_added_extension(format!("{}.shunt-new", std::process::id()));
        let create = || {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            file.write_all(start).and_then(|()| file.sync_all())?;
            match renameat2(AT_FDCWD, &draft, AT_FDCWD, path, RenameFlags::RENAME_NOREPLACE) {
                Err(Errno::EINVAL) => fs::hard_link(&draft, path)?,
                renamed => renamed?,
            }
            File::open(folder(path))?.sync_all()
        };
        let created = create();
        let _ = fs::remove_file(&draft);
        created.map_err(|error| explain("create it", &error))
    }

    /// Why a pool of `len` bytes could not be created.
    pub fn probe_creation(path: &Path, len: u64) -> Result<(), String> {
        paths::check_creatable(path)?;
        check_room(&statvfs(folder(path)).map_err(|errno| explain("create it", &errno.into()))?, len)
    }

    pub fn len(&self) -> Result<u64, String> {
        match self.device {
            Some(device) => Ok(device.len),
            None => Ok(self.file.metadata().map_err(|error| explain("measure it", &error))?.len()),
        }
    }

    /// Gives a file the bytes from `from` up to `len`, and with blocks, so that no write finds the disk full.
    pub fn extend(&self, from: u64, len: u64) -> Result<(), String> {
        let had = self.len()?;
        let cannot = |error: io::Error| explain("make room in it", &error);
        check_room(&fstatvfs(&self.file).map_err(|errno| cannot(errno.into()))?, len.saturating_sub(had))?;
        let extended = match fallocate(&self.file, FallocateFlags::empty(), from as i64, (len - from) as i64)
        {
            Err(Errno::EOPNOTSUPP) => self.file.set_len(len.max(had)),
            allocated => allocated.map_err(io::Error::from),
        };
        extended.inspect_err(|_| _ = self.file.set_len(had)).map_err(cannot)
    }

    pub fn shorten(&self, len: u64) -> Result<(), String> {
        let shortened = self.device.map_or_else(|| self.file.set_len(len), |_| Ok(()));
        shortened.map_err(|error| explain("resize it", &error))
    }
}

/// Before trying, as a try would fill the file system for everybody.
fn check_room(holder: &Statvfs, len: u64) -> Result<(), String> {
    let free = holder.blocks_available().saturating_mul(holder.fragment_size());
    // A file system that counts no blocks has no limit to tell.
    if len > free && holder.blocks() > 0 {
        return Err(format!("it needs {len} more bytes, and its file system has {free} free: lower `size`"));
    }
    Ok(())
}

impl DaxDevice {
    fn of(number: u64) -> Option<Self> {
        let link = format!("/sys/dev/char/{}:{}", libc::major(number), libc::minor(number));
        let home = fs::canonicalize(link).ok()?;
        fs::read_link(home.join("subsystem")).ok().filter(|bus| bus.ends_with("dax"))?;
        Some(Self {
            len: fs::read_to_string(home.join("size")).ok()?.trim().parse().ok()?,
            is_persistent: home.iter().any(|part| part.to_string_lossy().starts_with("ndbus")),
        })
    }
}
