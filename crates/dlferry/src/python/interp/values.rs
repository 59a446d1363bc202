//! Errors, shapes, dtypes, devices and context managers as Python values.

use std::convert::Infallible;
use std::error::Error as _;

use pyo3::exceptions::*;
#[cfg(feature = "experimental-inspect")]
use pyo3::inspect::PyStaticExpr;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::Object;
use crate::error::bail;
use crate::{DType, Device, Error, ErrorKind, MAX_RANK};

impl From<Error> for PyErr {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let message = error.to_string();
        match error.kind() {
            DType | Rank | Device | NotATensor => PyTypeError::new_err(message),
            Shape | Argument | Data => PyValueError::new_err(message),
            Index => PyIndexError::new_err(message),
            Layout | ReadOnly | Borrowed | Malformed | Unsupported | CopyNeeded => {
                PyBufferError::new_err(message)
            }
            OutOfMemory => PyMemoryError::new_err(message),
            // PyO3 picks the subclass of `OSError` from the kind.
            Io => match error.source().and_then(|source| source.downcast_ref::<std::io::Error>()) {
                Some(io) => std::io::Error::new(io.kind(), io.to_string()).into(),
                None => PyOSError::new_err(message),
            },
            // That leaves `Driver` and `Panic`.
            _ => PyRuntimeError::new_err(message),
        }
    }
}

/// `raise error from cause`.
#[cold]
pub(crate) fn caused_by(py: Python<'_>, error: PyErr, cause: PyErr) -> PyErr {
    error.set_cause(py, Some(cause));
    error
}

/// Imports a module, or else raises `ModuleNotFoundError` with `need`, which says who needs it.
#[cold]
pub(crate) fn import_needed<'py>(
    py: Python<'py>,
    module: &str,
    need: &str,
) -> PyResult<Bound<'py, PyModule>> {
    py.import(module).map_err(|cause| {
        if !cause.is_instance_of::<PyImportError>(py) {
            return cause;
        }
        let message = format!("{need}, which cannot be imported: {}", cause.value(py));
        caused_by(py, PyModuleNotFoundError::new_err(message), cause)
    })
}

/// `with manager: work()`, for a manager that need not see an exception.
pub(crate) fn with_context<R>(
    manager: &Object<'_>,
    work: impl FnOnce() -> PyResult<R>,
) -> PyResult<R> {
    let py = manager.py();
    manager.call_method0(intern!(py, "__enter__"))?;
    let outcome = work();
    manager.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    outcome
}

/// Puts words in front of an error's message, if the error is of a class that dlferry itself raises.
#[cold]
pub(crate) fn prefixed(py: Python<'_>, prefix: std::fmt::Arguments<'_>, error: PyErr) -> PyErr {
    let class = error.get_type(py);
    let known = [
        py.get_type::<PyTypeError>(),
        py.get_type::<PyValueError>(),
        py.get_type::<PyBufferError>(),
        py.get_type::<PyOverflowError>(),
        py.get_type::<PyIndexError>(),
        py.get_type::<PyRuntimeError>(),
        py.get_type::<PyMemoryError>(),
    ];
    if !known.iter().any(|known| class.is(known)) {
        return error;
    }
    let named = PyErr::from_type(class, format!("{prefix}: {}", error.value(py)));
    named.set_cause(py, error.cause(py));
    named
}

/// Names an item of a container, such as `[1]`. That goes in the message where it can, since PyO3
/// before 0.29 drops the notes of an argument's `TypeError`.
#[cold]
pub fn about_item(py: Python<'_>, place: &str, error: PyErr) -> PyErr {
    let original = error.value(py).clone();
    let named = prefixed(py, format_args!("item {place}"), error);
    if named.value(py).is(&original) {
        // The error stands without its note.
        let _ = original.call_method1("add_note", (format!("in item {place}"),));
    }
    named
}

/// A number for each axis. It reads at most one more than the limit on axes, which is enough to be
/// refused later, even if the sequence is endless or claims a huge length.
pub(crate) fn per_axis<'py, T: FromPyObjectOwned<'py>>(numbers: &Object<'py>) -> PyResult<Vec<T>> {
    let numbers = numbers.try_iter()?.take(MAX_RANK + 1);
    numbers.map(|number| number?.extract().map_err(Into::into)).collect()
}

