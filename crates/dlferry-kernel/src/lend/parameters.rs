//! Lends one core as the type that a parameter has.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;
use core::slice;

use super::{Container, Outline, Source};
use crate::memory::Stored;
use crate::row::{Assignable, Context, Memory, Row, RowMut, store_zeros};

/// The type of a tensor parameter.
///
/// # Safety
/// The type must keep to its outline. If it is written, then `lend` must set every element, or else
/// whichever sets the flag must, and so must `leave_unassigned`.
#[diagnostic::on_unimplemented(
    message = "an operator's function cannot take `{Self}`",
    note = "a tensor is a reference, a slice, a row or a view of fixed rank, or an `Option` of one"
)]
pub unsafe trait Parameter {
    type Element;
    /// Its `numbers` are left at 0.
    const OUTLINE: Outline;
    /// The type, for one call.
    type Lent<'a>;

    /// # Safety
    /// The source must suit the parameter for as long as `'a`, and zeros must be a valid element. The
    /// processor must have the context's vectors.
    unsafe fn lend<'a>(
        source: Source<'a>,
        flag: &'a Cell<bool>,
        context: Context<'a>,
    ) -> Self::Lent<'a>;

    /// # Safety
    /// The source must still suit the parameter.
    #[inline(always)]
    unsafe fn leave_unassigned(_source: Source<'_>, _context: Context<'_>) {}
}

impl Outline {
    pub const fn of<E>(container: Container, is_written: bool) -> Self {
        Self {
            container,
            is_written,
            size: size_of::<E>(),
            alignment: align_of::<E>(),
            ..Self::NONE
        }
    }
}

/// Stands for an element that is taken by value.
pub struct Copied<E>(PhantomData<E>);

impl<'a> Source<'a> {
    /// # Safety
    /// The first plane must hold `len` values of `E`, which stay as they are for `'a`.
    #[inline(always)]
    pub unsafe fn read<E>(self, len: usize) -> &'a [E] {
        // SAFETY: the plane's values are aligned and initialised.
        unsafe { slice::from_raw_parts(self.planes[0].start.cast(), len) }
    }

    /// # Safety
    /// The first plane must hold `len` values of `E` for this call alone, and zeros must be valid ones.
    #[inline(always)]
    pub unsafe fn write<E>(self, len: usize) -> &'a mut [E] {
        let first = self.planes[0].start.cast::<E>();
        // SAFETY: the plane's values are aligned, and nothing else touches them. They may be
        // uninitialised, or be another call's, until they are zeroed here.
        unsafe {
            first.write_bytes(0, len);
            slice::from_raw_parts_mut(first, len)
        }
    }

    /// # Safety
    /// The source must suit a row of `E` for `'a`, and the processor must have the context's vectors.
    #[inline(always)]
    unsafe fn row<E: Stored>(self, context: Context<'a>) -> Row<'a, E> {
        // SAFETY: during a replay the buffer has the current element, and the planes hold the row.
        unsafe {
            let current =
                if context.replay.is_some() { Some(self.buffer.cast::<E>().read()) } else { None };
            Row::new(Memory { planes: self.planes, current }, self.len, context)
        }
    }
}

macro_rules! parameters {
    ($($own:ty => $lent:ty: $container:ident, $is_written:literal, |$source:ident| $lend:expr;)*) => {$(
        // SAFETY: each reads or zeroes the whole core, as its outline says.
        unsafe impl<E: Copy + 'static> Parameter for $own {
            type Element = E;
            const OUTLINE: Outline = Outline::of::<E>(Container::$container, $is_written);
            type Lent<'a> = $lent;

            #[inline(always)]
            unsafe fn lend<'a>($source: Source<'a>, _: &'a Cell<bool>, _: Context<'a>) -> $lent {
                // SAFETY: the source suits the parameter, so its plane holds the core as it is.
                unsafe { $lend }
            }
        }
    )*};
}

parameters! {
    Copied<E> => E: One, false, |it| it.read(1)[0];
    &E => &'a E: One, false, |it| &it.read(1)[0];
    &mut E => &'a mut E: One, true, |it| &mut it.write(1)[0];
    &[E] => &'a [E]: Slice, false, |it| it.read(it.len);
    &mut [E] => &'a mut [E]: Slice, true, |it| it.write(it.len);
}

// SAFETY: a row only reads.
unsafe impl<E: Stored> Parameter for Row<'_, E> {
    type Element = E;
    const OUTLINE: Outline = Outline::of::<E>(Container::Row, false);
    type Lent<'a> = Row<'a, E>;

    #[inline(always)]
    unsafe fn lend<'a>(source: Source<'a>, _: &'a Cell<bool>, context: Context<'a>) -> Row<'a, E> {
        // SAFETY: the source suits a row.
        unsafe { source.row(context) }
    }
}

// SAFETY: `assign` sets the flag only once it has set every element.
unsafe impl<E: Assignable> Parameter for RowMut<'_, E> {
    type Element = E;
    const OUTLINE: Outline = Outline::of::<E>(Container::Row, true);
    type Lent<'a> = RowMut<'a, E>;

    #[inline(always)]
    unsafe fn lend<'a>(
        source: Source<'a>,
        flag: &'a Cell<bool>,
        context: Context<'a>,
    ) -> RowMut<'a, E> {
        // SAFETY: the source suits a row, which is read only if it holds a gradient.
        RowMut { whole: unsafe { source.row(context) }, is_assigned: flag }
    }

    #[inline(always)]
    unsafe fn leave_unassigned(source: Source<'_>, context: Context<'_>) {
        // With a journal, the plane holds the result's gradient.
        if context.journal.is_none() {
            // SAFETY: the source suits a result, so its plane holds the row for this call alone.
            unsafe { store_zeros::<E>(source.planes[0], source.len, context) }
        }
    }
}

// SAFETY: a core that is there goes to `P`, whose outline is the same.
unsafe impl<P: Parameter> Parameter for Option<P> {
    type Element = P::Element;
    const OUTLINE: Outline = Outline { is_optional: true, ..P::OUTLINE };
    type Lent<'a> = Option<P::Lent<'a>>;

    #[inline(always)]
    unsafe fn lend<'a>(
        source: Source<'a>,
        flag: &'a Cell<bool>,
        context: Context<'a>,
    ) -> Self::Lent<'a> {
        let lend = {
            // SAFETY: a source that is present suits `P` too, and absent planes suit a row.
            #[inline(always)]
            move || Some(unsafe { P::lend(source, flag, context) })
        };
        if const { !P::OUTLINE.is_row() } {
            return if source.is_present { lend() } else { None };
        }
        // If a row were made only where it is present, LLVM would keep the last replay's in its place.
        // Each replay would then depend on the one before, and they could not share a vector.
        let mut row = lend();
        if !source.is_present {
            row = None;
        }
        row
    }

    #[inline(always)]
    unsafe fn leave_unassigned(source: Source<'_>, context: Context<'_>) {
        if source.is_present {
            // SAFETY: a source that is present suits `P` too.
            unsafe { P::leave_unassigned(source, context) }
        }
    }
}
