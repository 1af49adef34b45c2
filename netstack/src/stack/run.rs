//! Data comes in runs of segments whose headers differ only in position, length, PSH and checksums.
//!
//! Once the first has passed every check and was taken in order, the rest need only those fields looked at.

use smoltcp::wire::{ETHERNET_HEADER_LEN, IPV4_HEADER_LEN, IPV6_HEADER_LEN};

use crate::ConnId;
use crate::checksum::{self, Sum};
use crate::ip::Datagram;
use crate::tcp::{CHECKSUM_AT, FLAGS_AT, Flags, SEQUENCE_AT, Segment};

/// Holds the longest headers that begin a run. A shorter packet takes the long way.
const HEAD: usize = 96;
/// With timestamps, and no other option.
const TCP_HEADER: usize = 32;
const VLAN_TAG: usize = 4;

struct Layout {
    ip: usize,
    tcp: usize,
    /// The bits that every packet of a run has alike.
    fixed: [u8; HEAD],
}

impl Layout {
    const fn new(tag: usize, ip_header: usize) -> Self {
        const fn fill(bytes: &mut [u8; HEAD], mut at: usize, len: usize, value: u8) {
            let end = at + len;
            while at < end {
                bytes[at] = value;
                at += 1;
            }
        }
        let (ip, mut fixed) = (ETHERNET_HEADER_LEN + tag, [0; HEAD]);
        let tcp = ip + ip_header;
        fill(&mut fixed, 0, tcp + TCP_HEADER, 0xff);
        if ip_header == IPV4_HEADER_LEN {
            // The length and the id, and the checksum.
            fill(&mut fixed, ip + 2, 4, 0);
            fill(&mut fixed, ip + 10, 2, 0);
        } else {
            fill(&mut fixed, ip + 4, 2, 0);
        }
        fill(&mut fixed, tcp + SEQUENCE_AT, 4, 0);
        fill(&mut fixed, tcp + CHECKSUM_AT, 2, 0);
        fixed[tcp + FLAGS_AT] = !Flags::PSH.bits();
        Self { ip, tcp, fixed }
    }
}

static V4: [Layout; 2] = [Layout::new(0, IPV4_HEADER_LEN), Layout::new(VLAN_TAG, IPV4_HEADER_LEN)];
static V6: [Layout; 2] = [Layout::new(0, IPV6_HEADER_LEN), Layout::new(VLAN_TAG, IPV6_HEADER_LEN)];

pub(super) struct Run {
    pub id: ConnId,
    head: [u8; HEAD],
    layout: &'static Layout,
    /// Of the pseudo-header, without the length.
    pseudo_sum: Sum,
}

/// A sound segment of a run.
pub(super) struct Sequel {
    pub sequence: u32,
    pub push: bool,
    /// Where its data starts in the packet, which the data ends.
    pub data_start: usize,
}

impl Run {
    /// The run that a packet in one part would begin.
    #[inline]
    pub fn of(id: ConnId, packet: &[u8], datagram: &Datagram, segment: &Segment) -> Option<Self> {
        let layouts = if datagram.source.is_ipv4() { &V4 } else { &V6 };
        let layout = layouts
            .iter()
            .find(|layout| (layout.ip, layout.tcp) == (datagram.header_start, datagram.start))?;
        let plain =
            segment.flags.without(Flags::PSH) == Flags::ACK && !segment.ecn && segment.timestamp.is_some();
        if !plain || segment.len == 0 || datagram.len - segment.len as usize != TCP_HEADER {
            return None;
        }
        Some(Self { id, head: *packet.first_chunk()?, layout, pseudo_sum: datagram.pseudo_sum() })
    }

    /// `None` for anything else, be it sound or not.
    #[inline]
    pub fn admit(&self, packet: &[u8]) -> Option<Sequel> {
        // The commonest layout is given as a constant, which spares most of the work.
        const PLAIN_V4: Layout = Layout::new(0, IPV4_HEADER_LEN);
        if self.layout.tcp == PLAIN_V4.tcp {
            self.admit_as(&PLAIN_V4, packet)
        } else {
            self.admit_other(packet)
        }
    }

    #[inline(never)]
    fn admit_other(&self, packet: &[u8]) -> Option<Sequel> {
        self.admit_as(self.layout, packet)
    }

    #[inline(always)]
    fn admit_as(&self, &Layout { ip, tcp, ref fixed }: &Layout, packet: &[u8]) -> Option<Sequel> {
        let head = packet.first_chunk::<HEAD>()?;
        if (0..HEAD).fold(0, |bits, at| bits | (head[at] ^ self.head[at]) & fixed[at]) != 0 {
            return None;
        }
        let ip_header: &[u8; IPV4_HEADER_LEN] = head[ip..].first_chunk()?;
        let word = |at: usize| usize::from(u16::from_be_bytes([ip_header[at], ip_header[at + 1]]));
        let sound = match tcp - ip {
            IPV4_HEADER_LEN => ip + word(2) == packet.len() && checksum::of_few(ip_header).is_valid(),
            _ => tcp + word(4) == packet.len(),
        };
        let segment = &packet[tcp..];
        let sum = || self.pseudo_sum + Sum::word(segment.len() as u16) + checksum::of(segment);
        let header: &[u8; TCP_HEADER] = segment.first_chunk()?;
        (sound && sum().is_valid()).then(|| Sequel {
            sequence: u32::from_be_bytes(*header[SEQUENCE_AT..].first_chunk().expect("it is in the header")),
            push: header[FLAGS_AT] & Flags::PSH.bits() != 0,
            data_start: tcp + TCP_HEADER,
        })
    }
}
