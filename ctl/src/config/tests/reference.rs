//! Holds the manual to the parser and to the command line.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use clap::{Command, CommandFactory, Parser};
use toml_edit::{DocumentMut, Item, Table, Value};

use super::{MANUAL, read, schema};
use crate::Arguments;

/// Every table, with only what it must have.
const LEAST: &str = r#"[[port]]
name = "a"
transport = "xdp"
interface = "eth1"
address = "192.0.2.10/24"
[[referral]]
address = "192.0.2.9"
[[subsystem]]
nqn = "nqn.2026-12.a:db"
[[subsystem.host]]
nqn = "nqn.2026-12.a:host"
[[subsystem.namespace]]
backend = "nvme"
serial = "S1"
[[subsystem.ana]]
port = "a"
state = "inaccessible"
[management]
"#;

fn section(heading: &str) -> &'static str {
    let rest = MANUAL.split_once(&format!("\n### {heading}\n")).expect(heading).1;
    rest.split("\n#").next().unwrap()
}

fn section_of(schema: &schema::Schema) -> &'static str {
    section(&if schema.name.is_empty() { "At the top".into() } else { format!("`{}`", schema.header()) })
}

/// Each key, with the cell that gives its default.
fn rows(section: &str) -> Vec<(&str, &str)> {
    let cells =
        section.lines().filter(|line| line.starts_with("| `")).map(|line| Vec::from_iter(line.split('|')));
    cells
        .flat_map(|cells| cells[1].split('`').skip(1).step_by(2).map(move |key| (key, cells[2].trim())))
        .collect()
}

fn pages() -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let files = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let files =
        files.chain([root.join("README.md")]).filter(|file| file.extension().is_some_and(|own| own == "md"));
    files.map(|file| fs::read_to_string(file).unwrap()).collect()
}

#[test]
fn each_table_lists_exactly_its_keys() {
    for schema in schema::ALL {
        let listed: BTreeSet<_> = rows(section_of(schema)).into_iter().map(|row| row.0).collect();
        assert_eq!(listed.iter().find(|key| !schema.keys.contains(key)), None, "{}", schema.name);
        for key in schema.keys.iter().filter(|key| !listed.contains(*key)) {
            let is_table = MANUAL.contains(&format!("{key}]]`\n")) || MANUAL.contains(&format!("{key}]`\n"));
            assert!(is_table, "{}: {key}", schema.name);
        }
    }
}

#[test]
fn each_stated_default_and_requirement_is_true() {
    let (least, mut checked) = (read(LEAST).unwrap().target, 0);
    for schema in schema::ALL {
        for (key, default) in rows(section_of(schema)) {
            let mut document: DocumentMut = LEAST.parse().unwrap();
            let names = schema.name.split('.').filter(|name| !name.is_empty());
            let table =
                names.fold(document.as_table_mut(), |table: &mut Table, name| match &mut table[name] {
                    Item::Table(only) => only,
                    many => many.as_array_of_tables_mut().unwrap().get_mut(0).unwrap(),
                });
            if default == "required" {
                table.remove(key).expect(key);
                assert!(
                    read(document.to_string())
                        .unwrap_err()
                        .to_string()
                        .contains(&format!("{key}: is missing"))
                );
            } else if let Ok(value) = default.trim_matches('`').parse::<Value>() {
                table.insert(key, Item::Value(value));
                let mut stated = read(document.to_string()).unwrap().target;
                stated.subsystems[0].controller_ids.take_if(|ids| *ids == (1..=0xffef));
                assert_eq!(stated, least, "{key}");
                checked += 1;
            }
        }
    }
    assert!(checked >= 10, "{checked}");
}

#[test]
fn every_command_is_in_the_manual() {
    fn check(command: &Command, name: &str, pages: &str) {
        assert!(pages.contains(name), "`{name}` is in no page");
        command.get_subcommands().for_each(|own| check(own, &format!("{name} {}", own.get_name()), pages));
    }
    check(&Arguments::command(), "shunt", &pages().concat());
}

#[test]
fn the_guides_commands_are_understood() {
    let guides = [
        include_str!("../../../../docs/getting-started.md"),
        include_str!("../../../../docs/changes.md"),
        include_str!("../../../../docs/limits.md"),
        include_str!("../../../../docs/moving.md"),
        include_str!("../../../../docs/pmem.md"),
        include_str!("../../../../docs/security.md"),
        include_str!("../../../../docs/troubleshooting.md"),
    ];
    for line in guides.concat().replace("\\\n", "").lines().filter(|line| line.starts_with("    shunt ")) {
        let words = shlex::split(line.split(['>', '#', '|']).next().unwrap()).unwrap();
        assert!(Arguments::try_parse_from(words).is_ok(), "{line}");
    }
}
