//! Asynchronous events.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use shunt_nvme_spec::identify::Controller;
use shunt_nvme_spec::log::Health;
use shunt_nvme_spec::{Status, log};

use super::admin::{Admin, Reply};
use crate::Tag;
use crate::capsule::require;
use crate::limits::MAX_EVENT_REQUESTS;

// The same bits offer notices in Identify and enable them in the feature.
pub const IO_NOTICES: u32 = Controller::OAES_NAMESPACE_ATTRIBUTES | Controller::OAES_ANA_CHANGE;
pub const DISCOVERY_NOTICES: u32 = Controller::OAES_DISCOVERY_CHANGE;

#[derive(Clone, Copy)]
pub enum Event {
    Health { warnings: u8 },
    NamespaceChanged,
    AnaChanged,
    DiscoveryChanged,
    Reservation,
}

impl Event {
    /// Its type, its information and the log that clears it.
    fn fields(self) -> [u8; 3] {
        const HEALTH: u8 = 1;
        const NOTICE: u8 = 2;
        const COMMAND_SET: u8 = 6;
        const SPARE_AND_TEMPERATURE: u8 = Health::SPARE_WARNING | Health::TEMPERATURE_WARNING;
        match self {
            Self::Health { warnings: Health::TEMPERATURE_WARNING } => [HEALTH, 1, log::HEALTH],
            Self::Health { warnings: Health::SPARE_WARNING | SPARE_AND_TEMPERATURE } => {
                [HEALTH, 2, log::HEALTH]
            }
            Self::Health { .. } => [HEALTH, 0, log::HEALTH],
            Self::NamespaceChanged => [NOTICE, 0, log::CHANGED_NAMESPACES],
            Self::AnaChanged => [NOTICE, 3, log::ANA],
            Self::DiscoveryChanged => [NOTICE, 0xf0, log::DISCOVERY],
            Self::Reservation => [COMMAND_SET, 0, log::RESERVATION_NOTIFICATION],
        }
    }

    fn is_enabled(self, enabled: u32) -> bool {
        match self {
            Self::Health { warnings } => enabled & u32::from(warnings) != 0,
            Self::NamespaceChanged => enabled & Controller::OAES_NAMESPACE_ATTRIBUTES != 0,
            Self::AnaChanged => enabled & Controller::OAES_ANA_CHANGE != 0,
            Self::DiscoveryChanged => enabled & Controller::OAES_DISCOVERY_CHANGE != 0,
            // It has a mask of its own, for each namespace.
            Self::Reservation => true,
        }
    }
}

#[derive(Default)]
pub struct Events {
    /// The tag and the command id of each outstanding request.
    requests: VecDeque<(Tag, u16)>,
    /// The namespaces that have changed since the host last cleared their log.
    pub changed_namespaces: BTreeSet<u32>,
    /// By log, until the host clears it. None once the host has had its notice: it gets no other meanwhile.
    raised: BTreeMap<u8, Option<Event>>,
}

impl Events {
    pub fn raise(&mut self, event: Event) {
        let [.., log] = event.fields();
        self.raised.entry(log).or_insert(Some(event));
    }

    /// The host has read this log without asking to retain its event.
    pub fn clear(&mut self, log: u8) {
        self.raised.remove(&log);
        if log == log::CHANGED_NAMESPACES {
            self.changed_namespaces.clear();
        }
    }

    /// A request to complete now, and its result.
    pub fn take_notice(&mut self, enabled: u32) -> Option<(Tag, u32)> {
        let due =
            self.raised.values_mut().find(|event| event.is_some_and(|event| event.is_enabled(enabled)))?;
        let (tag, _) = self.requests.pop_front()?;
        let [kind, information, log] = due.take()?.fields();
        Some((tag, u32::from_le_bytes([kind, information, log, 0])))
    }

    pub fn withdraw(&mut self, command_id: u16) -> Option<Tag> {
        let index = self.requests.iter().position(|&(_, id)| id == command_id)?;
        self.requests.remove(index).map(|(tag, _)| tag)
    }

    pub fn into_requests(self) -> impl Iterator<Item = Tag> {
        self.requests.into_iter().map(|(tag, _)| tag)
    }
}

impl Admin<'_> {
    pub fn request_event(&mut self) -> Result<Reply, Status> {
        let requests = &mut self.controller.events.requests;
        require(self.request.reply_len == 0, Status::DATA_SGL_LENGTH_INVALID)?;
        require(requests.len() < MAX_EVENT_REQUESTS, Status::ASYNC_EVENT_LIMIT_EXCEEDED)?;
        requests.push_back((self.request.tag, self.request.command.id.get()));
        Ok(Reply::Later)
    }
}
