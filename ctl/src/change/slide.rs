//! Catches a deleted ram or null entry whose NSID has gone to the next one. They have no name but their place.

use std::collections::{BTreeMap, BTreeSet};

use shunt_dataplane::config::{BackendConfig, Config, NamespaceConfig, Nqn};
use toml_edit::DocumentMut;

use crate::config::Settings;

/// In every refusal of this kind.
pub const CAUSE: &str = "have no `nsid` or `uuid` to tell them apart";

/// The namespaces whose entries have neither `nsid` nor `uuid`.
#[derive(Default)]
pub struct Nameless(BTreeSet<(Nqn, u32)>);

impl Nameless {
    /// `config` is what `text` says.
    pub fn of(text: &str, config: &Config) -> Self {
        let Ok(document) = text.parse::<DocumentMut>() else { return Self::default() };
        let mut nameless = BTreeSet::new();
        for (position, subsystem) in config.subsystems.iter().enumerate() {
            for (index, namespace) in subsystem.namespaces.iter().enumerate() {
                let nsid =
                    || document.get("subsystem")?.get(position)?.get("namespace")?.get(index)?.get("nsid");
                if namespace.uuid.is_none() && nsid().is_none() {
                    nameless.insert((subsystem.nqn.clone(), namespace.nsid));
                }
            }
        }
        Self(nameless)
    }

    fn has(&self, nqn: &Nqn, namespace: &NamespaceConfig) -> bool {
        self.0.contains(&(nqn.clone(), namespace.nsid))
    }
}

pub fn look_alike(one: &NamespaceConfig, other: &NamespaceConfig) -> bool {
    use BackendConfig::{Null, Ram};
    matches!((&one.backend, &other.backend), (Ram { .. }, Ram { .. }) | (Null { .. }, Null { .. }))
}

pub fn refuse(old: &Config, was: &Nameless, new: &Settings, now: &Nameless) -> Result<(), String> {
    let old: BTreeMap<_, _> = old.subsystems.iter().map(|old| (&old.nqn, old)).collect();
    for (position, subsystem) in new.target.subsystems.iter().enumerate() {
        let nqn = &subsystem.nqn;
        let served = old.get(nqn).into_iter().flat_map(|old| &old.namespaces);
        let nsids: BTreeSet<_> = subsystem.namespaces.iter().map(|new| new.nsid).collect();
        let is_gone = |old: &&NamespaceConfig| !nsids.contains(&old.nsid);
        for gone in served.filter(is_gone).filter(|old| was.has(nqn, old)) {
            let may_be_it =
                |own: &NamespaceConfig| own.nsid < gone.nsid && now.has(nqn, own) && look_alike(own, gone);
            let Some(index) = subsystem.namespaces.iter().rposition(may_be_it) else { continue };
            let (stays, gone) = (subsystem.namespaces[index].nsid, gone.nsid);
            return Err(format!(
                "{}: NSID {stays} and NSID {gone} of {nqn} {CAUSE}, and this entry could be either: \
                 give it `nsid = {gone}` to keep that one's data, or `nsid = {stays}` to drop it",
                new.spot_of(position, index).unwrap_or_default()
            ));
        }
    }
    Ok(())
}
