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

use crate::element::checked_dtype;
use crate::error::{Error, Result, bail};
use crate::layout::Extent;
use crate::tensor::Unowned;
use crate::view::Strided;
use crate::{Element, RawParts, Rejected, Tensor, View1, View2, ViewMut1, ViewMut2};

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
        let parts = RawParts::new(data, checked_dtype::<T>(), &shape).strides(&strides);
        match Unowned::new(parts.writable(true)) {
            Ok(unowned) => Ok(unowned.in_vec::<T>(matrix.data.into())),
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
        self.expect_typed::<T>(Some(2))?;
        let columns = self.permute([1, 0])?.to_vec()?;
        Ok(DMatrix::from_vec(self.shape()[0], self.shape()[1], columns))
    }
}

type MatrixAxes = ([usize; 2], [isize; 2]);

#[inline]
fn axes<T, R: Dim, C: Dim, S: RawStorage<T, R, C>>(matrix: &Matrix<T, R, C, S>) -> MatrixAxes {
    (matrix.shape().into(), <[usize; 2]>::from(matrix.strides()).map(|stride| stride as isize))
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

macro_rules! views {
    ($($view1:ident $view2:ident => $vector:ident $matrix:ident $any:ident $storage:ident;)*) => {$(
        /// Shares the elements, with any strides. It fails if their count overflows.
        impl<'a, T: Element, R: Dim, C: Dim, RStride: Dim, CStride: Dim>
            TryFrom<$any<'a, T, R, C, RStride, CStride>> for $view2<'a, T>
        {
            type Error = Error;

            #[inline]
            fn try_from(matrix: $any<'a, T, R, C, RStride, CStride>) -> Result<Self> {
                let (shape, mut strides) = axes(&matrix);
                Extent::of(&shape, &mut strides, 8 * size_of::<T>())?;
                // SAFETY: the offsets have just been measured. The elements are the matrix view's
                // own, and it is consumed, so its access for `'a` passes to the result.
                Ok(Self(unsafe { Strided::foreign(matrix.as_ptr(), &shape, &strides) }))
            }
        }

        /// Shares the elements, if each column is contiguous: a column-major matrix or a block of
        /// one. For a row-major matrix, use `into_nalgebra_transposed`.
        impl<'a, T: Element> TryFrom<$view2<'a, T>> for $matrix<'a, T> {
            type Error = Error;

            #[inline]
            fn try_from(view: $view2<'a, T>) -> Result<Self> {
                let (shape, strides) = by_columns((view.shape(), view.strides()))?;
                let first = view.as_ptr() as _;
                // SAFETY: `by_columns` describes the view's own elements. The view is consumed, so
                // its access passes to the result.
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
                // SAFETY: swapping the axes reaches the same elements. `self` is consumed, so its
                // access passes to the result.
                Self(unsafe { Strided::foreign(self.as_ptr(), &[columns, rows], &[across, down]) })
                    .try_into()
            }
        }

        /// Shares the elements, if they are contiguous.
        impl<'a, T: Element> TryFrom<$view1<'a, T>> for $vector<'a, T> {
            type Error = Error;

            #[inline]
            fn try_from(view: $view1<'a, T>) -> Result<Self> {
                let [len] = view.shape();
                let [step] = view.strides();
                let ((rows, _), strides) = by_columns(([len, 1], [step, 0]))?;
                let first = view.as_ptr() as _;
                // SAFETY: `by_columns` describes the view's own elements. The view is consumed, so
                // its access passes to the result.
                let storage = unsafe { $storage::from_raw_parts(first, (rows, U1), strides) };
                Ok(Self::from_data(storage))
            }
        }
    )*};
}

views! {
    View1 View2 => DVectorView DMatrixView MatrixView ViewStorage;
    ViewMut1 ViewMut2 => DVectorViewMut DMatrixViewMut MatrixViewMut ViewStorageMut;
}
