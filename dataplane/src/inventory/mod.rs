//! The devices that a target has open, and the slow half of a change: opening, growing and closing them.
//!
//! It runs on its caller's thread, so neither the cores nor admin commands wait for it.

mod draft;
mod rehearsal;
mod rules;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use shunt_fabric::target;

pub(crate) use self::draft::Draft;
use crate::backend::{Device, DeviceInfo, Upkeep};
use crate::config::{BackendConfig, Config, NamespaceConfig};
use crate::control::Change;
use crate::state::KnownDrives;
use crate::{Error, Place};

/// Opens a namespace's device, for reading only if so asked.
pub(crate) type Open<'a> = &'a mut dyn FnMut(&NamespaceConfig, bool) -> Result<Device, String>;

struct Held {
    backend: BackendConfig,
    info: DeviceInfo,
    is_writable: bool,
    upkeep: Arc<dyn Upkeep>,
    close: Box<dyn FnOnce() -> Result<(), String> + Send>,
    /// Of a drive that is open for them. Its `backend` is that of the first.
    volumes: Option<crate::backend::volumes::Volumes>,
    /// Of a volume: its drive's handle.
    drive: Option<usize>,
}

/// A change that is in force, and waits for commands that began before it.
struct Unsettled {
    settled: mpsc::Receiver<()>,
    /// The handles and subsystem numbers that it has removed.
    handles: Vec<usize>,
    numbers: Vec<usize>,
}

pub(crate) struct Inventory {
    config: Config,
    /// In the order of `config`.
    served: Vec<target::Subsystem>,
    /// By handle. One that has been removed stays until its change has settled.
    devices: BTreeMap<usize, Held>,
    unsettled: Vec<Unsettled>,
}

impl Inventory {
    /// With nothing open yet.
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), served: Vec::new(), devices: BTreeMap::new(), unsettled: Vec::new() }
    }

    #[cfg(feature = "sim")]
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Puts `config` in force and returns warnings, or else changes nothing. `deliver` takes the change to
    /// the control step.
    pub fn apply(
        &mut self,
        config: &Config,
        open: Open<'_>,
        deliver: impl FnOnce(Box<Change>),
    ) -> Result<Vec<String>, Error> {
        let mut warnings = self.settle(Duration::ZERO);
        let (mut draft, handover) = self.prepare(config, &KnownDrives::default(), open)?;
        draft.begin(&[])?;
        let ((verdict, answer), (done, settled)) = (mpsc::channel(), mpsc::channel());
        let handles = handover.removed.iter().map(|&(handle, _)| handle).collect();
        deliver(Box::new(Change { config: config.clone(), handover, ports: None, verdict, settled: done }));
        let offer = answer.recv().unwrap_or_else(|_| Err(Error::stopping()))?;
        warnings.extend(offer.warnings);
        let served = offer.fabric.subsystems;

        let staying: BTreeSet<_> = served.iter().map(|new| new.number).collect();
        let numbers = self.served.iter().map(|old| old.number).filter(|old| !staying.contains(old)).collect();
        self.unsettled.push(Unsettled { settled, handles, numbers });
        warnings.append(&mut draft.warnings);
        self.commit(draft, config, served);
        Ok(warnings)
    }

    /// Takes over a draft that the control step has accepted.
    pub fn commit(&mut self, mut draft: Draft, config: &Config, served: Vec<target::Subsystem>) {
        self.devices.append(&mut draft.keep());
        for (wanted, subsystem) in config.subsystems.iter().zip(&served) {
            for (wanted, namespace) in wanted.namespaces.iter().zip(&subsystem.namespaces) {
                let held = self.devices.get_mut(&namespace.handle).expect("what is served is open");
                (held.backend, held.info.blocks) = (wanted.backend.clone(), namespace.blocks);
            }
        }
        (self.config, self.served) = (config.clone(), served);
    }

    /// Flushes and closes the removed devices that the cores have let go of, waiting for those of the last
    /// change. Returns a warning for each that failed.
    pub fn settle(&mut self, patience: Duration) -> Vec<String> {
        let (mut warnings, mut patience) = (Vec::new(), Some(patience));
        for index in (0..self.unsettled.len()).rev() {
            if self.unsettled[index].settled.recv_timeout(patience.take().unwrap_or_default()).is_ok() {
                // A drive before its volumes, which then have nothing to flush.
                for handle in self.unsettled.remove(index).handles.into_iter().rev() {
                    let held = self.devices.remove(&handle).expect("it is open until now");
                    tracing::info!("no longer serving {}", held.info.description);
                    warnings.extend((held.close)().err());
                }
            }
        }
        warnings
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Closes every device, whatever becomes of the others. The cores must have stopped.
    pub fn close(self) -> Result<(), Error> {
        let mut places = BTreeMap::new();
        for (subsystem, served) in self.served.iter().enumerate() {
            for (namespace, served) in served.namespaces.iter().enumerate() {
                places.insert(served.handle, Place::Namespace { subsystem, namespace });
            }
        }
        let close = |(handle, held): (usize, Held)| {
            (held.close)().map_err(|error| match places.get(&handle) {
                Some(&place) => Error::at(place, error),
                None => Error::general(error),
            })
        };
        self.devices.into_iter().map(close).collect::<Vec<_>>().into_iter().collect()
    }
}
