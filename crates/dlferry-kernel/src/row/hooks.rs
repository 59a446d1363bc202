//! What a row asks of its element type. A number with derivatives answers in its own way.

#![allow(unsafe_code)]

#[cfg(not(dlferry_gpu))]
use super::Joining;
use super::{Context, Elements, Join, Row, RowMut};
use crate::Number;
use crate::derive::Replay;
#[cfg(not(dlferry_gpu))]
use crate::memory::{Chunk, Grouped, LANES, in_groups, joined_up};
use crate::memory::{Plane, Stored, Vectors};
use crate::number::{Computed, Primitive};

/// An element of a result.
pub trait Assignable: Stored + Default {
    /// Does the work of `assign`, for a row that has the result's length.
    ///
    /// # Safety
    /// The lengths must be equal.
    #[inline(always)]
    unsafe fn assign_row<S: Elements<Self>>(result: RowMut<'_, Self>, row: Row<'_, Self, S>) {
        let plane = result.whole.elements.planes[0];
        if result.whole.context.replay.is_none() && plane.is_present() {
            // SAFETY: a result's plane holds its length, which is the row's.
            unsafe { row.store(plane, Self::default()) }
        }
    }
}

macro_rules! assignable {
    ($($element:ty),*) => {$( impl Assignable for $element {} )*};
}
assignable!(crate::Bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

/// The part of [`Number`] that users do not see. Its functions take no `self`, so that they do not
/// become methods.
pub trait Reducible: Assignable {
    /// The float that it is computed in.
    type Base: Computed;
    /// Whether it has no derivatives.
    const IS_PLAIN: bool;
    /// Whether its derivatives are on a tape. It is then stored whole, and not part by part.
    const IS_TAPED: bool = false;
    /// How many planes it is read from.
    const PLANES: usize;
    /// The derivative that is not there. It is -0.0, because the compiler can leave that out of a sum.
    const ABSENT: Self;

    /// The value without any derivatives.
    fn primal(number: Self) -> Self::Base;
    /// The same derivatives, with another value.
    fn with_primal(number: Self, primal: Self::Base) -> Self;
    /// The part that is written to a result: the last tangent, if there is one.
    fn last_part(number: Self) -> Self::Base;
    /// A derivative times a factor, where zero times anything is zero. The compiler can then drop the
    /// work for an absent derivative, and an infinite slope that nothing depends on gives no NaN.
    fn scaled(derivative: Self, factor: Self) -> Self;

    /// Combines the values of a chunk into the totals of their lanes.
    ///
    /// # Safety
    /// The processor must have the chunk's vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn joined_chunk<J: Join>(
        totals: Self::Lanes,
        values: Self::Lanes,
        chunk: Chunk,
    ) -> Self::Lanes;
    /// Combines each lane of the second group into its twin in the first.
    ///
    /// # Safety
    /// The processor must have the vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn joined_groups<J: Join>(lanes: Self::Lanes, vectors: Vectors) -> Self::Lanes;
    /// Combines the lanes of the first group.
    ///
    /// # Safety
    /// The processor must have the vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn joined_lanes<J: Join>(lanes: Self::Lanes, vectors: Vectors) -> Self;
    /// Combines the values that the threads of a group have. Each thread gets the same bits.
    #[cfg(dlferry_gpu)]
    fn joined_across<J: Join>(own: Self, group: Vectors) -> Self;

    /// Does the work of an accumulator's `add`.
    ///
    /// # Safety
    /// The plane must hold that total. For a number on a tape, it must hold the total's gradient.
    #[inline(always)]
    unsafe fn accumulate(plane: Plane, index: usize, number: Self) {
        if plane.is_present() {
            let term = Self::last_part(number).into();
            // SAFETY: the plane is present, so it holds the total as an `f64`. On a GPU other threads
            // can share the total, and they too only add to it atomically.
            unsafe {
                #[cfg(dlferry_gpu)]
                crate::gpu::machine::add_atomically(plane.at(index), term);
                #[cfg(not(dlferry_gpu))]
                core::ops::AddAssign::<f64>::add_assign(&mut *plane.at::<f64>(index), term);
            }
        }
    }

    /// The outcome of a reduction, which `compute` gives. While the function is replayed for one
    /// element, `term` gives what that element adds to the outcome.
    fn gathered(
        context: Context<'_>,
        compute: impl FnOnce() -> Self,
        term: impl FnOnce(Replay<'_>) -> Option<Self>,
    ) -> Self;
}

macro_rules! floats {
    ($($float:ty: $base:ty, $negative_zero:expr;)*) => {$(
        impl Assignable for $float {}

        impl Reducible for $float {
            type Base = $base;
            const IS_PLAIN: bool = true;
            const PLANES: usize = 1;
            const ABSENT: Self = $negative_zero;

            crate::inlined! {
                fn primal(number: Self) -> $base { Primitive::to_computed(number) }
                fn with_primal(_: Self, primal: $base) -> Self { Primitive::from_computed(primal) }
                fn last_part(number: Self) -> $base { Self::primal(number) }

                fn scaled(derivative: Self, factor: Self) -> Self {
                    let is_zero = (derivative == Self::ABSENT) | (factor == Self::ABSENT);
                    if is_zero { Self::ABSENT } else { derivative * factor }
                }
            }

            #[cfg(not(dlferry_gpu))]
            #[inline(always)]
            unsafe fn joined_chunk<J: Join>(totals: Self::Lanes, values: Self::Lanes, chunk: Chunk) -> Self::Lanes {
                let ([low, high], [first, _]) = (in_groups(totals), in_groups(values));
                // SAFETY: the processor has the chunk's vectors.
                unsafe {
                    if chunk.width == LANES {
                        return Self::joined_whole::<J>(totals, values, chunk);
                    }
                    // A value that is repeated changes no extreme.
                    let first = if J::KIND == Joining::Sum { Self::fresh(first, chunk) } else { first };
                    joined_up([Self::joined::<J>(low, first, chunk.vectors), high])
                }
            }

            #[cfg(not(dlferry_gpu))]
            #[inline(always)]
            unsafe fn joined_groups<J: Join>(lanes: Self::Lanes, vectors: Vectors) -> Self::Lanes {
                let [low, high] = in_groups(lanes);
                // SAFETY: the processor has the vectors.
                joined_up([unsafe { Self::joined::<J>(low, high, vectors) }, high])
            }

            #[cfg(not(dlferry_gpu))]
            #[inline(always)]
            unsafe fn joined_lanes<J: Join>(lanes: Self::Lanes, vectors: Vectors) -> Self {
                // SAFETY: the processor has the vectors.
                unsafe { Self::total::<J>(in_groups(lanes)[0], vectors) }
            }

            #[cfg(dlferry_gpu)]
            #[inline(always)]
            fn joined_across<J: Join>(own: Self, group: Vectors) -> Self {
                Primitive::from_computed(group.joined::<_, J>(Self::primal(own)))
            }

            #[inline(always)]
            fn gathered(
                context: Context<'_>,
                compute: impl FnOnce() -> Self,
                _: impl FnOnce(Replay<'_>) -> Option<Self>,
            ) -> Self {
                let place = context.journal.and_then(|journal| journal.next_constant());
                if context.replay.is_some() {
                    return Number::of(place.map_or(0.0, |place| place.get()));
                }
                let total = compute();
                if let Some(place) = place {
                    place.set(total.constant_f64());
                }
                total
            }
        }
    )*};
}

floats! {
    f32: f32, -0.0;
    f64: f64, -0.0;
}

#[cfg(feature = "half")]
floats! {
    half::f16: f32, Self::NEG_ZERO;
    half::bf16: f32, Self::NEG_ZERO;
}
