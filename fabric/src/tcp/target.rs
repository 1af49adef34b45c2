//! The target's end of a connection.

use shunt_nvme_spec::{Command, Status};

use super::digest::{Digest, Digests};
use super::fault::{Fault, check};
use super::pdu::{self, Common, Span, field};
use super::reader::{HOST, Piece, Reader};
use super::writer::Writer;
use crate::capsule::Ring;
use crate::limits::{MAX_IN_CAPSULE, MAX_TRANSFER};
use crate::{Fatal, Output, Tag, Transfer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A command has come, and holds `tag` until it is completed.
    Command { tag: Tag },
    /// The last `len` consumed bytes are the command's next data. Their digest is not yet checked.
    Data { tag: Tag, len: usize },
    /// All of the command's data has come. Unless `digest_ok`, write none of it, and complete the command
    /// with [`Status::TRANSIENT_TRANSPORT_ERROR`].
    DataComplete { tag: Tag, digest_ok: bool },
    /// Further input is discarded, and nothing more is written.
    Fatal(Fatal),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// No data is on its way from the host.
    Open,
    /// Data is on its way, in the capsule or after an R2T.
    Receiving,
    /// The capsule's data is skipped, as its SGL is bad.
    Skipping,
    /// Completed early: the response waits until the data has been swallowed.
    Deferred,
    /// The data PDU has told the host of success.
    Answered,
}

struct Slot {
    command: Command,
    transfer: Transfer,
    state: State,
    digest_ok: bool,
    /// Bytes that the host is to send, and that no PDU header has yet announced.
    awaited: u32,
    deferred: (Status, u64),
}

/// One queue of a controller, over one TCP connection.
pub struct TargetConnection {
    reader: Reader<HOST>,
    queue: Queue,
}

struct Queue {
    writer: Writer,
    slots: Vec<Slot>,
    free: Vec<Tag>,
    /// The command whose payload is being read.
    current: Tag,
    ring: Ring,
}

impl Default for TargetConnection {
    fn default() -> Self {
        Self::new()
    }
}

impl TargetConnection {
    pub fn new() -> Self {
        let mut queue = Queue {
            writer: Writer::new(Digests::default()),
            slots: Vec::new(),
            free: Vec::new(),
            current: 0,
            ring: Ring::default(),
        };
        queue.grow();
        Self { reader: Reader::new(), queue }
    }

    /// Consumes input up to the next event. Call again with the rest, even if that is empty, until there is
    /// no event: all input is then consumed.
    #[inline(always)]
    pub fn receive(&mut self, bytes: &[u8], out: &mut impl Output) -> (usize, Option<Event>) {
        let mut consumed = 0;
        loop {
            let (used, piece) = self.reader.next(&bytes[consumed..]);
            consumed += used;
            let event = match piece {
                Piece::Nothing => return (consumed, None),
                Piece::Header { common, bytes, data_len } => {
                    let event = self.queue.on_header(common, bytes, data_len, out);
                    event.unwrap_or_else(|fault| self.queue.terminate(fault, bytes, out))
                }
                Piece::Payload(len) => self.queue.on_payload(len),
                Piece::End { digest_ok } => self.queue.on_end(digest_ok, out),
                Piece::Bad { fault, bytes } => self.queue.terminate(fault, bytes, out),
            };
            if let Some(event) = event {
                if let Event::Fatal(_) = event {
                    self.reader.close();
                }
                return (consumed, Some(event));
            }
        }
    }

    /// After [`Event::Data`], whether the PDU has more. All input is then consumed, and no event is due.
    #[inline(always)]
    pub fn is_amid_payload(&self) -> bool {
        self.reader.is_amid_payload()
    }

    #[inline]
    pub fn command(&self, tag: Tag) -> &Command {
        &self.queue.slots[usize::from(tag)].command
    }

    #[inline]
    pub fn transfer(&self, tag: Tag) -> Transfer {
        self.queue.slots[usize::from(tag)].transfer
    }

    /// Whether [`end_data`](Self::end_data) needs the payload's digest.
    #[inline]
    pub fn data_digest(&self) -> bool {
        self.queue.writer.digests.data
    }

