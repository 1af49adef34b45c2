//! shunt's host against the kernel's target, so that shunt's two ends cannot share a mistake.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shunt_dataplane::host::{Completion, Digests, Error, Failure, Host, Link, Op, Options};
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::disk::Disk;
use shunt_hw_tests::process::STEP_LIMIT;
use shunt_hw_tests::{binary, run};

use crate::auth::new_key;
use crate::{cases, fresh_bytes};

cases![
    data_crosses_both_ways_with_any_options,
    zeroes_trims_and_failures_reach_the_device,
    discover_and_identify_read_the_kernels_target,
    it_reconnects_only_to_the_same_namespace,
    it_authenticates_to_the_kernels_target,
];

pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 14420));
const CONFIGFS: &str = "/sys/kernel/config";
pub const NQN: &str = "nqn.2026-12.org.example:own-host";
const UUID: &str = "0f01fb42-9f7f-4856-b0b3-51e60b8de349";
pub const QUEUES: usize = 3;
/// In the capsule, which takes 16 KiB, and by R2T.
const LENGTHS: [usize; 6] = [4096, 16 << 10, 20 << 10, 8192, 128 << 10, 256 << 10];

/// The kernel's target, serving one of the lab's drives. Dropping it removes all that it made.
pub struct Nvmet {
    pub disk: Disk,
    port: PathBuf,
    made: Vec<PathBuf>,
}

impl Nvmet {
    pub fn start(lab: &Lab) -> Result<Self> {
        Self::start_on(lab, "tcp", ADDRESS)
    }

    pub fn start_on(lab: &Lab, transport: &str, address: SocketAddr) -> Result<Self> {
        run!("modprobe nvmet-{transport}")?;
        if !Path::new(CONFIGFS).join("nvmet").exists() {
            run!("mount -t configfs configfs {CONFIGFS}")?;
        }
        let (disk, port) = (lab.hardware.first_drive().give_to_kernel()?, Self::path("ports/14420"));
        let mut nvmet = Self { disk, port: port.clone(), made: Vec::new() };
        let (address, service) = (address.ip().to_string(), address.port().to_string());
        let place = [("addr_trtype", transport), ("addr_adrfam", "ipv4"), ("addr_traddr", &address)];
        nvmet.make(port.clone(), &place)?;
        set(&port, &[("addr_trsvcid", &service)])?;
        nvmet.add_subsystem(NQN)?;
        let device = nvmet.disk.to_string();
        nvmet.make(Self::namespace(), &[("device_path", &device), ("device_uuid", UUID), ("enable", "1")])?;
        Ok(nvmet)
    }

    fn path(name: &str) -> PathBuf {
        Path::new(CONFIGFS).join("nvmet").join(name)
    }

    fn namespace() -> PathBuf {
        Self::path(&format!("subsystems/{NQN}/namespaces/3"))
    }

    fn make(&mut self, folder: PathBuf, attributes: &[(&str, &str)]) -> Result<()> {
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        self.made.push(folder.clone());
        set(&folder, attributes)
    }

    fn add_subsystem(&mut self, nqn: &str) -> Result<()> {
        let attributes = [("attr_allow_any_host", "1"), ("attr_serial", "own-host")];
        self.make(Self::path(&format!("subsystems/{nqn}")), &attributes)?;
        self.made.push(self.port.join("subsystems").join(nqn));
        self.offer(nqn)
    }

    fn offer(&self, nqn: &str) -> Result<()> {
        Ok(symlink(Self::path(&format!("subsystems/{nqn}")), self.port.join("subsystems").join(nqn))?)
    }

    /// Ends its connections, and stops listening.
    fn withdraw(&self) -> Result<()> {
        Ok(fs::remove_file(self.port.join("subsystems").join(NQN))?)
    }
}

impl Drop for Nvmet {
    fn drop(&mut self) {
        for path in self.made.iter().rev() {
            let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
        }
    }
}

fn set(folder: &Path, attributes: &[(&str, &str)]) -> Result<()> {
    attributes.iter().try_for_each(|(name, value)| {
        fs::write(folder.join(name), value).with_context(|| format!("cannot set {name}"))
    })
}

fn connect(header: bool, data: bool, sq_flow_control: bool) -> Result<Host> {
    // An emulated CPU may keep the test from polling for long.
    connect_with(Digests { header, data }, sq_flow_control, 120_000)
}

fn connect_with(digests: Digests, sq_flow_control: bool, keep_alive_ms: u32) -> Result<Host> {
    let mut options = Options::new("nqn.2026-12.org.example:own".parse()?, [7; 16], NQN.parse()?);
    (options.io_queues, options.digests) = (QUEUES as u16, digests);
    (options.sq_flow_control, options.keep_alive_ms) = (sq_flow_control, keep_alive_ms);
    Ok(Host::connect(Link::kernel(), ADDRESS, &options)?)
}

