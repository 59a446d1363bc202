//! Every private name of PyTorch that dlferry uses, by the rule in `frameworks/private.rs`.
//!
//! The child modules reach into PyTorch's C++ objects. Only [`Shortcuts::find`] switches them on.

mod holds;
mod objects;
mod thread_keys;

use std::ops::RangeInclusive;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::python::frameworks::private::PrivateNames;
use crate::python::frameworks::spec::{Object, Release};
pub(super) use holds::{hold, hold_deleters};
pub(super) use objects::Fields;
use objects::Layout;
use thread_keys::ThreadKeys;

const TESTED: RangeInclusive<Release> = (2, 6)..=(2, 16);
const FOR_OPERATORS: RangeInclusive<Release> = (2, 11)..=(2, 16);
const THROUGH_DISPATCHER: &str = "send every call of an operator through the dispatcher";
const PUBLIC_FUNCTION: &str = "record operators with a `torch.autograd.Function`";

pub(super) static NAMES: PrivateNames = PrivateNames {
    framework: &super::SPEC,
    rows: &[
        (TENSOR_IMPL, TESTED, "ask each tensor from Python"),
        (STORAGE_IMPL, TESTED, "pin each storage that is kept, as `Tensor.numpy()` does"),
        (DISPATCH_KEYS, TESTED, "leave the C++ objects alone"),
        (DISPATCH_KEY, TESTED, "leave the C++ objects alone"),
        (DISPATCH_KEY_SET, TESTED, "leave the C++ objects alone"),
        (VERSION_COUNTER, TESTED, "hold an empty alias of the tensor"),
        (THREAD_KEYS, TESTED, "ask `get_proxy_mode` and `torch.jit.is_tracing`"),
        (NATIVE_LIBRARY, TESTED, "ask `get_proxy_mode` and `torch.jit.is_tracing`"),
        (FORWARD_AD_LEVEL, TESTED, "call `unpack_dual` on each tensor"),
        (HAS_FUNCTION_MODE, FOR_OPERATORS, THROUGH_DISPATCHER),
        (DISPATCH_MODES, FOR_OPERATORS, THROUGH_DISPATCHER),
        (HAS_TRANSFORMS, FOR_OPERATORS, THROUGH_DISPATCHER),
        (FOR_GLUE[0].1, FOR_OPERATORS, PUBLIC_FUNCTION),
        (FOR_GLUE[1].1, FOR_OPERATORS, PUBLIC_FUNCTION),
        (FOR_GLUE[2].1, FOR_OPERATORS, PUBLIC_FUNCTION),
        (FOR_GLUE[3].1, FOR_OPERATORS, PUBLIC_FUNCTION),
        (FOR_GLUE[4].1, FOR_OPERATORS, PUBLIC_FUNCTION),
        (FOR_GLUE[5].1, FOR_OPERATORS, PUBLIC_FUNCTION),
    ],
};

/// Gives the address of a `c10::TensorImpl`, and stands for that object's layout too.
const TENSOR_IMPL: &str = "torch.Tensor._cdata";
/// Gives the address of a `c10::StorageImpl`, and stands for that object's layout too.
const STORAGE_IMPL: &str = "torch.UntypedStorage._cdata";
const DISPATCH_KEYS: &str = "torch._C._dispatch_keys";
const DISPATCH_KEY: &str = "torch._C.DispatchKey";
const DISPATCH_KEY_SET: &str = "torch._C.DispatchKeySet";
const VERSION_COUNTER: &str = "c10::VariableVersion::VersionCounter";
/// The symbol of `c10::impl::raw_local_dispatch_key_set`.
const THREAD_KEYS: &str = "_ZN3c104impl26raw_local_dispatch_key_setE";
const NATIVE_LIBRARY: &str = "torch._C.__file__";
const FORWARD_AD_LEVEL: &str = "torch.autograd.forward_ad._current_level";
const HAS_FUNCTION_MODE: &str = "torch._C._is_torch_function_mode_enabled";
const DISPATCH_MODES: &str = "torch._C._len_torch_dispatch_stack";
const HAS_TRANSFORMS: &str = "torch._C._are_functorch_transforms_active";
/// What the glue records operators with, each beside the glue's own name for it.
const FOR_GLUE: [(&str, &str); 6] = [
    ("Function", "torch.autograd.function._SingleLevelFunction"),
    ("allow_function", "torch._functorch.utils.enable_single_level_autograd_function"),
    ("graph_key", "torch.autograd.Function._compiled_autograd_key"),
    ("below_autograd", "torch._C._AutoDispatchBelowAutograd"),
    ("is_forward_mode", "torch._C._is_fwd_grad_enabled"),
    ("forward_mode", "torch.autograd.forward_ad._set_fwd_grad_enabled"),
];
/// The attribute that `torch.compiler.assume_constant_result` sets, in releases 2.11 to 2.16. It is
/// set on a function of our own before PyTorch is imported, and so whatever the switch says. A release
/// that ignores it breaks the graph once, and only if the import hook has been removed.
#[cfg(feature = "op")]
pub(crate) const CONSTANT_MARK: &str = "_dynamo_marked_constant";

