//! `shunt key`, and where keys must never show.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use shunt_dataplane::config::keys::{DhchapKey, TlsKey};

use crate::rotation::connect;
use crate::support::{NQN, Process, RAM, Site, assert_has, has_root};

pub const HOST: &str = "nqn.2026-12.org.example:keyed";

/// A private file, whose subsystem admits no host yet.
pub fn closed_site() -> Site {
    let site = Site::new(RAM);
    site.edit("allow_any_host = true\n", "");
    fs::set_permissions(site.path("shunt.toml"), PermissionsExt::from_mode(0o600)).unwrap();
    site
}

/// Returns its text.
pub fn make(site: &Site, kind: &str, name: &str) -> String {
    site.run(&format!("key new {kind} --output {name}")).success();
    fs::read_to_string(site.path(name)).unwrap().trim().into()
}

pub fn change(site: &Site, verb: &str, rest: &str) -> String {
    site.run(&format!("key {verb} {NQN} {HOST} {rest} -c shunt.toml")).success()
}

/// A piece from the middle, which no prefix or mark has.
fn piece(key: &str) -> &str {
    &key[24..44]
}

fn allow_inline(site: &Site, lines: &str) {
    site.edit(
        "[[subsystem.namespace]]",
        &format!("[[subsystem.host]]\nnqn = '{HOST}'\n{lines}\n[[subsystem.namespace]]"),
    );
}

#[test]
fn a_new_key_is_private_fresh_and_what_was_asked_for() {
    let site = Site::new(RAM);
    for (kind, start, bytes, hash) in [
        ("dhchap", "DHHC-1:00:", 32, None),
        ("dhchap --hash SHA512", "DHHC-1:03:", 64, Some("SHA-512")),
        ("tls", "NVMeTLSkey-1:01:", 32, Some("SHA-256")),
        ("tls --hash sha384", "NVMeTLSkey-1:02:", 48, Some("SHA-384")),
    ] {
        let (filed, printed) = (make(&site, kind, "k"), site.run(&format!("key new {kind}")).success());
        assert!(filed.starts_with(start) && printed.starts_with(start) && printed.trim() != filed);
        assert_eq!(site.path("k").metadata().unwrap().mode() & 0o777, 0o600);
        let report: Value = serde_json::from_str(&site.run("key check k --json").success()).unwrap();
        assert_eq!(
            report,
            json!({"kind": kind.split(' ').next(), "bytes": bytes, "hash": hash, "warnings": []})
        );
        site.run("key new tls -o k").assert_refused(&["k exists"]);
        fs::remove_file(site.path("k")).unwrap();
    }
    site.run("key new tls --hash sha512").assert_refused(&["no SHA-512"]);
    site.run("key check").assert_refused(&["standard input is empty"]);
    site.run("key check shunt.toml").assert_refused(&["one key on one line"]);

    make(&site, "tls", "k");
    fs::set_permissions(site.path("k"), PermissionsExt::from_mode(0o644)).unwrap();
    assert_has(&site.run("key check k").stderr, &["warning: other users can read k"]);
    let piped = site.command("key check").stdin(File::open(site.path("k")).unwrap()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&piped.stdout), "a valid TLS key of 32 bytes, with SHA-256\n");
}

#[test]
fn no_command_shows_a_key_even_one_that_is_typed_in_the_wrong_place() {
    let site = closed_site();
    let keys = ["a", "b", "c"].map(|name| make(&site, "dhchap", name));
    allow_inline(&site, &format!("dhchap_key = '{0}' # {0}\ndhchap_ctrl_key_file = 'b'", keys[0]));
    let mut serve = site.command("serve -c shunt.toml");
    serve.env("SHUNT_LOG", "trace");
    let target = Process::spawn(serve).once_ready(|| site.run("stats -c shunt.toml"));
    let mut said = String::new();
    let reports = [
        "check",
        "stats",
        "apply",
        &format!("host-setup {HOST}"),
        "backup saved",
        &format!("key add {NQN} {HOST} c"),
    ];
    for line in reports {
        for flag in ["", "--json"] {
            let outcome = site.run(&format!("{line} {flag} -c shunt.toml"));
            said += &outcome.stderr;
            said += &outcome.success();
        }
    }
    for line in [
        "KEY",
        "key check KEY",
        "key new KEY",
        "check -c KEY",
        "stats --KEY",
        "host allow KEY KEY",
        "restore KEY",
    ] {
        let outcome = site.run(&line.replace("KEY", &keys[0]));
        assert!(matches!(outcome.code, Some(1 | 2)), "{outcome:?}");
        said.extend([outcome.stdout, outcome.stderr]);
    }
    let stopped = target.stop(Signal::SIGTERM);
    said.extend([stopped.stdout, stopped.stderr]);
    said.extend(["saved", "state/state.json"].map(|name| fs::read_to_string(site.path(name)).unwrap()));
    assert_has(
        &said,
        &[
            "add a second `dhchap_key`",
            "--dhchap-ctrl-secret \"$(cat /etc/nvme/shunt-",
            "copy the `dhchap_ctrl_key` for",
            "DH-HMAC-CHAP: 1 (1 both",
        ],
    );
    assert!(keys.iter().all(|key| !said.contains(piece(key))), "{said}");
}

