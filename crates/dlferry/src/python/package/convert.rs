//! From any Python array to any other: import, then delivery.

use std::collections::HashMap;

use pyo3::prelude::*;

use crate::error::bail;
use crate::python::deliver::{Plan, Request, Target};
use crate::python::direct::with_tensor;
use crate::python::frameworks::numpy::Array;
use crate::python::frameworks::spec::Object;
use crate::python::import;
use crate::python::interp::capi::call_with;
use crate::python::interp::release::release_pending;
use crate::python::protocol::Import;
use crate::python::route::{Route, TypeInfo, type_info};
use crate::tensor::Tied;
use crate::{CopyMode, DType, Tensor};

/// The copies that have been made for one container, so that tied arrays stay tied.
#[derive(Default)]
pub struct TiedCopies<'py>(HashMap<Tied, Object<'py>>);

/// A conversion that can be applied to many arrays.
pub struct Converter<'a, 'py> {
    target: Target<'a, 'py>,
    request: Request,
}

impl<'a, 'py> Converter<'a, 'py> {
    /// `to` is a framework's name or module, or an example of the kind of array to make.
    #[inline]
    pub fn new(to: &'a Object<'py>, request: Request) -> PyResult<Self> {
        Ok(Self { target: Target::chosen(to)?, request })
    }

    /// Makes every later cast fail instead of losing a value, unless it saturates.
    #[inline]
    pub fn check_values(&mut self) {
        self.request.checks_values = true;
    }

