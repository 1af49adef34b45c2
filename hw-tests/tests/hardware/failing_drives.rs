//! Drives that leave and return under the Linux host. The kernel removes each as it does on a hot-unplug.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::config::{Backend, SUBSYSTEM, Transport, nqn};
use shunt_hw_tests::lab::disk::Disk;
use shunt_hw_tests::lab::drive::Drive;
use shunt_hw_tests::lab::host::{Controller, Host};
use shunt_hw_tests::lab::load::Load;
use shunt_hw_tests::process::wait_until;
use shunt_hw_tests::run;

use crate::{cases, write_and_check};

cases![
    a_mirror_goes_on_without_a_drive_and_takes_it_back,
    the_host_rides_out_a_drive_that_returns_in_time,
    a_drive_that_is_missing_at_the_start_can_be_replaced,
    a_drive_that_returns_with_other_blocks_is_refused_and_replaced_in_its_slot,
];

const MIRROR_KIB: usize = 4096;
/// What the host says of commands that fail for good.
const FAILURES: &[&str] =
    &["I/O error", "I/O Error", "Internal Error", "callbacks suppressed", "unable to read"];

fn a_mirror_goes_on_without_a_drive_and_takes_it_back(lab: &mut Lab) -> Result<()> {
    let (stays, leaves) = (Backend::Drive(lab.hardware.first_drive()), lab.hardware.last_drive());
    let stays = if lab.hardware.drives.len() > 1 { stays } else { Backend::Ram };
    let config = lab.config().line("drive_grace_seconds = 2").single(Transport::Xdp, stays);
    lab.shunt.serve(&config.namespace(Backend::Drive(leaves)))?;
    lab.expect_complaints(FAILURES);
    lab.expect_complaints(&["md/raid1", "md: "]);
    let controller = Host::KNOWN.connect(Transport::Xdp, SUBSYSTEM, "")?;
    let halves = [controller.disk(1)?, controller.disk(2)?];
    let mirror = Mirror::over(&halves)?;
    let mut load = Load::start(&mirror.disk)?;
    load.runs_through(&controller)?;

    let absence = leaves.unplug()?;
    wait_until("md to drop the drive", || Ok(mirror.get("degraded")? == "1"))?;
    load.runs_through(&controller)?;
    ensure!(last_drive(lab)?["state"] == "failed" && lab.shunt.command("health --ignore copy-mode").is_err());

    drop(absence);
    attach(lab, leaves)?;
    ensure!(last_drive(lab)?["lost_writes"] == false, "it was shut down in good order");
    mirror.set(&format!("{}/state", member(&halves[1])), "remove")?;
    mirror.add(&halves[1], 1)?;
    // A slot that is given by hand wakes nobody.
    mirror.set("sync_action", "recover")?;
    wait_until("md to rebuild", || Ok(mirror.get("degraded")? == "0"))?;
    load.runs_through(&controller)?;
    load.finish()?;
    let written = shunt_hw_tests::lab::load::BYTES;
    halves[1].expect(0, &halves[0].read(0, written)?)
}

fn the_host_rides_out_a_drive_that_returns_in_time(lab: &mut Lab) -> Result<()> {
    let drive = lab.hardware.first_drive();
    lab.shunt.serve(
        &lab.config().line("drive_grace_seconds = 80").single(Transport::Xdp, Backend::Drive(drive)),
    )?;
    let controller = Host::KNOWN.connect(Transport::Xdp, SUBSYSTEM, "")?;
    let mut load = Load::start(&controller.disk(1)?)?;
    load.runs_through(&controller)?;
    drop(drive.unplug()?);
    attach(lab, drive)?;
    load.runs_through(&controller)?;
    ensure!(lab.shunt.stats()?["totals"]["errors"].as_u64() > Some(0), "no command met the outage");
    load.finish()
}

fn a_drive_that_is_missing_at_the_start_can_be_replaced(lab: &mut Lab) -> Result<()> {
    let (old, new) = (lab.hardware.first_drive(), lab.hardware.last_drive());
    let config = lab.config().line("drive_grace_seconds = 0").single(Transport::Xdp, Backend::Drive(old));
    lab.shunt.serve(&config)?;
    let seen = lab.shunt.stats()?["namespaces"][0].take();
    lab.shunt.stop()?;

    let absence = old.unplug()?;
    lab.shunt.command("drive attach")?;
    let folder = tempfile::tempdir()?;
    let backup = folder.path().join("backup").display().to_string();
    lab.shunt.command(&format!("backup {backup}"))?;
    for words in ["check --json".into(), format!("restore {backup} --json")] {
        let report: serde_json::Value = serde_json::from_str(&lab.shunt.command_beside(&words)?)?;
        ensure!(report["warnings"].to_string().contains("would wait for its drive"), report);
    }
    lab.shunt.serve(&config)?;
    lab.expect_complaints(FAILURES);
    let controller = Host::KNOWN.connect(Transport::Xdp, SUBSYSTEM, "")?;
    let disk = controller.disk(1)?;
    ensure!(seen["uuid"] == disk.attribute("uuid")? && seen["size_bytes"] == disk.bytes()?);
    ensure!(disk.read(0, 4096).is_err());
    if old.pci == new.pci {
        println!("DOES NOT APPLY: the replacement, as there is only one drive");
        drop(absence);
        return attach(lab, old);
    }
    lab.shunt.command(&format!("drive replace {} {}", old.pci, new.pci))?;
    let disk = controller.disk(2)?;
    ensure!(seen["uuid"] != disk.attribute("uuid")? && controller.namespaces()? == [2]);
    // Only a start waits for a drive.
    let (nqn, uuid) = (nqn(SUBSYSTEM), seen["uuid"].as_str().context("no uuid")?);
    let again = format!("namespace add {nqn} --nsid 1 --uuid {uuid} --backend nvme --pci {}", old.pci);
    for words in [format!("{again} --dry-run"), again] {
        let refusal = lab.shunt.command(&words).err().with_context(|| format!("`{words}` succeeded"))?;
        ensure!(format!("{refusal:#}").contains("no PCI device"), "{refusal:#}");
    }
    write_and_check(&disk, 1 << 16).map(drop)
}

