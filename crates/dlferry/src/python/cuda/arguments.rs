//! The types that a `#[pyfunction]` takes for CUDA arrays.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

#[cfg(feature = "experimental-inspect")]
use pyo3::inspect::PyStaticExpr;
use pyo3::prelude::*;

use crate::borrow::Access;
use crate::borrow::watch::announce_write;
use crate::python::direct::{CudaClaim, Source};
#[cfg(feature = "experimental-inspect")]
use crate::python::typing::hints;
use crate::{AnyRank, Device, Element, Rank, Tensor};

/// An argument for a kernel to read: a CUDA array of `T`, from any framework, borrowed without a
/// copy. A [`Launch`](super::Launch) gives its address.
///
/// Another dtype, rank or kind of device raises `TypeError`. Memory that cannot be shared, or
/// that another argument writes, raises `BufferError`.
pub struct CudaRef<'py, T, R: Rank = AnyRank> {
    // The claim is dropped before the source, which keeps the memory alive.
    pub(super) claim: CudaClaim<R>,
    pub(super) source: Source<'py>,
    elements: PhantomData<T>,
}

/// An argument for a kernel to write, or an [output](super::Launch::empty): like [`CudaRef`], and
/// never converted or copied. Return it to give the caller the array.
///
/// It also raises `BufferError` for memory that is read-only, as JAX's is, or that overlaps
/// itself or another borrow. After a write, a PyTorch tensor's version is bumped.
pub struct CudaMut<'py, T, R: Rank = AnyRank> {
    inner: CudaRef<'py, T, R>,
    pub(super) role: Role<'py>,
}

pub(super) enum Role<'py> {
    Argument {
        is_written: bool,
    },
    /// A fresh array of the caller's kind.
    Output,
    /// A fresh `Tensor`, to be converted to this object's kind once the work is queued.
    OutputLike(Bound<'py, PyAny>),
}

impl<'py, T: Element, R: Rank> CudaRef<'py, T, R> {
    #[inline(always)]
    fn borrow(object: &Bound<'py, PyAny>, access: Access) -> PyResult<Self> {
        let (claim, source) = CudaClaim::new::<T>(object, access)?;
        Ok(Self { claim, source, elements: PhantomData })
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> R::Shape<'_> {
        self.claim.axes().0
    }

    /// The step of each axis, in elements.
    #[inline]
    pub fn strides(&self) -> R::Strides<'_> {
        self.claim.axes().1
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.claim.extent.len
    }

    /// Whether there are no elements. A launch of no blocks is an error, so check this first.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements are in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.claim.extent.contiguous
    }

    /// The CUDA device, also for managed memory.
    #[inline]
    pub fn device(&self) -> Device {
        self.claim.device
    }

    fn debug_as(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("dtype", &T::DTYPE)
            .field("shape", &format_args!("{:?}", self.claim.shape()))
            .field("strides", &format_args!("{:?}", self.strides().as_ref()))
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

impl<T: Element, R: Rank> fmt::Debug for CudaRef<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.debug_as("CudaRef", f)
    }
}

impl<T: Element, R: Rank> fmt::Debug for CudaMut<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.debug_as("CudaMut", f)
    }
}

impl<'py, T, R: Rank> Deref for CudaMut<'py, T, R> {
    type Target = CudaRef<'py, T, R>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl<T, R: Rank> Drop for CudaMut<'_, T, R> {
    #[inline]
    fn drop(&mut self) {
        if matches!(self.role, Role::Argument { is_written: true }) {
            let (shape, strides) = self.claim.axes();
            announce_write(
                self.claim.address as usize,
                (shape.as_ref(), strides.as_ref()),
                8 * size_of::<T>(),
            );
            self.source.mark_written();
        }
    }
}

impl<'py, T: Element, R: Rank> FromPyObject<'_, 'py> for CudaRef<'py, T, R> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::PROTOCOL;

    #[inline(always)]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Self::borrow(&object, Access::Read)
    }
}

impl<'py, T: Element, R: Rank> FromPyObject<'_, 'py> for CudaMut<'py, T, R> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = hints::PROTOCOL;

    #[inline(always)]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let inner = CudaRef::borrow(&object, Access::Write)?;
        Ok(Self { inner, role: Role::Argument { is_written: false } })
    }
}

/// Gives the object that the caller passed, or an output as the caller's kind of array.
impl<'py, T, R: Rank> IntoPyObject<'py> for CudaMut<'py, T, R> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const OUTPUT_TYPE: PyStaticExpr = hints::ANY;

    fn into_pyobject(self, _: Python<'py>) -> PyResult<Self::Output> {
        let source = self.source.object().clone();
        let Role::OutputLike(example) = &self.role else { return Ok(source) };
        let example = example.clone();
        drop(self);
        source.extract::<Tensor>()?.fresh_into_like(&example)
    }
}

/// The object that the caller passed.
impl<'py, T, R: Rank> AsRef<Bound<'py, PyAny>> for CudaRef<'py, T, R> {
    fn as_ref(&self) -> &Bound<'py, PyAny> {
        self.source.object()
    }
}

/// The object that the caller passed.
impl<'py, T, R: Rank> AsRef<Bound<'py, PyAny>> for CudaMut<'py, T, R> {
    fn as_ref(&self) -> &Bound<'py, PyAny> {
        self.source.object()
    }
}
