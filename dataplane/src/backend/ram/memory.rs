//! Memory that several cores read and write, never the same bytes at once.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use memmap2::{MmapMut, MmapRaw};
use shunt_netstack::sync::{AtomicBool, sized};

/// Each run of this many bytes belongs to the next stripe, round and round.
const GRANULE: usize = 16 << 10;
const STRIPES: usize = sized(1024, 4);
/// Beyond this the CPU fetches ahead by itself.
const PREFETCH: usize = 4096;

/// A lock with a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
struct Stripe(AtomicBool);

/// A mapping, and the bytes of the namespace that it keeps.
#[derive(Clone)]
struct Extent {
    bytes: Range<usize>,
    mapping: Arc<MmapRaw>,
}

/// A namespace's memory: what it began with, and a mapping for each time that it grew.
#[derive(Clone)]
pub(in crate::backend) struct Extents(Vec<Extent>);

impl Extents {
    pub(super) fn len(&self) -> usize {
        self.0.last().map_or(0, |last| last.bytes.end)
    }

    pub(super) fn pop(&mut self) {
        self.0.pop();
    }

    pub(super) fn push(&mut self, mapping: MmapMut, len: usize) {
        assert!(len <= mapping.len());
        self.0.push(Extent { bytes: self.len()..self.len() + len, mapping: Arc::new(mapping.into()) });
    }
}

/// One core's handle.
pub(super) struct Memory {
    /// Kept beside the list, as most namespaces have no other.
    first: Extent,
    extents: Extents,
    /// `None` in a mapping's only handle.
    stripes: Option<Arc<[Stripe; STRIPES]>>,
}

impl Memory {
    /// Makes every handle that the first `len` bytes of `mapping` will ever have, so that all have the same stripes.
    pub fn share(mapping: MmapMut, len: usize, cores: usize) -> (Extents, Vec<Self>) {
        let mut extents = Extents(Vec::new());
        extents.push(mapping, len);
        let stripes = (cores > 1).then(|| Arc::new(std::array::from_fn(|_| Stripe::default())));
        let handle =
            |_| Self { first: extents.0[0].clone(), extents: extents.clone(), stripes: stripes.clone() };
        let handles = (0..cores).map(handle).collect();
        (extents, handles)
    }

    pub fn grow(&mut self, extents: &Extents) {
        assert!(Arc::ptr_eq(&extents.0[0].mapping, &self.first.mapping), "it is this namespace's memory");
        self.extents = extents.clone();
    }

    #[inline]
    pub fn is_in_first_extent(&self, range: &Range<usize>) -> bool {
        range.end <= self.first.bytes.end
    }

    /// Asks the CPU to fetch the start of a range, if that is in the first extent. Into its second cache, which
    /// can wait for more lines at once.
    #[inline]
    pub fn prefetch(&self, range: &Range<usize>) {
        #[cfg(target_arch = "x86_64")]
        if self.is_in_first_extent(range) {
            use std::arch::x86_64::{_MM_HINT_T2, _mm_prefetch};
            for block in 0..range.len().min(PREFETCH) / 512 {
                let start = self.first.mapping.as_ptr().wrapping_add(range.start + 512 * block);
                for line in 0..8 {
                    // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing.
                    unsafe { _mm_prefetch::<_MM_HINT_T2>(start.wrapping_add(64 * line).cast()) }
                }
            }
        }
    }

