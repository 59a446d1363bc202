//! The view that reads.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::{fmt, ops};

use super::iter::{Iter, Rows};
use super::lend::Lend;
use super::raw::RawView;
use super::{AnyRank, AsView, FEW_ELEMENTS, Fixed, IndexFor, OuterRank, Rank, same_shape};
use crate::element::checked_dtype;
use crate::engine::Side;
use crate::engine::sweep::{Order, Role, Share, Sweep, Track};
use crate::error::{Result, error};
use crate::layout::{Layout, is_broadcast};
use crate::storage::Fill;
use crate::tensor::expect_shape;
use crate::{Element, Tensor};

/// A typed, shared view of host memory: the strided counterpart of `&[T]`.
///
/// It is `Copy`, `Send` and `Sync`, and holds no Python object, so it can be used while the GIL
/// is released.
pub struct View<'a, T, R: Rank = AnyRank> {
    pub(super) raw: RawView<T, R>,
    borrow: PhantomData<&'a T>,
}

// SAFETY: it stands for shared references to the elements and to the axes.
unsafe impl<T: Sync, R: Rank> Send for View<'_, T, R> {}
// SAFETY: as above.
unsafe impl<T: Sync, R: Rank> Sync for View<'_, T, R> {}

impl<T, R: Rank> Clone for View<'_, T, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, R: Rank> Copy for View<'_, T, R> {}

impl<'a, T: Element, R: Rank> View<'a, T, R> {
    /// # Safety
    /// `raw` must stay valid, and its elements initialised and unwritten, for `'a`.
    #[inline]
    pub(crate) unsafe fn new(raw: RawView<T, R>) -> Self {
        Self { raw, borrow: PhantomData }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> R::Shape<'a> {
        // SAFETY: the axes are valid for `'a`.
        unsafe { R::expose(self.raw.axes()) }.0
    }

