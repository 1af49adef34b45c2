//! Reads sysfs and procfs. What is missing, or closed to this user, reads as nothing.

use std::fs;
use std::path::Path;

/// The `class` of a PCI device that is an NVMe drive.
pub const NVME_CLASS: &str = "0x010802";

/// Without its line ending.
pub fn attribute(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).trim().into()
}

pub fn link_name(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_string_lossy().into_owned())
}

pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}
