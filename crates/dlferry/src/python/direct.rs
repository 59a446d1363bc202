//! The quickest ways to an argument's memory.
//!
//! NumPy arrays, PyTorch tensors and buffers that need no mending take direct paths, which make no
//! `Import`: for a small array that would cost more than all the rest. All else goes by its route.

#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::coerce::coerce;
use super::frameworks::numpy::Array;
use super::frameworks::spec::Reader;
use super::frameworks::torch::{Familiar, bump_version};
use super::import;
use super::interp::detach::LARGE;
use super::interp::owners;
use super::interp::release::release_pending;
use super::protocol::buffer;
use super::route::{Route, type_info};
use crate::borrow::watch::announce_write;
use crate::borrow::{Access, Claim};
use crate::engine::{Conversion, Mode, Side};
use crate::storage::Storage;
use crate::tensor::Descriptor;
use crate::view::Claimed;
use crate::{Element, Error, Rank, Tensor};

/// The object that the caller passed, and whatever else keeps its memory alive.
pub(super) struct Source<'py> {
    keeper: Keeper,
    object: Bound<'py, PyAny>,
}

enum Keeper {
    /// The object is enough.
    Object,
    /// The same, and it is a PyTorch tensor.
    Torch,
    Storage(Storage),
}

impl<'py> Source<'py> {
    #[inline]
    pub(super) fn object(&self) -> &Bound<'py, PyAny> {
        &self.object
    }

    /// Tells the owner that Rust wrote to the memory.
    #[inline]
    pub(super) fn mark_written(&self) {
        match &self.keeper {
            Keeper::Object => {}
            Keeper::Torch => bump_version(&self.object),
            Keeper::Storage(storage) => storage.mark_written(),
        }
    }
}

/// Borrows a host array of `T`.
#[inline(always)]
pub(super) fn borrow<'py, T: Element, R: Rank, const WRITE: bool>(
    object: &Bound<'py, PyAny>,
) -> PyResult<Claimed<T, R, Source<'py>, WRITE>> {
    release_pending(object.py());
    // SAFETY: the description is copied at once, and the result holds the array.
    match Array::exact(object).and_then(|array| unsafe { array.describe_as(T::DTYPE) }) {
        Some(descriptor) => {
            // SAFETY: as above.
            let claimed = unsafe { Claimed::new(&descriptor) }.map_err(|error| *boxed(error))?;
            Ok(claimed.owned_by(Source { keeper: Keeper::Object, object: object.clone() }))
        }
        None => {
            // Joined here, so that the common case above is not built in memory too.
            // SAFETY: the result holds the object and the keeper.
            let (claimed, keeper) = unsafe { borrow_other(object) }?;
            Ok(claimed.owned_by(Source { keeper, object: object.clone() }))
        }
    }
}

/// Borrows an object's values as host elements of `T`: in its own memory if it can, or else in a copy.
#[inline(always)]
pub(super) fn borrow_converted<'py, T: Element, R: Rank>(
    object: &Bound<'py, PyAny>,
) -> PyResult<Claimed<T, R, Source<'py>, false>> {
    release_pending(object.py());
    // SAFETY: each description is copied at once, and the result holds the object and the keeper.
    let (claimed, keeper) = unsafe {
        let direct = describe_directly(object)?.filter(|(given, _)| given.dtype == T::DTYPE);
        // After any refusal, the other way mends the cause or reports it.
        match direct.and_then(|(given, keeper)| Some((Claimed::new(&given).ok()?, keeper))) {
            Some(borrowed) => borrowed,
            None => {
                let tensor = coerce(object, T::DTYPE, align_of::<T>(), R::NDIM)?;
                (Claimed::new(&tensor.descriptor())?, Keeper::Storage(tensor.into_storage()))
            }
        }
    };
    Ok(claimed.owned_by(Source { keeper, object: object.clone() }))
}

/// An error that is returned directly is written over the argument, which keeps that in memory.
#[cold]
#[inline(never)]
fn boxed(error: Error) -> Box<PyErr> {
    Box::new(error.into())
}

/// # Safety
/// `object` and the keeper must be held for longer than the borrow.
#[inline(never)]
unsafe fn borrow_other<T: Element, R: Rank, const WRITE: bool>(
    object: &Bound<'_, PyAny>,
) -> PyResult<(Claimed<T, R, (), WRITE>, Keeper)> {
    // SAFETY: each description is copied at once, and the caller holds what keeps it true.
    unsafe { described(object, |descriptor| Claimed::new(descriptor)) }
}

