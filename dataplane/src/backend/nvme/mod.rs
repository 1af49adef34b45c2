//! A namespace on a drive of the VFIO driver.

mod admin;
mod bay;
mod cache;
mod desk;
mod inspection;
mod keeper;
mod known;
mod lease;
mod queue;
mod warden;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shunt_netstack::Region;
use shunt_nvme_pcie::{Addressing, Controller, Mapping, Namespace, OpenError, Queues, Sysfs, Vfio};

use self::admin::Admin;
#[cfg(feature = "sim")]
pub(super) use self::bay::Found;
use self::bay::VfioBay;
pub(super) use self::bay::{Absence, Bay, Pause};
use self::inspection::{Inspection, Running, Verdict};
pub(super) use self::keeper::{Keeper, Visit};
pub(crate) use self::known::KnownDrive;
pub(crate) use self::lease::Lease;
pub(super) use self::queue::Queue;
use self::warden::Warden;
use super::volumes::{VolumeQueue, Volumes};
use super::{BackendSeed, Device, DeviceInfo};
use crate::config::Drive;

/// The one address space of all drives.
#[derive(Default)]
pub(super) struct Drives {
    vfio: Arc<Mutex<Vfio>>,
    /// Shared with every open drive.
    regions: Regions,
}

/// Each mapping is first, and so goes before its memory.
type Regions = Arc<Mutex<Vec<(Mapping, Arc<Region>)>>>;

/// What a namespace asks of its drive.
pub(super) struct Wanted<'a> {
    pub queues: Queues,
    pub nsid: Option<u32>,
    pub block_size: Option<u32>,
    pub read_only: bool,
    /// What hosts know it to be. With this, a drive that is missing or is another is waited for.
    pub known: Option<&'a KnownDrive>,
    /// The last of the queues is then for their table.
    pub for_volumes: bool,
}

impl Wanted<'_> {
    pub fn on_cores(cores: usize) -> Self {
        let queues = Queues::for_cores(cores.try_into().unwrap_or(u16::MAX));
        Self { queues, nsid: None, block_size: None, read_only: false, known: None, for_volumes: false }
    }

    pub fn for_volumes(cores: usize) -> Self {
        Self { for_volumes: true, ..Self::on_cores(cores + 1) }
    }

    fn cores(&self) -> u16 {
        self.queues.pairs - u16::from(self.for_volumes)
    }
}

impl Drives {
    pub fn open(&mut self, drive: &Drive, wanted: &Wanted) -> Result<Device, String> {
        let bay = Box::new(VfioBay::new(drive.clone(), Arc::clone(&self.vfio), Arc::clone(&self.regions)));
        let opened = {
            let vfio = &mut *self.vfio();
            bay::locate(vfio, drive).and_then(|address| Ok((address, vfio.open(address, wanted.queues)?)))
        };
        match (opened, wanted.known) {
            (Ok((address, controller)), _) => {
                let mut device = device(controller, format!("drive {address}"), wanted, bay)?;
                device.volumes.iter_mut().for_each(|volumes| volumes.address = Some(address));
                Ok(device)
            }
            (Err(error), Some(known)) if error.is_outage() => Ok(awaited(known, error.into(), wanted, bay)),
            (Err(error), _) => Err(error.to_string()),
        }
    }

    #[allow(unsafe_code)]
    pub fn map_region(&mut self, region: &Arc<Region>) -> Result<(), String> {
        // SAFETY: the region is kept for as long as the mapping, and a `Queue` holds the frames of every
        // command until the drive has let go of them.
        let mapping = unsafe { self.vfio().map(region.iova(), region.as_ptr(), region.size()) };
        let mapping = mapping.map_err(|error| error.to_string())?;
        self.regions.lock().unwrap_or_else(PoisonError::into_inner).push((mapping, region.clone()));
        Ok(())
    }

