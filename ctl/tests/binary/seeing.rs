//! Metrics, health, the log, doctor, trace and capture, on a running target.

use std::fs;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use shunt_dataplane::load::{Load, LoadConfig};

use crate::dhcp::link::{self, FAR_V4, Veth};
use crate::support::{NQN, Process, RAM, Site, assert_has, can_run, eventually};

const HOST: &str = "nqn.2026-12.org.example:host";

fn load(site: &Site, address: &str, io_size: usize) -> Load {
    let config = LoadConfig {
        keys: Default::default(),
        link: None,
        target: SocketAddr::new(address.parse().unwrap(), site.port),
        subsystem: NQN.parse().unwrap(),
        host: HOST.parse().unwrap(),
        queues: 1,
        depth: 4,
        io_size,
        read_percent: 50,
        digests: false,
        verify: true,
        cpu: None,
    };
    Load::start(&config).unwrap()
}

fn reads(site: &Site) -> u64 {
    site.stats()["totals"]["reads"].as_u64().unwrap()
}

fn wait_for_reads(site: &Site, more: u64) {
    let enough = reads(site) + more;
    eventually(|| (reads(site) >= enough).then_some(()).ok_or("too few reads".into()));
}

/// Returns once the cores are tapped.
fn tap(site: &Site, arguments: &str) -> Process {
    let process = Process::spawn(site.command(&format!("{arguments} -c shunt.toml")));
    eventually(|| process.output()[1].contains("Waiting").then_some(()).ok_or(process.output().concat()));
    process
}

fn on_xdp() -> Site {
    let site = Site::new(RAM);
    site.use_xdp("192.0.2.1/24");
    site
}

