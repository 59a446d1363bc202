//! The `ort` feature. It needs `ORT_DYLIB_PATH`: see `make test-heavy-adapters`.

#![cfg(feature = "ort")]

mod support;

use std::sync::{Arc, LazyLock};

use dlferry::{DType, ErrorKind, OrtInput, Tensor};
use ort::environment::Environment;
use ort::session::Session;
use ort::value::{DynTensorValueType, Sequence};
use support::{counting, misaligned, on_gpu, refused, watched};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

static ENVIRONMENT: LazyLock<Environment> =
    LazyLock::new(|| ort::init().with_telemetry(false).build().unwrap());

/// Numbers from ONNX's `TensorProto.DataType`.
const FLOAT: u8 = 1;
const DTYPES: &[(&str, u8)] = &[
    ("float32", FLOAT),
    ("uint8", 2),
    ("int8", 3),
    ("uint16", 4),
    ("int16", 5),
    ("int32", 6),
    ("int64", 7),
    ("bool", 9),
    ("float16", 10),
    ("float64", 11),
    ("uint32", 12),
    ("uint64", 13),
    ("bfloat16", 16),
    ("float8_e4m3fn", 17),
    ("float8_e4m3fnuz", 18),
    ("float8_e5m2", 19),
    ("float8_e5m2fnuz", 20),
    ("uint4", 21),
    ("int4", 22),
    ("float8_e8m0fnu", 24),
];

/// A protobuf field of fewer than 128 bytes.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [vec![number << 3 | 2, body.len() as u8], body].concat()
}

fn session_of(graph: &[u8]) -> Result<Session> {
    let ir_version = [0x08, 12];
    let opset = field(8, &[&[0x10, 24]]);
    Ok(Session::builder(&ENVIRONMENT)?
        .commit_from_memory(&[&ir_version[..], graph, &opset].concat())?)
}

/// A session that casts `x`, of any shape and the given ONNX type, to the `float32` output `y`.
fn cast_to_float(from: u8) -> Result<Session> {
    let value = |name, code| [field(1, &[name]), field(2, &[&field(1, &[&[0x08, code]])])].concat();
    let to = field(5, &[&field(1, &[b"to"]), &[0x18, FLOAT, 0xa0, 0x01, 2]]);
    let node = field(1, &[&field(1, &[b"x"]), &field(2, &[b"y"]), &field(4, &[b"Cast"]), &to]);
    let x = field(11, &[&value(b"x", from)]);
    let y = field(12, &[&value(b"y", FLOAT)]);
    let graph = field(7, &[&node, &field(2, &[b"cast"]), &x, &y]);
    session_of(&graph)
}

fn run(session: &mut Session, x: &OrtInput) -> Result<Tensor> {
    let y = session.run(ort::inputs!["x" => x])?.remove("y").ok_or("no output")?;
    let address = y.view().downcast::<DynTensorValueType>()?.data_ptr();
    let y = Tensor::try_from(y)?;
    assert_eq!((y.data_ptr().cast_const().cast(), y.is_read_only()), (address, true));
    Ok(y)
}

#[test]
fn every_dtype_means_the_same_to_a_session() -> Result {
    let source = Tensor::from_vec([1, 5], vec![0.5, 1.0, 2.0, 4.0, -2.0])?;
    for &(name, code) in DTYPES {
        // An odd count, for the 4-bit types; the exponent-only float has no sign.
        let x =
            source.slice(1, ..if name.contains("e8m0") { 3 } else { 5 })?.cast(name.parse()?)?;
        let input = OrtInput::try_from(x.clone())?;
        let address = input.as_ref().view().downcast::<DynTensorValueType>()?.data_ptr();
        assert_eq!(address, x.data_ptr().cast_const().cast());
        // The output outlives its session.
        let y = run(&mut cast_to_float(code)?, &input)?;
        assert_eq!(y.shape(), x.shape());
        assert_eq!(y.to_vec::<f32>()?, x.cast(DType::FLOAT32)?.to_vec::<f32>()?, "{name}");
    }
    Ok(())
}

