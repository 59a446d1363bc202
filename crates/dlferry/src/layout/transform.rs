//! Slices, permutations and the like. Each takes a measured layout, and gives a layout that reaches
//! only elements of the original.

use std::ops::{Bound, Range, RangeBounds};

use super::Layout;
use crate::error::{Result, bail, error};

impl Layout {
    /// The (length, stride) of `axis`.
    pub(crate) fn axis(&self, axis: usize) -> Result<(usize, isize)> {
        let ndim = self.ndim();
        let missing = || error!(Argument, "axis {axis} does not exist in a {ndim}-D tensor");
        self.axes().nth(axis).ok_or_else(missing)
    }

    fn with_axis(&self, axis: usize, length: usize, stride: isize) -> Self {
        let mut layout = self.clone();
        let stays_a_unit = length == 1 && self.shape()[axis] == 1;
        layout.set_axis(axis, length, if stays_a_unit { self.given_stride(axis) } else { stride });
        layout
    }

    /// The given (length, stride) of `axis`.
    fn given_axis(&self, axis: usize) -> (usize, isize) {
        (self.shape()[axis], self.given_stride(axis))
    }

    /// Every `step`th index in `range`, and the offset of the first.
    pub(crate) fn slice(
        &self,
        axis: usize,
        range: impl RangeBounds<usize>,
        step: usize,
    ) -> Result<(Self, isize)> {
        let (length, stride) = self.axis(axis)?;
        let range = bounds(range, length);
        if step == 0 {
            bail!(Argument, "a slice's step must be at least 1; use flip to reverse an axis");
        }
        if range.start > range.end || range.end > length {
            bail!(Index, "range {range:?} is out of bounds for axis {axis} of length {length}");
        }
        let kept = range.len().div_ceil(step);
        let offset = if kept == 0 { 0 } else { range.start as isize * stride };
        let stride = if kept > 1 { stride * step as isize } else { stride };
        Ok((self.with_axis(axis, kept, stride), offset))
    }

    /// One index of `axis`, which is dropped, and its offset.
    pub(crate) fn select(&self, axis: usize, index: usize) -> Result<(Self, isize)> {
        let (length, stride) = self.axis(axis)?;
        if index >= length {
            bail!(Index, "index {index} is out of bounds for axis {axis} of length {length}");
        }
        let others = (0..self.ndim()).filter(|other| *other != axis);
        Ok((Self::from_axes(others.map(|other| self.given_axis(other)))?, index as isize * stride))
    }

    /// `axis` reversed, and the offset of what becomes the first element.
    pub(crate) fn flip(&self, axis: usize) -> Result<(Self, isize)> {
        let (length, stride) = self.axis(axis)?;
        Ok((self.with_axis(axis, length, -stride), length.saturating_sub(1) as isize * stride))
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<Self> {
        let ndim = self.ndim();
        if axes.len() != ndim || !(0..ndim).all(|axis| axes.contains(&axis)) {
            bail!(Argument, "expected each axis of a {ndim}-D tensor once, got {axes:?}");
        }
        Self::from_axes(axes.iter().map(|&axis| self.given_axis(axis)))
    }

    pub(crate) fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let mismatch = || error!(Shape, "cannot broadcast shape {:?} to {shape:?}", self.shape());
        if shape.len() < self.ndim() {
            return Err(mismatch());
        }
        let mut layout = Self::from_axes(shape.iter().map(|&length| (length, 0)))?;
        let new_axes = shape.iter().zip(layout.parts_mut().1).rev();
        for ((&wanted, new_stride), (length, stride)) in new_axes.zip(self.axes().rev()) {
            if length == wanted {
                *new_stride = stride;
            } else if length != 1 {
                return Err(mismatch());
            }
        }
        Ok(layout)
    }

    /// The elements in row-major order under `shape`, in which one -1 takes what is left. If no
    /// strides can describe that, the error says so and ends with `remedy`.
    pub(crate) fn reshape(
        &self,
        shape: &[impl Copy + TryInto<i128>],
        remedy: &str,
    ) -> Result<Self> {
        let shape: Vec<_> = shape.iter().map(|&n| n.try_into().unwrap_or(i128::MAX)).collect();
        let own = self.shape();
        let strides = self.strides();
        self.restrided(infer_shape(&shape, own.iter().product())?).ok_or_else(|| {
            error!(
                CopyNeeded,
                "reshaping shape {own:?} with strides {strides:?} to {shape:?} needs a copy{remedy}"
            )
        })
    }

    /// Gives `target` the strides that reach the elements of `self` in the same order, if there are
    /// any. `target` is row-major and has as many elements as `self`.
    fn restrided(&self, mut target: Self) -> Option<Self> {
        if self.shape().contains(&0) {
            return Some(target);
        }
        let mut axes = self.axes().rev().filter(|(length, _)| *length > 1);
        // The evenly spaced elements not yet given to a new axis, from the inside out.
        let mut left = 1;
        let mut step = 1;
        let (shape, strides) = target.parts_mut();
        for (&length, stride) in shape.iter().zip(strides).rev() {
            while left % length != 0 {
                let (outer_length, outer_stride) = axes.next()?;
                if left == 1 {
                    step = outer_stride;
                } else if Some(outer_stride) != step.checked_mul(left as isize) {
                    return None;
                }
                left *= outer_length;
            }
            *stride = step;
            left /= length;
            // This can only wrap when nothing is left to use it.
            step = step.wrapping_mul(length as isize);
        }
        Some(target)
    }
}

fn bounds(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    start..end
}

/// The row-major layout of `len` elements in `shape`, where one -1 takes what is left.
fn infer_shape(shape: &[i128], len: usize) -> Result<Layout> {
    let unknowns = shape.iter().filter(|&&length| length == -1).count();
    if unknowns > 1 || shape.iter().any(|&length| length < -1) {
        bail!(Shape, "a shape takes lengths from 0 up and at most one -1, got {shape:?}");
    }
    let mismatch = || error!(Shape, "cannot reshape {len} elements to shape {shape:?}");
    let mut lengths = Vec::with_capacity(shape.len());
    for length in shape {
        lengths.push(usize::try_from(length.abs()).map_err(|_| mismatch())?);
    }
    let known = lengths.iter().try_fold(1usize, |count, &length| count.checked_mul(length));
    let known = known.ok_or_else(mismatch)?;
    match shape.iter().position(|&length| length == -1) {
        Some(axis) if known > 0 && len.is_multiple_of(known) => lengths[axis] = len / known,
        None if known == len => {}
        _ => return Err(mismatch()),
    }
    Layout::new(&lengths, None)
}
