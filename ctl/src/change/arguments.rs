//! The command lines that change a configuration.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, value_parser};
use shunt_dataplane::config::{AnaState, DEFAULT_ANA_GROUP, Drive, MAX_ANA_GROUP, Nqn, PciAddress};
use uuid::Uuid;

use crate::config::{MAX_NSID, parse_size};
use crate::flags::Common;

#[derive(Subcommand)]
pub enum Change {
    /// Make a running target match its file
    Apply(Manner),
    /// Add or remove a subsystem, in the file and on a running target
    #[command(subcommand)]
    Subsystem(SubsystemChange),
    /// Add or remove a port, or choose the subsystems that it serves
    #[command(subcommand)]
    Port(PortChange),
    /// Add, remove or resize a namespace, in the file and on a running target
    #[command(subcommand)]
    Namespace(NamespaceChange),
    /// Allow or revoke a host, in the file and on a running target
    #[command(subcommand)]
    Host(HostChange),
    /// Steer multipath hosts, in the file and on a running target
    #[command(subcommand)]
    Ana(AnaChange),
    /// Limit IOPS or bandwidth, in the file and on a running target
    #[command(subcommand)]
    Limit(super::limit::LimitChange),
    /// The second half of `shunt drive replace`.
    #[command(skip)]
    Replace(Replacement),
    /// The part of `shunt key` that changes the file.
    #[command(skip)]
    Key(super::KeyChange),
}

pub struct Replacement {
    pub(super) subject: Subject,
    pub(super) nsid: u32,
    pub(super) drive: Drive,
}

impl Replacement {
    pub fn change(file: &Path, json: bool, subsystem: Nqn, nsid: u32, drive: Drive) -> Change {
        let manner = Manner { common: Common::new(file, json), dry_run: false, is_quiet: false };
        Change::Replace(Self { subject: Subject { manner, subsystem }, nsid, drive })
    }
}

impl Change {
    /// For a command that has its own report.
    pub fn quiet_resize(file: &Path, subsystem: Nqn, nsid: u32, size: Size) -> Self {
        let manner = Manner { common: Common::new(file, false), dry_run: false, is_quiet: true };
        Self::Namespace(NamespaceChange::Resize { subject: Subject { manner, subsystem }, nsid, size })
    }
}

#[derive(Subcommand)]
pub enum SubsystemChange {
    /// Add a subsystem, which admits no host yet
    Add {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        entry: NewSubsystem,
    },
    /// Remove a subsystem that has no namespace, and disconnect its hosts
    Remove(Subject),
}

#[derive(Subcommand)]
pub enum PortChange {
    /// Add a port
    Add {
        #[command(flatten)]
        manner: Manner,
        #[command(flatten)]
        entry: Box<NewPort>,
    },
    /// Remove a port, and close its connections
    Remove {
        #[command(flatten)]
        manner: Manner,
        /// The port's name
        name: String,
    },
    /// Serve a subsystem on a port
    Offer(Route),
    /// Stop serving a subsystem on a port, and disconnect the hosts that came through it
    Withdraw(Route),
}

#[derive(Subcommand)]
pub enum NamespaceChange {
    /// Add a namespace
    Add {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        entry: Box<NewNamespace>,
    },
    /// Remove a namespace; a drive, volume, file or pool keeps its data, and ram loses it
    Remove {
        #[command(flatten)]
        subject: Subject,
        /// The namespace id
        #[arg(value_parser = nsid())]
        nsid: u32,
    },
    /// Grow a namespace
    Resize {
        #[command(flatten)]
        subject: Subject,
        /// The namespace id
        #[arg(value_parser = nsid())]
        nsid: u32,
        /// The new size, such as 2GiB
        #[arg(value_parser = size)]
        size: Size,
    },
}

#[derive(Subcommand)]
pub enum HostChange {
    /// Let a host connect
    Allow(Admission),
    /// Disconnect a host, and keep it out
    Revoke(Admission),
}

#[derive(Subcommand)]
pub enum AnaChange {
    /// Set the state of an ANA group on a port
    Set {
        #[command(flatten)]
        subject: Subject,
        /// The port's name
        #[arg(long, value_name = "NAME")]
        port: String,
        /// The ANA group
        #[arg(long, default_value_t = DEFAULT_ANA_GROUP, value_parser = ana_group())]
        group: u32,
        #[arg(ignore_case = true, value_parser = ana_state())]
        state: AnaState,
    },
}

#[derive(Args)]
pub struct Manner {
    #[arg(skip)]
    pub is_quiet: bool,
    #[command(flatten)]
    pub common: Common,
    /// List what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Route {
    #[command(flatten)]
    pub subject: Subject,
    /// The port's name
    #[arg(value_name = "NAME")]
    pub port: String,
}

