//! A target's connection: what it posts for its commands, and what it keeps until the device is done with that.
//!
//! A send queue completes in order, so only the requests after which something is to happen ask for a completion.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{io, mem};

use shunt_fabric::limits::MAX_TAGS;
use shunt_fabric::rdma::TargetQueue;
use shunt_fabric::{Tag, Transfer};
use shunt_netstack::{Buf, FRAME_SIZE, Pool, ReadLayout};
use shunt_nvme_spec::{Command, Completion as Response, Status, fabrics, opcode};
use zerocopy::IntoBytes;

use super::verbs::{Batch, Completion, Limits, MAX_DEPTH, Opcode, Pair, Piece, SendRequest};
use super::{Arrival, Token};
use crate::frames::lay_out;

const RESPONSE: usize = size_of::<Response>();
const _: () = assert!(MAX_DEPTH * RESPONSE <= FRAME_SIZE);

/// A command's data has all come.
#[derive(Clone, Copy)]
pub(crate) enum Fetched {
    Frames(Tag),
    Heap(Tag),
}

#[derive(Default)]
struct Slot {
    frames: Vec<Buf>,
    heap: Vec<u8>,
    /// How many of the frames have been posted, or how many bytes of a reply.
    done: usize,
    /// Its response must wait for its data.
    is_moving: bool,
    outcome: Option<(Status, u64)>,
}

/// What a completion will mean.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// The requests since the last mark, the READs among them, and the frames of `sent` that they name.
    requests: u32,
    reads: u32,
    frames: usize,
    then: Then,
}

#[derive(Clone, Copy, Default)]
enum Then {
    #[default]
    Nothing,
    Fetched(Tag),
    /// That many bytes have passed through the staging frame.
    Staged(usize),
}

pub(crate) struct Queue {
    pub capsules: TargetQueue,
    pub token: Token,
    pub device: usize,
    pub number: u32,
    /// The lane's for it.
    pub index: usize,
    pub is_listed: bool,
    pub owes_probe: bool,
    has_had_command: bool,
    /// None once nothing more is to be posted.
    pair: Option<Box<dyn Pair>>,
    limits: Limits,
    /// By tag.
    slots: Box<[Slot]>,
    /// Commands that wait to post their READs, and those that wait to post their WRITEs and response.
    fetches: VecDeque<Tag>,
    answers: VecDeque<Tag>,
    /// Those whose data is on the heap. It crosses a frame at a time, so a stalled host holds no other.
    staged: VecDeque<Tag>,
    is_staging: bool,
    /// The frame of the responses, and the staging frame.
    own: Vec<Buf>,
    /// Frames that are being written to the host.
    sent: VecDeque<Buf>,
    marks: VecDeque<Mark>,
    /// For the requests that no completion will yet tell of.
    unmarked: Mark,
    /// Requests and READs that are not known to have completed.
    in_flight: u32,
    reads: u32,
    responses: usize,
}

impl Queue {
    pub fn new(
        Arrival { token, device, number, pair, limits, .. }: Arrival,
        index: usize,
        pool: &Pool,
    ) -> Self {
        let tags = || VecDeque::with_capacity(MAX_TAGS);
        Self {
            capsules: TargetQueue::default(),
            token,
            device,
            number,
            index,
            is_listed: false,
            owes_probe: false,
            has_had_command: false,
            pair: Some(pair),
            limits,
            slots: (0..MAX_TAGS).map(|_| Slot::default()).collect(),
            fetches: tags(),
            answers: tags(),
            staged: VecDeque::new(),
            is_staging: false,
            own: (0..2).map(|_| pool.take().expect("the lane's reserve has the frames")).collect(),
            sent: VecDeque::new(),
            marks: VecDeque::with_capacity(limits.depth as usize),
            unmarked: Mark::default(),
            in_flight: 0,
            reads: 0,
            responses: 0,
        }
    }

    /// None if the queue is overrun.
    #[inline]
    pub fn receive(&mut self, command: &Command, in_capsule: u32) -> Option<Tag> {
        self.capsules.receive(command, in_capsule)
    }

    /// Whether the queue's first command is a Connect for a controller that has no keep-alive timer.
    #[cold]
    pub fn is_first_without_keep_alive(&mut self, tag: Tag) -> bool {
        let command = self.capsules.command(tag);
        let is_connect = command.opcode == opcode::FABRICS && command.nsid.get() as u8 == fabrics::CONNECT;
        let (qid, keep_alive) = (command.cdw10.get() >> 16, command.cdw12.get());
        !mem::replace(&mut self.has_had_command, true) && is_connect && (qid, keep_alive) == (0, 0)
    }

    #[inline]
    pub fn is_completed(&self, tag: Tag) -> bool {
        self.slots[usize::from(tag)].outcome.is_some()
    }

