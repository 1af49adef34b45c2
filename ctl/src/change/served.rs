//! The running target's end of a change.

use std::path::{self, Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use shunt_dataplane::Changer;
use shunt_dataplane::config::{Config, Drive};
use shunt_dataplane::volumes::{Listing, Order};

use super::slide::{self, Nameless};
use super::{Locked, difference};
use crate::appliance;
use crate::config::keys::FiledKeys;
use crate::config::{self, Management, Settings};
use crate::control::Proposal;

const NO_FILE: &str = "the running shunt has no file: restart it with this one";
const KEPT: &str = "the key that it had stays valid, and shunt cannot start again until this is mended";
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
    current: Mutex<InForce>,
}

struct InForce {
    target: Config,
    nameless: Nameless,
    management: Option<Management>,
    filed_keys: FiledKeys,
}

impl Served {
    pub fn new(changer: Changer, file: Option<&Path>, settings: &Settings) -> Self {
        let file = file.map(|file| path::absolute(file).unwrap_or_else(|_| file.into()));
        let current = Mutex::new(InForce {
            target: settings.target.clone(),
            nameless: Nameless::of(&settings.text, &settings.target),
            management: settings.management.clone(),
            filed_keys: settings.keyring.filed.clone(),
        });
        Self {
            changer,
            file,
            control_socket: settings.control_socket.clone(),
            metrics: settings.metrics,
            current,
        }
    }

    pub fn apply(&self, proposal: &Proposal) -> Result<Applied, String> {
        self.change(proposal, false)
    }

    /// What [`Self::apply`] would do.
    pub fn plan(&self, proposal: &Proposal) -> Result<Applied, String> {
        self.change(proposal, true)
    }

    pub fn accept_loss(&self, serial: &str) -> Result<bool, String> {
        self.changer.accept_loss(serial).map_err(|error| error.to_string())
    }

    pub fn volumes(&self, drive: &str, order: &Order) -> Result<Listing, String> {
        self.changer.volumes(&Drive::named(drive), order).map_err(|error| error.to_string())
    }

    /// Calls `look` with what is in force, unless a change is under way.
    pub fn inspect<T>(&self, look: impl FnOnce(&Config) -> T) -> Option<T> {
        self.current.try_lock().ok().map(|current| look(&current.target))
    }

    /// Changes to what the file holds now.
    pub fn reload(&self, lock_patience: Duration) -> anyhow::Result<()> {
        let file = self.file.as_ref().context("shunt was started without a file")?;
        let _locked = Locked::take(file, lock_patience)?;
        let proposal = Proposal { file: file.clone(), text: config::read_text(file)?, keep_keys: false };
        self.apply(&proposal).map(drop).map_err(|error| anyhow!(error))
    }

    fn change(&self, Proposal { file, text, keep_keys }: &Proposal, is_dry: bool) -> Result<Applied, String> {
        let own = self.file.as_ref().ok_or(NO_FILE)?;
        // Files that name no socket share the default one, and a draft must not replace what is being served.
        if !matches!((own.canonicalize(), file.canonicalize()), (Ok(own), Ok(named)) if own == named) {
            return Err(format!("the running shunt serves {}, not {}", own.display(), file.display()));
        }
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = if *keep_keys { current.filed_keys.clone() } else { FiledKeys::default() };
        let settings = Settings::parse_keeping(own, text, earlier).map_err(|error| error.to_string())?;
        if settings.control_socket.canonicalize().ok() != self.control_socket.canonicalize().ok() {
            return Err("`control_socket` cannot change while shunt runs: restart it".into());
        }
        if settings.metrics != self.metrics {
            return Err("`metrics` cannot change while shunt runs: restart it".into());
        }
        appliance::refuse_unfit_media(&settings).map_err(|error| error.to_string())?;
        let nameless = Nameless::of(&settings.text, &settings.target);
        slide::refuse(&current.target, &current.nameless, &settings, &nameless)?;
        let mut changes = difference::between(&current.target, &settings.target);
        changes.extend((settings.management != current.management).then(|| MANAGEMENT_CHANGE.into()));
        let mut warnings =
            Vec::from_iter(settings.keyring.faults.iter().map(|fault| format!("{fault}; {KEPT}")));
        let locate = |error| settings.locate(&error).to_string();
        if is_dry {
            warnings.extend(self.changer.rehearse(&settings.target).map_err(locate)?);
            return Ok(Applied { changes, warnings });
        }
        warnings.extend(self.changer.apply(&settings.target).map_err(locate)?);
        changes.iter().for_each(|change| tracing::info!("applied: {change}"));
        let Settings { target, management, keyring, .. } = settings;
        *current = InForce { target, nameless, management, filed_keys: keyring.filed };
        Ok(Applied { changes, warnings })
    }
}
