//! `prepare`: makes the machine ready for the configuration, each time that shunt is about to start.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_dataplane::config::{BackendConfig, Config, Interface};
use shunt_dataplane::diagnosis::Survey;

use super::layout::Layout;
use super::media::{self, backends, is_meant};
use super::network::port_nics;
use super::system::System;
use super::tuning;
use crate::config::Settings;
use crate::config::management::interface_text;
use crate::output;
use crate::setup::drive::{self, Machine};
use crate::setup::nics::{self, Nic};
use crate::sysfs::attribute;

/// For drivers to find their devices. What is still missing then is for `serve` to name.
const DEVICE_PATIENCE: Duration = Duration::from_secs(15);
/// Without a carrier, shunt cannot ask whether its address is taken.
const CARRIER_PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);

pub fn run(layout: &Layout, system: &dyn System) -> Result<()> {
    let (root, file) = (&layout.root, layout.config_file());
    let settings = Settings::load(Some(&file))?;
    media::refuse_fleeting(layout, &settings)?;
    let config = settings.target;
    wait(DEVICE_PATIENCE, || has_devices(root, &config));
    media::refuse_unfit(layout, &config)?;
    for nic in nics_of(root, &config) {
        system.bring_up(&nic.name)?;
    }
    output::print(drive::attach_for(root, &file)?)?;
    let survey = Survey::new(&config, &[]);
    output::print([
        tuning::reserve_hugepages(root, &config, &survey),
        tuning::isolate(root, system, &survey),
    ])?;
    wait(CARRIER_PATIENCE, || nics_of(root, &config).iter().all(|nic| nic.has_carrier));
    Ok(())
}

fn wait(patience: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !is_done() && Instant::now() < deadline {
        thread::sleep(POLL);
    }
}

pub fn is_named(nic: &Nic, interface: &Interface) -> bool {
    [&nic.name, &nic.mac].contains(&&interface_text(interface))
}

fn nics_of(root: &Path, config: &Config) -> Vec<Nic> {
    let (mut nics, named) = (nics::find(root), port_nics(config));
    nics.retain(|nic| named.iter().any(|interface| is_named(nic, interface)));
    nics
}

pub(super) fn has_devices(root: &Path, config: &Config) -> bool {
    let (nics, drives) = (nics::find(root), Machine::under(root).drives());
    // Until udev is done with a NIC, its name may change.
    let is_settled = |nic: &Nic| {
        let index = attribute(root.join("sys/class/net").join(&nic.name).join("ifindex"));
        root.join(format!("run/udev/data/n{index}")).exists()
    };
    let has_nic = |named: &&Interface| nics.iter().any(|nic| is_named(nic, named) && is_settled(nic));
    let has_medium = |backend: &BackendConfig| match backend {
        BackendConfig::Nvme { drive: named, .. } | BackendConfig::Volume { drive: named, .. } => drives
            .iter()
            .any(|drive| is_meant(drive, named) && (drive.is_on_vfio() || !drive.disks.is_empty())),
        BackendConfig::File { path, .. } | BackendConfig::Pmem { path, .. } => {
            path.strip_prefix("/dev").map_or(true, |node| root.join("dev").join(node).exists())
        }
        _ => true,
    };
    port_nics(config).iter().all(has_nic) && backends(config).all(has_medium)
}
