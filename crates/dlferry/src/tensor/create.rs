//! The safe ways in: adopting memory, and allocating it.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::describe::effective_packing;
use super::{Place, Tensor, Writability};
use crate::element::checked_dtype;
use crate::engine::Side;
use crate::error::{ErrorKind, Result, bail};
use crate::layout::{Extent, Layout, is_broadcast, is_contiguous};
use crate::storage::{Fill, Storage};
use crate::{DType, Device, Element, Packing};

/// A shape for [`Tensor::from_fn`], which also decides the type of the index: an array for
/// an array, and a slice for a slice or a vector.
pub trait Shape: AsRef<[usize]> {
    /// What the function is called with.
    type Index<'a>;

    #[doc(hidden)]
    type Counter: AsMut<[usize]>;
    #[doc(hidden)]
    fn counter(ndim: usize) -> Self::Counter;
    #[doc(hidden)]
    fn index(counter: &Self::Counter) -> Self::Index<'_>;
}

impl<const N: usize> Shape for [usize; N] {
    type Index<'a> = Self;
    type Counter = Self;

    fn counter(_: usize) -> Self {
        [0; N]
    }

    fn index(counter: &Self) -> Self {
        *counter
    }
}

macro_rules! shape_of_any_rank {
    ($($header:tt)*) => {
        $($header)* {
            type Index<'a> = &'a [usize];
            type Counter = Vec<usize>;

            fn counter(ndim: usize) -> Vec<usize> {
                vec![0; ndim]
            }

            fn index(counter: &Vec<usize>) -> &[usize] {
                counter
            }
        }
    };
}
shape_of_any_rank!(impl<S: AsRef<[usize]> + ?Sized> Shape for &S);
shape_of_any_rank!(impl Shape for Vec<usize>);