fn next(host: &mut Host) -> Result<Completion<Vec<u8>>> {
    host.wait(STEP_LIMIT)?;
    host.completion().context("nothing completes")
}

fn execute(host: &mut Host, op: Op, buffer: Vec<u8>) -> Result<Result<u64, Failure>> {
    host.submit(0, op, buffer, 0)?;
    Ok(next(host)?.result)
}

/// Submits all of `data` at once, in commands of every length on every queue. Returns how many those were.
pub fn submit(host: &mut Host, data: &[u8], op: fn(u64) -> Op) -> Result<usize> {
    let (mut offset, mut count) = (0, 0);
    while offset < data.len() {
        let len = LENGTHS[count % LENGTHS.len()].min(host.controller().max_transfer as usize);
        let piece = &data[offset..data.len().min(offset + len)];
        let lba = offset as u64 / u64::from(host.namespace().block_size);
        host.submit(count / 2 % QUEUES, op(lba), piece.into(), offset as u64)?;
        (offset, count) = (offset + piece.len(), count + 1);
    }
    Ok(count)
}

/// The buffers of that many commands, in the order of their offsets.
pub fn collect(host: &mut Host, count: usize) -> Result<Vec<u8>> {
    let mut done = (0..count).map(|_| next(host)).collect::<Result<Vec<_>>>()?;
    done.iter().try_for_each(|done| done.result.map(drop))?;
    done.sort_by_key(|done| done.tag);
    Ok(done.into_iter().map(|done| done.buffer).collect::<Vec<_>>().concat())
}

pub fn write(lba: u64) -> Op {
    Op::Write { lba, fua: lba.is_multiple_of(3) }
}

fn data_crosses_both_ways_with_any_options(lab: &mut Lab) -> Result<()> {
    let nvmet = Nvmet::start(lab)?;
    for (header, data, flow_control) in
        [(false, false, true), (true, true, true), (true, false, false), (false, true, false)]
    {
        let mut host = connect(header, data, flow_control)?;
        let controller = host.controller();
        ensure!((controller.io_queues, controller.max_in_capsule) == (3, 16 << 10), "{controller:?}");
        let [ours, theirs] = [(); 2].map(|()| fresh_bytes(2 << 20));
        let count = submit(&mut host, &ours, write)?;
        collect(&mut host, count)?;
        nvmet.disk.expect(0, &ours)?;

        nvmet.disk.write(0, &theirs)?;
        let count = submit(&mut host, &ours, |lba| Op::Read { lba })?;
        ensure!(collect(&mut host, count)? == theirs, "the host read other data than the device has");
        host.shut_down()?;
        ensure!(host.reconnections() == 0, "the controller was lost");
    }
    Ok(())
}

fn zeroes_trims_and_failures_reach_the_device(lab: &mut Lab) -> Result<()> {
    let nvmet = Nvmet::start(lab)?;
    let mut host = connect(true, true, true)?;
    let (block, mut data) = (host.namespace().block_size as usize, fresh_bytes(1 << 20));
    nvmet.disk.write(0, &data)?;
    let discarded = || -> Result<u64> {
        Ok(nvmet
            .disk
            .attribute("stat")?
            .split_whitespace()
            .nth(13)
            .context("no count of discards")?
            .parse()?)
    };
    let (before, half) = (discarded()?, (512 << 10) / block);
    for op in
        [Op::WriteZeroes { lba: 3, blocks: 5 }, Op::Trim { lba: half as u64, blocks: half as u32 }, Op::Flush]
    {
        execute(&mut host, op, vec![])??;
    }
    data[3 * block..8 * block].fill(0);
    nvmet.disk.expect(0, &data[..512 << 10])?;
    ensure!(discarded()? - before == 1024, "the device discarded {} sectors", discarded()? - before);

    // The kernel's target has neither.
    lab.expect_complaints(&["opcode 5, data_len"]);
    let compared = execute(&mut host, Op::Compare { lba: 0 }, vec![0; block])?;
    ensure!(compared.is_err_and(|failure| failure.to_string().contains("invalid opcode")), "{compared:?}");
    let fused = host.submit_compare_and_write(0, 0, [vec![0; block], vec![1; block]], [0, 1]);
    ensure!(fused.is_err(), "a fused pair went to a target without them");
    Ok(host.shut_down()?)
}

