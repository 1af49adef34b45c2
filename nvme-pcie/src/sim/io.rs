//! The simulated drive's NVM commands.

use shunt_nvme_spec::nvm::{self, CopyRange, DsmRange};
use shunt_nvme_spec::opcode::nvm as opcode;
use shunt_nvme_spec::{Command, Status};
use zerocopy::IntoBytes;

use super::controller::State;
use super::{Failure, NSID, pointer, require};
use crate::PAGE_SIZE;

/// Whether `bytes` respects a limit that is given as MDTS is.
fn within(bytes: u64, power: u8) -> bool {
    power == 0 || bytes <= (PAGE_SIZE as u64) << power
}

impl State {
    pub fn execute_io(&mut self, command: &Command) -> Result<(), Failure> {
        let number = self.counters.commands;
        self.counters.commands += 1;
        if let Some(&(_, status)) = self.planned_failures.iter().find(|planned| planned.0 == number) {
            return Err(Failure { status, rule: None });
        }
        let error = self.errors.filter(|errors| self.rng.f64() < errors.share);
        if error.is_none_or(|error| error.late) {
            self.carry_out(command)?;
        }
        self.counters.errors += u64::from(error.is_some());
        error.map_or(Ok(()), |error| Err(Failure { status: error.status, rule: None }))
    }

    pub fn carry_out(&mut self, command: &Command) -> Result<(), Failure> {
        require(command.nsid == NSID, Status::INVALID_NAMESPACE, "no such namespace")?;
        let plain =
            command.flags & 0x3f == 0 && command.cdw2 == 0 && command.cdw3 == 0 && command.metadata == 0;
        require(plain, Status::INVALID_FIELD, "a reserved or unsupported field is set")?;
        match command.opcode {
            opcode::READ | opcode::WRITE => self.transfer(command),
            opcode::FLUSH => {
                self.counters.flushes += 1;
                self.media.commit_all();
                Ok(())
            }
            opcode::COMPARE if self.config.compare => self.compare(command),
            opcode::VERIFY if self.config.verify => self.verify(command),
            opcode::COPY if self.config.copy => self.copy(command),
            opcode::WRITE_ZEROES if self.config.write_zeroes => self.write_zeroes(command),
            opcode::DATASET_MANAGEMENT if self.config.deallocate => self.deallocate(command),
            _ => Err(Failure::breach(Status::INVALID_OPCODE, "an I/O command that is not supported")),
        }
    }

    fn check_range(&self, lba: u64, blocks: u32) -> Result<(), Failure> {
        let inside = lba.checked_add(blocks.into()).is_some_and(|end| end <= self.config.blocks);
        require(inside, Status::LBA_OUT_OF_RANGE, "blocks past the end of the namespace")
    }

    /// The length in bytes of a command that may have `flags` in dword 12.
    fn checked_length(&self, command: &Command, flags: u32) -> Result<u64, Failure> {
        require(
            command.cdw12.get() & !(flags | 0xffff) == 0,
            Status::INVALID_FIELD,
            "an unsupported flag is set",
        )?;
        self.check_range(command.slba(), command.blocks())?;
        Ok(u64::from(command.blocks()) * u64::from(self.config.block_size))
    }

    fn transfer(&mut self, command: &Command) -> Result<(), Failure> {
        let len = self.checked_length(command, nvm::FUA)?;
        require(within(len, self.config.mdts), Status::INVALID_FIELD, "a transfer exceeds MDTS")?;
        let (iommu, addressing, len) = (&self.iommu, self.config.addressing, len as usize);
        pointer::walk(iommu, addressing, command, len, |iova, _, len| iommu.check(iova, len))?;
        if !self.config.move_data {
            return Ok(());
        }
        let (lba, blocks) = (command.slba(), command.blocks());
        if command.opcode == opcode::READ {
            let data = self.media.blocks(lba, blocks);
            pointer::walk(iommu, addressing, command, len, |iova, at, len| {
                iommu.write(iova, &data[at..][..len])
            })?;
        } else {
            let data = self.media.blocks_mut(lba, blocks);
            pointer::walk(iommu, addressing, command, len, |iova, at, len| {
                iommu.read(iova, &mut data[at..][..len])
            })?;
            self.audit_landing(lba, blocks);
        }
        if command.fua() {
            self.media.commit(lba, blocks);
        }
        Ok(())
    }

