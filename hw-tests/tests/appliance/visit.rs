//! What a host and an administrator do with an appliance.

use std::net::{SocketAddr, TcpStream};
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shunt_dataplane::host::{Digests, Host, Link, Op, Options};
use shunt_hw_tests::lab::config::{IO_PORT, SUBSYSTEM, nqn};
use shunt_hw_tests::lab::network::SHUNT_ADDRESS;
use shunt_hw_tests::process::{Finished, STEP_LIMIT, capture, capture_within};
use shunt_hw_tests::rig::appliance::{Bus, DISK_FILE, LONG_LIMIT, MANAGEMENT_ADDRESS, Server};

use crate::kit::Kit;

pub const HOST_NQN: &str = "nqn.2026-12.org.example:outside";
const KNOCK: Duration = Duration::from_millis(200);
const SSH_PORT: u16 = 22;
/// The host key is learnt once, and must then never change.
const SSH_OPTIONS: &str = "-F none -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none \
    -o StrictHostKeyChecking=accept-new -o ServerAliveInterval=30 -o ConnectTimeout=60 -o LogLevel=error";
const DATA_BYTES: usize = 2 << 20;
/// The first fits a capsule.
const LENGTHS: [usize; 3] = [4096, 28 << 10, 96 << 10];

pub struct Visit {
    server: Server,
    key: PathBuf,
}

impl Deref for Visit {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Visit {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

impl Visit {
    /// Runs `test` with a copy of `image` in a machine that is still off. A failure quotes its logs.
    pub fn pay(kit: &Kit, image: &Path, bus: Bus, test: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut visit = Self { key: kit.key()?, server: Server::new(image, bus)? };
        test(&mut visit).map_err(|error| {
            let journal = visit.shell("journalctl -b -n 80; shunt stats; true").unwrap_or_default();
            anyhow::anyhow!("{error:#}\n{}\n---- the journal ----\n{journal}", visit.last_words())
        })
    }

    pub fn await_target(&mut self) -> Result<()> {
        self.eventually("its target's answer", |_| knock(SHUNT_ADDRESS, IO_PORT).map(drop))
    }

    pub fn await_ssh(&mut self) -> Result<()> {
        self.eventually("an answer to SSH", |_| knock(MANAGEMENT_ADDRESS, SSH_PORT).map(drop))
    }

    pub fn attempt(&self, script: &str) -> Result<Finished> {
        let mut ssh = Command::new("ssh");
        ssh.args(SSH_OPTIONS.split_whitespace()).arg("-i").arg(&self.key);
        ssh.arg(format!("-oUserKnownHostsFile={}", self.path("known_hosts").display()));
        capture_within(LONG_LIMIT, ssh.args([&format!("root@{MANAGEMENT_ADDRESS}"), script]))
    }

    pub fn shell(&self, script: &str) -> Result<String> {
        Ok(self.attempt(script)?.success()?.trim().into())
    }

    pub fn json(&self, script: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.shell(script)?)?)
    }

    pub fn reboot(&mut self) -> Result<()> {
        // The connection may end before the command does.
        self.attempt("systemctl reboot")?;
        self.await_reboot()
    }

    /// Where a partition of the boot disk begins, in bytes.
    pub fn partition(&self, name: &str) -> Result<u64> {
        let table =
            capture(Command::new("/usr/sbin/sfdisk").arg("--json").arg(self.path(DISK_FILE)))?.success()?;
        let table: Value = serde_json::from_str(&table)?;
        let mut partitions = table["partitiontable"]["partitions"].as_array().into_iter().flatten();
        let start = partitions.find(|own| own["name"] == name).and_then(|own| own["start"].as_u64());
        Ok(512 * start.with_context(|| format!("no {name} in {table:#}"))?)
    }

