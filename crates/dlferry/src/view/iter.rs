//! Iterators over the elements and the rows of views.

#![allow(unsafe_code)]

use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::{fmt, slice};

use super::raw::RawView;
use super::walk::{self, Runs};
use super::{AnyRank, Fixed, Rank, View, ViewMut};
use crate::Element;

/// The address of each element of a view, in row-major order.
pub(super) struct Addresses<T, R: Rank> {
    view: RawView<T, R>,
    runs: Runs<1>,
    /// The number of runs begun.
    begun: usize,
    /// The offset of the next element of the current run, and how many it has left.
    next: isize,
    left: usize,
    /// The length of the last run, which `next_back` shortens, and its offset once it has.
    last_len: usize,
    last_start: isize,
}

impl<T, R: Rank> Clone for Addresses<T, R> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<T, R: Rank> Addresses<T, R> {
    #[inline]
    pub(super) fn new(view: RawView<T, R>) -> Self {
        let (shape, strides) = view.slices();
        let runs = Runs::new(shape, [strides]);
        Self { view, runs, begun: 0, next: 0, left: 0, last_len: runs.len, last_start: 0 }
    }

    #[inline]
    fn len_of_run(&self, run: usize) -> usize {
        if run + 1 == self.runs.count { self.last_len } else { self.runs.len }
    }

    /// Not inlined, and given copies, so that a loop over `next` spills no state from registers.
    #[inline(never)]
    fn start_of_run(view: RawView<T, R>, outer: usize, run: usize) -> isize {
        let (shape, strides) = view.slices();
        walk::offset(&shape[..outer], strides, run)
    }
}

impl<T, R: Rank> Iterator for Addresses<T, R> {
    type Item = NonNull<T>;

    #[inline]
    fn next(&mut self) -> Option<NonNull<T>> {
        if self.left == 0 {
            if self.begun == self.runs.count {
                return None;
            }
            self.next = Self::start_of_run(self.view, self.runs.outer, self.begun);
            (self.begun, self.left) = (self.begun + 1, self.len_of_run(self.begun));
        }
        // SAFETY: the offset is that of an element of the view.
        let address = unsafe { self.view.first().offset(self.next) };
        (self.next, self.left) = (self.next.wrapping_add(self.runs.steps[0]), self.left - 1);
        Some(address)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let later = self.runs.count - self.begun;
        let cut_off = if later > 0 { self.runs.len - self.last_len } else { 0 };
        let len = self.left + later * self.runs.len - cut_off;
        (len, Some(len))
    }

    #[inline]
    fn fold<B, F: FnMut(B, NonNull<T>) -> B>(self, state: B, mut visit: F) -> B {
        let first = self.view.first();
        let [step] = self.runs.steps;
        let mut run = |state, start: isize, len: usize| {
            // SAFETY: each offset is that of an element of the view.
            let at = |index: usize| unsafe { first.offset(start + index as isize * step) };
            (0..len).fold(state, |state, index| visit(state, at(index)))
        };
        let state = run(state, self.next, self.left);
        let (shape, strides) = self.view.slices();
        let mut numbers = self.begun..;
        self.runs.fold(shape, [strides], self.begun, state, |state, [start]| {
            run(state, start, numbers.next().map_or(0, |number| self.len_of_run(number)))
        })
    }
}

impl<T, R: Rank> DoubleEndedIterator for Addresses<T, R> {
    #[inline]
    fn next_back(&mut self) -> Option<NonNull<T>> {
        let (start, index) = if self.begun == self.runs.count {
            self.left = self.left.checked_sub(1)?;
            (self.next, self.left)
        } else {
            if self.last_len == self.runs.len {
                self.last_start =
                    Self::start_of_run(self.view, self.runs.outer, self.runs.count - 1);
            }
            let index = self.last_len - 1;
            self.last_len = if index == 0 { self.runs.len } else { index };
            self.runs.count -= usize::from(index == 0);
            (self.last_start, index)
        };
        // SAFETY: the offset is that of the last element that is left.
        Some(unsafe { self.view.first().offset(start + index as isize * self.runs.steps[0]) })
    }
}

