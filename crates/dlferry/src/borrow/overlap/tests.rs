//! The overlap tests against brute force.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::layout::Extent;

#[derive(Clone, Debug)]
struct Sample {
    first: usize,
    itemsize: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Sample {
    fn new(first: usize, itemsize: usize, axes: &[(usize, isize)]) -> Self {
        let (shape, strides) = axes.iter().copied().unzip();
        Self { first: (1 << 40) + first, itemsize, shape, strides }
    }

    fn offsets(&self) -> Vec<isize> {
        self.shape.iter().zip(&self.strides).fold(vec![0], |offsets, (&length, &stride)| {
            let along = |offset| (0..length as isize).map(move |index| offset + index * stride);
            offsets.into_iter().flat_map(along).collect()
        })
    }

    fn bytes(&self) -> BTreeSet<usize> {
        let address = |offset| self.first.wrapping_add_signed(offset * self.itemsize as isize);
        self.offsets().into_iter().map(address).flat_map(|at| at..at + self.itemsize).collect()
    }

    fn with_region<R>(&self, use_region: impl FnOnce(Region<'_>) -> R) -> R {
        let mut strides = self.strides.clone();
        let bits = self.itemsize * 8;
        let extent = Extent::measure(&self.shape, &mut strides, bits).unwrap();
        let pattern = Pattern::of(&self.shape, &strides, bits);
        let start = self.first - extent.before;
        use_region(Region { start, end: start + extent.span, pattern: pattern.as_ref() })
    }

    fn meets(&self, other: &Self) -> bool {
        self.with_region(|ours| other.with_region(|theirs| ours.meets(&theirs)))
    }
}

fn samples(rank: usize, length: usize, stride: isize) -> impl Strategy<Value = Sample> {
    let axes = prop::collection::vec((1..=length, -stride..=stride), 0..=rank);
    (0..200usize, 1..=4usize, axes).prop_map(|(first, size, axes)| Sample::new(first, size, &axes))
}

/// Slices of a 4 x 4 x 4 x 4 array of words, seen as whole words or as their low bytes.
fn slices() -> impl Strategy<Value = Sample> {
    let axis = (0..4usize, 1..=4usize, 1..=3usize);
    (prop::array::uniform4(axis), prop::sample::select(&[1, 2, 4][..])).prop_map(|(picks, size)| {
        let picks = picks.into_iter().zip([256, 64, 16, 4]);
        let first = picks.clone().map(|((start, ..), bytes)| start * bytes).sum();
        let axis = |((start, most, step), bytes): ((usize, usize, usize), usize)| {
            (most.min((4 - start).div_ceil(step)), (step * bytes / size) as isize)
        };
        Sample::new(first, size, &picks.map(axis).collect::<Vec<_>>())
    })
}

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: if cfg!(miri) { 4 } else { 3000 },
        failure_persistence: None,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn exact_for_small_layouts(a in samples(3, 4, 30), b in samples(3, 4, 30)) {
        prop_assert_eq!(a.meets(&b), !a.bytes().is_disjoint(&b.bytes()));
    }

    #[test]
    fn never_misses_an_overlap_beyond_the_axis_limit(a in samples(14, 2, 900), b in samples(2, 3, 50)) {
        prop_assert!(a.meets(&b) || a.bytes().is_disjoint(&b.bytes()));
    }

    /// Slices of one array meet each other's hulls far more often than unrelated layouts do, and
    /// their axes merge.
    #[test]
    fn exact_for_slices_of_one_array([a, b] in [slices(), slices()]) {
        prop_assert_eq!(a.meets(&b), !a.bytes().is_disjoint(&b.bytes()));
    }

    #[test]
    fn packed_elements_lie_within_their_hull(a in samples(3, 4, 9), bits in 1..16isize) {
        let extent = Extent::measure(&a.shape, &mut a.strides.clone(), bits as usize).unwrap();
        let hull = -8 * extent.before as isize..=8 * (extent.span - extent.before) as isize - bits;
        prop_assert!(a.offsets().iter().all(|offset| hull.contains(&(offset * bits))));
        prop_assert!(bits == 8 || Pattern::of(&a.shape, &a.strides, bits as usize).is_none());
    }

    #[test]
    fn a_repeated_element_is_always_found(a in samples(4, 4, 20)) {
        let offsets = a.offsets();
        let distinct = offsets.iter().collect::<BTreeSet<_>>().len() == offsets.len();
        prop_assert!(distinct || overlaps_itself(&a.shape, &a.strides));
    }

    #[test]
    fn extent_is_the_hull_of_the_bytes(a in samples(4, 4, 20)) {
        let bytes = a.bytes();
        let hull = (*bytes.first().unwrap(), bytes.last().unwrap() + 1);
        prop_assert_eq!(a.with_region(|region| (region.start, region.end)), hull);
    }
}

#[test]
fn huge_interleaved_slices_are_told_apart() {
    let n = 1 << 30;
    let evens = Sample::new(0, 4, &[(n, 2)]);
    assert!(!evens.meets(&Sample::new(4, 4, &[(n, 2)])));
    assert!(!evens.meets(&Sample::new(4, 4, &[(n / 3, 6)])));
    assert!(evens.meets(&Sample::new(4, 4, &[(n / 3, 3)])));
    let left = Sample::new(0, 4, &[(n, 5), (2, 1)]);
    assert!(!left.meets(&Sample::new(8, 4, &[(n, 5), (3, 1)])));
    assert!(left.meets(&Sample::new(4, 4, &[(n, 5), (3, 1)])));
}

/// No sum of these strides is 8 more than a multiple of 1000, which the search cannot see.
#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_search_that_gives_up_assumes_an_overlap() {
    let tangled = |first, step: isize| {
        let axes: Vec<_> = (0..8).map(|axis| (4, 1000 * (100 + step * axis))).collect();
        Sample::new(first, 1, &[&axes[..7], &[(2, 3)]].concat())
    };
    let a = tangled(0, 2);
    let b = tangled(8, 7);
    assert!(a.bytes().is_disjoint(&b.bytes()));
    assert!(a.meets(&b));
}

#[test]
fn the_largest_layouts_overflow_nothing() {
    let most = isize::MAX;
    let ends = Sample::new(0, 1, &[(2, most - 1)]);
    assert!(ends.meets(&Sample::new(most as usize - 1, 1, &[(2, most / 2)])));
    assert!(!ends.meets(&Sample::new(1, 1, &[(2, most / 2), (2, most / 3)])));
}

#[test]
fn twelve_sparse_axes_still_cover_every_byte() {
    let axes: Vec<_> = (0..12).map(|axis| (2, 2 * 3isize.pow(axis))).collect();
    let sparse = Sample::new(0, 1, &axes);
    for address in sparse.bytes().into_iter().step_by(if cfg!(miri) { 500 } else { 1 }) {
        assert!(sparse.meets(&Sample::new(address - sparse.first, 1, &[])));
    }
}
