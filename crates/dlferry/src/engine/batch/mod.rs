//! Walks the leading axes of an operator's tensors, and hands their *cores* to its kernel.
//!
//! The axes are sorted and joined as for a copy, and cut into tiles. The kernel sees every core
//! row-major, aligned and in the dtype that it asks for. A member that is not stored so goes through
//! a buffer, a tile at a time. Nothing here is generic over the kernel.
//!
//! | Part | Job |
//! |---|---|
//! | `pass` | choose the tiles, and what each member needs |
//! | `tile` | plan the copies for tiles of one shape |
//! | `run` | touch memory, on one thread or several |
//! | `sums` | add up what is written to a member that is broadcast |

mod pass;
mod run;
mod sums;
mod tile;

use super::sweep::joint::JointAxis;
use super::{Level, MINIATURE, Side};
use crate::dtype::DType;
use crate::error::Result;

/// The most tensors of one batch.
pub(crate) const MAX_MEMBERS: usize = 16;

/// A share of less work is not worth waking a thread for.
const SHARE_WORK: usize = if MINIATURE { 64 } else { 64 << 10 };

type BatchAxis = JointAxis<MAX_MEMBERS>;

/// What a kernel does with a member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    Read,
    /// Sets every element of each core. A member that is broadcast gets the sum, and must be a float.
    Write,
    /// The same, where a member that is read is the very same elements.
    Overwrite,
    /// Writes cores that nobody wants. The member has a shape and no memory.
    Discard,
}

/// One tensor of a batch. Its elements take whole bytes, and need no alignment.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub name: &'a str,
    pub side: Side<'a>,
    pub is_contiguous: bool,
    /// How many of the last axes are the core.
    pub core_rank: usize,
    pub duty: Duty,
    /// The dtype that the kernel sees.
    pub seen: DType,
    /// Whether the kernel sees `usize`, so that values which the other side lacks are errors.
    pub holds_indices: bool,
}

/// One call of a kernel for each index of `leading`.
pub(crate) struct Batch<'a> {
    pub leading: &'a [usize],
    pub members: &'a [Member<'a>],
    /// Whether each core is one element. The kernel then gets runs without gaps, to use vectors on.
    pub is_elementwise: bool,
    /// About how many elements all the calls handle together.
    pub work: usize,
    pub level: Level,
}

/// Cores for `len` calls: where each member's first is, and the bytes from one to the next.
pub(crate) struct Calls {
    pub len: usize,
    pub starts: [*mut u8; MAX_MEMBERS],
    pub steps: [isize; MAX_MEMBERS],
}

pub(crate) type Kernel<'a> = &'a (dyn Fn(&Calls) -> Result<()> + Sync);

/// Whether that much work is shared between threads.
#[inline]
pub(crate) fn is_large(work: usize) -> bool {
    work >= 2 * SHARE_WORK
}

impl Member<'_> {
    #[inline]
    fn leading(&self) -> &[usize] {
        &self.side.shape[..self.side.shape.len() - self.core_rank]
    }

    #[inline]
    pub fn core(&self) -> &[usize] {
        &self.side.shape[self.side.shape.len() - self.core_rank..]
    }

    /// The length and the stride in bytes of each axis of the core, the last first.
    fn core_axes(&self) -> impl Iterator<Item = (usize, isize)> {
        let size = self.side.dtype.itemsize() as isize;
        let strides = self.side.strides.iter().rev().map(move |stride| stride * size);
        self.core().iter().rev().copied().zip(strides)
    }

    #[inline]
    fn core_len(&self) -> usize {
        self.core().iter().product()
    }

    #[inline]
    fn is_written(&self) -> bool {
        matches!(self.duty, Duty::Write | Duty::Overwrite)
    }

    /// Whether the kernel could use the elements where they are, if their layout allowed.
    #[inline]
    fn is_usable(&self) -> bool {
        matches!(self.duty, Duty::Read | Duty::Write)
            && self.seen == self.side.dtype
            && !self.holds_indices
            && self.side.data.addr() & (self.seen.itemsize().next_power_of_two() - 1) == 0
    }

    fn has_row_major_core(&self) -> bool {
        let mut expected = self.side.dtype.itemsize() as isize;
        self.core_axes().all(|(len, stride)| {
            let fits = len == 1 || stride == expected;
            expected *= len as isize;
            fits
        })
    }
}
