//! What a simulation learns from the drive: each change to its blocks, and memory that changed under it.

use std::collections::BTreeMap;

use shunt_nvme_spec::nvm::{CopyRange, DsmRange};
use shunt_nvme_spec::opcode::nvm as opcode;
use shunt_nvme_spec::{Command, Status};

use super::controller::State;
use super::{Failure, Fault, SimDrive, pointer};

/// Blocks that a command has just changed.
pub struct Landing {
    pub lba: u64,
    pub data: Vec<u8>,
}

/// I/O commands that fail at random.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub status: Status,
    /// Between 0 and 1.
    pub share: f64,
    /// They do their work first.
    pub late: bool,
}

#[derive(Default)]
pub(super) struct Audit {
    landings: Vec<Landing>,
    /// By queue and command id: a command's data as it was when the doorbell rang.
    lent: BTreeMap<(u16, u16), Vec<u8>>,
    /// By the same: those that have hung.
    hung: BTreeMap<(u16, u16), Command>,
}

impl SimDrive {
    /// From now on it keeps [`Landing`]s, and takes it as a violation if a command's memory changes while it
    /// has the command. One that hangs does its work at the last moment. This allocates for every command.
    pub fn start_audit(&self) {
        self.state().audit = Some(Audit::default());
    }

    /// Oldest first.
    pub fn take_landings(&self) -> Vec<Landing> {
        self.state().audit.as_mut().map(|audit| std::mem::take(&mut audit.landings)).unwrap_or_default()
    }

    pub fn set_errors(&self, errors: Option<Errors>) {
        self.state().errors = errors;
    }

    /// Saves a random `share` of the cache, and returns how many blocks are then only there.
    pub fn write_back(&self, share: f64) -> u64 {
        let state = &mut *self.state();
        state.media.commit_some(|| state.rng.f64() < share)
    }

    /// What the kernel does when the driver's process has gone: it resets the drive, which keeps its cache,
    /// and unmaps all memory. Nothing that used the drive may do so again.
    pub fn detach(&self) {
        let state = &mut *self.state();
        let removal = state.fault.filter(|&fault| fault == Fault::Removed);
        state.reset_function();
        state.fault = removal;
        state.iommu = Default::default();
    }
}

impl State {
    fn data_of(&self, command: &Command) -> Option<Vec<u8>> {
        let len = match command.opcode {
            opcode::READ | opcode::WRITE | opcode::COMPARE => {
                command.blocks() as usize * self.config.block_size as usize
            }
            opcode::COPY => command.copy_ranges() * size_of::<CopyRange>(),
            opcode::DATASET_MANAGEMENT => command.dsm_ranges() * size_of::<DsmRange>(),
            _ => return None,
        };
        let mut data = vec![0; len];
        let walked =
            pointer::walk(&self.iommu, self.config.addressing, command, data.len(), |iova, at, len| {
                self.iommu.read(iova, &mut data[at..][..len])
            });
        walked.ok().map(|()| data)
    }

    /// The doorbell has rung for the command at `iova`.
    pub fn audit_submission(&mut self, queue: u16, iova: u64) {
        let Ok(command) = self.iommu.load::<Command>(iova) else { return };
        if let (Some(data), Some(audit)) = (self.data_of(&command), &mut self.audit) {
            audit.lent.insert((queue, command.id.get()), data);
        }
    }

    /// The command is about to run.
    pub fn audit_start(&mut self, queue: u16, command: &Command) {
        let lent = self.audit.as_mut().and_then(|audit| audit.lent.remove(&(queue, command.id.get())));
        if let Some((before, now)) = lent.and_then(|before| Some((before, self.data_of(command)?))) {
            self.expect(before == now, "a command's memory was used again while the drive held it");
        }
    }

    pub fn audit_hang(&mut self, queue: u16, command: &Command) {
        if let Some(audit) = &mut self.audit {
            audit.hung.insert((queue, command.id.get()), *command);
        }
    }

    /// The driver is about to end hanging commands. Until it has, they may do their work, so they do it now.
    pub fn audit_last_moment(&mut self) {
        let Some(audit) = &mut self.audit else { return };
        for ((queue, id), command) in std::mem::take(&mut audit.hung) {
            if self.troubles.hanging.iter().any(|it| (it.0, it.1) == (queue, id)) {
                self.audit_start(queue, &command);
                if let Err(Failure { rule: Some(rule), .. }) = self.carry_out(&command) {
                    self.expect(false, rule);
                }
            }
        }
    }

    /// These blocks have been changed.
    pub fn audit_landing(&mut self, lba: u64, blocks: u32) {
        if let Some(audit) = &mut self.audit {
            audit.landings.push(Landing { lba, data: self.media.blocks(lba, blocks).to_vec() });
        }
    }
}
