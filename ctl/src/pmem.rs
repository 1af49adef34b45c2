//! `shunt pmem`

use std::path::{Path, PathBuf};

use anyhow::{Error, Result, ensure};
use clap::{Args, Subcommand};
use shunt_dataplane::pmem;

use crate::{output, text};

#[derive(Subcommand)]
pub enum PmemCommand {
    /// Describe a pool from its header and its logs
    Info(Pool),
    /// Read all of a pool that is not being served, and exit with 1 if it is damaged
    Check(Pool),
}

#[derive(Args)]
pub struct Pool {
    /// The file or device-DAX node
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(command: &PmemCommand) -> Result<()> {
    match command {
        PmemCommand::Info(pool) => info(&pool.path, pool.json),
        PmemCommand::Check(pool) => check(&pool.path, pool.json),
    }
}

fn info(path: &Path, json: bool) -> Result<()> {
    let info = pmem::info(path).map_err(Error::msg)?;
    if json {
        return output::print([serde_json::to_string(&info)?]);
    }
    let [size, taken, atomic] =
        [info.size_bytes, info.pool_bytes, info.atomic_write_bytes.into()].map(|it| text::bytes(it as f64));
    let used =
        info.transactions.map_or("in use by a target".into(), |count| format!("{count} transactions so far"));
    output::print([
        format!("Pool        {}, format {}", info.uuid, info.format),
        format!("Size        {size} ({} bytes), in {taken}", info.size_bytes),
        format!("Medium      {}", info.manner),
        format!("Atomic      writes of up to {atomic}"),
        format!("Header      {} of 2 copies sound", info.sound_headers),
        format!("Logs        {}, {used}", info.logs),
    ])
}

fn check(path: &Path, json: bool) -> Result<()> {
    let (report, name) = (pmem::check(path).map_err(Error::msg)?, path.display());
    let count = report.problem_count;
    if json {
        output::print([serde_json::to_string(&report)?])?;
    } else {
        output::warn(&report.warnings);
        let verdict = format!("{name} is sound, and has {} of data", text::bytes(report.data_bytes as f64));
        output::print(report.problems.iter().chain((count == 0).then_some(&verdict)))?;
    }
    ensure!(count == 0, "{name} is damaged, in {count} place{}", if count == 1 { "" } else { "s" });
    Ok(())
}
