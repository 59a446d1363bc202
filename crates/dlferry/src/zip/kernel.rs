//! Joins a typed closure to the engine's untyped walk.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::OnceLock;

use arrayvec::ArrayVec;

use super::operand::{Widened, for_each_arity};
use crate::element::checked_dtype;
use crate::engine::walk::totals::{LANES, Totals, in_pairs};
use crate::engine::walk::{Block, LOOP_OPERANDS, Operand, Order, Position, Role, Share, Walk};
use crate::engine::{DefaultFloatMode, Level, num_threads, threads};
use crate::error::Result;
use crate::layout::{is_broadcast, is_contiguous};
use crate::storage::Fill;
use crate::{Element, Rank, Tensor, View, ViewMut, Widen};

/// More shares than threads even out threads that start late.
const SHARES_PER_THREAD: usize = 4;

/// Borrowed elements that a loop can visit.
///
/// # Safety
/// `operand` must describe aligned, initialised elements that stay borrowed while `self` lives,
/// exclusively unless its role is `Read`. `item` must keep to that role, and to the dtype seen.
pub unsafe trait Lent {
    const WRITES: bool;
    type Item<'a>;

    fn operand(&self) -> Operand<'_>;

    /// # Safety
    /// Operand `index` of the position's walk must be this type's. No other item may be made for
    /// the position, and this item must be gone when the next position is visited.
    unsafe fn item<'a>(at: Position<'_>, index: usize) -> Self::Item<'a>;
}

macro_rules! lent {
    ($($bound:ident, $view:ty => $item:ty, $writes:literal,
        |$this:ident| $operand:expr, |$element:ident| $lend:expr;)*) => {$(
        // SAFETY: a view borrows its elements, and a mutable view borrows them exclusively. Only a
        // mutable view lends references, and each item has the type that the operand is seen in.
        unsafe impl<T: $bound, R: Rank> Lent for $view {
            const WRITES: bool = $writes;
            type Item<'a> = $item;

            #[inline]
            fn operand(&self) -> Operand<'_> {
                let $this = self;
                $operand
            }

            #[inline(always)]
            unsafe fn item<'a>(at: Position<'_>, index: usize) -> Self::Item<'a> {
                // SAFETY: the walk has this operand at `index`, and no other item has the element.
                unsafe {
                    let $element = at.element(index);
                    $lend
                }
            }
        }
    )*};
}

lent! {
    Element, View<'_, T, R> => T, false, |view| Self::operand(view), |it| *it;
    Element, ViewMut<'_, T, R> => &'a mut T, true, |view| Self::operand(view), |it| &mut *it;
    Widen, Widened<View<'_, T, R>> => T::Wide, false,
        |wide| wide.0.operand().widened::<T>(), |it| *it;
    Widen, Widened<ViewMut<'_, T, R>> => &'a mut T::Wide, true,
        |wide| wide.0.operand().widened::<T>(), |it| &mut *it;
}

/// A tuple of [`Lent`] operands.
///
/// # Safety
/// Each of the `COUNT` operands in turn must meet the conditions of [`Lent`].
pub(super) unsafe trait AllLent {
    const COUNT: usize;
    type Items<'a>;

    fn operands(&self) -> ArrayVec<Operand<'_>, LOOP_OPERANDS>;

    /// # Safety
    /// These operands must come first in the position's walk. No other items may be made for the
    /// position, and these items must be gone when the next position is visited.
    unsafe fn items<'a>(at: Position<'_>) -> Self::Items<'a>;
}

macro_rules! all_lent {
    ($($type:ident $name:ident $index:tt),+) => {
        // SAFETY: each operand is `Lent`, and has the same place in both methods.
        unsafe impl<$($type: Lent),+> AllLent for ($($type,)+) {
            const COUNT: usize = [$($index),+].len();
            type Items<'a> = ($($type::Item<'a>,)+);

            #[inline(always)]
            fn operands(&self) -> ArrayVec<Operand<'_>, LOOP_OPERANDS> {
                let mut operands = ArrayVec::new();
                $(operands.push(self.$index.operand());)+
                operands
            }

            #[inline(always)]
            unsafe fn items<'a>(at: Position<'_>) -> Self::Items<'a> {
                // SAFETY: the walk has each operand at its index, and each item is made once.
                unsafe { ($($type::item(at, $index),)+) }
            }
        }
    };
}
for_each_arity!(all_lent);

