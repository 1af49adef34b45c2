//! The Internet checksum (RFC 1071) of payloads, with the widest vectors that the CPU has.

#![allow(unsafe_code)]

use std::ops::Add;

/// A ones' complement sum, in the byte order of the data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum(u16);

impl Sum {
    #[inline]
    fn fold(wide: u64) -> Self {
        let half = (wide.wrapping_add(wide.rotate_left(32)) >> 32) as u32;
        Self((half.wrapping_add(half.rotate_left(16)) >> 16) as u16)
    }

    /// The sum of one big-endian word.
    #[inline]
    pub fn word(value: u16) -> Self {
        Self(value.to_be())
    }

    /// The sum of big-endian words that have been added up as numbers.
    #[inline]
    pub fn words(total: u64) -> Self {
        Self::word(Self::fold(total).0)
    }

    /// What these bytes add to a sum in which they start at `offset`.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        if offset.is_multiple_of(2) { self } else { Self(self.0.swap_bytes()) }
    }

    /// The value for a header's checksum field.
    #[inline]
    pub fn finish(self) -> u16 {
        !u16::from_be(self.0)
    }

    /// Whether the bytes summed, checksum field included, are intact.
    #[inline]
    pub fn is_valid(self) -> bool {
        self.0 == 0xffff
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let (sum, carry) = self.0.overflowing_add(other.0);
        Self(sum + u16::from(carry))
    }
}

/// Below this, setting up vectors costs more than they save.
const VECTOR_MIN: usize = 64;

#[inline]
pub fn of(bytes: &[u8]) -> Sum {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= VECTOR_MIN {
        // SAFETY: the source is valid for its length, and nothing is written.
        if let Some(wide) = unsafe { x86::sum::<false>(std::ptr::null_mut(), bytes) } {
            return Sum::fold(wide);
        }
    }
    Sum::fold(scalar(bytes))
}

/// For a few bytes whose count the compiler knows.
#[inline(always)]
pub(crate) fn of_few(bytes: &[u8]) -> Sum {
    Sum::fold(scalar(bytes))
}

/// Copies `source` to `target`, which has the same length, and sums it on the way.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) -> Sum {
    assert_eq!(target.len(), source.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the target is as long as the source.
    if let Some(wide) = unsafe { x86::sum::<true>(target.as_mut_ptr(), source) } {
        return Sum::fold(wide);
    }
    target.copy_from_slice(source);
    Sum::fold(scalar(target))
}

#[inline(always)]
fn scalar(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let sum: u64 = words.iter().map(|word| u64::from(u32::from_ne_bytes(*word))).sum();
    let last = match *rest {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    };
    sum + u64::from(u32::from_ne_bytes(last))
}

