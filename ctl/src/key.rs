//! `shunt key`. Keys come and go in files, never on the command line, where every user can see them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Subcommand, ValueEnum};
use serde_json::json;
use shunt_dataplane::config::Config;
use shunt_dataplane::config::keys::{DhchapKey, Hash, HostKeys, KeyError, Secret, TlsKey};
use shunt_dataplane::key_file;

use crate::change::{self, Change, KeyChange};
use crate::config;
use crate::output;
use crate::setup::writing::{self, PRIVATE};

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key, in the form that nvme-cli takes
    New {
        #[arg(ignore_case = true)]
        kind: Kind,
        /// For dhchap, the transform [default: none]; for tls, the hash [default: sha256]
        #[arg(long, ignore_case = true)]
        hash: Option<HashName>,
        /// A new file, which only you can read [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Say what a key is, or what is wrong with it
    Check {
        /// The key's file [default: standard input]
        file: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Change(KeyChange),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// DH-HMAC-CHAP, for a host or a controller
    Dhchap,
    /// A pre-shared key for TLS
    Tls,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum HashName {
    Sha256,
    Sha384,
    Sha512,
}

pub enum Key {
    Dhchap(DhchapKey),
    Tls(TlsKey),
}

impl Key {
    /// With a warning if the file is not private.
    pub fn read(path: &Path) -> Result<(Self, Option<String>)> {
        ensure!(
            !config::is_secret(&path.to_string_lossy()),
            "name a key's file, not the key: other users can see a command line, and the shell keeps it"
        );
        let text = key_file::read(path).map_err(|fault| anyhow!(fault))?;
        Ok((Self::parse(&text).with_context(|| path.display().to_string())?, key_file::exposure(path)))
    }

    fn parse(text: &str) -> Result<Self> {
        match (text.parse(), text.parse()) {
            (Err(KeyError::NotDhchap), Err(KeyError::NotTls)) => {
                bail!("a key begins with {} or {}", DhchapKey::PREFIX, TlsKey::PREFIX)
            }
            (Err(KeyError::NotDhchap), tls) => Ok(Self::Tls(tls?)),
            (dhchap, _) => Ok(Self::Dhchap(dhchap?)),
        }
    }
}

pub fn run(command: KeyCommand) -> Result<()> {
    match command {
        KeyCommand::New { kind, hash, output } => new(kind, hash, output.as_deref()),
        KeyCommand::Check { file, json } => check(file.as_deref(), json),
        KeyCommand::Change(change) => change::run(&Change::Key(change)),
    }
}

fn new(kind: Kind, hash: Option<HashName>, file: Option<&Path>) -> Result<()> {
    let chosen = hash.map(|name| match name {
        HashName::Sha256 => Hash::Sha256,
        HashName::Sha384 => Hash::Sha384,
        HashName::Sha512 => Hash::Sha512,
    });
    let hash = chosen.unwrap_or(Hash::Sha256);
    let mut secret = Secret::zeroed(hash.size());
    getrandom::fill(&mut secret).map_err(|error| anyhow!("cannot get random numbers: {error}"))?;
    let mut line = match kind {
        Kind::Dhchap => DhchapKey { secret, transform: chosen }.reveal(),
        Kind::Tls if hash == Hash::Sha512 => bail!("TLS has no SHA-512: choose sha256 or sha384"),
        Kind::Tls => TlsKey { secret, hash }.reveal(),
    };
    // SPDK refuses a key file that ends in a newline.
    line.extend(file.is_none().then_some('\n'));
    match file {
        Some(file) => {
            writing::create(file, &line, PRIVATE)?;
            output::print([format!("wrote {}", file.display())])
        }
        // Not through `output`, which hides keys.
        None => io::stdout().write_all(line.as_bytes()).context("cannot write to standard output"),
    }
}

fn check(file: Option<&Path>, json: bool) -> Result<()> {
    let (key, warning) = match file.filter(|file| *file != Path::new("-")) {
        Some(file) => Key::read(file)?,
        None => {
            let text = key_file::read_from(io::stdin()).map_err(|fault| anyhow!("standard input {fault}"))?;
            (Key::parse(&text)?, None)
        }
    };
    let (kind, title, bytes, hash) = match &key {
        Key::Dhchap(key) => ("dhchap", "DH-HMAC-CHAP", key.secret.len(), key.transform),
        Key::Tls(key) => ("tls", "TLS", key.secret.len(), Some(key.hash)),
    };
    let hash = hash.map(|hash| hash.to_string());
    if json {
        let report = json!({"kind": kind, "bytes": bytes, "hash": hash, "warnings": warning.as_slice()});
        return output::print([report.to_string()]);
    }
    output::warn(warning);
    output::print([format!(
        "a valid {title} key of {bytes} bytes, with {}",
        hash.as_deref().unwrap_or("no transform")
    )])
}

/// A line for each subsystem that has keys, on what its hosts must show.
pub fn findings(config: &Config) -> impl Iterator<Item = String> {
    config.subsystems.iter().filter(|own| !own.host_keys.is_empty()).map(|own| {
        let count = |has: fn(&HostKeys) -> bool| own.host_keys.values().filter(|keys| has(keys)).count();
        format!(
            "{}: hosts with DH-HMAC-CHAP: {} ({} both ways), with TLS: {}, with no key: {}",
            own.nqn,
            count(|keys| !keys.dhchap.is_empty()),
            count(|keys| !keys.dhchap_ctrl.is_empty()),
            count(|keys| !keys.tls.is_empty()),
            if own.allow_any_host {
                "any".into()
            } else {
                (own.hosts.len() - own.host_keys.len()).to_string()
            },
        )
    })
}
