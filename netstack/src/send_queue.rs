//! What a connection has yet to send, or to see acknowledged: a list of byte slices.

use std::collections::VecDeque;
use std::ops::Deref;

use crate::Buf;

/// Holds any PDU header of a target, digest included, and keeps a piece to half a cache line. Segments end
/// where pieces do, so whole dwords keep the peer's payload aligned.
pub(crate) const INLINE: usize = 28;

#[derive(Debug)]
pub enum Piece {
    /// A length, and that many bytes followed by zeros.
    Inline(u8, [u8; INLINE]),
    Frame(Buf),
    Heap(Box<[u8]>),
}

const _: () = assert!(size_of::<Piece>() == 32);

impl Deref for Piece {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Frame(buf) => buf,
            Self::Heap(bytes) => bytes,
        }
    }
}

/// A byte's place in a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pub piece: usize,
    pub offset: usize,
}

#[derive(Debug, Default)]
pub struct SendQueue {
    /// None is empty.
    pub(crate) pieces: VecDeque<Piece>,
    /// Bytes of the first piece that are already consumed.
    pub(crate) skip: usize,
    len: usize,
}

impl SendQueue {
    /// Queues a copy of a few bytes, such as a header. It needs no frame, so it cannot fail.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        if !(1..=INLINE).contains(&bytes.len()) {
            return self.write_in_pieces(bytes);
        }
        let mut inline = [0; INLINE];
        inline[..bytes.len()].copy_from_slice(bytes);
        self.pieces.push_back(Piece::Inline(bytes.len() as u8, inline));
        self.len += bytes.len();
    }

    fn write_in_pieces(&mut self, bytes: &[u8]) {
        bytes.chunks(INLINE).for_each(|chunk| self.write(chunk));
    }

    /// Queues payload by reference. It must not be empty.
    #[inline]
    pub fn push(&mut self, buf: Buf) {
        assert!(!buf.is_empty());
        self.len += buf.len();
        self.pieces.push_back(Piece::Frame(buf));
    }

    /// Queues bytes from outside the pool, so that admin replies never wait for frames.
    pub fn push_heap(&mut self, bytes: Box<[u8]>) {
        if !bytes.is_empty() {
            self.len += bytes.len();
            self.pieces.push_back(Piece::Heap(bytes));
        }
    }

    /// Bytes queued, sent or not.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many slices are queued, which is what the queue's own memory grows with.
    #[inline]
    pub fn slices(&self) -> usize {
        self.pieces.len()
    }

    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.iter()
    }

    /// Takes the first piece back, from a queue that no transport has sent from.
    #[inline]
    pub fn pop(&mut self) -> Option<Piece> {
        debug_assert_eq!(self.skip, 0);
        self.pieces.pop_front().inspect(|piece| self.len -= piece.len())
    }

    /// The place of the byte that lies `count` bytes into the queue.
    pub(crate) fn locate(&self, count: usize) -> Position {
        let mut position = Position { piece: 0, offset: self.skip + count };
        while position.offset >= self.pieces[position.piece].len() {
            position.offset -= self.pieces[position.piece].len();
            position.piece += 1;
        }
        position
    }

    /// Drops the first `count` bytes, and returns how many [`Buf`]s that let go of.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize) -> u32 {
        self.len -= count;
        let mut left = self.skip + count;
        let mut frames = 0;
        let mut is_spent = |piece: &&Piece| {
            let Some(rest) = left.checked_sub(piece.len()) else { return false };
            (left, frames) = (rest, frames + u32::from(matches!(piece, Piece::Frame(_))));
            true
        };
        let spent = self.pieces.iter().take_while(&mut is_spent).count();
        self.pieces.drain(..spent);
        self.skip = left;
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Pool, Region};

    #[test]
    fn a_frame_is_held_until_its_last_byte_is_consumed() {
        let pool = Pool::new(Region::anonymous(1, 0).unwrap().share(1));
        let mut queue = SendQueue::default();
        queue.write(&[1; 72]);
        queue.push(pool.take().unwrap());
        queue.push_heap(Box::new([2; 10]));
        assert_eq!(queue.consume(72 + 4095), 0);
        assert_eq!((queue.len(), pool.available()), (11, 0));
        assert_eq!(queue.consume(2), 1);
        assert_eq!((queue.len(), queue.skip, pool.available()), (9, 1, 1));
    }
}