    fn compare(&mut self, command: &Command) -> Result<(), Failure> {
        self.counters.compares += 1;
        let len = self.checked_length(command, nvm::FUA)?;
        require(within(len, self.config.mdts), Status::INVALID_FIELD, "a transfer exceeds MDTS")?;
        let (mut page, mut differs) = ([0; PAGE_SIZE], false);
        pointer::walk(&self.iommu, self.config.addressing, command, len as usize, |iova, at, len| {
            self.iommu.check(iova, len)?;
            for start in (0..len).step_by(PAGE_SIZE).filter(|_| self.config.move_data) {
                let sent = &mut page[..PAGE_SIZE.min(len - start)];
                self.iommu.read(iova + start as u64, sent)?;
                differs |=
                    !self.media.blocks(command.slba(), command.blocks())[at + start..].starts_with(sent);
            }
            Ok(())
        })?;
        if command.fua() {
            self.media.commit(command.slba(), command.blocks());
        }
        if differs { Err(Failure { status: Status::COMPARE_FAILURE, rule: None }) } else { Ok(()) }
    }

    fn verify(&mut self, command: &Command) -> Result<(), Failure> {
        self.counters.verifies += 1;
        let len = self.checked_length(command, nvm::FUA)?;
        require(within(len, self.config.vsl), Status::INVALID_FIELD, "Verify exceeds VSL")?;
        if command.fua() {
            self.media.commit(command.slba(), command.blocks());
        }
        Ok(())
    }

    fn copy(&mut self, command: &Command) -> Result<(), Failure> {
        self.counters.copies += 1;
        let plain = command.cdw12.get() & !(nvm::FUA | 0xff) == 0;
        require(plain, Status::INVALID_FIELD, "an unsupported flag or format is set")?;
        let mut ranges = [CopyRange::default(); 256];
        let ranges = &mut ranges[..command.copy_ranges()];
        let bytes = ranges.as_mut_bytes();
        pointer::walk(&self.iommu, self.config.addressing, command, bytes.len(), |iova, at, len| {
            self.iommu.read(iova, &mut bytes[at..][..len])
        })?;
        let (mut to, total) = (command.slba(), ranges.iter().map(CopyRange::blocks).sum());
        let limit = |holds, rule| require(holds, Status::SIZE_LIMIT_EXCEEDED, rule);
        limit(ranges.len() <= usize::from(self.config.msrc) + 1, "more ranges than MSRC")?;
        limit(total <= self.config.mcl, "more blocks than MCL")?;
        self.check_range(to, total)?;
        for (from, blocks) in ranges.iter().map(|range| (range.slba.get(), range.blocks())) {
            limit(blocks <= self.config.mssrl.into(), "a range exceeds MSSRL")?;
            self.check_range(from, blocks)?;
            let apart = from + u64::from(blocks) <= to || to + u64::from(total) <= from;
            require(apart, Status::OVERLAPPING_RANGE, "a Copy overlaps itself")?;
        }
        let moves_data = self.config.move_data;
        for range in ranges.iter().filter(|_| moves_data) {
            self.media.copy(range.slba.get(), to, range.blocks());
            self.audit_landing(to, range.blocks());
            to += u64::from(range.blocks());
        }
        if command.fua() {
            self.media.commit(command.slba(), total);
        }
        Ok(())
    }

    fn write_zeroes(&mut self, command: &Command) -> Result<(), Failure> {
        let len =
            self.checked_length(command, nvm::FUA | if self.config.deallocate { nvm::DEAC } else { 0 })?;
        require(within(len, self.config.wzsl), Status::INVALID_FIELD, "Write Zeroes exceeds WZSL")?;
        self.zero(command.slba(), command.blocks());
        if command.fua() {
            self.media.commit(command.slba(), command.blocks());
        }
        Ok(())
    }

    fn deallocate(&mut self, command: &Command) -> Result<(), Failure> {
        let mut ranges = [DsmRange::default(); nvm::MAX_DSM_RANGES];
        // Like some real drives, it fetches all the ranges that there could be.
        let bytes = ranges.as_mut_bytes();
        pointer::walk(&self.iommu, self.config.addressing, command, bytes.len(), |iova, at, len| {
            self.iommu.read(iova, &mut bytes[at..][..len])
        })?;
        let ranges = &ranges[..command.dsm_ranges()];
        let limit =
            |value: u64, limit: u64, rule| require(limit == 0 || value <= limit, Status::INVALID_FIELD, rule);
        limit(ranges.len() as u64, self.config.dmrl.into(), "more ranges than DMRL")?;
        limit(
            ranges.iter().map(|range| u64::from(range.blocks)).sum(),
            self.config.dmsl,
            "more blocks than DMSL",
        )?;
        for range in ranges {
            limit(range.blocks.into(), self.config.dmrsl.into(), "a range exceeds DMRSL")?;
            self.check_range(range.slba.get(), range.blocks.get())?;
        }
        for range in ranges.iter().filter(|_| command.dsm_deallocates()) {
            self.zero(range.slba.get(), range.blocks.get());
        }
        Ok(())
    }

    fn zero(&mut self, lba: u64, blocks: u32) {
        if self.config.move_data {
            self.media.blocks_mut(lba, blocks).fill(0);
            self.audit_landing(lba, blocks);
        }
    }
}
