//! Calling another library's `__dlpack_c_exchange_api__`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use dlferry_sys::*;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::capsule::adopt;
use crate::dlpack::describe;
use crate::error::{Error, ErrorKind, bail};
use crate::python::interp::capi::derives_from;
use crate::python::interp::release::Interpreter;
use crate::tensor::{Descriptor, measure};
use crate::{DType, Device, ManagedTensor, Packing, Stream, Tensor};

/// A table of major version 1 that has the functions that we rely on.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    api: &'static DLPackExchangeAPI,
    /// The address of the type that it serves.
    class: usize,
}

// SAFETY: a table is immutable, and lives as long as the process.
unsafe impl Send for Exchange {}
// SAFETY: a table is immutable, so threads may read it at once.
unsafe impl Sync for Exchange {}

impl PartialEq for Exchange {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.api, other.api)
    }
}

/// More tables than this in a chain of older versions are taken for a loop.
const MAX_VERSIONS: usize = 16;

impl Exchange {
    /// The table that `class` itself defines. An inherited one does not count, since it
    /// would bypass whatever the subclass has changed.
    pub(crate) fn published_by(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        let name = "__dlpack_c_exchange_api__";
        if !class.getattr("__dict__")?.contains(name)? {
            return Ok(None);
        }
        let capsule = class.getattr(name)?.cast_into::<PyCapsule>().ok();
        let pointer = capsule
            .and_then(|capsule| capsule.pointer_checked(Some(EXCHANGE_API_CAPSULE_NAME)).ok());
        // SAFETY: a capsule of this name holds a static header, as does each link. One of
        // major version 1 begins a whole table.
        let table = unsafe {
            let older =
                |header: &NonNull<DLPackExchangeAPIHeader>| NonNull::new(header.as_ref().prev_api);
            std::iter::successors(pointer.map(NonNull::cast), older)
                .take(MAX_VERSIONS)
                .find(|header| header.as_ref().version.major == DLPACK_MAJOR_VERSION)
                .map(|header| header.cast::<DLPackExchangeAPI>().as_ref())
        };
        let is_complete = |table: &&DLPackExchangeAPI| {
            table.managed_tensor_from_py_object_no_sync.is_some()
                && table.managed_tensor_to_py_object_no_sync.is_some()
        };
        Ok(table.filter(is_complete).map(|api| Self { api, class: class.as_ptr().addr() }))
    }

    /// Takes an object of the type that published the table, which does not synchronise.
    pub(crate) fn import(self, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        if !derives_from(&object.get_type(), std::ptr::without_provenance_mut(self.class)) {
            bail!(NotATensor, "the object changed its class while it was being imported");
        }
        let export = self.api.managed_tensor_from_py_object_no_sync;
        let mut managed = null_mut();
        // SAFETY: we are attached, and the table serves the object's type.
        if export.is_none_or(|export| unsafe { export(object.as_ptr().cast(), &mut managed) } != 0)
        {
            return Err(PyErr::fetch(object.py()));
        }
        let Some(managed) = NonNull::new(managed) else {
            bail!(Malformed, "the exchange table reported success but gave a null tensor")
        };
        // SAFETY: on success the table has given us a live tensor to release.
        Ok(unsafe { adopt(managed, false) }?)
    }

    pub(crate) fn can_describe(self) -> bool {
        self.api.dltensor_from_py_object_no_sync.is_some()
    }

