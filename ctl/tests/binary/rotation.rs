//! Keys come and go on a running target, under its hosts.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::json;
use shunt_dataplane::host::{Error, Host, Link, Op, Options};

use crate::keys::{HOST, change, closed_site, make};
use crate::support::{NQN, Site, assert_has, eventually};

/// `key` is of either kind, or empty.
pub fn connect(site: &Site, key: &str) -> Result<Host, Error> {
    let mut options = Options::new(HOST.parse().unwrap(), [1; 16], NQN.parse().unwrap());
    (options.dhchap_key, options.tls_key) = (key.parse().ok(), key.parse().ok());
    (options.keep_alive_ms, options.reconnect_ms) = (0, 0);
    Host::connect(Link::kernel(), (Ipv4Addr::LOCALHOST, site.port).into(), &options)
}

fn can_write(host: &mut Host) -> bool {
    host.submit(0, Op::Write { lba: 0, fua: false }, vec![7; 4096], 0).is_ok()
        && host.wait(Duration::from_secs(60)).is_ok()
        && host.completion().expect("it has had a minute").result.is_ok()
}

fn rotate_and_revoke(site: &Site, kind: &str, counter: &str) {
    let [old, new, last] = ["old", "new", "last"].map(|name| make(site, kind, name));
    let target = site.serve();
    change(site, "add", "old");
    let mut first = connect(site, &old).unwrap();
    assert!(connect(site, &new).is_err());

    change(site, "add", "new");
    let mut second = connect(site, &new).unwrap();
    let controllers = &site.stats()["controllers"];
    let behind = controllers.as_array().unwrap().iter().filter(|it| it["on_older_key"] == json!(true));
    assert_eq!(Vec::from_iter(behind.map(|it| &it["id"])), [first.controller().id]);
    assert_has(&site.run("stats -c shunt.toml").success(), &["(on its older key)"]);
    assert_has(&change(site, "retire", &format!("{kind} --dry-run")), &["would revoke"]);
    assert!(can_write(&mut first) && can_write(&mut second));

    change(site, "retire", kind);
    assert!(!can_write(&mut first) && can_write(&mut second) && connect(site, &old).is_err());

    change(site, "replace", "last");
    assert!(!can_write(&mut second) && connect(site, &new).is_err());
    let mut third = connect(site, &last).unwrap();
    assert!(can_write(&mut third));

    // A key file that has been spoilt changes nothing, and one with another key revokes.
    std::fs::write(site.path("last"), &old[..40]).unwrap();
    site.run("apply -c shunt.toml").assert_refused(&["cut short"]);
    assert!(can_write(&mut third));
    std::fs::write(site.path("last"), &old).unwrap();
    assert_has(&site.run("apply -c shunt.toml").success(), &["replace a"]);
    assert!(!can_write(&mut third) && can_write(&mut connect(site, &old).unwrap()));
    eventually(|| {
        let count = site.stats()["totals"][counter].clone();
        (count == 3).then_some(()).ok_or_else(|| format!("{count} refusals: {:?}", target.output()))
    });
}

#[test]
fn a_lost_key_file_stops_no_revocation_and_its_host_keeps_its_key() {
    let site = closed_site();
    let [own, _, _, _] = ["own", "a", "b", "c"].map(|name| make(&site, "dhchap", name));
    let other = |verb: &str, rest: &str| site.run(&format!("{verb} {NQN} {HOST}-2 {rest} -c shunt.toml"));
    change(&site, "add", "own");
    for file in ["a", "b"] {
        other("key add", file).success();
    }
    let target = site.serve();
    let mut host = connect(&site, &own).unwrap();
    std::fs::remove_file(site.path("own")).unwrap();
    site.run("apply -c shunt.toml").assert_refused(&["own cannot be read"]);
    other("key replace", "b").assert_refused(&["own cannot be read"]);

    // Neither another entry nor a file that was never read gets the key.
    for (old, new) in [("\"own\"", "\"never\""), ("[\"a\", \"b\"]", "[\"a\", \"own\"]")] {
        site.edit(old, new);
        other("key retire", "dhchap").assert_refused(&["nothing was changed", "cannot be read"]);
        site.edit(new, old);
    }
    for (verb, rest, effect) in [
        ("key retire", "dhchap --dry-run", "would revoke a `dhchap_key`"),
        ("key retire", "dhchap", "revoke a `dhchap_key`"),
        ("key replace", "c", "replace a `dhchap_key`"),
        ("host revoke", "", "revoke nqn"),
    ] {
        let outcome = other(verb, rest);
        assert_has(&outcome.stderr, &["own cannot be read", "stays valid"]);
        let said = outcome.success();
        assert!(said.contains(effect) && !said.contains(&format!("{HOST} on")), "{said}");
        assert!(can_write(&mut host) && connect(&site, &own).is_ok() && connect(&site, "").is_err());
    }
    std::fs::write(site.path("own"), &own[..40]).unwrap();
    assert_has(&other("host revoke", "").stderr, &["cut short", "stays valid"]);
    assert!(can_write(&mut host));

    target.stop(nix::sys::signal::Signal::SIGTERM);
    let outcome = other("host revoke", "");
    assert_has(&outcome.stderr, &["cut short", "cannot start until"]);
    assert!(!outcome.success().contains("dhchap_key"));
    site.run("serve -c shunt.toml").assert_refused(&["cut short"]);
}

#[test]
fn a_dhchap_key_is_rotated_without_a_pause_and_revoked_at_once() {
    rotate_and_revoke(&closed_site(), "dhchap", "auth_failures");
}

#[test]
fn a_tls_key_is_rotated_without_a_pause_and_revoked_at_once() {
    let site = closed_site();
    site.edit("[[subsystem]]", "tls = true\n[[subsystem]]");
    rotate_and_revoke(&site, "tls", "tls_failures");
}

#[test]
fn a_first_key_ends_what_the_host_had_without_one() {
    let site = closed_site();
    let (key, _target) = (make(&site, "dhchap", "first"), site.serve());
    site.run(&format!("host allow {NQN} {HOST} -c shunt.toml")).success();
    let mut nameless = connect(&site, "").unwrap();
    change(&site, "add", "first");
    assert!(!can_write(&mut nameless) && connect(&site, "").is_err());
    assert!(can_write(&mut connect(&site, &key).unwrap()));
}
