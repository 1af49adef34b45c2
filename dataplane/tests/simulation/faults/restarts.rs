//! Kills, power cuts and orderly restarts. Hosts and drives outlive the target.

use shunt_dataplane::sim::World;
use shunt_netstack::SECOND;

use crate::drives::Drive;
use crate::plan::{Kind, one_of};
use crate::simulation::Simulation;

impl Simulation {
    pub(super) fn kill(&mut self, kind: Kind) {
        self.faults.stop_deadline = None;
        // A start may refuse a folder that fails.
        self.end_early(Kind::StateFolder);
        self.switch.borrow_mut().target_is_down = true;
        self.model.restart();
        if kind == Kind::Kill {
            self.tally.count(kind, self.unfinished());
            self.world.restart(World::kill);
            return self.audit_drives();
        }
        let (saved, mut lost) = (one_of(&mut self.rng, &[0.0, 0.0, 0.5]), 0);
        self.world.restart(|world| {
            let halted = world.kill();
            lost = self.drives.iter().map(|drive| drive.cut_power(saved)).sum();
            halted
        });
        self.audit_drives();
        (0..self.drives.len()).for_each(|namespace| self.model.lose_cache(namespace));
        self.tally.count(kind, lost);
    }

    pub(super) fn ask_to_stop(&mut self) {
        if self.faults.stop_deadline.is_none() {
            self.note(format_args!("SIGTERM"));
            self.world.ask_to_stop();
            self.faults.stop_deadline = Some(self.world.now + 200 * SECOND);
            self.tally.count(Kind::Restart, self.hosts.iter().filter(|host| host.is_live()).count() as u64);
        }
    }

    /// A target that has stopped in order has saved every cache, so the model is not told of the power cut.
    pub(super) fn tend_stop(&mut self) -> bool {
        let Some(deadline) = self.faults.stop_deadline else { return false };
        if !self.world.has_stopped() {
            assert!(self.world.now < deadline, "stuck: the target does not stop");
            return false;
        }
        self.note(format_args!("stopped"));
        self.faults.stop_deadline = None;
        self.end_early(Kind::StateFolder);
        self.model.restart();
        let served: Vec<_> = self.world.config().subsystems[0].namespaces.iter().map(|it| it.nsid).collect();
        self.world.restart(|world| {
            let (halted, closed) = world.exit();
            if self.faults.outage.is_some() {
                return halted;
            }
            closed.unwrap();
            let is_served = |&(_, nsid): &(&Drive, u32)| served.contains(&nsid);
            self.drives.iter().zip(1..).filter(is_served).for_each(|(drive, _)| _ = drive.cut_power(0.0));
            halted
        });
        self.audit_drives();
        true
    }
}
