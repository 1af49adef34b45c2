//! The host.
//!
//! An [`Initiator`] holds one controller of any NVMe/TCP or NVMe/RDMA target through lost connections. It is given the
//! bytes that arrive and the time, and writes to a [`Network`]. Each attempt to connect is an [`AdminQueue`],
//! which brings the controller up and keeps it alive, and then a connection for each I/O queue.

mod admin_queue;
mod bringup;
pub mod command;
mod connection;
pub mod discovery;
mod error;
mod identity;
mod initiator;
mod io_queue;
mod login;
mod op;
mod request;

pub use admin_queue::AdminQueue;
use error::support;
pub use error::{Error, ProtocolError};
pub use identity::{Controller, Namespace, namespaces};
pub use initiator::Initiator;
pub use login::Login;
pub use op::{Buffer, Completion, Failure, Op, RawCommand, Refusal, Refused};

use crate::keys::HostKeys;
use crate::tcp::Digests;
use crate::{Nqn, Output, Transport, rdma, tls};

const MILLISECOND: u64 = 1_000_000;
const MAX_IO_QUEUES: u16 = 1024;
const MAX_DEPTH: u16 = 4096;
/// The most data that the host moves in one command, whatever the target takes.
const MAX_TRANSFER: u32 = 2 << 20;

/// Who connects to what, and how.
#[derive(Clone, Debug)]
pub struct Options {
    pub host: Nqn,
    pub host_id: [u8; 16],
    pub subsystem: Nqn,
    /// The namespace to use; by default the first.
    pub nsid: Option<u32>,
    /// Up to 1,024. If the target grants fewer, they share its connections.
    pub io_queues: u16,
    /// Unfinished commands on each queue, up to 4,096. Those that the target has no room for wait here.
    pub depth: u16,
    pub digests: Digests,
    /// Without it a read needs no response (the SUCCESS flag), but a target may refuse that.
    pub sq_flow_control: bool,
    /// 0 turns the timer off.
    pub keep_alive_ms: u32,
    /// The longest wait for any one answer. Past it the controller is taken to be lost.
    pub timeout_ms: u32,
    /// How long to go on trying to get a lost controller back. With 0 a loss is final.
    pub reconnect_ms: u32,
    /// How often a command is sent again, after a lost controller or a bad data digest.
    pub retries: u8,
    /// It uses the first of each kind. With a TLS key it speaks only TLS.
    pub keys: HostKeys,
    /// The form of its PSK identity. SPDK's target knows only version 0.
    pub tls_identity: tls::Version,
    /// The link sets it.
    pub transport: Transport,
}

impl Options {
    /// One queue of depth 32 on the first namespace, with no digests. The keep-alive timeout is 10 s, a command
    /// has 30 s and 4 retries, and reconnection 10 minutes.
    pub fn new(host: Nqn, host_id: [u8; 16], subsystem: Nqn) -> Self {
        Self {
            host,
            host_id,
            subsystem,
            nsid: None,
            io_queues: 1,
            depth: 32,
            digests: Digests::default(),
            sq_flow_control: true,
            keep_alive_ms: 10_000,
            timeout_ms: 30_000,
            reconnect_ms: 600_000,
            retries: 4,
            keys: HostKeys::default(),
            tls_identity: tls::Version::V1,
            transport: Transport::Tcp,
        }
    }

    fn timeout(&self) -> u64 {
        u64::from(self.timeout_ms) * MILLISECOND
    }

    fn check(&self) -> Result<(), Error> {
        let mistake = if self.io_queues > MAX_IO_QUEUES {
            format!("a host has at most {MAX_IO_QUEUES} queues, not {}", self.io_queues)
        } else if !(1..=MAX_DEPTH).contains(&self.depth) {
            format!("a queue's depth must be 1 to {MAX_DEPTH}, not {}", self.depth)
        } else if self.timeout_ms == 0 {
            "the timeout must not be 0".into()
        } else if self.host_id == [0; 16] {
            "the host id must not be all zeros".into()
        } else if self.keys.dhchap.is_empty() && !self.keys.dhchap_ctrl.is_empty() {
            "a DH-HMAC-CHAP controller key needs a host key too".into()
        } else if self.transport == Transport::Rdma
            && (self.digests != Digests::default() || !self.keys.tls.is_empty())
        {
            "RDMA has neither digests nor TLS".into()
        } else if let Some(nsid @ (0 | u32::MAX)) = self.nsid {
            format!("{nsid} is not the id of a namespace")
        } else {
            return Ok(());
        };
        Err(Error::Setup(mistake))
    }
}

/// Connections to one target, named by small numbers.
pub trait Network {
    /// Starts a connection for a queue. On TCP it can be written to at once.
    fn open(&mut self, now: u64, queue: rdma::Request) -> Result<usize, Error>;
    /// Resets a connection, and drops what it has not sent.
    fn close(&mut self, connection: usize);
    /// Sends what it can without waiting, as every connection is about to be closed.
    fn last_words(&mut self, now: u64);
    fn write(&mut self, connection: usize, header: &[u8]);
    /// Whether there is memory now for that much payload.
    fn has_room(&self, connection: usize, len: usize) -> bool;
    fn write_payload(&mut self, connection: usize, payload: &[u8]);
}

struct Stream<'a>(&'a mut dyn Network, usize);

impl Output for Stream<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(self.1, bytes);
    }
}
