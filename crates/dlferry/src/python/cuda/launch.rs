//! The stream that a call's kernels run on, and its order with every argument's.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;
use std::{fmt, mem};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use pyo3::prelude::*;

use super::arguments::{CudaMut, CudaRef, Role};
use crate::cuda::{DeviceView, DeviceViewMut, Gpu, Loan};
use crate::error::bail;
use crate::python::direct::Source;
use crate::python::protocol::exchange::Exchange;
use crate::python::route::type_info;
use crate::storage::Storage;
use crate::{Device, Element, Rank, Stream};

/// The device and stream for a call's kernels, and the only way to its arguments' addresses.
///
/// Queue your work on [`stream`](Self::stream) before dropping this. It never blocks the thread:
///
/// - The stream waits for each argument that is ready on another, and when the launch is dropped
///   that stream waits in turn. If all are on one stream nothing waits, so graphs can be captured.
/// - Arguments are held until the work has finished. Those of PyTorch and CuPy need not be: they
///   reuse memory in stream order, as for their own kernels. A JAX array can be donated at once,
///   because XLA's stream is made to wait for the work.
/// - The device is made current on this thread, and the previous one is again afterwards. Launches
///   on several devices can be live at once; before a raw driver call, bind the stream's context.
///
/// ```no_run
/// use dlferry::cuda::{CudaMut, CudaRef, Launch};
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn duplicate<'py>(x: CudaRef<'py, f32>) -> PyResult<CudaMut<'py, f32>> {
///     let launch = Launch::on(&x)?;
///     let mut out = launch.empty(x.shape())?;
///     let source = launch.read(&x)?;
///     let mut target = launch.write(&mut out)?;
///     launch.stream().memcpy_dtod(&source, &mut target).map_err(dlferry::Error::from)?;
///     Ok(out)
/// }
/// ```
pub struct Launch<'py> {
    stream: Arc<CudaStream>,
    /// For a slice or a clone that outlives the launch. It must be dropped after `stream`.
    _loan: Option<Loan>,
    pub(super) handle: Stream,
    /// The table whose current stream this is, if any.
    table: Option<Exchange>,
    pub(super) stream_owner: Option<Storage>,
    /// The argument whose stream this is.
    pub(super) example: Bound<'py, PyAny>,
    admitted: RefCell<Vec<Admitted<'py>>>,
    /// Only puts the previous device back: another may have become current since.
    entered: Gpu,
}

/// An argument that needs something done once the work is queued.
struct Admitted<'py> {
    /// Its own stream, if that must wait for the work.
    waiter: Option<Stream>,
    storage: Option<Storage>,
    outlives_work: bool,
    _object: Bound<'py, PyAny>,
}

impl<'py> Launch<'py> {
    /// Launches on the device and stream of `argument`, and makes outputs of its kind.
    ///
    /// # Errors
    /// If there is no driver, or it has no such device.
    #[inline]
    pub fn on<T, R: Rank>(argument: &CudaRef<'py, T, R>) -> PyResult<Self> {
        Self::on_source(&argument.source, argument.claim.device)
    }

    #[inline]
    pub(in crate::python) fn on_source(source: &Source<'py>, device: Device) -> PyResult<Self> {
        // Managed memory belongs to the CUDA device of its index.
        let device = Device::cuda(device.id());
        let gpu = Gpu::enter(device)?;
        let handle = gpu.stream_for_work(stream_of(source, device)?)?;
        let stream = gpu.borrow_stream(handle)?;
        let stream_owner = source.storage().and_then(|storage| storage.kept_stream().1);
        Ok(Self {
            _loan: stream_owner.clone().map(|owner| Loan::new(&stream, owner)),
            stream,
            handle,
            table: source.table(),
            stream_owner,
            example: source.object().clone(),
            admitted: RefCell::default(),
            entered: gpu,
        })
    }

    /// The stream to queue work on, from any thread. It is the caller's, except that the legacy
    /// stream stands in for a per-thread one, with which it is always ordered.
    ///
    /// A clone keeps a stream of CuPy's or cudarc's alive, and so does a slice that is allocated on
    /// it, but a value taken out of the `Arc` does not. Another library may destroy its stream after
    /// the call.
    #[inline]
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    #[inline]
    pub(in crate::python) fn handle(&self) -> Stream {
        self.handle
    }

    /// The device that every argument must be on.
    #[inline]
    pub fn device(&self) -> Device {
        self.entered.device()
    }

