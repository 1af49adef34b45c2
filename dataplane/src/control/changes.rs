//! The quick half of a change: identities, the control plane's new configuration, and the cores' backends.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use shunt_netstack::Nanos;
use uuid::Uuid;

use super::{Control, Phase, PortEntry};
use crate::backend::volumes::{Published, VolumeId};
use crate::backend::{BackendSeed, Size, Upkeep};
use crate::catalog::{Offer, Placed};
use crate::config::Config;
use crate::engine::{Backing, DiskSeed};
use crate::lane::{DoorChange, LaneSeed};
use crate::messages::Order;
use crate::{Error, Place};

pub(crate) struct Change {
    pub config: Config,
    pub handover: Handover,
    /// None leaves the ports as they are.
    pub ports: Option<PortHandover>,
    /// Gets what is now served, or why nothing has changed.
    pub verdict: mpsc::Sender<Result<Offer, Error>>,
    /// Hears when no command from before is left, and no core has a backend that was removed.
    pub settled: mpsc::Sender<()>,
}

/// The devices behind a configuration. The numbers are handles.
#[derive(Default)]
pub(crate) struct Handover {
    pub layout: Vec<Placed>,
    pub added: Vec<Added>,
    pub grown: Vec<(usize, Size)>,
    /// A drive comes after its volumes, and has the nil uuid.
    pub removed: Vec<(usize, Uuid)>,
}

#[derive(Default)]
pub(crate) struct PortHandover {
    /// In the configuration's order.
    pub entries: Vec<PortEntry>,
    /// Each new lane's seed for each core.
    pub lanes: Vec<Vec<LaneSeed>>,
    pub doors: Vec<Arc<DoorChange>>,
}

pub(crate) struct Added {
    pub handle: usize,
    /// None for a drive with volumes.
    pub subsystem: Option<usize>,
    /// One for each core.
    pub backends: Vec<BackendSeed>,
    /// Or else it is a volume, on the drive with that handle.
    pub volume: Option<(usize, VolumeId)>,
    /// Of such a drive.
    pub published: Option<Published>,
    pub upkeep: Arc<dyn Upkeep>,
}

impl Change {
    fn refuse(self, error: Error) {
        // The devices and sockets are closed as soon as the verdict is out.
        drop((self.handover, self.ports));
        let _ = self.verdict.send(Err(error));
    }
}

impl Added {
    pub fn into_seeds(self) -> impl Iterator<Item = DiskSeed> {
        let Self { handle, subsystem, backends, volume, .. } = self;
        let shared = volume.into_iter().cycle().map(|(drive, id)| Backing::Volume(drive, id));
        backends.into_iter().map(Backing::Own).chain(shared).map(move |backing| DiskSeed {
            handle,
            subsystem,
            backing,
        })
    }
}

struct Settling {
    removed: BTreeMap<usize, Uuid>,
    /// Backends that the cores have yet to drop.
    backends_left: usize,
    settled: mpsc::Sender<()>,
}

/// By the control plane's token.
#[derive(Default)]
pub(super) struct Changes(BTreeMap<u64, Settling>);

impl Control {
    /// Identities are saved before any host can see them.
    pub fn change(&mut self, now: Nanos, mut change: Change) {
        if self.phase != Phase::Serving {
            return change.refuse(Error::stopping());
        }
        let ports = change
            .ports
            .take()
            .unwrap_or_else(|| PortHandover { entries: self.census.ports.clone(), ..Default::default() });
        self.with_state(
            now,
            move |state| {
                let before = state.checkpoint();
                let offer = Offer::new(&change.config, &change.handover.layout, &ports.entries, state);
                let save = |offer| state.save().map(|()| offer).map_err(|it| Error::at(Place::StateDir, it));
                (offer.and_then(save), before, change, ports)
            },
            |control, now, (offer, before, change, ports)| match offer
                .and_then(|offer| Ok((control.reconfigure(now, &offer)?, offer)))
            {
                Ok((token, offer)) => control.accept(now, token, offer, change, ports),
                Err(error) => control.with_state(
                    now,
                    |state| {
                        state.go_back_to(before);
                        state.save()
                    },
                    |control, now, saved| {
                        control.log_failure(now, saved);
                        Change { ports: Some(ports), ..change }.refuse(error);
                    },
                ),
            },
        );
    }

    fn accept(&mut self, now: Nanos, token: u64, offer: Offer, change: Change, ports: PortHandover) {
        let Change { config, handover: Handover { layout, added, grown, removed }, verdict, settled, .. } =
            change;
        // The new views are still in the control plane's outbox, so these reach each core first.
        for added in added {
            self.watch_health(now, &added);
            self.cores
                .iter()
                .zip(added.into_seeds())
                .for_each(|(core, seed)| core.send(Order::AddDisk(seed)));
        }
        for (handle, size) in grown {
            self.tell_all(|| Order::ResizeDisk { handle, size: size.clone() });
        }
        removed.iter().for_each(|&(handle, _)| self.checkups.remove(handle));
        for seeds in ports.lanes {
            self.cores.iter().zip(seeds).for_each(|(core, seed)| core.send(Order::AddLane(seed)));
        }
        for change in ports.doors {
            self.tell_all(|| Order::Doors(Arc::clone(&change)));
        }
        self.census.follow_ports(now, ports.entries);
        self.census.follow(now, &offer);
        self.set_limits(&config, &layout);
        self.follow_drives(&config, &offer.drives);
        let backends_left = removed.len() * self.cores.len();
        self.changes
            .0
            .insert(token, Settling { removed: removed.into_iter().collect(), backends_left, settled });
        let _ = verdict.send(Ok(offer));
    }

    fn reconfigure(&mut self, now: Nanos, offer: &Offer) -> Result<u64, Error> {
        if self.phase != Phase::Serving {
            return Err(Error::stopping());
        }
        self.timers.is_stale = true;
        self.target.reconfigure(offer.fabric.clone(), now).map_err(Error::general)
    }

    pub(super) fn reconfigured(&mut self, now: Nanos, token: u64) {
        for &handle in self.changes.0[&token].removed.keys() {
            self.tell_all(|| Order::RemoveDisk { handle });
        }
        self.settle_if_done(now, token);
    }

    pub(super) fn disk_removed(&mut self, now: Nanos, handle: usize) {
        let found = self.changes.0.iter_mut().find(|(_, change)| change.removed.contains_key(&handle));
        let (&token, change) = found.expect("a change has asked for it");
        change.backends_left -= 1;
        self.settle_if_done(now, token);
    }

    fn settle_if_done(&mut self, now: Nanos, token: u64) {
        if self.changes.0[&token].backends_left > 0 {
            return;
        }
        let Settling { removed, settled, .. } = self.changes.0.remove(&token).expect("it was just seen");
        for &handle in removed.keys() {
            self.wards.remove(handle);
            self.checkups.remove(handle);
        }
        self.with_state(
            now,
            |state| {
                // One that has been added again meanwhile keeps its fences.
                let gone = removed.into_values().filter(|&uuid| !uuid.is_nil() && !state.is_served(uuid));
                let forgotten: Vec<_> = gone.map(|uuid| (uuid, None)).collect();
                if forgotten.is_empty() { Ok(()) } else { state.save_reservations(forgotten) }
            },
            move |control, now, saved| {
                control.log_failure(now, saved);
                let _ = settled.send(());
            },
        );
    }
}
