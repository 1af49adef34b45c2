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

    /// When the next timer or packet is due.
    pub fn deadline(&self) -> Option<Nanos> {
        let lanes = self.lanes().filter_map(Lane::deadline);
        lanes.chain(self.control.deadline()).chain(self.wire.deadline()).min()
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
