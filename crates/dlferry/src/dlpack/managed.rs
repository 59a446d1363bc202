//! DLPack's structs: reading them, and owners that call the deleter exactly once.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};

use dlferry_sys::*;

use crate::error::{Result, bail};
use crate::layout::MAX_RANK;
use crate::storage::{Context, OwnerKind, Storage};
use crate::tensor::{Descriptor, Place, Strides, Writability};
use crate::{Packing, Tensor};

/// What the two managed structs have in common.
pub(crate) trait Raw: Sized + 'static {
    fn new(tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;

    /// Works whatever the version is.
    ///
    /// # Safety
    /// `this` must point to a live struct of the type.
    unsafe fn deleter(this: *mut Self) -> Option<unsafe extern "C" fn(*mut Self)>;

    /// # Safety
    /// `this` must point to a live struct of the type, whose shape and strides, given a plausible
    /// `ndim`, are null or that long, and stay as they are for `'a`. A producer may change them
    /// whenever it runs.
    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>>;

    /// Calls the deleter, if there is one.
    ///
    /// # Safety
    /// `this` must point to a live struct of the type, which is never used again.
    unsafe fn delete(this: *mut c_void) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(deleter) = Self::deleter(this.cast()) {
                deleter(this.cast());
            }
        }
    }
}

impl Raw for DLManagedTensorVersioned {
    #[inline]
    fn new(dl_tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        let version = DLPackVersion::CURRENT;
        let manager_ctx = null_mut();
        Self { version, manager_ctx, deleter: Some(deleter), flags, dl_tensor }
    }

    #[inline]
    unsafe fn deleter(this: *mut Self) -> Option<unsafe extern "C" fn(*mut Self)> {
        // SAFETY: this field is in the same place in every version.
        unsafe { (*this).deleter }
    }

    #[inline(always)]
    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>> {
        // SAFETY: this field is in the same place in every version.
        let DLPackVersion { major, minor } = unsafe { (*this).version };
        if major != DLPACK_MAJOR_VERSION {
            bail!(Unsupported, "expected DLPack major version 1, got version {major}.{minor}");
        }
        // SAFETY: the version is one whose layout we know.
        unsafe { describe(&(*this).dl_tensor, Some((*this).flags)) }
    }
}

impl Raw for DLManagedTensor {
    fn new(dl_tensor: DLTensor, _flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { dl_tensor, manager_ctx: null_mut(), deleter: Some(deleter) }
    }

    unsafe fn deleter(this: *mut Self) -> Option<unsafe extern "C" fn(*mut Self)> {
        // SAFETY: the caller's promise.
        unsafe { (*this).deleter }
    }

    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>> {
        // SAFETY: the caller's promise.
        unsafe { describe(&(*this).dl_tensor, None) }
    }
}

