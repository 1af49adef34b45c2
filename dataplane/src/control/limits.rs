//! Tells the cores of the limits, and whose each I/O queue is.

use std::sync::Arc;

use shunt_fabric::target::{Binding, QueueKey};

use super::Control;
use crate::catalog::Placed;
use crate::config::Config;
use crate::limits::Limits;
use crate::messages::{Order, QueueOrder};

#[derive(Default)]
pub(super) struct Sharing {
    pub limits: Arc<Limits>,
    is_unsent: bool,
}

impl Control {
    pub fn set_limits(&mut self, config: &Config, layout: &[Placed]) {
        let limits = Arc::new(self.sharing.limits.follow(config, layout));
        self.sharing = Sharing { limits, is_unsent: true };
    }

    /// Call it after a change's views and closures have gone out. The limit of a host or namespace that is
    /// removed would otherwise go first, and let all that it held run.
    pub(super) fn send_limits(&mut self) {
        if std::mem::take(&mut self.sharing.is_unsent) {
            self.tell_all(|| Order::Limits(Arc::clone(&self.sharing.limits)));
        }
    }

    pub(super) fn name_tenant(&self, queue: QueueKey, binding: Binding) {
        let Some(subsystem) = binding.subsystem.filter(|_| binding.qid > 0) else { return };
        // One that has gone meanwhile is about to lose this queue.
        if let Some(host) = self.target.host_of(&binding) {
            self.tell(queue, QueueOrder::Tenant((subsystem, host.clone())));
        }
    }
}
