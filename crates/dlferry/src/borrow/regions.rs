//! A map from regions of memory, which is searched in logarithmic time.
//!
//! The columns of a matrix all cover nearly the same range of addresses, so an index by address
//! cannot tell them apart. A second index therefore sorts regions by where they start within their
//! *period*, the step at which their runs of bytes repeat. That index tells columns apart, but not
//! matrices. Either index alone finds every region that is met. They are searched in step, and the
//! search ends when the first runs out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Footprint, Region};

/// The period of a region whose runs do not repeat, and of every region in the index by address.
const NO_PERIOD: usize = usize::MAX;

/// The regions of one period whose runs are at most `reach` long.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    period: usize,
    /// A power of two, so that there are few groups.
    reach: usize,
}

/// A region's group, its start within the period, and its number.
type Key = (Group, usize, usize);
type Index = BTreeSet<Key>;

/// A region's keys in the index by address and in the index by period.
fn keys(region: Region<'_>, number: usize) -> [Key; 2] {
    let whole = (NO_PERIOD, region.end - region.start);
    [whole, region.period().unwrap_or(whole)].map(|(period, run)| {
        (Group { period, reach: run.next_power_of_two() }, region.start % period, number)
    })
}

/// The first key of each group.
fn groups(index: &Index) -> impl Iterator<Item = &Key> {
    std::iter::successors(index.first(), |(group, ..)| {
        index.range((Group { reach: group.reach + 1, ..*group }, 0, 0)..).next()
    })
}

/// The numbers of all regions that could meet `region`. There is also a `None` for each group that
/// is searched, so that every step of the iterator takes about as long.
fn search(index: &Index, region: &Region<'_>) -> impl Iterator<Item = Option<usize>> {
    groups(index).flat_map(move |&(group, ..)| {
        let near = starts_near(region, group)
            .into_iter()
            .flat_map(move |starts| index.range((group, starts.start, 0)..(group, starts.end, 0)));
        [None].into_iter().chain(near.map(|key| Some(key.2)))
    })
}

/// Where within its period a member of `group` must start if it is to meet `region`.
fn starts_near(region: &Region<'_>, Group { period, reach }: Group) -> [Range<usize>; 2] {
    if period == NO_PERIOD {
        return [region.start.saturating_sub(reach - 1)..region.end, 0..0];
    }
    let in_step = region.period().filter(|(own, _)| own.is_multiple_of(period));
    let width = in_step.map_or(region.end - region.start, |(_, run)| run).saturating_add(reach - 1);
    if width >= period {
        return [0..period, 0..0];
    }
    let first = (region.start % period + period - (reach - 1)) % period;
    [first..period.min(first + width), 0..(first + width).saturating_sub(period)]
}

/// Regions, each with a value, that can be searched by what they meet.
///
/// Many regions come and go with no search in between, so only a search indexes the new ones.
pub(crate) struct RegionMap<T> {
    entries: BTreeMap<usize, (Box<Footprint>, T)>,
    /// By address, and by period.
    indices: [Index; 2],
    /// The entries whose numbers are below this have been indexed.
    indexed: usize,
    next_number: usize,
}

impl<T> RegionMap<T> {
    pub(crate) const fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            indices: [const { Index::new() }; 2],
            indexed: 0,
            next_number: 0,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns a number for [`remove`](Self::remove).
    pub(crate) fn insert(
        &mut self,
        &Region { start, end, pattern }: &Region<'_>,
        value: T,
    ) -> usize {
        let number = self.next_number;
        self.next_number += 1;
        let footprint = Footprint { start, end, pattern: pattern.copied() };
        self.entries.insert(number, (Box::new(footprint), value));
        number
    }

    pub(crate) fn remove(&mut self, number: usize) -> Option<T> {
        let (footprint, value) = self.entries.remove(&number)?;
        if number < self.indexed {
            for (index, key) in self.indices.iter_mut().zip(keys(footprint.region(), number)) {
                index.remove(&key);
            }
        }
        Some(value)
    }

