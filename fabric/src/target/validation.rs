//! The configurations, and the changes from one to another, that the target refuses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use shunt_nvme_spec::fabrics::MAX_CONTROLLER_ID;

use super::{Config, Namespace, Port, Subsystem, Target};
use crate::Nqn;
use crate::limits::{MAX_ANA_GROUP, MAX_NSID, MAX_REFERRALS, MAX_UNFINISHED_CHANGES};

const BLOCK_SIZES: RangeInclusive<u32> = 512..=65536;
const MAX_SERIAL_LEN: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("controller ids must be a range within 1 to {MAX_CONTROLLER_ID}")]
    ControllerIds,
    #[error("subsystem {0}: the name is already in use")]
    DuplicateSubsystem(Nqn),
    #[error("subsystem {0}: a serial number is 1 to {MAX_SERIAL_LEN} printable ASCII characters")]
    Serial(Nqn),
    #[error("subsystem {0}: namespace id {1} is not within 1 to {MAX_NSID}")]
    NamespaceId(Nqn, u32),
    #[error("subsystem {0}: namespace id {1} is used twice")]
    DuplicateNamespace(Nqn, u32),
    #[error("subsystem {0}, namespace {1}: the block size must be a power of two from 512 to 65536")]
    BlockSize(Nqn, u32),
    #[error("subsystem {0}, namespace {1}: it has no blocks")]
    Empty(Nqn, u32),
    #[error("subsystem {0}, namespace {1}: its UUID or NGUID is zero, or is another namespace's")]
    Identity(Nqn, u32),
    #[error("subsystem {0}: ANA group {1} is not within 1 to {MAX_ANA_GROUP}")]
    AnaGroup(Nqn, u32),
    #[error("subsystem {0}: ANA group {1} has two states on one port")]
    DuplicateAna(Nqn, u32),
    #[error("subsystem {0}: it names a port that does not exist")]
    Port(Nqn),
    #[error("subsystem {0}: its number is another subsystem's, or has changed")]
    Number(Nqn),
    #[error("subsystem {0}, namespace {1}: its handle is another namespace's")]
    Handle(Nqn, u32),
    #[error("subsystem {0}, namespace {1}: its saved reservation contradicts itself")]
    Reservation(Nqn, u32),
    #[error("subsystem {0}, namespace {1}: its UUID, NGUID and block size cannot change; remove it first")]
    Replaced(Nqn, u32),
    #[error("there are more than {MAX_REFERRALS} referrals")]
    TooManyReferrals,
    #[error("{MAX_UNFINISHED_CHANGES} earlier changes still wait for commands to finish")]
    TooManyChanges,
}

impl Config {
    /// Finds what [`Target::new`] would refuse.
    pub fn check(&self) -> Result<(), ConfigError> {
        let mut ranges = self.subsystems.iter().filter_map(|subsystem| subsystem.controller_ids.as_ref());
        if !ranges.all(are_valid) {
            return Err(ConfigError::ControllerIds);
        }
        if self.referrals.len() > MAX_REFERRALS {
            return Err(ConfigError::TooManyReferrals);
        }
        let (mut numbers, mut handles) = (BTreeSet::new(), BTreeSet::new());
        let mut names = BTreeSet::from([Nqn::discovery()]);
        let mut uuids = BTreeSet::from([[0; 16]]);
        let mut nguids = uuids.clone();
        for subsystem in &self.subsystems {
            if !names.insert(subsystem.nqn.clone()) {
                return Err(ConfigError::DuplicateSubsystem(subsystem.nqn.clone()));
            }
            if !numbers.insert(subsystem.number) {
                return Err(ConfigError::Number(subsystem.nqn.clone()));
            }
            subsystem.check_paths(&self.ports)?;
            subsystem.check()?;
            for namespace in &subsystem.namespaces {
                if !uuids.insert(namespace.uuid) || !nguids.insert(namespace.nguid) {
                    return Err(ConfigError::Identity(subsystem.nqn.clone(), namespace.nsid));
                }
                if !handles.insert(namespace.handle) {
                    return Err(ConfigError::Handle(subsystem.nqn.clone(), namespace.nsid));
                }
            }
        }
        Ok(())
    }
}

