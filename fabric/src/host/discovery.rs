//! Reads the discovery log.

use shunt_nvme_spec::fabrics::{DiscoveryEntry, DiscoveryHeader};
use shunt_nvme_spec::{Command, log};

use super::identity::{text, view};
use super::{Error, command, support};

const RECORD: u64 = size_of::<DiscoveryEntry>() as u64;
/// Two pages, which is the least that MDTS can allow.
const RECORDS_AT_ONCE: u64 = 8;
const MAX_RECORDS: u64 = 65_536;
const ATTEMPTS: usize = 10;

/// The discovery log as it was at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discovery {
    /// Changes whenever the log does.
    pub generation: u64,
    /// In the log's order.
    pub records: Vec<Record>,
}

/// One way to reach one subsystem. Its strings are the target's own, and may hold control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// `nvm`, `referral` (to another discovery service), `discovery` (this one) or `unknown`.
    pub kind: &'static str,
    /// The subsystem's name.
    pub nqn: String,
    /// `tcp`, `rdma`, `fc`, `loop` or `unknown`.
    pub transport: &'static str,
    /// For TCP and RDMA, an IP address.
    pub address: String,
    /// For TCP and RDMA, the port number.
    pub service: String,
    /// The target's own number for the port.
    pub port_id: u16,
    /// Whether the port takes only a secure channel, which on TCP is TLS.
    pub needs_secure_channel: bool,
}

/// `ask` runs an admin command, and returns its data. A log that changes meanwhile is read again.
pub fn read(mut ask: impl FnMut(Command) -> Result<Vec<u8>, Error>) -> Result<Discovery, Error> {
    let mut before = header(&mut ask)?;
    for _ in 0..ATTEMPTS {
        // Reading past the end of a log that has shrunk may fail, so the header is judged first.
        let records = records(&mut ask, before.1);
        let after = header(&mut ask)?;
        if after == before {
            return Ok(Discovery { generation: after.0, records: records? });
        }
        before = after;
    }
    Err(Error::Unsupported("its discovery log changes each time that it is read"))
}

/// The generation, and the number of records.
fn header(ask: &mut impl FnMut(Command) -> Result<Vec<u8>, Error>) -> Result<(u64, u64), Error> {
    let data = ask(command::get_log(log::DISCOVERY, 0, size_of::<DiscoveryHeader>() as u32))?;
    let header: &DiscoveryHeader = view(&data)?;
    support(header.record_format == 0, "its discovery log has an unknown format")?;
    support(header.entries.get() <= MAX_RECORDS, "its discovery log has more than 65,536 records")?;
    Ok((header.generation.get(), header.entries.get()))
}

fn records(
    ask: &mut impl FnMut(Command) -> Result<Vec<u8>, Error>,
    count: u64,
) -> Result<Vec<Record>, Error> {
    let mut records = Vec::new();
    for first in (0..count).step_by(RECORDS_AT_ONCE as usize) {
        let len = (count - first).min(RECORDS_AT_ONCE) * RECORD;
        let data = ask(command::get_log(log::DISCOVERY, (1 + first) * RECORD, len as u32))?;
        for entry in data.chunks(RECORD as usize) {
            records.push(record(view(entry)?));
        }
    }
    Ok(records)
}

fn record(entry: &DiscoveryEntry) -> Record {
    Record {
        kind: match entry.subsystem_type {
            DiscoveryEntry::REFERRAL => "referral",
            DiscoveryEntry::NVM_SUBSYSTEM => "nvm",
            3 => "discovery",
            _ => "unknown",
        },
        nqn: text(&entry.subsystem_nqn),
        transport: match entry.transport {
            1 => "rdma",
            2 => "fc",
            DiscoveryEntry::TRANSPORT_TCP => "tcp",
            254 => "loop",
            _ => "unknown",
        },
        address: text(&entry.address),
        service: text(&entry.service),
        port_id: entry.port_id.get(),
        needs_secure_channel: entry.requirements & 0b11 == 0b01,
    }
}

#[cfg(test)]
mod tests {
    use shunt_nvme_spec::Status;
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    /// Answers from a log whose generation and length `state` gives for each command.
    fn read_from(mut state: impl FnMut(u64) -> (u64, u64)) -> Result<Discovery, Error> {
        let mut commands = 0;
        read(|command| {
            commands += 1;
            let (generation, count) = state(commands);
            let mut header = DiscoveryHeader::new_zeroed();
            (header.generation, header.entries) = (generation.into(), count.into());
            let mut log = header.as_bytes().to_vec();
            for index in 0..count.min(100) {
                let port_id = ((100 * generation + index) as u16).into();
                log.extend(DiscoveryEntry { port_id, ..DiscoveryEntry::new_zeroed() }.as_bytes());
            }
            let (start, len) = (command.cdw12.get() as usize, command.data.length.get() as usize);
            let past_the_end = Error::Failed { step: "Get Log Page", status: Status::INVALID_FIELD.dnr() };
            log.get(start..start + len).map(Vec::from).ok_or(past_the_end)
        })
    }

    #[test]
    fn a_log_that_changes_at_any_point_is_read_again() {
        for (change_at, count) in (1..=5).flat_map(|at| [0, 3, 20, 30].map(|count| (at, count))) {
            let log = read_from(|command| if command < change_at { (1, 20) } else { (2, count) }).unwrap();
            let ids: Vec<_> = log.records.iter().map(|record| u64::from(record.port_id)).collect();
            assert_eq!((log.generation, ids), (2, Vec::from_iter(200..200 + count)));
        }
    }

    #[test]
    fn a_log_that_never_rests_or_never_ends_is_an_error() {
        assert!(read_from(|command| (command, 1)).unwrap_err().to_string().contains("changes each time"));
        assert!(read_from(|_| (1, u64::MAX)).unwrap_err().to_string().contains("more than 65,536"));
    }
}
