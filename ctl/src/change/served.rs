//! The running target's end of a change.

use std::path::{self, Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use shunt_dataplane::Changer;
use shunt_dataplane::config::Config;

use super::slide::{self, Nameless};
use super::{Locked, difference};
use crate::appliance;
use crate::config::{self, Management, Settings};

const NO_FILE: &str = "the running shunt has no file: restart it with this one";
const MANAGEMENT_CHANGE: &str = "change [management], which the appliance image takes up when the file is saved, and other machines ignore";

#[derive(Serialize, Deserialize)]
pub struct Applied {
    #[serde(default)]
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

pub struct Served {
    changer: Changer,
    /// As it was named at the start, since relative paths begin at its folder. None for the built-in target.
    file: Option<PathBuf>,
    control_socket: PathBuf,
    metrics: Option<std::net::SocketAddr>,
    /// What is in force.
    current: Mutex<(Config, Nameless, Option<Management>)>,
}

impl Served {
    pub fn new(changer: Changer, file: Option<&Path>, settings: &Settings) -> Self {
        let file = file.map(|file| path::absolute(file).unwrap_or_else(|_| file.into()));
        let nameless = Nameless::of(&settings.text, &settings.target);
        let current = Mutex::new((settings.target.clone(), nameless, settings.management.clone()));
        Self {
            changer,
            file,
            control_socket: settings.control_socket.clone(),
            metrics: settings.metrics,
            current,
        }
    }

    /// Changes to `text`, which is what `file` holds or is about to.
    pub fn apply(&self, file: &Path, text: &str) -> Result<Applied, String> {
        self.change(file, text, false)
    }

    /// What [`Self::apply`] would do.
    pub fn plan(&self, file: &Path, text: &str) -> Result<Applied, String> {
        self.change(file, text, true)
    }

    pub fn accept_loss(&self, serial: &str) -> Result<bool, String> {
        self.changer.accept_loss(serial).map_err(|error| error.to_string())
    }

    /// Calls `look` with what is in force, unless a change is under way.
    pub fn inspect<T>(&self, look: impl FnOnce(&Config) -> T) -> Option<T> {
        self.current.try_lock().ok().map(|current| look(&current.0))
    }

    /// Changes to what the file holds now.
    pub fn reload(&self, lock_patience: Duration) -> anyhow::Result<()> {
        let file = self.file.as_ref().context("shunt was started without a file")?;
        let _locked = Locked::take(file, lock_patience)?;
        self.apply(file, &config::read_text(file)?).map(drop).map_err(|error| anyhow!(error))
    }

    fn change(&self, file: &Path, text: &str, is_dry: bool) -> Result<Applied, String> {
        let own = self.file.as_ref().ok_or(NO_FILE)?;
        // Files that name no socket share the default one, and a draft must not replace what is being served.
        if !matches!((own.canonicalize(), file.canonicalize()), (Ok(own), Ok(named)) if own == named) {
            return Err(format!("the running shunt serves {}, not {}", own.display(), file.display()));
        }
        let settings = Settings::parse(own, text).map_err(|error| error.to_string())?;
        if settings.control_socket.canonicalize().ok() != self.control_socket.canonicalize().ok() {
            return Err("`control_socket` cannot change while shunt runs: restart it".into());
        }
        if settings.metrics != self.metrics {
            return Err("`metrics` cannot change while shunt runs: restart it".into());
        }
        appliance::refuse_unfit_media(&settings.target).map_err(|error| error.to_string())?;
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let nameless = Nameless::of(&settings.text, &settings.target);
        slide::refuse(&current.0, &current.1, &settings, &nameless)?;
        let mut changes = difference::between(&current.0, &settings.target);
        changes.extend((settings.management != current.2).then(|| MANAGEMENT_CHANGE.into()));
        let locate = |error| settings.locate(&error).to_string();
        if is_dry {
            self.changer.rehearse(&settings.target).map_err(locate)?;
            return Ok(Applied { changes, warnings: Vec::new() });
        }
        let warnings = self.changer.apply(&settings.target).map_err(locate)?;
        changes.iter().for_each(|change| tracing::info!("applied: {change}"));
        *current = (settings.target, nameless, settings.management);
        Ok(Applied { changes, warnings })
    }
}
