//! What a framework's glue asks of an operator while it traces.

use pyo3::basic::CompareOp;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use super::arguments::{about_argument, number};
use crate::DType;
use crate::error::bail;
use crate::op::definition::not_on_gpu;
use crate::op::definition::{
    Comparison, Definition, Function, Gradient, Instance, Length, Operation, ScalarKind,
    ScalarParameter, ScalarValue, Slot, TensorParameter,
};
use crate::op::family::MEMBERS;
use crate::op::shapes::{Arithmetic, Shapes};
use crate::python::frameworks::spec::Object;

/// The fields of `Definition` in `front.py`.
pub(super) fn describe<'py>(
    py: Python<'py>,
    definition: &Definition,
) -> PyResult<Bound<'py, PyDict>> {
    let forward = &definition.forward;
    let mut families = Vec::new();
    for (number, function) in definition.derivatives().iter().enumerate() {
        let (family, member) = (number / MEMBERS.len(), number % MEMBERS.len());
        let Some(function) = function else { continue };
        let name = format!("{}{}", "derived_".repeat(family), MEMBERS[member].name);
        let [inputs, outputs, scalars] = describe_function(py, definition, function)?;
        families.resize(family + 1, Vec::new());
        families[family].push((number, name, inputs, outputs, scalars));
    }
    // For each dtype of `T`, the dtype that the function sees in each tensor.
    let seen =
        |instance: &Instance| instance.forms.iter().map(|form| form.dtype).collect::<Vec<_>>();
    let instances: Vec<_> = forward.instances.iter().map(|it| (it.dtype, seen(it))).collect();
    let fields = PyDict::new(py);
    fields.set_item("name", forward.name)?;
    fields.set_item("doc", definition.doc)?;
    fields.set_item("signature", definition.signature)?;
    fields.set_item("instances", instances)?;
    fields.set_item("has_cuda_body", definition.has_cuda_body())?;
    fields.set_item("has_kernels", definition.gpu.is_ok())?;
    fields.set_item(
        "gpu_refusal",
        definition.why_not_on_gpu().map(|it| not_on_gpu(it).to_string()),
    )?;
    fields.set_item(
        "is_differentiable",
        !matches!(definition.gradient, Gradient::NotDifferentiable),
    )?;
    fields.set_item("forward", describe_function(py, definition, forward)?)?;
    fields.set_item("families", families)?;
    fields.set_item("is_derived", matches!(definition.gradient, Gradient::Derived))?;
    fields.set_item("remedy", definition.remedy())?;
    // The glue does not read this, but a traced graph depends on it.
    fields.set_item("dlferry_version", env!("CARGO_PKG_VERSION"))?;
    Ok(fields)
}

/// The inputs, the outputs and the scalars, each as the fields of its class in `front.py`.
fn describe_function<'py>(
    py: Python<'py>,
    definition: &Definition,
    function: &Function,
) -> PyResult<[Bound<'py, PyList>; 3]> {
    let [inputs, outputs, scalars] = [(); 3].map(|()| PyList::empty(py));
    for (tensor, form) in function.tensors.iter().zip(function.instances[0].forms) {
        let TensorParameter { name, position, core, is_generic, origin, slot } = *tensor;
        let slot = slot.map(|slot| match slot {
            Slot::Results => "g",
            Slot::Inputs => "u",
            Slot::Saved => "v",
        });
        let dtype = Some(form.dtype).filter(|_| !is_generic);
        let axis = |length: &Length| match *length {
            Length::Axis(axis) => Some(definition.axes[axis]),
            _ => None,
        };
        let fields = (
            name,
            position,
            core.len(),
            form.is_optional,
            dtype,
            origin,
            slot,
            form.holds_indices,
            PyTuple::new(py, core.iter().map(axis))?,
        );
        if form.is_written { &outputs } else { &inputs }.append(fields)?;
    }
    let forward = &definition.forward;
    let conditions = definition.conditions.iter().flat_map(|it| [&it.0, &it.2]);
    let lengths = forward.tensors.iter().flat_map(|it| it.core).chain(conditions);
    let names: Vec<_> = lengths.flat_map(|length| length.names()).collect();
    for ScalarParameter { name, position, kind, is_optional, default } in function.scalars {
        let origin = forward.scalars.iter().position(|own| own.name == *name).unwrap_or(0);
        let default = default.map(|number| match (number, kind) {
            (ScalarValue::Float(value), _) => value.into_bound_py_any(py),
            (ScalarValue::Bool(value), _) => value.into_bound_py_any(py),
            (_, ScalarKind::Choice(names)) => {
                names.get(number.integer() as usize).into_bound_py_any(py)
            }
            _ => (number.integer() as i64).into_bound_py_any(py),
        });
        let choices = if let ScalarKind::Choice(names) = kind { *names } else { &[] };
        let kind = match kind {
            ScalarKind::Choice(_) => "str",
            ScalarKind::Float => "float",
            ScalarKind::Integer { .. } => "int",
            ScalarKind::Bool => "bool",
        };
        let is_length = names.iter().any(|it| matches!(*it, Length::Scalar(own) if own == origin));
        scalars.append((
            name,
            position,
            kind,
            default.transpose()?,
            origin,
            is_length,
            is_optional,
            PyTuple::new(py, choices)?,
        ))?;
    }
    Ok([inputs, outputs, scalars])
}

