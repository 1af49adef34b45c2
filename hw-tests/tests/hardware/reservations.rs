//! Two hosts fence each other with `nvme resv-*`.
//!
//! One kernel plays both, and takes them for two paths to one disk. So each command goes to its host's
//! controller device, and ANA keeps the block layer on the first host's path.

use std::path::Path;

use anyhow::{Result, ensure};
use nix::errno::Errno;
use serde_json::Value;
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::config::Transport::{Kernel, Xdp};
use shunt_hw_tests::lab::config::{Backend, SUBSYSTEM};
use shunt_hw_tests::lab::events::{Events, RESERVATION_LOG_AVAILABLE};
use shunt_hw_tests::lab::host::{Controller, Host, LOST_PATH_COMPLAINTS, nvme_json};
use shunt_hw_tests::lab::load::Load;
use shunt_hw_tests::run;

use crate::multipath::{two_ports, wait_for_state};
use crate::status::{self, RESERVATION_CONFLICT};
use crate::{cases, fresh_bytes, payload};

cases![two_hosts_fence_each_other, a_fence_stops_a_running_writer, a_fence_outlasts_a_kill];

pub const WRITE_EXCLUSIVE: u8 = 1;
const EXCLUSIVE_ACCESS: u8 = 2;
const WRITE_EXCLUSIVE_REGISTRANTS_ONLY: u8 = 3;

pub const ACQUIRE: u8 = 0;
pub const PREEMPT: u8 = 1;
pub const PREEMPT_AND_ABORT: u8 = 2;

/// The kind of a notification.
const REGISTRATION_PREEMPTED: u8 = 1;
/// The start of the disk, which the hosts fight over.
const CONTESTED_BYTES: usize = 64 << 10;

pub struct Node<'a> {
    pub host: Host,
    pub controller: Controller,
    pub key: u64,
    pub folder: &'a Path,
}

impl Node<'_> {
    /// Arguments for nvme-cli.
    pub fn command(&self, name: &str, options: &str) -> String {
        format!("{name} {} --namespace-id=1 {options}", self.controller.device())
    }

    pub fn register(&self, options: &str) -> Result<()> {
        run!("nvme {} {options}", self.command("resv-register", &format!("--nrkey={}", self.key))).map(drop)
    }

    pub fn acquire(&self, action: u8, kind: u8, victim_key: u64) -> String {
        let options = format!("--crkey={} --prkey={victim_key} --racqa={action} --rtype={kind}", self.key);
        self.command("resv-acquire", &options)
    }

    fn write(&self, data: &[u8]) -> Result<String> {
        let blocks = data.len() / self.controller.disk(1)?.block_size()?;
        Ok(self.command("write", &format!("--block-count={} {}", blocks - 1, payload(self.folder, data)?)))
    }

    /// Returns what it wrote.
    pub fn can_write(&self) -> Result<Vec<u8>> {
        let data = fresh_bytes(CONTESTED_BYTES);
        run!("nvme {}", self.write(&data)?)?;
        Ok(data)
    }

    pub fn cannot_write(&self) -> Result<()> {
        status::expect(RESERVATION_CONFLICT, &self.write(&fresh_bytes(CONTESTED_BYTES))?)
    }

    fn read(&self) -> String {
        self.command("read", "--block-count=0 --data-size=512 --data=/dev/null")
    }

    /// It is an error unless this node's report shows `holder` alone, with a reservation of this kind.
    pub fn sees_only(&self, holder: &Node, kind: u8) -> Result<Value> {
        let report = nvme_json(&self.command("resv-report", "--eds"))?;
        let entry = &report["regctlext"][0];
        let is_holder =
            entry["rkey"] == holder.key && entry["rcsts"] == 1 && entry["hostid"] == holder.host.id();
        ensure!(report["rtype"] == kind && report["regctl"] == 1 && is_holder, "{report:#}");
        Ok(report)
    }
}

fn start<'a>(lab: &mut Lab<'a>, top_keys: &str, backend: Backend) -> Result<[Node<'a>; 2]> {
    lab.shunt.serve(&two_ports(lab.config().line(top_keys), backend).allow(Host::PARTNER))?;
    lab.expect_complaints(&["using deprecated NVME_IOCTL_IO_CMD"]);
    let node = |host: Host, transport, key, state| -> Result<Node> {
        let controller = host.connect(transport, SUBSYSTEM, "")?;
        wait_for_state(&controller, state)?;
        controller.disk(1)?;
        Ok(Node { host, controller, key, folder: lab.folder })
    };
    Ok([node(Host::KNOWN, Xdp, 0xa1, "optimized")?, node(Host::PARTNER, Kernel, 0xb2, "non-optimized")?])
}

