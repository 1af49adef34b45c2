//! Reads the configuration file. Every error names the file, the line and the key.

mod ana;
pub mod defaults;
pub mod keys;
pub mod limit;
pub mod management;
mod namespace;
mod port;
mod referral;
mod schema;
mod size;
mod source;
mod subsystem;
mod table;
#[cfg(test)]
pub mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use shunt_dataplane::Place;
use shunt_dataplane::config::{Config, DEFAULT_DRIVE_GRACE, MAX_DRIVE_GRACE};

use crate::control::MAX_PATH_LEN;
use keys::{Fallback, FiledKeys, Keyring};
pub use management::Management;
pub use namespace::MAX_NSID;
pub use port::{find as find_port, is_address as is_port_address, parse_interface};
pub use shunt_dataplane::key_file::decode;
pub use size::parse as parse_size;
use source::{Result, Source, Spot};
pub use source::{check_length, is_secret, read_file, redact};
use table::{Claims, Field, Table};

/// The highest CPU that the kernel's default affinity mask holds.
const MAX_CPU: usize = 1023;

pub struct Settings {
    pub target: Config,
    pub control_socket: PathBuf,
    /// Where Prometheus may ask.
    pub metrics: Option<std::net::SocketAddr>,
    /// Only the appliance image acts on it.
    pub management: Option<Management>,
    /// About what is valid, but probably not meant.
    pub warnings: Vec<String>,
    /// What the file says, with plain line endings.
    pub text: String,
    pub keyring: Keyring,
    /// `None` without a file.
    spots: Option<Spots>,
}

/// Without the text, which may hold keys.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("target", &self.target)
            .field("warnings", &self.warnings)
            .finish_non_exhaustive()
    }
}

/// Where the file says what the data plane may find fault with.
struct Spots {
    cores: Spot,
    state_dir: Spot,
    control_socket: Spot,
    ports: Vec<Spot>,
    namespaces: Vec<Vec<Spot>>,
}

impl Settings {
    /// Without a file, the built-in target is served.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            let (target, control_socket) = (defaults::target(), defaults::control_socket());
            return Ok(Self {
                target,
                control_socket,
                metrics: None,
                management: None,
                warnings: Vec::new(),
                text: String::new(),
                keyring: Keyring::default(),
                spots: None,
            });
        };
        Self::read(&Source::read(file)?)
    }

    /// As if `file` held `text`.
    pub fn parse(file: &Path, text: &str) -> Result<Self> {
        Self::read(&Source::new(file, text.as_bytes()))
    }

    /// The same, with stand-ins for the keys that cannot be had. It is for looking at, and never for serving.
    pub fn outline(file: &Path, text: &str) -> Result<Self> {
        Self::read_with(&Source::new(file, text.as_bytes()), Keyring::with(Fallback::StandIn))
    }

    /// Like [`Self::parse`], but an entry whose key file has gone or is spoilt keeps the key that it had from it.
    pub fn parse_keeping(file: &Path, text: &str, earlier: FiledKeys) -> Result<Self> {
        Self::read_with(&Source::new(file, text.as_bytes()), Keyring::with(Fallback::Keep(earlier)))
    }

    /// For a copy that outlasts changes, and so would keep a revoked key in memory.
    pub fn forget_keys(&mut self) {
        (self.text, self.keyring) = Default::default();
        self.target.subsystems.iter_mut().for_each(|subsystem| subsystem.host_keys.clear());
    }

    pub fn is_built_in(&self) -> bool {
        self.spots.is_none()
    }

    /// The line of a namespace's entry, by its indices.
    pub fn spot_of(&self, subsystem: usize, namespace: usize) -> Option<String> {
        self.spots.as_ref()?.of(Place::Namespace { subsystem, namespace }).map(Spot::to_string)
    }

    /// Puts the file, line and key in front of an error of the data plane.
    pub fn locate(&self, error: &shunt_dataplane::Error) -> anyhow::Error {
        let spot = self.spots.as_ref().zip(error.place()).and_then(|(spots, place)| spots.of(place));
        spot.map_or_else(|| anyhow!("{error}"), |spot| spot.error(error).into())
    }

    /// The same for an error in opening the control socket.
    pub fn locate_socket_error(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.spots {
            Some(spots) => error.context(spots.control_socket.to_string()),
            None => error,
        }
    }

    fn read(source: &Source) -> Result<Self> {
        Self::read_with(source, Keyring::default())
    }

    fn read_with(source: &Source, mut keyring: Keyring) -> Result<Self> {
        let document = source.parse()?;
        let top = Table::top(source, document.as_table());
        top.refuse_unknown_keys()?;
        let cores = top.optional("cores", cores)?.unwrap_or_default();
        let state_dir = top.optional("state_dir", Field::path)?.or_else(defaults::state_dir);
        let state_dir =
            state_dir.ok_or_else(|| top.spot("state_dir").error("is needed, as this user has no home"))?;
        let control_socket = socket_of(&top)?;
        let metrics = top.optional("metrics", metrics)?;

        let mut warnings = Vec::new();
        let (ports, port_spots): (Vec<_>, _) =
            port::read_all(&top.tables(&schema::PORT)?)?.into_iter().unzip();
        if ports.is_empty() {
            return Err(top.spot("port").error("the file needs at least one [[port]]"));
        }
        let (subsystems, namespace_spots): (Vec<_>, _) =
            subsystem::read_all(&top.tables(&schema::SUBSYSTEM)?, &ports, &mut keyring, &mut warnings)?
                .into_iter()
                .unzip();
        warnings.extend(keyring.exposure());
        if subsystems.is_empty() {
            warnings.push(format!("{}: hosts will find nothing: add a [[subsystem]]", top.spot("subsystem")));
        }
        let referrals = referral::read_all(&top.tables(&schema::REFERRAL)?)?;

        let management = management::read(&top, &ports)?;

        // A key that was left out has no line to blame.
        let spot = |key| top.get(key).map_or_else(|| source.spot(None, Some(key)), |field| field.spot());
        let spots = Spots {
            cores: spot("cores"),
            state_dir: spot("state_dir"),
            control_socket: spot("control_socket"),
            ports: port_spots,
            namespaces: namespace_spots,
        };
        let poll = top.optional("poll", limit::poll)?.unwrap_or_default();
        let drive_grace = top.optional("drive_grace_seconds", drive_grace)?.unwrap_or(DEFAULT_DRIVE_GRACE);
        let target =
            Config { cores, state_dir: Some(state_dir), ports, subsystems, referrals, poll, drive_grace };
        Ok(Self {
            target,
            control_socket,
            metrics,
            management,
            warnings,
            text: document.raw().into(),
            keyring,
            spots: Some(spots),
        })
    }
}

