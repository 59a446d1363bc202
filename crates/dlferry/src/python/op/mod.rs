//! Operators as Python functions.
//!
//! | Part | Job |
//! |---|---|
//! | `front.py` | make the function that users call, and tell each framework of it |
//! | `definition.py` | the operator's parameters for each framework's glue, and how mixed inputs are promoted |
//! | `native` | the object behind that function: it chooses the way for each call |
//! | `arguments` | find a call's framework, and read its scalars |
//! | `eager` | describe arrays that have memory, and run the function on the host |
//! | `launch` | run large work on the framework's threads, without the GIL, until a signal stops it |
//! | `gpu`, `cuda_body` | queue the function's kernels or its CUDA body instead, if the arrays are on a GPU |
//! | `export`, `stub` | let `#[pymodule_export]` take it, and declare it to PyO3's stub generator |
//! | `traced` | what a framework's glue asks of an operator: its parameters and its shapes |
//!
//! A framework's glue is a Python file or package beside its `Spec`.

mod arguments;
#[cfg(feature = "cudarc")]
mod cuda_body;
mod eager;
mod export;
#[cfg(feature = "cudarc")]
mod gpu;
mod launch;
mod native;
#[cfg(feature = "experimental-inspect")]
pub(crate) mod stub;
mod traced;

use std::ffi::CString;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::frameworks;
use super::interp::capi::loaded_module;
use super::object::prepare;
use crate::Operator;
use native::Native;

/// Adds an operator to a module, as a function of its name. It imports no framework.
///
/// In a module that is declared with `mod`, `#[pymodule_export] use super::double;` does the same, and
/// also gives the operator a stub.
///
/// ```no_run
/// use dlferry::Float;
/// use pyo3::prelude::*;
///
/// /// Doubles each value.
/// #[dlferry::op("() -> ()")]
/// fn double<T: Float>(x: T, y: &mut T) {
///     *y = x + x;
/// }
///
/// #[pymodule]
/// fn my_operators(module: &Bound<'_, PyModule>) -> PyResult<()> {
///     dlferry::python::add_operator::<double>(module)
/// }
/// ```
///
/// # Errors
/// If Python cannot make the function, or add it.
pub fn add_operator<O: Operator>(module: &Bound<'_, PyModule>) -> PyResult<()> {
    prepare(module.py())?;
    let front = front(module)?;
    let native = Native::of::<O>(front.call_method0("Adapters")?.unbind());
    module.add(O::DEFINITION.forward.name, front.call_method1("add", (module.name()?, native))?)
}

/// This extension's copy of `front.py`. Dynamo imports a function's module by name, so each copy
/// is in `sys.modules`, under a name of its own.
fn front<'py>(first: &Bound<'py, PyModule>) -> PyResult<&'py Bound<'py, PyModule>> {
    static FRONT: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    const SOURCE: &str = include_str!("front.py");
    let py = first.py();
    let load = || {
        let mut name = format!("_operators_of_{}", first.name()?.to_cow()?.replace('.', "_"));
        while loaded_module(py, &name)?.is_some() {
            name.push('_');
        }
        let module = PyModule::from_code(
            py,
            &CString::new(SOURCE)?,
            c"dlferry/front.py",
            &CString::new(name)?,
        )?;
        let glue = PyDict::new(py);
        for (_, spec) in frameworks::ALL {
            if let Some(source) = spec.glue {
                glue.set_item(spec.module.path, source)?;
            }
            for (name, source) in spec.operators.iter().flat_map(|it| it.glue_modules) {
                glue.set_item(format!("{}.{name}", spec.module.path), source)?;
            }
        }
        glue.set_item("definition", include_str!("definition.py"))?;
        let private = wrap_pyfunction!(frameworks::torch::private_for_glue, py)?;
        module.call_method1("start", (SOURCE, glue, private, frameworks::torch::CONSTANT_MARK))?;
        PyResult::Ok(module.unbind())
    };
    Ok(FRONT.get_or_try_init(py, load)?.bind(py))
}
