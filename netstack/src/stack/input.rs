//! Packets and timers come in, and find their connections.

use smoltcp::wire::{IpProtocol, TCP_HEADER_LEN, TcpPacket};

use super::Stack;
use super::run::Run;
use super::table::Flow;
use crate::ip::{Address, Datagram, Frame, Mac, Payload, Resolution, Unfit};
use crate::link::Link;
use crate::tcp::{Connection, Context, Segment, State};
use crate::{Buf, ConnId, Event, Nanos};

/// The most timers that one step runs.
const TIMER_BATCH: usize = 256;

/// A packet on its way in.
pub(super) struct Arrival<'a> {
    pub now: Nanos,
    pub parts: &'a mut Vec<Buf>,
    pub events: &'a mut Vec<Event>,
    pub source: Mac,
    /// Another core sent it on, so it goes no further.
    pub handed_over: bool,
    /// Where to note the run that it begins, if more packets follow.
    pub run: Option<&'a mut Option<Run>>,
}

impl<L: Link> Stack<L> {
    #[inline]
    pub(super) fn receive_from_link(&mut self, now: Nanos, events: &mut Vec<Event>) -> bool {
        self.framer.link.receive(now, &mut self.received);
        if let Some(tap) = &mut self.framer.tap {
            tap.received(&self.received);
        }
        !self.received.is_empty() && self.take_received(now, false, events)
    }

    pub(super) fn receive_from_cores(&mut self, now: Nanos, events: &mut Vec<Event>) -> bool {
        let Some(mesh) = &mut self.mesh else { return false };
        let mut worked = mesh.receive(&self.framer.pool, &mut self.received, &mut self.counters);
        while let Some((neighbour, mac)) = self.mesh.as_mut().and_then(|mesh| mesh.hear()) {
            self.learn(now, neighbour, mac);
            worked = true;
        }
        worked && self.take_received(now, true, events)
    }

    fn take_received(&mut self, now: Nanos, handed_over: bool, events: &mut Vec<Event>) -> bool {
        let (mut received, mut parts) =
            (std::mem::take(&mut self.received), std::mem::take(&mut self.packet));
        let (mut len, mut run) = (0, None::<Run>);
        // What a NIC has written is not in this core's cache, and no CPU fetches across frames by itself.
        received.iter().skip(1).for_each(|part| part.buf.prefetch(128));
        let mut batch = received.drain(..);
        while let Some(part) = batch.next() {
            if let Some(next) = batch.as_slice().first() {
                next.buf.prefetch(2048);
            }
            let mut part = part;
            if let Some(begun) = &run {
                if !part.more && self.continue_run(now, begun, &mut part.buf) {
                    events.push(Event::Data(begun.id, part.buf));
                    continue;
                }
                run = None;
            }
            len += part.buf.len();
            parts.push(part.buf);
            if part.more {
                continue;
            }
            self.counters.packets_received += u64::from(!handed_over);
            // Packets from other cores are counted one by one, for steering.
            let run = (!handed_over && batch.len() > 0).then_some(&mut run);
            let mut arrival = Arrival { now, parts: &mut parts, events, source: [0; 6], handed_over, run };
            if self.on_packet(&mut arrival, len) == Err(Unfit::Malformed) {
                self.counters.packets_malformed += 1;
            }
            parts.clear();
            len = 0;
        }
        drop(batch);
        (self.received, self.packet) = (received, parts);
        true
    }

    /// If the packet is the run's next, cuts it down to its data.
    #[inline]
    fn continue_run(&mut self, now: Nanos, run: &Run, packet: &mut Buf) -> bool {
        let Some(sequel) = run.admit(packet) else { return false };
        let len = packet.len() - sequel.data_start;
        let taken = self.table[run.id].tcp.on_more_data(now, sequel.sequence, len, sequel.push);
        if taken {
            packet.advance(sequel.data_start);
            self.counters.packets_received += 1;
        }
        taken
    }

    #[inline]
    fn on_packet(&mut self, arrival: &mut Arrival<'_>, len: usize) -> Result<(), Unfit> {
        let frame = Frame::parse(&arrival.parts[0], len)?;
        arrival.source = frame.source;
        let datagram = match &frame.payload {
            Payload::Ip(datagram) => datagram,
            Payload::Arp(start) => {
                return self.on_resolution(
                    arrival.now,
                    frame.vlan,
                    Resolution::from_arp(&arrival.parts[0][*start..])?,
                    arrival.events,
                );
            }
        };
        let ours = |address: &Address| address.ip == datagram.destination && address.vlan == frame.vlan;
        let address =
            self.addresses.iter().position(ours).filter(|_| frame.destination == self.framer.info.mac);
        match datagram.protocol {
            IpProtocol::Tcp => self.on_tcp(arrival, address.ok_or(Unfit::Unwanted)?, datagram),
            IpProtocol::Icmp | IpProtocol::Icmpv6 => self.on_icmp(arrival, frame.vlan, address, datagram),
            _ => Err(Unfit::Unwanted),
        }
    }

