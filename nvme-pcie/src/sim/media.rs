//! The simulated drive's blocks, and its volatile cache.

use std::ops::Range;

use super::SimConfig;

pub(super) struct Media {
    block_size: usize,
    /// What reads return. Empty on a drive that moves no data.
    current: Vec<u8>,
    /// What a power cut leaves, for the blocks in `dirty`.
    saved: Vec<u8>,
    /// A bit for each block that is only in the cache. Empty on a drive without one.
    dirty: Vec<u64>,
}

impl Media {
    pub fn new(config: &SimConfig) -> Self {
        let block_size = config.block_size as usize;
        let mut media = Self { block_size, current: Vec::new(), saved: Vec::new(), dirty: Vec::new() };
        media.fit(config);
        media
    }

    /// Grows to the configured size.
    pub fn fit(&mut self, config: &SimConfig) {
        let blocks = if config.move_data { config.blocks as usize } else { 0 };
        let cached = if config.volatile_cache { blocks } else { 0 };
        for (bytes, blocks) in [(&mut self.current, blocks), (&mut self.saved, cached)] {
            // Fresh zeros cost nothing until they are touched.
            let old = std::mem::replace(bytes, vec![0; blocks * self.block_size]);
            bytes[..old.len()].copy_from_slice(&old);
        }
        self.dirty.resize(cached.div_ceil(64), 0);
    }

    fn bytes(&self, lba: u64, blocks: u32) -> Range<usize> {
        lba as usize * self.block_size..(lba as usize + blocks as usize) * self.block_size
    }

    pub fn blocks(&self, lba: u64, blocks: u32) -> &[u8] {
        &self.current[self.bytes(lba, blocks)]
    }

    /// The blocks, to be changed in the cache.
    pub fn blocks_mut(&mut self, lba: u64, blocks: u32) -> &mut [u8] {
        for block in lba..lba + u64::from(blocks) {
            let bytes = self.bytes(block, 1);
            let Some(word) = self.dirty.get_mut(block as usize / 64) else { break };
            if *word & 1 << (block % 64) == 0 {
                *word |= 1 << (block % 64);
                self.saved[bytes.clone()].copy_from_slice(&self.current[bytes]);
            }
        }
        let bytes = self.bytes(lba, blocks);
        &mut self.current[bytes]
    }

    pub fn copy(&mut self, from: u64, to: u64, blocks: u32) {
        self.blocks_mut(to, blocks);
        let (source, destination) = (self.bytes(from, blocks), self.bytes(to, blocks));
        self.current.copy_within(source, destination.start);
    }

    pub fn commit(&mut self, lba: u64, blocks: u32) {
        for block in lba..lba + u64::from(blocks) {
            let Some(word) = self.dirty.get_mut(block as usize / 64) else { break };
            *word &= !(1 << (block % 64));
        }
    }

    /// Commits the cached blocks for which `picks` says so, and returns how many are left.
    pub fn commit_some(&mut self, mut picks: impl FnMut() -> bool) -> u64 {
        for word in &mut self.dirty {
            for bit in 0..64 {
                if *word & 1 << bit != 0 && picks() {
                    *word &= !(1 << bit);
                }
            }
        }
        self.dirty.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    pub fn commit_all(&mut self) {
        self.dirty.fill(0);
    }

    pub fn lose_cache(&mut self) {
        for block in
            (0..self.dirty.len() * 64).filter(|block| self.dirty[block / 64] & 1 << (block % 64) != 0)
        {
            let bytes = self.bytes(block as u64, 1);
            self.current[bytes.clone()].copy_from_slice(&self.saved[bytes]);
        }
        self.dirty.fill(0);
    }
}
