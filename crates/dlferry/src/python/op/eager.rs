//! Runs an operator on arrays that have memory.

use arrayvec::ArrayVec;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple, PyType};

use super::native::{Arguments, about_argument, is_same, mixed, spec_of};
use crate::error::bail;
use crate::op::call::{Call, Destination, Done, PerTensor, Work};
use crate::op::definition::{Definition, MAX_SCALARS, Number, NumberKind, ScalarParameter};
use crate::op::small;
use crate::python::direct::{borrow_if_small, share};
use crate::python::frameworks::numpy;
use crate::python::frameworks::spec::{Object, Spec};
use crate::python::import;
use crate::python::interp::release::release_pending;
use crate::python::interp::values::{qualified_name, shape_of};
use crate::python::route::type_info;
use crate::{DType, Operator, Tensor, num_threads};

/// A scalar argument, whose range is checked later.
#[inline(always)]
pub(super) fn number(parameter: &ScalarParameter, value: &Object<'_>) -> PyResult<Number> {
    let extract = |value: &Object<'_>| {
        Ok(match parameter.kind {
            NumberKind::Float => Number::Float(value.extract()?),
            NumberKind::Integer { .. } => Number::Integer(value.extract::<i64>()?.into()),
            NumberKind::Bool => Number::Bool(value.extract()?),
        })
    };
    let is_plain = value.is_exact_instance_of::<PyFloat>() || value.is_exact_instance_of::<PyInt>();
    let number = if is_plain {
        extract(value)
    } else {
        lossless(value, parameter.kind).and_then(|it| extract(&it))
    };
    number.map_err(|error| about_argument(value.py(), parameter.name, error))
}

/// What to read a number from. Refuses what would lose something on becoming a plain number.
fn lossless<'py>(value: &Object<'py>, kind: NumberKind) -> PyResult<Object<'py>> {
    static REAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static COMPLEX: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = value.py();
    let got = || qualified_name(&value.get_type());
    let spec = spec_of(value)?;
    if let Some(hooks) = spec.and_then(|it| it.operators.as_ref()) {
        if !hooks.has_scalar_arrays {
            let got = got();
            bail!(
                DType,
                "expected a number, got {got}, whose gradient would be lost; pass its item()"
            );
        }
        // Python takes no array for a bool, and only some for an integer, yet a traced call does.
        // A float must not come this way, since a tracer's `item` would drop its gradient.
        let rank = value.getattr_opt(intern!(py, "ndim"))?;
        if kind != NumberKind::Float && rank.map_or(Ok(false), |rank| rank.eq(0))? {
            return value.call_method0(intern!(py, "item"));
        }
    }
    if let Some(check) = spec.and_then(|it| it.check_constant) {
        check(value)?;
    }
    // Reading a subclass of `ndarray` refuses a mask or units, which `float` would drop.
    if spec.is_some_and(|it| it.name == numpy::SPEC.name)
        && type_info(value)?.is_array
        && numpy::Array::exact(value).is_none()
    {
        import::read(value)?;
    }
    // NumPy's complex scalars give their real part, with only a warning.
    if !value.is_instance(REAL.import(py, "numbers", "Real")?)?
        && value.is_instance(COMPLEX.import(py, "numbers", "Complex")?)?
    {
        bail!(DType, "expected a real number, got {}; pass its real part", got());
    }
    Ok(value.clone())
}

/// An input's values: its own memory if that has them, and otherwise a copy.
#[inline]
fn values_of(object: &Object<'_>) -> PyResult<Tensor> {
    match share(object) {
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyBufferError>(object.py()) => {
            // A capsule is spent by now, so the first error is the one to tell.
            import::read(object).and_then(|it| it.into_values(object.py())).map_err(|_| error)
        }
        shared => shared,
    }
}

pub(super) type Scalars = ArrayVec<Number, MAX_SCALARS>;

