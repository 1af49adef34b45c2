//! What a running target would have checked and done about a new or grown namespace.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use shunt_dataplane::config::{BackendConfig, Config, NamespaceConfig, Nqn, SubsystemConfig};
use shunt_dataplane::volumes::{self, Order};

/// A file or a pool that has been enlarged, and locked so that no target serves it. Dropping it undoes that.
pub struct Growth {
    /// None once it is to stay.
    undo: Option<Box<dyn FnOnce()>>,
}

impl Growth {
    fn new(undo: impl FnOnce() + 'static) -> Self {
        Self { undo: Some(Box::new(undo)) }
    }

    pub fn keep(mut self) {
        self.undo = None;
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        if let Some(undo) = self.undo.take() {
            undo();
        }
    }
}

#[derive(Default)]
pub struct Prepared {
    pub growth: Option<Growth>,
    pub warnings: Vec<String>,
}

/// Sees to it that the namespace will not stop the next start. The rest of the file is not held against it.
pub fn prepare(old: &Config, new: &Config, nqn: &Nqn, nsid: u32) -> Result<Prepared> {
    let namespace = find(new, nqn, nsid).expect("the edit has made it");
    let growth = match &namespace.backend {
        BackendConfig::File { path, size: Some(size) }
            if path.is_file() && find(old, nqn, nsid).is_some() =>
        {
            grow(path, *size).with_context(|| format!("{} cannot be resized", path.display()))?
        }
        BackendConfig::Pmem { path, size: Some(size) } if find(old, nqn, nsid).is_some() => {
            shunt_dataplane::pmem::grow(path, *size).map_err(anyhow::Error::msg)?.map(Growth::new)
        }
        // The next start does the rest.
        BackendConfig::Volume { drive, name, size } => {
            let listing = volumes::run(drive, &Order::List).map_err(|error| anyhow!("{error}"))?;
            let was =
                listing.volumes.iter().find(|volume| volume.name == *name).map_or(0, |it| it.size_bytes);
            ensure!(
                was <= *size,
                "volume {name} holds {was} bytes, and shrinking it to {size} would lose data"
            );
            let (wanted, free) = (size - was, listing.free_bytes);
            ensure!(wanted <= free, "volume {name} needs {wanted} more bytes, and {free} are free");
            None
        }
        _ => None,
    };
    let subsystems = vec![SubsystemConfig::open(nqn.clone(), vec![namespace.clone()])];
    let alone = Config { state_dir: new.state_dir.clone(), ..Config::new(Vec::new(), subsystems) };
    let warnings = shunt_dataplane::check(&alone).map_err(|error| anyhow!("{error}"))?.warnings;
    Ok(Prepared { growth, warnings })
}

fn find<'a>(config: &'a Config, nqn: &Nqn, nsid: u32) -> Option<&'a NamespaceConfig> {
    let subsystem = config.subsystems.iter().find(|subsystem| subsystem.nqn == *nqn)?;
    subsystem.namespaces.iter().find(|namespace| namespace.nsid == nsid)
}

fn grow(path: &Path, size: u64) -> Result<Option<Growth>> {
    if path.metadata()?.len() == size {
        return Ok(None);
    }
    let file = File::options().write(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => bail!("another process has it: `fuser -v` on it names the process"),
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    let was = file.metadata()?.len();
    ensure!(was <= size, "it holds {was} bytes, and shrinking it to {size} would lose data");
    let (own, resize) =
        (file.try_clone()?, |file: &File, len| file.set_len(len).and_then(|()| file.sync_all()));
    let growth = Growth::new(move || _ = resize(&own, was));
    resize(&file, size)?;
    Ok(Some(growth))
}