    /// Reads a command's data from the host, into frames that have been reserved.
    #[inline]
    pub fn fetch_frames(&mut self, tag: Tag, pool: &Pool) {
        let slot = &mut self.slots[usize::from(tag)];
        lay_out(pool, ReadLayout::PAGES, self.capsules.transfer(tag).bytes() as usize, &mut slot.frames);
        slot.is_moving = true;
        self.fetches.push_back(tag);
    }

    #[inline]
    pub fn take_frames(&mut self, tag: Tag, into: &mut Vec<Buf>) {
        into.append(&mut self.slots[usize::from(tag)].frames);
    }

    /// Whole pages, which go ahead of the response.
    #[inline]
    pub fn send_frames(&mut self, tag: Tag, frames: &mut Vec<Buf>) {
        self.slots[usize::from(tag)].frames.append(frames);
    }

    /// Writes `reply` to the host, or for a command that sends data, reads that.
    pub fn move_on_heap(&mut self, tag: Tag, reply: Vec<u8>) {
        let slot = &mut self.slots[usize::from(tag)];
        (slot.heap, slot.is_moving) = (reply, true);
        self.staged.push_back(tag);
    }

    pub fn take_heap(&mut self, tag: Tag) -> Vec<u8> {
        mem::take(&mut self.slots[usize::from(tag)].heap)
    }

    pub fn heap_bytes(&self) -> usize {
        self.staged.iter().map(|&tag| self.slots[usize::from(tag)].heap.len()).sum()
    }

    #[inline]
    pub fn complete(&mut self, tag: Tag, status: Status, result: u64) {
        let slot = &mut self.slots[usize::from(tag)];
        assert!(slot.outcome.replace((status, result)).is_none(), "a command is completed once");
        if !slot.is_moving {
            self.answers.push_back(tag);
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.answers.is_empty() && self.fetches.is_empty() && self.staged.is_empty())
    }

    /// Whether an answer is known not to have reached the host.
    pub fn has_answers(&self) -> bool {
        !(self.answers.is_empty() && self.staged.is_empty() && self.marks.is_empty())
    }

    /// Whether there is nothing more to wait for.
    pub fn is_settled(&self) -> bool {
        self.pair.is_none() || (self.in_flight == 0 && !self.has_work())
    }

    /// Returns whether it was still posting.
    pub fn stop_posting(&mut self) -> bool {
        self.pair.take().is_some()
    }