    fn update_indices(&mut self) -> &[Index; 2] {
        for (&number, (footprint, _)) in self.entries.range(self.indexed..) {
            for (index, key) in self.indices.iter_mut().zip(keys(footprint.region(), number)) {
                index.insert(key);
            }
        }
        self.indexed = self.next_number;
        &self.indices
    }

    /// The value of each region that meets `region`.
    pub(crate) fn meeting(&mut self, region: &Region<'_>) -> impl Iterator<Item = &T> {
        self.update_indices();
        let mut seen = BTreeSet::new();
        let entries = &self.entries;
        candidates(&self.indices, region).filter_map(move |number| {
            let (footprint, value) = &entries[&number];
            (footprint.region().meets(region) && seen.insert(number)).then_some(value)
        })
    }

    /// Ranges of addresses that together cover every region.
    pub(super) fn hulls(&mut self) -> impl Iterator<Item = Range<usize>> {
        let [by_address, _] = self.update_indices();
        groups(by_address).map(|&(group, lowest, _)| {
            let last = by_address.range(..(group, usize::MAX, 0)).next_back();
            lowest..last.map_or(lowest, |key| key.1).saturating_add(group.reach)
        })
    }
}

/// Searches both indices in step. A number may come up twice.
fn candidates(indices: &[Index; 2], region: &Region<'_>) -> impl Iterator<Item = usize> {
    let [by_address, by_period] = indices.each_ref().map(|index| search(index, region));
    by_address.zip(by_period).flat_map(|(a, b)| [a, b]).flatten()
}

#[cfg(all(test, not(dlferry_loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Bytes from a start, in some rows that are a step apart, each with a run of bytes.
    type Rows = (usize, usize, usize, usize);

    fn footprint((start, rows, step, run): Rows) -> Footprint {
        Footprint::of(start, (&[rows, run], &[step as isize, 1]), 8).unwrap()
    }

    fn any_rows() -> impl Strategy<Value = Rows> {
        (1..200_usize, 1..6_usize, prop::sample::select(vec![6, 8, 12, 16, 24]), 1..6_usize)
    }

    proptest! {
        #[test]
        fn each_index_finds_every_region(held in prop::collection::vec(any_rows(), 0..40), new in any_rows()) {
            let mut map = RegionMap::new();
            for (number, &rows) in held.iter().enumerate() {
                // Some of those that are removed below have been indexed, and some have not.
                if number == 20 {
                    map.update_indices();
                }
                map.insert(&footprint(rows).region(), number);
            }
            (0..held.len()).step_by(3).for_each(|number| _ = map.remove(number));
            let new = footprint(new);
            let region = new.region();
            let is_met = |number: &usize| !number.is_multiple_of(3) && footprint(held[*number]).region().meets(&region);
            let expected: BTreeSet<_> = (0..held.len()).filter(is_met).collect();
            for index in map.update_indices() {
                let found: BTreeSet<_> = search(index, &region).flatten().collect();
                prop_assert!(found.is_superset(&expected));
            }
            prop_assert_eq!(map.meeting(&region).copied().collect::<BTreeSet<_>>(), expected);
        }
    }

    #[test]
    fn a_search_looks_at_few_of_many_columns_or_matrices() {
        const COUNT: usize = 2000;
        // The distance from one region to the next, and from one of its rows to the next.
        for (apart, step) in [(4, 4 * COUNT), (4096, 64)] {
            let nth = |index| footprint((4096 + apart * index, 50, step, 4));
            let mut map = RegionMap::new();
            for footprint in (0..COUNT).map(nth) {
                let region = footprint.region();
                assert!(candidates(map.update_indices(), &region).count() <= 8);
                assert_eq!(map.meeting(&region).count(), 0);
                map.insert(&region, ());
            }
            assert_eq!(map.meeting(&nth(7).region()).count(), 1);
        }
    }
}
