//! A pool in its place: found or made, recovered, and grown.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::blocks::{Blocks, Layout, MAX_SIZE, MIN_SIZE, PAGE};
use super::header::{self, Found, Header};
use super::media::{Fault, Mapping, Media, Persistence};
use super::place::Place;
use crate::backend::paths::{self, explain, shown};
use crate::backend::upkeep::refuse_shrinking;

/// What must be zeros before a device is taken. File systems and volume managers sign within it.
const BLANK: u64 = 2 << 20;
pub(super) const UNWRITABLE: &str = "cannot write to it: see `dmesg`";

/// A place and its mapping, whatever they hold.
pub(super) struct Site {
    pub place: Place,
    pub media: Mapping,
}

impl Site {
    /// None if nothing is there.
    pub fn open(path: &Path, to_write: bool) -> Result<Option<Self>, String> {
        let Some(place) = Place::open(path, to_write)? else { return Ok(None) };
        let len = match (place.device, place.len()?) {
            (Some(_), len) => len,
            (None, len) => len.clamp(2 * PAGE, 2 * MAX_SIZE).next_power_of_two(),
        };
        let media = Mapping::new(&place.file, len, to_write).map_err(|error| explain("map it", &error))?;
        Ok(Some(Self { place, media }))
    }

    /// The pool's header and its sound copies, or None if one may be made here.
    pub fn survey(&self) -> Result<Option<(Header, usize)>, String> {
        let len = self.place.len()?;
        if len == 0 {
            return Err("it is empty, and no pool: restore it, or remove it to have one made".into());
        }
        match header::find(&self.media)? {
            Found::Pool { header, .. } if len < header.layout.len() => Err(truncated(len, header.layout)),
            Found::Pool { header, sound_copies } => Ok(Some((header, sound_copies))),
            Found::Unfinished => Ok(None),
            Found::Other if self.place.device.is_none() => {
                Err("it is not a pool of shunt's: name a file that does not exist, to have one made".into())
            }
            Found::Other if (0..BLANK.min(len)).step_by(8).all(|at| self.media.load(at) == Ok(0)) => Ok(None),
            Found::Other => Err("it holds something that is not a pool of shunt's: \
                                 if that may be lost, zero its first 2 MiB, such as with `daxio`"
                .into()),
        }
    }

    /// What a new pool here would be.
    pub fn plan(&self, size: Option<u64>) -> Result<Layout, String> {
        let most = self.place.device.map(|device| Layout::within(device.len).size);
        match (size, most) {
            (Some(size), Some(most)) if size > most => {
                Err(format!("the device has room for a `size` of {most} bytes, and not {size}"))
            }
            _ => layout_of(size.or(most).ok_or("making its pool was cut short: give a `size`")?),
        }
    }

    pub fn is_persistent_memory(&self) -> bool {
        self.media.persistence() == Persistence::Cpu
            && self.place.device.is_none_or(|device| device.is_persistent)
    }

    /// How writes are made durable, and whether that is what the backend's name says.
    pub fn manner(&self) -> String {
        let method = self.media.method();
        match (self.place.device, self.is_persistent_memory()) {
            (Some(_), true) => format!("device DAX, with {method}"),
            (None, true) => format!("a DAX file, with {method}"),
            (Some(_), false) => "not real persistent memory: this DAX device forgets at a power cut".into(),
            (None, false) => "not real persistent memory: an ordinary file, with msync".into(),
        }
    }

    pub fn name(&self) -> String {
        format!("pmem {}", shown(&self.place.path))
    }

    fn make_room(&self, from: u64, to: Layout) -> Result<(), String> {
        if self.place.device.is_some() {
            return self.plan(Some(to.size)).map(drop);
        }
        self.media.widen(&self.place.file, to.len()).map_err(|error| explain("map it", &error))?;
        self.place.extend(from, to.len())?;
        self.media.sync(|| self.place.file.sync_all()).map_err(|Fault| UNWRITABLE.into())
    }

