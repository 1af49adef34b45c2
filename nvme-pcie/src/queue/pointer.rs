//! Turns pieces of memory into a command's data pointer: PRPs or an SGL.

use shunt_nvme_spec::{Command, SglDescriptor, Status};

use super::{Refusal, slots};
use crate::{Addressing, Device, Dma, Error, MAX_PIECES, MAX_TRANSFER, PAGE_SIZE};

/// Each slot has a list of one of these sizes, which never crosses a page. Some drives fetch 512 bytes at a time.
const SGL_LIST_BYTES: usize = MAX_PIECES * size_of::<SglDescriptor>();
const PRP_LIST_BYTES: usize = 512;
const PAGE: u64 = PAGE_SIZE as u64;
/// PSDT, in a command's flags.
const USES_SGL: u8 = 0b01 << 6;

const _: () = assert!(PAGE_SIZE.is_multiple_of(SGL_LIST_BYTES) && PAGE_SIZE.is_multiple_of(PRP_LIST_BYTES));
const _: () = assert!(MAX_TRANSFER as usize / PAGE_SIZE < PRP_LIST_BYTES / 8);

/// Hands out the caller's pieces, cut to size.
#[derive(Clone)]
pub(super) struct Cursor<I> {
    pieces: I,
    iova: u64,
    left: u32,
}

impl<I: Iterator<Item = (u64, u32)>> Cursor<I> {
    #[inline]
    pub fn new(pieces: I) -> Self {
        Self { pieces, iova: 0, left: 0 }
    }

    /// The next run of 1 to `limit` bytes.
    #[inline]
    fn take(&mut self, limit: u32) -> Result<(u64, u32), Refusal> {
        while self.left == 0 {
            (self.iova, self.left) =
                self.pieces.next().ok_or(Refusal::Invalid(Status::DATA_SGL_LENGTH_INVALID))?;
        }
        let run = (self.iova, self.left.min(limit));
        self.iova += u64::from(run.1);
        self.left -= run.1;
        Ok(run)
    }
}

pub(super) struct Pointer {
    pub flags: u8,
    pub data: SglDescriptor,
    /// The bytes that it covers.
    pub len: u32,
}

impl Pointer {
    #[inline]
    pub fn command(&self, template: Command, id: u16, lba: u64, blocks: u32) -> Command {
        let mut command = Command { flags: self.flags, id: id.into(), data: self.data, ..template };
        command.set_slba(lba);
        command.set_blocks(blocks);
        command
    }
}

enum Sgl {
    Whole(SglDescriptor),
    /// The list was full after this many bytes.
    Overflow(u32),
}

/// For each slot, a list for its transfers and a page for its sweeps. An SGL's list is that page.
pub(super) struct Lists {
    memory: Dma,
    size: usize,
    first_page: usize,
}

impl Lists {
    pub fn new(device: &dyn Device, addressing: Addressing, depth: u16) -> Result<Self, Error> {
        let size = if addressing == Addressing::Prp { PRP_LIST_BYTES } else { SGL_LIST_BYTES };
        let depth = usize::from(depth);
        let first_page = if size == PAGE_SIZE { 0 } else { (depth * size).next_multiple_of(PAGE_SIZE) };
        Ok(Self { memory: device.allocate(first_page + depth * PAGE_SIZE)?, size, first_page })
    }

    /// Some drives fetch a whole page of ranges, however few a Dataset Management command has.
    pub fn page_of(&mut self, id: u16) -> List<'_> {
        let start = self.first_page + slots::index(id) * PAGE_SIZE;
        List { memory: &mut self.memory, start, size: PAGE_SIZE }
    }

    #[inline]
    pub fn of(&mut self, id: u16) -> List<'_> {
        List { memory: &mut self.memory, start: slots::index(id) * self.size, size: self.size }
    }
}

pub(super) struct List<'a> {
    memory: &'a mut Dma,
    start: usize,
    size: usize,
}

