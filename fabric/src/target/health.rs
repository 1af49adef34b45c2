//! The SMART log: what a namespace's storage reports of itself, or else what the target has counted.

use std::collections::BTreeMap;

use shunt_nvme_spec::Status;
use shunt_nvme_spec::log::Health;
use zerocopy::FromZeros;

use super::admin::Admin;
use super::events::Event;
use super::{Target, Usage};
use crate::io::ALL_NAMESPACES;

/// By handle.
#[derive(Default)]
pub struct Meters {
    usage: BTreeMap<usize, Usage>,
    reported: BTreeMap<usize, Health>,
}

impl Meters {
    pub fn forget(&mut self, handle: usize) {
        self.usage.remove(&handle);
        self.reported.remove(&handle);
    }

    /// The sum of the namespaces' counts, and the worst of their conditions.
    fn health(&self, handles: impl Iterator<Item = usize>) -> Health {
        handles.map(|handle| self.of(handle)).reduce(merge).unwrap_or_else(|| counted(Usage::default()))
    }

    fn of(&self, handle: usize) -> Health {
        let counted = counted(self.usage.get(&handle).copied().unwrap_or_default());
        let Some(&own) = self.reported.get(&handle) else { return counted };
        Health { media_errors: own.media_errors.max(counted.media_errors), ..own }
    }
}

/// There is no sensor and no wear to report.
fn counted(usage: Usage) -> Health {
    let data_units = |bytes: u64| u128::from(bytes.div_ceil(512 * 1000));
    let mut health = Health::new_zeroed();
    health.available_spare = 100;
    health.data_units_read.set(data_units(usage.bytes_read));
    health.data_units_written.set(data_units(usage.bytes_written));
    health.read_commands.set(usage.reads.into());
    health.write_commands.set(usage.writes.into());
    health.media_errors.set(usage.media_errors.into());
    health
}

fn merge(a: Health, b: Health) -> Health {
    let sum = |field: fn(&Health) -> u128| field(&a).saturating_add(field(&b)).into();
    // A spare means something only beside its own threshold, and sensors beside their own temperature.
    let margin = |it: &Health| i16::from(it.available_spare) - i16::from(it.available_spare_threshold);
    let most_worn = if margin(&b) < margin(&a) { b } else { a };
    let hottest = if b.temperature > a.temperature { b } else { a };
    Health {
        critical_warning: a.critical_warning | b.critical_warning,
        available_spare: most_worn.available_spare,
        available_spare_threshold: most_worn.available_spare_threshold,
        percentage_used: a.percentage_used.max(b.percentage_used),
        data_units_read: sum(|it| it.data_units_read.get()),
        data_units_written: sum(|it| it.data_units_written.get()),
        read_commands: sum(|it| it.read_commands.get()),
        write_commands: sum(|it| it.write_commands.get()),
        media_errors: sum(|it| it.media_errors.get()),
        busy_minutes: a.busy_minutes.max(b.busy_minutes),
        power_cycles: a.power_cycles.max(b.power_cycles),
        power_on_hours: a.power_on_hours.max(b.power_on_hours),
        unsafe_shutdowns: a.unsafe_shutdowns.max(b.unsafe_shutdowns),
        ..hottest
    }
}

impl Admin<'_> {
    pub fn health(&self) -> Result<Health, Status> {
        let mut health = match self.request.command.nsid.get() {
            0 | ALL_NAMESPACES => self.overall_health(),
            nsid => self.meters.of(self.active_namespace(nsid)?.handle),
        };
        health.critical_warning = self.controller.features.warnings(&health);
        health.error_entries.set(self.controller.errors.count().into());
        Ok(health)
    }

    /// Those that hold now, and that the host has asked to hear of.
    pub fn enabled_warnings(&self) -> u8 {
        self.controller.features.enabled_warnings(&self.overall_health())
    }

    fn overall_health(&self) -> Health {
        self.meters.health(self.controller.view().iter().map(|(_, access)| access.handle))
    }
}

impl Target {
    pub fn set_usage(&mut self, handle: usize, usage: Usage) {
        self.meters.usage.insert(handle, usage);
    }

    /// Takes the SMART log of a namespace's storage, and tells its hosts of any new warning.
    pub fn set_health(&mut self, handle: usize, health: Health) {
        let before = self.meters.reported.insert(handle, health);
        for controller in self.controllers.values_mut() {
            let warnings = |health: &Health| controller.features.enabled_warnings(health);
            let new = warnings(&health) & !before.as_ref().map_or(0, warnings);
            if new != 0 && controller.view().iter().any(|(_, access)| access.handle == handle) {
                controller.raise(Event::Health { warnings: new }, &mut self.outbox);
            }
        }
    }
}
