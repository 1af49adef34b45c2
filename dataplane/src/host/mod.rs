//! A polled NVMe/TCP and NVMe/RDMA host, for any target.
//!
//! A [`Host`] is one controller and one namespace, used from the thread that connected it. [`submit`] queues a
//! command with a [`Buffer`] and a tag, [`poll`] moves bytes without blocking, and [`completion`] hands both
//! back. [`discover`] and [`identify`] ask a target what it has.
//!
//! ```no_run
//! use shunt_dataplane::host::{Host, Link, Op, Options};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (me, subsystem) = ("nqn.2026-12.org.example:me".parse()?, "nqn.2026-12.org.example:db".parse()?);
//! let options = Options::new(me, [1; 16], subsystem);
//! let mut host = Host::connect(Link::kernel(), "192.0.2.10:4420".parse()?, &options)?;
//! host.submit(0, Op::Read { lba: 0 }, vec![0; 4096], 7)?;
//! while host.poll()? == 0 {}
//! let read = host.completion().expect("poll counted it");
//! read.result?;
//! host.shut_down()?;
//! # Ok(())
//! # }
//! ```
//!
//! [`submit`]: Host::submit
//! [`poll`]: Host::poll
//! [`completion`]: Host::completion

#![warn(missing_docs)]

#[doc(hidden)]
pub mod arguments;
mod carrier;
mod inquiry;
mod link;
mod options;
mod pump;
pub(crate) mod rdma;
mod tcp;
#[cfg(all(test, feature = "sim"))]
mod tests;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

pub use shunt_fabric::host::discovery::{Discovery, Record};
use shunt_fabric::host::{self as protocol, Initiator};
pub use shunt_fabric::host::{
    Buffer, Completion, Controller, Error, Failure, Namespace, Op, ProtocolError, RawCommand, Refusal,
    Refused,
};
pub use shunt_fabric::tcp::Digests;
pub use shunt_fabric::{Nqn, NqnError};
use shunt_netstack::{MICROSECOND, Nanos};
pub use shunt_nvme_spec::Status;

pub(crate) use self::carrier::Carrier;
#[cfg(all(test, feature = "sim"))]
pub(crate) use self::carrier::Recipient;
pub use self::inquiry::{Subsystem, discover, identify};
pub use self::link::{Link, XdpOptions};
pub use self::options::{DhchapKey, Options, TlsIdentity, TlsKey};
pub(crate) use self::pump::Pump;
#[cfg(feature = "sim")]
pub(crate) use self::{carrier::HOST_FRAMES, tcp::carrier};
use crate::step::now;

/// How long a blocking call polls after its last work, before it sleeps.
const SPIN: Nanos = 200 * MICROSECOND;

/// One controller, and one namespace of it. Keep-alives, time-outs and reconnection run only inside its calls,
/// so poll it several times in each keep-alive timeout. Dropping it resets its connections.
pub struct Host<B: Buffer = Vec<u8>>(Pump<B>);

impl<B: Buffer> Host<B> {
    /// Returns once every queue is connected. This first attempt is not repeated.
    pub fn connect(link: Link, target: SocketAddr, options: &Options) -> Result<Self, Error> {
        if options.io_queues == 0 {
            return Err(Error::Setup("a host needs at least one queue".into()));
        }
        Self::bring_up(link, target, options.for_protocol())
    }

    fn bring_up(link: Link, target: SocketAddr, options: protocol::Options) -> Result<Self, Error> {
        let mut host = Self(Pump::new(options, link.open(target)?)?);
        host.block(Nanos::MAX, |initiator| initiator.is_live().then_some(()))?;
        Ok(host)
    }

    /// As it was at the last connection.
    pub fn controller(&self) -> &Controller {
        self.0.initiator.controller()
    }

    /// As it was at the last connection.
    pub fn namespace(&self) -> &Namespace {
        self.0.initiator.namespace()
    }

    /// How often the controller has been lost and got back. Each time the target may have lost its cache, and
    /// with it the writes that no flush had covered.
    pub fn reconnections(&self) -> u64 {
        self.0.initiator.reconnections()
    }

    /// Queues a command, to go with the next [`send`](Self::send) or [`poll`](Self::poll). Queues count from 0.
    /// Commands that are unfinished together may run in any order.
    #[inline]
    pub fn submit(&mut self, queue: usize, op: Op, buffer: B, tag: u64) -> Result<(), Refused<B>> {
        self.0.initiator.submit(queue, op, buffer, tag)
    }

    /// Queues a fused Compare and Write: if the blocks at `lba` hold the first buffer, the second replaces them,
    /// in one step. Each half has its own tag and completion. A pair is never sent twice.
    pub fn submit_compare_and_write(
        &mut self,
        queue: usize,
        lba: u64,
        buffers: [B; 2],
        tags: [u64; 2],
    ) -> Result<(), Refused<[B; 2]>> {
        self.0.initiator.submit_fused(queue, lba, buffers, tags)
    }

    /// Sends what has been submitted, in one batch and without blocking.
    #[inline]
    pub fn send(&mut self) {
        self.0.transmit(now());
    }

    /// Sends, and then takes in a batch, without blocking. Returns how many completions are ready.
    ///
    /// An error is final, and comes once every command's completion has been taken.
    #[inline]
    pub fn poll(&mut self) -> Result<usize, Error> {
        self.step(now());
        match (self.0.initiator.completed(), self.0.initiator.ending()) {
            (0, Some(error)) => Err(error.clone()),
            (count, _) => Ok(count),
        }
    }

    /// Polls until a completion is ready or the time is over, and sleeps while nothing arrives. Returns as
    /// [`poll`](Self::poll) does.
    pub fn wait(&mut self, time: Duration) -> Result<usize, Error> {
        let until = now().saturating_add(time.as_nanos().try_into().unwrap_or(Nanos::MAX));
        let count = self.block(until, |initiator| Some(initiator.completed()).filter(|&count| count > 0))?;
        Ok(count.unwrap_or(0))
    }

    /// Takes the oldest that is ready.
    #[inline]
    pub fn completion(&mut self) -> Option<Completion<B>> {
        self.0.initiator.completion()
    }

    /// Waits for the unfinished commands, whose completions can still be taken, and shuts the controller down,
    /// which flushes the target's cache.
    pub fn shut_down(&mut self) -> Result<(), Error> {
        self.0.initiator.shut_down();
        match self.block(Nanos::MAX, |_| None::<()>) {
            Err(Error::ShutDown) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    #[inline]
    fn step(&mut self, now: Nanos) -> bool {
        self.0.transmit(now) | self.0.receive(now)
    }

    /// Steps until `find` finds something, the time is `until`, or the controller has ended.
    fn block<T>(
        &mut self,
        until: Nanos,
        mut find: impl FnMut(&mut Initiator<B>) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mut busy_at = now();
        loop {
            let now = now();
            if self.step(now) {
                busy_at = now;
            }
            if let found @ Some(_) = find(&mut self.0.initiator) {
                return Ok(found);
            } else if let Some(error) = self.0.initiator.ending() {
                return Err(error.clone());
            } else if now >= until {
                return Ok(None);
            } else if now - busy_at >= SPIN {
                self.0.sleep(now, until);
            }
        }
    }
}

impl<B: Buffer> fmt::Debug for Host<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("namespace", self.namespace()).finish_non_exhaustive()
    }
}

impl<B: Buffer> Drop for Host<B> {
    fn drop(&mut self) {
        self.0.abandon(now());
    }
}
