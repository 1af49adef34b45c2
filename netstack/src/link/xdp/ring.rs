//! The rings that a socket shares with the kernel. Each has one producer and one consumer.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// `N` entries, each an address in the UMEM or a descriptor. Positions count up, and wrap.
pub(super) struct Ring<T, const N: usize> {
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    entries: NonNull<T>,
    /// The counter that we write: the producer's, or the consumer's.
    position: u32,
    _mapping: MmapRaw,
    socket: Arc<OwnedFd>,
}

// SAFETY: the pointers are into the ring's own mapping.
unsafe impl<T: Send, const N: usize> Send for Ring<T, N> {}

impl<T: Copy, const N: usize> Ring<T, N> {
    /// # Safety
    /// The socket has a new ring at `page`, of `N` entries of this type, and `layout` is the kernel's for it.
    pub(super) unsafe fn map(
        socket: &Arc<OwnedFd>,
        page: u64,
        layout: libc::xdp_ring_offset,
    ) -> io::Result<Self> {
        let len = layout.desc as usize + N * size_of::<T>();
        let mapping = MmapOptions::new().offset(page).len(len).populate().map_raw(socket.as_raw_fd())?;
        let at = |offset: u64| {
            NonNull::new(mapping.as_mut_ptr().wrapping_add(offset as usize)).expect("it is in the mapping")
        };
        Ok(Self {
            producer: at(layout.producer).cast(),
            consumer: at(layout.consumer).cast(),
            flags: at(layout.flags).cast(),
            entries: at(layout.desc).cast(),
            position: 0,
            _mapping: mapping,
            socket: Arc::clone(socket),
        })
    }

    #[inline]
    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    #[inline]
    fn counter(&self, counter: NonNull<AtomicU32>) -> &AtomicU32 {
        // SAFETY: it is an aligned word of the mapping, which the kernel accesses atomically.
        unsafe { counter.as_ref() }
    }

    #[inline]
    fn entry(&self, position: u32) -> NonNull<T> {
        // SAFETY: the mapping holds `N` entries.
        unsafe { self.entries.add(position as usize % N) }
    }

    /// Whether the driver must be woken to see what was published.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        // The driver sets its flag and then looks at the ring, so we must do the two in the other order.
        fence(Ordering::SeqCst);
        self.counter(self.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// Only a poll is sure to. Under busy polling a send or a receive runs the NAPI instance that the socket first
    /// saw, and no more: in some drivers that does not send, and after a reset it may be gone.
    pub(super) fn wake_driver(&self) {
        let _ = poll(&mut [PollFd::new(self.socket(), PollFlags::POLLOUT)], PollTimeout::ZERO);
    }

    /// Takes up to `limit` of the entries that the kernel has produced, and returns their count.
    #[inline]
    pub(super) fn consume(&mut self, limit: usize, take: impl FnOnce(Taken<'_, T, N>)) -> usize {
        let ready = self.counter(self.producer).load(Ordering::Acquire).wrapping_sub(self.position);
        let count = limit.min(ready as usize);
        if count > 0 {
            take(Taken { ring: self, count });
            self.position = self.position.wrapping_add(count as u32);
            self.counter(self.consumer).store(self.position, Ordering::Release);
        }
        count
    }

    /// The position after the last entry that we have published.
    #[inline]
    pub(super) fn published(&self) -> u32 {
        self.position
    }

    /// How many of those the kernel has yet to read.
    #[inline]
    pub(super) fn unread(&self) -> usize {
        self.position.wrapping_sub(self.counter(self.consumer).load(Ordering::Acquire)) as usize
    }

    /// # Safety
    /// The kernel has read what was last published in this entry.
    #[inline]
    pub(super) unsafe fn unpublished(&mut self, position: u32) -> &mut T {
        // SAFETY: the entry is ours until it is published, and any bits are a valid one.
        unsafe { self.entry(position).as_mut() }
    }

    /// # Safety
    /// The entries up to `position` name bytes that are the kernel's until it hands them back.
    #[inline]
    pub(super) unsafe fn publish(&mut self, position: u32) {
        self.position = position;
        self.counter(self.producer).store(position, Ordering::Release);
    }
}

/// Entries that the kernel has produced.
pub(super) struct Taken<'a, T, const N: usize> {
    ring: &'a Ring<T, N>,
    count: usize,
}

impl<T: Copy, const N: usize> Taken<'_, T, N> {
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = T> {
        let ring = self.ring;
        // SAFETY: the kernel leaves these entries alone until the consumer's counter has passed them.
        (0..self.count as u32)
            .map(move |index| unsafe { ring.entry(ring.position.wrapping_add(index)).read() })
    }
}
