//! The thread that makes the RDMA transport's system calls, so that no core waits for one.

mod devices;
mod links;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use shunt_netstack::{MILLISECOND, Nanos, Region, SECOND};

use self::devices::{Opened, Watch};
use self::links::Link;
use super::placement::Placement;
use super::system::{Channel, EventKind};
use super::{MAX_DEVICES, News, Plea, RESERVE, Seat, Token};
use crate::lane::LANE_FRAMES;
use crate::mail::{Inbox, Post, mailbox};
use crate::messages::Report;
use crate::stats::RdmaStats;
use crate::step;

/// Of each core's lane.
pub(crate) const FRAMES: usize = LANE_FRAMES + RESERVE;
/// How often the ports' counters are read, and a device that has gone is looked for.
const ROUND: Nanos = SECOND;
/// Of one kind, before the others have their turn.
const BATCH: usize = 32;

struct State {
    links: BTreeMap<Token, Link>,
    watches: BTreeMap<SocketAddr, Watch>,
    devices: [Option<Opened>; MAX_DEVICES],
    channel: Arc<Channel>,
    region: Arc<Region>,
    cores: Vec<Post<News>>,
    placement: Placement,
    last_token: Token,
    reports: Post<Report>,
    /// What the statistics were last told.
    told: BTreeMap<IpAddr, Option<RdmaStats>>,
    /// Why a device last made no queue pair. It is logged once a round, as hosts keep trying.
    refusal: Option<String>,
    is_stopping: bool,
}

struct Shared {
    state: Mutex<State>,
    is_dismissed: AtomicBool,
    pleas: Post<Plea>,
}

/// It has opened nothing yet.
pub(crate) struct AcceptorSeed {
    region: Arc<Region>,
    cores: Vec<Post<News>>,
    pleas: Post<Plea>,
    inbox: Inbox<Plea>,
}

/// Keep it until the cores have stopped.
pub(crate) struct Acceptor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// Connections are taken at its address for as long as there is one, and whenever a device has that address.
pub(crate) struct Listener {
    shared: Arc<Shared>,
    address: SocketAddr,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}

impl AcceptorSeed {
    /// With a seat for each core. The region has [`FRAMES`] for each.
    pub fn new(region: &Arc<Region>, cores: usize) -> Result<(Self, Vec<Seat>), String> {
        let no_mailbox = |error| format!("cannot make a mailbox: {error}");
        let (pleas, inbox) = mailbox().map_err(no_mailbox)?;
        let (mut posts, mut seats) = (Vec::new(), Vec::new());
        for _ in 0..cores {
            let ((post, news), region) = (mailbox().map_err(no_mailbox)?, Arc::clone(region));
            seats.push(Seat { share: Box::new(move || region.share(FRAMES)), news, acceptor: pleas.clone() });
            posts.push(post);
        }
        Ok((Self { region: Arc::clone(region), cores: posts, pleas, inbox }, seats))
    }

    /// Runs on `cpus`, if there are any.
    ///
    /// The kernel refuses an RDMA descriptor to a thread whose credentials are not the very ones that opened it. So
    /// this comes after privileges have been given up, and only threads that descend from there may use the result.
    pub fn start(self, reports: Post<Report>, cpus: Vec<usize>) -> Result<Acceptor, String> {
        let Self { region, cores, pleas, inbox } = self;
        let state = State {
            links: BTreeMap::new(),
            watches: BTreeMap::new(),
            devices: Default::default(),
            channel: Channel::new()?,
            region,
            placement: Placement::new(cores.len()),
            cores,
            last_token: 0,
            reports,
            told: BTreeMap::new(),
            refusal: None,
            is_stopping: false,
        };
        let shared =
            Arc::new(Shared { state: Mutex::new(state), is_dismissed: AtomicBool::new(false), pleas });
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("shunt-rdma".into()).spawn(move || {
            step::settle_on(&cpus);
            run(&own, &inbox);
        });
        Ok(Acceptor {
            shared,
            thread: Some(thread.map_err(|error| format!("cannot start a thread: {error}"))?),
        })
    }
}

impl Acceptor {
    pub fn listen(&self, address: SocketAddr, dscp: u8) -> Result<Arc<Listener>, String> {
        self.shared.lock().watch(address, dscp)?;
        self.shared.pleas.send(Plea::Look);
        Ok(Arc::new(Listener { shared: Arc::clone(&self.shared), address }))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.shared.is_dismissed.store(true, Ordering::Release);
        self.shared.pleas.send(Plea::Look);
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.lock().unwatch(self.address);
    }
}

fn run(shared: &Shared, inbox: &Inbox<Plea>) {
    let mut next_round = 0;
    while !shared.is_dismissed.load(Ordering::Acquire) {
        let mut state = shared.lock();
        let mut is_busy = state.take_events() | state.take_alarms();
        for plea in std::iter::from_fn(|| inbox.next()).take(BATCH) {
            is_busy = true;
            match plea {
                Plea::Accept(token) => state.accept(token),
                Plea::HangUp(token) => state.hang_up(token),
                Plea::Destroy(token) => state.destroy(token),
                Plea::Discard(receiver) => drop(receiver),
                Plea::StopListening => state.stop_listening(),
                Plea::Look => next_round = 0,
            }
        }
        if step::now() >= next_round {
            state.look_around();
            if let Some(refusal) = state.refusal.take() {
                tracing::warn!("{refusal}; is enough memory allowed to be locked?");
            }
            next_round = step::now() + ROUND;
        }
        if is_busy || !inbox.doze() {
            continue;
        }
        // Copies, so that a change of ports need not wait for the sleep to end.
        let descriptors: Vec<OwnedFd> =
            state.wakers().filter_map(|waker| waker.try_clone_to_owned().ok()).collect();
        drop(state);
        let wakers = descriptors.iter().map(AsFd::as_fd).chain([inbox.waker()]);
        let wait = next_round.saturating_sub(step::now()).div_ceil(MILLISECOND);
        // A signal only ends the sleep early.
        let _ = poll(
            &mut Vec::from_iter(wakers.map(|it| PollFd::new(it, PollFlags::POLLIN))),
            PollTimeout::from(wait as u16),
        );
    }
}

impl State {
    fn new_token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    fn take_events(&mut self) -> bool {
        let channel = Arc::clone(&self.channel);
        let mut is_busy = false;
        for event in std::iter::from_fn(|| channel.next()).take(BATCH) {
            is_busy = true;
            match event.kind {
                EventKind::REQUEST => self.on_request(event),
                EventKind::ESTABLISHED => {}
                // All else is an end: of a connection, of the address that it had, or of the device.
                _ if self.links.contains_key(&event.token) => self.hang_up(event.token),
                kind => self.on_loss(event.token, kind == EventKind::DEVICE_REMOVAL),
            }
        }
        is_busy
    }
}
