//! The target's threads one at a time, for a caller that decides who runs when.

use shunt_netstack::Nanos;

use super::World;
use crate::lane::Lane;
use crate::step::Step;

impl World {
    /// The cores, and last the control thread.
    pub fn threads(&self) -> usize {
        self.cores.len() + 1
    }

    /// Returns whether it had work.
    pub fn step_thread(&mut self, thread: usize) -> bool {
        match self.cores.get_mut(thread) {
            Some(core) => core.step(self.now),
            None => self.control.step(self.now),
        }
    }

    /// When its next timer is due. A busy backend has none, and must be polled.
    pub fn deadline_of(&self, thread: usize) -> Option<Nanos> {
        match self.cores.get(thread) {
            Some(core) => core.parts().0.iter().filter_map(|lane| lane.deadline()).min(),
            None => self.control.deadline(),
        }
    }

    pub fn backends_are_idle(&self) -> bool {
        self.cores.iter().all(|core| core.parts().1.is_idle())
    }

    /// Whether a command waits for frames.
    pub fn is_starved(&self) -> bool {
        self.lanes().any(Lane::is_starved)
    }

    pub fn frames_in_use(&self) -> u64 {
        self.lanes().map(Lane::read).map(|reading| reading.frames - reading.frames_free).sum()
    }

    fn lanes(&self) -> impl Iterator<Item = &dyn Lane> {
        self.cores.iter().flat_map(|core| core.parts().0).map(|lane| &**lane)
    }
}
