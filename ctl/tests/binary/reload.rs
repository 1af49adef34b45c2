//! Edits by hand, dry runs, and the commands for subsystems and ports.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::serve::load;
use crate::support::{NQN, Outcome, Process, RAM, Site, assert_has, eventually};

const MORE: &str = "[[subsystem.namespace]]\n";
const OTHER: &str = "nqn.2026-12.org.example:other";

pub fn change(site: &Site, words: &str) -> Outcome {
    site.run(&format!("{} -c shunt.toml", words.replace("NQN", NQN).replace("OTHER", OTHER)))
}

pub fn changes(site: &Site, words: &str) -> Value {
    serde_json::from_str::<Value>(&change(site, &format!("{words} --json")).success()).unwrap()["changes"]
        .take()
}

fn served(site: &Site, field: &str) -> Vec<Value> {
    site.stats()["namespaces"].as_array().unwrap().iter().map(|own| own[field].clone()).collect()
}

pub fn hang_up(target: &Process, expected: &str) {
    target.signal(Signal::SIGHUP);
    eventually(|| {
        let [_, log] = target.output();
        if log.contains(expected) { Ok(()) } else { Err(log) }
    });
}

#[test]
fn deleting_one_of_two_nameless_ram_entries_names_both_and_drops_neither() {
    let site = Site::new(&format!("{RAM}\n{MORE}{RAM}"));
    let target = site.serve();
    let uuids = served(&site, "uuid");
    site.configure(RAM);
    for words in ["apply", "apply --dry-run", "namespace remove NQN 1", "host allow NQN OTHER"] {
        change(&site, words).assert_refused(&["shunt.toml:13", "NSID 1 and NSID 2", "`nsid = 2`"]);
    }
    hang_up(&target, "NSID 1 and NSID 2");
    assert_eq!(served(&site, "uuid"), uuids);
    site.configure(&format!("{RAM}\nnsid = 2"));
    change(&site, "apply").success();
    assert_eq!(served(&site, "uuid"), uuids[1..]);
}

#[test]
fn the_command_removes_the_last_of_two_nameless_ram_entries() {
    let site = Site::new(&format!("{RAM}\n{MORE}{RAM}"));
    let _target = site.serve();
    let uuids = served(&site, "uuid");
    change(&site, "namespace remove NQN 2").success();
    assert_eq!(served(&site, "uuid"), uuids[..1]);
}

#[test]
fn a_dry_run_names_each_limit_and_what_needs_a_restart() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let host = format!("[[subsystem.host]]\nnqn = \"{OTHER}\"\nmax_bandwidth = \"2MB\"");
    site.configure(&format!("{RAM}\nmax_iops = 5\n{host}"));
    let expected = json!([
        format!("allow {OTHER} on {NQN}"),
        format!("limit {OTHER} on {NQN} to 2000000 bytes a second"),
        format!("limit namespace 1 of {NQN} to 5 IOPS"),
    ]);
    assert_eq!([changes(&site, "apply --dry-run"), changes(&site, "apply")], [expected.clone(), expected]);
    let lifted = changes(&site, "limit namespace NQN 1 --max-iops none --dry-run");
    assert_eq!(lifted, json!([format!("lift the limit of namespace 1 of {NQN}")]));
    site.edit("[[port]]", "poll = \"always\"\n[[port]]");
    change(&site, "apply --dry-run").assert_refused(&["`poll`", "restart"]);
}

#[test]
fn a_dry_run_lists_what_apply_then_does_and_touches_nothing() {
    let site = Site::new(&format!("{RAM}\n{MORE}{RAM}\nnsid = 5"));
    let _target = site.serve();
    let file = "backend = \"file\"\npath = \"disk.img\"\nsize = \"1MiB\"";
    site.configure(&format!("{}\nread_only = true\n{MORE}{file}", RAM.replace('8', "9")));
    let before = (site.files(), served(&site, "size_bytes"));
    let expected = json!([
        format!("remove namespace 5 of {NQN}: ram, whose data is lost"),
        format!("resize namespace 1 of {NQN} to 9437184 bytes"),
        format!("make namespace 1 of {NQN} read-only"),
        format!("add namespace 2 of {NQN}: {}", site.path("disk.img").display()),
    ]);
    assert_eq!(changes(&site, "apply --dry-run"), expected);
    assert_has(&change(&site, "host allow NQN OTHER --dry-run").success(), &["would allow", "dry run"]);
    change(&site, "namespace resize NQN 1 1000TiB --dry-run").assert_refused(&["would be refused"]);
    change(&site, "namespace add NQN --backend file --path none.img --dry-run").assert_refused(&["none.img"]);
    assert_eq!((site.files(), served(&site, "size_bytes")), before);
    assert_eq!(changes(&site, "apply"), expected);
    assert_eq!(changes(&site, "apply --dry-run"), json!([]));
}

#[test]
fn sighup_takes_up_a_good_file_and_outlives_a_bad_one() {
    let site = Site::new(RAM);
    let target = site.serve();
    let load = load(&site);
    site.edit("size", "sise");
    hang_up(&target, "shunt.toml:13: sise");
    site.edit("sise = \"8", "size = \"9");
    hang_up(&target, "SIGHUP: shunt matches its file");
    assert_eq!(served(&site, "size_bytes"), [9 << 20]);
    load.stop().unwrap();
}

#[test]
fn subsystems_come_and_go_and_move_between_ports_under_load() {
    let site = Site::new(RAM);
    let add = format!(
        "port add b --transport kernel --address 127.0.0.2 --port {0} --discovery-port {0}",
        site.port
    );
    let text = || fs::read_to_string(site.path("shunt.toml")).unwrap();
    let twice = |words: &str| {
        assert_ne!(changes(&site, words), json!([]), "{words}");
        let after = text();
        assert_eq!((changes(&site, words), text()), (json!([]), after), "{words}");
    };
    let original = text();
    twice(&add);
    twice("port remove b");
    assert_eq!(text(), original);
    twice(&add);

    let _target = site.serve();
    let load = load(&site);
    let offers = || site.run(&format!("discover 127.0.0.2:{}", site.port)).success().contains(OTHER);
    twice("subsystem add OTHER --allow-any-host");
    assert!(offers());
    twice("ana set OTHER --port b inaccessible");
    twice("port withdraw OTHER b");
    assert_ne!(site.run(&format!("identify 127.0.0.2:{} {OTHER}", site.port)).code, Some(0));
    twice("port offer OTHER b");
    site.run(&format!("identify 127.0.0.2:{} {OTHER}", site.port)).success();
    twice("subsystem remove OTHER");
    assert!(!offers());
    change(&site, "subsystem remove NQN").assert_refused(&["still has namespaces"]);
    twice("port remove b");
    load.stop().unwrap();
}

#[test]
fn clients_that_stall_or_hang_up_delay_neither_a_change_nor_the_stop() {
    let site = Site::new(RAM);
    let target = site.serve();
    let client = |request: &str| {
        let mut stream = UnixStream::connect(site.path("control.sock")).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    };
    let stats = "{\"version\":1,\"command\":\"stats\"}\n";
    drop(client(stats));
    let _stalled = [client(""), client("{\"version\":1,"), client(stats)];
    change(&site, "namespace resize NQN 1 9MiB").success();
    target.stop(Signal::SIGTERM).success();
}
