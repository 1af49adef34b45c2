//! The frames that the NIC, TCP and the drives share.
//!
//! A [`Region`] is one mapping, cut into frames. Each core takes a [`Share`] of it and makes a [`Pool`].
//! A [`Buf`] is a counted reference to bytes of one frame, which returns to the pool with its last `Buf`.
//!
//! The counts are not atomic. That is sound because a frame belongs to one thread at a time: `Pool` and
//! `Buf` are not `Send`, and a [`Loan`], which is, can only be made from a frame's one reference.

#![allow(unsafe_code)]

mod buf;
mod region;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::Arc;

pub use buf::Buf;
pub use region::{Region, Share};

/// A frame holds one packet, or one page of a drive's data.
pub const FRAME_SIZE: usize = 4096;

/// The home of a frame that is never used again.
const RETIRED: u16 = u16::MAX;

/// What is known of one frame. Only the thread that holds the frame touches the cells.
struct Frame {
    bytes: *mut u8,
    iova: u64,
    /// The pool that takes the frame when its last reference goes.
    shelf: Cell<*const Shelf>,
    next_free: Cell<*const Frame>,
    references: Cell<u32>,
    /// The share that the frame is part of.
    home: Cell<u16>,
}

/// A pool's state. It lives until the last pool handle and the last frame taken from it are gone.
struct Shelf {
    region: Arc<Region>,
    share: u16,
    capacity: usize,
    /// A stack, so that the frame taken next is the one most likely to be in the cache.
    free: Cell<*const Frame>,
    available: Cell<usize>,
    /// Frames of other shares that this core has finished with.
    to_return: Cell<*const Frame>,
    users: Cell<usize>,
}

fn push(list: &Cell<*const Frame>, frame: &Frame) {
    frame.next_free.set(list.replace(frame));
}

#[inline]
fn pop(list: &Cell<*const Frame>) -> Option<&Frame> {
    // SAFETY: lists hold only frames of the shelf's region, which the shelf keeps alive.
    let frame = unsafe { list.get().as_ref()? };
    list.set(frame.next_free.get());
    Some(frame)
}

impl Shelf {
    #[inline]
    fn put(&self, frame: &Frame) {
        if frame.home.get() == self.share {
            push(&self.free, frame);
            self.available.set(self.available.get() + 1);
        } else if frame.home.get() != RETIRED {
            push(&self.to_return, frame);
        }
    }

    /// # Safety
    /// The caller gives up one count of `users` that it holds, and does not use the shelf again.
    #[inline]
    unsafe fn leave(shelf: *const Self) {
        // SAFETY: the caller's count has kept the shelf alive until here.
        let users = unsafe { &(*shelf).users };
        users.set(users.get() - 1);
        if users.get() == 0 {
            // SAFETY: nothing else refers to the shelf.
            unsafe { Self::destroy(shelf) }
        }
    }

    /// # Safety
    /// Nothing else refers to the shelf.
    #[cold]
    unsafe fn destroy(shelf: *const Self) {
        // SAFETY: `Pool::new` made the box, and the caller is its last user.
        drop(unsafe { Box::from_raw(shelf.cast_mut()) });
    }
}

/// One core's frames. Clones are handles to the same frames.
pub struct Pool {
    shelf: NonNull<Shelf>,
}

impl Pool {
    pub fn new(share: Share) -> Self {
        let shelf = Box::leak(Box::new(Shelf {
            region: share.region,
            share: share.id,
            capacity: share.frames.len(),
            free: Cell::new(ptr::null()),
            available: Cell::new(0),
            to_return: Cell::new(ptr::null()),
            users: Cell::new(1),
        }));
        for frame in shelf.region.frames[share.frames].iter().rev() {
            frame.home.set(share.id);
            shelf.put(frame);
        }
        Self { shelf: NonNull::from(shelf) }
    }

    #[inline]
    fn shelf(&self) -> &Shelf {
        // SAFETY: this handle counts as a user.
        unsafe { self.shelf.as_ref() }
    }

    /// Takes a whole frame. It holds whatever its last user left there.
    #[inline]
    pub fn take(&self) -> Option<Buf> {
        let shelf = self.shelf();
        let frame = pop(&shelf.free)?;
        shelf.available.set(shelf.available.get() - 1);
        Some(self.hold(frame))
    }

    #[inline]
    fn hold(&self, frame: &Frame) -> Buf {
        let shelf = self.shelf();
        shelf.users.set(shelf.users.get() + 1);
        frame.shelf.set(self.shelf.as_ptr());
        frame.references.set(1);
        Buf::whole(frame)
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.shelf().available.get()
    }

    pub fn capacity(&self) -> usize {
        self.shelf().capacity
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.shelf().region
    }

    /// Whether `buf` lies in this pool's region, so that a link on that region can send it.
    #[inline]
    pub(crate) fn shares_region_with(&self, buf: &Buf) -> bool {
        self.region().frames.as_ptr_range().contains(&ptr::from_ref(buf.frame()))
    }

    /// Turns a frame's only reference into something that can cross to another core.
    pub fn lend(&self, buf: Buf) -> Loan {
        assert!(buf.is_unique() && self.shares_region_with(&buf));
        let loan = self.loan(buf.frame(), buf.headroom(), buf.len());
        let shelf = buf.frame().shelf.get();
        std::mem::forget(buf);
        // SAFETY: the forgotten `Buf` held this count.
        unsafe { Shelf::leave(shelf) };
        loan
    }

    fn loan(&self, frame: &Frame, offset: usize, len: usize) -> Loan {
        let region = self.region();
        let index = (frame.bytes.addr() - region.as_ptr().addr()) / FRAME_SIZE;
        Loan {
            region: region.id,
            index: index as u32,
            offset: offset as u16,
            len: len as u16,
            home: frame.home.get(),
        }
    }

    /// Takes a frame from another core. Dropping the result is how a pool takes its own frame back.
    pub fn accept(&self, loan: Loan) -> Buf {
        assert_eq!(loan.region, self.region().id);
        let mut buf = self.hold(&self.region().frames[loan.index as usize]);
        buf.set_range(loan.offset.into(), loan.len.into());
        buf
    }

    /// A borrowed frame that this core has finished with, to be sent to [`Loan::home`].
    #[inline]
    pub(crate) fn next_to_return(&self) -> Option<Loan> {
        pop(&self.shelf().to_return).map(|frame| self.loan(frame, 0, 0))
    }
}

impl Clone for Pool {
    fn clone(&self) -> Self {
        self.shelf().users.set(self.shelf().users.get() + 1);
        Self { shelf: self.shelf }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this handle held a count, and is going.
        unsafe { Shelf::leave(self.shelf.as_ptr()) }
    }
}

/// A frame on its way between cores. Dropping one loses the frame.
#[must_use]
#[derive(Debug)]
pub struct Loan {
    region: u32,
    index: u32,
    offset: u16,
    len: u16,
    home: u16,
}

impl Loan {
    /// The share that the frame belongs to, counting in the order that shares were made.
    pub fn home(&self) -> usize {
        self.home.into()
    }
}
