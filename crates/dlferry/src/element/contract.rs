//! What makes a Rust type an element, and the types that qualify.

#![allow(unsafe_code)]

#[cfg(feature = "half")]
use half::{bf16, f16};
use num_complex::Complex;

use super::Bool;
use super::float8::*;
use crate::dtype::DType;

/// A Rust type that is laid out exactly as one element of a dtype.
///
/// It is implemented for the primitive integers and floats, `f16` and `bf16` (with the `half`
/// feature), [`Complex`], the 8-bit floats, [`Bool`], and arrays of those as vector types.
/// Rust's `bool` is no element, because other libraries store bytes other than 0 and 1.
///
/// # Safety
/// The type must have no padding and no interior mutability, and every bit pattern must be
/// a valid value. Its size must be `DTYPE.itemsize()` and its alignment at most 64; code
/// that uses a type for which these two do not hold fails to compile.
///
/// ```
/// use dlferry::{DType, Element, Tensor};
///
/// #[derive(Clone, Copy)]
/// #[repr(transparent)]
/// struct Metres(f32);
///
/// // SAFETY: a transparent wrapper of `f32` that adds no invariant.
/// unsafe impl Element for Metres {
///     const DTYPE: DType = DType::FLOAT32;
/// }
/// assert_eq!(Tensor::full([2], Metres(1.5))?.to_vec::<f32>()?, [1.5, 1.5]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the element type of a tensor",
    note = "for `bool`, use `dlferry::Bool`: other libraries store bytes other than 0 and 1",
    note = "for `usize` or `isize`, such as indices, use `u64` or `i64`: a dtype has a fixed width"
)]
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

impl DType {
    /// The dtype of the Rust type `T`.
    pub const fn of<T: Element>() -> Self {
        T::DTYPE
    }
}

/// The dtype of `T`. Everything that casts memory to `T` gets it here, so that an
/// implementation that misstates its size does not compile.
pub(crate) const fn checked_dtype<T: Element>() -> DType {
    const {
        assert!(size_of::<T>() == T::DTYPE.itemsize(), "an Element's size must match its dtype");
        assert!(align_of::<T>() <= 64, "an Element's alignment must be at most 64");
        T::DTYPE
    }
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident;)*) => {$(
        // SAFETY: each type is a plain number, a transparent wrapper of one, or a `repr(C)` pair of
        // them. None has padding or an invalid bit pattern.
        unsafe impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    Bool: BOOL;
    i8: INT8;
    i16: INT16;
    i32: INT32;
    i64: INT64;
    i128: INT128;
    u8: UINT8;
    u16: UINT16;
    u32: UINT32;
    u64: UINT64;
    u128: UINT128;
    f32: FLOAT32;
    f64: FLOAT64;
    Complex<f32>: COMPLEX64;
    Complex<f64>: COMPLEX128;
    F8E3M4: FLOAT8_E3M4;
    F8E4M3: FLOAT8_E4M3;
    F8E4M3B11Fnuz: FLOAT8_E4M3B11FNUZ;
    F8E4M3Fn: FLOAT8_E4M3FN;
    F8E4M3Fnuz: FLOAT8_E4M3FNUZ;
    F8E5M2: FLOAT8_E5M2;
    F8E5M2Fnuz: FLOAT8_E5M2FNUZ;
    F8E8M0Fnu: FLOAT8_E8M0FNU;
}

#[cfg(feature = "half")]
elements! {
    f16: FLOAT16;
    bf16: BFLOAT16;
    Complex<f16>: COMPLEX32;
    Complex<bf16>: BCOMPLEX32;
}

// SAFETY: an array adds no padding and no invalid pattern to its elements.
unsafe impl<T: Element, const LANES: usize> Element for [T; LANES] {
    const DTYPE: DType = T::DTYPE.times(LANES);
}
