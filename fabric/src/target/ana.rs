//! Asymmetric Namespace Access: each controller's log, and the groups that are between two states.

use std::collections::BTreeMap;

use shunt_nvme_spec::ana;
use zerocopy::IntoBytes;

use super::events::Event;
use super::{Config, Target};
use crate::limits::{ANA_TRANSITION_SECONDS, MAX_ANA_GROUP, MAX_NSID, MAX_TRANSFER};

/// Hosts read this much, however many groups there are.
const LOG_LEN: usize =
    size_of::<ana::Header>() + MAX_ANA_GROUP as usize * size_of::<ana::Group>() + MAX_NSID as usize * 4;
const _: () = assert!(LOG_LEN <= MAX_TRANSFER as usize);

/// Half of what Identify promises, which leaves the host time to read the log.
const LONGEST_TRANSITION: u64 = ANA_TRANSITION_SECONDS as u64 * 500_000_000;

/// A group that a port has stopped serving is in the Change state while earlier commands may still run.
pub struct Transition {
    subsystem: usize,
    port: usize,
    group: u32,
    /// The token of the change that it belongs to.
    pub change: u64,
    pub until: u64,
}

pub fn transitions(old: &Config, new: &Config, change: u64, now: u64) -> Vec<Transition> {
    let mut transitions = Vec::new();
    for subsystem in &new.subsystems {
        let Some(before) = old.subsystem(subsystem.number) else { continue };
        for &super::Ana { group, port, state } in &subsystem.ana {
            if before.ana_state(group, port).status().is_success() && !state.status().is_success() {
                let until = now.saturating_add(LONGEST_TRANSITION);
                transitions.push(Transition { subsystem: subsystem.number, port, group, change, until });
            }
        }
    }
    transitions
}

#[derive(Default)]
struct Group {
    state: u8,
    nsids: Vec<u32>,
    change_count: u64,
}

/// The groups that have a namespace which the controller's host sees.
#[derive(Default)]
pub struct Log {
    groups: BTreeMap<u32, Group>,
    /// None until the first update.
    change_count: Option<u64>,
}

impl Log {
    /// Returns whether the host is due a notice. Entering the Change state brings none.
    fn update(&mut self, mut groups: BTreeMap<u32, Group>) -> bool {
        let next = self.change_count.map_or(0, |count| count + 1);
        let mut is_news = self.groups.keys().any(|id| !groups.contains_key(id));
        let mut has_changed = is_news || next == 0;
        for (id, group) in &mut groups {
            match self.groups.get(id).filter(|old| old.state == group.state && old.nsids == group.nsids) {
                Some(old) => group.change_count = old.change_count,
                None => {
                    group.change_count = next + 1;
                    has_changed = true;
                    is_news |= group.state != ana::CHANGE;
                }
            }
        }
        if has_changed {
            *self = Self { groups, change_count: Some(next) };
        }
        is_news && next > 0
    }

    /// After a reset the log's count is 0, and each group's 1.
    pub fn restart_counts(&mut self) {
        self.change_count = Some(0);
        self.groups.values_mut().for_each(|group| group.change_count = 1);
    }

    pub fn page(&self, groups_only: bool) -> Vec<u8> {
        let header = ana::Header {
            change_count: self.change_count.unwrap_or(0).into(),
            groups: (self.groups.len() as u16).into(),
            ..Default::default()
        };
        let mut page = header.as_bytes().to_vec();
        for (&id, group) in &self.groups {
            let nsids = if groups_only { &[][..] } else { &group.nsids };
            let descriptor = ana::Group {
                id: id.into(),
                namespaces: (nsids.len() as u32).into(),
                change_count: group.change_count.into(),
                state: group.state,
                ..Default::default()
            };
            page.extend(descriptor.as_bytes());
            page.extend(nsids.iter().flat_map(|nsid| nsid.to_le_bytes()));
        }
        page.resize(LOG_LEN, 0);
        page
    }
}

impl Target {
    pub(super) fn refresh_ana(&mut self, key: super::ControllerKey) {
        let controller = super::controller(&mut self.controllers, key);
        let Some(subsystem) = self.config.serving(controller) else { return };
        let port = controller.origin.port;
        let mut groups = BTreeMap::<u32, Group>::new();
        for namespace in subsystem.visible_to(&controller.host.nqn) {
            groups.entry(namespace.ana_group).or_default().nsids.push(namespace.nsid);
        }
        for (&id, group) in &mut groups {
            let is_changing = self
                .transitions
                .iter()
                .any(|it| (it.subsystem, it.port, it.group) == (subsystem.number, port, id));
            group.state = if is_changing { ana::CHANGE } else { subsystem.ana_state(id, port) as u8 };
        }
        if controller.ana.update(groups) {
            controller.raise(Event::AnaChanged, &mut self.outbox);
        }
    }

    pub(super) fn refresh_every_ana(&mut self) {
        for key in self.controllers.keys().copied().collect::<Vec<_>>() {
            self.refresh_ana(key);
        }
    }

    pub(super) fn end_transitions(&mut self, is_over: impl Fn(&Transition) -> bool) {
        if self.transitions.extract_if(.., |transition| is_over(transition)).count() > 0 {
            self.refresh_every_ana();
        }
    }
}
