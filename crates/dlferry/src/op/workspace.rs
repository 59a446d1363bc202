//! The memory that one thread's calls use besides their tensors. It lasts until the operator returns.

use std::any::Any;
use std::mem::MaybeUninit;

use crate::error::{Result, error};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code)] MaybeUninit<[u8; 64]>);

#[derive(Default)]
pub(super) struct Workspace {
    /// Only their spare capacity is used.
    buffers: Vec<Vec<Line>>,
    taken: usize,
    /// The memory of the last tape.
    pub tape: Option<Box<dyn Any + Send>>,
}

impl Workspace {
    /// Takes back all the room that has been given out.
    #[inline]
    pub fn reset(&mut self) {
        self.taken = 0;
    }

    /// Uninitialised room for `count` items of `size` bytes, which is aligned for any element and lasts
    /// until the next reset.
    pub fn room(&mut self, count: usize, size: usize) -> Result<*mut u8> {
        if self.taken == self.buffers.len() {
            self.buffers.push(Vec::new());
        }
        let buffer = &mut self.buffers[self.taken];
        self.taken += 1;
        let refusal = |_| error!(OutOfMemory, "cannot allocate scratch of {count} x {size} bytes");
        let lines = count.saturating_mul(size).div_ceil(size_of::<Line>());
        buffer.try_reserve_exact(lines).map_err(refusal)?;
        Ok(buffer.as_mut_ptr().cast())
    }
}