    /// Runs `work` on a range of the first extent, unless another core is in it or near it.
    #[inline]
    pub fn try_with<T>(&mut self, range: Range<usize>, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        assert!(range.start <= range.end && self.is_in_first_extent(&range));
        let _held = match &self.stripes {
            Some(stripes) => Some(Held::try_take(stripes, &range)?),
            None => None,
        };
        // SAFETY: the range is in the mapping. This handle is borrowed, and either it is the only one, or
        // every other needs one of the stripes held here to reach these bytes.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(self.first.mapping.as_mut_ptr().add(range.start), range.len())
        };
        Some(work(bytes))
    }

    /// The same for any range: `work` gets each extent's part of it, in order.
    pub fn try_with_parts(&mut self, range: Range<usize>, mut work: impl FnMut(&mut [u8])) -> Option<()> {
        assert!(range.start <= range.end && range.end <= self.extents.len());
        let _held = match &self.stripes {
            Some(stripes) => Some(Held::try_take(stripes, &range)?),
            None => None,
        };
        let first = self.extents.0.partition_point(|extent| extent.bytes.end <= range.start);
        for extent in self.extents.0[first..].iter().take_while(|extent| extent.bytes.start < range.end) {
            let part = range.start.max(extent.bytes.start)..range.end.min(extent.bytes.end);
            // SAFETY: the part is in this extent's mapping, and is ours as in `try_with`.
            work(unsafe {
                let start = extent.mapping.as_mut_ptr().add(part.start - extent.bytes.start);
                std::slice::from_raw_parts_mut(start, part.len())
            });
        }
        Some(())
    }
}

struct Held<'a> {
    stripes: &'a [Stripe; STRIPES],
    granules: Range<usize>,
}

impl<'a> Held<'a> {
    /// All of the range's stripes, or none.
    #[inline]
    fn try_take(stripes: &'a [Stripe; STRIPES], bytes: &Range<usize>) -> Option<Self> {
        let first = bytes.start / GRANULE;
        let end = bytes.end.div_ceil(GRANULE).min(first + STRIPES);
        let mut held = Self { stripes, granules: first..first };
        while held.granules.end < end {
            if stripes[held.granules.end % STRIPES].0.swap(true, Ordering::Acquire) {
                return None;
            }
            held.granules.end += 1;
        }
        Some(held)
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        for granule in self.granules.clone() {
            self.stripes[granule % STRIPES].0.store(false, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_range_turns_others_away_and_a_refusal_holds_nothing() {
        let all = 0..GRANULE * (STRIPES + 2);
        let (_, mut handles) = Memory::share(MmapMut::map_anon(all.end).unwrap(), all.end, 2);
        let [first, second] = &mut handles[..] else { unreachable!() };
        let outcomes = first.try_with(2 * GRANULE..2 * GRANULE + 512, |_| {
            [0..2 * GRANULE + 1, all.clone(), 0..2 * GRANULE, 3 * GRANULE..4 * GRANULE]
                .map(|range| second.try_with(range, |_| ()).is_some())
        });
        assert_eq!(outcomes, Some([false, false, true, true]));
        assert_eq!(second.try_with(all.clone(), |bytes| bytes.len()), Some(all.end));
    }
}

#[cfg(all(test, feature = "loom"))]
mod models {
    use shunt_netstack::sync::model::{Plain, check, spawn};

    use super::*;

    #[test]
    fn a_core_that_gets_the_bytes_has_them_alone_and_sees_the_last_write() {
        let caught = check(|| {
            let len = GRANULE * (STRIPES + 1);
            let (_, handles) = Memory::share(MmapMut::map_anon(len).unwrap(), len, 2);
            // It stands for the bytes, which loom cannot see. Its own accesses order nothing.
            let count = Arc::new(Plain::new(0));
            let core = |(mut memory, range): (Memory, Range<usize>)| {
                let count = Arc::clone(&count);
                let add =
                    move |_: &mut [u8]| count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
                spawn(move || (memory.try_with(range, add).is_some(), memory))
            };
            let ranges = [0..GRANULE + 1, GRANULE..2 * GRANULE + 1];
            let cores = Vec::from_iter(handles.into_iter().zip(ranges).map(core));
            let (got, mut handles): (Vec<_>, Vec<_>) =
                cores.into_iter().map(|core| core.join().unwrap()).unzip();
            let is_free = handles[0].try_with_parts(0..len, |_| ()).is_some();
            let writes = got.iter().filter(|&&got| got).count();
            is_free && writes > 0 && count.load(Ordering::Relaxed) == writes
        });
        assert_eq!(caught, ["relaxed swap", "split swap", "relaxed store"]);
    }
}
