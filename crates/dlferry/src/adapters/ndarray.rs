//! ndarray's arrays as tensors, and its views as ours and back.

#![allow(unsafe_code)]

use ::ndarray::{
    ArcArray, Array, ArrayBase, ArrayView, ArrayViewMut, Axis, Data, DataMut, Dim, Dimension,
    IxDyn, RawData, ShapeBuilder, StrideShape,
};

use crate::element::checked_dtype;
use crate::error::{Result, error};
use crate::storage::Storage;
use crate::tensor::Unowned;
use crate::view::{Lend, Strided};
use crate::{AnyRank, DType, Element, Fixed, Rank, RawParts, Rejected, Tensor, View, ViewMut};

/// Takes over the array's memory, writable, with its strides. It fails beyond 64 axes.
///
/// ```
/// use dlferry::Tensor;
/// use ndarray::{ArrayView2, array};
///
/// let tensor = Tensor::try_from(array![[1, 2, 3], [4, 5, 6]])?.flip(1)?;
/// let guard = tensor.read_fixed::<i32, 2>()?;
/// assert_eq!(ArrayView2::from(guard.view()), array![[3, 2, 1], [6, 5, 4]]);
/// # Ok::<(), dlferry::Error>(())
/// ```
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Rejected<Array<T, D>>;

    #[inline(always)]
    fn try_from(array: Array<T, D>) -> Result<Self, Self::Error> {
        // SAFETY: an `Element` is laid out as its own dtype.
        unsafe { adopt(array, checked_dtype::<T>()) }
    }
}

/// Takes over a mask's memory as a writable `bool` tensor.
impl<D: Dimension> TryFrom<Array<bool, D>> for Tensor {
    type Error = Rejected<Array<bool, D>>;

    #[inline(always)]
    fn try_from(array: Array<bool, D>) -> Result<Self, Self::Error> {
        // SAFETY: a `bool` is one initialised byte, and is never read as a `bool` again.
        unsafe { adopt(array, DType::BOOL) }
    }
}

/// Shares the array's memory, read-only. Its clones copy before they write, as they always do.
impl<T: Element, D: Dimension + 'static> TryFrom<ArcArray<T, D>> for Tensor {
    type Error = Rejected<ArcArray<T, D>>;

    fn try_from(array: ArcArray<T, D>) -> Result<Self, Self::Error> {
        // SAFETY: the clone keeps the elements alive, in place and unwritten.
        unsafe { Self::from_raw_parts(parts(&array, checked_dtype::<T>()), array.clone()) }
            .map_err(|error| Rejected::new(error, array))
    }
}

#[inline(always)]
fn parts<S: RawData, D: Dimension>(array: &ArrayBase<S, D>, dtype: DType) -> RawParts<'_> {
    RawParts::new(array.as_ptr().cast_mut().cast(), dtype, array.shape()).strides(array.strides())
}

/// # Safety
/// A `T` must be laid out as an element of `dtype`.
#[inline(always)]
#[allow(deprecated, reason = "its successor is missing from ndarray 0.15")]
unsafe fn adopt<T: Copy + Send, D: Dimension>(
    array: Array<T, D>,
    dtype: DType,
) -> Result<Tensor, Rejected<Array<T, D>>> {
    match Unowned::new(parts(&array, dtype).writable(true)) {
        Ok(unowned) => {
            let (storage, buffer) = Storage::from_vec(array.into_raw_vec());
            // SAFETY: an owned array's elements lie in its vector, which only `storage` holds.
            Ok(unsafe { unowned.kept_by(storage, buffer.cast()) })
        }
        Err(error) => Err(Rejected::new(error, array)),
    }
}

impl Tensor {
    /// Copies a host tensor into a row-major ndarray array. To share memory instead, convert a
    /// [view](Self::read).
    ///
    /// # Errors
    /// If the dtype or rank is another, or the tensor cannot be [copied](Self::copy).
    pub fn copy_to_ndarray<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        self.expect_typed::<T>(D::NDIM)?;
        Array::from_shape_vec(dimension::<D>(self.shape()), self.to_vec()?)
            .map_err(|refusal| error!(Shape, "ndarray cannot hold {self}: {refusal}"))
    }
}

#[inline(always)]
fn dimension<D: Dimension>(lengths: &[usize]) -> D {
    // Matching on the rank makes the length a constant, so that no call to memcpy is needed.
    #[inline(always)]
    fn copy<D: Dimension>(lengths: &[usize]) -> D {
        let mut dimension = D::zeros(lengths.len());
        dimension.slice_mut().copy_from_slice(lengths);
        dimension
    }
    match *lengths {
        [a] => copy(&[a]),
        [a, b] => copy(&[a, b]),
        [a, b, c] => copy(&[a, b, c]),
        [a, b, c, d] => copy(&[a, b, c, d]),
        _ => copy(lengths),
    }
}

