//! A PCI function opened through VFIO, as a [`Device`].

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shunt_nvme_spec::registers::offset;
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError, VfioRegionInfoCap};
use vmm_sys_util::eventfd::EventFd;

use super::arena::Arena;
use super::bar::Bar;
use super::iommu::Iommu;
use super::{OpenError, PciAddress, Sysfs};
use crate::quirks::Quirks;
use crate::{Device, Dma, Error, PciId};

const BAR0_REGION: u32 = 0;
const CONFIG_REGION: u32 = 7;
const REGION_IS_MAPPABLE: u32 = 1 << 2;
/// The interrupt by which VFIO asks for a device back.
const REQUEST_IRQ: u32 = 4;

/// The command register in configuration space, and its bits.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const INTX_DISABLE: u16 = 1 << 10;

/// The fields are dropped in this order: a group leaves the container only once all its files are closed.
pub(super) struct Drive {
    arena: Mutex<Arena>,
    bar: Bar,
    function: Function,
    requests: EventFd,
    is_wanted_back: AtomicBool,
    pci_id: PciId,
}

impl Drive {
    pub fn open(sysfs: &Sysfs, iommu: &Iommu, address: PciAddress) -> Result<Self, OpenError> {
        let function = Function::open(sysfs, iommu, address)?;
        let pci_id = sysfs.pci_id(address).ok_or(OpenError::NoSuchDevice(address))?;
        std::thread::sleep(Duration::from_nanos(Quirks::of(pci_id).rest_after_opening));
        let bar = function.prepare().map_err(|cause| OpenError::Drive { address, cause })?;
        if !bar.is_mapped(offset::DOORBELLS) {
            tracing::warn!("{address}: VFIO cannot map the doorbells, so each batch costs a system call");
        }
        let requests = function.listen().map_err(|cause| OpenError::Vfio { address, cause })?;
        Ok(Self { arena: Mutex::default(), bar, function, requests, is_wanted_back: false.into(), pci_id })
    }
}

impl Device for Drive {
    fn read(&self, offset: u32) -> u32 {
        self.bar.read(offset)
    }

    fn write(&self, offset: u32, value: u32) {
        self.bar.write(offset, value);
    }

    fn allocate(&self, len: usize) -> Result<Dma, Error> {
        self.arena.lock().unwrap_or_else(PoisonError::into_inner).allocate(&self.function.iommu, len)
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        self.function.set_bus_master(on)
    }

    fn is_wanted_back(&self) -> bool {
        let is_asked = self.requests.read().is_ok();
        self.is_wanted_back.fetch_or(is_asked, Ordering::Relaxed) || is_asked
    }

    fn pci_id(&self) -> PciId {
        self.pci_id
    }
}

impl Drop for Drive {
    fn drop(&mut self) {
        // If this fails the drive is gone, or the IOMMU stops it: the arena unmaps before it frees.
        let _ = self.function.set_bus_master(false);
    }
}

/// The open device, and its place in the container.
struct Function {
    /// `None` only while it is opened or dropped. The file is a second handle on the device, which reports the errors
    /// that `VfioDevice` swallows.
    handles: Option<(VfioDevice, File)>,
    iommu: Iommu,
    address: PciAddress,
    path: PathBuf,
}

impl Function {
    fn open(sysfs: &Sysfs, iommu: &Iommu, address: PciAddress) -> Result<Self, OpenError> {
        let group = sysfs.vfio_group(address)?;
        let explain = |error| explain(error, sysfs, address, group);
        // Opening it twice would work, and the second bring-up would reset the drive under the first.
        if !iommu.lock().drives.insert(address) {
            return Err(OpenError::AlreadyOpen(address));
        }
        let mut function = Self { handles: None, iommu: iommu.clone(), address, path: sysfs.device(address) };
        let shared = iommu.lock().containers.values().find(|(own, _)| *own == group).cloned();
        let container = match shared {
            Some((_, container)) => container,
            None => Arc::new(VfioContainer::new(None).map_err(explain)?),
        };
        // The kernel resets the function as it opens it, and no other drive must wait for that.
        let device = VfioDevice::new(&function.path, container.clone(), false).map_err(explain)?;
        // SAFETY: `device` keeps the descriptor open for the whole borrow.
        let file = unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }.try_clone_to_owned();
        let file = file.map_err(|error| OpenError::Vfio { address, cause: error.to_string() })?;
        iommu.lock().containers.insert(address, (group, container));
        function.handles = Some((device, file.into()));
        Ok(function)
    }

    fn handles(&self) -> &(VfioDevice, File) {
        self.handles.as_ref().expect("the function is open until it is dropped")
    }

    /// Has the kernel say when it wants the device back.
    fn listen(&self) -> Result<EventFd, String> {
        let requests =
            EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC).map_err(|error| error.to_string())?;
        self.handles().0.enable_irq(REQUEST_IRQ, vec![&requests]).map_err(|error| error.to_string())?;
        Ok(requests)
    }

    /// Makes the registers and the shared regions reachable, with DMA still off.
    fn prepare(&self) -> Result<Bar, Error> {
        self.set_bus_master(false)?;
        self.iommu.lock().apply_all(self.address)?;
        let (device, file) = self.handles();
        let size = device.get_region_size(BAR0_REGION);
        if size <= offset::DOORBELLS.into() {
            return Err(Error::Unsupported(format!("its BAR0 has {size} bytes: see `dmesg` for the reason")));
        }
        let file = file.try_clone().map_err(Error::os("map the drive's registers"))?;
        let areas =
            mappable(device.get_region_flags(BAR0_REGION), size, &device.get_region_caps(BAR0_REGION));
        Ok(Bar::new(file, device.get_region_offset(BAR0_REGION), size, &areas))
    }

    /// Memory space stays on throughout: VFIO answers a mapped access without it with SIGBUS.
    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        const ACTION: &str = "set the drive's PCI command register";
        let (device, file) = self.handles();
        let position = device.get_region_offset(CONFIG_REGION) + COMMAND;
        let read = || {
            let mut bytes = [0; 2];
            file.read_exact_at(&mut bytes, position).map_err(Error::os(ACTION))?;
            Some(u16::from_le_bytes(bytes)).filter(|&command| command != u16::MAX).ok_or(Error::Removed)
        };
        let wanted = MEMORY_SPACE | if on { BUS_MASTER } else { 0 };
        let command = read()? & !BUS_MASTER | wanted | INTX_DISABLE;
        file.write_all_at(&command.to_le_bytes(), position).map_err(Error::os(ACTION))?;
        // The answer to this read also follows every write that the drive has already sent.
        if read()? & (MEMORY_SPACE | BUS_MASTER) != wanted {
            return Err(Error::os(ACTION)(io::Error::other("it does not keep its value")));
        }
        Ok(())
    }
}

