//! A gradient that a call adds to, at the cost of only what it adds.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;

use super::{Container, Outline, Parameter, Source};
use crate::Number;
use crate::memory::{Content, Plane};
use crate::row::{Context, out_of_bounds};

/// The gradient of a large input, of which each call touches only a few elements.
///
/// A backward function can take it in place of `&mut [T]`. A slice is zeroed and added up whole for
/// every call, while this costs only what is added. That matters where the input is broadcast, as a
/// table is to many lookups. The totals are `f64`, and do not depend on the number of threads.
///
/// ```
/// # use dlferry_kernel::{Accumulator, Number};
/// fn pick_backward<T: Number>(index: &usize, grad_y: T, grad_table: Accumulator<T>) {
///     grad_table.add(*index, grad_y);
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Accumulator<'a, T> {
    /// It holds `len` totals. For a number on a tape, it holds their gradients.
    plane: Plane,
    len: usize,
    totals: PhantomData<&'a Cell<T>>,
}

impl<'a, T: Number> Accumulator<'a, T> {
    /// # Safety
    /// The plane must hold `len` values of `f64` for this call alone, as a [`Source`] describes. For a
    /// number on a tape, it must hold their gradients.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(plane: Plane, len: usize, is_read: bool) -> Self {
        if !is_read && plane.content == Content::Values {
            // SAFETY: the plane holds that many values of `f64`, and nothing else touches them.
            unsafe { plane.start.cast::<f64>().write_bytes(0, len) };
        }
        Self { plane, len, totals: PhantomData }
    }

    /// The number of elements in the core.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds to one element. A core with several axes is counted in row-major order.
    ///
    /// # Panics
    /// If the index is out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn add(&self, index: usize, value: T) {
        if index >= self.len {
            out_of_bounds(index, self.len);
        }
        // SAFETY: the index has just been checked, and no other thread can have this accumulator.
        unsafe { T::accumulate(self.plane, index, value) }
    }
}

// SAFETY: the totals have been set already, or else `new` zeroes them.
unsafe impl<T: Number + 'static> Parameter for Accumulator<'_, T> {
    type Element = T;
    const OUTLINE: Outline = Outline::of::<T>(Container::Accumulator, true);
    type Lent<'a> = Accumulator<'a, T>;

    #[inline(always)]
    unsafe fn lend<'a>(source: Source<'a>, _: &'a Cell<bool>, _: Context<'a>) -> Self::Lent<'a> {
        let plane = if T::IS_TAPED { source.gradient } else { source.planes[0] };
        // SAFETY: the source suits an accumulator.
        unsafe { Accumulator::new(plane, source.len, T::IS_TAPED) }
    }
}
