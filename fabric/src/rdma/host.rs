//! The host's end of a queue.
//!
//! It writes each command, and then all the data that this sends. The transport puts that where the target can
//! get it, and completes the descriptor if the data is not to go in the capsule.

use shunt_nvme_spec::{Command, Completion, SglDescriptor, Status, opcode};
use zerocopy::{FromBytes, IntoBytes};

use super::private;
use crate::capsule::{PLAIN_FLAGS, direction};
use crate::{Fatal, HostEvent, Output, Submitted};

pub struct HostQueue {
    /// By command id: the bytes that the command reads, if it has been sent.
    slots: Vec<Option<u32>>,
    /// Empty until the target has accepted.
    free: Vec<u16>,
    is_accepted: bool,
    max_in_capsule: u32,
    /// A response, and how many bytes of its command's data come before it counts.
    held: Option<(Completion, u32)>,
}

impl HostQueue {
    /// `depth` is the most commands that will be outstanding.
    pub fn new(depth: u16, max_in_capsule: u32) -> Self {
        Self {
            slots: vec![None; depth.into()],
            free: Vec::new(),
            is_accepted: false,
            max_in_capsule,
            held: None,
        }
    }

    /// Returns nothing if the queue is not ready, or is full.
    #[inline]
    pub fn submit(&mut self, command: &Command, out: &mut impl Output) -> Option<Submitted> {
        let (cid, len) = (self.free.pop()?, command.data.length.get());
        let is_reading = direction(command) == opcode::TO_HOST;
        let sends_data = !is_reading && len > 0;
        // Before a Connect, the target does not know that this is an I/O queue.
        let is_inline = sends_data && len <= self.max_in_capsule && command.opcode != opcode::FABRICS;
        let kind = if is_inline { SglDescriptor::IN_CAPSULE } else { SglDescriptor::TRANSPORT };
        let (flags, data) = (command.flags | PLAIN_FLAGS, SglDescriptor::new(kind, 0, len));
        self.slots[usize::from(cid)] = Some(if is_reading { len } else { 0 });
        out.write(Command { id: cid.into(), flags, data, ..*command }.as_bytes());
        Some(Submitted { cid, in_capsule: sends_data })
    }

    /// Takes whole messages: first the private data of the acceptance, then each response. That of a command which
    /// has read is followed by its data. Call again with the rest, even if that is empty, until there is no event.
    #[inline]
    pub fn receive(&mut self, message: &[u8]) -> (usize, Option<HostEvent>) {
        let event = match (&mut self.held, Completion::read_from_bytes(message)) {
            (Some((_, 0)), _) => return (0, self.held.take().map(|(response, _)| self.finish(&response))),
            _ if message.is_empty() && self.is_accepted => return (0, None),
            (Some((response, len)), _) => {
                HostEvent::Data { cid: response.id.get(), offset: 0, len: std::mem::take(len) as usize }
            }
            (None, _) if !self.is_accepted => self.on_accepted(message),
            (None, Err(_)) => HostEvent::Fatal(Fatal::Capsule("a response has the wrong length")),
            (None, Ok(response)) => match self.slots.get(usize::from(response.id.get())) {
                Some(&Some(len)) if len > 0 && Status::from_wire(response.status.get()).is_success() => {
                    self.held = Some((response, len));
                    return (message.len(), None);
                }
                Some(Some(_)) => self.finish(&response),
                _ => HostEvent::Fatal(Fatal::Capsule("a response names no command")),
            },
        };
        (message.len(), Some(event))
    }

    #[cold]
    fn on_accepted(&mut self, acceptance: &[u8]) -> HostEvent {
        self.is_accepted = true;
        if !private::has_room(acceptance, self.slots.len()) {
            return HostEvent::Fatal(Fatal::Capsule("the target's receive queue is too short"));
        }
        self.free.extend((0..self.slots.len() as u16).rev());
        HostEvent::Ready
    }

    #[inline]
    fn finish(&mut self, response: &Completion) -> HostEvent {
        let cid = response.id.get();
        self.slots[usize::from(cid)] = None;
        self.free.push(cid);
        HostEvent::Complete {
            cid,
            status: Status::from_wire(response.status.get()),
            result: response.result.get(),
        }
    }
}
