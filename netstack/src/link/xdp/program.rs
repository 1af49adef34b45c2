//! Our XDP program. A packet goes to the socket of its queue if the map of addresses holds, on its VLAN:
//!
//! - its IPv4 or IPv6 destination;
//! - the target or the sender of an ARP packet (a sender with our address is a conflict);
//! - the target of a neighbour solicitation or advertisement.
//!
//! Everything else passes to the kernel, as do DHCP replies, which the control side reads there.

use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use libbpf_sys::{
    BPF_ADD, BPF_AND, BPF_FUNC_map_lookup_elem, BPF_FUNC_redirect_map, BPF_FUNC_xdp_get_buff_len,
    BPF_FUNC_xdp_load_bytes, BPF_JEQ, BPF_JGT, BPF_JLE, BPF_JLT, BPF_JNE, BPF_MOV, XDP_DROP, XDP_PASS,
    bpf_insn,
};

use smoltcp::wire::DHCP_CLIENT_PORT;

use super::assembler::{Assembler, Label, Register};

/// A key is the address, padded with zeros, then the VLAN id or 0, then the address's EtherType.
pub(super) const KEY_SIZE: usize = 20;
/// Where the program builds the key on its stack.
const KEY: i16 = -24;
const KEY_VLAN: i16 = KEY + 16;
const KEY_FAMILY: i16 = KEY + 18;
/// As far as the program looks into a packet.
const HEADERS: i16 = ETHERNET_HEADER + VLAN_TAG + NEIGHBOUR_TARGET + 16;
/// Where it copies those to. Loads from the stack must be aligned, and two bytes align the IP header.
const COPY_ROOM: i16 = KEY - (2 + HEADERS + 7) / 8 * 8;
const COPY: i16 = COPY_ROOM + 2;

const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const VLAN: u16 = 0x8100;
const IPV6: u16 = 0x86dd;
const VLAN_ID_MASK: u16 = 0x0fff;
const UDP: i32 = 17;
const ICMPV6: i32 = 58;
const NEIGHBOUR_SOLICITATION: i32 = 135;
const NEIGHBOUR_ADVERTISEMENT: i32 = 136;

// Offsets in `struct xdp_md`.
const CONTEXT_DATA: i16 = 0;
const CONTEXT_DATA_END: i16 = 4;
const CONTEXT_QUEUE: i16 = 16;

// Offsets from the start of the frame.
const ETHER_TYPE: i16 = 12;
const ETHERNET_HEADER: i16 = 14;
const VLAN_TAG: i16 = 4;

// Offsets from the end of the Ethernet header.
const IPV4_PROTOCOL: i16 = 9;
const IPV4_DESTINATION: i16 = 16;
/// In a packet with no IP options.
const UDP_DESTINATION: i16 = 22;
const ARP_PROTOCOL: i16 = 2;
const ARP_SENDER: i16 = 14;
const ARP_TARGET: i16 = 24;
const IPV6_NEXT_HEADER: i16 = 6;
const IPV6_DESTINATION: i16 = 24;
const ICMPV6_TYPE: i16 = 40;
const NEIGHBOUR_TARGET: i16 = 48;

const RESULT: Register = Register(0);
const ARGUMENTS: [Register; 4] = [Register(1), Register(2), Register(3), Register(4)];
const SCRATCH: Register = Register(5);
// Calls leave the rest alone.
const CONTEXT: Register = Register(6);
const HEADER: Register = Register(7);
/// The packet's end, or in a copy its distance from `HEADER`.
const END: Register = Register(8);
const PROTOCOL: Register = Register(9);
const STACK: Register = Register(10);

pub(super) fn key(address: IpAddr, vlan: Option<u16>) -> [u8; KEY_SIZE] {
    let (bytes, family) = match &address {
        IpAddr::V4(v4) => (v4.octets().to_vec(), IPV4),
        IpAddr::V6(v6) => (v6.octets().to_vec(), IPV6),
    };
    let mut key = [0; KEY_SIZE];
    key[..bytes.len()].copy_from_slice(&bytes);
    key[(KEY_VLAN - KEY) as usize..][..2].copy_from_slice(&vlan.unwrap_or(0).to_be_bytes());
    key[(KEY_FAMILY - KEY) as usize..].copy_from_slice(&family.to_be_bytes());
    key
}

