//! Stops a drive that has commands in flight, so that their memory can be used again.

use std::sync::Arc;

use shunt_nvme_spec::registers::{Cc, offset};

use crate::{Device, Error, SECOND};

/// A drive may ask for minutes to reset. Its DMA is cut off after this, since hosts wait for the commands.
const PATIENCE: u64 = 2 * SECOND;

/// A controller reset, up to the point where no DMA is under way. Nobody may ring a doorbell any more.
pub struct Halt {
    device: Arc<dyn Device>,
    since: u64,
}

impl Halt {
    pub fn new(device: Arc<dyn Device>, now: u64) -> Self {
        let cc = Cc(device.read(offset::CC));
        if device.status().is_ok() && cc.enabled() {
            device.write(offset::CC, cc.with_enabled(false).with_shn(0).0);
        }
        Self { device, since: now }
    }

    /// Whether DMA has stopped. After an error, only closing the device stops it.
    pub fn step(&self, now: u64) -> Result<bool, Error> {
        let is_resetting = self.device.status().is_ok_and(|status| status.ready());
        if is_resetting && now.saturating_sub(self.since) < PATIENCE {
            return Ok(false);
        }
        match self.device.set_bus_master(false) {
            Ok(()) | Err(Error::Removed) => Ok(true),
            Err(error) => Err(error),
        }
    }
}
