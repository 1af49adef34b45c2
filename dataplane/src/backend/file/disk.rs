//! Finds, creates, locks and measures the file or block device.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use shunt_netstack::FRAME_SIZE;

use crate::backend::open::whole_blocks;
use crate::backend::paths::{self, PathEntry, explain, folder, shown};
use crate::backend::upkeep::{Size, Upkeep, refuse_shrinking};

/// What all cores share.
pub(super) struct Disk {
    pub file: File,
    pub block_size: u32,
    /// When it was opened.
    pub blocks: u64,
    pub direct: bool,
    read_only: bool,
    path: PathBuf,
    kind: Kind,
    /// The kernel reports lost writes once, and then calls the file clean.
    lost_writes: AtomicBool,
}

impl Disk {
    pub fn open(entry: PathEntry) -> Result<Self, String> {
        let PathEntry { path, size, block_size, read_only } = entry;
        let (kind, file) = match Kind::of(path)? {
            Some(kind) => (kind, kind.open(path, !read_only)?),
            None => (Kind::File, create(path, size_to_create(size, block_size)?)?),
        };
        // A device is held by O_EXCL. Its lock, which udev may have for a moment, only tells `probe`.
        paths::lock(&file).or_else(|refusal| if kind == Kind::Device { Ok(()) } else { Err(refusal) })?;
        // A device's stable name, under /dev/disk, links to one that changes from boot to boot.
        let path = if kind == Kind::Device { std::path::absolute(path) } else { path.canonicalize() };
        Ok(Self {
            block_size,
            blocks: measure(&file, size, block_size)?,
            direct: go_direct(&file, block_size),
            file,
            path: path.map_err(|error| explain("resolve its path", &error))?,
            kind,
            read_only,
            lost_writes: AtomicBool::new(false),
        })
    }

    /// Returns the bytes that it has added.
    fn grow(&self, size: u64) -> Result<u64, String> {
        whole_blocks(size, self.block_size)?;
        let found = self.file.metadata().map_err(|error| explain("measure it", &error))?.len();
        refuse_shrinking(found, size)?;
        if size == found {
            return Ok(0);
        }
        if self.read_only {
            return Err("it was opened read-only: enlarge it first, such as with `truncate`".into());
        }
        self.set_len(size).map(|()| size - found)
    }

    fn set_len(&self, size: u64) -> Result<(), String> {
        self.file.set_len(size).map_err(|error| explain("resize it", &error))?;
        // A failure here may also be the only word of lost writes.
        self.file.sync_all().map_err(|error| {
            self.note_lost_writes();
            explain("save its new size", &error)
        })
    }

    pub fn identity(&self) -> String {
        stored(&self.path)
    }

    pub fn name(&self) -> String {
        self.kind.name(&self.path)
    }

    pub fn describe(&self) -> String {
        format!("{}, {}", self.name(), mode(self.direct))
    }

    /// The file opened anew. The kernel reports an error once to each opening, so a flush through this one
    /// cannot succeed because something else was told first.
    pub fn sync_handle(&self) -> Result<File, String> {
        let inode = |file: &File| file.metadata().map(|found: Metadata| (found.dev(), found.ino()));
        let reopen = || {
            let handle = File::open(&self.path)?;
            let same = inode(&handle)? == inode(&self.file)?;
            if same { Ok(handle) } else { Err(io::Error::other("it has just been replaced")) }
        };
        reopen().map_err(|error| format!("{}: {}", self.name(), explain("open it again", &error)))
    }

    pub fn has_lost_writes(&self) -> bool {
        self.lost_writes.load(Ordering::Acquire)
    }

    /// Whether this is news.
    pub fn note_lost_writes(&self) -> bool {
        !self.lost_writes.swap(true, Ordering::AcqRel)
    }

    pub fn sync(&self) -> Result<(), String> {
        let cause = match self.file.sync_data() {
            Ok(()) if !self.has_lost_writes() => return Ok(()),
            Ok(()) => "an earlier flush failed".into(),
            Err(error) => error.to_string(),
        };
        Err(format!("{}: writes may have been lost ({cause}): see `dmesg`, and check the data", self.name()))
    }
}

impl Upkeep for Disk {
    fn resize(&self, size: Option<u64>) -> Result<Size, String> {
        let grown = size.filter(|_| self.kind == Kind::File).map_or(Ok(0), |size| self.grow(size));
        let found = grown
            .and_then(|added| Ok(Size { added, ..Size::of(measure(&self.file, size, self.block_size)?) }));
        found.map_err(|refusal| format!("{}: {refusal}", self.name()))
    }

    fn is_at(&self, path: &Path) -> bool {
        let rdev = |found: io::Result<Metadata>| found.ok().map(|found| found.rdev());
        match self.kind {
            Kind::File => paths::leads_to(path, &self.file),
            Kind::Device => rdev(path.metadata()).is_some_and(|it| Some(it) == rdev(self.file.metadata())),
        }
    }

