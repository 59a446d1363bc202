//! Where a row's elements come from: memory, or other rows.

#![allow(unsafe_code)]

use core::marker::PhantomData;

use crate::Number;
use crate::memory::{Chunk, Planes, Stored};

/// How a [`Row`](super::Row) gets its elements of type `T`. It has nothing to call. Name it to take
/// any row in a function of your own, as in `x: Row<T, impl Elements<T>>`.
pub trait Elements<T>: Copy + sealed::Sealed {
    /// What is read from memory for one chunk.
    #[doc(hidden)]
    type Loaded;

    /// # Safety
    /// The chunk must lie within the row, and the processor must have its vectors.
    #[doc(hidden)]
    unsafe fn load(&self, chunk: Chunk) -> Self::Loaded;

    #[doc(hidden)]
    fn lane(&self, loaded: &Self::Loaded, lane: usize) -> T;

    /// # Safety
    /// The index must lie within the row.
    #[doc(hidden)]
    unsafe fn one(&self, index: usize) -> T;
}

mod sealed {
    pub trait Sealed {}

    impl<T> Sealed for super::Memory<T> {}
    impl Sealed for super::Indices {}
    impl<T, S, F> Sealed for super::Mapped<T, S, F> {}
    impl<A, B> Sealed for super::Zipped<A, B> {}
    impl<T> Sealed for super::Repeated<T> {}
    impl<O, A, B> Sealed for super::Applied<O, A, B> {}
}

/// The elements of a tensor's core. The planes hold as many as the row has.
#[derive(Clone, Copy)]
pub struct Memory<T> {
    pub(crate) planes: Planes,
    /// The only element that is asked for, while the function is replayed for one.
    pub(crate) current: Option<T>,
}

impl<T: Stored> Elements<T> for Memory<T> {
    type Loaded = T::Loaded;

    #[inline(always)]
    unsafe fn load(&self, chunk: Chunk) -> T::Loaded {
        // SAFETY: the planes hold the row, and the chunk lies within it.
        unsafe { T::load_lanes(self.planes, chunk) }
    }

    #[inline(always)]
    fn lane(&self, loaded: &T::Loaded, lane: usize) -> T {
        T::loaded_lane(loaded, lane)
    }

    #[inline(always)]
    unsafe fn one(&self, index: usize) -> T {
        match self.current {
            Some(current) => current,
            // SAFETY: the planes hold the row, and the index lies within it.
            None => unsafe { T::read_at(self.planes, index) },
        }
    }
}

/// The index of each element.
#[derive(Clone, Copy)]
pub struct Indices;

impl Elements<usize> for Indices {
    type Loaded = Chunk;

    #[inline(always)]
    unsafe fn load(&self, chunk: Chunk) -> Chunk {
        chunk
    }

    #[inline(always)]
    fn lane(&self, chunk: &Chunk, lane: usize) -> usize {
        chunk.index(lane)
    }

    #[inline(always)]
    unsafe fn one(&self, index: usize) -> usize {
        index
    }
}

/// What a closure makes of each element of type `T`.
pub struct Mapped<T, S, F>(pub(super) S, pub(super) F, pub(super) PhantomData<T>);

impl<T, S: Copy, F: Copy> Copy for Mapped<T, S, F> {}

impl<T, S: Copy, F: Copy> Clone for Mapped<T, S, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, U, S: Elements<T>, F: Fn(T) -> U + Copy> Elements<U> for Mapped<T, S, F> {
    type Loaded = S::Loaded;

    #[inline(always)]
    unsafe fn load(&self, chunk: Chunk) -> S::Loaded {
        // SAFETY: the row that is mapped has the same length.
        unsafe { self.0.load(chunk) }
    }

    #[inline(always)]
    fn lane(&self, loaded: &S::Loaded, lane: usize) -> U {
        self.1(self.0.lane(loaded, lane))
    }

    #[inline(always)]
    unsafe fn one(&self, index: usize) -> U {
        // SAFETY: the row that is mapped has the same length.
        self.1(unsafe { self.0.one(index) })
    }
}

/// The pairs of elements of two rows of one length.
#[derive(Clone, Copy)]
pub struct Zipped<A, B>(pub(super) A, pub(super) B);

impl<T, U, A: Elements<T>, B: Elements<U>> Elements<(T, U)> for Zipped<A, B> {
    type Loaded = (A::Loaded, B::Loaded);

    #[inline(always)]
    unsafe fn load(&self, chunk: Chunk) -> Self::Loaded {
        // SAFETY: `zip` has checked that both rows have this one's length.
        unsafe { (self.0.load(chunk), self.1.load(chunk)) }
    }

    #[inline(always)]
    fn lane(&self, loaded: &Self::Loaded, lane: usize) -> (T, U) {
        (self.0.lane(&loaded.0, lane), self.1.lane(&loaded.1, lane))
    }

    #[inline(always)]
    unsafe fn one(&self, index: usize) -> (T, U) {
        // SAFETY: `zip` has checked that both rows have this one's length.
        unsafe { (self.0.one(index), self.1.one(index)) }
    }
}

/// One value for every element.
#[derive(Clone, Copy)]
pub struct Repeated<T>(pub(super) T);

impl<T: Copy> Elements<T> for Repeated<T> {
    type Loaded = ();

    #[inline(always)]
    unsafe fn load(&self, _: Chunk) {}

    #[inline(always)]
    fn lane(&self, (): &(), _: usize) -> T {
        self.0
    }

    #[inline(always)]
    unsafe fn one(&self, _: usize) -> T {
        self.0
    }
}

/// An arithmetic operator. Unlike a closure, it has a type that can be named.
pub trait Operation: Copy {
    fn apply<T: Number>(a: T, b: T) -> T;
}

/// What an operator makes of each pair.
#[derive(Clone, Copy)]
pub struct Applied<O, A, B>(pub(super) Zipped<A, B>, pub(super) PhantomData<O>);

impl<T: Number, O: Operation, A: Elements<T>, B: Elements<T>> Elements<T> for Applied<O, A, B> {
    type Loaded = (A::Loaded, B::Loaded);

    #[inline(always)]
    unsafe fn load(&self, chunk: Chunk) -> Self::Loaded {
        // SAFETY: the pairs have this row's length.
        unsafe { Elements::<(T, T)>::load(&self.0, chunk) }
    }

    #[inline(always)]
    fn lane(&self, loaded: &Self::Loaded, lane: usize) -> T {
        let (a, b) = self.0.lane(loaded, lane);
        O::apply(a, b)
    }

    #[inline(always)]
    unsafe fn one(&self, index: usize) -> T {
        // SAFETY: the pairs have this row's length.
        let (a, b) = unsafe { self.0.one(index) };
        O::apply(a, b)
    }
}
