//! Taking an interface, giving it back, and what stands in the way.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::{env, fs, io, thread};

use nix::sched::{CloneFlags, unshare};
use shunt_netstack::link::xdp::{NicId, Vlans, XdpInterface, XdpOptions, probe};

use crate::rig::*;
use crate::support::{FAR, NEAR, NEAR_MAC, Veth, run};

/// Set for a test that runs again in a process of its own, in its parent's namespace.
const CHILD: &str = "SHUNT_TEST_CHILD";

fn has_program() -> bool {
    run(&format!("ip link show {NEAR}")).contains("xdp")
}

#[track_caller]
fn refuses(options: &XdpOptions, expected: &str) {
    for error in [probe(options).err(), XdpInterface::open(options).err()] {
        let line = error.expect("a refusal").to_string();
        assert!(line.contains(expected) && !line.contains(char::is_control), "{line}");
    }
}

fn named(name: &str) -> XdpOptions {
    XdpOptions { interface: NicId::Name(name.into()), ..options(1) }
}

/// Not every kernel has each kind of device, so a made-up sysfs describes one with the near end's MAC address.
fn with_sysfs<T: Send>(name: &str, kind: &str, queues: usize, work: impl FnOnce() -> T + Send) -> T {
    let in_own_mounts = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        run("mount --make-rprivate /");
        run("mount -t tmpfs none /sys/class/net");
        let folder = format!("/sys/class/net/{name}");
        (0..queues).for_each(|queue| fs::create_dir_all(format!("{folder}/queues/rx-{queue}")).unwrap());
        fs::write(format!("{folder}/address"), "02:00:00:00:00:01\n").unwrap();
        fs::write(format!("{folder}/uevent"), format!("DEVTYPE={kind}\nINTERFACE={name}\n")).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(in_own_mounts).join().unwrap())
}

#[test]
fn a_probe_finds_the_interface_by_name_or_mac_and_changes_nothing() {
    let Some(_veth) = Veth::new(9000, 2) else { return };
    let by_mac = XdpOptions { interface: NicId::Mac(NEAR_MAC), ..options(2) };
    for options in [&options(2), &by_mac] {
        let nic = probe(options).unwrap();
        assert_eq!((&*nic.name, nic.mac, nic.mtu, nic.queues, nic.max_cores()), (NEAR, NEAR_MAC, 9000, 2, 2));
        assert!(!has_program());
    }
    run("ip link add twin address 02:00:00:00:00:01 type veth peer name spare");
    refuses(&by_mac, "near and twin have the same MAC address");

    let found = with_sysfs("twin", "vlan", 1, || probe(&by_mac).unwrap());
    assert_eq!(found.name, NEAR);
}

#[test]
fn a_device_on_top_of_a_nic_is_refused() {
    let Some(_veth) = Veth::new(1500, 1) else { return };
    for (kind, remedy) in
        [("bond", "`backup_interface`"), ("vlan", "set `vlan`"), ("bridge", "a bridge device")]
    {
        with_sysfs(NEAR, kind, 1, || refuses(&options(1), remedy));
    }
}

#[test]
fn queues_that_ethtool_is_not_told_of_count_too() {
    let Some(_veth) = Veth::new(1500, 2) else { return };
    let nic = with_sysfs(NEAR, "", 8, || probe(&options(1)).unwrap());
    assert_eq!((nic.queues, nic.max_cores()), (8, 2));
}

#[test]
fn a_refusal_of_xdp_names_what_some_drivers_need() {
    let Some(_veth) = Veth::new(2000, 4) else { return };
    // veth wants a receive queue for each send queue of its peer.
    run(&format!("ethtool -L {NEAR} rx 3"));
    let (interface, _links) = open(1);
    let reason = interface.reason().unwrap();
    assert!(reason.contains("need MTU 1500") && reason.contains("only 2 of its queues"), "{reason}");
}

#[test]
fn both_kinds_of_tag_are_left_on_while_vlans_are_admitted() {
    let Some(_veth) = Veth::new(1500, 1) else { return };
    run(&format!("ethtool -K {NEAR} rxvlan on rx-vlan-stag-hw-parse on"));
    let strips = || {
        let features = run(&format!("ethtool -k {NEAR}"));
        ["rx-vlan-offload: on", "rx-vlan-stag-hw-parse: on"].map(|line| features.contains(line))
    };
    let vlans = Vlans::admit(&probe(&options(1)).unwrap(), &[300]).unwrap();
    assert_eq!(strips(), [false; 2]);
    drop(vlans);
    assert_eq!(strips(), [true; 2]);
}

