//! Reads the arguments of an operator's call: its framework, its scalars and its arrays.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyList, PyRange, PyString, PyTuple, PyType};

use crate::error::bail;
use crate::op::definition::{Function, ScalarKind, ScalarParameter, ScalarValue};
use crate::op::host::PerTensor;
use crate::python::direct::Argument;
use crate::python::frameworks::numpy;
use crate::python::frameworks::spec::{Dispatch, Object, Spec};
use crate::python::frameworks::torch::ignoring_autograd;
use crate::python::import;
use crate::python::interp::values::{prefixed, qualified_name};
use crate::python::route::type_info;

/// A function's arguments, in the order of its parameters.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a, 'py> {
    pub function: &'static Function,
    pub values: &'a Bound<'py, PyTuple>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    /// The input with that index, or `None` if it is optional and is left out.
    #[inline(always)]
    pub fn input(self, at: usize) -> PyResult<Option<Borrowed<'a, 'py, PyAny>>> {
        let value = self.values.get_borrowed_item(self.function.tensors[at].position)?;
        Ok(Some(value).filter(|value| !(value.is_none() && self.function.is_optional(at))))
    }

    /// The inputs that are present, each with its name.
    #[inline(always)]
    pub fn present(self) -> impl Iterator<Item = (Borrowed<'a, 'py, PyAny>, &'static str)> {
        let parameters = self.function.inputs().iter().enumerate();
        parameters.filter_map(move |(at, input)| Some((self.input(at).ok()??, input.name)))
    }

    /// The framework of the call, and whether the inputs are all its own arrays. Numbers and lists go
    /// with any framework that has glue, and so do NumPy's arrays with a framework that takes them.
    #[inline(always)]
    pub fn framework(self) -> PyResult<(Option<&'static Spec>, bool)> {
        let mut first = None;
        let mut is_uniform = true;
        for at in 0..self.function.reads {
            if let Some(input) = self.input(at)? {
                is_uniform &= first.get_or_insert(input).get_type_ptr() == input.get_type_ptr();
            }
        }
        for parameter in self.function.scalars {
            let value = self.values.get_borrowed_item(parameter.position)?;
            is_uniform &= is_constant(&value);
        }
        if let (true, Some(first)) = (is_uniform, first)
            && let spec @ Some(_) = spec_of(&first)?
        {
            return Ok((spec, true));
        }
        self.framework_of_mixed()
    }

    #[inline(never)]
    fn framework_of_mixed(self) -> PyResult<(Option<&'static Spec>, bool)> {
        let is_numpy = |spec: Option<&Spec>| spec.is_some_and(|spec| spec.name == numpy::SPEC.name);
        let hooks = |spec: Option<&'static Spec>| spec?.operators.as_ref();
        let mut arrays = PerTensor::new();
        for (input, name) in self.present() {
            let is_list = input.is_instance_of::<PyList>() || input.is_instance_of::<PyTuple>();
            let is_number = input.is_instance_of::<PyInt>()
                || input.is_instance_of::<PyFloat>()
                || input.is_instance_of::<PyComplex>();
            let spec = spec_of(&input)?;
            // NumPy's scalars are numbers to the other frameworks.
            let is_array = spec
                .map_or(!is_list && !is_number && !input.is_instance_of::<PyRange>(), |_| {
                    !is_numpy(spec) || type_info(&input).is_ok_and(|info| info.is_array)
                });
            arrays.extend(is_array.then_some((input, name, spec)));
        }
        let mut are_all_own = arrays.len() == self.present().count();
        if let Some(&(leader, leader_name, spec)) = arrays.iter().find(|it| !is_numpy(it.2)) {
            for &(array, name, own) in &arrays {
                if is_numpy(own) && hooks(spec).is_some_and(|hooks| hooks.takes_numpy) {
                    are_all_own = false;
                } else if array.get_type_ptr() != leader.get_type_ptr() {
                    let mut pair = [(&*leader, leader_name), (&*array, name)];
                    pair.sort_by_key(|it| self.present().position(|(_, name)| name == it.1));
                    expect_same_framework(pair[0], pair[1])?;
                }
            }
            return Ok((spec, are_all_own));
        }
        // A traced scalar makes the call its framework's, although every tensor is a constant.
        for parameter in self.function.scalars {
            let spec = spec_of(&*self.values.get_borrowed_item(parameter.position)?)?;
            if let Some(hooks) = hooks(spec).filter(|hooks| hooks.takes_numpy)
                && (hooks.dispatch)(&[], self.values, None)? == Dispatch::Traced
            {
                return Ok((spec, false));
            }
        }
        numpy::SPEC.import(self.values.py())?;
        Ok((Some(&numpy::SPEC), are_all_own))
    }

    /// Whether the function takes the inputs' dtypes as they are.
    pub fn have_accepted_dtypes(self) -> bool {
        let dtype = |at| {
            let input = self.input(at).ok()??;
            Some(ignoring_autograd(|| Argument::input(&input)).ok()?.dtype())
        };
        let dtypes: PerTensor<_> = (0..self.function.reads).map(dtype).collect();
        self.function.find_instance(|at| dtypes[at]).is_some()
    }

    /// The arrays of `out=`: one for each result, and of the inputs' framework.
    pub fn out(self, out: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        let count = self.function.outputs().len();
        let is_listed = out.is_instance_of::<PyTuple>() || out.is_exact_instance_of::<PyList>();
        let arrays = if is_listed { out.extract()? } else { vec![out.clone()] };
        if arrays.len() != count {
            bail!(
                Argument,
                "argument 'out': expected a tuple of {count} arrays, got {}",
                arrays.len()
            );
        }
        if let Some((first, name)) = self.present().next() {
            for array in &arrays {
                expect_same_framework((&first, name), (array, "out"))?;
            }
        }
        Ok(arrays)
    }
}

