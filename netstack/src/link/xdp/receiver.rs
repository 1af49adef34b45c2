//! A core's receive queues, and the frames that it has given them to fill.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::sys::socket::{MsgFlags, recv};

use super::socket::{FillRing, RECEIVE_RING, ReceiveRing};
use super::sys;
use crate::link::{Part, RECEIVE_BATCH};
use crate::{Buf, FRAME_SIZE, Pool};

/// Where the kernel copies, a queue starts with this many frames: so few stay in the CPUs' caches.
const COPY_MODE_FRAMES: usize = 512;

pub(super) struct Queue {
    fill: FillRing,
    receive: ReceiveRing,
    /// How many frames it has when full, and how many it may come to have.
    depth: usize,
    max_depth: usize,
    /// How many more frames it should have.
    wanted: usize,
    /// Frames taken from it since it was last seen empty.
    backlog: usize,
}

impl Queue {
    pub(super) fn new(fill: FillRing, receive: ReceiveRing, max_depth: usize, zero_copy: bool) -> Self {
        let depth = if zero_copy { max_depth } else { max_depth.min(COPY_MODE_FRAMES) };
        Self { fill, receive, depth, max_depth, wanted: depth, backlog: 0 }
    }

    /// Deepens a queue that has come near to running out.
    #[inline]
    fn on_taken(&mut self, count: usize, emptied: bool) {
        self.wanted += count;
        self.backlog += count;
        if self.backlog + RECEIVE_BATCH >= self.depth {
            let more = self.depth.min(self.max_depth - self.depth);
            (self.depth, self.wanted, self.backlog) = (self.depth + more, self.wanted + more, 0);
        } else if emptied {
            self.backlog = 0;
        }
    }

    fn run_driver(&self) {
        // This fails while the interface is down, and then nothing is there to receive.
        let _ = recv(self.receive.socket().as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
    }
}

pub(super) struct Receiver {
    pool: Pool,
    queues: Vec<Queue>,
    /// Those of the NIC of a pair that is not in use.
    standby: Vec<Queue>,
    /// The queue that was served first last time.
    turn: usize,
    /// One for each frame of the core's share, which holds it while the kernel has it.
    slots: Box<[Option<Buf>]>,
    /// The index in the region of the first slot's frame.
    first_frame: usize,
    /// Where drives see the region.
    iova: u64,
    busy_poll: bool,
}

impl Receiver {
    /// `frames` are the indices of the pool's in the region.
    pub(super) fn new(
        pool: Pool,
        [queues, standby]: [Vec<Queue>; 2],
        frames: Range<usize>,
        busy_poll: bool,
    ) -> Self {
        let mut receiver = Self {
            queues,
            standby,
            turn: 0,
            first_frame: frames.start,
            slots: frames.map(|_| None).collect(),
            iova: pool.region().iova(),
            busy_poll,
            pool,
        };
        receiver.refill();
        receiver.discard_standby(&mut Vec::new());
        receiver
    }

    pub(super) fn depth(&self) -> usize {
        self.queues.iter().map(|queue| queue.max_depth).sum()
    }

    pub(super) fn swap_nics(&mut self) {
        std::mem::swap(&mut self.queues, &mut self.standby);
        self.turn = 0;
    }

    /// A driver that has been reset may wait to be told of the frames in its fill ring.
    pub(super) fn wake_drivers(&self) {
        self.queues.iter().chain(&self.standby).for_each(|queue| queue.fill.wake_driver());
    }

    /// Broadcasts reach the standby too. Left there they would use up its frames, which in zero-copy mode the
    /// kernel's own packets need as well.
    #[inline(never)]
    fn discard_standby(&mut self, parts: &mut Vec<Part>) {
        std::mem::swap(&mut self.queues, &mut self.standby);
        let kept = parts.len();
        for index in 0..self.queues.len() {
            self.drain(index, RECEIVE_BATCH, parts);
            parts.truncate(kept);
        }
        self.refill();
        std::mem::swap(&mut self.queues, &mut self.standby);
    }

