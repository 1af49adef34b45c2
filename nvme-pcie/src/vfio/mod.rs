//! Real drives, through VFIO. A drive is never taken from the kernel: errors say how to move one.

mod address;
mod arena;
mod bar;
mod drive;
mod error;
mod iommu;
mod sysfs;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::address::{BadPciAddress, PciAddress};
use self::drive::Drive;
pub use self::error::OpenError;
use self::iommu::Iommu;
pub use self::iommu::Mapping;
pub use self::sysfs::Sysfs;
use crate::{CALLER_IOVAS, Controller, Device, Error, PAGE_SIZE, Queues};

/// Opens drives into one address space. Use one for the process, as two drives may share an IOMMU group.
///
/// Drives and mappings may come in any order, and may outlive it.
#[derive(Default)]
pub struct Vfio {
    sysfs: Sysfs,
    iommu: Iommu,
    /// Of drives that were opened: one that is still open cannot be asked again. Each holds for one
    /// [binding](Sysfs::binding), since another drive may be put in the slot.
    serials: BTreeMap<PciAddress, (Option<u64>, String)>,
}

impl Vfio {
    /// Resets the drive and brings it up, which can block for seconds.
    pub fn open(&mut self, address: PciAddress, queues: Queues) -> Result<Controller, OpenError> {
        let drive = self.open_device(address)?;
        let controller =
            Controller::start(drive, queues).map_err(|cause| OpenError::Drive { address, cause })?;
        self.serials.insert(address, (self.sysfs.binding(address), controller.info().serial.clone()));
        Ok(controller)
    }

    /// Opens the drive for a [`BringUp`](crate::BringUp). This, and dropping it, wait for a PCI reset.
    pub fn open_device(&self, address: PciAddress) -> Result<Arc<dyn Device>, OpenError> {
        Ok(Arc::new(Drive::open(&self.sysfs, &self.iommu, address)?))
    }

    /// Finds a drive by its serial, briefly starting each idle drive that is bound to VFIO to ask for it.
    pub fn find(&mut self, serial: &str) -> Result<PciAddress, OpenError> {
        let (mut found, mut others) = (None, Vec::new());
        let candidates = self.sysfs.probe_serial(serial)?;
        for &address in &candidates {
            match self.serial_of(address) {
                Ok(other) if other != serial => others.push(other),
                Ok(serial) => {
                    if let Some(first) = found.replace(address) {
                        return Err(OpenError::AmbiguousSerial { serial, first, second: address });
                    }
                }
                Err(error) if candidates.len() == 1 => return Err(error),
                Err(error) => tracing::debug!("cannot read a serial: {error}"),
            }
        }
        found.ok_or_else(|| self.sysfs.no_such_serial(serial, others))
    }

    /// Briefly starts the drive to ask, unless it has been asked since it was bound.
    pub fn serial_of(&mut self, address: PciAddress) -> Result<String, OpenError> {
        if self.serials.get(&address).is_none_or(|(binding, _)| *binding != self.sysfs.binding(address)) {
            let controller = self.open(address, Queues::for_cores(0))?;
            controller.shut_down().map_err(|cause| OpenError::Drive { address, cause })?;
        }
        Ok(self.serials[&address].1.clone())
    }

    /// Changes whenever the drive is bound to a driver anew, as it must be to be formatted or swapped.
    pub fn binding(&self, address: PciAddress) -> Option<u64> {
        self.sysfs.binding(address)
    }

    /// Lets every drive, open now or later, reach whole pages of memory at `iova`, within [`CALLER_IOVAS`].
    ///
    /// # Safety
    /// The memory must stay allocated until the mapping is dropped, up to the end of the kernel's page that it
    /// ends in. A drive reads or writes any part of it that a command names, so nothing else may use that part
    /// until the command has completed.
    #[allow(unsafe_code)]
    pub unsafe fn map(&self, iova: u64, memory: *mut u8, len: usize) -> Result<Mapping, Error> {
        if len == 0 || !(iova as usize | memory as usize | len).is_multiple_of(PAGE_SIZE) {
            return Err(iommu::invalid_mapping("it is not made of whole pages"));
        }
        if !CALLER_IOVAS.contains(&iova) || len as u64 > CALLER_IOVAS.end - iova {
            return Err(iommu::invalid_mapping("its IOVAs are not between 4 GiB and 256 GiB"));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.iommu.map(iova, memory, len) }
    }
}
