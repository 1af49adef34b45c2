//! Wakes a thread that may be asleep, at no cost in system calls while it is awake.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use nix::sys::eventfd::EfdFlags;

use crate::sync::{AtomicBool, EventFd, fence};

/// The sleeper calls `doze`, looks for work once more, sleeps on the descriptor, and calls `wake`. Whoever
/// has left it work calls `ring`.
pub struct Bell {
    asleep: AtomicBool,
    event: EventFd,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { asleep: AtomicBool::new(false), event })
    }

    #[inline]
    pub fn ring(&self) {
        // With the fence in `doze`: either we see the sleeper, or it sees our work.
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            // Fails only when the count is full, and then the descriptor is readable already.
            let _ = self.event.write(1);
        }
    }

    pub fn doze(&self) {
        // A ring that came too late for the last sleep would cut this one short. Failing means there is none.
        let _ = self.event.read();
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn wake(&self) {
        if self.asleep.load(Ordering::Relaxed) {
            self.asleep.store(false, Ordering::Relaxed);
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
