//! The object behind an operator's Python function.

use std::ptr;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use super::{FRONT, eager, traced};
use crate::Operator;
use crate::error::{bail, error};
use crate::op::call::PerTensor;
use crate::op::definition::{Definition, Function, Gradient};
use crate::op::xla::{self, Handler};
use crate::python::frameworks::spec::{CheckConstant, Object, Spec, Way};
use crate::python::frameworks::{ALL, numpy};
use crate::python::import;
use crate::python::interp::capi::function_capsule;
use crate::python::interp::values::{prefixed, qualified_name};
use crate::python::route::type_info;

#[pyclass(name = "Operator", module = "dlferry", frozen)]
pub(super) struct Native {
    pub definition: &'static Definition,
    run_small: eager::RunSmall,
    /// The forward one and the backward one.
    handlers: [Handler; 2],
    /// The same for a GPU.
    #[cfg(feature = "cudarc")]
    cuda_handlers: [Handler; 2],
    /// What each framework's glue has made of the operator.
    adapters: [PyOnceLock<Py<PyAny>>; ALL.len()],
}

/// A function's arguments, in its order.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a, 'py> {
    pub function: &'static Function,
    pub values: &'a Bound<'py, PyTuple>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    /// The inputs, with `None` for an optional one that is left out.
    #[inline(always)]
    pub fn inputs(self) -> impl Iterator<Item = PyResult<Option<Borrowed<'a, 'py, PyAny>>>> {
        self.function.inputs().iter().enumerate().map(move |(at, input)| {
            let value = self.values.get_borrowed_item(input.position)?;
            Ok(Some(value).filter(|value| !(value.is_none() && self.function.is_optional(at))))
        })
    }

    #[inline(always)]
    fn are_all_numpy(self) -> bool {
        let is_numpy = |input: Borrowed<'_, '_, PyAny>| numpy::Array::exact(&input).is_some();
        self.function
            .inputs()
            .iter()
            .all(|it| self.values.get_borrowed_item(it.position).is_ok_and(is_numpy))
    }

    /// Lists the inputs that are present, and finds the framework that they must all be of.
    #[inline]
    fn framework(
        self,
        present: &mut PerTensor<Borrowed<'a, 'py, PyAny>>,
    ) -> PyResult<Option<&'static Spec>> {
        let mut first = None;
        for (input, parameter) in self.inputs().zip(self.function.inputs()) {
            let Some(input) = input? else { continue };
            let spec = spec_of(&input)?;
            let (model, model_name, model_spec) =
                *first.get_or_insert((input, parameter.name, spec));
            if !is_same(spec, model_spec) {
                return Err(mixed((&model, model_name), (&input, parameter.name)));
            }
            present.push(input);
        }
        Ok(first.and_then(|(.., spec)| spec))
    }
}