/// Calls `visit` with the addresses of each pair of elements.
///
/// # Safety
/// The shapes must be equal.
#[inline]
pub(super) unsafe fn for_each_pair<A, B>(
    a: RawView<A, AnyRank>,
    b: RawView<B, AnyRank>,
    mut visit: impl FnMut(NonNull<A>, NonNull<B>),
) {
    let shape = a.slices().0;
    let strides = [a.slices().1, b.slices().1];
    let runs = Runs::new(shape, strides);
    let mut run = |[from_a, from_b]: [isize; 2], [step_a, step_b]: [isize; 2]| {
        for index in 0..runs.len as isize {
            // SAFETY: each offset is that of an element of its view.
            unsafe {
                visit(
                    a.first().offset(from_a + index * step_a),
                    b.first().offset(from_b + index * step_b),
                )
            };
        }
    };
    // Known steps let the usual case be vectorised.
    if runs.steps == [1, 1] {
        runs.fold(shape, strides, 0, (), |(), starts| run(starts, [1, 1]));
    } else {
        runs.fold(shape, strides, 0, (), |(), starts| run(starts, runs.steps));
    }
}

/// The variant never changes, so the compiler lifts the choice out of a loop and a
/// contiguous view is iterated by the very code of a slice.
#[derive(Clone)]
enum Elements<Flat, Strided> {
    Flat(Flat),
    Strided(Strided),
}

macro_rules! iterator {
    ($(#[$doc:meta])* $name:ident, $item:ty, $to_reference:ident, $to_iter:ident) => {
        $(#[$doc])*
        pub struct $name<'a, T, R: Rank = AnyRank>(
            Elements<slice::$name<'a, T>, Addresses<T, R>>,
            PhantomData<$item>,
        );

        // SAFETY: it stands for references of this kind, and only reads the axes.
        unsafe impl<'a, T, R: Rank> Send for $name<'a, T, R> where $item: Send {}
        // SAFETY: as above.
        unsafe impl<'a, T, R: Rank> Sync for $name<'a, T, R> where $item: Sync {}

        impl<T, R: Rank> $name<'_, T, R> {
            /// # Safety
            /// References of this kind to all the view's elements must be sound for the
            /// iterator's lifetime.
            #[inline]
            pub(super) unsafe fn new(view: RawView<T, R>) -> Self {
                let elements = match view.flat() {
                    // SAFETY: the caller's promise.
                    Some(flat) => Elements::Flat(unsafe { { flat }.$to_reference() }.$to_iter()),
                    None => Elements::Strided(Addresses::new(view)),
                };
                Self(elements, PhantomData)
            }
        }

        impl<'a, T, R: Rank> Iterator for $name<'a, T, R> {
            type Item = $item;

            #[inline]
            fn next(&mut self) -> Option<$item> {
                match &mut self.0 {
                    Elements::Flat(flat) => flat.next(),
                    // SAFETY: promised to `new`, and each address comes up once.
                    Elements::Strided(all) => all.next().map(|at| unsafe { { at }.$to_reference() }),
                }
            }

            #[inline]
            fn size_hint(&self) -> (usize, Option<usize>) {
                match &self.0 {
                    Elements::Flat(flat) => flat.size_hint(),
                    Elements::Strided(all) => all.size_hint(),
                }
            }

            #[inline]
            fn fold<B, F: FnMut(B, $item) -> B>(self, state: B, mut visit: F) -> B {
                match self.0 {
                    Elements::Flat(flat) => flat.fold(state, visit),
                    Elements::Strided(all) => {
                        // SAFETY: promised to `new`, and each address comes up once.
                        all.fold(state, |state, at| visit(state, unsafe { { at }.$to_reference() }))
                    }
                }
            }
        }

        impl<'a, T, R: Rank> DoubleEndedIterator for $name<'a, T, R> {
            #[inline]
            fn next_back(&mut self) -> Option<$item> {
                match &mut self.0 {
                    Elements::Flat(flat) => flat.next_back(),
                    Elements::Strided(all) => {
                        // SAFETY: promised to `new`, and each address comes up once.
                        all.next_back().map(|at| unsafe { { at }.$to_reference() })
                    }
                }
            }
        }

        impl<T, R: Rank> ExactSizeIterator for $name<'_, T, R> {}
        impl<T, R: Rank> FusedIterator for $name<'_, T, R> {}

        impl<T, R: Rank> fmt::Debug for $name<'_, T, R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish()
            }
        }
    };
}