/// Where packets may come `in_parts`, the program reads a copy of the headers. Only a packet's first part can be
/// read in place, and mlx5 leaves that empty.
pub(super) fn assemble(addresses: BorrowedFd<'_>, sockets: BorrowedFd<'_>, in_parts: bool) -> Vec<bpf_insn> {
    let (code, take, pass) = Default::default();
    let mut program = Program { code, addresses, reads_copy: in_parts, take, pass };
    program.ethernet();
    program.on(IPV4, Program::ipv4);
    program.on(IPV6, Program::ipv6);
    program.on(ARP, Program::arp);
    program.finish(sockets)
}

/// What a load of this big-endian field yields.
fn on_wire(field: u16) -> i32 {
    field.to_be().into()
}

struct Program<'a> {
    code: Assembler,
    addresses: BorrowedFd<'a>,
    reads_copy: bool,
    take: Label,
    pass: Label,
}

impl Program<'_> {
    /// Starts the key, and leaves `HEADER` at the header of `PROTOCOL`.
    fn ethernet(&mut self) {
        self.code.compute(BPF_MOV, CONTEXT, ARGUMENTS[0]);
        self.clear_stack(KEY..0);
        if self.reads_copy {
            self.copy_headers();
        } else {
            self.code.load(4, HEADER, CONTEXT, CONTEXT_DATA);
            self.code.load(4, END, CONTEXT, CONTEXT_DATA_END);
            self.require(ETHERNET_HEADER + VLAN_TAG);
        }
        let (code, mut untagged) = (&mut self.code, Label::default());
        code.load(2, PROTOCOL, HEADER, ETHER_TYPE);
        code.jump_if(PROTOCOL, BPF_JNE, on_wire(VLAN), &mut untagged);
        code.load(2, SCRATCH, HEADER, ETHERNET_HEADER);
        code.compute(BPF_AND, SCRATCH, on_wire(VLAN_ID_MASK));
        code.store(2, STACK, KEY_VLAN, SCRATCH);
        code.load(2, PROTOCOL, HEADER, ETHER_TYPE + VLAN_TAG);
        self.skip(VLAN_TAG);
        self.code.place(untagged);
        self.skip(ETHERNET_HEADER);
    }

    fn clear_stack(&mut self, range: Range<i16>) {
        range.step_by(8).for_each(|offset| self.code.store(8, STACK, offset, 0));
    }

    fn copy_headers(&mut self) {
        self.clear_stack(COPY_ROOM..KEY);
        self.code.call(BPF_FUNC_xdp_get_buff_len);
        self.code.compute(BPF_MOV, END, RESULT);
        self.require(ETHERNET_HEADER + VLAN_TAG);
        let (code, mut is_short) = (&mut self.code, Label::default());
        code.jump_if(END, BPF_JLE, i32::from(HEADERS), &mut is_short);
        code.compute(BPF_MOV, END, i32::from(HEADERS));
        code.place(is_short);
        code.compute(BPF_MOV, HEADER, STACK);
        code.compute(BPF_ADD, HEADER, i32::from(COPY));
        code.compute(BPF_MOV, ARGUMENTS[0], CONTEXT);
        code.compute(BPF_MOV, ARGUMENTS[1], 0);
        code.compute(BPF_MOV, ARGUMENTS[2], HEADER);
        code.compute(BPF_MOV, ARGUMENTS[3], END);
        code.call(BPF_FUNC_xdp_load_bytes);
    }

    fn skip(&mut self, bytes: i16) {
        self.code.compute(BPF_ADD, HEADER, i32::from(bytes));
        if self.reads_copy {
            self.code.compute(BPF_ADD, END, i32::from(-bytes));
        }
    }

    /// Packets of `protocol` go through `section`, and pass unless it takes them.
    fn on(&mut self, protocol: u16, section: fn(&mut Self)) {
        let mut other = Label::default();
        self.code.jump_if(PROTOCOL, BPF_JNE, on_wire(protocol), &mut other);
        section(self);
        self.code.jump(&mut self.pass);
        self.code.place(other);
    }

    fn ipv4(&mut self) {
        let mut not_udp = Label::default();
        self.require(IPV4_PROTOCOL + 1);
        self.code.load(1, SCRATCH, HEADER, IPV4_PROTOCOL);
        self.code.jump_if(SCRATCH, BPF_JNE, UDP, &mut not_udp);
        self.pass_if(2, UDP_DESTINATION, BPF_JEQ, on_wire(DHCP_CLIENT_PORT));
        self.code.place(not_udp);
        self.take_if_ours(IPV4, IPV4_DESTINATION);
    }

    fn ipv6(&mut self) {
        self.take_if_ours(IPV6, IPV6_DESTINATION);
        self.pass_if(1, IPV6_NEXT_HEADER, BPF_JNE, ICMPV6);
        self.pass_if(1, ICMPV6_TYPE, BPF_JLT, NEIGHBOUR_SOLICITATION);
        self.pass_if(1, ICMPV6_TYPE, BPF_JGT, NEIGHBOUR_ADVERTISEMENT);
        self.take_if_ours(IPV6, NEIGHBOUR_TARGET);
    }

    fn arp(&mut self) {
        self.pass_if(2, ARP_PROTOCOL, BPF_JNE, on_wire(IPV4));
        self.take_if_ours(IPV4, ARP_TARGET);
        self.take_if_ours(IPV4, ARP_SENDER);
    }

    /// Passes a packet with fewer than `bytes` from `HEADER` on.
    fn require(&mut self, bytes: i16) {
        if self.reads_copy {
            return self.code.jump_if(END, BPF_JLT, i32::from(bytes), &mut self.pass);
        }
        self.code.compute(BPF_MOV, SCRATCH, HEADER);
        self.code.compute(BPF_ADD, SCRATCH, i32::from(bytes));
        self.code.jump_if(SCRATCH, BPF_JGT, END, &mut self.pass);
    }

    fn pass_if(&mut self, bytes: i16, offset: i16, test: u32, value: i32) {
        self.require(offset + bytes);
        self.code.load(bytes, SCRATCH, HEADER, offset);
        self.code.jump_if(SCRATCH, test, value, &mut self.pass);
    }

    fn take_if_ours(&mut self, family: u16, offset: i16) {
        let bytes = if family == IPV4 { 4 } else { 16 };
        self.require(offset + bytes);
        let (code, width) = (&mut self.code, if offset % 4 == 0 { 4 } else { 2 });
        for at in (0..bytes).step_by(width as usize) {
            code.load(width, SCRATCH, HEADER, offset + at);
            code.store(width, STACK, KEY + at, SCRATCH);
        }
        code.store(2, STACK, KEY_FAMILY, on_wire(family));
        code.load_map(ARGUMENTS[0], self.addresses);
        code.compute(BPF_MOV, ARGUMENTS[1], STACK);
        code.compute(BPF_ADD, ARGUMENTS[1], i32::from(KEY));
        code.call(BPF_FUNC_map_lookup_elem);
        code.jump_if(RESULT, BPF_JNE, 0, &mut self.take);
    }

    fn finish(self, sockets: BorrowedFd<'_>) -> Vec<bpf_insn> {
        let mut code = self.code;
        code.place(self.pass);
        code.compute(BPF_MOV, RESULT, XDP_PASS as i32);
        code.exit();

        code.place(self.take);
        code.load_map(ARGUMENTS[0], sockets);
        code.load(4, ARGUMENTS[1], CONTEXT, CONTEXT_QUEUE);
        // The verdict while the queue has no socket. A kernel that routes would send the packet out again.
        code.compute(BPF_MOV, ARGUMENTS[2], XDP_DROP as i32);
        code.call(BPF_FUNC_redirect_map);
        code.exit();
        code.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::os::fd::AsFd;

    use libbpf_sys::{BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_XSKMAP};

    use super::*;
    use crate::link::xdp::bpf::{self, Map};
    use crate::link::xdp::{socket, sys};

    #[test]
    fn headers_are_read_beyond_a_packets_first_part() {
        if socket::open().is_err() || sys::kernel_version() < [6, 18] {
            return writeln!(io::stderr(), "SKIPPED: splitting a packet needs root and Linux 6.18").unwrap();
        }
        let addresses = Map::new(BPF_MAP_TYPE_HASH, c"addresses", 1).unwrap();
        let sockets = Map::<4>::new(BPF_MAP_TYPE_XSKMAP, c"sockets", 1).unwrap();
        addresses.insert(key([192, 0, 2, 10].into(), None), 0).unwrap();
        let program = bpf::load_xdp(&assemble(addresses.as_fd(), sockets.as_fd(), true), true).unwrap();
        // With no socket, what is taken is dropped.
        for (host, expected) in [(10, XDP_DROP), (11, XDP_PASS)] {
            let mut packet = [0; 9000];
            packet[12..14].copy_from_slice(&IPV4.to_be_bytes());
            packet[30..34].copy_from_slice(&[192, 0, 2, host]);
            assert_eq!(bpf::verdict(program.as_fd(), &packet, 14).unwrap(), expected);
        }
    }
}
