//! Any sequence of well-formed segments, writes and waits, on one connection.
//!
//! Every byte of either stream follows from its position. The user gets the peer's in order, and only as far
//! as the peer has sent them all. The stack sends only what was written, and acknowledges only what it has.
//! Once the peer behaves, the stream moves on or the connection closes.

use shunt_netstack::{FRAME_SIZE, MICROSECOND, MILLISECOND, SECOND, Transport};
use smoltcp::wire::IpProtocol;

use crate::input::{Input, bit, chunk};
use crate::packets::Envelope;
use crate::peer::{ACK, FIN, Handle, PORT, Peer, SYN, Segment, Told, introduction};

/// The peer's first byte. Every script crosses the wrap.
const ORIGIN: u32 = u32::MAX - 3000;
const MAX_WRITTEN: i64 = 1 << 20;

const WRITE: u8 = 0x80;
const WAIT: u8 = 0x81;
const SHUT_DOWN: u8 = 0x82;
/// Any other step is a segment, with these bits, and its count of SACK blocks in the lowest two.
const STAMP: u8 = 2;
const BATCH: u8 = 3;
const MARK: u8 = 4;
const OPTIONS: u8 = 5;
/// In the first byte, beside the bits of [`Peer::new`].
const ACTIVE: u8 = 5;

fn byte_at(position: i64) -> u8 {
    (position.wrapping_mul(0x9e37_79b9) >> 13) as u8
}

fn stream(start: i64, len: usize) -> Vec<u8> {
    (start..).take(len).map(byte_at).collect()
}

#[derive(Default)]
struct Model {
    port: u16,
    /// The stack's first byte, and its latest timestamp.
    origin: u32,
    echo: u32,
    open: Option<Handle>,
    has_closed: bool,
    is_shut_down: bool,
    /// The peer has sent all before `offered`, and these ranges beyond it.
    offered: i64,
    islands: Vec<(i64, i64)>,
    /// Where the peer's last segment ended.
    next: i64,
    read: i64,
    written: i64,
    highest_sent: i64,
    acknowledged: i64,
}

/// Returns the lesser of the bytes that went each way.
pub fn run(bytes: &[u8]) -> usize {
    let mut input = Input(bytes);
    let setup = input.byte();
    let (mut peer, mut model) = (Peer::new(setup), Model { port: PORT, ..Model::default() });
    model.shake_hands(&mut peer, bit(setup, ACTIVE), &mut input);
    while let (Some(step), Some((core, conn))) = (input.step(), model.open) {
        match step {
            WRITE => model.write(&mut peer, (core, conn), input.u16().into(), input.byte()),
            WAIT => peer.wait(MICROSECOND << (input.byte() % 26)),
            SHUT_DOWN if !std::mem::replace(&mut model.is_shut_down, true) => {
                peer.stacks[core].shutdown(peer.now, conn);
            }
            _ => {
                model.send_any(&mut peer, step, &mut input);
                if bit(step, BATCH) {
                    continue;
                }
            }
        }
        model.step(&mut peer);
    }
    model.behave(&mut peer);
    peer.finish();
    model.read.min(model.highest_sent) as usize
}

impl Model {
    fn shake_hands(&mut self, peer: &mut Peer, is_active: bool, input: &mut Input) {
        let (flags, window, options) = (input.byte() & 0xc0 | SYN, input.u16(), input.chunk());
        let syn = Segment { sequence: ORIGIN - 1, flags, window, options, ..Segment::BARE };
        if is_active {
            peer.connect();
            self.port = peer.stacks[0].endpoints(peer.held[0].1).0.port();
            peer.step();
            peer.send(introduction(peer.envelope));
        } else {
            self.send(peer, 0, syn);
        }
        peer.step();
        let Some(theirs) = peer.sent.pop().filter(|it| it.protocol == Some(IpProtocol::Tcp)) else { return };
        self.origin = (theirs.tcp().seq_number().0 as u32).wrapping_add(1);
        self.echo = theirs.timestamp().unwrap_or_default().0;
        if is_active {
            self.send(peer, 0, Segment { flags: flags | ACK, ack: self.origin, ..syn });
        } else {
            self.acknowledge_all(peer);
        }
        self.step(peer);
    }

