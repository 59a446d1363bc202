//! Objects that speak no DLPack. `sources.py` gets an array out of each.

use std::ffi::CString;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::CopyMode;
use crate::error::bail;
use crate::python::frameworks::spec::Object;
use crate::python::import::{import_for_reading, speaks_dlpack};

/// This extension's copy of `sources.py`, which is run on first need.
pub fn sources(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    if let Some(module) = MODULE.get(py) {
        return Ok(module.bind(py));
    }
    // Not under the cell's lock: its imports can run any code.
    let module = PyModule::new(py, "dlferry")?;
    module.add("from_dlpack", wrap_pyfunction!(import_for_reading, py)?)?;
    py.run(&CString::new(include_str!("sources.py"))?, Some(&module.dict()), None)?;
    Ok(MODULE.get_or_init(py, || module.unbind()).bind(py))
}

/// An array that a source has handed out.
pub struct Adapted<'a, 'py> {
    source: &'a Object<'py>,
    /// It speaks DLPack.
    pub array: Object<'py>,
}

impl<'a, 'py> Adapted<'a, 'py> {
    /// `None` if the source has nothing more to offer than DLPack or a buffer.
    pub fn of(source: &'a Object<'py>) -> PyResult<Option<Self>> {
        let py = source.py();
        let arguments = (source, speaks_dlpack(source)?);
        let array = sources(py)?.call_method1(pyo3::intern!(py, "array_of"), arguments)?;
        Ok((!array.is_none()).then_some(Self { source, array }))
    }

    /// For a source that was refused with `refusal`, which stands if there is no other way in.
    #[cold]
    pub fn after(refusal: PyErr, source: &'a Object<'py>) -> PyResult<Self> {
        if !refusal.is_instance_of::<PyTypeError>(source.py()) {
            return Err(refusal);
        }
        Self::of(source)?.ok_or(refusal)
    }

    /// Why the array is a copy, if it is. Few sources say whether they copy, but a source that does
    /// copy gives other memory when it is asked again.
    pub fn reason_to_copy(&self) -> PyResult<Option<&'static str>> {
        let first = import_for_reading(&self.array)?;
        let second = Self::of(self.source)?.map(|it| import_for_reading(&it.array)).transpose()?;
        let is_shared =
            second.is_some_and(|it| first.is_empty() || first.data_ptr() == it.data_ptr());
        Ok((!is_shared).then_some("it hands out its values only as a copy"))
    }

    /// The array, unless it is a copy and `copy` rules that out.
    pub fn permitted(self, copy: CopyMode) -> PyResult<Object<'py>> {
        if copy == CopyMode::Never
            && let Some(reason) = self.reason_to_copy()?
        {
            let class = self.source.get_type().fully_qualified_name()?;
            bail!(CopyNeeded, "this {class} must be copied, but copy=False: {reason}");
        }
        Ok(self.array)
    }
}

/// Calls `use_it` with the source, and failing that with the array that the source hands out.
#[inline(always)]
pub fn with_array<'py, T>(
    source: &Object<'py>,
    copy: CopyMode,
    use_it: impl Fn(&Object<'py>) -> PyResult<T>,
) -> PyResult<T> {
    use_it(source).or_else(|refusal| use_it(&Adapted::after(refusal, source)?.permitted(copy)?))
}
