//! The index space of a copy or a loop: axes that step through all its operands at once.

use std::ops::{Add, Deref, DerefMut};

use crate::layout::sort_axes;
use arrayvec::ArrayVec;

/// An axis and its two strides, in bytes, or in bits on a side whose lanes are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    pub len: usize,
    pub src: isize,
    pub dst: isize,
}

impl Axis {
    /// An axis of one item.
    pub const UNIT: Self = Self { len: 1, src: 0, dst: 0 };

    /// The distance that `steps` along this axis cover.
    pub fn offset(self, steps: usize) -> Offset {
        Offset { src: self.src * steps as isize, dst: self.dst * steps as isize }
    }

    /// The same axis of a copy that goes the other way.
    pub fn backwards(self) -> Self {
        Self { len: self.len, src: self.dst, dst: self.src }
    }

    /// Sorts axes by their stride in the source, with broadcast axes (stride 0) last.
    pub fn source_key(self) -> usize {
        self.src.unsigned_abs().wrapping_sub(1)
    }
}

/// A position on both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Offset {
    pub src: isize,
    pub dst: isize,
}

impl Add for Offset {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { src: self.src + other.src, dst: self.dst + other.dst }
    }
}

/// An axis with a stride for each operand: two for a copy, and several for a loop.
pub(super) trait Stepping: Copy {
    /// A position in every operand.
    type Offset: Copy + Default + Add<Output = Self::Offset>;

    fn len(self) -> usize;
    fn with_len(self, len: usize) -> Self;
    /// The distance that `steps` along this axis cover.
    fn distance(self, steps: usize) -> Self::Offset;
    /// The same axis, walked from its other end.
    fn reversed(self) -> Self;
    /// Whether `outer` carries on where this axis ends, in every operand.
    fn leads_into(self, outer: Self) -> bool;
}

impl Stepping for Axis {
    type Offset = Offset;

    #[inline]
    fn len(self) -> usize {
        self.len
    }

    #[inline]
    fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    #[inline]
    fn distance(self, steps: usize) -> Offset {
        self.offset(steps)
    }

    #[inline]
    fn reversed(self) -> Self {
        Self { len: self.len, src: -self.src, dst: -self.dst }
    }

    #[inline]
    fn leads_into(self, outer: Self) -> bool {
        let end = |stride: isize| stride.checked_mul(self.len as isize);
        end(self.src) == Some(outer.src) && end(self.dst) == Some(outer.dst)
    }
}

/// Axes longer than 1, innermost first, on the stack. 64 of them would hold 2^64 items.
pub(super) struct Axes<A = Axis>(ArrayVec<A, 64>);

impl Axes {
    /// Sorts the axes by the destination's strides, and joins those that are one run on both
    /// sides. Returns where the walk now starts.
    #[inline]
    pub fn simplify(&mut self) -> Offset {
        let start = self.sort_along(|axis| axis.dst);
        self.join();
        start
    }
}

impl<A: Stepping> Axes<A> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(ArrayVec::new())
    }

    #[inline]
    pub fn push(&mut self, axis: A) {
        if axis.len() != 1 {
            self.0.push(axis);
        }
    }

    /// Makes one operand's strides positive and ascending, with its broadcast axes last.
    /// Returns where the walk now starts.
    #[inline]
    pub fn sort_along(&mut self, stride: impl Fn(&A) -> isize) -> A::Offset {
        let mut start = A::Offset::default();
        for axis in self.iter_mut().filter(|axis| stride(axis) < 0) {
            start = start + axis.distance(axis.len() - 1);
            *axis = axis.reversed();
        }
        sort_axes(self, |axis| (stride(axis) as usize).wrapping_sub(1));
        start
    }

    /// Joins the neighbours that are one run in every operand.
    #[inline]
    pub fn join(&mut self) {
        let mut kept = self.0.len().min(1);
        for index in 1..self.0.len() {
            let inner = self[kept - 1];
            let axis = self[index];
            if inner.leads_into(axis) {
                self[kept - 1] = inner.with_len(inner.len() * axis.len());
            } else {
                self[kept] = axis;
                kept += 1;
            }
        }
        self.0.truncate(kept);
    }
}

impl<A: Stepping> FromIterator<A> for Axes<A> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = A>>(items: I) -> Self {
        let mut axes = Self::new();
        items.into_iter().for_each(|axis| axes.push(axis));
        axes
    }
}

impl<A> Deref for Axes<A> {
    type Target = [A];

    #[inline]
    fn deref(&self) -> &[A] {
        &self.0
    }
}

impl<A> DerefMut for Axes<A> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [A] {
        &mut self.0
    }
}

/// The number of positions.
pub(super) fn volume<A: Stepping>(axes: &[A]) -> usize {
    axes.iter().map(|axis| axis.len()).product()
}

/// The innermost axis, and the others.
pub(super) fn split_inner(axes: &[Axis]) -> (Axis, &[Axis]) {
    axes.split_first().map_or((Axis::UNIT, axes), |(inner, outer)| (*inner, outer))
}

/// The number of items in the run that both sides hold back to back, and the axes around it.
pub(super) fn split_run(axes: &[Axis], src_size: usize, dst_size: usize) -> (usize, &[Axis]) {
    match axes {
        [inner, outer @ ..] if inner.src == src_size as isize && inner.dst == dst_size as isize => {
            (inner.len, outer)
        }
        _ => (1, axes),
    }
}

/// Visits every position, the first axis fastest.
#[inline]
pub(super) fn walk<A: Stepping>(axes: &[A], start: A::Offset, visit: &mut impl FnMut(A::Offset)) {
    match axes {
        [] => visit(start),
        [axis] => (0..axis.len()).for_each(|step| visit(start + axis.distance(step))),
        [inner @ .., axis] => {
            (0..axis.len()).for_each(|step| walk(inner, start + axis.distance(step), visit));
        }
    }
}

/// Every position, in the order of [`walk`].
pub(super) fn positions(axes: &[Axis]) -> Vec<Offset> {
    let mut all = Vec::with_capacity(volume(axes));
    walk(axes, Offset::default(), &mut |offset| all.push(offset));
    all
}

/// The starts of windows of `width` that cover `0..len`. The last moves back to stay inside,
/// so it may repeat part of the one before.
pub(super) fn windows(len: usize, width: usize) -> impl ExactSizeIterator<Item = usize> + Clone {
    (0..len.div_ceil(width)).map(move |index| (index * width).min(len - width))
}
