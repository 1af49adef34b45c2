//! Which packets the XDP program takes, and which it leaves to the kernel.

use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use shunt_netstack::link::xdp::{XdpError, XdpInterface, XdpLink};

use crate::rig::*;
use crate::support::{FAR, FAR_V4, NEAR, Veth, run};

const OURS_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0xab, 0xcdef);
const OTHER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 1, 0, 0, 0xab, 0xcdef);
const SOLICITED_NODE: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xffab, 0xcdef);
const ICMPV6: u8 = 58;
const UDP: u8 = 17;
/// The program reads a packet in place at the first, and a copy of its headers at the second.
const MTUS: [usize; 2] = [1500, 9000];

fn arp(sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let header = [0, 1, 8, 0, 6, 4, 0, 1];
    frame(0x0806, &[&header[..], &[2; 6], &sender.octets(), &[0; 6], &target.octets()].concat())
}

/// A packet whose payload is laid out like a neighbour solicitation.
fn ipv6(destination: Ipv6Addr, next_header: u8, kind: u8, target: Ipv6Addr) -> Vec<u8> {
    let header = [0x60, 0, 0, 0, 0, 24, next_header, 255];
    let message = [kind, 0, 0, 0, 0, 0, 0, 0];
    frame(0x86dd, &[&header[..], &[0; 16], &destination.octets(), &message, &target.octets()].concat())
}

fn tagged(tag: u16, frame: Vec<u8>) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}

struct Bench {
    interface: XdpInterface,
    link: XdpLink,
    far: Tap,
    kernel: Tap,
    veth: Veth,
}

impl Bench {
    fn new(mtu: usize) -> Option<Self> {
        let veth = Veth::new(mtu, 1)?;
        let (interface, link) = open_one();
        Some(Self { interface, link, far: veth.far(|| Tap::new(FAR)), kernel: Tap::new(NEAR), veth })
    }

    #[track_caller]
    fn takes(&mut self, frame: Vec<u8>) {
        self.far.send(&frame);
        assert_eq!(receive(&mut self.link, 1), [frame]);
    }

    #[track_caller]
    fn passes(&mut self, frame: Vec<u8>) {
        self.far.send(&frame);
        // The kernel takes a tag off before a tap sees the frame.
        let header = if frame[12..14] == [0x81, 0] { 16 } else { 12 };
        assert_eq!(self.kernel.next()[12..], frame[header..]);
        assert!(!is_woken(&self.link, 0));
    }
}

#[test]
fn only_ipv4_and_arp_with_our_address_are_taken() {
    for mtu in MTUS {
        let Some(mut bench) = Bench::new(mtu) else { return };
        bench.takes(ipv4(OURS, 20, 0));
        bench.takes(arp(OTHER, OURS));
        bench.takes(arp(OURS, OTHER));
        bench.passes(ipv4(OTHER, 100, 0));
        bench.passes(ipv4(Ipv4Addr::BROADCAST, 100, 0));
        bench.passes(arp(OTHER, OTHER));
        bench.passes(frame(0x88b5, &ipv4(OURS, 100, 0)[14..]));
        let mut not_for_ipv4 = arp(OTHER, OURS);
        not_for_ipv4[16] = 0x12;
        bench.passes(not_for_ipv4);
        let lookalike = Ipv6Addr::from_bits(u128::from(OURS.to_bits()) << 96);
        bench.passes(ipv6(lookalike, UDP, 0, lookalike));
    }
}

#[test]
fn packets_that_end_before_the_address_pass() {
    for mtu in MTUS {
        let Some(mut bench) = Bench::new(mtu) else { return };
        bench.interface.add_address(OURS_V6.into(), None).unwrap();
        for whole in [ipv4(OURS, 20, 0), arp(OTHER, OURS), ipv6(SOLICITED_NODE, ICMPV6, 135, OURS_V6)] {
            (15..whole.len()).for_each(|len| bench.passes(whole[..len].to_vec()));
        }
    }
}

#[test]
fn ipv6_and_neighbour_discovery_are_taken_while_the_address_is_ours() {
    for mtu in MTUS {
        let Some(mut bench) = Bench::new(mtu) else { return };
        let is_joined = || run(&format!("ip maddress show dev {NEAR}")).contains("33:33:ff:ab:cd:ef");
        bench.interface.add_address(OURS_V6.into(), None).unwrap();
        assert!(is_joined());
        bench.takes(ipv6(OURS_V6, UDP, 0, OTHER_V6));
        bench.passes(ipv6(OTHER_V6, UDP, 135, OURS_V6));
        for kind in [135, 136] {
            bench.takes(ipv6(SOLICITED_NODE, ICMPV6, kind, OURS_V6));
            bench.passes(ipv6(SOLICITED_NODE, ICMPV6, kind, OTHER_V6));
        }
        for kind in [134, 137] {
            bench.passes(ipv6(SOLICITED_NODE, ICMPV6, kind, OURS_V6));
        }
        bench.interface.remove_address(OURS_V6.into(), None);
        bench.passes(ipv6(OURS_V6, UDP, 0, OTHER_V6));
        assert!(!is_joined());
    }
}

#[test]
fn an_address_is_ours_only_on_its_vlan() {
    for mtu in MTUS {
        let Some(mut bench) = Bench::new(mtu) else { return };
        bench.interface.add_address(OTHER.into(), Some(300)).unwrap();
        bench.interface.add_address(OURS_V6.into(), Some(300)).unwrap();
        bench.takes(tagged(300, ipv4(OTHER, 1500, 0)));
        bench.takes(tagged(0xa000 | 300, arp(OURS, OTHER)));
        bench.takes(tagged(300, ipv6(SOLICITED_NODE, ICMPV6, 135, OURS_V6)));
        bench.takes(tagged(0xa000, ipv4(OURS, 100, 0)));
        bench.passes(tagged(301, ipv4(OTHER, 100, 0)));
        bench.passes(tagged(300, ipv4(OURS, 100, 0)));
        bench.passes(ipv4(OTHER, 100, 0));
        for id in [0, 4095] {
            assert!(matches!(bench.interface.add_address(OTHER.into(), Some(id)), Err(XdpError::BadVlan(_))));
        }
    }
}

#[test]
fn the_number_of_addresses_has_a_limit() {
    let Some(mut bench) = Bench::new(1500) else { return };
    (1..256).for_each(|vlan| bench.interface.add_address(OURS.into(), Some(vlan)).unwrap());
    bench.interface.add_address(OURS.into(), None).unwrap();
    assert!(matches!(bench.interface.add_address(OTHER.into(), None), Err(XdpError::TooManyAddresses)));
}

#[test]
fn the_kernel_keeps_its_own_address_on_the_interface() {
    let Some(bench) = Bench::new(1500) else { return };
    run(&format!("ip address add 192.0.2.1/24 dev {NEAR}"));
    let near = UdpSocket::bind("192.0.2.1:0").unwrap();
    let far = bench.veth.far(|| UdpSocket::bind((FAR_V4, 0)).unwrap());
    for (from, to) in [(&far, &near), (&near, &far)] {
        to.set_read_timeout(Some(PATIENCE)).unwrap();
        from.send_to(b"hello", to.local_addr().unwrap()).unwrap();
        assert_eq!(to.recv(&mut [0; 16]).unwrap(), 5);
    }
    assert!(!is_woken(&bench.link, 0));
}