#[inline(always)]
pub(super) fn read_scalars(
    Arguments { function, values }: Arguments<'_, '_>,
    scalars: &mut Scalars,
) -> PyResult<()> {
    for parameter in function.scalars {
        scalars.push(number(parameter, &*values.get_borrowed_item(parameter.position)?)?);
    }
    Ok(())
}

/// Gives `work` the arguments as tensors and numbers.
#[inline(never)]
fn with_call(
    arguments: Arguments<'_, '_>,
    spec: Option<&Spec>,
    work: &mut dyn FnMut(Call<'_>) -> PyResult<()>,
) -> PyResult<()> {
    let py = arguments.values.py();
    let function = arguments.function;
    let mut scalars = Scalars::new();
    read_scalars(arguments, &mut scalars)?;
    let mut tensors = PerTensor::new();
    for (input, parameter) in arguments.inputs().zip(function.inputs()) {
        let tensor = input?.map(|input| values_of(&input)).transpose();
        tensors.push(tensor.map_err(|error| about_argument(py, parameter.name, error))?);
    }
    let mut inputs = PerTensor::new();
    inputs.extend(tensors.iter().map(Option::as_ref));
    work(Call { inputs: &inputs, scalars: &scalars, launch: &|work| launch(py, spec, work) })
}

fn launch<'a>(py: Python<'_>, spec: Option<&Spec>, work: Work<'a>) -> crate::Result<Done<'a>> {
    let limit = spec.and_then(|spec| (spec.operators.as_ref()?.most_threads)(py));
    let threads = num_threads().min(limit.unwrap_or(usize::MAX)).max(1);
    py.detach(|| work.run(threads))
}

/// The first input that is always there, whose kind of array the results are.
#[inline(always)]
fn example<'a, 'py>(
    Arguments { function, values }: Arguments<'a, 'py>,
) -> PyResult<(Borrowed<'a, 'py, PyAny>, &'static str)> {
    let input =
        &function.tensors[(0..function.reads).find(|&at| !function.is_optional(at)).unwrap_or(0)];
    Ok((values.get_borrowed_item(input.position)?, input.name))
}

/// The results as they are made.
struct Results<'a, 'py> {
    arguments: Arguments<'a, 'py>,
    made: PerTensor<Object<'py>>,
}

impl<'py> Results<'_, 'py> {
    #[inline(always)]
    fn keep(&mut self, result: Tensor) -> PyResult<()> {
        let (example, _) = example(self.arguments)?;
        self.made.push(result.into_like(&*example)?);
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self) -> PyResult<Object<'py>> {
        one_or_tuple(self.arguments.values.py(), &mut self.made)
    }
}

/// An operator's results as its caller gets them.
#[inline(always)]
pub(super) fn one_or_tuple<'py>(
    py: Python<'py>,
    arrays: &mut PerTensor<Object<'py>>,
) -> PyResult<Object<'py>> {
    match arrays.len() {
        1 => Ok(arrays.swap_remove(0)),
        _ => Ok(PyTuple::new(py, arrays.drain(..))?.into_any()),
    }
}

pub(super) type RunSmall = for<'py> fn(&Bound<'py, PyTuple>) -> PyResult<Option<Object<'py>>>;

/// The results, if the inputs are all small and plain. Each operator has its own copy of this, in
/// which its definition is a constant and most checks fold away.
pub(super) fn run_small<'py, O: Operator>(
    values: &Bound<'py, PyTuple>,
) -> PyResult<Option<Object<'py>>> {
    let arguments = Arguments { function: &O::DEFINITION.forward, values };
    let mut inputs = PerTensor::new();
    let mut scalars = Scalars::new();
    release_pending(values.py());
    // First, since it can run Python code.
    read_scalars(arguments, &mut scalars)?;
    for input in arguments.inputs() {
        match input?.map(borrow_if_small) {
            Some(None) => return Ok(None),
            small => inputs.push(small.flatten()),
        }
    }
    let mut results = Results { arguments, made: PerTensor::new() };
    let is_done = small::make(
        O::DEFINITION,
        &inputs,
        &scalars,
        #[inline(always)]
        |it| results.keep(it),
    )?;
    is_done.then(|| results.finish()).transpose()
}

