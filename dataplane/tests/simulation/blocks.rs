//! Blocks that say which write they came from, and where they belong.

use std::sync::LazyLock;

use crate::model::CommandId;

const STAMP: usize = 16;
const PLACES: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PLACES + 4096];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Zeros,
    Written { by: CommandId, lba: u64 },
}

fn filler(by: CommandId, lba: u64, block_size: usize) -> &'static [u8] {
    &NOISE[by.wrapping_mul(1031).wrapping_add(lba as usize) % PLACES..][..block_size - STAMP]
}

impl Content {
    pub fn append_to(self, data: &mut Vec<u8>, block_size: usize) {
        let Self::Written { by, lba } = self else { return data.resize(data.len() + block_size, 0) };
        data.extend((by as u64).to_le_bytes());
        data.extend((!lba).to_le_bytes());
        data.extend_from_slice(filler(by, lba, block_size));
    }

    /// None unless every byte is right.
    pub fn of(block: &[u8]) -> Option<Self> {
        if *block == [0; 4096][..block.len()] {
            return Some(Self::Zeros);
        }
        let word = |at: usize| u64::from_le_bytes(block[at..at + 8].try_into().unwrap());
        let (by, lba) = (word(0) as CommandId, !word(8));
        (block[STAMP..] == *filler(by, lba, block.len())).then_some(Self::Written { by, lba })
    }
}
