//! Kills, hangs, and two shunts after the same data.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use shunt_dataplane::host::{Host, Link, Op, Options};

use crate::dhcp::link::Veth;
use crate::support::{NQN, Process, RAM, Site, assert_has, can_run, eventually, has_root};

const FILE: &str = "backend = \"file\"\npath = \"disk.img\"\nsize = \"8MiB\"";
const DEPTH: u64 = 32;
const EXTENTS: u64 = 1024;

fn start(site: &Site) -> Process {
    Process::spawn(site.command("serve -c shunt.toml"))
}

/// Writes each extent in turn with the count of writes so far.
struct Writer {
    host: Host,
    submitted: u64,
    /// By extent.
    acknowledged: Vec<u64>,
}

impl Writer {
    fn connect(target: SocketAddr) -> Self {
        let mut options =
            Options::new("nqn.2026-12.org.example:writer".parse().unwrap(), [1; 16], NQN.parse().unwrap());
        options.keep_alive_ms = 2000;
        let host = Host::connect(Link::kernel(), target, &options).unwrap();
        let mut writer = Self { host, submitted: 0, acknowledged: vec![0; EXTENTS as usize] };
        (0..DEPTH).for_each(|_| writer.submit());
        writer
    }

    fn submit(&mut self) {
        self.submitted += 1;
        let (count, op) = (self.submitted, Op::Write { lba: self.submitted % EXTENTS * 8, fua: false });
        assert!(self.host.submit(0, op, count.to_le_bytes().repeat(512), count).is_ok());
    }

    fn write_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let since = Instant::now();
        while !holds(self) {
            assert!(since.elapsed() < Duration::from_secs(60), "the writes do not go on");
            self.host.wait(Duration::from_millis(10)).unwrap();
            while let Some(completion) = self.host.completion() {
                completion.result.unwrap();
                self.acknowledged[(completion.tag % EXTENTS) as usize] = completion.tag;
                self.submit();
            }
        }
    }

    /// An extent may have a later write, whose answer was lost.
    fn assert_in(&self, file: &[u8]) {
        for (extent, &acknowledged) in file.chunks(4096).zip(&self.acknowledged) {
            let found = u64::from_le_bytes(extent[..8].try_into().unwrap());
            assert!(found >= acknowledged, "{found} in place of {acknowledged}");
        }
    }
}

/// The next shunt starts at once, while the last may still hold all that it had.
fn writes_go_on_through_kills(
    site: &Site,
    mut writer: Writer,
    mut target: Process,
    start: impl Fn() -> Process,
) -> Process {
    for kills in 1..=3 {
        let goal = writer.submitted + 300;
        writer.write_until(|writer| writer.submitted >= goal);
        target.signal(Signal::SIGKILL);
        let (killed, since) = (std::mem::replace(&mut target, start()), Instant::now());
        while !target.output()[0].contains("shunt is serving") {
            assert!(since.elapsed() < Duration::from_secs(60), "{:?}", target.output());
            thread::sleep(Duration::from_millis(2));
        }
        println!("serving again after {:?}", since.elapsed());
        // The host has sent nothing again yet.
        writer.assert_in(&fs::read(site.path("disk.img")).unwrap());
        writer.write_until(|writer| writer.host.reconnections() == kills);
        assert_eq!(killed.wait().code, None);
    }
    target
}

#[test]
fn acknowledged_writes_outlast_kills_under_load_on_kernel_sockets() {
    let site = Site::new(FILE);
    let target = site.serve();
    writes_go_on_through_kills(
        &site,
        Writer::connect((Ipv4Addr::LOCALHOST, site.port).into()),
        target,
        || start(&site),
    );
}