/// The forward function's results, for any arrays.
#[inline(never)]
pub(super) fn run<'py>(
    definition: &Definition,
    arguments: Arguments<'_, 'py>,
    spec: Option<&Spec>,
    out: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    #[cfg(feature = "cudarc")]
    if super::cuda::is_chosen(definition, arguments, spec)? {
        let (example, name) = example(arguments)?;
        let out = out.map(|out| arrays_of_out(arguments, (&example, name), out)).transpose()?;
        return super::cuda::run(definition, arguments, spec, out.as_deref());
    }
    if let Some(out) = out {
        let (example, name) = example(arguments)?;
        return run_into(definition, arguments, (&example, name), out);
    }
    let mut results = Results { arguments, made: PerTensor::new() };
    let index = index_dtype(arguments, spec)?;
    with_call(arguments, spec, &mut |call| call.make(definition, index, |it| results.keep(it)))?;
    results.finish()
}

/// The widest dtype that the framework now has for indices, which must be known before the call so
/// that a core which is too long for it can be refused.
#[inline]
fn index_dtype(arguments: Arguments<'_, '_>, spec: Option<&Spec>) -> PyResult<DType> {
    let Arguments { function, values } = arguments;
    let results = &function.instances[0].forms[function.reads..];
    let is_narrow = match spec.and_then(|spec| spec.missing_64_bit_setting) {
        Some(missing) if results.iter().any(|it| it.holds_indices) => {
            missing(values.py())?.is_some()
        }
        _ => false,
    };
    Ok(if is_narrow { DType::INT32 } else { DType::INT64 })
}

/// One array for each result, of the example's framework.
fn arrays_of_out<'py>(
    arguments: Arguments<'_, 'py>,
    example: (&Object<'py>, &str),
    out: &Object<'py>,
) -> PyResult<Vec<Object<'py>>> {
    let count = arguments.function.outputs().len();
    let spec = spec_of(example.0)?;
    let is_listed = out.is_instance_of::<PyTuple>() || out.is_exact_instance_of::<PyList>();
    let arrays = if is_listed { out.extract()? } else { vec![out.clone()] };
    if arrays.len() != count {
        bail!(Argument, "argument 'out': expected a tuple of {count} arrays, got {}", arrays.len());
    }
    for array in &arrays {
        if !is_same(spec_of(array)?, spec) {
            return Err(mixed(example, (array, "out")));
        }
    }
    Ok(arrays)
}

#[inline(never)]
fn run_into<'py>(
    definition: &Definition,
    arguments: Arguments<'_, 'py>,
    example: (&Object<'py>, &str),
    out: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = out.py();
    let spec = spec_of(example.0)?;
    let arrays = arrays_of_out(arguments, example, out)?;
    let mut tensors = Vec::new();
    for array in &arrays {
        tensors.push(share(array).map_err(|error| about_argument(py, "out", error))?);
    }
    let tensors: Vec<_> = tensors.iter().collect();
    with_call(arguments, spec, &mut |call| Ok(call.write(definition, &tensors)?))?;
    one_or_tuple(py, &mut arrays.into_iter().collect())
}

pub(super) fn run_backward<'py>(
    arguments: Arguments<'_, 'py>,
    spec: Option<&Spec>,
    gradients: &[Object<'py>],
) -> PyResult<()> {
    let place = |gradient: &Object<'_>| match gradient.is_instance_of::<PyTuple>() {
        true => shape_of(gradient).map(Err),
        false => share(gradient).map(Ok),
    };
    let places = gradients.iter().map(place).collect::<PyResult<Vec<_>>>()?;
    let out: Vec<_> = (places.iter())
        .map(|place| match place {
            Ok(tensor) => Destination::Tensor(tensor),
            Err(shape) => Destination::Unwanted(shape),
        })
        .collect();
    with_call(arguments, spec, &mut |call| Ok(call.write_gradients(arguments.function, &out)?))
}