impl Subsystem {
    fn check_paths(&self, ports: &BTreeMap<usize, Port>) -> Result<(), ConfigError> {
        let mut named = self.ports.iter().flatten().chain(self.ana.iter().map(|ana| &ana.port));
        if named.any(|port| !ports.contains_key(port)) {
            return Err(ConfigError::Port(self.nqn.clone()));
        }
        let mut groups =
            self.ana.iter().map(|ana| ana.group).chain(self.namespaces.iter().map(|it| it.ana_group));
        if let Some(group) = groups.find(|group| !(1..=MAX_ANA_GROUP).contains(group)) {
            return Err(ConfigError::AnaGroup(self.nqn.clone(), group));
        }
        let mut seen = BTreeSet::new();
        let repeated = self.ana.iter().find(|ana| !seen.insert((ana.group, ana.port)));
        repeated.map_or(Ok(()), |ana| Err(ConfigError::DuplicateAna(self.nqn.clone(), ana.group)))
    }

    fn check(&self) -> Result<(), ConfigError> {
        if !Self::is_serial(&self.serial) {
            return Err(ConfigError::Serial(self.nqn.clone()));
        }
        let mut nsids = BTreeSet::new();
        for &Namespace { nsid, block_size, blocks, ref reservation, .. } in &self.namespaces {
            let error = if !(1..=MAX_NSID).contains(&nsid) {
                ConfigError::NamespaceId
            } else if !nsids.insert(nsid) {
                ConfigError::DuplicateNamespace
            } else if !block_size.is_power_of_two() || !BLOCK_SIZES.contains(&block_size) {
                ConfigError::BlockSize
            } else if blocks == 0 {
                ConfigError::Empty
            } else if reservation.as_ref().is_some_and(|saved| !saved.is_consistent()) {
                ConfigError::Reservation
            } else {
                continue;
            };
            return Err(error(self.nqn.clone(), nsid));
        }
        Ok(())
    }

    pub fn is_serial(text: &str) -> bool {
        (1..=MAX_SERIAL_LEN).contains(&text.len()) && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
    }
}

impl Target {
    /// Refuses what would send a host's commands to other data than it means.
    pub(super) fn check_succession(&self, new: &Config) -> Result<(), ConfigError> {
        if self.changes.len() >= MAX_UNFINISHED_CHANGES {
            return Err(ConfigError::TooManyChanges);
        }
        let owners: BTreeMap<_, _> = self.config.namespaces().map(|it| (it.handle, it.uuid)).collect();
        let names: BTreeSet<_> = self.config.subsystems.iter().map(|old| &old.nqn).collect();
        for subsystem in &new.subsystems {
            let (nqn, number) = (&subsystem.nqn, subsystem.number);
            let old = self.config.subsystem(number);
            if old.map_or(names.contains(nqn), |old| old.nqn != *nqn)
                || self.changes.iter().any(|change| change.removed_subsystems.contains(&number))
            {
                return Err(ConfigError::Number(nqn.clone()));
            }
            for namespace in &subsystem.namespaces {
                let identity = |it: &Namespace| (it.uuid, it.nguid, it.block_size);
                let before = old.and_then(|old| old.namespace(namespace.nsid));
                if before.is_some_and(|before| identity(before) != identity(namespace)) {
                    return Err(ConfigError::Replaced(nqn.clone(), namespace.nsid));
                }
                if owners.get(&namespace.handle).is_some_and(|&uuid| uuid != namespace.uuid)
                    || self
                        .changes
                        .iter()
                        .any(|change| change.removed_namespaces.contains_key(&namespace.handle))
                {
                    return Err(ConfigError::Handle(nqn.clone(), namespace.nsid));
                }
            }
        }
        Ok(())
    }
}

fn are_valid(ids: &RangeInclusive<u16>) -> bool {
    !ids.is_empty() && *ids.start() != 0 && *ids.end() <= MAX_CONTROLLER_ID
}
