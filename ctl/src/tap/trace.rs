//! `shunt trace`

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use shunt_dataplane::config::Nqn;
use shunt_dataplane::diagnosis::{TraceFilter, TracedCommand};

use super::Session;
use crate::control::Request;
use crate::text;

const HEADINGS: [&str; 10] =
    ["UTC", "Took", "CPU", "Queue", "Command", "NSID", "LBA", "Bytes", "Host", "Subsystem"];

#[derive(Args)]
pub struct Arguments {
    /// Only this host's commands
    #[arg(long, value_name = "HOSTNQN")]
    host: Option<Nqn>,
    /// Only those to this subsystem
    #[arg(long, value_name = "SUBNQN")]
    subsystem: Option<Nqn>,
    /// Only those to this namespace
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    nsid: Option<u32>,
    /// Only those that took at least this long, such as 500us or 20ms
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    slower_than: Option<u64>,
    /// Only those that failed
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    session: Session,
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let stream = arguments.session.open(Request::Trace(TraceFilter {
        host: arguments.host.as_ref().map(Nqn::to_string),
        subsystem: arguments.subsystem.as_ref().map(Nqn::to_string),
        nsid: arguments.nsid,
        slower_than_ns: arguments.slower_than.unwrap_or(0),
        failed: arguments.failed,
    }))?;
    let mut heading = (!arguments.json).then(|| row(HEADINGS.map(String::from)) + "\n");
    let cut = |bytes: &[u8]| bytes.iter().position(|&byte| byte == b'\n').map(|end| end + 1);
    arguments.session.follow(stream, "commands", cut, |records| {
        let mut lines = heading.take().unwrap_or_default();
        for record in records {
            lines += &text::printable(&match arguments.json {
                true => String::from_utf8_lossy(record).trim_end().into(),
                false => line(serde_json::from_slice(record)?),
            });
            lines.push('\n');
        }
        io::stdout().write_all(lines.as_bytes()).map(|()| records.len())
    })
}

fn line(traced: TracedCommand) -> String {
    fn or_dash(value: Option<impl ToString>) -> String {
        value.map_or_else(|| "-".into(), |value| value.to_string())
    }
    let (seconds, microseconds) = (traced.time_ns / 1_000_000_000, traced.time_ns / 1000 % 1_000_000);
    let cells = [
        format!("{:02}:{:02}:{:02}.{microseconds:06}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60),
        text::duration(traced.duration_ns),
        traced.cpu.to_string(),
        or_dash(traced.qid),
        traced.command,
        or_dash(traced.nsid),
        or_dash(traced.lba),
        traced.bytes.to_string(),
        traced.host.unwrap_or_else(|| traced.peer.to_string()),
        or_dash(traced.subsystem),
    ];
    row(cells) + &traced.error.map(|error| format!("  failed: {error}")).unwrap_or_default()
}

fn row([time, took, cpu, queue, command, nsid, lba, bytes, host, subsystem]: [String; 10]) -> String {
    format!(
        "{time:15} {took:>8} {cpu:>3} {queue:>5} {command:13} {nsid:>4} {lba:>11} {bytes:>6}  {host}  {subsystem}"
    )
}

fn nanoseconds(text: &str) -> Result<u64, &'static str> {
    let units = [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)];
    let read = |(unit, scale): (&str, f64)| {
        Some(text.trim().strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    };
    let time = units.into_iter().find_map(read).filter(|time| time.is_finite() && *time >= 0.0);
    time.map(|time| time.round() as u64).ok_or("give a number and its unit: ns, us, ms or s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit() {
        let times = ["7ns", "500us", "500 µs", "1.5ms", "2s"].map(nanoseconds);
        assert_eq!(times, [7, 500_000, 500_000, 1_500_000, 2_000_000_000].map(Ok));
        assert!(["5", "ms", "-1ms", "infs", "1m"].map(nanoseconds).iter().all(Result::is_err));
    }
}
