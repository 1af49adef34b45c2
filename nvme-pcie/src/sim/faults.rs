//! Commands that the simulated drive never finishes, and its comings and goings.

use std::sync::Arc;

use shunt_nvme_spec::{Command, Status};

use super::controller::State;
use super::media::Media;
use super::{Failure, Fault, SimConfig, SimDrive};
use crate::Device;

/// What it takes to end a command that hangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cure {
    Abort,
    Reset,
}

#[derive(Default)]
pub(super) struct Troubles {
    /// By the command's number in the counters.
    planned_hangs: Vec<(u64, Cure)>,
    /// Each with its queue and its id.
    pub hanging: Vec<(u16, u16, Cure)>,
    pub is_wanted_back: bool,
    /// It is back in its slot, where only a new handle reaches it.
    is_plugged_in_again: bool,
}

impl SimDrive {
    /// After `skip` more I/O commands, takes one and does not answer. Only an audit carries it out.
    pub fn hang_command(&self, skip: u64, cure: Cure) {
        let mut state = self.state();
        let number = state.counters.commands + skip;
        state.troubles.planned_hangs.push((number, cure));
    }

    /// Lets no further command hang, and returns how many do.
    pub fn cancel_hangs(&self) -> usize {
        let troubles = &mut self.state().troubles;
        troubles.planned_hangs.clear();
        troubles.hanging.len()
    }

    /// Whether it is enabled, and has no fault.
    pub fn is_running(&self) -> bool {
        self.state().is_running()
    }

    /// A surprise removal, which loses the volatile cache.
    pub fn pull(&self) {
        let mut state = self.state();
        state.cut_power();
        (state.fault, state.troubles.is_plugged_in_again) = (Some(Fault::Removed), false);
    }

    /// The kernel asks for the drive, as before an orderly removal. Pull it once [`Self::is_stopped`].
    pub fn ask_back(&self) {
        self.state().troubles.is_wanted_back = true;
    }

    /// Puts a drive that was removed back. The driver's old handle stays dead.
    pub fn plug_in(&self) {
        let mut state = self.state();
        state.troubles.is_plugged_in_again = state.fault == Some(Fault::Removed);
    }

    /// Pulls the drive, and puts a blank one in its slot.
    pub fn swap_for(&self, config: SimConfig) {
        self.pull();
        let state = &mut *self.state();
        assert_eq!(config.queue_pairs, state.config.queue_pairs);
        (state.media, state.config) = (Media::new(&config), config);
        state.troubles.is_plugged_in_again = true;
    }

    /// A new handle on what is in the slot. The driver must have let go of the last.
    pub fn reopen(self: &Arc<Self>) -> Option<Arc<dyn Device>> {
        let mut state = self.state();
        if std::mem::take(&mut state.troubles.is_plugged_in_again) {
            state.cut_power();
            state.troubles.is_wanted_back = false;
        }
        if state.fault == Some(Fault::Removed) || state.troubles.is_wanted_back {
            return None;
        }
        Some(self.clone())
    }
}

impl State {
    /// Whether this I/O command is one that hangs.
    pub fn hangs(&mut self, queue: u16, command: &Command) -> bool {
        let number = self.counters.commands;
        let Some(&(_, cure)) = self.troubles.planned_hangs.iter().find(|planned| planned.0 == number) else {
            return false;
        };
        self.counters.commands += 1;
        self.troubles.hanging.push((queue, command.id.get(), cure));
        self.audit_hang(queue, command);
        true
    }

    /// Bit 0 of the result says that the command was not aborted.
    pub fn abort(&mut self, command: &Command) -> u32 {
        let (queue, id) = (command.cdw10.get() as u16, (command.cdw10.get() >> 16) as u16);
        self.counters.aborts += 1;
        let hanging = &self.troubles.hanging;
        let Some(position) = hanging.iter().position(|&own| own == (queue, id, Cure::Abort)) else {
            return 1;
        };
        self.audit_last_moment();
        self.troubles.hanging.remove(position);
        self.complete(queue, id, Err(Failure { status: Status::ABORT_REQUESTED.dnr(), rule: None }));
        0
    }
}
