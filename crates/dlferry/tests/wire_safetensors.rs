//! safetensors in memory, on streams and in files.

#![cfg(feature = "safetensors")]

mod support;

use std::io::{self, Write};

use dlferry::safetensors::{self, SaveOptions, from_bytes, to_bytes};
use dlferry::{DType, ErrorKind, Packing, Tensor};
use proptest::prelude::*;
use support::refused;

fn noise(shape: &[usize], dtype: DType) -> Tensor {
    let nbytes = dtype.nbytes(shape.iter().product(), Packing::Packed).unwrap();
    let bytes = Tensor::from_fn([nbytes], |[i]| ((i * 2_654_435_761) >> 13) as u8).unwrap();
    bytes.reinterpret(shape, dtype).unwrap()
}

fn message(header: &str, data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes(), data].concat()
}

/// Records what it is given, and the largest single write.
#[derive(Default)]
struct Sink {
    bytes: Vec<u8>,
    largest: usize,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.largest = self.largest.max(bytes.len());
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn each_dtype_makes_the_round_trip_or_is_refused_by_name() {
    let mut stored = 0;
    for &dtype in DType::ALL {
        let tensor = noise(&[4, 6], dtype).permute([1, 0]).unwrap();
        let mut sink = Sink::default();
        match safetensors::write(&mut sink, [("x", &tensor)], &[]) {
            Ok(()) => {
                assert_eq!(from_bytes(sink.bytes).unwrap().get("x").unwrap(), &tensor);
                stored += 1;
            }
            Err(error) => {
                assert!(error.to_string().contains(&format!("no dtype {dtype};")), "{error}");
                assert_eq!((error.kind(), sink.bytes.len()), (ErrorKind::DType, 0));
            }
        }
    }
    assert_eq!(stored, 22);
}

#[test]
fn tensors_share_the_message_in_their_order_and_aligned() {
    let tensors = [
        ("z", noise(&[3], DType::UINT8)),
        ("quote\"é", noise(&[], DType::FLOAT64)),
        ("empty", noise(&[0, 2], DType::INT32)),
        ("a", noise(&[16], DType::FLOAT32)),
    ];
    let bytes = to_bytes(tensors.clone(), &[("k", "v\n")]).unwrap();
    let range = bytes.as_ptr_range();
    let contents = from_bytes(bytes).unwrap();
    assert_eq!(contents.tensors, tensors.map(|(name, tensor)| (name.to_owned(), tensor)));
    assert_eq!(contents.metadata["k"], "v\n");
    for (_, tensor) in contents.tensors.iter().filter(|(_, tensor)| !tensor.is_empty()) {
        assert!(range.contains(&tensor.data_ptr().cast_const()) && tensor.is_read_only());
    }
    assert_eq!((contents.get("a").unwrap().data_ptr().addr() - range.start.addr()) % 64, 0);
    assert_eq!(contents.get("b").unwrap_err().kind(), ErrorKind::Argument);
}

#[test]
fn misaligned_data_is_shared_as_it_lies_or_read_aligned() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = r#"{"first":{"dtype":"U8","shape":[1],"data_offsets":[0,1],"new":[{}]},
                     "x":{"dtype":"F64","shape":[1],"data_offsets":[1,9]}}"#;
    for padding in 0..8 {
        let data = [&[0][..], &2.5f64.to_le_bytes()].concat();
        let bytes = message(&format!("{header}{:padding$}", ""), &data);
        std::fs::write(&file, &bytes).unwrap();
        for contents in [safetensors::read(&bytes[..]), safetensors::load(&file)] {
            assert_eq!(contents.unwrap().get("x").unwrap().read::<f64>().unwrap()[[0]], 2.5);
        }
        let address = bytes.as_ptr_range().end.addr() - 8;
        let (_, x) = from_bytes(bytes).unwrap().tensors.remove(1);
        assert_eq!((x.data_ptr().addr(), x.to_vec::<f64>().unwrap()), (address, vec![2.5]));
    }
}

#[test]
fn fp4_pairs_and_padding_are_stored_packed() {
    let values = noise(&[3, 4], DType::FLOAT4_E2M1FN);
    let pairs = values.reinterpret([3, 2], "float4_e2m1fn_x2".parse().unwrap()).unwrap();
    let expected = to_bytes([("x", &values)], &[]).unwrap();
    assert_eq!(to_bytes([("x", pairs)], &[]).unwrap(), expected);
    assert_eq!(
        to_bytes([("x", values.repacked(Packing::Padded).unwrap())], &[]).unwrap(),
        expected
    );
    refused(
        to_bytes([("x", noise(&[3], DType::FLOAT4_E2M1FN))], &[]),
        ErrorKind::Shape,
        "ends within",
    );
}

