//! libibverbs and librdmacm, loaded when they are first needed, behind types that free what they make.
//! Each keeps alive what it was made from.

#![allow(unsafe_code)]

mod abi;
mod cm;
mod device;
mod pair;
mod queues;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(super) use self::cm::{Channel, Event, EventKind, Id, Parameters};
pub(super) use self::device::{Alarm, Device, Domain};
pub(super) use self::pair::{PairShape, QueuePair};
pub(super) use self::queues::Queues;

/// For a call that returns null and sets `errno`.
fn made<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// For a call that returns the error's number, or -1 and sets `errno`.
fn done(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(result)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The descriptor must stay open for as long as the result is used.
fn without_blocking<'a>(descriptor: c_int) -> io::Result<std::os::fd::BorrowedFd<'a>> {
    // SAFETY: the callers own what owns it.
    let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
    nix::fcntl::fcntl(descriptor, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
    Ok(descriptor)
}
