//! TensorFlow.
//!
//! On a GPU it orders work on a stream of its own, which it never names. An export blocks until the
//! device is idle, but an import waits for nothing. It calls a deleter when the last tensor dies,
//! with its kernels still queued.
//!
//! Source: `tensorflow/c/eager/dlpack.cc`, and `TFE_TensorHandleDevicePointer` in `c_api.cc` there.

use pyo3::intern;
use pyo3::prelude::*;

use super::accepts::{Accepts, Alignment, COMMON, Devices, Layouts, STANDARD};
use super::spec::{Class, Object, Reader, Recognised, Spec, module_named};
use crate::error::bail;
use crate::python::interp::release::DetachingFramework;
use crate::python::protocol::{Import, capsule, dlpack};
use crate::storage::ALIGNMENT;
use crate::{DType, Tensor};

pub(super) const SPEC: Spec = Spec {
    aliases: &["tf"],
    accepts: Accepts {
        title: "TensorFlow",
        dtypes: Some(&[COMMON, STANDARD, &[DType::BFLOAT16]]),
        layouts: Layouts::RowMajor,
        // TensorFlow 2.22 imports memory that is aligned to less, and its first operation on it
        // aborts the process.
        alignment: Alignment::Bytes { host: ALIGNMENT, device: 16 },
        loses_read_only: true,
        devices: Devices::AllButPinnedAndManaged,
        needs_clean_bools: true,
        needs_private_memory: true,
        ..Accepts::FRAMEWORK
    },
    releases_detached: true,
    recognise,
    work_stream: Some(|_, _| Ok(None)),
    #[cfg(feature = "op")]
    check_constant: Some(check_constant),
    ..Spec::new("tensorflow", module_named!("tensorflow"), export)
};

fn recognise(class: &Class<'_>) -> PyResult<Option<Recognised>> {
    if !class.is_from("tensorflow") {
        return Ok(None);
    }
    let is_variable = class.class.hasattr("read_value")?;
    Ok(Some(Recognised::array(&SPEC, is_variable.then_some(Reader::new(read_variable)))))
}

/// A variable is read through the tensor that is its present value.
fn read_variable(variable: &Object<'_>) -> PyResult<Import> {
    Ok(dlpack::import(&variable.call_method0("read_value")?)?.into())
}

fn check_constant(array: &Object<'_>) -> PyResult<()> {
    let py = array.py();
    let tensorflow = SPEC.import(py)?;
    let remedy = if !tensorflow.call_method0("executing_eagerly")?.is_truthy()? {
        "one may be taken of a tf.function; call the operator outside it, or through \
         tf.numpy_function, whose results are constants"
    } else {
        // Converting a variable reads it, which is when a tape starts to watch it.
        match is_watched(&tensorflow.call_method1("convert_to_tensor", (array,))?) {
            Ok(false) => return Ok(()),
            Ok(true) => {
                "a tape or an accumulator is watching this tensor; pass tf.stop_gradient of it if \
                 the results may be constants"
            }
            Err(_) => {
                "this release does not tell whether one is being taken; pass NumPy arrays if the \
                 results may be constants"
            }
        }
    };
    bail!(Unsupported, "TensorFlow cannot take an operator's gradient, and {remedy}")
}

/// Whether a tape or a forward accumulator on this thread would record an operation on the tensor.
/// TensorFlow has no public way to ask. This private one was tested on 2.22.
fn is_watched(tensor: &Object<'_>) -> PyResult<bool> {
    let module = tensor.py().import("tensorflow.python.ops.gradients_util")?;
    module.call_method1("PossibleTapeGradientTypes", ([tensor],))?.is_truthy()
}

/// It takes only a bare, legacy capsule.
fn export<'py>(py: Python<'py>, tensor: Tensor, _: Option<&Object<'py>>) -> PyResult<Object<'py>> {
    if tensor.device().has_streams() {
        py.detach(|| tensor.block_until_ready())?;
    }
    let experimental = SPEC.import(py)?.getattr(intern!(py, "experimental"))?;
    dlpack::from_dlpack(
        &experimental.getattr(intern!(py, "dlpack"))?,
        &capsule::legacy::<DetachingFramework>(py, tensor)?,
    )
}
