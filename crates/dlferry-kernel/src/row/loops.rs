//! The two loops over a row: one combines its elements, and the other stores them.
//!
//! Adding many values to one total loses accuracy, because the total outgrows each value. So no lane
//! takes more than 32 values before it is passed on to the next level. A row is cut by its length
//! alone, so that a result depends neither on the vector level nor on the number of threads.

#![allow(unsafe_code)]

use core::ops::Range;

use super::{Elements, Row, Task, Team};
use crate::Number;
use crate::memory::{Chunk, LANES, Plane, Stored, Vectors};

/// The elements that are combined in one set of lanes.
const PIECE: usize = 32 * LANES;
/// The elements that are combined into one number. A thread of a team takes a part at a time.
pub const PART: usize = 32 * PIECE;

/// Calls `visit` with chunks that cover a range. If `IS_SPLIT`, its code is compiled twice, so that the
/// loop over the full chunks needs no masks.
#[inline(always)]
pub(crate) fn for_each_chunk<const IS_SPLIT: bool>(
    Range { mut start, end }: Range<usize>,
    vectors: Vectors,
    mut visit: impl FnMut(Chunk),
) {
    if IS_SPLIT {
        let count = (end - start) % LANES;
        while start < end - count {
            visit(Chunk { start, count: LANES, vectors });
            start += LANES;
        }
        if count > 0 {
            visit(Chunk { start, count, vectors });
        }
    } else {
        while start < end {
            visit(Chunk { start, count: (end - start).min(LANES), vectors });
            start += LANES;
        }
    }
}

/// Runs `$body` for each lane. The compiler makes vector instructions of this loop.
macro_rules! for_each_lane {
    ($lane:ident => $body:expr) => {{
        let mut $lane = 0;
        while $lane < LANES {
            $body;
            $lane += 1;
        }
    }};
}
pub(crate) use for_each_lane;

/// The parts of a row that this thread works on.
struct Parts<'a> {
    len: usize,
    next: usize,
    team: Option<&'a dyn Team>,
}

impl<'a> Parts<'a> {
    #[inline(always)]
    fn new(len: usize, team: Option<&'a dyn Team>, task: Task) -> Self {
        // Every thread reduces a short row for itself, but only one may write it.
        let team = team.filter(|_| len > PART || task != Task::Reduction);
        if let Some(team) = team {
            team.begin(task, len.div_ceil(PART));
        }
        Self { len, next: 0, team }
    }

    #[inline(always)]
    fn next(&mut self) -> Option<Range<usize>> {
        let start = match self.team {
            Some(team) => team.claim()? * PART,
            None => self.next,
        };
        self.next = self.len.min(start + PART);
        (start < self.len).then_some(start..self.next)
    }
}

/// How elements are combined.
pub trait Join {
    const IS_SUM: bool = false;

    fn identity<T: Number>() -> T;
    fn join<T: Number>(a: T, b: T) -> T;
}

pub struct Sum;
pub struct Extreme<const IS_MAX: bool>;

impl Join for Sum {
    const IS_SUM: bool = true;

    #[inline(always)]
    fn identity<T: Number>() -> T {
        T::ZERO
    }

    #[inline(always)]
    fn join<T: Number>(a: T, b: T) -> T {
        a + b
    }
}

impl<const IS_MAX: bool> Join for Extreme<IS_MAX> {
    #[inline(always)]
    fn identity<T: Number>() -> T {
        if IS_MAX { T::NEG_INFINITY } else { T::INFINITY }
    }

    /// A NaN wins. Only the first comparison waits for `a`, which is the running total.
    #[inline(always)]
    fn join<T: Number>(a: T, b: T) -> T {
        let is_better = if IS_MAX { b > a } else { b < a };
        let better = if is_better { b } else { a };
        if b.is_nan() { b } else { better }
    }
}

