//! Joins a control step and its cores by mail, whoever will run them.

use shunt_fabric::target::{Subsystem, Target};
use shunt_netstack::Nanos;

use crate::catalog::Offer;
use crate::config::{Config, Poll};
use crate::control::{Census, Control, Handover, PortEntry};
use crate::core_loop::Core;
use crate::engine::{DiskSeed, Engine};
use crate::lane::{Berth, Lane};
use crate::mail::{Inbox, Post, mailbox};
use crate::messages::{Order, Report};
use crate::state::State;
use crate::{Error, Place};

pub(crate) struct Wiring {
    pub control: Control,
    /// The control step's mail.
    pub reports: Post<Report>,
    pub cores: Vec<CoreSeed>,
    pub served: Vec<Subsystem>,
}

/// What one core is made from, on its own thread.
pub(crate) struct CoreSeed {
    index: usize,
    cores: usize,
    poll: Poll,
    disks: Vec<DiskSeed>,
    orders: Inbox<Order>,
    reports: Post<Report>,
}

impl Wiring {
    /// Starts on what `handover` adds, and saves the state.
    pub fn new(
        now: Nanos,
        config: &Config,
        cpus: &[usize],
        handover: Handover,
        ports: Vec<PortEntry>,
        mut state: State,
    ) -> Result<Self, Error> {
        let offer = Offer::new(config, &handover.layout, &ports, &mut state)?;
        state.save().map_err(|error| Error::at(Place::StateDir, error))?;
        offer.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let no_mailbox = |error| Error::general(format!("cannot make a mailbox: {error}"));
        let (reports, inbox) = mailbox().map_err(no_mailbox)?;
        let (mut posts, mut cores) = (Vec::new(), Vec::new());
        for index in 0..cpus.len() {
            let (post, orders) = mailbox().map_err(no_mailbox)?;
            cores.push(CoreSeed {
                index,
                cores: cpus.len(),
                poll: config.poll,
                disks: Vec::new(),
                orders,
                reports: reports.clone(),
            });
            posts.push(post);
        }
        let (census, served) = (Census::new(now, cpus, ports, &offer), offer.fabric.subsystems.clone());
        let target = Target::new(offer.fabric).map_err(Error::general)?;
        let mut control = Control::new(target, state, posts, inbox, census);
        control.set_limits(config, &handover.layout);
        for added in handover.added {
            control.watch_health(now, &added);
            cores.iter_mut().zip(added.into_seeds()).for_each(|(core, seed)| core.disks.push(seed));
        }
        control.follow_drives(config, &offer.drives);
        Ok(Self { control, reports, cores, served })
    }
}

impl CoreSeed {
    /// For the lane that will be at `position` among the core's.
    pub fn berth(&self, position: usize) -> Berth {
        Berth { core: self.index, position, reports: self.reports.clone() }
    }

    pub fn into_core(self, lanes: Vec<Box<dyn Lane>>) -> Core {
        let mut engine = Engine::new(self.index, self.cores);
        self.disks.into_iter().for_each(|seed| engine.add_disk(seed));
        Core::new(lanes, engine, self.orders, self.reports, self.poll)
    }
}
