//! The NVMe drives, as the kernel shows them. Nothing here touches one.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;
use shunt_dataplane::config::PciAddress;

use super::users::Users;
use crate::sysfs::{NVME_CLASS, attribute, link_name, names_in};

pub const VFIO: &str = "vfio-pci";
const SECTOR_BYTES: u64 = 512;

/// A view of `/sys`, `/proc`, `/dev` and `/run`.
pub struct Machine {
    pub(super) root: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Drive {
    #[serde(rename = "pci")]
    pub address: String,
    pub serial: Option<String>,
    pub model: Option<String>,
    pub size_bytes: Option<u64>,
    pub driver: Option<String>,
    pub iommu_group: Option<String>,
    /// The kernel's block devices.
    pub disks: Vec<String>,
    pub nsids: Vec<u32>,
    pub has_partitions: bool,
    /// By what, as a clause.
    pub in_use: Option<String>,
    #[serde(skip)]
    controller: Option<String>,
}

impl Drive {
    pub fn summary(&self) -> String {
        let facts = [self.model.as_ref(), self.serial.as_ref(), Some(&self.address)];
        facts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(" ")
    }

    pub fn is_on_vfio(&self) -> bool {
        self.driver.as_deref() == Some(VFIO)
    }
}

impl Machine {
    pub fn under(root: &Path) -> Self {
        Self { root: root.into() }
    }

    pub fn drives(&self) -> Vec<Drive> {
        let (users, mut addresses) =
            (Users::read(&self.root), names_in(self.root.join("sys/bus/pci/devices")));
        addresses.retain(|address| attribute(self.device(address).join("class")) == NVME_CLASS);
        addresses.into_iter().map(|address| self.describe(address, &users)).collect()
    }

    /// Each drive once.
    pub(super) fn named(&self, names: &[String]) -> Result<Vec<Drive>> {
        let (all, mut chosen) = (self.drives(), Vec::<Drive>::new());
        for name in names {
            let address = name.parse::<PciAddress>().ok().map(|address| address.to_string());
            let node = name.trim_start_matches("/dev/");
            let is_meant = |drive: &&Drive| {
                address.as_ref() == Some(&drive.address)
                    || drive.serial.as_ref() == Some(name)
                    || drive.disks.iter().chain(&drive.controller).any(|own| own == node)
            };
            match all.iter().filter(is_meant).collect::<Vec<_>>()[..] {
                [] => bail!("no NVMe drive is known as {name:?}: `shunt drive list` shows them"),
                [drive] if chosen.iter().any(|other| other.address == drive.address) => {}
                [drive] => chosen.push(drive.clone()),
                [one, other, ..] => {
                    bail!("{} and {} are both {name:?}: name one by its address", one.address, other.address)
                }
            }
        }
        Ok(chosen)
    }

    pub(super) fn device(&self, address: &str) -> PathBuf {
        self.root.join("sys/bus/pci/devices").join(address)
    }

    pub(super) fn driver(&self, address: &str) -> Option<String> {
        link_name(self.device(address).join("driver"))
    }

    /// Where `attach` keeps what the kernel knew of a drive, since VFIO shows nothing. It goes at boot, as
    /// the binding does.
    pub(super) fn label(&self, address: &str) -> PathBuf {
        self.root.join("run/shunt-drives").join(address)
    }

    fn describe(&self, address: String, users: &Users) -> Drive {
        let device = self.device(&address);
        let (driver, iommu_group) = (self.driver(&address), link_name(device.join("iommu_group")));
        let mut drive = Drive { address, driver, iommu_group, ..Drive::default() };
        let known = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        if drive.is_on_vfio() {
            let label = attribute(self.label(&drive.address));
            let label: serde_json::Value = serde_json::from_str(&label).unwrap_or_default();
            [drive.serial, drive.model] = ["serial", "model"].map(|key| label[key].as_str().and_then(known));
            drive.size_bytes = label["size_bytes"].as_u64();
            drive.has_partitions = label["has_partitions"] == true;
            let mut nodes: Vec<_> = drive.iommu_group.iter().map(|group| format!("vfio/{group}")).collect();
            nodes.extend(names_in(device.join("vfio-dev")).iter().map(|name| format!("vfio/devices/{name}")));
            drive.in_use = nodes.iter().find_map(|node| users.opener(node));
        }
        let Some(controller) = names_in(device.join("nvme")).into_iter().next() else { return drive };
        let folder = device.join("nvme").join(&controller);
        [drive.serial, drive.model] = ["serial", "model"].map(|key| known(&attribute(folder.join(key))));
        drive.disks = names_in(&folder).iter().filter_map(|name| disk_of(name)).collect();
        let (mut uses, mut size) = (vec![users.opener(&controller)], 0);
        for disk in &drive.disks {
            let own = self.root.join("sys/block").join(disk);
            size += attribute(own.join("size")).parse::<u64>().unwrap_or(0) * SECTOR_BYTES;
            drive.nsids.extend(attribute(own.join("nsid")).parse::<u32>());
            uses.extend([users.of_block_device(disk, &own), users.opener(&disk.replacen("nvme", "ng", 1))]);
            for partition in names_in(&own).iter().filter(|name| name.starts_with(disk.as_str())) {
                drive.has_partitions = true;
                uses.push(users.of_block_device(partition, &own.join(partition)));
            }
        }
        drive.nsids.sort_unstable();
        Drive {
            size_bytes: Some(size),
            in_use: uses.into_iter().flatten().next(),
            controller: Some(controller),
            ..drive
        }
    }
}

/// With multipath, a controller has the hidden `nvme0c3n1`, and it is `nvme0n1` that gets mounted.
fn disk_of(name: &str) -> Option<String> {
    let (instances, namespace) = name.strip_prefix("nvme")?.split_once('n')?;
    let subsystem: u32 = instances.split('c').next()?.parse().ok()?;
    Some(format!("nvme{subsystem}n{}", namespace.parse::<u32>().ok()?))
}