#[inline]
pub(super) fn spec_of(object: &Object<'_>) -> PyResult<Option<&'static Spec>> {
    match numpy::Array::exact(object) {
        Some(_) => Ok(Some(&numpy::SPEC)),
        None => Ok(type_info(object)?.spec),
    }
}

/// A constant can have several addresses, so they may differ where the names do not.
#[inline]
pub(super) fn is_same(a: Option<&Spec>, b: Option<&Spec>) -> bool {
    match (a, b) {
        (Some(a), Some(b)) => ptr::eq(a, b) || a.name == b.name,
        _ => a.is_none() && b.is_none(),
    }
}

/// What is wrong with two arguments that are not of one framework.
#[cold]
pub(super) fn mixed(first: (&Object<'_>, &str), second: (&Object<'_>, &str)) -> PyErr {
    for (object, name) in [first, second] {
        if let (Ok(None), Err(error)) = (spec_of(object), import::read(object)) {
            return about_argument(object.py(), name, error);
        }
    }
    let [expected, got] = [first.0, second.0].map(|object| qualified_name(&object.get_type()));
    let first = first.1;
    let second = second.1;
    error!(
        NotATensor,
        "argument '{second}': expected the same kind of array as '{first}', which is {expected}, \
         got {got}; convert it first"
    )
    .into()
}

#[cold]
pub(super) fn about_argument(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    prefixed(py, format_args!("argument '{name}'"), error)
}

impl Native {
    pub fn of<O: Operator>() -> Self {
        Self {
            definition: O::DEFINITION,
            run_small: eager::run_small::<O>,
            handlers: [xla::forward::<O>, xla::backward::<O>],
            #[cfg(feature = "cudarc")]
            cuda_handlers: [xla::on_cuda::<O, false>, xla::on_cuda::<O, true>],
            adapters: [const { PyOnceLock::new() }; ALL.len()],
        }
    }

    #[inline]
    fn run_directly<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        spec: Option<&Spec>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let arguments = Arguments { function: &self.definition.forward, values };
        let small = if out.is_none() { (self.run_small)(values).transpose() } else { None };
        let result = small.unwrap_or_else(|| eager::run(self.definition, arguments, spec, out));
        self.named(values.py(), result)
    }

    #[inline]
    fn named<T>(&self, py: Python<'_>, result: PyResult<T>) -> PyResult<T> {
        let name = self.definition.forward.name;
        result.map_err(|error| prefixed(py, format_args!("{name}()"), error))
    }

    /// Refuses inputs whose gradient may be wanted by a framework that has no glue. It would take
    /// the results for constants, which is only right if the operator says that they are.
    fn check_constants(&self, arguments: Arguments<'_, '_>, check: CheckConstant) -> PyResult<()> {
        if matches!(self.definition.gradient, Gradient::NotDifferentiable) {
            return Ok(());
        }
        for (input, parameter) in arguments.inputs().zip(arguments.function.inputs()) {
            let Some(input) = input? else { continue };
            check(&input).map_err(|error| about_argument(input.py(), parameter.name, error))?;
        }
        Ok(())
    }

    fn write_gradients<'py>(
        &self,
        arguments: Arguments<'_, 'py>,
        gradients: &[Object<'py>],
    ) -> PyResult<()> {
        let spec = arguments.framework(&mut PerTensor::new())?;
        if gradients.len() != arguments.function.outputs().len() {
            bail!(Argument, "expected a place for each gradient, got {}", gradients.len());
        }
        #[cfg(feature = "cudarc")]
        if super::cuda::is_chosen(self.definition, arguments, spec)? {
            return super::cuda::run_backward(self.definition, arguments, spec, gradients);
        }
        eager::run_backward(arguments, spec, gradients)
    }

    fn adapter<'a, 'py>(this: &'a Bound<'py, Self>, spec: &Spec) -> PyResult<&'a Object<'py>> {
        let py = this.py();
        let place = ALL.iter().position(|(_, known)| is_same(Some(known), Some(spec)));
        let slot = &this.get().adapters[place.expect("every framework is listed")];
        if slot.get(py).is_none() {
            let front = FRONT.get(py).expect("an operator is made after the front");
            let _ = slot.set(py, front.call_method1(py, "adapter", (this, spec.module.path))?);
        }
        Ok(slot.get(py).expect("it was just set").bind(py))
    }
}

