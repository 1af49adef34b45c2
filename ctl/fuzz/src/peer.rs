//! Our TCP/IP on a wire in memory, with the fuzzer as the rest of the network.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use shunt_netstack::link::memory::{MemoryLink, Wire};
use shunt_netstack::{
    Address, CongestionControl, ConnId, Event, Listener, MICROSECOND, Mac, Nanos, Pool, Region, SECOND,
    Service, Stack, StackConfig, Transport,
};

use crate::input::bit;
use crate::packets::{Envelope, Received};

pub const PORT: u16 = 4420;
pub const PEER_PORT: u16 = 50_000;
const MAC: Mac = [2, 0, 0, 0, 0, 1];

/// A core, and its name for a connection.
pub type Handle = (usize, ConnId);

pub struct Peer {
    pub stacks: Vec<Stack<MemoryLink>>,
    pub now: Nanos,
    pub mtu: usize,
    /// For packets to the stack.
    pub envelope: Envelope,
    /// What the stack has told its user, with the core. Data is copied, so that it holds no frame.
    pub events: Vec<(usize, Told)>,
    pub sent: Vec<Received>,
    /// Those that the user has not released.
    pub held: Vec<Handle>,
    wire: Wire,
    /// Is there while all that crosses the wire is from the stack.
    outgoing: Rc<RefCell<Option<Vec<Vec<u8>>>>>,
}

pub enum Told {
    Open(ConnId),
    Data(ConnId, Vec<u8>),
    Closed(ConnId),
}

impl Peer {
    /// The bits of `setup` choose IPv6, jumbo frames, a VLAN, two cores and DCTCP.
    pub fn new(setup: u8) -> Self {
        let ip = |machine: u8| match bit(setup, 0) {
            true => IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, machine.into())),
            false => Ipv4Addr::new(192, 0, 2, machine).into(),
        };
        let (mtu, vlan) = (if bit(setup, 1) { 9000 } else { 1500 }, bit(setup, 2).then_some(100));
        let (cores, prefix_len) = (1 + usize::from(bit(setup, 3)), if bit(setup, 0) { 64 } else { 24 });
        let congestion = if bit(setup, 4) { CongestionControl::Dctcp } else { CongestionControl::default() };
        let config = StackConfig {
            addresses: vec![Address { ip: ip(1), prefix_len, gateway: Some(ip(9)), vlan }],
            listeners: vec![Listener { address: 0, port: PORT, service: Service { congestion, dscp: 0 } }],
            secret: [1; 16],
        };
        let (mut wire, outgoing) = (Wire::new(0), Rc::new(RefCell::new(None::<Vec<_>>)));
        let kept = Rc::clone(&outgoing);
        wire.set_filter(move |packet| {
            kept.borrow_mut().as_mut().map(|kept| kept.push(packet.clone())).is_none()
        });
        wire.faults.scatter = 1.0;
        let frames = StackConfig::reserve(cores) + MemoryLink::FRAMES;
        let region = Region::anonymous(cores * frames, 0).unwrap();
        let stack = |seed| Stack::new(seed, wire.link(MAC, mtu, Pool::new(region.share(frames))));
        let stacks = config.seeds(cores).unwrap().into_iter().map(stack).collect();
        let envelope =
            Envelope { from: ([2, 0, 0, 0, 0, 2], ip(2)), to: (MAC, ip(1)), vlan, hop_limit: 255, class: 0 };
        let (events, sent, held) = Default::default();
        Self { stacks, now: 1000 * SECOND, mtu, envelope, events, sent, held, wire, outgoing }
    }

    /// The stack sees it in the next step, in one batch with any others.
    pub fn send(&mut self, mut packet: Vec<u8>) {
        self.wire.send(self.now, &mut packet);
    }

    pub fn connect(&mut self) {
        let conn = self.stacks[0].connect(self.now, (self.envelope.from.1, PEER_PORT).into()).unwrap();
        self.held.push((0, conn));
    }

    /// Runs the stack until it has nothing to do, and checks that every packet from it is sound.
    pub fn step(&mut self) {
        self.now += MICROSECOND;
        self.outgoing.replace(Some(Vec::new()));
        let is_idle = |_: &u32| !(0..self.stacks.len()).fold(false, |busy, core| self.step_core(core) | busy);
        (0..10_000).find(is_idle).expect("the stack spins");
        for packet in self.outgoing.take().unwrap() {
            let (packet, len) = (Received::parse(&packet), packet.len());
            assert!(packet.datagram.len() <= self.mtu, "{len} bytes exceed the MTU");
            assert_eq!((packet.envelope.from.0, packet.envelope.vlan), (MAC, self.envelope.vlan));
            assert!(packet.protocol.is_none() || packet.envelope.from.1 == self.envelope.to.1);
            self.sent.push(packet);
        }
    }

    fn step_core(&mut self, core: usize) -> bool {
        let (stack, mut events) = (&mut self.stacks[core], Vec::new());
        let busy = stack.receive(self.now, &mut events) | stack.transmit(self.now, &mut events);
        for event in events {
            let told = match event {
                Event::Accepted(conn) => {
                    assert!(!self.held.contains(&(core, conn)), "an id is given out twice");
                    self.held.push((core, conn));
                    Told::Open(conn)
                }
                Event::Connected(conn) => Told::Open(conn),
                Event::Data(conn, buf) => Told::Data(conn, buf.to_vec()),
                Event::Closed(conn, _) => Told::Closed(conn),
                Event::Sent(..) | Event::Finished(_) | Event::Conflict(..) => continue,
            };
            self.events.push((core, told));
        }
        self.wire.carry(self.now) | busy
    }

    pub fn wait(&mut self, time: Nanos) {
        let until = self.now + time;
        self.step();
        while let Some(due) = self.stacks.iter().filter_map(Stack::deadline).min().filter(|&due| due <= until)
        {
            self.now = self.now.max(due);
            self.step();
            assert!(self.now < until + 100_000 * MICROSECOND, "a timer is always due");
        }
        self.now = self.now.max(until);
    }

    pub fn release(&mut self, handle: Handle) {
        self.held.retain(|&held| held != handle);
        self.stacks[handle.0].release(handle.1);
    }

    /// Whatever the peer did, nothing may be left of it.
    pub fn finish(mut self) {
        self.step();
        self.held.clone().into_iter().for_each(|handle| self.release(handle));
        self.wait(200 * SECOND);
        for stack in &self.stacks {
            assert_eq!((stack.connections(), stack.pool().available()), (0, stack.pool().capacity()));
        }
    }
}

