//! Layouts without gaps, in any order of axes.

use arrayvec::ArrayVec;

use super::{Layout, MAX_RANK, is_contiguous, sort_axes};

/// The axes longer than 1, from the smallest stride to the largest. Repeating axes come last,
/// and ties are settled in row-major order.
fn memory_order(shape: &[usize], strides: &[isize]) -> ArrayVec<u8, MAX_RANK> {
    let axes = (0..shape.len()).rev().filter(|&axis| shape[axis] > 1);
    let mut axes: ArrayVec<u8, MAX_RANK> = axes.map(|axis| axis as u8).collect();
    sort_axes(&mut axes, |&axis| strides[usize::from(axis)].unsigned_abs().wrapping_sub(1));
    axes
}

impl Layout {
    /// Rewrites the strides of a measured layout that is not empty to leave no gaps, with the axes
    /// in the order that they have in `model`. The model may lack leading axes of length 1.
    pub(crate) fn order_like(&mut self, model: &[isize]) {
        let (shape, strides) = self.parts_mut();
        let skipped = shape.len() - model.len();
        assert!(shape[..skipped].iter().all(|&length| length == 1), "the model lacks an axis");
        let mut step = 1;
        for axis in memory_order(&shape[skipped..], model) {
            let axis = skipped + usize::from(axis);
            strides[axis] = step;
            step *= shape[axis] as isize;
        }
        if shape.contains(&1) && !is_contiguous(shape, strides) {
            self.place_unit_axes();
        }
    }

    /// Puts each axis of length 1 just outside the next longer one, or else just inside the last.
    /// PyTorch then sees that a batch of images of one row or one column is channels-last.
    fn place_unit_axes(&mut self) {
        let last = self.axes().rfind(|(length, _)| *length > 1);
        let mut beside = last.map_or(1, |(_, stride)| stride);
        for axis in (1..self.ndim()).rev() {
            match self.shape()[axis] {
                1 => self.remember_stride(axis, beside),
                length => beside = self.strides()[axis] * length as isize,
            }
        }
    }
}

/// If the elements of a measured layout fill a range of memory once, the offset of the lowest.
pub(crate) fn dense_start(shape: &[usize], strides: &[isize]) -> Option<isize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut step = 1;
    let mut start = 0;
    for axis in memory_order(shape, strides) {
        let length = shape[usize::from(axis)];
        let stride = strides[usize::from(axis)];
        if stride.unsigned_abs() != step {
            return None;
        }
        start += stride.min(0) * (length - 1) as isize;
        step *= length;
    }
    Some(start)
}
