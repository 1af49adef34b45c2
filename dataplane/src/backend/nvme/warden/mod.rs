//! Keeps a drive serving: aborts what is late, resets the drive, lets it go, and takes it back.
//!
//! It runs on the control thread, and no step waits. The way down is here, and the way back in [`arrival`].

mod arrival;
mod bulletin;
mod watch;

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use shunt_netstack::{MILLISECOND, Nanos, SECOND};
use shunt_nvme_pcie::{BringUp, Controller, Device, Error, Halt, Queues, Shutdown};

use self::bulletin::Bulletin;
use self::watch::Watch;
use super::Wanted;
use super::bay::{Absence, Bay};
use super::cache::Cache;
use super::desk::Desk;
use super::inspection::{Inspection, Running};
use super::known::KnownDrive;
use super::lease::{self, Lease, RESET_AFTER};
use crate::backend::volumes::Ledger;
use crate::backend::{Finding, Turn};

/// How often a working drive's status is read.
const WHILE_SERVING: Nanos = 250 * MILLISECOND;
const WHILE_WAITING: Nanos = 5 * MILLISECOND;
const LOOK_AGAIN: Nanos = 500 * MILLISECOND;
/// For a drive that is coming up when it is to be shut down.
const LAST_CHANCE: Nanos = 2 * SECOND;

/// What is done with a drive once its DMA has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy {
    /// It only hangs, and a reset keeps its cache.
    Reset,
    /// It has failed or lost power, and its cache is not to be trusted.
    Restart,
    /// It is gone, or the kernel wants it.
    Release,
}

enum Stage {
    Serving(Controller),
    /// The cores have yet to give their queues back.
    Recalling(Controller, Remedy),
    /// It saves its cache before it goes to the kernel.
    Leaving(Shutdown),
    /// The controller is only kept, as dropping it cuts its DMA off at once.
    Halting(Option<Controller>, Halt, Remedy),
    /// Closed, and next looked for at that time.
    Away(Nanos),
    Starting(BringUp),
    Inspecting(Box<Inspection>),
}

pub(super) struct Warden {
    stage: Stage,
    /// None while it is away. The bay gets the last reference, since closing blocks.
    device: Option<Arc<dyn Device>>,
    bay: Box<dyn Bay>,
    watch: Watch,
    bulletin: Bulletin,
    /// The cores keep the frames of the commands that the drive had.
    holds_frames: bool,
    /// Since it last served.
    has_been_away: bool,
    last_step: Nanos,
    queues: Queues,
    pub known: KnownDrive,
    pub cache: Arc<Cache>,
    /// These are for a drive with volumes. It has a desk while it serves.
    pub ledger: Option<Ledger>,
    desk: Option<Desk>,
    /// How often it has begun to serve.
    pub stint: u64,
    pub has_failed_a_job: bool,
    pub doubts_table: bool,
}

impl Warden {
    /// With a lease for each core.
    pub fn serving(
        drive: Running,
        known: KnownDrive,
        wanted: &Wanted,
        bay: Box<dyn Bay>,
    ) -> (Self, Vec<Lease>) {
        let mut warden = Self::new(known, wanted, bay);
        let (stage, leases) = warden.lend(drive);
        (Self { stage, ..warden }, leases)
    }

    pub fn awaiting(absence: Absence, known: KnownDrive, wanted: &Wanted, bay: Box<dyn Bay>) -> Self {
        let mut warden = Self::new(known, wanted, bay);
        warden.bulletin.note_absence(absence);
        warden
    }

    fn new(known: KnownDrive, wanted: &Wanted, bay: Box<dyn Bay>) -> Self {
        Self {
            stage: Stage::Away(0),
            device: None,
            bay,
            watch: Watch::default(),
            bulletin: Bulletin::new(known.label.serial.clone(), wanted.cores()),
            holds_frames: false,
            has_been_away: false,
            last_step: 0,
            queues: wanted.queues,
            known,
            cache: Arc::new(Cache::new()),
            ledger: wanted.for_volumes.then(Ledger::default),
            desk: None,
            stint: 0,
            has_failed_a_job: false,
            doubts_table: false,
        }
    }

    fn lend(&mut self, Running { pairs, desk, namespace, controller }: Running) -> (Stage, Vec<Lease>) {
        let (leases, loans) = lease::lend(&controller, namespace, pairs);
        (self.watch, self.desk, self.stint) = (Watch::over(loans), desk, self.stint + 1);
        (self.has_been_away, self.has_failed_a_job, self.doubts_table) = (false, false, false);
        self.device = Some(Arc::clone(controller.device()));
        (Stage::Serving(controller), leases)
    }

    pub fn desk(&mut self) -> Result<&mut Desk, String> {
        self.desk.as_mut().ok_or_else(|| format!("it is not serving: {}", self.bulletin.reason()))
    }

    /// For a question on the admin queue. It is pending while an abort has that.
    pub fn controller(&mut self) -> Poll<Result<&mut Controller, String>> {
        match &mut self.stage {
            Stage::Serving(_) if self.watch.is_aborting() => Poll::Pending,
            Stage::Serving(controller) => Poll::Ready(Ok(controller)),
            _ => Poll::Ready(Err(self.bulletin.reason().into())),
        }
    }

    /// Returns when it is next due.
    pub fn step(&mut self, now: Nanos, grace: Nanos, findings: &mut Vec<Finding>) -> Nanos {
        self.last_step = now;
        let stage = mem::replace(&mut self.stage, Stage::Away(now));
        self.stage = self.advance(stage, now);
        let is_serving = matches!(self.stage, Stage::Serving(_));
        let end_of_grace = if is_serving { Nanos::MAX } else { self.bulletin.keep_time(now, grace) };
        self.bulletin.publish(is_serving, self.cache.has_lost_writes(), findings);
        let due = match self.stage {
            Stage::Serving(_) if !self.watch.is_aborting() => now + WHILE_SERVING,
            Stage::Away(at) if at > now => at,
            _ => now + WHILE_WAITING,
        };
        due.min(end_of_grace)
    }

