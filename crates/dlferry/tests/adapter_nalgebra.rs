//! The `nalgebra` feature.

#![cfg(feature = "nalgebra")]

mod support;

use dlferry::{DType, ErrorKind, Result, Tensor, View2, ViewMut2};
use nalgebra::{
    DMatrix, DMatrixView, DMatrixViewMut, DVector, DVectorView, DVectorViewMut, Matrix3xX,
};
use support::{counting, on_gpu, refused};

fn two_by_three() -> DMatrix<f32> {
    DMatrix::from_row_slice(2, 3, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0])
}

#[test]
fn a_matrix_is_taken_over_in_column_major_order() -> Result<()> {
    let matrix = two_by_three();
    let address = matrix.as_ptr();
    let tensor = Tensor::try_from(matrix)?;
    assert_eq!((tensor.shape(), tensor.strides()), (&[2, 3][..], &[1, 2][..]));
    assert_eq!(tensor.to_vec::<f32>()?, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);

    let mut guard = tensor.write_fixed::<f32, 2>()?;
    let mut back = DMatrixViewMut::try_from(guard.view_mut())?;
    assert_eq!(back.as_ptr(), address);
    back[(1, 0)] = -3.0;
    assert_eq!(guard[[1, 0]], -3.0);
    Ok(())
}

#[test]
fn vectors_and_partly_fixed_matrices() -> Result<()> {
    assert_eq!(Tensor::try_from(Matrix3xX::<f64>::zeros(5))?.shape(), [3, 5]);
    let tensor = Tensor::try_from(DVector::from_vec(vec![3.0, 0.0]))?.select(1, 0)?;
    let mut guard = tensor.write_fixed::<f64, 1>()?;
    DVectorViewMut::try_from(guard.view_mut())?[1] = 4.0;
    let vector = DVectorView::try_from(guard.view())?;
    assert_eq!((vector.as_ptr(), vector.norm()), (guard.as_ptr(), 5.0));
    Ok(())
}

#[test]
fn strided_views_of_a_matrix_are_shared() -> Result<()> {
    let mut matrix = DMatrix::from_fn(4, 5, |i, j| (10 * i + j) as u8);
    ViewMut2::try_from(matrix.view_with_steps_mut((0, 0), (2, 3), (1, 1)))?.fill(99);
    assert_eq!((matrix[(2, 4)], matrix[(1, 4)]), (99, 14));
    let view = View2::try_from(matrix.view_with_steps((1, 1), (2, 2), (1, 2)))?;
    assert_eq!((view.strides(), view.to_vec()?), ([2, 12], vec![11, 14, 31, 34]));
    assert_eq!(view.as_ptr(), &raw const matrix[(1, 1)]);
    Ok(())
}

#[test]
fn a_block_of_columns_multiplies_correctly() -> Result<()> {
    let whole = DMatrix::from_fn(4, 6, |i, j| (10 * i + j) as f32);
    let expected = whole.view_with_steps((1, 0), (2, 3), (0, 1)).into_owned();
    let block = Tensor::try_from(whole)?.slice(0, 1..3)?.slice_step(1, .., 2)?.read_fixed()?;
    let view = DMatrixView::try_from(block.view())?;
    let vector = DVector::from_element(3, 2.0f32);
    assert_eq!(view.as_ptr(), block.as_ptr());
    assert_eq!(view * &vector, expected * &vector);
    Ok(())
}

#[test]
fn a_row_major_matrix_is_shared_as_its_transpose_or_copied() -> Result<()> {
    let tensor = counting(&[2, 3])?;
    assert_eq!(tensor.copy_to_nalgebra::<f32>()?, two_by_three());
    let mut guard = tensor.write_fixed::<f32, 2>()?;
    refused(DMatrixView::try_from(guard.view()), ErrorKind::CopyNeeded, "strides [3, 1]");
    let transposed = guard.view().into_nalgebra_transposed()?;
    assert_eq!((transposed.as_ptr(), transposed.transpose()), (guard.as_ptr(), two_by_three()));
    guard.view_mut().into_nalgebra_transposed()?[(2, 0)] = 20.0;
    assert_eq!(guard[[0, 2]], 20.0);
    Ok(())
}

#[test]
fn what_nalgebra_cannot_take_is_named() -> Result<()> {
    let reversed = Tensor::try_from(two_by_three())?.flip(1)?;
    let guard = reversed.read_fixed::<f32, 2>()?;
    refused(DMatrixView::try_from(guard.view()), ErrorKind::CopyNeeded, "strides [1, -2]");
    assert_eq!(reversed.copy_to_nalgebra::<f32>()?[(1, 0)], 5.0);
    let repeated = counting(&[1])?.broadcast([3])?.read_fixed::<f32, 1>()?;
    refused(DVectorView::try_from(repeated.view()), ErrorKind::CopyNeeded, "strides [0");
    refused(counting(&[2])?.copy_to_nalgebra::<f32>(), ErrorKind::Rank, "2-D");
    refused(reversed.copy_to_nalgebra::<f64>(), ErrorKind::DType, "got float32");
    refused(on_gpu(&[1, 1], DType::UINT8)?.copy_to_nalgebra::<u8>(), ErrorKind::Device, "cuda");
    Ok(())
}

#[test]
fn empty_and_single_row_matrices() -> Result<()> {
    for (rows, columns) in [(0, 3), (3, 0), (1, 3)] {
        let guard = counting(&[rows, columns])?.read_fixed::<f32, 2>()?;
        let view = DMatrixView::try_from(guard.view())?;
        assert_eq!(view.shape(), (rows, columns));
        assert!(view.iter().eq(guard.iter()));
        assert_eq!(Tensor::try_from(view.into_owned())?.shape(), [rows, columns]);
    }
    Ok(())
}

#[test]
fn a_matrix_whose_size_overflows_comes_back() {
    let rejected = Tensor::try_from(DMatrix::<f64>::from_vec(0, 1 << 62, vec![])).unwrap_err();
    assert!(rejected.to_string().contains("overflows"), "{rejected}");
    assert_eq!(rejected.into_input().shape(), (0, 1 << 62));
}
