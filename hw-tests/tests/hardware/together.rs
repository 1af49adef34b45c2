//! Features that other modules try one at a time, used at once.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::config::Transport::{self, Kernel, Rdma, Xdp};
use shunt_hw_tests::lab::config::{Backend, SUBSYSTEM, nqn};
use shunt_hw_tests::lab::disk::Disk;
use shunt_hw_tests::lab::host::{Controller, Host, LOST_PATH_COMPLAINTS, nvme_json};
use shunt_hw_tests::lab::load::{self, Load};
use shunt_hw_tests::lab::network::NAMESPACE;
use shunt_hw_tests::lab::nvdimm::DaxFolder;
use shunt_hw_tests::lab::target::Target;
use shunt_hw_tests::lab::tls::{Tlshd, new_key};
use shunt_hw_tests::process::{capture, wait_until};
use shunt_hw_tests::{binary, run};

use crate::reservations::{ACQUIRE, Node, PREEMPT, PREEMPT_AND_ABORT, WRITE_EXCLUSIVE};
use crate::status::{self, RESERVATION_CONFLICT};
use crate::{cases, fio, fresh_bytes, number, tls, volumes};

cases![
    tls_on_two_cores_verifies_a_growing_volume,
    rdma_and_tcp_share_reservations,
    two_paths_share_a_limit,
    pmem_and_keys_outlast_an_upgrade,
];

const MIB: usize = 1 << 20;
/// Well below what an emulated CPU manages.
const MAX_IOPS: u64 = 100;

/// Connects, and waits until the host has this path to the first namespace.
fn path(host: Host, transport: Transport) -> Result<Controller> {
    let controller = host.connect(transport, SUBSYSTEM, "")?;
    wait_until("the path", || Ok(controller.writes(1).is_ok()))?;
    Ok(controller)
}

fn tls_on_two_cores_verifies_a_growing_volume(lab: &mut Lab) -> Result<()> {
    volumes::on_blank(lab, |lab, drive| {
        let (tlshd, key, pci) = (Tlshd::start(lab.folder)?, new_key(1)?, &drive.pci);
        let config = lab.config().line("cores = [0, 1]").port(Xdp).line("tls = true").subsystem(SUBSYSTEM);
        let volume = format!("backend = \"volume\"\npci = {pci:?}\nname = \"a\"\nsize = \"2MiB\"");
        let config = config.line("\n[[subsystem.namespace]]").line(&volume).allow(Host::KNOWN);
        lab.shunt.serve(&config.line(&format!("tls_key = {key:?}")))?;
        tlshd.add_key(Host::KNOWN, &nqn(SUBSYSTEM), &key, 1)?;
        let controller = tls::connect(&tlshd, Xdp, &format!("{} --nr-io-queues=2", tls::UNDER_LOAD))?;
        let disk = controller.disk(1)?;

        let mut load = Load::start(&disk)?;
        // It takes the room behind the first, which so grows by a second extent.
        lab.shunt.command(&format!("volume create {pci} neighbour 1MiB"))?;
        load.runs_through(&controller)?;
        lab.shunt.command(&format!("volume grow {pci} a 3MiB"))?;
        wait_until("the host to see the growth", || Ok(disk.bytes()? == 3 * MIB))?;
        load.runs_through(&controller)?;
        load.finish()?;

        // A CPU submits to its own queue. Each in turn writes across the seam between the extents.
        let last = std::thread::available_parallelism()?.get() - 1;
        let jobs = [0, last].map(|cpu| format!("--name=cpu{cpu} --cpus_allowed={cpu} --stonewall")).join(" ");
        let verify = "--rw=write --bs=24k --size=96k --verify=crc32c --verify_state_save=0 --randrepeat=0";
        fio::run(&disk, &format!("{verify} --offset={} {jobs}", 2 * MIB - (36 << 10)))?;
        let stats = lab.shunt.stats()?;
        for core in [&stats["cores"][0], &stats["cores"][1]] {
            ensure!(number(core, "reads")? >= 4 && number(core, "writes")? >= 4, "a core was idle: {core}");
        }
        disk.expect(3 * MIB - 4096, &[0; 4096])
    })
}

