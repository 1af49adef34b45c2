//! Rings between the cores that share an interface. A packet that reaches the wrong core is lent to the
//! right one, and its frames come back when that has finished with them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::directory::Directory;
use super::placement::Wisher;
use crate::ip::{Mac, Neighbour};
use crate::link::{Part, RECEIVE_BATCH};
use crate::sync::{Consumer, Producer, RingBuffer, sized};
use crate::{Bell, Buf, Counters, Loan, Pool};

/// The most cores on one interface.
pub const MAX_CORES: usize = 64;
/// Frames that one core may have lent out, to all others together.
const LOANS: usize = sized(4096, 2);
const MIN_LOANS_PER_CORE: usize = sized(128, 2);
const NEWS: usize = 64;

enum Message {
    Part { loan: Loan, more: bool },
    Return(Loan),
}

struct Peer {
    /// Has room for all that we may lend and all that we may have to return.
    to: Producer<Message>,
    from: Consumer<Message>,
    tell: Producer<(Neighbour, Mac)>,
    hear: Consumer<(Neighbour, Mac)>,
    bell: Arc<Bell>,
    lent: usize,
    borrowed: usize,
}

/// One core's end.
pub(super) struct Mesh {
    pub core: usize,
    pub directory: Arc<Directory>,
    /// Where the NIC has steering rules.
    pub wisher: Option<Wisher>,
    /// By core; none for our own.
    peers: Vec<Option<Peer>>,
    bell: Arc<Bell>,
    /// Frames that we may have lent to one core.
    allowance: usize,
    /// A bit for each core that has been sent something since the last flush.
    to_ring: u64,
}

/// What a core's pool must have for its loans.
pub(super) fn frames_for_loans(cores: usize) -> usize {
    if cores > 1 { allowance(cores) * (cores - 1) } else { 0 }
}

fn allowance(cores: usize) -> usize {
    (LOANS / (cores - 1)).max(MIN_LOANS_PER_CORE)
}

impl Mesh {
    pub fn between(cores: usize, connections: usize) -> io::Result<Vec<Self>> {
        assert!((2..=MAX_CORES).contains(&cores));
        let (directory, allowance) = (Arc::new(Directory::new(cores, connections)), allowance(cores));
        let mut meshes = Vec::new();
        for core in 0..cores {
            let (bell, peers) = (Arc::new(Bell::new()?), (0..cores).map(|_| None).collect());
            meshes.push(Self {
                core,
                directory: Arc::clone(&directory),
                wisher: None,
                peers,
                bell,
                allowance,
                to_ring: 0,
            });
        }
        for a in 0..cores {
            for b in 0..a {
                let [(to_b, from_a), (to_a, from_b)] = [(); 2].map(|()| RingBuffer::new(2 * allowance));
                let [(tell_b, hear_a), (tell_a, hear_b)] = [(); 2].map(|()| RingBuffer::new(NEWS));
                let ends = [(a, b, to_b, from_b, tell_b, hear_b), (b, a, to_a, from_a, tell_a, hear_a)];
                for (own, other, to, from, tell, hear) in ends {
                    let bell = Arc::clone(&meshes[other].bell);
                    meshes[own].peers[other] =
                        Some(Peer { to, from, tell, hear, bell, lent: 0, borrowed: 0 });
                }
            }
        }
        Ok(meshes)
    }

    fn peer(&mut self, core: usize) -> &mut Peer {
        self.peers[core].as_mut().expect("another core")
    }

    pub fn can_lend(&mut self, core: usize, frames: usize) -> bool {
        self.peer(core).lent + frames <= self.allowance
    }

    /// Lends a packet of our own frames, which `can_lend` has allowed.
    pub fn lend(&mut self, core: usize, pool: &Pool, packet: &mut Vec<Buf>) {
        self.to_ring |= 1 << core;
        let (peer, count) = (self.peer(core), packet.len());
        peer.lent += count;
        // In one piece, so that the borrower never sees half a packet.
        let chunk = peer.to.write_chunk_uninit(count).expect("the ring has room for the allowance");
        let parts = packet.drain(..).enumerate();
        chunk.fill_from_iter(
            parts.map(|(index, buf)| Message::Part { loan: pool.lend(buf), more: index + 1 < count }),
        );
    }

    /// Appends a batch of whole packets from each other core, and takes back what they have returned.
    pub fn receive(&mut self, pool: &Pool, parts: &mut Vec<Part>, counters: &mut Counters) -> bool {
        self.bell.wake();
        let batch = (RECEIVE_BATCH / (self.peers.len() - 1)).max(4);
        let mut worked = false;
        for peer in self.peers.iter_mut().flatten() {
            let mut packets = 0;
            while packets < batch
                && let Ok(message) = peer.from.pop()
            {
                worked = true;
                match message {
                    Message::Return(loan) => {
                        peer.lent -= 1;
                        drop(pool.accept(loan));
                    }
                    Message::Part { loan, more } => {
                        peer.borrowed += 1;
                        let mut buf = pool.accept(loan);
                        // Work that holds frames for long must not use up what the lender may send us.
                        if peer.borrowed > self.allowance / 2
                            && let Some(mut copy) = pool.take()
                        {
                            copy.set_range(buf.headroom(), 0);
                            counters.copied_bytes += copy.append(&buf) as u64;
                            buf = copy;
                        }
                        parts.push(Part { buf, more });
                        packets += usize::from(!more);
                    }
                }
            }
        }
        worked
    }

    /// Tells the other cores of a neighbour. One that misses it asks again.
    pub fn tell(&mut self, neighbour: Neighbour, mac: Mac) {
        for (core, peer) in self.peers.iter_mut().enumerate() {
            if peer.as_mut().is_some_and(|peer| peer.tell.push((neighbour, mac)).is_ok()) {
                self.to_ring |= 1 << core;
            }
        }
    }

    #[inline]
    pub fn hear(&mut self) -> Option<(Neighbour, Mac)> {
        self.peers.iter_mut().flatten().find_map(|peer| peer.hear.pop().ok())
    }

    /// Returns the frames that we have finished with, and wakes the cores that have been sent anything.
    pub fn flush(&mut self, pool: &Pool) {
        while let Some(loan) = pool.next_to_return() {
            self.to_ring |= 1 << loan.home();
            let peer = self.peer(loan.home());
            peer.borrowed -= 1;
            assert!(peer.to.push(Message::Return(loan)).is_ok(), "the ring has room for every return");
        }
        while self.to_ring != 0 {
            self.peer(self.to_ring.trailing_zeros() as usize).bell.ring();
            self.to_ring &= self.to_ring - 1;
        }
    }

    /// Asks to be woken, and returns whether nothing has come in the meantime.
    pub fn doze(&self) -> bool {
        self.bell.doze();
        self.peers.iter().flatten().all(|peer| peer.from.is_empty() && peer.hear.is_empty())
    }

    pub fn waker(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
