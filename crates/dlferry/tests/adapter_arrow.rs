//! The `arrow` feature.

#![cfg(feature = "arrow")]

mod support;

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int32Type};
use arrow_array::{Array, ArrayRef, BooleanArray, Date32Array, FixedSizeListArray, Int32Array};
use arrow_schema::{DataType, Field};
use dlferry::{DType, ErrorKind, Result, Tensor};
use support::{counting, misaligned, on_gpu, refused, watched};

fn share(array: &dyn Array) -> Result<Tensor> {
    array.try_into()
}

fn pairs(rows: Vec<Option<[Option<i32>; 2]>>) -> FixedSizeListArray {
    FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(rows, 2)
}

fn tensor_field(array: &dyn Array, metadata: &str) -> Field {
    Field::new("x", array.data_type().clone(), true).with_metadata(HashMap::from([
        ("ARROW:extension:name".to_owned(), "arrow.fixed_shape_tensor".to_owned()),
        ("ARROW:extension:metadata".to_owned(), metadata.to_owned()),
    ]))
}

#[test]
fn a_sliced_array_is_shared_read_only() -> Result<()> {
    let array = Int32Array::from(vec![None, Some(1), Some(2), None]).slice(1, 2);
    let tensor = share(&array)?;
    assert_eq!(tensor.data_ptr().cast_const().cast(), array.values().as_ptr());
    assert!(tensor.is_read_only());
    drop(array);
    assert_eq!(tensor.to_vec::<i32>()?, [1, 2]);
    Ok(())
}

#[test]
fn every_number_type_goes_both_ways() -> Result<()> {
    use DataType::*;
    let types =
        [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64];
    for data_type in types {
        let tensor = counting(&[3])?.cast(data_type.to_string().to_lowercase().parse()?)?;
        let array = ArrayRef::try_from(tensor.clone())?;
        assert_eq!(array.data_type(), &data_type);
        let back = share(&array)?;
        assert_eq!((back.dtype(), back.data_ptr()), (tensor.dtype(), tensor.data_ptr()));
        assert_eq!(back.cast(DType::UINT8)?.to_vec::<u8>()?, [0, 1, 2]);
    }
    Ok(())
}

#[test]
fn each_further_axis_is_a_level_of_lists() -> Result<()> {
    let matrix = ArrayRef::try_from(Tensor::from_vec([2, 2], vec![1, 2, 3, 4])?)?;
    let expected = pairs(vec![Some([Some(1), Some(2)]), Some([Some(3), Some(4)])]);
    assert_eq!(matrix.as_fixed_size_list(), &expected);

    let tensor = counting(&[3, 2, 2])?;
    let last = share(&ArrayRef::try_from(tensor.clone())?.slice(2, 1))?;
    assert_eq!((last.shape(), last.data_ptr()), (&[1, 2, 2][..], tensor.select(0, 2)?.data_ptr()));
    assert_eq!(last.to_vec::<f32>()?, [8.0, 9.0, 10.0, 11.0]);
    Ok(())
}

#[test]
fn empty_axes_survive() -> Result<()> {
    for shape in [&[0][..], &[0, 3], &[3, 0], &[2, 0, 4]] {
        let tensor = counting(shape)?;
        assert_eq!(share(&ArrayRef::try_from(tensor.clone())?)?.shape(), shape);
        let (field, array) = tensor.to_arrow_column("x")?;
        assert_eq!(Tensor::from_arrow_column(&field, &array)?.shape(), shape);
    }
    Ok(())
}

#[test]
fn arrow_keeps_the_memory_alive_and_writers_out() -> Result<()> {
    let (tensor, owner) = watched()?;
    let tail = ArrayRef::try_from(tensor)?.slice(3, 1);
    assert_eq!((tail.as_primitive::<Float32Type>().value(0), Arc::strong_count(&owner)), (4.0, 2));
    drop(tail);
    assert_eq!(Arc::strong_count(&owner), 1);

    let tensor = counting(&[2])?;
    let _array = ArrayRef::try_from(tensor.clone())?;
    refused(tensor.write::<f32>(), ErrorKind::Borrowed, "already borrowed");
    Ok(())
}

#[test]
fn nulls_at_any_level_and_other_types_are_refused() {
    refused(share(&Int32Array::from(vec![Some(1), None])), ErrorKind::Unsupported, "nulls");
    refused(share(&pairs(vec![None])), ErrorKind::Unsupported, "nulls");
    refused(share(&pairs(vec![Some([Some(1), None])])), ErrorKind::Unsupported, "nulls");
    refused(share(&BooleanArray::from(vec![true])), ErrorKind::DType, "got Boolean");
    refused(share(&Date32Array::from(vec![1])), ErrorKind::DType, "got Date32");
}

