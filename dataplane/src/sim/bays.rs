//! The simulated machine's drives.

use std::collections::BTreeMap;
use std::sync::Arc;

use shunt_netstack::Region;

use super::SimDrive;
use crate::backend::{self, Opener};
use crate::config::{BackendConfig, Drive, NamespaceConfig};

pub(super) struct Bays {
    pub cores: usize,
    pub region: Arc<Region>,
    /// By serial.
    pub drives: BTreeMap<String, Arc<SimDrive>>,
}

impl Bays {
    pub fn plug(&mut self, serial: String, drive: Arc<SimDrive>) {
        backend::sim::map_region(&drive, &self.region);
        self.drives.insert(serial, drive);
    }

    pub fn open(
        &self,
        namespace: &NamespaceConfig,
        read_only: bool,
        known: Option<&backend::KnownDrive>,
    ) -> Result<backend::Device, String> {
        let Some(drive) = namespace.backend.drive() else {
            return Opener::new(self.cores).open(&namespace.backend, namespace.block_size, read_only);
        };
        let found = if let Drive::Serial(serial) = drive { self.drives.get(serial) } else { None };
        backend::sim::open_known(
            found.ok_or("no such drive is plugged in")?,
            self.cores,
            known,
            matches!(namespace.backend, BackendConfig::Volume { .. }),
        )
    }
}