    #[inline]
    fn on_tcp(
        &mut self,
        arrival: &mut Arrival<'_>,
        address: usize,
        datagram: &Datagram,
    ) -> Result<(), Unfit> {
        let bytes = &arrival.parts[0][datagram.start..];
        let bytes = &bytes[..bytes.len().min(datagram.len)];
        let fixed = TcpPacket::new_unchecked(bytes.first_chunk::<TCP_HEADER_LEN>().ok_or(Unfit::Malformed)?);
        let flow = Flow::new(address, fixed.dst_port(), datagram.source, fixed.src_port());
        let known = self.table.find(flow);
        // Before the checksum, so that the payload is read only by the core that will use it.
        if known.is_none()
            && let Some(owner) = self.other_owner(flow)
        {
            self.hand_over(arrival, owner);
            return Ok(());
        }
        let tcp = TcpPacket::new_checked(bytes)?;
        let header_len = usize::from(tcp.header_len());
        let segment = Segment::parse(&tcp, datagram.len, datagram.marked).ok_or(Unfit::Malformed)?;
        match known {
            Some(id) if !(segment.is_syn() && self.table[id].tcp.yields_to(&segment)) => {
                self.verify(arrival, datagram)?;
                if arrival.handed_over {
                    self.on_detour(id);
                }
                let end = self.table[id].tcp.flowing_at().map(|start| start + u64::from(segment.len));
                if let (Some(run), [packet], Some(_)) = (&mut arrival.run, &arrival.parts[..], end) {
                    **run = Run::of(id, packet, datagram, &segment);
                }
                strip(arrival.parts, datagram, header_len);
                self.deliver(arrival, id, &segment);
                if let Some(run) = &mut arrival.run
                    && self.table[id].tcp.flowing_at() != end
                {
                    **run = None;
                }
                Ok(())
            }
            _ => self.on_stranger(arrival, datagram, (flow, known), &segment),
        }
    }

    #[inline]
    pub(super) fn verify(&self, arrival: &Arrival<'_>, datagram: &Datagram) -> Result<(), Unfit> {
        if datagram.sum(arrival.parts).is_valid() { Ok(()) } else { Err(Unfit::Malformed) }
    }

    /// Gives a connection a verified segment, whose parts hold only its data.
    #[inline]
    pub(super) fn deliver(&mut self, arrival: &mut Arrival<'_>, id: ConnId, segment: &Segment) {
        let parts = &mut *arrival.parts;
        let reply = self
            .drive(arrival.now, id, arrival.events, |tcp, context| tcp.on_segment(context, segment, parts));
        let slot = &mut self.table[id];
        if let Some(reply) = reply
            && self.framer.has_room()
            && (slot.tcp.state() == State::Open || self.replies.allows(arrival.now))
        {
            self.framer.send_bare(&slot.path, &reply);
        }
        if slot.half_open && slot.tcp.is_known() || slot.last_source != arrival.source {
            self.on_news_of_peer(arrival.now, id, arrival.source);
        }
    }

    /// Runs `action` on a connection, and sees that what follows from it is sent.
    #[inline]
    pub(super) fn drive<T>(
        &mut self,
        now: Nanos,
        id: ConnId,
        events: &mut Vec<Event>,
        action: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> T {
        self.touch(id);
        let (counters, reassembly) = (&mut self.counters, &mut self.reassembly);
        let slot = &mut self.table[id];
        action(&mut slot.tcp, &mut Context { now, id, events, counters, reassembly, group: slot.group })
    }

    #[inline]
    pub(super) fn other_owner(&self, flow: Flow) -> Option<usize> {
        let mesh = self.mesh.as_ref()?;
        mesh.directory.owner(self.table.hash(flow)).filter(|&owner| owner != mesh.core)
    }

    /// Lends the whole packet to another core, or drops it if that is too far behind.
    pub(super) fn hand_over(&mut self, arrival: &mut Arrival<'_>, owner: usize) {
        let mesh = self.mesh.as_mut().expect("there is another core");
        if !arrival.handed_over && mesh.can_lend(owner, arrival.parts.len()) {
            mesh.lend(owner, &self.framer.pool, arrival.parts);
            self.counters.handovers += 1;
        } else {
            self.counters.packets_dropped += 1;
        }
    }

    pub(super) fn run_timers(&mut self, now: Nanos, events: &mut Vec<Event>) -> bool {
        let mut count = 0;
        while count < TIMER_BATCH
            && let Some(index) = self.wheel.pop(now)
        {
            let id = ConnId(index as u32);
            let action =
                if self.table[id].resolved { Connection::on_timer } else { Connection::on_timer_unresolved };
            self.drive(now, id, events, action);
            let slot = &self.table[id];
            if !slot.resolved || slot.tcp.state() == State::Open && slot.tcp.is_unanswered() {
                self.ask_for_next_hop(now, id);
            }
            count += 1;
        }
        count > 0
    }
}

/// Cuts a packet down to its segment's data.
#[inline]
pub(super) fn strip(parts: &mut Vec<Buf>, datagram: &Datagram, header_len: usize) {
    if datagram.len == header_len {
        return parts.clear();
    }
    datagram.trim(parts);
    parts[0].advance(header_len);
    if parts.len() > 1 {
        parts.retain(|part| !part.is_empty());
    }
}
