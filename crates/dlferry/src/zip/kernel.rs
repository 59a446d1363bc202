//! Joins a typed closure to the copy engine's untyped sweep.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::marker::PhantomData;
use std::sync::OnceLock;

use arrayvec::ArrayVec;

use super::operand::{Widened, for_each_arity};
use super::totals::{LANES, PIECE, Totals, in_pairs};
use crate::element::checked_dtype;
use crate::engine::sweep::{Block, MAX_TRACKS, Order, Position, Role, Share, Sweep, Track};
use crate::engine::{DefaultFloatMode, Level, num_threads, on_threads};
use crate::error::Result;
use crate::layout::{is_broadcast, is_contiguous};
use crate::storage::Fill;
use crate::{DType, Element, Rank, Tensor, View, ViewMut, Widen};

/// The most shares of a threaded reduction. How it is cut must not depend on the number of
/// threads, or its rounding would.
const REDUCTION_SHARES: usize = LANES;
/// More shares than threads even out threads that start late.
const SHARES_PER_THREAD: usize = 4;

/// Borrowed elements that a loop can visit.
///
/// # Safety
/// `track` must describe aligned, initialised elements that stay borrowed while `self` lives,
/// exclusively unless its role is `Read`. `item` must keep to that role, and to the dtype seen.
pub unsafe trait Lent {
    const WRITES: bool;
    type Item<'a>;

    fn track(&self) -> Track<'_>;

    /// # Safety
    /// Operand `index` of the position's sweep must be this type's track. No other item may be
    /// made for the position, and this one must be gone when the next position is visited.
    unsafe fn item<'a>(at: Position<'_>, index: usize) -> Self::Item<'a>;
}

macro_rules! lent_views {
    ($bound:ident, $seen:ty, $shared:ty, $exclusive:ty, |$this:ident| $track:expr) => {
        // SAFETY: a view's elements may be read, and they are copied out as the type seen.
        unsafe impl<T: $bound, R: Rank> Lent for $shared {
            const WRITES: bool = false;
            type Item<'a> = $seen;

            #[inline]
            fn track(&self) -> Track<'_> {
                let $this = self;
                $track
            }

            /// # Safety
            /// As the trait says.
            #[inline(always)]
            unsafe fn item<'a>(at: Position<'_>, index: usize) -> Self::Item<'a> {
                // SAFETY: the caller's promise.
                unsafe { *at.element(index) }
            }
        }

        // SAFETY: a mutable view's elements are its alone, and they are lent as the type seen.
        unsafe impl<T: $bound, R: Rank> Lent for $exclusive {
            const WRITES: bool = true;
            type Item<'a> = &'a mut $seen;

            #[inline]
            fn track(&self) -> Track<'_> {
                let $this = self;
                $track
            }

            /// # Safety
            /// As the trait says.
            #[inline(always)]
            unsafe fn item<'a>(at: Position<'_>, index: usize) -> Self::Item<'a> {
                // SAFETY: the caller's promise.
                unsafe { &mut *at.element(index) }
            }
        }
    };
}

lent_views!(Element, T, View<'_, T, R>, ViewMut<'_, T, R>, |view| Self::track(view));
lent_views!(Widen, T::Wide, Widened<View<'_, T, R>>, Widened<ViewMut<'_, T, R>>, |wide| wide
    .0
    .track()
    .widened::<T>());

/// A tuple of [`Lent`] operands.
///
/// # Safety
/// As for [`Lent`], for each of `COUNT` operands in turn.
pub(super) unsafe trait AllLent {
    const COUNT: usize;
    type Items<'a>;

    fn tracks(&self) -> ArrayVec<Track<'_>, MAX_TRACKS>;

    /// # Safety
    /// As for [`Lent::item`], with the tracks first in the sweep.
    unsafe fn items<'a>(at: Position<'_>) -> Self::Items<'a>;
}

macro_rules! all_lent {
    ($($type:ident $name:ident $index:tt),+) => {
        // SAFETY: each operand keeps its place.
        unsafe impl<$($type: Lent),+> AllLent for ($($type,)+) {
            const COUNT: usize = [$($index),+].len();
            type Items<'a> = ($($type::Item<'a>,)+);

            #[inline(always)]
            fn tracks(&self) -> ArrayVec<Track<'_>, MAX_TRACKS> {
                let mut tracks = ArrayVec::new();
                $(tracks.push(self.$index.track());)+
                tracks
            }

            /// # Safety
            /// As the trait says.
            #[inline(always)]
            unsafe fn items<'a>(at: Position<'_>) -> Self::Items<'a> {
                // SAFETY: the caller's promise is the same.
                unsafe { ($($type::item(at, $index),)+) }
            }
        }
    };
}
for_each_arity!(all_lent);

