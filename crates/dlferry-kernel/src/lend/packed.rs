//! Calls a function on numbers that do not lie as it takes them, such as those that carry derivatives.
//!
//! In tensors, each part of such a number lies in a plane of its own. A row reads the planes where they
//! are. Any other parameter refers to whole numbers, so its core is *packed* first: on the stack if it
//! is small, and otherwise in the source's buffer.

#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use super::{Callable, Container, List, MOST_PARAMETERS, Outline, Source, Sources, call};
use crate::Number;
use crate::memory::{Format, Plane, Stored};
use crate::row::Context;
use crate::unrolled::unrolled;

/// The most numbers that are packed on the stack.
pub const MOST_LOCALS: usize = 32;

/// Where the numbers of each parameter start on the stack, if they lie there.
pub const fn local_places(
    outlines: &[Outline; MOST_PARAMETERS],
) -> [Option<usize>; MOST_PARAMETERS] {
    let mut places = [None; _];
    let mut used = 0;
    let mut at = 0;
    while at < MOST_PARAMETERS {
        let Outline { container, numbers, .. } = outlines[at];
        if matches!(container, Container::One) && numbers > 0 && used + numbers <= MOST_LOCALS {
            places[at] = Some(used);
            used += numbers;
        }
        at += 1;
    }
    places
}

impl Outline {
    /// Whether the parameter is packed, for a function of the numbers `T`.
    #[inline(always)]
    pub const fn is_packed<T: Number>(&self) -> bool {
        self.is_active()
            && match self.container {
                Container::Row => T::IS_TAPED,
                Container::Accumulator => false,
                _ => true,
            }
    }
}

/// Calls a function whose inputs `read` makes, and gives `write` each number of its results. Both are
/// told the parameter's place, and the number's place in the core.
///
/// # Safety
/// A source must be present if its parameter is required. It must suit a parameter that is not packed.
/// For one that is packed and has no local place, it must have a buffer for `len` elements, to be used
/// by this call alone. The processor must have the context's vectors.
#[inline(always)]
pub unsafe fn call_packed<'a, T: Number, C: Callable<T>>(
    function: &C,
    sources: impl Sources<'a>,
    context: Context<'_>,
    read: impl Fn(usize, usize) -> T,
    write: impl Fn(usize, usize, T),
) -> Result<(), C::Error> {
    let mut locals = MaybeUninit::<[T; MOST_LOCALS]>::uninit();
    let locals = locals.as_mut_ptr().cast::<T>();
    let outlines = const { &C::List::OUTLINES };
    let places = const { &local_places(&C::List::OUTLINES) };
    // Where a parameter's numbers are packed, and how many there are.
    let room = {
        #[inline(always)]
        move |at: usize| match places[at] {
            Some(place) => (locals.wrapping_add(place), outlines[at].numbers),
            None => (sources(at).buffer.cast::<T>(), sources(at).len * outlines[at].numbers),
        }
    };
    unrolled!(AT in 0..C::List::COUNT => {
        if const { C::List::OUTLINES[AT].is_packed::<T>() && !C::List::OUTLINES[AT].is_written } {
            let Source { is_present, is_buffer_filled, .. } = sources(AT);
            let (start, count) = room(AT);
            if is_present && (places[AT].is_some() || !is_buffer_filled) {
                for index in 0..count {
                    // SAFETY: there is room for that many numbers.
                    unsafe { start.add(index).write(read(AT, index)) };
                }
            }
        }
    });
    let packed = {
        #[inline(always)]
        move |at: usize| match outlines[at].is_packed::<T>() {
            true => Source { planes: Plane::of(room(at).0).alone(), ..sources(at) },
            false => sources(at),
        }
    };
    // SAFETY: each packed core has room of its own, which is filled if it is an input. The caller
    // promises that the other sources suit their parameters.
    unsafe { call(function, packed, context) }?;
    unrolled!(AT in 0..C::List::COUNT => {
        if const { C::List::OUTLINES[AT].is_packed::<T>() && C::List::OUTLINES[AT].is_written } {
            let Source { is_present, planes, gradient, .. } = sources(AT);
            let (start, count) = room(AT);
            // Scratch has neither.
            if is_present && (planes[0].is_present() || gradient.is_present()) {
                for index in 0..count {
                    // SAFETY: the call has set every element of the result.
                    write(AT, index, unsafe { start.add(index).read() });
                }
            }
        }
    });
    Ok(())
}

/// Calls a function on numbers with tangents, and writes the last tangent of each result.
///
/// # Safety
/// The sources must be as [`call_packed`] needs them, and their planes must hold the packed cores too.
#[inline(always)]
pub unsafe fn call_with_tangents<'a, T: Number, C: Callable<T>>(
    function: &C,
    sources: impl Sources<'a>,
    context: Context<'_>,
) -> Result<(), C::Error> {
    // SAFETY: the planes hold each number that is asked for, and the caller vouches for the rest.
    unsafe {
        call_packed(
            function,
            sources,
            context,
            #[inline(always)]
            |at, index| T::read_at(sources(at).planes, index),
            #[inline(always)]
            |at, index, number| T::write_at(sources(at).planes[0], index, number),
        )
    }
}

/// Calls a function of single values, where a value of `f32` may lie in a narrow format.
///
/// # Safety
/// The sources must be as [`call`] needs them, apart from those formats.
#[inline(always)]
pub unsafe fn call_widened<'a, T, C: Callable<T>>(
    function: &C,
    sources: impl Sources<'a>,
    context: Context<'_>,
) -> Result<(), C::Error> {
    let mut values = [0.0_f32; MOST_PARAMETERS];
    let values = values.as_mut_ptr();
    let widened = {
        #[inline(always)]
        move |at: usize| match sources(at) {
            source if source.planes[0].format == Format::Native || !source.is_present => source,
            source => Source { planes: Plane::of(values.wrapping_add(at)).alone(), ..source },
        }
    };
    // SAFETY: a narrow plane holds one value of `f32`, which has a place of its own among `values`.
    unsafe {
        unrolled!(AT in 0..C::List::COUNT => if const { !C::List::OUTLINES[AT].is_written } && sources(AT).planes[0].format != Format::Native {
            values.add(AT).write(f32::read_at(sources(AT).planes, 0));
        });
        call(function, widened, context)?;
        unrolled!(AT in 0..C::List::COUNT => if const { C::List::OUTLINES[AT].is_written } && sources(AT).planes[0].format != Format::Native {
            f32::write_at(sources(AT).planes[0], 0, values.add(AT).read());
        });
    }
    Ok(())
}