    fn send(&self, peer: &mut Peer, class: u8, segment: Segment) {
        let segment = Segment { port: self.port, ..segment }.bytes();
        peer.send(Envelope { class, ..peer.envelope }.seal(IpProtocol::Tcp, &segment));
    }

    fn stamp(&self, peer: &Peer, skew: i16) -> Vec<u8> {
        let clock = ((peer.now / MILLISECOND) as u32).wrapping_add_signed(skew.into());
        [[1, 1, 8, 10], clock.to_be_bytes(), self.echo.to_be_bytes()].concat()
    }

    /// Its numbers count from where the streams stand, so that small ones get past the first checks.
    fn send_any(&mut self, peer: &mut Peer, step: u8, input: &mut Input) {
        let (flags, start) = (input.byte() ^ ACK, self.next + i64::from(input.i16()));
        let len = usize::from(input.u16()) % (peer.mtu - 99);
        let (ack, window) = (self.acknowledged + i64::from(input.i16()), !input.u16());
        let ours = |position: i64| self.origin.wrapping_add(position as u32);
        let mut options = if bit(step, STAMP) { self.stamp(peer, input.i16()) } else { Vec::new() };
        if let blocks @ 1.. = step & 3 {
            options.extend([1, 1, 5, 2 + 8 * blocks]);
            options.extend((0..2 * blocks).flat_map(|_| ours(ack + i64::from(input.i16())).to_be_bytes()));
        }
        if bit(step, OPTIONS) {
            options.extend(input.chunk());
        }
        let sequence = ORIGIN.wrapping_add(start as u32).wrapping_sub((flags & SYN != 0).into());
        let (options, data) = (&options[..], &stream(start, len)[..]);
        let segment = Segment { sequence, ack: ours(ack), flags, window, options, data, ..Segment::BARE };
        self.send(peer, if bit(step, MARK) { 3 } else { 0 }, segment);
        (self.next, self.acknowledged) =
            (start + len as i64, ack.clamp(self.acknowledged, self.highest_sent));
        self.islands.push((start, self.next));
        while let Some(index) = self.islands.iter().position(|&(start, _)| start <= self.offered) {
            self.offered = self.offered.max(self.islands.swap_remove(index).1);
        }
    }

    fn acknowledge_all(&self, peer: &mut Peer) {
        let (sequence, options) = (ORIGIN.wrapping_add(self.read as u32), &self.stamp(peer, 0));
        let ack = self.origin.wrapping_add(self.highest_sent as u32);
        self.send(peer, 0, Segment { sequence, ack, options, ..Segment::BARE });
    }

    /// In frames that can be sent in place, in whole pages, from the heap, or inline.
    fn write(&mut self, peer: &mut Peer, (core, conn): Handle, len: usize, form: u8) {
        if self.is_shut_down || self.written > MAX_WRITTEN {
            return;
        }
        let (stack, bytes) = (&mut peer.stacks[core], stream(self.written, len));
        let layout = stack.read_layout(conn);
        let (headroom, capacity) =
            if form.is_multiple_of(4) { (layout.headroom, layout.capacity) } else { (0, FRAME_SIZE) };
        for piece in bytes.chunks(capacity) {
            match form % 4 {
                0 | 1 if stack.pool().available() > stack.reserve() - 512 => {
                    let mut buf = stack.pool().take().unwrap();
                    buf.set_range(headroom, piece.len());
                    buf.copy_from(piece);
                    stack.send_queue(conn).push(buf);
                }
                2 => stack.send_queue(conn).write(piece),
                _ => stack.send_queue(conn).push_heap(piece.into()),
            }
        }
        self.written += len as i64;
    }

