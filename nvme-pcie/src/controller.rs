//! A drive that is up, and the blocking ways to start and stop it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::admin::Admin;
use crate::inquiry::Inquiry;
use crate::{BringUp, Device, DriveInfo, Error, Namespace, QueuePair, Shutdown};

/// The I/O queues to create.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    /// One for each core, up to [`Self::MAX_PAIRS`]. With none, the drive is only identified.
    pub pairs: u16,
    /// Commands in flight on each, lowered to what the drive takes and to [`Self::MAX_DEPTH`].
    pub depth: u16,
    /// If false they use only PRPs, whatever the drive offers.
    pub sgl: bool,
}

impl Queues {
    pub const MAX_PAIRS: u16 = 1024;
    pub const MAX_DEPTH: u16 = 1023;
    pub const DEFAULT_DEPTH: u16 = 255;

    pub fn for_cores(pairs: u16) -> Self {
        Self { pairs, depth: Self::DEFAULT_DEPTH, sgl: true }
    }
}

/// An enabled drive. Dropping it stops the drive's DMA at once; [`Self::shut_down`] saves its cache first.
pub struct Controller {
    pub(crate) admin: Admin,
    pub(crate) info: DriveInfo,
    pub(crate) namespaces: Vec<Namespace>,
    pub(crate) unclaimed: Vec<QueuePair>,
    pub(crate) created_pairs: u16,
    pub(crate) inquiry: Option<Inquiry>,
}

impl Controller {
    /// Runs a [`BringUp`] to its end, on the real clock.
    pub fn start(device: Arc<dyn Device>, queues: Queues) -> Result<Self, Error> {
        block_on(BringUp::new(device, queues)?, BringUp::step)
    }

    /// Runs a [`Shutdown`] to its end, on the real clock.
    pub fn shut_down(self) -> Result<(), Error> {
        let mut shutdown = Shutdown::new(self);
        shutdown.is_last_use = true;
        block_on(shutdown, Shutdown::step)
    }

    pub fn info(&self) -> &DriveInfo {
        &self.info
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        self.admin.device()
    }

    /// Whether the drive is still there and running. It reads a register.
    pub fn check(&self) -> Result<(), Error> {
        if self.device().healthy_status()?.ready() { Ok(()) } else { Err(Error::Disabled) }
    }

    /// The active namespaces, usable or not.
    pub fn namespace_ids(&self) -> impl Iterator<Item = u32> {
        self.namespaces.iter().map(|namespace| namespace.id)
    }

    pub fn namespace(&self, nsid: u32) -> Result<Namespace, Error> {
        self.namespaces
            .iter()
            .find(|namespace| namespace.id == nsid)
            .ok_or(Error::NoSuchNamespace(nsid))?
            .usable()
    }

    /// The queue pairs, to hand to their cores. They work for as long as the controller lives.
    pub fn take_queues(&mut self) -> Vec<QueuePair> {
        std::mem::take(&mut self.unclaimed)
    }
}

fn block_on<M, T>(mut machine: M, step: fn(M, u64) -> Result<ControlFlow<T, M>, Error>) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        match step(machine, start.elapsed().as_nanos() as u64)? {
            ControlFlow::Break(done) => return Ok(done),
            ControlFlow::Continue(waiting) => machine = waiting,
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