#[inline(always)]
fn spec_of(object: &Object<'_>) -> PyResult<Option<&'static Spec>> {
    match numpy::Array::exact(object) {
        Some(_) => Ok(Some(&numpy::SPEC)),
        None => Ok(type_info(object)?.spec),
    }
}

/// Fails unless two arguments, each given with its name, are of one framework.
#[inline(never)]
fn expect_same_framework(first: (&Object<'_>, &str), second: (&Object<'_>, &str)) -> PyResult<()> {
    if spec_of(first.0)?.map(|spec| spec.name) == spec_of(second.0)?.map(|spec| spec.name) {
        return Ok(());
    }
    for (object, name) in [first, second] {
        if let (None, Err(error)) = (spec_of(object)?, import::read(object)) {
            return Err(about_argument(object.py(), name, error));
        }
    }
    let [expected, got] = [first.0, second.0].map(|object| qualified_name(&object.get_type()));
    bail!(
        NotATensor,
        "argument '{}': expected the same kind of array as '{}', which is {expected}, got {got}; \
         convert it first",
        second.1,
        first.1
    )
}

#[cold]
pub(super) fn about_argument(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    prefixed(py, format_args!("argument '{name}'"), error)
}

/// Whether a scalar argument is one of Python's own values, and so no array.
#[inline(always)]
pub(super) fn is_constant(value: &Object<'_>) -> bool {
    is_plain_number(value) || value.is_none() || value.is_exact_instance_of::<PyString>()
}

#[inline(always)]
fn is_plain_number(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_instance_of::<PyBool>()
}

/// A scalar argument, checked against its parameter's type.
#[inline(always)]
pub(super) fn number(parameter: &ScalarParameter, value: &Object<'_>) -> PyResult<ScalarValue> {
    if let (ScalarKind::Float, Ok(value)) = (parameter.kind, value.cast_exact::<PyFloat>()) {
        return Ok(ScalarValue::Float(value.value()));
    }
    let extract = |value: &Object<'_>| {
        Ok(match parameter.kind {
            ScalarKind::Float => ScalarValue::Float(value.extract()?),
            ScalarKind::Integer { .. } => ScalarValue::Integer(value.extract::<i64>()?.into()),
            ScalarKind::Bool => ScalarValue::Bool(value.extract()?),
            ScalarKind::Choice(names) => choice(names, value)?,
        })
    };
    if parameter.is_optional && value.is_none() {
        return Ok(ScalarValue::Absent);
    }
    let number = if is_plain_number(value) || matches!(parameter.kind, ScalarKind::Choice(_)) {
        extract(value)
    } else {
        lossless(value, parameter.kind).and_then(|it| extract(&it))
    };
    Ok(parameter
        .check(number.map_err(|error| about_argument(value.py(), parameter.name, error))?)?)
}

/// The place of a string among `names`.
fn choice(names: &[&str], value: &Object<'_>) -> PyResult<ScalarValue> {
    let Ok(text) = value.cast::<PyString>() else {
        bail!(DType, "expected one of {names:?}, got {}", qualified_name(&value.get_type()))
    };
    match names.iter().position(|name| text == *name) {
        Some(index) => Ok(ScalarValue::Integer(index as i128)),
        None => bail!(Argument, "expected one of {names:?}, got {:?}", text.to_string_lossy()),
    }
}

/// What to read a number from. Refuses what would lose something on becoming a plain number.
fn lossless<'py>(value: &Object<'py>, kind: ScalarKind) -> PyResult<Object<'py>> {
    static REAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static COMPLEX: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = value.py();
    let got = || qualified_name(&value.get_type());
    let spec = spec_of(value)?;
    if let Some(hooks) = spec.and_then(|it| it.operators.as_ref()) {
        if let Some(check) = hooks.check_scalar {
            check(value)?;
            return value.call_method0(intern!(py, "item"));
        }
        // Python takes no array for a bool, and only some for an integer, yet a traced call does.
        // A float must not come this way, since a tracer's `item` would drop its gradient.
        let rank = value.getattr_opt(intern!(py, "ndim"))?;
        if kind != ScalarKind::Float && rank.map_or(Ok(false), |rank| rank.eq(0))? {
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
