//! The receiving half: reassembly behind holes, and when and what to acknowledge.

use std::collections::VecDeque;

use super::{Context, Flags, Reassembly, Segment, distance};
use crate::{Buf, Event, MICROSECOND, MILLISECOND, Nanos};

pub(super) const WINDOW_SCALE: u8 = 7;
const SCALED_WINDOW: u32 = 4 << 20;

const MAX_HOLES: usize = 64;
/// A segment this short is copied onto the one before it rather than keep a frame of its own.
const COMPACT_BELOW: usize = 512;

/// An ACK waits this long for a response to ride on: less if the peer may be waiting to send more.
const ACK_DELAY: Nanos = 500 * MICROSECOND;
const BULK_ACK_DELAY: Nanos = 100 * MICROSECOND;
/// At first and after congestion: below a sender's initial window of ten. It grows by one with each such ACK,
const SEGMENTS_PER_ACK: u8 = 8;
/// until an ACK is for as much as one from a receiver that merges segments.
const BYTES_PER_ACK: u64 = 64 << 10;
const MAX_SEGMENTS_PER_ACK: u8 = 48;
/// After a pause as long as its least time-out, a sender may be back at its initial window (RFC 5681, 4.1).
const PEER_RESTARTS_AFTER: Nanos = 200 * MILLISECOND;
/// A short response waits this long for others to join it, if the peer is in the middle of a burst.
const BURST_WAIT: Nanos = 50 * MICROSECOND;
/// After a loss the peer's window is small, so this many segments are acknowledged without delay.
const QUICK_ACKS: u8 = 16;

#[derive(Clone, Copy, Debug)]
struct Block {
    start: u64,
    end: u64,
    /// Higher for the block that grew last.
    recency: u64,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// The sequence number of offset 0.
    pub origin: u32,
    pub next: u64,
    /// What our last ACK said.
    pub acknowledged: u64,
    pub window: u32,
    /// The offset of the peer's FIN, once seen.
    fin: Option<u64>,
    /// Data behind holes, by offset. Pieces ascend and never overlap.
    held: VecDeque<(u64, Buf)>,
    /// Whose share of the stack's frames that is.
    group: u8,
    /// The same data as runs, ascending.
    blocks: Vec<Block>,
    /// Since when the first hole has not shrunk.
    hole_since: Nanos,
    duplicate: Option<(u64, u64)>,
    /// ACKs to send at once. More than one only for a peer that has to count them.
    pub acks_owed: u8,
    pub ack_at: Option<Nanos>,
    unacknowledged_segments: u8,
    /// Added to `SEGMENTS_PER_ACK`.
    ack_stretch: u8,
    /// When a segment last came with all before it acknowledged.
    run_began: Nanos,
    quick_acks: u8,
    /// The last segment came in order and without PSH, so more is on its way.
    in_burst: bool,
    /// Our ACKs carry ECE.
    pub echo_congestion: bool,
    /// Echo each mark as it comes (RFC 8257), not until the peer has reacted (RFC 3168).
    pub exact_echo: bool,
}

impl Receiver {
    pub fn new(peer_initial_sequence: u32, scaled: bool) -> Self {
        let window = if scaled { SCALED_WINDOW } else { u16::MAX.into() };
        Self { origin: peer_initial_sequence.wrapping_add(1), window, ..Self::default() }
    }

    #[inline]
    pub fn sequence(&self, offset: u64) -> u32 {
        self.origin.wrapping_add(offset as u32)
    }

    /// The offset nearest to `next` that has this sequence number.
    #[inline]
    pub fn offset(&self, sequence: u32) -> i64 {
        self.next as i64 + distance(sequence, self.sequence(self.next))
    }

    #[inline]
    pub fn is_in_window(&self, offset: i64) -> bool {
        (0..=i64::from(self.window)).contains(&(offset - self.next as i64))
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        self.fin.is_some_and(|fin| self.next > fin)
    }

    #[inline]
    pub fn hole_since(&self) -> Option<Nanos> {
        (!self.held.is_empty()).then_some(self.hole_since)
    }

    #[inline]
    pub fn ack_now(&mut self) {
        self.acks_owed = self.acks_owed.max(1);
    }

    pub fn discard(&mut self, reassembly: &mut Reassembly) {
        reassembly.give_back(self.group, self.held.len());
        (self.held, self.blocks) = Default::default();
    }

    pub fn shrink(&mut self) {
        self.held.shrink_to_fit();
        self.blocks.shrink_to_fit();
    }

