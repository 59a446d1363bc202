//! Screens: loops that say whether any of a run of numbers has its bits in a range.
//!
//! A checked cast screens its source. The cast mostly waits for memory, so a screen costs little if
//! it shares the cast's own loop, and about half as much again if it has a loop of its own.

#![allow(unsafe_code)]

use super::elementwise::{Body, Params};

/// The numbers for which `(bits & keep) - first` is at most `span`, wrapping at their own width.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Screen {
    pub keep: u64,
    pub first: u64,
    pub span: u64,
}

/// A `Loop` that also says whether the screen may catch a value of its source. To save time it errs
/// on the side of `true`: for infinity and NaN, and for a very short run. If it says so of integers,
/// its results do not count, since it may have taken them to be small.
///
/// # Safety
/// As for a `Loop`.
pub(in crate::engine) type ScreenedLoop =
    unsafe fn(&Params, &Screen, *const u8, *mut u8, usize) -> bool;

/// Expands `$body` with `$word` standing for the unsigned integer of `$size` bytes.
macro_rules! with_word {
    ($size:expr, $word:ident, $body:expr) => {
        with_word!($size, $word in {1 => u8, 2 => u16, 4 => u32, _ => u64}, $body)
    };
    ($size:expr, $word:ident in {$($pattern:pat => $rust:ty),+}, $body:expr) => {
        match $size {
            $($pattern => {
                type $word = $rust;
                #[allow(clippy::unnecessary_cast, reason = "it is needed for the other widths")]
                $body
            })+
        }
    };
}

impl Screen {
    /// Whether it catches any of the numbers in `bytes`, each of which takes `size` bytes. Like the
    /// other loops here it only folds, since a branch would keep it from using vectors.
    #[inline(always)]
    pub fn catches(self, bytes: &[u8], size: usize) -> bool {
        with_word!(size, Word, {
            let numbers = bytes.as_chunks().0.iter().map(|it| Word::from_le_bytes(*it));
            let offsets = numbers.map(|x| (x & self.keep as Word).wrapping_sub(self.first as Word));
            offsets.fold(Word::MAX, Ord::min) <= self.span as Word
        })
    }
}

/// The loop of `B` with a screen in it, for a source of floats or else of integers.
///
/// # Safety
/// As for a [`ScreenedLoop`].
#[inline(always)]
#[cfg_attr(not(all(target_arch = "x86_64", not(miri))), expect(dead_code))]
pub(super) unsafe fn screened<B: Body, const FLOATS: bool>(
    params: &Params,
    &Screen { keep, first, span }: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    let [src_size, dst_size] = B::SIZES;
    const { assert!(matches!(B::SIZES[0], 1 | 2 | 4 | 8)) };
    with_word!(src_size, Word, {
        // SAFETY: each index is below `count`, so the value is inside both of the caller's runs.
        let numbers = (0..count).map(|index| unsafe {
            let source = src.add(index * src_size);
            let bits = source.cast::<Word>().read_unaligned();
            B::run(params, source, dst.add(index * dst_size), 1);
            bits
        });
        if FLOATS && src_size == 8 {
            // AVX2 has no maximum of 64-bit numbers, and the upper half is enough to err safely.
            let upper = |bits: u64| (bits >> 32) as u32;
            numbers.map(|x| upper(x as u64) & upper(keep)).fold(0, Ord::max) >= upper(first)
        } else if FLOATS {
            numbers.map(|x| x & keep as Word).fold(0, Ord::max) >= first as Word
        } else {
            // The integers that are not caught number a power of two, and the bias moves them to 0.
            let bias = !first.wrapping_add(span) as Word;
            let sums = numbers.map(|x| x.wrapping_add(bias));
            sums.fold(0, |all, sum| all | sum) >= (first as Word).wrapping_add(bias)
        }
    })
}
