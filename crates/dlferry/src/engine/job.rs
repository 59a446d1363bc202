//! Runs one copy, on this thread or in shares on several.

#![allow(unsafe_code)]

use super::axes::{Axes, Axis, Offset, split_run, volume};
use super::bounds::{CHECKED, Ends};
use super::cast::Cast;
use super::kernels::float_mode::DefaultFloatMode;
use super::side::{Origin, Side, pair_axes};
use super::threads::{self, num_threads};
use super::{Conversion, MINIATURE, packed, strided};
use crate::Scalar;

/// A thread is worth waking for this many bytes.
const SHARE_BYTES: usize = if MINIATURE { 8 << 10 } else { 1 << 20 };

impl Conversion {
    /// Sets each element of `dst` from the one of `src` at the same index. Where the numbers of
    /// lanes differ, the lanes count as part of the last axis. A checked cast returns a value that
    /// it has lost, if there is one.
    ///
    /// # Safety
    /// The sides must have the dtypes given to [`Conversion::new`] and shapes that agree.
    /// Each must lie in one allocation, and they must share no byte. `src` must be readable.
    /// `dst` must be writable, free of self-overlap, and initialised where
    /// [`Conversion::needs_zeroed_destination`] says so.
    pub(crate) unsafe fn copy(self, dst: &Side<'_>, src: &Side<'_>) -> Option<Scalar> {
        if src.shape.contains(&0) {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy_between((dst, dst.origin()), (src, src.origin())) }
    }

