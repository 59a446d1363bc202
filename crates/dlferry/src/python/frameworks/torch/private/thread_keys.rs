//! Ruling out quickly that PyTorch is tracing a graph.
//!
//! Asking from Python would add a third to the cost of an import. But every tracer switches a
//! dispatch key on, in a thread-local word that PyTorch's library exports. While that word has its
//! default value, there is no need to ask.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CString;
use std::ptr::null;

use pyo3::prelude::*;

use super::{NAMES, NATIVE_LIBRARY, THREAD_KEYS, lookup};
use crate::python::interp::values::with_context;

/// How to read the keys that a thread has switched from their defaults.
pub(super) struct ThreadKeys {
    /// The path of PyTorch's native module.
    library: CString,
    /// Every key but the one that inference mode switches, which has nothing to do with tracing.
    suspects: u64,
}

impl ThreadKeys {
    /// `None` unless the word can be found, and follows inference mode. The calling thread must be
    /// outside every mode.
    pub(super) fn find(torch: &Bound<'_, PyModule>) -> PyResult<Option<Self>> {
        let py = torch.py();
        let is_allowed = cfg!(target_os = "linux") && NAMES.allows(py, THREAD_KEYS);
        let Some(path) = lookup(py, NATIVE_LIBRARY).filter(|_| is_allowed) else { return Ok(None) };
        let keys = Self { library: CString::new(path.to_string())?, suspects: 0 };
        let inference = with_context(&torch.call_method0("inference_mode")?, || Ok(keys.read()))?;
        let inference = inference.filter(|bits| bits.is_power_of_two() && keys.read() == Some(0));
        Ok(inference.map(|inference| Self { suspects: !inference, ..keys }))
    }

    /// Whether the calling thread is sure not to be tracing.
    #[inline(always)]
    pub(super) fn rule_out_tracing(&self) -> bool {
        self.read().is_some_and(|keys| keys & self.suspects == 0)
    }

    #[inline(always)]
    fn read(&self) -> Option<u64> {
        thread_local!(static WORD: Cell<*const u64> = const { Cell::new(null()) });
        WORD.with(|word| {
            if word.get().is_null() {
                word.set(self.locate().unwrap_or(null()));
            }
            // SAFETY: the pointer is null, or leads to this thread's own copy of a variable that
            // starts with a 64-bit set of keys. Only this thread writes it, and Python never
            // unloads the library.
            unsafe { word.get().as_ref() }.copied()
        })
    }

    /// On Linux, looking up a thread-local symbol gives the calling thread's copy.
    #[cold]
    fn locate(&self) -> Option<*const u64> {
        let _names = (&self.library, CString::new(THREAD_KEYS).ok()?);
        #[cfg(target_os = "linux")]
        // SAFETY: both names are valid strings, and `RTLD_NOLOAD` runs none of the library's code.
        unsafe {
            let (library, symbol) = _names;
            let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!library.is_null()).then(|| libc::dlsym(library, symbol.as_ptr()).cast_const().cast())
        }
        #[cfg(not(target_os = "linux"))]
        None
    }
}