    /// Only once the queue pair has been destroyed.
    pub fn let_go(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.frames.clear());
        self.own.clear();
        self.sent.clear();
    }

    /// A completion may outlive its queue pair, so the id also has a part of the token.
    #[inline]
    fn request_id(&self) -> u64 {
        u64::from(self.token as u32) << 16 | self.index as u64
    }

    #[inline]
    pub fn index_in(completion: Completion) -> usize {
        usize::from(completion.id as u16)
    }

    #[inline]
    pub fn awaits(&self, completion: Completion) -> bool {
        completion.id == self.request_id() && self.pair.is_some()
    }

    /// Takes a successful completion. Returns how many frames that has freed, and whose data it has brought.
    #[inline]
    pub fn on_completion(&mut self) -> (usize, Option<Fetched>) {
        let mark = self.marks.pop_front().expect("only a marked request has a completion");
        (self.in_flight, self.reads) = (self.in_flight - mark.requests, self.reads - mark.reads);
        self.sent.drain(..mark.frames);
        let (tag, fetched) = match mark.then {
            Then::Fetched(tag) => (tag, Fetched::Frames(tag)),
            Then::Staged(len) if let Some(tag) = self.on_staged(len) => (tag, Fetched::Heap(tag)),
            _ => return (mark.frames, None),
        };
        let slot = &mut self.slots[usize::from(tag)];
        (slot.is_moving, slot.done) = (false, 0);
        if slot.outcome.is_none() {
            return (mark.frames, Some(fetched));
        }
        // It was a reply, or the command has failed meanwhile.
        slot.heap = Vec::new();
        self.answers.push_back(tag);
        (mark.frames + slot.frames.drain(..).count(), None)
    }

    /// Returns the command if that was the last of its data.
    #[cold]
    fn on_staged(&mut self, len: usize) -> Option<Tag> {
        let tag = self.staged[0];
        let (slot, transfer) = (&mut self.slots[usize::from(tag)], self.capsules.transfer(tag));
        if let Transfer::FromHost(_) = transfer {
            slot.heap.extend_from_slice(&self.own[1][..len]);
        }
        (slot.done, self.is_staging) = (slot.done + len, false);
        self.staged.pop_front_if(|_| slot.done == transfer.bytes() as usize)
    }

    /// Posts what the send queue has room for.
    pub fn post(&mut self, batch: &mut Batch) -> io::Result<()> {
        if self.pair.is_none() {
            return Ok(());
        }
        if mem::take(&mut self.owes_probe) && self.in_flight < self.limits.depth {
            self.count_request();
            batch.push_probe(self.request_id());
            self.mark(batch, Then::Nothing);
        }
        if !self.staged.is_empty() && !self.is_staging && self.may_read() {
            self.add_staged(batch);
        }
        while let Some(&tag) = self.fetches.front().filter(|_| self.may_read()) {
            let is_last = self.add_frames(batch, tag, Opcode::Read, self.limits.read_pieces);
            self.count_read();
            if is_last {
                self.fetches.pop_front();
                self.mark(batch, Then::Fetched(tag));
            }
        }
        while let Some(&tag) = self.answers.front().filter(|_| self.in_flight < self.limits.depth) {
            let slot = &self.slots[usize::from(tag)];
            if slot.done < slot.frames.len() {
                self.add_frames(batch, tag, Opcode::Write, self.limits.write_pieces);
            } else {
                self.answers.pop_front();
                self.add_response(batch, tag);
            }
        }
        // Bare responses hold only their places in the send queue, so they ask for a completion now and then.
        let Mark { requests, reads, frames, .. } = self.unmarked;
        if reads > 0 || frames > 0 || requests >= self.limits.depth.div_ceil(4) {
            self.mark(batch, Then::Nothing);
        }
        // SAFETY: a slot or `sent` keeps each frame until a mark at or after its request has completed, and all of
        // them until `let_go`. A response's place is used again only after as many as the send queue holds.
        unsafe { batch.post(self.pair.as_deref_mut().expect("it is still posting")) }
    }

    #[inline]
    fn may_read(&self) -> bool {
        self.in_flight < self.limits.depth && self.reads < self.limits.reads
    }

    #[inline]
    fn count_request(&mut self) {
        self.in_flight += 1;
        self.unmarked.requests += 1;
    }

    #[inline]
    fn count_read(&mut self) {
        self.reads += 1;
        self.unmarked.reads += 1;
    }

    #[inline]
    fn mark(&mut self, batch: &mut Batch, then: Then) {
        batch.last().expect("a mark follows a request").flags |= SendRequest::SIGNALLED;
        self.marks.push_back(Mark { then, ..mem::take(&mut self.unmarked) });
    }

    /// Adds a request for a command's next frames, and returns whether those were its last.
    #[inline]
    fn add_frames(&mut self, batch: &mut Batch, tag: Tag, opcode: Opcode, most: usize) -> bool {
        self.count_request();
        let (id, key, keyed) = (self.request_id(), self.limits.key, self.capsules.keyed(tag));
        let slot = &mut self.slots[usize::from(tag)];
        let frames = &slot.frames[slot.done..slot.frames.len().min(slot.done + most)];
        let request = batch.push(id, opcode, frames.iter().map(|frame| Piece::of(frame, key)));
        (request.remote_address, request.remote_key) =
            (keyed.address.wrapping_add((slot.done * FRAME_SIZE) as u64), keyed.key);
        slot.done += frames.len();
        slot.done == slot.frames.len()
    }

    #[inline]
    fn add_response(&mut self, batch: &mut Batch, tag: Tag) {
        self.count_request();
        let (id, keyed) = (self.request_id(), self.capsules.keyed(tag));
        let slot = &mut self.slots[usize::from(tag)];
        let (status, result) = slot.outcome.take().expect("it has been completed");
        self.unmarked.frames += mem::take(&mut slot.done);
        slot.frames.drain(..).for_each(|frame| self.sent.push_back(frame));
        self.responses = (self.responses + 1) % MAX_DEPTH;
        let place = &mut self.own[0].bytes_mut()[self.responses * RESPONSE..][..RESPONSE];
        place.copy_from_slice(self.capsules.respond(tag, status, result).as_bytes());
        let invalidates = keyed.invalidate && self.limits.can_invalidate;
        let opcode = if invalidates { Opcode::SendAndInvalidate } else { Opcode::Send };
        let request = batch.push(id, opcode, [Piece::of(place, self.limits.key)].into_iter());
        request.key_to_invalidate = if invalidates { keyed.key } else { 0 };
        if self.limits.inline >= RESPONSE as u32 {
            request.flags = SendRequest::INLINE;
        }
    }

    #[cold]
    fn add_staged(&mut self, batch: &mut Batch) {
        self.count_request();
        let tag = self.staged[0];
        let (id, keyed, transfer) =
            (self.request_id(), self.capsules.keyed(tag), self.capsules.transfer(tag));
        let (done, is_reply) = (self.slots[usize::from(tag)].done, matches!(transfer, Transfer::ToHost(_)));
        let len = FRAME_SIZE.min(transfer.bytes() as usize - done);
        if is_reply {
            self.own[1].bytes_mut()[..len].copy_from_slice(&self.slots[usize::from(tag)].heap[done..][..len]);
        } else {
            self.count_read();
        }
        let piece = Piece::of(&self.own[1][..len], self.limits.key);
        let request =
            batch.push(id, if is_reply { Opcode::Write } else { Opcode::Read }, [piece].into_iter());
        (request.remote_address, request.remote_key) = (keyed.address.wrapping_add(done as u64), keyed.key);
        self.is_staging = true;
        self.mark(batch, Then::Staged(len));
    }
}