impl<T, S: Elements<T>> Row<'_, T, S> {
    /// Combines all the elements.
    #[inline(always)]
    pub(crate) fn fold<J: Join>(self) -> T
    where
        T: Number,
    {
        let team = self.context.team.filter(|_| T::IS_PLAIN);
        let mut parts = Parts::new(self.len, team, Task::Reduction);
        let mut total = Total { value: J::identity(), lost: T::ZERO };
        while let Some(range) = parts.next() {
            let number = range.start / PART;
            let part = self.fold_part::<J>(range);
            match parts.team {
                _ if self.len <= PART => return part,
                Some(team) => team.publish(number, part.constant_f64()),
                None => total.add::<J>(part),
            }
        }
        if let Some(team) = parts.team {
            for number in 0..self.len.div_ceil(PART) {
                total.add::<J>(T::of(team.wait_for(number)));
            }
        }
        if J::IS_SUM && total.lost.is_finite() { total.value + total.lost } else { total.value }
    }

    #[inline(always)]
    fn fold_part<J: Join>(self, Range { mut start, end }: Range<usize>) -> T
    where
        T: Number,
    {
        let identity = J::identity::<T>();
        let mut totals = T::splat(identity);
        while start < end {
            let range = start..end.min(start + PIECE);
            start = range.end;
            let mut piece = T::splat(identity);
            let add_chunk = {
                #[inline(always)]
                |chunk: Chunk| {
                    // SAFETY: the chunk lies within a part of the row, and has the context's vectors.
                    let loaded = unsafe { self.elements.load(chunk) };
                    for_each_lane!(lane => {
                        let value = self.elements.lane(&loaded, lane);
                        // A value that is repeated changes no extreme.
                        let is_padding = J::IS_SUM && lane as u32 >= chunk.count as u32;
                        let total = J::join(T::lane(&piece, lane), if is_padding { identity } else { value });
                        T::set_lane(&mut piece, lane, total);
                    });
                }
            };
            if const { T::IS_PLAIN } {
                for_each_chunk::<true>(range, self.context.vectors, add_chunk);
            } else {
                for_each_chunk::<false>(range, self.context.vectors, add_chunk);
            }
            totals = T::joined_pairs::<J>(totals, piece);
        }
        T::joined_lanes::<J>(totals, self.context.vectors)
    }

    /// # Safety
    /// The plane must hold as many values as the row has, to be written by this call alone.
    #[inline(always)]
    pub(crate) unsafe fn store(self, plane: Plane, zero: T)
    where
        T: Stored,
    {
        let mut parts = Parts::new(self.len, self.context.team, Task::Result(plane.start.addr()));
        while let Some(range) = parts.next() {
            for_each_chunk::<true>(
                range,
                self.context.vectors,
                #[inline(always)]
                |chunk| {
                    // SAFETY: the chunk lies within a part of the row, and has the context's vectors.
                    let loaded = unsafe { self.elements.load(chunk) };
                    let mut values = T::splat(zero);
                    for_each_lane!(lane => T::set_lane(&mut values, lane, self.elements.lane(&loaded, lane)));
                    // SAFETY: the plane holds the row, and no other thread of the team has this part.
                    unsafe { T::store_lanes(plane, chunk, values) };
                },
            );
        }
    }
}

/// Sets a result that the function has not assigned.
///
/// # Safety
/// The plane must hold `len` values, to be written by this call alone.
#[cold]
#[inline(never)]
pub(crate) unsafe fn store_zeros<T: Stored + Default>(
    plane: Plane,
    len: usize,
    team: Option<&dyn Team>,
) {
    let mut parts = Parts::new(len, team, Task::Result(plane.start.addr()));
    while let Some(range) = parts.next() {
        // SAFETY: the plane holds the row, and no other thread of the team has this part.
        range.for_each(|index| unsafe { T::write_at(plane, index, T::default()) });
    }
}

/// Combines lanes as a balanced tree: each lane of the lower half with its twin in the upper half.
#[inline(always)]
pub fn in_halves<T: Number, J: Join>(lanes: T::Lanes) -> T {
    macro_rules! joined {
        ($lane:expr) => { T::lane(&lanes, $lane) };
        ($lane:expr, $width:literal $(, $wider:literal)*) => {
            J::join(joined!($lane $(, $wider)*), joined!($lane + $width $(, $wider)*))
        };
    }
    joined!(0, 1, 2, 4, 8)
}

/// The total of the parts of a long row. A sum keeps what each addition has rounded away.
struct Total<T> {
    value: T,
    lost: T,
}

impl<T: Number> Total<T> {
    #[inline(always)]
    fn add<J: Join>(&mut self, part: T) {
        let before = self.value;
        self.value = J::join(before, part);
        if const { J::IS_SUM } {
            // The derivatives are left out, since an infinite one would leave NaN here.
            let [before, part, after] = [before.constant(), part.constant(), self.value.constant()];
            let taken = after - before;
            self.lost += (before - (after - taken)) + (part - taken);
        }
    }
}