    /// The commands whose response is not yet written.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.queue.slots.len() - self.queue.free.len()
    }

    /// Applies a successful Connect, before it is completed. `size` counts entries. Nothing allocates after this.
    pub fn set_queue(&mut self, qid: u16, size: u16, sq_flow_control: bool) {
        self.queue.ring.set(qid, size, sq_flow_control);
        self.queue.grow();
    }

    /// Asks, once, for all the data of a [`Transfer::FromHost`] command.
    #[inline]
    pub fn request_data(&mut self, tag: Tag, out: &mut impl Output) {
        let slot = &mut self.queue.slots[usize::from(tag)];
        let (State::Open, Transfer::FromHost(len)) = (slot.state, slot.transfer) else {
            panic!("the command has no data to ask for");
        };
        slot.state = State::Receiving;
        slot.awaited = len;
        self.queue.writer.header(pdu::R2T, 0, &Span::new(slot.command.id.get(), tag, 0, len), 0, out);
    }

    /// Starts the one data PDU of a [`Transfer::ToHost`] command that has succeeded. Queue `len` bytes of
    /// payload, then call [`end_data`](Self::end_data) and [`complete`](Self::complete), with no other call
    /// before the former.
    #[inline(always)]
    pub fn begin_data(&mut self, tag: Tag, len: u32, out: &mut impl Output) {
        let queue = &mut self.queue;
        let slot = &mut queue.slots[usize::from(tag)];
        debug_assert!(slot.state == State::Open && slot.transfer == Transfer::ToHost(len));
        let mut flags = pdu::LAST;
        // An admin command may have a result, which only a response can carry.
        if queue.ring.lacks_flow_control && queue.ring.id != 0 {
            flags |= pdu::SUCCESS;
            slot.state = State::Answered;
        }
        queue.writer.header(pdu::C2H_DATA, flags, &Span::new(slot.command.id.get(), 0, 0, len), len, out);
    }

    /// Ends a data PDU. `digest` is ignored unless [`data_digest`](Self::data_digest) is on.
    #[inline]
    pub fn end_data(&mut self, digest: Digest, out: &mut impl Output) {
        self.queue.writer.data_digest(digest, out);
    }

    /// Ends a command, which brings no further event. If its data is still on its way,
    /// [`receive`](Self::receive) swallows that and then writes the response.
    #[inline(always)]
    pub fn complete(&mut self, tag: Tag, status: Status, result: u64, out: &mut impl Output) {
        let slot = &mut self.queue.slots[usize::from(tag)];
        match slot.state {
            State::Open => self.queue.respond(tag, status, result, out),
            State::Receiving | State::Skipping => {
                slot.state = State::Deferred;
                slot.deferred = (status, result);
            }
            State::Answered => {
                assert!(status.is_success(), "a command fails after its data has reported success");
                self.queue.release(tag);
            }
            State::Free | State::Deferred => panic!("a command is completed twice"),
        }
    }
}

impl Queue {
    /// Makes a slot for every command that the queue can hold. The lowest tags are used first.
    fn grow(&mut self) {
        let tags = self.slots.len() as Tag..self.ring.tags();
        self.slots.extend(tags.clone().map(|_| Slot {
            command: Command::default(),
            transfer: Transfer::None,
            state: State::Free,
            digest_ok: true,
            awaited: 0,
            deferred: (Status::SUCCESS, 0),
        }));
        self.free.reserve_exact(self.slots.len() - self.free.len());
        self.free.splice(..0, tags.rev());
    }

    #[inline(always)]
    fn on_header(
        &mut self,
        common: Common,
        header: &[u8],
        data_len: u32,
        out: &mut impl Output,
    ) -> Result<Option<Event>, Fault> {
        match common.kind {
            pdu::COMMAND => self.on_command(pdu::specific(header), data_len).map(Some),
            pdu::H2C_DATA => self.on_data_header(common, pdu::specific(header), data_len).map(|()| None),
            pdu::IC_REQ => self.on_init(pdu::specific(header), out).map(|()| None),
            _ => Ok(Some(Event::Fatal(self.writer.terminated(pdu::specific(header))))),
        }
    }

