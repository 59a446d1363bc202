//! Managed tensors in: owners that call the deleter exactly once, and reading what they describe.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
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
    /// The name of a Python capsule that holds the struct.
    const CAPSULE_NAME: &CStr;

    fn new(tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;

    /// # Safety
    /// `this` must point to a live struct of the type, whose shape and strides, given a plausible
    /// `ndim`, are null or that long, and stay as they are for `'a`. A producer may change them
    /// whenever it runs.
    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>>;

    /// Calls the deleter, if there is one. It is in the same place in every version.
    ///
    /// # Safety
    /// `this` must point to a live struct of the type, which is never used again.
    unsafe fn delete(this: *mut c_void);
}

impl Raw for DLManagedTensorVersioned {
    const CAPSULE_NAME: &CStr = VERSIONED_CAPSULE_NAME;

    #[inline]
    fn new(dl_tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        let version = DLPackVersion::CURRENT;
        let manager_ctx = null_mut();
        Self { version, manager_ctx, deleter: Some(deleter), flags, dl_tensor }
    }

    #[inline]
    unsafe fn delete(this: *mut c_void) {
        // SAFETY: the struct is live, and the caller never uses it after its deleter has run.
        unsafe { (*this.cast::<Self>()).deleter.inspect(|deleter| deleter(this.cast())) };
    }

    #[inline(always)]
    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>> {
        // SAFETY: this field is in the same place in every version.
        let DLPackVersion { major, minor } = unsafe { (*this).version };
        if major != DLPACK_MAJOR_VERSION {
            bail!(Unsupported, "expected DLPack major version 1, got version {major}.{minor}");
        }
        // SAFETY: major version 1 has this layout, and the caller says that the axes last for `'a`.
        unsafe { describe(&(*this).dl_tensor, Some((*this).flags)) }
    }
}

impl Raw for DLManagedTensor {
    const CAPSULE_NAME: &CStr = CAPSULE_NAME;

    fn new(dl_tensor: DLTensor, _flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { dl_tensor, manager_ctx: null_mut(), deleter: Some(deleter) }
    }

    unsafe fn delete(this: *mut c_void) {
        // SAFETY: the struct is live, and the caller never uses it after its deleter has run.
        unsafe { (*this.cast::<Self>()).deleter.inspect(|deleter| deleter(this.cast())) };
    }

    unsafe fn describe<'a>(this: *mut Self) -> Result<Descriptor<'a>> {
        // SAFETY: the caller says that the struct is live, and that its axes last for `'a`.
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


            /// The struct, which `self` still owns.
            #[inline]
            pub fn as_ptr(&self) -> *const $raw {
                self.0.as_ptr()
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this value owns the live struct, and this is its only release.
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

impl Tensor {
    /// Imports a managed tensor without a copy.
    ///
    /// # Errors
    /// If its major version is not 1, or its description is malformed. It is released then.
    #[inline]
    pub fn from_dlpack(managed: ManagedTensor) -> Result<Self> {
        // SAFETY: `from_raw` has required a live struct whose description, if valid, is true.
        unsafe { import(managed.into_raw()) }
    }

    /// Imports a legacy managed tensor without a copy. It cannot say whether it may be
    /// written, so the result is read-only; see [`Tensor::assume_writable`].
    ///
    /// # Errors
    /// If its description is malformed. It is released then.
    pub fn from_dlpack_legacy(managed: LegacyManagedTensor) -> Result<Self> {
        // SAFETY: `from_raw` has required a live struct whose description, if valid, is true.
        unsafe { import(managed.into_raw()) }
    }
}

/// # Safety
/// `managed` must meet the contract of [`ManagedTensor::from_raw`]. This takes over its release.
#[inline(always)]
unsafe fn import<M: Raw>(managed: NonNull<M>) -> Result<Tensor> {
    /// # Safety
    /// The context must be the one made below, and never be used again.
    unsafe fn release<M: Raw>([managed, _]: Context) {
        // SAFETY: the first word is the managed tensor below, and this is its only release.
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
    // SAFETY: the deleter may run on any thread, and the memory lasts until it does. The storage is
    // made first, so that a description that is refused is released too.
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
        bail!(
            Malformed,
            "ndim is {rank}, but the shape is null or it or the strides are misaligned"
        );
    }
    let has = |flag| flags.is_some_and(|flags| flags & flag != 0);
    // SAFETY: each pointer that is used is aligned and not null, and the caller says that it has
    // `rank` entries for `'a`.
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
