//! `shunt limit`

use std::num::NonZeroU64;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use shunt_dataplane::config::{Limit, Nqn};
use toml_edit::{TableLike, Value};

use super::arguments::{Admission, Subject, nsid};
use super::edits::Editor;
use super::tables;
use crate::config::limit::{BANDWIDTHS, MAX_IOPS, parse_bandwidth};

#[derive(Subcommand)]
pub enum LimitChange {
    /// Limit a namespace, over all its hosts
    Namespace {
        #[command(flatten)]
        subject: Subject,
        /// The namespace id
        #[arg(value_parser = nsid())]
        nsid: u32,
        #[command(flatten)]
        rates: Rates,
    },
    /// Limit a host, over all the subsystem's namespaces
    Host {
        #[command(flatten)]
        admission: Admission,
        #[command(flatten)]
        rates: Rates,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct Rates {
    /// Commands a second, or `none`
    #[arg(long = "max-iops", value_name = "COUNT", value_parser = iops)]
    iops: Option<Rate>,
    /// Bytes a second, such as 200MiB, or `none`
    #[arg(long = "max-bandwidth", value_name = "SIZE", value_parser = bandwidth)]
    bandwidth: Option<Rate>,
}

#[derive(Clone)]
enum Rate {
    Unlimited,
    /// With what the file gets.
    Of(u64, Box<Value>),
}

fn rate(text: &str, parse: impl FnOnce(&str) -> Option<Rate>) -> Option<Rate> {
    if text.trim().eq_ignore_ascii_case("none") { Some(Rate::Unlimited) } else { parse(text.trim()) }
}

fn iops(text: &str) -> Result<Rate, String> {
    let count = |text: &str| text.parse::<u64>().ok().filter(|count| (1..=MAX_IOPS).contains(count));
    rate(text, |text| count(text).map(|count| Rate::Of(count, Box::new((count as i64).into()))))
        .ok_or_else(|| format!("give a whole number from 1 to {MAX_IOPS}, or `none`"))
}

fn bandwidth(text: &str) -> Result<Rate, String> {
    rate(text, |text| parse_bandwidth(text).map(|bytes| Rate::Of(bytes, Box::new(text.into()))))
        .ok_or_else(|| format!("give {BANDWIDTHS}, or `none`"))
}

/// None if it limits nothing.
pub(super) fn in_words(limit: Limit) -> Option<String> {
    let rates = [(limit.iops, "IOPS"), (limit.bandwidth, "bytes a second")];
    let rates: Vec<_> =
        rates.into_iter().filter_map(|(rate, unit)| Some(format!("{} {unit}", rate?))).collect();
    (!rates.is_empty()).then(|| rates.join(" and "))
}

impl Rates {
    fn over(&self, old: Limit) -> Limit {
        let choose = |rate: &Option<Rate>, old| match rate {
            None => old,
            Some(Rate::Unlimited) => None,
            Some(Rate::Of(rate, _)) => NonZeroU64::new(*rate),
        };
        Limit { iops: choose(&self.iops, old.iops), bandwidth: choose(&self.bandwidth, old.bandwidth) }
    }

    /// A rate that is there already keeps its spelling.
    fn write(&self, entry: &mut dyn TableLike, old: Limit) {
        for (key, rate, old) in
            [("max_iops", &self.iops, old.iops), ("max_bandwidth", &self.bandwidth, old.bandwidth)]
        {
            match rate {
                Some(Rate::Unlimited) => drop(entry.remove(key)),
                Some(Rate::Of(rate, value)) if NonZeroU64::new(*rate) != old => {
                    tables::set(entry, key, Value::clone(value))
                }
                _ => {}
            }
        }
    }
}

impl LimitChange {
    pub fn subject(&self) -> &Subject {
        match self {
            Self::Namespace { subject, .. } => subject,
            Self::Host { admission, .. } => &admission.subject,
        }
    }
}

impl Editor<'_> {
    pub fn set_limit(&mut self, change: &LimitChange) -> Result<String> {
        let (name, limit) = match change {
            LimitChange::Namespace { nsid, rates, .. } => {
                let name = self.name(*nsid);
                let position = self.position_of(*nsid).with_context(|| format!("{name} is not there"))?;
                let old = self.subsystem.namespaces[position].limit;
                rates.write(self.entry("namespace", position), old);
                (name, rates.over(old))
            }
            LimitChange::Host { admission: Admission { host, .. }, rates } => {
                (format!("{host} on {}", self.subsystem.nqn), self.limit_host(host, rates)?)
            }
        };
        Ok(match in_words(limit) {
            None => format!("{name} has no limit"),
            Some(rates) => format!("{name} is limited to {rates}"),
        })
    }

    fn limit_host(&mut self, host: &Nqn, rates: &Rates) -> Result<Limit> {
        let subsystem = self.subsystem;
        let old = subsystem.host_limits.get(host).copied().unwrap_or(Limit::NONE);
        let position = subsystem.hosts.iter().position(|listed| listed == host);
        // An entry would let it in.
        ensure!(
            position.is_some() || subsystem.allow_any_host,
            "{host} is not among the hosts of {}: correct the name, or allow it first",
            subsystem.nqn
        );
        let new = rates.over(old);
        if new != old {
            self.allow_host(host);
            rates.write(self.entry("host", position.unwrap_or(subsystem.hosts.len())), old);
        }
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use crate::change::tests::{TWO, edit, try_edit};

    #[test]
    fn a_limit_is_set_changed_and_lifted() {
        let both = edit(TWO, "limit namespace DB 2 --max-iops 500 --max-bandwidth 1GiB/s");
        assert_eq!(
            both,
            TWO.replace("\"db.img\"\n", "\"db.img\"\nmax_iops = 500\nmax_bandwidth = \"1GiB/s\"\n")
        );
        assert_eq!(
            edit(&both, "limit namespace DB 2 --max-iops 70 --max-bandwidth 1024M"),
            both.replace("500", "70")
        );
        assert_eq!(edit(&both, "namespace add DB --backend file --path /etc/x/db.img"), both);
        assert_eq!(edit(&both, "limit namespace DB 2 --max-iops none --max-bandwidth None"), TWO);
        let host = edit(TWO, "limit host DB nqn.2026-12.a:host --max-iops 9");
        assert_eq!(host, TWO.replace("a:host\"\n", "a:host\"\nmax_iops = 9\n"));
    }

    #[test]
    fn a_limit_lets_no_host_in() {
        let line = "limit host DB nqn.2026-12.a:new --max-iops";
        assert!(try_edit(TWO, &format!("{line} 9")).unwrap_err().to_string().contains("allow it first"));
        let open = TWO.replace("# first", "\nallow_any_host = true");
        assert_eq!(edit(&open, &format!("{line} none")), open);
        assert!(edit(&open, &format!("{line} 9")).contains("a:new\"\nmax_iops = 9\n"));
    }

    #[test]
    fn what_cannot_be_meant_is_refused() {
        for (words, cause) in [
            ("7 --max-iops 9", "is not there"),
            ("1", "required"),
            ("1 --max-iops 0", "`none`"),
            ("1 --max-bandwidth 200", "1MB"),
        ] {
            let message = try_edit(TWO, &format!("limit namespace DB {words}")).unwrap_err().to_string();
            assert!(message.contains(cause), "{words}: {message}");
        }
    }
}