fn discover_and_identify_read_the_kernels_target(lab: &mut Lab) -> Result<()> {
    let mut nvmet = Nvmet::start(lab)?;
    // More than one read of the log takes.
    let mut names: Vec<_> = (10..30).map(|number| format!("{NQN}-{number}")).collect();
    names.iter().try_for_each(|nqn| nvmet.add_subsystem(nqn))?;
    names.insert(0, NQN.into());
    let shunt = binary::locate()?;
    let ask = |what: &str| -> Result<Value> {
        Ok(serde_json::from_str(&run!("{} {what} --json", shunt.display())?)?)
    };

    let log = ask(&format!("discover {ADDRESS}"))?;
    let records = log["records"].as_array().context("no records")?;
    let place = |record: &Value| json!([record["transport"], record["address"], record["service"]]);
    ensure!(records.iter().all(|record| place(record) == json!(["tcp", "127.0.0.1", "14420"])), "{log:#}");
    let subsystems = records.iter().filter(|record| record["kind"] == "nvm");
    let mut found: Vec<_> = subsystems.filter_map(|record| record["nqn"].as_str()).collect();
    found.sort_unstable();
    ensure!(found == names && records.iter().any(|record| record["kind"] == "discovery"), "{log:#}");

    let subsystem = ask(&format!("identify {ADDRESS} {NQN}"))?;
    let (namespace, block) = (&subsystem["namespaces"][0], nvmet.disk.block_size()?);
    let found = json!([
        subsystem["model"],
        subsystem["serial"],
        namespace["nsid"],
        namespace["uuid"],
        namespace["blocks"]
    ]);
    ensure!(found == json!(["Linux", "own-host", 3, UUID, nvmet.disk.bytes()? / block]), "{subsystem:#}");
    ensure!(ask(&format!("identify {ADDRESS} {NQN}-10"))?["namespaces"] == json!([]), "it has a namespace");
    Ok(())
}

fn it_reconnects_only_to_the_same_namespace(lab: &mut Lab) -> Result<()> {
    let nvmet = Nvmet::start(lab)?;
    // With a timer, the retries would wait for three of its timeouts.
    let mut host = connect_with(Digests { header: true, data: true }, true, 0)?;
    let data = fresh_bytes(4 << 20);
    let count = submit(&mut host, &data, write)?;
    host.send();
    nvmet.withdraw()?;
    // Those that went in their capsules may have been answered.
    for _ in 0..10 {
        host.poll()?;
        std::thread::sleep(Duration::from_millis(50));
    }
    nvmet.offer(NQN)?;
    collect(&mut host, count)?;
    nvmet.disk.expect(0, &data)?;
    ensure!(host.reconnections() == 1, "{} reconnections", host.reconnections());

    nvmet.withdraw()?;
    set(&Nvmet::namespace(), &[("enable", "0"), ("device_uuid", &UUID.replace('0', "1")), ("enable", "1")])?;
    nvmet.offer(NQN)?;
    let result = execute(&mut host, write(0), vec![0; 4096])?;
    ensure!(result == Err(Failure::Interrupted), "a write to another namespace ended with {result:?}");
    ensure!(host.poll() == Err(Error::NamespaceChanged), "{:?}", host.poll());
    nvmet.disk.expect(0, &data)
}

fn it_authenticates_to_the_kernels_target(lab: &mut Lab) -> Result<()> {
    const HOST: &str = "nqn.2026-12.org.example:own";
    let mut nvmet = Nvmet::start(lab)?;
    let (host, subsystem) =
        (Nvmet::path(&format!("hosts/{HOST}")), Nvmet::path(&format!("subsystems/{NQN}")));
    let (key, controller_key) = (new_key("--hmac=2")?, new_key("")?);
    nvmet.make(host.clone(), &[("dhchap_key", &key), ("dhchap_ctrl_key", &controller_key)])?;
    set(&subsystem, &[("attr_allow_any_host", "0")])?;
    nvmet.made.push(subsystem.join("allowed_hosts").join(HOST));
    symlink(&host, subsystem.join("allowed_hosts").join(HOST))?;
    let connect = |key: &str, controller_key: &str| {
        let mut options = Options::new(HOST.parse()?, [7; 16], NQN.parse()?);
        (options.dhchap_key, options.dhchap_ctrl_key) = (Some(key.parse()?), Some(controller_key.parse()?));
        options.keep_alive_ms = 120_000;
        anyhow::Ok(Host::connect(Link::kernel(), ADDRESS, &options))
    };
    for (hash, group) in [("sha256", "null"), ("sha384", "ffdhe2048"), ("sha512", "ffdhe4096")] {
        set(&host, &[("dhchap_hash", &format!("hmac({hash})")), ("dhchap_dhgroup", group)])?;
        let (mut host, data) = (connect(&key, &controller_key)?.context(group)?, fresh_bytes(4096));
        execute(&mut host, Op::Write { lba: 0, fua: true }, data.clone())??;
        nvmet.disk.expect(0, &data)?;
    }
    lab.expect_complaints(&["failure1", "authentication failed", "fatal error", "response mismatch"]);
    let refusal = connect(&key, &key)?.err();
    ensure!(matches!(refusal, Some(Error::Authentication(_))), "{refusal:?}");
    // The kernel may hang up before its refusal has gone out.
    let refusal = connect(&controller_key, &controller_key)?.err();
    ensure!(refusal.is_some() && lab.kernel_lines_with("response mismatch")? == 1, "{refusal:?}");
    Ok(())
}