macro_rules! owner {
    ($(#[$doc:meta])* $name:ident($raw:ident)) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[repr(transparent)]
        pub struct $name(NonNull<$raw>);

        // SAFETY: `from_raw` requires a deleter that works on any thread.
        unsafe impl Send for $name {}
        // SAFETY: a shared reference gives only the pointer.
        unsafe impl Sync for $name {}

        impl $name {
            /// Takes over a managed tensor from other code.
            ///
            /// # Safety
            /// `raw` must point to a live managed tensor that nobody else will release,
            /// whose deleter may be called on any thread. Its fields may hold nonsense
            /// that can be recognised as such, but its shape and strides, unless null, must
            /// have `ndim` entries, and a valid description must be true: the memory is
            /// initialised, is writable unless marked, and lasts until the deleter runs.
            /// Other code must not write to it while Rust borrows it, nor read it while
            /// Rust writes.
            #[inline]
            pub unsafe fn from_raw(raw: NonNull<$raw>) -> Self {
                Self(raw)
            }

            /// Hands the tensor to other code, which must call its deleter once.
            #[inline]
            #[must_use = "dropping the pointer leaks the tensor"]
            pub fn into_raw(self) -> NonNull<$raw> {
                ManuallyDrop::new(self).0
            }

            #[inline(always)]
            pub(super) fn into_tensor(self) -> Result<Tensor> {
                // SAFETY: the promises made to `from_raw`.
                unsafe { import(self.into_raw()) }
            }

            /// The struct, which `self` still owns.
            #[inline]
            pub fn as_ptr(&self) -> *const $raw {
                self.0.as_ptr()
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: we own the tensor, and this is its one release.
                unsafe { $raw::delete(self.0.as_ptr().cast()) }
            }
        }
    };
}

owner! {
    /// An owned `DLManagedTensorVersioned`, released when dropped.
    ///
    /// It is laid out as a non-null pointer to one, so an `extern "C"` function can take or
    /// return it, or an `Option` of it.
    ManagedTensor(DLManagedTensorVersioned)
}
owner! {
    /// An owned `DLManagedTensor` from before DLPack 1.0, released when dropped. It is laid
    /// out as a non-null pointer to one.
    LegacyManagedTensor(DLManagedTensor)
}

/// # Safety
/// As for [`ManagedTensor::from_raw`].
#[inline(always)]
unsafe fn import<M: Raw>(managed: NonNull<M>) -> Result<Tensor> {
    /// # Safety
    /// As for [`OwnerKind::release`], with the context made below.
    unsafe fn release<M: Raw>([managed, _]: Context) {
        // SAFETY: the tensor below, released once.
        unsafe { M::delete(managed) }
    }
    let kind = &const {
        OwnerKind {
            release: release::<M>,
            written: None,
            nests: true,
            opaque: true,
            private: false,
        }
    };
    // SAFETY: the caller's promise. The storage comes first, to release on every path.
    unsafe {
        let storage = Storage::new([managed.as_ptr().cast(), null_mut()], kind);
        M::describe(managed.as_ptr())?.with_storage_inlined(storage)
    }
}

/// Reads a `DLTensor`, with the flags of its managed struct if that has any.
///
/// # Safety
/// Given a plausible `ndim`, shape and strides must be null or that long, for `'a`.
#[inline(always)]
pub(crate) unsafe fn describe<'a>(tensor: &DLTensor, flags: Option<u64>) -> Result<Descriptor<'a>> {
    let DLTensor { data, device, ndim, dtype, shape, strides, byte_offset } = *tensor;
    let Some(rank) = usize::try_from(ndim).ok().filter(|rank| *rank <= MAX_RANK) else {
        bail!(Malformed, "expected ndim from 0 to {MAX_RANK}, got ndim {ndim}", ndim = { ndim });
    };
    if rank > 0 && (shape.is_null() || !shape.is_aligned() || !strides.is_aligned()) {
        let ndim = rank;
        bail!(
            Malformed,
            "ndim is {ndim}, but the shape is null or it or the strides are misaligned"
        );
    }
    let has = |flag| flags.is_some_and(|flags| flags & flag != 0);
    // SAFETY: the caller's promise; the pointers are aligned and not null where they are used.
    let (shape, strides) = unsafe {
        match (rank, strides.is_null()) {
            (0, _) => (&[][..], Strides::RowMajor),
            (_, true) => (std::slice::from_raw_parts(shape, rank), Strides::RowMajor),
            (_, false) => (
                std::slice::from_raw_parts(shape, rank),
                Strides::Elements(std::slice::from_raw_parts(strides.cast(), rank)),
            ),
        }
    };
    let padded = has(DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED);
    Ok(Descriptor {
        place: Place { data: data.cast(), byte_offset: byte_offset as usize },
        device: device.into(),
        dtype: dtype.try_into()?,
        packing: if padded { Packing::Padded } else { Packing::Packed },
        writability: match flags {
            Some(_) => Writability::of(!has(DLPACK_FLAG_BITMASK_READ_ONLY)),
            None => Writability::Unproven,
        },
        shape,
        strides,
    })
}
