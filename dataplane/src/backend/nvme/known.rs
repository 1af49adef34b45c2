//! What hosts know a drive's namespace to be, and whether a drive is that.

use shunt_nvme_pcie::{Controller, Namespace};

use crate::backend::{DeviceInfo, Label};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KnownDrive {
    pub label: Label,
    pub block_size: u32,
    pub blocks: u64,
    /// The drive's NGUID and EUI-64 for it, which tell a namespace that was deleted and made again.
    pub identifiers: Option<([u8; 16], [u8; 8])>,
}

impl KnownDrive {
    pub(super) fn of(controller: &Controller, namespace: &Namespace) -> Self {
        let drive = controller.info();
        Self {
            label: Label { model: drive.model.clone(), serial: drive.serial.clone(), nsid: namespace.id },
            block_size: namespace.block_size(),
            blocks: namespace.blocks,
            identifiers: Some((namespace.nguid, namespace.eui64)),
        }
    }

    /// The namespace, if the drive has every block that hosts know. Otherwise what differs.
    pub(super) fn recognise(&mut self, controller: &Controller) -> Result<Namespace, String> {
        let (drive, Label { model, serial, nsid }) = (controller.info(), &self.label);
        if (&drive.model, &drive.serial) != (model, serial) {
            return Err(format!("the drive in its place is {} {}", drive.model, drive.serial));
        }
        let found = controller.namespace(*nsid).map_err(|_| format!("it has no usable namespace {nsid}"))?;
        let identifiers = (found.nguid, found.eui64);
        if found.block_size() != self.block_size || found.blocks < self.blocks {
            return Err(format!("it now has {} blocks of {} bytes", found.blocks, found.block_size()));
        }
        if *self.identifiers.get_or_insert(identifiers) != identifiers {
            return Err(format!("its namespace {nsid} has been made anew"));
        }
        Ok(found)
    }

    pub(super) fn info(&self, volatile_cache: bool, description: String) -> DeviceInfo {
        DeviceInfo {
            block_size: self.block_size,
            blocks: self.blocks,
            volatile_cache,
            identity: self.label.identity(),
            description,
            label: Some(self.label.clone()),
        }
    }
}
