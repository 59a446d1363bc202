//! Keeping the memory that is allocated during a capture for as long as the graph can be replayed.
//!
//! A program usually drops its intermediate results before the capture ends. PyTorch keeps its own
//! in a pool that belongs to the graph, and this does the same for memory from the driver.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraph, CUresult, CUstream};

use super::deferred::{Due, drop_later, sweeper};
use super::driver;
use super::streams::{Capture, Gpu, handle};
use crate::error::{Result, bail};
use crate::storage::Storage;
use crate::{Device, Stream};

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, which the driver requires.
const NO_DESTRUCTOR_SYNC: u32 = 1;
/// `CU_GRAPH_USER_OBJECT_MOVE`: the graph takes over the caller's reference.
const MOVE: u32 = 1;

/// What a graph holds.
struct Kept(Device, Storage);

impl Gpu {
    /// If `stream` is capturing a graph, makes that graph and all its instances hold `memory`.
    pub(super) fn keep_for_graph(&self, stream: Stream, memory: &Storage) -> Result<()> {
        if self.capture(stream)? != Capture::Own {
            return Ok(());
        }
        let graph = graph_of(stream)?;
        // The graph may be destroyed at exit, when it is too late to start the thread.
        sweeper();
        let kept = Box::into_raw(Box::new(Kept(self.device(), memory.clone())));
        let mut object = null_mut();
        // SAFETY: the driver calls `release` once with the box, and a graph may be given an object
        // while it is being captured. If either call fails the box is leaked, which is safe.
        unsafe {
            sys::cuUserObjectCreate(&mut object, kept.cast(), Some(release), 1, NO_DESTRUCTOR_SYNC)
                .result()?;
            Ok(sys::cuGraphRetainUserObject(graph, object, 1, MOVE).result()?)
        }
    }
}

/// The driver calls this after the last replay has run, on a thread that must not call the driver.
///
/// # Safety
/// `kept` must be the box from [`Gpu::keep_for_graph`], and never be used again.
unsafe extern "C" fn release(kept: *mut c_void) {
    // SAFETY: the box was leaked for this one call.
    let Kept(device, memory) = *unsafe { Box::from_raw(kept.cast()) };
    drop_later(device, Due::Now, vec![memory]);
}

/// The graph that a stream is capturing.
///
/// Every driver has this version of the function, but cudarc declares it only for CUDA 12 or older.
fn graph_of(stream: Stream) -> Result<CUgraph> {
    const NAME: &str = "cuStreamGetCaptureInfo_v2";
    /// Takes places for the status, the capture's number, the graph, and its last nodes.
    type Ask = unsafe extern "C" fn(
        CUstream,
        *mut u32,
        *mut u64,
        *mut CUgraph,
        *mut c_void,
        *mut usize,
    ) -> CUresult;
    // SAFETY: that is the function's type, and the driver stays loaded.
    let find = |driver: &libloading::Library| unsafe { driver.get::<Ask>(NAME).ok().map(|it| *it) };
    let Some(ask) = driver::open_library(driver::NAMES).and_then(|driver| find(&driver)) else {
        bail!(Driver, "the CUDA driver lacks {NAME}; install one for CUDA 12 or later")
    };
    let mut status = 0;
    let mut graph = null_mut();
    // SAFETY: the stream is alive, and the driver allows null for all the places but the first.
    unsafe { ask(handle(stream)?, &mut status, null_mut(), &mut graph, null_mut(), null_mut()) }
        .result()?;
    Ok(graph)
}
