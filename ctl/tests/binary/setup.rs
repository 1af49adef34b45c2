use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{NQN, RAM, Site, assert_has, run};

const BACKUP_1: &str = include_str!("../../src/setup/fixtures/backup-1.json");

fn read(site: &Site, name: &str) -> String {
    fs::read_to_string(site.path(name)).unwrap()
}

fn bare_site() -> Site {
    let site = Site::new(RAM);
    fs::remove_file(site.path("shunt.toml")).unwrap();
    site
}

#[test]
fn a_restored_machine_shows_the_same_disk() {
    let (old, new) = (Site::new(RAM), bare_site());
    let target = old.serve();
    let uuid = old.stats()["namespaces"][0]["uuid"].clone();
    for _ in 0..2 {
        old.run("backup saved.json -c shunt.toml").success();
    }
    assert_eq!(old.path("saved.json").metadata().unwrap().mode() & 0o777, 0o600);
    old.run("restore saved.json -c shunt.toml").assert_refused(&["a running shunt"]);
    old.run("backup shunt.toml -c shunt.toml").assert_refused(&["will not be overwritten"]);
    target.stop(Signal::SIGTERM).success();

    fs::copy(old.path("saved.json"), new.path("saved.json")).unwrap();
    for _ in 0..2 {
        new.run("restore saved.json -c shunt.toml").success();
    }
    let _target = new.serve();
    assert!(uuid.is_string() && new.stats()["namespaces"][0]["uuid"] == uuid);
}

#[test]
fn the_first_format_is_read_and_still_written() {
    let site = bare_site();
    fs::write(site.path("old.json"), format!("\u{feff}{}", BACKUP_1.replace('\n', "\r\n"))).unwrap();
    site.run("restore old.json -c shunt.toml").success();
    assert_has(&read(&site, "state/state.json"), &["19d87e60-f2ac-4b35-8e07-d4c3b6a15928"]);
    site.run("backup new.json -c shunt.toml").success();
    assert_eq!(read(&site, "new.json"), BACKUP_1);
}

#[test]
fn a_bad_backup_or_a_machine_in_use_is_left_alone() {
    let site = bare_site();
    for (text, cause) in [
        (BACKUP_1.replace("1MiB", "2MiB"), "checksum"),
        (BACKUP_1[..200].into(), "cut short"),
        (BACKUP_1.replace("\"shunt_backup\": 1", "\"shunt_backup\": 2"), "format version 2"),
        ("{}".into(), "no backup"),
    ] {
        fs::write(site.path("saved.json"), text).unwrap();
        site.run("restore saved.json -c shunt.toml").assert_refused(&[cause]);
        assert_eq!(site.files(), ["saved.json"]);
    }
    fs::write(site.path("saved.json"), BACKUP_1).unwrap();
    fs::create_dir(site.path("state"))
        .and_then(|()| fs::write(site.path("state/state.json"), "mine"))
        .unwrap();
    site.run("restore saved.json -c shunt.toml").assert_refused(&["state.json", "differs"]);
    assert!(read(&site, "state/state.json") == "mine" && !site.path("shunt.toml").exists());
}

#[test]
fn a_hosts_script_tries_every_port_and_fails_while_one_is_down() {
    let (site, host) = (Site::new(RAM), "nqn.2026-12.org.example:$(id)'x");
    site.run("port add b --transport kernel --address 0.0.0.0 --port 4421 -c shunt.toml").success();
    site.run(&format!("host-setup {host} -c shunt.toml")).assert_refused(&["--address"]);
    let script = site.run(&format!("host-setup {host} --address 127.0.0.2 -c shunt.toml")).success();
    let shell = |arguments: &[&str]| {
        let mut command = Command::new("/bin/sh");
        command.args(arguments).env("PATH", site.folder());
        run(command)
    };
    shell(&["-n", "-c", &script]).success();

    // Only the part that runs at boot, with a stand-in for nvme-cli.
    let nvme = "nvme() { echo \"$@\"; [ \"$7\" != 127.0.0.1 ]; }";
    let at_boot = script.split("<<'END'\n").nth(1).unwrap().split("\nEND\n").next().unwrap();
    let outcome = shell(&["-c", &format!("{nvme}\n{at_boot}")]);
    let line = |address: &str, port: u16| {
        format!(
            "connect -t tcp -n {NQN} -a {address} -s {port} --ctrl-loss-tmo=-1 --reconnect-delay=2 --hostnqn {host}\n"
        )
    };
    assert_eq!(
        (outcome.code, outcome.stdout),
        (Some(1), line("127.0.0.1", site.port) + &line("127.0.0.2", 4421))
    );

    site.edit("allow_any_host = true", "");
    site.run(&format!("host-setup {host} -c shunt.toml")).assert_refused(&["admits it"]);
}

#[test]
fn an_import_writes_a_new_file_and_never_over_one() {
    let site = Site::new(RAM);
    fs::write(site.path("spdk.json"), include_str!("../../src/setup/fixtures/spdk.json")).unwrap();
    let before = read(&site, "shunt.toml");
    site.run("import spdk.json -c shunt.toml").assert_refused(&["shunt.toml exists"]);
    assert_eq!(read(&site, "shunt.toml"), before);
    let outcome = site.run("import spdk.json -c new.toml");
    assert_has(&outcome.stderr, &["warning: ", "not carried"]);
    assert_has(&outcome.success(), &["wrote new.toml"]);
    assert_has(&read(&site, "new.toml"), &["drive_nsid = 2"]);
}

#[test]
fn without_the_default_file_each_command_says_how_to_get_one() {
    if std::path::Path::new("/etc/shunt/shunt.toml").exists() {
        return;
    }
    let site = Site::new(RAM);
    for words in ["check", "apply", "backup saved.json", &format!("host-setup {NQN}"), "drive attach"] {
        site.run(words).assert_refused(&["does not exist", "`shunt init`", "-c"]);
    }
}

#[test]
fn json_is_all_that_a_command_prints() {
    let site = Site::new(RAM);
    for (words, field) in [
        ("check", "findings"),
        ("apply", "changes"),
        ("backup saved.json", "files"),
        (&format!("host-setup {NQN}"), "paths"),
        ("host-setup nqn.2026-12.org.example:unlisted", "warnings"),
    ] {
        let outcome = site.run(&format!("{words} --json -c shunt.toml"));
        assert_eq!(outcome.stderr, "");
        assert!(serde_json::from_str::<Value>(&outcome.success()).unwrap()[field].is_array(), "{words}");
    }
}

#[test]
fn completions_and_the_man_page_know_the_commands() {
    let site = Site::new(RAM);
    for shell in ["bash", "zsh", "fish"] {
        let script = site.run(&format!("completions {shell}")).success();
        assert_has(&script, &["host-setup", "dry-run"]);
        assert!(!script.contains("judge"), "{shell} offers the image's own commands");
    }
    assert_has(&site.run("man").success(), &[".TH shunt 8", ".SS \"shunt drive attach\"", "\\-\\-dry\\-run"]);
}
