//! Creating, growing, deleting and listing the volumes of a drive, whether or not they are served.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use super::table::{MAX_VOLUMES, check_name};
use super::{Content, Media, Volumes, store};
use crate::Error;
use crate::backend::{Device, Opener};
use crate::config::{BackendConfig, Drive, NamespaceConfig};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Order {
    /// One that is there with this size is left as it is. With `erase`, a drive that holds other data is taken.
    Create {
        name: String,
        size: u64,
        erase: bool,
    },
    Grow {
        name: String,
        size: u64,
    },
    Delete {
        name: String,
    },
    List,
}

/// A drive, after an order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    pub serial: String,
    pub pci: Option<String>,
    pub block_size: u32,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// By name.
    pub volumes: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listed {
    pub name: String,
    pub uuid: Uuid,
    pub size_bytes: u64,
    pub extents: usize,
}

impl Listing {
    pub fn is_of(&self, drive: &Drive) -> bool {
        match drive {
            Drive::Pci(address) => self.pci == Some(address.to_string()),
            Drive::Serial(serial) => self.serial == *serial,
        }
    }
}

/// On a drive that VFIO has, and that no target has open. A running one takes orders through its
/// [`Changer`](crate::Changer).
pub fn run(drive: &Drive, order: &Order) -> Result<Listing, Error> {
    let mut opener = Opener::new(0);
    run_alone(drive, order, &mut |entry, _| opener.open(&entry.backend, None, false))
}

/// Opens the drive for this order alone.
pub(crate) fn run_alone(
    drive: &Drive,
    order: &Order,
    open: crate::inventory::Open<'_>,
) -> Result<Listing, Error> {
    let backend = BackendConfig::Volume { drive: drive.clone(), name: String::new(), size: 0 };
    let Device { backends, volumes, close, .. } =
        open(&NamespaceConfig::new(0, backend), false).map_err(Error::general)?;
    drop(backends);
    let listing = volumes.expect("it was opened for volumes").obey(order);
    let closed = close();
    listing.and_then(|listing| closed.map(|()| listing)).map_err(Error::general)
}

impl Volumes {
    /// The caller sees to it that the volume is not being served.
    pub(crate) fn obey(&self, order: &Order) -> Result<Listing, String> {
        match order {
            Order::Create { name, size, erase } => {
                self.change(Some(*erase), |table| match table.find(name) {
                    Some(volume) if volume.size == *size => Ok(Vec::new()),
                    Some(volume) => {
                        Err(format!("volume {name} is there already, with {} bytes", volume.size))
                    }
                    None => table.create(name, Uuid::new_v4(), *size),
                })
            }
            Order::Grow { name, size } => self.change(None, |table| table.grow(name, *size)),
            Order::Delete { name } => self.delete(name),
            Order::List => Ok(()),
        }?;
        self.list().map_err(|fault| self.blame(fault))
    }

    fn list(&self) -> Result<Listing, String> {
        let visit = &mut self.keeper.visit()?;
        let table = match Self::content(visit)? {
            Content::Volumes(found) => found.table,
            Content::Blank => store::empty_table(&visit.geometry()),
            other => return Err(other.complaint()),
        };
        let listed = |volume: &super::Volume| Listed {
            name: volume.name.clone(),
            uuid: volume.uuid,
            size_bytes: volume.size,
            extents: volume.extents.len(),
        };
        let mut volumes = Vec::from_iter(table.volumes.iter().map(listed));
        volumes.sort_by(|one, other| one.name.cmp(&other.name));
        let (serial, pci) = (self.serial().into(), self.address.map(|address| address.to_string()));
        Ok(Listing {
            serial,
            pci,
            block_size: table.block_size,
            capacity_bytes: table.capacity(),
            free_bytes: table.free(),
            volumes,
        })
    }
}
