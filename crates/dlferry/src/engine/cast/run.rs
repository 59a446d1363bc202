//! Runs a cast's chain of loops over contiguous values.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::chain::{Cast, LARGEST_ITEM};
use super::check::Check;
use super::small_float::SmallFloat;
use crate::element::Widen;
use crate::engine::axes::{Axis, pieces};
use crate::engine::bounds::Ends;
use crate::engine::copy::copy_run;
use crate::engine::simd::elementwise::{Params, ScreenedLoop};
use crate::engine::simd::screen::Screen;
use crate::engine::{DefaultFloatMode, Level};
use crate::number::Scalar;

/// The values that go through the whole chain together.
const CHUNK: usize = 512;
/// The source bytes that are checked together. They must fit the first cache.
const CHECKED_BYTES: usize = 16 << 10;

impl Cast {
    /// Converts `count` contiguous items.
    ///
    /// # Safety
    /// The source must be readable and the destination writable for that many, and the two must
    /// be disjoint.
    #[inline]
    pub unsafe fn run(&self, ends: Ends, count: usize) {
        // SAFETY: both functions touch only the `count` items that the caller vouches for.
        unsafe {
            match &self.check {
                None => self.run_stages(ends, count),
                Some(check) => self.run_checked(check, ends, count),
            }
        }
    }

    /// # Safety
    /// The ends must meet the conditions of [`Cast::run`].
    #[inline]
    unsafe fn run_stages(&self, ends: Ends, count: usize) {
        let src = ends.src.span(count * self.src_size);
        let dst = ends.dst.span(count * self.dst_size);
        // SAFETY: each way touches only the `count` items that the caller vouches for.
        unsafe {
            match &self.stages[..] {
                [] => copy_run(ends, count * self.src_size),
                [(run, params)] => run(params, src, dst, count * self.parts),
                _ => _ = self.run_chain(None, src, dst, count * self.parts),
            }
        }
    }

    /// # Safety
    /// The ends must meet the conditions of [`Cast::run`].
    #[inline(never)]
    unsafe fn run_checked(&self, check: &Check, ends: Ends, count: usize) {
        let screened = self.screened.zip(check.screen.as_ref());
        for (done, len) in pieces(count, CHECKED_BYTES / self.src_size) {
            let piece = ends.at(Axis::run(count, self.src_size, self.dst_size).offset(done));
            let src = piece.src.span(len * self.src_size);
            let dst = piece.dst.span(len * self.dst_size);
            // SAFETY: the piece is inside both sides, and nothing writes to its source meanwhile.
            unsafe {
                let is_suspect =
                    screened.is_none() || self.run_chain(screened, src, dst, len * self.parts);
                if screened.is_none() || (is_suspect && check.from.is_integer()) {
                    self.run_stages(piece, len);
                }
                if is_suspect {
                    check.inspect(std::slice::from_raw_parts(src, len * self.src_size), self.level);
                }
            }
        }
    }

    /// Runs one stage or more. `screened` takes the place of the first stage, and the result says
    /// whether its screen caught anything.
    ///
    /// # Safety
    /// The pointers must meet the conditions of [`Cast::run`], with `count` counting parts.
    /// `screened` must be this cast's own.
    #[inline(never)]
    unsafe fn run_chain(
        &self,
        screened: Option<(ScreenedLoop, &Screen)>,
        src: *const u8,
        dst: *mut u8,
        count: usize,
    ) -> bool {
        #[repr(align(64))]
        struct Scratch([MaybeUninit<[u8; CHUNK * LARGEST_ITEM]>; 2]);
        let mut scratch = Scratch([MaybeUninit::uninit(); 2]);
        let src_size = self.src_size / self.parts;
        let dst_size = self.dst_size / self.parts;
        let mut is_caught = false;
        // A lone stage needs no scratch.
        for (done, len) in pieces(count, if self.stages.len() == 1 { count } else { CHUNK }) {
            // SAFETY: the chunk is inside both sides, and fits either half of the scratch if that
            // is used. Each stage reads the type that the stage before it wrote.
            unsafe {
                let mut input = src.add(done * src_size);
                for (index, (run, params)) in self.stages.iter().enumerate() {
                    let output = if index + 1 == self.stages.len() {
                        dst.add(done * dst_size)
                    } else {
                        scratch.0[index % 2].as_mut_ptr().cast()
                    };
                    match screened.filter(|_| index == 0) {
                        Some((run, screen)) => is_caught |= run(params, screen, input, output, len),
                        None => run(params, input, output, len),
                    }
                    input = output;
                }
            }
        }
        is_caught
    }
}

impl SmallFloat {
    /// # Safety
    /// `values` must hold `count` of this float, and `wide` have room for that many `f32`, apart
    /// from them.
    #[inline]
    pub unsafe fn widen(&self, values: *const u8, wide: *mut u8, count: usize, level: Level) {
        // SAFETY: the caller promises just what a `Loop` needs, and the parameters are the decoder's.
        unsafe { self.decoder(level)(&self.params, values, wide, count) }
    }

    /// # Safety
    /// `wide` must hold `count` of `f32`, and `values` have room for that many of this float, apart
    /// from them.
    #[inline]
    pub unsafe fn narrow(&self, wide: *const u8, values: *mut u8, count: usize, level: Level) {
        // SAFETY: the caller promises just what a `Loop` needs, and the parameters are the encoder's.
        unsafe { self.encoder(level)(&self.params, wide, values, count) }
    }
}

/// Sets each of `wide` from the value beside it, with no planning.
#[inline]
pub fn widen_run<T: Widen>(values: &[T], wide: &mut [T::Wide], level: Level) {
    let Some(small) = SmallFloat::of_element::<T>() else {
        return wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
    };
    let count = values.len().min(wide.len());
    let _mode = DefaultFloatMode::enter();
    // SAFETY: both slices hold that many, and the wide type of a small float is `f32`.
    unsafe { small.widen(values.as_ptr().cast(), wide.as_mut_ptr().cast(), count, level) }
}

/// Sets each of `values` by rounding the wide value beside it, with no planning.
#[inline]
pub fn narrow_run<T: Widen>(wide: &[T::Wide], values: &mut [T], level: Level) {
    let Some(small) = SmallFloat::of_element::<T>() else {
        return values.iter_mut().zip(wide).for_each(|(value, &wide)| *value = T::narrow(wide));
    };
    let count = values.len().min(wide.len());
    let _mode = DefaultFloatMode::enter();
    // SAFETY: both slices hold that many, and the wide type of a small float is `f32`.
    unsafe { small.narrow(wide.as_ptr().cast(), values.as_mut_ptr().cast(), count, level) }
}

/// The loop of the scalar reference. It also serves the 128-bit integers.
///
/// # Safety
/// The pointers must meet the conditions of a `Loop`, over items of the dtypes in `params`.
pub unsafe fn by_scalars(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let Params::Scalars { from, to, saturate } = *params else { return };
    let size = to.itemsize();
    // SAFETY: the source holds `count` items, and is apart from the destination.
    let items = unsafe { std::slice::from_raw_parts(src, count * from.itemsize()) };
    for (index, item) in items.chunks_exact(from.itemsize()).enumerate() {
        let raw = Scalar::decode_bytes(item, from).and_then(|value| value.encode(to, saturate));
        let bytes = raw.unwrap_or(0).to_le_bytes();
        // SAFETY: item `index` is inside the destination.
        unsafe { dst.add(index * size).copy_from_nonoverlapping(bytes[..size].as_ptr(), size) };
    }
}