/// Each 64-bit lane adds up its two halves apart, so no carry is ever lost.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    /// # Safety
    /// With `COPY`, `target` is valid for `source.len()` bytes, none of which is in `source`.
    #[inline]
    pub unsafe fn sum<const COPY: bool>(target: *mut u8, source: &[u8]) -> Option<u64> {
        // SAFETY: the CPU has the feature, and the caller vouches for `target`.
        unsafe {
            if is_x86_feature_detected!("avx512bw") {
                Some(avx512::<COPY>(target, source))
            } else if is_x86_feature_detected!("avx2") {
                Some(avx2::<COPY>(target, source))
            } else {
                None
            }
        }
    }

    /// # Safety
    /// As for [`sum`], on a CPU that has these features.
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn avx512<const COPY: bool>(target: *mut u8, source: &[u8]) -> u64 {
        let (mut all, mut high) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        let mut add = |data| {
            all = _mm512_add_epi64(all, data);
            high = _mm512_add_epi64(high, _mm512_srli_epi64::<32>(data));
        };
        let (blocks, rest) = source.as_chunks::<64>();
        // SAFETY: every block lies in the source, the target is as long, and the mask confines the last
        // accesses to the length of `rest`.
        unsafe {
            for (index, block) in blocks.iter().enumerate() {
                let mut data = _mm512_loadu_si512(block.as_ptr().cast());
                if COPY {
                    // Or the compiler sees a copy, and makes a second pass of it.
                    asm!("/* {0} */", inout(zmm_reg) data, options(pure, nomem, nostack, preserves_flags));
                    _mm512_storeu_si512(target.add(index * 64).cast(), data);
                }
                add(data);
            }
            let mask = (1u64 << rest.len()) - 1;
            let data = _mm512_maskz_loadu_epi8(mask, rest.as_ptr().cast());
            if COPY {
                _mm512_mask_storeu_epi8(target.add(blocks.len() * 64).cast(), mask, data);
            }
            add(data);
        }
        let low = _mm512_sub_epi64(all, _mm512_slli_epi64::<32>(high));
        _mm512_reduce_add_epi64(_mm512_add_epi64(low, high)) as u64
    }

    /// # Safety
    /// As for [`sum`], on a CPU that has this feature.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn avx2<const COPY: bool>(target: *mut u8, source: &[u8]) -> u64 {
        let (mut all, mut high) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        /// From `KEEP_LAST[n]` on, a mask for the last n bytes of a vector.
        static KEEP_LAST: [[u8; 32]; 2] = [[0; 32], [0xff; 32]];
        let Some(last) = source.len().checked_sub(32) else {
            if COPY {
                // SAFETY: the target is as long as the source.
                unsafe { target.copy_from_nonoverlapping(source.as_ptr(), source.len()) };
            }
            return super::scalar(source);
        };
        let take = |at: usize| {
            // SAFETY: no `at` is past `last`, and the target is as long as the source.
            unsafe {
                let mut data = _mm256_loadu_si256(source.as_ptr().add(at).cast());
                if COPY {
                    asm!("/* {0} */", inout(ymm_reg) data, options(pure, nomem, nostack, preserves_flags));
                    _mm256_storeu_si256(target.add(at).cast(), data);
                }
                data
            }
        };
        let mut add = |data| {
            all = _mm256_add_epi64(all, data);
            high = _mm256_add_epi64(high, _mm256_srli_epi64::<32>(data));
        };
        let mut at = 0;
        let mut take_run = |len: usize| {
            (0..len / 32).for_each(|step| add(take(at + 32 * step)));
            at += len;
        };
        (0..source.len() / 512).for_each(|_| take_run(512));
        // Each bit of the length has straight code of its own.
        for len in [256, 128, 64, 32] {
            if source.len() & len != 0 {
                take_run(len);
            }
        }
        // The last vector overlaps the one before. If it starts at an odd byte, its words are swapped.
        // SAFETY: fewer than 32 bytes are left, so the mask lies in the table.
        let mask =
            unsafe { _mm256_loadu_si256(KEEP_LAST.as_flattened().as_ptr().add(source.len() - at).cast()) };
        let rest = _mm256_and_si256(take(last), mask);
        add(if last % 2 == 0 {
            rest
        } else {
            _mm256_or_si256(_mm256_slli_epi16::<8>(rest), _mm256_srli_epi16::<8>(rest))
        });
        let lanes = _mm256_add_epi64(_mm256_sub_epi64(all, _mm256_slli_epi64::<32>(high)), high);
        let pair = _mm_add_epi64(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256::<1>(lanes));
        (_mm_cvtsi128_si64(pair) + _mm_extract_epi64::<1>(pair)) as u64
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::checksum as reference;

    use super::*;

    #[test]
    fn every_length_and_split_agrees_with_smoltcp() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (0..1100).chain([1448, 4096, 8947]) {
            let random: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
            for data in [random, vec![0xff; len]] {
                let expected = !reference::data(&data);
                let mut copied = vec![0; len + 1];
                assert_eq!(of(&data).finish(), expected);
                assert_eq!(copy(&mut copied[..len], &data).finish(), expected);
                assert_eq!((&copied[..len], copied[len]), (&data[..], 0));
                let (head, tail) = data.split_at(rng.usize(..=len));
                assert_eq!((of(head) + of(tail).at(head.len())).finish(), expected);
                #[cfg(target_arch = "x86_64")]
                if is_x86_feature_detected!("avx2") {
                    copied.fill(0);
                    // SAFETY: the CPU has AVX2, and the target is long enough.
                    let wide = unsafe { x86::avx2::<true>(copied.as_mut_ptr(), &data) };
                    assert_eq!((Sum::fold(wide).finish(), &copied[..len]), (expected, &data[..]));
                }
            }
        }
    }
}