#[test]
fn a_backup_has_keys_only_if_asked_and_without_them_lets_no_host_in() {
    let old = closed_site();
    let (inline, filed) = (make(&old, "dhchap", "a"), make(&old, "dhchap", "keys/b"));
    allow_inline(&old, &format!("dhchap_key = '{inline}'\ndhchap_ctrl_key_file = 'keys/b'"));
    let warnings = |site: &Site, words: &str| {
        let outcome = site.run(&format!("{words} -c shunt.toml"));
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        outcome.stderr
    };
    let restore = |flag: &str| {
        let (said, new) = (warnings(&old, &format!("backup saved {flag}")), Site::new(RAM));
        old.run("restore saved -c shunt.toml").success();
        fs::copy(old.path("saved"), new.path("saved"))
            .and_then(|_| fs::remove_file(new.path("shunt.toml")))
            .unwrap();
        (said + &warnings(&new, "restore saved"), new)
    };
    let (said, bare) = restore("");
    assert_has(&said, &["keys are left out", "would not start yet", "put it back"]);
    bare.run("serve -c shunt.toml").assert_refused(&["dhchap_key: a backup has left this key out"]);

    let (_, whole) = restore("--with-keys");
    whole.run("check -c shunt.toml").success();
    assert_eq!(fs::read_to_string(whole.path("keys/b")).unwrap().trim(), filed);
    assert_eq!(whole.path("keys/b").metadata().unwrap().mode() & 0o777, 0o600);
    fs::write(whole.path("keys/b"), make(&whole, "dhchap", "c")).unwrap();
    whole.run("restore saved -c shunt.toml").assert_refused(&["keys/b is there, and differs"]);
}

#[test]
fn an_image_takes_only_key_files_that_it_can_keep_beside_the_configuration() {
    let site = closed_site();
    make(&site, "dhchap", "keys/a");
    change(&site, "add", "keys/a");
    assert_eq!(site.run("appliance parse shunt.toml").success(), "keys/a\n");
    site.edit("\"keys/a\"", &format!("{:?}", site.path("keys/a")));
    site.run("appliance parse shunt.toml").assert_refused(&["give it a relative name"]);
}

/// Whether each is in the target's heap, stacks or frames.
fn is_in_memory<const N: usize>(target: &Process, needles: [&[u8]; N]) -> [bool; N] {
    let (memory, mut found) = (File::open(format!("/proc/{}/mem", target.id())).unwrap(), [false; N]);
    for line in fs::read_to_string(format!("/proc/{}/maps", target.id()))
        .unwrap()
        .lines()
        .filter(|line| line.contains(" rw"))
    {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        // A thread's stack may just have gone.
        if memory.read_exact_at(&mut bytes, start).is_ok() {
            for (found, needle) in found.iter_mut().zip(needles) {
                *found |= memchr::memmem::find(&bytes, needle).is_some();
            }
        }
    }
    found
}

#[test]
fn a_revoked_key_is_gone_from_the_targets_memory() {
    if has_root() {
        ["dhchap", "tls"].into_iter().for_each(revoke_and_search);
    }
}

fn revoke_and_search(kind: &str) {
    let site = closed_site();
    let texts = ["a", "b", "c"].map(|name| make(&site, kind, name));
    let secrets = texts.each_ref().map(|text| match text.parse::<DhchapKey>() {
        Ok(key) => key.secret,
        Err(_) => text.parse::<TlsKey>().unwrap().secret,
    });
    site.edit("[[subsystem]]", &format!("tls = {}\n[[subsystem]]", kind == "tls"));
    allow_inline(&site, &format!("{kind}_key = '{}'", texts[0]));
    let target = site.serve();
    change(&site, "add", "b");
    let _hosts = [&texts[0], &texts[1]].map(|key| connect(&site, key).unwrap());
    change(&site, "replace", "c");
    // The allocator writes over the start of what is freed, so the ends tell more.
    let held = || is_in_memory(&target, secrets.each_ref().map(|secret| &secret[16..]));
    assert_eq!(held(), [false, false, true], "{kind}");
    assert_eq!(
        is_in_memory(&target, texts.each_ref().map(|text| piece(text).as_bytes())),
        [false; 3],
        "{kind}"
    );

    fs::remove_file(site.path("c")).unwrap();
    site.run(&format!("host revoke {NQN} {HOST} -c shunt.toml")).success();
    assert_eq!(held(), [false; 3], "{kind}");
}
