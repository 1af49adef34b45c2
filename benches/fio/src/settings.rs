//! From a job's options to the place that they name.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use shunt_dataplane::host::arguments::{self, IO_PORT, KeyFiles};
use shunt_dataplane::host::{Digests, Options, TlsIdentity, XdpOptions};
use shunt_nvme_pcie::PciAddress;

/// The engine's options, as they were given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub target: Option<String>,
    pub transport: Option<String>,
    pub subnqn: Option<String>,
    pub hostnqn: Option<String>,
    pub hostid: Option<String>,
    pub interface: Option<String>,
    pub address: Option<String>,
    pub gateway: Option<String>,
    pub pci: Option<String>,
    pub vlan: Option<u16>,
    pub nsid: Option<u32>,
    pub header_digest: bool,
    pub data_digest: bool,
    pub key_files: KeyFiles,
    pub tls_identity: Option<String>,
    pub tls_key_compat: bool,
}

/// What carries a job's commands.
#[derive(Clone, Debug, PartialEq)]
pub enum Way {
    Sockets,
    Rdma,
    Xdp(XdpOptions),
    Drive(PciAddress),
}

#[derive(Clone, Debug)]
pub struct Place {
    pub way: Way,
    pub nsid: Option<u32>,
    /// `None` for a drive.
    pub target: Option<(SocketAddr, Options)>,
}

impl Way {
    /// Whether both need the same thing, which only one process can have.
    pub fn meets(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Xdp(one), Self::Xdp(other)) => one.interface == other.interface,
            (Self::Drive(one), Self::Drive(other)) => one == other,
            _ => false,
        }
    }
}

impl Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sockets => write!(f, "the kernel's sockets"),
            Self::Rdma => write!(f, "RDMA"),
            Self::Xdp(xdp) => write!(f, "interface {:?}", xdp.interface),
            Self::Drive(address) => write!(f, "drive {address}"),
        }
    }
}

impl Settings {
    pub fn place(&self) -> Result<Place> {
        let nsid = self.nsid;
        if let Some(address) = parse("pci", &self.pci)? {
            let alone = Self { pci: self.pci.clone(), nsid, ..Self::default() };
            ensure!(*self == alone, "`pci` names a local drive, and takes no option of a target but `nsid`");
            return Ok(Place { way: Way::Drive(address), nsid, target: None });
        }
        let Some(target) = &self.target else {
            bail!("there is no default device: set `target` and `subnqn`, or `pci`");
        };
        let subsystem = parse("subnqn", &self.subnqn)?
            .context("`target` needs `subnqn`: `shunt discover` lists the subsystems")?;
        let (host, id) = (parse("hostnqn", &self.hostnqn)?, parse("hostid", &self.hostid)?);
        let (host, id) = arguments::names(host, id)?;
        let is_plain = self.tls_identity.is_none() && !self.tls_key_compat;
        ensure!(
            is_plain || self.key_files.tls.is_some(),
            "`tls_identity` and `tls_key_compat` need `tls_key_file`"
        );
        let mut options = Options::new(host, id.into_bytes(), subsystem);
        self.key_files.read_into(&mut options)?;
        options.tls_key_compat = self.tls_key_compat;
        options.tls_identity = match self.tls_identity.as_deref() {
            Some("0") => TlsIdentity::V0,
            Some("1") | None => TlsIdentity::V1,
            Some(_) => bail!("`tls_identity` is 0 or 1"),
        };
        options.nsid = nsid;
        options.digests = Digests { header: self.header_digest, data: self.data_digest };
        // A figure that hides an outage is worse than an error.
        options.reconnect_ms = 0;
        let way = self.way_to_target()?;
        let address = arguments::resolve(target, IO_PORT).context("`target`")?[0];
        Ok(Place { way, nsid, target: Some((address, options)) })
    }

    fn way_to_target(&self) -> Result<Way> {
        let is_rdma = match self.transport.as_deref() {
            Some("rdma") => true,
            Some("tcp") | None => false,
            Some(_) => bail!("`transport` is tcp or rdma"),
        };
        ensure!(
            !is_rdma || self.interface.is_none(),
            "`interface` is for AF_XDP: RDMA follows the kernel's route"
        );
        let Some(name) = &self.interface else {
            let is_plain = self.address.is_none() && self.gateway.is_none() && self.vlan.is_none();
            ensure!(is_plain, "`address`, `gateway` and `vlan` are for AF_XDP: set `interface` too");
            return Ok(if is_rdma { Way::Rdma } else { Way::Sockets });
        };
        let own = self.address.as_deref().and_then(|text| {
            let (address, prefix) = text.split_once('/')?;
            let (address, prefix): (IpAddr, u8) = (address.parse().ok()?, prefix.parse().ok()?);
            (prefix <= if address.is_ipv4() { 32 } else { 128 }).then_some((address, prefix))
        });
        let (address, prefix) = own
            .context("`interface` needs an `address` that the kernel does not have, such as 192.0.2.20/24")?;
        let mut xdp = XdpOptions::new(name, address, prefix);
        (xdp.gateway, xdp.vlan) = (parse("gateway", &self.gateway)?, self.vlan);
        Ok(Way::Xdp(xdp))
    }
}

fn parse<T: FromStr<Err: Display>>(option: &str, text: &Option<String>) -> Result<Option<T>> {
    let parse = |text: &String| text.parse().map_err(|error| anyhow!("`{option}` is {text:?}: {error}"));
    text.as_ref().map(parse).transpose()
}
