//! The RDMA transport, on the system's rdma-core.
//!
//! A core polls one completion queue and fills one shared receive queue for each device, and posts to the queue
//! pairs of its connections. All that takes a system call is the acceptor's, on a thread of its own: it listens,
//! makes and destroys queue pairs, and follows the devices as they go and come.

mod acceptor;
mod adapter;
pub(crate) mod dialer;
mod placement;
mod queue;
#[cfg(feature = "sim")]
pub(crate) mod sim;
mod survey;
mod system;
#[cfg(all(test, feature = "sim"))]
mod tests;
pub(crate) mod verbs;

use std::net::SocketAddr;

use shunt_netstack::Share;

pub(crate) use self::acceptor::{Acceptor, AcceptorSeed, FRAMES, Listener};
pub(crate) use self::adapter::Adapter;
pub(crate) use self::queue::{Fetched, Queue};
pub use self::survey::RdmaSurvey;
use self::verbs::{Limits, Pair, Receiver};
use crate::mail::{Inbox, Post};

const MAX_DEVICES: usize = 4;
/// In each core's shared receive queue on a device.
const MAX_RECEIVES: usize = 2048;
/// On one core.
pub(crate) const MAX_QUEUES: usize = 1024;
/// Frames that a core's lane needs for itself: each receive has one and a share of another, and each queue two.
pub(crate) const RESERVE: usize = MAX_DEVICES * (MAX_RECEIVES + MAX_RECEIVES / 64) + 2 * MAX_QUEUES;

/// Names a queue pair, and never another.
pub(crate) type Token = u64;

/// What a core's lane is made from.
pub(crate) struct Seat {
    /// Taken late, so that a refused change leaves the region whole.
    pub share: Box<dyn FnOnce() -> Share + Send>,
    pub news: Inbox<News>,
    pub acceptor: Post<Plea>,
}

/// From the acceptor to a core.
pub(crate) enum News {
    Supplied {
        device: usize,
        receiver: Box<dyn Receiver>,
    },
    /// It has no queue pairs left. Answered with [`Plea::Discard`].
    Withdrawn {
        device: usize,
    },
    /// Answered with [`Plea::Accept`], or else with [`Plea::Destroy`].
    Arrived(Box<Arrival>),
    /// The queue pair has failed, and its work is being flushed. Answered with [`Plea::Destroy`].
    Down(Token),
    /// After that, each receive that it took has its completion. Some devices never say so, and some say it twice.
    Flushed(Token),
    /// It has been destroyed, so the device has let go of its frames.
    Gone(Token),
}

/// From a core to the acceptor.
pub(crate) enum Plea {
    Accept(Token),
    /// Answered with [`News::Down`], unless that has been sent.
    HangUp(Token),
    /// Answered with [`News::Gone`].
    Destroy(Token),
    Discard(Box<dyn Receiver>),
    StopListening,
    /// From the acceptor's owner, who has changed something.
    Look,
}

/// A connection that a host has asked for.
pub(crate) struct Arrival {
    pub token: Token,
    pub device: usize,
    /// The device's own for the queue pair.
    pub number: u32,
    pub pair: Box<dyn Pair>,
    pub limits: Limits,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}
