//! From a dtype known at run time to code written for its element type.

use crate::DType;
use crate::error::{Error, error};

/// Evaluates an expression with a type name bound to the element type of a dtype.
///
/// `dispatch!(dtype, T in TYPES => expression)` gives `Ok(expression)`, or an error that
/// lists the dtypes it takes. `TYPES` is a list such as `[f32, f64]`, or a group:
///
/// | Group | Types |
/// |---|---|
/// | `integer` | `i8` to `i128`, `u8` to `u128` |
/// | `float` | `f16`, `bf16`, `f32`, `f64` and the eight 8-bit floats |
/// | `real` | `Bool`, `integer` and `float`: those that implement [`Real`](crate::Real) |
/// | `complex` | `Complex` of `f16`, `bf16`, `f32` and `f64` |
/// | `all` | `real` and `complex` |
///
/// All groups but `integer` need the `half` feature, which `pyo3` turns on.
///
/// ```
/// use dlferry::{Real, Tensor, dispatch};
///
/// fn sum(x: &Tensor) -> dlferry::Result<f64> {
///     dispatch!(x.dtype(), T in integer => x.read::<T>()?.iter().map(|v| v.to_f64()).sum())
/// }
/// assert_eq!(sum(&Tensor::full([3], 2_u16)?)?, 6.0);
/// assert!(sum(&Tensor::full([3], 2_f32)?).is_err());
/// # Ok::<(), dlferry::Error>(())
/// ```
#[macro_export]
macro_rules! dispatch {
    ($dtype:expr, $name:ident in [$($element:ty),+ $(,)?] => $body:expr $(,)?) => {
        match $dtype {
            $(dtype if $crate::DType::is::<$element>(dtype) => {
                #[allow(dead_code)]
                type $name = $element;
                ::core::result::Result::Ok($body)
            })+
            dtype => ::core::result::Result::Err($crate::__private::undispatched(
                dtype,
                &[$($crate::DType::of::<$element>()),+],
            )),
        }
    };
    ($dtype:expr, $name:ident in $group:ident => $body:expr $(,)?) => {
        $crate::__dispatch_groups!([$group] [] $dtype, $name, $body)
    };
}

/// Replaces the first group with its types until none is left.
#[doc(hidden)]
#[macro_export]
macro_rules! __dispatch_groups {
    ([] [$($types:ty,)+] $dtype:expr, $name:ident, $body:expr) => {
        $crate::dispatch!($dtype, $name in [$($types),+] => $body)
    };
    ([all] [] $($rest:tt)+) => {
        $crate::__dispatch_groups!([integer float complex] [$crate::Bool,] $($rest)+)
    };
    ([real] [] $($rest:tt)+) => {
        $crate::__dispatch_groups!([integer float] [$crate::Bool,] $($rest)+)
    };
    ([integer $($groups:ident)*] [$($types:ty,)*] $($rest:tt)+) => {
        $crate::__dispatch_groups!(
            [$($groups)*] [$($types,)* i8, i16, i32, i64, i128, u8, u16, u32, u64, u128,] $($rest)+
        )
    };
    ([float $($groups:ident)*] [$($types:ty,)*] $($rest:tt)+) => {
        $crate::__dispatch_groups!(
            [$($groups)*]
            [
                $($types,)* f32, f64, $crate::f16, $crate::bf16, $crate::F8E3M4, $crate::F8E4M3,
                $crate::F8E4M3B11Fnuz, $crate::F8E4M3Fn, $crate::F8E4M3Fnuz, $crate::F8E5M2,
                $crate::F8E5M2Fnuz, $crate::F8E8M0Fnu,
            ]
            $($rest)+
        )
    };
    ([complex] [$($types:ty,)*] $($rest:tt)+) => {
        $crate::__dispatch_groups!(
            []
            [
                $($types,)* $crate::Complex<f32>, $crate::Complex<f64>,
                $crate::Complex<$crate::f16>, $crate::Complex<$crate::bf16>,
            ]
            $($rest)+
        )
    };
}

/// The error of a `dispatch!` that matched nothing.
#[cold]
pub fn undispatched(got: DType, expected: &[DType]) -> Error {
    let names: Vec<String> = expected.iter().map(DType::to_string).collect();
    error!(DType, "expected one of the dtypes {}, got {got}", names.join(", "))
}
