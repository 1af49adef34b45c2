//! `shunt init`

use std::path::Path;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use shunt_dataplane::config::Nqn;
use uuid::Uuid;

use super::drive::{Drive, Machine};
use super::nics::{self, Nic};
use super::writing::{self, Entry, PUBLIC, comment};
use super::{Common, Report};
use crate::appliance;
use crate::config::{Management, Settings, parse_interface};

const MAX_SERIAL_LEN: usize = 20;

#[derive(Args)]
pub struct Init {
    #[command(flatten)]
    pub(super) common: Common,
    #[command(flatten)]
    choices: Choices,
}

#[derive(Args, Default)]
pub struct Choices {
    /// The NIC to serve on [default: the fastest that has a carrier]
    #[arg(long)]
    pub interface: Option<String>,
    /// An address for shunt alone, such as 192.0.2.10/24
    #[arg(long, default_value = "dhcp")]
    pub address: String,
    /// The subsystem's name [default: a new one]
    #[arg(long, value_name = "SUBNQN")]
    pub nqn: Option<Nqn>,
    /// A host that may connect; may be repeated
    #[arg(long = "host", value_name = "HOSTNQN")]
    pub hosts: Vec<Nqn>,
    #[arg(skip)]
    pub allow_any_host: bool,
}

/// A valid configuration that has not been written.
pub struct Draft {
    pub text: String,
    pub settings: Settings,
    pub nqn: String,
    /// For each drive, whether it is served.
    pub verdicts: Vec<String>,
    nics: Vec<Nic>,
    drives: Vec<Drive>,
}

impl Init {
    pub(super) fn run(&self, root: &Path) -> Result<Report> {
        let file = self.common.file();
        let Draft { text, settings, nqn, verdicts, nics, drives } = self.choices.draft(root, file)?;
        writing::create(file, &text, PUBLIC)?;
        let mut lines: Vec<_> = nics.iter().map(Nic::summary).chain(verdicts).collect();
        lines.extend(settings.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.push(format!("wrote {}, with the subsystem {nqn}", file.display()));
        lines.push(match appliance::management(root) {
            Some(_) => "read it, and then run `systemctl restart shunt`".into(),
            None => "read it, and then run `shunt drive attach`, `shunt check` and `shunt serve`".into(),
        });
        let json = json!({
            "file": file.to_string_lossy(), "nqn": nqn, "nics": nics, "drives": drives, "warnings": settings.warnings
        });
        Ok(Report { lines, json })
    }
}

impl Choices {
    pub fn draft(&self, root: &Path, file: &Path) -> Result<Draft> {
        let (machine, management) = (Machine::under(root), appliance::management(root));
        let (nics, drives) = (nics::find(root), machine.drives());
        let nqn = match &self.nqn {
            Some(nqn) => nqn.to_string(),
            None => format!("nqn.2014-08.org.nvmexpress:uuid:{}", Uuid::new_v4()),
        };
        let mut text =
            comment("shunt's configuration. `shunt check` validates it, and `shunt apply` takes up edits.");
        // On the appliance, an upgrade's kernel may name NICs anew.
        text += &self.ports(&nics, management.is_some());
        text += "\n# What hosts connect to.\n";
        let subsystem = Entry::new("subsystem").key("nqn", &nqn);
        text += subsystem.optional("allow_any_host", self.allow_any_host.then_some(true)).text();
        text += "\n# Who may connect. A Linux host has its name in /etc/nvme/hostnqn.\n";
        let host = |nqn: &str| Entry::new("subsystem.host").key("nqn", nqn);
        self.hosts.iter().for_each(|nqn| text += host(nqn.as_str()).text());
        if self.hosts.is_empty() {
            text += &host("nqn.2014-08.org.nvmexpress:uuid:...").commented_out();
        }
        let mut verdicts = Vec::new();
        for (nsid, drive) in (1..).zip(&drives) {
            let (entry, obstacle) = (namespace(nsid, drive, &drives), machine.sign_of_owner(drive));
            let verdict =
                obstacle.as_ref().map_or("to be served".into(), |why| format!("left out, as {why}"));
            let line = format!("{}: {verdict}", drive.summary());
            text += &format!("\n{}", comment(&line));
            if drive.nsids.len() > 1 {
                text += &comment(&format!("`drive_nsid` picks one of its namespaces, {:?}.", drive.nsids));
            }
            if obstacle.is_some() && drive.in_use.is_none() {
                text += "# Uncomment this if hosts may read and overwrite what is on it.\n";
            }
            text += &if obstacle.is_some() { entry.commented_out() } else { entry.text().into() };
            verdicts.push(line);
        }
        if drives.is_empty() {
            let path = if management.is_some() { "/dev/md0" } else { "/srv/disk.img" };
            let file = Entry::new("subsystem.namespace").key("backend", "file").key("path", path);
            text += "\n# No NVMe drive was found. A file or a block device can be served too.\n";
            text += &file.optional("size", management.is_none().then_some("10GiB")).commented_out();
        }
        if let Some(mut kept) = management.filter(|own| *own != Management::default()) {
            // The port takes the only NIC, which would leave SSH with no address.
            if let [only] = &nics[..] {
                kept.interface = kept.interface.or(parse_interface(&only.mac));
            }
            text += &format!("\n# As it was before.\n{}", kept.text());
        }
        let settings = Settings::parse(file, &text).context("nothing was written")?;
        Ok(Draft { text, settings, nqn, verdicts, nics, drives })
    }

