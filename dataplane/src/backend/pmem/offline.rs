//! Pools of the pmem backend, away from a target. Every error is one line that names the pool.

use std::path::Path;

use serde::Serialize;

use super::blocks::{Blocks, MAX_WRITE};
use super::header::{FORMAT, Header};
use super::pool::{Pool, Site};
use crate::backend::paths::{self, named};

/// The most problems that a report lists.
const LISTED: usize = 20;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Info {
    pub format: u32,
    pub uuid: uuid::Uuid,
    /// Of the namespace.
    pub size_bytes: u64,
    /// With the map, the logs and the spare pages.
    pub pool_bytes: u64,
    pub atomic_write_bytes: u32,
    pub persistent_memory: bool,
    /// `clwb`, `clflushopt`, `clflush` or `msync`.
    pub flush: &'static str,
    /// The last two, in words.
    #[serde(skip)]
    pub manner: String,
    pub sound_headers: usize,
    pub logs: u64,
    pub in_use: bool,
    /// Unknown while it is in use.
    pub transactions: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// In pages that have been written, and not zeroed since.
    pub data_bytes: u64,
    pub problem_count: u64,
    /// The first few.
    pub problems: Vec<String>,
    /// What the next start mends.
    pub warnings: Vec<String>,
}

/// Reads the header, and the logs unless a target has the pool. It changes nothing.
pub fn info(path: &Path) -> Result<Info, String> {
    named(path, || {
        let (site, is_idle, header, sound_headers) = visit(path)?;
        let blocks = is_idle.then(|| Blocks::open(&site.media, header.layout, false)).transpose()?;
        Ok(Info {
            format: FORMAT,
            uuid: header.uuid,
            size_bytes: header.layout.size,
            pool_bytes: header.layout.len(),
            atomic_write_bytes: MAX_WRITE,
            persistent_memory: site.is_persistent_memory(),
            flush: site.media.method(),
            manner: site.manner(),
            sound_headers,
            logs: header.layout.lanes(),
            in_use: !is_idle,
            transactions: blocks.as_ref().map(Blocks::transactions),
        })
    })
}

/// Reads all of a pool as recovery would leave it, and changes nothing.
pub fn check(path: &Path) -> Result<Report, String> {
    named(path, || {
        let (site, is_idle, header, sound_headers) = visit(path)?;
        if !is_idle {
            return Err("it is being served: remove its namespace or stop shunt first".into());
        }
        let (mut problems, mut problem_count) = (Vec::new(), 0);
        let data_bytes =
            Blocks::open(&site.media, header.layout, false)?.audit(&site.media, header.layout, |line| {
                problem_count += 1;
                problems.extend((problems.len() < LISTED).then_some(line));
            });
        let warning = "one copy of the header is damaged, and is written again when the pool is next served";
        let warnings = Vec::from_iter((sound_headers < 2).then(|| warning.into()));
        Ok(Report { data_bytes, problem_count, problems, warnings })
    })
}

/// Grows the pool at `path`, if there is one yet. No target can take it until the result is dropped, or is called
/// to undo the growth.
pub fn grow(path: &Path, size: u64) -> Result<Option<impl FnOnce() + use<>>, String> {
    named(path, || {
        let Some(site) = Site::open(path, true)? else { return Ok(None) };
        paths::lock(&site.place.file)?;
        let Some((header, _)) = site.survey()? else { return Ok(None) };
        let pool = Pool::recover(site, header, true)?;
        let was = pool.grow(size)?;
        Ok(Some(move || _ = pool.take_back(was)))
    })
}

/// The site, whether no target has it, its header, and how many copies of that are sound.
fn visit(path: &Path) -> Result<(Site, bool, Header, usize), String> {
    let site = Site::open(path, false)?.ok_or("it does not exist")?;
    let is_idle = paths::lock_to_read(&site.place.file);
    let (header, sound_copies) = site.survey()?.ok_or("it holds no pool yet: serving it makes one")?;
    Ok((site, is_idle, header, sound_copies))
}