#[test]
fn and_on_af_xdp_where_a_stale_connection_is_reset_at_its_first_segment() {
    let Some(veth) = Veth::new(1500, 1) else { return };
    let (site, address) = (Site::new(FILE), |port| SocketAddr::from(([192, 0, 2, 10], port)));
    site.use_xdp("192.0.2.10/24");
    let target = site.serve();
    thread::scope(|scope| {
        // It stays at the far end, where the host reconnects from. Targets are started from here.
        let ((ask, asked), (answer, answered)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
        let site = &site;
        veth.far(|| {
            scope.spawn(move || {
                let mut stale = TcpStream::connect(address(site.port)).unwrap();
                let restart = || ask.send(()).map(|()| answered.recv().unwrap()).unwrap();
                let _target =
                    writes_go_on_through_kills(site, Writer::connect(address(site.port)), target, restart);
                stale.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
                stale.write_all(&[0]).unwrap();
                assert_eq!(stale.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
            })
        });
        asked.iter().for_each(|()| answer.send(start(site)).unwrap());
    });
}

#[test]
fn a_start_after_a_kill_waits_for_each_thing_that_lingers() {
    let site = Site::new(FILE);
    site.serve().stop(Signal::SIGKILL);
    let lock = |name| File::open(site.path(name)).and_then(|file| file.lock().map(|()| file)).unwrap();
    let (locks, port) =
        (["control.sock.lock", "state", "disk.img"].map(lock), TcpListener::bind(("127.0.0.1", site.port)));
    let target = start(&site);
    for lock in locks {
        thread::sleep(Duration::from_millis(100));
        lock.unlock().unwrap();
    }
    drop(port.unwrap());
    target.once_ready(|| site.run("stats -c shunt.toml"));
}

#[test]
fn two_shunts_share_neither_a_state_folder_nor_a_file() {
    let (site, other) = (Site::new(FILE), Site::new(FILE));
    let _target = site.serve();
    let state = fs::read(site.path("state/state.json")).unwrap();
    for (name, cause) in
        [("state", "another shunt is using the state folder"), ("disk.img", "another process")]
    {
        let (own, shared) = (format!("\"{name}\""), format!("{:?}", site.path(name)));
        other.edit(&own, &shared);
        other.run("serve -c shunt.toml").assert_refused(&[cause, name]);
        other.edit(&shared, &own);
    }
    assert_eq!(fs::read(site.path("state/state.json")).unwrap(), state);
    crate::serve::load(&site).stop().unwrap();
}

#[test]
fn a_damaged_state_file_stops_the_start_by_name_and_is_left_alone() {
    let site = Site::new(RAM);
    site.serve().stop(Signal::SIGTERM).success();
    let sound = fs::read(site.path("state/state.json")).unwrap();
    for name in ["state/state.json", "state/reservations.json"] {
        fs::write(site.path(name), &sound[..sound.len() / 2]).unwrap();
        site.run("serve -c shunt.toml").assert_refused(&[name, "is damaged"]);
        assert_eq!(fs::read(site.path(name)).unwrap(), sound[..sound.len() / 2]);
        fs::write(site.path("state/state.json"), &sound).unwrap();
    }
}

#[test]
fn a_resize_that_was_killed_before_the_files_rename_stops_neither_the_start_nor_other_changes() {
    let site = Site::new(FILE);
    let before = fs::read(site.path("shunt.toml")).unwrap();
    let resize = format!("namespace resize {NQN} 1 16MiB -c shunt.toml");
    let target = site.serve();
    site.run(&resize).success();
    let uuid = site.stats()["namespaces"][0]["uuid"].take();
    target.stop(Signal::SIGKILL);
    fs::rename(site.path("shunt.toml"), site.path("shunt.toml.shunt-new")).unwrap();
    fs::write(site.path("shunt.toml"), before).unwrap();

    let warning = ["disk.img", "has grown to 16777216 bytes"];
    let checked = site.run("check -c shunt.toml");
    assert_has(&checked.stderr, &warning);
    checked.success();
    let target = site.serve();
    assert_has(&target.output()[1], &warning);
    site.run(&format!("namespace add {NQN} --backend null --size 1MiB -c shunt.toml")).success();
    site.run(&resize.replace("16MiB", "12MiB")).assert_refused(&["would lose data"]);
    let namespace = &site.stats()["namespaces"][0];
    assert!(namespace["uuid"] == uuid && namespace["size_bytes"] == 16 << 20, "{namespace}");
    site.run(&resize).success();
    assert!(!site.run("check -c shunt.toml --json").success().contains("has grown"));
}

#[test]
fn a_larger_file_that_was_never_served_is_still_refused() {
    let site = Site::new(FILE);
    File::create(site.path("disk.img")).unwrap().set_len(16 << 20).unwrap();
    for command in ["check -c shunt.toml", "serve -c shunt.toml"] {
        site.run(command).assert_refused(&["disk.img", "holds 16777216 bytes"]);
    }
}

/// Holds one thread of the target in its next system call of these kinds, until the result is dropped.
fn hold_thread(target: &Process, name: &str, calls: &str) -> Process {
    let tasks = fs::read_dir(format!("/proc/{}/task", target.id())).unwrap().map(|task| task.unwrap().path());
    let mut named =
        tasks.filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|it| it.starts_with(name)));
    let (task, mut strace) = (named.next().unwrap(), Command::new("strace"));
    strace.args(["-o", "/dev/null", "-e", &format!("inject={calls}:delay_enter=100s"), "-p"]);
    strace.arg(task.file_name().unwrap());
    let tracer = Process::spawn(strace);
    eventually(|| {
        Some(tracer.output()).filter(|[_, said]| said.contains("attached")).ok_or("no strace".into())
    });
    tracer
}

/// The three share one wait.
#[test]
fn a_hung_core_ends_the_process_and_neither_a_suspension_nor_a_stuck_state_file_does() {
    if !has_root() || !can_run(Command::new("strace").arg("-V").output().is_ok(), "strace") {
        return;
    }
    let sites = [(); 3].map(|()| Site::new(FILE));
    let [hung, suspended, writing] = sites.each_ref().map(Site::serve);
    let mut writer = Writer::connect((Ipv4Addr::LOCALHOST, sites[2].port).into());
    let disk = hold_thread(&writing, "shunt-state", "fsync");
    let change = Process::spawn(
        sites[2].command(&format!("namespace add {NQN} --backend null --size 1MiB -c shunt.toml")),
    );
    suspended.signal(Signal::SIGSTOP);
    let core = hold_thread(&hung, "shunt-core", "all");
    // Its keep-alives are answered all the while.
    eventually(|| {
        let goal = writer.submitted + DEPTH;
        writer.write_until(|writer| writer.submitted >= goal);
        Some(hung.output()).filter(|[_, log]| log.contains("hangs")).ok_or("it lives on".into())
    });
    assert_eq!((writer.host.reconnections(), sites[2].stats()["namespaces"][1].is_null()), (0, true));
    drop((core, disk));
    assert_eq!(hung.wait().code, None);
    assert_has(&change.wait().success(), &["the running shunt matches"]);
    suspended.signal(Signal::SIGCONT);
    sites[1].stats();
    for target in [suspended, writing] {
        target.stop(Signal::SIGTERM).success();
    }
}
