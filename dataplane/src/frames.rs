//! A command's data in frames: laid out to be sent, or gathered as it arrives.

use shunt_fabric::Output;
use shunt_netstack::{Buf, ConnId, FRAME_SIZE, Pool, ReadLayout, SendQueue, Transport};

use crate::backend::Shape;
use crate::streams::Streams;

/// The first frame of a PDU shares its segment with the end of the PDU before, a response and a header.
const ROOM_FOR_HEADERS: usize = 64;
const RESERVED: &str = "the frames were reserved";

/// Lets a protocol write to a connection.
pub(crate) struct Stream<'a, T>(pub &'a mut Streams<T>, pub ConnId);

impl<T: Transport> Output for Stream<'_, T> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0.send_queue(self.1).write(bytes);
    }
}

/// The same, for one who is sure to write, and so looks the queue up once.
pub(crate) struct Queued<'a>(pub &'a mut SendQueue);

impl Output for Queued<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }
}

/// The lengths of the pieces that `len` bytes are sent in.
#[inline]
pub(crate) fn pieces(layout: ReadLayout, mut len: usize, before: usize) -> impl Iterator<Item = usize> {
    let mut room = if layout.headroom == 0 { layout.capacity } else { layout.capacity - before };
    std::iter::from_fn(move || {
        let piece = len.min(std::mem::replace(&mut room, layout.capacity));
        len -= piece;
        (piece > 0).then_some(piece)
    })
}

/// Appends empty frames for a read of `len` bytes.
#[inline]
pub(crate) fn lay_out(pool: &Pool, layout: ReadLayout, len: usize, data: &mut Vec<Buf>) {
    for piece in pieces(layout, len, ROOM_FOR_HEADERS) {
        let mut buf = pool.take().expect(RESERVED);
        buf.set_range(layout.headroom, piece);
        data.push(buf);
    }
}

/// Collects a write's data in a backend's shape, within a set number of frames. What has that shape stays
/// where it was received, and the rest is copied once.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gather {
    /// 0 for whole pages.
    alignment: usize,
    frames: usize,
    received: usize,
    len: usize,
    /// The last piece is a frame of our own, which can take more.
    extensible: bool,
}

impl Gather {
    #[inline]
    pub fn new(shape: Shape, len: usize) -> Self {
        let (alignment, frames) = match shape {
            Shape::Pages => (0, len.div_ceil(FRAME_SIZE)),
            // Room for every segment at the usual MTU, and for the ends of two more.
            Shape::Aligned(alignment) => (alignment, len / 1024 + 4),
        };
        Self { alignment, frames, received: 0, len, extensible: false }
    }

    /// The most frames that the data will hold.
    #[inline]
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Takes `len` bytes of `buf` from `start`, and returns how many it copied.
    #[inline(always)]
    pub fn take(&mut self, pool: &Pool, data: &mut Vec<Buf>, buf: &Buf, start: usize, len: usize) -> usize {
        // For whole pages the mask has every bit, so that no piece passes.
        let is_in_shape =
            (self.received | (buf.headroom() + start) | len) & self.alignment.wrapping_sub(1) == 0;
        let frames_left = (self.len - self.received - len).div_ceil(FRAME_SIZE);
        if !is_in_shape || len == 0 || data.len() + frames_left >= self.frames {
            return self.reshape(pool, data, buf, start, len);
        }
        data.push(buf.slice(start, len));
        (self.received, self.extensible) = (self.received + len, false);
        0
    }

