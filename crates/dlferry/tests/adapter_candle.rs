//! The `candle` feature.

#![cfg(feature = "candle")]

mod support;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType as Candle, Device, Storage, Var};
use dlferry::{DType, ErrorKind, Tensor};
use support::{counting, on_gpu, refused};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

#[test]
fn views_are_shared_read_only_with_their_strides_and_offsets() -> Result {
    let values: Vec<f32> = counting(&[12])?.to_vec()?;
    let address = values.as_ptr();
    let whole = candle_core::Tensor::from_vec(values, (3, 4), &Device::Cpu)?;
    let block = Tensor::try_from(whole.narrow(0, 1, 2)?.narrow(1, 2, 2)?.t()?)?;
    let repeated = Tensor::try_from(whole.get(2)?.narrow(0, 0, 2)?.broadcast_left(2)?)?;
    drop(whole);
    assert_eq!(block.data_ptr().cast_const().cast(), address.wrapping_add(6));
    assert_eq!((block.strides(), block.is_read_only()), (&[1, 4][..], true));
    assert_eq!(block.to_vec::<f32>()?, [6.0, 10.0, 7.0, 11.0]);
    assert_eq!(repeated.to_vec::<f32>()?, [8.0, 9.0, 8.0, 9.0]);
    Ok(())
}

#[test]
fn every_dtype_means_the_same_on_both_sides() -> Result {
    // 448 is finite in only one of the 8-bit floats with 4 bits of exponent.
    let source = Tensor::from_vec([2, 2], vec![0.0, 1.0, 448.0, -3.0])?.permute([1, 0])?;
    let names = "uint8 uint32 int16 int32 int64 bfloat16 float16 float32 float64 float8_e4m3fn";
    for name in names.split(' ') {
        let tensor = source.cast(name.parse()?)?.flip(0)?;
        let copied = tensor.copy_to_candle()?;
        let values = copied.to_dtype(Candle::F32)?.flatten_all()?.to_vec1::<f32>()?;
        assert_eq!(values, tensor.cast(DType::FLOAT32)?.to_vec::<f32>()?, "{name}");
        let back = Tensor::try_from(copied)?;
        assert_eq!((back.dtype(), back.shape()), (tensor.dtype(), tensor.shape()));
        assert_eq!(back.to_bytes()?, tensor.to_bytes()?);
    }
    let scales = Tensor::from_vec([2], vec![0.5, 4.0])?.cast(DType::FLOAT8_E8M0FNU)?;
    assert_eq!(Tensor::try_from(scales.copy_to_candle()?)?.to_bytes()?, [126, 129]);
    Ok(())
}

#[test]
fn scalars_and_empty_tensors() -> Result {
    for shape in [&[][..], &[0], &[2, 0]] {
        assert_eq!(Tensor::try_from(counting(shape)?.copy_to_candle()?)?.shape(), shape);
    }
    Ok(())
}

#[test]
fn a_write_in_place_waits_for_the_tensor_to_go_on_any_thread() -> Result {
    let theirs = candle_core::Tensor::new(&[1u8, 2], &Device::Cpu)?;
    let ours = Tensor::try_from(theirs.clone())?;
    assert_eq!(theirs.sum_all()?.to_scalar::<u8>()?, 3);
    let (written, writes) = channel();
    thread::spawn(move || written.send(theirs.zero_set().and_then(|()| theirs.to_vec1::<u8>())));
    let early = writes.recv_timeout(Duration::from_millis(100));
    assert!(matches!(early, Err(RecvTimeoutError::Timeout)));
    assert_eq!(ours.to_vec::<u8>()?, [1, 2]);
    thread::spawn(move || drop(ours));
    assert_eq!(writes.recv_timeout(Duration::from_secs(60))??, [0, 0]);
    Ok(())
}

#[test]
fn what_cannot_be_shared_comes_back_unlocked() -> Result {
    let variable = Var::new(&[1f32], &Device::Cpu)?;
    let packed = candle_core::Tensor::from_raw_buffer(&[0], Candle::F4, &[2], &Device::Cpu)?;
    let short = Storage::Cpu(CpuStorage::U8(vec![1]));
    let overlong = candle_core::Tensor::from_storage(short, 9, BackpropOp::none(), false);
    for (tensor, kind, words) in [
        (variable.as_tensor().clone(), ErrorKind::Unsupported, "variable"),
        (variable.exp()?.copy()?, ErrorKind::Unsupported, "gradient"),
        (packed, ErrorKind::DType, "F4"),
        (overlong, ErrorKind::Shape, "reaches outside"),
    ] {
        let back = Tensor::try_from(tensor.clone()).unwrap_err().into_input();
        assert_eq!(back.id(), tensor.id());
        refused(Tensor::try_from(back), kind, words);
    }
    let snapshot = Tensor::try_from(variable.detach().copy()?)?;
    variable.set(&candle_core::Tensor::new(&[2f32], &Device::Cpu)?)?;
    assert_eq!(snapshot.to_vec::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn what_candle_cannot_take_is_named() -> Result {
    refused(Tensor::full([1], 1u64)?.copy_to_candle(), ErrorKind::DType, "got uint64");
    refused(on_gpu(&[1], DType::UINT8)?.copy_to_candle(), ErrorKind::Device, "cuda");
    Ok(())
}
