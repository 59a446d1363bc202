//! Carrying out a conversion.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::numpy::NumPy;
use super::plan::{Obstacle, Plan, Request, needs_no_plan};
use super::{Framework, arrow, device, numpy, torch};
use crate::python::capsule;
use crate::python::class::PyTensor;
use crate::python::copy::detach_if_large;
use crate::python::exchange::Exchange;
use crate::python::release::Interpreter;
use crate::python::route::{Route, kind_of};
use crate::python::runtime::{Arguments, call_method, call_with};
use crate::python::stream::export_to_sibling;
use crate::{CopyMode, DType, Packing, Tensor};

/// The kind of object that a conversion makes.
#[derive(Clone)]
pub(in crate::python) enum Target<'py> {
    Framework(Framework),
    /// A `pyarrow.Array`, for a tensor of one axis.
    ArrowArray,
    /// Another library's tensor, through its exchange table.
    Table(Exchange),
    /// Another extension's `Tensor`, through its private table.
    Sibling(Exchange),
    /// Another library's array, through the `from_dlpack` of its array API namespace.
    Namespace(Bound<'py, PyAny>),
    Tensor,
}

impl<'py> Target<'py> {
    #[inline]
    pub(in crate::python) fn like(example: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, kind) = (example.py(), kind_of(example)?);
        Ok(match (kind.framework, kind.route) {
            (Some(Framework::PyArrow), _) if arrow::is_array(example)? => Self::ArrowArray,
            (Some(framework), _) => Self::Framework(framework),
            (None, Route::Table(table)) => Self::Table(table),
            (None, Route::Sibling(table)) => Self::Sibling(table),
            (None, Route::Protocol) => {
                let method = intern!(py, "__array_namespace__");
                if example.hasattr(method)? {
                    Self::Namespace(call_method(example, method, Arguments::None)?)
                } else {
                    Self::Tensor
                }
            }
            _ => Self::Tensor,
        })
    }

    pub(in crate::python) fn framework(&self) -> Option<Framework> {
        match self {
            Self::Framework(framework) => Some(*framework),
            Self::ArrowArray => Some(Framework::PyArrow),
            _ => None,
        }
    }

    fn plan(&self, py: Python<'py>, tensor: &mut Tensor, request: &Request) -> PyResult<Plan> {
        let is_column = matches!(self, Self::ArrowArray) && tensor.ndim() == 1;
        let request = Request { contiguous: request.contiguous || is_column, ..*request };
        let mut plan = Plan::new(py, tensor, self.framework(), &request)?;
        // Nothing is known of another library, and some ignore the mark.
        if matches!(self, Self::Table(_) | Self::Sibling(_) | Self::Namespace(_))
            && tensor.is_read_only()
            && !tensor.is_empty()
        {
            plan.obstacle.get_or_insert(Obstacle::ReadOnly);
        }
        Ok(plan)
    }

    /// Why the conversion would copy, if it would.
    pub(in crate::python) fn reason_to_copy(
        &self,
        py: Python<'py>,
        tensor: &Tensor,
        request: &Request,
    ) -> PyResult<Option<String>> {
        let mut download = None;
        if let Some(framework) = self.framework() {
            framework.import(py)?;
            download = device::reason_to_download(framework, tensor)?;
        }
        let plan = self.plan(py, &mut tensor.clone(), request)?;
        Ok(download.or_else(|| reason(self.framework(), tensor, &plan)))
    }

    pub(in crate::python) fn convert(
        &self,
        py: Python<'py>,
        mut tensor: Tensor,
        request: &Request,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Self::Framework(framework) = self {
            return to_framework(py, tensor, *framework, request);
        }
        if matches!(self, Self::ArrowArray) && !tensor.device().is_cpu() {
            let (tensor, request) = device::place(py, tensor, Framework::PyArrow, *request)?;
            return self.convert(py, tensor, &request);
        }
        let plan = self.plan(py, &mut tensor, request)?;
        let tensor = copy_as_planned(py, tensor, self.framework(), &plan, request)?;
        match self {
            Self::ArrowArray if tensor.ndim() == 1 => arrow::export_array(py, tensor),
            Self::ArrowArray => to_framework(py, tensor, Framework::PyArrow, &Request::default()),
            Self::Table(table) => {
                table.await_on_current_stream(py, &tensor)?;
                table.wrap(py, tensor.into_dlpack_for::<Interpreter>(0))
            }
            Self::Sibling(table) => table.wrap(py, export_to_sibling(tensor)),
            Self::Namespace(namespace) => from_dlpack(namespace, &tensor.into_pyobject(py)?),
            _ => tensor.into_pyobject(py),
        }
    }
}

/// Inlined, so that a framework known at compile time leaves only its own checks.
#[inline(always)]
pub(in crate::python) fn to_framework<'py>(
    py: Python<'py>,
    tensor: Tensor,
    framework: Framework,
    request: &Request,
) -> PyResult<Bound<'py, PyAny>> {
    if needs_no_plan(&tensor, framework, request) {
        export(py, tensor, framework)
    } else {
        to_framework_by_plan(py, tensor, framework, request)
    }
}

