//! Whether two strided regions share a byte, and whether one layout repeats an element.

use arrayvec::ArrayVec;

use super::abi::{PATTERN_AXES, Pattern, Repeat};
use crate::layout::{Extent, MAX_RANK, sort_axes};

/// The search for a shared byte gives up, and assumes one, after this many steps. Slices of
/// a common array take a handful.
const SEARCH_STEPS: u32 = 4096;

/// The bytes that a tensor reaches: `start..end`, or those of them that `pattern` picks.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub start: usize,
    pub end: usize,
    pub pattern: Option<&'a Pattern>,
}

/// A [`Region`] that holds its pattern.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Footprint {
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) pattern: Option<Pattern>,
}

impl Footprint {
    /// The footprint of a measured layout whose first element is at `address`, unless it is empty.
    pub(crate) fn of(
        address: usize,
        (shape, strides): (&[usize], &[isize]),
        item_bits: usize,
    ) -> Option<Self> {
        let extent = Extent::measure(shape, &mut strides.to_vec(), item_bits)
            .ok()
            .filter(|it| it.len > 0)?;
        let start = address - extent.before;
        Some(Self {
            start,
            end: start + extent.span,
            pattern: Pattern::of(shape, strides, item_bits),
        })
    }

    /// The footprint of `len` bytes with no gaps, unless there are none.
    #[inline]
    pub(crate) fn of_bytes(start: usize, len: usize) -> Option<Self> {
        (len > 0).then(|| Self { start, end: start.saturating_add(len), pattern: None })
    }

    #[inline]
    pub(crate) fn region(&self) -> Region<'_> {
        Region { start: self.start, end: self.end, pattern: self.pattern.as_ref() }
    }
}

/// The axes longer than 1, ordered by the size of their stride. The caller provides the empty
/// vector, because returning one would copy its whole capacity.
#[inline(always)]
fn sorted_axes<'a>(
    axes: &'a mut ArrayVec<Repeat, MAX_RANK>,
    shape: &[usize],
    strides: &[isize],
) -> &'a [Repeat] {
    for (&length, stride) in shape.iter().zip(strides).rev().filter(|(length, _)| **length > 1) {
        axes.push(Repeat { stride: stride.unsigned_abs(), count: length - 1 });
    }
    sort_axes(axes, |axis| axis.stride);
    axes
}

/// Whether two indices of a measured, non-empty layout may name the same element. `false`
/// is a proof: each stride steps over everything that the smaller ones reach.
pub(crate) fn overlaps_itself(shape: &[usize], strides: &[isize]) -> bool {
    let mut reach = 0;
    sorted_axes(&mut ArrayVec::new(), shape, strides).iter().any(|axis| {
        let interleaved = axis.stride <= reach;
        reach += axis.stride * axis.count;
        interleaved
    })
}

impl Pattern {
    /// The pattern of a measured, non-empty layout, or `None` if it leaves no gaps.
    ///
    /// Packed elements share bytes with their neighbours, so they take their whole range.
    pub(crate) fn of(shape: &[usize], strides: &[isize], item_bits: usize) -> Option<Self> {
        if !item_bits.is_multiple_of(8) {
            return None;
        }
        let itemsize = item_bits / 8;
        let mut pattern = Self { run: itemsize, axes: 0, repeats: Default::default() };
        for axis in sorted_axes(&mut ArrayVec::new(), shape, strides) {
            pattern.push(Repeat { stride: axis.stride * itemsize, ..*axis });
        }
        (pattern.axes > 0).then_some(pattern)
    }

    fn repeats(&self) -> &[Repeat] {
        &self.repeats[..self.axes]
    }

    /// Adds an axis whose stride is no smaller than any before it.
    fn push(&mut self, axis: Repeat) {
        match self.repeats[..self.axes].last_mut() {
            None if axis.stride <= self.run => self.run += axis.stride * axis.count,
            Some(last) if axis.stride == last.stride * (last.count + 1) => {
                last.count += axis.count * (last.count + 1);
            }
            _ => {
                if self.axes == PATTERN_AXES {
                    self.run += self.repeats[0].stride * self.repeats[0].count;
                    self.repeats.rotate_left(1);
                    self.axes -= 1;
                }
                self.repeats[self.axes] = axis;
                self.axes += 1;
            }
        }
    }
}

impl Region<'_> {
    /// The longest step that divides the distance between any two runs, and a run's length.
    /// `None` if runs that far apart leave no gaps.
    pub(super) fn period(&self) -> Option<(usize, usize)> {
        let pattern = self.pattern?;
        let period = common_divisor(pattern.repeats());
        (period > pattern.run).then_some((period, pattern.run))
    }

    /// Whether the regions may share a byte. `false` is a proof.
    #[inline]
    pub(crate) fn meets(&self, other: &Region<'_>) -> bool {
        self.start < other.end && other.start < self.end && self.shares_a_byte(other)
    }

    /// Counts up from the first byte of `self`, and down from the last byte of `other`. The two
    /// counts meet at a shared byte. So there is one if some repeats of each region have strides
    /// that add up to the distance between those ends. The sum may fall short by the *slack*, which
    /// is how far one can move within the two runs.
    fn shares_a_byte(&self, other: &Region<'_>) -> bool {
        let mut terms = ArrayVec::<Repeat, { 2 * PATTERN_AXES }>::new();
        let mut slack = 0;
        for region in [self, other] {
            slack += region.pattern.map_or(region.end - region.start, |pattern| pattern.run) - 1;
            for repeat in region.pattern.map_or(&[][..], Pattern::repeats) {
                match terms.iter_mut().find(|term| term.stride == repeat.stride) {
                    Some(term) => term.count += repeat.count,
                    None => terms.push(*repeat),
                }
            }
        }
        sort_axes(&mut terms, |term| term.stride);
        let distance = other.end - 1 - self.start;
        can_sum_to(&terms, distance.saturating_sub(slack), distance, &mut { SEARCH_STEPS })
    }
}

/// Whether `0..=count` of each term's stride can add up to a value in `low..=high`.
fn can_sum_to(terms: &[Repeat], low: usize, high: usize, steps: &mut u32) -> bool {
    let Some((largest, rest)) = terms.split_last() else { return low == 0 };
    let divisor = common_divisor(terms);
    if high / divisor * divisor < low {
        return false;
    }
    let rest_reach: usize = rest.iter().map(|term| term.stride * term.count).sum();
    let fewest = low.saturating_sub(rest_reach).div_ceil(largest.stride);
    let most = (high / largest.stride).min(largest.count);
    (fewest..=most).any(|times| {
        let taken = times * largest.stride;
        *steps = steps.saturating_sub(1);
        *steps == 0 || can_sum_to(rest, low.saturating_sub(taken), high - taken, steps)
    })
}

/// The greatest common divisor of the strides.
fn common_divisor(repeats: &[Repeat]) -> usize {
    repeats.iter().fold(0, |divisor, repeat| gcd(divisor, repeat.stride))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests;
