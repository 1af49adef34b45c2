//! A core's send queue, and the frames that the NIC has yet to finish with.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};

use super::socket::{SEND_RING, SendRings};
use crate::link::{LinkInfo, Part, REQUEST_LEN, checksum_request};
use crate::{Buf, FRAME_SIZE, MICROSECOND, MILLISECOND, Nanos};

/// In copy mode.
const FRAMES_PER_KICK: usize = 32;
/// A flush kicks at most this often, so that receiving gets its turn.
const KICKS: usize = 8;
/// Nothing announces a completion, so the core polls for it. Once none has come for this long, as when the link
/// is down, the core may sleep,
const STALL: Nanos = 500 * MICROSECOND;
/// and looks again this often.
const RETRY: Nanos = MILLISECOND;

impl SendRings {
    /// Whether the kernel has yet to read something that was published.
    #[inline]
    fn has_unread(&self) -> bool {
        self.send.unread() > 0
    }

    #[inline]
    fn kick(&self) -> nix::Result<usize> {
        send(self.send.socket().as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT)
    }
}

pub(super) struct Sender {
    ring: SendRings,
    /// Where drives see the region, which turns a `Buf` into an address in the UMEM.
    iova: u64,
    zero_copy: bool,
    max_parts: usize,
    offload: bool,
    /// The last packet that was published asked for no checksum.
    follows_plain: bool,
    /// Ring positions: after the last part, and after the last whole packet.
    written: u32,
    whole: u32,
    /// Parts that are queued or on their way, the oldest first, with the index of their frame. A completion is
    /// matched by that, as some kernels lose the low bit of its address.
    held: VecDeque<(usize, Buf)>,
    /// When the NIC last finished with a part, or was given one while it had none.
    moved_at: Nanos,
    retry_at: Option<Nanos>,
}

impl Sender {
    pub(super) fn new(ring: SendRings, iova: u64, zero_copy: bool, info: LinkInfo) -> Self {
        Self {
            ring,
            iova,
            zero_copy,
            max_parts: info.max_parts,
            offload: info.checksum_offload,
            follows_plain: false,
            written: 0,
            whole: 0,
            held: VecDeque::with_capacity(SEND_RING),
            moved_at: 0,
            retry_at: None,
        }
    }

    pub(super) fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        SEND_RING - self.held.len()
    }

    #[inline]
    pub(super) fn send(&mut self, Part { buf, more }: Part) {
        // The kernel skips a bad descriptor with no completion, and its frame would be held for ever.
        let earlier_parts = self.written.wrapping_sub(self.whole) as usize;
        assert!(self.room() > 0 && !buf.is_empty() && earlier_parts < self.max_parts);
        let addr = buf.iova() - self.iova;
        let options = if more { libc::XDP_PKT_CONTD } else { 0 };
        // SAFETY: fewer than `SEND_RING` parts are unfinished.
        unsafe {
            *self.ring.send.unpublished(self.written) =
                libc::xdp_desc { addr, len: buf.len() as u32, options }
        };
        self.held.push_back((addr as usize / FRAME_SIZE, buf));
        self.written = self.written.wrapping_add(1);
        if !more {
            self.whole = self.written;
        }
    }

    /// Returns whether it should be called again soon.
    #[inline]
    pub(super) fn flush(&mut self, now: Nanos) -> bool {
        if self.held.is_empty() {
            return false;
        }
        if self.with_kernel() == 0 {
            self.moved_at = now;
        }
        let end = if self.offload { self.attach_requests(true) } else { self.whole };
        let fresh = self.publish(end);
        if self.zero_copy {
            self.wake_driver(fresh);
        } else {
            self.copy_out();
        }
        if self.complete() {
            self.moved_at = now;
        }
        let waiting = self.held.len() > self.written.wrapping_sub(self.whole) as usize;
        let stalled = waiting && now >= self.moved_at + STALL;
        self.retry_at = stalled.then_some(now + RETRY);
        waiting && !stalled
    }

    /// Returns whether there was anything new.
    #[inline]
    fn publish(&mut self, end: u32) -> bool {
        let fresh = self.ring.send.published() != end;
        if fresh {
            // SAFETY: `held` keeps the parts from being written to until they complete, or are retired.
            unsafe { self.ring.send.publish(end) };
        }
        fresh
    }

    /// Turns the request at the start of each new packet into its metadata, and returns where it stopped.
    ///
    /// mlx5 treats a burst as its first packet asks. So with `keep_apart`, a packet that needs its checksum
    /// waits until one before it that needs none has gone.
    #[inline(never)]
    fn attach_requests(&mut self, keep_apart: bool) -> u32 {
        let (mut position, mut is_first) = (self.ring.send.published(), true);
        let count = self.whole.wrapping_sub(position) as usize;
        for (ahead, (_, buf)) in self.held.iter().enumerate().skip(self.with_kernel()).take(count) {
            // SAFETY: `send` has written this entry since it was last published.
            let descriptor = unsafe { self.ring.send.unpublished(position) };
            if is_first {
                assert!(buf.len() > REQUEST_LEN);
                let is_plain = buf.starts_with(&checksum_request(None));
                if keep_apart && self.follows_plain && !is_plain && ahead > 0 {
                    break;
                }
                self.follows_plain = is_plain;
                descriptor.addr += REQUEST_LEN as u64;
                descriptor.len -= REQUEST_LEN as u32;
                descriptor.options |= libc::XDP_TX_METADATA;
            } else {
                assert!(buf.headroom() >= REQUEST_LEN);
            }
            is_first = descriptor.options & libc::XDP_PKT_CONTD == 0;
            position = position.wrapping_add(1);
        }
        position
    }

    /// As many flushes as a full ring takes.
    pub(super) fn flush_all(&mut self, now: Nanos) {
        if self.offload {
            let end = self.attach_requests(false);
            self.publish(end);
        }
        for _ in 0..SEND_RING.div_ceil(KICKS * FRAMES_PER_KICK) {
            self.flush(now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Nanos> {
        self.retry_at
    }

    #[inline]
    fn with_kernel(&self) -> usize {
        self.held.len() - self.written.wrapping_sub(self.ring.send.published()) as usize
    }

    fn copy_out(&self) {
        for _ in 0..KICKS {
            // EAGAIN is the end of a kick's batch, and EBUSY a packet that the device dropped.
            if !self.ring.has_unread() || !matches!(self.ring.kick(), Err(Errno::EAGAIN | Errno::EBUSY)) {
                break;
            }
        }
    }

    fn wake_driver(&mut self, fresh: bool) {
        if !self.ring.send.needs_wakeup() || !self.ring.has_unread() {
            return;
        }
        // Errors are those of a link that is down, and the next flush tries again.
        if fresh {
            let _ = self.ring.kick();
        }
        if self.ring.has_unread() {
            self.ring.send.wake_driver();
        }
    }

    /// Lets go of what the NIC has finished with, and returns whether there was any.
    fn complete(&mut self) -> bool {
        let held = &mut self.held;
        let count = self.ring.completion.consume(SEND_RING, |taken| {
            for address in taken.iter() {
                // Nearly always the first, but in copy mode packets can finish out of order.
                let index = held.iter().position(|(frame, _)| *frame == address as usize / FRAME_SIZE);
                held.remove(index.expect("the kernel completes only what it was given"));
            }
        });
        count > 0
    }
}

impl Drop for Sender {
    /// The NIC may read a part until some time after the socket has closed, and would send what the frame's
    /// next user wrote there.
    fn drop(&mut self) {
        let with_kernel = self.with_kernel();
        self.held.drain(..with_kernel).for_each(|(_, buf)| buf.retire());
    }
}
