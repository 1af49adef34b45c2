//! The state folder fails. What must be saved is refused, and everything else goes on.

use shunt_dataplane::sim::FolderFault;
use shunt_dataplane::{Error, Place};

use crate::model::Cause;
use crate::plan::{Kind, one_of};
use crate::simulation::Simulation;

impl Simulation {
    pub(super) fn break_folder(&mut self, host: usize) {
        self.world.set_folder_fault(Some(one_of(&mut self.rng, &[FolderFault::Full, FolderFault::Unsynced])));
        self.hosts.iter().for_each(|host| self.model.begin_trouble(host.namespace, Cause::StateFolder));
        // Little else writes to it.
        self.begin_preempt(host);
    }

    pub(super) fn mend_folder(&mut self) {
        self.tally.count(Kind::StateFolder, self.world.set_folder_fault(None));
        for host in &self.hosts {
            self.model.end_trouble(self.world.now, host.namespace, Cause::StateFolder);
        }
    }

    pub(super) fn blame_folder(&self, error: &Error) {
        let is_excused = self.faults.has(Kind::StateFolder) && error.place() == Some(Place::StateDir);
        assert!(is_excused, "error without a cause: {error}");
    }
}
