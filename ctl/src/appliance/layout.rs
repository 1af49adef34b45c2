//! Where things are on the appliance, under a root that tests replace.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::config::defaults;
use crate::sysfs::attribute;

/// Early boot makes this, on the appliance alone.
const RUN: &str = "run/shunt-appliance";
const BOOKS: &str = "data/appliance";

#[derive(Clone)]
pub struct Layout {
    pub root: PathBuf,
}

impl Layout {
    pub fn find(root: &Path) -> Result<Self> {
        ensure!(root.join(RUN).is_dir(), "this machine was not booted from shunt's appliance image");
        Ok(Self { root: root.into() })
    }

    /// Lasts until the next boot. `disk`, `boot`, `config`, `a`, `b` and `data` link to the booted disk's devices.
    pub fn run(&self, name: &str) -> PathBuf {
        self.root.join(RUN).join(name)
    }

    /// Lasts over boots and upgrades.
    pub fn kept(&self, name: &str) -> PathBuf {
        self.root.join(BOOKS).join(name)
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.join(defaults::FILE.trim_start_matches('/'))
    }

    /// `a` or `b`.
    pub fn booted_slot(&self) -> String {
        attribute(self.run("slot"))
    }
}
