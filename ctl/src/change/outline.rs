//! The edits that add and remove whole subsystems and ports. Each returns a line on how things then stand.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use shunt_dataplane::config::{Config, Nqn, PortConfig};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use super::arguments::{NewPort, NewSubsystem};
use super::tables;
use crate::config::{Settings, find_port};

const DIFFERS: &str = "is there already, with other settings: remove it first, or edit the file";

pub fn add_subsystem(
    document: &mut DocumentMut,
    config: &Config,
    nqn: &Nqn,
    new: &NewSubsystem,
) -> Result<String> {
    if let Some(old) = config.subsystems.iter().find(|old| old.nqn == *nqn) {
        // What the command leaves unsaid may have been set since.
        let is_on = |name: &String| find_port(&config.ports, name).is_ok_and(|port| old.is_on(port));
        let is_same = (new.serial.is_none() || new.serial == old.serial)
            && new.allow_any_host == old.allow_any_host
            && new.ports.iter().all(is_on);
        ensure!(is_same, "{nqn} {DIFFERS}");
        return Ok(format!("{nqn} is there already"));
    }
    let entry = table([
        ("nqn", Some(value(nqn.as_str()))),
        ("serial", new.serial.as_ref().map(value)),
        ("allow_any_host", new.allow_any_host.then(|| value(true))),
        ("ports", (!new.ports.is_empty()).then(|| value(Array::from_iter(&new.ports)))),
    ]);
    tables::push(document.as_table_mut(), "subsystem", entry);
    Ok(format!("{nqn} is added"))
}

pub fn remove_subsystem(document: &mut DocumentMut, config: &Config, nqn: &Nqn) -> Result<String> {
    let Some(index) = config.subsystems.iter().position(|old| old.nqn == *nqn) else {
        return Ok(format!("{nqn} is not there"));
    };
    let nsids: Vec<_> = config.subsystems[index].namespaces.iter().map(|own| own.nsid.to_string()).collect();
    ensure!(nsids.is_empty(), "{nqn} still has namespaces: remove {} first", nsids.join(", "));
    tables::remove(document, None, "subsystem", index);
    Ok(format!("{nqn} is removed"))
}

pub fn add_port(document: &mut DocumentMut, file: &Path, config: &Config, new: &NewPort) -> Result<String> {
    let (name, number) = (&new.name, |number: u16| value(i64::from(number)));
    let entry = table([
        ("name", Some(value(name))),
        ("transport", Some(value(new.transport.to_ascii_lowercase()))),
        ("interface", new.interface.as_ref().map(value)),
        ("backup_interface", new.backup_interface.as_ref().map(value)),
        ("address", Some(value(&new.address))),
        ("gateway", new.gateway.as_ref().map(value)),
        ("vlan", new.vlan.map(number)),
        ("port", new.port.map(number)),
        ("discovery_port", new.discovery_port.map(number)),
        ("tls", new.tls.then(|| value(true))),
    ]);
    let Some(index) = config.ports.iter().position(|old| old.name.as_ref() == Some(name)) else {
        tables::push(document.as_table_mut(), "port", entry);
        return Ok(format!("port {name} is added"));
    };
    let mut trial = document.clone();
    let place = tables::nth(trial.as_table_mut(), "port", index);
    for (key, item) in entry {
        place.insert(&key, item);
    }
    ensure!(Settings::parse(file, &trial.to_string())?.target == *config, "port {name} {DIFFERS}");
    Ok(format!("port {name} is there already"))
}

pub fn remove_port(document: &mut DocumentMut, config: &Config, name: &str) -> Result<String> {
    let names = Vec::from_iter(config.ports.iter().map(PortConfig::label));
    // A port that has a name is not known by its address, and must not look as if it had been closed.
    if !names.iter().any(|own| own == name) {
        return Ok(format!("port {name} is not there: there are {}", names.join(", ")));
    }
    let index = find_port(&config.ports, name).map_err(|error| anyhow!(error))?;
    for subsystem in &config.subsystems {
        let names_it = subsystem.ports.iter().flatten().chain(subsystem.ana.iter().map(|ana| &ana.port));
        let is_free = names_it.copied().all(|port| port != index);
        ensure!(is_free, "{} names port {name}: `shunt port withdraw` it first", subsystem.nqn);
    }
    tables::remove(document, None, "port", index);
    Ok(format!("port {name} is removed"))
}

fn table<const N: usize>(keys: [(&str, Option<Item>); N]) -> Table {
    keys.into_iter().filter_map(|(key, item)| Some((key, item?))).collect()
}