impl List<'_> {
    #[inline]
    pub fn iova(&self) -> u64 {
        self.memory.iova() + self.start as u64
    }

    /// Sets an entry of a list whose entries are `N` words each.
    #[inline]
    pub fn set<const N: usize>(&mut self, entry: usize, words: [u64; N]) {
        debug_assert!((entry + 1) * N * 8 <= self.size);
        self.memory.write(self.start / 8 + entry * N, words);
    }

    /// The usual cases, quickly: one page, or separate pieces for an SGL, that are exactly `len` bytes.
    #[inline]
    pub fn describe_plain(
        mut self,
        addressing: Addressing,
        mut pieces: impl Iterator<Item = (u64, u32)>,
        len: u32,
    ) -> Option<Pointer> {
        let (first, first_len) = pieces.next()?;
        if addressing == Addressing::Prp {
            let is_one_page = first_len == len && first % PAGE == 0 && u64::from(len) <= PAGE;
            return is_one_page.then(|| Pointer {
                flags: 0,
                data: zerocopy::transmute!([first.to_le(), 0]),
                len,
            });
        }
        let (mut end, mut covered) = (first + u64::from(first_len), u64::from(first_len));
        let (mut bits, mut data) =
            (first | covered, SglDescriptor::new(SglDescriptor::DATA_BLOCK, first, first_len));
        if first_len != len {
            self.set::<2>(0, zerocopy::transmute!(data));
            let mut listed = 1;
            for (iova, piece_len) in pieces {
                if listed == MAX_PIECES || iova == end || piece_len == 0 {
                    return None;
                }
                self.set::<2>(
                    listed,
                    zerocopy::transmute!(SglDescriptor::new(SglDescriptor::DATA_BLOCK, iova, piece_len)),
                );
                (end, covered) = (iova + u64::from(piece_len), covered + u64::from(piece_len));
                (bits, listed) = (bits | iova | end, listed + 1);
            }
            let list_bytes = listed * size_of::<SglDescriptor>();
            data = SglDescriptor::new(SglDescriptor::LAST_SEGMENT, self.iova(), list_bytes as u32);
        }
        let is_aligned = bits % 4 == 0 || addressing == Addressing::ByteSgl;
        (is_aligned && first_len > 0 && covered == u64::from(len)).then_some(Pointer {
            flags: USES_SGL,
            data,
            len,
        })
    }

    /// Points at the next `wanted` bytes, or at as many whole blocks of them as the list can hold.
    #[inline]
    pub fn describe(
        mut self,
        addressing: Addressing,
        cursor: &mut Cursor<impl Iterator<Item = (u64, u32)> + Clone>,
        wanted: u32,
        block_size: u32,
    ) -> Result<Pointer, Refusal> {
        let misalignment = match addressing {
            Addressing::Prp => {
                return Ok(Pointer { flags: 0, data: self.prps(cursor, wanted)?, len: wanted });
            }
            Addressing::DwordSgl => 3,
            Addressing::ByteSgl => 0,
        };
        let mut len = wanted;
        while len > 0 {
            let start = cursor.clone();
            match self.sgl(cursor, len, misalignment)? {
                Sgl::Whole(data) => return Ok(Pointer { flags: USES_SGL, data, len }),
                Sgl::Overflow(fitted) => (*cursor, len) = (start, fitted & !(block_size - 1)),
            }
        }
        Err(Refusal::Layout)
    }

    /// PRPs for `len` bytes, which all lie in the same page over and over.
    pub fn repeat_page(&mut self, page: u64, len: u32) -> SglDescriptor {
        let mut pages = Cursor::new(std::iter::repeat((page, PAGE_SIZE as u32)));
        self.prps(&mut pages, len).expect("whole pages always make PRPs")
    }

    #[inline]
    fn sgl(
        &mut self,
        cursor: &mut Cursor<impl Iterator<Item = (u64, u32)>>,
        len: u32,
        misalignment: u64,
    ) -> Result<Sgl, Refusal> {
        let data_block = |(iova, len): (u64, u32)| match (iova | u64::from(len)) & misalignment {
            0 => Ok(SglDescriptor::new(SglDescriptor::DATA_BLOCK, iova, len)),
            _ => Err(Refusal::Layout),
        };
        // The open run grows while pieces adjoin, and goes to the list when one does not.
        let mut run = cursor.take(len)?;
        let (mut covered, mut listed) = (run.1, 0);
        while covered < len {
            let piece = cursor.take(len - covered)?;
            if piece.0 == run.0 + u64::from(run.1) {
                run.1 += piece.1;
            } else if listed == MAX_PIECES - 1 {
                return Ok(Sgl::Overflow(covered));
            } else {
                self.set::<2>(listed, zerocopy::transmute!(data_block(run)?));
                listed += 1;
                run = piece;
            }
            covered += piece.1;
        }
        let last = data_block(run)?;
        if listed == 0 {
            return Ok(Sgl::Whole(last));
        }
        self.set::<2>(listed, zerocopy::transmute!(last));
        let list_bytes = (listed + 1) * size_of::<SglDescriptor>();
        Ok(Sgl::Whole(SglDescriptor::new(SglDescriptor::LAST_SEGMENT, self.iova(), list_bytes as u32)))
    }

    #[inline]
    fn prps(
        &mut self,
        cursor: &mut Cursor<impl Iterator<Item = (u64, u32)>>,
        len: u32,
    ) -> Result<SglDescriptor, Refusal> {
        let (first, mut covered) = cursor.take(len)?;
        if first % 4 != 0 {
            return Err(Refusal::Layout);
        }
        // Every page after the first goes to the list.
        let (mut page, mut end) = ((first | (PAGE - 1)) + 1, first + u64::from(covered));
        let (mut listed, mut last_listed) = (0, 0);
        loop {
            while page < end {
                self.set(listed, [page.to_le()]);
                (listed, last_listed) = (listed + 1, page);
                page += PAGE;
            }
            if covered == len {
                break;
            }
            let (iova, piece_len) = cursor.take(len - covered)?;
            if iova != end {
                if (iova | end) % PAGE != 0 {
                    return Err(Refusal::Layout);
                }
                page = iova;
            }
            end = iova + u64::from(piece_len);
            covered += piece_len;
        }
        let second = if listed > 1 { self.iova() } else { last_listed };
        Ok(zerocopy::transmute!([first.to_le(), second.to_le()]))
    }
}