    /// The step of each axis, in elements.
    #[inline]
    pub fn strides(&self) -> R::Strides<'a> {
        // SAFETY: the axes are valid for `'a`.
        unsafe { R::expose(self.raw.axes()) }.1
    }

    /// The number of axes.
    #[inline]
    pub fn ndim(&self) -> usize {
        self.raw.slices().0.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements are in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.raw.flat().is_some()
    }

    /// The address of element `[0, 0, ...]`. It dangles if the view is empty.
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.raw.first().as_ptr()
    }

    /// The element at `index`, or `None` if there is none.
    #[inline]
    pub fn get(&self, index: impl IndexFor<R>) -> Option<&'a T> {
        // SAFETY: the elements may be read for `'a`.
        self.raw.element(index.indices()).map(|element| unsafe { element.as_ref() })
    }

    #[inline]
    #[track_caller]
    pub(crate) fn at(&self, index: impl IndexFor<R>) -> &'a T {
        // SAFETY: the elements may be read for `'a`.
        unsafe { self.raw.at(index).as_ref() }
    }

    /// The elements as one slice, if the view is contiguous.
    ///
    /// ```
    /// let matrix = dlferry::Tensor::from_vec([2, 3], vec![0, 1, 2, 3, 4, 5])?;
    /// assert_eq!(matrix.select(0, 1)?.read::<i32>()?.as_slice(), Some(&[3, 4, 5][..]));
    /// assert_eq!(matrix.select(1, 1)?.read::<i32>()?.as_slice(), None);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn as_slice(&self) -> Option<&'a [T]> {
        // SAFETY: the elements may be read for `'a`.
        self.raw.flat().map(|flat| unsafe { flat.as_ref() })
    }

    /// The elements as one slice in the order of their addresses, if they leave no gaps. That
    /// holds for any order of axes, such as column-major or channels-last.
    ///
    /// ```
    /// let columns = dlferry::Tensor::from_vec([2, 2], vec![0, 1, 2, 3])?.permute([1, 0])?;
    /// assert_eq!(columns.read::<i32>()?.as_slice_memory_order(), Some(&[0, 1, 2, 3][..]));
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn as_slice_memory_order(&self) -> Option<&'a [T]> {
        // SAFETY: the elements may be read for `'a`.
        self.raw.flat_in_memory_order().map(|flat| unsafe { flat.as_ref() })
    }

    /// The elements as one row-major slice, which is a copy only if the view is not contiguous.
    ///
    /// ```
    /// let columns = dlferry::Tensor::from_vec([2, 2], vec![0, 1, 2, 3])?.permute([1, 0])?;
    /// assert_eq!(*columns.read::<i32>()?.contiguous_slice()?, [0, 2, 1, 3]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If memory runs out.
    #[inline]
    pub fn contiguous_slice(&self) -> Result<Cow<'a, [T]>> {
        self.as_slice().map_or_else(|| self.to_vec().map(Cow::Owned), |flat| Ok(flat.into()))
    }

    /// A view along the last axis for each index of the others, in row-major order. At rank 0
    /// there is one row of one element.
    ///
    /// ```
    /// let batch = dlferry::Tensor::from_vec([2, 2, 2], (0..8).collect())?;
    /// let sums: Vec<i32> = batch.read::<i32>()?.rows().map(|row| row.iter().sum()).collect();
    /// assert_eq!(sums, [1, 5, 9, 13]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn rows(&self) -> Rows<'a, T, R> {
        // SAFETY: the elements may be read for `'a`.
        unsafe { Rows::new(self.raw) }
    }

    /// The elements in row-major order.
    ///
    /// ```
    /// let matrix = dlferry::Tensor::from_vec([2, 3], vec![0, 1, 2, 3, 4, 5])?;
    /// let column = matrix.select(1, 2)?.read::<i32>()?;
    /// assert!(column.iter().rev().eq(&[5, 2]));
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn iter(&self) -> Iter<'a, T, R> {
        // SAFETY: the elements may be read for `'a`.
        unsafe { Iter::new(self.raw) }
    }

    /// A view for each index of the first axis, such as a matrix's rows; none at rank 0.
    ///
    /// ```
    /// let matrix = dlferry::Tensor::from_vec([2, 3], vec![0, 1, 2, 3, 4, 5])?;
    /// let sums: Vec<i32> = matrix.read::<i32>()?.outer_iter().map(|row| row.iter().sum()).collect();
    /// assert_eq!(sums, [3, 12]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn outer_iter(
        &self,
    ) -> impl ExactSizeIterator<Item = View<'a, T, R::Inner>> + DoubleEndedIterator + use<'a, T, R>
    where
        R: OuterRank,
    {
        // SAFETY: each is a part of this view.
        self.raw.outer().map(|raw| unsafe { View::new(raw) })
    }

    /// The elements of two views side by side, in row-major order.
    ///
    /// # Errors
    /// If the shapes differ.
    #[inline]
    pub fn zip<'b, U: Element>(
        &self,
        other: &'b impl AsView<U>,
    ) -> Result<std::iter::Zip<Iter<'a, T, R>, Iter<'b, U>>> {
        let other = other.as_view();
        same_shape(self.raw.slices().0, other.shape())?;
        Ok(self.iter().zip(other))
    }

    /// A new row-major tensor of the same shape, with `f` of each element, called in row-major
    /// order. If the order does not matter, [`Zip::map`](crate::Zip) is faster on other layouts.
    ///
    /// ```
    /// let pixels = dlferry::Tensor::from_vec([2], vec![0u8, 255])?;
    /// let scaled = pixels.read::<u8>()?.map(|value| f32::from(value) / 255.0)?;
    /// assert_eq!(scaled.to_vec::<f32>()?, [0.0, 1.0]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If memory runs out.
    #[inline]
    pub fn map<U: Element>(&self, mut f: impl FnMut(T) -> U) -> Result<Tensor> {
        let shape = self.raw.slices().0;
        // SAFETY: the view may be read, and the sweep sets every element of the result.
        unsafe {
            Tensor::build_like(shape, None, (checked_dtype::<U>(), Fill::Uninit), |result| {
                let tracks = [self.track(), Track::new(result, Role::Create)];
                Sweep::new(shape, &tracks, Order::RowMajor).for_each(
                    Share::WHOLE,
                    #[inline(always)]
                    move |at| at.element::<U>(1).write(f(*at.element(0))),
                );
            })
        }
    }

    /// A new row-major tensor of the same shape, with `f` of each pair of elements, called in
    /// row-major order. [`Zip`](crate::Zip) also broadcasts, and is faster on other layouts.
    ///
    /// ```
    /// let x = dlferry::Tensor::from_vec([2], vec![1, 2])?;
    /// let sums = x.read::<i32>()?.zip_map(&x.flip(0)?.read::<i32>()?, |a, b| a + b)?;
    /// assert_eq!(sums.to_vec::<i32>()?, [3, 3]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shapes differ, or memory runs out.
    #[inline]
    pub fn zip_map<U: Element, V: Element>(
        &self,
        other: &impl AsView<U>,
        mut f: impl FnMut(T, U) -> V,
    ) -> Result<Tensor> {
        let shape = self.raw.slices().0;
        let other = other.as_view();
        same_shape(shape, other.shape())?;
        // SAFETY: both views may be read, and the sweep sets every element of the result.
        unsafe {
            Tensor::build_like(shape, None, (checked_dtype::<V>(), Fill::Uninit), |result| {
                let tracks = [self.track(), other.track(), Track::new(result, Role::Create)];
                Sweep::new(shape, &tracks, Order::RowMajor).for_each(
                    Share::WHOLE,
                    #[inline(always)]
                    move |at| at.element::<V>(2).write(f(*at.element(0), *at.element(1))),
                );
            })
        }
    }

    /// The elements, copied in row-major order.
    ///
    /// # Errors
    /// If memory runs out, as it may for a large broadcast view.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::<T>::new();
        let len = self.len();
        let failed = |_| error!(OutOfMemory, "cannot allocate {len} elements of {}", T::DTYPE);
        values.try_reserve_exact(len).map_err(failed)?;
        match self.as_slice() {
            Some(flat) => values.extend_from_slice(flat),
            None if len < FEW_ELEMENTS => self.iter().for_each(|value| values.push(*value)),
            None => {
                let source = self.track();
                let layout = Layout::new(source.side.shape, None)?;
                let data = values.as_mut_ptr().cast();
                let strides = layout.strides();
                let tracks =
                    [source, Track::new(Side { data, strides, ..source.side }, Role::Create)];
                // SAFETY: the view may be read, and the sweep fills the room that was reserved.
                unsafe {
                    Sweep::new(layout.shape(), &tracks, Order::Any)
                        .for_each(Share::WHOLE, |at| at.element::<T>(1).write(*at.element(0)));
                    values.set_len(len);
                }
            }
        }
        Ok(values)
    }

    /// A tensor of zeros of this shape, with its axes in the same order in memory and no gaps:
    /// an output to fill beside this input. It is row-major if this view is broadcast.
    ///
    /// ```
    /// let columns = dlferry::Tensor::full([2, 3], 1_u8)?.permute([1, 0])?;
    /// assert_eq!(columns.read::<u8>()?.zeros_like::<f32>()?.strides(), [1, 3]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If memory runs out.
    pub fn zeros_like<U: Element>(&self) -> Result<Tensor> {
        let (shape, strides) = self.raw.slices();
        let model = (!is_broadcast(shape, strides, shape)).then_some(strides);
        // SAFETY: zeroed memory is initialised.
        unsafe { Tensor::build_like(shape, model, (checked_dtype::<U>(), Fill::Zeros), |_| ()) }
    }

    /// As [`Tensor::expect_shape`].
    #[inline]
    pub fn expect_shape(&self, name: &str, shape: impl AsRef<[usize]>) -> Result<()> {
        expect_shape(name, shape.as_ref(), self.raw.slices().0)
    }

    /// The view as an operand that a sweep reads.
    #[inline]
    pub(crate) fn track(&self) -> Track<'_> {
        self.raw.track(Role::Read)
    }
}

