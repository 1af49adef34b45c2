//! A namespace in a file or on a block device, through io_uring.

mod disk;
mod job;
mod queue;
mod ring;

use std::sync::Arc;

use self::disk::Disk;
pub(super) use self::disk::identify;
use self::queue::Queue;
use self::ring::Uring;
use super::paths::{PathEntry, named};
use super::{BackendSeed, Device, DeviceInfo};

pub(super) fn open(entry: PathEntry, cores: usize) -> Result<Device, String> {
    // First, so that no file is created in vain.
    let urings = (0..cores).map(|_| Uring::new()).collect::<Result<Vec<_>, _>>()?;
    let disk = Arc::new(named(entry.path, || Disk::open(entry))?);
    let seed = |uring| -> Result<BackendSeed, String> {
        let (disk, sync_handle) = (disk.clone(), disk.sync_handle()?);
        Ok(Box::new(move || Box::new(Queue::new(uring, disk, sync_handle))))
    };
    Ok(Device {
        volumes: None,
        info: DeviceInfo {
            block_size: entry.block_size,
            blocks: disk.blocks,
            volatile_cache: true,
            write_units: None,
            identity: disk.identity(),
            label: None,
            volume: None,
            description: disk.describe(),
        },
        backends: urings.into_iter().map(seed).collect::<Result<_, _>>()?,
        upkeep: disk.clone(),
        close: Box::new(move || disk.sync()),
    })
}

pub(super) fn probe(entry: PathEntry) -> Result<String, String> {
    Uring::new()?;
    named(entry.path, || disk::probe(entry))
}
