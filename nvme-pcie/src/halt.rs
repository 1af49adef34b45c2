//! Stops a drive that has commands in flight, so that their memory can be used again.

use std::sync::Arc;

use crate::{Device, Error, SECOND};

/// A drive may ask for minutes to reset. Its DMA is cut off after this, since hosts wait for the commands.
const PATIENCE: u64 = 2 * SECOND;

/// A controller reset, up to the point where no DMA is under way. Nobody may ring a doorbell any more.
pub struct Halt {
    device: Arc<dyn Device>,
    /// No register is read before this, and patience counts from it.
    rested: u64,
}

impl Halt {
    pub fn new(device: Arc<dyn Device>, now: u64) -> Self {
        let rest = if device.status().is_ok() { device.disable() } else { 0 };
        Self { device, rested: now + rest }
    }

    /// Whether the drive reports a fatal status, which the end of the reset will clear.
    pub fn is_fatal(&self, now: u64) -> bool {
        now >= self.rested && self.device.status().is_ok_and(|status| status.fatal())
    }

    /// Whether DMA has stopped. After an error, only closing the device stops it.
    pub fn step(&self, now: u64) -> Result<bool, Error> {
        if now < self.rested {
            return Ok(false);
        }
        let is_resetting = self.device.status().is_ok_and(|status| status.ready());
        if is_resetting && now - self.rested < PATIENCE {
            return Ok(false);
        }
        match self.device.set_bus_master(false) {
            Ok(()) | Err(Error::Removed) => Ok(true),
            Err(error) => Err(error),
        }
    }
}
