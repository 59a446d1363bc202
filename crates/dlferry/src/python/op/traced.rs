//! What a framework's glue asks of an operator while it traces.

use pyo3::basic::CompareOp;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};

use super::eager::number;
use super::native::about_argument;
use crate::DType;
use crate::error::bail;
use crate::op::definition::{
    Comparison, Definition, Function, Gradient, Instance, Length, Number, NumberKind, Operation,
    ScalarParameter,
};
use crate::op::shapes::{Arithmetic, Lengths, Shapes};
use crate::python::frameworks::spec::Object;

/// The fields of `Definition` in `front.py`.
pub(super) fn describe<'py>(
    py: Python<'py>,
    definition: &Definition,
) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    let forward = &definition.forward;
    let dtypes: Vec<_> = forward.instances.iter().filter_map(|instance| instance.dtype).collect();
    let backward = match &definition.gradient {
        Gradient::Backward(backward) => Some(describe_function(py, definition, backward)?),
        _ => None,
    };
    fields.set_item("name", forward.name)?;
    fields.set_item("doc", definition.doc)?;
    fields.set_item("signature", definition.signature)?;
    fields.set_item("dtypes", dtypes)?;
    fields.set_item("widened_dtypes", widened_dtypes(forward))?;
    fields.set_item("has_cuda_body", !forward.cuda.is_empty())?;
    fields.set_item(
        "is_differentiable",
        !matches!(definition.gradient, Gradient::NotDifferentiable),
    )?;
    fields.set_item("forward", describe_function(py, definition, forward)?)?;
    fields.set_item("backward", backward)?;
    // The glue reads neither of these, but a traced graph depends on both.
    fields.set_item("tensor_dtypes", tensor_dtypes(forward))?;
    fields.set_item("dlferry_version", env!("CARGO_PKG_VERSION"))?;
    Ok(fields)
}

/// The dtypes of `T` that the function sees as `f32`, although they are narrower.
fn widened_dtypes(function: &Function) -> Vec<DType> {
    let generic = function.tensors.iter().position(|tensor| tensor.is_generic);
    let widened = |instance: &Instance| {
        let seen = instance.forms[generic?].dtype;
        instance.dtype.filter(|&held| held != seen)
    };
    function.instances.iter().filter_map(widened).collect()
}

/// The dtype of every tensor, for each dtype of `T` in turn.
fn tensor_dtypes(function: &Function) -> Vec<DType> {
    let of = |instance| {
        (0..function.tensors.len()).map(move |at| function.dtype(instance, at, DType::INT64))
    };
    function.instances.iter().flat_map(of).collect()
}

/// The inputs, the outputs and the scalars, each as the fields of its class in `front.py`.
fn describe_function<'py>(
    py: Python<'py>,
    definition: &Definition,
    function: &Function,
) -> PyResult<[Bound<'py, PyList>; 3]> {
    let [inputs, outputs, scalars] = [(); 3].map(|()| PyList::empty(py));
    for (at, (tensor, form)) in function.tensors.iter().zip(function.instances[0].forms).enumerate()
    {
        let fixed = Some(form.dtype).filter(|_| !tensor.is_generic);
        let name = tensor.name;
        let position = tensor.position;
        let rank = tensor.core.len();
        let fields =
            (name, position, rank, form.is_optional, fixed, tensor.origin, tensor.is_gradient);
        if at < function.reads { &inputs } else { &outputs }.append(fields)?;
    }
    let forward = &definition.forward;
    let conditions =
        definition.conditions.iter().flat_map(|condition| [&condition.0, &condition.2]);
    let lengths: Vec<_> = forward.tensors.iter().flat_map(|it| it.core).chain(conditions).collect();
    for ScalarParameter { name, position, kind, default } in function.scalars {
        let origin = forward.scalars.iter().position(|own| own.name == *name).unwrap_or(0);
        let kind = match kind {
            NumberKind::Float => "float",
            NumberKind::Integer { .. } => "int",
            NumberKind::Bool => "bool",
        };
        let default = default.map(|number| match number {
            Number::Float(value) => pyo3::types::PyFloat::new(py, value).into_any(),
            Number::Integer(value) => PyInt::new(py, value as i64).into_any(),
            Number::Bool(value) => pyo3::types::PyBool::new(py, value).to_owned().into_any(),
        });
        let is_length = lengths.iter().any(|length| names_scalar(length, origin));
        scalars.append((name, position, kind, default, origin, is_length))?;
    }
    Ok([inputs, outputs, scalars])
}

fn names_scalar(length: &Length, scalar: usize) -> bool {
    match *length {
        Length::Scalar(index) => index == scalar,
        Length::Computed(a, _, b) => names_scalar(a, scalar) || names_scalar(b, scalar),
        _ => false,
    }
}

pub(super) fn scalar_bits(parameter: &ScalarParameter, value: &Object<'_>) -> PyResult<i64> {
    let number = number(parameter, value)?;
    parameter.check(number)?;
    Ok(if let Number::Float(value) = number {
        value.to_bits() as i64
    } else {
        number.integer() as i64
    })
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
    let instance = function.instance(dtypes.collect::<PyResult<Vec<_>>>()?.into_iter())?;
    for parameter in function.scalars {
        let value = values.get_item(parameter.position)?;
        if value.is_instance_of::<PyInt>() && matches!(parameter.kind, NumberKind::Integer { .. }) {
            scalar_bits(parameter, &value)?;
        }
    }
    let given: Vec<_> = inputs.iter().map(|input| Some(&input.as_ref()?.0[..])).collect();
    let scalar = |index: usize| values.get_item(function.scalars[index].position);
    let arithmetic = Symbolic(arithmetic);
    let mut shapes = Shapes::new((definition, &arithmetic), &given, &scalar);
    let mut leading = Lengths::new();
    shapes.check(&mut leading)?;
    let known: Vec<_> = given.iter().map(|shape| shape.map(known_lengths)).collect();
    let outline = |(at, result)| {
        let dtype = function.dtype(instance, at, index);
        function.check_room_for_indices(at, dtype, known.iter().map(Option::as_deref))?;
        let mut shape = leading.clone();
        shapes.append_core(result, &mut shape)?;
        Ok((PyTuple::new(py, shape)?, dtype))
    };
    (function.reads..).zip(function.outputs()).map(outline).collect()
}

/// The lengths, with 1 for each that is symbolic. Asking for such a length's value would fix it.
fn known_lengths(shape: &[Object<'_>]) -> Vec<usize> {
    let known = |length: &Object<'_>| length.cast::<PyInt>().ok()?.extract().ok();
    shape.iter().map(|length| known(length).unwrap_or(1)).collect()
}
