//! The types that a `#[pyfunction]` takes.

use std::convert::Infallible;
use std::ops::Deref;

#[cfg(feature = "experimental-inspect")]
use pyo3::inspect::PyStaticExpr;
use pyo3::prelude::*;

use super::direct::{Source, borrow, borrow_converted, share};
#[cfg(feature = "experimental-inspect")]
use super::typing::hints;
use crate::view::{Claimed, read_methods, write_methods};
use crate::{AnyRank, Element, Fixed, Rank, Tensor, View, ViewMut};

/// An argument to read: a host tensor of `T`, from any framework, borrowed without a copy. (A PIL
/// image has only a copy to give.)
///
/// Another dtype, rank or device raises `TypeError`. Memory that cannot be shared, or that
/// Rust is writing, raises `BufferError`. To work with the interpreter released, pass its
/// [`view`](Self::view) into [`Python::detach`].
///
/// ```no_run
/// use dlferry::prelude::*;
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn sum(py: Python<'_>, x: TensorRef<'_, f32>) -> f32 {
///     let x = x.view();
///     py.detach(|| x.iter().sum())
/// }
/// ```
pub struct TensorRef<'py, T, R: Rank = AnyRank> {
    claimed: Claimed<T, R, Source<'py>, false>,
}

/// An argument to write in place: a host tensor of `T`, from any framework, never converted or copied.
///
/// It refuses all that a [`TensorRef`] refuses. It also raises `BufferError` for memory that is
/// read-only, overlaps itself, or overlaps another borrow. After a write, a PyTorch tensor's
/// version is bumped, so that autograd notices as it does for PyTorch's own in-place operations.
///
/// ```no_run
/// use dlferry::{Zip, prelude::*};
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn scale_(mut x: TensorMut<'_, f32>, k: f32) -> PyResult<TensorMut<'_, f32>> {
///     Zip::new(&mut x)?.for_each(|v| *v *= k);
///     Ok(x)
/// }
/// ```
pub struct TensorMut<'py, T, R: Rank = AnyRank> {
    claimed: Claimed<T, R, Source<'py>, true>,
    written: bool,
}

/// An argument to read that opts in to conversion. It shares whatever a [`TensorRef`] takes, and
/// copies the rest: other dtypes, misaligned or big-endian data, numbers, and nested sequences of
/// numbers or arrays. It also reads objects that have only `__array__`, `__array_interface__` or
/// Arrow's interface, such as a pandas series.
///
/// A value is rounded to a float `T` as by [`Tensor::cast`]. One that an integer `T` or `Bool` cannot
/// hold exactly raises `ValueError`. Another rank or device raises `TypeError`, as does a complex value
/// for a real `T`.
///
/// ```no_run
/// use dlferry::prelude::*;
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn norm(x: TensorLike1<'_, f64>) -> f64 {
///     x.iter().map(|v| v * v).sum::<f64>().sqrt()
/// }
/// ```
pub struct TensorLike<'py, T, R: Rank = AnyRank> {
    claimed: Claimed<T, R, Source<'py>, false>,
}

/// An argument of any dtype, on any device: a [`Tensor`] that remembers the object that it
/// came from, for [`Tensor::into_like`]. It borrows nothing until it is read or written.
#[derive(Clone, Debug)]
pub struct AnyTensor<'py> {
    tensor: Tensor,
    source: Bound<'py, PyAny>,
}

macro_rules! fixed_ranks {
    ($($n:literal $shared:ident $mutable:ident $like:ident)*) => {$(
        #[doc = concat!("A [`TensorRef`] of rank ", $n, ".")]
        pub type $shared<'py, T> = TensorRef<'py, T, Fixed<$n>>;
        #[doc = concat!("A [`TensorMut`] of rank ", $n, ".")]
        pub type $mutable<'py, T> = TensorMut<'py, T, Fixed<$n>>;
        #[doc = concat!("A [`TensorLike`] of rank ", $n, ".")]
        pub type $like<'py, T> = TensorLike<'py, T, Fixed<$n>>;
    )*};
}
fixed_ranks! {
    1 TensorRef1 TensorMut1 TensorLike1
    2 TensorRef2 TensorMut2 TensorLike2
    3 TensorRef3 TensorMut3 TensorLike3
    4 TensorRef4 TensorMut4 TensorLike4
}

/// What the three typed arguments have in common.
macro_rules! typed_arguments {
    ($($argument:ident)*) => {$(
        impl<T: Element, R: Rank> $argument<'_, T, R> {
            /// The elements as a plain, shared view, which can be used with the interpreter released.
            #[inline]
            pub fn view(&self) -> View<'_, T, R> {
                self.claimed.view()
            }
        }

        /// The object that the caller passed.
        impl<'py, T, R: Rank> AsRef<Bound<'py, PyAny>> for $argument<'py, T, R> {
            fn as_ref(&self) -> &Bound<'py, PyAny> {
                self.claimed.owner().object()
            }
        }

        read_methods!($argument<'_, T, R>);
    )*};
}
typed_arguments!(TensorRef TensorMut TensorLike);

impl<T: Element, R: Rank> TensorMut<'_, T, R> {
    /// The elements as a plain, mutable view, which can be used with the interpreter released.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        self.written = true;
        self.claimed.view_mut()
    }
}

impl<T, R: Rank> Drop for TensorMut<'_, T, R> {
    #[inline]
    fn drop(&mut self) {
        if self.written {
            self.claimed.announce_write();
            self.claimed.owner().mark_written();
        }
    }
}

impl Deref for AnyTensor<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl<'py, T: Element, R: Rank> FromPyObject<'_, 'py> for TensorRef<'py, T, R> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::Of::<T>::ARRAY;

    #[inline(always)]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self { claimed: borrow(&object)? })
    }
}

impl<'py, T: Element, R: Rank> FromPyObject<'_, 'py> for TensorMut<'py, T, R> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::Of::<T>::ARRAY;

    #[inline(always)]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self { claimed: borrow(&object)?, written: false })
    }
}

impl<'py, T: Element, R: Rank> FromPyObject<'_, 'py> for TensorLike<'py, T, R> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::ARRAY_LIKE;

    #[inline(always)]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self { claimed: borrow_converted(&object)? })
    }
}

impl<'py> FromPyObject<'_, 'py> for AnyTensor<'py> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::ARRAY;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self { tensor: object.extract()?, source: object.to_owned() })
    }
}

/// Takes any tensor, on any device, without a copy.
impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::ARRAY;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        share(&object)
    }
}

/// Ends the borrow and gives the caller's own object back, as a function with `out=` does.
impl<'py, T, R: Rank> IntoPyObject<'py> for TensorMut<'py, T, R> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;
    #[cfg(feature = "experimental-inspect")]
    const OUTPUT_TYPE: PyStaticExpr = hints::ANY;

    fn into_pyobject(self, _: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(self.as_ref().clone())
    }
}

/// Gives the caller's own object back, as a function with `out=` does.
impl<'py> IntoPyObject<'py> for AnyTensor<'py> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;
    #[cfg(feature = "experimental-inspect")]
    const OUTPUT_TYPE: PyStaticExpr = hints::ANY;

    fn into_pyobject(self, _: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(self.source)
    }
}

/// The object that the caller passed.
impl<'py> AsRef<Bound<'py, PyAny>> for AnyTensor<'py> {
    fn as_ref(&self) -> &Bound<'py, PyAny> {
        &self.source
    }
}

write_methods!(TensorMut<'_, T, R>);
