//! Changes the table on a drive, so that a power cut at any point leaves the old or the new.

use super::format;
use super::survey::{Content, Found, Geometry, PIECE, Reader, Survey};
use super::table::{COPY, Extent, Table};

/// So that no one command takes long.
const ZEROED_AT_ONCE: u64 = 256 << 20;

/// A drive, in bytes. Each call waits for its command.
pub(in crate::backend) trait Media {
    fn geometry(&self) -> Geometry;
    fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, String>;
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), String>;
    fn zero(&mut self, offset: u64, len: u64) -> Result<(), String>;
    fn flush(&mut self) -> Result<(), String>;
}

pub(super) fn load(media: &mut dyn Media) -> Content {
    let mut survey = Survey::new(media.geometry());
    while let Some((offset, len)) = survey.next_read() {
        survey.take(media.read(offset, len));
    }
    survey.verdict()
}

/// Gives a drive an empty table. A cut leaves that, or a blank drive, or one that is still not blank.
pub(super) fn initialise(media: &mut dyn Media, erase: bool) -> Result<Found, String> {
    let geometry = media.geometry();
    let [_, end] = geometry.starts().expect("it has been surveyed");
    if erase {
        zero(media, &[Extent { start: 0, len: COPY }, Extent { start: end, len: geometry.size - end }])?;
    }
    commit(media, empty_table(&geometry), &[], None)
}

pub(super) fn empty_table(geometry: &Geometry) -> Table {
    let [_, end] = geometry.starts().expect("it has been surveyed");
    Table {
        generation: 0,
        block_size: geometry.block_size,
        end,
        serial: geometry.serial.clone(),
        volumes: Vec::new(),
    }
}

/// Zeroes `fresh`, and then writes `table` to one copy after the other, starting with one that is `behind`.
pub(super) fn commit(
    media: &mut dyn Media,
    table: Table,
    fresh: &[Extent],
    behind: Option<usize>,
) -> Result<Found, String> {
    zero(media, fresh)?;
    let table =
        Table { generation: table.generation.saturating_add(1), serial: media.geometry().serial, ..table };
    let (bytes, first) = (format::encode(&table), behind.unwrap_or(0));
    for start in [first, 1 - first].map(|copy| [0, table.end][copy]) {
        (start..)
            .step_by(PIECE)
            .zip(bytes.chunks(PIECE))
            .try_for_each(|(offset, piece)| media.write(offset, piece))?;
        media.flush()?;
    }
    Ok(Found { table, behind: None })
}

/// Leaves a drive without volumes blank, or its table would vouch for whatever it holds later. The headers go last.
pub(super) fn retire(media: &mut dyn Media, table: &Table) -> Result<(), String> {
    let (starts, block) = ([0, table.end], u64::from(table.block_size));
    zero(media, &starts.map(|start| Extent { start: start + block, len: COPY - block }))?;
    zero(media, &starts.map(|start| Extent { start, len: block }))
}

/// It flushes even if there is nothing to zero, as the table that was read may be only in the drive's cache.
fn zero(media: &mut dyn Media, extents: &[Extent]) -> Result<(), String> {
    for extent in extents {
        for offset in (extent.start..extent.end()).step_by(ZEROED_AT_ONCE as usize) {
            media.zero(offset, ZEROED_AT_ONCE.min(extent.end() - offset))?;
        }
    }
    media.flush()
}
