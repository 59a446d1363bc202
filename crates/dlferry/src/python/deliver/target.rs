//! The kinds of object that a conversion can make, and making them.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::narrowing::Narrowing;
use super::plan::{Plan, Request};
use crate::error::bail;
use crate::python::frameworks::Framework;
use crate::python::frameworks::accepts::Accepts;
use crate::python::frameworks::spec::{Delivery, Object, Spec};
use crate::python::interp::capi::{Arguments, call_method};
use crate::python::interp::loans::before_export;
use crate::python::interp::release::release_pending;
use crate::python::interp::values::qualified_name;
use crate::python::protocol::exchange::Exchange;
use crate::python::protocol::sibling::SiblingTable;
use crate::python::protocol::{Import, dlpack};
use crate::python::route::{Route, type_info};
use crate::{CopyMode, Tensor};

pub(crate) enum Target<'a, 'py> {
    /// A framework's array, placed as the example is, if there is one.
    Framework(&'static Spec, Option<&'a Object<'py>>),
    /// Another library's tensor, through its exchange table.
    Table(Exchange),
    /// Another extension's `Tensor`.
    Sibling(&'static SiblingTable),
    /// Another library's array, through the `from_dlpack` of its array API namespace.
    Namespace(Object<'py>),
    Tensor,
}

impl<'a, 'py> Target<'a, 'py> {
    /// `to` is a framework's name, a module or array API namespace, or an example array.
    #[inline]
    pub(crate) fn chosen(to: &'a Object<'py>) -> PyResult<Self> {
        if let Ok(name) = to.cast::<PyString>() {
            return Ok(Self::Framework(name.to_cow()?.parse::<Framework>()?.spec(), None));
        }
        match Self::like(to)? {
            Self::Tensor if !matches!(type_info(to)?.route, Route::Own) => Self::of_namespace(to),
            target => Ok(target),
        }
    }

    fn of_namespace(namespace: &Object<'py>) -> PyResult<Self> {
        let py = namespace.py();
        let name = namespace.getattr_opt(intern!(py, "__name__"))?;
        let name: String = name.and_then(|name| name.extract().ok()).unwrap_or_default();
        // array-api-compat, which some libraries bundle, wraps a framework but makes its arrays.
        let library = name.rsplit_once("array_api_compat.").map_or(&*name, |(_, library)| library);
        if let Ok(framework) = library.parse::<Framework>() {
            Ok(Self::Framework(framework.spec(), None))
        } else if library == "dlferry" {
            Ok(Self::Tensor)
        } else if namespace.hasattr(intern!(py, "from_dlpack"))? {
            Ok(Self::Namespace(namespace.clone()))
        } else {
            bail!(
                NotATensor,
                "expected `to` to be a framework's name, its module, one of its arrays, or a \
                 namespace with from_dlpack, got {}",
                format!("{} {name}", qualified_name(&namespace.get_type())).trim_end()
            )
        }
    }

    #[inline]
    pub(crate) fn like(example: &'a Object<'py>) -> PyResult<Self> {
        let info = type_info(example)?;
        let method = || intern!(example.py(), "__array_namespace__");
        Ok(match (info.spec, info.route) {
            (Some(spec), _) => Self::Framework(spec, Some(example)),
            (None, Route::Table(table)) => Self::Table(table),
            (None, Route::Sibling(table)) => Self::Sibling(table),
            (None, Route::Protocol) if example.hasattr(method())? => {
                Self::Namespace(call_method(example, method(), Arguments::None)?)
            }
            _ => Self::Tensor,
        })
    }

    #[inline]
    pub(crate) fn spec(&self) -> Option<&'static Spec> {
        if let Self::Framework(spec, _) = self { Some(spec) } else { None }
    }

    /// Whether the tensor is known to be shared, without the cost of a plan.
    #[inline]
    pub(crate) fn surely_shares(&self, tensor: &Tensor, request: &Request) -> bool {
        let accepts = self.spec().map_or(&Accepts::UNKNOWN, |spec| &spec.accepts);
        Plan::is_needless(tensor, accepts, request)
    }

    #[inline(always)]
    pub(crate) fn plan(
        &self,
        py: Python<'py>,
        import: &Import,
        request: &Request,
    ) -> PyResult<Plan> {
        let dtype = request.dtype.unwrap_or(import.outline().dtype());
        let accepts = match self {
            Self::Framework(spec, example) => {
                let may_copy = request.copy != CopyMode::Never;
                spec.accepts_now(
                    &Delivery { py, tensor: import.outline(), example: *example, may_copy },
                    dtype,
                )?
            }
            Self::Tensor => &Accepts::ANYTHING,
            _ => &Accepts::UNKNOWN,
        };
        let Some(spec) = self.spec() else { return Ok(Plan::new(import, accepts, request)?) };
        // A missing framework is reported before the work of a copy, not after.
        spec.import(py)?;
        let Some(narrowing) = Narrowing::needed(py, spec, accepts, dtype)? else {
            return Ok(Plan::new(import, accepts, request)?);
        };
        narrowing.plan(import, accepts, request)
    }

    #[inline]
    pub(crate) fn convert(
        &self,
        py: Python<'py>,
        import: Import,
        request: &Request,
    ) -> PyResult<Object<'py>> {
        if import.is_plain() {
            self.convert_tensor(py, import.into_shared()?, request)
        } else {
            self.convert_by_plan(py, import, request)
        }
    }

    #[inline(always)]
    pub(crate) fn convert_tensor(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        request: &Request,
    ) -> PyResult<Object<'py>> {
        match *self {
            Self::Framework(spec, example) if shares_as_it_is(py, spec, &tensor, request) => {
                (spec.export)(py, tensor, example)
            }
            Self::Tensor if Plan::is_needless(&tensor, &Accepts::ANYTHING, request) => {
                Plan::debug_assert_empty(
                    || Some(tensor.clone().into()),
                    &Accepts::ANYTHING,
                    request,
                );
                tensor.into_pyobject(py)
            }
            _ => self.convert_by_plan(py, tensor.into(), request),
        }
    }

