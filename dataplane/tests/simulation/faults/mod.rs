//! Begins and ends faults. Most are *spells*, which last for a time. One of each kind can be under way.

mod changes;
mod folder;
mod machines;
mod network;
mod outages;
mod preempts;
mod restarts;

use shunt_netstack::{MICROSECOND, MILLISECOND, Nanos, SECOND};

use self::changes::Change;
use self::outages::Outage;
use self::preempts::Preempt;
use crate::plan::{Kind, one_of, spread};
use crate::simulation::Simulation;

#[derive(Clone, Copy, Debug)]
struct Spell {
    kind: Kind,
    /// It concerns this host, or its namespace, if any.
    host: usize,
    until: Nanos,
    /// Where its kind's count of hits stood when it began.
    hits_before: u64,
}

#[derive(Default)]
pub struct Faults {
    spells: Vec<Spell>,
    change: Option<Change>,
    preempt: Option<Preempt>,
    outage: Option<Outage>,
    /// When a target that was asked to stop is killed.
    stop_deadline: Option<Nanos>,
    /// A command has waited for frames since the last flood began.
    has_starved: bool,
    /// Long stalls of a drive in a row would add up to a time-out, which is a fault of its own.
    next_stall: Nanos,
}

impl Faults {
    pub fn deadline(&self) -> Option<Nanos> {
        let holds = self.change.iter().map(|it| it.until).chain(self.preempt.iter().map(|it| it.until));
        let holds = holds.chain(self.outage.iter().map(|it| it.until));
        self.spells.iter().map(|spell| spell.until).chain(holds.filter(|&at| at > 0)).min()
    }

    /// Ends each as soon as it can.
    pub fn hurry(&mut self) {
        self.spells.iter_mut().for_each(|spell| spell.until = 0);
    }

    pub fn are_over(&self) -> bool {
        self.spells.is_empty()
            && self.change.is_none()
            && self.preempt.is_none()
            && self.outage.is_none()
            && self.stop_deadline.is_none()
    }

    fn has(&self, kind: Kind) -> bool {
        self.spells.iter().any(|spell| spell.kind == kind)
    }
}

impl Simulation {
    /// Does nothing if the fault cannot happen now.
    pub fn inject(&mut self, kind: Kind) {
        let working: Vec<_> = self.hosts.iter().filter(|it| it.unfinished() > 0).map(|it| it.index).collect();
        let host = if working.is_empty() || self.rng.u8(..8) == 0 {
            self.rng.usize(..self.hosts.len())
        } else {
            one_of(&mut self.rng, &working)
        };
        match kind {
            _ if self.faults.has(kind) => {}
            _ if kind.needs_a_drive() && self.hosts[host].namespace >= self.drives.len() => {}
            Kind::DriveStall if self.world.now < self.faults.next_stall => {}
            Kind::Change | Kind::Revocation => self.begin_change(kind, host),
            Kind::Preempt => self.begin_preempt(host),
            Kind::DriveTimeOut | Kind::DriveFatal | Kind::DriveRemoval => self.begin_outage(kind, host),
            Kind::Restart => self.ask_to_stop(),
            _ => {
                let until = self.world.now + self.duration(kind);
                let spell = Spell { kind, host, until, hits_before: self.network_hits(kind).unwrap_or(0) };
                if self.begin_spell(spell) {
                    self.note(format_args!("{kind:?}, host {host}, until {until}"));
                    self.faults.spells.push(spell);
                }
            }
        }
    }

    /// Most faults are brief. Some of those that time-outs are there for outlast them.
    fn duration(&mut self, kind: Kind) -> Nanos {
        let can_be_long = matches!(
            kind,
            Kind::Cut
                | Kind::Detour
                | Kind::HostStall
                | Kind::HostVanishes
                | Kind::DriveStall
                | Kind::PowerCut
        );
        let range = match kind {
            Kind::PoolExhaustion => MILLISECOND..=20 * MILLISECOND,
            Kind::StateFolder => MILLISECOND..=SECOND,
            _ if can_be_long && self.rng.u8(..5) == 0 => SECOND..=18 * SECOND,
            _ => 30 * MICROSECOND..=30 * MILLISECOND,
        };
        spread(&mut self.rng, range)
    }

    fn begin_spell(&mut self, spell: Spell) -> bool {
        match spell.kind {
            Kind::Kill | Kind::PowerCut => self.kill(spell.kind),
            Kind::StateFolder => self.break_folder(spell.host),
            kind if self.network_hits(kind).is_some() => return self.begin_on_network(spell),
            _ => self.begin_on_machine(spell),
        }
        true
    }

    fn end_spell(&mut self, spell: Spell) {
        if let Kind::Kill | Kind::PowerCut = spell.kind {
            self.switch.borrow_mut().target_is_down =
                self.faults.has(Kind::Kill) || self.faults.has(Kind::PowerCut);
        } else if spell.kind == Kind::StateFolder {
            self.mend_folder();
        } else if let Some(hits) = self.network_hits(spell.kind) {
            self.tally.count(spell.kind, hits - spell.hits_before);
            self.end_on_network(spell);
        } else {
            self.end_on_machine(spell);
        }
    }

    /// Ends the faults whose time is over, and moves the others on. Returns whether it did anything.
    pub fn tend_faults(&mut self) -> bool {
        let (now, mut busy) = (self.world.now, false);
        if self.faults.has(Kind::PoolExhaustion) {
            self.faults.has_starved |= self.world.is_starved();
        }
        while let Some(position) = self.faults.spells.iter().position(|spell| now >= spell.until) {
            let spell = self.faults.spells.remove(position);
            self.end_spell(spell);
            busy = true;
        }
        busy | self.tend_stop() | self.tend_change() | self.tend_preempt() | self.tend_outage()
    }

    fn end_early(&mut self, kind: Kind) {
        if let Some(position) = self.faults.spells.iter().position(|spell| spell.kind == kind) {
            let spell = self.faults.spells.remove(position);
            self.end_spell(spell);
        }
    }

    fn unfinished(&self) -> u64 {
        self.hosts.iter().map(|host| host.unfinished()).sum()
    }
}