fn a_drive_that_returns_with_other_blocks_is_refused_and_replaced_in_its_slot(lab: &mut Lab) -> Result<()> {
    let drive = lab.hardware.first_drive();
    let config = lab.config().line("drive_grace_seconds = 0").single(Transport::Xdp, Backend::Drive(drive));
    lab.shunt.serve(&config)?;
    lab.expect_complaints(FAILURES);
    let controller = Host::KNOWN.connect(Transport::Xdp, SUBSYSTEM, "")?;
    let old = controller.disk(1)?;
    let (uuid, block_size) = (old.attribute("uuid")?, old.block_size()?);

    drop(drive.unplug()?);
    let other_size = if block_size == 512 { 4096 } else { 512 };
    format_drive(drive, other_size)?;
    let outcome = replace_in_slot(lab, &controller, &old, other_size, &uuid);
    // The other tests need its blocks as they were, and the kernel can have it only once shunt has gone.
    let restored = controller.disconnect().and(lab.shunt.stop()).and(format_drive(drive, block_size));
    outcome.and(restored)
}

fn replace_in_slot(
    lab: &Lab,
    controller: &Controller,
    old: &Disk,
    block_size: usize,
    uuid: &str,
) -> Result<()> {
    lab.shunt.command("drive attach")?;
    wait_until("the drive to be refused", || Ok(last_drive(lab)?["state"] == "refused"))?;
    ensure!(old.read(0, 4096).is_err());

    let serial = last_drive(lab)?["serial"].take();
    println!("{}", lab.shunt.command(&format!("drive replace {}", serial.as_str().unwrap_or_default()))?);
    let new = controller.disk(2)?;
    ensure!(new.attribute("uuid")? != uuid && new.block_size()? == block_size);
    ensure!(controller.namespaces()? == [2]);
    write_and_check(&new, 1 << 16).map(drop)
}

fn format_drive(drive: &Drive, block_size: usize) -> Result<()> {
    let disk = drive.give_to_kernel()?;
    run!("nvme format {disk} --block-size={block_size} --force").map(drop)
}

fn last_drive(lab: &Lab) -> Result<Value> {
    Ok(lab.shunt.stats()?["drives"].as_array_mut().and_then(Vec::pop).unwrap_or_default())
}

/// A drive that has returned is the kernel's, until it is attached.
fn attach(lab: &Lab, drive: &Drive) -> Result<()> {
    ensure!(drive.is_with_kernel() && last_drive(lab)?["state"] != "serving");
    lab.shunt.command("drive attach")?;
    wait_until("the drive to serve again", || Ok(last_drive(lab)?["state"] == "serving"))
}

/// An md RAID1 without a superblock, until this is dropped.
struct Mirror {
    disk: Disk,
    folder: PathBuf,
}

impl Mirror {
    const NAME: &str = "md_shunt";

    fn over(halves: &[Disk; 2]) -> Result<Self> {
        run!("modprobe raid1")?;
        let disk = Disk::stacked_on(&halves[0], Self::NAME);
        let mirror = Self { disk, folder: PathBuf::from("/sys/block").join(Self::NAME).join("md") };
        if !mirror.folder.exists() {
            fs::write("/sys/module/md_mod/parameters/new_array", Self::NAME)?;
        }
        for (name, value) in [("metadata_version", "none"), ("level", "raid1"), ("raid_disks", "2")] {
            mirror.set(name, value)?;
        }
        halves.iter().zip(0..).try_for_each(|(half, slot)| mirror.add(half, slot))?;
        mirror.set("component_size", &MIRROR_KIB.to_string())?;
        mirror.set("array_state", "active")?;
        wait_until("md to make the halves alike", || Ok(mirror.get("resync_start")? == "none"))?;
        Ok(mirror)
    }

    fn add(&self, half: &Disk, slot: u32) -> Result<()> {
        self.set("new_dev", &half.attribute("dev")?)?;
        self.set(&format!("{}/slot", member(half)), &slot.to_string())
    }

    /// md says that it is busy while its own thread has yet to act, and of a slot that this has filled already.
    fn set(&self, name: &str, value: &str) -> Result<()> {
        wait_until(&format!("md to take {value} for {name}"), || {
            match fs::write(self.folder.join(name), value) {
                Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {
                    Ok(self.get(name).is_ok_and(|now| now == value))
                }
                Err(error) => anyhow::bail!("md refuses {value} for {name}: {error}"),
                Ok(()) => Ok(true),
            }
        })
    }

    fn get(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.join(name))?.trim().into())
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        if let Err(error) = self.set("array_state", "clear") {
            eprintln!("{error:#}");
        }
    }
}

fn member(half: &Disk) -> String {
    half.to_string().replace("/dev/", "dev-")
}
