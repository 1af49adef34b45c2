use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::serve::load;
use crate::support::{
    NQN, Outcome, Process, RAM, SHUNT, Site, assert_has, can_run, eventually, has_root, run,
};

const FILE: &str = "backend = \"file\"\npath = \"disk.img\"\nsize = \"8MiB\"";
const MIB: u64 = 1 << 20;
const TESTER: &str = "nqn.2026-12.org.example:tester";

fn line(words: &str) -> String {
    format!("{} -c shunt.toml", words.replace("NQN", NQN))
}

fn change(site: &Site, words: &str) -> Outcome {
    site.run(&line(words))
}

fn text(site: &Site) -> String {
    fs::read_to_string(site.path("shunt.toml")).unwrap()
}

/// Each one's NSID, size and UUID.
fn namespaces(site: &Site) -> Vec<(u64, u64, String)> {
    let describe = |own: &serde_json::Value| {
        (own["nsid"].as_u64().unwrap(), own["size_bytes"].as_u64().unwrap(), own["uuid"].to_string())
    };
    site.stats()["namespaces"].as_array().unwrap().iter().map(describe).collect()
}

fn sizes(site: &Site) -> Vec<(u64, u64)> {
    namespaces(site).into_iter().map(|(nsid, size, _)| (nsid, size / MIB)).collect()
}

#[track_caller]
fn assert_the_file_agrees(site: &Site, target: Process) {
    let served = namespaces(site);
    target.stop(Signal::SIGTERM).success();
    let _target = site.serve();
    assert_eq!(namespaces(site), served);
}

#[test]
fn each_command_works_under_load_and_a_second_time_changes_nothing() {
    let more = "[[subsystem.namespace]]\n";
    let site = Site::new(&format!("{RAM}\n{more}{RAM}\n{more}backend = \"null\" # last\nsize = \"1MiB\""));
    let target = site.serve();
    let load = load(&site);
    for words in [
        "namespace add NQN --backend file --path disk.img --size 2MiB --ana-group 2",
        "namespace resize NQN 4 3MiB",
        "namespace resize NQN 1 16MiB",
        "namespace remove NQN 2",
        "host allow NQN nqn.2026-12.org.example:other",
        "limit namespace NQN 1 --max-iops 2000",
        "limit host NQN nqn.2026-12.org.example:other --max-bandwidth 10MiB",
        &format!("ana set NQN --port 127.0.0.1:{} --group 2 inaccessible", site.port),
    ] {
        let before = text(&site);
        assert_has(&change(&site, words).success(), &["the running shunt matches"]);
        let after = text(&site);
        change(&site, words).success();
        assert!(after != before && after == text(&site) && after.contains("# last"), "{words}: {after}");
    }
    assert_eq!(sizes(&site), [(1, 16), (3, 1), (4, 3)]);
    load.stop().unwrap();
    assert_the_file_agrees(&site, target);
}

#[test]
fn a_revoked_host_loses_its_controller() {
    let site = Site::new(RAM);
    site.edit("allow_any_host = true", "");
    let _target = site.serve();
    change(&site, &format!("host allow NQN {TESTER}")).success();
    let load = load(&site);
    assert!(!load.failed());
    change(&site, &format!("host revoke NQN {TESTER}")).success();
    assert_eq!(site.stats()["controllers"], serde_json::json!([]));
    eventually(|| load.failed().then_some(()).ok_or("the host goes on".into()));
    assert!(!text(&site).contains(TESTER));
}

#[test]
fn commands_at_once_all_take_effect_even_while_the_target_starts() {
    let site = Site::new(RAM);
    let add = |_| Process::spawn(site.command(&line("namespace add NQN --backend null --size 1MiB")));
    let mut commands: Vec<_> = (0..6).map(add).collect();
    let target = Process::spawn(site.command("serve -c shunt.toml"));
    commands.extend((0..6).map(add));
    let target = target.once_ready(|| change(&site, "stats"));
    commands.extend((0..6).map(add));
    commands.into_iter().for_each(|command| drop(command.wait().success()));
    assert_eq!(Vec::from_iter(sizes(&site).iter().map(|own| own.0)), Vec::from_iter(1..=19));
    assert_the_file_agrees(&site, target);
}

