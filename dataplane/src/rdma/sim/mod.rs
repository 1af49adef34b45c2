//! An RDMA network in memory, with one device for the target. It plays the acceptor too.

mod device;
mod link;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use shunt_fabric::host::Error;
use shunt_fabric::rdma::Request;
use shunt_netstack::Region;

use self::device::{Inlet, LOCAL_KEY, Outlet, Shared};
pub use self::link::Conduct;
use self::link::{End, Link, REMOTE_KEY};
use super::dialer::{Dialer, Line};
use super::placement::depth_for;
use super::verbs::{Limits, MAX_PIECES};
use super::{Arrival, MAX_RECEIVES, News, Plea, Seat, Token};
use crate::mail::{Inbox, Post, mailbox};

/// What the target's device can do.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub depth: u32,
    pub reads: u32,
    pub pieces: usize,
    pub receives: usize,
}

impl Default for Abilities {
    fn default() -> Self {
        Self { depth: 32_768, reads: 16, pieces: 30, receives: MAX_RECEIVES }
    }
}

struct Call {
    link: Link,
    core: usize,
    machine: usize,
    /// The host's name for it, until that has heard of its end.
    connection: Option<usize>,
    /// Until it has been accepted.
    line: Option<Line>,
    is_down: bool,
    is_flushed: bool,
}

#[derive(Default)]
struct Machine {
    conduct: Conduct,
    news: VecDeque<(usize, Result<Line, Error>)>,
}

struct State {
    abilities: Abilities,
    cores: Vec<Post<News>>,
    pleas: Inbox<Plea>,
    /// By core. Empty while the target has no device.
    inlets: Vec<Shared<Inlet>>,
    is_listening: bool,
    is_unplugged: bool,
    tells_of_flushes: bool,
    calls: BTreeMap<Token, Call>,
    last_token: Token,
    machines: BTreeMap<usize, Machine>,
}

pub struct Fabric(Shared<State>);

impl Fabric {
    /// With a seat for each core, which takes `frames` of the region.
    pub(crate) fn new(
        abilities: Abilities,
        region: &Arc<Region>,
        cores: usize,
        frames: usize,
    ) -> (Self, Vec<Seat>) {
        let (acceptor, pleas) = mailbox().expect("there are descriptors");
        let seat = |_| {
            let ((post, news), region) = (mailbox().expect("there are descriptors"), Arc::clone(region));
            (post, Seat { share: Box::new(move || region.share(frames)), news, acceptor: acceptor.clone() })
        };
        let (cores, seats) = (0..cores).map(seat).unzip();
        let fabric = Self(Shared::new(State {
            abilities,
            cores,
            pleas,
            inlets: Vec::new(),
            is_listening: true,
            is_unplugged: false,
            tells_of_flushes: true,
            calls: BTreeMap::new(),
            last_token: 0,
            machines: BTreeMap::new(),
        }));
        fabric.step();
        (fabric, seats)
    }

    pub(crate) fn dialer(
        &self,
        (local, target): (SocketAddr, SocketAddr),
        region: &Arc<Region>,
    ) -> SimDialer {
        let mut state = self.0.lock();
        let machine = state.machines.len();
        state.machines.insert(machine, Machine::default());
        SimDialer { state: self.0.clone(), machine, local, target, region: Arc::clone(region) }
    }

    /// Hosts count from 0, in the order in which they were added.
    pub fn set_conduct(&self, host: usize, conduct: Conduct) {
        self.0.lock().machines.get_mut(&host).expect("there is such a host").conduct = conduct;
    }

    /// Takes the target's device away, or brings it back.
    pub fn set_unplugged(&self, is_unplugged: bool) {
        let mut state = self.0.lock();
        state.is_unplugged = is_unplugged;
        state.calls.values_mut().for_each(|call| call.link.has_failed |= is_unplugged);
    }

    /// Whether the target's device says that it has flushed a queue pair.
    pub fn set_tells_of_flushes(&self, tells: bool) {
        self.0.lock().tells_of_flushes = tells;
    }

    /// Those of the target that have not been destroyed.
    pub fn queue_pairs(&self) -> usize {
        self.0.lock().calls.len()
    }