/// A TCP segment with no checksum.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub port: u16,
    pub sequence: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
    pub options: &'a [u8],
    pub data: &'a [u8],
}

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const ACK: u8 = 16;

impl Segment<'_> {
    pub const BARE: Self =
        Self { port: PORT, sequence: 0, ack: 0, flags: ACK, window: u16::MAX, options: &[], data: &[] };

    pub fn bytes(self) -> Vec<u8> {
        let mut options = self.options[..self.options.len().min(40)].to_vec();
        options.resize(options.len().next_multiple_of(4), 1);
        let (ports, numbers) = ([PEER_PORT, self.port].map(u16::to_be_bytes), [self.sequence, self.ack]);
        [
            ports.as_flattened(),
            numbers.map(u32::to_be_bytes).as_flattened(),
            &[(5 + options.len() as u8 / 4) << 4, self.flags],
            &self.window.to_be_bytes(),
            &[0; 4],
            &options,
            self.data,
        ]
        .concat()
    }
}

/// The peer's answer to the question where it is.
pub fn introduction(envelope: Envelope) -> Vec<u8> {
    let [ours, theirs] = [envelope.from.1, envelope.to.1].map(crate::packets::octets);
    if envelope.from.1.is_ipv6() {
        return envelope
            .icmp(&[&[136, 0, 0, 0, 0x60, 0, 0, 0], &ours[..], &[2, 1], &envelope.from.0].concat());
    }
    let reply = [&[0, 1, 8, 0, 6, 4, 0, 2], &envelope.from.0[..], &ours, &envelope.to.0, &theirs].concat();
    envelope.ethernet(crate::packets::ARP, &reply)
}
