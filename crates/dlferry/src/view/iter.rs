//! The iterator over the elements of a view.

use std::fmt;
use std::iter::FusedIterator;

use super::walk::Cursor;
use super::{AnyRank, Rank, Reference, Strided};

/// The elements of a view in row-major order, from [`View::iter`](crate::View::iter) or
/// [`ViewMut::iter_mut`](crate::ViewMut::iter_mut). The item `P` is `&T` or `&mut T`.
pub struct Iter<P: Reference, R: Rank = AnyRank>(
    Elements<<P::Slice as IntoIterator>::IntoIter, Cursor<P, R>>,
);

/// The variant never changes, so the compiler lifts the choice out of a loop. A contiguous view is
/// then iterated by exactly the code that iterates a slice.
#[derive(Clone)]
enum Elements<Flat, Other> {
    Contiguous(Flat),
    Strided(Other),
}

impl<P: Reference, R: Rank> Strided<P, R> {
    #[inline]
    pub(crate) fn iter(self) -> Iter<P, R> {
        Iter(match self.into_slice() {
            Ok(slice) => Elements::Contiguous(slice.into_iter()),
            Err(strided) => Elements::Strided(Cursor::new(strided)),
        })
    }
}

impl<P: Reference, R: Rank> Iterator for Iter<P, R> {
    type Item = P;

    #[inline]
    fn next(&mut self) -> Option<P> {
        match &mut self.0 {
            Elements::Contiguous(slice) => slice.next(),
            Elements::Strided(cursor) => cursor.next(),
        }
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        match &self.0 {
            Elements::Contiguous(slice) => slice.size_hint(),
            Elements::Strided(cursor) => cursor.size_hint(),
        }
    }

    #[inline]
    fn fold<B, F: FnMut(B, P) -> B>(self, state: B, visit: F) -> B {
        match self.0 {
            Elements::Contiguous(slice) => slice.fold(state, visit),
            Elements::Strided(cursor) => cursor.fold(state, visit),
        }
    }
}

impl<P: Reference, R: Rank> DoubleEndedIterator for Iter<P, R> {
    #[inline]
    fn next_back(&mut self) -> Option<P> {
        match &mut self.0 {
            Elements::Contiguous(slice) => slice.next_back(),
            Elements::Strided(cursor) => cursor.next_back(),
        }
    }
}

impl<P: Reference, R: Rank> ExactSizeIterator for Iter<P, R> {}
impl<P: Reference, R: Rank> FusedIterator for Iter<P, R> {}

impl<T: Copy, R: Rank> Clone for Iter<&T, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Reference, R: Rank> fmt::Debug for Iter<P, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "iterator over {} elements", self.len())
    }
}