    fn advance(&mut self, stage: Stage, now: Nanos) -> Stage {
        match stage {
            Stage::Serving(mut controller) => match self.examine(&mut controller, now) {
                None => Stage::Serving(controller),
                Some((remedy, reason)) => {
                    (self.desk, self.holds_frames) = (None, true);
                    self.bulletin.explain(reason);
                    self.bulletin.tell_cores(|| Turn::Recall);
                    Stage::Recalling(controller, remedy)
                }
            },
            Stage::Recalling(..) if !self.watch.has_every_pair_back() => stage,
            Stage::Recalling(controller, Remedy::Release) if controller.check().is_ok() => {
                Stage::Leaving(Shutdown::new(controller))
            }
            Stage::Recalling(controller, remedy) => {
                // It may have failed since it was found to hang.
                let has_failed = remedy == Remedy::Reset && controller.check().is_err();
                self.halt(Some(controller), if has_failed { Remedy::Restart } else { remedy }, now)
            }
            Stage::Leaving(shutdown) => match shutdown.step(now) {
                Ok(ControlFlow::Continue(shutdown)) => Stage::Leaving(shutdown),
                Ok(ControlFlow::Break(())) => {
                    self.cache.note_shutdown();
                    self.halt(None, Remedy::Release, now)
                }
                Err(_) => self.halt(None, Remedy::Release, now),
            },
            Stage::Halting(controller, halt, remedy) => match halt.step(now) {
                Ok(false) => {
                    if halt.is_fatal(now) {
                        self.cache.distrust();
                    }
                    Stage::Halting(controller, halt, remedy)
                }
                stopped => {
                    drop((controller, halt));
                    self.after_halt(stopped.map(drop), remedy, now)
                }
            },
            Stage::Away(at) if now < at => stage,
            Stage::Away(at) => self.look(at, now),
            Stage::Starting(bring_up) => self.bring_up(bring_up, now),
            Stage::Inspecting(inspection) => self.inspect(inspection, WHILE_WAITING, now),
        }
    }

    /// What is wrong with a drive that was serving.
    fn examine(&mut self, controller: &mut Controller, now: Nanos) -> Option<(Remedy, String)> {
        match controller.check() {
            Err(Error::Removed) => Some((Remedy::Release, Error::Removed.to_string())),
            _ if controller.device().is_wanted_back() => {
                Some((Remedy::Release, "the kernel has asked for it".into()))
            }
            Err(Error::Fatal) => Some((Remedy::Restart, "it reports a fatal status".into())),
            Err(error) => Some((Remedy::Restart, error.to_string())),
            Ok(()) if self.doubts_table || self.desk.as_ref().is_some_and(Desk::is_stuck) => {
                Some((Remedy::Reset, "its table of volumes cannot be reached".into()))
            }
            Ok(()) => {
                let is_stuck = self.watch.step(controller, now, &mut self.bulletin);
                is_stuck.then(|| (Remedy::Reset, format!("a command has waited {} s", RESET_AFTER / SECOND)))
            }
        }
    }

    fn halt(&mut self, controller: Option<Controller>, remedy: Remedy, now: Nanos) -> Stage {
        if remedy != Remedy::Reset {
            self.cache.distrust();
        }
        let device = self.device.clone().expect("it was serving");
        Stage::Halting(controller, Halt::new(device, now), remedy)
    }

    fn after_halt(&mut self, stopped: Result<(), Error>, remedy: Remedy, now: Nanos) -> Stage {
        if let Err(error) = stopped {
            self.bulletin.explain(error.to_string());
            return self.release(now);
        }
        self.free_frames();
        if remedy == Remedy::Release {
            return self.release(now + LOOK_AGAIN);
        }
        self.bulletin.note_reset();
        self.start(now)
    }

    /// Closing resets the whole PCI function, and what becomes of the drive after that is not seen.
    fn release(&mut self, next_look: Nanos) -> Stage {
        self.cache.distrust();
        self.bay.close(self.device.take().expect("it is open"));
        Stage::Away(next_look)
    }

    fn free_frames(&mut self) {
        if mem::take(&mut self.holds_frames) {
            self.bulletin.tell_cores(|| Turn::Stopped);
        }
    }

    /// Blocks. The cores must have stopped.
    pub fn shut_down(self) -> Result<(), String> {
        drop(self.desk);
        let controller = match self.stage {
            Stage::Serving(controller) => Some(controller),
            Stage::Inspecting(inspection) => Some(inspection.into_controller()),
            Stage::Starting(bring_up) => finish(bring_up, self.last_step),
            _ => None,
        };
        match controller {
            Some(controller) => {
                controller.shut_down().map(|()| self.cache.note_shutdown()).map_err(|error| error.to_string())
            }
            None if self.cache.is_dirty() => Err("it is not serving, so its cache could not be saved".into()),
            None => Ok(()),
        }
    }
}

/// A drive must not be disabled while it is becoming ready, and only one that is up saves its cache.
fn finish(mut bring_up: BringUp, since: Nanos) -> Option<Controller> {
    for now in (since..since + LAST_CHANCE).step_by(MILLISECOND as usize) {
        match bring_up.step(now).ok()? {
            ControlFlow::Break(controller) => return Some(controller),
            ControlFlow::Continue(waiting) => bring_up = waiting,
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    None
}
