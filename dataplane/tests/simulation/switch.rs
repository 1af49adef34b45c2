//! Faults of the network that depend on whose a packet is.

use std::collections::BTreeSet;

use crate::plan::Kind;

pub const TARGET: u8 = 1;

pub struct Cut {
    pub machine: u8,
    pub inward: bool,
    pub outward: bool,
    /// Only connections whose host's port is odd, as a firewall might.
    pub is_partial: bool,
}

#[derive(Default)]
pub struct Detour {
    pub machine: u8,
    /// The ports of connections that began since, which go the straight way.
    pub spared: BTreeSet<u16>,
    pub packets: Vec<Vec<u8>>,
}

#[derive(Default)]
pub struct Switch {
    pub cut: Option<Cut>,
    pub detour: Option<Detour>,
    /// A machine, and the dice for its packets.
    pub garbling: Option<(u8, fastrand::Rng)>,
    pub target_is_down: bool,
    dropped: u64,
    detoured: u64,
    garbled: u64,
}

impl Switch {
    pub fn hits(&self, kind: Kind) -> u64 {
        match kind {
            Kind::Cut => self.dropped,
            Kind::Detour => self.detoured,
            _ => self.garbled,
        }
    }

    /// Returns whether the packet goes on.
    pub fn forward(&mut self, packet: &mut [u8]) -> bool {
        let (to, from) = (packet[5], packet[11]);
        let is_tcp = packet.len() >= 54 && packet[12..14] == [8, 0] && packet[23] == 6;
        let word = |at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
        let port = is_tcp.then(|| word(if from == TARGET { 36 } else { 34 }));
        if self.target_is_down {
            return false;
        }
        if let Some(cut) = &self.cut
            && (cut.inward && to == cut.machine || cut.outward && from == cut.machine)
            && (!cut.is_partial || port.is_some_and(|port| port % 2 == 1))
        {
            self.dropped += 1;
            return false;
        }
        if let (Some(detour), Some(port)) = (self.detour.as_mut().filter(|it| it.machine == from), port) {
            let is_syn = packet[47] & 2 != 0;
            detour.spared.extend(is_syn.then_some(port));
            if !detour.spared.contains(&port) {
                detour.packets.push(packet.to_vec());
                self.detoured += 1;
                return false;
            }
        }
        if let Some((machine, rng)) = &mut self.garbling
            && [to, from].contains(machine)
            && packet.len() > 500
            && rng.u8(..8) == 0
        {
            // Swapping two words keeps the checksum.
            let words = &mut packet[100..];
            let at = 2 * rng.usize(..words.len() / 2 - 1);
            self.garbled += u64::from(words[at..at + 2] != words[at + 2..at + 4]);
            words[at..at + 4].rotate_left(2);
        }
        true
    }
}
