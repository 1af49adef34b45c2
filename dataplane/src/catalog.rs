//! What a target serves, with the identities that hosts see.

use std::path::Path;

use shunt_fabric::target::{self, Namespace, Subsystem};

use crate::backend::{DeviceInfo, identify, pmem, stored_size};
use crate::config::{
    AnaConfig, AnaState, BackendConfig, Config, NamespaceConfig, PortConfig, ReferralConfig, SubsystemConfig,
};
use crate::control::PortEntry;
use crate::state::{Entry, State, StateError};
use crate::stats::NamespaceStats;
use crate::{Error, Place};

/// A configured subsystem's number, and the handle and device of each of its namespaces.
pub(crate) struct Placed {
    pub number: usize,
    pub namespaces: Vec<(usize, DeviceInfo)>,
    /// The indices of those whose file has just been created.
    pub blank: Vec<usize>,
}

/// What is served, as the control plane and the statistics each see it, in the configuration's order.
pub(crate) struct Offer {
    pub fabric: target::Config,
    /// Each with its handle.
    pub namespaces: Vec<(usize, NamespaceStats)>,
    pub drives: Vec<OfferedDrive>,
    pub warnings: Vec<String>,
}

pub(crate) struct OfferedDrive {
    pub handle: usize,
    pub uuid: uuid::Uuid,
    pub has_lost_writes: bool,
}

impl Offer {
    /// Finds the namespaces that are at odds with `state`, as far as that shows without opening them.
    /// Returns warnings.
    pub fn check(config: &Config, state: &mut State) -> Result<Vec<String>, Error> {
        refuse_blank_pools(config, state)?;
        let mut warnings = Vec::new();
        for (position, subsystem) in config.subsystems.iter().enumerate() {
            let missing =
                subsystem.namespaces.iter().enumerate().filter(|(_, own)| missing_file(own).is_some());
            let blanks = refuse_blanks(config, position, missing.map(|(index, _)| index), state);
            let mut entries = Vec::new();
            let found: Vec<_> =
                subsystem.namespaces.iter().map(|own| identify(&own.backend, own.block_size)).collect();
            for (index, (namespace, found)) in subsystem.namespaces.iter().zip(&found).enumerate() {
                let Some((identity, block_size)) = found else { continue };
                entries.push((
                    index,
                    Entry { nsid: namespace.nsid, uuid: namespace.uuid, identity, block_size: *block_size },
                ));
            }
            let (indices, entries): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
            let resolved = state.resolve(subsystem.nqn.as_str(), subsystem.serial.as_deref(), &entries);
            warnings
                .extend(resolved.map_err(|error| locate(error, position, |entry| indices[entry]))?.warnings);
            blanks?;
        }
        Ok(warnings)
    }

    /// Gives everything its identity, which `state` must then save. `layout` and `ports` are in the
    /// configuration's order.
    pub fn new(
        config: &Config,
        layout: &[Placed],
        ports: &[PortEntry],
        state: &mut State,
    ) -> Result<Self, Error> {
        let (mut subsystems, mut described, mut drives) = (Vec::new(), Vec::new(), Vec::new());
        let mut warnings = Vec::new();
        state.serve_nothing();
        // The control plane refuses a number that is no port's.
        let number = |&index: &usize| ports.get(index).map_or(usize::MAX, |port| port.number);
        for (position, (subsystem, placed)) in config.subsystems.iter().zip(layout).enumerate() {
            // Judged before `resolve` makes every entry known, and told after its more exact refusals.
            let blanks = refuse_blanks(config, position, placed.blank.iter().copied(), state);
            // A new pool or volume has a new identity, which would hide the cause.
            let is_pool = |&index: &usize| {
                matches!(
                    subsystem.namespaces[index].backend,
                    BackendConfig::Pmem { .. } | BackendConfig::Volume { .. }
                )
            };
            refuse_blanks(config, position, placed.blank.iter().copied().filter(is_pool), state)?;
            let own = || subsystem.namespaces.iter().zip(&placed.namespaces);
            let entries = own().map(|(namespace, (_, device))| Entry {
                nsid: namespace.nsid,
                uuid: namespace.uuid,
                identity: &device.identity,
                block_size: device.block_size,
            });
            let identity = state
                .resolve(subsystem.nqn.as_str(), subsystem.serial.as_deref(), &entries.collect::<Vec<_>>())
                .map_err(|error| locate(error, position, |entry| entry))?;
            blanks?;
            warnings.extend(identity.warnings);
            let mut namespaces = Vec::new();
            for ((namespace, &(handle, ref device)), identity) in own().zip(&identity.namespaces) {
                if device.label.is_some() {
                    let uuid = identity.uuid;
                    state.note_drive(uuid, &namespace.backend, device);
                    drives.push(OfferedDrive { handle, uuid, has_lost_writes: state.has_lost_writes(uuid) });
                }
                namespaces.push(Namespace {
                    nsid: namespace.nsid,
                    block_size: device.block_size,
                    blocks: device.blocks,
                    uuid: identity.uuid.into_bytes(),
                    nguid: namespace.nguid.unwrap_or(identity.nguid),
                    volatile_cache: device.volatile_cache,
                    write_units: device.write_units,
                    handle,
                    read_only: namespace.read_only,
                    hosts: namespace.hosts.clone(),
                    ana_group: namespace.ana_group,
                    reservation: state.reservations.of(identity.uuid),
                });
                let stats = NamespaceStats {
                    subsystem: subsystem.nqn.to_string(),
                    nsid: namespace.nsid,
                    uuid: identity.uuid.to_string(),
                    backend: namespace.backend.name().to_owned(),
                    drive: device.label.as_ref().map(|label| label.serial.clone()),
                    size_bytes: device.blocks * u64::from(device.block_size),
                    block_size: device.block_size,
                    ..NamespaceStats::default()
                };
                described.push((handle, stats));
            }
            subsystems.push(Subsystem {
                nqn: subsystem.nqn.clone(),
                serial: identity.serial,
                allow_any_host: subsystem.allow_any_host,
                hosts: subsystem.hosts.clone(),
                host_keys: subsystem.host_keys.clone(),
                number: placed.number,
                ports: subsystem.ports.as_ref().map(|own| own.iter().map(number).collect()),
                ana: subsystem.ana.iter().map(|own| ana(own, number(&own.port))).collect(),
                controller_ids: subsystem.controller_ids.clone(),
                namespaces,
            });
        }
        let fabric = target::Config {
            ports: ports.iter().map(|entry| entry.number).zip(config.ports.iter().map(port)).collect(),
            subsystems,
            referrals: config.referrals.iter().map(referral).collect(),
            first_controller_id: state.controller_cursor(),
        };
        fabric.check().map_err(Error::general)?;
        Ok(Self { fabric, namespaces: described, drives, warnings })
    }
}