    /// Notes a segment that we have had already: our ACK was lost or late.
    pub fn on_duplicate(&mut self, start: i64, end: i64) {
        if start >= 0 {
            self.duplicate = Some((start as u64, end as u64));
        }
        self.quick_acks = QUICK_ACKS;
        self.ack_now();
    }

    /// Whether a mark changes what our ACKs echo while earlier segments are still to be acknowledged.
    #[inline]
    pub fn must_ack_before(&self, marked: bool) -> bool {
        self.exact_echo && marked != self.echo_congestion && self.acknowledged < self.next
    }

    #[inline]
    pub fn on_ecn(&mut self, segment: &Segment) {
        let reacted = segment.flags.has(Flags::CWR);
        let echo = segment.ecn || (self.echo_congestion && !self.exact_echo && !reacted);
        if reacted || echo != self.echo_congestion {
            (self.echo_congestion, self.ack_stretch) = (echo, 0);
            self.ack_now();
        }
    }

    /// Takes the data and the FIN of an acceptable segment that starts at `start`.
    #[inline]
    pub fn on_data(
        &mut self,
        context: &mut Context<'_>,
        segment: &Segment,
        start: i64,
        payload: &mut Vec<Buf>,
    ) {
        if start == self.next as i64 && self.is_plain() && !segment.flags.has(Flags::FIN) {
            context.events.extend(payload.drain(..).map(|buf| Event::Data(context.id, buf)));
            self.advance(context.now, segment.len, segment.flags.has(Flags::PSH));
        } else if !self.is_finished() {
            self.reassemble(context, segment, start, payload);
        }
    }

