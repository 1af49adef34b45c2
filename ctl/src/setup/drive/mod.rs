//! `shunt drive`

mod contents;
mod machine;
mod moves;
mod replace;
#[cfg(test)]
mod tests;
mod users;

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Subcommand;
use serde_json::json;
use shunt_dataplane::config;

pub use self::machine::{Drive, Machine};
use self::moves::{Kernel, RunningKernel};
use super::Report;
use crate::config::Settings;
use crate::flags::Common;
use crate::text;

const NO_DRIVE: &str = "this machine has no NVMe drive";

#[derive(Subcommand)]
pub enum DriveCommand {
    /// List the NVMe drives, who has each, and what uses it
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take idle drives from the kernel for shunt, until the next boot
    Attach {
        /// A serial number, a PCI address or a name such as nvme0n1 [default: those in the file]
        #[arg(value_name = "DRIVE")]
        drives: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Give drives that are not being served back to the kernel
    Detach {
        /// A serial number or a PCI address
        #[arg(value_name = "DRIVE", required = true)]
        drives: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Serve a new drive in place of one that has failed, under a new NSID and UUID
    Replace {
        /// The failed drive's serial number, or its PCI address in the file
        old: String,
        /// A serial number, a PCI address or a name such as nvme0n1 [default: the drive in the same slot]
        new: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Let flushes succeed again on a drive that may have lost unflushed writes
    AcceptLoss {
        /// The drive's serial number
        serial: String,
        #[command(flatten)]
        common: Common,
    },
}

impl DriveCommand {
    pub(super) fn run(&self, root: &Path) -> Result<()> {
        let machine = Machine::under(root);
        let (lines, json) = match self {
            Self::List { json } => (table(&machine.drives()), *json),
            Self::Attach { drives, common } => {
                let lines = match drives.is_empty() {
                    true => attach_configured(&machine, &RunningKernel, common.file.required()?)?,
                    false => moves::attach(&machine, &RunningKernel, drives)?,
                };
                (lines, common.json)
            }
            Self::Replace { old, new, common } => {
                return replace::replace(&machine, &RunningKernel, old, new.as_deref(), common);
            }
            Self::AcceptLoss { serial, common } => {
                return replace::accept_loss(serial, common.file.if_any(), common.json);
            }
            Self::Detach { drives, json } => (moves::detach(&machine, &RunningKernel, drives)?, *json),
        };
        ensure!(root.join("sys/bus").exists(), "/sys is not mounted, so no drive can be seen");
        Report { lines, json: json!({"drives": machine.drives()}), ..Report::default() }.print(json)
    }
}

/// Attaches the drives that `file` names.
pub fn attach_for(root: &Path, file: &Path) -> Result<Vec<String>> {
    attach_configured(&Machine::under(root), &RunningKernel, file)
}

pub fn detach(root: &Path, names: &[String]) -> Result<()> {
    moves::detach(&Machine::under(root), &RunningKernel, names).map(drop)
}

fn attach_configured(machine: &Machine, kernel: &dyn Kernel, file: &Path) -> Result<Vec<String>> {
    let (subsystems, drives) = (Settings::load(Some(file))?.target.subsystems, machine.drives());
    // Only `serve` can ask a drive that another tool has bound to VFIO, so that must not stop a boot.
    let may_be_on_vfio = |serial: &String| {
        drives.iter().all(|drive| drive.serial.as_ref() != Some(serial))
            && drives.iter().any(|drive| drive.is_on_vfio() && drive.serial.is_none())
    };
    let (mut names, mut lines) = (Vec::new(), Vec::new());
    let mut seen = std::collections::BTreeSet::new();
    for namespace in subsystems.into_iter().flat_map(|own| own.namespaces) {
        let Some(drive) = namespace.backend.drive().filter(|drive| seen.insert(drive.to_string())).cloned()
        else {
            continue;
        };
        let name = match drive {
            config::Drive::Pci(address) => address.to_string(),
            config::Drive::Serial(serial) if may_be_on_vfio(&serial) => {
                lines.push(format!("the kernel does not have {serial}: shunt will look for it on VFIO"));
                continue;
            }
            config::Drive::Serial(serial) => serial,
        };
        // Nor must one that is missing: `serve` waits for it if hosts know it, and otherwise names it.
        if drives.iter().any(|drive| drive.address == name || drive.serial.as_ref() == Some(&name)) {
            names.push(name);
        } else {
            lines.push(format!("drive {name} is missing"));
        }
    }
    if !names.is_empty() {
        lines.extend(moves::attach(machine, kernel, &names)?);
    }
    if lines.is_empty() {
        lines.push(format!("{} names no drive", file.display()));
    }
    Ok(lines)
}

/// For a narrow screen.
pub fn short_table(drives: &[Drive]) -> Vec<String> {
    let line = |drive: &Drive| {
        let size = drive.size_bytes.map(|size| text::bytes(size as f64));
        let user = if drive.is_on_vfio() { Some("attached".into()) } else { drive.in_use.clone() };
        Vec::from_iter([Some(drive.summary()), size, user].into_iter().flatten()).join(", ")
    };
    if drives.is_empty() { vec![NO_DRIVE.into()] } else { drives.iter().map(line).collect() }
}

fn table(drives: &[Drive]) -> Vec<String> {
    if drives.is_empty() {
        return vec![NO_DRIVE.into()];
    }
    let row = |drive: &Drive| {
        [
            Some(drive.address.clone()),
            drive.serial.clone(),
            drive.model.clone(),
            drive.size_bytes.map(|size| text::bytes(size as f64)),
            drive.driver.clone(),
            drive.iommu_group.clone(),
            Some(drive.disks.join(",")).filter(|disks| !disks.is_empty()),
            drive.in_use.clone(),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    text::table(
        ["PCI address", "Serial", "Model", "Size", "Driver", "IOMMU group", "Disks", "In use"],
        drives.iter().map(row),
    )
}
