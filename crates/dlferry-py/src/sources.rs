//! Sources that speak no DLPack. The crate's `sources.py` gets an array out of each.

use dlferry::__private::{array_of, import_for_reading, sources};
use dlferry::CopyMode;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;

pub(crate) type Object<'py> = Bound<'py, PyAny>;

pub(crate) const ONLY_COPIES: &str = "it hands out its values only as a copy";

/// An array that a source has handed out.
pub(crate) struct Adapted<'a, 'py> {
    source: &'a Object<'py>,
    pub array: Object<'py>,
}

impl<'a, 'py> Adapted<'a, 'py> {
    /// For a source that was refused with `refusal`, which stands if there is no other way in.
    #[cold]
    pub(crate) fn after(refusal: PyErr, source: &'a Object<'py>) -> PyResult<Self> {
        if !refusal.is_instance_of::<PyTypeError>(source.py()) {
            return Err(refusal);
        }
        Self::of(source)?.ok_or(refusal)
    }

    pub(crate) fn of(source: &'a Object<'py>) -> PyResult<Option<Self>> {
        Ok(array_of(source)?.map(|array| Self { source, array }))
    }

    /// Few sources say whether they copy, but one that does gives other memory when asked again.
    pub(crate) fn is_copy(&self) -> PyResult<bool> {
        let Some(again) = Self::of(self.source)? else { return Ok(true) };
        let first = import_for_reading(&self.array)?;
        let second = import_for_reading(&again.array)?;
        Ok(!first.is_empty() && first.data_ptr() != second.data_ptr())
    }

    /// The array, unless it is a copy and `copy` rules that out.
    pub(crate) fn permitted(self, copy: CopyMode) -> PyResult<Object<'py>> {
        if copy == CopyMode::Never && self.is_copy()? {
            let class = self.source.get_type().fully_qualified_name()?;
            return Err(PyBufferError::new_err(format!(
                "this {class} must be copied, but copy=False: {ONLY_COPIES}"
            )));
        }
        Ok(self.array)
    }
}

/// Calls `use_it` with the source, and failing that with the array that it hands out.
#[inline(always)]
pub(crate) fn with_array<'py, T>(
    source: &Object<'py>,
    copy: CopyMode,
    use_it: impl Fn(&Object<'py>) -> PyResult<T>,
) -> PyResult<T> {
    use_it(source).or_else(|refusal| use_it(&Adapted::after(refusal, source)?.permitted(copy)?))
}

/// Whether a source that was refused with `error` is a label: text, a date, a path and the like.
pub(crate) fn is_label(source: &Object<'_>, error: Option<&PyErr>) -> PyResult<bool> {
    let py = source.py();
    let is_label = sources(py)?.getattr(intern!(py, "is_label"))?;
    is_label.call1((source, error.map(|error| error.value(py))))?.is_truthy()
}