#[test]
fn what_arrow_cannot_take_comes_back() -> Result<()> {
    for (tensor, kind, words) in [
        (counting(&[2])?.flip(0)?, ErrorKind::CopyNeeded, "strides [-1]"),
        (misaligned()?, ErrorKind::CopyNeeded, "aligned to 4"),
        (counting(&[])?, ErrorKind::Rank, "at least one axis"),
        (counting(&[0, 1 << 31])?, ErrorKind::Shape, "2147483648"),
        (Tensor::zeros([2], DType::BFLOAT16)?, ErrorKind::DType, "got bfloat16"),
        (on_gpu(&[2], DType::UINT8)?, ErrorKind::Device, "cuda"),
    ] {
        refused(tensor.to_arrow_column("x"), kind, words);
        refused(ArrayRef::try_from(tensor.clone()), kind, words);
        let back = ArrayRef::try_from(tensor.clone()).unwrap_err().into_input();
        assert_eq!(back.data_ptr(), tensor.data_ptr());
    }
    Ok(())
}

#[test]
fn a_fixed_shape_column_may_have_swapped_axes() -> Result<()> {
    let stored = counting(&[2, 2, 3, 4])?;
    for (axes, metadata) in [
        ([0, 1, 2, 3], serde_json::json!({"shape": [2, 3, 4]})),
        ([0, 3, 2, 1], serde_json::json!({"shape": [2, 3, 4], "permutation": [2, 1, 0]})),
    ] {
        let tensor = stored.permute(axes)?;
        let (field, array) = tensor.to_arrow_column("x")?;
        assert_eq!(field.extension_type_name(), Some("arrow.fixed_shape_tensor"));
        assert_eq!(field.extension_type_metadata(), Some(&*metadata.to_string()));
        assert_eq!((array.len(), array.as_fixed_size_list().value_length()), (2, 24));
        let back = Tensor::from_arrow_column(&field, &array)?;
        assert_eq!((back.shape(), back.strides()), (tensor.shape(), tensor.strides()));
        assert_eq!((back.data_ptr(), back.is_read_only()), (tensor.data_ptr(), true));
    }
    for axes in [[1, 0, 2, 3], [0, 3, 1, 2]] {
        refused(stored.permute(axes)?.to_arrow_column("x"), ErrorKind::CopyNeeded, "strides");
    }
    Ok(())
}

#[test]
fn both_spellings_of_the_permutation_are_read() -> Result<()> {
    let array = ArrayRef::try_from(counting(&[1, 6])?)?;
    let read = |metadata| Tensor::from_arrow_column(&tensor_field(&array, metadata), &array);
    assert_eq!(read(r#"{"shape":[2,3],"dim_names":null,"permutations":null}"#)?.shape(), [1, 2, 3]);
    let transposed = read(r#"{"shape":[2,3],"dim_names":["H","W"],"permutations":[1,0]}"#)?;
    assert_eq!(transposed.to_vec::<f32>()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    // As in the specification's example, this puts the last stored axis first.
    assert_eq!(read(r#"{"shape":[1,2,3],"permutation":[2,0,1]}"#)?.shape(), [1, 3, 1, 2]);
    let plain = Field::new("x", array.data_type().clone(), true);
    assert_eq!(Tensor::from_arrow_column(&plain, &array)?.shape(), [1, 6]);
    Ok(())
}

#[test]
fn metadata_that_does_not_fit_is_refused() -> Result<()> {
    let array = ArrayRef::try_from(counting(&[0, 6])?)?;
    for metadata in [
        "",
        "[]",
        r#"{"shape":[2,2]}"#,
        r#"{"shape":[-2,-3]}"#,
        r#"{"shape":[9223372036854775811,2]}"#,
        r#"{"shape":[2,3],"permutation":[0,0]}"#,
        r#"{"shape":[2,3],"permutation":[0]}"#,
        r#"{"shape":[2,3],"permutation":[18446744073709551615,0]}"#,
    ] {
        let field = tensor_field(&array, metadata);
        refused(Tensor::from_arrow_column(&field, &array), ErrorKind::Data, "does not describe");
    }
    Ok(())
}

#[test]
fn a_shared_buffer_cannot_be_made_writable() {
    let array = ArrayRef::try_from(Tensor::full([16], 1f32).unwrap()).unwrap();
    let buffer = array.to_data().buffers()[0].clone();
    drop(array);
    assert!(buffer.into_mutable().unwrap_err().into_vec::<f32>().is_err());
}