/// The glue's `PRIVATE`: all of [`FOR_GLUE`], or nothing.
#[cfg(feature = "op")]
#[pyfunction]
pub(crate) fn private_for_glue(
    py: Python<'_>,
) -> std::collections::BTreeMap<&'static str, Object<'_>> {
    let found = FOR_GLUE.iter().map(|&(alias, name)| Some((alias, lookup(py, name)?)));
    found.collect::<Option<_>>().unwrap_or_default()
}

/// The object of a dotted name in the table. `None` if the switch is off, the release is untested
/// or the name is missing.
pub(super) fn lookup<'py>(py: Python<'py>, name: &str) -> Option<Object<'py>> {
    NAMES.lookup(py, name)
}

/// The quick ways to learn about a tensor. Each is absent if it may not be used or does not work.
#[derive(Default)]
pub(super) struct Shortcuts {
    layout: Option<Layout>,
    thread_keys: Option<ThreadKeys>,
    /// The globals of `torch.autograd.forward_ad`, and their level while no `dual_level` is open.
    forward_ad: Option<(Py<PyDict>, Py<PyAny>)>,
    /// Functions that tell whether the thread has a mode for `__torch_function__`, a mode
    /// for `__torch_dispatch__`, a transform of `torch.func`, or `torch.jit.trace`, in that order.
    #[cfg(feature = "op")]
    questions: Option<Vec<Py<PyAny>>>,
}

impl Shortcuts {
    /// The calling thread must be outside every mode and transform.
    pub(super) fn find(torch: &Bound<'_, PyModule>) -> Self {
        let py = torch.py();
        let forward_ad = lookup(py, FORWARD_AD_LEVEL).and_then(|_| {
            let globals = py.import("torch.autograd.forward_ad").ok()?.dict();
            Some((globals.unbind(), pyo3::types::PyInt::new(py, -1).into_any().unbind()))
        });
        Self {
            layout: Layout::find(torch).ok(),
            thread_keys: ThreadKeys::find(torch).ok().flatten(),
            forward_ad,
            #[cfg(feature = "op")]
            questions: [HAS_FUNCTION_MODE, DISPATCH_MODES, HAS_TRANSFORMS]
                .map(|name| lookup(py, name))
                .into_iter()
                .chain([torch.getattr("jit").and_then(|jit| jit.getattr("is_tracing")).ok()])
                .map(|question| question.map(Bound::unbind))
                .collect(),
        }
    }

    /// Whether something on this thread may intercept operations on plain tensors.
    #[cfg(feature = "op")]
    pub(super) fn may_intercept(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(all) = &self.questions else { return Ok(true) };
        // All but the first of these switch a dispatch key on.
        let questions = if self.rule_out_tracing() { &all[..1] } else { &all[..] };
        for question in questions {
            if question.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The C++ side of an object, if it is a tensor of any class and its layout is known.
    #[inline(always)]
    pub(super) fn fields<'a>(&'a self, object: &'a Object<'_>) -> Option<Fields<'a>> {
        self.layout.as_ref()?.fields(object)
    }

    /// Whether the calling thread is sure not to be tracing a graph.
    #[inline(always)]
    pub(super) fn rule_out_tracing(&self) -> bool {
        self.thread_keys.as_ref().is_some_and(ThreadKeys::rule_out_tracing)
    }

    /// Whether no tensor can have a tangent, because no `dual_level` is open.
    #[inline]
    pub(super) fn rule_out_tangents(&self, py: Python<'_>) -> bool {
        self.forward_ad.as_ref().is_some_and(|(globals, outside)| {
            let level = globals.bind(py).get_item(intern!(py, "_current_level"));
            level.is_ok_and(|level| level.is_some_and(|level| level.is(outside)))
        })
    }
}
