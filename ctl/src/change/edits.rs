//! What each command does to the file's text. An edit that is already there changes nothing.

use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use shunt_dataplane::config::{
    AnaState, BackendConfig, Config, Drive, NamespaceConfig, Nqn, SubsystemConfig,
};
use toml_edit::{Array, DocumentMut, Table, value};
use uuid::Uuid;

use super::arguments::{NewNamespace, Size};
use super::{slide, tables};
use crate::config::{MAX_NSID, Settings, find_port};

/// One subsystem of a valid file. Each edit returns a line that says how things then stand.
pub struct Editor<'a> {
    pub(super) file: &'a Path,
    config: &'a Config,
    index: usize,
    pub(super) subsystem: &'a SubsystemConfig,
    pub document: DocumentMut,
    /// The NSID of a namespace that has been added or has grown.
    pub touched: Option<u32>,
}

impl<'a> Editor<'a> {
    pub fn new(file: &'a Path, text: &str, config: &'a Config, nqn: &Nqn) -> Result<Self> {
        let index = config.subsystems.iter().position(|subsystem| subsystem.nqn == *nqn);
        let index = index.with_context(|| {
            format!("{} has no subsystem {nqn}: correct the name, or add a [[subsystem]]", file.display())
        })?;
        let document = text.parse().expect("the file has been validated");
        Ok(Self { file, config, index, subsystem: &config.subsystems[index], document, touched: None })
    }

    pub fn add_namespace(&mut self, new: &NewNamespace) -> Result<String> {
        let path = new.path.as_deref().map(path::absolute).transpose().context("--path is not usable")?;
        let is_meant = |old: &NamespaceConfig| match (new.nsid, &old.backend) {
            (Some(nsid), _) => old.nsid == nsid,
            _ if new.uuid.is_some() && old.uuid == new.uuid => true,
            (_, BackendConfig::File { path: old, .. } | BackendConfig::Pmem { path: old, .. }) => {
                path.as_ref() == Some(old)
            }
            (_, BackendConfig::Volume { name, .. }) if new.name.as_ref() != Some(name) => false,
            (_, backend) => match backend.drive() {
                Some(Drive::Pci(old)) => new.pci == Some(*old),
                Some(Drive::Serial(old)) => new.serial.as_ref() == Some(old),
                None => false,
            },
        };
        let Some(position) = self.subsystem.namespaces.iter().position(is_meant) else {
            let nsid = new.nsid.map_or_else(|| self.free_nsid(), Ok)?;
            // A volume has its own.
            let uuid = new.uuid.or_else(|| new.name.is_none().then(Uuid::new_v4));
            self.push("namespace", entry(new, path.as_deref(), nsid, uuid)?);
            self.touched = Some(nsid);
            let identity = uuid.map(|uuid| format!(", with the uuid {uuid}")).unwrap_or_default();
            return Ok(format!("{} is added{identity}", self.name(nsid)));
        };
        // It is the same if the file would mean the same with the new entry in its place.
        let (old, mut trial) = (&self.subsystem.namespaces[position], self.document.clone());
        let place = tables::nth(tables::subsystem(&mut trial, self.index), "namespace", position);
        // A limit is another command's business.
        let limits = ["max_iops", "max_bandwidth"].map(|key| Some((key, place.remove(key)?)));
        place.clear();
        for (key, item) in limits.into_iter().flatten() {
            place.insert(key, item);
        }
        for (key, item) in entry(new, path.as_deref(), old.nsid, new.uuid.or(old.uuid))? {
            place.insert(&key, item);
        }
        ensure!(
            Settings::parse(self.file, &trial.to_string())?.target == *self.config,
            "{} is there already, with other settings: remove it first, or edit it and run `shunt apply`",
            self.name(old.nsid)
        );
        Ok(format!("{} is there already", self.name(old.nsid)))
    }

