//! The commands that bring a machine, or its hosts, to the point of serving.

mod backup;
pub mod drive;
mod host;
mod import;
pub mod init;
mod manual;
pub mod nics;
pub mod writing;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;

use crate::flags::Common;
use crate::output;

#[derive(Subcommand)]
pub enum Setup {
    /// Find the NICs and drives, and write a first configuration
    Init(init::Init),
    /// List NVMe drives, and move them between the kernel and shunt
    #[command(subcommand)]
    Drive(drive::DriveCommand),
    /// Print a script that makes a Linux host connect at boot, over every port
    HostSetup(host::HostSetup),
    /// Save the configuration and the state, but no data, in one file
    Backup {
        /// The file to write
        archive: PathBuf,
        /// Save the hosts' keys too, unencrypted
        #[arg(long)]
        with_keys: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Put back what `backup` saved, on a machine that has neither
    Restore {
        /// The file that `backup` wrote
        archive: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Write a configuration from nvmetcli's or SPDK's, with the same disks
    Import {
        /// What `nvmetcli save` or SPDK's `rpc.py save_config` wrote
        source: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Print a shell's completions
    #[command(display_order = 100)]
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(display_order = 100)]
    Man,
}

/// What a command has to say, to people and to programs.
#[derive(Default)]
struct Report {
    lines: Vec<String>,
    /// They go to standard error, or into the JSON.
    warnings: Vec<String>,
    json: Value,
}

impl Report {
    fn print(mut self, json: bool) -> Result<()> {
        if json {
            self.json["warnings"] = self.warnings.into();
            return output::print([self.json.to_string()]);
        }
        output::warn(self.warnings);
        output::print(self.lines)
    }
}

pub fn run(command: &Setup) -> Result<()> {
    let root = Path::new("/");
    match command {
        Setup::Init(init) => init.run(root)?.print(init.common.json),
        Setup::Drive(command) => command.run(root),
        Setup::HostSetup(setup) => setup.run()?.print(setup.common.json),
        Setup::Backup { archive, with_keys, common } => {
            backup::save(common.file.required()?, archive, *with_keys)?.print(common.json)
        }
        Setup::Restore { archive, common } => {
            backup::restore(archive, common.file.path())?.print(common.json)
        }
        Setup::Import { source, common } => import::run(source, common.file.path())?.print(common.json),
        Setup::Completions { shell } => manual::completions(*shell),
        Setup::Man => manual::page(),
    }
}
