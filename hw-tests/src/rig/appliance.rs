//! Boots the appliance's image under UEFI. Unlike the guest of the other tests it is seen only from outside:
//! by its disks, its serial port and its NICs.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use super::boot::{BOOT_ATTEMPTS, NETWORK};
use super::machine::Machine;
use super::{QEMU, missing};
use crate::lab::network::{HOST_ADDRESS, PREFIX_LENGTH};
use crate::process::{Process, capture, capture_within, wait_for};
use crate::run;

/// As `Machine` names its devices.
pub const STORAGE_MAC: &str = "02:00:00:00:00:08";
pub const MANAGEMENT_MAC: &str = "02:00:00:00:00:09";
pub const DRIVE_SERIAL: &str = "emulated0";
pub const DRIVE_FILE: &str = "drive0n1.img";
pub const MANAGEMENT_ADDRESS: &str = "198.51.100.10";
const ADMINISTRATOR_ADDRESS: &str = "198.51.100.2";

pub const DISK_FILE: &str = "disk.img";
/// For a boot, an upgrade or a trial, on an emulated CPU of a busy machine.
pub const LONG_LIMIT: Duration = Duration::from_secs(10 * 60);
const CONSOLE_LIMIT: Duration = Duration::from_secs(3 * 60);
const BUILD_LIMIT: Duration = Duration::from_secs(30 * 60);
const FIRMWARE: &str = "/usr/share/OVMF/OVMF_CODE_4M.fd";
const FIRMWARE_VARIABLES: &str = "/usr/share/OVMF/OVMF_VARS_4M.fd";

/// A reboot ends QEMU, so that a test sees each one.
const ARGUMENTS: &str = "-nodefaults -display none -no-reboot -device VGA \
    -chardev socket,id=serial,path=serial.sock,server=on,wait=off,logfile=console.log -serial chardev:serial";

/// Why the appliance cannot be built or booted here, if it cannot.
pub fn obstacle() -> Option<String> {
    let firmware =
        || (!Path::new(FIRMWARE).exists()).then(|| "OVMF is missing (`make test` installs it)".into());
    super::obstacle().or_else(|| missing(&["mksquashfs", "mcopy", "ssh"])).or_else(firmware)
}

/// Does what `make image` does.
pub fn build(binary: &Path, image: &Path, config: Option<&Path>) -> Result<()> {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ctl/image/build.sh"));
    capture_within(BUILD_LIMIT, script.arg(binary).arg(image).args(config))?.success().map(drop)
}

pub fn copy_sparse(from: &Path, to: &Path) -> Result<()> {
    capture(Command::new("cp").arg("--sparse=always").args([from, to]))?.success().map(drop)
}

/// What the boot disk hangs on.
#[derive(Clone, Copy, Debug)]
pub enum Bus {
    Sata,
    Usb,
    Nvme,
    Virtio,
}

impl Bus {
    fn device(self) -> &'static str {
        match self {
            Self::Sata => "ide-hd,bus=ide.0",
            Self::Usb => "qemu-xhci -device usb-storage",
            Self::Nvme => "nvme,serial=boot",
            Self::Virtio => "virtio-blk-pci",
        }
    }
}

/// The machine, its files, and the switch that joins it to the calling thread.
pub struct Server {
    folder: TempDir,
    qemu: Option<Process>,
    pub bus: Bus,
    pub has_drive: bool,
    /// Shown to the appliance as a read-only disk, with the serial number `parcel`.
    pub parcel: Option<PathBuf>,
}

