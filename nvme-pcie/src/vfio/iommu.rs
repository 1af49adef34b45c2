//! The address space that all drives share: the same mappings, in a VFIO container for each IOMMU group.
//!
//! A container takes mappings only while it holds a drive. So they are kept here, and applied whenever a drive
//! joins. Groups share no container, as `VfioContainer` never forgets a group whose device was removed, and
//! would take it for the one that the device has when it returns.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vfio_ioctls::{VfioContainer, VfioError};

use super::PciAddress;
use crate::Error;
use crate::device::DRIVER_IOVAS;

pub(super) const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
struct Region {
    address: usize,
    len: usize,
}

#[derive(Default)]
pub(super) struct State {
    /// Of each drive that is open, with its group.
    pub containers: BTreeMap<PciAddress, (u32, Arc<VfioContainer>)>,
    /// Those too that are being opened or closed.
    pub drives: BTreeSet<PciAddress>,
    regions: BTreeMap<u64, Region>,
    /// Where among the driver's own addresses it looks next.
    cursor: u64,
}

impl State {
    pub fn apply_all(&self, drive: PciAddress) -> Result<(), Error> {
        let (_, container) = &self.containers[&drive];
        self.regions.iter().try_for_each(|(&iova, &region)| Self::apply(container, iova, region))
    }

    fn withdraw(&self, iova: u64, region: Region) {
        for (_, container) in self.containers.values() {
            // It fails only where the container does not hold the mapping.
            let _ = container.vfio_dma_unmap(iova, region.len);
        }
    }

    fn apply(container: &VfioContainer, iova: u64, region: Region) -> Result<(), Error> {
        // SAFETY: whoever called `Iommu::map` keeps the memory for the drives for as long as it is listed.
        let result = unsafe { container.vfio_dma_map(iova, region.len, region.address as *mut u8) };
        match result {
            Ok(()) => Ok(()),
            // Regions never overlap, so this is the same one, still mapped.
            Err(VfioError::IommuDmaMap(error)) if error.errno() == libc::EEXIST => Ok(()),
            Err(VfioError::IommuDmaMap(error)) => {
                Err(map_error(error.errno(), region.len, locked_memory_limit()))
            }
            Err(error) => Err(Error::os(MAP)(io::Error::other(error.to_string()))),
        }
    }

    fn overlaps(&self, iova: u64, len: usize) -> bool {
        let before_end = self.regions.range(..iova + len as u64).next_back();
        before_end.is_some_and(|(start, region)| start + region.len as u64 > iova)
    }
}

const MAP: &str = "map memory for DMA";

pub(super) fn invalid_mapping(reason: &str) -> Error {
    Error::os(MAP)(io::Error::new(io::ErrorKind::InvalidInput, reason))
}

fn map_error(errno: i32, bytes: usize, limit: Option<u64>) -> Error {
    match (errno, limit) {
        (libc::ENOMEM, Some(limit)) => Error::LockedMemory { bytes, limit },
        (libc::ENOSPC, _) => invalid_mapping("VFIO takes no more mappings: raise its `dma_entry_limit`"),
        (libc::EINVAL, _) => {
            invalid_mapping("the IOMMU must translate 39 bits, and reserve nothing from 4 GiB to 512 GiB")
        }
        _ => Error::os(MAP)(io::Error::from_raw_os_error(errno)),
    }
}

