//! `Number`, which the floats implement, and so do floats that carry derivatives.

mod items;
mod primitive;

use core::fmt::{Debug, Display};
use core::iter::{Product, Sum};
use core::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Rem, Sub, SubAssign};

pub use primitive::{Computed, Primitive};

use crate::row::Reducible;

/// The operators of a number.
pub trait Arithmetic:
    Copy
    + Default
    + Debug
    + Display
    + PartialOrd
    + Send
    + Sync
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Rem<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
    + Sum
    + Product
{
}

/// A float, or a float that carries its derivatives along. A function that is generic over this trait
/// can be differentiated.
///
/// It has the arithmetic operators, comparisons, constants and the usual maths. Write a literal as
/// `T::of(0.5)`.
///
/// ```
/// # use dlferry_kernel::Number;
/// fn softplus<T: Number>(x: T) -> T {
///     x.max(T::ZERO) + (-x.abs()).exp().ln_1p()
/// }
/// assert_eq!(softplus(100.0_f32), 100.0);
/// assert_eq!(softplus(0.0_f64), std::f64::consts::LN_2);
/// ```
///
/// Nothing drops a derivative silently. To stop one, call [`constant`](Self::constant). To leave the
/// type, call [`constant_f64`](Self::constant_f64), [`to_index`](Self::to_index) or
/// [`to_i32`](Self::to_i32).
///
/// Every `Float` is a `Number`, and has these functions too. On a plain `f32` or `f64`, `x.exp()` is
/// still the standard library's, so write `Number::exp(x)` there.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Number`",
    note = "a `Number` is `f16`, `bf16`, `f32`, `f64`, or the `T` of a function over `T: Number`"
)]
pub trait Number: Arithmetic + Reducible {
    /// The type to compute in: `f32` for a float of 16 bits, and otherwise this type. An operator's
    /// tensor of `T::Wide` is float32 where its tensors of `T` have 16 bits.
    type Wide: Number<Wide = Self::Wide>;

    /// The exact value in the wide type, with its derivatives.
    #[must_use]
    fn widen(self) -> Self::Wide;

    /// The nearest value to a wide one, with its derivatives.
    #[must_use]
    fn narrow(wide: Self::Wide) -> Self;

    /// It exists so that the compiler can say what to call instead.
    #[doc(hidden)]
    fn to_f64(self) -> f64
    where
        Self: HasNoDerivative,
    {
        self.constant_f64()
    }

    crate::with_number_items!(crate::declare_number_items);
}

/// A number that can be converted without dropping anything.
#[diagnostic::on_unimplemented(
    message = "`to_f64` would silently drop the derivative of this `{Self}`",
    note = "compute with the methods of `Number`, and bring a literal in with `T::of`",
    note = "to drop the derivative on purpose, call `constant_f64()`, `to_index()` or `to_i32()`"
)]
pub trait HasNoDerivative {}

impl HasNoDerivative for f32 {}
impl HasNoDerivative for f64 {}
