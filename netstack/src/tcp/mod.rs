//! TCP as a pure state machine: segments and the time go in, segments and the next deadline come out.
//!
//! Inside, a position in either stream is a 64-bit offset from its first byte, so nothing wraps. The user
//! takes data as it comes, so the receive window never closes and only data behind a hole is kept.

mod congestion;
mod cookie;
mod handshake;
mod input;
mod output;
mod path;
mod reassembly;
mod receiver;
mod recovery;
mod rtt;
mod scoreboard;
mod segment;
mod sender;
mod timers;

pub use congestion::CongestionControl;
pub(crate) use cookie::{COOKIE_LIFETIME, Secret};
pub(crate) use handshake::Local;
pub(crate) use output::Transmit;
pub(crate) use reassembly::{REASSEMBLY_FRAMES, Reassembly};
pub(crate) use segment::{CHECKSUM_AT, FLAGS_AT, Flags, MAX_HEADER, SEQUENCE_AT, Segment};

use self::receiver::Receiver;
use self::sender::Sender;
use crate::{CloseReason, ConnId, Counters, Event, MILLISECOND, Nanos, PathReading, SendQueue};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    SynSent,
    SynReceived,
    /// Established, or closing: each direction knows how far its own FIN has come.
    Open,
    TimeWait,
    Closed,
}

/// What a connection's stack lends it while it handles a segment or a timer.
pub(crate) struct Context<'a> {
    pub now: Nanos,
    pub id: ConnId,
    pub events: &'a mut Vec<Event>,
    pub counters: &'a mut Counters,
    pub reassembly: &'a mut Reassembly,
    /// A hash of the peer's address.
    pub group: u8,
}

pub(crate) struct Connection {
    state: State,
    sender: Sender,
    receiver: Receiver,
    /// What the handshake agreed on, or until then what we offer.
    features: Features,
    /// Added to our timestamps, so that they say nothing of other connections.
    timestamp_offset: u32,
    /// The timestamp to echo.
    peer_timestamp: u32,
    last_heard: Nanos,
    /// A segment with no data that waits to be sent, other than an ACK.
    owed: Option<Control>,
    timers: timers::Timers,
    /// The MSS that our SYN offers.
    offered_mss: u16,
    /// We opened the connection.
    active: bool,
    established: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Features {
    /// The peer's shift, if both ends scale.
    window_scale: Option<u8>,
    timestamps: bool,
    sack: bool,
    ecn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Control {
    Syn,
    /// An old sequence number, which makes the peer answer: for keep-alive and for a closed window.
    Probe,
    Reset,
}

impl Connection {
    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub fn queue(&mut self) -> &mut SendQueue {
        &mut self.sender.queue
    }

    /// The most data in one segment.
    #[inline]
    pub fn mss(&self) -> usize {
        self.sender.mss as usize
    }

    pub fn path_reading(&self) -> PathReading {
        self.sender.path_reading()
    }

    /// Whether the user has heard of this connection.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.active || self.established
    }

    /// Closed, with nothing left to say.
    pub fn is_spent(&self) -> bool {
        self.state == State::Closed && self.owed.is_none()
    }

    /// Sends a FIN after what is queued, and resets the connection if it has not closed by `deadline`.
    pub fn shutdown(&mut self, deadline: Nanos) {
        if !matches!(self.state, State::TimeWait | State::Closed) {
            self.sender.finish();
            self.timers.end_by(deadline);
        }
    }

    /// Ends the connection without telling the user. TIME-WAIT runs its course.
    pub fn abort(&mut self, reassembly: &mut Reassembly) {
        match self.state {
            State::SynSent => (self.state, self.owed) = (State::Closed, None),
            State::SynReceived | State::Open => {
                (self.state, self.owed) = (State::Closed, Some(Control::Reset))
            }
            State::TimeWait | State::Closed => {}
        }
        self.sender.discard();
        self.receiver.discard(reassembly);
    }

    /// Ends the connection and tells the user, and the peer too if we are the one giving up.
    fn close(&mut self, context: &mut Context<'_>, reason: CloseReason) {
        let (known, was_open) = (self.is_known(), self.state == State::Open);
        self.abort(context.reassembly);
        if reason != CloseReason::TimedOut || !was_open {
            self.owed = None;
        }
        if known {
            context.events.push(Event::Closed(context.id, reason));
        }
    }

    #[inline]
    fn timestamp(&self, now: Nanos) -> u32 {
        timestamp(now, self.timestamp_offset)
    }
}

#[inline]
fn timestamp(now: Nanos, offset: u32) -> u32 {
    ((now / MILLISECOND) as u32).wrapping_add(offset)
}

/// How far `later` is ahead of `earlier`, of two numbers that wrap.
#[inline]
fn distance(later: u32, earlier: u32) -> i64 {
    (later.wrapping_sub(earlier) as i32).into()
}
