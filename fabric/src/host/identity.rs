//! What Identify says of a controller and its namespaces.

use shunt_nvme_spec::identify::{self, cns, descriptor};
use shunt_nvme_spec::registers::{Cap, Vs};
use shunt_nvme_spec::{Command, Status};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{Error, MAX_TRANSFER, MILLISECOND, command, support};

const MAX_NAMESPACES: usize = 65_536;

/// A controller. Its text is the target's own, and may hold control characters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Controller {
    /// Unique within its subsystem.
    pub id: u16,
    /// The subsystem's model name.
    pub model: String,
    /// The subsystem's serial number.
    pub serial: String,
    /// The subsystem's firmware revision.
    pub firmware: String,
    /// Of the specification, such as `2.0.0`.
    pub version: String,
    /// How many I/O queues it granted.
    pub io_queues: u16,
    /// The most commands that the target takes on one queue.
    pub max_depth: u16,
    /// The most bytes in one command: the target's limit, or the host's of 2 MiB.
    pub max_transfer: u32,
    /// A write of up to this many bytes goes with its command. A longer one waits to be asked for.
    pub max_in_capsule: u32,
    /// Whether a write may need a flush, or FUA, to outlast a loss of power.
    pub volatile_cache: bool,
    /// The optional commands that it has, of `compare`, `compare-and-write`, `copy`, `reservations`, `trim`,
    /// `verify` and `write-zeroes`.
    pub commands: Vec<&'static str>,
    /// KAS, in units of 100 ms.
    keep_alive_step: u16,
    /// From version 1.3 on, it refuses a namespace's descriptors only if that is not active.
    pub(super) has_descriptors: bool,
}

/// A namespace, as Identify describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Namespace {
    /// Its id within the subsystem.
    pub nsid: u32,
    /// In bytes, and a power of two.
    pub block_size: u32,
    /// Its size.
    pub blocks: u64,
    /// Bytes with each block. The host does no I/O to a namespace that has any.
    pub metadata_size: u16,
    /// Whether it is write protected.
    pub read_only: bool,
    /// Its UUID, if it has one.
    pub uuid: Option<[u8; 16]>,
    /// Its NGUID, if it has one.
    pub nguid: Option<[u8; 16]>,
    /// Its EUI-64, if it has one.
    pub eui64: Option<[u8; 8]>,
}

impl Controller {
    pub(super) const FUSED: &str = "compare-and-write";

    pub(super) fn read(cap: Cap, id: &identify::Controller) -> Self {
        type Id = identify::Controller;
        let has = |bit: u16| id.oncs.get() & bit != 0;
        let commands = [
            ("compare", has(Id::ONCS_COMPARE)),
            (Self::FUSED, id.fuses.get() & Id::FUSES_COMPARE_AND_WRITE != 0),
            ("copy", has(Id::ONCS_COPY)),
            ("reservations", has(Id::ONCS_RESERVATIONS)),
            ("trim", has(Id::ONCS_DATASET_MANAGEMENT)),
            ("verify", has(Id::ONCS_VERIFY)),
            ("write-zeroes", has(Id::ONCS_WRITE_ZEROES)),
        ];
        let shift = 12 + u32::from(cap.mpsmin()) + u32::from(id.mdts);
        let max_transfer = 1u32.checked_shl(shift).filter(|_| id.mdts != 0).unwrap_or(MAX_TRANSFER);
        Self {
            id: id.cntlid.get(),
            model: text(&id.mn),
            serial: text(&id.sn),
            firmware: text(&id.fr),
            version: Vs(id.ver.get()).to_string(),
            io_queues: 0,
            // One entry of a queue always stays empty, and MQES counts from 0.
            max_depth: if id.maxcmd == 0 { cap.mqes() } else { cap.mqes().min(id.maxcmd.get()) },
            max_transfer: max_transfer.min(MAX_TRANSFER),
            max_in_capsule: id.ioccsz.get().saturating_mul(16).saturating_sub(size_of::<Command>() as u32),
            volatile_cache: id.vwc & Id::VWC_PRESENT != 0,
            commands: commands.into_iter().filter_map(|(name, has)| has.then_some(name)).collect(),
            keep_alive_step: id.kas.get(),
            has_descriptors: id.ver.get() >= Vs::new(1, 3, 0).0,
        }
    }