    fn ports(&self, nics: &[Nic], by_mac: bool) -> String {
        let xdp = |interface: &str, address: &str| {
            let mac = nics.iter().find(|nic| by_mac && nic.name == interface).map(|nic| nic.mac.as_str());
            Entry::new("port")
                .key("name", interface)
                .key("transport", "xdp")
                .key("interface", mac.unwrap_or(interface))
                .key("address", address)
        };
        let best = nics.first().filter(|nic| nic.master.is_none()).map(|nic| nic.name.as_str());
        let chosen = self.interface.as_deref().or(best);
        let mut text = String::from("\n");
        match chosen {
            Some(interface) => {
                text += "# The address is shunt's alone, not one that the kernel has: \"192.0.2.10/24\", or \"dhcp\".\n";
                text.extend(
                    nics.iter().filter(|nic| nic.name == interface).map(|nic| comment(&nic.summary())),
                );
                text += xdp(interface, &self.address).text();
            }
            None => {
                let address = self.address.split('/').next().filter(|own| !own.eq_ignore_ascii_case("dhcp"));
                text +=
                    "# No NIC is free for AF_XDP, so this port uses the kernel's sockets and addresses.\n";
                text += Entry::new("port")
                    .key("transport", "kernel")
                    .key("address", address.unwrap_or("0.0.0.0"))
                    .text();
            }
        }
        for nic in nics.iter().filter(|nic| Some(nic.name.as_str()) != chosen) {
            text += &format!("\n{}{}", comment(&nic.summary()), xdp(&nic.name, "dhcp").commented_out());
        }
        text
    }
}

fn namespace(nsid: i64, drive: &Drive, all: &[Drive]) -> Entry {
    let names_it = |serial: &&String| {
        let fits = serial.len() <= MAX_SERIAL_LEN && serial.bytes().all(|b| (b' '..=b'~').contains(&b));
        fits && all.iter().filter(|other| other.serial == drive.serial).count() == 1
    };
    let entry = Entry::new("subsystem.namespace").key("nsid", nsid).key("uuid", Uuid::new_v4().to_string());
    let entry = match drive.serial.as_ref().filter(names_it) {
        Some(serial) => entry.key("backend", "nvme").key("serial", serial),
        None => entry.key("backend", "nvme").key("pci", &drive.address),
    };
    let first = drive.nsids.first().filter(|_| drive.nsids.len() > 1);
    entry.optional("drive_nsid", first.map(|&nsid| i64::from(nsid)))
}
