//! What the control thread and the cores tell each other.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};

use shunt_fabric::io::View;
use shunt_fabric::target::{Binding, Origin, QueueKey};
use shunt_fabric::{Fatal, Tag};
use shunt_netstack::{Address, Counters, Mac, PathReading};
use shunt_nvme_spec::{Command, Status};

use crate::backend::{Size, Turn};
use crate::control::{Change, Sequel};
use crate::engine::{DiskSeed, Reading, Scope};
use crate::handshake::Progress;
use crate::lane::{DoorChange, LaneSeed};
use crate::limits::{Limits, Tenant};
use crate::stats::{Snapshot, Traffic};

/// Where a queue lives. Its key holds all of this, and `serial` keeps keys from being used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueHome {
    pub core: u8,
    pub lane: u8,
    pub connection: u16,
    pub serial: u32,
}

impl QueueHome {
    pub fn key(self) -> QueueKey {
        let place = u32::from(self.core) << 24 | u32::from(self.lane) << 16 | u32::from(self.connection);
        QueueKey(u64::from(self.serial) << 32 | u64::from(place))
    }

    pub fn of(QueueKey(key): QueueKey) -> Self {
        Self {
            core: (key >> 24) as u8,
            lane: (key >> 16) as u8,
            connection: key as u16,
            serial: (key >> 32) as u32,
        }
    }
}

/// From the control thread to a core.
pub(crate) enum Order {
    Queue(QueueKey, QueueOrder),
    /// Send it before any view that shows the namespace.
    AddDisk(DiskSeed),
    /// Send it before any view that shows the size.
    ResizeDisk {
        handle: usize,
        size: Size,
    },
    /// Send it after the views that hide the namespace. Answered with [`Report::DiskRemoved`].
    RemoveDisk {
        handle: usize,
    },
    Drive {
        handle: usize,
        turn: Turn,
    },
    /// How long a drive that is away is waited for.
    Grace(shunt_netstack::Nanos),
    Limits(Arc<Limits>),
    /// It comes after the lanes that the core has.
    AddLane(LaneSeed),
    Doors(Arc<DoorChange>),
    /// Answered with [`Report::Flushed`].
    Flush {
        token: u64,
        subsystem: usize,
    },
    /// Hold new commands in the scope, and answer [`Report::Quiet`] when the older ones have finished.
    Raise {
        barrier: u64,
        scope: Scope,
    },
    /// Every core is quiet at a barrier that this one claimed.
    Grant {
        barrier: u64,
    },
    Lower {
        barrier: u64,
    },
    /// The lane goes on through this NIC of its interface, and announces its addresses there.
    UseNic {
        lane: usize,
        nic: usize,
    },
    /// Fill this in, and send it back.
    Measure(Box<Measurement>),
    Move(Move),
    /// Starts or ends a trace.
    Trace(Option<Box<crate::trace::Tracer>>),
    /// Starts or ends a capture.
    Tap {
        lane: usize,
        tap: Option<Box<shunt_netstack::Tap>>,
    },
    /// Close every connection, and then end.
    Stop,
}

/// What has become of a leased address. A lost one is known by `from` until it is replaced.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub from: IpAddr,
    pub to: Option<Address>,
}

pub(crate) enum QueueOrder {
    View(View),
    /// Whose limits an I/O queue is under.
    Tenant(Tenant),
    Bind(Binding),
    /// It has connected, but stays unbound until it has authenticated.
    Provisional {
        qid: u16,
        size: u16,
        sq_flow_control: bool,
    },
    Complete {
        tag: Tag,
        status: Status,
        result: u64,
        data: Vec<u8>,
    },
    Handshake(Progress),
    Close,
    /// For traces.
    Name(std::sync::Arc<crate::trace::Caller>),
}

