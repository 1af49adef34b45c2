//! An orderly stop: delete the queues, have the drive save its cache, disable it.

use std::ops::ControlFlow;

use shunt_nvme_spec::Command;
use shunt_nvme_spec::registers::{Cc, Csts, offset};

use crate::admin::{self, Admin, Wait};
use crate::{Controller, Error, SECOND};

const DELETE_TIMEOUT: u64 = 5 * SECOND;
/// Bounds on the time that the drive asks for in RTD3E.
const MIN_SAVE_TIMEOUT: u64 = 10 * SECOND;
const MAX_SAVE_TIMEOUT: u64 = 60 * SECOND;

enum Stage {
    Start,
    Deleting(Wait),
    Saving(Wait),
    Disabling(Wait),
    Done,
}

/// A drive on its way down. Commands still in flight are aborted, so drain the queues first.
pub struct Shutdown {
    admin: Admin,
    stage: Stage,
    /// The next one last.
    deletions: Vec<Command>,
    save_timeout: u64,
    /// Nobody will read a register afterwards, so a drive that needs a rest is disabled and not waited for.
    pub(crate) is_last_use: bool,
}

impl Shutdown {
    pub fn new(controller: Controller) -> Self {
        let pair = |id| [admin::delete_completion_queue(id), admin::delete_submission_queue(id)];
        Self {
            stage: Stage::Start,
            deletions: (1..=controller.created_pairs).flat_map(pair).collect(),
            save_timeout: controller.info.shutdown_time.clamp(MIN_SAVE_TIMEOUT, MAX_SAVE_TIMEOUT),
            admin: controller.admin,
            is_last_use: false,
        }
    }

    /// Goes as far as it can without waiting. However it ends, the drive is disabled and does no more DMA.
    pub fn step(mut self, now: u64) -> Result<ControlFlow<(), Self>, Error> {
        while let Some(stage) = self.next_stage(now)? {
            self.stage = stage;
        }
        Ok(match self.stage {
            Stage::Done => ControlFlow::Break(()),
            _ => ControlFlow::Continue(self),
        })
    }

    fn next_stage(&mut self, now: u64) -> Result<Option<Stage>, Error> {
        match self.stage {
            Stage::Start => Ok(Some(self.delete_next(now))),
            Stage::Deleting(wait) => match self.admin.poll(wait, now) {
                Ok(reply) => Ok(reply.map(|_| self.delete_next(now))),
                // The cache matters more than the queues.
                Err(Error::Timeout { .. }) => Ok(Some(self.save(now))),
                Err(error) => Err(error),
            },
            Stage::Saving(wait) => {
                if self.admin.device().healthy_status()?.shst() != Csts::SHST_COMPLETE {
                    return wait.check(now).map(|()| None);
                }
                if self.is_last_use && self.admin.device().quirks().rest_after_disabling > 0 {
                    return Ok(Some(Stage::Done));
                }
                Ok(Some(Stage::Disabling(self.admin.reset(now))))
            }
            Stage::Disabling(wait) if now < wait.since => Ok(None),
            Stage::Disabling(wait) if self.admin.device().status()?.ready() => wait.check(now).map(|()| None),
            Stage::Disabling(_) => Ok(Some(Stage::Done)),
            Stage::Done => Ok(None),
        }
    }

    fn delete_next(&mut self, now: u64) -> Stage {
        let Some(command) = self.deletions.pop() else { return self.save(now) };
        self.admin.submit(command);
        Stage::Deleting(Wait { action: "delete a queue", since: now, limit: DELETE_TIMEOUT })
    }

    fn save(&mut self, now: u64) -> Stage {
        self.admin.device().write(offset::CC, self.admin.configuration().with_shn(Cc::SHN_NORMAL).0);
        Stage::Saving(Wait { action: "shut down", since: now, limit: self.save_timeout })
    }
}
