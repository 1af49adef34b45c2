//! The drives, each at its own changing pace.

use std::sync::Arc;

use shunt_dataplane::sim::{Landing, SimConfig, SimDrive};
use shunt_netstack::Nanos;

use crate::model::{Medium, Model};

pub struct Drive {
    pub device: Arc<SimDrive>,
    /// How many faults keep it from running commands.
    pub stalls: u32,
    /// Between two commands.
    pub interval: Nanos,
    /// It may have been given commands since it last had none.
    pub may_have_work: bool,
    /// Its count of errors when the last spell of them began.
    pub errors_before: u64,
    namespace: usize,
    next: Nanos,
}

impl Drive {
    pub fn new(config: SimConfig, namespace: usize, model: &mut Model) -> Self {
        let medium = if config.volatile_cache { Medium::Cached } else { Medium::Uncached };
        model.add_namespace(config.block_size as usize, config.blocks, medium);
        let device = SimDrive::new(config);
        device.start_audit();
        Self { device, stalls: 0, interval: 0, may_have_work: false, errors_before: 0, namespace, next: 0 }
    }

    /// Returns whether it ran a command.
    pub fn step(&mut self, now: Nanos, model: &mut Model) -> bool {
        let is_due = self.stalls == 0 && now >= self.next;
        if is_due {
            self.may_have_work = self.device.step(if self.interval == 0 { 8 } else { 1 }) > 0;
            self.next = now + self.interval;
        }
        self.audit(model);
        is_due && self.may_have_work
    }

    /// An abort or a reset makes a command land, so this comes between any step of the target and a new fence.
    pub fn audit(&self, model: &mut Model) {
        let violations = self.device.take_violations();
        assert!(violations.is_empty(), "the drive complains: {violations:?}");
        let (block_size, _) = model.geometry(self.namespace);
        for Landing { lba, data } in self.device.take_landings() {
            (lba..)
                .zip(data.chunks(block_size))
                .for_each(|(lba, bytes)| model.check_landing(self.namespace, lba, bytes));
        }
    }

    /// Returns how many blocks were lost, after a share of the cache was `saved`.
    pub fn cut_power(&self, saved: f64) -> u64 {
        let lost = self.device.write_back(saved);
        self.device.cut_power();
        lost
    }

    pub fn deadline(&self) -> Option<Nanos> {
        (self.may_have_work && self.stalls == 0).then_some(self.next)
    }
}
