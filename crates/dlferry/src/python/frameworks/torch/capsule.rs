//! Reading a tensor through its `__dlpack__`: the way in for a subclass, and for a PyTorch that has
//! no exchange table.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::checks::{CONJUGATED, examine, refusal, shorten};
use super::memory::keep_memory;
use super::{Torch, cuda, version, with_findings};
use crate::error::error;
use crate::python::frameworks::spec::Object;
use crate::python::interp::values::per_axis;
use crate::python::protocol::{Import, Unshareable, dlpack};
use crate::storage::Storage;

/// `__dlpack__` does not check the negation bit and never allows grad, so both are seen to here.
#[cold]
pub(super) fn read_capsule(tensor: &Object<'_>) -> PyResult<Import> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    // Some subclasses, such as `ReadOnlyTensorWrapper`, refuse every question. The base class's
    // `__torch_function__` runs a function with their overrides turned off.
    let call = (wrap_pyfunction!(findings_of, py)?, PyTuple::empty(py), (tensor,));
    let findings = torch.exact_types[0].bind(py).call_method1("__torch_function__", call)?;
    let findings = findings.cast::<Findings>()?.get();
    let alias = findings.alias.as_ref().map(|alias| alias.bind(py));

    let has_own_export = overrides(torch, tensor, "__dlpack__")?;
    let can_intercept = has_own_export || overrides(torch, tensor, "__torch_function__")?;
    let mut exported = match alias {
        // A capsule holds its tensor, so an import of the original could not be stored on it.
        Some(alias) if !can_intercept => alias.clone(),
        _ if findings.requires_grad => tensor.call_method0("detach")?,
        // The subclass's own alias still lets it intercept the export. It may refuse to make one.
        _ if !has_own_export => tensor.call_method0("detach").unwrap_or_else(|_| tensor.clone()),
        _ => tensor.clone(),
    };
    if findings.unshareable == Some(CONJUGATED) {
        // Only for its description: `__dlpack__` refuses the tensor as it is.
        exported = exported.call_method0("conj")?;
    }
    let imported = match findings.gpu {
        Some(index) => cuda::on_device(py, index, || {
            dlpack::import_by_device(&exported, Some(cuda::current_stream))
        }),
        None => dlpack::import(&exported),
    };
    // A tracer can make the export itself fail, and the refusal then says more.
    let mut imported = imported.map_err(|error| match findings.refusal {
        Some(refusal) => error!(Unsupported, "{refusal}").into(),
        None => shorten(py, error),
    })?;
    if !has_own_export {
        // PyTorch 2.6 gives only a legacy capsule, though it lets all its memory be written.
        imported = imported.trusting_legacy_capsule();
        // Its capsule also replaces the strides of axes of length 1.
        imported.remember_strides(&findings.strides);
    }
    let loan =
        version::loan(alias.unwrap_or(tensor), &imported.descriptor(), findings.memory.clone());
    Ok(with_findings(tensor, imported.reporting_to(loan), findings.refusal, findings.unshareable))
}

/// Whether a class of the tensor other than `Tensor` and `Parameter` defines a method.
fn overrides(torch: &Torch, tensor: &Object<'_>, method: &str) -> PyResult<bool> {
    for class in tensor.get_type().mro() {
        if torch.exact_types.iter().any(|exact| class.is(exact)) {
            break;
        } else if class.getattr("__dict__")?.contains(method)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What must be known about a tensor before it is asked for a capsule.
#[pyclass(frozen, module = "dlferry")]
struct Findings {
    refusal: Option<&'static str>,
    unshareable: Option<Unshareable>,
    requires_grad: bool,
    gpu: Option<i32>,
    strides: Vec<isize>,
    /// Another tensor with the same memory and version counter.
    alias: Option<Py<PyAny>>,
    memory: Storage,
}

#[pyfunction]
fn findings_of(tensor: &Object<'_>) -> PyResult<Findings> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    let has = |property: &str| tensor.getattr(property)?.is_truthy();
    Ok(Findings {
        refusal: refusal(torch, tensor)?,
        unshareable: examine(torch, tensor)?,
        requires_grad: has("requires_grad")?,
        gpu: has("is_cuda")?.then(|| tensor.call_method0("get_device")?.extract()).transpose()?,
        strides: per_axis(&tensor.call_method0("stride")?)?,
        alias: version::alias_of(tensor).map(Bound::unbind),
        memory: keep_memory(torch, tensor).map_err(|error| shorten(py, error))?,
    })
}