fn two_hosts_fence_each_other(lab: &mut Lab) -> Result<()> {
    let [first, second] = start(lab, "", Backend::Ram)?;
    first.register("")?;
    second.register("")?;
    run!("nvme {}", first.acquire(ACQUIRE, WRITE_EXCLUSIVE, 0))?;
    status::expect(RESERVATION_CONFLICT, &second.acquire(ACQUIRE, WRITE_EXCLUSIVE, 0))?;
    first.can_write()?;
    second.cannot_write()?;
    run!("nvme {}", second.read())?;

    let events = Events::from_now()?;
    run!("nvme {}", second.acquire(PREEMPT, EXCLUSIVE_ACCESS, first.key))?;
    events.expect(&first.controller, RESERVATION_LOG_AVAILABLE)?;
    let notice = nvme_json(&format!("resv-notif-log {}", first.controller.device()))?;
    ensure!(notice["rn_log_type"] == REGISTRATION_PREEMPTED && notice["NSID"] == 1, "{notice:#}");
    first.sees_only(&second, EXCLUSIVE_ACCESS)?;
    first.cannot_write()?;
    status::expect(RESERVATION_CONFLICT, &first.read())?;
    // A fenced host must register again before it can strike back.
    status::expect(RESERVATION_CONFLICT, &first.acquire(PREEMPT, WRITE_EXCLUSIVE, second.key))?;

    first.register("")?;
    run!("nvme {}", first.acquire(PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, second.key))?;
    let data = first.can_write()?;
    second.cannot_write()?;
    first.controller.disk(1)?.expect(0, &data)?;

    run!(
        "nvme {} --rtype={WRITE_EXCLUSIVE}",
        first.command("resv-release", &format!("--crkey={}", first.key))
    )?;
    second.can_write().map(drop)
}

fn a_fence_stops_a_running_writer(lab: &mut Lab) -> Result<()> {
    let [first, second] = start(lab, "cores = [0, 1]", Backend::Drive(lab.hardware.first_drive()))?;
    lab.expect_complaints(&["reservation conflict error", "(sct 0x0 / sc 0x83)", "callbacks suppressed"]);
    first.register("")?;
    second.register("")?;
    run!("nvme {}", first.acquire(ACQUIRE, WRITE_EXCLUSIVE_REGISTRANTS_ONLY, 0))?;
    let disk = first.controller.disk(1)?;
    let mut writer = Load::start_writing(&disk, CONTESTED_BYTES)?;
    writer.runs_through(&first.controller)?;

    run!("nvme {}", second.acquire(PREEMPT_AND_ABORT, WRITE_EXCLUSIVE_REGISTRANTS_ONLY, first.key))?;
    let data = second.can_write()?;
    let errno = Errno::from_raw(writer.failure()?);
    ensure!(errno == Errno::EBADE, "the writer ended with {errno}, not with a reservation conflict");
    disk.expect(0, &data)
}

fn a_fence_outlasts_a_kill(lab: &mut Lab) -> Result<()> {
    let backend = Backend::File("namespace.img");
    let [first, second] = start(lab, "", backend)?;
    lab.expect_complaints(LOST_PATH_COMPLAINTS);
    // This asks for persistence through power loss.
    first.register("--cptpl=3")?;
    second.register("")?;
    run!("nvme {}", first.acquire(ACQUIRE, WRITE_EXCLUSIVE, 0))?;
    run!("nvme {}", second.acquire(PREEMPT, WRITE_EXCLUSIVE, first.key))?;
    lab.shunt.kill()?;
    [first, second].into_iter().try_for_each(|node| node.controller.wait_until_gone())?;

    let [first, second] = start(lab, "", backend)?;
    let report = first.sees_only(&second, WRITE_EXCLUSIVE)?;
    ensure!(report["ptpls"] == 1, "persistence is off after a restart: {report:#}");
    let data = second.can_write()?;
    first.cannot_write()?;
    first.controller.disk(1)?.expect(0, &data)
}