/// Shares an ordinary NumPy array through the framework's own function for those. PyArrow's is
/// quicker than its DLPack import, and PyTorch's spares a queued release. Whatever that function
/// refuses goes the usual way.
#[inline]
pub(in crate::python) fn by_from_numpy<'py>(
    source: &Bound<'py, PyAny>,
    framework: Framework,
    request: &Request,
) -> Option<Bound<'py, PyAny>> {
    let from_numpy = match framework {
        _ if request.dtype.is_some() || request.copy == CopyMode::Always => return None,
        Framework::Torch => torch::from_numpy,
        Framework::PyArrow => arrow::from_numpy,
        _ => return None,
    };
    NumPy::dtype_if_ordinary(source).filter(|dtype| framework.accepts().has(*dtype))?;
    call_with(from_numpy(source.py()).ok()?, source).ok()
}

#[inline(never)]
fn to_framework_by_plan<'py>(
    py: Python<'py>,
    mut tensor: Tensor,
    framework: Framework,
    request: &Request,
) -> PyResult<Bound<'py, PyAny>> {
    let mut request = *request;
    if !tensor.device().is_cpu() {
        (tensor, request) = device::place(py, tensor, framework, request)?;
    }
    let request = &request;
    let plan = Plan::new(py, &mut tensor, Some(framework), request)?;
    if plan.obstacle.is_some()
        || request.copy == CopyMode::Always
        || framework.accepts().copies_host.is_some()
    {
        // A missing framework is reported before the work of a copy, not after.
        framework.import(py)?;
        tensor = copy_as_planned(py, tensor, Some(framework), &plan, request)?;
    }
    export(py, tensor, framework)
}

#[inline(always)]
fn export(py: Python<'_>, tensor: Tensor, framework: Framework) -> PyResult<Bound<'_, PyAny>> {
    match framework {
        Framework::NumPy => numpy::export(py, tensor),
        Framework::Torch => torch::export(py, tensor),
        _ => export_by_protocol(py, tensor, framework),
    }
}

/// Why the framework's own import copies, if it does.
fn own_copy(framework: Option<Framework>, tensor: &Tensor) -> Option<&'static str> {
    framework?.accepts().copies_host.filter(|_| tensor.device().is_host() && !tensor.is_empty())
}

fn reason(framework: Option<Framework>, tensor: &Tensor, plan: &Plan) -> Option<String> {
    let title = framework.map_or("the other library", |framework| framework.accepts().title);
    plan.obstacle
        .map(|obstacle| obstacle.reason(title))
        .or_else(|| own_copy(framework, tensor).map(str::to_owned))
}

fn copy_as_planned(
    py: Python<'_>,
    tensor: Tensor,
    framework: Option<Framework>,
    plan: &Plan,
    request: &Request,
) -> PyResult<Tensor> {
    if request.copy == CopyMode::Never {
        request.copy.decide(&tensor, reason(framework, &tensor, plan).as_deref())?;
    }
    let is_forced = request.copy == CopyMode::Always && own_copy(framework, &tensor).is_none();
    if plan.obstacle.is_none() && !is_forced {
        return Ok(tensor);
    }
    if !tensor.device().is_host() {
        return device::copy(py, &tensor, plan, request.saturate);
    }
    Ok(detach_if_large(py, tensor.nbytes(), || plan.copy(&tensor, request.saturate))?)
}

fn export_by_protocol(
    py: Python<'_>,
    tensor: Tensor,
    framework: Framework,
) -> PyResult<Bound<'_, PyAny>> {
    let module = framework.import(py)?;
    match framework {
        Framework::PyArrow => arrow::export(py, tensor),
        Framework::TensorFlow => {
            let capsule = capsule::legacy(
                py,
                tensor.into_dlpack_legacy_for::<Interpreter>(CopyMode::Never)?,
            )?;
            let dlpack =
                module.getattr(intern!(py, "experimental"))?.getattr(intern!(py, "dlpack"))?;
            from_dlpack(&dlpack, &capsule)
        }
        // Its `from_dlpack` narrows `float64`, and its constructor does not if told.
        Framework::Mlx if tensor.dtype() == DType::FLOAT64 => {
            let dtype = [("dtype", module.getattr("float64")?)].into_py_dict(py)?;
            module.call_method("array", (PyTensor::for_reader(py, tensor)?,), Some(&dtype))
        }
        Framework::CuPy if tensor.device().is_host() => {
            module.call_method1("asarray", (numpy::export(py, tensor)?,))
        }
        // Planned only for a release that cannot import the packed form.
        Framework::Jax if tensor.packing() == Packing::Padded => {
            let jax = py.import("jax")?;
            let cpu = jax.call_method1("devices", ("cpu",))?.get_item(0)?;
            jax.call_method1("device_put", (numpy::export(py, tensor)?, cpu))
        }
        Framework::Jax | Framework::Mlx => {
            from_dlpack(&module, PyTensor::for_reader(py, tensor)?.as_any())
        }
        _ => from_dlpack(&module, &tensor.into_pyobject(py)?),
    }
}

fn from_dlpack<'py>(
    namespace: &Bound<'py, PyAny>,
    producer: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    call_method(namespace, intern!(namespace.py(), "from_dlpack"), Arguments::One(producer))
}
