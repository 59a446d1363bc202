//! Walks several operands together, and hands them to a kernel in [`Block`]s.
//!
//! Loops and operators both run on a walk. An operator's tensor has a *core*: its last axes, which
//! one call of the function gets. A loop's operand has a core of rank 0, which is one element. The
//! other axes are broadcast together, and then sorted and joined as for a copy.
//!
//! The kernel sees each core row-major, aligned and in the dtype that it asks for. An operand that
//! is not stored so, or that the kernel could not stream through, is *staged*: it is copied into a
//! buffer a tile at a time, and back again if it is written.
//!
//! | Part | Job |
//! |---|---|
//! | `plan` | list the axes, and choose the operands to stage and the lengths of a tile |
//! | `tiles` | number the tiles, and plan the copies for each shape of tile |
//! | `sums` | add up what is written to an operand that is broadcast |
//! | `run` | touch memory, on one thread or several |
//! | `block` | the loops over a block, which alone are generic over the kernel |
//! | `totals` | the partial results of a loop's reduction |

mod block;
mod plan;
mod run;
mod sums;
mod tiles;
pub(crate) mod totals;

pub(crate) use super::axes::Share;
pub(crate) use block::{Block, Position};

use super::axes::Axis;
use super::cast::SmallFloat;
use super::{Level, MINIATURE, Side};
use crate::dtype::DType;
use crate::element::Element;

/// The most operands of a loop. Axes with few strides make small loops cheap to plan.
pub(crate) const LOOP_OPERANDS: usize = 7;
/// The most tensors of an operator's function. A derivative has several for each of the operator's.
pub(crate) const MAX_OPERANDS: usize = 32;

/// A share that handles fewer values is not worth waking a thread for.
const SHARE_WORK: usize = if MINIATURE { 64 } else { 64 << 10 };

/// What a kernel does with an operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Read,
    /// Reads and writes it.
    Update,
    /// Sets every element before it reads any, so the memory may be uninitialised.
    Write,
    /// Sets every element, where an operand that is read is the very same elements.
    Overwrite,
    /// Sets cores that are added up over the axes along which the operand is broadcast.
    Sum,
    /// Sets cores that nobody wants. The operand has a shape and no memory.
    Discard,
}

/// One operand of a walk. Its elements take whole bytes.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(crate) side: Side<'a>,
    pub(crate) role: Role,
    /// The dtype that the kernel sees.
    pub(crate) seen: DType,
    /// How many of the last axes are the core.
    pub(crate) core_rank: usize,
    /// Whether the kernel can add its cores to totals itself. If the operand is summed, the kernel then
    /// sees the `f64` totals, and if it is discarded, the kernel does not touch it.
    pub(crate) can_add: bool,
    /// The side's dtype if a loop sees it as `f32`. A short loop has no time to look it up.
    pub(crate) widened: Option<&'static SmallFloat>,
}

/// The order in which a kernel is given the elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    RowMajor,
    /// Whichever is fastest.
    Any,
    /// Whichever is fastest for an operator. If each core is one element, no row has gaps.
    Runs,
}

/// One call of a kernel's function for each index of `shape`.
pub(crate) struct Walk<'a> {
    pub shape: &'a [usize],
    pub operands: &'a [Operand<'a>],
    pub order: Order,
    pub level: Level,
}

/// Whether an operator that handles that many values is shared between threads.
#[inline]
pub(crate) fn is_large(work: usize) -> bool {
    work >= 2 * SHARE_WORK
}

impl<'a> Walk<'a> {
    /// A walk at the vector level that copies use.
    #[inline]
    pub fn new(shape: &'a [usize], operands: &'a [Operand<'a>], order: Order) -> Self {
        Self { shape, operands, order, level: Level::current_or_portable() }
    }

    /// How many shares a loop is worth, up to `most`. An index counts as a read and a write.
    pub fn shares(&self, most: usize) -> usize {
        (self.shape.iter().product::<usize>() / (SHARE_WORK / 2)).clamp(1, most)
    }
}

impl<'a> Operand<'a> {
    /// An operand of a loop, which the kernel sees in its own dtype.
    #[inline]
    pub(crate) fn new(side: Side<'a>, role: Role) -> Self {
        Self { side, role, seen: side.dtype, core_rank: 0, can_add: false, widened: None }
    }

    /// Shows a loop this operand, which holds `T`, as `f32` if `T` is a narrower float.
    #[inline]
    pub(crate) fn widened<T: Element>(self) -> Self {
        assert!(self.side.dtype == T::DTYPE);
        let widened = SmallFloat::of_element::<T>();
        Self { seen: widened.map_or(T::DTYPE, |_| DType::FLOAT32), widened, ..self }
    }

    /// The shape of the core.
    #[inline]
    pub(crate) fn core(&self) -> &'a [usize] {
        &self.side.shape[self.side.shape.len() - self.core_rank..]
    }

    /// The bytes of a row-major core of `dtype`.
    fn core_bytes(&self, dtype: DType) -> usize {
        self.core().iter().product::<usize>().saturating_mul(dtype.itemsize())
    }

    /// The axes of a copy from the core to a row-major core of `dtype`, without those of length 1.
    fn core_axes(&self, dtype: DType) -> impl Iterator<Item = Axis> {
        let size = self.side.dtype.itemsize() as isize;
        let mut step = dtype.itemsize();
        let axes = self.core().iter().rev().zip(self.side.strides.iter().rev());
        axes.filter(|(len, _)| **len > 1).map(move |(&len, stride)| {
            let axis = Axis::new(len, stride.wrapping_mul(size), step as isize);
            step = step.saturating_mul(len);
            axis
        })
    }

    /// Only operators sum, so a build without them has none of that code.
    #[inline(always)]
    fn is_summed(&self) -> bool {
        cfg!(feature = "op") && self.role == Role::Sum
    }

    /// Whether calls that follow each other can be given the very same core.
    #[inline]
    fn can_repeat(&self) -> bool {
        cfg!(feature = "op") && self.can_add && matches!(self.role, Role::Sum | Role::Discard)
    }

    #[inline]
    fn is_loaded(&self) -> bool {
        matches!(self.role, Role::Read | Role::Update)
    }

    #[inline]
    pub(crate) fn is_written(&self) -> bool {
        !matches!(self.role, Role::Read | Role::Discard)
    }
}
