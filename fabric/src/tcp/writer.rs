//! Builds PDU headers, with the digests and the padding that the connection has agreed on.

use zerocopy::{Immutable, IntoBytes, Unaligned};

use super::digest::{Digest, Digests};
use super::fault::Fault;
use super::pdu::{self, COMMON_LEN, Common};
use crate::{Fatal, Output};

/// Enough to pad any header to any alignment.
static PADDING: [u8; 128] = [0; 128];

pub struct Writer {
    pub digests: Digests,
    /// The peer's HPDA or CPDA.
    pub alignment: u8,
    /// Nothing may follow a termination request.
    closed: bool,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Header<T> {
    common: Common,
    specific: T,
}

impl Writer {
    pub fn new(digests: Digests) -> Self {
        Self { digests, alignment: 0, closed: false }
    }

    /// Writes a header that `data_len` bytes of payload will follow.
    #[inline(always)]
    pub fn header<T>(&self, kind: u8, mut flags: u8, specific: &T, data_len: u32, out: &mut impl Output)
    where
        T: IntoBytes + Immutable + Unaligned + Copy,
    {
        if self.closed {
            return;
        }
        let len = COMMON_LEN + size_of::<T>();
        let end = len + self.digests.header_len();
        let (mut data_start, mut total_len) = (0, end as u32);
        flags |= u8::from(self.digests.header) * pdu::HAS_HEADER_DIGEST;
        if data_len > 0 {
            flags |= u8::from(self.digests.data) * pdu::HAS_DATA_DIGEST;
            data_start = match self.alignment {
                0 => end,
                dwords => end.next_multiple_of((usize::from(dwords) + 1) * 4),
            };
            total_len = data_start as u32 + data_len + self.digests.data_len();
        }
        let common = Common {
            kind,
            flags,
            header_len: len as u8,
            data_start: data_start as u8,
            total_len: total_len.into(),
        };
        let header = Header { common, specific: *specific };
        if self.digests.header {
            write_digested(header.as_bytes(), out)
        } else {
            out.write(header.as_bytes())
        }
        if data_start > end {
            out.write(&PADDING[..data_start - end]);
        }
    }

    #[inline]
    pub fn data_digest(&self, digest: Digest, out: &mut impl Output) {
        if self.digests.data && !self.closed {
            out.write(&digest.to_wire());
        }
    }

    /// Writes an ICReq or an ICResp, which asks for no alignment.
    pub fn init(&self, kind: u8, limit: u32, out: &mut impl Output) {
        let init = pdu::Init {
            version: 0.into(),
            alignment: 0,
            digests: self.digests.to_wire(),
            limit: limit.into(),
        };
        out.write(bare(kind, pdu::INIT_LEN, 0).as_bytes());
        out.write(init.as_bytes());
        out.write(&PADDING[..pdu::INIT_LEN - COMMON_LEN - size_of_val(&init)]);
    }

    /// Writes a termination request that quotes `header`, less its digest.
    #[cold]
    pub fn terminate(&mut self, kind: u8, fault: Fault, header: &[u8], out: &mut impl Output) {
        let stated_len = usize::from(header[pdu::field::HEADER_LEN as usize]);
        let quoted = &header[..stated_len.clamp(COMMON_LEN, header.len())];
        let (status, information) = fault.to_wire();
        let termination =
            pdu::Termination { status: status.into(), information: information.into(), reserved: [0; 10] };
        out.write(bare(kind, pdu::SHORT_LEN, quoted.len()).as_bytes());
        out.write(termination.as_bytes());
        out.write(quoted);
        self.closed = true;
    }

    /// Falls silent after the peer's termination request.
    #[cold]
    pub fn terminated(&mut self, request: &pdu::Termination) -> Fatal {
        self.closed = true;
        Fatal::Received(Fault::from_wire(request.status.get(), request.information.get()))
    }
}

#[inline(never)]
fn write_digested(header: &[u8], out: &mut impl Output) {
    out.write(header);
    out.write(&Digest::of(header).to_wire());
}

/// The common header of a PDU that never has digests or padding.
fn bare(kind: u8, header_len: usize, data_len: usize) -> Common {
    let total_len = ((header_len + data_len) as u32).into();
    Common { kind, flags: 0, header_len: header_len as u8, data_start: 0, total_len }
}
