//! The host's end of a connection.

use std::ops::Range;

use shunt_nvme_spec::{Command, Completion, SglDescriptor, Status, opcode};

use super::digest::{Digest, Digests};
use super::fault::{Fault, check};
use super::pdu::{self, Common, Span, field};
use super::reader::{CONTROLLER, Piece, Reader};
use super::writer::Writer;
use crate::capsule::{PLAIN_FLAGS, direction};
use crate::limits::MAX_IN_CAPSULE;
use crate::{Fatal, HostEvent, Output, Submitted};

/// The least MAXH2CDATA that a controller may state.
const MIN_DATA_LIMIT: u32 = 4096;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    Reading,
    /// Every command that is not reading, with or without data.
    Writing,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    state: State,
    bad_digest: bool,
    /// An Authentication Receive only makes room for a message, and SPDK's target sends no more than that.
    may_fall_short: bool,
    transfer_tag: u16,
    len: u32,
    /// Bytes sent or received.
    moved: u32,
    /// The end of the bytes that have been asked for.
    wanted: u32,
}

/// One queue, over one TCP connection.
pub struct HostConnection {
    reader: Reader<CONTROLLER>,
    queue: Queue,
}

struct Queue {
    writer: Writer,
    slots: Vec<Slot>,
    /// Empty until the controller has answered.
    free: Vec<u16>,
    /// The command whose payload is being read, and whether that PDU completes it.
    current: (u16, bool),
    max_data: u32,
    max_in_capsule: u32,
}

impl HostConnection {
    /// Writes the ICReq. `depth` is the most commands that will be outstanding.
    pub fn new(digests: Digests, depth: u16, out: &mut impl Output) -> Self {
        const ONE_R2T_AT_A_TIME: u32 = 0;
        let writer = Writer::new(digests);
        writer.init(pdu::IC_REQ, ONE_R2T_AT_A_TIME, out);
        let slots = vec![Slot::default(); depth.into()];
        let queue =
            Queue { writer, slots, free: Vec::new(), current: (0, false), max_data: 0, max_in_capsule: 0 };
        Self { reader: Reader::new(), queue }
    }

    /// Sets how much data a capsule may carry. Until then only Fabrics commands carry any.
    pub fn set_max_in_capsule(&mut self, bytes: u32) {
        self.queue.max_in_capsule = bytes;
    }

    /// Whether [`end_data`](Self::end_data) needs the payload's digest.
    #[inline]
    pub fn data_digest(&self) -> bool {
        self.queue.writer.digests.data
    }

    /// Sends a command that moves `command.data.length` bytes, filling in its id and its SGL.
    /// Returns nothing if the connection is not ready, or is full.
    #[inline]
    pub fn submit(&mut self, command: &Command, out: &mut impl Output) -> Option<Submitted> {
        let queue = &mut self.queue;
        let cid = queue.free.pop()?;
        let len = command.data.length.get();
        let is_reading = direction(command) == opcode::TO_HOST;
        let room = if command.opcode == opcode::FABRICS { MAX_IN_CAPSULE } else { queue.max_in_capsule };
        let in_capsule = !is_reading && len > 0 && len <= room;
        let (kind, moved) =
            if in_capsule { (SglDescriptor::IN_CAPSULE, len) } else { (SglDescriptor::TRANSPORT, 0) };
        let state = if is_reading { State::Reading } else { State::Writing };
        let may_fall_short = is_reading && command.opcode == opcode::FABRICS;
        queue.slots[usize::from(cid)] =
            Slot { state, may_fall_short, len, moved, wanted: moved, ..Slot::default() };
        let (flags, data) = (command.flags | PLAIN_FLAGS, SglDescriptor::new(kind, 0, len));
        queue.writer.header(
            pdu::COMMAND,
            0,
            &Command { id: cid.into(), flags, data, ..*command },
            moved,
            out,
        );
        Some(Submitted { cid, in_capsule })
    }

