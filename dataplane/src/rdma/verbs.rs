//! Work requests and completions as libibverbs lays them out, and the queues that take and give them.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::{fmt, io, ptr};

/// The most requests in one post.
pub(crate) const MAX_DEPTH: usize = 256;
/// The most pieces in one request: those of the longest command.
pub(crate) const MAX_PIECES: usize = 32;

/// Registered memory. It is an `ibv_sge`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Piece {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

impl Piece {
    #[inline]
    pub fn of(bytes: &[u8], key: u32) -> Self {
        Self { address: bytes.as_ptr().expose_provenance() as u64, len: bytes.len() as u32, key }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Opcode {
    Write = 0,
    Send = 2,
    Read = 4,
    SendAndInvalidate = 9,
}

/// An `ibv_send_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SendRequest {
    pub id: u64,
    pub(super) next: *const Self,
    pub(super) pieces: *const Piece,
    pub(super) count: u32,
    pub opcode: Opcode,
    pub flags: u32,
    pub key_to_invalidate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    unused: [u32; 19],
}

impl SendRequest {
    /// Without it, a request that succeeds has no completion of its own.
    pub const SIGNALLED: u32 = 2;
    /// The data goes in the request, which saves the device a fetch.
    pub const INLINE: u32 = 8;
}

/// An `ibv_recv_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ReceiveRequest {
    pub id: u64,
    pub next: *const Self,
    pub pieces: *const Piece,
    pub count: u32,
}

/// An `ibv_wc`. After a failure only the id, the status and the queue pair hold.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Completion {
    pub id: u64,
    pub(super) status: u32,
    pub(super) opcode_and_vendor_error: [u32; 2],
    /// Of what was received.
    pub len: u32,
    pub(super) immediate: u32,
    /// Its number.
    pub pair: u32,
    pub(super) unused: [u32; 4],
}

impl Completion {
    #[inline]
    pub fn failure(self) -> Option<Failure> {
        (self.status != 0).then_some(Failure(self.status))
    }
}

/// A completion's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure(pub(super) u32);

impl Failure {
    pub const TOO_LONG: Self = Self(1);
    /// The queue pair had failed already.
    pub const FLUSHED: Self = Self(5);
    pub const REMOTE_ACCESS: Self = Self(10);
    pub const NO_ANSWER: Self = Self(12);
    pub const NOT_POSTED: Self = Self(u32::MAX);

    pub fn is_silence(self) -> bool {
        self == Self::NO_ANSWER
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::TOO_LONG => "a capsule is too long",
            Self::FLUSHED => "the connection has ended",
            Self::REMOTE_ACCESS => "the peer's device refuses a key, an address or a length",
            Self::NO_ANSWER => "the peer's device does not answer",
            Self::NOT_POSTED => "the RDMA device takes no more work",
            Self(9) => "the peer's device finds a request invalid",
            Self(13) => "the peer has no receive posted",
            Self(status) => return write!(f, "an RDMA work request failed with status {status}"),
        })
    }
}

impl std::error::Error for Failure {}

/// Requests that go to the device with one doorbell. It never allocates, so that they can point at each other.
pub(crate) struct Batch {
    requests: Vec<SendRequest>,
    len: usize,
    pieces: Vec<Piece>,
}

impl Default for Batch {
    fn default() -> Self {
        let blank = SendRequest {
            id: 0,
            next: ptr::null(),
            pieces: ptr::null(),
            count: 0,
            opcode: Opcode::Send,
            flags: 0,
            key_to_invalidate: 0,
            remote_address: 0,
            remote_key: 0,
            unused: [0; 19],
        };
        Self { requests: vec![blank; MAX_DEPTH], len: 0, pieces: Vec::with_capacity(MAX_DEPTH * MAX_PIECES) }
    }
}

impl Batch {
    /// With no flags. Its other fields are as an earlier request left them.
    #[inline]
    pub fn push(&mut self, id: u64, opcode: Opcode, pieces: impl Iterator<Item = Piece>) -> &mut SendRequest {
        let first = self.pieces.len();
        pieces.take(MAX_PIECES).for_each(|piece| self.pieces.push(piece));
        let next = self.requests.as_ptr().wrapping_add(self.len + 1);
        let request = &mut self.requests[self.len];
        self.len += 1;
        (request.id, request.opcode, request.flags, request.next) = (id, opcode, 0, next);
        (request.pieces, request.count) =
            (self.pieces.as_ptr().wrapping_add(first), (self.pieces.len() - first) as u32);
        request
    }

    /// A WRITE of nothing, which needs no key, and fails only if the peer's device does not answer.
    pub fn push_probe(&mut self, id: u64) {
        // The providers of Intel and Chelsio read a request's first piece even if it has none.
        static NOTHING: Piece = Piece { address: 0, len: 0, key: 0 };
        let request = self.push(id, Opcode::Write, std::iter::empty());
        (request.pieces, request.remote_address, request.remote_key) = (&raw const NOTHING, 0, 0);
    }

    #[inline]
    pub fn last(&mut self) -> Option<&mut SendRequest> {
        self.requests[..self.len].last_mut()
    }

    /// Leaves it empty. After an error some may have been posted.
    ///
    /// # Safety
    /// As for [`Pair::post`].
    #[inline]
    pub unsafe fn post(&mut self, pair: &mut dyn Pair) -> io::Result<()> {
        let Some(last) = self.last() else { return Ok(()) };
        last.next = ptr::null();
        // SAFETY: the requests are linked, and the caller answers for their memory.
        let posted = unsafe { pair.post(self.requests.as_ptr()) };
        self.len = 0;
        self.pieces.clear();
        posted
    }
}

/// What one queue pair may be asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Of the registered memory.
    pub key: u32,
    /// Requests in its send queue, at most [`MAX_DEPTH`] on a target.
    pub depth: u32,
    /// READs at once.
    pub reads: u32,
    pub read_pieces: usize,
    pub write_pieces: usize,
    /// Bytes that may be sent inline.
    pub inline: u32,
    pub can_invalidate: bool,
}

/// A connection's send queue.
pub(crate) trait Pair: Send {
    /// # Safety
    /// `first` starts a list. The memory that it names is the device's until a completion at or after the request,
    /// or until the queue pair has been destroyed.
    unsafe fn post(&mut self, first: *const SendRequest) -> io::Result<()>;
}

/// A completion queue, and the receive queue that goes with it.
pub(crate) trait Receiver: Send {
    /// How many receives it holds, and the key of the registered memory.
    fn shape(&self) -> (usize, u32);
    fn poll(&mut self, completions: &mut [Completion]) -> usize;
    /// # Safety
    /// `first` starts a list. The memory that it names is the device's until the request's completion, or until
    /// every queue pair that could take it has been destroyed.
    unsafe fn post(&mut self, first: *const ReceiveRequest) -> io::Result<()>;
    /// Has the next completion wake a sleeper. Returns false if it must be polled once more first.
    fn doze(&mut self) -> bool;
    fn waker(&self) -> Option<BorrowedFd<'_>>;
}