    #[inline]
    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn receive(&mut self, parts: &mut Vec<Part>) {
        if !self.standby.is_empty() {
            self.discard_standby(parts);
        }
        let next = |index: usize, count: usize| if index + 1 == count { 0 } else { index + 1 };
        self.turn = next(self.turn, self.queues.len());
        let (mut index, mut budget) = (self.turn, RECEIVE_BATCH);
        for _ in 0..self.queues.len() {
            budget -= self.drain(index, budget, parts);
            index = next(index, self.queues.len());
        }
        // One system call at most, and only for want of work. The other queues still have their interrupts.
        if self.busy_poll && budget == RECEIVE_BATCH {
            self.queues[index].run_driver();
            self.drain(index, budget, parts);
        }
        self.refill();
    }

    /// Appends up to `limit` parts and the rest of the last one's packet. Returns how much of `limit` it used.
    #[inline]
    fn drain(&mut self, index: usize, limit: usize, parts: &mut Vec<Part>) -> usize {
        let count = self.consume(index, limit, parts);
        while count > 0 && parts.last().is_some_and(|last| last.more) {
            if self.consume(index, 1, parts) == 0 {
                // The kernel publishes whole packets, so it dropped the rest. IP will find this one too short.
                parts.last_mut().expect("a part came").more = false;
            }
        }
        count
    }

    #[inline]
    fn consume(&mut self, index: usize, limit: usize, parts: &mut Vec<Part>) -> usize {
        let queue = &mut self.queues[index];
        let (slots, first_frame) = (&mut self.slots[..], self.first_frame);
        let count = queue.receive.consume(limit, |taken| {
            parts.extend(taken.iter().map(|libc::xdp_desc { addr, len, options }| {
                let slot = &mut slots[addr as usize / FRAME_SIZE - first_frame];
                let mut buf = slot.take().expect("the kernel fills only frames that it was given");
                buf.set_range(addr as usize % FRAME_SIZE, len as usize);
                Part { buf, more: options & libc::XDP_PKT_CONTD != 0 }
            }));
        });
        queue.on_taken(count, count < limit);
        count
    }

    /// Tops the fill rings up, as far as the pool goes. In batches, as the kernel's CPU reads each change.
    #[inline]
    pub(super) fn refill(&mut self) {
        for index in 0..self.queues.len() {
            if self.queues[index].wanted >= RECEIVE_BATCH {
                self.refill_queue(index);
            }
        }
    }

    fn refill_queue(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        // The kernel may hand a frame back before it has said that the frame's entry is free.
        let count = queue.wanted.min(self.pool.available()).min(RECEIVE_RING - queue.fill.unread());
        if count == 0 {
            return;
        }
        let mut position = queue.fill.published();
        for _ in 0..count {
            let buf = self.pool.take().expect("that many are available");
            let address = buf.iova() - self.iova;
            self.slots[address as usize / FRAME_SIZE - self.first_frame] = Some(buf);
            // SAFETY: that many entries are free.
            unsafe { *queue.fill.unpublished(position) = address };
            position = position.wrapping_add(1);
        }
        // SAFETY: the frames' only references stay in `slots` until they are back.
        unsafe { queue.fill.publish(position) };
        queue.wanted -= count;
        if queue.fill.needs_wakeup() {
            queue.fill.wake_driver();
        }
    }

    pub(super) fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().chain(&self.standby).map(|queue| queue.receive.socket()).collect()
    }

    /// Sums one of the kernel's counts over the queues.
    pub(super) fn count(&self, pick: fn(libc::xdp_statistics) -> u64) -> u64 {
        let queues = self.queues.iter().chain(&self.standby);
        let statistics = queues.filter_map(|queue| sys::statistics(queue.receive.socket()).ok());
        statistics.map(pick).sum()
    }
}

impl Drop for Receiver {
    /// A frame cannot be taken back from a fill ring, and the NIC may write to it until some time after the
    /// socket has closed. So these frames never return to the pool, where a drive's data could land in them.
    fn drop(&mut self) {
        self.slots.iter_mut().filter_map(Option::take).for_each(Buf::retire);
    }
}
