//! The index space of a copy or a walk: axes that step through all of its operands at once.
//!
//! This module is arithmetic on lengths and strides. It knows no pointers.

use std::array::from_fn;
use std::ops::{Add, Deref, DerefMut};

use arrayvec::ArrayVec;

use crate::layout::sort_axes;

/// The place of a copy's source among its two operands.
pub const SRC: usize = 0;
/// The place of a copy's destination.
pub const DST: usize = 1;

/// An axis, and its stride in each of `N` operands. Strides count bytes, except that they count
/// bits in an operand whose values are packed.
#[derive(Clone, Copy, PartialEq)]
pub struct Axis<const N: usize = 2> {
    pub len: usize,
    pub strides: [isize; N],
}

/// A position in each of `N` operands.
#[derive(Clone, Copy)]
pub struct Offset<const N: usize = 2>(pub [isize; N]);

impl<const N: usize> Offset<N> {
    pub const ZERO: Self = Self([0; N]);
}

impl<const N: usize> Add for Offset<N> {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|at| self.0[at] + other.0[at]))
    }
}

impl<const N: usize> Axis<N> {
    /// An axis of one item.
    pub const UNIT: Self = Self { len: 1, strides: [0; N] };

    #[inline]
    pub fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    /// The distance that `steps` along this axis cover.
    #[inline]
    pub fn offset(self, steps: usize) -> Offset<N> {
        Offset(from_fn(|at| self.strides[at] * steps as isize))
    }

    /// Turns the axis round, and returns the offset of its new first item.
    #[inline]
    pub fn reverse(&mut self) -> Offset<N> {
        let last = self.offset(self.len - 1);
        self.strides = self.strides.map(|stride| -stride);
        last
    }
}

impl Axis {
    /// An axis of a copy.
    pub fn new(len: usize, src: isize, dst: isize) -> Self {
        Self { len, strides: [src, dst] }
    }

    /// An axis whose items, of these sizes, have no gaps on either side.
    pub fn run(len: usize, src_size: usize, dst_size: usize) -> Self {
        Self::new(len, src_size as isize, dst_size as isize)
    }

    pub fn src(self) -> isize {
        self.strides[SRC]
    }

    pub fn dst(self) -> isize {
        self.strides[DST]
    }

    /// This axis in the copy that goes the other way.
    pub fn backwards(self) -> Self {
        Self::new(self.len, self.dst(), self.src())
    }

    /// A key that sorts axes by their stride in the source, with broadcast axes (stride 0) last.
    pub fn source_key(self) -> usize {
        self.src().unsigned_abs().wrapping_sub(1)
    }
}

/// Part `index` of some work that is cut into `count` parts.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

/// Axes longer than 1, innermost first, on the stack. 64 of them would hold 2^64 items.
pub struct Axes<const N: usize = 2>(ArrayVec<Axis<N>, 64>);

impl<const N: usize> Axes<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(ArrayVec::new())
    }

    #[inline]
    pub fn push(&mut self, axis: Axis<N>) {
        if axis.len != 1 {
            self.0.push(axis);
        }
    }

    /// Adds axes in place. That is cheaper than `collect`, which moves the whole list.
    #[inline]
    pub fn extend(&mut self, axes: impl IntoIterator<Item = Axis<N>>) {
        axes.into_iter().for_each(|axis| self.push(axis));
    }

    /// Makes the strides of operand `leader` positive and ascending, with its broadcast axes last,
    /// and then joins the axes. Returns the offset of the new first item.
    #[inline]
    pub fn simplify(&mut self, leader: usize) -> Offset<N> {
        let mut start = Offset::ZERO;
        for axis in self.iter_mut().filter(|axis| axis.strides[leader] < 0) {
            start = start + axis.reverse();
        }
        sort_axes(self, |axis| (axis.strides[leader] as usize).wrapping_sub(1));
        self.join();
        start
    }

    /// Joins each axis to the one before, if every operand carries on where that one ends.
    #[inline]
    pub fn join(&mut self) {
        let mut kept = self.len().min(1);
        for index in 1..self.len() {
            let Axis { len, strides } = &self[kept - 1];
            let mut pairs = strides.iter().zip(&self[index].strides);
            if pairs.all(|(inner, &outer)| inner.checked_mul(*len as isize) == Some(outer)) {
                self[kept - 1].len *= self[index].len;
            } else {
                self[kept] = self[index];
                kept += 1;
            }
        }
        self.0.truncate(kept);
    }

    /// Shortens axis `at` to a share's part of it, which starts at a multiple of `multiple`.
    /// Returns the offset of that start, or `None` if the part is empty.
    pub fn cut(&mut self, at: usize, share: Share, multiple: usize) -> Option<Offset<N>> {
        let axis = self[at];
        let step = axis.len.div_ceil(share.count).next_multiple_of(multiple);
        // Threads should not write to the same cache line.
        let step = if step >= 1024 { step.next_multiple_of(64) } else { step };
        let left = axis.len.checked_sub(share.index * step).filter(|&left| left > 0)?;
        self[at].len = step.min(left);
        self.0.retain(|axis| axis.len > 1);
        Some(axis.offset(share.index * step))
    }
}

impl<const N: usize> FromIterator<Axis<N>> for Axes<N> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Axis<N>>>(items: I) -> Self {
        let mut axes = Self::new();
        axes.extend(items);
        axes
    }
}

impl<const N: usize> Deref for Axes<N> {
    type Target = [Axis<N>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<const N: usize> DerefMut for Axes<N> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// The number of positions.
pub fn volume<const N: usize>(axes: &[Axis<N>]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

/// The innermost axis, and the others.
#[inline]
pub fn split_inner<const N: usize>(axes: &[Axis<N>]) -> (Axis<N>, &[Axis<N>]) {
    axes.split_first().map_or((Axis::UNIT, axes), |(inner, outer)| (*inner, outer))
}

/// The number of items in the run that both sides hold back to back, and the axes around it.
pub fn split_run(axes: &[Axis], src_size: usize, dst_size: usize) -> (usize, &[Axis]) {
    match axes {
        [inner, outer @ ..] if *inner == Axis::run(inner.len, src_size, dst_size) => {
            (inner.len, outer)
        }
        _ => (1, axes),
    }
}

/// Visits every position from `offset`, the first axis fastest.
#[inline]
pub fn for_each_offset<const N: usize>(
    axes: &[Axis<N>],
    mut offset: Offset<N>,
    visit: &mut impl FnMut(Offset<N>),
) {
    // `visit` is called in one place only, so that it is inlined.
    let (axis, inner) = axes.split_last().unwrap_or((&Axis::UNIT, axes));
    for _ in 0..axis.len {
        if inner.is_empty() {
            visit(offset)
        } else {
            for_each_offset(inner, offset, visit)
        }
        offset = offset + Offset(axis.strides);
    }
}

/// Every position, the first axis fastest.
pub fn positions(axes: &[Axis]) -> Vec<Offset> {
    let mut all = Vec::with_capacity(volume(axes));
    for_each_offset(axes, Offset::ZERO, &mut |offset| all.push(offset));
    all
}

/// The start and the length of each piece, when `0..len` is cut into pieces of `most`.
#[inline(always)]
pub fn pieces(len: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut left = len;
    std::iter::from_fn(move || {
        let piece = (len - left, most.min(left));
        left -= piece.1;
        (piece.1 > 0).then_some(piece)
    })
}

/// The starts of windows of `width` that cover `0..len`. The last window moves back to stay
/// inside, so it may repeat part of the window before it.
pub fn windows(len: usize, width: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(width)).map(move |index| (index * width).min(len - width))
}