    #[inline(never)]
    fn convert_by_plan(
        &self,
        py: Python<'py>,
        import: Import,
        request: &Request,
    ) -> PyResult<Object<'py>> {
        release_pending(py);
        let plan = self.plan(py, &import, request)?;
        #[cfg(feature = "cudarc")]
        if plan.is_one_plain_copy(&import)
            && let Some(array) = super::own_copy::own_copy(py, self.spec(), import.outline())?
        {
            return Ok(array);
        }
        let tensor = plan.run(py, import)?;
        before_export(py, tensor.storage());
        match self {
            Self::Framework(spec, example) => {
                #[cfg(feature = "cudarc")]
                if plan.copies()
                    && let Some(array) = super::own_copy::own_copy(py, Some(spec), &tensor)?
                {
                    return Ok(array);
                }
                #[cfg(feature = "cudarc")]
                let tensor = super::fence::held_for(py, tensor, spec)?;
                (spec.export)(py, tensor, *example)
            }
            Self::Table(table) => table.export(py, tensor),
            Self::Sibling(table) => table.export(py, tensor),
            Self::Namespace(namespace) => {
                dlpack::from_dlpack(namespace, &tensor.into_pyobject(py)?)
            }
            Self::Tensor => tensor.into_pyobject(py),
        }
    }
}

/// Whether the tensor can go straight to the framework's `export`. Inlined, so that a framework
/// known at compile time leaves only its own checks.
#[inline(always)]
pub(crate) fn shares_as_it_is(
    py: Python<'_>,
    spec: &'static Spec,
    tensor: &Tensor,
    request: &Request,
) -> bool {
    let is_fixed = spec.accepts_when.is_none() && spec.missing_64_bit_setting.is_none();
    let shares = is_fixed && Plan::is_needless(tensor, &spec.accepts, request);
    if shares {
        release_pending(py);
        before_export(py, tensor.storage());
        Plan::debug_assert_empty(|| Some(tensor.clone().into()), &spec.accepts, request);
    }
    shares
}