#[test]
fn metrics_count_what_stats_does() {
    let (site, taken) = (Site::new(RAM), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    site.edit("[[port]]", "metrics = \"9420\"\n[[port]]");
    site.run("check -c shunt.toml").assert_refused(&["shunt.toml:3: metrics", "127.0.0.1:9420"]);
    site.edit("\"9420\"", "\"198.51.100.77:9420\"");
    site.run("check -c shunt.toml").assert_refused(&["metrics: 198.51.100.77 is no address of the kernel's"]);
    site.edit("198.51.100.77:9420", &address.to_string());
    site.run("check -c shunt.toml").success();
    site.run("serve -c shunt.toml").assert_refused(&["metrics", "in use"]);
    drop(taken);

    let _target = site.serve();
    let host = load(&site, "127.0.0.1", 4096);
    wait_for_reads(&site, 100);
    host.stop().unwrap();
    let scrape = || {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        io::read_to_string(stream).unwrap()
    };
    eventually(|| {
        let line = format!(
            "\nshunt_namespace_commands_total{{subsystem=\"{NQN}\",nsid=\"1\",op=\"read\"}} {}\n",
            reads(&site)
        );
        Some(scrape()).filter(|page| !page.contains(&line)).map_or(Ok(()), Err)
    });
    let (page, stats) = (scrape(), site.stats());
    let value = |name: &str| -> f64 {
        let name =
            format!("shunt_namespace_latency_seconds_{name}{{subsystem=\"{NQN}\",nsid=\"1\",op=\"read\"}} ");
        page.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    };
    let total_ns = stats["namespaces"][0]["read_latency"]["time"]["total_ns"].as_f64().unwrap();
    assert_eq!((value("count"), (value("sum") * 1e9).round()), (reads(&site) as f64, total_ns));
    site.edit(&format!("metrics = \"{address}\""), "");
    site.run("apply -c shunt.toml").assert_refused(&["`metrics` cannot change"]);
}

#[test]
fn health_fails_without_a_target_or_a_state_folder() {
    let site = Site::new(RAM);
    site.run("health -c shunt.toml").assert_refused(&["no shunt is running"]);
    let _target = site.serve();
    assert_eq!(site.run("health -c shunt.toml").success(), "healthy\n");
    fs::rename(site.path("state"), site.path("elsewhere")).unwrap();
    let outcome = site.run("health --json -c shunt.toml");
    let found: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(
        json!([outcome.code, found["healthy"], found["problems"][0]["reason"]]),
        json!([1, false, "state-full"])
    );
}

#[test]
fn health_and_doctor_see_a_real_link() {
    let Some(veth) = Veth::new(1500, 1) else { return };
    let site = on_xdp();
    let _target = site.serve();
    assert_has(&site.run("health -c shunt.toml").stdout, &["copy-mode: port 192.0.2.1:", "on near"]);
    assert_has(&site.run("doctor -c shunt.toml").success(), &["no zero-copy", "ip link set near mtu 9000"]);
    let health = || site.run("health --ignore copy-mode -c shunt.toml");
    health().success();
    veth.far(|| link::run("ip link set far down"));
    eventually(|| {
        Some(health())
            .filter(|it| it.code == Some(1) && it.stdout.starts_with("port-down"))
            .ok_or("up".into())
    });

    site.edit("\"near\"", "\"gone\"");
    let outcome = site.run("doctor --json -c shunt.toml");
    let found: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let nic = found["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == "nic").unwrap();
    assert_eq!(json!([outcome.code, nic["verdict"]]), json!([1, "failure"]));
}

#[test]
fn the_journal_gets_priorities_and_anything_else_times() {
    let site = Site::new(RAM);
    for (is_journal, start) in [(true, "<6>"), (false, "2")] {
        let file = fs::File::create(site.path("log")).unwrap();
        let found = file.metadata().unwrap();
        let mut command = site.command("serve -c shunt.toml");
        command.env("JOURNAL_STREAM", format!("{}:{}", found.dev(), found.ino() + u64::from(!is_journal)));
        let mut child = command.stderr(file).stdout(std::process::Stdio::null()).spawn().unwrap();
        let log = std::panic::catch_unwind(|| {
            eventually(|| {
                fs::read_to_string(site.path("log"))
                    .ok()
                    .filter(|log| log.contains('\n'))
                    .ok_or("no log".into())
            })
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        let log = log.unwrap();
        assert!(log.starts_with(start) && log.contains(" INFO ") != is_journal, "{log}");
    }
}

#[test]
fn a_trace_shows_the_commands_that_were_asked_for() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let identify =
        |host: &str| site.run(&format!("identify 127.0.0.1:{} {NQN} --hostnqn {host}", site.port)).success();
    let trace = tap(&site, &format!("trace --host {HOST}"));
    identify("nqn.2026-12.org.example:other");
    identify(HOST);
    let shown = trace.stop(Signal::SIGINT).success();
    assert_has(&shown, &["Took", "connect", "property-set", "identify", HOST, NQN]);
    assert!(!shown.contains(":other"), "{shown}");

    let trace = tap(&site, "trace --nsid 1 --count 50 --json");
    let host = load(&site, "127.0.0.1", 4096);
    let commands: Vec<Value> =
        trace.wait().success().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last = commands.last().unwrap();
    assert_eq!(
        json!([commands.len(), last["host"], last["qid"], last["bytes"], last["error"]]),
        json!([50, HOST, 1, 4096, null])
    );
    assert!(last["lba"].is_u64() && last["duration_ns"].as_u64() > Some(0), "{last}");
    assert_eq!(site.run("trace --slower-than 3600s --seconds 1 --json -c shunt.toml").success(), "");
    host.stop().unwrap();
    site.run("capture out.pcap -c shunt.toml").assert_refused(&["no port is xdp", "tcpdump"]);
    assert!(!site.path("out.pcap").exists());
}

#[test]
fn a_stalled_client_loses_records_and_a_killed_one_ends_its_trace() {
    let site = Site::new(RAM);
    let target = site.serve();
    let (trace, host) = (tap(&site, "trace --json"), load(&site, "127.0.0.1", 512));
    trace.signal(Signal::SIGSTOP);
    // Twice as many commands, which is more than the ring, the thread and the socket hold.
    wait_for_reads(&site, 20_000);
    host.stop().unwrap();
    trace.signal(Signal::SIGCONT);
    let outcome = trace.stop(Signal::SIGINT);
    assert!(outcome.code == Some(0) && !outcome.stderr.contains(" 0 dropped"), "{}", outcome.stderr);

    let trace = tap(&site, "trace");
    site.run("trace -c shunt.toml").assert_refused(&["another trace"]);
    trace.stop(Signal::SIGKILL);
    eventually(|| {
        (site.run("trace --seconds 1 -c shunt.toml").code == Some(0)).then_some(()).ok_or("still on".into())
    });
    assert_eq!(Process::spawn_into_closed_pipe(site.command("trace -c shunt.toml")).wait().code, Some(0));

    let trace = tap(&site, "trace");
    target.stop(Signal::SIGTERM).success();
    assert_has(&trace.wait().stderr, &["the target has stopped"]);
}

#[test]
fn wireshark_decodes_a_capture() {
    if !can_run(Command::new("tshark").arg("-v").output().is_ok(), "tshark") {
        return;
    }
    for mtu in [1500, 9000] {
        let Some(veth) = Veth::new(mtu, 1) else { return };
        let site = on_xdp();
        let _target = site.serve();
        site.run("capture x --interface eth9 -c shunt.toml").assert_refused(&["choose from near"]);
        let capture = tap(&site, &format!("capture all.pcap --peer {FAR_V4} --max-size 1MiB"));
        let host = veth.far(|| load(&site, "192.0.2.1", 16 << 10));
        capture.wait().success();
        site.run("capture cut.pcap --count 10 --snap-length 54 -c shunt.toml").success();
        site.run("capture none.pcap --seconds 1 --peer 192.0.2.99 -c shunt.toml").success();
        host.stop().unwrap();
        site.run("capture shunt.toml -c shunt.toml").assert_refused(&["shunt.toml", "exists"]);
        let [all, cut, none] =
            ["all", "cut", "none"].map(|name| site.path(&format!("{name}.pcap")).metadata().unwrap());
        assert!(all.len() <= 1 << 20 && all.mode() & 0o077 == 0);
        assert!(cut.len() <= 24 + 10 * (16 + 54) && cut.len() > 24 + 9 * (16 + 54) && none.len() == 24);

        let (file, port) = (site.path("all.pcap"), site.port);
        let decode = |rest| {
            link::run(&format!(
                "tshark -n -r {} -d tcp.port=={port},nvme-tcp -o tcp.check_checksum:TRUE {rest}",
                file.display()
            ))
        };
        // Both ends' greetings, commands, responses, data each way, and R2Ts.
        let kinds = decode("-T fields -e nvme-tcp.type");
        assert_has(&kinds, &["0", "1", "4", "5", "6", "7", "9"]);
        assert_has(&decode("-T fields -e nvme.cmd.opc"), &["0x01", "0x02"]);
        assert_eq!(
            decode("-Y tcp.checksum.status==0||tcp.analysis.lost_segment||tcp.analysis.ack_lost_segment"),
            ""
        );
    }
}
