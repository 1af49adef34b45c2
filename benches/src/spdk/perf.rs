//! `spdk_nvme_perf`, which drives any target.

use std::net::SocketAddr;
use std::process::Child;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shunt_dataplane::sim;

use super::{Spdk, key_file, log};
use crate::memory::QUEUES_PER_HOST;
use crate::setup::{Outcome, Setup};

const TOOL: &str = "spdk_nvme_perf";
/// It is stopped long before this.
const SECONDS: &str = "600";

pub struct Perf(Child);

impl Perf {
    /// In this thread's network namespace. The process is [confined](super::confine).
    pub fn start(spdk: &Spdk, setup: &Setup, target: SocketAddr, cpu: usize) -> Result<Self> {
        let (ip, port, nqn) = (target.ip(), target.port(), sim::subsystem());
        let mut command = spdk.logged_command(TOOL)?;
        let queues = setup.queues.min(QUEUES_PER_HOST);
        if let Some(key) = setup.guest()?.keys().tls.first() {
            command.args(["-S", "ssl", "--psk-path"]).arg(key_file("perf.psk", &key.reveal())?);
        }
        for number in 0..setup.queues / queues {
            let suffix = if number == 0 { String::new() } else { number.to_string() };
            let names = format!("subnqn:{nqn} hostnqn:{}{suffix}", setup.host);
            command.args(["-r", &format!("trtype:TCP adrfam:IPv4 traddr:{ip} trsvcid:{port} {names}")]);
        }
        command.args(["-c", &format!("[{cpu}]"), "--iova-mode", "va", "-t", SECONDS]);
        command.args([
            "-w",
            if setup.sequential { "rw" } else { "randrw" },
            "-M",
            &setup.read_percent.to_string(),
        ]);
        // Its depth is shared among the queues.
        for (flag, value) in [("-q", setup.depth * queues), ("-P", queues), ("-o", setup.io_size)] {
            command.args([flag, &value.to_string()]);
        }
        command.args(setup.digests.then_some(["-H", "-I"]).into_iter().flatten());
        // Reading the clock for each command costs a little.
        command.args((setup.depth == 1).then_some("-LL"));
        Ok(Self(command.spawn()?))
    }

    pub fn check(&mut self) -> Result<()> {
        ensure!(self.0.try_wait()?.is_none(), "{TOOL} has ended: {}", log(TOOL));
        Ok(())
    }

    pub fn stop(mut self) -> Result<Outcome> {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGINT)?;
        let (status, text) = (self.0.wait()?, log(TOOL));
        ensure!(status.success(), "{TOOL} failed: {text}");
        parse(&text).with_context(|| format!("{TOOL} printed no total: {text}"))
    }
}

fn parse(text: &str) -> Option<Outcome> {
    let total = text.lines().find_map(|line| line.strip_prefix("Total")?.split_once(':'))?.1;
    let bucket = |line: &str| {
        let (end_us, rest) = line.split_once(" - ")?.1.split_once(':')?;
        let count = rest.split_once('(')?.1.trim_end().strip_suffix(')')?.trim().parse().ok()?;
        Some(((end_us.trim().parse::<f64>().ok()? * 1000.0).round() as u64, count))
    };
    let buckets = text.lines().filter_map(bucket).collect();
    Some(Outcome { iops: total.split_whitespace().next()?.parse().ok()?, buckets })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_total_and_the_histogram_are_read() {
        let text = "Total   :   35012.50   136.77   28.5\n 99.00000% : 40.000us\n   \
                    27.100 -    27.250:   10.0000%  (       12)\n   27.250 -    27.400:  100.0000%  (      108)\n";
        let outcome = super::parse(text).unwrap();
        assert_eq!((outcome.iops, outcome.buckets), (35012.5, vec![(27_250, 12), (27_400, 108)]));
    }
}
