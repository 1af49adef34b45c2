//! One mapping of frames, which cores share out.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{FRAME_SIZE, Frame, RETIRED};

const HUGEPAGE_BITS: u8 = 21;

pub struct Region {
    pub(super) id: u32,
    pub(super) frames: Box<[Frame]>,
    base: NonNull<u8>,
    iova: u64,
    hugepages: bool,
    /// How many shares, and how many frames, have been given out.
    given: Mutex<(u16, usize)>,
    _mapping: MmapRaw,
}

// SAFETY: a region's own methods touch no frame, and each frame is reached by one thread at a time.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Maps `frames` frames, on hugepages if there are enough. Drives will see them from `iova` on.
    pub fn anonymous(frames: usize, iova: u64) -> io::Result<Arc<Self>> {
        let len = frames * FRAME_SIZE;
        let huge = MmapOptions::new()
            .len(len.next_multiple_of(1 << HUGEPAGE_BITS))
            .huge(Some(HUGEPAGE_BITS))
            .map_anon();
        let hugepages = huge.is_ok();
        let mapping = MmapRaw::from(huge.or_else(|_| MmapOptions::new().len(len).map_anon())?);
        if !hugepages {
            // Transparent hugepages are the next best, and a kernel without them changes only the speed.
            let _ = mapping.advise(Advice::HugePage);
        }
        let base = NonNull::new(mapping.as_mut_ptr()).expect("a mapping has an address");
        // No id comes twice, or a loan could be accepted for a frame that is in use.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed).try_into().map_err(io::Error::other)?;
        let frame = |index: usize| Frame {
            bytes: base.as_ptr().wrapping_add(index * FRAME_SIZE),
            iova: iova + (index * FRAME_SIZE) as u64,
            shelf: Cell::new(ptr::null()),
            next_free: Cell::new(ptr::null()),
            references: Cell::new(0),
            home: Cell::new(0),
        };
        Ok(Arc::new(Self {
            id,
            frames: (0..frames).map(frame).collect(),
            base,
            iova,
            hugepages,
            given: Mutex::new((0, 0)),
            _mapping: mapping,
        }))
    }

    /// Sets the next `frames` frames aside for one core.
    pub fn share(self: &Arc<Self>, frames: usize) -> Share {
        let mut given = self.given.lock().expect("no holder of this lock goes on after a panic");
        let (id, start) = *given;
        // A sum that wrapped would give two cores the same frames.
        assert!(frames <= self.frames.len() - start && id < RETIRED, "the region is sized for its shares");
        *given = (id + 1, start + frames);
        Share { region: Arc::clone(self), id, frames: start..start + frames }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// The region's length in bytes.
    pub fn size(&self) -> usize {
        self.frames.len() * FRAME_SIZE
    }

    /// Where drives see the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.iova
    }

    pub fn on_hugepages(&self) -> bool {
        self.hugepages
    }
}

/// Frames set aside for a core, which makes its [`Pool`](super::Pool) from them on its own thread.
pub struct Share {
    pub(super) region: Arc<Region>,
    pub(super) id: u16,
    pub(super) frames: Range<usize>,
}