impl Server {
    /// Moves the calling thread to a network namespace of its own, for good.
    pub fn new(image: &Path, bus: Bus) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("shunt-appliance-").tempdir_in("/var/tmp")?;
        let machine = Machine::appliance();
        copy_sparse(image, &folder.path().join(DISK_FILE))?;
        for (name, bytes) in machine.drive_files() {
            File::create(folder.path().join(name))?.set_len(bytes)?;
        }
        unshare(CloneFlags::CLONE_NEWNET).context("cannot get a network namespace")?;
        let taps = machine.taps().join(" ");
        capture(Command::new("sh").args(["-c", NETWORK, "network.sh", &taps, "true"]))?.success()?;
        for address in [HOST_ADDRESS, ADMINISTRATOR_ADDRESS] {
            run!("ip address add {address}/{PREFIX_LENGTH} dev switch")?;
        }
        Ok(Self { folder, qemu: None, bus, has_drive: true, parcel: None })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the moment.
    pub fn power_on(&mut self) -> Result<Instant> {
        ensure!(self.qemu.is_none(), "the power is on");
        let machine =
            if self.has_drive { Machine::appliance() } else { Machine::appliance().without_drives() };
        // The image must boot on firmware that has never seen it.
        fs::copy(FIRMWARE_VARIABLES, self.path("variables.fd"))?;
        File::create(self.path("console.log"))?;
        let mut disks = format!(
            "-drive if=pflash,format=raw,readonly=on,file={FIRMWARE} -drive if=pflash,format=raw,file=variables.fd \
             -drive id=boot,file={DISK_FILE},if=none,format=raw,cache=unsafe -device {},drive=boot,bootindex=0",
            self.bus.device()
        );
        if let Some(parcel) = &self.parcel {
            disks += &format!(
                " -drive id=parcel,file={},if=none,format=raw,readonly=on \
                 -device virtio-blk-pci,drive=parcel,serial=parcel",
                parcel.display()
            );
        }
        let log = File::create(self.path("qemu.log"))?;
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", QEMU]).args(machine.qemu_arguments());
        qemu.args(ARGUMENTS.split_whitespace()).args(disks.split_whitespace());
        self.qemu =
            Some(Process::spawn(qemu.current_dir(&self.folder).stdout(log.try_clone()?).stderr(log))?);
        Ok(Instant::now())
    }

    /// Powers on, and again if the emulated kernel dies or hangs before the console is up. That would use up a
    /// trial, so it is not for one.
    pub fn boot(&mut self) -> Result<Instant> {
        for attempt in 1..=BOOT_ATTEMPTS {
            let start = self.power_on()?;
            let is_up = wait_for("the console", CONSOLE_LIMIT, || {
                let exit = self.qemu.as_mut().context("the power is off")?.exit_status()?;
                ensure!(exit.is_none(), "the machine stopped before its console was up");
                Ok(self.log("console.log").contains("management").then_some(start))
            });
            match is_up {
                Ok(start) => return Ok(start),
                Err(error) => eprintln!("Boot {attempt} of {BOOT_ATTEMPTS} failed: {error}"),
            }
            self.cut_power();
        }
        bail!("the appliance does not boot")
    }

    /// Loses all that the machine has not handed to its disks.
    pub fn cut_power(&mut self) {
        self.qemu = None;
    }

    /// Leaves the power off.
    pub fn await_reboot(&mut self) -> Result<()> {
        let status = self.qemu.take().context("the power is off")?.wait(LONG_LIMIT)?;
        ensure!(status.success(), "QEMU ended with {status}");
        Ok(())
    }

    /// Polls until `probe` succeeds, but not beyond a reboot.
    pub fn eventually<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        let mut last = String::new();
        wait_for(what, LONG_LIMIT, || {
            let exit = self.qemu.as_mut().context("the power is off")?.exit_status()?;
            ensure!(exit.is_none(), "the machine stopped before {what}");
            Ok(probe(self).inspect_err(|error| last = format!("{error:#}")).ok())
        })
        .with_context(|| format!("last of all, {last}"))
    }

    /// Waits for words on the serial console. A full-screen view need not send the spaces between them.
    pub fn await_console(&mut self, words: &[&str]) -> Result<()> {
        self.eventually("its console's text", |server| {
            let console = server.log("console.log");
            let absent: Vec<_> = words.iter().filter(|word| !console.contains(**word)).collect();
            ensure!(absent.is_empty(), "the console lacks {absent:?}");
            Ok(())
        })
    }

    /// Types on the serial console as soon as it shows `prompt`.
    pub fn answer_console(&mut self, prompt: &str, keys: &str) -> Result<()> {
        let mut serial = self
            .eventually("its serial port", |server| Ok(UnixStream::connect(server.path("serial.sock"))?))?;
        // The port stalls unless someone reads it. That ends with QEMU.
        let mut output = serial.try_clone()?;
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        self.await_console(&[prompt])?;
        Ok(serial.write_all(keys.as_bytes())?)
    }

    /// For the report of a failure.
    pub fn last_words(&self) -> String {
        let console = self.log("console.log");
        let tail = &console[console.floor_char_boundary(console.len().saturating_sub(6000))..];
        format!("---- QEMU's output ----\n{}---- the console's end ----\n{tail:?}", self.log("qemu.log"))
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }
}
