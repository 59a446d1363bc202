//! Copies, casts and `Zip` between any two layouts, against a loop over single elements.
//!
//! Each buffer ends with its last element, so the sanitizer sees any access beyond it. Under
//! `cfg(fuzzing)` the planner's thresholds are small enough for these tensors to take every route.

#![no_main]

use dlferry::{DType, ErrorKind, Packing, Scalar, Tensor, Zip, dispatch};
use dlferry_fuzz::{Layout, clear_bits, for_each_index, noise, same_bits, shape};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

/// Whether two values have equal bits, or are both NaN.
fn same(a: Scalar, b: Scalar) -> bool {
    let float = |a: f64, b: f64| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => float(a, b),
        (Scalar::Complex(a), Scalar::Complex(b)) => float(a.re, b.re) && float(a.im, b.im),
        _ => a == b,
    }
}

/// Fails, with nothing written, unless both are aligned and have one of a few dtypes.
fn copy_by_loop(target: &Tensor, source: &Tensor) -> dlferry::Result<()> {
    dispatch!([mut target, source], T in [u8, u16, u32, [u8; 3]] => {
        Zip::new((&mut target, &source)).unwrap().parallel().for_each(|to, from| *to = from);
    })
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (from, to) = match input.int_in_range(0..=3)? {
        0 => (*input.choose(DType::ALL)?, *input.choose(DType::ALL)?),
        kind => {
            let (bits, lanes) = match kind {
                1 => (input.int_in_range(1..=40)?, input.int_in_range(1..=5)?),
                _ => (8 << input.int_in_range(0..=4)?, 1),
            };
            let dtype = DType::new(1, bits, lanes).unwrap();
            (dtype, dtype)
        }
    };
    dlferry::set_num_threads(input.int_in_range(1..=3)?);
    // Only threads need the larger size, and the naive loop is slow.
    let most = if input.int_in_range(0..=15)? == 15 { 20_000 } else { 2_000 };
    let shape = shape(input, if from == to { most } else { most / 5 })?;
    let src = Layout::new(input, &shape, from, true)?;
    let dst = Layout::new(input, &shape, to, false)?;
    let src_bytes = noise(src.nbytes, input.arbitrary()?);
    let mut before = noise(dst.nbytes, 2);
    let [src_memory, dst_memory] =
        [&src_bytes, &before].map(|bytes| Tensor::from_vec([bytes.len()], bytes.clone()).unwrap());
    let source = src.tensor(&src_memory);
    let target = dst.tensor(&dst_memory);

    let looped = input.arbitrary()? && copy_by_loop(&target, &source).is_ok();
    if !looped && let Err(error) = target.copy_from(&source) {
        assert!(from != to && error.kind() == ErrorKind::DType, "{error}");
        return Ok(());
    }
    let mut after = dst_memory.to_vec::<u8>().unwrap();
    let expected = Tensor::zeros([], to).unwrap();
    let width = to.nbytes(8, Packing::Packed).unwrap();
    for_each_index(&shape, |index| {
        let bit = dst.bit(index);
        let is_right = if from == to {
            same_bits((&after, bit), (&src_bytes, src.bit(index)), width)
        } else {
            expected.set_scalar(&[], source.scalar(index).unwrap()).unwrap();
            same(target.scalar(index).unwrap(), expected.scalar(&[]).unwrap())
        };
        assert!(is_right, "a wrong value at {index:?}, from {src:?} to {dst:?}");
        clear_bits(&mut after, bit, dst.item_bits());
        clear_bits(&mut before, bit, dst.item_bits());
    });
    assert!(after == before, "a neighbour changed, from {src:?} to {dst:?}");
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
