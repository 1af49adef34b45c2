//! Spells on hosts, threads and drives.

use shunt_dataplane::sim::Errors;
use shunt_nvme_spec::Status;

use super::Spell;
use crate::hosts::LARGEST;
use crate::model::{Action, Cause};
use crate::plan::{Kind, one_of};
use crate::simulation::Simulation;

impl Simulation {
    pub(super) fn begin_on_machine(&mut self, spell: Spell) {
        let (now, rng, host) = (self.world.now, &mut self.rng, &mut self.hosts[spell.host]);
        match spell.kind {
            Kind::ThreadStall => self.stalled_thread = Some(rng.usize(..self.world.threads())),
            Kind::HostStall => host.is_stalled = true,
            Kind::HostVanishes => {
                self.tally.count(spell.kind, host.unfinished());
                host.vanish(now, spell.until);
            }
            Kind::HostResets => {
                self.tally.count(spell.kind, host.unfinished());
                host.reset(now);
            }
            Kind::DriveStall => {
                self.drives[host.namespace].stalls += 1;
                self.faults.next_stall = spell.until + (spell.until - now) / 8;
            }
            Kind::DriveErrors => {
                let drive = &mut self.drives[host.namespace];
                let status = one_of(
                    rng,
                    &[Status::WRITE_FAULT, Status::UNRECOVERED_READ_ERROR, Status::INTERNAL_ERROR],
                );
                drive.device.set_errors(Some(Errors {
                    status,
                    share: one_of(rng, &[0.1, 0.5]),
                    late: rng.bool(),
                }));
                drive.errors_before = drive.device.counters().errors;
                self.model.begin_trouble(host.namespace, Cause::Drive);
            }
            Kind::PoolExhaustion => {
                // More than a host may hold, while the drive gives none back.
                self.drives[host.namespace].stalls += 1;
                self.faults.has_starved = false;
                let (block_size, size) = self.model.geometry(host.namespace);
                let (count, blocks) = ((self.lane_frames / 80).min(128), (LARGEST / block_size) as u64);
                for _ in 0..if host.is_live() && host.unfinished() < 64 { count } else { 0 } {
                    let action = one_of(rng, &[Action::Read, Action::Read, Action::Write { fua: false }]);
                    let lba = rng.u64(..=size - blocks);
                    host.submit(now, &mut self.model, action, lba..lba + blocks);
                }
            }
            other => unreachable!("{other:?} is not a machine's"),
        }
    }

    pub(super) fn end_on_machine(&mut self, spell: Spell) {
        let (unfinished, host) = (self.unfinished(), &mut self.hosts[spell.host]);
        let hits = match spell.kind {
            Kind::ThreadStall => {
                self.stalled_thread = None;
                unfinished
            }
            Kind::HostStall => {
                host.is_stalled = false;
                host.unfinished()
            }
            Kind::DriveStall => {
                self.drives[host.namespace].stalls -= 1;
                if self.world.backends_are_idle() { 0 } else { host.unfinished() }
            }
            Kind::DriveErrors => {
                let drive = &self.drives[host.namespace];
                drive.device.set_errors(None);
                self.model.end_trouble(self.world.now, host.namespace, Cause::Drive);
                drive.device.counters().errors - drive.errors_before
            }
            Kind::PoolExhaustion => {
                self.drives[host.namespace].stalls -= 1;
                self.faults.has_starved.into()
            }
            _ => return,
        };
        self.tally.count(spell.kind, hits);
    }
}