    #[cold]
    fn on_init(&mut self, init: &pdu::Init, out: &mut impl Output) -> Result<(), Fault> {
        check(init.version == 0, Fault::Unsupported(field::VERSION))?;
        check(init.alignment <= pdu::MAX_ALIGNMENT, Fault::InvalidField(field::ALIGNMENT))?;
        self.writer.digests = Digests::from_wire(init.digests);
        self.writer.alignment = init.alignment;
        self.writer.init(pdu::IC_RESP, MAX_TRANSFER, out);
        Ok(())
    }

    #[inline(always)]
    fn on_command(&mut self, command: &Command, data_len: u32) -> Result<Event, Fault> {
        check(data_len <= MAX_IN_CAPSULE, Fault::LimitExceeded)?;
        let tag = self.free.pop().ok_or(Fault::Sequence)?;
        let slot = &mut self.slots[usize::from(tag)];
        slot.command = *command;
        slot.transfer = Transfer::of(command, data_len);
        slot.digest_ok = true;
        slot.state = match slot.transfer {
            _ if data_len == 0 => State::Open,
            Transfer::InCapsule(_) => State::Receiving,
            _ => State::Skipping,
        };
        self.current = tag;
        self.ring.advance();
        Ok(Event::Command { tag })
    }

    #[inline]
    fn on_data_header(&mut self, common: Common, span: &Span, data_len: u32) -> Result<(), Fault> {
        let tag = span.transfer_tag.get();
        let slot = self.slots.get_mut(usize::from(tag)).filter(|slot| slot.awaited > 0);
        let slot = slot.ok_or(Fault::InvalidField(field::TRANSFER_TAG))?;
        let (offset, total) = (span.offset.get(), slot.transfer.bytes());
        check(span.command_id == slot.command.id, Fault::InvalidField(field::COMMAND_ID))?;
        check(span.length == data_len, Fault::InvalidField(field::LENGTH))?;
        check(data_len <= MAX_TRANSFER, Fault::LimitExceeded)?;
        check(offset.saturating_add(data_len) <= total, Fault::OutOfRange)?;
        check(offset == total - slot.awaited, Fault::Sequence)?;
        let is_last = common.flags & pdu::LAST != 0;
        check(is_last == (data_len == slot.awaited), Fault::Sequence)?;
        slot.awaited -= data_len;
        self.current = tag;
        Ok(())
    }

    #[inline]
    fn on_payload(&self, len: usize) -> Option<Event> {
        let tag = self.current;
        (self.slots[usize::from(tag)].state == State::Receiving).then_some(Event::Data { tag, len })
    }

    #[inline(always)]
    fn on_end(&mut self, digest_ok: bool, out: &mut impl Output) -> Option<Event> {
        let tag = self.current;
        let slot = &mut self.slots[usize::from(tag)];
        slot.digest_ok &= digest_ok;
        if slot.awaited > 0 {
            return None;
        }
        match std::mem::replace(&mut slot.state, State::Open) {
            State::Receiving => Some(Event::DataComplete { tag, digest_ok: slot.digest_ok }),
            State::Deferred => {
                let (status, result) = slot.deferred;
                self.respond(tag, status, result, out);
                None
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn respond(&mut self, tag: Tag, status: Status, result: u64, out: &mut impl Output) {
        let completion = self.ring.completion(&self.slots[usize::from(tag)].command, status, result);
        self.writer.header(pdu::RESPONSE, 0, &completion, 0, out);
        self.release(tag);
    }

    #[inline]
    fn release(&mut self, tag: Tag) {
        self.slots[usize::from(tag)].state = State::Free;
        self.free.push(tag);
    }

    #[cold]
    fn terminate(&mut self, fault: Fault, header: &[u8], out: &mut impl Output) -> Option<Event> {
        self.writer.terminate(pdu::C2H_TERM_REQ, fault, header, out);
        Some(Event::Fatal(Fatal::Sent(fault)))
    }
}
