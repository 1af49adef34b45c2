//! Boots the guest and runs one job in it. `guest/init.sh` is the other side.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::machine::Machine;
use super::{Image, QEMU};
use crate::process::{Process, capture, wait_for};

const INIT: &str = include_str!("../../guest/init.sh");
pub(super) const NETWORK: &str = include_str!("../../guest/network.sh");

/// Under emulation the kernel now and then dies before init. A job that has begun is never run again.
pub(super) const BOOT_ATTEMPTS: u32 = 3;
const BOOT_LIMIT: Duration = Duration::from_secs(120);

/// File names are relative to QEMU's working folder, which spares them QEMU's quoting rules.
///
/// With a 64-bit PCI window, a drive that returns gets its registers at 4 GiB, where shunt's IOVAs begin. The
/// emulated drive refuses DMA to the addresses of its own registers, whatever the IOMMU maps there.
const BOOT_ARGUMENTS: &str = "-nodefaults -display none -no-reboot -serial file:console.log \
    -global q35-pcihost.pci-hole64-size=0 \
    -kernel image/vmlinuz -initrd image/initrd \
    -drive file=image/root.img,if=virtio,format=raw,snapshot=on \
    -virtfs local,path=share,mount_tag=rig,security_model=none";

pub struct Job<'a> {
    /// Each is put on the guest's PATH under the given name.
    pub programs: &'a [(&'a str, &'a Path)],
    /// Each is copied into the guest's `/opt` under the given name.
    pub folders: &'a [(&'a str, PathBuf)],
    pub script: &'a str,
    pub limit: Duration,
}

/// Returns the job's exit status.
pub fn run(image: &Image, machine: &Machine, job: &Job) -> Result<u8> {
    let scratch = tempfile::Builder::new().prefix("shunt-guest-").tempdir()?;
    let folder = scratch.path();
    lay_out(folder, image, machine, job)?;
    let status =
        boot(folder, machine).and_then(|mut qemu| follow(&folder.join("share"), &mut qemu, job.limit));
    if !matches!(status, Ok(0)) {
        for (title, name) in [("QEMU's output", "qemu.log"), ("the guest's console", "console.log")] {
            let log = fs::read(folder.join(name)).unwrap_or_default();
            if !log.is_empty() {
                eprintln!("---- {title} ----\n{}", String::from_utf8_lossy(&log));
            }
        }
    }
    status
}

fn lay_out(folder: &Path, image: &Image, machine: &Machine, job: &Job) -> Result<()> {
    symlink(&image.folder, folder.join("image"))?;
    for (name, bytes) in machine.drive_files() {
        File::create(folder.join(name))?.set_len(bytes)?;
    }
    let share = folder.join("share");
    fs::create_dir_all(share.join("bin"))?;
    for (name, path) in job.programs {
        fs::copy(path, share.join("bin").join(name))
            .with_context(|| format!("cannot copy {}", path.display()))?;
    }
    fs::create_dir(share.join("opt"))?;
    for (name, path) in job.folders {
        // One archive crosses the shared folder far faster than many files do.
        let mut tar = Command::new("tar");
        tar.args(["--exclude-vcs", "-cf"]).arg(share.join("opt").join(name)).arg("-C").arg(path).arg(".");
        capture(&mut tar)?.success()?;
    }
    for (name, text) in [("init.sh", INIT), ("job.sh", job.script), ("output", "")] {
        fs::write(share.join(name), text)?;
    }
    Ok(())
}

fn boot(folder: &Path, machine: &Machine) -> Result<Process> {
    let has_started = || folder.join("share/started").exists();
    for attempt in 1..=BOOT_ATTEMPTS {
        let mut qemu = start_qemu(folder, machine)?;
        let booted = wait_for("the guest's init", BOOT_LIMIT, || {
            let exit = qemu.exit_status()?;
            ensure!(exit.is_none() || has_started(), "QEMU ended before the guest's init began");
            Ok(has_started().then_some(()))
        });
        match booted {
            Ok(()) => return Ok(qemu),
            Err(error) => eprintln!("Boot {attempt} of {BOOT_ATTEMPTS} failed: {error}"),
        }
    }
    bail!("the guest does not boot")
}

fn start_qemu(folder: &Path, machine: &Machine) -> Result<Process> {
    let log = File::create(folder.join("qemu.log"))?;
    Process::spawn(
        Command::new("unshare")
            .args(["--net", "sh", "-c", NETWORK, "network.sh", &machine.taps().join(" "), QEMU])
            .args(machine.qemu_arguments())
            .args(BOOT_ARGUMENTS.split_whitespace())
            .args(["-append", &machine.kernel_options()])
            .current_dir(folder)
            .stdout(log.try_clone()?)
            .stderr(log),
    )
}

/// Relays the job's output as it comes, until the job ends.
fn follow(share: &Path, qemu: &mut Process, limit: Duration) -> Result<u8> {
    let mut output = File::open(share.join("output"))?;
    wait_for("the guest to finish", limit, || {
        let exit = qemu.exit_status()?;
        let status = fs::read_to_string(share.join("status")).ok();
        io::copy(&mut output, &mut io::stdout())?;
        io::stdout().flush()?;
        if let (None, Some(exit)) = (&status, exit) {
            bail!("the guest died (QEMU's {exit})");
        }
        Ok(status.map(|text| text.trim().parse()).transpose()?)
    })
}