/// Calls `use_it` with a description of `object`, which stays true while that and the keeper are
/// held.
///
/// # Safety
/// `use_it` must run no Python code, and keep no reference into the description.
#[inline(always)]
unsafe fn described<R>(
    object: &Bound<'_, PyAny>,
    use_it: impl Fn(&Descriptor<'_>) -> crate::Result<R>,
) -> PyResult<(R, Keeper)> {
    // SAFETY: the caller's promise.
    if let Some((descriptor, keeper)) = unsafe { describe_directly(object) }? {
        return Ok((use_it(&descriptor)?, keeper));
    }
    let import = match type_info(object)?.route {
        Route::Reader(Reader { buffer: Some(layouts), read, .. }) => {
            match buffer::request(object, layouts) {
                Ok(buffer) => match buffer.describe_plain() {
                    Some(descriptor) => {
                        return Ok((use_it(descriptor)?, Keeper::Storage(buffer.into_storage())));
                    }
                    None => buffer.import(),
                },
                Err(_) => read(object),
            }
        }
        _ => import::read(object),
    };
    let tensor = import?.into_shared()?;
    Ok((use_it(&tensor.descriptor())?, Keeper::Storage(tensor.into_storage())))
}

/// Imports any tensor without a copy.
#[inline(always)]
pub(super) fn share(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    release_pending(object.py());
    // SAFETY: the description is copied at once.
    if let Some(descriptor) = Array::exact(object).and_then(|array| unsafe { array.describe() })
        && !buffer::has_uneven_strides(&descriptor)
    {
        let storage = owners::of_object(object.clone(), &());
        // SAFETY: the storage holds the array.
        return Ok(unsafe { descriptor.with_storage_inlined(storage) }?);
    }
    share_other(object)
}

/// Calls `use_it` with the memory of a NumPy array or a PyTorch tensor that needs no mending.
/// `None` for any other object.
#[inline(always)]
pub(super) fn with_shared<R>(
    object: &Bound<'_, PyAny>,
    use_it: impl FnOnce(Tensor) -> PyResult<R>,
) -> PyResult<Option<R>> {
    release_pending(object.py());
    // SAFETY: each description is copied at once, and each storage holds the memory.
    let tensor = unsafe {
        let found = match (Array::exact(object), Familiar::of(object)) {
            (Some(array), _) => (array.describe())
                .filter(|descriptor| !buffer::has_uneven_strides(descriptor))
                .map(|descriptor| (descriptor, owners::of_object(object.clone(), &()))),
            (_, Some(tensor)) => tensor.share_plain()?,
            _ => None,
        };
        let Some((descriptor, storage)) = found else { return Ok(None) };
        descriptor.with_storage_inlined(storage)?
    };
    use_it(tensor).map(Some)
}

#[inline(never)]
fn share_other(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    if let Some(tensor) = Familiar::of(object)
        // SAFETY: the description is copied at once.
        && let Some((descriptor, storage)) = unsafe { tensor.share_plain() }?
    {
        // SAFETY: the storage holds the memory.
        return Ok(unsafe { descriptor.with_storage_inlined(storage) }?);
    }
    if let Route::Reader(Reader { buffer: Some(layouts), read, .. }) = type_info(object)?.route {
        return match buffer::request(object, layouts) {
            Ok(buffer) => buffer.into_shared(),
            Err(_) => Ok(read(object)?.into_shared()?),
        };
    }
    import::share(object)
}

/// Borrows a NumPy array or a PyTorch tensor that is small and plain. `None` at any obstacle.
#[cfg(feature = "op")]
#[inline(always)]
pub(super) fn borrow_if_small<'a>(
    object: Borrowed<'a, '_, PyAny>,
) -> Option<crate::op::small::Small<'a>> {
    // SAFETY: the description is copied at once, and the object is enough to keep it true.
    unsafe { crate::op::small::Small::new(&describe_directly(&object).ok()??.0) }
}

/// # Safety
/// The description must be used before any Python code runs.
#[inline(always)]
unsafe fn describe_directly<'a>(
    object: &'a Bound<'_, PyAny>,
) -> PyResult<Option<(Descriptor<'a>, Keeper)>> {
    if let Some(tensor) = Familiar::of(object) {
        // SAFETY: the caller's promise.
        let descriptor = unsafe { tensor.describe_plain() }?;
        // Where the table does not tell the stream, only `__dlpack__` synchronises.
        let is_ready = |given: &Descriptor<'_>| {
            given.device.is_host() || tensor.table().tells_stream_of(given.device)
        };
        return Ok(descriptor.filter(is_ready).map(|descriptor| (descriptor, Keeper::Torch)));
    }
    // SAFETY: the caller's promise.
    let descriptor = Array::exact(object).and_then(|array| unsafe { array.describe() });
    Ok(descriptor.map(|descriptor| (descriptor, Keeper::Object)))
}

#[cfg(feature = "cudarc")]
pub(super) use on_cuda::CudaClaim;

#[cfg(feature = "cudarc")]
mod on_cuda {
    use super::*;
    use crate::element::checked_dtype;
    use crate::layout::Extent;
    use crate::python::protocol::exchange::Exchange;
    use crate::tensor::mismatch_on;
    use crate::{DType, Device, DeviceType};

    type Axes<'a> = (&'a mut [usize], &'a mut [isize]);