impl<'a, T: Element, const N: usize> View<'a, T, Fixed<N>> {
    /// A row-major view of a slice.
    ///
    /// ```
    /// let matrix = dlferry::View::from_slice([2, 3], &[0, 1, 2, 3, 4, 5])?;
    /// assert_eq!(matrix[[1, 0]], 3);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shape does not match the number of values.
    #[inline]
    pub fn from_slice(shape: [usize; N], values: &'a [T]) -> Result<Self> {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Ok(Self::new(RawView::of_slice(shape, values.into())?)) }
    }
}

impl<T: Element, R: Rank> Lend for View<'_, T, R> {
    type Element = T;
    type Rank = R;

    #[inline]
    fn lend(&self) -> View<'_, T, R> {
        *self
    }
}

impl<T: Element> Lend for [T] {
    type Element = T;
    type Rank = Fixed<1>;

    #[inline]
    fn lend(&self) -> View<'_, T, Fixed<1>> {
        // SAFETY: the axes are those of the slice, which stays borrowed.
        unsafe { View::new(RawView::new(NonNull::from(self).cast(), ([self.len()], [1]))) }
    }
}

impl<T: Element, R: Rank> AsView<T> for View<'_, T, R> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        // SAFETY: the same elements, with axes that last as long as the borrow of `self`.
        unsafe { View::new(self.raw.any_rank()) }
    }
}

/// Panics if the index is out of bounds, as a slice does.
impl<T: Element, R: Rank, I: IndexFor<R>> ops::Index<I> for View<'_, T, R> {
    type Output = T;

    #[inline]
    fn index(&self, index: I) -> &T {
        self.at(index)
    }
}

impl<'a, T: Element, R: Rank> IntoIterator for View<'a, T, R> {
    type Item = &'a T;
    type IntoIter = Iter<'a, T, R>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Element, R: Rank> IntoIterator for &View<'a, T, R> {
    type Item = &'a T;
    type IntoIter = Iter<'a, T, R>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Element, R: Rank> fmt::Debug for View<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, strides) = self.raw.slices();
        write!(f, "view of {}{shape:?} with strides {strides:?}", T::DTYPE)
    }
}