    #[inline(never)]
    fn reshape(&mut self, pool: &Pool, data: &mut Vec<Buf>, buf: &Buf, start: usize, len: usize) -> usize {
        let mask = self.alignment.wrapping_sub(1);
        let head = (self.received.wrapping_neg() & mask).min(len);
        let body = (len - head) & !mask;
        // The head fits the frame that holds the bytes before it.
        let frames_needed = data.len() + 1 + (self.len - self.received - head - body).div_ceil(FRAME_SIZE);
        if self.alignment == 0
            || body == 0
            || (buf.headroom() + start + head) & mask != 0
            || frames_needed > self.frames
        {
            if len < FRAME_SIZE || self.alignment != 0 || !self.received.is_multiple_of(FRAME_SIZE) {
                return self.copy(pool, data, &buf[start..start + len]);
            }
            // A whole page, in its place.
            data.push(buf.clone());
            (self.received, self.extensible) = (self.received + len, false);
            return 0;
        }
        if head > 0 {
            self.copy(pool, data, &buf[start..start + head]);
        }
        data.push(buf.slice(start + head, body));
        (self.received, self.extensible) = (self.received + body, false);
        if head + body < len {
            self.copy(pool, data, &buf[start + head + body..start + len]);
        }
        len - body
    }

    /// Takes a copy of `bytes`, and returns their count.
    pub fn copy(&mut self, pool: &Pool, data: &mut Vec<Buf>, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() {
            match data.last_mut().filter(|last| self.extensible && last.tailroom() > 0) {
                Some(last) => rest = &rest[last.append(rest)..],
                None => {
                    let mut fresh = pool.take().expect(RESERVED);
                    fresh.set_range(0, 0);
                    data.push(fresh);
                    self.extensible = true;
                }
            }
        }
        self.received += bytes.len();
        bytes.len()
    }
}

#[cfg(test)]
mod tests {
    use shunt_netstack::Region;

    use super::*;

    /// Gathers `len` random bytes from pieces that `cut` places and sizes. Returns how many were copied.
    fn gather(shape: Shape, len: usize, mut cut: impl FnMut() -> (usize, usize)) -> usize {
        let pool = Pool::new(Region::anonymous(256, 0).unwrap().share(256));
        let mut rng = fastrand::Rng::with_seed(len as u64);
        let bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
        let (mut gather, mut data, mut copied, mut rest) =
            (Gather::new(shape, len), Vec::new(), 0, &bytes[..]);
        while !rest.is_empty() {
            let ((offset, size), mut buf) = (cut(), pool.take().unwrap());
            let piece = rest.split_off(..size.min(rest.len())).unwrap();
            buf.set_range(offset, 0);
            buf.append(piece);
            copied += gather.take(&pool, &mut data, &buf, 0, piece.len());
            assert!(data.len() <= gather.frames());
        }
        assert_eq!(data.iter().flat_map(|buf| buf.iter().copied()).collect::<Vec<_>>(), bytes);
        for (index, buf) in data.iter().enumerate() {
            match shape {
                Shape::Pages => {
                    assert!(buf.headroom() == 0 && (buf.len() == FRAME_SIZE || index + 1 == data.len()))
                }
                Shape::Aligned(to) => {
                    assert!(buf.headroom() % to == 0 && buf.len() % to == 0 && !buf.is_empty())
                }
            }
        }
        copied
    }

    #[test]
    fn any_pieces_come_out_in_shape_and_within_the_allowance() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..600 {
            let shape = [Shape::Pages, Shape::Aligned(1), Shape::Aligned(4)][rng.usize(..3)];
            let (len, largest) = (512 << rng.usize(..9), [5, 200, 3000][rng.usize(..3)]);
            assert!(gather(shape, len, || (rng.usize(..1000), rng.usize(1..largest))) <= len);
        }
    }

    #[test]
    fn only_what_is_out_of_shape_is_copied() {
        assert_eq!(gather(Shape::Aligned(4), 128 << 10, || (324, 1448)), 0);
        assert_eq!(gather(Shape::Pages, 128 << 10, || (324, 1448)), 128 << 10);
        assert_eq!(gather(Shape::Aligned(4), 4096, || (326, 1448)), 4096);
        let mut parts = [(0, 4096), (0, 96), (0, 4096), (0, 4000), (0, 4096)].into_iter();
        assert_eq!(gather(Shape::Pages, 16 << 10, || parts.next().unwrap()), 8192);
        // A seam in the middle of a dword costs that dword.
        let mut parts = [(388, 3646), (322, 3712)].into_iter();
        assert_eq!(gather(Shape::Aligned(4), 4096, || parts.next().unwrap()), 4);
    }
}