#[test]
fn a_refusal_leaves_the_file_and_the_target_alone() {
    let site = Site::new(RAM);
    for is_running in [false, true] {
        let _target = is_running.then(|| site.serve());
        let before = (text(&site), site.files());
        for (words, cause) in [
            ("namespace add NQN --backend file --path none/disk.img --size 1M", "make its folder"),
            ("namespace add NQN --backend ram --size 1000TiB", "lower `size`"),
            ("namespace resize NQN 1 1000TiB", "lower `size`"),
            ("namespace resize NQN 1 1MiB", "would lose data"),
        ] {
            change(&site, words).assert_refused(&[cause]);
            assert_eq!((text(&site), site.files()), before);
        }
        assert!(!is_running || sizes(&site) == [(1, 8)]);
    }
}

#[test]
fn apply_takes_up_an_edit_but_no_foreign_address_and_no_other_file() {
    let site = Site::new(RAM);
    let _target = site.serve();
    site.edit("8MiB", "9MiB");
    fs::copy(site.path("shunt.toml"), site.path("draft.toml")).unwrap();
    site.run("apply -c draft.toml").assert_refused(&["serves", "shunt.toml, not", "draft.toml"]);
    site.edit("127.0.0.1", "192.0.2.77");
    change(&site, "apply").assert_refused(&["shunt.toml:5: address: 192.0.2.77 is not an address"]);
    assert_eq!(sizes(&site), [(1, 8)]);
    site.edit("192.0.2.77", "127.0.0.1");
    change(&site, "apply").success();
    assert_eq!(sizes(&site), [(1, 9)]);
}

#[test]
fn a_removed_file_is_let_go_and_one_that_grew_is_noticed() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let disk = fs::File::create(site.path("disk.img")).unwrap();
    disk.set_len(MIB).unwrap();
    change(&site, "namespace add NQN --backend file --path disk.img").success();
    disk.set_len(2 * MIB).unwrap();
    change(&site, "apply").success();
    assert!(sizes(&site) == [(1, 8), (2, 2)] && disk.try_lock().is_err());
    change(&site, "namespace remove NQN 2").success();
    disk.try_lock().unwrap();
}

#[test]
fn without_a_target_the_change_waits_in_the_file() {
    let site = Site::new(FILE);
    site.serve().stop(Signal::SIGTERM).success();
    for words in ["namespace resize NQN 1 9MiB", "namespace add NQN --backend ram --size 1MiB", "apply"] {
        assert_has(&change(&site, words).success(), &["no shunt is running", "next start"]);
    }
    let _target = site.serve();
    assert_eq!(sizes(&site), [(1, 9), (2, 1)]);
}

#[test]
fn without_a_file_there_is_nothing_to_change() {
    let site = Site::new(RAM);
    site.run("apply -c none.toml").assert_refused(&["none.toml cannot be read"]);
    if can_run(!Path::new("/etc/shunt/shunt.toml").exists(), "no /etc/shunt/shunt.toml") {
        site.run("apply").assert_refused(&["does not exist", "-c"]);
    }
}

#[test]
fn the_file_keeps_its_link_its_mode_and_its_owner() {
    if !has_root() {
        return;
    }
    let site = Site::new(RAM);
    let (link, real) = (site.path("shunt.toml"), site.path("real.toml"));
    fs::rename(&link, &real).and_then(|()| symlink("real.toml", &link)).unwrap();
    let words = line(&format!("host allow NQN {TESTER}"));
    run(site.unprivileged(&words)).assert_refused(&["cannot be replaced", "Permission denied"]);

    chown(&real, Some(12), Some(34)).unwrap();
    fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
    site.run(&words).success();
    let found = real.metadata().unwrap();
    assert_eq!((found.uid(), found.gid(), found.mode() & 0o7777), (12, 34, 0o640));
    assert!(link.is_symlink() && text(&site).contains(TESTER));
}

#[test]
fn the_nsid_of_a_removed_disk_is_not_handed_out_again() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let add = "namespace add NQN --backend ram --size 1MiB";
    for words in [add, "namespace remove NQN 2", add] {
        change(&site, words).success();
    }
    assert_eq!(sizes(&site), [(1, 8), (3, 1)]);
}

