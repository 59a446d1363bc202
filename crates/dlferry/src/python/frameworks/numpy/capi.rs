//! NumPy's table of C functions, and making an `ndarray` over a tensor's memory with it.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{null, null_mut};

use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::array::{WRITEABLE, trust_type};
use super::dtypes;
use crate::Tensor;
use crate::python::interp::capi::{header_size, loaded_module};
use crate::python::object::{address_for_python, byte_strides};
use crate::storage::{Context, Storage, without_unwinding};

/// The ABI versions of NumPy 1.x and 2.x.
const KNOWN_ABIS: [c_uint; 2] = [0x0100_0009, 0x0200_0000];

type NewFromDescr = unsafe extern "C" fn(
    class: *mut PyTypeObject,
    stolen_descr: *mut PyObject,
    ndim: c_int,
    shape: *const usize,
    byte_strides: *const isize,
    data: *mut u8,
    flags: c_int,
    parent: *mut PyObject,
) -> *mut PyObject;
type SetBaseObject =
    unsafe extern "C" fn(array: *mut PyObject, stolen_base: *mut PyObject) -> c_int;

pub(super) struct Api {
    array_type: Py<PyType>,
    base_type: Py<PyType>,
    new_from_descr: NewFromDescr,
    set_base_object: SetBaseObject,
}

impl Api {
    /// Reads the function table of the NumPy that is loaded, if its ABI is known.
    pub(super) fn load(py: Python<'_>) -> PyResult<Option<Self>> {
        for name in ["numpy._core._multiarray_umath", "numpy.core._multiarray_umath"] {
            let Some(module) = loaded_module(py, name)? else { continue };
            let Some(capsule) = module.getattr_opt("_ARRAY_API")? else { continue };
            let table = capsule.cast::<PyCapsule>()?.pointer_checked(None)?.cast::<*mut c_void>();
            let base_type = base_type(py)?;
            // SAFETY: entry 0 gives the version in every NumPy, and the version fixes the rest.
            return Ok(unsafe {
                let entry = |index| table.add(index).read();
                let version =
                    transmute::<*mut c_void, unsafe extern "C" fn() -> c_uint>(entry(0))();
                KNOWN_ABIS.contains(&version).then(|| {
                    trust_type(entry(2).cast());
                    Self {
                        array_type: PyType::from_borrowed_type_ptr(py, entry(2).cast()).unbind(),
                        base_type,
                        new_from_descr: transmute::<*mut c_void, NewFromDescr>(entry(94)),
                        set_base_object: transmute::<*mut c_void, SetBaseObject>(entry(282)),
                    }
                })
            });
        }
        Ok(None)
    }

    /// Starts to share a tensor that is on the host and whose elements are whole bytes.
    #[inline(always)]
    pub(super) fn start_array<'py>(
        &'static self,
        py: Python<'py>,
        tensor: &Tensor,
    ) -> PyResult<Unowned<'py>> {
        assert!(tensor.device().is_host() && tensor.item_bits().is_multiple_of(8));
        let descr = dtypes::object(py, tensor.dtype())?;
        let is_row_major = tensor.is_contiguous() && !tensor.has_given_strides();
        let strides = (!is_row_major).then(|| byte_strides(tensor));
        // SAFETY: the layout is the tensor's own, and nothing can see the array until it holds the
        // memory. The call steals a reference, also when it fails.
        let array = unsafe {
            let array = (self.new_from_descr)(
                self.array_type.as_ptr().cast(),
                descr.clone().into_ptr(),
                tensor.ndim() as c_int,
                tensor.shape().as_ptr(),
                strides.as_ref().map_or(null(), Vec::as_ptr),
                address_for_python(tensor),
                if tensor.is_read_only() { 0 } else { WRITEABLE },
                null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)?
        };
        Ok(Unowned { api: self, array, owner: tensor.storage().context() })
    }
}

/// An array that does not hold its memory yet. Making one takes two steps so that the tensor is
/// never moved whole, which would add a quarter to the cost.
pub(crate) struct Unowned<'py> {
    api: &'static Api,
    array: Bound<'py, PyAny>,
    owner: Context,
}

impl<'py> Unowned<'py> {
    /// `storage` must be that of the tensor that this was started with.
    #[inline(always)]
    pub(crate) fn holding(self, storage: Storage) -> PyResult<Bound<'py, PyAny>> {
        let Self { api, array, owner } = self;
        assert!(storage.context() == owner);
        // SAFETY: the base is filled before anything can see it. NumPy steals its reference, also
        // when it fails.
        unsafe {
            let base = ffi::PyObject_Malloc(base_size()).cast::<PyObject>();
            // Given null, this raises `MemoryError`.
            if ffi::PyObject_Init(base, api.base_type.as_ptr().cast()).is_null() {
                return Err(PyErr::fetch(array.py()));
            }
            storage_in(base).write(storage);
            if (api.set_base_object)(array.as_ptr(), base) != 0 {
                return Err(PyErr::fetch(array.py()));
            }
        }
        Ok(array)
    }
}

#[inline(always)]
fn base_size() -> usize {
    header_size() + size_of::<Storage>()
}

#[inline(always)]
fn storage_in(base: *mut PyObject) -> *mut Storage {
    base.wrapping_byte_add(header_size()).cast()
}

/// The type of an array's `base`: a header and a storage. It is a bare type because a capsule or a
/// PyO3 class would be a good part of the cost of returning a small array.
fn base_type(py: Python<'_>) -> PyResult<Py<PyType>> {
    /// # Safety
    /// `base` must come from [`Unowned::holding`], and be dying.
    unsafe extern "C" fn deallocate(base: *mut PyObject) {
        // SAFETY: a dying base holds a storage, and a reference to its type. Each is given up once.
        unsafe {
            let class = ffi::Py_TYPE(base);
            let storage = storage_in(base).read();
            ffi::PyObject_Free(base.cast());
            ffi::Py_DECREF(class.cast());
            without_unwinding(|| drop(storage));
        }
    }
    let mut slots = [
        ffi::PyType_Slot { slot: ffi::Py_tp_dealloc, pfunc: deallocate as *mut _ },
        ffi::PyType_Slot { slot: 0, pfunc: null_mut() },
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"dlferry.Memory".as_ptr(),
        basicsize: base_size() as c_int,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION | ffi::Py_TPFLAGS_IMMUTABLETYPE) as c_uint,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: a valid specification, whose name is static.
    let class = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&mut spec)) }?;
    Ok(class.cast_into()?.unbind())
}