/// Each constructor makes a row-major tensor on the CPU. Those that allocate align to 64
/// bytes. All fail if the shape overflows, has more than 64 axes or does not match the
/// number of values, or if memory runs out.
impl Tensor {
    /// Takes over a vector's memory, without a copy.
    ///
    /// ```
    /// let matrix = dlferry::Tensor::from_vec([2, 3], vec![1.0f32; 6])?;
    /// assert_eq!(matrix.to_string(), "float32[2, 3] on cpu");
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline(always)]
    pub fn from_vec<T: Element>(shape: impl AsRef<[usize]>, values: Vec<T>) -> Result<Self> {
        let len = values.len();
        let (storage, data) = Storage::from_vec(values);
        // SAFETY: the storage owns the vector's elements.
        unsafe { Self::adopt(shape.as_ref(), data, len, storage) }
    }

    /// Shares the memory of any owner, such as an `Arc<[T]>`, read-only and without a copy.
    ///
    /// ```
    /// let weights: std::sync::Arc<[f32]> = [0.5, 1.5].into();
    /// let tensor = dlferry::Tensor::from_owner([2], weights.clone())?;
    /// assert_eq!(tensor.read::<f32>()?.as_ptr(), weights.as_ptr());
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn from_owner<T: Element>(
        shape: impl AsRef<[usize]>,
        owner: impl AsRef<[T]> + Send + 'static,
    ) -> Result<Self> {
        let (storage, owner) = Storage::from_owner(owner);
        // SAFETY: the owner has stopped moving, and is not touched again before its drop.
        let values = unsafe { &*owner }.as_ref();
        let data = values.as_ptr().cast_mut();
        // SAFETY: the storage holds the owner that lent the slice, and the result is marked
        // read-only before anything can use it.
        unsafe { Self::adopt(shape.as_ref(), data, values.len(), storage) }
            .map(Self::into_read_only)
    }

    /// Takes over the memory of any owner, such as a `Box<[T]>`, writable and without a copy.
    pub fn from_owner_mut<T: Element>(
        shape: impl AsRef<[usize]>,
        owner: impl AsMut<[T]> + Send + 'static,
    ) -> Result<Self> {
        let (storage, owner) = Storage::from_sole_owner(owner);
        // SAFETY: the owner has stopped moving, and is not touched again before its drop.
        let values = unsafe { &mut *owner }.as_mut();
        let len = values.len();
        let data = values.as_mut_ptr();
        // SAFETY: the storage holds the owner that lent the slice for writing.
        unsafe { Self::adopt(shape.as_ref(), data, len, storage) }
    }

    /// Copies positions into a tensor of `int64`, which every framework can index with.
    ///
    /// ```
    /// let best = dlferry::Tensor::from_indices([3], &[7, 0, 2])?;
    /// assert_eq!(best.to_vec::<i64>()?, [7, 0, 2]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If their number is not that of the shape, or one is past `i64::MAX`.
    pub fn from_indices(shape: impl AsRef<[usize]>, indices: &[usize]) -> Result<Self> {
        let shape = shape.as_ref();
        measure_values::<i64>(shape, indices.len())?;
        if let Some(index) = indices.iter().find(|&&index| i64::try_from(index).is_err()) {
            bail!(Argument, "the index {index} does not fit in int64");
        }
        Self::from_fn([indices.len()], |[i]| indices[i] as i64)?.reshape_view(shape)
    }

    /// Copies a slice.
    pub fn from_slice<T: Element>(shape: impl AsRef<[usize]>, values: &[T]) -> Result<Self> {
        let shape = shape.as_ref();
        measure_values::<T>(shape, values.len())?;
        // SAFETY: there are as many values as slots, and each slot is written.
        unsafe {
            Self::build::<T>(shape, |slots| {
                values.as_ptr().copy_to_nonoverlapping(slots.as_mut_ptr().cast(), slots.len());
            })
        }
    }

    /// Calls `element` with each index, in row-major order. To compute from other tensors, element
    /// by element, [`Zip::map`](crate::Zip) is faster on all but row-major layouts.
    ///
    /// ```
    /// let table = dlferry::Tensor::from_fn([2, 2], |[i, j]| (10 * i + j) as u8)?;
    /// assert_eq!(table.to_vec::<u8>()?, [0, 1, 10, 11]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn from_fn<T: Element, S: Shape>(
        shape: S,
        element: impl FnMut(S::Index<'_>) -> T,
    ) -> Result<Self> {
        // Asked once, since the caller's type could give other lengths the next time.
        let lengths = shape.as_ref();
        // SAFETY: `fill_by_index` sets every slot of a tensor of these lengths.
        unsafe { Self::build(lengths, |slots| fill_by_index::<T, S>(slots, lengths, element)) }
    }

    /// Repeats one value.
    #[inline(always)]
    pub fn full<T: Element>(shape: impl AsRef<[usize]>, value: T) -> Result<Self> {
        // SAFETY: every slot is written.
        unsafe { Self::build(shape.as_ref(), |slots| slots.fill(MaybeUninit::new(value))) }
    }

    /// All bits zero, in any dtype; sub-byte ones are packed. Large tensors cost nothing
    /// until they are touched.
    ///
    /// ```
    /// use dlferry::{DType, Tensor};
    ///
    /// assert_eq!(Tensor::zeros([2, 3], DType::INT4)?.nbytes(), 3);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        // SAFETY: zeroed memory is initialised.
        unsafe { Self::allocate(shape.as_ref(), dtype, Packing::Packed, Fill::Zeros) }
    }

    /// Zeros with no gaps, whose axes are in the order that they have in `strides`. The result is
    /// row-major if those strides repeat elements.
    pub(crate) fn zeros_in_order(
        (shape, strides): (&[usize], &[isize]),
        dtype: DType,
    ) -> Result<Self> {
        let model = (!is_broadcast(shape, strides, shape)).then_some(strides);
        // SAFETY: zeroed memory is initialised, so nothing has to be written.
        unsafe { Self::build_like(shape, model, (dtype, Fill::Zeros), |_| ()) }
    }

    /// Allocates a row-major tensor.
    ///
    /// # Safety
    /// With [`Fill::Uninit`], every byte must be written before the tensor is read or
    /// handed out. Dropping it earlier is fine.
    #[inline(always)]
    pub(crate) unsafe fn allocate(
        shape: &[usize],
        dtype: DType,
        packing: Packing,
        fill: Fill,
    ) -> Result<Self> {
        let (layout, extent) = measure(shape, dtype, packing)?;
        let (storage, data) = Storage::allocate(extent.span, fill)?;
        // SAFETY: the storage owns `extent.span` bytes, which are zero or which the caller sets.
        Ok(unsafe { Self::on_cpu(data, (layout, extent), dtype, packing, storage) })
    }

    /// Allocates a tensor with the dtype and the shape of `self`, which spares measuring those again.
    ///
    /// # Safety
    /// `self` must be contiguous. Every byte must be written before the result is read or handed out.
    #[inline(always)]
    pub(crate) unsafe fn allocate_another(&self) -> Result<Self> {
        let (storage, data) = Storage::allocate(self.extent.span, Fill::Uninit)?;
        let mut layout = self.layout.clone();
        layout.forget_given_strides();
        // SAFETY: the storage owns as many bytes as a contiguous layout reaches, and the caller sets them.
        Ok(unsafe { Self::on_cpu(data, (layout, self.extent), self.dtype, self.packing, storage) })
    }

    /// Allocates elements of `dtype`, a byte or more each, and has `write` set them. The axes are in
    /// the order that they have in the strides of `model`, or else row-major.
    /// The model may lack leading axes of length 1.
    ///
    /// # Safety
    /// With [`Fill::Uninit`], `write` must set every element, or panic.
    #[inline(always)]
    pub(crate) unsafe fn build_like(
        shape: &[usize],
        model: Option<&[isize]>,
        (dtype, fill): (DType, Fill),
        write: impl FnOnce(Side<'_>),
    ) -> Result<Self> {
        let packing = Packing::Padded;
        let (mut layout, mut extent) = measure(shape, dtype, packing)?;
        if let Some(model) = model.filter(|_| extent.len > 0) {
            // Any order of the axes reaches the same bytes.
            layout.order_like(model);
            extent.contiguous = is_contiguous(shape, layout.strides());
        }
        let (storage, data) = Storage::allocate(extent.span, fill)?;
        // The tensor is put together last, in its caller's memory, which saves copying it.
        write(Side { data, offset: 0, dtype, packing, shape, strides: layout.strides() });
        // SAFETY: the storage owns `extent.span` bytes, which are zero or which `write` has set.
        Ok(unsafe { Self::on_cpu(data, (layout, extent), dtype, packing, storage) })
    }

    /// Allocates a row-major tensor of `T`, and has `fill` set its elements.
    ///
    /// # Safety
    /// `fill` must write every slot, or panic.
    #[inline(always)]
    pub(crate) unsafe fn build<T: Element>(
        shape: &[usize],
        fill: impl FnOnce(&mut [MaybeUninit<T>]),
    ) -> Result<Self> {
        // SAFETY: the memory is ours alone, aligned for any element and `len` of them long,
        // and the caller's `fill` initialises it before the tensor leaves.
        unsafe {
            let tensor =
                Self::allocate(shape, checked_dtype::<T>(), Packing::Padded, Fill::Uninit)?;
            fill(std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), tensor.len()));
            Ok(tensor)
        }
    }

    /// A writable, row-major tensor over elements that exist already.
    ///
    /// # Safety
    /// `storage` must keep `len` initialised elements alive at `data`. If they are not writable,
    /// the result must be marked read-only.
    #[inline(always)]
    unsafe fn adopt<T: Element>(
        shape: &[usize],
        data: *mut T,
        len: usize,
        storage: Storage,
    ) -> Result<Self> {
        let measured = measure_values::<T>(shape, len)?;
        // SAFETY: the layout covers exactly the `len` elements that the storage keeps.
        Ok(unsafe { Self::on_cpu(data.cast(), measured, T::DTYPE, Packing::Padded, storage) })
    }

    /// Puts a writable CPU tensor together.
    ///
    /// # Safety
    /// `extent` must be that of `layout`, and `storage` must keep all its bytes alive at `data`.
    #[inline(always)]
    unsafe fn on_cpu(
        data: *mut u8,
        (layout, extent): (Layout, Extent),
        dtype: DType,
        packing: Packing,
        storage: Storage,
    ) -> Self {
        let place = Place::at(data);
        let packing = effective_packing(dtype, packing);
        Self {
            place,
            dtype,
            packing,
            writability: Writability::Writable,
            device: Device::CPU,
            extent,
            layout,
            storage,
        }
    }
}

