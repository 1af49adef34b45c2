//! Moves drives to VFIO and back. Every drive is judged before the first one moves.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::fcntl::OFlag;

use super::machine::{Drive, Machine, VFIO};
use crate::setup::writing::{self, PUBLIC};
use crate::sysfs::{attribute, names_in};

const KERNEL_DRIVER: &str = "nvme";
const BRIDGE_CLASS: &str = "0x0604";
/// For the kernel to find a drive's disks. All of it passes if the drive has no namespace.
const PROBE_PATIENCE: Duration = Duration::from_secs(15);
const PROBE_POLL: Duration = Duration::from_millis(50);

/// All that changes the machine.
pub trait Kernel {
    fn write(&self, attribute: &Path, value: &str) -> io::Result<()>;
    /// A failure shows as a driver that is still missing.
    fn load(&self, module: &str);
}

pub struct RunningKernel;

impl Kernel for RunningKernel {
    fn write(&self, attribute: &Path, value: &str) -> io::Result<()> {
        File::options().write(true).open(attribute)?.write_all(format!("{value}\n").as_bytes())
    }

    fn load(&self, module: &str) {
        let _ = Command::new("modprobe").arg(module).output();
    }
}

pub fn attach(machine: &Machine, kernel: &dyn Kernel, names: &[String]) -> Result<Vec<String>> {
    let _turn = take_turn(machine)?;
    let (drives, mut claims) = (machine.named(names)?, Vec::new());
    let moving = || drives.iter().filter(|drive| !drive.is_on_vfio());
    for drive in moving() {
        let name = drive.summary();
        refuse_used(drive)?;
        refuse_shared_group(machine, drive, &drives)?;
        for disk in &drive.disks {
            // It sees claims that /proc does not, such as ZFS's and a container's, and keeps new ones out.
            let node = machine.root.join("dev").join(disk);
            let claim = File::options().read(true).custom_flags(OFlag::O_EXCL.bits()).open(node);
            claims.push(claim.map_err(|error| match error.kind() {
                ErrorKind::ResourceBusy => {
                    anyhow!("{name} is in use: the kernel holds {disk} for a filesystem or a pool")
                }
                _ => {
                    anyhow!("cannot tell whether {name} is in use, as /dev/{disk} cannot be opened: {error}")
                }
            })?);
        }
    }
    for drive in moving() {
        require_driver(machine, kernel, VFIO)?;
        writing::replace(&machine.label(&drive.address), serde_json::to_string(drive)?, PUBLIC)?;
        rebind(machine, kernel, drive, VFIO)?;
    }
    Ok(drives.iter().map(|drive| format!("{} is attached", drive.summary())).collect())
}

pub fn detach(machine: &Machine, kernel: &dyn Kernel, names: &[String]) -> Result<Vec<String>> {
    let _turn = take_turn(machine)?;
    let drives = machine.named(names)?;
    let moving = || drives.iter().filter(|drive| drive.driver.as_deref() != Some(KERNEL_DRIVER));
    for drive in moving() {
        refuse_used(drive)
            .map_err(|error| anyhow!("{error}; if shunt serves it, remove its namespace first"))?;
        // A group opens only once, which shows a user that /proc hides. Unbinding would wait for it for ever.
        let node = machine.root.join("dev/vfio").join(drive.iommu_group.as_deref().unwrap_or_default());
        let is_busy = File::open(&node).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy);
        ensure!(!is_busy, "{} is in use: a process has {} open", drive.summary(), node.display());
    }
    for drive in moving() {
        require_driver(machine, kernel, KERNEL_DRIVER)?;
        rebind(machine, kernel, drive, KERNEL_DRIVER)?;
        let _ = fs::remove_file(machine.label(&drive.address));
    }
    // The kernel probes in the background, and until then the next command would not know the serial.
    let deadline = Instant::now() + PROBE_PATIENCE;
    let is_probing =
        |now: &Drive| now.size_bytes.unwrap_or(0) == 0 && moving().any(|own| own.address == now.address);
    while machine.drives().iter().any(is_probing) && Instant::now() < deadline {
        thread::sleep(PROBE_POLL);
    }
    Ok(drives.iter().map(|drive| format!("{} is the kernel's", drive.summary())).collect())
}

