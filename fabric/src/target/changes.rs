//! Changes to the configuration while hosts are connected.

use std::collections::{BTreeMap, BTreeSet};

use super::controller::Controller;
use super::{
    Action, CloseReason, Config, ConfigError, ControllerKey, Namespace, QueueKey, Target, ana, controller,
    views,
};
use crate::limits::CONNECT_HOLD;

/// A change that is in force, but whose earlier commands may still run.
pub struct Change {
    token: u64,
    holds_connects_until: u64,
    /// By token, with the admin queue and NSID of each notice that waits for it: a host that hears of new
    /// blocks uses them at once, on any core.
    drains: BTreeMap<u64, Vec<(QueueKey, u32)>>,
    /// The admin queues of the controllers that lost their place.
    dismissed: BTreeSet<QueueKey>,
    pub removed_subsystems: Vec<usize>,
    /// The handle and the UUID of each.
    pub removed_namespaces: BTreeMap<usize, [u8; 16]>,
}

impl Target {
    /// Changes to the ports, subsystems and referrals of `new`, or else changes nothing. [`Action::Reconfigured`]
    /// brings the token back when the change has finished. Changes finish in order.
    ///
    /// A port that stays keeps its address, which only [`Self::move_address`] changes.
    pub fn reconfigure(&mut self, mut new: Config, now: u64) -> Result<u64, ConfigError> {
        for (number, port) in &mut new.ports {
            port.address = self.config.ports.get(number).unwrap_or(port).address;
        }
        // So that `is_on` is false for a port that has gone.
        for subsystem in &mut new.subsystems {
            subsystem.ports.get_or_insert_with(|| new.ports.keys().copied().collect());
        }
        new.check()?;
        new.sort();
        self.check_succession(&new)?;
        self.now = now;
        self.positions = new.positions();
        let old = std::mem::replace(&mut self.config, new);
        let handles: BTreeSet<_> = self.config.namespaces().map(|namespace| namespace.handle).collect();
        let numbers = old.subsystems.iter().map(|subsystem| subsystem.number);
        let mut change = Change {
            token: self.outbox.token(),
            holds_connects_until: now.saturating_add(CONNECT_HOLD),
            drains: BTreeMap::new(),
            dismissed: BTreeSet::new(),
            removed_subsystems: numbers.filter(|&number| self.config.subsystem(number).is_none()).collect(),
            removed_namespaces: (old.namespaces())
                .filter(|namespace| !handles.contains(&namespace.handle))
                .map(|namespace| (namespace.handle, namespace.uuid))
                .collect(),
        };
        self.open_ledgers();
        let mut drains = change.removed_namespaces.keys().map(|&handle| (handle, Vec::new())).collect();
        let insecure = self.review_channels();
        for key in self.controllers.keys().copied().collect::<Vec<_>>() {
            self.update_controller(key, &old, &mut drains);
            let reason =
                self.why_unwelcome(key).or(insecure.contains(&key).then_some(CloseReason::TlsKeyChanged));
            change.dismissed.extend(reason.map(|reason| self.dismiss(key, reason)));
        }
        change.drains = drains.into_iter().map(|(handle, news)| (self.outbox.drain(handle), news)).collect();
        self.transitions.extend(ana::transitions(&old, &self.config, change.token, now));
        self.review_discovery(&old);
        let token = change.token;
        self.changes.push_back(change);
        self.settle();
        self.refresh_every_ana();
        Ok(token)
    }

    /// Gives it its new view, and enters each handle whose access has changed into `drains`. That goes for a
    /// controller that has ended too, as its commands may still run.
    fn update_controller(
        &mut self,
        key: ControllerKey,
        old: &Config,
        drains: &mut BTreeMap<usize, Vec<(QueueKey, u32)>>,
    ) {
        let controller = controller(&mut self.controllers, key);
        let (before, after) =
            (controller.view().clone(), views::view(&self.config, &self.ledgers, controller));
        for (one, other) in [(&before, &after), (&after, &before)] {
            for (_, access) in one.iter().filter(|&(nsid, access)| other.get(nsid) != Some(access)) {
                drains.entry(access.handle).or_default();
            }
        }
        // One that has lost its place keeps its view, so that its host sees a lost path and no I/O error.
        let Some(subsystem) = self.config.serving(controller) else { return };
        controller.set_view(after, &mut self.outbox);
        let attributes = |it: &Namespace| (it.blocks, it.read_only, it.volatile_cache);
        let known = old.serving(controller).into_iter().flat_map(|it| it.visible_to(&controller.host.nqn));
        let mut known: BTreeMap<_, _> = known.map(|it| (it.nsid, attributes(it))).collect();
        for namespace in subsystem.visible_to(&controller.host.nqn) {
            if known.remove(&namespace.nsid) != Some(attributes(namespace)) {
                drains.entry(namespace.handle).or_default().push((controller.admin_queue, namespace.nsid));
            }
        }
        for nsid in known.into_keys() {
            controller.notifications.forget(nsid);
            controller.namespace_changed(nsid, &mut self.outbox);
        }
    }

    /// Why its subsystem no longer serves a controller.
    fn why_unwelcome(&self, key: ControllerKey) -> Option<CloseReason> {
        let controller = &self.controllers[&key];
        match self.config.subsystem(controller.subsystem?) {
            None => Some(CloseReason::SubsystemRemoved),
            Some(subsystem) if !subsystem.allows(&controller.host.nqn) => Some(CloseReason::HostRevoked),
            Some(subsystem) if !subsystem.is_on(controller.origin.port) => Some(CloseReason::PortWithdrawn),
            Some(subsystem) if !subsystem.is_convinced_by(controller) => Some(CloseReason::KeysChanged),
            Some(_) => None,
        }
    }

    /// Returns its admin queue.
    fn dismiss(&mut self, key: ControllerKey, reason: CloseReason) -> QueueKey {
        let Controller { admin_queue, has_ended, .. } = self.controllers[&key];
        if !has_ended {
            self.disconnect(key, reason);
        }
        admin_queue
    }

    pub(super) fn change_drained(&mut self, token: u64) {
        let news = self.changes.iter_mut().find_map(|change| change.drains.remove(&token));
        for (queue, nsid) in news.into_iter().flatten() {
            if let Some(&(key, _)) = self.queues.get(&queue) {
                controller(&mut self.controllers, key).namespace_changed(nsid, &mut self.outbox);
            }
        }
    }

    /// Whether a new controller should wait, so that it starts out with the finished change.
    pub(super) fn is_changing(&self, now: u64) -> bool {
        self.changes.back().is_some_and(|change| now < change.holds_connects_until)
    }

    /// Finishes the changes, and answers the Connects, that have nothing left to wait for.
    pub(super) fn settle(&mut self) {
        while self.changes.front().is_some_and(|change| self.is_finished(change))
            && let Some(change) = self.changes.pop_front()
        {
            for handle in change.removed_namespaces.keys() {
                self.meters.forget(*handle);
            }
            self.close_ledgers();
            self.end_transitions(|transition| transition.change == change.token);
            self.outbox.push(Action::Reconfigured { token: change.token });
        }
        self.retry_held(self.now);
    }

    fn is_finished(&self, change: &Change) -> bool {
        let is_dismissed = |controller: &Controller| change.dismissed.contains(&controller.admin_queue);
        change.drains.is_empty()
            && !self.controllers.values().any(is_dismissed)
            && !change.removed_subsystems.iter().any(|&number| self.outbox.is_flushing(number))
            && change
                .removed_namespaces
                .values()
                .all(|uuid| self.ledgers.get(uuid).is_none_or(|it| it.is_idle()))
    }
}