    /// Describes `object` without owning it. There are no flags, so it counts as writable.
    ///
    /// # Safety
    /// `object` must be of a type that this table serves, and the result be used before any
    /// Python code runs.
    #[inline(always)]
    pub(crate) unsafe fn describe<'a>(
        self,
        object: &'a Bound<'_, PyAny>,
    ) -> PyResult<Descriptor<'a>> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the thread is attached, the table serves the object's type, and success fills the
        // struct. The caller uses the shape and strides before Python code can change them.
        unsafe {
            let view = self.api.dltensor_from_py_object_no_sync;
            if view.is_none_or(|view| view(object.as_ptr().cast(), tensor.as_mut_ptr()) != 0) {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(describe(tensor.assume_init_ref(), Some(0))?)
        }
    }

    /// Makes the library's own kind of tensor, and its current stream wait for the values.
    #[inline]
    pub(crate) fn export(self, py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        if tensor.device().has_streams() {
            let stream = self.current_stream(py, tensor.device())?;
            tensor = tensor.handed_to(stream)?;
        }
        self.wrap(py, tensor.into_dlpack_for::<Interpreter>(0))
    }

    /// Makes the library's own kind of tensor. Nothing waits.
    #[inline]
    pub(crate) fn wrap(self, py: Python<'_>, managed: ManagedTensor) -> PyResult<Bound<'_, PyAny>> {
        let mut object = null_mut();
        // SAFETY: we are attached; the function takes the tensor, and gives a new reference.
        unsafe {
            let wrap = self.api.managed_tensor_to_py_object_no_sync;
            if wrap.is_none_or(|wrap| wrap(managed.into_raw().as_ptr(), &mut object) != 0) {
                return Err(PyErr::fetch(py));
            }
            Bound::from_owned_ptr_or_err(py, object.cast())
        }
    }

    /// Whether the table is enough for memory on `device`. If not, `__dlpack__` must be called.
    #[inline]
    pub(crate) fn tells_stream_of(self, device: Device) -> bool {
        device.has_streams() && self.api.current_work_stream.is_some()
    }

    /// The stream on which the library is queueing its work.
    #[inline]
    pub(crate) fn current_stream(self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        let DLDevice { device_type, device_id } = device.into();
        let mut stream = null_mut();
        // SAFETY: we are attached, and a library keeps the streams that its tensors are on.
        unsafe {
            let query = self.api.current_work_stream;
            if query.is_some_and(|query| query(device_type, device_id, &mut stream) != 0) {
                return Err(PyErr::fetch(py));
            }
            Ok(Stream::from_raw(stream))
        }
    }

    /// A tensor from this table, counted as ready on the library's current stream. `None` if that
    /// cannot be known, and `__dlpack__` must be called instead.
    #[inline]
    pub(crate) fn on_current_stream(
        self,
        py: Python<'_>,
        tensor: Tensor,
    ) -> PyResult<Option<Tensor>> {
        let device = tensor.device();
        Ok(if device.is_host() {
            Some(tensor)
        } else if self.tells_stream_of(device) {
            Some(tensor.ready_on((self.current_stream(py, device)?, None)))
        } else {
            None
        })
    }

    /// A new array of the library's own, or `None` if the table cannot make one of this dtype.
    pub(crate) fn allocate<'py>(
        self,
        py: Python<'py>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        /// # Safety
        /// `slot` must be the one below, and the strings null or valid for this call.
        unsafe extern "C" fn set_error(slot: *mut c_void, kind: *const c_char, why: *const c_char) {
            // SAFETY: the slot is the `Option<Error>` below, and each string is valid unless it is null.
            unsafe {
                let [kind, why] = [kind, why]
                    .map(|text| if text.is_null() { c"" } else { CStr::from_ptr(text) })
                    .map(CStr::to_string_lossy);
                let is_memory = kind == "MemoryError";
                let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Unsupported };
                // PyTorch appends a C++ trace.
                let why = why.lines().next().unwrap_or("");
                *slot.cast::<Option<Error>>() =
                    Some(Error::new(kind, format_args!("the caller's allocator failed: {why}")));
            }
        }
        let allocator = self.api.managed_tensor_allocator.filter(|_| !dtype.is_subbyte());
        let Some(allocate) = allocator else { return Ok(None) };
        measure(shape, dtype, Packing::Padded)?;
        let mut prototype = DLTensor {
            data: null_mut(),
            device: device.into(),
            ndim: shape.len() as i32,
            dtype: dtype.into(),
            shape: shape.as_ptr().cast_mut().cast(),
            strides: null_mut(),
            byte_offset: 0,
        };
        let mut managed = null_mut();
        let mut error = None::<Error>;
        let slot = (&raw mut error).cast();
        // SAFETY: the table's contract; the shape is only read.
        let status = unsafe { allocate(&mut prototype, &mut managed, slot, Some(set_error)) };
        match (status, NonNull::new(managed), error) {
            (0, Some(managed), _) => {
                // SAFETY: on success the tensor is ours.
                self.wrap(py, unsafe { ManagedTensor::from_raw(managed) }).map(Some)
            }
            (.., Some(error)) => Err(error.into()),
            _ => bail!(Malformed, "the caller's allocator gave neither a tensor nor an error"),
        }
    }
}
