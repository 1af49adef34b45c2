//! Reads what a drive has of volumes before it serves, as another machine may have changed that.

use std::ops::ControlFlow;

use shunt_netstack::Nanos;
use shunt_nvme_pcie::{Controller, Namespace, QueuePair};

use super::bay::Absence;
use super::desk::{Desk, Job};
use crate::backend::volumes::{Content, Glance, Reader, Survey};

/// A drive that is up, with the namespace that is wanted of it.
pub(super) struct Running {
    /// One for each core.
    pub pairs: Vec<QueuePair>,
    /// Of a drive for volumes.
    pub desk: Option<Desk>,
    pub namespace: Namespace,
    pub controller: Controller,
}

impl Running {
    pub fn new(mut controller: Controller, namespace: Namespace, for_volumes: bool) -> Result<Self, String> {
        let mut drive = Self { pairs: controller.take_queues(), desk: None, namespace, controller };
        drive.desk = for_volumes.then(|| drive.desk_on_last_pair()).transpose()?;
        Ok(drive)
    }

    fn desk_on_last_pair(&mut self) -> Result<Desk, String> {
        Desk::new(&self.controller, self.namespace, self.pairs.pop().expect("it has a queue pair"))
    }
}

enum Reading {
    Table(Survey),
    /// Of a drive that is to be served whole, through a core's queue pair.
    Headers(Glance),
}

/// The table of a drive for volumes, or None for one that may be served whole.
pub(super) type Verdict = Result<Option<Content>, Absence>;

pub(super) struct Inspection {
    reading: Reading,
    desk: Desk,
    drive: Running,
}

impl Inspection {
    pub fn new(mut drive: Running) -> Result<Box<Self>, String> {
        let (reading, desk) = match drive.desk.take() {
            Some(desk) => (Reading::Table(Survey::new(desk.geometry.clone())), desk),
            None => {
                let desk = drive.desk_on_last_pair()?;
                (Reading::Headers(Glance::new(desk.geometry.clone())), desk)
            }
        };
        Ok(Box::new(Self { reading, desk, drive }))
    }

    /// Goes as far as it can without waiting. `passed` is the time since the last call.
    pub fn step(mut self: Box<Self>, mut passed: Nanos) -> ControlFlow<(Running, Verdict), Box<Self>> {
        let reader: &mut dyn Reader = match &mut self.reading {
            Reading::Table(survey) => survey,
            Reading::Headers(glance) => glance,
        };
        while let Some((offset, len)) = reader.next_read() {
            let begun =
                if self.desk.pair.is_idle() { self.desk.begin(Job::Read { offset, len }) } else { Ok(()) };
            match begun.and_then(|()| self.desk.poll(std::mem::take(&mut passed)).transpose()).transpose() {
                Some(Err(error)) if self.desk.is_stuck() => return self.give_up(error),
                Some(read) => reader.take(read),
                None => match self.drive.controller.check() {
                    Ok(()) => return ControlFlow::Continue(self),
                    Err(error) => return self.give_up(error.to_string()),
                },
            }
        }
        ControlFlow::Break(self.conclude())
    }

    fn give_up<T>(self, reason: String) -> ControlFlow<(Running, Verdict), T> {
        ControlFlow::Break((self.drive, Err(Absence::Broken(reason))))
    }

    fn conclude(self) -> (Running, Verdict) {
        let Self { reading, desk, mut drive } = self;
        let verdict = match reading {
            Reading::Table(survey) => {
                drive.desk = Some(desk);
                match survey.verdict() {
                    content @ Content::Volumes(_) => Ok(Some(content)),
                    other => Err(Absence::Broken(other.complaint())),
                }
            }
            Reading::Headers(glance) => {
                drive.pairs.push(desk.pair);
                match glance.has_volumes() {
                    Ok(false) => Ok(None),
                    Ok(true) => Err(Absence::Stranger("it now has volumes".into())),
                    Err(error) => Err(Absence::Broken(error)),
                }
            }
        };
        (drive, verdict)
    }

    pub fn into_controller(self) -> Controller {
        self.drive.controller
    }
}
