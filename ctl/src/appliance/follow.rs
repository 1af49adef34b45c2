//! `adopt` and `mirror`: the machine follows its configuration file.

use std::fs::{self, File};

use anyhow::{Context, Result};

use super::layout::Layout;
use super::standing::Standing;
use super::system::System;
use super::{mirror, network};
use crate::output;
use crate::setup::writing::{self, PUBLIC};

/// What went wrong here, for the console to show.
pub const COMPLAINT: &str = "complaint";

/// At boot, before the services start that read what it writes.
pub fn adopt(layout: &Layout, system: &dyn System) -> Result<()> {
    let _turn = take_turn(layout)?;
    // An edit that could not be taken must not be overwritten.
    let copied = mirror::adopt(layout, system).and_then(|()| mirror::mirror(layout, system));
    let standing = Standing::read(layout);
    network::write(layout, &standing)?;
    report(layout, standing.remember(layout).and(copied))
}

/// Whenever the file has changed.
pub fn mirror(layout: &Layout, system: &dyn System) -> Result<()> {
    let _turn = take_turn(layout)?;
    loop {
        let before = fs::read(layout.config_file()).ok();
        let (copied, standing) = (mirror::mirror(layout, system), Standing::read(layout));
        let taken_up = network::write(layout, &standing).and_then(|changed| changed.take_up(system));
        report(layout, standing.remember(layout).and(taken_up).and(copied))?;
        // systemd does not watch the file while this runs.
        if fs::read(layout.config_file()).ok() == before {
            return Ok(());
        }
    }
}

/// A bad partition or service is no reason for the units that wait for this one not to start.
fn report(layout: &Layout, outcome: Result<Option<String>>) -> Result<()> {
    let complaint = outcome.unwrap_or_else(|error| Some(format!("{error:#}")));
    output::warn(complaint.as_ref());
    writing::replace(&layout.run(COMPLAINT), complaint.unwrap_or_default(), PUBLIC)
}

fn take_turn(layout: &Layout) -> Result<File> {
    let lock = File::create(layout.run("config.lock")).context("cannot lock the SHUNT partition")?;
    lock.lock()?;
    Ok(lock)
}
