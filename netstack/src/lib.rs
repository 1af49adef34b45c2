//! Frames to byte streams: the pool, links, IP, TCP and kernel sockets.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! A [`Transport`] gives one core reliable byte streams whose data lives in [`Buf`]s from its [`Pool`].
//! There are three: our own TCP over a [`link::Link`], the kernel's sockets, and a [`local`] loop.

mod bell;
pub mod checksum;
pub mod claim;
mod ip;
pub mod kernel;
pub mod link;
pub mod local;
mod pool;
mod rate;
mod send_queue;
mod stack;
#[doc(hidden)]
pub mod sync;
mod tap;
mod tcp;
mod transport;

pub use bell::Bell;
pub use ip::{Address, Mac};
pub use pool::{Buf, FRAME_SIZE, Loan, Pool, Region, Share};
pub use rate::RateLimit;
pub use send_queue::{Piece, SendQueue};
pub use stack::{Listener, MAX_CORES, Service, Stack, StackConfig, StackSeed, Wishes};
pub use tap::{Tap, TapReader, TappedPacket};
pub use tcp::CongestionControl;
pub use transport::{
    CloseReason, ConnId, Counters, Entrance, Event, MAX_CONNECTIONS, PathReading, ReadLayout, Transport,
};

/// Nanoseconds on a monotonic clock.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;