    fn take_back(&self, size: &Size) -> Result<(), String> {
        if size.added == 0 {
            return Ok(());
        }
        let was = size.blocks * u64::from(self.block_size) - size.added;
        self.set_len(was).map_err(|refusal| format!("{}: {refusal}", self.name()))
    }
}

/// What [`Disk::identity`] would be, if `path` were opened.
pub(in crate::backend) fn identify(path: &Path) -> Option<String> {
    let resolved = match Kind::of(path).ok()? {
        Some(Kind::Device) => std::path::absolute(path).ok()?,
        Some(Kind::File) => path.canonicalize().ok()?,
        None => folder(path).canonicalize().ok()?.join(path.file_name()?),
    };
    Some(stored(&resolved))
}

/// As the state has it. By bytes, since what counts as printable grows with Unicode.
fn stored(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().escape_ascii().to_string()
}

pub(super) fn probe(entry: PathEntry) -> Result<String, String> {
    let PathEntry { path, size, block_size, .. } = entry;
    let Some(kind) = Kind::of(path)? else {
        size_to_create(size, block_size)?;
        paths::check_creatable(path)?;
        return Ok(format!("{}, to be created", Kind::File.name(path)));
    };
    entry.check_access()?;
    let file = File::open(path).map_err(|error| explain("open it", &error))?;
    measure(&file, size, block_size)?;
    let description = format!("{}, {}", kind.name(path), mode(go_direct(&file, block_size)));
    if !paths::lock_to_read(&file) {
        return Ok(format!("{description}, now in use by another process"));
    }
    kind.open(path, false).map(|_| description)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    File,
    Device,
}

impl Kind {
    /// `None` if nothing is there.
    fn of(path: &Path) -> Result<Option<Self>, String> {
        match paths::look_at(path, "lsblk -p")? {
            Some(found) if found.is_file() => Ok(Some(Self::File)),
            Some(found) if found.file_type().is_block_device() => Ok(Some(Self::Device)),
            Some(_) => Err("it is neither a file nor a block device: set `path` to one".into()),
            None => Ok(None),
        }
    }

    fn open(self, path: &Path, write: bool) -> Result<File, String> {
        let exclusive = if self == Self::Device { libc::O_EXCL } else { 0 };
        let file = File::options().read(true).write(write).custom_flags(exclusive).open(path);
        file.map_err(|error| explain("open it", &error))
    }

    fn name(self, path: &Path) -> String {
        format!("{} {}", if self == Self::Device { "block device" } else { "file" }, shown(path))
    }
}

fn size_to_create(size: Option<u64>, block_size: u32) -> Result<u64, String> {
    let size = paths::size_to_create(size)?;
    whole_blocks(size, block_size).map(|_| size)
}

/// A sparse file that only its owner can read, and that a power cut cannot take back.
fn create(path: &Path, size: u64) -> Result<File, String> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    let file = file.map_err(|error| explain("create it", &error))?;
    let settle = || {
        file.set_len(size)?;
        file.sync_all()?;
        File::open(folder(path))?.sync_all()
    };
    if let Err(error) = settle() {
        // Left behind, it would be refused for its size at the next start.
        let _ = fs::remove_file(path);
        return Err(explain("create it", &error));
    }
    Ok(file)
}

/// The whole blocks that it holds.
fn measure(mut file: &File, size: Option<u64>, block_size: u32) -> Result<u64, String> {
    let found = file.seek(SeekFrom::End(0)).map_err(|error| explain("measure it", &error))?;
    paths::check_size(found, size)?;
    if found < block_size.into() {
        return Err(format!(
            "its {found} bytes are less than a block: enlarge it, such as with `truncate -s 1G`"
        ));
    }
    Ok(found / u64::from(block_size))
}

/// Turns O_DIRECT on, if it works for single blocks.
fn go_direct(file: &File, block_size: u32) -> bool {
    // A trial would not tell, as reading a hole succeeds at any alignment. A page is enough everywhere.
    let alignment = direct_alignment(file).unwrap_or(FRAME_SIZE as u32);
    (1..=block_size).contains(&alignment) && fcntl(file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok()
}

/// What O_DIRECT needs of offsets, lengths and addresses, or 0 if it cannot be used. Linux 6.1 began to say.
#[allow(unsafe_code)]
fn direct_alignment(file: &File) -> Option<u32> {
    // SAFETY: the structure is all integers, and the kernel writes nothing but it.
    let (result, found) = unsafe {
        let mut found: libc::statx = std::mem::zeroed();
        let (fd, mask) = (file.as_raw_fd(), libc::STATX_DIOALIGN);
        (libc::statx(fd, c"".as_ptr(), libc::AT_EMPTY_PATH, mask, &raw mut found), found)
    };
    (result == 0 && found.stx_mask & libc::STATX_DIOALIGN != 0)
        .then(|| found.stx_dio_offset_align.max(found.stx_dio_mem_align))
}

fn mode(direct: bool) -> &'static str {
    if direct { "O_DIRECT" } else { "buffered" }
}