/// How a result stores values of `V`.
pub(super) struct Held<V> {
    dtype: DType,
    as_seen: fn(Track<'_>) -> Track<'_>,
    values: PhantomData<V>,
}

impl<V: Element> Held<V> {
    #[inline(always)]
    pub fn as_they_are() -> Self {
        Self { dtype: checked_dtype::<V>(), as_seen: |track| track, values: PhantomData }
    }

    #[inline(always)]
    pub fn narrowed<U: Widen<Wide = V>>() -> Self {
        let dtype = checked_dtype::<U>();
        Self { dtype, as_seen: |track| track.widened::<U>(), values: PhantomData }
    }
}

/// A loop that is ready to run. The sweep checks the shapes again, so a wrong one only panics.
pub(super) struct Loop<L> {
    pub operands: L,
    /// The broadcast shape, unless it is the first operand's.
    pub shape: Option<Vec<usize>>,
    pub level: Level,
    /// Whether a result is row-major whatever the operands' layouts.
    pub row_major: bool,
}

impl<L: AllLent> Loop<L> {
    #[inline(always)]
    fn sweep<'a>(&'a self, tracks: &'a [Track<'a>]) -> Sweep<'a> {
        let shape = self.shape.as_deref().unwrap_or(tracks[0].side.shape);
        Sweep { shape, tracks, order: Order::Any, level: self.level }
    }

    #[inline]
    pub fn for_each(self, mut f: impl FnMut(L::Items<'_>)) {
        let tracks = self.operands.tracks();
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the tracks are the operands'. Each position comes up once, and `f` cannot keep
        // its items.
        unsafe {
            self.sweep(&tracks).for_each(
                Share::WHOLE,
                #[inline(always)]
                move |at| f(L::items(at)),
            );
        }
    }

    pub fn for_each_on_threads(self, f: impl Fn(L::Items<'_>) + Sync) {
        let tracks = self.operands.tracks();
        // SAFETY: as in `for_each`.
        unsafe {
            visit_on_threads(
                &self.sweep(&tracks),
                #[inline(always)]
                move |at| f(L::items(at)),
            );
        }
    }

    /// A tensor of what `f` returns, stored as `held` says.
    #[inline]
    pub fn map<V: Element>(
        self,
        held: Held<V>,
        mut f: impl FnMut(L::Items<'_>) -> V,
    ) -> Result<Tensor> {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: as in `for_each`, and each position sets its element of the result.
        unsafe {
            self.build::<V>(held, |sweep| {
                sweep.for_each(
                    Share::WHOLE,
                    #[inline(always)]
                    move |at| at.element::<V>(L::COUNT).write(f(L::items(at))),
                );
            })
        }
    }

    pub fn map_on_threads<V: Element>(
        self,
        held: Held<V>,
        f: impl Fn(L::Items<'_>) -> V + Sync,
    ) -> Result<Tensor> {
        // SAFETY: as in `map`.
        unsafe {
            self.build::<V>(held, |sweep| {
                visit_on_threads(
                    sweep,
                    #[inline(always)]
                    move |at| at.element::<V>(L::COUNT).write(f(L::items(at))),
                );
            })
        }
    }

    /// Allocates a result, and calls `fill` with a sweep that has it after the operands, as `V`.
    ///
    /// # Safety
    /// `fill` must set every element, or panic.
    #[inline(always)]
    unsafe fn build<V: Element>(
        &self,
        held: Held<V>,
        fill: impl FnOnce(&Sweep<'_>),
    ) -> Result<Tensor> {
        let first = self.operands.tracks()[0].side;
        let shape = self.shape.as_deref().unwrap_or(first.shape);
        let row_major =
            self.row_major || (self.shape.is_none() && is_contiguous(first.shape, first.strides));
        let model = if row_major { None } else { model(&self.operands.tracks(), shape) };
        // SAFETY: the caller's promise.
        unsafe {
            Tensor::build_like(shape, model, (held.dtype, Fill::Uninit), |result| {
                let mut tracks = self.operands.tracks();
                tracks.push((held.as_seen)(Track::new(result, Role::Create)));
                fill(&self.sweep(&tracks));
            })
        }
    }

    #[inline]
    pub fn reduce<S: Copy>(
        self,
        identity: S,
        map: impl FnMut(L::Items<'_>) -> S,
        combine: impl Fn(S, S) -> S,
    ) -> S {
        let tracks = self.operands.tracks();
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the tracks are the operands', and nothing else runs on them.
        unsafe { fold::<L, S>(&self.sweep(&tracks), Share::WHOLE, identity, map, &combine) }
    }

    pub fn reduce_on_threads<S: Copy + Send + Sync>(
        self,
        identity: S,
        map: impl Fn(L::Items<'_>) -> S + Sync,
        combine: impl Fn(S, S) -> S + Sync,
    ) -> S {
        let tracks = self.operands.tracks();
        let sweep = self.sweep(&tracks);
        let map = &map;
        let count = sweep.shares(REDUCTION_SHARES);
        let totals = [const { OnceLock::new() }; REDUCTION_SHARES];
        in_shares(count, &|share| {
            // SAFETY: the tracks are the operands', and each share runs once.
            totals[share.index].get_or_init(|| unsafe {
                fold::<L, S>(
                    &sweep,
                    share,
                    identity,
                    #[inline(always)]
                    move |items| map(items),
                    &combine,
                )
            });
        });
        let _mode = DefaultFloatMode::enter();
        // Keeps the arithmetic between the two changes of mode.
        let totals = black_box(totals).map(|total| total.into_inner().unwrap_or(identity));
        black_box(in_pairs(totals, &combine))
    }
}

/// The strides of the operand that a result is laid out like, if any is not broadcast.
fn model<'a>(tracks: &[Track<'a>], shape: &[usize]) -> Option<&'a [isize]> {
    let mut sides = tracks.iter().map(|track| track.side);
    sides.find(|side| !is_broadcast(side.shape, side.strides, shape)).map(|side| side.strides)
}

/// Visits each position of a sweep, on the copy threads.
///
/// # Safety
/// As for [`Sweep::run`].
unsafe fn visit_on_threads(sweep: &Sweep<'_>, visit: impl Fn(Position<'_>) + Sync) {
    let threads = num_threads();
    let count = sweep.shares(if threads > 1 { SHARES_PER_THREAD * threads } else { 1 });
    in_shares(count, &|share| {
        // SAFETY: the caller's promise, and each share runs once.
        unsafe { sweep.for_each_shared(share, &visit) }
    });
}

/// Calls `work` once with each of `count` shares, in the same floating-point mode on any thread.
fn in_shares(count: usize, work: &(dyn Fn(Share) + Sync)) {
    let run = |index| {
        let _mode = DefaultFloatMode::enter();
        work(Share { index, count });
    };
    if count == 1 { run(0) } else { on_threads(count, &run) }
}

/// # Safety
/// The sweep's tracks must be those of a live `L`. Meanwhile, only its other shares may run.
#[inline(always)]
unsafe fn fold<L: AllLent, S: Copy>(
    sweep: &Sweep<'_>,
    share: Share,
    identity: S,
    mut map: impl FnMut(L::Items<'_>) -> S,
    combine: &impl Fn(S, S) -> S,
) -> S {
    let mut totals = Totals::new(identity);
    let mut step = {
        #[inline(always)]
        // SAFETY: each position comes up once, and `map` cannot keep its items.
        |total, at: Position<'_>| combine(total, map(unsafe { L::items(at) }))
    };
    let kernel = &mut |block: &Block| {
        // Whole pieces of long rows have a loop of their own, which costs less for each piece.
        let done = block.columns_in_runs(PIECE);
        if done > 0 {
            sweep.level.call(
                #[inline(always)]
                || {
                    block.fold_runs::<S, LANES, PIECE>(
                        [identity; LANES],
                        &mut step,
                        #[inline(always)]
                        |piece| totals.add(piece, combine),
                    );
                },
            );
        }
        let mut fold_part = |part: &Block| {
            let piece = totals.piece_with_room_for(part.len(), combine);
            sweep.level.call(
                #[inline(always)]
                || *piece = part.fold(*piece, &mut step),
            );
        };
        if block.len() < PIECE {
            fold_part(block);
        } else if block.columns() > done {
            block.split(done, PIECE, &mut fold_part);
        }
    };
    // SAFETY: the tracks are those of a live `L`, which keeps them borrowed as their roles need,
    // and the caller runs nothing else on this share.
    unsafe { sweep.run(share, kernel) };
    // Otherwise the last steps could be put off until the floating-point mode has been restored.
    black_box(totals.finish(combine))
}