/// Sets every slot of a row-major tensor, row by row, to `element` of its index.
///
/// This is a function of its own, so that the optimiser knows that `element` reads none of the
/// slots. It is not compiled for each vector level, because it could then not be inlined. Inlining
/// gains more: it removes the bounds checks when `element` indexes a view of the same shape.
#[inline]
fn fill_by_index<T, S: Shape>(
    slots: &mut [MaybeUninit<T>],
    lengths: &[usize],
    mut element: impl FnMut(S::Index<'_>) -> T,
) {
    let (&row_length, outer) = lengths.split_last().unwrap_or((&1, &[]));
    if row_length == 0 {
        return;
    }
    let mut counter = S::counter(lengths.len());
    for row in slots.chunks_exact_mut(row_length) {
        for (column, slot) in (0..row_length).zip(row) {
            if let Some(last) = counter.as_mut().last_mut() {
                *last = column;
            }
            slot.write(element(S::index(&counter)));
        }
        for (index, &length) in counter.as_mut().iter_mut().zip(outer).rev() {
            *index += 1;
            if *index < length {
                break;
            }
            *index = 0;
        }
    }
}

/// The row-major layout of `shape` and its size. Fails if either overflows, or beyond 64 axes.
#[inline(always)]
pub(crate) fn measure(shape: &[usize], dtype: DType, packing: Packing) -> Result<(Layout, Extent)> {
    let mut layout = Layout::new(shape, None)?;
    let extent = Extent::measure(shape, layout.parts_mut().1, dtype.item_bits(packing))
        .map_err(|overflow| overflow.describe(ErrorKind::Shape, shape, &[]))?;
    Ok((layout, extent))
}

/// The row-major layout of `shape` and its size, which must be that of `len` values of `T`.
#[inline(always)]
pub(crate) fn measure_values<T: Element>(shape: &[usize], len: usize) -> Result<(Layout, Extent)> {
    let (layout, extent) = measure(shape, checked_dtype::<T>(), Packing::Padded)?;
    extent.expect_len(shape, len)?;
    Ok((layout, extent))
}
