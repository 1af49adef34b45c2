//! A core's backends, by their namespaces' handles. They come, grow and go while it runs.

use std::collections::VecDeque;

use shunt_netstack::{Buf, Nanos};
use shunt_nvme_spec::Status;

use super::barrier::Claimants;
use super::{Engine, News, Reading};
use crate::backend::{Backend, BackendSeed, Finished, Request, Shape, Size, Started, Turn};

/// One core's share of a namespace.
pub(crate) struct VolumeSeed {
    pub handle: usize,
    /// Its subsystem's number.
    pub subsystem: usize,
    pub backend: BackendSeed,
}

pub(super) struct Volume {
    pub backend: Box<dyn Backend>,
    /// None while the handle is free.
    pub subsystem: Option<usize>,
    pub shape: Shape,
    pub in_flight: usize,
    /// Jobs that the backend had no room for.
    pub waiting: VecDeque<u32>,
    pub claimants: Claimants,
    pub active: bool,
}

impl Volume {
    fn new(backend: Box<dyn Backend>, subsystem: Option<usize>) -> Self {
        let (shape, waiting) = (backend.shape(), VecDeque::new());
        Self { backend, subsystem, shape, in_flight: 0, waiting, claimants: Claimants::new(), active: false }
    }

    fn vacant() -> Self {
        Self::new(Box::new(Vacant), None)
    }
}

/// Stands at a free handle, so that no command has to ask whether there is a backend.
struct Vacant;

impl Backend for Vacant {
    fn shape(&self) -> Shape {
        Shape::Pages
    }

    fn start(&mut self, _: Nanos, _: u64, _: Request, _: &mut Vec<Buf>) -> Started {
        Started::Done(Status::INVALID_NAMESPACE.dnr())
    }

    fn submit(&mut self) {}

    fn poll(&mut self, _: Nanos, _: &mut Vec<Finished>) {}

    fn copied_bytes(&self) -> u64 {
        0
    }
}

impl Engine {
    pub fn add(&mut self, handle: usize, subsystem: usize, backend: Box<dyn Backend>) {
        self.volumes.resize_with(self.volumes.len().max(handle + 1), Volume::vacant);
        assert!(self.volumes[handle].subsystem.is_none(), "the handle is free");
        self.volumes[handle] = Volume::new(backend, Some(subsystem));
        self.active.reserve(self.volumes.len());
        self.meter.make_room(self.volumes.len());
    }

    pub fn resize(&mut self, handle: usize, size: &Size) {
        self.volumes[handle].backend.resize(size);
    }

    #[cfg(feature = "sim")]
    pub fn handles(&self) -> std::ops::Range<usize> {
        0..self.volumes.len()
    }

    pub fn take_turn(&mut self, handle: usize, turn: Turn) {
        let (volume, mut finished) = (&mut self.volumes[handle], Vec::new());
        volume.backend.take_turn(turn, &mut finished);
        volume.shape = volume.backend.shape();
        volume.in_flight -= finished.len();
        for Finished { token, status, data } in finished {
            self.end(token as u32, status, data);
        }
    }

    /// Drops a backend once its jobs have ended. No view may still show it.
    pub fn remove(&mut self, handle: usize) {
        self.leaving.push(handle);
    }

    pub(super) fn drop_unused_backends(&mut self) {
        self.leaving.retain(|&handle| {
            let is_used = self.volumes[handle].active
                || self.jobs.iter().any(|job| job.work.is_some_and(|work| work.namespace == handle))
                || self.errands.iter().any(|errand| errand.plan.is_some_and(|plan| plan.namespace == handle));
            if !is_used {
                let volume = std::mem::replace(&mut self.volumes[handle], Volume::vacant());
                self.meter.retire(handle, volume.backend.copied_bytes());
                self.news.push_back(News::Removed { handle });
            }
            is_used
        });
    }

    pub fn read(&mut self, reading: &mut Reading) {
        self.meter.read(reading);
        for (counts, volume) in reading.namespaces.iter_mut().zip(&self.volumes) {
            counts.payload_bytes = counts.read_bytes + counts.written_bytes;
            counts.copied_bytes = volume.backend.copied_bytes();
        }
    }
}