fn rdma_and_tcp_share_reservations(lab: &mut Lab) -> Result<()> {
    lab.use_rdma()?;
    lab.expect_complaints(&["using deprecated NVME_IOCTL_IO_CMD"]);
    let ports = lab.config().port(Xdp).port(Rdma);
    lab.shunt
        .serve(&ports.subsystem(SUBSYSTEM).allow(Host::KNOWN).allow(Host::PARTNER).namespace(Backend::Ram))?;
    let node = |host, transport, key| -> Result<Node> {
        Ok(Node { host, controller: path(host, transport)?, key, folder: lab.folder })
    };
    let (on_tcp, its_rdma_path) = (node(Host::KNOWN, Xdp, 0xa1)?, node(Host::KNOWN, Rdma, 0xa1)?);
    let on_rdma = node(Host::PARTNER, Rdma, 0xb2)?;

    // What a host does on one path holds on the other.
    on_tcp.register("")?;
    run!("nvme {}", on_tcp.acquire(ACQUIRE, WRITE_EXCLUSIVE, 0))?;
    status::expect(RESERVATION_CONFLICT, &its_rdma_path.command("resv-register", "--nrkey=0xc3"))?;
    its_rdma_path.sees_only(&on_tcp, WRITE_EXCLUSIVE)?;
    its_rdma_path.can_write()?;
    on_rdma.register("")?;
    on_rdma.cannot_write()?;

    run!("nvme {}", on_rdma.acquire(PREEMPT, WRITE_EXCLUSIVE, on_tcp.key))?;
    let data = on_rdma.can_write()?;
    on_tcp.cannot_write()?;
    its_rdma_path.cannot_write()?;
    on_tcp.controller.disk(1)?.expect(0, &data)?;

    its_rdma_path.register("")?;
    run!("nvme {}", on_tcp.acquire(PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, on_rdma.key))?;
    let data = on_tcp.can_write()?;
    on_rdma.cannot_write()?;
    on_rdma.sees_only(&on_tcp, WRITE_EXCLUSIVE)?;
    on_tcp.controller.disk(1)?.expect(0, &data)
}

fn two_paths_share_a_limit(lab: &mut Lab) -> Result<()> {
    let ports = lab.config().line("cores = [0, 1]").port(Xdp).port(Kernel).line("name = \"far\"");
    lab.shunt.serve(&ports.subsystem(SUBSYSTEM).allow(Host::KNOWN).namespace(Backend::Ram))?;
    let (near, far) = (path(Host::KNOWN, Xdp)?, path(Host::KNOWN, Kernel)?);
    let disk = near.disk(1)?;
    let in_sysfs = Path::new("/sys/block").join(disk.path().strip_prefix("/dev")?);
    fs::write(in_sysfs.join("device/iopolicy"), "round-robin")?;
    let limit = |whose: &str, iops: &str| lab.shunt.command(&format!("limit {whose} --max-iops {iops}"));
    let namespace = format!("namespace {} 1", nqn(SUBSYSTEM));
    let host = format!("host {} {}", nqn(SUBSYSTEM), Host::KNOWN.nqn());

    limit(&namespace, &MAX_IOPS.to_string())?;
    expect_one_limit(&disk, [&near, &far]).context("under the namespace's limit")?;
    limit(&namespace, "none")?;
    limit(&host, &MAX_IOPS.to_string())?;
    expect_one_limit(&disk, [&near, &far]).context("under the host's limit")?;

    // The path goes with commands that the limit holds.
    lab.expect_complaints(LOST_PATH_COMPLAINTS);
    lab.expect_complaints(load::RETRY_COMPLAINTS);
    let (mut load, before) = (Load::start(&disk)?, far.writes(1)?);
    wait_until("I/O through the far path", || Ok(far.writes(1)? > before))?;
    lab.shunt.command("port remove far")?;
    far.wait_until_gone()?;
    load.runs_through(&near)?;
    load.finish()
}

