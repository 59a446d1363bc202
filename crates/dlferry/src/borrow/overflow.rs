//! The borrows that found no slot in their stripe, searched in logarithmic time.
//!
//! A search by address finds every borrow of a column of a matrix near every other. So borrows
//! are also kept by where they start within their *period*, the step at which their runs repeat,
//! which tells columns apart but not matrices. Either index alone finds every conflict. They are
//! searched in step, and the first to run out decides.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::ledger::Entry;
use super::{Access, Region};

/// The period of a region whose runs do not repeat, and of all in the index by address.
const NO_PERIOD: usize = usize::MAX;

/// The borrows of one access and period whose runs are at most `reach` long.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    access: Access,
    period: usize,
    /// A power of two, so that there are few groups.
    reach: usize,
}

/// A group, the start within the period, and the borrow's number.
type Key = (Group, usize, usize);

struct Index(BTreeSet<Key>);

impl Index {
    /// Each group that has this access, with its lowest start.
    fn groups(&self, access: Access) -> impl Iterator<Item = (Group, usize)> {
        let from = move |group: Group| {
            let (group, start, _) = self.0.range((group, 0, 0)..).next()?;
            (group.access == access).then_some((*group, *start))
        };
        let first = from(Group { access, period: 0, reach: 0 });
        std::iter::successors(first, move |(group, _)| {
            from(Group { reach: group.reach + 1, ..*group })
        })
    }

    /// The numbers of all borrows that could conflict, and a `None` for each group that is
    /// searched, so that every step of the iterator takes about as long.
    fn candidates(
        &self,
        region: &Region<'_>,
        access: Access,
    ) -> impl Iterator<Item = Option<usize>> {
        let rivals =
            [Access::Write, Access::Read].into_iter().filter(move |held| held.excludes(access));
        rivals.flat_map(|held| self.groups(held)).flat_map(move |(group, _)| {
            let near = starts_near(region, group).into_iter().flat_map(move |starts| {
                self.0.range((group, starts.start, 0)..(group, starts.end, 0))
            });
            [None].into_iter().chain(near.map(|(_, _, number)| Some(*number)))
        })
    }
}

/// Where within its period a borrow of `group` must start if it is to meet `region`.
fn starts_near(region: &Region<'_>, Group { period, reach, .. }: Group) -> [Range<usize>; 2] {
    if period == NO_PERIOD {
        return [region.start.saturating_sub(reach - 1)..region.end, 0..0];
    }
    let (own_period, run) = region.period().unwrap_or((NO_PERIOD, 0));
    let is_in_step = own_period != NO_PERIOD && own_period.is_multiple_of(period);
    let width =
        (if is_in_step { run } else { region.end - region.start }).saturating_add(reach - 1);
    if width >= period {
        return [0..period, 0..0];
    }
    let first = (region.start % period + period - (reach - 1)) % period;
    [first..period.min(first + width), 0..(first + width).saturating_sub(period)]
}

/// A borrow's keys in the index by address and in that by period.
fn keys(region: &Region<'_>, access: Access, number: usize) -> [Key; 2] {
    let whole = (NO_PERIOD, region.end - region.start);
    [whole, region.period().unwrap_or(whole)].map(|(period, run)| {
        (Group { access, period, reach: run.next_power_of_two() }, region.start % period, number)
    })
}

pub(super) struct Overflow {
    entries: BTreeMap<usize, Box<Entry>>,
    /// By address, and by period.
    indices: [Index; 2],
    next_number: usize,
}

