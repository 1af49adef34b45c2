//! Any stream of PDUs, at the target's end of a connection or the host's.
//!
//! However the stream is cut up, the same things happen. No command gets more data than it asked for, or
//! completes with less. What is written is whole PDUs with right digests, and nothing follows a termination.

use shunt_fabric::host::command;
use shunt_fabric::tcp::{Digest, Digests, Event, HostConnection, TargetConnection};
use shunt_fabric::{HostEvent, Transfer};
use shunt_nvme_spec::{Command, SglDescriptor, Status, opcode};
use zerocopy::IntoBytes;

use crate::input::{Input, bit, chunk};

const MAX_STREAM: usize = 1 << 18;
/// In the first byte, above the two that ask for digests.
const HOST: u8 = 2;
const MEND: u8 = 0;
const SPOIL: u8 = 1;

#[derive(Default, PartialEq)]
struct Outcome {
    events: Vec<String>,
    /// By tag or command id.
    data: Vec<Vec<u8>>,
    out: Vec<u8>,
    /// The bytes of commands that got all their data.
    moved: usize,
}

/// Returns the bytes of commands that got all their data.
pub fn run(bytes: &[u8]) -> usize {
    let mut input = Input(bytes);
    let (setup, piece) = (input.byte(), usize::from(input.byte()) + 1);
    let (digests, mut stream) = (Digests { header: bit(setup, 0), data: bit(setup, 1) }, Vec::new());
    while let Some(step) = input.step().filter(|_| stream.len() < MAX_STREAM) {
        match (input.chunk(), bit(step, MEND)) {
            (header, true) => stream.extend(pdu(header, input.u16().into(), digests, bit(step, SPOIL))),
            (bytes, false) => stream.extend(bytes),
        }
    }
    let end = if bit(setup, HOST) { host } else { target };
    let whole = end(digests, &mut [&stream[..]].into_iter());
    assert!(whole == end(digests, &mut stream.chunks(piece)), "pieces of {piece} bytes change the outcome");
    check_framing(&whole.out);
    whole.moved
}

/// `start` has the type, the flags, the padding in dwords, and what follows the common header.
fn pdu(start: &[u8], data_len: usize, digests: Digests, spoil: bool) -> Vec<u8> {
    let mut input = Input(start);
    let [kind, flags, padding] = input.array();
    let (len, digests) = match kind {
        0 | 1 => (128, Digests::default()),
        2 | 3 => (24, Digests::default()),
        _ => (if kind == 4 { 72 } else { 24 }, digests),
    };
    let (has_digest, header_end) = (digests.data && data_len > 0, len + 4 * usize::from(digests.header));
    let data_start = if data_len > 0 { header_end + 4 * usize::from(padding % 8) } else { 0 };
    let total = header_end.max(data_start + data_len + 4 * usize::from(has_digest));
    let flags = flags & !3 | u8::from(digests.header) | u8::from(has_digest) << 1;
    let mut pdu =
        [&[kind, flags, len as u8, data_start as u8], &(total as u32).to_le_bytes(), input.0].concat();
    pdu.resize(len, 0);
    if digests.header {
        pdu.extend(crc32c::crc32c(&pdu).to_le_bytes());
    }
    pdu.resize(pdu.len().max(data_start), 0);
    pdu.extend((0..data_len).map(|at| (at % 251) as u8));
    if has_digest {
        pdu.extend((crc32c::crc32c(&pdu[data_start..]) ^ u32::from(spoil)).to_le_bytes());
    }
    pdu
}

fn check_framing(mut out: &[u8]) {
    while let [kind, flags, header_len, data_start, ..] = *out {
        let total = u32::from_le_bytes(out[4..8].try_into().unwrap());
        let pdu = out.split_off(..total as usize).expect("a PDU is cut short");
        let is_digested = |bytes: &[u8]| {
            let (bytes, digest) = bytes.split_last_chunk().unwrap();
            crc32c::crc32c(bytes).to_le_bytes() == *digest
        };
        assert!(!bit(flags, 0) || is_digested(&pdu[..usize::from(header_len) + 4]));
        assert!(!bit(flags, 1) || is_digested(&pdu[data_start.into()..]));
        assert!(!matches!(kind, 2 | 3) || out.is_empty(), "something follows a termination request");
    }
    assert!(out.is_empty());
}

/// A command's last dword says whether it is refused at once, or never answered.
fn target(_: Digests, pieces: &mut dyn Iterator<Item = &[u8]>) -> Outcome {
    let (mut connection, mut is_connected) = (TargetConnection::new(), false);
    let mut seen = Outcome { data: vec![Vec::new(); shunt_fabric::limits::MAX_TAGS], ..Outcome::default() };
    let out = &mut seen.out;
    for mut rest in pieces {
        while let (used, Some(event)) = connection.receive(rest, out) {
            let consumed = rest.split_off(..used).unwrap();
            match event {
                Event::Data { tag, len } => {
                    let data = &mut seen.data[usize::from(tag)];
                    data.extend(&consumed[used - len..]);
                    assert!(data.len() <= connection.transfer(tag).bytes() as usize);
                    continue;
                }
                Event::Command { tag } => {
                    let command = *connection.command(tag);
                    seen.data[usize::from(tag)].clear();
                    if command.opcode == opcode::FABRICS && !std::mem::replace(&mut is_connected, true) {
                        let (qid, size) = ((command.cdw10.get() >> 16) as u16, command.cdw11.get() as u16);
                        connection.set_queue(qid, size, command.cdw11.get() >> 16 == 0);
                    }
                    let (is_refused, is_kept) = (command.cdw15 == 1, command.cdw15 == 2);
                    match connection.transfer(tag) {
                        Transfer::FromHost(_) => connection.request_data(tag, out),
                        Transfer::InCapsule(_) => {}
                        _ if is_refused || is_kept => {}
                        Transfer::ToHost(len) => {
                            let data = vec![7; len as usize];
                            connection.begin_data(tag, len, out);
                            out.extend(&data);
                            connection.end_data(Digest::of(&data), out);
                            connection.complete(tag, Status::SUCCESS, 0, out);
                        }
                        Transfer::None => connection.complete(tag, Status::SUCCESS, 0, out),
                        Transfer::Invalid(status) => connection.complete(tag, status, 0, out),
                    }
                    if is_refused {
                        connection.complete(tag, Status::INVALID_FIELD, 0, out);
                    }
                }
                Event::DataComplete { tag, .. } => {
                    let data = &seen.data[usize::from(tag)];
                    assert_eq!(data.len(), connection.transfer(tag).bytes() as usize);
                    seen.moved += data.len();
                    seen.events.push(format!("{:?}", Digest::of(data)));
                    connection.complete(tag, Status::SUCCESS, 0, out);
                }
                Event::Fatal(fatal) => seen.events.push(fatal.to_string()),
            }
            seen.events.push(format!("{event:?}"));
        }
    }
    seen
}

