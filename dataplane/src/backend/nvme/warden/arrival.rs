//! The way back to serving: finding the drive, bringing it up, and seeing that it is still the same.

use std::ops::ControlFlow;
use std::task::Poll;

use shunt_netstack::{Nanos, SECOND};
use shunt_nvme_pcie::{BringUp, Controller};

use super::{LOOK_AGAIN, Stage, Warden};
use crate::backend::nvme::Absence;
use crate::backend::nvme::inspection::{Inspection, Running};

/// For a drive that is there, as each look resets it.
const TRY_AGAIN: Nanos = 5 * SECOND;

impl Warden {
    pub(super) fn look(&mut self, since: Nanos, now: Nanos) -> Stage {
        let Poll::Ready(found) = self.bay.look_for(&self.known.label.serial) else {
            return Stage::Away(since);
        };
        self.free_frames();
        match found {
            Ok(device) => {
                (self.device, self.has_been_away) = (Some(device), true);
                self.start(now)
            }
            Err(absence) => {
                let pause = if matches!(absence, Absence::Broken(_)) { TRY_AGAIN } else { LOOK_AGAIN };
                self.bulletin.note_absence(absence);
                Stage::Away(now + pause)
            }
        }
    }

    pub(super) fn start(&mut self, now: Nanos) -> Stage {
        match BringUp::new(self.device.clone().expect("it is open"), self.queues) {
            Ok(bring_up) => Stage::Starting(bring_up),
            Err(error) => self.give_back(Absence::Broken(error.to_string()), now),
        }
    }

    pub(super) fn bring_up(&mut self, bring_up: BringUp, now: Nanos) -> Stage {
        let next = match bring_up.step(now) {
            Ok(ControlFlow::Continue(bring_up)) => Ok(Stage::Starting(bring_up)),
            Ok(ControlFlow::Break(controller)) => self.admit(controller, now),
            Err(error) => Err(Absence::Broken(error.to_string())),
        };
        next.unwrap_or_else(|absence| self.give_back(absence, now))
    }

    fn admit(&mut self, controller: Controller, now: Nanos) -> Result<Stage, Absence> {
        let (namespace, for_volumes) = (self.known.recognise(&controller)?, self.ledger.is_some());
        let drive = Running::new(controller, namespace, for_volumes).map_err(Absence::Broken)?;
        // Nobody else can have put volumes on a drive that was only reset.
        if !for_volumes && !self.has_been_away {
            return Ok(self.serve_again(drive));
        }
        Ok(self.inspect(Inspection::new(drive).map_err(Absence::Broken)?, 0, now))
    }

    pub(super) fn inspect(&mut self, inspection: Box<Inspection>, passed: Nanos, now: Nanos) -> Stage {
        match inspection.step(passed) {
            ControlFlow::Continue(inspection) => Stage::Inspecting(inspection),
            ControlFlow::Break((drive, Ok(table))) => {
                if let Some((ledger, table)) = self.ledger.as_mut().zip(table) {
                    ledger.note(table);
                }
                self.serve_again(drive)
            }
            ControlFlow::Break((drive, Err(absence))) => {
                drop(drive);
                self.give_back(absence, now)
            }
        }
    }

    fn serve_again(&mut self, drive: Running) -> Stage {
        let (stage, leases) = self.lend(drive);
        self.bulletin.note_return(leases);
        stage
    }

    fn give_back(&mut self, absence: Absence, now: Nanos) -> Stage {
        let pause = match &absence {
            Absence::Stranger(difference) => {
                self.bay.shun(difference);
                LOOK_AGAIN
            }
            _ => TRY_AGAIN,
        };
        self.bulletin.note_absence(absence);
        self.release(now + pause)
    }
}
