//! Any Ethernet frames, at a stack whose user echoes what it gets.
//!
//! All that it sends is sound, from its own address and within the MTU. It never spins, and keeps nothing.

use shunt_netstack::claim::Probe;
use shunt_netstack::{MILLISECOND, Transport};
use smoltcp::wire::{IpProtocol, checksum};

use crate::input::{Input, bit, chunk};
use crate::packets::{ARP, octets};
use crate::peer::{Peer, SYN, Segment, Told, introduction};

const WAIT: u8 = 0x80;
const CONNECT: u8 = 0x81;
/// Any lower step is a frame, with these bits.
const MEND: u8 = 0;
const BATCH: u8 = 1;
const PAD: u8 = 2;

/// Returns how many bytes came through TCP.
pub fn run(bytes: &[u8]) -> usize {
    let (peer, echoed) = play(bytes);
    peer.finish();
    echoed
}

fn play(bytes: &[u8]) -> (Peer, usize) {
    let mut input = Input(bytes);
    let (mut peer, mut echoed) = (Peer::new(input.byte()), 0);
    while let Some(step) = input.step() {
        match step {
            WAIT => peer.wait(MILLISECOND << (input.byte() % 16)),
            CONNECT => peer.connect(),
            _ => {
                let mut frame = input.chunk().to_vec();
                if bit(step, PAD) {
                    frame.resize(frame.len() + usize::from(input.u16()) % peer.mtu, 0x5a);
                }
                if bit(step, MEND) {
                    mend(&mut frame, bit(step, PAD));
                }
                let (mac, ip) = peer.envelope.to;
                assert_ne!(Probe::new(0, ip).rival(mac, &frame), Some(mac));
                peer.send(frame);
                if bit(step, BATCH) {
                    continue;
                }
            }
        }
        peer.step();
        for (core, told) in std::mem::take(&mut peer.events) {
            match told {
                Told::Data(conn, bytes) => {
                    echoed += bytes.len();
                    peer.stacks[core].send_queue(conn).push_heap(bytes.into());
                }
                Told::Closed(conn) => peer.release((core, conn)),
                Told::Open(_) => {}
            }
        }
        peer.step();
    }
    (peer, echoed)
}

/// Makes the checksums of an IP packet right as far as it has any, and with `stretch` its length too.
pub(super) fn mend(frame: &mut [u8], stretch: bool) -> Option<()> {
    let word =
        |bytes: &[u8], at: usize| Some(usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?)));
    let put = |bytes: &mut [u8], at: usize, value: u16| {
        bytes.get_mut(at..at + 2).map(|field| field.copy_from_slice(&value.to_be_bytes()))
    };
    let start = if word(frame, 12)? == 0x8100 { 18 } else { 14 };
    let is_v6 = [0x0800, 0x86dd].iter().position(|&kind| word(frame, start - 2) == Some(kind))? == 1;
    let ip = &mut frame[start..];
    let (length_at, uncounted, protocol_at, addresses) =
        if is_v6 { (4, 40, 6, 8..40) } else { (2, 0, 9, 12..20) };
    if stretch {
        put(ip, length_at, ip.len().checked_sub(uncounted)? as u16)?;
    }
    let header_len = if is_v6 { 40 } else { usize::from(ip.first()? & 15) * 4 };
    if !is_v6 {
        put(ip, 10, 0)?;
        put(ip, 10, !checksum::data(ip.get(..header_len)?))?;
    }
    let (protocol, addresses) = (*ip.get(protocol_at)?, checksum::data(ip.get(addresses)?));
    let end = uncounted + word(ip, length_at)?;
    let body = ip.get_mut(header_len..end)?;
    let pseudo = checksum::combine(&[addresses, protocol.into(), body.len() as u16]);
    let (at, pseudo) = match protocol.into() {
        IpProtocol::Tcp => (16, pseudo),
        IpProtocol::Udp => (6, pseudo),
        IpProtocol::Icmp => (2, 0),
        _ => (2, pseudo),
    };
    put(body, at, 0)?;
    put(body, at, !checksum::combine(&[pseudo, checksum::data(body)]))
}

/// Each is a whole visit, played as it is written so that it has the stack's own numbers.
pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |frame: Vec<u8>| [vec![1 << MEND], chunk(&frame)].concat();
    let last_segment =
        |seed: &[u8]| play(seed).0.sent.into_iter().rfind(|it| it.protocol == Some(IpProtocol::Tcp));
    let visit = |setup| {
        let (envelope, mut seed) = (Peer::new(setup).envelope, vec![setup]);
        let tcp = |segment: Segment| envelope.seal(IpProtocol::Tcp, &segment.bytes());
        let [ours, theirs] = [envelope.from.1, envelope.to.1].map(octets);
        let (question, echo, too_big) = if envelope.to.1.is_ipv6() {
            let question = [&[135, 0, 0, 0, 0, 0, 0, 0], &theirs[..], &[1, 1], &envelope.from.0].concat();
            (envelope.icmp(&question), 128, [2, 0, 0, 0, 0, 0, 5, 0])
        } else {
            let question =
                [&[0, 1, 8, 0, 6, 4, 0, 1], &envelope.from.0[..], &ours, &[0; 6], &theirs].concat();
            (envelope.ethernet(ARP, &question), 8, [3, 4, 0, 0, 0, 0, 3, 0])
        };
        seed.extend([question, envelope.icmp(&[echo, 0, 0, 0, 0, 1, 0, 1, 7, 7])].map(frame).concat());
        let options = &[2, 4, 0x23, 0, 3, 3, 7, 4, 2];
        seed.extend(frame(tcp(Segment { flags: SYN, options, ..Segment::BARE })));
        let ack = (last_segment(&seed).unwrap().tcp().seq_number().0 as u32).wrapping_add(1);
        for (flags, sequence) in [(1 << BATCH, 1), (0, 1401)] {
            let header = chunk(&tcp(Segment { sequence, ack, ..Segment::BARE }));
            seed.extend([&[1 << MEND | 1 << PAD | flags], &header[..], &1400u16.to_le_bytes()].concat());
        }
        seed.extend([WAIT, 0]);
        let quoted = play(&seed).0.sent.into_iter().rfind(|it| it.datagram.len() > 1000).unwrap().datagram;
        seed.extend(frame(envelope.icmp(&[&too_big, &quoted[..60]].concat())));
        seed.extend([WAIT, 8, CONNECT]);
        seed.extend(frame(introduction(envelope)));
        seed
    };
    [0, 1, 0b0110, 0b1011, 0b11100].map(visit).into()
}
