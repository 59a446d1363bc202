//! Gives any bytes to every decoder. Each must refuse them as bad data, or give tensors that can
//! be read and that survive a round trip.

#![no_main]
#![forbid(unsafe_code)]

use std::sync::LazyLock;

use dlferry::__wire::{Segment, describe, rebuild};
use dlferry::rlmesh::{self, Bytes, Numbering, Spec};
use dlferry::{DType, ErrorKind, Result, safetensors, shared};

fn accepted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Data, "{error}")).ok()
}

fn check_safetensors(bytes: &[u8]) {
    let mut unread = bytes;
    let streamed = accepted(safetensors::read(&mut unread)).filter(|_| unread.is_empty());
    let whole = accepted(safetensors::from_bytes(bytes.to_vec()));
    assert_eq!(whole, streamed);
    let Some(contents) = whole else { return };
    let tensors = contents.tensors.iter().map(|(name, tensor)| (name, tensor));
    let metadata: Vec<_> = contents.metadata.iter().map(|(key, text)| (&**key, &**text)).collect();
    let encoded = safetensors::to_bytes(tensors, &metadata).unwrap();
    assert_eq!(safetensors::from_bytes(encoded).unwrap(), contents);
}

fn check_rlmesh(spec: &[u8], value: &[u8], numbering: Numbering) {
    let Some(spec) = accepted(Spec::decode(spec, numbering)) else { return };
    assert_eq!(Spec::decode(&spec.encode(numbering).unwrap(), numbering).unwrap(), spec);
    let value = Bytes::copy_from_slice(value);
    for count in 0..3 {
        if let Some(batch) = accepted(rlmesh::decode_batch(value.clone(), &spec, count)) {
            assert_eq!(rlmesh::encode_leaf(&batch).unwrap(), value);
        }
        let specs = vec![spec.clone(); count];
        if let Some(leaves) = accepted(rlmesh::decode_value(value.clone(), &specs)) {
            let encoded = rlmesh::encode_value(&leaves).unwrap();
            assert_eq!(rlmesh::decode_value(encoded, &specs).unwrap(), leaves);
        }
    }
}

/// The sanitizer does not watch mapped memory, so the bounds are checked here.
fn check_shared_handle(bytes: &[u8]) {
    const SIZE: usize = 4096;
    static MEMORY: LazyLock<(Segment, usize)> = LazyLock::new(|| {
        let whole = shared::zeros([SIZE], DType::UINT8).unwrap();
        (describe(&whole).unwrap().0, whole.data_ptr().addr())
    });
    let (segment, start) = &*MEMORY;
    let Some(tensor) = accepted(rebuild(segment, bytes)).filter(|tensor| !tensor.is_empty()) else {
        return;
    };
    let bits = tensor.dtype().nbytes(8, tensor.packing()).unwrap() as i128;
    let first = 8 * (tensor.data_ptr().addr() as i128 - *start as i128);
    let axes = tensor.shape().iter().zip(tensor.strides());
    let reaches = axes.map(|(&length, &stride)| (length as i128 - 1) * stride as i128 * bits);
    let (low, high) = reaches.fold((first, first + bits), |(low, high), reach| {
        (low + reach.min(0), high + reach.max(0))
    });
    assert!(low >= 0 && high <= 8 * SIZE as i128, "{tensor:?} reaches outside its segment");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_safetensors(bytes);
    check_shared_handle(bytes);
    // Two parts, so that a header can change without its length, and a spec can meet a value.
    let (head, tail) = match bytes.iter().rposition(|byte| *byte == b'|') {
        Some(at) => (&bytes[..at], &bytes[at + 1..]),
        None => (bytes, &[][..]),
    };
    check_safetensors(&[&head.len().to_le_bytes(), head, tail].concat());
    for numbering in [Numbering::V0_1_0, Numbering::Beta3] {
        check_rlmesh(head, tail, numbering);
    }
});
