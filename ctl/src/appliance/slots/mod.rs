//! `shunt upgrade` and `shunt rollback`. Both give the slot that is not running one boot on trial.
//!
//! Until the judge keeps that slot, GRUB's good slot is the one that ran them, which they never write. So a
//! power cut at any step leaves a machine that boots.

mod contents;
mod grubenv;
mod image;
mod judge;
mod serving;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::layout::Layout;
use crate::output;
use crate::setup::writing::{self, PUBLIC};
use crate::text::printable;
use contents::{Manifest, Spare};
use grubenv::{Choice, Grubenv, Slot};
use image::Image;
pub use judge::judge;
use serving::{Service, Survey};

const NOTICE: &str = "notice";
const TRIAL: &str = "trial.json";
const TRIAL_FORMAT: u32 = 1;

#[derive(Subcommand)]
pub enum Switch {
    /// On the appliance: write a new image to the spare slot, and try it at the next boot
    Upgrade {
        /// The appliance's disk image, plain or compressed with xz, zstd or gzip
        image: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// On the appliance: go back to the other slot, or call off an upgrade that has not booted yet
    Rollback {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

/// What the slot that asks for a trial leaves for the slot that stands it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Trial {
    format: u32,
    cause: Cause,
    version: String,
    served: Vec<Service>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Cause {
    Upgrade,
    Rollback,
}

impl Trial {
    fn read(layout: &Layout) -> Result<Self> {
        let path = layout.kept(TRIAL);
        let attempt = || -> Result<Self> {
            let fields: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            let format = &fields["format"];
            ensure!(format == TRIAL_FORMAT, "it has format {format}, and this shunt reads {TRIAL_FORMAT}");
            Ok(serde_json::from_value(fields)?)
        };
        attempt().with_context(|| format!("cannot read {}", path.display()))
    }
}

/// What the next boot will be.
#[derive(Debug, PartialEq)]
enum Outcome {
    Try(Slot, Manifest),
    Stay(Slot),
}

pub fn run(command: &Switch) -> Result<()> {
    let layout = Layout::find(Path::new("/")).context("only the appliance has slots")?;
    let slots = Slots::find(&layout)?;
    let served = || Survey::take(&layout).map(|survey| survey.services());
    let (outcome, json) = match command {
        Switch::Upgrade { image, json } => (slots.upgrade(image, served()?)?, json),
        Switch::Rollback { json } => (slots.roll_back(served)?, json),
    };
    match (outcome, json) {
        (Outcome::Try(slot, Manifest { version, built, .. }), true) => output::print([
            json!({ "slot": slot, "reboot": true, "version": version, "built": built }).to_string(),
        ]),
        (Outcome::Stay(slot), true) => output::print([json!({ "slot": slot, "reboot": false }).to_string()]),
        (Outcome::Try(slot, manifest), false) => output::print([
            format!(
                "The next boot tries {} in {slot}. To start it, run `systemctl reboot`.",
                manifest.title()
            ),
            format!(
                "If anything that serves now does not serve then, {} comes back by itself.",
                slot.other()
            ),
        ]),
        (Outcome::Stay(slot), false) => output::print([format!(
            "From now on the appliance boots {slot}, which is running. No reboot is needed."
        )]),
    }
}

struct Slots {
    layout: Layout,
    grubenv: Grubenv,
    running: Slot,
}

impl Slots {
    fn find(layout: &Layout) -> Result<Self> {
        ensure!(geteuid().is_root(), "only root may change slots");
        let running = Slot::named(&layout.booted_slot()).context("cannot tell which slot is running")?;
        let grubenv = Grubenv::on_partition(layout.run("boot"), layout.run("boot-files"))?;
        Ok(Self { layout: layout.clone(), grubenv, running })
    }

    fn upgrade(&self, path: &Path, served: Vec<Service>) -> Result<Outcome> {
        let (_lock, _) = self.begin()?;
        let (slot, spare) = self.spare()?;
        output::remark(&format!("Checking {}.", path.display()));
        let check = || -> Result<Image> {
            let image = Image::open(path)?;
            spare.ensure_room(&image.manifest)?;
            image.manifest.check(image.contents()?)?;
            Ok(image)
        };
        let image =
            check().with_context(|| format!("nothing was changed, as {} is refused", path.display()))?;

        output::remark(&format!("Writing {slot}."));
        // The spare may be the good slot, after a choice in the boot menu, or be waiting for its trial.
        self.settle()?;
        spare
            .fill(&image.manifest, image.contents()?)
            .with_context(|| format!("cannot fill {slot}, so {} stays in use", self.running))?;
        self.propose(Cause::Upgrade, image.manifest, served)
    }

    fn roll_back(&self, served: impl FnOnce() -> Result<Vec<Service>>) -> Result<Outcome> {
        let (_lock, choice) = self.begin()?;
        let is_upgrading = choice.trial.is_some()
            && !Trial::read(&self.layout).is_ok_and(|trial| trial.cause == Cause::Rollback);
        if is_upgrading || choice.good != self.running {
            self.settle()?;
            return Ok(Outcome::Stay(self.running));
        }
        let (slot, spare) = self.spare()?;
        let manifest = spare.manifest().and_then(|manifest| spare.check(&manifest).map(|()| manifest));
        let manifest = manifest.with_context(|| format!("there is nothing to go back to in {slot}"))?;
        self.propose(Cause::Rollback, manifest, served()?)
    }

    fn begin(&self) -> Result<(Flock<File>, Choice)> {
        let lock = self.lock(FlockArg::LockExclusiveNonblock)?;
        let (choice, running) = (self.grubenv.read()?, self.running);
        ensure!(
            !choice.is_trying(running),
            "{running} is still on trial: wait for up to two minutes, or reboot to go back to {}",
            choice.good
        );
        Ok((lock, choice))
    }

    fn wait_for_lock(&self) -> Result<Flock<File>> {
        self.lock(FlockArg::LockExclusive)
    }

    fn lock(&self, how: FlockArg) -> Result<Flock<File>> {
        let path = self.layout.run("slots.lock");
        let file = File::create(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Flock::lock(file, how).map_err(|(_, errno)| match errno {
            Errno::EWOULDBLOCK => anyhow!("another upgrade or roll-back is at work"),
            _ => anyhow!("cannot lock {}: {errno}", path.display()),
        })
    }

    fn spare(&self) -> Result<(Slot, Spare)> {
        ensure!(!self.layout.run("no-data").exists(), "a trial needs the data partition: repair that first");
        let slot = self.running.other();
        Ok((slot, Spare::open(&self.layout.run(slot.name()))?))
    }

    fn settle(&self) -> Result<()> {
        self.grubenv.write(Choice::settled(self.running))?;
        self.withdraw_notice()
    }

    fn propose(&self, cause: Cause, manifest: Manifest, served: Vec<Service>) -> Result<Outcome> {
        let trial = Trial { format: TRIAL_FORMAT, cause, version: manifest.version.clone(), served };
        writing::replace(&self.layout.kept(TRIAL), &serde_json::to_string(&trial)?, PUBLIC)?;
        self.withdraw_notice()?;
        let slot = self.running.other();
        self.grubenv.write(Choice { trial: Some(slot), ..Choice::settled(self.running) })?;
        Ok(Outcome::Try(slot, manifest))
    }

    /// For the console, and for the journal.
    fn announce(&self, line: &str) -> Result<()> {
        output::remark(line);
        writing::replace(&self.layout.kept(NOTICE), &(printable(line) + "\n"), PUBLIC)
    }

    fn withdraw_notice(&self) -> Result<()> {
        let path = self.layout.kept(NOTICE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result
                .and_then(|()| File::open(self.layout.kept(""))?.sync_all())
                .with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}
