//! The object behind an operator's Python function.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::arguments::{Arguments, about_argument, number};
use super::{eager, traced};
use crate::error::error;
use crate::op::definition::{Definition, Gradient, ScalarValue};
use crate::op::host::PerTensor;
use crate::op::xla::{CPU, CUDA, CUDA_ALLOCATING, Handler, Platform, handler};
use crate::python::frameworks::spec::{Dispatch, Object, Spec};
use crate::python::interp::capi::function_capsule;
use crate::python::interp::values::prefixed;
use crate::python::protocol::dlpack::stated_device;
use crate::{DType, Device, Operator};

/// [`call`] for one operator.
type Call = for<'py> fn(
    &Native,
    &Bound<'py, PyTuple>,
    Option<&Object<'py>>,
    Stage,
) -> PyResult<Object<'py>>;

/// How far a call has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The arguments are as the user gave them.
    New,
    /// The glue has made arrays of the inputs and promoted them, as far as it can.
    Prepared,
    /// The framework has seen all that it needs to, so only the function is left to run.
    Dispatched,
}

#[pyclass(name = "Operator", module = "dlferry", frozen)]
pub(super) struct Native {
    pub definition: &'static Definition,
    call: Call,
    /// XLA's handlers for each platform: for the forward function and for the derivatives.
    handlers: [[Handler; 2]; 3],
    /// What each framework's glue has made of the operator, by the name of the framework's module.
    /// The dict makes a missing entry itself.
    #[pyo3(get)]
    adapters: Py<PyAny>,
}

/// Takes a call through the stages that it has left. Each operator has its own copy of this, in which
/// its definition is a constant and most checks fold away.
fn call<'py, O: Operator>(
    native: &Native,
    values: &Bound<'py, PyTuple>,
    out: Option<&Object<'py>>,
    stage: Stage,
) -> PyResult<Object<'py>> {
    let py = values.py();
    let arguments = Arguments { function: &O::DEFINITION.forward, values };
    let (spec, are_all_own) = native.named(py, arguments.framework())?;
    let may_prepare = stage == Stage::New && spec.is_some_and(|spec| spec.glue.is_some());
    let mut method = (may_prepare && !are_all_own).then(|| intern!(py, "prepare"));
    if let Some(spec) = spec
        && method.is_none()
        && stage != Stage::Dispatched
        && (spec.operators.is_some() || spec.check_constant.is_some())
    {
        method = native.glue_method(arguments, spec, out, may_prepare)?;
    }
    if method.is_none()
        && let Some(results) =
            native.named(py, eager::run(O::DEFINITION, values, spec, out, may_prepare))?
    {
        return Ok(results);
    }
    let adapter = native.adapters.bind(py).get_item(spec.map(|spec| spec.module.path))?;
    adapter.call_method1(method.unwrap_or_else(|| intern!(py, "prepare")), (values, out))
}

impl Native {
    pub fn of<O: Operator>(adapters: Py<PyAny>) -> Self {
        fn both<O: Operator, const PLATFORM: Platform>() -> [Handler; 2] {
            [handler::<O, false, PLATFORM>, handler::<O, true, PLATFORM>]
        }
        let handlers = [both::<O, CPU>(), both::<O, CUDA>(), both::<O, CUDA_ALLOCATING>()];
        Self { definition: O::DEFINITION, call: call::<O>, handlers, adapters }
    }

    #[inline(always)]
    fn named<T>(&self, py: Python<'_>, result: PyResult<T>) -> PyResult<T> {
        let name = self.definition.forward.name;
        result.map_err(|error| prefixed(py, format_args!("{name}()"), error))
    }