impl Overflow {
    pub(super) const fn new() -> Self {
        let indices = [const { Index(BTreeSet::new()) }; 2];
        Self { entries: BTreeMap::new(), indices, next_number: 0 }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The numbers of the borrows that conflict with this one, some of them twice.
    pub(super) fn conflicts(
        &self,
        region: &Region<'_>,
        access: Access,
    ) -> impl Iterator<Item = usize> {
        let is_conflict = move |number: &usize| self.entries[number].blocks(region, access);
        self.candidates(region, access).filter(is_conflict)
    }

    fn candidates(&self, region: &Region<'_>, access: Access) -> impl Iterator<Item = usize> {
        let [by_address, by_period] =
            self.indices.each_ref().map(|index| index.candidates(region, access));
        by_address.zip(by_period).flat_map(|(a, b)| [a, b]).flatten()
    }

    #[cold]
    pub(super) fn blocks(&self, region: &Region<'_>, access: Access) -> bool {
        self.conflicts(region, access).next().is_some()
    }

    #[cold]
    pub(super) fn insert(&mut self, region: &Region<'_>, access: Access) -> usize {
        let number = self.next_number;
        self.next_number += 1;
        self.insert_as(number, Entry::boxed(region, access));
        number
    }

    /// For a caller that numbers all the entries itself.
    pub(super) fn insert_as(&mut self, number: usize, entry: Box<Entry>) {
        for (index, key) in self.indices.iter_mut().zip(keys(&entry.region(), entry.access, number))
        {
            index.0.insert(key);
        }
        self.entries.insert(number, entry);
    }

    pub(super) fn remove(&mut self, number: usize) {
        if let Some(entry) = self.entries.remove(&number) {
            for (index, key) in
                self.indices.iter_mut().zip(keys(&entry.region(), entry.access, number))
            {
                index.0.remove(&key);
            }
        }
    }

    /// Ranges that together cover every borrow with this access.
    pub(super) fn hulls(&self, access: Access) -> impl Iterator<Item = Range<usize>> {
        let by_address = &self.indices[0];
        by_address.groups(access).map(move |(group, lowest)| {
            let last = by_address.0.range(..(group, usize::MAX, 0)).next_back();
            lowest..last.map_or(lowest, |key| key.1).saturating_add(group.reach)
        })
    }
}

#[cfg(all(test, not(dlferry_loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::borrow::Pattern;

    /// Bytes from `start`, in `rows` runs of `run` that are `step` apart.
    fn entry(start: usize, (rows, step, run): (usize, usize, usize), access: Access) -> Entry {
        let pattern = Pattern::of(&[rows, run], &[step as isize, 1], 8);
        Entry { start, end: start + (rows - 1) * step + run, access, pattern }
    }

    fn any_entry() -> impl Strategy<Value = Entry> {
        let layout = (1..6_usize, prop::sample::select(vec![6, 8, 12, 16, 24]), 1..6_usize);
        (1..200_usize, layout, any::<bool>())
            .prop_map(|(start, layout, write)| entry(start, layout, Access::of(write)))
    }

    impl std::fmt::Debug for Entry {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "{:?} {}..{} {:?}", self.access, self.start, self.end, self.region().period())
        }
    }

    proptest! {
        #[test]
        fn each_index_finds_every_conflict(held in prop::collection::vec(any_entry(), 0..40), new in any_entry()) {
            let mut overflow = Overflow::new();
            for entry in &held {
                overflow.insert(&entry.region(), entry.access);
            }
            (0..held.len()).step_by(3).for_each(|number| overflow.remove(number));
            let region = new.region();
            let access = new.access;
            let conflicts = |number: &usize| !number.is_multiple_of(3) && held[*number].blocks(&region, access);
            let expected: BTreeSet<_> = (0..held.len()).filter(conflicts).collect();
            for index in &overflow.indices {
                let found: BTreeSet<_> = index.candidates(&region, access).flatten().collect();
                prop_assert!(found.is_superset(&expected));
            }
            prop_assert_eq!(overflow.conflicts(&region, access).collect::<BTreeSet<_>>(), expected);
        }
    }

    #[test]
    fn a_search_looks_at_few_of_many_columns_or_matrices() {
        const COUNT: usize = 2000;
        let column = |index: usize| entry(4096 + 4 * index, (50, 4 * COUNT, 4), Access::Write);
        let matrix = |index: usize| entry(4096 + 4096 * index, (50, 64, 4), Access::Write);
        for borrow in [&column as &dyn Fn(usize) -> Entry, &matrix] {
            let mut overflow = Overflow::new();
            for index in 0..COUNT {
                let entry = borrow(index);
                assert!(overflow.candidates(&entry.region(), Access::Write).count() <= 8);
                assert!(!overflow.blocks(&entry.region(), Access::Write));
                overflow.insert(&entry.region(), Access::Write);
            }
            assert!(overflow.blocks(&borrow(7).region(), Access::Read));
        }
    }
}