/// How a loop runs, whatever its operands are.
pub(super) struct Settings {
    /// The broadcast shape, unless all the operands have one shape.
    pub shape: Option<Vec<usize>>,
    pub level: Level,
    /// Whether a result is row-major whatever the operands' layouts.
    pub row_major: bool,
}

/// A loop that is ready to run. The walk checks the shapes again, so a wrong shape only panics.
pub(super) struct Loop<L> {
    pub lent: L,
    pub settings: Settings,
}

impl<L: AllLent> Loop<L> {
    #[inline(always)]
    fn walk<'a>(&'a self, operands: &'a [Operand<'a>]) -> Walk<'a> {
        let shape = self.settings.shape.as_deref().unwrap_or(operands[0].side.shape);
        Walk { shape, operands, order: Order::Any, level: self.settings.level }
    }

    #[inline]
    pub fn for_each(self, mut f: impl FnMut(L::Items<'_>)) {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the operands are borrowed as their roles need. Each position comes up once, and
        // `f` cannot keep its items.
        unsafe {
            self.walk(&self.lent.operands()).for_each(
                #[inline(always)]
                move |at| f(L::items(at)),
            );
        }
    }

    pub fn for_each_on_threads(self, f: impl Fn(L::Items<'_>) + Sync) {
        // SAFETY: the operands are borrowed as their roles need. Each position comes up once, and
        // `f` cannot keep its items.
        unsafe {
            visit_on_threads(
                &self.walk(&self.lent.operands()),
                #[inline(always)]
                move |at| f(L::items(at)),
            );
        }
    }

    /// A tensor of `U`, from what `f` returns. `V` is `U` or its wide type.
    #[inline]
    pub fn map<U: Element, V: Element>(
        self,
        mut f: impl FnMut(L::Items<'_>) -> V,
    ) -> Result<Tensor> {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the operands are borrowed as their roles need, and `f` cannot keep its items.
        // Each position comes up once, and sets its element of the result.
        unsafe {
            self.build::<U, V>(|walk| {
                walk.for_each(
                    #[inline(always)]
                    move |at| at.element::<V>(L::COUNT).write(f(L::items(at))),
                );
            })
        }
    }

    pub fn map_on_threads<U: Element, V: Element>(
        self,
        f: impl Fn(L::Items<'_>) -> V + Sync,
    ) -> Result<Tensor> {
        // SAFETY: the operands are borrowed as their roles need, and `f` cannot keep its items.
        // Each position comes up once, and sets its element of the result.
        unsafe {
            self.build::<U, V>(|walk| {
                visit_on_threads(
                    walk,
                    #[inline(always)]
                    move |at| at.element::<V>(L::COUNT).write(f(L::items(at))),
                );
            })
        }
    }

    /// Allocates a tensor of `U`, and calls `fill` with a walk that has the tensor after the other
    /// operands, seen as `V`.
    ///
    /// # Safety
    /// `fill` must set every element, or panic.
    #[inline(always)]
    unsafe fn build<U: Element, V: Element>(&self, fill: impl FnOnce(&Walk<'_>)) -> Result<Tensor> {
        let Self { lent, settings: Settings { shape, row_major, .. } } = self;
        let first = lent.operands()[0].side;
        let row_major =
            *row_major || (shape.is_none() && is_contiguous(first.shape, first.strides));
        let shape = shape.as_deref().unwrap_or(first.shape);
        // The result is laid out like the first operand that is not broadcast.
        let model = || {
            let mut sides = lent.operands().into_iter().map(|operand| operand.side);
            sides.find(|it| !is_broadcast(it.shape, it.strides, shape)).map(|it| it.strides)
        };
        let model = if row_major { None } else { model() };
        // SAFETY: `fill` sets every element of the uninitialised result, or panics.
        unsafe {
            Tensor::build_like(shape, model, (checked_dtype::<U>(), Fill::Uninit), |result| {
                let result = Operand::new(result, Role::Write);
                let result = if U::DTYPE == V::DTYPE { result } else { result.widened::<U>() };
                assert!(result.seen == checked_dtype::<V>());
                let mut operands = lent.operands();
                operands.push(result);
                fill(&self.walk(&operands));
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
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the walk's operands are those of `self`, and nothing else runs on them.
        unsafe {
            fold::<L, S>(&self.walk(&self.lent.operands()), Share::WHOLE, identity, map, &combine)
        }
    }

    pub fn reduce_on_threads<S: Copy + Send + Sync>(
        self,
        identity: S,
        map: impl Fn(L::Items<'_>) -> S + Sync,
        combine: impl Fn(S, S) -> S + Sync,
    ) -> S {
        let operands = self.lent.operands();
        let walk = self.walk(&operands);
        let map = &map;
        // How the walk is cut must not depend on the number of threads, or the rounding would.
        let count = walk.shares(LANES);
        let totals = [const { OnceLock::new() }; LANES];
        threads::for_each(count, &|index| {
            // SAFETY: the walk's operands are those of `self`, and each share runs once.
            totals[index].get_or_init(|| unsafe {
                fold::<L, S>(
                    &walk,
                    Share { index, count },
                    identity,
                    #[inline(always)]
                    move |items| map(items),
                    &combine,
                )
            });
        });
        let _mode = DefaultFloatMode::enter();
        // `black_box` keeps the arithmetic between the two changes of mode.
        let totals = black_box(totals).map(|total| total.into_inner().unwrap_or(identity));
        black_box(in_pairs(totals, &combine))
    }
}

/// Visits each position of a walk, on several threads.
///
/// # Safety
/// The operands and `visit` must meet the conditions of [`Walk::run_loop`].
#[expect(clippy::redundant_closure, reason = "a call through a reference may not be inlined")]
unsafe fn visit_on_threads(walk: &Walk<'_>, visit: impl Fn(Position<'_>) + Sync) {
    let threads = num_threads();
    let count = walk.shares(if threads > 1 { SHARES_PER_THREAD * threads } else { 1 });
    let visit = &visit;
    let kernel = |block: &Block| {
        block.for_each(
            walk.level,
            #[inline(always)]
            move |at| visit(at),
        );
    };
    // SAFETY: the caller vouches for the operands and for `visit`, and each share runs once.
    threads::for_each(count, &|index| unsafe { walk.run_loop(Share { index, count }, kernel) });
}

/// Reduces one share of a walk.
///
/// # Safety
/// The walk's operands must be those of a live `L`. Meanwhile, only its other shares may run.
#[inline(always)]
unsafe fn fold<L: AllLent, S: Copy>(
    walk: &Walk<'_>,
    share: Share,
    identity: S,
    mut map: impl FnMut(L::Items<'_>) -> S,
    combine: &impl Fn(S, S) -> S,
) -> S {
    let mut totals = Totals::new(identity);
    let mut map = {
        #[inline(always)]
        // SAFETY: each position comes up once, and `map` cannot keep its items.
        move |at: Position<'_>| map(unsafe { L::items(at) })
    };
    let kernel = |block: &Block| {
        walk.level.call(
            #[inline(always)]
            || block.fold(&mut totals, &mut map, combine),
        );
    };
    // SAFETY: a live `L` keeps the operands borrowed as their roles need, and the caller runs
    // nothing else on this share.
    unsafe { walk.run_loop(share, kernel) };
    // Otherwise the last steps could be put off until the floating-point mode has been restored.
    black_box(totals.finish(combine))
}
