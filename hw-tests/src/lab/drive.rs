//! Moves a drive between the kernel's driver and VFIO.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

use super::disk::Disk;
use super::host::nvme_json;
use super::sysfs;
use crate::process::{STEP_LIMIT, capture, wait_for};

const KERNEL_DRIVER: &str = "nvme";
const VFIO_DRIVER: &str = "vfio-pci";
const NVME_CLASS: &str = "0x010802";

/// A drive taken for the tests. Dropping it gives it back to the driver that had it.
pub struct Drive {
    pub pci: String,
    device: PathBuf,
    original_driver: Option<String>,
}

impl Drive {
    pub(super) fn take(pci: &str) -> Result<Self> {
        let device = Path::new("/sys/bus/pci/devices").join(pci);
        ensure!(sysfs::read(&device, "class").as_deref() == Some(NVME_CLASS), "{pci} is not an NVMe drive");
        ensure!(device.join("iommu_group").exists(), "{pci} has no IOMMU group: turn the IOMMU on");
        let drive = Self { pci: pci.into(), original_driver: driver_of(&device), device };
        drive.give_to_vfio()?;
        Ok(drive)
    }

    pub fn is_with_kernel(&self) -> bool {
        driver_of(&self.device).as_deref() == Some(KERNEL_DRIVER)
    }

    /// Refuses a drive that is mounted or otherwise claimed.
    pub fn give_to_vfio(&self) -> Result<()> {
        if self.is_with_kernel() {
            for disk in self.kernel_disks()? {
                let claim =
                    OpenOptions::new().read(true).custom_flags(OFlag::O_EXCL.bits()).open(disk.path());
                claim.with_context(|| format!("{} ({disk}) is in use", self.pci))?;
            }
        }
        self.bind(VFIO_DRIVER)
    }

    /// Returns the drive's first namespace, as the kernel's own driver presents it.
    pub fn give_to_kernel(&self) -> Result<Disk> {
        self.bind(KERNEL_DRIVER)?;
        Ok(self.kernel_disks()?.swap_remove(0))
    }

    /// Waits for all, as the kernel probes in the background. They are in order of NSID.
    pub fn kernel_disks(&self) -> Result<Vec<Disk>> {
        let are_all = |disks: &Vec<Disk>| {
            let list = disks.first().and_then(|disk| nvme_json(&format!("list-ns {disk}")).ok());
            list.is_some_and(|list| list["nsid_list"].as_array().map(Vec::len) == Some(disks.len()))
        };
        wait_for(&format!("the kernel's disk on {}", self.pci), STEP_LIMIT, || {
            let controller = sysfs::entries(&self.device.join("nvme")).pop();
            let nqn = controller.and_then(|controller| sysfs::read(&controller, "subsysnqn"));
            Ok(nqn.map(|nqn| Disk::all_of(&nqn)).filter(are_all))
        })
    }

    /// Has the kernel remove the drive, which waits until whoever has it open lets go.
    pub fn unplug(&self) -> Result<Absence<'_>> {
        capture(Command::new("sh").args(["-c", "echo 1 >remove"]).current_dir(&self.device))?.success()?;
        Ok(Absence(self))
    }

    fn bind(&self, driver: &str) -> Result<()> {
        match driver_of(&self.device) {
            Some(current) if current == driver => return Ok(()),
            Some(_) => fs::write(self.device.join("driver/unbind"), &self.pci)?,
            None => {}
        }
        fs::write(self.device.join("driver_override"), driver)?;
        let bound = fs::write(format!("/sys/bus/pci/drivers/{driver}/bind"), &self.pci);
        fs::write(self.device.join("driver_override"), "\n")?;
        bound.with_context(|| format!("cannot bind {} to {driver}", self.pci))
    }
}

impl Drop for Drive {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.original_driver.as_ref().map(|driver| self.bind(driver)) {
            eprintln!("{error:#}");
        }
    }
}

/// Dropping it brings the drive back, on the kernel's driver.
pub struct Absence<'a>(&'a Drive);

impl Drop for Absence<'_> {
    fn drop(&mut self) {
        let rescanned = fs::write("/sys/bus/pci/rescan", "1").context("cannot rescan the PCI bus");
        if let Err(error) = rescanned.and_then(|()| self.0.kernel_disks()) {
            eprintln!("{error:#}");
        }
    }
}

fn driver_of(device: &Path) -> Option<String> {
    fs::read_link(device.join("driver")).ok().map(|driver| sysfs::name(&driver))
}
