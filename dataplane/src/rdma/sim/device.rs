//! One end of a simulated connection. It panics at what a device would refuse.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::rdma::verbs::{
    Completion, Failure, Limits, Opcode, Pair, Piece, ReceiveRequest, Receiver, SendRequest,
};

/// Of every registered region, for its own machine.
pub(super) const LOCAL_KEY: u32 = 7;

pub(super) struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// A completion queue and its receives.
pub(super) struct Inlet {
    size: usize,
    pub receives: VecDeque<(u64, [Piece; 2])>,
    pub completions: VecDeque<Completion>,
}

impl Inlet {
    pub fn new(size: usize) -> Shared<Self> {
        Shared::new(Self { size, receives: VecDeque::with_capacity(size), completions: VecDeque::new() })
    }

    pub fn complete(&mut self, id: u64, pair: u32, len: u32, failure: Option<Failure>) {
        let status = failure.map_or(0, |failure| failure.0);
        self.completions.push_back(Completion { id, pair, len, status, ..Completion::default() });
    }
}

impl Receiver for Shared<Inlet> {
    fn shape(&self) -> (usize, u32) {
        (self.lock().size, LOCAL_KEY)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> usize {
        let mut inlet = self.lock();
        let count = inlet.completions.len().min(completions.len());
        completions.iter_mut().zip(inlet.completions.drain(..count)).for_each(|(place, next)| *place = next);
        count
    }

    unsafe fn post(&mut self, mut next: *const ReceiveRequest) -> io::Result<()> {
        let mut inlet = self.lock();
        // SAFETY: the caller has made the list.
        while let Some(request) = unsafe { next.as_ref() } {
            // SAFETY: as above.
            let pieces = unsafe { std::slice::from_raw_parts(request.pieces, request.count as usize) };
            inlet.receives.push_back((request.id, [pieces[0], pieces.get(1).copied().unwrap_or_default()]));
            next = request.next;
        }
        assert!(inlet.receives.len() <= inlet.size, "the receive queue overflows");
        Ok(())
    }

    fn doze(&mut self) -> bool {
        true
    }

    fn waker(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[derive(Clone, Copy)]
pub(super) struct Work {
    pub id: u64,
    pub opcode: Opcode,
    pub is_signalled: bool,
    pub remote_address: u64,
    pub remote_key: u32,
    /// How many of the outlet's are its.
    pub pieces: usize,
}

/// A send queue.
pub(super) struct Outlet {
    limits: Limits,
    pub work: VecDeque<Work>,
    pub pieces: VecDeque<Piece>,
    /// Requests that are done, and keep their places until one after them has a completion.
    unreported: usize,
}

impl Outlet {
    pub fn new(limits: Limits) -> Shared<Self> {
        let depth = limits.depth as usize;
        let (work, pieces) =
            (VecDeque::with_capacity(depth), VecDeque::with_capacity(depth * limits.write_pieces));
        Shared::new(Self { limits, work, pieces, unreported: 0 })
    }

    pub fn check(&self) {
        let reads = self.work.iter().filter(|work| work.opcode == Opcode::Read).count();
        assert!(self.work.len() + self.unreported <= self.limits.depth as usize, "the send queue overflows");
        assert!(reads <= self.limits.reads as usize, "too many READs are outstanding");
        assert!(self.pieces.iter().all(|piece| piece.key == LOCAL_KEY && piece.len > 0));
        for work in &self.work {
            let most =
                if work.opcode == Opcode::Read { self.limits.read_pieces } else { self.limits.write_pieces };
            assert!(work.pieces <= most, "a request has too many pieces");
            assert!(work.opcode != Opcode::SendAndInvalidate || self.limits.can_invalidate);
        }
    }

    /// Ends the oldest request.
    pub fn finish(&mut self, inlet: &Shared<Inlet>, pair: u32, failure: Option<Failure>) {
        let work = self.work.pop_front().expect("there is one");
        self.pieces.drain(..work.pieces);
        self.unreported += 1;
        if work.is_signalled || failure.is_some() {
            inlet.lock().complete(work.id, pair, 0, failure);
            self.unreported = 0;
        }
    }
}

impl Pair for Shared<Outlet> {
    unsafe fn post(&mut self, mut next: *const SendRequest) -> io::Result<()> {
        let mut outlet = self.lock();
        // SAFETY: the caller has made the list.
        while let Some(request) = unsafe { next.as_ref() } {
            let &SendRequest { id, opcode, flags, remote_address, remote_key, .. } = request;
            // SAFETY: as above.
            let pieces = unsafe { std::slice::from_raw_parts(request.pieces, request.count as usize) };
            // SAFETY: some providers read the first piece in any case, so the caller gives one.
            let first = unsafe { *request.pieces };
            assert!(request.count > 0 || first.len == 0, "a stale piece would be sent");
            pieces.iter().for_each(|&piece| outlet.pieces.push_back(piece));
            let is_signalled = flags & SendRequest::SIGNALLED != 0;
            outlet.work.push_back(Work {
                id,
                opcode,
                is_signalled,
                remote_address,
                remote_key,
                pieces: pieces.len(),
            });
            next = request.next;
        }
        Ok(())
    }
}

/// Copies from one list of pieces to another, until either ends.
///
/// # Safety
/// Both name memory that is a device's.
pub(super) unsafe fn copy(from: impl IntoIterator<Item = Piece>, to: impl IntoIterator<Item = Piece>) {
    let (mut to, mut target) = (to.into_iter(), Piece::default());
    for mut source in from {
        while source.len > 0 {
            if target.len == 0 {
                let Some(next) = to.next() else { return };
                target = next;
                continue;
            }
            let len = source.len.min(target.len);
            let [source_at, target_at] = [source, target]
                .map(|piece| std::ptr::with_exposed_provenance_mut::<u8>(piece.address as usize));
            // SAFETY: the caller answers for it.
            unsafe { source_at.copy_to_nonoverlapping(target_at, len as usize) };
            for piece in [&mut source, &mut target] {
                (piece.address, piece.len) = (piece.address + u64::from(len), piece.len - len);
            }
        }
    }
}
