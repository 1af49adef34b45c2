//! NVMe/TCP: PDUs to events and back, for the target and for the host.
//!
//! Both ends take the stream in pieces of any size and never hold or copy payload: they say which input
//! bytes belong to which command, and write only headers and digests.
//!
//! The target's path is forced inline. Left alone, the compiler passes each piece and event through memory.

mod digest;
mod fault;
mod host;
mod pdu;
mod reader;
mod target;
mod writer;

pub use digest::{Digest, Digests};
pub use fault::Fault;
pub use host::HostConnection;
pub use target::{Event, TargetConnection};