fn locked_memory_limit() -> Option<u64> {
    use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

#[derive(Clone)]
pub(super) struct Iommu {
    state: Arc<Mutex<State>>,
    /// The kernel's, which has 16 or 64 KiB on some Arm machines. VFIO maps nothing smaller.
    pub page_size: usize,
}

impl Default for Iommu {
    fn default() -> Self {
        // SAFETY: it only returns a number.
        Self { state: Arc::default(), page_size: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize }
    }
}

impl Iommu {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An IOVA for the driver's own memory. One comes again only after all the others, so a late DMA faults.
    pub fn reserve(&self, len: usize) -> Result<u64, Error> {
        const ROOM: u64 = DRIVER_IOVAS.end - DRIVER_IOVAS.start;
        let (mut state, stride) = (self.lock(), len.next_multiple_of(HUGE_PAGE) as u64);
        for _ in 0..ROOM / stride {
            let at = if state.cursor + stride > ROOM { 0 } else { state.cursor };
            state.cursor = at + stride;
            if !state.overlaps(DRIVER_IOVAS.start + at, len) {
                return Ok(DRIVER_IOVAS.start + at);
            }
        }
        Err(invalid_mapping("the driver's addresses are used up"))
    }

    /// # Safety
    /// As for [`super::Vfio::map`].
    pub unsafe fn map(&self, iova: u64, memory: *mut u8, len: usize) -> Result<Mapping, Error> {
        let (mut state, len) = (self.lock(), len.next_multiple_of(self.page_size));
        if !(iova as usize | memory as usize).is_multiple_of(self.page_size) {
            return Err(invalid_mapping("it does not start a page"));
        } else if state.overlaps(iova, len) {
            return Err(invalid_mapping("it overlaps another region"));
        }
        let region = Region { address: memory as usize, len };
        let applied = state.containers.values().try_for_each(|(_, own)| State::apply(own, iova, region));
        applied.inspect_err(|_| state.withdraw(iova, region))?;
        state.regions.insert(iova, region);
        Ok(Mapping { iommu: self.clone(), iova })
    }
}

/// Memory that the drives can reach, until this is dropped.
#[must_use]
pub struct Mapping {
    iommu: Iommu,
    iova: u64,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut state = self.iommu.lock();
        if let Some(region) = state.regions.remove(&self.iova) {
            state.withdraw(self.iova, region);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CALLER_IOVAS;
    use crate::vfio::Vfio;

    #[test]
    fn the_locked_memory_limit_is_blamed_only_where_there_is_one() {
        let limited = map_error(libc::ENOMEM, 64 << 20, Some(8 << 20)).to_string();
        assert!(limited.contains("65536 KiB") && limited.contains("ulimit -l unlimited"), "{limited}");
        assert!(matches!(map_error(libc::ENOMEM, 4096, None), Error::Os { .. }));
    }

    #[test]
    fn a_drive_that_is_opened_again_and_again_never_uses_up_the_addresses() {
        let memory = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(4096).unwrap());
        let iommu = Iommu::default();
        let held = iommu.reserve(4096).unwrap();
        // SAFETY: no drive is open, and the memory outlives the mapping.
        let _mapping = unsafe { iommu.map(held, memory.as_mut_ptr(), 4096) }.unwrap();
        for _ in 0..300_000 {
            let iova = iommu.reserve(4096).unwrap();
            assert!(iova != held && DRIVER_IOVAS.contains(&iova));
        }
    }

    #[test]
    fn under_a_kernel_with_larger_pages_whole_ones_are_mapped() {
        let (iommu, base) = (Iommu { page_size: 64 << 10, ..Iommu::default() }, CALLER_IOVAS.start);
        // SAFETY: no drive is open, so nothing reaches the address.
        let map = |iova| unsafe { iommu.map(iova, std::ptr::without_provenance_mut(1 << 20), 4096) };
        let _mapping = map(base).unwrap();
        assert_eq!(iommu.lock().regions[&base].len, 64 << 10);
        assert!(map(base + (68 << 10)).is_err());
    }

    #[test]
    fn regions_must_be_whole_pages_in_the_callers_range_and_apart() {
        let memory = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(8192).unwrap());
        let vfio = Vfio::default();
        // SAFETY: no drive is open, and the memory outlives every mapping.
        let map = |iova, len| unsafe { vfio.map(iova, memory.as_mut_ptr(), len) };
        let base = CALLER_IOVAS.start + 8192;
        let first = map(base, 8192).unwrap();
        for (iova, len) in
            [(0, 4096), (CALLER_IOVAS.end - 4096, 8192), (base + 4096, 8192), (base - 4096, 8192)]
        {
            assert!(map(iova, len).is_err(), "{iova:#x}");
        }
        assert!(map(base + 8192, 100).is_err() && map(base + 8193, 4096).is_err());
        assert!(map(base + 8192, 4096).is_ok() && map(base - 8192, 8192).is_ok());
        drop(first);
        assert!(map(base, 8192).is_ok());
    }
}
