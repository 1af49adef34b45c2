//! What the boot image's units run. These commands are hidden: they change with the image.

mod console;
mod follow;
mod layout;
mod media;
mod mirror;
mod network;
mod prepare;
pub mod slots;
mod standing;
mod system;
#[cfg(test)]
mod tests;
mod tuning;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;

use crate::config::{Management, Settings};
use layout::Layout;
use standing::Standing;
use system::Running;

#[derive(Subcommand)]
pub enum Appliance {
    /// For the image's build: validate a configuration that is meant for another machine
    Parse { file: PathBuf },
    /// Take a configuration that another computer has edited, and set up management
    Adopt,
    /// Copy the configuration to the FAT partition, and take up its [management]
    Mirror,
    /// Make the NICs, drives, memory and CPUs ready for the configuration
    Prepare,
    /// Show `top`, or why shunt does not serve
    Console {
        /// Where to find the machine's files
        #[arg(long, default_value = "/")]
        root: PathBuf,
    },
    /// Keep a slot that is on trial, or reboot into the other
    Judge,
}

pub fn run(command: &Appliance) -> Result<()> {
    let layout = || Layout::find(Path::new("/"));
    match command {
        Appliance::Parse { file } => crate::check::parse(file),
        Appliance::Adopt => follow::adopt(&layout()?, &Running),
        Appliance::Mirror => follow::mirror(&layout()?, &Running),
        Appliance::Prepare => prepare::run(&layout()?, &Running),
        Appliance::Console { root } => console::run(&Layout::find(root)?),
        Appliance::Judge => slots::judge(&layout()?),
    }
}

/// Refuses, on the appliance alone, the places that its next start would.
pub fn refuse_unfit_media(settings: &Settings) -> Result<()> {
    let Ok(layout) = Layout::find(Path::new("/")) else { return Ok(()) };
    media::refuse_unfit(&layout, &settings.target)?;
    media::refuse_fleeting(&layout, settings)
}

/// What is in force. None on any other machine.
pub fn management(root: &Path) -> Option<Management> {
    Some(Standing::read(&Layout::find(root).ok()?).management)
}
