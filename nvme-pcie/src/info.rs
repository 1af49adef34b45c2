//! What a drive and its namespaces say about themselves, reduced to what the driver and its callers use.

use shunt_nvme_spec::identify;
use shunt_nvme_spec::registers::Vs;

use crate::quirks::Quirks;
use crate::{Error, MAX_TRANSFER, PAGE_SIZE};

/// Which pieces of memory a drive can be pointed at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    /// The first piece starts on a dword, and pieces meet on page boundaries.
    #[default]
    Prp,
    /// Every address and length is a multiple of four.
    DwordSgl,
    /// Any pieces.
    ByteSgl,
}

#[derive(Clone, Debug, Default)]
pub struct DriveInfo {
    /// Printable ASCII, like the model and the firmware.
    pub serial: String,
    pub model: String,
    pub firmware: String,
    pub version: Vs,
    pub addressing: Addressing,
    /// The most bytes in one command: MDTS, or [`MAX_TRANSFER`] if that is less.
    pub max_transfer: u32,
    pub volatile_cache: bool,
    pub write_zeroes: bool,
    pub deallocate: bool,
    pub compare: bool,
    pub verify: bool,
    /// With source ranges of format 0. See also [`Namespace::max_copy`].
    pub copy: bool,
    pub(crate) sweep_limits: SweepLimits,
    /// How long the drive expects a shutdown to take, or 0.
    pub(crate) shutdown_time: u64,
}

/// How much one Write Zeroes, Verify or Dataset Management command may cover.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SweepLimits {
    pub zeroes_bytes: u64,
    pub verify_bytes: u64,
    pub ranges: usize,
    pub range_blocks: u32,
    pub deallocate_blocks: u64,
}

impl DriveInfo {
    pub(crate) fn new(version: Vs, id: &identify::Controller, quirks: Quirks) -> Self {
        use identify::Controller as Id;
        let mdts = pages_to_bytes(id.mdts).unwrap_or(u64::MAX);
        Self {
            serial: printable(&id.sn),
            model: printable(&id.mn),
            firmware: printable(&id.fr),
            version,
            addressing: match id.sgls.get() & Id::SGLS_SUPPORT_MASK {
                _ if quirks.broken_sgls => Addressing::Prp,
                Id::SGLS_BYTE_ALIGNED => Addressing::ByteSgl,
                Id::SGLS_DWORD_ALIGNED => Addressing::DwordSgl,
                _ => Addressing::Prp,
            },
            max_transfer: mdts.min(MAX_TRANSFER.into()) as u32,
            volatile_cache: id.vwc & Id::VWC_PRESENT != 0,
            write_zeroes: id.oncs.get() & Id::ONCS_WRITE_ZEROES != 0 && !quirks.broken_write_zeroes,
            deallocate: id.oncs.get() & Id::ONCS_DATASET_MANAGEMENT != 0,
            compare: id.oncs.get() & Id::ONCS_COMPARE != 0,
            verify: id.oncs.get() & Id::ONCS_VERIFY != 0,
            copy: id.oncs.get() & Id::ONCS_COPY != 0 && id.ocfs.get() & Id::OCFS_FORMAT_0 != 0,
            // Drives that state no limit for Write Zeroes are known to apply MDTS to it.
            sweep_limits: SweepLimits {
                zeroes_bytes: mdts,
                verify_bytes: mdts,
                ranges: usize::MAX,
                range_blocks: u32::MAX,
                deallocate_blocks: u64::MAX,
            },
            shutdown_time: u64::from(id.rtd3e.get()) * 1000,
        }
    }

    pub(crate) fn apply_limits(&mut self, id: &identify::NvmController) {
        let limits = &mut self.sweep_limits;
        if let Some(bytes) = pages_to_bytes(id.wzsl) {
            limits.zeroes_bytes = bytes;
        }
        if let Some(bytes) = pages_to_bytes(id.vsl) {
            limits.verify_bytes = bytes;
        }
        if id.dmrl != 0 {
            limits.ranges = id.dmrl.into();
        }
        if id.dmrsl != 0 {
            limits.range_blocks = id.dmrsl.get();
        }
        if id.dmsl != 0 {
            limits.deallocate_blocks = id.dmsl.get();
        }
    }
}

/// Reads MDTS, WZSL or VSL. Their unit is CAP.MPSMIN, which bring-up has checked to be [`PAGE_SIZE`].
fn pages_to_bytes(power: u8) -> Option<u64> {
    (power != 0).then(|| (PAGE_SIZE as u64) << power.min(32))
}

/// Trims a drive's padded string, and keeps anything that is not text out of logs and terminals.
pub(crate) fn printable(field: &[u8]) -> String {
    let text = field.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii();
    text.iter().map(|&byte| if matches!(byte, b' '..=b'~') { char::from(byte) } else { '?' }).collect()
}

/// One of the drive's namespaces, in a format that the driver can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    pub blocks: u64,
    pub write_protected: bool,
    /// The most blocks in a Copy of one range, or 0 if it takes none.
    pub max_copy: u32,
    /// The drive's own identifiers, each all zeros if it has none.
    pub nguid: [u8; 16],
    pub eui64: [u8; 8],
    pub(crate) block_shift: u8,
    /// Write Zeroes can deallocate, and such blocks read as zeros.
    pub(crate) zeroes_deallocate: bool,
    metadata: u16,
}

impl Namespace {
    /// `None` for an inactive namespace.
    pub(crate) fn new(nsid: u32, id: &identify::Namespace) -> Option<Self> {
        use identify::Namespace as Id;
        (id.nsze != 0).then(|| Self {
            id: nsid,
            blocks: id.nsze.get(),
            write_protected: id.nsattr & Id::NSATTR_WRITE_PROTECTED != 0,
            max_copy: id.mcl.get().min(id.mssrl.get().into()),
            nguid: id.nguid,
            eui64: id.eui64,
            block_shift: id.format().lbads,
            zeroes_deallocate: id.dlfeat & Id::DLFEAT_WRITE_ZEROES_DEALLOCATES != 0
                && id.dlfeat & Id::DLFEAT_READ_MASK == Id::DLFEAT_READS_ZEROES,
            metadata: id.format().ms.get(),
        })
    }

    pub(crate) fn usable(self) -> Result<Self, Error> {
        if self.metadata != 0 {
            return Err(Error::Metadata { nsid: self.id, bytes: self.metadata });
        }
        if !(9..=PAGE_SIZE.ilog2()).contains(&self.block_shift.into()) {
            return Err(Error::BlockSize { nsid: self.id, shift: self.block_shift });
        }
        Ok(self)
    }

    /// From 512 to 4096 bytes.
    #[inline]
    pub fn block_size(&self) -> u32 {
        1 << self.block_shift
    }
}