    fn format(&self, layout: Layout) -> Result<Header, String> {
        let header = Header { uuid: uuid::Uuid::new_v4(), layout };
        self.make_room(0, layout)?;
        header::format(&self.media, header).map_err(|Fault| UNWRITABLE)?;
        Ok(header)
    }
}

fn truncated(len: u64, layout: Layout) -> String {
    format!("it is truncated: it has {len} bytes, and its pool takes {}", layout.len())
}

fn layout_of(size: u64) -> Result<Layout, String> {
    if !(MIN_SIZE..=MAX_SIZE).contains(&size) {
        return Err(format!("a pool holds 16MiB to 16TiB, and not {size} bytes: correct `size`"));
    }
    Ok(Layout { size })
}

pub(super) fn layout_to_create(size: Option<u64>) -> Result<Layout, String> {
    layout_of(paths::size_to_create(size)?)
}

pub(super) struct Pool {
    pub site: Site,
    pub blocks: Blocks,
    header: Mutex<Header>,
    is_writable: bool,
}

impl Pool {
    /// Makes one if there is none.
    pub fn open(path: &Path, size: Option<u64>, to_write: bool) -> Result<Self, String> {
        let Some(site) = Site::open(path, to_write)? else {
            let layout = layout_to_create(size)?;
            Place::probe_creation(path, layout.len())?;
            Place::create(path, &header::UNFINISHED)?;
            let site = Site::open(path, true)?.ok_or("it was removed as it was being made")?;
            paths::lock(&site.place.file)?;
            let header = site.format(layout).inspect_err(|_| _ = fs::remove_file(path))?;
            return Self::recover(site, header, true);
        };
        paths::lock(&site.place.file)?;
        let header = match site.survey()? {
            Some((header, _)) => paths::check_size(header.layout.size, size).map(|()| header)?,
            None if to_write => site.format(site.plan(size)?)?,
            None => return Err("it holds no pool yet, and was opened read-only".into()),
        };
        Self::recover(site, header, to_write)
    }

    /// The site must be locked.
    pub fn recover(site: Site, header: Header, is_writable: bool) -> Result<Self, String> {
        let blocks = Blocks::open(&site.media, header.layout, is_writable)?;
        if is_writable {
            header::mend(&site.media, header).map_err(|Fault| UNWRITABLE)?;
        }
        Ok(Self { site, blocks, header: Mutex::new(header), is_writable })
    }

    pub fn header(&self) -> Header {
        *self.lock_header()
    }

    /// While cores use it. Returns the size that it had. New lanes are used from the next opening.
    pub fn grow(&self, size: u64) -> Result<u64, String> {
        let mut header = self.lock_header();
        let old = header.layout;
        refuse_shrinking(old.size, size)?;
        if size == old.size {
            return Ok(size);
        }
        if !self.is_writable {
            return Err("it was opened read-only".into());
        }
        let (new, len) = (Header { layout: layout_of(size)?, ..*header }, self.site.place.len()?);
        // Growing would turn what is missing into zeros.
        if len < old.len() {
            return Err(truncated(len, old));
        }
        if new.layout.len() > old.len() {
            self.site.make_room(old.len(), new.layout).map_err(|fault| self.after_failure(fault))?;
        }
        header::grow(&self.site.media, old, new).map_err(|Fault| self.after_failure(UNWRITABLE.into()))?;
        *header = new;
        Ok(old.size)
    }

    /// Undoes `grow`, if nothing has been written beyond `size`.
    pub fn take_back(&self, size: u64) -> Result<(), String> {
        let mut header = self.lock_header();
        if size == header.layout.size {
            return Ok(());
        }
        let old = Header { layout: Layout { size }, ..*header };
        header::write(&self.site.media, old).map_err(|Fault| self.after_failure(UNWRITABLE.into()))?;
        *header = old;
        self.site.place.shorten(old.layout.len())
    }

    /// What failed to be written back may have been a core's.
    fn after_failure(&self, fault: String) -> String {
        if self.site.media.sync(|| Ok(())).is_err() {
            self.blocks.stop();
        }
        fault
    }

    fn lock_header(&self) -> MutexGuard<'_, Header> {
        self.header.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