/// A slow machine can only stay further below the limit.
fn expect_one_limit(disk: &Disk, paths: [&Controller; 2]) -> Result<()> {
    const WRITES: u64 = 60;
    let before = [paths[0].writes(1)?, paths[1].writes(1)?];
    let report =
        &fio::run(disk, &format!("--name=a --rw=randwrite --bs=4k --iodepth=8 --number_ios={WRITES}"))?[0];
    for (path, before) in paths.into_iter().zip(before) {
        ensure!(path.writes(1)? - before >= WRITES / 3, "{} had too little of the load", path.name());
    }
    // A tenth more allows for what a limit saves up during a pause.
    let iops = report["write"]["iops"].as_f64().context("fio reports no rate")?;
    print!("{iops:.0} IOPS; ");
    ensure!(iops <= 1.1 * MAX_IOPS as f64, "{iops} IOPS pass a limit of {MAX_IOPS}");
    Ok(())
}

fn pmem_and_keys_outlast_an_upgrade(lab: &mut Lab) -> Result<()> {
    let (dax, tlshd, program) =
        (DaxFolder::make(lab.folder)?, Tlshd::start(lab.folder)?, lab.folder.join("shunt"));
    install(&program)?;
    lab.shunt = Target::new(&program, lab.folder, Some(NAMESPACE));
    let (mut entry, mut flags) = (String::new(), Vec::new());
    for (setting, kind, flag) in [
        ("tls", "tls", "tls-key"),
        ("dhchap", "dhchap", "dhchap-secret"),
        ("dhchap_ctrl", "dhchap", "dhchap-ctrl-secret"),
    ] {
        let file = lab.folder.join(setting).with_extension("key");
        capture(lab.shunt.bare_command(&format!("key new {kind} --output")).arg(&file))?.success()?;
        entry += &format!("{setting}_key_file = {file:?}\n");
        flags.push(format!("--{flag}={}", fs::read_to_string(file)?.trim()));
    }
    let config = lab.config().port(Xdp).line("tls = true").subsystem(SUBSYSTEM);
    let config = config.namespace(Backend::Pmem(&dax.0.join("pool"))).allow(Host::KNOWN).line(&entry);
    lab.shunt.serve(&config)?;
    let options = format!("{} {} --ctrl-loss-tmo=120 --reconnect-delay=1", flags.join(" "), tls::UNDER_LOAD);
    let controller = tls::connect(&tlshd, Xdp, &options)?;
    let (disk, data, known_as) = (controller.disk(1)?, fresh_bytes(64 << 10), identity(&controller)?);
    disk.write(load::BYTES, &data)?;

    // The host loses its target, and says so in many ways.
    lab.expect_complaints(&["nvme nvme"]);
    lab.expect_complaints(load::RETRY_COMPLAINTS);
    let mut load = Load::start(&disk)?;
    install(&program)?;
    load.runs_through(&controller)?;
    lab.shunt.stop()?;
    lab.shunt.serve(&config)?;
    load.runs_through(&controller)?;
    load.finish()?;

    disk.expect(load::BYTES, &data)?;
    ensure!(identity(&controller)? == known_as, "it is no longer {known_as:?}");
    ensure!(lab.kernel_lines_with("controller authenticated")? == 2, "the new shunt has not proved itself");
    Ok(())
}

/// As a package manager does it: a running shunt keeps the old file.
fn install(program: &Path) -> Result<()> {
    let draft = program.with_extension("new");
    fs::copy(binary::locate()?, &draft)?;
    Ok(fs::rename(draft, program)?)
}

/// As the target gives it now, and not as the host remembers it.
fn identity(controller: &Controller) -> Result<[Value; 2]> {
    let ask = |command: &str| nvme_json(&format!("{command} {}", controller.device()));
    let identity = [ask("id-ctrl")?["sn"].take(), ask("ns-descs --namespace-id=1")?];
    ensure!(identity[0].is_string() && identity[1].to_string().contains("uuid"), "{identity:?}");
    Ok(identity)
}
