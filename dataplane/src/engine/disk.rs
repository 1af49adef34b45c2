//! A core's backends, by their namespaces' handles. They come, grow and go while it runs.

use std::collections::VecDeque;

use shunt_netstack::{Buf, Nanos};
use shunt_nvme_spec::Status;

use super::barrier::Claimants;
use super::{Engine, News, Reading};
use crate::backend::volumes::VolumeId;
use crate::backend::{Abilities, Backend, BackendSeed, Finished, Request, Shape, Size, Started, Turn};

/// One core's share of a namespace.
pub(crate) struct DiskSeed {
    pub handle: usize,
    /// Its subsystem's number. A drive with volumes is in none.
    pub subsystem: Option<usize>,
    pub backing: Backing,
}

pub(crate) enum Backing {
    Own(BackendSeed),
    /// With the handle of its drive, which has come before.
    Volume(usize, VolumeId),
}

pub(super) struct Disk {
    pub backend: Box<dyn Backend>,
    /// A volume's jobs wait and run at its drive, which has this handle.
    pub volume: Option<(usize, VolumeId)>,
    /// None while the handle is free, and for such a drive.
    pub subsystem: Option<usize>,
    pub shape: Shape,
    pub in_flight: usize,
    /// Jobs that the backend had no room for.
    pub waiting: VecDeque<u32>,
    pub claimants: Claimants,
    pub active: bool,
}

impl Disk {
    fn new(backend: Box<dyn Backend>, subsystem: Option<usize>) -> Self {
        let (shape, waiting) = (backend.shape(), VecDeque::new());
        Self {
            backend,
            volume: None,
            subsystem,
            shape,
            in_flight: 0,
            waiting,
            claimants: Claimants::new(),
            active: false,
        }
    }

    fn vacant() -> Self {
        Self::new(Box::new(Vacant), None)
    }

    /// `volume` is that of the job's own disk, which may be one that this runs.
    #[inline(always)]
    pub fn start(
        &mut self,
        volume: Option<(usize, VolumeId)>,
        now: Nanos,
        job: u32,
        request: Request,
        data: &mut Vec<Buf>,
    ) -> Started {
        match volume {
            Some((_, id)) => self.backend.start_in(id, now, job.into(), request, data),
            None => self.backend.start(now, job.into(), request, data),
        }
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
    pub fn add_disk(&mut self, DiskSeed { handle, subsystem, backing }: DiskSeed) {
        match backing {
            Backing::Own(backend) => self.put(handle, Disk::new(backend(), subsystem)),
            Backing::Volume(drive, id) => {
                self.disks[drive].backend.follow_volumes();
                self.put(
                    handle,
                    Disk {
                        volume: Some((drive, id)),
                        subsystem,
                        shape: self.disks[drive].shape,
                        ..Disk::vacant()
                    },
                );
            }
        }
    }

    #[cfg(test)]
    pub fn add(&mut self, handle: usize, subsystem: usize, backend: Box<dyn Backend>) {
        self.put(handle, Disk::new(backend, Some(subsystem)));
    }

    /// Whose backend runs a namespace's jobs.
    #[inline]
    pub(super) fn runner(&self, namespace: usize) -> usize {
        self.disks[namespace].volume.map_or(namespace, |(drive, _)| drive)
    }

    pub(super) fn abilities(&self, namespace: usize) -> Abilities {
        self.disks[self.runner(namespace)].backend.abilities()
    }

    /// The namespaces that the backend with this handle runs.
    pub fn namespaces_on(&self, handle: usize) -> impl Iterator<Item = usize> {
        (0..self.disks.len()).filter(move |&namespace| self.runner(namespace) == handle)
    }

    fn put(&mut self, handle: usize, disk: Disk) {
        self.disks.resize_with(self.disks.len().max(handle + 1), Disk::vacant);
        assert!(self.disks[handle].subsystem.is_none(), "the handle is free");
        self.disks[handle] = disk;
        self.active.reserve(self.disks.len());
        self.meter.make_room(self.disks.len());
    }

    pub fn resize(&mut self, handle: usize, size: &Size) {
        match self.disks[handle].volume {
            Some((drive, _)) => self.disks[drive].backend.follow_volumes(),
            None => self.disks[handle].backend.resize(size),
        }
    }

    #[cfg(feature = "sim")]
    pub fn handles(&self) -> std::ops::Range<usize> {
        0..self.disks.len()
    }

    pub fn take_turn(&mut self, handle: usize, turn: Turn) {
        let (disk, mut finished) = (&mut self.disks[handle], Vec::new());
        disk.backend.take_turn(turn, &mut finished);
        disk.in_flight -= finished.len();
        let shape = disk.backend.shape();
        Vec::from_iter(self.namespaces_on(handle))
            .into_iter()
            .for_each(|namespace| self.disks[namespace].shape = shape);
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
            let is_used = self.disks[handle].active
                || self.disks.iter().any(|disk| disk.volume.is_some_and(|(drive, _)| drive == handle))
                || self.jobs.iter().any(|job| job.work.is_some_and(|work| work.namespace == handle))
                || self.errands.iter().any(|errand| errand.plan.is_some_and(|plan| plan.namespace == handle));
            if !is_used {
                let disk = std::mem::replace(&mut self.disks[handle], Disk::vacant());
                self.meter.retire(handle, disk.backend.copied_bytes());
                self.news.push_back(News::Removed { handle });
            }
            is_used
        });
    }

    pub fn read(&mut self, reading: &mut Reading) {
        self.meter.read(reading);
        for (counts, disk) in reading.namespaces.iter_mut().zip(&self.disks) {
            counts.payload_bytes = counts.read_bytes + counts.written_bytes;
            counts.copied_bytes = disk.backend.copied_bytes();
        }
    }
}