    /// Runs one of mtools on the configuration's partition, as another computer would see it.
    pub fn mtool(&self, tool: &str, arguments: &[&str]) -> Result<String> {
        let partition = format!("{DISK_FILE}@@{}", self.partition("shunt-config")?);
        capture(Command::new(tool).args(["-i", &partition]).args(arguments).current_dir(self.path("")))?
            .success()
    }
}

pub fn knock(address: &str, port: u16) -> Result<TcpStream> {
    let address = SocketAddr::new(address.parse()?, port);
    Ok(TcpStream::connect_timeout(&address, KNOCK).inspect_err(|_| sleep(KNOCK / 2))?)
}

/// How a host reaches a namespace.
#[derive(Clone)]
pub struct Route {
    address: SocketAddr,
    pub options: Options,
}

impl Route {
    pub fn to(address: &str, subsystem: &str) -> Result<Self> {
        let mut options = Options::new(HOST_NQN.parse()?, [7; 16], nqn(subsystem).parse()?);
        options.digests = Digests { header: true, data: true };
        // An emulated CPU may keep either end waiting for long.
        (options.keep_alive_ms, options.reconnect_ms) = (120_000, 0);
        // All of a deposit is submitted at once.
        options.depth = 128;
        Ok(Self { address: SocketAddr::new(address.parse()?, IO_PORT), options })
    }

    pub fn connect(&self) -> Result<Host> {
        Ok(Host::connect(Link::kernel(), self.address, &self.options)?)
    }
}

/// What a host wrote, and to which disk.
pub struct Deposit {
    pub route: Route,
    identity: String,
    pub data: Vec<u8>,
}

impl Deposit {
    /// On the drive of [`Kit::config`].
    pub fn make() -> Result<Self> {
        Self::make_by(Route::to(SHUNT_ADDRESS, SUBSYSTEM)?, DATA_BYTES)
    }

    /// The host does not shut down: a flush is all that it may rely on.
    pub fn make_by(route: Route, bytes: usize) -> Result<Self> {
        let mut host = route.connect()?;
        ensure!(host.namespace().uuid.is_some(), "the namespace has no UUID");
        let mut data = vec![0; bytes];
        fastrand::fill(&mut data);
        transfer(&mut host, &data, |lba| Op::Write { lba, fua: false })?;
        host.submit(0, Op::Flush, Vec::new(), 0)?;
        host.wait(STEP_LIMIT)?;
        host.completion().context("the flush does not complete")?.result?;
        let deposit = Self { route, identity: identity(&host), data };
        deposit.check()?;
        Ok(deposit)
    }

    pub fn check(&self) -> Result<()> {
        let mut host = self.route.connect()?;
        ensure!(identity(&host) == self.identity, "{} has become {}", self.identity, identity(&host));
        let read = transfer(&mut host, &vec![0; self.data.len()], |lba| Op::Read { lba })?;
        ensure!(read == self.data, "the host reads other data than it wrote");
        Ok(host.shut_down()?)
    }
}

fn identity(host: &Host) -> String {
    format!("{:?} of {}", host.namespace(), host.controller().serial)
}

/// Sends all of `data` in commands of each length, and returns what their buffers then hold.
fn transfer(host: &mut Host, data: &[u8], op: fn(u64) -> Op) -> Result<Vec<u8>> {
    let (mut offset, mut count) = (0, 0);
    while offset < data.len() {
        let length = LENGTHS[count % LENGTHS.len()].min(host.controller().max_transfer as usize);
        let piece = &data[offset..data.len().min(offset + length)];
        let lba = offset as u64 / u64::from(host.namespace().block_size);
        host.submit(0, op(lba), piece.into(), offset as u64)?;
        (offset, count) = (offset + piece.len(), count + 1);
    }
    let mut result = vec![0; data.len()];
    for _ in 0..count {
        host.wait(STEP_LIMIT)?;
        let done = host.completion().context("a command does not complete")?;
        done.result?;
        result[done.tag as usize..][..done.buffer.len()].copy_from_slice(&done.buffer);
    }
    Ok(result)
}
