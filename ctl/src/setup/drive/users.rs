//! What is using a device: a mount, swap, a device stacked on it, or a process.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use crate::sysfs::{attribute, names_in};

pub struct Users {
    mounts: String,
    swaps: String,
    /// By the node's path under `/dev`, a process that has it open.
    openers: HashMap<String, String>,
}

impl Users {
    pub fn read(root: &Path) -> Self {
        let (proc, mut openers) = (root.join("proc"), HashMap::new());
        for pid in names_in(&proc).into_iter().filter(|name| name.parse::<u32>().is_ok()) {
            for descriptor in fs::read_dir(proc.join(&pid).join("fd")).into_iter().flatten().flatten() {
                let Ok(target) = fs::read_link(descriptor.path()) else { continue };
                if let Some(node) = target.to_str().and_then(|target| target.strip_prefix("/dev/")) {
                    let name = || format!("process {pid} ({})", attribute(proc.join(&pid).join("comm")));
                    openers.entry(node.to_owned()).or_insert_with(name);
                }
            }
        }
        Self { mounts: attribute(proc.join("self/mountinfo")), swaps: attribute(proc.join("swaps")), openers }
    }

    pub fn opener(&self, node: &str) -> Option<String> {
        self.openers.get(node).map(|process| format!("{process} has /dev/{node} open"))
    }

    /// `folder` is the device's in sysfs.
    pub fn of_block_device(&self, name: &str, folder: &Path) -> Option<String> {
        let (number, node) = (attribute(folder.join("dev")), format!("/dev/{name}"));
        let mount = self.mounts.lines().find_map(|line| {
            let fields: Vec<_> = line.split(' ').collect();
            // btrfs shows a number of its own, and the root may be called /dev/root.
            let source = fields.iter().skip_while(|field| **field != "-").nth(2);
            let is_ours = fields.get(2) == Some(&number.as_str()) || source == Some(&node.as_str());
            fields.get(4).filter(|_| is_ours).map(|place| format!("{name} is mounted on {place}"))
        });
        let is_swap = self.swaps.lines().any(|line| line.split_whitespace().next() == Some(&node));
        mount
            .or_else(|| is_swap.then(|| format!("{name} is swap")))
            .or_else(|| {
                names_in(folder.join("holders")).first().map(|holder| format!("{name} is part of {holder}"))
            })
            .or_else(|| self.opener(name))
    }
}