impl Drop for Function {
    /// `VfioDevice` closes itself and then panics if its sysfs folder is gone. The kernel unlinks a leaving
    /// device's driver at once, and its folder as soon as the last handle is closed.
    fn drop(&mut self) {
        let container = self.iommu.lock().containers.remove(&self.address);
        match self.handles.take() {
            None => {}
            Some((device, file)) if self.path.join("driver").exists() => drop((file, device)),
            Some((device, file)) if self.path.join("iommu_group").exists() => drop((device, file)),
            Some((device, _)) => std::mem::forget(device),
        }
        drop(container);
        self.iommu.lock().drives.remove(&self.address);
    }
}

fn mappable(flags: u32, size: u64, caps: &[VfioRegionInfoCap]) -> Vec<Range<u64>> {
    if flags & REGION_IS_MAPPABLE == 0 {
        return Vec::new();
    }
    let sparse = caps.iter().find_map(|cap| match cap {
        VfioRegionInfoCap::SparseMmap(sparse) => Some(&sparse.areas),
        _ => None,
    });
    match sparse {
        Some(areas) => areas.iter().map(|area| area.offset..area.offset + area.size).collect(),
        None => std::iter::once(0..size).collect(),
    }
}

fn explain(error: VfioError, sysfs: &Sysfs, address: PciAddress, group: u32) -> OpenError {
    match error {
        VfioError::OpenContainer(error) => OpenError::from_node(address, sysfs.container_node(), &error),
        VfioError::OpenGroup(error, _) => OpenError::from_node(address, sysfs.group_node(group), &error),
        VfioError::VfioExtension => OpenError::ModuleMissing,
        VfioError::GroupViable => OpenError::GroupNotViable { address, group },
        VfioError::ContainerSetIOMMU(error) if error.errno() == libc::EPERM => {
            OpenError::NoInterruptRemapping(address)
        }
        error => OpenError::Vfio { address, cause: error.to_string() },
    }
}

#[cfg(test)]
mod tests {
    use vfio_ioctls::{VfioRegionInfoCapSparseMmap, VfioRegionSparseMmapArea};

    use super::*;

    #[test]
    fn only_what_vfio_offers_is_mapped() {
        let areas =
            [(0, 0x2000), (0x3000, 0x1000)].map(|(offset, size)| VfioRegionSparseMmapArea { offset, size });
        let sparse = VfioRegionInfoCap::SparseMmap(VfioRegionInfoCapSparseMmap { areas: areas.into() });
        assert_eq!(mappable(0b111, 0x4000, &[sparse]), [0..0x2000, 0x3000..0x4000]);
        assert_eq!(mappable(0b111, 0x4000, &[VfioRegionInfoCap::MsixMappable]).pop(), Some(0..0x4000));
        assert!(mappable(0b011, 0x4000, &[]).is_empty());
    }

    #[test]
    fn the_kernels_refusals_become_advice() {
        let advice = |error| explain(error, &Sysfs::default(), "5e:00.0".parse().unwrap(), 7).to_string();
        let group = |errno| VfioError::OpenGroup(io::Error::from_raw_os_error(errno), "7".into());
        assert!(advice(group(libc::EBUSY)).contains("in use by another process: `fuser -v /dev/vfio/7`"));
        assert!(advice(group(libc::EACCES)).contains("`sudo chown $USER /dev/vfio/7`"));
        assert!(advice(VfioError::VfioExtension).contains("modprobe"));
        assert!(advice(VfioError::GroupViable).contains("/sys/kernel/iommu_groups/7/devices"));
    }
}
