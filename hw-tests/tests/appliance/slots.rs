//! Upgrades, and the ways back. All begin with the same disk, on which an upgrade waits for its first boot.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use shunt_hw_tests::process::Process;
use shunt_hw_tests::rig::appliance::{Bus, DISK_FILE, DRIVE_FILE, LONG_LIMIT, copy_sparse};

use crate::kit::Kit;
use crate::visit::{Deposit, Visit};
use crate::{on_own_thread, vault};

const PARCEL: &str = "/dev/disk/by-id/virtio-parcel";

/// The files of the upgraded machine, and its administrator's memory of its host key.
const KEPT: [&str; 3] = [DISK_FILE, DRIVE_FILE, "known_hosts"];

/// Made before the upgrade: on the drive, and in a pool that needs keys.
static DEPOSITS: OnceLock<[Deposit; 2]> = OnceLock::new();

pub fn an_upgrade_is_kept_and_rolled_back(kit: &Kit) -> Result<()> {
    // It has partitions of the same names, none of which may be taken for the boot disk's.
    let other_stick = kit.plain_image()?;
    after_upgrade(kit, |visit| {
        visit.parcel = Some(other_stick);
        visit.power_on()?;
        expect(visit, "b", "")?;
        let answer = visit.json("shunt rollback --json")?;
        ensure!(answer["slot"] == "a" && answer["reboot"] == true, "{answer}");
        visit.reboot()?;
        visit.power_on()?;
        expect(visit, "a", "")?;
        visit.cut_power();

        visit.power_on()?;
        visit.answer_console("slot b", "b")?;
        expect(visit, "b", "chosen for one boot")?;
        let answer = visit.json("shunt rollback --json")?;
        ensure!(answer == json!({"slot": "b", "reboot": false}), "{answer}");
        visit.cut_power();
        visit.power_on()?;
        expect(visit, "b", "")
    })
}

pub fn a_slot_that_does_not_serve_falls_back(kit: &Kit) -> Result<()> {
    after_upgrade(kit, |visit| {
        // As if the new system had no driver for it.
        visit.has_drive = false;
        visit.power_on()?;
        visit.await_ssh()?;
        let refusal = visit.attempt("shunt rollback")?.stderr;
        ensure!(refusal.contains("slot b is still on trial"), "{refusal}");
        visit.await_reboot()?;
        visit.has_drive = true;
        visit.power_on()?;
        expect(visit, "a", "was undone: it did not serve namespace 1")?;
        visit.await_console(&["undone"])
    })
}

pub fn a_slot_that_does_not_boot_falls_back(kit: &Kit) -> Result<()> {
    after_upgrade(kit, |visit| {
        let disk = OpenOptions::new().write(true).open(visit.path(DISK_FILE))?;
        disk.write_all_at(&[0; 4096], visit.partition("shunt-b")?)?;
        visit.power_on()?;
        visit.await_reboot()?;
        visit.power_on()?;
        expect(visit, "a", "was undone: slot b did not finish booting")?;
        let refusal = visit.attempt("shunt rollback")?.stderr;
        ensure!(refusal.contains("nothing to go back to in slot b"), "{refusal}");
        Ok(())
    })
}

/// Once the judge has had its say, this slot runs, with this notice or none, and serves the old data.
fn expect(visit: &mut Visit, slot: &str, notice: &str) -> Result<()> {
    visit.await_ssh()?;
    let found = visit.shell(
        "systemctl is-system-running --wait >/dev/null
         while systemctl -q is-active shunt-judge; do sleep 2; done
         ! systemctl -q is-failed shunt-judge || echo the judge failed
         cat /run/shunt-appliance/slot /data/appliance/notice 2>/dev/null; true",
    )?;
    let (running, said) = found.split_once('\n').unwrap_or((&found, ""));
    ensure!(
        running == slot && said.contains(notice) && said.is_empty() == notice.is_empty(),
        "found {found:?}"
    );
    visit.await_target()?;
    let [on_drive, in_vault] = DEPOSITS.get().context("nothing was written")?;
    on_drive.check()?;
    vault::check(in_vault)
}

fn after_upgrade(kit: &Kit, test: impl FnOnce(&mut Visit) -> Result<()>) -> Result<()> {
    let (old, new) = (kit.configured_image()?, kit.plain_image()?);
    let packed = kit.once("plain.img.xz", |path| {
        let mut xz = Command::new("xz");
        xz.args(["-0", "-T0", "-c"]).arg(&new).stdout(File::create(path)?);
        ensure!(Process::spawn(&mut xz)?.wait(LONG_LIMIT)?.success(), "xz failed");
        Ok(())
    })?;
    let kept = kit.once("upgraded", |folder| {
        fs::create_dir_all(folder)?;
        on_own_thread(|| {
            Visit::pay(kit, &old, Bus::Virtio, |visit| {
                visit.parcel = Some(packed);
                upgrade(visit)?;
                KEPT.iter().try_for_each(|name| copy_sparse(&visit.path(name), &folder.join(name)))
            })
        })
    })?;
    Visit::pay(kit, &kept.join(DISK_FILE), Bus::Virtio, |visit| {
        KEPT[1..].iter().try_for_each(|name| copy_sparse(&kept.join(name), &visit.path(name)))?;
        test(visit)
    })
}

/// Ends with a power cut, which the upgrade must outlast once it has returned.
fn upgrade(visit: &mut Visit) -> Result<()> {
    visit.boot()?;
    visit.await_target()?;
    visit.await_ssh()?;
    let deposits = [Deposit::make()?, vault::set_up(visit)?];
    let half = format!("head -c 1M {PARCEL} >/tmp/half.xz; shunt upgrade /tmp/half.xz");
    let refusal = visit.attempt(&half)?.stderr;
    ensure!(refusal.contains("nothing was changed") && refusal.contains("cut short"), "{refusal}");
    let answer = visit.json(&format!("shunt upgrade --json {PARCEL}"))?;
    ensure!(answer["slot"] == "b" && answer["reboot"] == true, "{answer}");
    visit.cut_power();
    DEPOSITS.get_or_init(|| deposits);
    Ok(())
}