#[test]
fn the_runtime_has_the_last_word_on_dtypes() -> Result {
    let (tensor, owner) = watched()?;
    let fp4 = OrtInput::try_from(tensor.reinterpret([32], DType::FLOAT4_E2M1FN)?)?;
    assert_eq!(fp4.as_ref().dtype().to_string(), "Tensor<f4_e2m1>(32)");
    let complex = OrtInput::try_from(tensor.reinterpret([2], DType::COMPLEX64)?);
    refused(complex, ErrorKind::Unsupported, "cannot take complex64");
    drop((tensor, fp4));
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

#[test]
fn scalars_and_empty_tensors() -> Result {
    let mut session = cast_to_float(6)?;
    for shape in [&[][..], &[0], &[2, 0]] {
        let input = OrtInput::try_from(Tensor::full(shape, 7i32)?)?;
        let y = run(&mut session, &input)?;
        assert_eq!((y.shape(), y.to_vec::<f32>()?), (shape, vec![7.0; shape.iter().product()]));
    }
    Ok(())
}

#[test]
fn a_binding_keeps_the_memory_alive() -> Result {
    let (tensor, owner) = watched()?;
    let mut session = cast_to_float(FLOAT)?;
    let mut binding = session.create_binding()?;
    binding.bind_input("x", OrtInput::try_from(tensor)?.as_ref())?;
    binding.bind_output_to_device("y", &Default::default())?;
    assert_eq!(Arc::strong_count(&owner), 2);
    let y = Tensor::try_from(session.run_binding(&binding)?.remove("y").ok_or("no output")?)?;
    assert_eq!(y.to_vec::<f32>()?, *owner);
    drop((binding, y));
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

#[test]
fn writers_wait_for_the_input_to_go() -> Result {
    let tensor = counting(&[2])?;
    let input = OrtInput::try_from(tensor.clone())?;
    refused(tensor.write::<f32>(), ErrorKind::Borrowed, "already borrowed");
    drop(input);
    assert!(tensor.write::<f32>().is_ok());
    Ok(())
}

#[test]
fn values_that_are_no_numbers_come_back() -> Result {
    let words = ort::value::Tensor::from_string_array(([1], &["word"][..]))?;
    let back = Tensor::try_from(words).unwrap_err().into_input();
    assert_eq!(back.try_extract_strings()?.1, ["word"]);
    refused(Tensor::try_from(back), ErrorKind::DType, "String");
    let sequence = Sequence::new([ort::value::Tensor::from_array(([1], vec![1f32]))?])?;
    refused(Tensor::try_from(sequence), ErrorKind::NotATensor, "Sequence");
    Ok(())
}

#[test]
fn what_the_runtime_cannot_take_comes_back() -> Result {
    for (tensor, kind, words) in [
        (counting(&[2])?.flip(0)?, ErrorKind::CopyNeeded, "strides [-1]"),
        (misaligned()?, ErrorKind::CopyNeeded, "aligned to 4"),
        (Tensor::full([1], 2u8)?.reinterpret([1], DType::BOOL)?, ErrorKind::CopyNeeded, "0 or 1"),
        (Tensor::full([1], 1u128)?, ErrorKind::DType, "got uint128"),
        (on_gpu(&[2], DType::UINT8)?, ErrorKind::Device, "cuda"),
    ] {
        let back = OrtInput::try_from(tensor.clone()).unwrap_err().into_input();
        assert_eq!(back.data_ptr(), tensor.data_ptr());
        refused(OrtInput::try_from(back), kind, words);
    }
    Ok(())
}

/// A session whose output is its `float32` input `x` itself, with no node between.
fn pass_through() -> Result<Session> {
    let x = [field(1, &[b"x"]), field(2, &[&field(1, &[&[0x08, FLOAT]])])].concat();
    let graph = field(7, &[&field(2, &[b"same"]), &field(11, &[&x]), &field(12, &[&x])]);
    session_of(&graph)
}

#[test]
fn an_output_that_is_the_input_converts_to_a_read_only_tensor() -> Result {
    let (tensor, owner) = watched()?;
    let mut session = pass_through()?;
    let input = OrtInput::try_from(tensor)?;
    let output = session.run(ort::inputs!["x" => &input])?.remove("x").ok_or("no output")?;
    let output = Tensor::try_from(output)?;
    drop((input, session));
    refused(output.write::<f32>(), ErrorKind::ReadOnly, "read-only");
    assert_eq!(output.to_vec::<f32>()?, *owner);
    drop(output);
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}
