//! Works out what each controller may do with each namespace, and keeps its I/O queues told.

use shunt_nvme_spec::Status;

use super::controller::Controller;
use super::reservations::Ledgers;
use super::{Config, Namespace, Subsystem, Target};
use crate::io::{Access, View};

pub fn view(config: &Config, ledgers: &Ledgers, controller: &Controller) -> View {
    let Some(subsystem) = config.serving(controller) else { return View::default() };
    let visible = subsystem.visible_to(&controller.host.nqn);
    visible.map(|namespace| (namespace.nsid, access(subsystem, namespace, ledgers, controller))).collect()
}

/// A path's state comes first, as another path may give another answer.
fn access(
    subsystem: &Subsystem,
    namespace: &Namespace,
    ledgers: &Ledgers,
    controller: &Controller,
) -> Access {
    let path = subsystem.ana_state(namespace.ana_group, controller.origin.port).status();
    let rights = ledgers[&namespace.uuid].rights(controller.host.id);
    let status = |is_allowed: bool, is_protected: bool| match () {
        () if !path.is_success() => path,
        () if !is_allowed => Status::RESERVATION_CONFLICT.dnr(),
        () if is_protected => Status::NAMESPACE_WRITE_PROTECTED.dnr(),
        () => Status::SUCCESS,
    };
    Access {
        handle: namespace.handle,
        geometry: namespace.geometry(),
        read: status(rights.read, false),
        write: status(rights.write, namespace.read_only),
    }
}

impl Target {
    /// Follows a change to one namespace's reservation. Returns whether any view changed.
    pub(super) fn refresh_views_of(&mut self, uuid: [u8; 16]) -> bool {
        let Some((subsystem, namespace)) = self.config.find(uuid) else { return false };
        let mut has_changed = false;
        for controller in self.controllers.values_mut().filter(|it| it.subsystem == Some(subsystem.number)) {
            let known = controller.view().get(namespace.nsid);
            if known.is_some_and(|known| *known != access(subsystem, namespace, &self.ledgers, controller)) {
                controller.set_view(view(&self.config, &self.ledgers, controller), &mut self.outbox);
                has_changed = true;
            }
        }
        has_changed
    }
}
