//! One drive's queue memory: hugepages where there are any, and ordinary pages otherwise.

#![allow(unsafe_code)]

use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::iommu::{HUGE_PAGE, Iommu, Mapping};
use crate::{Dma, Error, PAGE_SIZE};

struct Chunk {
    // Declared first, so that the drives lose the memory before the process does.
    _mapping: Mapping,
    memory: Arc<MmapRaw>,
    iova: u64,
    used: usize,
}

/// Frees nothing until it is dropped. A chunk of which nothing is held is used again, so that resets take no
/// more memory: allocate only while the drive knows of no queue that has been dropped.
#[derive(Default)]
pub(super) struct Arena {
    chunks: Vec<Chunk>,
}

impl Arena {
    pub fn allocate(&mut self, iommu: &Iommu, len: usize) -> Result<Dma, Error> {
        let len = len.next_multiple_of(PAGE_SIZE);
        self.chunks.iter_mut().for_each(Chunk::clear_if_unused);
        let chunk = match self.chunks.iter().position(|chunk| chunk.used + len <= chunk.memory.len()) {
            Some(index) => &mut self.chunks[index],
            None => self.chunks.push_mut(Chunk::new(iommu, len)?),
        };
        let start = chunk.used;
        chunk.used += len;
        Ok(Dma::new(chunk.memory.clone(), start..chunk.used, chunk.iova + start as u64))
    }
}

impl Chunk {
    fn clear_if_unused(&mut self) {
        if Arc::get_mut(&mut self.memory).is_some() {
            let used = std::mem::take(&mut self.used);
            let mut old = Dma::new(self.memory.clone(), 0..used, self.iova);
            (0..used / 8).for_each(|word| old.write(word, [0]));
        }
    }

    fn new(iommu: &Iommu, len: usize) -> Result<Self, Error> {
        let huge = Some(HUGE_PAGE.ilog2() as u8);
        let memory = MmapOptions::new()
            .len(len.next_multiple_of(HUGE_PAGE))
            .huge(huge)
            .map_anon()
            .or_else(|_| MmapOptions::new().len(len.next_multiple_of(iommu.page_size)).map_anon())
            .map_err(Error::os("allocate the drive's queues"))?;
        // After a fork, copy-on-write could leave the drive and this process with different pages.
        memory.advise(Advice::DontFork).map_err(Error::os("keep the drive's queues from child processes"))?;
        let memory = Arc::new(MmapRaw::from(memory));
        let iova = iommu.reserve(memory.len())?;
        // SAFETY: the chunk keeps the memory until the mapping is gone, and `Dma` accesses it as volatile.
        let mapping = unsafe { iommu.map(iova, memory.as_mut_ptr(), memory.len())? };
        Ok(Self { _mapping: mapping, memory, iova, used: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::DRIVER_IOVAS;

    #[test]
    fn allocations_are_zeroed_page_aligned_and_apart() {
        let (iommu, mut arena) = (Iommu::default(), Arena::default());
        let (mut ranges, mut held) = (Vec::new(), Vec::new());
        for len in [512, 16 << 10, 3 << 20, 4096] {
            let mut memory = arena.allocate(&iommu, len).unwrap();
            assert_eq!((memory.read(0), memory.read(len / 8 - 1)), (0, 0));
            memory.write(0, [1]);
            memory.write(len / 8 - 1, [1]);
            assert!(memory.iova().is_multiple_of(4096) && DRIVER_IOVAS.contains(&memory.iova()));
            ranges.push((memory.iova(), memory.iova() + len as u64));
            held.push(memory);
        }
        ranges.sort();
        assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0));
    }

    #[test]
    fn what_a_reset_has_dropped_is_used_again_and_zeroed() {
        let (iommu, mut arena) = (Iommu::default(), Arena::default());
        for _ in 0..4 {
            let mut memory = arena.allocate(&iommu, 2 << 20).unwrap();
            assert_eq!((memory.read(7), arena.chunks.len()), (0, 1));
            memory.write(7, [1]);
        }
    }
}
