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
/// | `Float` | `f16`, `bf16`, `f32` and `f64`: those that implement [`Float`](crate::Float) |
/// | `real` | `Bool`, the integers, `Float` and the 8-bit floats: those that implement [`Real`](crate::Real) |
///
/// `Float` and `real` need the `half` feature, which `pyo3` turns on.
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
///
/// # Several tensors
///
/// Given a list of tensors by name, it takes the first one's dtype and borrows each as that type,
/// those marked `mut` for writing. In the expression, each name stands for its guard. An error
/// names the tensor that caused it.
///
/// ```
/// use dlferry::{Tensor, Zip, dispatch};
///
/// fn add_into(out: &Tensor, x: &Tensor) -> dlferry::Result<()> {
///     dispatch!([mut out, x], T in [f32, f64] => Zip::new((&mut out, &x))?.for_each(|o, x| *o += x))
/// }
/// let error = add_into(&Tensor::full([3], 1_f32)?, &Tensor::full([3], 1_f64)?).unwrap_err();
/// assert!(error.to_string().starts_with("argument 'x': expected a float32 tensor"));
/// # Ok::<(), dlferry::Error>(())
/// ```
#[macro_export]
macro_rules! dispatch {
    ([mut $first:ident $($others:tt)*], $name:ident in $types:tt => $body:expr $(,)?) => {
        $crate::__dispatch!(
            $types $first.dtype(), [$first], $name,
            $crate::__borrow_each!($name, [mut $first $($others)*], $body)
        )
    };
    ([$first:ident $($others:tt)*], $name:ident in $types:tt => $body:expr $(,)?) => {
        $crate::__dispatch!(
            $types $first.dtype(), [$first], $name,
            $crate::__borrow_each!($name, [$first $($others)*], $body)
        )
    };
    ($tensor:ident.dtype(), $name:ident in $types:tt => $body:expr $(,)?) => {
        $crate::__dispatch!(
            $types $tensor.dtype(), [$tensor], $name, ::core::result::Result::Ok($body)
        )
    };
    ($dtype:expr, $name:ident in $types:tt => $body:expr $(,)?) => {
        $crate::__dispatch!($types $dtype, [], $name, ::core::result::Result::Ok($body))
    };
}

/// Evaluates `$result` for the type of a dtype. The error names the tensor, if there is one.
#[doc(hidden)]
#[macro_export]
macro_rules! __dispatch {
    ([$($element:ty),+ $(,)?] $dtype:expr, [$($tensor:ident)?], $name:ident, $result:expr) => {
        match $dtype {
            $(dtype if dtype == $crate::DType::of::<$element>() => {
                #[allow(dead_code)]
                type $name = $element;
                $result
            })+
            dtype => {
                let expected = [$($crate::DType::of::<$element>()),+];
                let error = $crate::__private::undispatched(dtype, &expected);
                $(let error = $crate::__private::about_argument(::core::stringify!($tensor), error);)?
                ::core::result::Result::Err(error)
            }
        }
    };
    (integer $($rest:tt)+) => {
        $crate::__dispatch!([i8, i16, i32, i64, i128, u8, u16, u32, u64, u128] $($rest)+)
    };
    (Float $($rest:tt)+) => {
        $crate::__dispatch!([f32, f64, $crate::f16, $crate::bf16] $($rest)+)
    };
    (real $($rest:tt)+) => {
        $crate::__dispatch!(
            [
                $crate::Bool, i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f32, f64,
                $crate::f16, $crate::bf16, $crate::F8E3M4, $crate::F8E4M3, $crate::F8E4M3B11Fnuz,
                $crate::F8E4M3Fn, $crate::F8E4M3Fnuz, $crate::F8E5M2, $crate::F8E5M2Fnuz,
                $crate::F8E8M0Fnu
            ]
            $($rest)+
        )
    };
}

/// Evaluates an expression with each tensor of a list replaced by its guard.
#[doc(hidden)]
#[macro_export]
macro_rules! __borrow_each {
    ($name:ident, [], $body:expr) => {
        ::core::result::Result::Ok($body)
    };
    ($name:ident, [mut $tensor:ident $(, $($others:tt)*)?], $body:expr) => {
        $crate::__borrow_each!($name, write [mut] $tensor [$($($others)*)?], $body)
    };
    ($name:ident, [$tensor:ident $(, $($others:tt)*)?], $body:expr) => {
        $crate::__borrow_each!($name, read [] $tensor [$($($others)*)?], $body)
    };
    ($name:ident, $borrow:ident [$($mut:tt)?] $tensor:ident $others:tt, $body:expr) => {
        match $tensor.$borrow::<$name>() {
            ::core::result::Result::Ok($($mut)? $tensor) => {
                $crate::__borrow_each!($name, $others, $body)
            }
            ::core::result::Result::Err(error) => ::core::result::Result::Err(
                $crate::__private::about_argument(::core::stringify!($tensor), error),
            ),
        }
    };
}

/// The error of a `dispatch!` that matched nothing.
#[cold]
pub fn undispatched(got: DType, expected: &[DType]) -> Error {
    let names: Vec<String> = expected.iter().map(DType::to_string).collect();
    error!(DType, "expected one of the dtypes {}, got {got}", names.join(", "))
}

/// Adds the name of the argument that caused an error to its message.
#[cold]
pub fn about_argument(name: &str, error: Error) -> Error {
    Error::new(error.kind(), format_args!("argument '{name}': {error}"))
}
