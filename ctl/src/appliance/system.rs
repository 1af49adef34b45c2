//! All that the appliance's commands do beyond reading and writing files.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

pub trait System {
    /// Returns what the program printed.
    fn run(&self, program: &str, arguments: &[&str]) -> Result<String>;
    fn mount_fat(&self, device: &Path, folder: &Path, is_writable: bool) -> Result<()>;
    fn unmount(&self, folder: &Path) -> Result<()>;
    fn bring_up(&self, nic: &str) -> Result<()>;
    /// A thread that has ended is no failure.
    fn confine(&self, thread: i32, cpus: &[usize]);
}

pub struct Running;

impl System for Running {
    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {program}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{program} {}` failed: {}", arguments.join(" "), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn mount_fat(&self, device: &Path, folder: &Path, is_writable: bool) -> Result<()> {
        // A command that was killed may have left it there.
        let _ = umount(folder);
        let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME;
        flags.set(MsFlags::MS_RDONLY, !is_writable);
        mount(Some(device), folder, Some("vfat"), flags, Some("umask=077"))
            .context("cannot mount the SHUNT partition")
    }

    fn unmount(&self, folder: &Path) -> Result<()> {
        umount(folder).context("cannot unmount the SHUNT partition")
    }

    fn bring_up(&self, nic: &str) -> Result<()> {
        crate::netlink::bring_up(nic)
    }

    fn confine(&self, thread: i32, cpus: &[usize]) {
        let mut set = CpuSet::new();
        let _ = (cpus.iter().try_for_each(|&cpu| set.set(cpu)))
            .and_then(|()| sched_setaffinity(Pid::from_raw(thread), &set));
    }
}
