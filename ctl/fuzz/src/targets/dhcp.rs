//! Any frames, at the DHCP client. It takes only an address that a host can have, and always has more to do.

use std::net::{IpAddr, Ipv4Addr};

use shunt_netstack::claim::Dhcp;
use shunt_netstack::{Mac, Nanos};

use super::frames::mend;
use crate::input::{Input, bit, chunk};

const MAC: Mac = [2, 0, 0, 0, 0, 1];
const KERNELS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 60));
/// In an untagged frame.
const TRANSACTION: std::ops::Range<usize> = 46..50;
const POLL: u8 = 0;
const HEAR: u8 = 7;

/// Returns after how many steps it had an address.
pub fn run(bytes: &[u8]) -> usize {
    let (mut input, mut client) = (Input(bytes), Dhcp::new(0, MAC, None, 1));
    let (mut now, mut transaction, mut bound): (Nanos, _, _) = (0, [0; 4], 0);
    while let Some(step) = input.step() {
        if bit(step, 0) {
            let mut frame = input.chunk().to_vec();
            if let Some(field) = frame.get_mut(TRANSACTION).filter(|_| bit(step, 1)) {
                field.copy_from_slice(&transaction);
            }
            if bit(step, 2) {
                mend(&mut frame, false);
            }
            client.receive(now, MAC, &frame, |ip| ip == KERNELS);
        } else if client.deadline() < Nanos::MAX / 4 {
            now = now.max(client.deadline());
            let is_idle = |_: &u8| {
                let frame = client.poll(now, MAC).unwrap_or_default();
                frame.get(TRANSACTION).inspect(|field| transaction.copy_from_slice(field));
                client.deadline() > now
            };
            (0..8).find(is_idle).expect("the client spins");
        }
        if let Some(address) = client.address() {
            let IpAddr::V4(ip) = address.ip else { panic!("{address:?}") };
            assert!(
                !(ip.is_unspecified() || ip.is_broadcast() || ip.is_multicast() || ip.is_loopback()),
                "{ip}"
            );
            assert!(address.ip != KERNELS && address.gateway != Some(address.ip), "{address:?}");
            assert!((1..=32).contains(&address.prefix_len));
            bound += 1;
        }
    }
    bound
}

pub fn seeds() -> Vec<Vec<u8>> {
    let answer = |kind| {
        // The client's own first message has the headers, and its MAC address in the right place.
        let mut frame = Dhcp::new(0, MAC, None, 1).poll(0, MAC).unwrap();
        frame[6..12].copy_from_slice(&[2, 0, 0, 0, 0, 2]);
        frame[26..30].copy_from_slice(&[192, 0, 2, 2]);
        frame[34..38].rotate_left(2);
        frame[42] = 2;
        frame[58..62].copy_from_slice(&[192, 0, 2, 50]);
        let words = [(54, [192, 0, 2, 2]), (1, [255, 255, 255, 0]), (3, [192, 0, 2, 1])];
        let times = [(51, [0, 0, 4, 0]), (58, [0, 0, 1, 0]), (59, [0, 0, 2, 0])];
        let options = words.iter().chain(&times).flat_map(|(kind, word)| [&[*kind, 4], &word[..]].concat());
        let options = Vec::from_iter([53, 1, kind].into_iter().chain(options).chain([255]));
        frame[282..][..options.len()].copy_from_slice(&options);
        [vec![POLL, HEAR], chunk(&frame)].concat()
    };
    let (offer, ack, refusal) = (2, 5, 6);
    let granted = [answer(offer), answer(ack), vec![POLL; 4]].concat();
    vec![[&granted[..], &answer(ack), &[POLL; 12]].concat(), [granted, answer(refusal)].concat()]
}
