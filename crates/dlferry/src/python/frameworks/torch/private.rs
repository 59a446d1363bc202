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
        }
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