/// Builds an ndarray view of a view's elements. In ndarray 0.15 to 0.17, `from_shape_ptr` takes
/// no negative stride, so `build` starts from the lowest address, and those axes are then inverted.
#[inline(always)]
fn rebuild<T: Element, R: Rank, S: RawData, D: Dimension>(
    view: View<'_, T, R>,
    build: impl FnOnce(StrideShape<D>, *mut T) -> ArrayBase<S, D>,
) -> ArrayBase<S, D> {
    let (shape, strides) = view.0.axes();
    let mut lowest = view.as_ptr().cast_mut();
    let lengths = dimension::<D>(shape);
    if view.is_empty() {
        return build(lengths.into(), lowest);
    }
    let mut steps = lengths.clone();
    for ((step, &length), &stride) in steps.slice_mut().iter_mut().zip(shape).zip(strides) {
        *step = if length > 1 { stride.unsigned_abs() } else { 0 };
        lowest = lowest.wrapping_offset(stride.min(0) * (length as isize - 1));
    }
    let mut array = build(lengths.strides(steps), lowest);
    for (axis, (&length, &stride)) in shape.iter().zip(strides).enumerate() {
        if length > 1 && stride < 0 {
            array.invert_axis(Axis(axis));
        }
    }
    array
}

/// Defines the conversions of one kind of view, shared or mutable.
macro_rules! views {
    ($ours:ident <=> $theirs:ident, $data:ident, $as_ptr:ident $(, $mut:ident)?) => {
        views!($ours => $theirs [const N: usize] Fixed<N> => Dim<[usize; N]>);
        views!($ours => $theirs [R: Rank] R => IxDyn);

        /// Shares the elements, with any strides.
        impl<'a, T: Element, const N: usize> From<$theirs<'a, T, Dim<[usize; N]>>> for $ours<'a, T, Fixed<N>>
        where
            Dim<[usize; N]>: Dimension,
        {
            #[inline]
            fn from($($mut)? array: $theirs<'a, T, Dim<[usize; N]>>) -> Self {
                // SAFETY: the array has `N` axes whose offsets fit in an `isize`. It is consumed,
                // so its access to the elements for `'a` passes to the result.
                Self(unsafe { Strided::foreign(array.$as_ptr(), array.shape(), array.strides()) })
            }
        }

        /// Borrows an array or view of any rank. An array that shares its memory copies it before
        /// it is borrowed for writing.
        impl<'a, T: Element, S: $data<Elem = T>, D: Dimension> From<&'a $($mut)? ArrayBase<S, D>> for $ours<'a, T> {
            #[inline]
            fn from(array: &'a $($mut)? ArrayBase<S, D>) -> Self {
                // This comes first, because it may copy shared memory and so change the strides.
                let first = array.$as_ptr();
                // SAFETY: an array's offsets fit in an `isize`, and a mutable array's elements are
                // distinct. The elements and the axes stay borrowed for `'a`.
                Self(unsafe { Strided::foreign(first, array.shape(), array.strides()) })
            }
        }
    };
    ($ours:ident => $theirs:ident [$($generics:tt)*] $rank:ty => $dimension:ty) => {
        /// Shares the elements, with any strides.
        impl<'a, T: Element, $($generics)*> From<$ours<'a, T, $rank>> for $theirs<'a, T, $dimension>
        where
            $dimension: Dimension,
        {
            #[inline]
            fn from(view: $ours<'a, T, $rank>) -> Self {
                // SAFETY: `rebuild` describes the view's own elements. The view is consumed, so its
                // access to them for `'a` passes to the result.
                rebuild(view.lend(), |shape, lowest| unsafe { Self::from_shape_ptr(shape, lowest) })
            }
        }
    };
}

views!(View <=> ArrayView, Data, as_ptr);
views!(ViewMut <=> ArrayViewMut, DataMut, as_mut_ptr, mut);

/// Lets an array be the other operand of `zip`, `zip_map` and `zip_mut_with`.
impl<S: Data<Elem: Element>, D: Dimension> Lend for ArrayBase<S, D> {
    type Element = S::Elem;
    type Rank = AnyRank;

    #[inline]
    fn lend(&self) -> View<'_, S::Elem> {
        self.into()
    }
}
