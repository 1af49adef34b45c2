//! NVMe over Fabrics as pure state machines, target and host.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! - [`tcp`] turns a byte stream into commands and data, and back.
//! - [`rdma`] does the same for capsules whose data the transport moves.
//! - [`io`] validates a command on an I/O queue.
//! - [`target`] runs every other command: it owns the subsystems, the controllers and discovery.
//! - [`keys`] has what hosts prove themselves with.
//! - [`tls`] derives TLS's keys, and protects records with them.
//! - [`auth`] is DH-HMAC-CHAP, for both.
//! - [`host`] is the other end: it finds a controller, keeps it, and runs commands on it.
//!
//! Nothing here does I/O or reads a clock. Time is nanoseconds on a monotonic clock, passed in.

#![forbid(unsafe_code)]

pub mod auth;
mod capsule;
mod ends;
pub mod host;
pub mod io;
pub mod keys;
pub mod limits;
mod nqn;
mod profile;
pub mod rdma;
pub mod target;
pub mod tcp;
pub mod tls;
mod view;

pub use capsule::{Tag, Transfer, Transport, direction};
pub use ends::{Fatal, HostEvent, Output, Submitted};
pub use nqn::{Nqn, NqnError};
pub use profile::Profile;
