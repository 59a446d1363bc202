//! PyTorch's own threads, through `torch_parallel_for` of its stable C interface.
//!
//! Its threads spin for a while after each operation. A pool of our own would fight them for the cores.

#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::SPEC;
use crate::engine::threads::{Pool, Work};

type Task = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// The function of `torch/csrc/stable/c/shim.h`. It gives 0 unless it fails.
struct ParallelFor(
    unsafe extern "C" fn(begin: i64, end: i64, grain: i64, Task, *mut c_void) -> i32,
);

impl Pool for ParallelFor {
    fn run(&self, threads: usize, work: Work<'_>) {
        /// # Safety
        /// `work` must point to a live [`Work`].
        unsafe extern "C" fn task(first: i64, _: i64, work: *mut c_void) {
            // SAFETY: `run` passes its own `work`, and does not return before the tasks have.
            unsafe { (*work.cast::<Work<'_>>())(first as usize) }
        }
        // If PyTorch fails, the engine does the rest of the work on this thread.
        // SAFETY: the function has this type in every release, and waits for all of its tasks.
        unsafe { self.0(0, threads as i64, 1, task, (&raw const work).cast_mut().cast()) };
    }
}

/// PyTorch's pool, and the number of threads that its user allows.
pub(super) fn pool(py: Python<'_>) -> Option<(&'static (dyn Pool + Sync), usize)> {
    static FUNCTION: PyOnceLock<Option<ParallelFor>> = PyOnceLock::new();
    let torch = SPEC.import(py).ok()?;
    let threads = torch.call_method0(pyo3::intern!(py, "get_num_threads")).ok()?.extract().ok()?;
    Some(match FUNCTION.get_or_init(py, || find(torch).ok()) {
        Some(function) => (function, threads),
        None => (&crate::engine::threads::OwnPool, threads),
    })
}

fn find(torch: &Bound<'_, PyModule>) -> PyResult<ParallelFor> {
    let name = format!("{}torch_cpu{}", std::env::consts::DLL_PREFIX, std::env::consts::DLL_SUFFIX);
    let folder: String = torch.getattr("__path__")?.get_item(0)?.extract()?;
    let ctypes = torch.py().import("ctypes")?;
    let library = ctypes.call_method1("CDLL", (format!("{folder}/lib/{name}"),))?;
    let arguments = (library.getattr("torch_parallel_for")?, ctypes.getattr("c_void_p")?);
    let address: usize = ctypes.call_method1("cast", arguments)?.getattr("value")?.extract()?;
    // SAFETY: this is the address of that function, and ctypes never unloads a library.
    Ok(ParallelFor(unsafe {
        std::mem::transmute::<usize, unsafe extern "C" fn(i64, i64, i64, Task, *mut c_void) -> i32>(
            address,
        )
    }))
}
