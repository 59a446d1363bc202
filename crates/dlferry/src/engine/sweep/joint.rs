//! The axes of a sweep, which have a stride for each operand.

use std::array::from_fn;
use std::ops::Add;

use super::{Order, Role, Share, Sweep};
use crate::engine::axes::{Axes, Stepping};
use crate::layout::is_broadcast;

/// The most operands of one sweep.
pub(crate) const MAX_TRACKS: usize = 7;

/// A distance in bytes for each operand.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Offsets<const N: usize = MAX_TRACKS>(pub [isize; N]);

impl<const N: usize> Default for Offsets<N> {
    #[inline]
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Add for Offsets<N> {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|track| self.0[track] + other.0[track]))
    }
}

/// An axis, and its stride in bytes in each operand.
#[derive(Clone, Copy)]
pub(in crate::engine) struct JointAxis<const N: usize = MAX_TRACKS> {
    pub len: usize,
    pub strides: [isize; N],
}

impl<const N: usize> JointAxis<N> {
    /// An axis of one element.
    pub const UNIT: Self = Self { len: 1, strides: [0; N] };
}

impl<const N: usize> Stepping for JointAxis<N> {
    type Offset = Offsets<N>;

    #[inline]
    fn len(self) -> usize {
        self.len
    }

    #[inline]
    fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    #[inline]
    fn distance(self, steps: usize) -> Offsets<N> {
        Offsets(self.strides.map(|stride| stride * steps as isize))
    }

    #[inline]
    fn reversed(self) -> Self {
        Self { len: self.len, strides: self.strides.map(|stride| -stride) }
    }

    #[inline]
    fn leads_into(self, outer: Self) -> bool {
        let mut pairs = self.strides.iter().zip(outer.strides);
        pairs.all(|(inner, outer)| inner.checked_mul(self.len as isize) == Some(outer))
    }
}

/// The innermost axis, and the others.
#[inline]
pub(super) fn split_inner(axes: &[JointAxis]) -> (JointAxis, &[JointAxis]) {
    axes.split_first().map_or((JointAxis::UNIT, axes), |(inner, outer)| (*inner, outer))
}

impl Sweep<'_> {
    /// Lists the axes of one share in walking order, and returns where it starts. `None` if it
    /// has no elements.
    ///
    /// # Panics
    /// If an operand does not broadcast to the shape, or is written and has another.
    #[inline]
    pub(super) fn list_axes(&self, share: Share, axes: &mut Axes<JointAxis>) -> Option<Offsets> {
        if self.shape.contains(&0) {
            return None;
        }
        for (from_last, &len) in self.shape.iter().rev().enumerate().filter(|(_, len)| **len > 1) {
            let mut axis = JointAxis::UNIT.with_len(len);
            for (stride, track) in axis.strides.iter_mut().zip(self.tracks) {
                let side = &track.side;
                match side.shape.len().checked_sub(from_last + 1) {
                    Some(own) if side.shape[own] != 1 => {
                        assert_eq!(side.shape[own], len, "an operand must broadcast");
                        *stride = side.strides[own] * side.dtype.itemsize() as isize;
                    }
                    _ => assert!(track.role == Role::Read, "a destination cannot be broadcast"),
                }
            }
            axes.push(axis);
        }
        let empty = self.tracks.iter().any(|track| track.side.shape.contains(&0));
        assert!(!empty, "an empty operand cannot be broadcast");
        let mut start = Offsets::default();
        if self.order == Order::Any {
            let leader = self.leader();
            start = axes.sort_along(|axis| axis.strides[leader]);
        }
        axes.join();
        if share.count > 1 {
            start = start + cut(axes, share)?;
        }
        Some(start)
    }

    /// The operand whose memory is walked in order: staging a written one costs two copies, and
    /// a broadcast one has no order on some axes.
    fn leader(&self) -> usize {
        let written = self.tracks.iter().position(|track| track.role != Role::Read);
        let whole = || {
            let mut sides = self.tracks.iter().map(|track| &track.side);
            sides.position(|side| !is_broadcast(side.shape, side.strides, self.shape))
        };
        written.or_else(whole).unwrap_or(0)
    }
}

/// Shortens one axis to a share's part of it, and returns where that starts. `None` if the part
/// is empty.
#[inline(never)]
fn cut(axes: &mut Axes<JointAxis>, Share { index, count }: Share) -> Option<Offsets> {
    // The outermost of the axes that are long enough to cut evenly, or else the longest.
    let Some(axis) = axes.iter_mut().max_by_key(|axis| axis.len.min(4 * count)) else {
        return (index == 0).then(Offsets::default);
    };
    let step = axis.len.div_ceil(count);
    // Threads should not write to the same cache line.
    let step = if step >= 1024 { step.next_multiple_of(64) } else { step };
    let left = axis.len.checked_sub(index * step).filter(|&left| left > 0)?;
    let start = axis.distance(index * step);
    axis.len = step.min(left);
    *axes = axes.iter().copied().collect();
    Some(start)
}