    /// The method of the framework's adapter that must serve a call, if the call cannot run directly.
    #[inline(never)]
    fn glue_method<'py>(
        &self,
        arguments: Arguments<'_, 'py>,
        spec: &Spec,
        out: Option<&Object<'py>>,
        may_prepare: bool,
    ) -> PyResult<Option<&'py Bound<'py, PyString>>> {
        let py = arguments.values.py();
        // A framework without glue takes the results for constants, which must be what is wanted.
        if let Some(check) = spec.check_constant
            && !matches!(self.definition.gradient, Gradient::NotDifferentiable)
        {
            for (input, name) in arguments.present() {
                self.named(py, check(&input).map_err(|error| about_argument(py, name, error)))?;
            }
        }
        let Some(hooks) = &spec.operators else { return Ok(None) };
        let inputs: PerTensor<_> = arguments.present().map(|(input, _)| input).collect();
        let dispatch = self.named(py, (hooks.dispatch)(&inputs, arguments.values, out))?;
        // For some frameworks, only their own graph reaches their allocator and their stream.
        let needs_graph = hooks.gpu.is_none() && self.definition.why_not_on_gpu().is_none();
        let is_traced = dispatch == Dispatch::Traced
            || needs_graph && stated_device(&inputs[0])?.is_some_and(Device::is_cuda_memory);
        Ok(match dispatch {
            _ if is_traced => Some(intern!(py, "dispatch")),
            Dispatch::Recorded if may_prepare && !arguments.have_accepted_dtypes() => {
                Some(intern!(py, "prepare"))
            }
            Dispatch::Recorded => Some(intern!(py, "record")),
            _ => None,
        })
    }

    fn derivative<'a, 'py>(
        &self,
        number: usize,
        values: &'a Bound<'py, PyTuple>,
    ) -> PyResult<Arguments<'a, 'py>> {
        Ok(Arguments { function: self.definition.derivative(number)?, values })
    }
}

#[pymethods]
impl Native {
    /// Calls the operator in whichever way its arguments and their framework need.
    fn call<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        (self.call)(self, values, out, Stage::New)
    }

    /// Goes on with a call whose arguments the glue's `prepare` has seen to.
    fn call_prepared<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        (self.call)(self, values, out, Stage::Prepared)
    }

    /// Runs the forward function on arrays that have memory, unseen by their framework.
    #[pyo3(signature = (values, out = None))]
    fn run<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        (self.call)(self, values, out, Stage::Dispatched)
    }

    /// Runs a derivative function, unseen by the framework. It is given the shape of each gradient and
    /// whether that is wanted, and gives each gradient or else `None`.
    fn run_derivative<'py>(
        &self,
        number: usize,
        values: &Bound<'py, PyTuple>,
        shapes: &Object<'py>,
        wanted: &Object<'py>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let gradients = eager::run_derivative(
            self.definition,
            self.derivative(number, values)?,
            shapes,
            wanted,
        );
        self.named(values.py(), gradients)
    }

    /// Whether nothing in the framework needs to see a call of a derivative function.
    fn is_derivative_direct(&self, number: usize, values: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let arguments = self.derivative(number, values)?;
        let (Some(spec), _) = arguments.framework()? else { return Ok(true) };
        Ok(self.glue_method(arguments, spec, None, false)?.is_none())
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
        index: DType,
    ) -> PyResult<Vec<(Bound<'py, PyTuple>, DType)>> {
        self.named(
            values.py(),
            traced::results(self.definition, arithmetic, &inputs, values, index),
        )
    }

    /// A scalar argument, checked, as the 64 bits that a handler takes. `None` if it is absent.
    fn scalar_bits(&self, index: usize, value: &Object<'_>) -> PyResult<Option<i64>> {
        let parameter = self.definition.forward.scalars.get(index);
        let parameter = parameter.ok_or_else(|| error!(Index, "there is no scalar {index}"))?;
        Ok(match self.named(value.py(), number(parameter, value))? {
            ScalarValue::Absent => None,
            ScalarValue::Float(value) => Some(value.to_bits() as i64),
            other => Some(other.integer() as i64),
        })
    }

    /// A capsule with one of XLA's handlers. Only one for a GPU can allocate.
    fn handler<'py>(
        &self,
        py: Python<'py>,
        is_cuda: bool,
        is_backward: bool,
        allocates: bool,
    ) -> PyResult<Object<'py>> {
        let platform = if !is_cuda {
            CPU
        } else if allocates {
            CUDA_ALLOCATING
        } else {
            CUDA
        };
        function_capsule(py, self.handlers[platform][usize::from(is_backward)] as *const ())
    }

    /// The bytes of workspace that a function's kernels need for XLA's buffers. `number` is that of a
    /// derivative function. Each tensor has its shape, its dtype and whether it is wanted, unless it is
    /// absent. Each scalar has its bits, unless it is absent or traced.
    #[cfg(feature = "cudarc")]
    fn workspace_bytes(
        &self,
        py: Python<'_>,
        number: Option<usize>,
        tensors: Vec<Option<(Vec<usize>, DType, bool)>>,
        scalars: Vec<Option<i64>>,
    ) -> PyResult<usize> {
        self.named(
            py,
            traced::workspace_bytes(self.definition, number, &tensors, &scalars)
                .map_err(Into::into),
        )
    }
}
