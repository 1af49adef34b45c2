//! `shunt capture`, which writes the pcap format with times in nanoseconds.

use std::fs::OpenOptions;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use shunt_dataplane::diagnosis::{CaptureFilter, TappedPacket};

use super::Session;
use crate::config::parse_size;
use crate::control::Request;

const MAGIC: u32 = 0xa1b2_3c4d;
/// 2.4, as two little-endian halves.
const VERSION: u32 = 4 << 16 | 2;
const ETHERNET: u32 = 1;
const RECORD_HEADER_LEN: usize = 16;

#[derive(Args)]
pub struct Arguments {
    /// A new file to write, or - for standard output
    #[arg(value_name = "FILE")]
    output: PathBuf,
    /// Only the packets of this interface
    #[arg(long)]
    interface: Option<String>,
    /// Only those from and to this address
    #[arg(long, value_name = "ADDRESS")]
    peer: Option<IpAddr>,
    /// Keep only this much of each [default: all, which includes the hosts' data]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(14..))]
    snap_length: Option<u16>,
    /// Stop before the output passes this size
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    max_size: u64,
    #[command(flatten)]
    session: Session,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { ref output, ref interface, peer, snap_length, max_size, ref session } = arguments;
    let stream =
        session.open(Request::Capture(CaptureFilter { interface: interface.clone(), peer, snap_length }))?;
    let mut out = BufWriter::new(create(output)?);
    let header = [MAGIC, VERSION, 0, 0, snap_length.unwrap_or(u16::MAX).into(), ETHERNET]
        .map(u32::to_le_bytes)
        .concat();
    out.write_all(&header).and_then(|()| out.flush()).context("cannot write the packets")?;
    let mut size = header.len() as u64;
    let cut =
        |bytes: &[u8]| Some(RECORD_HEADER_LEN + u32::from_le_bytes(*bytes.get(8..)?.first_chunk()?) as usize);
    session.follow(stream, "packets", cut, |records| {
        let fits = |record: &&&[u8]| {
            size += record.len() as u64;
            size <= max_size
        };
        let count = records.iter().take_while(fits).count();
        records[..count].iter().try_for_each(|record| out.write_all(record))?;
        out.flush().map(|()| count)
    })
}

pub(super) fn record(TappedPacket { time, len, bytes }: &TappedPacket) -> Vec<u8> {
    let header = [(time / 1_000_000_000) as u32, (time % 1_000_000_000) as u32, bytes.len() as u32, *len];
    [header.map(u32::to_le_bytes).as_flattened(), bytes].concat()
}

/// It will hold the hosts' data, so it is private. A slip must not replace a file, which may be a namespace.
fn create(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a pcap is not for a terminal: name a file, or pipe it on");
        return Ok(Box::new(io::stdout()));
    }
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    Ok(Box::new(file.with_context(|| format!("cannot create {}", path.display()))?))
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size(text).ok_or("give a size, such as 100MiB")
}