    /// A contiguous argument's elements, for work on the stream to read.
    ///
    /// # Errors
    /// If it is on another device or is not contiguous, or if the stream is capturing a graph and
    /// would have to wait for one that is not.
    #[inline]
    pub fn read<'a, T: Element, R: Rank>(
        &'a self,
        argument: &'a CudaRef<'py, T, R>,
    ) -> PyResult<DeviceView<'a, T>> {
        expect_contiguous(argument)?;
        let address = self.read_strided(argument)?;
        // SAFETY: the argument is borrowed and contiguous, and is now ordered with the stream.
        Ok(unsafe { DeviceView::new(address, argument.claim.shape(), &self.stream) })
    }

    /// A contiguous argument's elements, for work on the stream to write.
    ///
    /// # Errors
    /// If it is on another device or is not contiguous, or if the stream is capturing a graph and
    /// would have to wait for one that is not.
    #[inline]
    pub fn write<'a, T: Element, R: Rank>(
        &'a self,
        argument: &'a mut CudaMut<'py, T, R>,
    ) -> PyResult<DeviceViewMut<'a, T>> {
        expect_contiguous(argument)?;
        let address = self.write_strided(argument)?;
        // SAFETY: the argument is contiguous and is now ordered with the stream. It is claimed for
        // writing and borrowed exclusively, so nothing else reaches it.
        Ok(unsafe { DeviceView::new(address, argument.claim.shape(), &self.stream).into_mut() })
    }

    /// The address of element `[0, 0, ...]`, for a kernel that follows the argument's strides.
    ///
    /// # Errors
    /// If it is on another device, or if the stream is capturing a graph and would have to wait for
    /// one that is not.
    #[inline]
    pub fn read_strided<T, R: Rank>(&self, argument: &CudaRef<'py, T, R>) -> PyResult<CUdeviceptr> {
        let claim = &argument.claim;
        self.admit(&argument.source, claim.device, claim.extent.len == 0)?;
        Ok(claim.address)
    }

    /// The address of element `[0, 0, ...]`, for a kernel that writes by the argument's strides.
    ///
    /// # Errors
    /// In the same cases as [`read_strided`](Self::read_strided).
    #[inline]
    pub fn write_strided<T, R: Rank>(
        &self,
        argument: &mut CudaMut<'py, T, R>,
    ) -> PyResult<CUdeviceptr> {
        let address = self.read_strided(argument)?;
        if let Role::Argument { is_written } = &mut argument.role {
            *is_written = true;
        }
        Ok(address)
    }

    /// Orders the launch's stream with that of an array in CUDA memory, and arranges to hold the array
    /// for as long as the work needs it.
    #[inline]
    pub(in crate::python) fn admit(
        &self,
        source: &Source<'py>,
        device: Device,
        is_empty: bool,
    ) -> PyResult<()> {
        if device.id() != self.device().id() {
            bail!(
                Device,
                "expected every tensor on {}, got one on {device}; move them to one device",
                self.device()
            );
        }
        if is_empty || self.table.is_some() && self.table == source.table() {
            return Ok(());
        }
        let stream = stream_of(source, self.device())?;
        let spec = type_info(source.object())?.spec;
        let frees_in_stream_order = spec.is_some_and(|spec| spec.frees_in_stream_order);
        if self.handle.follows(stream) && frees_in_stream_order {
            return Ok(());
        }
        Gpu::enter(self.device())?.order(stream, self.handle)?;
        self.admitted.borrow_mut().push(Admitted {
            // Even after a read, a later write on its own stream must not overtake the work. An
            // immutable array is written only after its release, which `release_after` orders.
            waiter: spec.is_none_or(|spec| !spec.is_immutable).then_some(stream),
            storage: source.storage().cloned(),
            outlives_work: !frees_in_stream_order,
            _object: source.object().clone(),
        });
        Ok(())
    }

    fn finish(&mut self) {
        let admitted = self.admitted.take();
        // If the driver has failed, nothing says when the work is over.
        let Ok(gpu) = Gpu::enter(self.device()) else { return mem::forget(admitted) };
        let mut waiters: Vec<_> = admitted.iter().filter_map(|argument| argument.waiter).collect();
        waiters.dedup();
        if waiters.into_iter().any(|waiter| gpu.order(self.handle, waiter).is_err()) {
            // There is nobody to tell, and an idle stream is ordered with all.
            let _ = gpu.synchronize(self.handle);
        }
        let outlasting = admitted.into_iter().filter(|argument| argument.outlives_work);
        let held: Vec<_> = outlasting.filter_map(|argument| argument.storage).collect();
        if !held.is_empty() {
            gpu.release_after(self.handle, held);
        }
    }
}

/// The stream on which an argument is ready.
#[inline]
fn stream_of(source: &Source<'_>, device: Device) -> PyResult<Stream> {
    match source.table() {
        Some(table) => table.current_stream(source.object().py(), device),
        None => Ok(source.storage().map_or(Stream::DEFAULT, Storage::stream)),
    }
}

#[inline]
fn expect_contiguous<T: Element, R: Rank>(argument: &CudaRef<'_, T, R>) -> PyResult<()> {
    if !argument.is_contiguous() {
        bail!(
            Layout,
            "expected a contiguous tensor, got shape {:?} with strides {:?}; pass a contiguous copy",
            argument.shape().as_ref(),
            argument.strides().as_ref()
        );
    }
    Ok(())
}

impl Drop for Launch<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.admitted.get_mut().is_empty() {
            self.finish();
        }
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("device", &self.device())
            .field("stream", &self.handle)
            .finish_non_exhaustive()
    }
}
