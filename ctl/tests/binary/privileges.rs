//! What a running target has given up.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use caps::Capability::{
    self, CAP_DAC_OVERRIDE, CAP_IPC_LOCK, CAP_NET_ADMIN, CAP_NET_BIND_SERVICE, CAP_NET_RAW,
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::dhcp::link::Veth;
use crate::serve::load;
use crate::support::{NQN, Process, RAM, SHUNT, Site, can_run, eventually, has_root};

/// Every thread has just these, beside what any target keeps, and can get no more.
#[track_caller]
fn assert_keeps(target: &Process, more: &[Capability]) {
    let must_lock = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().0 != RLIM_INFINITY;
    let kept = [CAP_DAC_OVERRIDE, CAP_NET_BIND_SERVICE].iter().chain(must_lock.then_some(&CAP_IPC_LOCK));
    let mask: u64 = kept.chain(more).map(Capability::bitmask).sum();
    let sets = [("Inh", 0), ("Prm", mask), ("Eff", mask), ("Bnd", mask), ("Amb", 0)];
    let wanted = sets.map(|(set, mask)| format!("Cap{set}:\t{mask:016x}\n")).concat() + "NoNewPrivs:\t1\n";
    let mut names = BTreeSet::new();
    for thread in fs::read_dir(format!("/proc/{}/task", target.id())).unwrap() {
        // A client's thread may just have ended.
        let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else { continue };
        assert!(status.contains(&wanted), "wanted\n{wanted}in\n{status}");
        names.extend(status.split_whitespace().nth(1).map(String::from));
    }
    assert!(["shunt", "shunt-socket", "shunt-control"].iter().all(|name| names.contains(*name)), "{names:?}");
}

#[test]
fn a_target_on_kernel_sockets_keeps_only_what_later_changes_need() {
    if !has_root() {
        return;
    }
    let site = Site::new(RAM);
    let target = site.serve();
    let load = load(&site);
    let theirs = site.path("theirs.img");
    fs::write(&theirs, vec![0; 1 << 20])
        .and_then(|()| std::os::unix::fs::chown(&theirs, Some(1), Some(1)))
        .unwrap();
    site.run(&format!("namespace add {NQN} --backend file --path theirs.img -c shunt.toml")).success();
    assert_keeps(&target, &[]);
    load.stop().unwrap();
}

#[test]
fn a_target_on_xdp_still_takes_addresses_and_low_ports_without_bpf() {
    let Some(_veth) = Veth::new(1500, 1) else { return };
    let site = Site::new(RAM);
    site.use_xdp("192.0.2.10/24");
    let target = site.serve();
    for change in [
        "add b --transport xdp --interface near --address 192.0.2.11/24 --vlan 7",
        "add c --transport kernel --address 0.0.0.0 --port 420",
        "remove b",
    ] {
        site.run(&format!("port {change} -c shunt.toml")).success();
    }
    assert_keeps(&target, &[CAP_NET_ADMIN, CAP_NET_RAW]);
    let stopped = target.stop(Signal::SIGTERM);
    assert!(stopped.code == Some(0) && !stopped.stderr.contains("cannot"), "{stopped:?}");
}

#[test]
fn a_crash_leaves_no_core_dump_where_another_program_would() {
    let site = Site::new(RAM);
    let start = |line: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit -c unlimited && {line}"), SHUNT]).current_dir(site.folder());
        shell.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    if !can_run(start("kill -ABRT $$").wait().unwrap().core_dumped(), "core dumps to be allowed") {
        return;
    }
    let mut target = start("exec \"$0\" serve -c shunt.toml");
    eventually(|| {
        Some(site.run("stats -c shunt.toml"))
            .filter(|it| it.code != Some(0))
            .map_or(Ok(()), |it| Err(it.stderr))
    });
    kill(Pid::from_raw(target.id() as i32), Signal::SIGABRT).unwrap();
    let status = target.wait().unwrap();
    assert_eq!((status.signal(), status.core_dumped()), (Some(Signal::SIGABRT as i32), false));
}