    fn step(&mut self, peer: &mut Peer) {
        peer.step();
        for (core, told) in std::mem::take(&mut peer.events) {
            match told {
                Told::Open(conn) if self.open.is_none() && !self.has_closed => self.open = Some((core, conn)),
                Told::Data(conn, bytes) if self.open == Some((core, conn)) => {
                    assert!(bytes == stream(self.read, bytes.len()), "wrong data at {}", self.read);
                    self.read += bytes.len() as i64;
                    assert!(self.read <= self.offered, "data from beyond a hole");
                }
                Told::Closed(conn) if self.open == Some((core, conn)) => {
                    (self.open, self.has_closed) = (None, true)
                }
                _ => {}
            }
        }
        for packet in std::mem::take(&mut peer.sent).iter().filter(|it| it.protocol == Some(IpProtocol::Tcp))
        {
            let tcp = packet.tcp();
            let start = i64::from((tcp.seq_number().0 as u32).wrapping_sub(self.origin));
            if let data @ [_, ..] = tcp.payload() {
                let end = start + data.len() as i64;
                assert!(
                    end <= self.written && data == stream(start, data.len()),
                    "wrong data sent at {start}"
                );
                self.highest_sent = self.highest_sent.max(end);
            }
            if self.open.is_some() && !tcp.rst() && !tcp.syn() {
                let ack = i64::from((tcp.ack_number().0 as u32).wrapping_sub(ORIGIN));
                assert!(
                    ack <= self.read + i64::from(FIN),
                    "{ack} is acknowledged, and {} delivered",
                    self.read
                );
                assert!(!tcp.fin() || start + tcp.payload().len() as i64 == self.written, "an early FIN");
                self.echo = packet.timestamp().map_or(self.echo, |(value, _)| value);
            }
        }
    }

    fn behave(&mut self, peer: &mut Peer) {
        self.step(peer);
        for _ in 0..4 {
            let (before, mut pause) = (self.highest_sent, MILLISECOND);
            while self.open.is_some() && self.highest_sent == before && before < self.written {
                assert!(pause < 200 * SECOND, "the stream is stuck at {before} of {}", self.written);
                self.acknowledge_all(peer);
                peer.wait(pause);
                self.step(peer);
                pause *= 4;
            }
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let segment = |step: u8, flags: u8, numbers: [i16; 4], blocks: &[i16]| {
        let numbers = numbers.iter().chain(&[0]).chain(blocks).flat_map(|number| number.to_le_bytes());
        Vec::from_iter([step | 1 << STAMP | (blocks.len() as u8 / 2), flags].into_iter().chain(numbers))
    };
    let script = [
        segment(1 << BATCH, 0, [0, 1000, 0, 0], &[]),
        segment(1 << BATCH, 0, [0, 1000, 0, 0], &[]),
        segment(1 << MARK, 8, [0, 1000, 0, 0], &[]),
        segment(0, 0, [500, 1000, 0, 0], &[]),
        segment(0, 0, [-1600, 700, 0, 0], &[]),
        vec![WRITE, 0, 0x60, 0, WRITE, 24, 0, 2, WRITE, 0, 0x20, 1, WAIT, 6],
        segment(0, 0, [900, 0, 1000, 0], &[1000, 2000]),
        segment(0, 0x40, [0, 0, 0, 0], &[1000, 4000, 5000, 6000]),
        vec![WAIT, 12],
        segment(0, 0, [0, 0, 6000, -1], &[]),
        vec![WAIT, 19],
        segment(0, FIN, [0, 10, 0, 0], &[]),
        vec![SHUT_DOWN],
    ];
    let options = [2, 4, 3, 0xf4, 3, 3, 7, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0];
    let seed =
        |(setup, ecn, len)| [vec![setup, ecn, 0xff, 0xff], chunk(&options[..len]), script.concat()].concat();
    [(0, 0, 19), (0b11, 0, 4), (0b11100, 0xc0, 19), (1 << ACTIVE, 0, 9), (0b1010, 0, 9)].map(seed).into()
}
