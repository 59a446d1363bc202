//! Walks several operands together, and hands them to a loop's kernel in [`Block`]s.
//!
//! The axes are sorted and joined as for a copy. An operand that the kernel could not stream
//! through, or must see in another dtype, is *staged*: copied into a buffer a piece at a time, and
//! back again if it is written. Only `run` touches memory, and only the loops over a block are
//! generic over the kernel, so a program compiles the rest once.

mod block;
pub(super) mod joint;
mod route;
mod run;

pub(crate) use block::{Block, Position};
pub(crate) use joint::MAX_TRACKS;

use super::small_float::SmallFloat;
use super::{Level, MINIATURE, Side};
use crate::dtype::DType;
use crate::element::Widen;

/// A share of fewer elements is not worth waking a thread for.
const SHARE_ELEMENTS: usize = if MINIATURE { 64 } else { 32 << 10 };

/// What a kernel does with an operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Read,
    /// Reads and writes it.
    Update,
    /// Writes every element and reads none, so the memory may be uninitialised.
    Create,
}

/// One operand. Its elements take whole bytes, and one that is only read may be broadcast.
#[derive(Clone, Copy)]
pub struct Track<'a> {
    pub(crate) side: Side<'a>,
    /// The side's dtype, if the kernel is to see it as `f32`.
    widened: Option<&'static SmallFloat>,
    role: Role,
}

/// The order in which a kernel is given the elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    RowMajor,
    /// Whichever is fastest.
    Any,
}

/// A walk over every index of `shape`.
pub(crate) struct Sweep<'a> {
    pub shape: &'a [usize],
    pub tracks: &'a [Track<'a>],
    pub order: Order,
    pub level: Level,
}

/// Part `index` of a sweep that is cut into `count` parts.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

impl<'a> Sweep<'a> {
    /// A sweep at the level that copies use.
    #[inline]
    pub fn new(shape: &'a [usize], tracks: &'a [Track<'a>], order: Order) -> Self {
        Self { shape, tracks, order, level: Level::current_or_portable() }
    }

    /// How many shares the work is worth, up to `most`.
    pub fn shares(&self, most: usize) -> usize {
        (self.shape.iter().product::<usize>() / SHARE_ELEMENTS).clamp(1, most)
    }
}

impl<'a> Track<'a> {
    /// An operand that the kernel sees in its own dtype.
    #[inline]
    pub(crate) fn new(side: Side<'a>, role: Role) -> Self {
        Self { side, widened: None, role }
    }

    /// The same operand, which holds `T`, seen in that type's wide one.
    #[inline]
    pub(crate) fn widened<T: Widen>(self) -> Self {
        assert!(self.side.dtype == T::DTYPE);
        Self { widened: SmallFloat::of_element::<T>(), ..self }
    }

    #[inline]
    fn is_cast(&self) -> bool {
        self.widened.is_some()
    }

    /// The dtype that the kernel sees.
    #[inline]
    fn seen(&self) -> DType {
        if self.is_cast() { DType::FLOAT32 } else { self.side.dtype }
    }
}