    /// Submits a command with a copy of `data`, if that goes in the capsule, as a Connect's always does.
    pub fn submit_with(
        &mut self,
        command: &Command,
        data: &[u8],
        out: &mut impl Output,
    ) -> Option<Submitted> {
        let submitted = self.submit(command, out)?;
        if submitted.in_capsule {
            out.write(data);
            self.end_data(Digest::of(data), out);
        }
        Some(submitted)
    }

    /// Starts a data PDU, if the controller still waits for one. Queue that range of the command's buffer,
    /// call [`end_data`](Self::end_data), and repeat.
    #[inline]
    pub fn begin_data(&mut self, cid: u16, out: &mut impl Output) -> Option<Range<usize>> {
        let queue = &mut self.queue;
        let slot = &mut queue.slots[usize::from(cid)];
        let (offset, len) = (slot.moved, slot.wanted.saturating_sub(slot.moved).min(queue.max_data));
        if len == 0 {
            return None;
        }
        slot.moved += len;
        let flags = if slot.moved == slot.wanted { pdu::LAST } else { 0 };
        queue.writer.header(pdu::H2C_DATA, flags, &Span::new(cid, slot.transfer_tag, offset, len), len, out);
        Some(offset as usize..slot.moved as usize)
    }

    /// Ends a PDU's data. `digest` is ignored unless [`data_digest`](Self::data_digest) is on.
    #[inline]
    pub fn end_data(&mut self, digest: Digest, out: &mut impl Output) {
        self.queue.writer.data_digest(digest, out);
    }

    /// Consumes input up to the next event. Call again with the rest, even if that is empty, until there is
    /// no event: all input is then consumed.
    #[inline]
    pub fn receive(&mut self, bytes: &[u8], out: &mut impl Output) -> (usize, Option<HostEvent>) {
        let mut consumed = 0;
        loop {
            let (used, piece) = self.reader.next(&bytes[consumed..]);
            consumed += used;
            let event = match piece {
                Piece::Nothing => return (consumed, None),
                Piece::Header { common, bytes, data_len } => {
                    let event = self.queue.on_header(common, bytes, data_len);
                    event.unwrap_or_else(|fault| self.queue.terminate(fault, bytes, out))
                }
                Piece::Payload(len) => Some(self.queue.on_payload(len)),
                Piece::End { digest_ok } => self.queue.on_end(digest_ok),
                Piece::Bad { fault, bytes } => self.queue.terminate(fault, bytes, out),
            };
            if let Some(event) = event {
                if let HostEvent::Fatal(_) = event {
                    self.reader.close();
                    self.queue.free.clear();
                }
                return (consumed, Some(event));
            }
        }
    }
}

impl Queue {
    #[inline]
    fn on_header(
        &mut self,
        common: Common,
        header: &[u8],
        data_len: u32,
    ) -> Result<Option<HostEvent>, Fault> {
        match common.kind {
            pdu::RESPONSE => self.on_response(pdu::specific(header)).map(Some),
            pdu::C2H_DATA => self.on_data_header(common, pdu::specific(header), data_len).map(|()| None),
            pdu::R2T => self.on_r2t(pdu::specific(header)).map(Some),
            pdu::IC_RESP => self.on_init(pdu::specific(header)).map(Some),
            _ => Ok(Some(HostEvent::Fatal(self.writer.terminated(pdu::specific(header))))),
        }
    }

    #[cold]
    fn on_init(&mut self, init: &pdu::Init) -> Result<HostEvent, Fault> {
        let limit = init.limit.get();
        check(init.version == 0, Fault::Unsupported(field::VERSION))?;
        check(init.alignment <= pdu::MAX_ALIGNMENT, Fault::InvalidField(field::ALIGNMENT))?;
        check(Digests::from_wire(init.digests) == self.writer.digests, Fault::Unsupported(field::DIGESTS))?;
        check(limit >= MIN_DATA_LIMIT && limit.is_multiple_of(4), Fault::InvalidField(field::LIMIT))?;
        self.writer.alignment = init.alignment;
        self.max_data = limit;
        self.free.extend((0..self.slots.len() as u16).rev());
        Ok(HostEvent::Ready)
    }

