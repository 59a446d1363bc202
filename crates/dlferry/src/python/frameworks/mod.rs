//! Handing tensors to frameworks.

mod accepts;
pub(super) mod arrow;
mod deliver;
mod device;
pub(super) mod numpy;
mod plan;
pub(super) mod torch;

use std::fmt;
use std::str::FromStr;

use pyo3::exceptions::{PyImportError, PyModuleNotFoundError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{Error, error};
use crate::{CopyMode, Tensor};
pub(super) use deliver::{Target, by_from_numpy, to_framework};
pub use plan::Request;

/// A Python framework that tensors can be returned to.
///
/// It parses from the names that `dlferry.convert` takes: `numpy`, `torch`, `jax`,
/// `pyarrow`, `tensorflow`, `mlx` and `cupy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Framework {
    /// A `numpy.ndarray`. Dtypes that NumPy lacks need the `ml_dtypes` package.
    NumPy,
    /// A `torch.Tensor`.
    Torch,
    /// A `jax.Array`.
    Jax,
    /// A `pyarrow.Tensor`.
    PyArrow,
    /// A `tensorflow.Tensor`.
    TensorFlow,
    /// An `mlx.core.array`.
    Mlx,
    /// A `cupy.ndarray`.
    CuPy,
}

impl Framework {
    const ALL: [Self; 7] = [
        Self::NumPy,
        Self::Torch,
        Self::Jax,
        Self::PyArrow,
        Self::TensorFlow,
        Self::Mlx,
        Self::CuPy,
    ];

    /// Imports the framework's module, or says that it is not installed.
    fn import(self, py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
        static MODULES: [PyOnceLock<Py<PyModule>>; Framework::ALL.len()] =
            [const { PyOnceLock::new() }; Framework::ALL.len()];
        let (slot, accepts) = (&MODULES[self as usize], self.accepts());
        if let Some(module) = slot.get(py) {
            return Ok(module.bind(py).clone());
        }
        // Not every way out to a framework makes a `Tensor` object, which would do this.
        super::runtime::prepare(py)?;
        let module = py.import(accepts.module).map_err(|cause| {
            if !cause.is_instance_of::<PyImportError>(py) {
                return cause;
            }
            let (title, name) = (accepts.title, accepts.name);
            let error = PyModuleNotFoundError::new_err(format!(
                "converting to {title} needs the package {name}, which cannot be imported: {}",
                cause.value(py)
            ));
            error.set_cause(py, Some(cause));
            error
        })?;
        let _ = slot.set(py, module.clone().unbind());
        Ok(module)
    }
}

/// Ignores case and surrounding space, and takes the usual short names too.
impl FromStr for Framework {
    type Err = Error;

    #[inline]
    fn from_str(text: &str) -> Result<Self, Error> {
        let exact = Self::ALL.into_iter().find(|framework| framework.accepts().name == text);
        exact.map_or_else(|| Self::from_loose_name(text), Ok)
    }
}

impl Framework {
    #[cold]
    fn from_loose_name(text: &str) -> Result<Self, Error> {
        const SHORT: [(&str, Framework); 7] = [
            ("np", Framework::NumPy),
            ("pytorch", Framework::Torch),
            ("jax.numpy", Framework::Jax),
            ("jnp", Framework::Jax),
            ("arrow", Framework::PyArrow),
            ("tf", Framework::TensorFlow),
            ("mlx.core", Framework::Mlx),
        ];
        let names = Self::ALL.map(|framework| (framework.accepts().name, framework));
        let found =
            names.iter().chain(&SHORT).find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, framework)| *framework).ok_or_else(|| {
            let names = names.map(|(name, _)| name).join(", ");
            error!(Argument, "unknown framework {text:?}; valid names are {names}")
        })
    }
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.accepts().name)
    }
}

/// These share the tensor's memory if the framework can take it safely, and otherwise copy it
/// once: for strides or an alignment that it cannot handle, or for read-only memory that it
/// would let be written. They raise `BufferError` for a dtype that it lacks or would narrow.
impl Tensor {
    /// Converts to the same kind of array as `example`: an argument, or any Python object.
    /// If that is of no framework, as `bytes` is not, the result is a `dlferry.Tensor`.
    #[inline]
    pub fn into_like<'py>(
        self,
        example: &impl AsRef<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let example = example.as_ref();
        Target::like(example)?.convert(example.py(), self, &Request::default())
    }

    /// Converts to a `numpy.ndarray`.
    #[inline(always)]
    pub fn into_numpy(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        deliver::to_framework(py, self, Framework::NumPy, &Request::default())
    }

    /// Converts to a `torch.Tensor`.
    #[inline(always)]
    pub fn into_torch(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        deliver::to_framework(py, self, Framework::Torch, &Request::default())
    }

    /// Converts to any framework's array, and lets you forbid or force the copy.
    pub fn into_framework(
        self,
        py: Python<'_>,
        framework: Framework,
        copy: CopyMode,
    ) -> PyResult<Bound<'_, PyAny>> {
        Target::Framework(framework).convert(py, self, &Request { copy, ..Request::default() })
    }
}
