//! What became of each segment in flight, and RACK's judgement of which are lost (RFC 8985).

use std::collections::VecDeque;
use std::ops::Range;

use crate::{MILLISECOND, Nanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    Sacked,
    /// And not yet sent again.
    Lost,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    end: u64,
    at: Nanos,
    len: u32,
    fate: Fate,
    retransmitted: bool,
}

impl Sent {
    #[inline]
    fn start(&self) -> u64 {
        self.end - u64::from(self.len)
    }
}

/// What one ACK newly showed to have arrived.
#[derive(Debug, Default)]
pub(super) struct Delivery {
    pub now: Nanos,
    /// An ACK that comes sooner than this after a retransmission is for the original.
    pub min_rtt: Nanos,
    /// So is one that echoes an earlier timestamp. This is how many ticks old its echo is, or 0.
    pub echo_age: i64,
    /// Bytes now acknowledged that had been SACKed.
    pub known_bytes: u32,
    /// From the oldest segment that was sent only once.
    pub rtt: Option<Nanos>,
    pub any_retransmitted: bool,
}

impl Delivery {
    fn is_for_original(&self, resent_at: Nanos) -> bool {
        let ticks = self.now / MILLISECOND - resent_at / MILLISECOND;
        self.now - resent_at < self.min_rtt || self.echo_age > ticks as i64
    }
}

/// The most recently sent of the segments known to have arrived.
#[derive(Debug, Default)]
struct Rack {
    sent_at: Nanos,
    end: u64,
    rtt: Nanos,
    highest_delivered: u64,
    reordering_seen: bool,
}

