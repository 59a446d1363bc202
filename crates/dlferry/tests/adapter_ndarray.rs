//! The `ndarray` feature.

#![cfg(feature = "ndarray")]

mod support;

use dlferry::{Bool, DType, ErrorKind, Result, Tensor, View, View2, ViewMut, ViewMut2};
use ndarray::{
    Array, Array2, ArrayD, ArrayView0, ArrayView2, ArrayViewD, ArrayViewMut2, ArrayViewMutD, Axis,
    Ix1, Ix2, Ix3, IxDyn, Slice, arr0, array, s,
};
use proptest::prelude::*;
use support::{counting, misaligned, on_gpu, refused};

#[test]
fn an_owned_array_is_taken_over_with_its_offset_and_strides() -> Result<()> {
    let array = array![[0, 1, 2], [3, 4, 5], [6, 7, 8]].slice_move(s![1..;-1, ..;2]);
    let address = array.as_ptr();
    let tensor = Tensor::try_from(array)?;
    assert_eq!(tensor.data_ptr().cast_const().cast(), address);
    assert_eq!((tensor.shape(), tensor.strides()), (&[2, 2][..], &[-3, 2][..]));
    tensor.write::<i32>()?[[0, 0]] = 60;
    assert_eq!(tensor.to_vec::<i32>()?, [60, 8, 3, 5]);
    Ok(())
}

#[test]
fn a_mask_becomes_a_bool_tensor() -> Result<()> {
    let mask = array![true, false];
    let address = mask.as_ptr();
    let tensor = Tensor::try_from(mask)?;
    assert_eq!(tensor.data_ptr().cast_const().cast(), address);
    assert_eq!(tensor.to_vec::<Bool>()?, [Bool::from(true), Bool::from(false)]);
    Ok(())
}

#[test]
fn a_shared_array_is_read_only_and_its_clones_leave_it_alone() -> Result<()> {
    let mut shared = array![1u8, 2, 3].into_shared();
    let tensor = Tensor::try_from(shared.clone())?;
    assert_eq!(tensor.data_ptr().cast_const(), shared.as_ptr());
    refused(tensor.write::<u8>(), ErrorKind::ReadOnly, "read-only");
    ViewMut::from(&mut shared).fill(9);
    assert_eq!(shared, array![9, 9, 9]);
    drop(shared);
    assert_eq!(tensor.to_vec::<u8>()?, [1, 2, 3]);
    Ok(())
}

#[test]
fn an_array_of_too_many_axes_comes_back() {
    let array = ArrayD::from_elem(IxDyn(&[1; 65]), 7u8);
    let address = array.as_ptr();
    let rejected = Tensor::try_from(array).unwrap_err();
    assert!(rejected.to_string().contains("at most 64 axes, got 65"), "{rejected}");
    let shared = rejected.into_input().into_shared();
    let shared = Tensor::try_from(shared).unwrap_err().into_input();
    assert_eq!((shared.as_ptr(), shared.sum()), (address, 7));
}

#[test]
fn views_of_a_fixed_rank_go_both_ways() -> Result<()> {
    let tensor = counting(&[2, 3])?.flip(1)?;
    let mut guard = tensor.write_fixed::<f32, 2>()?;
    ArrayViewMut2::from(guard.view_mut()).column_mut(0).fill(-1.0);
    let array = ArrayView2::from(guard.view());
    assert_eq!(array, array![[-1.0, 1.0, 0.0], [-1.0, 4.0, 3.0]]);
    assert_eq!(array.as_ptr(), guard.as_ptr());

    let mut array = array![[1, 2, 3], [4, 5, 6]];
    ViewMut2::from(array.slice_mut(s![..;-1, 1..]))[[0, 0]] = 50;
    let view = View2::from(array.t());
    assert_eq!((view.as_ptr(), view.to_vec()?), (array.as_ptr(), vec![1, 4, 2, 50, 3, 6]));
    Ok(())
}

#[test]
fn an_array_can_stand_in_for_a_view() -> Result<()> {
    let sums = counting(&[2])?.read::<f32>()?.zip_map(&array![10.0f32, 20.0], |a, b| a + b)?;
    assert_eq!(sums.to_vec::<f32>()?, [10.0, 21.0]);
    Ok(())
}

#[test]
fn broadcast_scalar_and_empty_layouts() -> Result<()> {
    let rows = counting(&[2])?.broadcast([2, 2])?.read_fixed::<f32, 2>()?;
    assert_eq!(ArrayView2::from(rows.view()), array![[0.0, 1.0], [0.0, 1.0]]);
    let row = array![1, 2];
    assert_eq!(View2::from(row.broadcast((2, 2)).unwrap()).to_vec()?, [1, 2, 1, 2]);

    let scalar = Tensor::try_from(arr0(5i64))?.read_fixed::<i64, 0>()?;
    assert_eq!(ArrayView0::from(scalar.view()), arr0(5));

    let empty = Tensor::try_from(Array2::<f64>::zeros((3, 0)))?;
    let mut guard = empty.write_fixed::<f64, 2>()?;
    assert_eq!(ArrayViewMut2::from(guard.view_mut()).outer_iter().count(), 3);
    Ok(())
}

#[test]
fn copies_take_any_layout_and_name_what_is_wrong() -> Result<()> {
    let tensor = counting(&[2, 2])?.permute([1, 0])?;
    assert_eq!(tensor.copy_to_ndarray::<f32, Ix2>()?, array![[0.0, 2.0], [1.0, 3.0]]);
    assert_eq!(misaligned()?.copy_to_ndarray::<u32, Ix1>()?, Array::from_elem(2, 0x0101_0101));
    refused(tensor.copy_to_ndarray::<f64, Ix2>(), ErrorKind::DType, "got float32");
    refused(tensor.copy_to_ndarray::<f32, Ix3>(), ErrorKind::Rank, "3-D");
    refused(on_gpu(&[1], DType::UINT8)?.copy_to_ndarray::<u8, Ix1>(), ErrorKind::Device, "cuda");
    Ok(())
}

proptest! {
    /// Each axis is (length, first index, step), and two of them are swapped.
    #[test]
    fn any_slice_keeps_its_values_and_addresses(
        axes in prop::collection::vec(
            (0..4usize, 0..2usize, prop::sample::select(&[-2, -1, 1, 1, 3][..])),
            1..8,
        ),
        swap in any::<prop::sample::Index>(),
    ) {
        let shape: Vec<_> = axes.iter().map(|axis| axis.0 + axis.1).collect();
        let values = (0..shape.iter().product::<usize>() as u32).collect();
        let mut array = ArrayD::from_shape_vec(shape, values).unwrap();
        for (axis, &(_, first, step)) in axes.iter().enumerate() {
            array.slice_axis_inplace(Axis(axis), Slice::new(first as isize, None, step));
        }
        array.swap_axes(0, swap.index(axes.len()));
        let addresses: Vec<_> = array.iter().map(std::ptr::from_ref).collect();
        let expected = array.clone();

        prop_assert!(View::from(&array).iter().map(std::ptr::from_ref).eq(addresses.clone()));
        prop_assert_eq!(ArrayViewD::from(View::from(&array)), expected.view());
        let tensor = Tensor::try_from(array)?;
        prop_assert_eq!(tensor.copy_to_ndarray::<u32, IxDyn>()?, expected.view());
        let mut guard = tensor.write::<u32>()?;
        let back = ArrayViewMutD::from(guard.view_mut());
        prop_assert_eq!(back.shape(), expected.shape());
        prop_assert!(back.iter().map(std::ptr::from_ref).eq(addresses));
    }
}