    pub fn remove_namespace(&mut self, nsid: u32) -> String {
        let Some(position) = self.position_of(nsid) else {
            return format!("{} is not there", self.name(nsid));
        };
        // Those below would otherwise slide into other NSIDs, and a lookalike above would seem to have.
        let namespaces = &self.subsystem.namespaces;
        for (index, other) in namespaces.iter().enumerate() {
            let is_lookalike = index < position && slide::look_alike(other, &namespaces[position]);
            let entry = self.entry("namespace", index);
            if (index > position || is_lookalike) && !entry.contains_key("nsid") {
                tables::set(entry, "nsid", i64::from(other.nsid));
            }
        }
        tables::remove(&mut self.document, Some(self.index), "namespace", position);
        format!("{} is removed", self.name(nsid))
    }

    pub fn resize_namespace(&mut self, nsid: u32, size: &Size) -> Result<String> {
        let name = self.name(nsid);
        let position = self.position_of(nsid).with_context(|| format!("{name} is not there"))?;
        let backend = &self.subsystem.namespaces[position].backend;
        if let BackendConfig::Nvme { .. } = backend {
            bail!("{name} has the size that its drive gives it: `shunt apply` takes up a new one");
        }
        let old = backend.size();
        if let Some(old) = old.filter(|&old| old > size.bytes) {
            bail!("{name} holds {old} bytes, and shrinking it to {} would lose data", size.bytes);
        }
        if old != Some(size.bytes) {
            tables::set(self.entry("namespace", position), "size", &size.text);
            self.touched = Some(nsid);
        }
        Ok(format!("{name} holds {} bytes", size.bytes))
    }

    /// The entry keeps its other settings, and becomes a disk that no host has seen.
    pub fn replace_drive(&mut self, old: u32, drive: &Drive) -> Result<String> {
        let position = self.position_of(old).with_context(|| format!("{} is not there", self.name(old)))?;
        let (nsid, uuid) = (self.free_nsid()?, Uuid::new_v4());
        let (key, other_key, name) = match drive {
            Drive::Pci(address) => ("pci", "serial", address.to_string()),
            Drive::Serial(serial) => ("serial", "pci", serial.clone()),
        };
        let entry = self.entry("namespace", position);
        entry.remove(other_key);
        entry.remove("nguid");
        tables::set(entry, key, name.as_str());
        tables::set(entry, "nsid", i64::from(nsid));
        tables::set(entry, "uuid", uuid.to_string());
        self.touched = Some(nsid);
        Ok(format!("{} is gone, and drive {name} is namespace {nsid}, with the uuid {uuid}", self.name(old)))
    }

    pub fn allow_host(&mut self, host: &Nqn) -> String {
        if !self.subsystem.hosts.contains(host) {
            self.push("host", Table::from_iter([("nqn", host.as_str())]));
        }
        format!("{host} may connect to {}", self.subsystem.nqn)
    }

    pub fn revoke_host(&mut self, host: &Nqn) -> Result<String> {
        let nqn = &self.subsystem.nqn;
        ensure!(
            !self.subsystem.allow_any_host,
            "{nqn} admits every host: allow the others, remove `allow_any_host`, and run `shunt apply`"
        );
        // A mistyped name must not look like a host that has been shut out.
        let Some(position) = self.subsystem.hosts.iter().position(|allowed| allowed == host) else {
            return Ok(format!("{host} is not among the hosts of {nqn}"));
        };
        tables::remove(&mut self.document, Some(self.index), "host", position);
        Ok(format!("{host} is revoked from {nqn}"))
    }

    pub fn set_ana(&mut self, name: &str, group: u32, state: AnaState) -> Result<String> {
        let (subsystem, port) =
            (self.subsystem, find_port(&self.config.ports, name).map_err(|e| anyhow!(e))?);
        ensure!(subsystem.is_on(port), "{name} is not among the `ports` of {}", subsystem.nqn);
        match subsystem.ana.iter().position(|entry| (entry.group, entry.port) == (group, port)) {
            _ if subsystem.ana_state(group, port) == state => {}
            Some(position) => tables::set(self.entry("ana", position), "state", state.name()),
            None => {
                let mut entry = Table::from_iter([("group", i64::from(group))]);
                entry.extend([("port", name), ("state", state.name())]);
                self.push("ana", entry);
            }
        }
        Ok(format!("group {group} of {} is {} on {name}", subsystem.nqn, state.name()))
    }