    /// Converts an array to our own `Tensor`. `adjust` sees it first, if it is the array's memory.
    pub fn to_tensor(
        source: &Object<'py>,
        copy: CopyMode,
        adjust: Option<fn(Tensor) -> Tensor>,
    ) -> PyResult<Object<'py>> {
        let py = source.py();
        let request = &Request { copy, ..Request::default() };
        let adjust = adjust.unwrap_or(|tensor| tensor);
        with_tensor(
            source,
            |tensor| Target::Tensor.convert_tensor(py, adjust(tensor), request),
            |import| Target::Tensor.convert(py, import.map_shared(adjust), request),
        )
    }

    /// Converts one array. If it is tied to one in `copies`, it gets that one's result.
    #[inline]
    pub fn convert(
        &self,
        source: &Object<'py>,
        copies: Option<&mut TiedCopies<'py>>,
    ) -> PyResult<Object<'py>> {
        self.by_from_numpy(source).map_or_else(|| self.by_import(source, copies), Ok)
    }

    /// Shares an ordinary NumPy array through the framework's own function for those. Whatever
    /// that refuses goes the usual way.
    #[inline]
    fn by_from_numpy(&self, source: &Object<'py>) -> Option<Object<'py>> {
        let spec = self.target.spec()?;
        let request = &self.request;
        let may_share = request.dtype.is_none() && request.copy != CopyMode::Always;
        let from_numpy = spec.from_numpy.filter(|_| may_share)?;
        release_pending(source.py());
        Array::exact(source)?.dtype_if_ordinary().filter(|dtype| spec.accepts.has(*dtype))?;
        Plan::debug_assert_empty(|| import::read(source).ok(), &spec.accepts, request);
        call_with(from_numpy(source.py()).ok()?, source).ok()
    }

    #[inline(never)]
    fn by_import(
        &self,
        source: &Object<'py>,
        copies: Option<&mut TiedCopies<'py>>,
    ) -> PyResult<Object<'py>> {
        self.convert_as(source, |_| self.request.dtype, copies)
    }

    /// [`convert`](Self::convert), to the dtype that `choose` gives for the array.
    pub fn convert_as(
        &self,
        source: &Object<'py>,
        choose: impl FnOnce(&Tensor) -> Option<DType>,
        copies: Option<&mut TiedCopies<'py>>,
    ) -> PyResult<Object<'py>> {
        let info = type_info(source)?;
        let import = import::read_as(source, &info)?;
        let request = &Request { dtype: choose(import.outline()), ..self.request };
        if self.can_return_itself(source, &info, &import, request)? {
            return Ok(source.clone());
        }
        self.deliver(source, &info, import, request, copies)
    }

    #[inline(always)]
    fn deliver(
        &self,
        source: &Object<'py>,
        info: &TypeInfo,
        import: Import,
        request: &Request,
        copies: Option<&mut TiedCopies<'py>>,
    ) -> PyResult<Object<'py>> {
        let py = source.py();
        let in_place = self.target_in_place(source, info);
        let target = in_place.as_ref().unwrap_or(&self.target);
        // Views of one memory can differ in where their framework has placed them.
        let has_placement = || {
            in_place.as_ref().and_then(Target::spec).is_some_and(|it| it.is_placed_like.is_some())
        };
        // Arrays that are shared stay tied by themselves.
        let copies = copies.filter(|_| {
            import.is_plain()
                && !has_placement()
                && !target.surely_shares(import.outline(), request)
        });
        let Some(TiedCopies(copies)) = copies else { return target.convert(py, import, request) };
        let key = Tied::of(import.outline());
        if let Some(known) = key.as_ref().and_then(|key| copies.get(key)) {
            return Ok(known.clone());
        }
        let result = target.convert(py, import, request)?;
        copies.extend(key.map(|key| (key, result.clone())));
        Ok(result)
    }

    /// Why converting `source`, to the dtype that `choose` gives, would copy it, if it would.
    pub fn reason_to_copy(
        &self,
        source: &Object<'py>,
        choose: impl FnOnce(&Tensor) -> Option<DType>,
    ) -> PyResult<Option<String>> {
        let py = source.py();
        let info = type_info(source)?;
        if matches!(info.route, Route::Capsule) {
            bail!(Argument, "a capsule can be looked at only once; explain dlferry.from_dlpack(x)");
        }
        let import = import::read_as(source, &info)?;
        let request = &Request { dtype: choose(import.outline()), ..self.request };
        if self.can_return_itself(source, &info, &import, request)? {
            return Ok(None);
        }
        let plan = self.target.plan(py, &import, request)?;
        if plan.depends_on_values() {
            plan.run(py, import)?;
        }
        Ok(plan.reason_to_copy())
    }

    /// With no example, an array that stays in its framework stays where it is.
    #[inline(always)]
    fn target_in_place<'s>(
        &self,
        source: &'s Object<'py>,
        info: &TypeInfo,
    ) -> Option<Target<'s, 'py>> {
        match (&self.target, info.spec) {
            (Target::Framework(spec, None), Some(own)) if own.name == spec.name => {
                Some(Target::Framework(spec, Some(source)))
            }
            _ => None,
        }
    }

    #[inline]
    fn can_return_itself(
        &self,
        source: &Object<'py>,
        info: &TypeInfo,
        import: &Import,
        request: &Request,
    ) -> PyResult<bool> {
        // The outline of a sharded array has no strides of its own.
        let request =
            &Request { contiguous: request.contiguous && !import.is_unshareable(), ..*request };
        Ok(import.suits_own_framework()
            && self.is_already_done(source, info, import.outline(), request)?)
    }

    /// Whether the source is itself the array that is asked for.
    #[inline]
    fn is_already_done(
        &self,
        source: &Object<'py>,
        info: &TypeInfo,
        tensor: &Tensor,
        request: &Request,
    ) -> PyResult<bool> {
        let Target::Framework(spec, example) = self.target else { return Ok(false) };
        let Request { dtype, contiguous, copy, .. } = *request;
        let has_the_form = info.is_array
            && info.spec.is_some_and(|own| own.array_type == spec.array_type)
            && copy != CopyMode::Always
            && dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && (!contiguous || tensor.is_contiguous());
        match spec.is_placed_like.zip(example) {
            Some((is_placed_like, example)) if has_the_form => is_placed_like(source, example),
            _ => Ok(has_the_form),
        }
    }
}
