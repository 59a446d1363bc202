//! Arithmetic for code that is generic over the floats.

use dlferry_kernel::Number;
use dlferry_kernel::number::Primitive;
#[cfg(feature = "half")]
use half::{bf16, f16};

use super::{Real, Widen};

/// `f16`, `bf16`, `f32` or `f64`, so that one function serves all four.
///
/// It has the constants and the maths of [`Number`], and it can also be an element of a tensor and be
/// converted to `f64`. Bound an operator's function by `Number` instead, so that it can be
/// differentiated.
///
/// Arithmetic on a 16-bit float rounds at every step, and is slow. Compute in
/// [`T::Wide`](Widen::Wide) instead, which is a `Float` too.
///
/// ```
/// use dlferry::{Float, Tensor, View, Zip};
///
/// fn axpy<T: Float>(a: f64, x: View<'_, T>, y: View<'_, T>) -> dlferry::Result<Tensor> {
///     let a = T::Wide::from_f64(a);
///     Zip::new((x, y))?.widened().map_narrowed::<T>(|x, y| a * x + y)
/// }
/// let x = Tensor::from_vec([2], vec![1.0_f32, 2.0])?.read::<f32>()?;
/// assert_eq!(axpy(2.0, x.view(), x.view())?.to_vec::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not one of `f16`, `bf16`, `f32` and `f64`",
    note = "in `dispatch!`, the group of those four is `Float`; `real` has other types too"
)]
pub trait Float:
    Real + Widen<Wide = <Self as Float>::WideFloat> + Primitive<Computed = <Self as Float>::WideFloat>
{
    /// Says that the wide type is a `Float` too, which a bound on `Wide` itself cannot.
    #[doc(hidden)]
    type WideFloat: Float<WideFloat = Self::WideFloat>;

    dlferry_kernel::with_number_items!(dlferry_kernel::declare_number_items, Number);
}

macro_rules! floats {
    ($($rust:ty: $wide:ty),*) => {$(
        impl Float for $rust {
            type WideFloat = $wide;
        }
    )*};
}

floats!(f32: f32, f64: f64);
#[cfg(feature = "half")]
floats!(f16: f32, bf16: f32);
