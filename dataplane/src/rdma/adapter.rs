//! One core's share of one device: its completions, and the frames of its shared receive queue.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::{mem, ptr};

use foldhash::HashMap;
use shunt_netstack::{Buf, FRAME_SIZE, Pool};
use shunt_nvme_spec::Command;
use zerocopy::FromBytes;

use super::verbs::{Completion, Piece, ReceiveRequest, Receiver};

/// Tells a receive's id from that of a queue's request.
const RECEIVE: u64 = 1 << 63;
const COMMAND: usize = size_of::<Command>();
const RESERVED: &str = "the lane's reserve has the frames";

/// A capsule's command lands apart from its data, which so has a page to itself.
struct Slot {
    command: Buf,
    data: Buf,
    pieces: [Piece; 2],
    request: ReceiveRequest,
}

pub(crate) struct Adapter {
    receiver: Box<dyn Receiver>,
    slots: Box<[Slot]>,
    /// The last slot that was given back since they were posted. Its request leads to the others'.
    unposted: *const ReceiveRequest,
    /// By the queue pair's number.
    connections: HashMap<u32, usize>,
}

impl Adapter {
    pub fn new(receiver: Box<dyn Receiver>, pool: &Pool) -> Self {
        let (count, key) = receiver.shape();
        let frames =
            Vec::from_iter((0..count.div_ceil(FRAME_SIZE / COMMAND)).map(|_| pool.take().expect(RESERVED)));
        let slot = |index: usize| {
            let command = frames[index * COMMAND / FRAME_SIZE].slice(index * COMMAND % FRAME_SIZE, COMMAND);
            let data = pool.take().expect(RESERVED);
            let request = ReceiveRequest {
                id: RECEIVE | index as u64,
                next: ptr::null(),
                pieces: ptr::null(),
                count: 2,
            };
            Slot { pieces: [Piece::of(&command, key), Piece::of(&data, key)], command, data, request }
        };
        let slots = (0..count).map(slot).collect();
        let mut adapter = Self { receiver, slots, unposted: ptr::null(), connections: HashMap::default() };
        (0..count).for_each(|slot| adapter.give_back(slot));
        adapter.post_receives();
        adapter
    }

    /// No queue pair may be left.
    pub fn into_receiver(self) -> Box<dyn Receiver> {
        self.receiver
    }

    pub fn learn(&mut self, number: u32, connection: usize) {
        self.connections.insert(number, connection);
    }

    pub fn forget(&mut self, number: u32) {
        self.connections.remove(&number);
    }

    #[inline]
    pub fn connection_of(&self, number: u32) -> Option<usize> {
        self.connections.get(&number).copied()
    }

    #[inline]
    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        self.receiver.poll(completions)
    }

    /// None unless it is a receive's. That slot is then the caller's, until it is given back.
    #[inline]
    pub fn slot_in(completion: Completion) -> Option<usize> {
        completion.id.checked_sub(RECEIVE).map(|slot| slot as usize)
    }

    #[inline]
    pub fn command(&self, slot: usize) -> &Command {
        Command::ref_from_bytes(&self.slots[slot].command).expect("it has that size")
    }

    pub fn data(&self, slot: usize) -> &[u8] {
        &self.slots[slot].data
    }

    /// The slot gets a fresh frame, which the caller has reserved.
    #[inline]
    pub fn take_data(&mut self, slot: usize, len: usize, pool: &Pool) -> Buf {
        let slot = &mut self.slots[slot];
        let mut data = mem::replace(&mut slot.data, pool.take().expect("the frame was reserved"));
        slot.pieces[1] = Piece::of(&slot.data, slot.pieces[1].key);
        data.truncate(len);
        data
    }

    #[inline]
    pub fn give_back(&mut self, slot: usize) {
        let slot = &mut self.slots[slot];
        (slot.request.next, slot.request.pieces) = (self.unposted, slot.pieces.as_ptr());
        self.unposted = &raw const slot.request;
    }

    #[inline]
    pub fn post_receives(&mut self) {
        if !self.unposted.is_null() {
            // SAFETY: the list is of slots that were given back, and each keeps its frames until its completion.
            let posted = unsafe { self.receiver.post(mem::replace(&mut self.unposted, ptr::null())) };
            // The queue has room for every slot, so only a device that is going refuses, and the acceptor hears of that.
            posted.unwrap_or(());
        }
    }

    pub fn doze(&mut self) -> bool {
        self.receiver.doze()
    }

    pub fn waker(&self) -> Option<BorrowedFd<'_>> {
        self.receiver.waker()
    }
}
