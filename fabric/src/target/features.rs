//! Get Features and Set Features. No feature can be saved.

use shunt_nvme_spec::Status;
use shunt_nvme_spec::features::{self as id, select};
use shunt_nvme_spec::log::{self, Health};
use zerocopy::little_endian::U32;

use super::admin::{Admin, Reply};
use super::events::{DISCOVERY_NOTICES, Event, IO_NOTICES};
use super::{Namespace, views};
use crate::capsule::require;
use crate::io::ALL_NAMESPACES;
use crate::limits::MAX_IO_QUEUES;

/// The keep-alive timeout is rounded up to a multiple of this.
pub const KEEP_ALIVE_STEP_MS: u32 = 100;
/// The bits of the event configuration that enable health warnings.
const HEALTH_WARNINGS: u32 = 0x3f;

const IO_FEATURES: &[u8] = &[
    id::ARBITRATION,
    id::POWER_MANAGEMENT,
    id::TEMPERATURE_THRESHOLD,
    id::ERROR_RECOVERY,
    id::VOLATILE_WRITE_CACHE,
    id::NUMBER_OF_QUEUES,
    id::WRITE_ATOMICITY,
    id::ASYNC_EVENT_CONFIG,
    id::KEEP_ALIVE_TIMER,
    id::HOST_IDENTIFIER,
    id::RESERVATION_MASK,
    id::RESERVATION_PERSISTENCE,
];
const DISCOVERY_FEATURES: &[u8] = &[id::ASYNC_EVENT_CONFIG, id::KEEP_ALIVE_TIMER];
const FIXED_FEATURES: [u8; 5] = [
    id::ARBITRATION,
    id::POWER_MANAGEMENT,
    id::ERROR_RECOVERY,
    id::VOLATILE_WRITE_CACHE,
    id::WRITE_ATOMICITY,
];
const RESERVATION_FEATURES: [u8; 2] = [id::RESERVATION_MASK, id::RESERVATION_PERSISTENCE];
/// In dword 11 of the host identifier feature.
const EXTENDED_HOST_ID: u32 = 1;

/// The values that a host can change.
#[derive(Clone, Copy)]
pub struct Features {
    /// As Connect gave it.
    default_keep_alive_ms: u32,
    default_events: u32,
    keep_alive_ms: u32,
    /// Once the host has been told a number, it holds until a reset.
    io_queues: Option<u16>,
    enabled_events: u32,
    /// Over and under, in kelvins.
    temperature_thresholds: [u16; 2],
}

impl Features {
    /// A keep-alive timeout is how a host asks discovery for notices.
    pub fn new(keep_alive_ms: u32, is_discovery: bool) -> Self {
        Self::defaults(keep_alive_ms, if is_discovery && keep_alive_ms != 0 { DISCOVERY_NOTICES } else { 0 })
    }

    fn defaults(keep_alive_ms: u32, enabled_events: u32) -> Self {
        Self {
            default_keep_alive_ms: keep_alive_ms,
            default_events: enabled_events,
            keep_alive_ms,
            io_queues: None,
            enabled_events,
            temperature_thresholds: [u16::MAX, 0],
        }
    }

    pub fn reset(&mut self) {
        *self = Self::defaults(self.default_keep_alive_ms, self.default_events);
    }

    pub fn keep_alive_ms(&self) -> u32 {
        self.keep_alive_ms.div_ceil(KEEP_ALIVE_STEP_MS).saturating_mul(KEEP_ALIVE_STEP_MS)
    }

    pub fn io_queues(&self) -> u16 {
        self.io_queues.unwrap_or(MAX_IO_QUEUES)
    }

    pub fn enabled_events(&self) -> u32 {
        self.enabled_events
    }

    /// A log's warnings, with the one that the host's own thresholds add. A temperature of 0 is unknown.
    pub fn warnings(&self, health: &Health) -> u8 {
        let ([over, under], temperature) = (self.temperature_thresholds, health.temperature.get());
        let is_outside = temperature != 0 && (temperature >= over || temperature <= under);
        health.critical_warning | if is_outside { Health::TEMPERATURE_WARNING } else { 0 }
    }

    pub fn enabled_warnings(&self, health: &Health) -> u8 {
        self.warnings(health) & self.enabled_events as u8
    }