    pub fn route(&mut self, name: &str, is_offered: bool) -> Result<String> {
        let (subsystem, ports) = (self.subsystem, &self.config.ports);
        let (nqn, port) = (&subsystem.nqn, find_port(ports, name).map_err(|e| anyhow!(e))?);
        if subsystem.is_on(port) != is_offered {
            let is_on = |&index: &usize| if index == port { is_offered } else { subsystem.is_on(index) };
            let names = Array::from_iter((0..ports.len()).filter(is_on).map(|index| ports[index].label()));
            ensure!(!names.is_empty(), "{name} is the last port of {nqn}: offer it on another first");
            tables::set(tables::subsystem(&mut self.document, self.index), "ports", names);
            for (position, _) in subsystem.ana.iter().enumerate().rev().filter(|(_, ana)| ana.port == port) {
                tables::remove(&mut self.document, Some(self.index), "ana", position);
            }
        }
        Ok(format!("{nqn} is {}served on {name}", if is_offered { "" } else { "not " }))
    }

    pub(super) fn name(&self, nsid: u32) -> String {
        format!("namespace {nsid} of {}", self.subsystem.nqn)
    }

    pub(super) fn position_of(&self, nsid: u32) -> Option<usize> {
        self.subsystem.namespaces.iter().position(|namespace| namespace.nsid == nsid)
    }

    /// One that was never used, as a host that has missed a removal would send its writes to the new disk.
    fn free_nsid(&self) -> Result<u32> {
        let nqn = &self.subsystem.nqn;
        let mut used = shunt_dataplane::known_nsids(self.config, nqn).map_err(|error| anyhow!("{error}"))?;
        used.extend(self.subsystem.namespaces.iter().map(|namespace| namespace.nsid));
        let highest = used.iter().copied().max().unwrap_or(0);
        let free = (highest + 1..=MAX_NSID).chain(1..highest).find(|nsid| !used.contains(nsid));
        free.with_context(|| format!("{nqn} has used all {MAX_NSID} NSIDs: name a vacant one with --nsid"))
    }

    pub(super) fn entry(&mut self, key: &str, index: usize) -> &mut dyn toml_edit::TableLike {
        tables::nth(tables::subsystem(&mut self.document, self.index), key, index)
    }

    fn push(&mut self, key: &str, entry: Table) {
        tables::push(tables::subsystem(&mut self.document, self.index), key, entry);
    }
}

fn entry(new: &NewNamespace, path: Option<&Path>, nsid: u32, uuid: Option<Uuid>) -> Result<Table> {
    let path = path.map(|path| path.to_str().context("--path is not UTF-8")).transpose()?;
    let hosts = Array::from_iter(new.hosts.iter().map(Nqn::as_str));
    let keys = [
        ("nsid", Some(value(i64::from(nsid)))),
        ("uuid", uuid.map(|uuid| value(uuid.to_string()))),
        ("nguid", new.nguid.map(|nguid| value(nguid.simple().to_string()))),
        ("backend", Some(value(new.backend.to_ascii_lowercase()))),
        ("pci", new.pci.map(|pci| value(pci.to_string()))),
        ("serial", new.serial.as_ref().map(value)),
        ("drive_nsid", new.drive_nsid.map(|nsid| value(i64::from(nsid)))),
        ("name", new.name.as_ref().map(value)),
        ("path", path.map(value)),
        ("size", new.size.as_ref().map(|size| value(&size.text))),
        ("block_size", new.block_size.as_ref().map(|size| value(size.bytes as i64))),
        ("read_only", new.read_only.then(|| value(true))),
        ("hosts", (!hosts.is_empty()).then(|| value(hosts))),
        ("ana_group", new.ana_group.map(|group| value(i64::from(group)))),
    ];
    Ok(keys.into_iter().filter_map(|(key, item)| Some((key, item?))).collect())
}