    /// # Safety
    /// As for [`Conversion::copy`], for sides that are not empty, each with its origin.
    #[inline(always)]
    unsafe fn copy_between(
        self,
        (dst, to): (&Side<'_>, Origin),
        (src, from): (&Side<'_>, Origin),
    ) -> Option<Scalar> {
        let mut axes = Axes::new();
        pair_axes(dst, src, &mut axes);
        let start = axes.simplify();
        let mut to = to.at(start.dst);
        let mut from = from.at(start.src);

        let mut cast = Cast::identity(src.unit_size(), self.level);
        if src.dtype.lane() != dst.dtype.lane() {
            cast.set_dtypes(src.dtype.lane(), dst.dtype.lane(), self.mode);
        } else if from.packed_width.is_some() {
            regroup_as_bytes(&mut axes, &mut to, &mut from);
        }
        if CHECKED && to.packed_width.is_some() {
            let zeroed = Self::needs_zeroed_destination(src.dtype, dst.dtype);
            assert!(zeroed, "a copy plan reads a destination that may be uninitialised");
        }
        let count = volume(&axes);
        let job = Job { dst: to, src: from, cast: &cast, whole: count * cast.dst_size };
        let shares = count * cast.src_size.max(cast.dst_size) / SHARE_BYTES;
        // SAFETY: the axes and origins describe the caller's elements.
        unsafe {
            if shares >= 2 && num_threads() >= 2 {
                job.run_shared(&axes, shares.min(2 * num_threads()));
            } else {
                job.run(&axes, Offset::default());
            }
        }
        cast.lost()
    }

    /// [`Conversion::copy`] between slices, whose sides lose `trim` bits from their bounds.
    #[cfg(test)]
    pub(super) fn copy_slices(
        self,
        (dst_bytes, dst): (&mut [u8], Side<'_>),
        (src_bytes, src): (&[u8], Side<'_>),
        trim: [[u8; 2]; 2],
    ) -> Option<Scalar> {
        let within = |bytes: *mut [u8], side: &Side<'_>, trim: [u8; 2]| {
            let skew = side.data.addr() - bytes.addr();
            let bits = side.reach();
            let skew_bits = 8 * skew as i128;
            assert!(!side.shape.contains(&0) && side.shape.len() == side.strides.len());
            assert!(skew_bits + bits.start >= 0 && skew_bits + bits.end <= 8 * bytes.len() as i128);
            let mut origin = Side { data: bytes.cast::<u8>().wrapping_add(skew), ..*side }.origin();
            origin.start.base = origin.start.base.narrowed(trim.map(i128::from));
            origin
        };
        let to = within(dst_bytes, &dst, trim[0]);
        let from = within(std::ptr::from_ref(src_bytes).cast_mut(), &src, trim[1]);
        assert!(Self::new(src.dtype, dst.dtype, self.mode).is_ok());
        assert!(!crate::borrow::overlaps_itself(dst.shape, dst.strides));
        // SAFETY: each side lies in its slice, and in a test build every access is checked against
        // that, whatever the shapes.
        unsafe { self.copy_between((&dst, to), (&src, from)) }
    }
}

/// Where packed values only ever move in whole bytes, describes those bytes instead.
fn regroup_as_bytes(axes: &mut Axes, dst: &mut Origin, src: &mut Origin) {
    let Some(width) = dst.packed_width else { return };
    let (run, outer) = split_run(axes, width, width);
    let starts = [(run * width) as isize, dst.start.bit, src.start.bit];
    let strides = outer.iter().flat_map(|axis| [axis.src, axis.dst]);
    if starts.into_iter().chain(strides).all(|bits| bits % 8 == 0) {
        let outer = outer.iter().map(|&axis| Axis { src: axis.src / 8, dst: axis.dst / 8, ..axis });
        *axes = [Axis { len: run * width / 8, src: 1, dst: 1 }].into_iter().chain(outer).collect();
        (dst.packed_width, src.packed_width) = (None, None);
    }
}

/// Everything about a copy but its axes.
struct Job<'a> {
    dst: Origin,
    src: Origin,
    cast: &'a Cast,
    /// The size of the whole result, in bytes.
    whole: usize,
}

// SAFETY: the pointers are only used by `run`, whose callers give each thread its own bytes.
unsafe impl Sync for Job<'_> {}

impl Job<'_> {
    /// # Safety
    /// As for [`Conversion::copy`], for the items along `axes` from `start`. No other thread may
    /// write to their bytes meanwhile.
    #[inline]
    unsafe fn run(&self, axes: &[Axis], start: Offset) {
        let dst = self.dst.at(start.dst);
        let src = self.src.at(start.src);
        let _mode = (!self.cast.is_identity()).then(DefaultFloatMode::enter);
        // SAFETY: the caller's promise is the same.
        unsafe {
            if dst.packed_width.or(src.packed_width).is_some() {
                packed::copy(axes, dst, src, self.cast);
            } else {
                let ends = Ends { src: src.start.byte(), dst: dst.start.byte() };
                strided::copy(axes, ends, self.cast, self.whole);
            }
        }
    }

    /// Cuts one axis into about `shares` pieces, and runs them on several threads.
    ///
    /// # Safety
    /// As for [`Job::run`].
    #[inline(never)]
    unsafe fn run_shared(&self, axes: &[Axis], shares: usize) {
        // Prefers an axis that is long enough to cut evenly, then one with large strides.
        let merit = |&index: &usize| {
            let axis = axes[index];
            let reach = axis.source_key().min(axis.dst as usize).saturating_mul(axis.len);
            (axis.len.min(2 * shares), reach)
        };
        let (index, multiple) = match self.dst.packed_width {
            None => ((0..axes.len()).max_by_key(merit).unwrap_or(0), 1),
            // No two threads may write to one byte.
            Some(_) if self.dst.start.bit % 8 == 0 => (axes.len() - 1, 8),
            Some(_) => (0, axes[0].len),
        };
        let cut = axes[index];
        let step = cut.len.div_ceil(shares);
        let step = step.next_multiple_of(multiple);
        let step = if step >= 1024 { step.next_multiple_of(64) } else { step };
        threads::for_each(cut.len.div_ceil(step), &|share| {
            let len = step.min(cut.len - share * step);
            let own = |(at, &axis)| if at == index { Axis { len, ..axis } } else { axis };
            let axes: Axes = axes.iter().enumerate().map(own).collect();
            if CHECKED && share > 0 && self.dst.packed_width.is_some() {
                let first_bit = self.dst.at(cut.offset(share * step).dst).start.bit;
                assert!(first_bit % 8 == 0, "a copy plan gives one byte to two threads");
            }
            // SAFETY: the shares are disjoint parts of what the caller vouches for.
            unsafe { self.run(&axes, cut.offset(share * step)) };
        });
    }
}