    /// No hole, and no end in sight.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.held.is_empty() && self.fin.is_none()
    }

    #[inline]
    pub fn advance(&mut self, now: Nanos, len: u32, push: bool) {
        self.next += u64::from(len);
        self.in_burst = !push;
        self.delay_ack(now);
    }

    #[inline]
    fn delay_ack(&mut self, now: Nanos) {
        self.unacknowledged_segments = self.unacknowledged_segments.saturating_add(1);
        match self.unacknowledged_segments {
            _ if self.quick_acks > 0 => {
                (self.quick_acks, self.ack_stretch) = (self.quick_acks - 1, 0);
                self.ack_now();
            }
            1 => {
                if now >= self.run_began + PEER_RESTARTS_AFTER {
                    self.ack_stretch = 0;
                }
                (self.run_began, self.ack_at) = (now, Some(now + ACK_DELAY));
            }
            2 => self.ack_at = self.ack_at.min(Some(now + BULK_ACK_DELAY)),
            count if count == SEGMENTS_PER_ACK + self.ack_stretch && self.acks_owed == 0 => {
                self.ack_stretch += u8::from(count < MAX_SEGMENTS_PER_ACK);
                self.ack_now();
            }
            _ if self.next - self.acknowledged >= BYTES_PER_ACK => self.ack_now(),
            _ => {}
        }
    }

    /// Whether a short response should wait for the rest of the peer's burst. If so, the next ACK ends the wait.
    #[inline]
    pub fn awaits_burst(&mut self, now: Nanos) -> bool {
        let waits = self.in_burst && self.acks_owed == 0 && self.ack_at.is_some();
        if waits {
            self.ack_at = self.ack_at.min(Some(now + BURST_WAIT));
        }
        waits
    }

    #[cold]
    fn reassemble(
        &mut self,
        context: &mut Context<'_>,
        segment: &Segment,
        start: i64,
        payload: &mut Vec<Buf>,
    ) {
        let end = (start + i64::from(segment.len)) as u64;
        let window_end = self.next + u64::from(self.window);
        if segment.flags.has(Flags::FIN)
            && end <= window_end
            && self.blocks.last().is_none_or(|last| last.end <= end)
        {
            self.fin.get_or_insert(end);
        }
        let limit = self.fin.unwrap_or(window_end);
        if start < self.next as i64 {
            self.on_duplicate(start, self.next as i64);
        }
        let (before, had_hole) = (self.next, !self.held.is_empty());
        let mut at = start;
        for mut buf in payload.drain(..) {
            let (from, to) = (at.max(self.next as i64), (at + buf.len() as i64).min(limit as i64));
            let skip = (from - at) as usize;
            at += buf.len() as i64;
            if from < to {
                buf.advance(skip);
                buf.truncate((to - from) as usize);
                if from == self.next as i64 {
                    self.deliver(context, buf);
                } else {
                    self.hold(context, from as u64, buf);
                }
            }
        }
        if self.next > before || !had_hole {
            self.hole_since = context.now;
        }
        if self.fin == Some(self.next) {
            self.next += 1;
            context.events.push(Event::Finished(context.id));
        }
        self.quick_acks = QUICK_ACKS;
        // An ACK counts as a duplicate only after one that says the same.
        let earlier = self.acks_owed.max(u8::from(self.acknowledged < self.next));
        self.acks_owed = if self.next > before { 1 } else { earlier.saturating_add(1) };
    }

    /// Hands over the next bytes, and all that waited behind them.
    fn deliver(&mut self, context: &mut Context<'_>, buf: Buf) {
        self.next += buf.len() as u64;
        context.events.push(Event::Data(context.id, buf));
        while let Some((start, mut buf)) = self.held.pop_front_if(|(start, _)| *start <= self.next) {
            context.reassembly.give_back(self.group, 1);
            let overlap = (self.next - start) as usize;
            if overlap < buf.len() {
                buf.advance(overlap);
                self.next += buf.len() as u64;
                context.events.push(Event::Data(context.id, buf));
            }
        }
        self.blocks.retain(|block| block.end > self.next);
    }

    /// Keeps the first stretch of `buf` that is new. What is not kept is not reported, so it comes again.
    fn hold(&mut self, context: &mut Context<'_>, mut start: u64, mut buf: Buf) {
        let end = start + buf.len() as u64;
        let index = self.blocks.partition_point(|block| block.end < start);
        let joins = self.blocks.get(index).is_some_and(|block| block.start <= start);
        if joins {
            let known = self.blocks[index].end;
            if known > start {
                self.duplicate = Some((start, known.min(end)));
                self.touch(index);
            }
            if known >= end {
                return;
            }
            buf.advance((known - start) as usize);
            start = known;
        }
        if let Some(following) = self.blocks.get(index + usize::from(joins)) {
            buf.truncate((following.start - start) as usize);
        }
        let end = start + buf.len() as u64;
        if (!joins && self.blocks.len() == MAX_HOLES) || !self.store(context, start, buf, joins) {
            context.counters.packets_dropped += 1;
            return;
        }
        if joins {
            self.blocks[index].end = end;
        } else {
            self.blocks.insert(index, Block { start, end, recency: 0 });
        }
        if self.blocks.get(index + 1).is_some_and(|following| following.start == end) {
            let merged = self.blocks.remove(index);
            self.blocks[index].start = merged.start;
        }
        self.touch(index);
    }

    fn store(&mut self, context: &mut Context<'_>, start: u64, buf: Buf, joins: bool) -> bool {
        let index = self.held.partition_point(|(offset, _)| *offset < start);
        self.group = context.group;
        let crowded = !context.reassembly.has_room(self.group, self.held.len());
        if joins && (crowded || buf.len() < COMPACT_BELOW) && self.held[index - 1].1.tailroom() >= buf.len() {
            context.counters.copied_bytes += self.held[index - 1].1.append(&buf) as u64;
        } else if crowded {
            return false;
        } else {
            context.reassembly.take(self.group);
            self.held.insert(index, (start, buf));
        }
        true
    }

    fn touch(&mut self, index: usize) {
        self.blocks[index].recency = 1 + self.blocks.iter().map(|block| block.recency).max().unwrap_or(0);
    }

    #[inline]
    pub fn has_sack(&self) -> bool {
        self.duplicate.is_some() || !self.blocks.is_empty()
    }

    /// A duplicate first (RFC 2883), then the blocks that grew last (RFC 2018).
    #[cold]
    pub fn take_sack(&mut self) -> [Option<(u32, u32)>; 3] {
        let newest_before = |recency| {
            self.blocks.iter().filter(|block| block.recency < recency).max_by_key(|block| block.recency)
        };
        let by_recency = std::iter::successors(newest_before(u64::MAX), |block| newest_before(block.recency));
        let mut ranges = self.duplicate.into_iter().chain(by_recency.map(|block| (block.start, block.end)));
        let sack =
            [(); 3].map(|()| ranges.next().map(|(start, end)| (self.sequence(start), self.sequence(end))));
        self.duplicate = None;
        sack
    }

    /// Records that a segment carries our ACK.
    #[inline]
    pub fn on_ack_sent(&mut self) {
        (self.acknowledged, self.ack_at, self.unacknowledged_segments) = (self.next, None, 0);
        self.acks_owed = self.acks_owed.saturating_sub(1);
    }
}
