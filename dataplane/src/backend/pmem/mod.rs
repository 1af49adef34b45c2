//! A namespace in persistent memory, whose writes are whole or absent after a power cut.
//!
//! [`media`] has the persistence primitives, [`log`] makes transactions of them, and [`blocks`] makes a disk of
//! those. The rest finds the pool, and brings it the cores' requests. `docs/pmem.md` has the format.

mod blocks;
mod books;
mod direct;
mod header;
mod helper;
mod log;
mod media;
pub mod offline;
mod place;
mod pool;
mod relayed;
#[cfg(feature = "sim")]
pub(crate) mod stand_in;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use shunt_fabric::limits::MAX_TRANSFER;
use shunt_fabric::target::WriteUnits;

use self::blocks::{Blocks, MAX_WRITE, PAGE};
use self::books::Books;
use self::direct::Direct;
use self::header::Header;
use self::helper::Helper;
use self::media::Persistence;
use self::place::Place;
use self::pool::{Pool, Site, layout_to_create};
use self::relayed::{Hatch, Relayed};
use super::open::whole_blocks;
use super::paths::{self, PathEntry, named, shown};
use super::{BackendSeed, Device, DeviceInfo, Size, Upkeep};

/// How the name of a pool's data starts.
pub(crate) const IDENTITY: &str = "pmem pool ";

const _: () = assert!(MAX_TRANSFER <= MAX_WRITE);

pub(super) fn open(entry: PathEntry, cores: usize) -> Result<Device, String> {
    let PathEntry { path, size, block_size, read_only } = entry;
    let pool = named(path, || {
        size.map(|size| whole_blocks(size, block_size)).transpose()?;
        Pool::open(path, size, !read_only)
    })?;
    if !pool.site.is_persistent_memory() {
        tracing::warn!("{} is {}", pool.site.name(), pool.site.manner());
    }
    Ok(device(pool, block_size, cores))
}

fn device(pool: Pool, block_size: u32, cores: usize) -> Device {
    let (pool, helper) = (Arc::new(pool), Arc::new(Helper::default()));
    let (books, own) = (|| Books::new(pool.site.name(), block_size), Arc::clone(&pool));
    let mut backends: Vec<BackendSeed> = Vec::new();
    if pool.site.media.persistence() == Persistence::Cpu {
        for (core, pool, books) in (0..cores).map(|core| (core, Arc::clone(&pool), books())) {
            backends.push(Box::new(move || Box::new(Direct::new(pool, core, books))));
        }
        helper.assign(Box::new(move |helper| direct::populate(&own, helper)));
    } else {
        let (near, far): (Vec<_>, Vec<_>) = (0..cores).map(|_| Hatch::pair()).unzip();
        for (core, hatch) in near.into_iter().enumerate() {
            let (helper, books) = (Arc::clone(&helper), books());
            backends.push(Box::new(move || Box::new(Relayed::new(helper, hatch, core, books))));
        }
        helper.assign(Box::new(move |helper| relayed::serve(&own, helper, far)));
    }
    let info = DeviceInfo {
        block_size,
        blocks: pool.header().layout.size / u64::from(block_size),
        volatile_cache: false,
        write_units: Some(WriteUnits { atomic: MAX_WRITE, preferred: PAGE as u32 }),
        identity: identity(pool.header()),
        description: format!("{}, {}", pool.site.name(), pool.site.manner()),
        label: None,
        volume: None,
    };
    let served = Arc::new(Served { pool, helper, block_size });
    let tenancy = Tenancy(Arc::clone(&served));
    // Nothing is left to make durable.
    let close = Box::new(move || {
        drop(tenancy);
        Ok(())
    });
    Device { volumes: None, info, backends, upkeep: served, close }
}

pub(super) fn probe(entry: PathEntry) -> Result<String, String> {
    let PathEntry { path, size, block_size, read_only } = entry;
    named(path, || {
        size.map(|size| whole_blocks(size, block_size)).transpose()?;
        let Some(site) = Site::open(path, false)? else {
            Place::probe_creation(path, layout_to_create(size)?.len())?;
            return Ok(format!("pmem {}, to be created", shown(path)));
        };
        entry.check_access()?;
        let (description, is_idle) =
            (format!("{}, {}", site.name(), site.manner()), paths::lock_to_read(&site.place.file));
        let Some((header, _)) = site.survey()? else {
            return Ok(format!("{description}, to be given a pool of {} bytes", site.plan(size)?.size));
        };
        paths::check_size(header.layout.size, size)?;
        if !is_idle {
            return Ok(format!("{description}, now in use by another process"));
        }
        let blocks = Blocks::open(&site.media, header.layout, false)?;
        if read_only { Ok(description) } else { blocks.check_writable().map(|()| description) }
    })
}

/// The identity and the size of the pool at `path`, if there is one.
pub(super) fn identify(path: &Path) -> Option<(String, u64)> {
    let (header, _) = Site::open(path, false).ok()??.survey().ok()??;
    Some((identity(header), header.layout.size))
}

/// Whether opening `path` would make a new pool.
pub(crate) fn is_blank(path: &Path) -> bool {
    Site::open(path, false).is_ok_and(|site| site.is_none_or(|site| site.survey() == Ok(None)))
}

/// It goes with the data, as the names of DAX devices change from boot to boot.
fn identity(header: Header) -> String {
    format!("{IDENTITY}{}", header.uuid)
}

struct Served {
    pool: Arc<Pool>,
    helper: Arc<Helper>,
    block_size: u32,
}

impl Upkeep for Served {
    fn begin(&self, cpus: &[usize]) -> Result<(), String> {
        self.helper.start(cpus)
    }

    fn resize(&self, size: Option<u64>) -> Result<Size, String> {
        let Some(size) = size else {
            return Ok(Size::of(self.pool.header().layout.size / u64::from(self.block_size)));
        };
        named(&self.pool.site.place.path, || {
            let blocks = whole_blocks(size, self.block_size)?;
            let added = size - self.pool.grow(size)?;
            self.helper.wake();
            Ok(Size { added, ..Size::of(blocks) })
        })
    }

    fn take_back(&self, size: &Size) -> Result<(), String> {
        let was = self.pool.header().layout.size - size.added;
        named(&self.pool.site.place.path, || self.pool.take_back(was))
    }

    fn is_at(&self, path: &Path) -> bool {
        paths::leads_to(path, &self.pool.site.place.file)
    }
}

/// Dropping it lets the pool be opened again, although the control thread may still hold its [`Upkeep`].
struct Tenancy(Arc<Served>);

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.0.helper.dismiss();
        let _ = self.0.pool.site.place.file.unlock();
    }
}
