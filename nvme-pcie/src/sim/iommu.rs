//! The memory that the simulated drive can reach.

#![allow(unsafe_code)]

use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use shunt_nvme_spec::Status;
use zerocopy::{FromBytes, IntoBytes};

use super::Failure;
use crate::device::DRIVER_IOVAS;
use crate::{CALLER_IOVAS, Dma, Error, PAGE_SIZE};

struct Region {
    iova: u64,
    len: usize,
    memory: *mut u8,
    _owner: Box<dyn Send>,
}

// SAFETY: the pointer is into memory that `_owner` keeps alive, and is tied to no thread.
unsafe impl Send for Region {}

#[derive(Default)]
pub(super) struct Iommu {
    /// Sorted by IOVA.
    regions: Vec<Region>,
    allocated: u64,
}

impl Iommu {
    /// # Safety
    /// As for [`super::SimDrive::map`].
    pub unsafe fn map(&mut self, iova: u64, memory: *mut u8, len: usize, owner: Box<dyn Send>) {
        assert!(CALLER_IOVAS.contains(&iova) && iova + len as u64 <= CALLER_IOVAS.end);
        assert!((iova as usize | len).is_multiple_of(PAGE_SIZE), "an IOMMU maps whole pages");
        self.insert(Region { iova, len, memory, _owner: owner });
    }

    pub fn allocate(&mut self, len: usize) -> Result<Dma, Error> {
        let len = len.next_multiple_of(PAGE_SIZE);
        let memory = MmapMut::map_anon(len).map_err(Error::os("allocate the drive's queues"))?;
        let memory = Arc::new(MmapRaw::from(memory));
        let iova = DRIVER_IOVAS.start + self.allocated;
        // An unmapped page after each catches overruns.
        self.allocated += (len + PAGE_SIZE) as u64;
        self.insert(Region { iova, len, memory: memory.as_mut_ptr(), _owner: Box::new(memory.clone()) });
        Ok(Dma::new(memory, 0..len, iova))
    }

    fn insert(&mut self, region: Region) {
        self.regions.push(region);
        self.regions.sort_by_key(|region| region.iova);
        let apart = |pair: &[Region]| pair[0].iova + pair[0].len as u64 <= pair[1].iova;
        assert!(self.regions.windows(2).all(apart), "regions overlap");
    }

    /// Visits the memory behind a range, region by region, with the offset and length of each part.
    fn walk(
        &self,
        iova: u64,
        len: usize,
        mut visit: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Failure> {
        let mut done = 0;
        while done < len {
            let at = iova.saturating_add(done as u64);
            let region = self.regions[..self.regions.partition_point(|region| region.iova <= at)]
                .last()
                .filter(|region| at - region.iova < region.len as u64)
                .ok_or(Failure::breach(Status::DATA_TRANSFER_ERROR, "DMA to an unmapped address"))?;
            let within = (at - region.iova) as usize;
            let part = (len - done).min(region.len - within);
            visit(region.memory.wrapping_add(within), done, part);
            done += part;
        }
        Ok(())
    }

    pub fn check(&self, iova: u64, len: usize) -> Result<(), Failure> {
        self.walk(iova, len, |_, _, _| ())
    }

    pub fn read(&self, iova: u64, bytes: &mut [u8]) -> Result<(), Failure> {
        self.walk(iova, bytes.len(), |memory, offset, len| {
            // SAFETY: the part is inside a live region, which its owner leaves to the drive.
            unsafe { memory.copy_to_nonoverlapping(bytes[offset..][..len].as_mut_ptr(), len) }
        })
    }

    pub fn write(&self, iova: u64, bytes: &[u8]) -> Result<(), Failure> {
        self.walk(iova, bytes.len(), |memory, offset, len| {
            // SAFETY: the part is inside a live region, which its owner leaves to the drive.
            unsafe { memory.copy_from_nonoverlapping(bytes[offset..][..len].as_ptr(), len) }
        })
    }

    pub fn load<T: FromBytes + IntoBytes>(&self, iova: u64) -> Result<T, Failure> {
        let mut value = T::new_zeroed();
        self.read(iova, value.as_mut_bytes()).map(|()| value)
    }
}

/// Memory for the queues of a drive that a test plays itself. An access outside what it has allocated panics.
#[derive(Default)]
pub struct QueueMemory(Iommu);

impl QueueMemory {
    pub fn allocate(&mut self, len: usize) -> Result<Dma, Error> {
        self.0.allocate(len)
    }

    pub fn load<T: FromBytes + IntoBytes>(&self, iova: u64) -> T {
        self.0.load(iova).expect("the address is mapped")
    }

    pub fn store(&mut self, iova: u64, bytes: &[u8]) {
        self.0.write(iova, bytes).expect("the address is mapped");
    }
}