impl Rack {
    #[inline]
    fn deliver(&mut self, segment: &Sent, delivery: &mut Delivery) {
        let rtt = delivery.now - segment.at;
        if segment.retransmitted {
            delivery.any_retransmitted = true;
        } else {
            delivery.rtt.get_or_insert(rtt);
            self.reordering_seen |= segment.end < self.highest_delivered;
        }
        self.highest_delivered = self.highest_delivered.max(segment.end);
        if !(segment.retransmitted && delivery.is_for_original(segment.at))
            && (segment.at, segment.end) > (self.sent_at, self.end)
        {
            (self.sent_at, self.end, self.rtt) = (segment.at, segment.end, rtt);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Scoreboard {
    segments: VecDeque<Sent>,
    sacked_bytes: u32,
    sacked_segments: u32,
    lost_bytes: u32,
    /// No lost segment ends at or before this.
    lost_after: u64,
    /// The last ACK's blocks. The next mostly repeats them, and only the rest needs a look.
    known_blocks: [(u64, u64); 3],
    rack: Rack,
}

impl Scoreboard {
    #[inline]
    pub fn push(&mut self, now: Nanos, end: u64, len: u32) {
        self.segments.push_back(Sent { end, at: now, len, fate: Fate::InFlight, retransmitted: false });
    }

    /// Bytes that were sent but are known not to be in the network.
    #[inline]
    pub fn left_network(&self) -> u32 {
        self.sacked_bytes + self.lost_bytes
    }

    #[inline]
    pub fn sacked_segments(&self) -> u32 {
        self.sacked_segments
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost_bytes > 0
    }

    pub fn first_len(&self) -> u32 {
        self.segments.front().map_or(0, |first| first.len)
    }

    pub fn reordering_seen(&self) -> bool {
        self.rack.reordering_seen
    }

    #[inline]
    pub fn acknowledge(&mut self, up_to: u64, delivery: &mut Delivery) {
        // Segments that went once, in order, tell RACK no more than the first and the last of them do.
        let is_plain = |sent: &&Sent| sent.end <= up_to && sent.fate == Fate::InFlight && !sent.retransmitted;
        let count = self.segments.iter().take_while(is_plain).count();
        if count > 2 {
            [0, count - 1].into_iter().for_each(|index| self.rack.deliver(&self.segments[index], delivery));
            self.segments.drain(..count);
        }
        while let Some(segment) = self.segments.front_mut()
            && segment.start() < up_to
        {
            let bytes = (up_to.min(segment.end) - segment.start()) as u32;
            match segment.fate {
                Fate::InFlight => {}
                Fate::Sacked => {
                    self.sacked_bytes -= bytes;
                    delivery.known_bytes += bytes;
                }
                Fate::Lost => self.lost_bytes -= bytes,
            }
            if bytes < segment.len {
                segment.len -= bytes;
                return;
            }
            if segment.fate == Fate::Sacked {
                self.sacked_segments -= 1;
            } else {
                self.rack.deliver(segment, delivery);
            }
            self.segments.pop_front();
        }
    }

    /// Marks the segments that lie wholly in `blocks`, where an unused block is empty.
    pub fn sack(&mut self, blocks: [(u64, u64); 3], delivery: &mut Delivery) {
        // The echo is of data that came in order, so it says nothing of these.
        delivery.echo_age = 0;
        let mut ascending = blocks;
        ascending.sort_unstable();
        for (start, end) in ascending {
            let known = self.known_blocks.iter().filter(|known| known.0 <= start).map(|known| known.1);
            let first = self.index_after(known.fold(start, u64::max));
            for segment in self.segments.range_mut(first..).take_while(|segment| segment.end <= end) {
                if segment.fate == Fate::Sacked || segment.start() < start {
                    continue;
                }
                if segment.fate == Fate::Lost {
                    self.lost_bytes -= segment.len;
                }
                segment.fate = Fate::Sacked;
                self.sacked_bytes += segment.len;
                self.sacked_segments += 1;
                self.rack.deliver(segment, delivery);
            }
        }
        self.known_blocks = blocks;
    }

    fn index_after(&self, offset: u64) -> usize {
        self.segments.partition_point(|segment| segment.end <= offset)
    }

    fn lose(&mut self, index: usize) {
        let segment = &mut self.segments[index];
        if segment.fate == Fate::InFlight {
            segment.fate = Fate::Lost;
            self.lost_bytes += segment.len;
            self.lost_after = self.lost_after.min(segment.start());
        }
    }

    /// Marks what was sent well before a segment that has arrived. Returns when to look again.
    pub fn detect_losses(&mut self, now: Nanos, reordering_window: Nanos) -> Option<Nanos> {
        let mut again = None;
        for index in 0..self.segments.len() {
            let segment = self.segments[index];
            if (segment.at, segment.end) >= (self.rack.sent_at, self.rack.end) {
                if segment.retransmitted {
                    continue;
                }
                break;
            }
            let due = segment.at + self.rack.rtt + reordering_window;
            if due <= now {
                self.lose(index);
            } else if segment.fate == Fate::InFlight {
                again = again.max(Some(due));
            }
        }
        again
    }

    /// For a peer without SACK, whose duplicate ACKs speak only of the first segment.
    pub fn lose_first(&mut self) {
        if self.segments.front().is_some_and(|first| !first.retransmitted) {
            self.lose(0);
        }
    }

    /// After a time-out nothing is taken to be in flight. If the first segment was SACKed and still is not
    /// acknowledged, the peer has thrown away what it reported.
    pub fn lose_all(&mut self) {
        if self.segments.front().is_some_and(|first| first.fate == Fate::Sacked) {
            self.segments.iter_mut().for_each(|segment| segment.fate = Fate::InFlight);
            (self.sacked_bytes, self.sacked_segments, self.lost_bytes) = (0, 0, 0);
            self.known_blocks = Default::default();
        }
        (0..self.segments.len()).for_each(|index| self.lose(index));
    }

    /// Takes back every judgement of loss.
    pub fn forgive(&mut self) {
        for segment in self.segments.iter_mut().filter(|segment| segment.fate == Fate::Lost) {
            segment.fate = Fate::InFlight;
        }
        self.lost_bytes = 0;
    }

    /// Takes the lowest lost segment, or as much of it as `mss` allows, to be sent again now.
    pub fn resend_lost(&mut self, now: Nanos, mss: u32) -> Range<u64> {
        let from = self.index_after(self.lost_after);
        let lost = self.segments.range(from..).position(|segment| segment.fate == Fate::Lost);
        let range = self.resend(now, from + lost.expect("a segment is lost"), mss);
        self.lost_after = range.end;
        range
    }

    /// Takes the last segment, to be sent again now as a probe.
    pub fn resend_last(&mut self, now: Nanos, mss: u32) -> Range<u64> {
        self.resend(now, self.segments.len() - 1, mss)
    }

    fn resend(&mut self, now: Nanos, index: usize, mss: u32) -> Range<u64> {
        let whole = self.segments[index];
        if whole.len > mss {
            self.segments[index].len -= mss;
            self.segments.insert(index, Sent { end: whole.start() + u64::from(mss), len: mss, ..whole });
        }
        let segment = &mut self.segments[index];
        if segment.fate == Fate::Lost {
            self.lost_bytes -= segment.len;
        }
        (segment.fate, segment.at, segment.retransmitted) = (Fate::InFlight, now, true);
        segment.start()..segment.end
    }

    pub fn shrink(&mut self) {
        self.segments.shrink_to_fit();
    }
}