    /// Returns whether there was work.
    pub(crate) fn step(&self) -> bool {
        let (state, mut is_busy) = (&mut *self.0.lock(), false);
        for (&token, call) in &mut state.calls {
            let machine = state.machines.get_mut(&call.machine).expect("machines stay");
            is_busy |= call.link.run(machine.conduct);
            if call.link.has_failed && !std::mem::replace(&mut call.is_down, true) {
                state.cores[call.core].send(News::Down(token));
                machine
                    .news
                    .extend(call.connection.take().map(|connection| (connection, Err(Error::Closed))));
                is_busy = true;
            }
            if call.is_down && state.tells_of_flushes && !std::mem::replace(&mut call.is_flushed, true) {
                state.cores[call.core].send(News::Flushed(token));
                is_busy = true;
            }
        }
        while let Some(plea) = state.pleas.next() {
            state.on_plea(plea);
            is_busy = true;
        }
        if state.is_unplugged && state.calls.is_empty() {
            let supplied = state.inlets.drain(..).zip(&state.cores);
            supplied.for_each(|(_, core)| core.send(News::Withdrawn { device: 0 }));
        } else if !state.is_unplugged && state.inlets.is_empty() {
            for core in &state.cores {
                let inlet = Inlet::new(state.abilities.receives);
                core.send(News::Supplied { device: 0, receiver: Box::new(inlet.clone()) });
                state.inlets.push(inlet);
            }
        }
        is_busy
    }
}

impl State {
    fn on_plea(&mut self, plea: Plea) {
        match plea {
            Plea::Accept(token) => {
                let call = self.calls.get_mut(&token).expect("it has arrived");
                let news = call.connection.zip(call.line.take().map(Ok));
                self.machines.get_mut(&call.machine).expect("machines stay").news.extend(news);
            }
            Plea::HangUp(token) => {
                self.calls.get_mut(&token).expect("it is not destroyed").link.has_failed = true
            }
            Plea::Destroy(token) => {
                let call = self.calls.remove(&token).expect("it is destroyed once");
                let news = call.connection.map(|connection| (connection, Err(refused())));
                self.machines.get_mut(&call.machine).expect("machines stay").news.extend(news);
                self.cores[call.core].send(News::Gone(token));
            }
            Plea::StopListening => self.is_listening = false,
            Plea::Discard(_) | Plea::Look => {}
        }
    }
}

fn refused() -> Error {
    Error::Connection("refused".into())
}

pub(crate) struct SimDialer {
    state: Shared<State>,
    machine: usize,
    local: SocketAddr,
    target: SocketAddr,
    region: Arc<Region>,
}

impl Dialer for SimDialer {
    fn dial(&mut self, connection: usize, request: Request) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        if !state.is_listening || state.is_unplugged || state.inlets.is_empty() {
            return Err(refused());
        }
        state.last_token += 1;
        let (token, Abilities { depth, reads, pieces, .. }) = (state.last_token, state.abilities);
        let (core, number, pieces) =
            (token as usize % state.cores.len(), token as u32, pieces.min(MAX_PIECES));
        let limits = Limits {
            key: LOCAL_KEY,
            depth: depth_for(request.size, depth),
            reads,
            read_pieces: pieces,
            write_pieces: pieces,
            inline: 0,
            can_invalidate: true,
        };
        let own = Limits { depth: 2 * u32::from(request.size), write_pieces: 2, ..limits };
        let target = End { inlet: state.inlets[core].clone(), outlet: Outlet::new(limits) };
        let host = End { inlet: Inlet::new(request.size.into()), outlet: Outlet::new(own) };
        let line = Line {
            pair: Box::new(host.outlet.clone()),
            receiver: Box::new(host.inlet.clone()),
            limits: own,
            remote_key: REMOTE_KEY,
            acceptance: request.acceptance().into(),
        };
        let (pair, peer) = (Box::new(target.outlet.clone()), SocketAddr::new(self.local.ip(), token as u16));
        let arrival = Arrival { token, device: 0, number, pair, limits, local: self.target, peer };
        state.cores[core].send(News::Arrived(Box::new(arrival)));
        let link = Link { target, host, number, region: Arc::clone(&self.region), has_failed: false };
        let (machine, connection) = (self.machine, Some(connection));
        let call =
            Call { link, core, machine, connection, line: Some(line), is_down: false, is_flushed: false };
        state.calls.insert(token, call);
        Ok(())
    }

    fn next(&mut self) -> Option<(usize, Result<Line, Error>)> {
        self.state.lock().machines.get_mut(&self.machine)?.news.pop_front()
    }

    fn hang_up(&mut self, connection: usize) {
        let state = &mut *self.state.lock();
        let machine = state.machines.get_mut(&self.machine).expect("machines stay");
        machine.news.retain(|(other, _)| *other != connection);
        for call in state
            .calls
            .values_mut()
            .filter(|it| (it.machine, it.connection) == (self.machine, Some(connection)))
        {
            call.connection = None;
            call.link.has_failed |= machine.conduct != Conduct::Silent;
        }
    }

    fn waker(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