#[test]
fn large_strided_tensors_are_streamed_in_pieces() {
    let odd_rows = noise(&[1, 3], DType::FLOAT4_E2M1FN).broadcast([3_000_002, 3]).unwrap();
    for tensor in [
        noise(&[1100, 1000], DType::FLOAT32).permute([1, 0]).unwrap(),
        noise(&[1000], DType::INT64).broadcast([2, 1, 600, 1000]).unwrap().flip(3).unwrap(),
        odd_rows,
    ] {
        let mut sink = Sink::default();
        safetensors::write(&mut sink, [("x", &tensor)], &[]).unwrap();
        assert!(sink.largest < tensor.nbytes() && sink.largest <= 4 << 20, "{}", sink.largest);
        assert!(sink.bytes.ends_with(&tensor.to_bytes().unwrap()));
    }
}

#[test]
fn unwritable_input_is_refused() {
    let x = noise(&[2], DType::UINT8);
    let kind = |tensors: &[(&str, Tensor)]| to_bytes(tensors.to_vec(), &[]).unwrap_err().kind();
    assert_eq!(kind(&[("a", x.clone()), ("a", x.clone())]), ErrorKind::Argument);
    assert_eq!(kind(&[("__metadata__", x.clone())]), ErrorKind::Argument);
    let huge = x.broadcast([1 << 61, 2]).unwrap();
    assert_eq!(kind(&[("a", huge.clone())]), ErrorKind::OutOfMemory);
    assert_eq!(kind(&["a", "b", "c", "d", "e"].map(|name| (name, huge.clone()))), ErrorKind::Shape);
    let _writing = x.write::<u8>().unwrap();
    assert_eq!(kind(&[("a", x.clone())]), ErrorKind::Borrowed);
}