/// It keeps these in flight, with the index as the command id.
fn host_commands() -> [Command; 4] {
    [
        command::read(1, 0, 8, 9),
        command::write(1, 0, 20, 9, false),
        command::write(1, 0, 1, 9, false),
        command::flush(1),
    ]
}

fn host(digests: Digests, pieces: &mut dyn Iterator<Item = &[u8]>) -> Outcome {
    let (commands, mut seen) = (host_commands(), Outcome { data: vec![Vec::new(); 4], ..Outcome::default() });
    let (out, len_of) = (&mut seen.out, |cid: u16| commands[usize::from(cid)].data.length.get() as usize);
    let mut connection = HostConnection::new(digests, 4, out);
    connection.set_max_in_capsule(512);
    for mut rest in pieces {
        while let (used, Some(event)) = connection.receive(rest, out) {
            let consumed = rest.split_off(..used).unwrap();
            let mut submit = |cid: u16, out: &mut Vec<u8>| {
                let submitted = connection.submit_with(&commands[usize::from(cid)], &[7; 512], out);
                assert_eq!(submitted.unwrap().cid, cid);
            };
            match event {
                HostEvent::Ready => (0..4).for_each(|cid| submit(cid, out)),
                HostEvent::Data { cid, offset, len } => {
                    let data = &mut seen.data[usize::from(cid)];
                    assert!(cid == 0 && offset as usize == data.len() && data.len() + len <= len_of(cid));
                    data.extend(&consumed[used - len..]);
                    continue;
                }
                HostEvent::DataWanted { cid } => {
                    while let Some(range) = connection.begin_data(cid, out) {
                        let data = &mut seen.data[usize::from(cid)];
                        assert!(cid == 1 && range.start == data.len() && range.end <= len_of(cid));
                        data.resize(range.end, 7);
                        out.extend(&data[range.clone()]);
                        connection.end_data(Digest::of(&data[range]), out);
                    }
                }
                HostEvent::Complete { cid, status, .. } => {
                    let data = std::mem::take(&mut seen.data[usize::from(cid)]);
                    assert!(
                        !status.is_success() || cid > 1 || data.len() == len_of(cid),
                        "success without the data"
                    );
                    seen.moved += data.len();
                    seen.events.push(format!("{:?}", Digest::of(&data)));
                    submit(cid, out);
                }
                HostEvent::Fatal(fatal) => seen.events.push(fatal.to_string()),
            }
            seen.events.push(format!("{event:?}"));
        }
    }
    seen
}

pub fn seeds() -> Vec<Vec<u8>> {
    let step = |kind, flags, rest: &[u8], data_len: u16| {
        [&[1 << MEND], &chunk(&[&[kind, flags, 0], rest].concat())[..], &data_len.to_le_bytes()].concat()
    };
    let span = |kind, flags, cid: u32, offset: u32, len: u16, data_len| {
        step(kind, flags, [cid, offset, len.into()].map(u32::to_le_bytes).as_flattened(), data_len)
    };
    let ([read, long, short, flush], in_capsule) =
        (host_commands(), SglDescriptor::new(SglDescriptor::IN_CAPSULE, 0, 512));
    let connect = Command { opcode: opcode::FABRICS, cdw10: (1 << 16).into(), cdw11: 4.into(), ..flush };
    let to_target = [
        step(4, 0, connect.as_bytes(), 0),
        step(4, 0, read.as_bytes(), 0),
        step(4, 0, Command { data: in_capsule, ..short }.as_bytes(), 512),
        step(4, 0, long.as_bytes(), 0),
        span(6, 0, 0, 0, 4096, 4096),
        span(6, 4, 0, 4096, 6144, 6144),
        step(2, 0, &[1], 0),
    ];
    let response = |cid| step(5, 0, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, cid], 0);
    let to_host = [
        span(7, 0, 0, 0, 1024, 1024),
        span(9, 0, 1, 0, 10_240, 0),
        span(7, 12, 0, 1024, 3072, 3072),
        [1, 2, 3].map(response).concat(),
        step(3, 0, &[2], 0),
    ];
    let seed = |setup: u8| {
        let (is_host, init) = (bit(setup, HOST), [0, 0, 0, setup & 3, 0, 16, 0, 0]);
        [
            vec![setup, 6],
            step(is_host.into(), 0, &init, 0),
            if is_host { to_host.concat() } else { to_target.concat() },
        ]
        .concat()
    };
    (0..8).map(seed).collect()
}
