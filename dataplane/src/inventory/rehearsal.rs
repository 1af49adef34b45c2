//! What a change would be refused for, as far as that shows without opening or growing anything.

use super::{Inventory, rules};
use crate::backend;
use crate::config::{BackendConfig, Config, SubsystemConfig};
use crate::runtime::check_additions;
use crate::{Error, Place};

impl Inventory {
    /// Returns warnings.
    pub fn rehearse(&self, config: &Config) -> Result<Vec<String>, Error> {
        self.rehearse_some(config, |_| true)
    }

    /// Comes before a change, as a pool that has been made on a device cannot be taken back.
    pub fn rehearse_new_pools(&self, config: &Config) -> Result<(), Error> {
        self.rehearse_some(config, |backend| {
            matches!(backend, BackendConfig::Pmem { path, .. } if path.exists() && backend::pmem::is_blank(path))
        }).map(drop)
    }

    fn rehearse_some(
        &self,
        config: &Config,
        is_meant: impl Fn(&BackendConfig) -> bool,
    ) -> Result<Vec<String>, Error> {
        rules::refuse_fixed(&self.config, config)?;
        let (kept, mut warnings) = (rules::kept(self, config)?, Vec::new());
        for (position, (subsystem, kept)) in config.subsystems.iter().zip(kept).enumerate() {
            for (index, (namespace, handle)) in subsystem.namespaces.iter().zip(kept.handles).enumerate() {
                let was = handle.map(|handle| &self.devices[&handle].backend);
                let verdict = match (was, &namespace.backend) {
                    (_, backend) if !is_meant(backend) => Ok(()),
                    (None, _) => {
                        let own = SubsystemConfig::open(subsystem.nqn.clone(), vec![namespace.clone()]);
                        let state_dir = config.state_dir.clone();
                        let alone = Config { state_dir, ..Config::new(Vec::new(), vec![own]) };
                        check_additions(&alone)
                            .map(|found| warnings.extend(found))
                            .map_err(|error| error.to_string())
                    }
                    (Some(BackendConfig::Ram { size: old }), BackendConfig::Ram { size }) if size > old => {
                        let more = BackendConfig::Ram { size: size - old };
                        backend::probe(&more, namespace.block_size, false)
                            .map(drop)
                            .map_err(|error| error.to_string())
                    }
                    _ => Ok(()),
                };
                let place = Place::Namespace { subsystem: position, namespace: index };
                verdict.map_err(|error| Error::at(place, error))?;
            }
        }
        Ok(warnings)
    }
}
