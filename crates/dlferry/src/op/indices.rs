//! Checks the values of tensors that hold indices.

#![allow(unsafe_code)]

use super::block::Cores;
use super::forms::Form;
use crate::DType;
use crate::engine::Level;
use crate::error::{Result, bail};

/// Fails if an index in the first `calls` cores is negative and must not be, or is too large for the
/// tensor that is to hold it.
///
/// # Safety
/// There must be that many aligned cores, whose values have been set.
#[inline(never)]
pub(super) unsafe fn check(
    name: &str,
    form: &Form,
    cores: &Cores<'_>,
    calls: usize,
    level: Level,
) -> Result<()> {
    let Cores { start, step, held, .. } = *cores;
    let bits = if form.is_written { held.bits() } else { 64 };
    let is_signed = !form.is_unsigned_index;
    if is_signed && bits == 64 || cores.dtype != DType::INT64 {
        return Ok(());
    }
    let len = cores.shape.iter().product::<usize>();
    let (runs, len) = match step {
        0 => (1, len),
        _ if step as usize == len * size_of::<u64>() => (1, len * calls),
        _ => (calls, len),
    };
    // SAFETY: each run is one core, or cores that follow each other with no gaps.
    let run = |at: usize| unsafe {
        std::slice::from_raw_parts(start.offset(step * at as isize).cast::<u64>(), len)
    };
    // Flipping a negative index gives one that fits just when the negative one does.
    let flipped =
        move |&index: &u64| if is_signed { index ^ (index as i64 >> 63) as u64 } else { index };
    let all = level.call(
        #[inline(always)]
        || {
            let mut all = 0;
            for at in 0..runs {
                for index in run(at) {
                    all |= flipped(index);
                }
            }
            all
        },
    );
    if all >> (bits - 1) == 0 {
        return Ok(());
    }
    let index = (0..runs).flat_map(run).copied().max_by_key(flipped).unwrap_or(0);
    if !form.is_written {
        bail!(Index, "argument '{name}': expected indices from 0 up, got {}", index as i64);
    }
    let index = if is_signed { i128::from(index as i64) } else { index.into() };
    bail!(
        Index,
        "result '{name}': the index {index} does not fit in {held}; use int64, which in JAX needs \
         jax_enable_x64"
    )
}