#[test]
fn an_interface_that_cannot_serve_is_named_with_the_remedy() {
    let Some(veth) = Veth::new(1500, 2) else { return };
    refuses(&named("eth\n9"), r#"there is no interface "eth\n9""#);
    refuses(&named("lo"), "lo is not an Ethernet interface");
    refuses(&options(3), "each of the 3 cores needs a queue, and near has 2: use fewer cores");
    run(&format!("ethtool -L {NEAR} tx 1"));
    refuses(&options(2), "run `ethtool -L near rx 2 tx 2`");

    veth.far(|| run(&format!("ip link set {FAR} down")));
    assert!(!probe(&options(1)).unwrap().carrier);
    open(1);
    run(&format!("ip link set {NEAR} down"));
    refuses(&options(1), "run `ip link set near up`");
}

#[test]
fn a_backup_that_cannot_take_over_is_refused() {
    let Some(_veth) = Veth::new(1500, 2) else { return };
    let with = |backup, cores| XdpOptions { backup: Some(backup), ..options(cores) };
    let spare = |cores| with(NicId::Name("spare".into()), cores);
    refuses(&with(NicId::Mac(NEAR_MAC), 1), "near cannot be its own backup");
    run("ip link add spare up mtu 9000 numrxqueues 1 numtxqueues 1 type veth peer name twin");
    refuses(&spare(1), "near has MTU 1500, and its backup spare has 9000: run `ip link set spare mtu 1500`");
    run("ip link set spare mtu 1500");
    refuses(&spare(2), "each of the 2 cores needs a queue, and spare has 1");
    run(&format!("ip address add {OURS}/24 dev spare"));
    refuses(&spare(1), "the kernel's own address on spare");
    assert!(!has_program());
}

#[test]
fn an_address_of_the_kernel_is_refused() {
    let Some(_veth) = Veth::new(1500, 1) else { return };
    run(&format!("ip address add {OURS}/24 dev {NEAR} label {NEAR}:1"));
    refuses(&options(1), "192.0.2.10 is the kernel's own address on near");
    run(&format!("ip address add 2001:db8::1/64 dev {NEAR}"));
    let addresses = vec!["2001:db8::1".parse().unwrap()];
    refuses(&XdpOptions { addresses, ..options(1) }, "2001:db8::1 is the kernel's own");
    assert!(!has_program());
}

#[test]
fn an_interface_has_one_owner_and_is_free_at_once_after_a_drop() {
    let Some(_veth) = Veth::new(1500, 2) else { return };
    for _ in 0..3 {
        let (interface, links) = open(2);
        refuses(&options(1), "near already has an XDP program");
        drop(interface);
        assert!(has_program());
        drop(links);
        assert!(!has_program());
    }
}

#[test]
fn nothing_stays_attached_after_a_kill() {
    if env::var_os(CHILD).is_some() {
        let _open = open(1);
        println!("attached");
        // Until the parent kills it, or is gone itself.
        return drop(io::stdin().read(&mut [0]));
    }
    let Some(_veth) = Veth::new(1500, 1) else { return };
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["nothing_stays_attached", "--nocapture"]).env(CHILD, "1");
    let mut child = child.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("attached")) && has_program());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!has_program());
    open(1);
}

#[test]
fn the_missing_privileges_are_named_and_are_enough() {
    match env::var(CHILD).as_deref() {
        Ok("-all") => {
            return refuses(&options(1), "needs CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF, CAP_IPC_LOCK: run");
        }
        // Each MTU has a program of its own.
        Ok(_) => {
            drop(open(1));
            run(&format!("ip link set {NEAR} mtu 9000"));
            return drop(open(1));
        }
        Err(_) => {}
    }
    let Some(_veth) = Veth::new(1500, 1) else { return };
    for capabilities in ["-all", "-all,+net_admin,+net_raw,+bpf,+ipc_lock"] {
        let mut child = Command::new("prlimit");
        child.args([
            "--memlock=65536",
            "setpriv",
            "--inh-caps=-all",
            &format!("--bounding-set={capabilities}"),
        ]);
        child.arg(env::current_exe().unwrap()).arg("the_missing_privileges").env(CHILD, capabilities);
        let output = child.output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{output:?}");
    }
}
