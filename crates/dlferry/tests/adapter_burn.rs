//! The `burn` feature.

#![cfg(feature = "burn")]

mod support;

use std::sync::Arc;

use burn_std::{BoolStore, Bytes, DType as Burn, TensorData};
use dlferry::{Bool, DType, ErrorKind, Result, Tensor};
use support::{counting, misaligned, on_gpu, refused, watched};

#[test]
fn data_that_burn_owns_alone_is_taken_over() -> Result<()> {
    let data = TensorData::new(vec![1i64, 2, 3, 4, 5, 6], [2, 3]);
    let address = data.as_bytes().as_ptr();
    let tensor = Tensor::try_from(data)?;
    assert_eq!((tensor.shape(), tensor.data_ptr().cast_const()), (&[2, 3][..], address));
    tensor.write::<i64>()?[[1, 0]] = 40;
    assert_eq!(TensorData::try_from(tensor)?, TensorData::from([[1i64, 2, 3], [40, 5, 6]]));
    Ok(())
}

#[test]
fn data_that_burn_shares_is_read_only() -> Result<()> {
    let bytes = Bytes::from_elems(vec![1u16, 2]).shared();
    let tensor = Tensor::try_from(TensorData::from_bytes(bytes.clone(), [2], Burn::U16))?;
    assert_eq!((tensor.data_ptr().cast_const(), tensor.is_read_only()), (bytes.as_ptr(), true));
    drop(bytes);
    assert_eq!(tensor.to_vec::<u16>()?, [1, 2]);
    Ok(())
}

#[test]
fn every_dtype_goes_both_ways() -> Result<()> {
    let names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 \
                 float64";
    for name in names.split(' ') {
        let tensor = Tensor::from_vec([3], vec![0, 1, -2])?.cast(name.parse()?)?;
        let data = TensorData::try_from(tensor.clone())?;
        let expected = tensor.cast(DType::FLOAT64)?.to_vec::<f64>()?;
        assert_eq!(data.iter::<f64>().collect::<Vec<_>>(), expected, "{name}");
        let back = Tensor::try_from(data)?;
        assert_eq!((back.dtype(), back.data_ptr()), (tensor.dtype(), tensor.data_ptr()));
    }
    Ok(())
}

#[test]
fn burn_keeps_the_memory_alive_and_copies_before_it_writes() -> Result<()> {
    let (tensor, owner) = watched()?;
    let mut data = TensorData::try_from(tensor)?;
    assert_eq!((data.as_bytes().as_ptr(), Arc::strong_count(&owner)), (owner.as_ptr().cast(), 2));
    data.as_mut_slice::<f32>().unwrap()[0] = 9.0;
    assert_eq!((data.as_slice::<f32>().unwrap()[0], owner[0]), (9.0, 1.0));
    drop(data);
    assert_eq!(Arc::strong_count(&owner), 1);

    let tensor = counting(&[2])?;
    let _data = TensorData::try_from(tensor.clone())?;
    refused(tensor.write::<f32>(), ErrorKind::Borrowed, "already borrowed");
    Ok(())
}

#[test]
fn scalars_empty_data_and_other_stores() -> Result<()> {
    for shape in [&[][..], &[0], &[2, 0]] {
        let data = TensorData::try_from(counting(shape)?)?;
        assert_eq!(data.as_slice::<f32>().unwrap().len(), shape.iter().product::<usize>());
        assert_eq!(Tensor::try_from(data)?.shape(), shape);
    }
    let flags = TensorData::from_bytes_vec(vec![1], [1], Burn::Bool(BoolStore::U8));
    assert_eq!(Tensor::try_from(flags)?.to_vec::<Bool>()?, [Bool::from(true)]);
    let flex = TensorData::from([1.5f32]).convert_dtype(Burn::Flex32);
    assert_eq!(Tensor::try_from(flex)?.to_vec::<f32>()?, [1.5]);
    Ok(())
}

#[test]
fn data_that_no_tensor_can_hold_comes_back() {
    let missing = Bytes::from_file("no such file", 1, 0);
    for (data, kind, words) in [
        (
            TensorData::from_bytes_vec(vec![0; 4], [1], Burn::Bool(BoolStore::U32)),
            ErrorKind::DType,
            "Bool(U32)",
        ),
        (TensorData::new(vec![7u8], vec![1; 65]), ErrorKind::Shape, "got 65"),
        (TensorData::from_bytes(missing, [1], Burn::U8), ErrorKind::Io, "cannot load"),
    ] {
        let shape = data.shape().clone();
        let dtype = data.dtype();
        let back = Tensor::try_from(data).map(drop).unwrap_err().into_input();
        assert_eq!((back.shape(), back.dtype()), (&shape, dtype));
        refused(Tensor::try_from(back), kind, words);
    }
}

#[test]
fn what_burn_cannot_take_comes_back() -> Result<()> {
    let odd_bools = Tensor::full([1], 2u8)?.reinterpret([1], DType::BOOL)?;
    for (tensor, kind, words) in [
        (counting(&[2, 2])?.permute([1, 0])?, ErrorKind::CopyNeeded, "strides [1, 2]"),
        (misaligned()?, ErrorKind::CopyNeeded, "aligned to 4"),
        (odd_bools.clone(), ErrorKind::CopyNeeded, "0 or 1"),
        (Tensor::zeros([2], DType::COMPLEX64)?, ErrorKind::DType, "got complex64"),
        (on_gpu(&[2], DType::UINT8)?, ErrorKind::Device, "cuda"),
    ] {
        let back = TensorData::try_from(tensor.clone()).unwrap_err().into_input();
        assert_eq!(back.data_ptr(), tensor.data_ptr());
        refused(TensorData::try_from(back), kind, words);
    }
    let mended = odd_bools.cast(DType::UINT8)?.cast(DType::BOOL)?;
    assert_eq!(TensorData::try_from(mended)?, TensorData::from([true]));
    Ok(())
}
