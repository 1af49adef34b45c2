//! The shunt process under test.

use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::config::Config;
use crate::process::{Finished, Process, STEP_LIMIT, capture, wait_for};

/// Can be started and stopped any number of times, and keeps one log.
pub struct Target {
    binary: PathBuf,
    config_file: PathBuf,
    log_file: PathBuf,
    /// The network namespace to serve in, unless it is the caller's.
    namespace: Option<&'static str>,
    process: Option<Process>,
}

impl Target {
    pub fn new(binary: &Path, folder: &Path, namespace: Option<&'static str>) -> Self {
        let (config_file, log_file) = (folder.join("shunt.toml"), folder.join("shunt.log"));
        Self { binary: binary.into(), config_file, log_file, namespace, process: None }
    }

    /// Returns the file's path.
    pub fn configure(&self, config: &Config) -> Result<&Path> {
        fs::write(&self.config_file, &config.text)?;
        Ok(&self.config_file)
    }

    /// Returns once shunt is ready.
    pub fn serve(&mut self, config: &Config) -> Result<()> {
        self.configure(config)?;
        let log = OpenOptions::new().create(true).append(true).open(&self.log_file)?;
        let mut process = Process::spawn(self.in_namespace("serve").stdout(log.try_clone()?).stderr(log))?;
        wait_for("shunt to answer `stats`", STEP_LIMIT, || match process.exit_status()? {
            Some(status) => bail!("shunt ended as it started ({status})"),
            None => Ok(self.stats().ok()),
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// Runs `shunt serve` with a configuration that should make it end by itself.
    pub fn serve_until_exit(&self, config: &Config) -> Result<Finished> {
        self.configure(config)?;
        capture(&mut self.in_namespace("serve"))
    }

    /// The output of `shunt stats --json`.
    pub fn stats(&self) -> Result<Value> {
        serde_json::from_str(&self.command("stats --json")?).context("`shunt stats --json` printed no JSON")
    }

    /// Runs one of shunt's commands on the configuration, and returns what it prints.
    pub fn command(&self, words: &str) -> Result<String> {
        capture(self.bare_command(words).arg("-c").arg(&self.config_file))?.success()
    }

    /// A command that is not given the configuration.
    pub fn bare_command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(words.split_whitespace());
        command
    }

    /// The same, where it sees the target's NIC.
    pub fn command_beside(&self, words: &str) -> Result<String> {
        capture(&mut self.in_namespace(words))?.success()
    }

    /// Sends SIGTERM if shunt was started. It is an error unless shunt is running and then exits with 0.
    pub fn stop(&mut self) -> Result<()> {
        match self.end_with(Signal::SIGTERM)? {
            Some(status) if !status.success() => bail!("shunt ended badly on SIGTERM ({status})"),
            _ => Ok(()),
        }
    }

    pub fn kill(&mut self) -> Result<()> {
        self.end_with(Signal::SIGKILL).map(drop)
    }

    /// Starts the next shunt without waiting for the killed one to let go of its devices.
    pub fn kill_and_serve(&mut self, config: &Config) -> Result<()> {
        let mut killed = self.process.take().context("shunt is not running")?;
        killed.signal(Signal::SIGKILL)?;
        self.serve(config)?;
        killed.wait(STEP_LIMIT).map(drop)
    }

    /// Everything that `shunt serve` has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_file).unwrap_or_default()).into_owned()
    }

    fn end_with(&mut self, signal: Signal) -> Result<Option<ExitStatus>> {
        let Some(mut process) = self.process.take() else { return Ok(None) };
        let early_exit = process.exit_status()?;
        ensure!(early_exit.is_none(), "shunt ended by itself ({})", early_exit.unwrap_or_default());
        process.signal(signal)?;
        process.wait(STEP_LIMIT).map(Some)
    }

    fn in_namespace(&self, words: &str) -> Command {
        let mut command = Command::new(self.namespace.map_or(self.binary.as_path(), |_| Path::new("ip")));
        if let Some(namespace) = self.namespace {
            command.args(["netns", "exec", namespace]).arg(&self.binary);
        }
        command.args(words.split_whitespace()).arg("-c").arg(&self.config_file);
        command.env("RUST_BACKTRACE", "1");
        command
    }
}
