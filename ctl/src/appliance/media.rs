//! Where the appliance refuses to keep a namespace, a key or its state.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use nix::sys::statvfs::FsFlags;
use shunt_dataplane::config::{self, BackendConfig, Config};

use super::layout::Layout;
use crate::config::Settings;
use crate::setup::drive::{Drive, Machine};
use crate::sysfs::link_name;

pub fn backends(config: &Config) -> impl Iterator<Item = &BackendConfig> {
    config.subsystems.iter().flat_map(|subsystem| &subsystem.namespaces).map(|namespace| &namespace.backend)
}

pub fn is_meant(drive: &Drive, named: &config::Drive) -> bool {
    match named {
        config::Drive::Pci(address) => drive.address == address.to_string(),
        config::Drive::Serial(serial) => drive.serial.as_ref() == Some(serial),
    }
}

/// The boot disk's idle slot and FAT partitions are not mounted, so nothing else would keep hosts off them.
pub fn refuse_unfit(layout: &Layout, config: &Config) -> Result<()> {
    let root = &layout.root;
    let nodes = ["disk", "boot", "config", "a", "b", "data"].map(|name| layout.run(name).canonicalize().ok());
    let (disk, drives) = (link_name(layout.run("disk")).unwrap_or_default(), Machine::under(root).drives());
    for backend in backends(config) {
        let name = match backend {
            BackendConfig::Nvme { drive: named, .. } | BackendConfig::Volume { drive: named, .. } => drives
                .iter()
                .find(|drive| is_meant(drive, named) && drive.disks.contains(&disk))
                .map(Drive::summary),
            BackendConfig::File { path, .. } | BackendConfig::Pmem { path, .. } => {
                let file = root.join(path.strip_prefix("/").unwrap_or(path));
                // The backend names a missing device, and never creates a file in its place.
                let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
                ensure!(
                    is_device || !is_in_memory(&file),
                    "{} is in memory, and would be gone at the next boot: mount a disk in /etc/shunt/storage.sh",
                    path.display()
                );
                let node = file.canonicalize().ok();
                (node.is_some() && nodes.contains(&node)).then(|| path.display().to_string())
            }
            _ => None,
        };
        if let Some(name) = name {
            bail!("{name} holds the appliance itself, and cannot be served: remove its namespace");
        }
    }
    Ok(())
}

/// Without a key file the next boot would serve nothing, from either slot. Without the state, hosts would see new disks.
pub fn refuse_fleeting(layout: &Layout, settings: &Settings) -> Result<()> {
    let keys = settings.keyring.files.iter().map(|file| (file, "move it to /etc/shunt"));
    let state = settings.target.state_dir.iter().map(|folder| (folder, "put `state_dir` in /data"));
    for (path, remedy) in keys.chain(state) {
        ensure!(
            !is_in_memory(&layout.root.join(path.strip_prefix("/").unwrap_or(path))),
            "{} is in memory, and would be gone at the next boot: {remedy}",
            path.display()
        );
    }
    Ok(())
}

/// The file need not exist yet. The only overlay that can be written is /var.
fn is_in_memory(file: &Path) -> bool {
    let is_device = |kind: fs::FileType| kind.is_block_device() || kind.is_char_device();
    let is_link_to_device = fs::metadata(file).is_ok_and(|found| is_device(found.file_type()));
    let holder = file.ancestors().find_map(|path| statfs(path).ok()).filter(|_| !is_link_to_device);
    holder.is_some_and(|holder| {
        [TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&holder.filesystem_type())
            && !holder.flags().contains(FsFlags::ST_RDONLY)
    })
}