    fn get(&self, feature: u8, dword11: u32) -> Result<u32, Status> {
        const NO_BURST_LIMIT: u32 = 0b111;
        Ok(match feature {
            id::ARBITRATION => NO_BURST_LIMIT,
            id::POWER_MANAGEMENT | id::ERROR_RECOVERY | id::WRITE_ATOMICITY => 0,
            // Turning it off would promise that every write is durable.
            id::VOLATILE_WRITE_CACHE => 1,
            id::TEMPERATURE_THRESHOLD => self.temperature_thresholds[threshold(dword11)?].into(),
            id::NUMBER_OF_QUEUES => u32::from(self.io_queues() - 1) * 0x1_0001,
            id::ASYNC_EVENT_CONFIG => self.enabled_events,
            id::KEEP_ALIVE_TIMER => self.keep_alive_ms(),
            _ => return Err(Status::INVALID_FIELD.dnr()),
        })
    }
}

fn is_per_namespace(feature: u8) -> bool {
    feature == id::ERROR_RECOVERY || RESERVATION_FEATURES.contains(&feature)
}

fn capabilities(feature: u8) -> u32 {
    let changeable = if FIXED_FEATURES.contains(&feature) { 0 } else { id::CHANGEABLE };
    changeable | if is_per_namespace(feature) { id::PER_NAMESPACE } else { 0 }
}

/// Which threshold dword 11 selects. Only the composite temperature has any.
fn threshold(dword11: u32) -> Result<usize, Status> {
    const ALL_SENSORS: u32 = 0xf;
    let (sensor, kind) = (dword11 >> 16 & 0xf, dword11 >> 20 & 3);
    require([0, ALL_SENSORS].contains(&sensor) && kind < 2, Status::INVALID_FIELD)?;
    Ok(kind as usize)
}

