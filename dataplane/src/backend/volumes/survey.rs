//! Reads both ends of a drive, a command at a time, and judges what is there.

use super::format::{self, Flaw};
use super::table::{COPY, GRAIN, Table, end_for};

/// The most data in one command.
pub(in crate::backend) const PIECE: usize = GRAIN as usize;
const FIRST_PIECE: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::backend) struct Geometry {
    pub block_size: u32,
    pub size: u64,
    pub serial: String,
}

impl Geometry {
    /// Of both copies of a table that was made at this size.
    pub fn starts(&self) -> Option<[u64; 2]> {
        end_for(self.size).map(|end| [0, end])
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::backend) enum Content {
    Blank,
    /// These three have a sentence about it. `--erase` takes such a drive.
    Foreign(String),
    Damaged(String),
    Unreadable(String),
    Volumes(Found),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::backend) struct Found {
    pub(super) table: Table,
    /// The copy that is older or damaged, if one is.
    pub(super) behind: Option<usize>,
}

impl Found {
    /// Whether both copies are alike, and were written to the drive with this serial.
    pub(super) fn is_settled_on(&self, serial: &str) -> bool {
        self.behind.is_none() && self.table.serial == serial
    }
}

/// Says what to read of a drive, and does no I/O itself.
pub(in crate::backend) trait Reader {
    /// The offset and the length. None when it has all that it needs.
    fn next_read(&self) -> Option<(u64, usize)>;

    fn take(&mut self, read: Result<Vec<u8>, String>);
}

/// Reads only the two headers, of a drive that is to be served whole.
pub(in crate::backend) struct Glance {
    geometry: Geometry,
    /// Whether each that has been asked for starts this drive's volumes.
    headers: Vec<Result<bool, String>>,
}

impl Glance {
    pub fn new(geometry: Geometry) -> Self {
        Self { geometry, headers: Vec::new() }
    }

    /// One header is enough to tell, so a bad block does not keep a drive from being served.
    pub fn has_volumes(&self) -> Result<bool, String> {
        match &self.headers[..] {
            [Err(error), Err(_)] => {
                Err(format!("neither end can be read, to see whether it has volumes: {error}"))
            }
            headers => Ok(headers.contains(&Ok(true))),
        }
    }
}

impl Reader for Glance {
    fn next_read(&self) -> Option<(u64, usize)> {
        Some((*self.geometry.starts()?.get(self.headers.len())?, self.geometry.block_size as usize))
    }

    fn take(&mut self, read: Result<Vec<u8>, String>) {
        self.headers.push(read.map(|start| format::has_volumes_of(&start, &self.geometry.serial)));
    }
}

/// Reads both copies of the table.
pub(in crate::backend) struct Survey {
    geometry: Geometry,
    /// What has been read of each copy, or why the rest cannot be.
    copies: [Result<Vec<u8>, String>; 2],
}

impl Survey {
    pub fn new(geometry: Geometry) -> Self {
        Self { geometry, copies: [Ok(Vec::new()), Ok(Vec::new())] }
    }

    /// The copy, the offset on the drive and the length.
    fn next(&self) -> Option<(usize, u64, u64)> {
        let [_, usual] = self.geometry.starts()?;
        // The drive may have grown since the table was made.
        let stated = self.copies[0].as_deref().ok().and_then(format::stated_end);
        let end = stated.filter(|&end| end <= usual && end.is_multiple_of(GRAIN)).unwrap_or(usual);
        [0, end].into_iter().enumerate().find_map(|(copy, start)| {
            let bytes = self.copies[copy].as_deref().ok()?;
            let wanted = match if bytes.is_empty() { FIRST_PIECE } else { format::wanted(bytes) } {
                // A partition table ends in the very last block.
                COPY if start == usual && format::is_blank(bytes) => self.geometry.size - usual,
                wanted => wanted.next_multiple_of(FIRST_PIECE),
            };
            let left = wanted.checked_sub(bytes.len() as u64).filter(|&left| left > 0)?;
            Some((copy, start + bytes.len() as u64, left.min(PIECE as u64)))
        })
    }

    pub fn verdict(self) -> Content {
        let Geometry { block_size, size, .. } = self.geometry;
        let Some([_, end]) = self.geometry.starts().filter(|_| matches!(block_size, 512 | 4096)) else {
            return Content::Damaged(
                "volumes need a drive of over 2 MiB, with blocks of 512 or 4096 bytes".into(),
            );
        };
        let copies = self.copies.map(|copy| copy.map(|bytes| format::decode(&bytes)));
        let damaged = |what: String| Content::Damaged(format!("its table of volumes {what}"));
        let (table, behind) = match copies {
            [Ok(Err(Flaw::Newer(version))), _] | [_, Ok(Err(Flaw::Newer(version)))] => {
                return damaged(format!("has version {version}, which needs a later shunt"));
            }
            [Ok(Ok(first)), Ok(Ok(second))] if first == second => (first, None),
            [Ok(Ok(first)), Ok(Ok(second))] if first.generation < second.generation => (second, Some(0)),
            [Ok(Ok(first)), _] => (first, Some(1)),
            [Ok(Err(Flaw::Foreign)), Ok(Ok(second))] if second.volumes.is_empty() => {
                return Content::Foreign("it has data at its start".into());
            }
            // Mending that would overwrite whatever is there now.
            [Ok(Err(Flaw::Foreign)), Ok(Ok(_))] => {
                return damaged(
                    "has other data in place of its first copy: zero the drive's first MiB to use the second"
                        .into(),
                );
            }
            [_, Ok(Ok(second))] => (second, Some(0)),
            [Err(error), _] | [_, Err(error)] => {
                return Content::Unreadable(format!("its table of volumes cannot be read: {error}"));
            }
            [Ok(Err(Flaw::Damaged(why))), _] | [_, Ok(Err(Flaw::Damaged(why)))] => {
                return damaged(format!("is damaged in both copies ({why}), and has been left as it is"));
            }
            [Ok(Err(Flaw::Blank)), Ok(Err(Flaw::Blank))] => return Content::Blank,
            [Ok(Err(Flaw::Blank)), _] => return Content::Foreign("it has data at its end".into()),
            _ => return Content::Foreign("it has data at its start".into()),
        };
        if table.block_size != block_size || table.end > end {
            let (was, end) = (table.block_size, table.end.saturating_add(COPY));
            return damaged(format!(
                "is for {end} bytes in blocks of {was}, and it has {size} in blocks of {block_size}"
            ));
        }
        Content::Volumes(Found { table, behind })
    }
}

impl Reader for Survey {
    fn next_read(&self) -> Option<(u64, usize)> {
        self.next().map(|(_, offset, len)| (offset, len as usize))
    }

    fn take(&mut self, read: Result<Vec<u8>, String>) {
        let copy = &mut self.copies[self.next().expect("it has asked for that").0];
        match (read, &mut *copy) {
            (Ok(read), Ok(bytes)) => bytes.extend(read),
            (read, _) => *copy = read,
        }
    }
}
