//! Moves memory between other crates' owners or views and ours.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::checks::expect_typed;
use crate::error::{ErrorKind, Result, bail, error};
use crate::layout::{Extent, row_major};
use crate::storage::{OwnerKind, Storage};
use crate::view::RawView;
use crate::{Element, Rank, RawParts, ReadGuard, Rejected, Tensor, View3, ViewMut3};

/// A valid description of memory that nothing keeps alive yet. An owner is taken apart only once
/// its description has passed, so that a failure can return it.
pub(super) struct Unowned(Tensor);

impl Unowned {
    #[inline(always)]
    pub(super) fn new(parts: RawParts<'_>) -> Result<Self> {
        const NOBODY: OwnerKind = OwnerKind {
            release: |_| (),
            written: None,
            nests: false,
            opaque: false,
            private: false,
        };
        // SAFETY: releasing does nothing, and the tensor is not read until it has an owner.
        unsafe { Tensor::from_storage(parts, Storage::new([std::ptr::null_mut(); 2], &NOBODY)) }
            .map(Self)
    }

    /// A writable tensor that has taken over `values`.
    ///
    /// # Safety
    /// The elements described must be among them.
    #[inline(always)]
    pub(super) unsafe fn in_vec<T: Copy + Send>(self, values: Vec<T>) -> Tensor {
        let (storage, buffer) = Storage::from_vec(values);
        // SAFETY: the caller's promise; nothing else can reach the vector now.
        unsafe { self.0.rehomed(storage, buffer.cast()).assume_writable() }
    }

    /// [`in_vec`](Self::in_vec) for a row-major description of the start of `values`.
    ///
    /// # Panics
    /// If it describes anything else.
    #[inline(always)]
    pub(super) fn at_start_of<T: Element>(self, values: Vec<T>) -> Tensor {
        let tensor = &self.0;
        assert!(tensor.dtype().is::<T>() && tensor.is_contiguous() && tensor.len() <= values.len());
        assert!(tensor.device().is_cpu() && tensor.data_ptr().addr() == values.as_ptr().addr());
        // SAFETY: just checked.
        unsafe { self.in_vec(values) }
    }

    /// # Safety
    /// As for [`Tensor::from_raw_parts`].
    pub(super) unsafe fn kept_by(self, owner: impl Send + 'static) -> Tensor {
        let data = self.0.data_ptr();
        // SAFETY: the caller's promise.
        unsafe { self.0.rehomed(Storage::from_owner(owner).0, data) }
    }
}

/// # Safety
/// Each index within `shape` must lead from `first` to an aligned `T` in one allocation, the
/// lengths that are not 0 must have a product that fits an `isize`, and their number must be one
/// that `R` allows. For `AnyRank`, the slices must outlive the result.
#[inline]
pub(super) unsafe fn raw_view<T, R: Rank>(
    first: *const T,
    shape: &[usize],
    strides: &[isize],
) -> RawView<T, R> {
    let first = NonNull::new(first.cast_mut()).filter(|_| !shape.contains(&0));
    // SAFETY: the caller's promise.
    unsafe { RawView::new(first.unwrap_or(NonNull::dangling()), R::from_slices(shape, strides)) }
}

/// The row-major strides of an image-like `shape`, if `len` elements of `T` are enough for it.
#[inline]
fn strides_within<T>(len: usize, shape: [usize; 3]) -> Result<[isize; 3]> {
    let mut strides = [0; 3];
    row_major(&shape, &mut strides);
    let extent = Extent::measure(&shape, &mut strides, 8 * size_of::<T>())
        .map_err(|overflow| overflow.describe(ErrorKind::Shape, &shape, &strides))?;
    if extent.len > len {
        bail!(Shape, "an image of shape {shape:?} holds only {len} values");
    }
    Ok(strides)
}

/// A row-major view of the start of `values`.
#[inline]
pub(super) fn view_of<T: Element>(values: &[T], shape: [usize; 3]) -> Result<View3<'_, T>> {
    let strides = strides_within::<T>(values.len(), shape)?;
    // SAFETY: measured, and within a slice that the result borrows.
    Ok(unsafe { View3::new(raw_view(values.as_ptr(), &shape, &strides)) })
}

/// A mutable, row-major view of the start of `values`.
#[inline]
pub(super) fn view_mut_of<T: Element>(
    values: &mut [T],
    shape: [usize; 3],
) -> Result<ViewMut3<'_, T>> {
    let strides = strides_within::<T>(values.len(), shape)?;
    // SAFETY: measured, distinct, and within a slice that the result borrows exclusively.
    Ok(unsafe { ViewMut3::new(raw_view(values.as_mut_ptr(), &shape, &strides)) })
}

/// A borrow of a contiguous tensor that gives its slice without looking at the axes again.
#[derive(Debug)]
pub(super) struct SliceGuard<T: Element> {
    guard: ReadGuard<T>,
    len: usize,
}

impl<T: Element> SliceGuard<T> {
    /// # Panics
    /// If the tensor is not contiguous.
    #[inline(always)]
    pub(super) fn new(tensor: Tensor) -> Result<Self, Rejected<Tensor>> {
        assert!(tensor.is_contiguous());
        Ok(Self { len: tensor.len(), guard: tensor.try_into()? })
    }

    #[inline]
    pub(super) fn as_slice(&self) -> &[T] {
        // SAFETY: the guard's elements, which `new` found to be contiguous.
        unsafe { std::slice::from_raw_parts(self.guard.as_ptr(), self.len) }
    }
}

/// The elements in row-major order, copied in one pass whatever their strides and alignment.
pub(super) fn copy_to_vec<T: Element>(tensor: &Tensor) -> Result<Vec<T>> {
    expect_typed::<T>(tensor, None)?;
    let mut values = Vec::<T>::new();
    let len = tensor.len();
    values.try_reserve_exact(len).map_err(|_| error!(OutOfMemory, "cannot copy {tensor}"))?;
    // SAFETY: the bytes of the capacity just reserved. `write_bytes` sets all or fails, and any
    // bytes are a valid `T`.
    unsafe {
        let bytes =
            std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), len * size_of::<T>());
        tensor.write_bytes(bytes)?;
        values.set_len(len);
    }
    Ok(values)
}
