//! Write Zeroes, deallocation, Verify and Copy, which can cover far more than one command may.
//!
//! A sweep sends its commands one after another from one slot, so it fits any queue and crowds out nothing.

use shunt_nvme_spec::Command;
use shunt_nvme_spec::nvm::{self, CopyRange, DsmRange};
use shunt_nvme_spec::opcode::nvm as opcode;

use super::pointer::List;
use crate::Namespace;
use crate::info::SweepLimits;

#[derive(Clone, Copy)]
enum Kind {
    Zeroes {
        flags: u32,
        block_shift: u8,
    },
    /// Plain writes, all of whose pages are the one at `page`.
    Writes {
        flags: u32,
        block_shift: u8,
        page: u64,
        max_transfer: u32,
    },
    Deallocation,
    Verification {
        flags: u32,
        block_shift: u8,
    },
    /// The sweep is over the destination, and each source block lies `distance` after its copy, modulo 2^64.
    Copy {
        flags: u32,
        distance: u64,
        max_blocks: u32,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Sweep {
    kind: Kind,
    nsid: u32,
    lba: u64,
    blocks: u32,
}

impl Sweep {
    pub fn zeroes(namespace: &Namespace, lba: u64, blocks: u32, fua: bool, deallocate: bool) -> Self {
        let fua = if fua { nvm::FUA } else { 0 };
        let deac = if deallocate && namespace.zeroes_deallocate { nvm::DEAC } else { 0 };
        let kind = Kind::Zeroes { flags: fua | deac, block_shift: namespace.block_shift };
        Self { kind, nsid: namespace.id, lba, blocks }
    }

    pub fn writes(
        namespace: &Namespace,
        lba: u64,
        blocks: u32,
        fua: bool,
        page: u64,
        max_transfer: u32,
    ) -> Self {
        let flags = if fua { nvm::FUA } else { 0 };
        let kind = Kind::Writes { flags, block_shift: namespace.block_shift, page, max_transfer };
        Self { kind, nsid: namespace.id, lba, blocks }
    }

    pub fn deallocation(namespace: &Namespace, lba: u64, blocks: u32) -> Self {
        Self { kind: Kind::Deallocation, nsid: namespace.id, lba, blocks }
    }

    pub fn verification(namespace: &Namespace, lba: u64, blocks: u32, fua: bool) -> Self {
        let flags = if fua { nvm::FUA } else { 0 };
        let kind = Kind::Verification { flags, block_shift: namespace.block_shift };
        Self { kind, nsid: namespace.id, lba, blocks }
    }

    pub fn copy(namespace: &Namespace, from: u64, to: u64, blocks: u32, fua: bool) -> Self {
        let flags = if fua { nvm::FUA } else { 0 };
        let kind = Kind::Copy { flags, distance: from.wrapping_sub(to), max_blocks: namespace.max_copy };
        Self { kind, nsid: namespace.id, lba: to, blocks }
    }

    pub fn is_done(&self) -> bool {
        self.blocks == 0
    }

    pub fn next_command(&mut self, limits: &SweepLimits, mut list: List<'_>) -> Command {
        let mut command = Command { nsid: self.nsid.into(), ..Command::default() };
        match self.kind {
            Kind::Zeroes { flags, block_shift } => {
                let (lba, blocks) =
                    self.take((limits.zeroes_bytes >> block_shift).min(nvm::MAX_BLOCKS.into()));
                command.opcode = opcode::WRITE_ZEROES;
                command.cdw12.set(flags);
                command.set_slba(lba);
                command.set_blocks(blocks);
            }
            Kind::Writes { flags, block_shift, page, max_transfer } => {
                let (lba, blocks) = self.take((max_transfer >> block_shift).into());
                command.opcode = opcode::WRITE;
                command.data = list.repeat_page(page, blocks << block_shift);
                command.cdw12.set(flags);
                command.set_slba(lba);
                command.set_blocks(blocks);
            }
            Kind::Verification { flags, block_shift } => {
                let (lba, blocks) =
                    self.take((limits.verify_bytes >> block_shift).min(nvm::MAX_BLOCKS.into()));
                command.opcode = opcode::VERIFY;
                command.cdw12.set(flags);
                command.set_slba(lba);
                command.set_blocks(blocks);
            }
            Kind::Copy { flags, distance, max_blocks } => {
                let (lba, blocks) = self.take(max_blocks.into());
                list.set::<4>(0, zerocopy::transmute!(CopyRange::new(lba.wrapping_add(distance), blocks)));
                command.opcode = opcode::COPY;
                command.data.address.set(list.iova());
                command.cdw12.set(flags);
                command.set_slba(lba);
            }
            Kind::Deallocation => {
                let max_ranges = limits.ranges.min(nvm::MAX_DSM_RANGES);
                let (mut ranges, mut allowance) = (0, limits.deallocate_blocks);
                while !self.is_done() && allowance > 0 && ranges < max_ranges {
                    let (lba, blocks) = self.take(allowance.min(limits.range_blocks.into()));
                    list.set::<2>(ranges, zerocopy::transmute!(DsmRange::new(lba, blocks)));
                    ranges += 1;
                    allowance -= u64::from(blocks);
                }
                command.opcode = opcode::DATASET_MANAGEMENT;
                command.data.address.set(list.iova());
                command.cdw10.set(ranges as u32 - 1);
                command.cdw11.set(nvm::DSM_DEALLOCATE);
            }
        }
        command
    }

    fn take(&mut self, limit: u64) -> (u64, u32) {
        let range = (self.lba, limit.min(self.blocks.into()) as u32);
        self.lba += u64::from(range.1);
        self.blocks -= range.1;
        range
    }
}
