//! Many namespaces on one drive. `docs/volumes.md` has the format and the reasons.
//!
//! The drive is opened as a [`Device`] that no host sees, and has the cores' queue pairs. Each volume is a device
//! without backends, whose requests the engine hands to those of its drive.

mod format;
mod layout;
pub mod orders;
mod queue;
mod store;
mod survey;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use uuid::Uuid;

pub(crate) use self::layout::{Published, VolumeId};
pub(super) use self::queue::VolumeQueue;
pub(super) use self::store::Media;
use self::survey::Found;
pub(super) use self::survey::{Content, Geometry, Glance, PIECE, Reader, Survey};
use self::table::{Extent, Table, Volume};
use super::nvme::{Keeper, Visit};
use super::{Device, DeviceInfo, KnownDrive, Size, Upkeep};
use crate::config::{BackendConfig, Drive, NamespaceConfig};

/// How the name of a volume's data starts.
pub(crate) const IDENTITY: &str = "volume ";

/// What a drive's warden keeps of its table.
#[derive(Default)]
pub(super) struct Ledger {
    /// None if only the drive can tell, as after a write that failed.
    content: Option<Content>,
    pub published: Published,
}

impl Ledger {
    pub fn note(&mut self, content: Content) {
        if let Content::Volumes(found) = &content {
            self.published.set(&found.table);
        }
        self.content = Some(content).filter(|content| !matches!(content, Content::Unreadable(_)));
    }
}

/// An open drive that has volumes, or is to. Its calls block, and are made one at a time.
#[derive(Clone)]
pub(crate) struct Volumes {
    pub(super) keeper: Keeper,
    /// The drive's own.
    pub(super) info: DeviceInfo,
    pub(super) address: Option<shunt_nvme_pcie::PciAddress>,
    pub published: Published,
}

/// What opening a volume has done to the drive.
pub(crate) enum Made {
    Volume,
    Growth(Size),
}

impl Content {
    /// For all but a table.
    pub(super) fn complaint(&self) -> String {
        match self {
            Self::Blank => "it is blank".into(),
            Self::Foreign(what) => {
                format!("{what}: `shunt volume create --erase` destroys all that it holds")
            }
            Self::Damaged(what) | Self::Unreadable(what) => what.clone(),
            Self::Volumes(_) => unreachable!("that is no trouble"),
        }
    }
}

impl Volumes {
    pub fn is_called(&self, drive: &Drive) -> bool {
        match drive {
            Drive::Pci(address) => self.address == Some(*address),
            Drive::Serial(serial) => self.serial() == serial,
        }
    }

    fn serial(&self) -> &str {
        &self.info.label.as_ref().expect("it is a drive").serial
    }

    fn blame(&self, fault: String) -> String {
        format!("drive {}: {fault}", self.serial())
    }

    fn content(visit: &mut Visit) -> Result<Content, String> {
        if let Some(content) = visit.ledger(|ledger| ledger.content.clone())? {
            return Ok(content);
        }
        let content = store::load(visit);
        visit.ledger(|ledger| ledger.note(content.clone())).map(|()| content)
    }

    /// `edit` returns the extents that it has taken. With `take`, a blank drive gets a table, and with `Some(true)` any.
    fn change(
        &self,
        take: Option<bool>,
        edit: impl FnOnce(&mut Table) -> Result<Vec<Extent>, String>,
    ) -> Result<(), String> {
        let attempt = || {
            let visit = &mut self.keeper.visit()?;
            let (found, erase) = match (Self::content(visit)?, take) {
                (Content::Volumes(found), _) => (Some(found), false),
                (Content::Blank, Some(_)) => (None, false),
                (Content::Foreign(_), Some(true)) => (None, true),
                (other, _) => return Err(other.complaint()),
            };
            // Tried first, so that a refusal leaves even a blank drive as it was.
            let mut table = found
                .as_ref()
                .map_or_else(|| store::empty_table(&visit.geometry()), |found| found.table.clone());
            let fresh = edit(&mut table)?;
            if found.as_ref().is_some_and(|found| found.is_settled_on(self.serial()) && found.table == table)
            {
                return Ok(());
            }
            visit.ledger(|ledger| ledger.content = None)?;
            let Found { table: Table { generation, .. }, behind } =
                found.map_or_else(|| store::initialise(visit, erase), Ok)?;
            let found = store::commit(visit, Table { generation, ..table }, &fresh, behind)?;
            let retired = found.table.volumes.is_empty().then(|| found.table.clone());
            visit.ledger(|ledger| ledger.note(Content::Volumes(found)))?;
            let Some(table) = retired else { return Ok(()) };
            visit.ledger(|ledger| ledger.content = None)?;
            store::retire(visit, &table)
        };
        attempt().map_err(|fault| self.blame(fault))
    }

    pub fn delete(&self, name: &str) -> Result<(), String> {
        self.change(None, |table| table.delete(name).map(|()| Vec::new()))
    }