pub(crate) fn missing_file(namespace: &NamespaceConfig) -> Option<&Path> {
    namespace.backend.path().filter(|path| path.symlink_metadata().is_err())
}

/// `config` with each file that hosts know at its whole size, and a warning for each that has outgrown its entry.
/// A kill during a resize leaves one so, and hosts may have written to the new blocks.
pub(crate) fn with_grown_files(config: &Config, state: &State) -> (Config, Vec<String>) {
    let (mut config, mut warnings) = (config.clone(), Vec::new());
    for SubsystemConfig { nqn, namespaces, .. } in &mut config.subsystems {
        for NamespaceConfig { nsid, uuid, backend, .. } in namespaces {
            if let Some(found) = stored_size(backend)
                && let BackendConfig::File { path, size: Some(size) }
                | BackendConfig::Pmem { path, size: Some(size) } = backend
                && found > *size
                && state.is_known(nqn.as_str(), *nsid, *uuid)
            {
                warnings.push(format!(
                    "{nqn} namespace {nsid}: {path:?} has grown to {found} bytes, which are all served, \
                     and `size` says {size}: correct `size`, or repeat the resize"
                ));
                *size = found;
            }
        }
    }
    (config, warnings)
}

/// Comes before anything is opened, as a pool that has been made on a device cannot be taken back.
pub(crate) fn refuse_blank_pools(config: &Config, state: &State) -> Result<(), Error> {
    config.subsystems.iter().enumerate().try_for_each(|(position, subsystem)| {
        let is_blank = |&index: &usize| {
            matches!(&subsystem.namespaces[index].backend, BackendConfig::Pmem { path, .. } if pmem::is_blank(path))
        };
        refuse_blanks(config, position, (0..subsystem.namespaces.len()).filter(is_blank), state)
    })
}

/// A file that is gone, as when its filesystem is not mounted, must not come back empty as the same disk.
fn refuse_blanks(
    config: &Config,
    subsystem: usize,
    blank: impl Iterator<Item = usize>,
    state: &State,
) -> Result<(), Error> {
    let own = &config.subsystems[subsystem];
    for namespace in blank {
        let NamespaceConfig { nsid, uuid, ref backend, .. } = own.namespaces[namespace];
        let holder = if let BackendConfig::Pmem { .. } = backend { "pool" } else { backend.name() };
        if state.is_known(own.nqn.as_str(), nsid, uuid) {
            let message = format!(
                "NSID {nsid} of {} is a disk that hosts know, and its {holder} is missing: \
                 mount or restore it, or give the entry a new `uuid` to start empty",
                own.nqn
            );
            return Err(Error::at(Place::Namespace { subsystem, namespace }, message));
        }
    }
    Ok(())
}

fn ana(&AnaConfig { group, state, .. }: &AnaConfig, port: usize) -> target::Ana {
    let state = match state {
        AnaState::Optimized => target::AnaState::Optimized,
        AnaState::NonOptimized => target::AnaState::NonOptimized,
        AnaState::Inaccessible => target::AnaState::Inaccessible,
        AnaState::PersistentLoss => target::AnaState::PersistentLoss,
    };
    target::Ana { group, port, state }
}

fn port(port: &PortConfig) -> target::Port {
    target::Port {
        address: (port.address, port.port).into(),
        owns_address: port.xdp().is_some(),
        transport: port.host_transport().into(),
        tls: port.tls,
    }
}

fn referral(&ReferralConfig { transport, address, ref nqn, tls }: &ReferralConfig) -> target::Referral {
    target::Referral { transport: transport.into(), address, nqn: nqn.clone(), tls }
}

/// `position` finds an entry among the subsystem's namespaces.
fn locate(error: StateError, subsystem: usize, position: impl Fn(usize) -> usize) -> Error {
    match error {
        StateError::Store(message) => Error::at(Place::StateDir, message),
        StateError::Namespace { index, message } => {
            Error::at(Place::Namespace { subsystem, namespace: position(index) }, message)
        }
    }
}
