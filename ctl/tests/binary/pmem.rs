//! Pools of the pmem backend on an ordinary file: kills under load, changes, and `shunt pmem`.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use shunt_dataplane::host::{Host, Link, Op, Options};

use crate::support::{NQN, Site, assert_has};

const POOL: &str = "backend = \"pmem\"\npath = \"pool\"\nsize = \"32MiB\"";
/// Each is written whole. They start in the middle of a page, and neighbours share that.
const EXTENTS: u64 = 40;
const SECTORS: u64 = 255;
const LEN: usize = SECTORS as usize * 512;

fn connect(site: &Site) -> Host {
    let options =
        Options::new("nqn.2026-12.org.example:writer".parse().unwrap(), [1; 16], NQN.parse().unwrap());
    Host::connect(Link::kernel(), (Ipv4Addr::LOCALHOST, site.port).into(), &options).unwrap()
}

/// The next answer's tag and data.
fn answer(host: &mut Host) -> (u64, Vec<u8>) {
    let since = Instant::now();
    loop {
        if let Some(completion) = host.completion() {
            completion.result.unwrap();
            return (completion.tag, completion.buffer);
        }
        assert!(since.elapsed() < Duration::from_secs(60), "no answer");
        host.wait(Duration::from_millis(10)).unwrap();
    }
}

fn write(host: &mut Host, stamp: u64) {
    let op = Op::Write { lba: stamp % EXTENTS * SECTORS, fua: false };
    assert!(host.submit(0, op, stamp.to_le_bytes().repeat(LEN / 8), stamp).is_ok());
}

fn stamp_in(host: &mut Host, extent: u64) -> u64 {
    assert!(host.submit(0, Op::Read { lba: extent * SECTORS }, vec![0; LEN], 0).is_ok());
    let data = answer(host).1;
    assert!(data == data[..8].repeat(LEN / 8), "extent {extent} is torn");
    u64::from_le_bytes(data[..8].try_into().unwrap())
}

fn json(site: &Site, command: &str) -> Value {
    serde_json::from_str(&site.run(&format!("pmem {command} --json pool")).success()).unwrap()
}

#[test]
fn after_a_kill_under_load_every_acknowledged_write_is_there_and_none_is_torn() {
    let (site, mut acknowledged) = (Site::new(POOL), [0; EXTENTS as usize]);
    let (mut rng, mut next) = (fastrand::Rng::with_seed(1), EXTENTS);
    for _ in 0..12 {
        let (target, mut host) = (site.serve(), connect(&site));
        for (extent, acknowledged) in (0..).zip(&mut acknowledged) {
            let found = stamp_in(&mut host, extent);
            assert!(found >= *acknowledged && (found == 0 || found % EXTENTS == extent), "{found}");
            *acknowledged = found;
        }
        // About half of the extents are in flight at all times, and none twice.
        (next..next + EXTENTS).filter(|_| rng.bool()).for_each(|stamp| write(&mut host, stamp));
        for _ in 0..rng.u32(20..60) {
            let stamp = answer(&mut host).0;
            (acknowledged[(stamp % EXTENTS) as usize], next) = (stamp, next.max(stamp + 2 * EXTENTS));
            write(&mut host, stamp + EXTENTS);
        }
        std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
        assert_eq!(target.stop(Signal::SIGKILL).code, None);
        assert_eq!(json(&site, "check")["problem_count"], 0);
    }
}

#[test]
fn a_pool_is_described_checked_and_grown_with_and_without_a_target() {
    let site = Site::new(POOL);
    assert_has(&site.run("check -c shunt.toml").success(), &["pool, to be created"]);
    site.run("pmem info pool").assert_refused(&["pool: it does not exist"]);
    let (target, mut host) = (site.serve(), connect(&site));
    assert_has(&target.output()[1], &["not real persistent memory"]);
    write(&mut host, EXTENTS);
    answer(&mut host);
    let resize = |size| site.run(&format!("namespace resize {NQN} 1 {size} -c shunt.toml"));
    resize("48MiB").success();
    resize("32MiB").assert_refused(&["would lose data"]);
    assert_eq!(site.stats()["namespaces"][0]["backend"], "pmem");
    assert_has(&site.run("pmem info pool").success(), &["50331648 bytes", "msync", "in use"]);
    site.run("pmem check pool").assert_refused(&["being served"]);
    // A pool that is removed is let go of at once.
    for _ in 0..2 {
        let add = format!("namespace add {NQN} --backend pmem --path second --size 16MiB -c shunt.toml");
        site.run(&add).success();
        let nsid = &site.stats()["namespaces"][1]["nsid"];
        site.run(&format!("namespace remove {NQN} {nsid} -c shunt.toml")).success();
        assert_has(&site.run("pmem check second").success(), &["second is sound"]);
    }
    target.stop(Signal::SIGTERM).success();

    resize("64MiB").success();
    let info = json(&site, "info");
    let fields = ["format", "size_bytes", "logs", "transactions", "atomic_write_bytes"];
    assert_eq!(fields.map(|field| info[field].as_u64().unwrap()), [1, 64 << 20, 4, 1, 128 << 10]);
    assert!(info["persistent_memory"] == false && json(&site, "check")["data_bytes"] == 128 << 10);
    // As if a resize had been killed before it changed the file.
    site.edit("64MiB", "48MiB");
    let target = site.serve();
    assert_has(&target.output()[1], &["has grown to 67108864 bytes"]);
    assert_eq!(stamp_in(&mut connect(&site), 0), EXTENTS);
    target.stop(Signal::SIGTERM).success();

    File::options().write(true).open(site.path("pool")).unwrap().write_all_at(&[0; 8], 8192 + 800).unwrap();
    let outcome = site.run("pmem check pool");
    assert_has(&(outcome.stdout + &outcome.stderr), &["byte 409600", "damaged, in 1 place"]);
    assert_eq!(outcome.code, Some(1));
}

#[test]
fn a_disk_follows_its_pool_and_never_becomes_another() {
    let site = Site::new(&format!("{POOL}\nuuid = \"0f01fb42-9f7f-4856-b0b3-51e60b8de349\""));
    site.serve().stop(Signal::SIGTERM).success();
    fs::rename(site.path("pool"), site.path("moved")).unwrap();
    let refused = |cause| {
        for command in ["check", "serve"] {
            site.run(&format!("{command} -c shunt.toml")).assert_refused(&[cause]);
        }
    };
    refused("its pool is missing");
    assert!(!site.path("pool").exists());
    // As blank as a device can be, and left so.
    fs::write(site.path("pool"), "SHUNTNEW").unwrap();
    refused("its pool is missing");
    assert_eq!(fs::read(site.path("pool")).unwrap(), b"SHUNTNEW");
    let other = Site::new(POOL);
    other.serve().stop(Signal::SIGTERM).success();
    fs::rename(other.path("pool"), site.path("pool")).unwrap();
    refused("would now be \"pmem pool");
    site.edit("\"pool\"", "\"moved\"");
    let target = site.serve();
    site.run(&format!("namespace remove {NQN} 1 -c shunt.toml")).success();
    fs::write(site.path("blank"), "SHUNTNEW").unwrap();
    let add = "--backend pmem --path blank --size 32MiB --uuid 0f01fb42-9f7f-4856-b0b3-51e60b8de349";
    site.run(&format!("namespace add {NQN} {add} -c shunt.toml")).assert_refused(&["its pool is missing"]);
    assert_eq!(fs::read(site.path("blank")).unwrap(), b"SHUNTNEW");
    target.stop(Signal::SIGTERM).success();
}