#[test]
fn bad_input_is_named() {
    let entry = |dtype: &str, shape: &str, offsets: &str| {
        format!(r#"{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
    };
    let one = |dtype, shape: &str, offsets| {
        message(&format!(r#"{{"x":{}}}"#, entry(dtype, shape, offsets)), &[0; 4])
    };
    let two = |name, offsets| {
        let first = entry("U8", "2", "0,2");
        let second = entry("U8", "2", offsets);
        message(&format!(r#"{{"x":{first},"{name}":{second}}}"#), &[0; 4])
    };
    let cases = [
        (vec![], "truncated"),
        (u64::MAX.to_le_bytes().to_vec(), "the limit is 100000000"),
        (99_000_000u64.to_le_bytes().to_vec(), "expected 99000000 bytes for the header, got 0"),
        (message("[]", &[]), "expected an object of tensors"),
        (message(r#"{"x":{}}"#, &[]), "missing field"),
        (message(r#"{"__metadata__":{"a":1}}"#, &[]), "expected a string"),
        (one("F33", "1", "0,4"), r#"tensor "x": unknown safetensors dtype "F33""#),
        (one("F32", "-1", "0,4"), "negative"),
        (one("F32", "1e30", "0,4"), "overflows"),
        (one("F32", "4294967296,4294967296", "0,4"), "overflows"),
        (one("F32", &["1"; 65].join(","), "0,4"), "at most 64 axes"),
        (one("F32", "2", "0,4"), "takes 8 bytes"),
        (one("F32", "1", "4,0"), "backwards"),
        (one("F4", "7", "0,4"), "within a byte"),
        (one("U8", "1000000000000", "0,1000000000000"), "truncated"),
        (two("x", "2,4"), "two tensors are named"),
        (two("y", "1,3"), "overlap"),
        (two("y", "3,5"), "gap"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer"),
    ];
    for (bytes, cause) in cases {
        for result in [safetensors::read(&bytes[..]), from_bytes(bytes.clone())] {
            refused(result, ErrorKind::Data, cause);
        }
    }
    refused(from_bytes(one("U8", "3", "0,3")), ErrorKind::Data, "3 bytes of data, got 4");
}

#[test]
fn long_text_anywhere_gives_a_short_message() {
    let long = format!("\"{}\"", "\u{7f}".repeat(100_000));
    let empty = r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;
    let headers = [
        "@".to_owned(),
        "{@:@}".to_owned(),
        r#"{"__metadata__":@}"#.to_owned(),
        r#"{"x":{"shape":@}}"#.to_owned(),
        r#"{"x":{"shape":[@]}}"#.to_owned(),
        format!("{{@:{empty},@:{empty}}}"),
        format!("{{@:{}}}", empty.replace(r#""U8""#, "@")),
    ];
    let decode =
        |header: String| from_bytes(message(&header.replace('@', &long), &[])).unwrap_err();
    let x = noise(&[1], DType::UINT8);
    let complex = noise(&[1], DType::COMPLEX128);
    let others = [
        to_bytes([(&long, &x), (&long, &x)], &[]).unwrap_err(),
        to_bytes([(&long, complex)], &[]).unwrap_err(),
        from_bytes(message("{}", &[])).unwrap().get(&long).unwrap_err(),
    ];
    for error in headers.map(decode).into_iter().chain(others) {
        let text = error.to_string();
        assert!(text.len() < 2000 && text.contains(" bytes)"), "{text}");
    }
}

#[test]
fn an_empty_tensor_is_written_only_if_it_can_be_read() {
    let mut written = 0;
    let mut refused = 0;
    for dtype in ["float4_e2m1fn", "float4_e2m1fn_x2", "float6_e2m3fn", "uint8", "float32"] {
        let packed = Tensor::zeros([0, 1], dtype.parse().unwrap()).unwrap();
        for row in [packed.repacked(Packing::Padded).unwrap(), packed] {
            for x in (58..63).filter_map(|power| row.broadcast([0, 1 << power]).ok()) {
                match to_bytes([("x", &x)], &[]) {
                    Ok(bytes) => written += from_bytes(bytes).unwrap().tensors.len(),
                    Err(error) => {
                        assert!(error.to_string().contains("could not be loaded again"), "{error}");
                        refused += 1;
                    }
                }
            }
        }
    }
    assert!(written > 0 && refused > 0);
}

#[test]
fn messages_follow_one_another_on_a_stream() {
    let first = noise(&[5], DType::INT16);
    let second = noise(&[2, 2], DType::FLOAT64);
    let mut stream = Vec::new();
    safetensors::write(&mut stream, [("x", &first)], &[]).unwrap();
    safetensors::write(&mut stream, [("x", &second)], &[]).unwrap();
    let mut rest = &stream[..];
    assert_eq!(safetensors::read(&mut rest).unwrap().tensors[0].1, first);
    assert_eq!(safetensors::read(&mut rest).unwrap().tensors[0].1, second);
}

#[test]
fn a_mapped_file_outlives_its_replacement() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.safetensors");
    let old = noise(&[2000], DType::FLOAT32);
    let new = noise(&[3], DType::UINT8);
    safetensors::save(&path, [("x", &old)], &[]).unwrap();
    // SAFETY: the file is only ever replaced.
    let mapped = unsafe { safetensors::map(&path) }.unwrap();
    assert_eq!(mapped, safetensors::load(&path).unwrap());

    safetensors::save(&path, [("x", &new)], &[]).unwrap();
    assert_eq!(mapped.get("x").unwrap(), &old);
    assert_eq!(safetensors::load(&path).unwrap().get("x").unwrap(), &new);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);

    std::fs::write(&path, to_bytes([("x", &old)], &[]).unwrap().split_at(200).0).unwrap();
    let error = safetensors::load(&path).unwrap_err().to_string();
    assert!(error.contains("x.safetensors: truncated"), "{error}");
    assert_eq!(safetensors::load(folder.path().join("none")).unwrap_err().kind(), ErrorKind::Io);
}

proptest! {
    #[test]
    fn damage_gives_an_error_or_tensors_within_the_input(
        edits in prop::collection::vec((0usize..160, prop::sample::select(b"0189-,[]{}\"\xff".as_slice())), 1..4),
    ) {
        let tensors = [("a", noise(&[2, 3], DType::FLOAT32)), ("b", noise(&[8], DType::UINT8))];
        let mut bytes = to_bytes(tensors, &[]).unwrap();
        for (index, byte) in edits {
            bytes[index] = byte;
        }
        match from_bytes(bytes) {
            Ok(contents) => {
                let sizes = contents.tensors.iter().map(|(_, x)| x.to_bytes().unwrap().len());
                prop_assert_eq!(sizes.sum::<usize>(), 32);
            }
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Data),
        }
    }
}

#[test]
fn a_cast_in_pieces_equals_one_of_the_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cast");
    let bytes = noise(&[2, 1499, 1501], DType::UINT8);
    let pairs = noise(&[1101, 1001], "float4_e2m1fn_x2".parse().unwrap());
    for (source, dtype) in [
        (bytes.flip(1).unwrap(), DType::BFLOAT16),
        (noise(&[2, 2999, 1499], DType::UINT8), DType::FLOAT4_E2M1FN),
        (pairs.clone(), DType::FLOAT16),
        (pairs, DType::FLOAT4_E2M1FN),
    ] {
        let options = SaveOptions::new().cast(move |_| dtype).saturate(true);
        options.save(&path, [("x", &source)], &[]).unwrap();
        let whole = to_bytes([("x", source.cast_saturating(dtype).unwrap())], &[]).unwrap();
        assert!(std::fs::read(&path).unwrap() == whole, "{source} as {dtype}");
    }
}

#[test]
fn shards_and_ties_load_as_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let weight = noise(&[4, 4], DType::FLOAT32);
    let bias = noise(&[4], DType::INT16);
    let tensors = [("in", &weight), ("bias", &bias), ("out", &weight)];
    let options = SaveOptions::new().ties_once(true).max_shard_size(64);
    options.save(&folder, tensors, &[("epoch", "7")]).unwrap();

    let contents = safetensors::load(&folder).unwrap();
    assert!(tensors.iter().all(|(name, tensor)| contents.get(name).unwrap() == *tensor));
    assert_eq!(contents.get("in").unwrap().data_ptr(), contents.get("out").unwrap().data_ptr());
    assert_eq!((contents.tensors.len(), contents.metadata.len()), (3, 1));

    refused(
        options.save(&folder, [("x", &weight), ("x", &bias)], &[]),
        ErrorKind::Argument,
        "two tensors are named",
    );
    std::fs::remove_file(folder.path().join("model-00002-of-00002.safetensors")).unwrap();
    assert_eq!(safetensors::load(&folder).unwrap_err().kind(), ErrorKind::Data);
}

#[test]
fn a_cast_is_checked_and_spares_tensors_with_no_axes() {
    let folder = tempfile::tempdir().unwrap();
    let step = Tensor::full([], 301_f32).unwrap();
    let ids = Tensor::full([2], 50_256_i64).unwrap();
    let options = SaveOptions::new().cast(|_| DType::BFLOAT16);
    options.save(&folder, [("step", &step)], &[]).unwrap();

    let error = options.save(&folder, [("ids", &ids)], &[]).unwrap_err();
    assert!(error.to_string().starts_with(r#"tensor "ids": 50256 does not fit"#), "{error}");
    assert_eq!(safetensors::load(&folder).unwrap().get("step").unwrap(), &step);

    let each = SaveOptions::new().cast_each(|_, _| DType::BFLOAT16);
    each.save(&folder, [("step", &step)], &[]).unwrap();
    assert_eq!(safetensors::load(&folder).unwrap().tensors[0].1.dtype(), DType::BFLOAT16);
}

#[test]
fn every_reader_ties_what_every_writer_stored_under_each_name() {
    let folder = tempfile::tempdir().unwrap();
    let weight = noise(&[4, 4], DType::FLOAT32);
    let tensors = [("in", &weight), ("twin", &weight.copy().unwrap()), ("out", &weight)];
    let bytes = to_bytes(tensors, &[]).unwrap();
    safetensors::save(&folder, tensors, &[]).unwrap();
    for contents in [safetensors::read(&bytes[..]), from_bytes(bytes), safetensors::load(&folder)] {
        let contents = contents.unwrap();
        let address = |name| contents.get(name).unwrap().data_ptr();
        assert!(address("in") == address("out") && address("in") != address("twin"));
        assert!(contents.metadata.is_empty());
    }
}

#[cfg(unix)]
#[test]
fn a_plain_save_replaces_links_and_shards() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let old = noise(&[4], DType::UINT8);
    let new = noise(&[2], DType::INT16);
    SaveOptions::new().max_shard_size(1).save(&path, [("a", &old), ("b", &new)], &[]).unwrap();
    safetensors::save(&path, [("x", &old)], &[]).unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);

    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&path, &link).unwrap();
    safetensors::save(&link, [("x", &new)], &[]).unwrap();
    assert_eq!(safetensors::load(&path).unwrap().get("x").unwrap(), &old);
    assert_eq!(safetensors::load(&link).unwrap().get("x").unwrap(), &new);
}