#[derive(Args)]
pub struct NewSubsystem {
    /// Its serial number [default: a new one]
    #[arg(long)]
    pub serial: Option<String>,
    /// Admit every host
    #[arg(long)]
    pub allow_any_host: bool,
    /// Serve it only on this port; may be repeated
    #[arg(long = "port", value_name = "NAME")]
    pub ports: Vec<String>,
}

#[derive(Args)]
pub struct NewPort {
    /// What subsystems and commands call it
    pub name: String,
    /// AF_XDP and shunt's own TCP, ordinary sockets, or RDMA
    #[arg(long, ignore_case = true, value_parser = ["xdp", "kernel", "rdma"])]
    pub transport: String,
    /// For xdp, shunt's own with its prefix, or dhcp; otherwise one of this machine's
    #[arg(long)]
    pub address: String,
    /// For xdp, the NIC's name or MAC address
    #[arg(long)]
    pub interface: Option<String>,
    /// For xdp, the NIC that takes over; ports on one interface name the same
    #[arg(long, value_name = "INTERFACE")]
    pub backup_interface: Option<String>,
    /// For xdp, the router
    #[arg(long)]
    pub gateway: Option<String>,
    /// For xdp, the 802.1Q id
    #[arg(long)]
    pub vlan: Option<u16>,
    /// The port number for I/O [default: 4420]
    #[arg(long, value_name = "NUMBER")]
    pub port: Option<u16>,
    /// The port number for discovery [default: 8009]
    #[arg(long, value_name = "NUMBER")]
    pub discovery_port: Option<u16>,
    /// Take only TLS
    #[arg(long)]
    pub tls: bool,
}

#[derive(Args)]
pub struct Subject {
    #[command(flatten)]
    pub manner: Manner,
    /// The subsystem's NQN
    #[arg(value_name = "SUBNQN")]
    pub subsystem: Nqn,
}

#[derive(Args)]
pub struct Admission {
    #[command(flatten)]
    pub subject: Subject,
    /// The host's NQN
    #[arg(value_name = "HOSTNQN")]
    pub host: Nqn,
}

#[derive(Args)]
pub struct NewNamespace {
    /// What keeps the data
    #[arg(long, ignore_case = true, value_parser = ["nvme", "volume", "file", "pmem", "ram", "null"])]
    pub backend: String,
    /// The volume, which is created if it is missing
    #[arg(long)]
    pub name: Option<String>,
    /// Such as 1GiB: for a volume, ram and null, and for a file or a pool that is to be created
    #[arg(long, value_parser = size)]
    pub size: Option<Size>,
    /// The file, block device or device-DAX node
    #[arg(long)]
    pub path: Option<PathBuf>,
    /// The drive's PCI address
    #[arg(long, value_name = "ADDRESS")]
    pub pci: Option<PciAddress>,
    /// The drive's serial number
    #[arg(long)]
    pub serial: Option<String>,
    /// Which of the drive's own namespaces [default: its first]
    #[arg(long, value_name = "NSID")]
    pub drive_nsid: Option<u32>,
    /// The namespace id [default: one above the highest ever served]
    #[arg(long, value_parser = nsid())]
    pub nsid: Option<u32>,
    /// The identity that hosts see [default: a new one]
    #[arg(long)]
    pub uuid: Option<Uuid>,
    /// The second identity, as 32 hex digits [default: the UUID's bytes]
    #[arg(long)]
    pub nguid: Option<Uuid>,
    /// 512 or 4096 [default: 512, or the drive's]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub block_size: Option<Size>,
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// Show it only to this host; may be repeated
    #[arg(long = "host", value_name = "HOSTNQN")]
    pub hosts: Vec<Nqn>,
    /// Its ANA group [default: 1]
    #[arg(long, value_name = "GROUP", value_parser = ana_group())]
    pub ana_group: Option<u32>,
}

#[derive(Clone)]
pub struct Size {
    pub bytes: u64,
    /// As it was typed, which is how the file gets it.
    pub text: String,
}

pub fn size(text: &str) -> Result<Size, &'static str> {
    let bytes =
        parse_size(text.trim()).ok_or("give a size above 0 in whole bytes, such as 512MiB or 1.5TiB")?;
    Ok(Size { bytes, text: text.trim().into() })
}

pub fn nsid() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(MAX_NSID))
}

fn ana_group() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(MAX_ANA_GROUP))
}

fn ana_state() -> impl TypedValueParser<Value = AnaState> {
    PossibleValuesParser::new(AnaState::ALL.map(AnaState::name)).map(|name| {
        let state = AnaState::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(&name));
        state.expect("it is one of the choices")
    })
}