    /// Creates or grows the volume as the entry asks. One that hosts know is waited for if the drive is not there,
    /// and is served at its whole size if that is larger.
    pub fn open(
        &self,
        entry: &NamespaceConfig,
        known: Option<&KnownDrive>,
    ) -> Result<(Device, Option<Made>), String> {
        let BackendConfig::Volume { name, size, .. } = &entry.backend else {
            unreachable!("only volumes come here")
        };
        if entry.block_size.is_some_and(|wanted| wanted != self.info.block_size) {
            return Err(
                self.blame(format!("its blocks have {} bytes: remove `block_size`", self.info.block_size))
            );
        }
        let block_size = u64::from(self.info.block_size);
        let (uuid, was, served) = match (self.provide(name, entry.uuid, *size, known.is_some()), known) {
            (Ok((uuid, was)), _) => (uuid, was, was.max(*size)),
            (Err(_), Some(&KnownDrive { volume: Some(uuid), blocks, .. })) if self.keeper.is_ailing() => {
                (uuid, blocks * block_size, blocks * block_size)
            }
            (Err(fault), _) => return Err(fault),
        };
        if served > *size {
            tracing::warn!(
                "volume {name} has grown to {served} bytes, which are all served, and `size` says {size}: \
                 correct `size`, or repeat the resize"
            );
        }
        let made = match was {
            0 => Some(Made::Volume),
            _ => (was < served).then(|| Made::Growth(self.growth(was, served))),
        };
        let info = DeviceInfo {
            blocks: served / block_size,
            identity: format!("{IDENTITY}{uuid}"),
            description: format!("volume {name} on {}", self.info.description),
            volume: Some(uuid),
            ..self.info.clone()
        };
        let (upkeep, keeper) =
            (Arc::new(Tenant { drive: self.clone(), name: name.clone() }), self.keeper.clone());
        Ok((
            Device {
                info,
                backends: Vec::new(),
                upkeep,
                close: Box::new(move || keeper.flush()),
                volumes: None,
            },
            made,
        ))
    }

    /// Sees to it that the volume has at least `size` bytes. Returns its uuid, and the bytes that it had, if any.
    fn provide(
        &self,
        name: &str,
        uuid: Option<Uuid>,
        size: u64,
        is_known: bool,
    ) -> Result<(Uuid, u64), String> {
        let is_meant = |volume: &Volume| uuid.is_none_or(|uuid| uuid == volume.uuid);
        // A kill during a resize leaves it larger than its entry, and hosts may have written to the new blocks.
        let wanted = |volume: &Volume| if is_known { size.max(volume.size) } else { size };
        // A change copies the whole table, which a start must not do for each of thousands.
        let as_it_is = self.settled(name).filter(|volume| is_meant(volume) && wanted(volume) == volume.size);
        if let Some(volume) = as_it_is {
            return Ok((volume.uuid, volume.size));
        }
        let mut found = (uuid.unwrap_or_else(Uuid::new_v4), 0);
        self.change((!is_known).then_some(false), |table| match table.find(name) {
            Some(volume) if !is_meant(volume) => {
                Err(format!("volume {name} has the uuid {}: remove `uuid`, or correct it", volume.uuid))
            }
            Some(volume) => {
                found = (volume.uuid, volume.size);
                table.grow(name, wanted(volume))
            }
            None if is_known => Err(format!(
                "volume {name} is a disk that hosts know, and is missing: give the entry a new `uuid` to start empty"
            )),
            None => table.create(name, found.0, size),
        })?;
        Ok(found)
    }

    /// The volume, if the table has been read and needs no mending.
    fn settled(&self, name: &str) -> Option<Volume> {
        let look = |ledger: &mut Ledger| match &ledger.content {
            Some(Content::Volumes(found)) if found.is_settled_on(self.serial()) => {
                found.table.find(name).cloned()
            }
            _ => None,
        };
        self.keeper.visit().ok()?.ledger(look).ok()?
    }

    fn growth(&self, from: u64, to: u64) -> Size {
        Size { added: to - from, ..Size::of(to / u64::from(self.info.block_size)) }
    }
}

struct Tenant {
    drive: Volumes,
    name: String,
}

impl Upkeep for Tenant {
    fn resize(&self, size: Option<u64>) -> Result<Size, String> {
        let (size, mut was) = (size.expect("a volume's entry has a size"), 0);
        self.drive.change(None, |table| {
            was = table.find(&self.name).map_or(0, |volume| volume.size);
            table.grow(&self.name, size)
        })?;
        Ok(self.drive.growth(was, size))
    }

    fn take_back(&self, size: &Size) -> Result<(), String> {
        let was = size.blocks * u64::from(self.drive.info.block_size) - size.added;
        self.drive.change(None, |table| table.shrink(&self.name, was).map(|()| Vec::new()))
    }
}