iterator! {
    /// The elements of a view, in row-major order.
    Iter, &'a T, as_ref, iter
}
iterator! {
    /// The elements of a mutable view, in row-major order.
    IterMut, &'a mut T, as_mut, iter_mut
}

impl<T, R: Rank> Clone for Iter<'_, T, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

macro_rules! rows {
    ($(#[$doc:meta])* $name:ident, $view:ident, $reference:ty) => {
        $(#[$doc])*
        ///
        /// With the `rayon` feature, `into_par_iter` makes it an indexed parallel iterator.
        pub struct $name<'a, T, R: Rank = AnyRank> {
            view: RawView<T, R>,
            /// The rows that are left, all of which the view has.
            left: Range<usize>,
            borrow: PhantomData<$reference>,
        }

        // SAFETY: it stands for references of this kind, and only reads the axes.
        unsafe impl<'a, T, R: Rank> Send for $name<'a, T, R> where $reference: Send {}
        // SAFETY: as above.
        unsafe impl<'a, T, R: Rank> Sync for $name<'a, T, R> where $reference: Sync {}

        impl<T, R: Rank> $name<'_, T, R> {
            /// # Safety
            /// References of this kind to all the view's elements must be sound for the
            /// iterator's lifetime.
            #[inline]
            pub(super) unsafe fn new(view: RawView<T, R>) -> Self {
                Self { view, left: 0..view.row_count(), borrow: PhantomData }
            }

            /// The first `count` rows, and the others.
            #[cfg(feature = "rayon")]
            pub(super) fn split_at(self, count: usize) -> (Self, Self) {
                let Range { start, end } = self.left;
                let middle = start + count.min(end - start);
                (Self { left: start..middle, ..self }, Self { left: middle..end, ..self })
            }
        }

        impl<'a, T: Element, R: Rank> Iterator for $name<'a, T, R> {
            type Item = $view<'a, T, Fixed<1>>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                self.nth(0)
            }

            #[inline]
            fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
                // SAFETY: promised to `new`, and each row comes up once.
                self.left.nth(skipped).map(|row| unsafe { $view::new(self.view.row(row)) })
            }

            #[inline]
            fn size_hint(&self) -> (usize, Option<usize>) {
                self.left.size_hint()
            }
        }

        impl<T: Element, R: Rank> DoubleEndedIterator for $name<'_, T, R> {
            #[inline]
            fn next_back(&mut self) -> Option<Self::Item> {
                // SAFETY: promised to `new`, and each row comes up once.
                self.left.next_back().map(|row| unsafe { $view::new(self.view.row(row)) })
            }
        }

        impl<T: Element, R: Rank> ExactSizeIterator for $name<'_, T, R> {}
        impl<T: Element, R: Rank> FusedIterator for $name<'_, T, R> {}

        impl<T, R: Rank> fmt::Debug for $name<'_, T, R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.left.len()).finish()
            }
        }
    };
}

rows! {
    /// The rows of a view along its last axis, from [`View::rows`].
    Rows, View, &'a T
}
rows! {
    /// The rows of a mutable view along its last axis, from [`ViewMut::rows_mut`].
    RowsMut, ViewMut, &'a mut T
}

impl<T, R: Rank> Clone for Rows<'_, T, R> {
    fn clone(&self) -> Self {
        Self { left: self.left.clone(), ..*self }
    }
}
