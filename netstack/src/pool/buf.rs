//! A counted reference to bytes of one frame.

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;

use super::{FRAME_SIZE, Frame, RETIRED, Shelf};
use crate::checksum::{self, Sum};

/// Bytes of one frame. Clones share the frame; only a frame's sole reference may write to it.
///
/// Whoever gives the bytes to a device keeps the `Buf` until the device is done with them.
pub struct Buf {
    frame: NonNull<Frame>,
    offset: u16,
    len: u16,
    /// The Internet checksum of the bytes, if it was taken while they were written.
    sum: Option<Sum>,
}

impl Buf {
    #[inline]
    pub(super) fn whole(frame: &Frame) -> Self {
        Self { frame: NonNull::from(frame), offset: 0, len: FRAME_SIZE as u16, sum: None }
    }

    #[inline]
    pub(super) fn frame(&self) -> &Frame {
        // SAFETY: a held frame keeps its shelf alive, and the shelf the region.
        unsafe { self.frame.as_ref() }
    }

    #[inline]
    pub fn is_unique(&self) -> bool {
        self.frame().references.get() == 1
    }

    /// Where drives see the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.frame().iova + u64::from(self.offset)
    }

    /// Bytes of the frame before this range.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.offset.into()
    }

    /// Bytes of the frame after this range.
    #[inline]
    pub fn tailroom(&self) -> usize {
        FRAME_SIZE - self.headroom() - usize::from(self.len)
    }

    /// Points the frame's only reference at any bytes of the frame.
    #[inline]
    pub fn set_range(&mut self, offset: usize, len: usize) {
        assert!(self.is_unique() && offset <= FRAME_SIZE && len <= FRAME_SIZE - offset);
        (self.offset, self.len, self.sum) = (offset as u16, len as u16, None);
    }

    /// Drops the first `count` bytes.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        assert!(count <= self.len.into());
        (self.offset, self.len, self.sum) = (self.offset + count as u16, self.len - count as u16, None);
    }

    /// Keeps at most the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        if len < self.len.into() {
            (self.len, self.sum) = (len as u16, None);
        }
    }

    /// Another reference, to `len` bytes from `start`.
    #[inline]
    pub fn slice(&self, start: usize, len: usize) -> Self {
        assert!(start <= self.len.into() && len <= usize::from(self.len) - start);
        let mut slice = self.clone();
        if len != self.len.into() {
            (slice.offset, slice.len, slice.sum) = (self.offset + start as u16, len as u16, None);
        }
        slice
    }

    /// The bytes, to write. This must be the frame's only reference.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.sum = None;
        let (offset, len) = (self.headroom(), usize::from(self.len));
        &mut self.frame_mut()[offset..offset + len]
    }

    #[inline]
    fn frame_mut(&mut self) -> &mut [u8; FRAME_SIZE] {
        assert!(self.is_unique());
        // SAFETY: no other reference to the frame exists, and none can be made while this borrow lasts.
        unsafe { &mut *self.frame().bytes.cast() }
    }

    /// Fills the range from `source`, taking the checksum in the same pass.
    #[inline]
    pub fn copy_from(&mut self, source: &[u8]) {
        self.sum = Some(checksum::copy(self.bytes_mut(), source));
    }

    /// Appends as much of `source` as the frame has room for, and returns how much that was.
    #[inline]
    pub fn append(&mut self, source: &[u8]) -> usize {
        let count = source.len().min(self.tailroom());
        let end = self.headroom() + usize::from(self.len);
        self.frame_mut()[end..end + count].copy_from_slice(&source[..count]);
        (self.len, self.sum) = (self.len + count as u16, None);
        count
    }

    /// The same, and also returns the checksum of what was appended.
    #[inline]
    pub(crate) fn append_summing(&mut self, source: &[u8]) -> (usize, Sum) {
        let count = source.len().min(self.tailroom());
        let end = self.headroom() + usize::from(self.len);
        let sum = checksum::copy(&mut self.frame_mut()[end..end + count], &source[..count]);
        (self.len, self.sum) = (self.len + count as u16, None);
        (count, sum)
    }

    /// Keeps the frame out of every pool for good, as a NIC may still use it. The region can still be freed.
    pub(crate) fn retire(self) {
        self.frame().home.set(RETIRED);
    }

    /// Asks the CPU to fetch up to the first `len` bytes.
    #[inline]
    pub(crate) fn prefetch(&self, len: usize) {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing, wherever it points.
            let fetch =
                |at: usize| unsafe { _mm_prefetch::<_MM_HINT_T0>(self.as_ptr().wrapping_add(at).cast()) };
            let (mut at, len) = (0, len.min(self.len.into()));
            while at + 384 < len {
                (0..8).for_each(|line| fetch(at + 64 * line));
                at += 512;
            }
            while at < len {
                (0..2).for_each(|line| fetch(at + 64 * line));
                at += 128;
            }
        }
    }

    /// The Internet checksum of the bytes.
    #[inline]
    pub(crate) fn sum(&self) -> Sum {
        self.sum.unwrap_or_else(|| checksum::of(self))
    }

    /// Lets `fill` write to the frame ahead of the range and behind it, and returns a second reference that
    /// spans `before` and `after` bytes more. This is how a frame is sent in place.
    #[inline]
    pub(crate) fn enclose(
        &mut self,
        before: usize,
        after: usize,
        fill: impl FnOnce(&mut [u8], &mut [u8]),
    ) -> Self {
        let (start, len) = (self.headroom(), usize::from(self.len));
        let (head, rest) = self.frame_mut().split_at_mut(start);
        assert!(before <= start && len + after <= rest.len());
        fill(head, &mut rest[len..]);
        let mut all = self.clone();
        (all.offset, all.len, all.sum) = ((start - before) as u16, (before + len + after) as u16, None);
        all
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the frame, and writing needs the only reference, mutably borrowed.
        unsafe { std::slice::from_raw_parts(self.frame().bytes.add(self.offset.into()), self.len.into()) }
    }
}

impl Clone for Buf {
    #[inline]
    fn clone(&self) -> Self {
        let references = &self.frame().references;
        references.set(references.get().strict_add(1));
        Self { frame: self.frame, offset: self.offset, len: self.len, sum: self.sum }
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        let frame = self.frame();
        let references = frame.references.get() - 1;
        frame.references.set(references);
        if references == 0 {
            let shelf = frame.shelf.get();
            // SAFETY: a held frame counts as a user of its shelf, and that count is given up last.
            unsafe {
                (*shelf).put(frame);
                Shelf::leave(shelf);
            }
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes at {:#x})", self.len, self.iova())
    }
}
