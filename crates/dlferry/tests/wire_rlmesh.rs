//! rlmesh's dtypes, leaves and messages.

#![cfg(feature = "rlmesh")]

mod support;

use dlferry::rlmesh::{self, Bytes, DataType, Numbering, Spec};
use dlferry::{DType, ErrorKind, Tensor};
use proptest::prelude::*;
use support::refused;

fn matrix() -> Tensor {
    Tensor::from_fn([3, 2], |[i, j]| (2 * i + j) as i16).unwrap().permute([1, 0]).unwrap()
}

#[test]
fn each_numbering_has_its_own_table() {
    let release = "unspecified bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 \
                   float32 float64";
    let beta = "unspecified bool uint8 int32 int64 float16 float32 float64 int8 int16 uint16 \
                uint32 uint64 bfloat16";
    for (numbering, names) in [(Numbering::V0_1_0, release), (Numbering::Beta3, beta)] {
        for (number, name) in (0..).zip(names.split(' ')) {
            let data_type = DataType::from_number(number, numbering).unwrap();
            assert_eq!((data_type.name(), data_type.number(numbering).unwrap()), (name, number));
            assert_eq!(name.parse::<DataType>().unwrap(), data_type);
        }
        for number in [-1, names.split(' ').count() as i32, i32::MAX] {
            refused(
                DataType::from_number(number, numbering),
                ErrorKind::Data,
                format!("unknown dtype number {number}"),
            );
        }
    }
    assert_eq!(DataType::Bfloat16.number(Numbering::V0_1_0).unwrap_err().kind(), ErrorKind::DType);
    assert!("Float32".parse::<DataType>().is_err());
}

#[test]
fn data_types_agree_with_dtypes() {
    for &own in &DataType::ALL[1..] {
        let dtype = DType::try_from(own).unwrap();
        assert_eq!(DataType::try_from(dtype).unwrap(), own);
        assert_eq!(own.name(), dtype.to_string());
    }
    assert!(DType::try_from(DataType::Unspecified).is_err());
    for dtype in [DType::COMPLEX64, DType::INT128, DType::FLOAT32.with_lanes(2).unwrap()] {
        refused(
            rlmesh::encode_leaf(&Tensor::zeros([1], dtype).unwrap()),
            ErrorKind::DType,
            format!("no dtype {dtype};"),
        );
    }
}

#[test]
fn a_leaf_is_shared_only_if_aligned() {
    let tensor = matrix();
    let spec = Spec::of(&matrix()).unwrap();
    let leaf = rlmesh::encode_leaf(&tensor).unwrap();
    assert_eq!(leaf[..], [0, 0, 2, 0, 4, 0, 1, 0, 3, 0, 5, 0]);
    let shifted = Bytes::from([&[0], &leaf[..]].concat()).slice(1..);
    for bytes in [leaf, shifted] {
        let decoded = rlmesh::decode_leaf(bytes.clone(), &spec).unwrap();
        let shared = decoded.data_ptr().cast_const() == bytes.as_ptr();
        assert_eq!(shared, bytes.as_ptr().cast::<i16>().is_aligned());
        assert!(decoded == tensor && decoded.is_read_only() && decoded.read::<i16>().is_ok());
    }
    let error = rlmesh::decode_leaf(vec![0; 13].into(), &spec).unwrap_err();
    assert_eq!(error.to_string(), "wrong length: expected 12 bytes for int16[2, 3], got 13");
}

#[test]
fn a_batch_is_the_leaf_of_its_stack() {
    let members = [matrix(), matrix().flip(1).unwrap()];
    let spec = Spec::of(&members[0]).unwrap();
    let stack = Tensor::stack(&members).unwrap();
    let batch = rlmesh::encode_batch(&members).unwrap();
    assert_eq!(batch, rlmesh::encode_leaf(&stack).unwrap());
    assert_eq!(rlmesh::decode_batch(batch.clone(), &spec, 2).unwrap(), stack);
    assert_eq!(rlmesh::decode_batch(Bytes::new(), &spec, 0).unwrap().shape(), [0, 2, 3]);
    for count in [1, 3, usize::MAX] {
        let error = rlmesh::decode_batch(batch.clone(), &spec, count).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Data);
    }
    let mixed = |other| rlmesh::encode_batch([matrix(), other]).unwrap_err().kind();
    assert_eq!(mixed(stack), ErrorKind::Shape);
    assert_eq!(mixed(matrix().cast(DType::UINT16).unwrap()), ErrorKind::DType);
}

#[test]
fn messages_have_their_known_bytes() {
    let bound = |value: i16| Tensor::full([], value).unwrap();
    let spec = Spec::of(&matrix()).unwrap().with_bounds(bound(-1), bound(5)).unwrap();
    let bytes = b"\x0a\x02\x02\x03\x10\x07\x52\x0a\x12\x08\x0a\x02\xff\xff\x12\x02\x05\x00";
    assert_eq!(spec.encode(Numbering::V0_1_0).unwrap()[..], bytes[..]);
    assert_eq!(Spec::decode(bytes, Numbering::V0_1_0).unwrap(), spec);

    let leaves = [bound(258), Tensor::zeros([0], DType::BOOL).unwrap()];
    let specs = leaves.each_ref().map(|leaf| Spec::of(leaf).unwrap());
    let value = rlmesh::encode_value(&leaves).unwrap();
    assert_eq!(value[..], b"\x0a\x02\x02\x01\x0a\x00"[..]);
    assert_eq!(rlmesh::decode_value(value.clone(), &specs).unwrap(), leaves);
    assert_eq!(rlmesh::decode_value(value, &specs[1..]).unwrap_err().kind(), ErrorKind::Data);
}

proptest! {
    #[test]
    fn a_damaged_spec_is_refused_or_can_be_encoded(index in 0usize..30, byte: u8) {
        let spec = Spec::of(&matrix()).unwrap().with_bounds(matrix(), matrix()).unwrap();
        let mut bytes = spec.encode(Numbering::Beta3).unwrap().to_vec();
        bytes[index] = byte;
        match Spec::decode(&bytes, Numbering::Beta3) {
            Ok(spec) => {
                let again = spec.encode(Numbering::Beta3).unwrap();
                prop_assert_eq!(Spec::decode(&again, Numbering::Beta3).unwrap(), spec);
            }
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Data),
        }
    }
}

#[test]
fn a_batch_is_encoded_only_if_it_can_be_decoded() {
    for shape in [&[0, 1 << 62][..], &[1; 64]] {
        let member = Tensor::zeros(shape, DType::UINT8).unwrap();
        let leaf = rlmesh::encode_leaf(&member).unwrap();
        assert_eq!(rlmesh::decode_leaf(leaf, &Spec::of(&member).unwrap()).unwrap(), member);
        refused(rlmesh::encode_batch([&member, &member]), ErrorKind::Shape, "could not be decoded");
    }
}
