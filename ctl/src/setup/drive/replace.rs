//! `shunt drive replace` and `shunt drive accept-loss`: what is left to a person once a drive has failed.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use shunt_dataplane::config::{BackendConfig, Config, Drive, Nqn, PciAddress};
use shunt_dataplane::stats::{DriveState, DriveStats, Snapshot};

use super::Machine;
use super::moves::{self, Kernel};
use crate::change::{self, Replacement};
use crate::config::{self, Settings};
use crate::control::{self, NotRunning, Request};
use crate::flags::Common;
use crate::setup::Report;

pub fn replace(
    machine: &Machine,
    kernel: &dyn Kernel,
    old: &str,
    new: Option<&str>,
    common: &Common,
) -> Result<()> {
    let settings = Settings::load(Some(common.file.required()?))?;
    let served = match control::call::<Snapshot>(&settings.control_socket, Request::Stats) {
        Err(error) if error.is::<NotRunning>() => Vec::new(),
        answer => answer?.drives,
    };
    let (subsystem, nsid, drive) = choose(machine, &settings.target, &served, old, new)?;
    moves::attach(machine, kernel, &[drive.to_string()])?;
    change::run(&Replacement::change(common.file.required()?, common.json, subsystem, nsid, drive))
}

/// The namespace that `old` means, and what its entry is to call the new drive.
pub(super) fn choose(
    machine: &Machine,
    config: &Config,
    served: &[DriveStats],
    old: &str,
    new: Option<&str>,
) -> Result<(Nqn, u32, Drive)> {
    let mut meant = Vec::new();
    for subsystem in &config.subsystems {
        for namespace in &subsystem.namespaces {
            let BackendConfig::Nvme { drive, .. } = &namespace.backend else { continue };
            let stats =
                served.iter().find(|it| it.subsystem == subsystem.nqn.as_str() && it.nsid == namespace.nsid);
            let is_named = match drive {
                Drive::Pci(address) => old.parse::<PciAddress>() == Ok(*address),
                Drive::Serial(serial) => serial == old,
            };
            if is_named || stats.is_some_and(|stats| stats.serial == old) {
                meant.push((&subsystem.nqn, namespace.nsid, drive, stats));
            }
        }
    }
    let (nqn, nsid, drive, stats) = match meant[..] {
        [] => {
            bail!("no namespace is on a drive known as {old:?}: name it as the file or `shunt health` does")
        }
        [only] => only,
        _ => bail!("more than one namespace is on a drive known as {old:?}: name it as the file does"),
    };
    let state = stats.map(|stats| stats.condition.state);
    ensure!(
        state != Some(DriveState::Serving),
        "drive {old} is serving: `shunt namespace remove` takes it from its hosts"
    );
    let name = match (new, drive) {
        (Some(new), _) => new.to_owned(),
        (None, Drive::Pci(address)) => {
            let slot = address.to_string();
            ensure!(
                machine.device(&slot).exists(),
                "the slot {slot} is empty: fill it, or name the new drive too"
            );
            slot
        }
        (None, Drive::Serial(_)) => bail!("the file names {old} by its serial, so name the new drive too"),
    };
    let found = machine.named(&[name])?.remove(0);
    ensure!(
        state == Some(DriveState::Refused)
            || stats.is_none_or(|stats| found.serial.as_ref() != Some(&stats.serial)),
        "{} is the drive that hosts know: `shunt drive attach` serves it again",
        found.summary()
    );
    // As when two drives have changed slots: each is then refused in the other's.
    for other in served.iter().filter(|it| (it.subsystem.as_str(), it.nsid) != (nqn.as_str(), nsid)) {
        let (name, data) = (found.summary(), format!("namespace {} of {}", other.nsid, other.subsystem));
        ensure!(
            found.serial.as_ref() != Some(&other.serial),
            "{name} holds {data}: put it back in its slot, or remove that namespace first"
        );
        // VFIO shows no serial of a drive that another tool has bound.
        ensure!(
            found.serial.is_some() || other.condition.state == DriveState::Serving,
            "{name} shows no serial, and may hold {data}, whose drive is away: run `shunt drive detach {}` first",
            found.address
        );
    }
    let drive = match (drive, found.serial) {
        (Drive::Serial(_), Some(serial)) => Drive::Serial(serial),
        _ => Drive::Pci(found.address.parse().context("the kernel's name for the drive is not understood")?),
    };
    Ok((nqn.clone(), nsid, drive))
}

pub fn accept_loss(serial: &str, file: Option<&Path>, json: bool) -> Result<()> {
    let had_lost: bool =
        control::call(&config::control_socket(file)?, Request::AcceptLoss { serial: serial.into() })?;
    let outcome = if had_lost { "is trusted again, and its flushes succeed" } else { "has lost no writes" };
    let lines = vec![format!("drive {serial} {outcome}")];
    Report { lines, json: json!({"had_lost_writes": had_lost}), ..Report::default() }.print(json)
}
