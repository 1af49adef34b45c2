//! Spells on the wire.

use shunt_dataplane::sim::mac;
use shunt_netstack::{MICROSECOND, MILLISECOND};

use super::Spell;
use crate::model::Cause;
use crate::plan::{Kind, one_of, spread};
use crate::simulation::Simulation;
use crate::switch::{Cut, Detour, TARGET};

impl Simulation {
    /// Since the start. None if the kind is not the network's.
    pub(super) fn network_hits(&self, kind: Kind) -> Option<u64> {
        let hits = self.world.wire.hits;
        Some(match kind {
            Kind::Loss => hits.lost,
            Kind::Duplication => hits.duplicated,
            Kind::Reordering => hits.late,
            Kind::Corruption => hits.corrupted,
            Kind::NicStall => hits.held,
            Kind::Cut | Kind::Detour | Kind::Garbling => self.switch.borrow().hits(kind),
            _ => return None,
        })
    }

    pub(super) fn begin_on_network(&mut self, spell: Spell) -> bool {
        let (rng, wire, host) = (&mut self.rng, &mut self.world.wire, &self.hosts[spell.host]);
        let (share, machine) = (one_of(rng, &[0.02, 0.1, 0.3]), one_of(rng, &[TARGET, host.machine()]));
        let mut switch = self.switch.borrow_mut();
        match spell.kind {
            Kind::Loss => (wire.faults.loss, wire.faults.burst) = (share, one_of(rng, &[0, 0, 8])),
            Kind::Duplication => wire.faults.duplication = share,
            Kind::Reordering => {
                (wire.faults.reordering, wire.faults.lateness) =
                    (share, spread(rng, 10 * MICROSECOND..=20 * MILLISECOND))
            }
            Kind::Corruption => wire.faults.corruption = share,
            Kind::NicStall => wire.stalled.push(mac(machine)),
            Kind::Cut => {
                let (inward, outward) = one_of(rng, &[(true, true), (true, false), (false, true)]);
                switch.cut = Some(Cut { machine, inward, outward, is_partial: rng.u8(..3) == 0 });
            }
            Kind::Detour => switch.detour = Some(Detour { machine: host.machine(), ..Detour::default() }),
            Kind::Garbling if host.has_digests() => {
                switch.garbling = Some((host.machine(), rng.fork()));
                self.model.begin_trouble(host.namespace, Cause::Garbling);
            }
            _ => return false,
        }
        true
    }

    pub(super) fn end_on_network(&mut self, spell: Spell) {
        let (now, wire) = (self.world.now, &mut self.world.wire);
        match spell.kind {
            Kind::Loss => wire.faults.loss = 0.0,
            Kind::Duplication => wire.faults.duplication = 0.0,
            Kind::Reordering => wire.faults.reordering = 0.0,
            Kind::Corruption => wire.faults.corruption = 0.0,
            Kind::NicStall => wire.stalled.clear(),
            Kind::Cut => self.switch.borrow_mut().cut = None,
            Kind::Detour => {
                let detour = self.switch.borrow_mut().detour.take().expect("it is under way");
                detour.packets.into_iter().for_each(|mut packet| wire.send(now, &mut packet));
            }
            _ => {
                self.switch.borrow_mut().garbling = None;
                self.model.end_trouble(now, self.hosts[spell.host].namespace, Cause::Garbling);
            }
        }
    }
}