impl Admin<'_> {
    /// The features supported and effects log.
    pub fn feature_effects(&self) -> [U32; 256] {
        const NAMESPACE_SCOPE: u32 = 1 << 20;
        const CONTROLLER_SCOPE: u32 = 1 << 21;
        let mut effects = [U32::ZERO; 256];
        for &feature in self.supported_features() {
            let scope = if is_per_namespace(feature) { NAMESPACE_SCOPE } else { CONTROLLER_SCOPE };
            effects[usize::from(feature)].set(log::SUPPORTED | scope);
        }
        effects
    }

    fn supported_features(&self) -> &'static [u8] {
        if self.subsystem.is_some() { IO_FEATURES } else { DISCOVERY_FEATURES }
    }

    fn feature(&self) -> Result<u8, Status> {
        let feature = self.request.command.cdw10.get() as u8;
        require(self.supported_features().contains(&feature), Status::INVALID_FIELD)?;
        Ok(feature)
    }

    pub fn get_features(&self) -> Result<Reply, Status> {
        let (feature, dword11) = (self.feature()?, self.request.command.cdw11.get());
        let (mut values, is_reservations) =
            (self.controller.features, RESERVATION_FEATURES.contains(&feature));
        match self.request.command.cdw10.get() >> 8 & 7 {
            select::CURRENT if is_reservations => return self.get_reservation_feature(feature),
            select::DEFAULT | select::SAVED if is_reservations => return Ok(Reply::DONE),
            select::CURRENT => {}
            select::DEFAULT | select::SAVED => values.reset(),
            select::CAPABILITIES => return Ok(Reply::Result(capabilities(feature).into())),
            _ => return Err(Status::INVALID_FIELD.dnr()),
        }
        if feature == id::HOST_IDENTIFIER && dword11 & EXTENDED_HOST_ID != 0 {
            return Ok(Reply::of(&self.controller.host.id));
        }
        Ok(Reply::Result(values.get(feature, dword11)?.into()))
    }

    pub fn set_features(&mut self) -> Result<Reply, Status> {
        let command = self.request.command;
        let (feature, value) = (self.feature()?, command.cdw11.get());
        require(command.cdw10.get() & id::SAVE == 0, Status::FEATURE_NOT_SAVEABLE)?;
        if feature == id::HOST_IDENTIFIER {
            return self.set_host_id(value);
        }
        require(
            self.request.data.is_empty() && self.request.reply_len == 0,
            Status::DATA_SGL_LENGTH_INVALID,
        )?;
        if RESERVATION_FEATURES.contains(&feature) {
            return self.set_reservation_feature(feature, value);
        }
        let offered = if self.subsystem.is_some() { HEALTH_WARNINGS | IO_NOTICES } else { DISCOVERY_NOTICES };
        let names_no_namespace = [0, ALL_NAMESPACES].contains(&command.nsid.get());
        require(names_no_namespace || is_per_namespace(feature), Status::FEATURE_NOT_NAMESPACE_SPECIFIC)?;
        let known_warnings = self.enabled_warnings();
        let values = &mut self.controller.features;
        match feature {
            id::NUMBER_OF_QUEUES => return self.set_number_of_queues(value),
            id::TEMPERATURE_THRESHOLD => values.temperature_thresholds[threshold(value)?] = value as u16,
            // Hosts ask for notices that were not offered, and give up on all of them if refused.
            id::ASYNC_EVENT_CONFIG => values.enabled_events = value & offered,
            id::KEEP_ALIVE_TIMER => values.keep_alive_ms = value,
            _ => require(values.get(feature, value)? == value, Status::FEATURE_NOT_CHANGEABLE)?,
        }
        // A warning is news when a threshold brings it about, or when it holds as it is enabled.
        let warnings = self.enabled_warnings() & !known_warnings;
        if warnings != 0 {
            self.controller.events.raise(Event::Health { warnings });
        }
        Ok(Reply::DONE)
    }

    /// Only a host that gave none in its Connect may set one.
    fn set_host_id(&mut self, dword11: u32) -> Result<Reply, Status> {
        require(self.controller.host.id == [0; 16], Status::COMMAND_SEQUENCE_ERROR)?;
        require(dword11 & EXTENDED_HOST_ID != 0, Status::INVALID_FIELD)?;
        let host_id = self.request.data.try_into().map_err(|_| Status::DATA_SGL_LENGTH_INVALID.dnr())?;
        require(host_id != [0; 16], Status::INVALID_FIELD)?;
        self.controller.host.id = host_id;
        self.controller.set_view(views::view(self.config, self.ledgers, self.controller), self.outbox);
        Ok(Reply::DONE)
    }

    fn reachable_namespace(&self, nsid: u32) -> Result<&Namespace, Status> {
        self.active_namespace(nsid)?;
        self.subsystem.ok_or(Status::INVALID_FIELD.dnr())?.reachable(nsid, self.controller)
    }

    fn get_reservation_feature(&self, feature: u8) -> Result<Reply, Status> {
        let nsid = self.request.command.nsid.get();
        require(nsid != ALL_NAMESPACES, Status::INVALID_FIELD)?;
        let uuid = self.reachable_namespace(nsid)?.uuid;
        Ok(Reply::Result(match feature {
            id::RESERVATION_MASK => self.controller.notifications.mask(nsid).into(),
            _ => self.ledgers[&uuid].persists.into(),
        }))
    }

    fn set_reservation_feature(&mut self, feature: u8, value: u32) -> Result<Reply, Status> {
        let nsids: Vec<_> = match self.request.command.nsid.get() {
            ALL_NAMESPACES => self.controller.view().iter().map(|(nsid, _)| nsid).collect(),
            nsid => vec![nsid],
        };
        nsids.iter().try_for_each(|&nsid| self.reachable_namespace(nsid).map(drop))?;
        if feature == id::RESERVATION_PERSISTENCE && !nsids.is_empty() {
            return Ok(Reply::SetPersistence { persists: value & 1 != 0, nsids });
        }
        nsids.into_iter().for_each(|nsid| self.controller.notifications.set_mask(nsid, value));
        Ok(Reply::DONE)
    }

    fn set_number_of_queues(&mut self, value: u32) -> Result<Reply, Status> {
        let (submission, completion) = (value as u16, (value >> 16) as u16);
        require(submission.max(completion) < u16::MAX, Status::INVALID_FIELD)?;
        require(self.controller.open_io_queues() == 0, Status::COMMAND_SEQUENCE_ERROR)?;
        let values = &mut self.controller.features;
        values.io_queues.get_or_insert((submission.min(completion) + 1).min(MAX_IO_QUEUES));
        Ok(Reply::Result(values.get(id::NUMBER_OF_QUEUES, 0)?.into()))
    }
}
