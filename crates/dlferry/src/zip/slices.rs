//! Vector levels and wide floats, for loops over slices that users write themselves.

use crate::Widen;
use crate::engine::{Level, narrow_run, widen_run};
use crate::error::{Result, bail, error};

/// Runs a closure that is compiled for each vector level, at the best that the processor has.
///
/// A wheel is built for the oldest processors of its kind, so on x86-64 a plain loop gets SSE2 at
/// most. In here it gets AVX2 or AVX-512. The values are the same at every level.
///
/// Only inlined code gains, so mark long functions that the closure calls `#[inline(always)]`.
///
/// ```
/// fn differences(x: &[f32], out: &mut [f32]) {
///     dlferry::vectorize!(|| {
///         for (out, pair) in out.iter_mut().zip(x.windows(2)) {
///             *out = pair[1] - pair[0];
///         }
///     });
/// }
/// let mut out = [0.0; 2];
/// differences(&[1.0, 4.0, 9.0], &mut out);
/// assert_eq!(out, [3.0, 5.0]);
/// ```
#[macro_export]
macro_rules! vectorize {
    (|| $body:expr) => {
        $crate::__private::vectorize(
            #[inline(always)]
            || $body,
        )
    };
    (move || $body:expr) => {
        $crate::__private::vectorize(
            #[inline(always)]
            move || $body,
        )
    };
}

/// What [`vectorize!`] calls, once it has marked the closure for inlining.
#[inline(always)]
pub fn vectorize<T>(work: impl FnOnce() -> T) -> T {
    Level::current_or_portable().call(work)
}

/// `values` in their [wide](Widen) type: the same slice if they have it, and otherwise converted
/// into `buffer`. Keep the buffer from one call to the next, so that it is allocated once.
///
/// ```
/// use dlferry::{F8E5M2, narrow_slice, widen_slice};
///
/// let mut bytes = [F8E5M2::default(); 2];
/// let mut buffer = Vec::new();
/// narrow_slice(&[1.0, 2.6], &mut bytes)?;
/// assert_eq!(widen_slice(&bytes, &mut buffer)?, [1.0, 2.5]);
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// # Errors
/// If memory runs out, or `DLFERRY_SIMD` is invalid.
pub fn widen_slice<'a, T: Widen>(
    values: &'a [T],
    buffer: &'a mut Vec<T::Wide>,
) -> Result<&'a [T::Wide]> {
    if let Some(wide) = T::already_wide(values) {
        return Ok(wide);
    }
    let len = values.len();
    let failed = |_| error!(OutOfMemory, "cannot allocate room to widen {len} values");
    buffer.try_reserve(len.saturating_sub(buffer.len())).map_err(failed)?;
    if let Some(first) = values.first().filter(|_| buffer.len() < len) {
        buffer.resize(len, first.widen());
    }
    widen_run(values, &mut buffer[..len], Level::current()?);
    Ok(&buffer[..len])
}

/// Rounds `wide` values into `out`, as [`Tensor::cast`](crate::Tensor::cast) does.
///
/// # Errors
/// If the lengths differ, or `DLFERRY_SIMD` is invalid. Nothing has been written then.
pub fn narrow_slice<T: Widen>(wide: &[T::Wide], out: &mut [T]) -> Result<()> {
    if wide.len() != out.len() {
        bail!(Shape, "expected slices of one length, got {} and {}", wide.len(), out.len());
    }
    narrow_run(wide, out, Level::current()?);
    Ok(())
}
