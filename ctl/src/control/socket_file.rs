//! The socket's place in the file system: private, held by one shunt, and taken back from a dead one.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::OFlag;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

use super::{client, is_safe_to_rely_on};

/// Dropping it removes the socket.
pub struct SocketFile {
    path: PathBuf,
    /// Another shunt's socket was there.
    pub was_left: bool,
    /// The file stays: removing it would let two shunts each lock their own.
    _lock: File,
}

impl SocketFile {
    pub fn listen(path: &Path) -> Result<(Self, UnixListener)> {
        let shown = path.display();
        let cannot_create = || format!("cannot create the control socket {shown}");
        prepare_folder(path).with_context(cannot_create)?;
        let is_socket = fs::symlink_metadata(path).ok().map(|found| found.file_type().is_socket());
        ensure!(is_socket != Some(false), "{shown} exists and is not a socket: set another `control_socket`");

        let lock = open_lock(path).with_context(cannot_create)?;
        crate::restart::patiently(is_socket.is_some(), || match lock.try_lock() {
            Ok(()) => remove_if_stale(path),
            Err(TryLockError::WouldBlock) => {
                bail!("another shunt is running at {shown}: stop it, or set another `control_socket`")
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_create),
        })?;
        let listener = bind_privately(path).with_context(cannot_create)?;
        Ok((Self { path: path.into(), was_left: is_socket.is_some(), _lock: lock }, listener))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Whoever owns the folder could put a socket of their own in our place.
fn prepare_folder(path: &Path) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let owner = fs::symlink_metadata(folder)?.uid().into();
    ensure!(is_safe_to_rely_on(owner), "its folder belongs to another user");
    Ok(())
}

fn open_lock(socket: &Path) -> io::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let mut options = OpenOptions::new();
    options
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(flags.bits())
        .open(socket.with_added_extension("lock"))
}

fn remove_if_stale(path: &Path) -> Result<()> {
    let shown = path.display();
    match client::connect(path) {
        Ok(_) => bail!("another program is listening at {shown}: set another `control_socket`"),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).with_context(|| format!("cannot remove the stale socket {shown}"))
        }
        Err(error) => Err(error).with_context(|| format!("cannot tell whether {shown} is in use")),
    }
}

/// Linux gives the file the socket's own mode, so it is never open to others, whatever the umask.
fn bind_privately(path: &Path) -> io::Result<UnixListener> {
    let listener = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}
