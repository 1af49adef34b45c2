//! One copy of the table, as bytes. `docs/volumes.md` describes them.

use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::table::{COPY, Extent, MAX_EXTENTS, MAX_NAME_LEN, MAX_VOLUMES, Table, Volume};

const MAGIC: [u8; 8] = *b"shuntvol";
const VERSION: u32 = 1;
const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 512);
const _: () =
    assert!(HEADER + MAX_VOLUMES * size_of::<Entry>() + MAX_EXTENTS * size_of::<[U64; 2]>() <= COPY as usize);

/// Every version has the magic, the version and the last checksum where they are here.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    block_size: U32,
    generation: U64,
    end: U64,
    volumes: U32,
    body_len: U32,
    body_checksum: U32,
    serial: [u8; 20],
    zeros: [u8; 444],
    checksum: U32,
}

/// Its extents follow it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Entry {
    uuid: [u8; 16],
    name: [u8; MAX_NAME_LEN],
    size: U64,
    extents: U32,
}

/// Why some bytes are no table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Blank,
    Foreign,
    Damaged(&'static str),
    Newer(u32),
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

/// In whole blocks. A table without volumes is one block, which a power cut cannot tear.
pub(super) fn encode(table: &Table) -> Vec<u8> {
    let mut bytes = vec![0; HEADER];
    for Volume { name, uuid, size, extents } in &table.volumes {
        let count = (extents.len() as u32).into();
        bytes.extend(
            Entry { uuid: uuid.into_bytes(), name: padded(name), size: (*size).into(), extents: count }
                .as_bytes(),
        );
        bytes.extend(extents.iter().flat_map(|extent| [extent.start, extent.len]).flat_map(u64::to_le_bytes));
    }
    let mut header = Header {
        magic: MAGIC,
        version: VERSION.into(),
        block_size: table.block_size.into(),
        generation: table.generation.into(),
        end: table.end.into(),
        volumes: (table.volumes.len() as u32).into(),
        body_len: ((bytes.len() - HEADER) as u32).into(),
        body_checksum: crc32c::crc32c(&bytes[HEADER..]).into(),
        serial: padded(&table.serial),
        zeros: [0; _],
        checksum: 0.into(),
    };
    header.checksum = crc32c::crc32c(&header.as_bytes()[..HEADER - 4]).into();
    bytes[..HEADER].copy_from_slice(header.as_bytes());
    bytes.resize(bytes.len().next_multiple_of(table.block_size as usize), 0);
    bytes
}

fn header(bytes: &[u8]) -> Result<&Header, Flaw> {
    match Header::ref_from_prefix(bytes) {
        Ok((header, _))
            if header.magic == MAGIC && header.checksum == crc32c::crc32c(&bytes[..HEADER - 4]) =>
        {
            Ok(header)
        }
        Ok((header, _)) if header.magic == MAGIC => Err(Flaw::Damaged("its header's checksum is wrong")),
        _ => Err(Flaw::Foreign),
    }
}

/// Some drives return ones for what was never written.
pub(super) fn is_blank(bytes: &[u8]) -> bool {
    [0, 0xff].into_iter().any(|blank| bytes.chunks(4096).all(|chunk| *chunk == [blank; 4096][..chunk.len()]))
}

/// How much of a copy it takes to judge it, given its start.
pub(super) fn wanted(start: &[u8]) -> u64 {
    match header(start) {
        Ok(header) => COPY.min(HEADER as u64 + u64::from(header.body_len.get())),
        Err(_) if is_blank(start) => COPY,
        Err(_) => 0,
    }
}

/// Where the copy with this start says that the second is.
pub(super) fn stated_end(start: &[u8]) -> Option<u64> {
    header(start).ok().map(|header| header.end.get())
}

/// Whether this starts a table that has volumes, and was written to the drive with this serial. A tenant of a
/// whole drive may keep any other there.
pub(super) fn has_volumes_of(start: &[u8], serial: &str) -> bool {
    let Ok((found, _)) = Header::ref_from_prefix(start) else { return false };
    let is_empty = header(start).is_ok() && found.version == VERSION && found.volumes == 0;
    found.magic == MAGIC && found.serial == padded(serial) && !is_empty
}

pub(super) fn decode(bytes: &[u8]) -> Result<Table, Flaw> {
    let header = header(bytes).map_err(|flaw| if is_blank(bytes) { Flaw::Blank } else { flaw })?;
    if header.version != VERSION {
        return Err(Flaw::Newer(header.version.get()));
    }
    let body = bytes[HEADER..].get(..header.body_len.get() as usize);
    let body = body.filter(|body| header.body_checksum == crc32c::crc32c(body));
    let mut body = body.ok_or(Flaw::Damaged("its checksum is wrong"))?;
    let mut volume = |_| {
        let (entry, rest) = Entry::ref_from_prefix(body).ok()?;
        let (extents, rest) =
            <[[U64; 2]]>::ref_from_prefix_with_elems(rest, entry.extents.get() as usize).ok()?;
        body = rest;
        let extents =
            extents.iter().map(|[start, len]| Extent { start: start.get(), len: len.get() }).collect();
        Some(Volume {
            name: unpadded(&entry.name),
            uuid: Uuid::from_bytes(entry.uuid),
            size: entry.size.get(),
            extents,
        })
    };
    let volumes = (0..header.volumes.get()).map(&mut volume).collect::<Option<_>>();
    let table = Table {
        generation: header.generation.get(),
        block_size: header.block_size.get(),
        end: header.end.get(),
        serial: unpadded(&header.serial),
        volumes: volumes.filter(|_| body.is_empty()).ok_or(Flaw::Damaged("its length is wrong"))?,
    };
    table.check().map(|()| table).map_err(Flaw::Damaged)
}
