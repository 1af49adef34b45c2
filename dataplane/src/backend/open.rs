//! From a namespace's configuration to a [`Device`].

use std::sync::Arc;

use shunt_netstack::Region;
use shunt_nvme_pcie::OpenError;

use super::nvme::Wanted;
use super::paths::PathEntry;
use super::{Device, KnownDrive, file, null, nvme, pmem, ram};
use crate::config::BackendConfig;

pub(crate) const DEFAULT_BLOCK_SIZE: u32 = 512;

/// Opens devices. Use one for the process. Its devices, and their DMA mappings, may outlive it.
///
/// Every error is one line that says what to do.
pub(crate) struct Opener {
    cores: usize,
    drives: nvme::Drives,
}

impl Opener {
    pub fn new(cores: usize) -> Self {
        Self { cores, drives: nvme::Drives::default() }
    }

    /// Can block for seconds. With `read_only` a file or a drive need not be writable, and writes to it fail.
    pub fn open(
        &mut self,
        config: &BackendConfig,
        block_size: Option<u32>,
        read_only: bool,
    ) -> Result<Device, String> {
        self.open_known(config, block_size, read_only, None)
    }

    /// A drive that hosts know need not be there: its namespace then waits for it.
    pub fn open_known(
        &mut self,
        config: &BackendConfig,
        block_size: Option<u32>,
        read_only: bool,
        known: Option<&KnownDrive>,
    ) -> Result<Device, String> {
        let chosen = checked(block_size)?;
        let entry = |path, size| PathEntry { path, size, block_size: chosen, read_only };
        match config {
            BackendConfig::Nvme { drive, sgl, nsid } => {
                let mut wanted =
                    Wanted { nsid: *nsid, block_size, read_only, known, ..Wanted::on_cores(self.cores) };
                wanted.queues.sgl = *sgl;
                self.drives.open(drive, &wanted)
            }
            // Only the drive, which then opens its volumes.
            BackendConfig::Volume { drive, .. } => {
                self.drives.open(drive, &Wanted { known, read_only, ..Wanted::for_volumes(self.cores) })
            }
            BackendConfig::File { path, size } => file::open(entry(path, *size), self.cores),
            BackendConfig::Pmem { path, size } => pmem::open(entry(path, *size), self.cores),
            BackendConfig::Ram { size } => ram::open(*size, chosen, self.cores),
            BackendConfig::Null { size } => null::open(*size, chosen, self.cores),
        }
    }

    /// Lets every drive, open now or later, reach a region's frames. Without a drive it costs nothing.
    pub fn map_region(&mut self, region: &Arc<Region>) -> Result<(), String> {
        self.drives.map_region(region)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProbeError {
    #[error(transparent)]
    Drive(#[from] OpenError),
    #[error("{0}")]
    Other(String),
}

impl From<String> for ProbeError {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

/// Checks as much of what [`Opener::open`] needs as it can while changing nothing, and describes the device.
///
/// A device that is in use is no error, as a running target may be serving it.
pub(crate) fn probe(
    config: &BackendConfig,
    block_size: Option<u32>,
    read_only: bool,
) -> Result<String, ProbeError> {
    let block_size = checked(block_size)?;
    let entry = |path, size| PathEntry { path, size, block_size, read_only };
    Ok(match config {
        BackendConfig::Nvme { drive, .. } => nvme::probe(drive)?,
        BackendConfig::Volume { drive, name, .. } => format!("volume {name} on {}", nvme::probe(drive)?),
        BackendConfig::File { path, size } => file::probe(entry(path, *size))?,
        BackendConfig::Pmem { path, size } => pmem::probe(entry(path, *size))?,
        BackendConfig::Ram { size } => ram::probe(*size, block_size)?,
        BackendConfig::Null { size } => null::open(*size, block_size, 0)?.info.description,
    })
}

/// The identity and block size that the device would have. Only opening a drive tells its own.
pub(crate) fn identify(config: &BackendConfig, block_size: Option<u32>) -> Option<(String, u32)> {
    let identity = match config {
        BackendConfig::Nvme { .. } | BackendConfig::Volume { .. } => None,
        BackendConfig::File { path, .. } => file::identify(path),
        BackendConfig::Pmem { path, .. } => pmem::identify(path).map(|(identity, _)| identity),
        BackendConfig::Ram { .. } | BackendConfig::Null { .. } => Some(config.name().to_owned()),
    };
    identity.zip(checked(block_size).ok())
}

/// The bytes that a file or a pool now holds.
pub(crate) fn stored_size(config: &BackendConfig) -> Option<u64> {
    match config {
        BackendConfig::File { path, .. } => path.metadata().ok().map(|found| found.len()),
        BackendConfig::Pmem { path, .. } => pmem::identify(path).map(|(_, size)| size),
        _ => None,
    }
}

fn checked(block_size: Option<u32>) -> Result<u32, String> {
    match block_size.unwrap_or(DEFAULT_BLOCK_SIZE) {
        size @ (512 | 4096) => Ok(size),
        size => Err(format!("blocks of {size} bytes are not supported: set `block_size` to 512 or 4096")),
    }
}

/// The blocks in a configured size.
pub(super) fn whole_blocks(size: u64, block_size: u32) -> Result<u64, String> {
    if size == 0 || !size.is_multiple_of(block_size.into()) {
        return Err(format!(
            "{size} bytes are not one or more whole blocks: set `size` to a multiple of {block_size}"
        ));
    }
    Ok(size / u64::from(block_size))
}
