//! From any Python array to any other: import, then delivery.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::frameworks::{Framework, Request, Target, arrow, by_from_numpy, to_framework};
use super::import::{Flaw, Import, image};
use super::route::{Kind, Route, kind_of, qualified_name};
use crate::error::bail;
use crate::{CopyMode, Tensor};

const IMAGE_COPIES: &str = "PIL hands out its pixels only as a copy";

/// A conversion that can be applied to many arrays.
pub struct Converter<'py> {
    target: Target<'py>,
    request: Request,
}

impl<'py> Converter<'py> {
    /// `to` is a framework's name, or an example of the kind of array to make.
    #[inline]
    pub fn new(to: &Bound<'py, PyAny>, request: Request) -> PyResult<Self> {
        let target = match to.cast::<PyString>() {
            Ok(name) => Target::Framework(name.to_cow()?.parse()?),
            Err(_) => Target::like(to)?,
        };
        if matches!(target, Target::Tensor) && !matches!(kind_of(to)?.route, Route::Own) {
            let got = qualified_name(&to.get_type());
            bail!(
                NotATensor,
                "expected `to` to be a framework's name or one of its arrays, got {got}"
            );
        }
        Ok(Self { target, request })
    }

    /// A conversion to our own `Tensor`.
    pub fn to_tensor(copy: CopyMode) -> Self {
        Self { target: Target::Tensor, request: Request { copy, ..Request::default() } }
    }

    /// Converts one array.
    #[inline]
    pub fn convert(&self, source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        if let Target::Framework(framework) = self.target
            && let Some(array) = by_from_numpy(source, framework, &self.request)
        {
            return Ok(array);
        }
        self.convert_adjusted(source, |_| ())
    }

    /// Converts one array. `adjust` sees the tensor between import and delivery.
    #[inline(never)]
    pub fn convert_adjusted(
        &self,
        source: &Bound<'py, PyAny>,
        adjust: impl FnOnce(&mut Tensor),
    ) -> PyResult<Bound<'py, PyAny>> {
        let (kind, request) = (kind_of(source)?, &self.request);
        if matches!(kind.route, Route::Pil) {
            return self.convert_image(source);
        }
        let import = Import::of(source, true)?;
        if let Some(flaw) = import.need_to_mend() {
            if request.copy == CopyMode::Never {
                return Err(flaw.refusal().into());
            }
            return self.deliver_copy(source.py(), import.into_mended(source, flaw)?);
        }
        let mut tensor = import.into_tensor()?;
        if self.is_already_done(source, kind, &tensor)? {
            return Ok(source.clone());
        }
        adjust(&mut tensor);
        match self.target {
            Target::Framework(framework) => to_framework(source.py(), tensor, framework, request),
            ref target => target.convert(source.py(), tensor, request),
        }
    }

    #[cold]
    fn convert_image(&self, source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        if self.request.copy == CopyMode::Never {
            bail!(CopyNeeded, "the image must be copied, but copy=False: {IMAGE_COPIES}");
        }
        let import = image::import(source, true)?;
        let pixels = match import.need_to_mend() {
            Some(flaw) => import.into_mended(source, flaw)?,
            None => import.into_tensor()?,
        };
        self.deliver_copy(source.py(), pixels)
    }

    /// Delivers what is a copy already, so that `copy=True` does not make another.
    fn deliver_copy(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let copy = if tensor.is_read_only() { CopyMode::Always } else { CopyMode::IfNeeded };
        self.target.convert(py, tensor, &Request { copy, ..self.request })
    }

    /// Why converting `source` would copy it, if it would.
    pub fn reason_to_copy(&self, source: &Bound<'py, PyAny>) -> PyResult<Option<String>> {
        let (py, kind @ Kind { route, .. }) = (source.py(), kind_of(source)?);
        if matches!(route, Route::Capsule) {
            bail!(Argument, "a capsule can be looked at only once; explain dlferry.from_dlpack(x)");
        }
        let import = Import::of(source, true)?;
        let flaw = import.need_to_mend().map(Flaw::reason);
        if let Some(reason) = flaw.or(matches!(route, Route::Pil).then_some(IMAGE_COPIES)) {
            // The copy will do for any framework that has its dtype.
            let stand_in = Tensor::zeros([0], import.descriptor.dtype)?;
            self.target.reason_to_copy(py, &stand_in, &self.request)?;
            return Ok(Some(reason.to_owned()));
        }
        let tensor = import.into_tensor()?;
        if self.is_already_done(source, kind, &tensor)? {
            return Ok(None);
        }
        self.target.reason_to_copy(py, &tensor, &self.request)
    }

    /// Whether `source` is itself the array that is asked for.
    #[inline]
    fn is_already_done(
        &self,
        source: &Bound<'py, PyAny>,
        kind: Kind,
        tensor: &Tensor,
    ) -> PyResult<bool> {
        let Request { dtype, contiguous, copy, .. } = self.request;
        Ok(kind.framework.is_some()
            && kind.framework == self.target.framework()
            && copy != CopyMode::Always
            && dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && (!contiguous || tensor.is_contiguous())
            // A scalar is no array, and PyArrow has two kinds of them.
            && !matches!(kind.route, Route::Scalar)
            && (kind.framework != Some(Framework::PyArrow)
                || arrow::is_array(source)? == matches!(self.target, Target::ArrowArray)))
    }
}
