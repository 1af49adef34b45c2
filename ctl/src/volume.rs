//! `shunt volume`: through the running target, or else on the drive itself.

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use shunt_dataplane::config::{BackendConfig, Drive, Nqn};
use shunt_dataplane::volumes::{self, Listing, Order};

use crate::change::{self, Change, Size, size};
use crate::config::Settings;
use crate::control::{self, NotRunning, Request};
use crate::flags::Common;
use crate::{output, text};

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make a volume that reads as zeros; `shunt namespace add` serves it
    Create {
        #[command(flatten)]
        volume: Named,
        /// Such as 100GiB
        #[arg(value_parser = size)]
        size: Size,
        /// Take a drive that holds other data, and destroy that
        #[arg(long)]
        erase: bool,
    },
    /// Grow a volume, and its namespace if it has one
    Grow {
        #[command(flatten)]
        volume: Named,
        /// The new size, such as 200GiB
        #[arg(value_parser = size)]
        size: Size,
    },
    /// Free a volume that is in no namespace, and lose its data
    Delete(Named),
    /// Show the volumes and the free space of drives
    List {
        /// A serial number or a PCI address [default: those of the file's volumes]
        #[arg(value_name = "DRIVE")]
        drives: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct Named {
    /// The drive's serial number or PCI address
    drive: String,
    /// The volume's name
    #[arg(value_parser = |name: &str| volumes::check_name(name).map(|()| name.to_owned()))]
    name: String,
    #[command(flatten)]
    common: Common,
}

/// The file, and the target that serves it.
struct Site(Settings);

impl Site {
    fn load(common: &Common) -> Result<Self> {
        Ok(Self(Settings::load(common.file.if_any())?))
    }

    fn order(&self, drive: &str, order: Order) -> Result<Listing> {
        match control::call(
            &self.0.control_socket,
            Request::Volumes { drive: drive.into(), order: order.clone() },
        ) {
            Err(error) if error.is::<NotRunning>() => {
                volumes::run(&Drive::named(drive), &order).map_err(|error| anyhow!("{error}"))
            }
            answer => answer,
        }
    }

    /// Each namespace's subsystem, NSID and backend.
    fn entries(&self) -> impl Iterator<Item = (&Nqn, u32, &BackendConfig)> {
        let subsystems = self.0.target.subsystems.iter();
        subsystems.flat_map(|own| own.namespaces.iter().map(|entry| (&own.nqn, entry.nsid, &entry.backend)))
    }

    fn namespace_of(&self, listing: &Listing, volume: &str) -> Option<(&Nqn, u32)> {
        let is_it = |backend: &BackendConfig| matches!(backend, BackendConfig::Volume { drive, name, .. } if name == volume && listing.is_of(drive));
        self.entries().find(|(_, _, backend)| is_it(backend)).map(|(nqn, nsid, _)| (nqn, nsid))
    }

    /// A drive that the file serves whole is no running target's to refuse while there is none.
    fn refuse_whole(&self, name: &str) -> Result<()> {
        let found = self.order(name, Order::List).ok();
        let is_it =
            |drive: &Drive| *drive == Drive::named(name) || found.as_ref().is_some_and(|it| it.is_of(drive));
        match self
            .entries()
            .find(|(.., backend)| matches!(backend, BackendConfig::Nvme { drive, .. } if is_it(drive)))
        {
            Some((nqn, nsid, _)) => {
                bail!("drive {name} is namespace {nsid} of {nqn}, whole: remove that first")
            }
            None => Ok(()),
        }
    }

    fn print(&self, listings: &[Listing], is_json: bool) -> Result<()> {
        if is_json {
            let drives = listings.iter().map(|listing| {
                let mut drive = json!(listing);
                for (volume, entry) in
                    listing.volumes.iter().zip(drive["volumes"].as_array_mut().into_iter().flatten())
                {
                    let (nqn, nsid) = self.namespace_of(listing, &volume.name).unzip();
                    (entry["subsystem"], entry["nsid"]) = (json!(nqn.map(Nqn::as_str)), json!(nsid));
                }
                drive
            });
            return output::print([json!({ "drives": Vec::from_iter(drives) }).to_string()]);
        }
        output::print(listings.iter().flat_map(|listing| {
            let rows = listing.volumes.iter().map(|volume| {
                let served =
                    self.namespace_of(listing, &volume.name).map(|(nqn, nsid)| format!("{nsid} of {nqn}"));
                [
                    volume.name.clone(),
                    text::bytes(volume.size_bytes as f64),
                    volume.uuid.to_string(),
                    served.unwrap_or("none".into()),
                ]
            });
            let table = text::table(["Volume", "Size", "UUID", "Namespace"], rows);
            [space(listing)].into_iter().chain(table.into_iter().filter(|_| !listing.volumes.is_empty()))
        }))
    }

    fn report(&self, listing: Listing, Named { name, common, .. }: &Named, news: &str) -> Result<()> {
        if common.json {
            return self.print(&[listing], true);
        }
        output::print([format!("volume {name} {news}"), space(&listing)])
    }
}

fn space(Listing { serial, free_bytes, capacity_bytes, volumes, .. }: &Listing) -> String {
    let [free, capacity] = [free_bytes, capacity_bytes].map(|&bytes| text::bytes(bytes as f64));
    format!(
        "drive {serial}: {free} of {capacity} free, {} volume{}",
        volumes.len(),
        if volumes.len() == 1 { "" } else { "s" }
    )
}

pub fn run(command: &VolumeCommand) -> Result<()> {
    match command {
        VolumeCommand::Create { volume: volume @ Named { drive, name, common }, size, erase } => {
            let site = Site::load(common)?;
            site.refuse_whole(drive)?;
            let listing =
                site.order(drive, Order::Create { name: name.clone(), size: size.bytes, erase: *erase })?;
            site.report(listing, volume, &format!("holds {} bytes", size.bytes))
        }
        VolumeCommand::Grow { volume: volume @ Named { drive, name, common }, size } => {
            let site = Site::load(common)?;
            let mut listing = site.order(drive, Order::List)?;
            if let Some((nqn, nsid)) = site.namespace_of(&listing, name) {
                change::run(&Change::quiet_resize(common.file.required()?, nqn.clone(), nsid, size.clone()))?;
                listing = site.order(drive, Order::List)?;
            }
            if listing.volumes.iter().all(|own| (&own.name, own.size_bytes) != (name, size.bytes)) {
                listing = site.order(drive, Order::Grow { name: name.clone(), size: size.bytes })?;
            }
            site.report(listing, volume, &format!("holds {} bytes", size.bytes))
        }
        VolumeCommand::Delete(volume @ Named { drive, name, common }) => {
            let site = Site::load(common)?;
            if let Some((nqn, nsid)) = site.namespace_of(&site.order(drive, Order::List)?, name) {
                bail!("volume {name} is namespace {nsid} of {nqn}: `shunt namespace remove` comes first");
            }
            site.report(site.order(drive, Order::Delete { name: name.clone() })?, volume, "is deleted")
        }
        VolumeCommand::List { drives, common } => {
            let (site, mut listings) = (Site::load(common)?, Vec::<Listing>::new());
            let with_volumes =
                site.entries().filter(|(.., backend)| matches!(backend, BackendConfig::Volume { .. }));
            let configured = with_volumes
                .filter_map(|(.., backend)| backend.drive().cloned())
                .filter(|_| drives.is_empty());
            let (mut tried, mut faults) = (Vec::new(), 0);
            for drive in drives.iter().map(|name| Drive::named(name)).chain(configured) {
                if tried.contains(&drive) || listings.iter().any(|listing| listing.is_of(&drive)) {
                    continue;
                }
                match site.order(&drive.to_string(), Order::List) {
                    Ok(listing) => listings.push(listing),
                    Err(error) => {
                        output::remark(&format!("error: {error:#}"));
                        faults += 1;
                    }
                }
                tried.push(drive);
            }
            ensure!(!tried.is_empty() || common.json, "the file has no volume: name a drive");
            site.print(&listings, common.json)?;
            ensure!(faults == 0, "{faults} of {} drives could not be listed", tried.len());
            Ok(())
        }
    }
}
