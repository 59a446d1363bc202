//! nalgebra's matrices as tensors, and its views as ours and back.
//!
//! nalgebra is only given views whose columns are contiguous. In nalgebra 0.35, products count
//! a strided column by its span, not its length, and so write out of bounds:
//! <https://github.com/dimforge/nalgebra/issues/1616>.

#![allow(unsafe_code)]

use ::nalgebra::{
    DMatrix, DMatrixView, DMatrixViewMut, DVectorView, DVectorViewMut, Dim, Dyn, Matrix,
    MatrixView, MatrixViewMut, RawStorage, Scalar, U1, VecStorage, ViewStorage, ViewStorageMut,
};

use super::checks::expect_typed;
use super::handover::{Unowned, copy_to_vec, raw_view};
use crate::Rejected;
use crate::element::checked_dtype;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::layout::Extent;
use crate::view::RawView;
use crate::{Element, Fixed, RawParts, Tensor, View1, View2, ViewMut1, ViewMut2};

/// Takes over a dynamic matrix's memory as a writable, column-major, 2-D tensor. A vector has
/// one column, which [`select(1, 0)`](Tensor::select) makes 1-D.
///
/// ```
/// use dlferry::Tensor;
/// use nalgebra::{DMatrix, DMatrixView};
///
/// let tensor = Tensor::try_from(DMatrix::from_row_slice(2, 2, &[1.0, 2.0, 3.0, 4.0]))?;
/// let guard = tensor.read_fixed::<f64, 2>()?;
/// assert_eq!(DMatrixView::try_from(guard.view())?.determinant(), -2.0);
/// # Ok::<(), dlferry::Error>(())
/// ```
impl<T: Element, R: Dim, C: Dim> TryFrom<Matrix<T, R, C, VecStorage<T, R, C>>> for Tensor
where
    VecStorage<T, R, C>: RawStorage<T, R, C>,
{
    type Error = Rejected<Matrix<T, R, C, VecStorage<T, R, C>>>;

    #[inline]
    fn try_from(matrix: Matrix<T, R, C, VecStorage<T, R, C>>) -> Result<Self, Self::Error> {
        let (shape, strides) = axes(&matrix);
        let data = matrix.as_ptr().cast_mut().cast();
        match Unowned::new(RawParts::new(data, checked_dtype::<T>(), &shape).strides(&strides)) {
            // SAFETY: the matrix's own description of its vector.
            Ok(unowned) => Ok(unsafe { unowned.in_vec(matrix.data.into()) }),
            Err(error) => Err(Rejected::new(error, matrix)),
        }
    }
}

impl Tensor {
    /// Copies a 2-D host tensor of any strides into a matrix.
    ///
    /// # Errors
    /// If the dtype is not `T`, the rank is not 2, or the tensor cannot be [copied](Self::copy).
    pub fn copy_to_nalgebra<T: Element + Scalar>(&self) -> Result<DMatrix<T>> {
        expect_typed::<T>(self, Some(2))?;
        let columns = copy_to_vec(&self.permute([1, 0])?)?;
        Ok(DMatrix::from_vec(self.shape()[0], self.shape()[1], columns))
    }
}

type MatrixAxes = ([usize; 2], [isize; 2]);

#[inline]
fn axes<T, R: Dim, C: Dim, S: RawStorage<T, R, C>>(matrix: &Matrix<T, R, C, S>) -> MatrixAxes {
    (matrix.shape().into(), <[usize; 2]>::from(matrix.strides()).map(|stride| stride as isize))
}

/// # Safety
/// `first` and the axes must be those of one nalgebra view.
#[inline]
unsafe fn measured<T>(
    first: *const T,
    (shape, mut strides): MatrixAxes,
) -> Result<RawView<T, Fixed<2>>> {
    Extent::measure(&shape, &mut strides, 8 * size_of::<T>())
        .map_err(|overflow| overflow.describe(ErrorKind::Shape, &shape, &strides))?;
    // SAFETY: the caller's promise, and the count fits.
    Ok(unsafe { raw_view(first, &shape, &strides) })
}