/// Keeps two commands from moving drives at once.
fn take_turn(machine: &Machine) -> Result<File> {
    let path = machine.root.join("run/shunt-drives.lock");
    let lock = File::options().append(true).create(true).mode(0o600).open(&path);
    let lock = lock.with_context(|| format!("moving a drive needs root: cannot open {}", path.display()))?;
    lock.lock()?;
    Ok(lock)
}

fn refuse_used(drive: &Drive) -> Result<()> {
    drive.in_use.as_ref().map_or(Ok(()), |user| bail!("{} is in use: {user}", drive.summary()))
}

/// VFIO takes a whole IOMMU group or nothing.
fn refuse_shared_group(machine: &Machine, drive: &Drive, chosen: &[Drive]) -> Result<()> {
    let name = drive.summary();
    let group = drive.iommu_group.as_ref().with_context(|| {
        format!(
            "{name} is behind no IOMMU: turn on VT-d or AMD-Vi in the firmware, \
             and boot with `intel_iommu=on` if the CPU is Intel's"
        )
    })?;
    for other in names_in(machine.device(&drive.address).join("iommu_group/devices")) {
        let Some(driver) = machine.driver(&other) else { continue };
        let is_harmless = attribute(machine.device(&other).join("class")).starts_with(BRIDGE_CLASS)
            || driver.contains("vfio")
            || ["pci-stub", "pcieport"].contains(&driver.as_str());
        if is_harmless || chosen.iter().any(|own| own.address == other) {
            continue;
        }
        let advice = match machine.drives().into_iter().find(|own| own.address == other) {
            Some(Drive { in_use: None, .. }) => "an idle drive: name both".into(),
            Some(Drive { in_use: Some(user), .. }) => format!("which is in use ({user}): use another slot"),
            None => format!("which the kernel's {driver} driver has: use another slot"),
        };
        bail!("{name} shares IOMMU group {group} with {other}, {advice}");
    }
    Ok(())
}

fn require_driver(machine: &Machine, kernel: &dyn Kernel, driver: &str) -> Result<()> {
    let folder = machine.root.join("sys/bus/pci/drivers").join(driver);
    if !folder.exists() {
        kernel.load(driver);
    }
    ensure!(folder.exists(), "the kernel has no {driver} driver: `modprobe {driver}` says why");
    Ok(())
}

/// After a failure the drive goes back to the driver that it had.
fn rebind(machine: &Machine, kernel: &dyn Kernel, drive: &Drive, driver: &str) -> Result<()> {
    let (address, device) = (&drive.address, machine.device(&drive.address));
    let bind = |driver: &str| -> io::Result<()> {
        // The kernel's own driver needs no override, and one that stayed would mislead other tools.
        kernel.write(&device.join("driver_override"), if driver == KERNEL_DRIVER { "" } else { driver })?;
        if machine.driver(address).is_some_and(|now| now != driver) {
            kernel.write(&device.join("driver/unbind"), address)?;
        }
        kernel.write(&machine.root.join("sys/bus/pci/drivers_probe"), address)?;
        let is_bound = machine.driver(address).as_deref() == Some(driver);
        if is_bound { Ok(()) } else { Err(io::Error::other("the driver refused it, and `dmesg` says why")) }
    };
    bind(driver).map_err(|error| {
        let _ = drive.driver.as_deref().map(bind);
        let now = machine.driver(address).unwrap_or_else(|| "no driver".into());
        anyhow!("cannot give {} to {driver}: {error}; it is now with {now}", drive.summary())
    })
}
