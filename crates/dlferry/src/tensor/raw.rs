//! The unsafe ways in.

#![allow(unsafe_code)]

use std::ffi::c_void;

use super::describe::effective_packing;
use super::{Descriptor, Place, Strides, Tensor, Writability};
use crate::error::{Result, bail};
use crate::layout::{Extent, Layout};
use crate::storage::{OwnerKind, Storage};
use crate::{DType, Device, Element, Packing, Stream};

// SAFETY: the storage works from any thread, and the memory is only reached under a borrow,
// which is tracked across threads.
unsafe impl Send for Tensor {}
// SAFETY: a shared tensor reaches its memory only under a borrow too, and its storage is `Sync`.
unsafe impl Sync for Tensor {}

/// A description of memory for [`Tensor::from_raw_parts`]. It starts as row-major, packed,
/// read-only and on the CPU.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RawParts<'a>(Descriptor<'a>);

impl<'a> RawParts<'a> {
    /// `data` is the address of element `[0, 0, ...]`, or a device's buffer handle.
    #[inline]
    pub fn new(data: *mut c_void, dtype: DType, shape: &'a [usize]) -> Self {
        Self(Descriptor {
            place: Place::at(data.cast()),
            device: Device::CPU,
            dtype,
            packing: Packing::Packed,
            writability: Writability::ReadOnly,
            shape: signed(shape),
            strides: Strides::RowMajor,
        })
    }

    /// Sets the step of each axis, in elements.
    pub fn strides(self, strides: &'a [isize]) -> Self {
        Self(Descriptor { strides: Strides::Elements(strides), ..self.0 })
    }

    /// Sets the bytes from `data` to element `[0, 0, ...]`.
    pub fn byte_offset(mut self, byte_offset: usize) -> Self {
        self.0.place.byte_offset = byte_offset;
        self
    }

    /// Sets where the memory lives.
    pub fn device(self, device: Device) -> Self {
        Self(Descriptor { device, ..self.0 })
    }

    /// Sets how sub-byte elements are stored.
    pub fn packing(self, packing: Packing) -> Self {
        Self(Descriptor { packing, ..self.0 })
    }

    /// Sets whether the memory may be written.
    pub fn writable(self, writable: bool) -> Self {
        Self(Descriptor { writability: Writability::of(writable), ..self.0 })
    }
}

impl Tensor {
    /// Makes a tensor over any memory, on any device. `owner` is dropped, on any thread,
    /// after the last tensor or export that uses the memory; also when this call fails.
    ///
    /// # Safety
    /// Until `owner` is dropped, every element that `parts` describes must lie in one
    /// allocation on that device and be initialised, and be writable if `parts` says so.
    /// Nothing else may write it while a tensor is borrowed, nor read it while one is
    /// borrowed for writing. The pointer must stay valid when `owner` is moved, which a
    /// pointer into `owner` itself, or into a `Box`, does not.
    ///
    /// # Errors
    /// If the description is impossible: sizes that overflow, a null pointer with elements,
    /// or strides of another length than the shape.
    pub unsafe fn from_raw_parts(parts: RawParts<'_>, owner: impl Send + 'static) -> Result<Self> {
        // SAFETY: the storage holds `owner`, which the caller says keeps the memory as described.
        unsafe { Self::from_storage(parts, Storage::from_owner(owner).0) }
    }

    /// Makes a tensor over memory that a storage keeps alive.
    ///
    /// # Safety
    /// `storage` must keep the memory as [`Tensor::from_raw_parts`] requires of an owner.
    #[inline(always)]
    pub(crate) unsafe fn from_storage(parts: RawParts<'_>, storage: Storage) -> Result<Self> {
        if let Descriptor { shape, strides: Strides::Elements(strides), .. } = parts.0
            && strides.len() != shape.len()
        {
            bail!(Shape, "expected one stride for each axis of shape {shape:?}, got {strides:?}");
        }
        // SAFETY: the caller says that `storage` keeps the memory as described.
        unsafe { parts.0.with_storage(storage) }
    }

    /// Drops the read-only mark, without a copy.
    ///
    /// This is the opt-in for writing to a tensor from a legacy capsule, which cannot say
    /// that it is writable, and for sharing read-only memory, such as mapped weights, with
    /// a consumer that would lose the mark.
    ///
    /// # Safety
    /// Either the memory's owner allows it to be written, or nothing writes through the
    /// result or anything made from it.
    #[must_use]
    pub unsafe fn assume_writable(self) -> Self {
        Self { writability: Writability::Writable, ..self }
    }

    /// States that the values are ready on `stream`. Nothing waits. This is for a tensor from raw
    /// parts or from a managed tensor, and for a tensor that you have just queued a write to.
    ///
    /// # Safety
    /// Work that is queued on `stream` from now on must come after every pending write.
    #[must_use]
    pub unsafe fn assume_ready_on(self, stream: Stream) -> Self {
        self.ready_on((stream, None))
    }

    /// Describes the tensor as a producer would.
    #[inline]
    pub(crate) fn descriptor(&self) -> Descriptor<'_> {
        let Self { place, device, dtype, packing, writability, .. } = *self;
        let shape = signed(self.shape());
        let strides = Strides::Elements(self.strides());
        Descriptor { place, device, dtype, packing, writability, shape, strides }
    }
}