/// To the control thread.
pub(crate) enum Report {
    Command(Box<AdminCommand>),
    /// The next bytes of a TLS handshake. Answered with [`QueueOrder::Handshake`], before which no more are sent.
    Handshake {
        queue: QueueKey,
        peer: SocketAddr,
        bytes: Vec<u8>,
    },
    Closed(QueueKey),
    /// The queue has closed, and none of its commands is at a backend.
    Drained(QueueKey),
    /// A queue of this host has closed, with commands that may yet change this namespace.
    Orphans {
        host: usize,
        handle: usize,
    },
    IoFailed {
        queue: QueueKey,
        command: Command,
        status: Status,
    },
    Dropped {
        peer: SocketAddr,
        offence: Offence,
    },
    Flushed {
        token: u64,
        status: Status,
    },
    Quiet {
        barrier: u64,
    },
    /// The core wants some blocks to itself. Answered with [`Order::Grant`].
    Claim {
        core: usize,
        barrier: u64,
        scope: Scope,
    },
    /// It no longer does.
    Release {
        barrier: u64,
    },
    /// One core has dropped its backend. Once all have, the device can be closed and the handle is free.
    DiskRemoved {
        handle: usize,
    },
    /// I/O queues that have had commands lately.
    Heard(Vec<QueueKey>),
    Measured(Box<Measurement>),
    /// From the thread that watches the links, for every core.
    UseNic {
        lane: usize,
        nic: usize,
    },
    /// From the same, for the statistics.
    Link {
        lane: usize,
        state: LinkState,
    },
    /// From the RDMA acceptor, about the device that has this address. None while none has.
    Rdma(IpAddr, Option<crate::stats::RdmaStats>),
    /// Another machine claims one of our addresses.
    Conflict(IpAddr, Mac),
    /// From the keeper of the leases.
    Moved(Move),
    /// From the thread that has the state.
    Written(Sequel),
    /// From the thread that does cryptography.
    Worked(Sequel),
    /// The rest come from the target's owner.
    PulseWanted(mpsc::Sender<()>),
    SnapshotWanted(mpsc::Sender<Snapshot>),
    Change(Box<Change>),
    AcceptLoss {
        serial: String,
        reply: mpsc::Sender<Result<bool, crate::Error>>,
    },
    StopWanted,
    ForCore {
        core: usize,
        order: Box<Order>,
    },
}

/// The NIC that a lane uses.
#[derive(Clone)]
pub(crate) struct LinkState {
    pub interface: String,
    pub up: bool,
    pub steering_rules: u64,
}

/// A command on an admin queue or on one that is not yet bound, or a reservation command.
pub(crate) struct AdminCommand {
    pub queue: QueueKey,
    pub origin: Origin,
    pub tag: Tag,
    pub command: Command,
    pub data: Vec<u8>,
    pub reply_len: u32,
}

/// Why a core ended a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Offence {
    #[error(transparent)]
    Protocol(Fatal),
    #[error(transparent)]
    Record(shunt_fabric::tls::RecordError),
    #[error(transparent)]
    Rdma(crate::rdma::verbs::Failure),
    #[error("it no longer answers")]
    Silence,
    #[error("it sends too much before its TLS handshake is done")]
    LongHandshake,
    #[error("it sent no Connect in time, or did not authenticate")]
    NoConnect,
    #[error("it has sent no Connect, and too many newer connections have not either")]
    Crowded,
    #[error("it did not read a command's data in time")]
    SlowReading,
    #[error("it did not send a command's data in time")]
    NoData,
    #[error("it sends commands but does not read the answers")]
    NotReading,
    #[error("its host has too much data waiting")]
    Backlog,
    #[error(transparent)]
    Rejected(shunt_fabric::rdma::Reject),
    #[error("its address has too many connections")]
    TooManyConnections,
    #[error("the target is too busy to take a new connection")]
    Overload,
}

/// A core's counts. The control thread provides the memory.
pub(crate) struct Measurement {
    pub core: usize,
    pub busy_ns: u64,
    pub engine: Reading,
    pub lanes: Vec<LaneReading>,
    /// How many connections are wanted.
    pub connection_limit: usize,
    pub connections: Vec<ConnectionReading>,
}

pub(crate) struct ConnectionReading {
    pub key: QueueKey,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub binding: Option<Binding>,
    pub traffic: Traffic,
    pub path: Option<PathReading>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LaneReading {
    pub transport: Counters,
    pub connections: u64,
    pub frames: u64,
    pub frames_free: u64,
    pub protocol_errors: u64,
    pub payload_bytes: u64,
}