    /// The keep-alive timeout that it runs when asked for `ms`, which it rounds up.
    pub(super) fn keep_alive(&self, ms: u32) -> u64 {
        u64::from(ms).next_multiple_of((100 * u64::from(self.keep_alive_step)).max(1)) * MILLISECOND
    }
}

impl Namespace {
    /// None if it is not active.
    pub(super) fn read(nsid: u32, data: &[u8]) -> Result<Option<Self>, Error> {
        let id: &identify::Namespace = view(data)?;
        if id.nsze == 0 {
            return Ok(None);
        }
        let format = id.format();
        support((9..=20).contains(&format.lbads), "a namespace's block size is out of range")?;
        Ok(Some(Self {
            nsid,
            block_size: 1 << format.lbads,
            blocks: id.nsze.get(),
            metadata_size: format.ms.get(),
            read_only: id.nsattr & identify::Namespace::NSATTR_WRITE_PROTECTED != 0,
            uuid: None,
            nguid: identifier(&id.nguid),
            eui64: identifier(&id.eui64),
        }))
    }

    pub(super) fn read_descriptors(&mut self, mut list: &[u8]) {
        while let Some((&[kind, len @ 1..=255, _, _], rest)) = list.split_first_chunk()
            && let Some((value, rest)) = rest.split_at_checked(len.into())
        {
            match kind {
                descriptor::UUID => self.uuid = identifier(value),
                descriptor::NGUID => self.nguid = identifier(value).or(self.nguid),
                descriptor::EUI64 => self.eui64 = identifier(value).or(self.eui64),
                _ => {}
            }
            list = rest;
        }
    }

    /// Whether `later` holds the same data. One with identifiers may have been resized; one without is known
    /// only by its size and its subsystem's serial number.
    pub(super) fn is_still(&self, later: &Self, same_serial: bool) -> bool {
        let names = |it: &Self| (it.uuid, it.nguid, it.eui64);
        let has_name = names(self) != (None, None, None);
        (names(self), self.block_size) == (names(later), later.block_size)
            && (has_name || same_serial && self.blocks == later.blocks)
    }
}

/// Whether a failure may say only that the controller is older than what it was asked for.
pub(super) fn is_unknown_request(status: Status) -> bool {
    status.code() == Status::INVALID_FIELD
}

/// Every active namespace, in order. `ask` runs an admin command, and returns its data.
pub fn namespaces(mut ask: impl FnMut(Command) -> Result<Vec<u8>, Error>) -> Result<Vec<Namespace>, Error> {
    let (mut found, mut last, mut count) = (Vec::new(), 0, 0);
    loop {
        let list = ask(command::identify(cns::ACTIVE_NAMESPACES, last))?;
        for nsid in list.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)) {
            if nsid == 0 {
                return Ok(found);
            }
            support(nsid > last, "its list of namespaces is out of order")?;
            support(count < MAX_NAMESPACES, "it lists more than 65,536 namespaces")?;
            (last, count) = (nsid, count + 1);
            // It may have gone since it was listed.
            let Some(mut namespace) = Namespace::read(nsid, &ask(command::identify(cns::NAMESPACE, nsid))?)?
            else {
                continue;
            };
            match ask(command::identify(cns::NAMESPACE_DESCRIPTORS, nsid)) {
                Err(Error::Failed { status, .. }) if is_unknown_request(status) => {}
                descriptors => namespace.read_descriptors(&descriptors?),
            }
            found.push(namespace);
        }
    }
}

fn identifier<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    bytes.try_into().ok().filter(|value| *value != [0; N])
}

/// A field that is padded with spaces, or ended by a NUL.
pub(super) fn text(field: &[u8]) -> String {
    let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end_matches(' ').into()
}

pub(super) fn view<T: FromBytes + KnownLayout + Immutable>(data: &[u8]) -> Result<&T, Error> {
    T::ref_from_prefix(data)
        .map(|(view, _)| view)
        .map_err(|_| Error::Unsupported("an answer of its is short"))
}
