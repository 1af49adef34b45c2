//! One end of a connection against PDUs that the tests build.

mod allocation;
mod host;
mod split;
mod target;
mod termination;
mod wire;

use shunt_fabric::host::command;
use shunt_fabric::tcp::{Digest, Event, TargetConnection};
use shunt_fabric::{Fatal, Tag};
use shunt_nvme_spec::{Command, SglDescriptor, Status};

use wire::{IC_REQ, Wire};

const QID: u16 = 3;

/// An event, with adjacent pieces of data joined.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Seen {
    Command(Tag),
    Data(Tag, Vec<u8>),
    DataComplete(Tag, bool),
    Fatal(Fatal),
}

#[derive(Default)]
struct TargetEnd {
    connection: TargetConnection,
    out: Vec<u8>,
}

impl TargetEnd {
    /// An I/O queue of 128 entries, with flow control.
    fn new(wire: Wire) -> Self {
        Self::bound(wire, QID, 128, true)
    }

    fn bound(wire: Wire, qid: u16, size: u16, flow_control: bool) -> Self {
        let mut end = Self::default();
        assert_eq!(end.feed(&wire.init(IC_REQ, 0)), []);
        end.connection.set_queue(qid, size, flow_control);
        end.out.clear();
        end
    }

    fn feed(&mut self, bytes: &[u8]) -> Vec<Seen> {
        self.feed_pieces([bytes])
    }

    fn feed_pieces<'a>(&mut self, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Seen> {
        let mut seen = Vec::new();
        for mut bytes in pieces {
            loop {
                let (used, event) = self.connection.receive(bytes, &mut self.out);
                let (consumed, rest) = bytes.split_at(used);
                bytes = rest;
                let Some(event) = event else { break };
                note(&mut seen, event, consumed);
            }
            assert!(bytes.is_empty());
        }
        seen
    }

    /// Feeds a command that brings no data, and returns its tag.
    #[track_caller]
    fn submit(&mut self, wire: Wire, command: &Command) -> Tag {
        match self.feed(&wire.command(command, &[]))[..] {
            [Seen::Command(tag)] => tag,
            ref other => panic!("{other:?}"),
        }
    }

    fn sent(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }

    fn request_data(&mut self, tag: Tag) -> Vec<u8> {
        self.connection.request_data(tag, &mut self.out);
        self.sent()
    }

    fn complete(&mut self, tag: Tag, status: Status) -> Vec<u8> {
        self.connection.complete(tag, status, 0, &mut self.out);
        self.sent()
    }

    fn reply(&mut self, tag: Tag, data: &[u8]) -> Vec<u8> {
        self.connection.begin_data(tag, data.len() as u32, &mut self.out);
        self.out.extend(data);
        self.connection.end_data(Digest::of(data), &mut self.out);
        self.complete(tag, Status::SUCCESS)
    }
}

fn note(seen: &mut Vec<Seen>, event: Event, consumed: &[u8]) {
    match event {
        Event::Command { tag } => seen.push(Seen::Command(tag)),
        Event::Data { tag, len } => {
            let piece = &consumed[consumed.len() - len..];
            match seen.last_mut() {
                Some(Seen::Data(last, data)) if *last == tag => data.extend(piece),
                _ => seen.push(Seen::Data(tag, piece.to_vec())),
            }
        }
        Event::DataComplete { tag, digest_ok } => seen.push(Seen::DataComplete(tag, digest_ok)),
        Event::Fatal(fatal) => seen.push(Seen::Fatal(fatal)),
    }
}

fn described(opcode: u8, cid: u16, kind: u8, len: usize) -> Command {
    Command { id: cid.into(), data: SglDescriptor::new(kind, 0, len as u32), ..command::new(opcode, 1, 0) }
}

fn flush(cid: u16) -> Command {
    described(0, cid, 0x5a, 0)
}

fn read(cid: u16, len: usize) -> Command {
    described(2, cid, 0x5a, len)
}

fn write(cid: u16, len: usize) -> Command {
    described(1, cid, 0x5a, len)
}

fn write_in_capsule(cid: u16, len: usize) -> Command {
    described(1, cid, 0x01, len)
}