/// The same elements, with any strides. It fails if their count overflows.
impl<'a, T: Element, R: Dim, C: Dim, RStride: Dim, CStride: Dim>
    TryFrom<MatrixView<'a, T, R, C, RStride, CStride>> for View2<'a, T>
{
    type Error = Error;

    #[inline]
    fn try_from(matrix: MatrixView<'a, T, R, C, RStride, CStride>) -> Result<Self> {
        // SAFETY: the view's own elements, which may be read for `'a`.
        unsafe { Ok(Self::new(measured(matrix.as_ptr(), axes(&matrix))?)) }
    }
}

/// The same elements, with any strides. It fails if their count overflows.
impl<'a, T: Element, R: Dim, C: Dim, RStride: Dim, CStride: Dim>
    TryFrom<MatrixViewMut<'a, T, R, C, RStride, CStride>> for ViewMut2<'a, T>
{
    type Error = Error;

    #[inline]
    fn try_from(mut matrix: MatrixViewMut<'a, T, R, C, RStride, CStride>) -> Result<Self> {
        // SAFETY: the view's own elements, which are distinct and ours for `'a`.
        unsafe { Ok(Self::new(measured(matrix.as_mut_ptr(), axes(&matrix))?)) }
    }
}

/// The shape and strides of a matrix whose columns are contiguous and in ascending order.
#[inline]
fn by_columns(([rows, columns], strides): MatrixAxes) -> Result<((Dyn, Dyn), (U1, Dyn))> {
    let is_empty = rows == 0 || columns == 0;
    let across = if is_empty || columns == 1 { rows as isize } else { strides[1] };
    if !is_empty && (across < 0 || (rows > 1 && strides[0] != 1)) {
        bail!(
            CopyNeeded,
            "nalgebra can share only contiguous columns in ascending order, got shape \
             {:?} with strides {strides:?}; into_nalgebra_transposed shares a row-major matrix, \
             and copy_to_nalgebra takes any",
            [rows, columns]
        );
    }
    // An empty view's pointer dangles, so nalgebra must never move it.
    Ok(((Dyn(rows), Dyn(columns)), (U1, Dyn(if is_empty { 0 } else { across as usize }))))
}

macro_rules! views_out {
    ($($view1:ident $view2:ident => $vector:ident $matrix:ident $storage:ident;)*) => {$(
        /// The same elements, if each column is contiguous: a column-major matrix or a block of
        /// one. For a row-major matrix, use `into_nalgebra_transposed`.
        impl<'a, T: Element> TryFrom<$view2<'a, T>> for $matrix<'a, T> {
            type Error = Error;

            #[inline]
            fn try_from(view: $view2<'a, T>) -> Result<Self> {
                let (shape, strides) = by_columns((view.shape(), view.strides()))?;
                let first = view.as_ptr() as _;
                // SAFETY: the view's own elements, and its access passes to the result.
                let storage = unsafe { $storage::from_raw_parts(first, shape, strides) };
                Ok(Self::from_data(storage))
            }
        }

        impl<'a, T: Element> $view2<'a, T> {
            /// The transpose as a nalgebra view of the same elements, which is how nalgebra
            /// shares a row-major matrix.
            ///
            /// # Errors
            /// Unless each row is contiguous, and the rows are in ascending order.
            #[inline]
            pub fn into_nalgebra_transposed(self) -> Result<$matrix<'a, T>> {
                let [rows, columns] = self.shape();
                let [down, across] = self.strides();
                // SAFETY: the same elements, and our access passes to the result.
                unsafe { Self::new(raw_view(self.as_ptr(), &[columns, rows], &[across, down])) }
                    .try_into()
            }
        }

        /// The same elements, if they are contiguous.
        impl<'a, T: Element> TryFrom<$view1<'a, T>> for $vector<'a, T> {
            type Error = Error;

            #[inline]
            fn try_from(view: $view1<'a, T>) -> Result<Self> {
                let [len] = view.shape();
                let [step] = view.strides();
                let ((rows, _), strides) = by_columns(([len, 1], [step, 0]))?;
                let first = view.as_ptr() as _;
                // SAFETY: the view's own elements, and its access passes to the result.
                let storage = unsafe { $storage::from_raw_parts(first, (rows, U1), strides) };
                Ok(Self::from_data(storage))
            }
        }
    )*};
}

views_out! {
    View1 View2 => DVectorView DMatrixView ViewStorage;
    ViewMut1 ViewMut2 => DVectorViewMut DMatrixViewMut ViewStorageMut;
}