impl Spots {
    fn of(&self, place: Place) -> Option<&Spot> {
        match place {
            Place::Cores => Some(&self.cores),
            Place::StateDir => Some(&self.state_dir),
            Place::Port(index) => self.ports.get(index),
            Place::Namespace { subsystem, namespace } => self.namespaces.get(subsystem)?.get(namespace),
        }
    }
}

pub fn read_text(file: &Path) -> Result<String> {
    Source::read(file).map(Source::into_text)
}

/// Reads only this key, so that a running target can be watched while its file is being edited.
pub fn control_socket(file: Option<&Path>) -> Result<PathBuf> {
    let Some(file) = file else { return Ok(defaults::control_socket()) };
    let source = Source::read(file)?;
    socket_of(&Table::top(&source, source.parse()?.as_table()))
}

fn socket_of(top: &Table) -> Result<PathBuf> {
    let path = top.optional("control_socket", Field::path)?.unwrap_or_else(defaults::control_socket);
    match path.as_os_str().len() {
        ..=MAX_PATH_LEN => Ok(path),
        length => Err(top
            .spot("control_socket")
            .error(format!("a socket's path has at most {MAX_PATH_LEN} bytes, and this has {length}"))),
    }
}

fn metrics(field: &Field) -> Result<std::net::SocketAddr> {
    field.parse("an address and a port, such as \"127.0.0.1:9420\" or \"[::]:9420\"", |text| {
        text.parse().ok().filter(|address: &std::net::SocketAddr| address.port() != 0)
    })
}

fn drive_grace(field: &Field) -> Result<std::time::Duration> {
    field.integer(0..=MAX_DRIVE_GRACE.as_secs()).map(std::time::Duration::from_secs)
}

fn cores(field: &Field) -> Result<Vec<usize>> {
    let (elements, mut cpus) = (field.list()?, Claims::default());
    if elements.is_empty() {
        return Err(field.error("name at least one CPU, or leave the key out"));
    }
    let mut read = |element: &Field| {
        let cpu = element.integer(0..=MAX_CPU)?;
        cpus.claim(cpu, format!("CPU {cpu}"), &element.spot()).map(|()| cpu)
    };
    elements.iter().map(&mut read).collect()
}
