//! What the checks ask of sysfs and procfs, under a root that tests replace.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use crate::sysfs::{self, NVME_CLASS};

const PCI: &str = "sys/bus/pci/devices";

pub struct Machine {
    root: PathBuf,
}

impl Machine {
    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn text(&self, file: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.root.join(file)).ok()?).trim().into())
    }

    pub fn number<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.parse().ok()
    }

    /// The first word after `label`, on the line that begins with that.
    pub fn field(&self, file: &str, label: &str) -> Option<String> {
        let text = self.text(file)?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().find(|word| *word != ":").map(Into::into)
    }

    /// A list such as `0-3,8`.
    pub fn cpus(&self, file: &str) -> BTreeSet<usize> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(usize::from(first.parse::<u16>().ok()?)..=last.parse::<u16>().ok()?.into())
        };
        self.text(file).unwrap_or_default().split(',').filter_map(range).flatten().collect()
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        sysfs::names_in(self.root.join(folder))
    }

    pub fn driver(&self, device: &str) -> Option<String> {
        sysfs::link_name(self.root.join(device).join("driver"))
    }

    /// Each with its address and its folder.
    pub fn pci_devices(&self) -> impl Iterator<Item = (String, String)> {
        self.names_in(PCI).into_iter().map(|address| (address.clone(), format!("{PCI}/{address}")))
    }

    pub fn drives(&self) -> impl Iterator<Item = (String, String)> {
        self.pci_devices()
            .filter(|(_, folder)| self.text(&format!("{folder}/class")).as_deref() == Some(NVME_CLASS))
    }

    pub fn physical_nics(&self) -> Vec<String> {
        let mut names = self.names_in("sys/class/net");
        names.retain(|name| self.root.join(format!("sys/class/net/{name}/device")).exists());
        names
    }
}
