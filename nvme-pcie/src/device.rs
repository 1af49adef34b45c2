//! The seam between the driver and a drive.

use std::ops::Range;

use shunt_nvme_spec::registers::{Cc, Csts, offset};

use crate::quirks::Quirks;
use crate::{Dma, Error, PciId};

/// Where callers map their buffers: above the MSI window and the other holes below 4 GiB.
pub const CALLER_IOVAS: Range<u64> = 1 << 32..1 << 38;
/// Where queues live. Some IOMMUs translate only 39 bits.
pub(crate) const DRIVER_IOVAS: Range<u64> = 1 << 38..1 << 39;

/// A drive's registers, and memory that it can reach.
pub trait Device: Send + Sync {
    /// Reads a register. A drive that is gone reads as all ones.
    fn read(&self, offset: u32) -> u32;

    fn write(&self, offset: u32, value: u32);

    /// Zeroed, page-aligned memory. The device keeps it mapped until it can no longer start DMA.
    fn allocate(&self, len: usize) -> Result<Dma, Error>;

    /// Allows or forbids DMA. Once it is forbidden, none is under way.
    fn set_bus_master(&self, on: bool) -> Result<(), Error>;

    /// Whether the kernel has asked for the drive. Its removal then waits until the device is dropped.
    fn is_wanted_back(&self) -> bool {
        false
    }

    fn pci_id(&self) -> PciId {
        (0, 0)
    }
}

impl dyn Device {
    pub(crate) fn quirks(&self) -> Quirks {
        Quirks::of(self.pci_id())
    }

    /// Clears CC.EN if it is set, and returns how long the registers must then be left alone.
    pub(crate) fn disable(&self) -> u64 {
        let cc = Cc(self.read(offset::CC));
        if !cc.enabled() {
            return 0;
        }
        self.write(offset::CC, cc.with_enabled(false).with_shn(0).0);
        self.quirks().rest_after_disabling
    }

    /// Not every drive takes 64-bit accesses, and all take two halves, the low one first.
    pub(crate) fn read_wide(&self, offset: u32) -> u64 {
        u64::from(self.read(offset)) | u64::from(self.read(offset + 4)) << 32
    }

    pub(crate) fn write_wide(&self, offset: u32, value: u64) {
        self.write(offset, value as u32);
        self.write(offset + 4, (value >> 32) as u32);
    }

    /// The status of a drive that is still there.
    pub(crate) fn status(&self) -> Result<Csts, Error> {
        match self.read(offset::CSTS) {
            u32::MAX => Err(Error::Removed),
            status => Ok(Csts(status)),
        }
    }

    /// The status of a drive that is still there and has not failed.
    pub(crate) fn healthy_status(&self) -> Result<Csts, Error> {
        let status = self.status()?;
        if status.fatal() { Err(Error::Fatal) } else { Ok(status) }
    }
}
