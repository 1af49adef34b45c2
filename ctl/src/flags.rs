//! The flags that many commands share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use crate::config::defaults;

#[derive(Args)]
pub struct File {
    /// The configuration file [default: /etc/shunt/shunt.toml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub file: File,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl File {
    /// For a command that writes a new file.
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(defaults::FILE))
    }

    /// For one that needs it.
    pub fn required(&self) -> Result<&Path> {
        self.if_any().with_context(|| {
            format!("{} does not exist: `shunt init` writes it, or name another with -c", defaults::FILE)
        })
    }

    /// For one that can do without: the default file counts only if it exists.
    pub fn if_any(&self) -> Option<&Path> {
        self.config.as_deref().or(defaults::file())
    }
}

impl Common {
    pub fn new(file: &Path, json: bool) -> Self {
        Self { file: File { config: Some(file.into()) }, json }
    }
}