#[pymethods]
impl Native {
    /// Calls the operator in whichever way its arguments and their framework need.
    fn call<'py>(
        this: &Bound<'py, Self>,
        values: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let py = this.py();
        let native = this.get();
        let mut present = PerTensor::new();
        let arguments = Arguments { function: &native.definition.forward, values };
        // The common case, for which even finding the framework would cost too much.
        let spec = match arguments.are_all_numpy() {
            true => Some(&numpy::SPEC),
            false => native.named(py, arguments.framework(&mut present))?,
        };
        let run = || native.run_directly(values, spec, out);
        let Some((spec, hooks)) = spec.and_then(|spec| Some((spec, spec.operators.as_ref()?)))
        else {
            if let Some(check) = spec.and_then(|spec| spec.check_constant) {
                native.named(py, native.check_constants(arguments, check))?;
            }
            return run();
        };
        let glue = |method| Self::adapter(this, spec)?.call_method1(method, (values, out));
        let result = match (hooks.way)(&present, values, out)? {
            // Only the framework's own graph reaches its allocator and its stream.
            #[cfg(feature = "cudarc")]
            Way::Direct
                if hooks.gpu.is_none()
                    && super::cuda::is_chosen(native.definition, arguments, Some(spec))? =>
            {
                return glue(intern!(py, "dispatch"));
            }
            Way::Direct => run(),
            Way::Recorded => glue(intern!(py, "record")),
            Way::Traced => return glue(intern!(py, "dispatch")),
        };
        match result {
            Err(error) if error.is_instance_of::<PyTypeError>(py) && (hooks.is_casting)(py)? => {
                glue(intern!(py, "dispatch"))
            }
            result => result,
        }
    }

    /// Runs the forward function on arrays that have memory, unseen by their framework.
    #[pyo3(signature = (values, out = None))]
    fn run<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let arguments = Arguments { function: &self.definition.forward, values };
        let spec = self.named(values.py(), arguments.framework(&mut PerTensor::new()))?;
        self.run_directly(values, spec, out)
    }

    /// The same for the backward function. Each of `gradients` is an array to write, or else the
    /// shape of one that is not wanted.
    fn run_backward<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        gradients: Vec<Object<'py>>,
    ) -> PyResult<()> {
        let arguments = Arguments { function: self.definition.function(true)?, values };
        self.named(values.py(), self.write_gradients(arguments, &gradients))
    }

    /// Whether nothing in the framework needs to see a call of the backward function.
    fn is_backward_direct(&self, values: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let arguments = Arguments { function: self.definition.function(true)?, values };
        let mut present = PerTensor::new();
        Ok(match arguments.framework(&mut present)?.and_then(|spec| spec.operators.as_ref()) {
            Some(hooks) => (hooks.way)(&present, values, None)? == Way::Direct,
            None => true,
        })
    }

    /// The operator's parameters, as plain data.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        traced::describe(py, self.definition)
    }

    /// The shape and the dtype's name of each result, given those of each input, or `None` for one
    /// that is absent. Lengths can be symbolic, and `arithmetic` knows their kind.
    fn results<'py>(
        &self,
        arithmetic: Object<'py>,
        inputs: Vec<Option<(Vec<Object<'py>>, Object<'py>)>>,
        values: &Bound<'py, PyTuple>,
        index: crate::DType,
    ) -> PyResult<Vec<(Bound<'py, PyTuple>, crate::DType)>> {
        self.named(
            values.py(),
            traced::results(self.definition, arithmetic, &inputs, values, index),
        )
    }

    /// A scalar argument, checked, as the 64 bits that a handler takes.
    fn scalar_bits(&self, index: usize, value: &Object<'_>) -> PyResult<i64> {
        let parameter = self.definition.forward.scalars.get(index);
        let parameter = parameter.ok_or_else(|| error!(Index, "there is no scalar {index}"))?;
        self.named(value.py(), traced::scalar_bits(parameter, value))
    }

    /// A capsule with XLA's handler for one of the two functions.
    fn handler<'py>(&self, py: Python<'py>, is_backward: bool) -> PyResult<Object<'py>> {
        function_capsule(py, self.handlers[usize::from(is_backward)] as *const ())
    }

    /// The same for a GPU.
    #[cfg(feature = "cudarc")]
    fn cuda_handler<'py>(&self, py: Python<'py>, is_backward: bool) -> PyResult<Object<'py>> {
        function_capsule(py, self.cuda_handlers[usize::from(is_backward)] as *const ())
    }
}