/// A sequence of integers, or a lone one.
pub(crate) fn integers(object: &Object<'_>) -> PyResult<Vec<i128>> {
    match object.try_iter() {
        Ok(items) => per_axis(&items),
        Err(_) => Ok(vec![object.extract()?]),
    }
}

/// A shape from a sequence of lengths.
pub fn shape_of(lengths: &Object<'_>) -> PyResult<Vec<usize>> {
    per_axis::<Object<'_>>(lengths)?.iter().map(length_of).collect()
}

/// A length or a count, with `ValueError` for what PyO3 calls an overflow.
pub fn length_of(length: &Object<'_>) -> PyResult<usize> {
    match length.extract::<usize>() {
        Err(error) if error.is_instance_of::<PyOverflowError>(length.py()) => {
            let fault = if length.lt(0)? { "is negative" } else { "overflows" };
            bail!(Shape, "expected lengths from 0 to 2**63, but {length} {fault}")
        }
        result => result,
    }
}

/// A type's name with its module, for messages.
pub(crate) fn qualified_name(class: &Object<'_>) -> String {
    let name = class.cast::<PyType>().ok().and_then(|class| class.fully_qualified_name().ok());
    name.map_or_else(|| "an unnamed type".to_owned(), |name| name.to_string())
}

/// NumPy counts bytes in names such as `i8`, where Rust counts bits, so a Python caller could mean
/// either.
fn expect_unambiguous(name: &str, dtype: DType) -> PyResult<DType> {
    let name = name.trim().to_ascii_lowercase();
    let numpy = match name.rsplit('.').next() {
        Some("i4") => DType::INT32,
        Some("i8") => DType::INT64,
        Some("u4") => DType::UINT32,
        Some("u8") => DType::UINT64,
        _ => return Ok(dtype),
    };
    bail!(
        Argument,
        "the dtype {name:?} is ambiguous, since NumPy counts bytes and Rust counts bits; write \
         \"{numpy}\" or \"{dtype}\""
    )
}

/// Takes a name, or the dtype object or scalar type of any framework.
impl FromPyObject<'_, '_> for DType {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = PyStaticExpr::Name { id: "object" };

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(name) = object.cast::<PyString>() {
            let name = name.to_cow()?;
            return expect_unambiguous(&name, name.parse()?);
        }
        let py = object.py();
        // `numpy.float32` is a class, `numpy.dtype` and TensorFlow's have a name, and those
        // of PyTorch and MLX print as one.
        let name = match object.cast::<PyType>() {
            Ok(class) => class.name()?,
            Err(_) => object
                .getattr_opt(intern!(py, "name"))?
                .map_or_else(|| object.str(), |name| name.str())?,
        };
        let class = qualified_name(&object.get_type());
        let name = name.to_cow()?;
        let name = match (&*name, class.starts_with("pyarrow.")) {
            ("halffloat", true) => "float16",
            ("float", true) => "float32",
            (name, _) => name,
        };
        let is_native = object
            .getattr_opt(intern!(py, "isnative"))?
            .is_none_or(|is| is.is_truthy().unwrap_or(true));
        match name.parse::<Self>() {
            Ok(dtype) if is_native && name == name.trim() => Ok(dtype),
            _ => bail!(
                DType,
                "expected a dtype, or a name such as \"float32\", that DLPack has; got {}",
                object.repr()?
            ),
        }
    }
}

/// Takes a string such as `"cuda:0"`, or an object that prints as one, as PyTorch's does.
impl FromPyObject<'_, '_> for Device {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = PyStaticExpr::Name { id: "object" };

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(object.str()?.to_cow()?.parse()?)
    }
}

macro_rules! into_string {
    ($($name:ident)*) => {$(
        /// Gives its name.
        impl<'py> IntoPyObject<'py> for $name {
            type Target = PyString;
            type Output = Bound<'py, PyString>;
            type Error = Infallible;
            #[cfg(feature = "experimental-inspect")]
            const OUTPUT_TYPE: PyStaticExpr = PyStaticExpr::Name { id: "str" };

            fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Infallible> {
                Ok(PyString::new(py, &self.to_string()))
            }
        }
    )*};
}
into_string!(DType Device);
