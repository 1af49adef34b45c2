//! What can stand in the way, each as one line that says what to do.

use std::io;
use std::net::IpAddr;

use super::filter::MAX_ADDRESSES;
use super::{NicId, ONE_FRAME_MTU, VLANS};

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("AF_XDP needs {0}: run as root, grant that, or use the kernel transport")]
    Privilege(String),
    #[error("this kernel has no AF_XDP: boot one with CONFIG_XDP_SOCKETS, or use the kernel transport")]
    Unsupported,
    #[error("there is no interface {0}: choose one that `ip link` lists")]
    NoInterface(NicId),
    #[error("{} have the same MAC address: give the interface by name", .0.join(" and "))]
    Ambiguous(Vec<String>),
    #[error("{0} is not an Ethernet interface: choose another, or use the kernel transport")]
    NotEthernet(String),
    #[error(
        "{name} is a {kind} device, and AF_XDP needs the NIC under it: {remedy}, or use the kernel transport"
    )]
    Stacked { name: String, kind: String, remedy: &'static str },
    #[error("{0} is down: run `ip link set {0} up`")]
    Down(String),
    #[error("{0} cannot be its own backup: name another interface")]
    OwnBackup(String),
    #[error(
        "{name} has MTU {mtu}, and its backup {backup} has {backup_mtu}: run `ip link set {backup} mtu {mtu}`"
    )]
    BackupMtu { name: String, mtu: usize, backup: String, backup_mtu: usize },
    #[error(
        "{name} already has an XDP program (id {id}): stop its owner, which may be another shunt, \
         or run `ip link set {name} xdp off`"
    )]
    Occupied { name: String, id: u32 },
    #[error("a queue of {0} already has an AF_XDP socket: stop its owner (`ss --xdp -p` names it)")]
    QueueTaken(String),
    #[error(
        "{address} is the kernel's own address on {name}: give shunt an unused one, \
         or remove it with `ip address del`"
    )]
    KernelAddress { name: String, address: IpAddr },
    #[error("an interface takes at most {MAX_ADDRESSES} addresses")]
    TooManyAddresses,
    #[error("{0} is not a VLAN id: choose one from {first} to {last}", first = VLANS.start(), last = VLANS.end())]
    BadVlan(u16),
    #[error("each of the {cores} cores needs a queue, and {name} has {queues}: {remedy}")]
    TooFewQueues { name: String, queues: usize, cores: usize, remedy: String },
    #[error(
        "AF_XDP cannot do MTU {mtu} on {name}, as packets that span frames need Linux 6.6: \
         run `ip link set {name} mtu {ONE_FRAME_MTU}`"
    )]
    Mtu { name: String, mtu: usize },
    #[error("cannot set {mebibytes} MiB aside for frames ({cause}): free some memory, or use fewer cores")]
    Memory { mebibytes: usize, cause: io::Error },
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl XdpError {
    /// For `map_err`, where no particular failure is foreseen.
    pub(super) fn during<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}
