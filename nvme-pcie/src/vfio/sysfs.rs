//! What the kernel says about PCI drives. Nothing here changes anything.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{OpenError, PciAddress};
use crate::PciId;
use crate::info::printable;

const NVME_CLASS: u32 = 0x01_08_02;
const BRIDGE_CLASS: u32 = 0x06_04;
const VFIO_DRIVER: &str = "vfio-pci";

/// A view of `/sys` and `/dev`.
#[derive(Clone, Debug)]
pub struct Sysfs {
    root: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self::under("/")
    }
}

impl Sysfs {
    /// The `sys` and `dev` folders under another root.
    pub(crate) fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Whether the drive could be opened now, without touching it.
    ///
    /// A drive that a running target serves gives [`OpenError::InUse`], after every other check has passed.
    pub fn probe(&self, address: PciAddress) -> Result<(), OpenError> {
        let group = self.vfio_group(address)?;
        for node in [self.container_node(), self.group_node(group)] {
            if let Err(error) = fs::File::options().read(true).write(true).open(&node) {
                return Err(OpenError::from_node(address, node, &error));
            }
        }
        Ok(())
    }

    /// The drives that may have this serial: those bound to VFIO, which only Identify can tell apart.
    pub fn probe_serial(&self, serial: &str) -> Result<Vec<PciAddress>, OpenError> {
        let drives = self.drives();
        if let Some(&address) = drives.iter().find(|&&drive| self.serial(drive).as_deref() == Some(serial)) {
            // Only the kernel's driver shows a serial, so this says how to move the drive.
            self.vfio_group(address)?;
        }
        let candidates: Vec<_> = drives.into_iter().filter(|&drive| self.is_on_vfio(drive)).collect();
        if candidates.is_empty() {
            return Err(self.no_such_serial(serial, Vec::new()));
        }
        Ok(candidates)
    }

    /// A number that changes whenever the device is bound to a driver anew, as that makes a new link.
    pub(super) fn binding(&self, address: PciAddress) -> Option<u64> {
        self.device(address).join("driver").symlink_metadata().ok().map(|link| link.ino())
    }

    /// Lists the kernel's serials after those in `found`.
    pub(super) fn no_such_serial(&self, serial: &str, mut found: Vec<String>) -> OpenError {
        let drives = self.drives();
        found.extend(drives.iter().filter_map(|&drive| self.serial(drive)));
        OpenError::NoSuchSerial {
            serial: serial.into(),
            unread: drives.len().saturating_sub(found.len()),
            found,
        }
    }

    /// The IOMMU group of a drive that is ready for VFIO.
    pub(super) fn vfio_group(&self, address: PciAddress) -> Result<u32, OpenError> {
        let class = self.class(address).ok_or(OpenError::NoSuchDevice(address))?;
        if class != NVME_CLASS {
            return Err(OpenError::NotNvme { address, class });
        }
        // Before the driver, so that nobody takes a drive from the kernel in vain.
        let group = self.iommu_group(address).ok_or(OpenError::NoIommu(address))?;
        match self.driver(address) {
            Some(driver) if driver == VFIO_DRIVER => {}
            Some(driver) => return Err(OpenError::KernelDriver { address, driver }),
            None if self.root.join("sys/bus/pci/drivers").join(VFIO_DRIVER).exists() => {
                return Err(OpenError::NoDriver(address));
            }
            None => return Err(OpenError::ModuleMissing),
        }
        for other in addresses_in(&self.device(address).join("iommu_group/devices")) {
            if let Some(driver) = self.driver(other).filter(|driver| self.blocks_group(other, driver)) {
                return Err(OpenError::SharedGroup { address, group, other, driver });
            }
        }
        Ok(group)
    }

    /// Whether a device's driver may start DMA of its own.
    fn blocks_group(&self, address: PciAddress, driver: &str) -> bool {
        let is_bridge = self.class(address).is_some_and(|class| class >> 8 == BRIDGE_CLASS);
        !(is_bridge || driver.contains("vfio") || ["pci-stub", "pcieport"].contains(&driver))
    }

    pub(super) fn device(&self, address: PciAddress) -> PathBuf {
        self.root.join(format!("sys/bus/pci/devices/{address}"))
    }

    pub(super) fn container_node(&self) -> PathBuf {
        self.root.join("dev/vfio/vfio")
    }

    pub(super) fn group_node(&self, group: u32) -> PathBuf {
        self.root.join(format!("dev/vfio/{group}"))
    }

    fn drives(&self) -> Vec<PciAddress> {
        let mut devices = addresses_in(&self.root.join("sys/bus/pci/devices"));
        devices.retain(|&address| self.class(address) == Some(NVME_CLASS));
        devices
    }

    pub(crate) fn pci_id(&self, address: PciAddress) -> Option<PciId> {
        Some((self.number(address, "vendor")? as u16, self.number(address, "device")? as u16))
    }

    fn class(&self, address: PciAddress) -> Option<u32> {
        self.number(address, "class")
    }

    fn number(&self, address: PciAddress, attribute: &str) -> Option<u32> {
        let text = fs::read_to_string(self.device(address).join(attribute)).ok()?;
        u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
    }

    fn driver(&self, address: PciAddress) -> Option<String> {
        link_name(&self.device(address).join("driver"))
    }

    fn is_on_vfio(&self, address: PciAddress) -> bool {
        self.driver(address).as_deref() == Some(VFIO_DRIVER)
    }

    fn iommu_group(&self, address: PciAddress) -> Option<u32> {
        let link = self.device(address).join("iommu_group");
        // VFIO's no-IOMMU mode invents groups that translate nothing.
        let invented = fs::read_to_string(link.join("name")).is_ok_and(|name| name.trim() == "vfio-noiommu");
        link_name(&link).filter(|_| !invented)?.parse().ok()
    }

    fn serial(&self, address: PciAddress) -> Option<String> {
        let controller = fs::read_dir(self.device(address).join("nvme")).ok()?.next()?.ok()?;
        Some(printable(&fs::read(controller.path().join("serial")).ok()?))
    }
}

fn link_name(link: &Path) -> Option<String> {
    Some(printable(link.read_link().ok()?.file_name()?.as_encoded_bytes()))
}

fn addresses_in(folder: &Path) -> Vec<PciAddress> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut addresses: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    addresses.sort();
    addresses
}
