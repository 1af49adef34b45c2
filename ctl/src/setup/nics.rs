//! The machine's Ethernet NICs.

use std::cmp::Reverse;
use std::path::Path;

use serde::Serialize;

use crate::sysfs::{attribute, link_name, names_in};

const ETHERNET: &str = "1";

#[derive(Serialize)]
pub struct Nic {
    pub name: String,
    pub mac: String,
    pub driver: String,
    pub megabits: Option<u32>,
    pub has_carrier: bool,
    pub has_default_route: bool,
    /// The bond or bridge that it is part of.
    pub master: Option<String>,
}

/// The best for storage comes first.
pub fn find(root: &Path) -> Vec<Nic> {
    let (folder, routes) = (root.join("sys/class/net"), attribute(root.join("proc/net/route")));
    let describe = |name: String| {
        let own = folder.join(&name);
        let is_wired = attribute(own.join("type")) == ETHERNET && !own.join("wireless").exists();
        let is_default = |line: &str| line.split_whitespace().take(2).eq([name.as_str(), "00000000"]);
        Some(Nic {
            driver: link_name(own.join("device/driver")).filter(|_| is_wired)?,
            mac: attribute(own.join("address")),
            megabits: attribute(own.join("speed")).parse().ok(),
            has_carrier: attribute(own.join("carrier")) == "1",
            has_default_route: routes.lines().any(is_default),
            master: link_name(own.join("master")),
            name,
        })
    };
    let mut nics: Vec<_> = names_in(&folder).into_iter().filter_map(describe).collect();
    nics.sort_by_key(|nic| {
        (nic.master.is_some(), !nic.has_carrier, Reverse(nic.megabits), nic.has_default_route)
    });
    nics
}

impl Nic {
    pub fn summary(&self) -> String {
        let mut facts = vec![self.driver.clone(), self.mac.clone()];
        facts.extend(self.megabits.map(|megabits| format!("{megabits} Mb/s")));
        facts.extend((!self.has_carrier).then(|| "no carrier".into()));
        facts.extend(self.has_default_route.then(|| "has the default route".into()));
        facts.extend(self.master.as_ref().map(|master| format!("part of {master}")));
        format!("{}: {}", self.name, facts.join(", "))
    }
}