    #[inline]
    fn slot(&mut self, cid: u16, id_field: u32) -> Result<&mut Slot, Fault> {
        let slot = self.slots.get_mut(usize::from(cid)).filter(|slot| slot.state != State::Free);
        slot.ok_or(Fault::InvalidField(id_field))
    }

    #[inline]
    fn on_response(&mut self, completion: &Completion) -> Result<HostEvent, Fault> {
        let (cid, status) = (completion.id.get(), Status::from_wire(completion.status.get()));
        let slot = self.slot(cid, field::RESPONSE_ID)?;
        check(slot.moved == slot.len || slot.may_fall_short || !status.is_success(), Fault::Sequence)?;
        Ok(self.finish(cid, status, completion.result.get()))
    }

    #[inline]
    fn on_r2t(&mut self, span: &Span) -> Result<HostEvent, Fault> {
        let cid = span.command_id.get();
        let slot = self.slot(cid, field::COMMAND_ID)?;
        check(slot.state == State::Writing, Fault::Sequence)?;
        check(slot.moved == slot.wanted, Fault::LimitExceeded)?;
        check(span.length != 0, Fault::InvalidField(field::LENGTH))?;
        slot.wanted = slot.next_end(span)?;
        slot.transfer_tag = span.transfer_tag.get();
        Ok(HostEvent::DataWanted { cid })
    }

    #[inline]
    fn on_data_header(&mut self, common: Common, span: &Span, data_len: u32) -> Result<(), Fault> {
        let cid = span.command_id.get();
        let slot = self.slot(cid, field::COMMAND_ID)?;
        check(slot.state == State::Reading, Fault::Sequence)?;
        check(span.length == data_len, Fault::InvalidField(field::LENGTH))?;
        let is_last =
            (slot.next_end(span)? == slot.len || slot.may_fall_short) && common.flags & pdu::LAST != 0;
        // Taken with or without SQ flow control, as SPDK's target sets it either way.
        let completes = common.flags & pdu::SUCCESS != 0;
        check(is_last || !completes, Fault::InvalidField(field::FLAGS))?;
        self.current = (cid, completes);
        Ok(())
    }

    #[inline]
    fn on_payload(&mut self, len: usize) -> HostEvent {
        let (cid, _) = self.current;
        let slot = &mut self.slots[usize::from(cid)];
        let offset = slot.moved;
        slot.moved += len as u32;
        HostEvent::Data { cid, offset, len }
    }

    #[inline]
    fn on_end(&mut self, digest_ok: bool) -> Option<HostEvent> {
        let (cid, completes) = self.current;
        self.slots[usize::from(cid)].bad_digest |= !digest_ok;
        completes.then(|| self.finish(cid, Status::SUCCESS, 0))
    }

    #[inline]
    fn finish(&mut self, cid: u16, status: Status, result: u64) -> HostEvent {
        let is_corrupt = std::mem::take(&mut self.slots[usize::from(cid)]).bad_digest && status.is_success();
        self.free.push(cid);
        HostEvent::Complete {
            cid,
            status: if is_corrupt { Status::TRANSIENT_TRANSPORT_ERROR } else { status },
            result,
        }
    }

    #[cold]
    fn terminate(&mut self, fault: Fault, header: &[u8], out: &mut impl Output) -> Option<HostEvent> {
        self.writer.terminate(pdu::H2C_TERM_REQ, fault, header, out);
        Some(HostEvent::Fatal(Fatal::Sent(fault)))
    }
}

impl Slot {
    /// Where `span` ends. It must carry on from what has moved, and stay within the buffer.
    #[inline]
    fn next_end(&self, span: &Span) -> Result<u32, Fault> {
        let end = span.offset.get().checked_add(span.length.get()).filter(|&end| end <= self.len);
        let end = end.ok_or(Fault::OutOfRange)?;
        check(span.offset == self.moved, Fault::Sequence)?;
        Ok(end)
    }
}