    fn vfio(&self) -> MutexGuard<'_, Vfio> {
        self.vfio.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Serves one namespace of a running drive, by default its first.
pub(super) fn device(
    controller: Controller,
    name: String,
    wanted: &Wanted,
    bay: Box<dyn Bay>,
) -> Result<Device, String> {
    // In both cases the refusal says more than a failure to shut down would.
    if let Some(known) = wanted.known
        && let Err(absence) = known.recognise(&controller)
    {
        let _ = controller.shut_down();
        return Ok(awaited(known, absence, wanted, bay));
    }
    let namespace = match choose_namespace(&controller, wanted.nsid, wanted.block_size, wanted.read_only) {
        Ok(namespace) => namespace,
        Err(refusal) => {
            let _ = controller.shut_down();
            return Err(format!("{name}: {refusal}"));
        }
    };
    let (drive, known) = (controller.info(), KnownDrive::of(&controller, &namespace));
    let pointers = match drive.addressing {
        Addressing::Prp => "PRPs only",
        Addressing::DwordSgl => "dword-aligned SGLs",
        Addressing::ByteSgl => "SGLs",
    };
    let info = known.info(drive.volatile_cache, format!("{name} ({}), {pointers}", known.label.identity()));
    let blame = |error| format!("{name}: {error}");
    let (mut drive, pause) =
        (Running::new(controller, namespace, wanted.for_volumes).map_err(blame)?, bay.pause());
    if !wanted.for_volumes {
        drive = match inspect(Inspection::new(drive).map_err(blame)?, &pause) {
            (drive, Ok(_)) => drive,
            (drive, Err(Absence::Stranger(_))) => {
                let _ = drive.controller.shut_down();
                return Err(format!(
                    "{name} has volumes, so it cannot be served whole: `shunt volume list` shows them"
                ));
            }
            (drive, Err(Absence::Missing(error) | Absence::Broken(error))) => {
                drop(drive);
                let known = wanted.known.ok_or_else(|| blame(error.clone()))?;
                return Ok(awaited(known, Absence::Broken(error), wanted, bay));
            }
        };
    }
    let (warden, leases) = Warden::serving(drive, known, wanted, bay);
    Ok(assemble(warden, leases.into_iter().map(Some), (info, name), pause))
}

fn inspect(inspection: Box<Inspection>, pause: &Pause) -> (Running, Verdict) {
    let mut progress = inspection.step(0);
    loop {
        match progress {
            ControlFlow::Break(outcome) => return outcome,
            ControlFlow::Continue(inspection) => progress = inspection.step(pause()),
        }
    }
}

/// A namespace as hosts know it, whose drive is not there.
pub(super) fn awaited(known: &KnownDrive, absence: Absence, wanted: &Wanted, bay: Box<dyn Bay>) -> Device {
    let name = format!("drive {}", known.label.serial);
    let info = known.info(true, format!("{}, which is not there", known.label.identity()));
    let (pause, warden) = (bay.pause(), Warden::awaiting(absence, known.clone(), wanted, bay));
    assemble(warden, (0..wanted.cores()).map(|_| None), (info, name), pause)
}

fn assemble(
    warden: Warden,
    leases: impl Iterator<Item = Option<Lease>>,
    (info, name): (DeviceInfo, String),
    pause: Pause,
) -> Device {
    let published = warden.ledger.as_ref().map(|ledger| ledger.published.clone());
    let seed = |lease| -> BackendSeed {
        let (cache, name, published) = (Arc::clone(&warden.cache), name.clone(), published.clone());
        let DeviceInfo { volatile_cache: hosts_flush, block_size, .. } = info;
        Box::new(move || match (Queue::new(lease, cache, hosts_flush, name), published) {
            (queue, Some(published)) => Box::new(VolumeQueue::new(queue, published, block_size)),
            (queue, None) => Box::new(queue),
        })
    };
    let backends = leases.map(seed).collect();
    let admin = Arc::new(Admin::new(warden, name));
    let (upkeep, keeper) =
        (Arc::new(Arc::downgrade(&admin)), Keeper { admin: Arc::downgrade(&admin), pause });
    let volumes = published.map(|published| Volumes { keeper, info: info.clone(), address: None, published });
    Device { info, backends, upkeep, close: Box::new(move || admin.shut_down()), volumes }
}

fn choose_namespace(
    controller: &Controller,
    wanted: Option<u32>,
    block_size: Option<u32>,
    read_only: bool,
) -> Result<Namespace, String> {
    let first = controller
        .namespace_ids()
        .next()
        .ok_or("it has no namespace: make one with `nvme create-ns` while the kernel has the drive")?;
    let nsid = wanted.unwrap_or(first);
    if controller.namespace_ids().all(|own| own != nsid) {
        let own: Vec<_> = controller.namespace_ids().map(|own| own.to_string()).collect();
        return Err(format!("it has no namespace {nsid}: set `drive_nsid` to one of {}", own.join(", ")));
    }
    let namespace = controller.namespace(nsid).map_err(|error| error.to_string())?;
    if namespace.write_protected && !read_only {
        return Err(format!("namespace {nsid} is write protected: lift that, or set `read_only`"));
    }
    match block_size {
        Some(wanted) if wanted != namespace.block_size() => Err(format!(
            "its blocks have {} bytes, not {wanted}: remove `block_size`",
            namespace.block_size()
        )),
        _ => Ok(namespace),
    }
}

/// Asks only the kernel: to learn more from a drive is to reset it.
pub(super) fn probe(drive: &Drive) -> Result<String, OpenError> {
    let sysfs = Sysfs::default();
    match drive {
        Drive::Pci(address) => match sysfs.probe(*address) {
            Ok(()) => Ok(format!("drive {address}, ready for VFIO")),
            Err(OpenError::InUse { .. }) => Ok(format!("drive {address}, now in use by another process")),
            Err(error) => Err(error),
        },
        Drive::Serial(serial) => sysfs.probe_serial(serial).map(|candidates| {
            format!("drive {serial:?}, to be looked for among the {} on VFIO", candidates.len())
        }),
    }
}