    /// A borrowed CUDA array, whose elements the host never reads.
    pub(in crate::python) struct CudaClaim<'py, R: Rank> {
        // Dropped before what keeps the memory alive.
        _claim: Claim,
        axes: R::Owned,
        pub address: u64,
        pub extent: Extent,
        pub dtype: DType,
        pub device: Device,
        pub source: Source<'py>,
    }

    impl<'py, R: Rank> CudaClaim<'py, R> {
        #[inline(always)]
        pub(in crate::python) fn new<T: Element>(
            object: &Bound<'py, PyAny>,
            access: Access,
        ) -> PyResult<Self> {
            Self::with(object, Some(checked_dtype::<T>()), |given, axes| {
                given.claim_as::<T>(axes, access)
            })
        }

        /// For any dtype, at any address.
        #[cfg(feature = "op")]
        #[inline(always)]
        pub(in crate::python) fn untyped(
            object: &Bound<'py, PyAny>,
            access: Access,
        ) -> PyResult<Self> {
            Self::with(object, None, |given, axes| given.claim(axes, 1, access))
        }

        #[inline(always)]
        fn with(
            object: &Bound<'py, PyAny>,
            dtype: Option<DType>,
            claim: impl Fn(&Descriptor<'_>, Axes<'_>) -> crate::Result<(*mut u8, Extent, Claim)>,
        ) -> PyResult<Self> {
            release_pending(object.py());
            let claim = |given: &Descriptor<'_>| {
                let ndim = given.shape.len();
                let has_rank = R::NDIM.is_none_or(|wanted| wanted == ndim);
                let has_dtype = dtype.is_none_or(|wanted| wanted == given.dtype);
                if !has_dtype || !has_rank || !given.device.is_cuda_memory() {
                    return Err(mismatch_on(DeviceType::CUDA, dtype, R::NDIM, given));
                }
                let mut axes = R::blank(ndim)?;
                let (data, extent, claim) = claim(given, R::parts_mut(&mut axes))?;
                let device = Device::cuda(given.device.id());
                Ok((claim, axes, data.addr() as u64, extent, given.dtype, device))
            };
            // SAFETY: the closure only copies and checks the description.
            let ((_claim, axes, address, extent, dtype, device), keeper) =
                unsafe { described(object, claim) }?;
            Ok(Self {
                _claim,
                axes,
                address,
                extent,
                dtype,
                device,
                source: Source { keeper, object: object.clone() },
            })
        }

        #[inline]
        pub(in crate::python) fn shape(&self) -> &[usize] {
            R::parts(&self.axes).0
        }

        #[inline]
        pub(in crate::python) fn axes(&self) -> (R::Shape<'_>, R::Strides<'_>) {
            let (shape, strides) = R::parts(&self.axes);
            // SAFETY: the axes never change, and the result borrows `self`.
            unsafe { R::expose(R::from_slices(shape, strides)) }
        }
    }

    impl Source<'_> {
        /// The storage, unless the object alone keeps the memory alive.
        #[inline]
        pub(in crate::python) fn storage(&self) -> Option<&Storage> {
            if let Keeper::Storage(storage) = &self.keeper { Some(storage) } else { None }
        }

        /// The table on whose current stream the memory is ready, if it came by the direct path.
        #[inline]
        pub(in crate::python) fn table(&self) -> Option<Exchange> {
            let is_direct = matches!(self.keeper, Keeper::Torch);
            Familiar::of(&self.object).filter(|_| is_direct).map(Familiar::table)
        }
    }
}

/// Copies between NumPy arrays for which making two tensors would cost more than the copy.
/// At any obstacle it touches nothing and gives `None`, and the general route takes over.
#[inline]
pub(super) fn copy_small_arrays(
    dst: &Bound<'_, PyAny>,
    src: &Bound<'_, PyAny>,
    mode: Mode,
) -> Option<()> {
    // SAFETY: nothing in this function runs Python code.
    let (to, from) = unsafe { (Array::exact(dst)?.describe()?, Array::exact(src)?.describe()?) };
    if !to.shape.iter().eq(from.shape) {
        return None;
    }
    let conversion = Conversion::new(from.dtype, to.dtype, mode).ok()?;
    let (mut to_axes, mut from_axes) = Default::default();
    let (source, _read) = borrow_small(&from, &mut from_axes, Access::Read)?;
    let (target, _write) = borrow_small(&to, &mut to_axes, Access::Write)?;
    // SAFETY: NumPy's own description, and no Python code has run since it was read. Both sides are
    // borrowed, which also proves that they are disjoint.
    unsafe { conversion.copy(&target, &source) };
    announce_write(target.data.addr(), (target.shape, target.strides), 8 * to.dtype.itemsize());
    Some(())
}

/// Validates and borrows a small array in host memory, keeping its axes in `room`.
#[inline(always)]
fn borrow_small<'a>(
    array: &Descriptor<'_>,
    room: &'a mut ([usize; 6], [isize; 6]),
    access: Access,
) -> Option<(Side<'a>, Claim)> {
    let Descriptor { dtype, packing, .. } = *array;
    let ndim = array.shape.len();
    let shape = room.0.get_mut(..ndim)?;
    let strides = room.1.get_mut(..ndim)?;
    let (data, extent, claim) = array.claim((shape, strides), 1, access).ok()?;
    let side = Side { data, offset: 0, dtype, packing, shape, strides };
    (extent.len * dtype.itemsize() < LARGE).then_some((side, claim))
}
