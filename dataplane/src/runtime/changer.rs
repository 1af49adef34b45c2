//! Changes a running target, one change at a time.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use super::Monitor;
use super::roster::Roster;
use crate::backend::Opener;
use crate::config::{Config, Drive};
use crate::inventory::Inventory;
use crate::mail::Post;
use crate::messages::Report;
use crate::volumes;
use crate::{Error, step};

/// How long a change waits for the commands that a device already has.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

type Owned = (Inventory, Opener, Roster);

/// Changes a running target, from any thread.
#[derive(Clone)]
pub struct Changer {
    reports: Post<Report>,
    errands: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    /// None once the target has stopped.
    devices: Arc<Mutex<Option<Owned>>>,
}

impl Changer {
    pub(super) fn new(
        reports: Post<Report>,
        spare_cpus: Vec<usize>,
        inventory: Inventory,
        opener: Opener,
        roster: Roster,
    ) -> Result<Self, Error> {
        let (errands, inbox) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = thread::Builder::new().name("shunt-change".into()).spawn(move || {
            // Filling a ram namespace would take seconds from a core that shared its CPU.
            step::settle_on(&spare_cpus);
            inbox.into_iter().for_each(|errand| errand());
        });
        thread.map_err(|error| Error::general(format!("cannot start a thread: {error}")))?;
        Ok(Self { reports, errands, devices: Arc::new(Mutex::new(Some((inventory, opener, roster)))) })
    }

    /// On a thread of the target's own, as only those may use its RDMA devices.
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (this, (reply, answer)) = (self.clone(), mpsc::channel());
        let _ = self.errands.send(Box::new(move || _ = reply.send(work(&this))));
        answer.recv().expect("a change has panicked")
    }

    /// Makes the target match `config` and returns warnings, or else changes nothing. Cores and the
    /// state folder cannot change. It returns once what was removed has been flushed and closed.
    pub fn apply(&self, config: &Config) -> Result<Vec<String>, Error> {
        let config = config.clone();
        self.run(move |this| this.apply_here(&config))
    }

    /// Finds what it can of what would make [`Self::apply`] refuse or warn, and changes nothing.
    pub fn rehearse(&self, config: &Config) -> Result<Vec<String>, Error> {
        let config = config.clone();
        self.run(move |this| {
            let owned = this.lock();
            let (inventory, _, roster) = owned.as_ref().ok_or_else(Error::stopping)?;
            roster.rehearse(&config)?;
            inventory.rehearse(&config)
        })
    }

    /// Lets the flushes of the drive with this serial succeed again. Returns whether it had lost writes.
    pub fn accept_loss(&self, serial: &str) -> Result<bool, Error> {
        let (reply, answer) = mpsc::channel();
        self.reports.send(Report::AcceptLoss { serial: serial.into(), reply });
        answer.recv().unwrap_or_else(|_| Err(Error::stopping()))
    }

    /// Waits for any change that is under way. A volume that is served can be neither grown nor deleted so.
    pub fn volumes(&self, drive: &Drive, order: &volumes::Order) -> Result<volumes::Listing, Error> {
        let mut devices = self.lock();
        let (inventory, opener, _) = devices.as_mut().ok_or_else(Error::stopping)?;
        inventory.obey(drive, order, &mut |entry, read_only| opener.open(&entry.backend, None, read_only))
    }

    fn apply_here(&self, config: &Config) -> Result<Vec<String>, Error> {
        let mut devices = self.lock();
        let (inventory, opener, roster) = devices.as_mut().ok_or_else(Error::stopping)?;
        let monitor = Monitor(self.reports.clone());
        inventory.rehearse_new_pools(config)?;
        let (draft, ports) = roster.prepare(config, opener, &monitor)?;
        let moves_doors = !ports.doors.is_empty();
        let mut warnings = inventory.apply(
            config,
            &mut |namespace, read_only| opener.open(&namespace.backend, namespace.block_size, read_only),
            |mut change| {
                change.ports = Some(ports);
                self.reports.send(Report::Change(change))
            },
        )?;
        // Mail keeps its order, so a core that has been measured has opened and closed its doors.
        if moves_doors && monitor.snapshot().is_none() {
            warnings.push("a core does not answer, so its ports may not have changed yet".into());
        }
        roster.commit(draft);
        warnings.extend(inventory.settle(SETTLE_TIMEOUT));
        if !inventory.is_settled() {
            warnings.push(
                "a device has not finished its older commands, so a write that is now forbidden may yet land; \
                 what was removed stays open until a later change"
                    .into(),
            );
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(warnings)
    }

    /// The cores must have stopped.
    pub(super) fn close_devices(&self) -> Result<(), Error> {
        self.lock().take().map_or(Ok(()), |(inventory, _opener, _roster)| inventory.close())
    }

    fn lock(&self) -> MutexGuard<'_, Option<Owned>> {
        self.devices.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