impl Descriptor<'_> {
    /// Validates the description, and makes a tensor that `storage` keeps alive.
    ///
    /// A failure drops `storage`, which may free the shape. So `self` is not taken by value: the
    /// references inside an argument must be valid for the whole call.
    ///
    /// # Safety
    /// If the description is valid, `storage` must keep the memory that it describes alive
    /// and initialised, and writable if it says so.
    #[inline(never)]
    pub(crate) unsafe fn with_storage(&self, storage: Storage) -> Result<Tensor> {
        // SAFETY: the caller says that `storage` keeps the memory as described.
        unsafe { self.with_storage_inlined(storage) }
    }

    /// [`with_storage`](Self::with_storage), inlined. Each use adds 4 kB of code, so it is for the
    /// few paths that are so quick that a call would slow them.
    ///
    /// # Safety
    /// If the description is valid, `storage` must keep the memory that it describes alive
    /// and initialised, and writable if it says so.
    #[inline(always)]
    pub(crate) unsafe fn with_storage_inlined(&self, storage: Storage) -> Result<Tensor> {
        let mut layout = Layout::blank(self.shape.len())?;
        let (place, extent) = self.validate_into(&mut layout)?;
        let Self { device, dtype, writability, .. } = *self;
        let packing = effective_packing(dtype, self.packing);
        Ok(Tensor { place, dtype, packing, writability, device, extent, layout, storage })
    }

    /// Makes the tensor where it is to stay, since moving one that has just been written stalls the
    /// processor. `place` is given a tensor with no elements, and gives back where it has put that.
    ///
    /// # Safety
    /// If the description is valid, `storage` must keep the memory that it describes alive and
    /// initialised, and writable if it says so. After a failure, the tensor must only be dropped.
    #[inline(always)]
    pub(crate) unsafe fn with_storage_in<'t>(
        &self,
        storage: Storage,
        place: impl FnOnce(Tensor) -> &'t mut Tensor,
    ) -> Result<()> {
        let Self { device, dtype, writability, .. } = *self;
        let tensor = place(Tensor {
            place: self.place,
            dtype,
            packing: effective_packing(dtype, self.packing),
            writability,
            device,
            extent: Extent { len: 0, before: 0, span: 0, contiguous: true },
            layout: Layout::blank(self.shape.len())?,
            storage,
        });
        (tensor.place, tensor.extent) = self.validate_into(&mut tensor.layout)?;
        Ok(())
    }

    #[inline(always)]
    fn validate_into(&self, layout: &mut Layout) -> Result<(Place, Extent)> {
        let (shape, strides) = layout.parts_mut();
        let validated = self.validate(shape, strides)?;
        if self.shape.contains(&1) {
            match self.strides {
                Strides::RowMajor => {}
                Strides::Elements(given) => layout.remember_strides(given, 1),
                Strides::Bytes(given) => {
                    layout.remember_strides(given, self.dtype.itemsize() as isize)
                }
            }
        }
        Ok(validated)
    }
}

/// A valid description of memory that nothing keeps alive yet.
///
/// An adapter makes this before it takes another crate's owner apart, so that it can give the
/// owner back whole if the description is refused.
pub(crate) struct Unowned(Tensor);

impl Unowned {
    #[inline(always)]
    pub(crate) fn new(parts: RawParts<'_>) -> Result<Self> {
        const NOBODY: OwnerKind = OwnerKind {
            release: |_| (),
            written: None,
            nests: false,
            opaque: false,
            private: false,
        };
        // SAFETY: releasing does nothing, and nothing can read the tensor until it has an owner.
        unsafe { Tensor::from_storage(parts, Storage::new([std::ptr::null_mut(); 2], &NOBODY)) }
            .map(Self)
    }

    /// The tensor, kept alive by `storage`. Its pointer is derived afresh from `buffer`, since
    /// taking the owner apart may have invalidated the pointer in the description.
    ///
    /// # Safety
    /// `storage` must keep the memory as [`Tensor::from_raw_parts`] requires of an owner, and
    /// `buffer` must point into that memory's allocation.
    #[inline(always)]
    pub(crate) unsafe fn kept_by(self, storage: Storage, buffer: *mut u8) -> Tensor {
        let place = Place::at(buffer.with_addr(self.0.data_ptr().addr()));
        // It owns nothing, so this only saves a call.
        std::mem::forget(self.0.storage);
        Tensor { place, storage, ..self.0 }
    }

    /// The tensor, which takes over `values`.
    ///
    /// # Panics
    /// If the description reaches outside `values`.
    #[inline(always)]
    pub(crate) fn in_vec<T: Element>(self, values: Vec<T>) -> Tensor {
        let held = values.as_ptr_range();
        let reached = self.0.address_range();
        let is_inside = held.start.addr() <= reached.start && reached.end <= held.end.addr();
        assert!(self.0.device.is_cpu() && (is_inside || self.0.is_empty()));
        let (storage, buffer) = Storage::from_vec(values);
        // SAFETY: every byte that the tensor reaches is in the vector, which only `storage` holds.
        // Elements have no padding, so those bytes are initialised.
        unsafe { self.kept_by(storage, buffer.cast()) }
    }
}

/// A shape as DLPack spells it.
#[inline(always)]
fn signed(shape: &[usize]) -> &[i64] {
    // SAFETY: `usize` has 64 bits, and any of them is a valid `i64`.
    unsafe { std::slice::from_raw_parts(shape.as_ptr().cast(), shape.len()) }
}
