//! From any Python array to any other: import, then delivery.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::frameworks::{Framework, Request, Target};
use super::import::{self, Flaw, Import};
use super::route::{Route, kind_of, qualified_name};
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

    /// Converts one array. `adjust` sees the tensor between import and delivery.
    pub fn convert(
        &self,
        source: &Bound<'py, PyAny>,
        adjust: impl FnOnce(Tensor) -> Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (kind, mut request) = (kind_of(source)?, self.request);
        if matches!(kind.route, Route::Pil) && request.copy == CopyMode::Never {
            bail!(CopyNeeded, "the image must be copied, but copy=False: {IMAGE_COPIES}");
        }
        let (tensor, mended) = import::share_or_mend(source, request.copy)?;
        if mended.is_some() {
            request.copy = CopyMode::IfNeeded;
        } else if self.is_already_done(source, &tensor)? {
            return Ok(source.clone());
        }
        self.target.convert(source.py(), adjust(tensor), &request)
    }

    /// Why converting `source` would copy it, if it would.
    pub fn reason_to_copy(&self, source: &Bound<'py, PyAny>) -> PyResult<Option<String>> {
        let (py, route) = (source.py(), kind_of(source)?.route);
        if matches!(route, Route::Capsule) {
            bail!(Argument, "a capsule can be looked at only once; explain dlferry.from_dlpack(x)");
        }
        let import = Import::of(source, true)?;
        let flaw = import.flaw.or_else(|| Flaw::of_strides(&import.descriptor)).map(Flaw::reason);
        if let Some(reason) = flaw.or(matches!(route, Route::Pil).then_some(IMAGE_COPIES)) {
            // The copy will do for any framework that has its dtype.
            let stand_in = Tensor::zeros([0], import.descriptor.dtype)?;
            self.target.reason_to_copy(py, &stand_in, &self.request)?;
            return Ok(Some(reason.to_owned()));
        }
        let tensor = import.into_tensor()?;
        if self.is_already_done(source, &tensor)? {
            return Ok(None);
        }
        self.target.reason_to_copy(py, &tensor, &self.request)
    }

    /// Whether `source` is itself the array that is asked for.
    fn is_already_done(&self, source: &Bound<'py, PyAny>, tensor: &Tensor) -> PyResult<bool> {
        let (kind, Request { dtype, contiguous, copy, .. }) = (kind_of(source)?, self.request);
        // A scalar is no array, and PyArrow has two kinds of them.
        let is_array =
            !matches!(kind.route, Route::Scalar) && kind.framework != Some(Framework::PyArrow);
        Ok(is_array
            && kind.framework.is_some()
            && kind.framework == self.target.framework()
            && copy != CopyMode::Always
            && dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && (!contiguous || tensor.is_contiguous()))
    }
}
