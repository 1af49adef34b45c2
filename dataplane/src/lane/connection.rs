//! What a lane keeps for each connection, which is one NVMe queue.

use std::collections::VecDeque;
use std::net::SocketAddr;

use shunt_fabric::io::View;
use shunt_fabric::limits::MAX_TAGS;
use shunt_fabric::target::{Binding, Origin, QueueKey};
use shunt_netstack::{Nanos, PathReading};

use super::budget::Account;
use super::wire::Wire;
use super::{admin, fused, limited, trace};
use crate::stats::Traffic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// By then it must send a Connect that succeeds, and authenticate if that asks for it. It has no view, and
    /// all its commands go to the control thread.
    Unbound {
        until: Nanos,
    },
    Admin,
    Io,
    /// An I/O queue whose next command is of interest. So the others pay nothing for being noticed.
    Watched,
    /// It takes no more commands, and waits for those at the engine and for its transport.
    Closing,
}

pub(super) struct Connection<W: Wire> {
    pub key: QueueKey,
    pub role: Role,
    pub protocol: W::Protocol,
    pub view: View,
    /// It has had a command on an I/O queue since the last sweep.
    pub heard: bool,
    pub first_half: Option<fused::FirstHalf>,
    pub account: Account,
    pub standing: limited::Standing,
    /// Frames that the transport has, to send or to fill.
    pub frames_queued: usize,
    /// Those of them that were there at a sweep, and when the host must have taken them.
    pub frames_to_read: usize,
    pub read_by: Nanos,
    /// Tasks that the engine has.
    pub running: usize,
    /// Tasks that wait for frames, oldest first.
    pub waiting: VecDeque<u32>,
    /// The task that each tag last had.
    pub task_of_tag: [u32; MAX_TAGS],
    pub origin: Origin,
    pub peer: SocketAddr,
    pub traced: trace::Traced,
    pub admin: admin::Backlog,
    /// The transport has let go of it.
    pub disconnected: bool,
    /// These three are for the statistics. The path is as its TCP last told it.
    pub binding: Option<Binding>,
    pub traffic: Traffic,
    pub path: Option<PathReading>,
}

/// The connections by their transport's numbers.
pub(super) struct Connections<W: Wire>(pub Vec<Option<Box<Connection<W>>>>);

impl<W: Wire> Connections<W> {
    #[inline]
    pub fn find(&mut self, index: usize) -> Option<&mut Connection<W>> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut Connection<W> {
        self.find(index).expect("a connection outlives its tasks")
    }
}