#[test]
fn each_command_that_takes_another_file_for_a_known_disk_warns() {
    let site = Site::new(FILE);
    let target = site.serve();
    let uuid = namespaces(&site)[0].2.replace('"', "");
    let assert_warns = |words: &str| {
        let report = change(&site, &format!("{words} --json")).success();
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        let warnings = report["warnings"].as_array().unwrap();
        let is_about_it = |it: &&serde_json::Value| it.to_string().contains("counts as the same data, moved");
        assert_eq!(warnings.iter().filter(is_about_it).count(), 1, "{words}: {report}");
    };
    let add_as = |name: &str| {
        change(&site, "namespace remove NQN 1").success();
        fs::copy(site.path("disk.img"), site.path(name)).unwrap();
        format!("namespace add NQN --nsid 1 --backend file --uuid {uuid} --path {name}")
    };
    let add = add_as("second.img");
    assert_warns(&format!("{add} --dry-run"));
    assert_warns(&add);

    target.stop(Signal::SIGTERM).success();
    assert_warns(&add_as("third.img"));
    assert_warns("check");
    assert_has(&site.serve().stop(Signal::SIGTERM).stderr, &["third.img\" counts as the same data, moved"]);
    assert!(!change(&site, "check --json").success().contains("moved"));
}

#[test]
fn a_missing_file_does_not_come_back_empty_as_the_same_disk() {
    let site = Site::new(FILE);
    let target = site.serve();
    let uuid = namespaces(&site)[0].2.replace('"', "");
    fs::rename(site.path("disk.img"), site.path("away.img")).unwrap();
    target.stop(Signal::SIGTERM).success();
    for words in ["check", "serve"] {
        change(&site, words).assert_refused(&["its file is missing"]);
        assert!(!site.path("disk.img").exists());
    }
    // Where a mount is missing, what is under it is often too small.
    site.edit("8MiB", "100TiB");
    change(&site, "check").assert_refused(&["its file is missing"]);
    site.configure(&format!("{FILE}\nuuid = \"{uuid}\"").replace("disk.img", "away.img"));
    assert_has(&change(&site, "check").stderr, &["away.img\" counts as the same data, moved"]);
    site.configure(&format!("{FILE}\nuuid = \"0f01fb42-9f7f-4856-b0b3-51e60b8de349\""));
    let _target = site.serve();
    assert!(!namespaces(&site)[0].2.contains(&uuid));

    change(&site, "namespace remove NQN 1").success();
    let add = "namespace add NQN --backend file --size 8MiB --uuid 0f01fb42-9f7f-4856-b0b3-51e60b8de349";
    change(&site, &format!("{add} --path typo.img")).assert_refused(&["its file is missing"]);
    assert!(!site.path("typo.img").exists());
    change(&site, &format!("{add} --path disk.img")).success();
}

#[test]
fn a_file_that_was_replaced_under_the_target_is_not_resized() {
    let site = Site::new(FILE);
    let _target = site.serve();
    let (disk, away) = (site.path("disk.img"), site.path("away.img"));
    fs::rename(&disk, &away).and_then(|()| fs::copy(&away, &disk)).unwrap();
    change(&site, "namespace resize NQN 1 9MiB").assert_refused(&["no longer the file"]);
    assert_eq!(away.metadata().unwrap().len(), 8 * MIB);
    change(&site, "apply").success();
    fs::rename(&away, &disk).unwrap();
    change(&site, "namespace resize NQN 1 9MiB").success();
}

#[test]
fn a_limit_on_file_sizes_refuses_a_resize_and_spares_the_target() {
    let site = Site::new(FILE);
    let target = site.serve();
    let mut limit = Command::new("prlimit");
    limit.args([format!("--pid={}", target.id()), format!("--fsize={}", 9 * MIB)]);
    run(limit).success();
    change(&site, "namespace resize NQN 1 10MiB").assert_refused(&["lower `size`"]);
    assert_eq!(sizes(&site), [(1, 8)]);
}

#[test]
fn a_file_that_is_a_mount_point_is_refused_before_the_target_changes() {
    if !has_root() {
        return;
    }
    let site = Site::new(RAM);
    let _target = site.serve();
    let script =
        format!("mount --bind shunt.toml shunt.toml && \"$0\" {}", line("namespace resize NQN 1 9MiB"));
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script, SHUNT]).current_dir(site.folder());
    run(command).assert_refused(&["mount point"]);
    assert_eq!(sizes(&site), [(1, 8)]);
}