/// The workspace that a function's kernels need for row-major buffers, whether or not those hold aligned packs.
#[cfg(feature = "cudarc")]
pub(super) fn workspace_bytes(
    definition: &Definition,
    number: Option<usize>,
    tensors: &[Option<(Vec<usize>, DType, bool)>],
    bits: &[Option<i64>],
) -> crate::Result<usize> {
    use crate::engine::walk::Role;
    use crate::op::gpu::{GpuCall, GpuScalar};
    use crate::op::host::Operand;

    let function =
        number.map_or(Ok(&definition.forward), |number| definition.derivative(number))?;
    if !function.cuda.is_empty() || tensors.len() != function.tensors.len() {
        return Ok(0);
    }
    let instance = function.instance(|at| Some(tensors[at].as_ref()?.1))?;
    // Only an integer that sets a length matters.
    let scalar = |bits: &Option<i64>| match *bits {
        Some(bits) => GpuScalar::OnHost(ScalarValue::Integer(bits.into())),
        None => GpuScalar::OnDevice(std::ptr::null(), DType::INT64),
    };
    let scalars: &Vec<_> = &bits.iter().map(scalar).collect();
    let bytes_for = |is_aligned: bool| {
        let mut operands = Vec::new();
        for tensor in tensors {
            operands.push(tensor.as_ref().map(|(shape, dtype, is_wanted)| Operand {
                data: std::ptr::without_provenance_mut(if is_aligned {
                    256
                } else {
                    dtype.itemsize()
                }),
                strides: None,
                role: if *is_wanted { Role::Write } else { Role::Discard },
                ..Operand::discarded(*dtype, shape)
            }));
        }
        GpuCall {
            definition,
            function,
            instance,
            operands: &operands,
            scalars,
            is_deterministic: false,
            liveness: dlferry_kernel::launch::Liveness::ALWAYS,
        }
        .workspace_bytes()
    };
    Ok(bytes_for(true)?.max(bytes_for(false)?))
}

/// A framework's lengths. The object has what Python's operators cannot do with them.
struct Symbolic<'py>(Object<'py>);

impl<'py> Arithmetic for Symbolic<'py> {
    type Length = Object<'py>;
    type Error = PyErr;

    fn literal(&self, value: usize) -> Object<'py> {
        PyInt::new(self.0.py(), value).into_any()
    }

    fn apply(
        &self,
        a: &Object<'py>,
        operation: Operation,
        b: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        match operation {
            Operation::Add => a.add(b),
            Operation::Subtract => a.sub(b),
            Operation::Multiply => a.mul(b),
            Operation::Divide => a.floor_div(b),
            Operation::Min => self.0.call_method1("min", (a, b)),
            Operation::Max => self.0.call_method1("max", (a, b)),
        }
    }

    fn holds(&self, a: &Object<'py>, comparison: Comparison, b: &Object<'py>) -> PyResult<bool> {
        let comparison = match comparison {
            Comparison::Less => CompareOp::Lt,
            Comparison::AtMost => CompareOp::Le,
            Comparison::Equal => CompareOp::Eq,
            Comparison::AtLeast => CompareOp::Ge,
            Comparison::Greater => CompareOp::Gt,
        };
        self.0
            .call_method1(intern!(a.py(), "holds"), (a.rich_compare(b, comparison)?,))?
            .is_truthy()
    }

    fn is_one(&self, length: &Object<'py>) -> PyResult<bool> {
        let condition = length.rich_compare(1, CompareOp::Eq)?;
        self.0.call_method1(intern!(length.py(), "is_known"), (condition,))?.is_truthy()
    }

    fn known(&self, length: &Object<'py>) -> usize {
        length.cast::<PyInt>().ok().and_then(|length| length.extract().ok()).unwrap_or(1)
    }

    fn show(&self, length: &Object<'py>) -> String {
        length.to_string()
    }
}

pub(super) fn results<'py>(
    definition: &Definition,
    arithmetic: Object<'py>,
    inputs: &[Option<(Vec<Object<'py>>, Object<'py>)>],
    values: &Bound<'py, PyTuple>,
    index: DType,
) -> PyResult<Vec<(Bound<'py, PyTuple>, DType)>> {
    let py = values.py();
    let function = &definition.forward;
    if inputs.len() != function.reads {
        bail!(Argument, "expected {} inputs, got {}", function.reads, inputs.len());
    }
    let dtypes = inputs.iter().zip(function.inputs()).map(|(input, parameter)| {
        let dtype = input.as_ref().map(|(_, dtype)| dtype.extract::<DType>()).transpose();
        dtype.map_err(|error| about_argument(py, parameter.name, error))
    });
    let dtypes = dtypes.collect::<PyResult<Vec<_>>>()?;
    let instance = function.instance(|at| dtypes[at])?;
    for parameter in function.scalars {
        let value = values.get_item(parameter.position)?;
        if value.is_instance_of::<PyInt>() && matches!(parameter.kind, ScalarKind::Integer { .. }) {
            number(parameter, &value)?;
        }
    }
    let given: Vec<_> = inputs.iter().map(|input| Some(&input.as_ref()?.0[..])).collect();
    let scalar = &|index: usize| values.get_item(function.scalars[index].position);
    let arithmetic = &Symbolic(arithmetic);
    let mut results = Vec::new();
    let shapes = Shapes { definition, function, arithmetic, given: &given, scalar };
    shapes.plan(
        instance,
        |_| index,
        |_, dtype, shape| {
            results.push((PyTuple::new(py, shape)?, dtype));
            Ok(())
        },
    )?;
    Ok(results)
}
