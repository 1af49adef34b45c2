//! `shunt import`. What cannot be carried is left out and listed, and nothing becomes more open than it was.

mod nvmet;
mod render;
mod spdk;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Result, anyhow, bail};
use nix::sys::stat::{major, minor};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Report;
use super::writing::{self, Entry, PRIVATE, PUBLIC};
use crate::config::{decode, is_secret, read_file};
use crate::sysfs::attribute;

/// A host's settings about keys, each with its value.
type Keys = Vec<(&'static str, String)>;

/// Where a port listens. It is shown as shunt calls that port.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    socket: SocketAddr,
    is_rdma: bool,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.is_rdma { "rdma:" } else { "" }, self.socket)
    }
}

/// The other target, in shunt's terms.
#[derive(Default)]
struct Found {
    ports: Vec<Place>,
    /// Those of them that take only TLS.
    tls_ports: Vec<Place>,
    subsystems: Vec<Subsystem>,
    referrals: Vec<Entry>,
    /// What is not carried, or needs a look.
    notes: Vec<String>,
}

#[derive(Default)]
struct Subsystem {
    nqn: String,
    serial: Option<String>,
    allow_any_host: bool,
    has_keys: bool,
    controller_ids: Option<[i64; 2]>,
    ports: Vec<Place>,
    /// Its hosts, namespaces and ANA states, each with a name for notes.
    parts: Vec<(String, Entry)>,
}

pub(super) fn run(source: &Path, file: &Path) -> Result<Report> {
    let (text, notes) = convert(source, &read_file(source)?, file)?;
    writing::create(file, &text, if is_secret(&text) { PRIVATE } else { PUBLIC })?;
    let lines = vec![format!("wrote {}: stop the other target, and then run `shunt check`", file.display())];
    Ok(Report { lines, warnings: notes, json: json!({"file": file.to_string_lossy()}) })
}

fn convert(source: &Path, bytes: &[u8], file: &Path) -> Result<(String, Vec<String>)> {
    let shown = source.display();
    let top: Value = serde_json::from_str(decode(bytes).trim_start_matches('\u{feff}'))
        .map_err(|error| anyhow!("{shown} is not JSON: {error}"))?;
    let has = |key| list(&top["subsystems"]).iter().any(|own| own.get(key).is_some());
    let found = match () {
        () if has("nqn") => nvmet::read(&top),
        () if has("subsystem") => spdk::read(&top),
        () => Found::default(),
    };
    if found.subsystems.is_empty() {
        bail!(
            "{shown} has no NVMe subsystem: give what `nvmetcli save` or SPDK's `rpc.py save_config` wrote"
        );
    }
    render::render(found, file)
}

impl Found {
    /// Both targets name a listener alike.
    fn port(&mut self, address: &Value, needs_tls: bool) -> Option<Place> {
        let socket = self.socket("the port", address)?;
        if !self.ports.contains(&socket) {
            self.ports.push(socket);
            self.tls_ports.extend(needs_tls.then_some(socket));
        } else if self.tls_ports.contains(&socket) != needs_tls {
            self.leave_out(&format!("a second use of the port {socket}"), "only one of the two needs TLS");
            return None;
        }
        Some(socket)
    }

    fn referral(&mut self, address: &Value, needs_tls: bool, nqn: Option<&str>) {
        if let Some(Place { socket, is_rdma }) = self.socket("the referral to", address) {
            let entry = Entry::new("referral")
                .optional("transport", is_rdma.then_some("rdma"))
                .key("address", socket.ip().to_string());
            let entry = entry.key("port", i64::from(socket.port())).optional("nqn", nqn);
            self.referrals.push(entry.optional("tls", needs_tls.then_some(true)));
        }
    }

    fn socket(&mut self, what: &str, address: &Value) -> Option<Place> {
        let [kind, host] = ["trtype", "traddr"].map(|key| text(&address[key]).unwrap_or("?"));
        let port = number(&address["trsvcid"]).and_then(|port| u16::try_from(port).ok());
        let is_rdma = kind.eq_ignore_ascii_case("rdma");
        let why = match host.parse::<IpAddr>().ok().zip(port) {
            _ if !is_rdma && !kind.eq_ignore_ascii_case("tcp") => format!("its transport is {kind}"),
            None => "it has no plain IP address and port".into(),
            Some(socket) => return Some(Place { socket: socket.into(), is_rdma }),
        };
        self.leave_out(&format!("{what} {host}:{}", port.unwrap_or(0)), &why);
        None
    }

    fn leave_out(&mut self, what: &str, why: &str) {
        self.note(format!("{what} is left out: {why}"));
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn model(&mut self, nqn: &str, model: &Value) {
        if let Some(model) = text(model) {
            self.note(format!(
                "the model {model:?} of {nqn} is not carried: links in /dev/disk/by-id that hold it change"
            ));
        }
    }

    /// The start of a namespace's entry.
    fn namespace(&mut self, name: &str, nsid: i64, uuid: &Value, nguid: &Value) -> Entry {
        // Zeros mean none. What is no UUID is passed on, to be refused by name.
        let [uuid, nguid] =
            [uuid, nguid].map(|id| text(id).filter(|id| !Uuid::try_parse(id).is_ok_and(|id| id.is_nil())));
        if uuid.is_none() {
            self.note(format!(
                "{name} has no saved UUID, so hosts will see a new disk unless you set `uuid`"
            ));
        }
        Entry::new("subsystem.namespace").key("nsid", nsid).optional("uuid", uuid).optional("nguid", nguid)
    }

    /// Hosts must keep their block size, or partition tables and filesystems stop making sense.
    fn file(&mut self, name: &str, entry: Entry, path: &str, block_size: Option<i64>) -> Entry {
        if block_size.is_none() {
            self.note(format!(
                "{name}: the block size of {path} is not known here: set `block_size` to what hosts saw"
            ));
        }
        if ["/dev/nvme", "/dev/sd", "/dev/vd"].iter().any(|prefix| path.starts_with(prefix)) {
            self.note(format!(
                "{name}: {path} may be another disk after a boot: use its name in /dev/disk/by-id"
            ));
        }
        if !path.starts_with('/') {
            self.note(format!("{name}: {path} is relative, and now starts at the configuration's folder"));
        }
        entry.key("backend", "file").key("path", path).optional("block_size", block_size)
    }
}

impl Subsystem {
    fn host(&mut self, nqn: &str, keys: Keys) {
        self.has_keys |= !keys.is_empty();
        let entry = Entry::new("subsystem.host").key("nqn", nqn);
        let entry = keys.into_iter().fold(entry, |entry, (name, value)| entry.key(name, value));
        self.parts.push((format!("host {nqn} of {}", self.nqn), entry));
    }
}

fn device_block_size(path: &str) -> Option<i64> {
    let device = fs::metadata(path).ok().filter(|found| found.file_type().is_block_device())?.rdev();
    let folder = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    // A partition has its disk's queue.
    ["queue", "../queue"]
        .iter()
        .find_map(|queue| attribute(format!("{folder}/{queue}/logical_block_size")).parse().ok())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().map(str::trim).filter(|text| !text.is_empty())
}

/// nvmetcli writes most numbers as text.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| text(value)?.parse().ok())
}

fn is_set(value: &Value) -> bool {
    value.as_bool().unwrap_or_else(|| number(value).is_some_and(|number| number != 0))
}
