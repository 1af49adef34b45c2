//! The parts of the stored formats that only the whole program makes.

use std::fs;

use serde_json::{Value, json};

use crate::support::{NQN, RAM, Site};

const FULL_BACKUP_1: &str = include_str!("../../src/setup/fixtures/backup-1-full.json");

fn read(site: &Site, name: &str) -> String {
    fs::read_to_string(site.path(name)).unwrap()
}

#[test]
fn a_backup_of_the_first_format_brings_back_keys_and_reservations() {
    let site = Site::new(RAM);
    fs::remove_file(site.path("shunt.toml")).unwrap();
    fs::write(site.path("old.json"), FULL_BACKUP_1).unwrap();
    site.run("restore old.json -c shunt.toml").success();
    let contents = &serde_json::from_str::<Value>(FULL_BACKUP_1).unwrap()["contents"];
    assert_eq!(contents["keys"]["host.key"], read(&site, "host.key"));
    assert_eq!(contents["state"]["reservations.json"], read(&site, "state/reservations.json"));
    site.run("backup new.json --with-keys -c shunt.toml").success();
    assert_eq!(read(&site, "new.json"), FULL_BACKUP_1);
}

/// A shunt that named the same data otherwise would take it for another disk, and refuse to start.
#[test]
fn the_state_names_data_as_the_first_format_does() {
    let others = ["\"null\"", "\"file\"\npath = \"it's é.img\"", "\"pmem\"\npath = \"pool\""];
    let others = others.map(|rest| format!("\n[[subsystem.namespace]]\nsize = \"16MiB\"\nbackend = {rest}"));
    let site = Site::new(&format!("{RAM}{}", others.concat()));
    let _target = site.serve();
    let state: Value = serde_json::from_str(&read(&site, "state/state.json")).unwrap();
    let names =
        ["1", "2", "3", "4"].map(|nsid| &state["state"]["subsystems"][NQN]["namespaces"][nsid]["data"]);
    let pool: Value = serde_json::from_str(&site.run("pmem info pool --json").success()).unwrap();
    let file = format!("{}/it\\'s \\xc3\\xa9.img", site.folder().canonicalize().unwrap().display());
    let pool = format!("pmem pool {}", pool["uuid"].as_str().unwrap());
    assert_eq!(json!(names), json!(["ram", "null", file, pool]));
}
