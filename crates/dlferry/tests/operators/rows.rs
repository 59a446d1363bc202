//! Rows and scratch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dlferry::{DType, ErrorKind, Number, Result, Row, RowMut, Scratch, Tensor, op};

/// Around a group, a chunk, the first cut into pieces, and the first row that threads share.
const LENGTHS: &[usize] = match cfg!(miri) {
    true => &[0, 1, 7, 8, 9, 17, 33],
    false => &[0, 1, 7, 8, 9, 15, 16, 17, 24, 33, 2047, 2048, 2049, 3100, 70_001, 600_000],
};

#[op("(n) -> (), (), (), (), ()", not_differentiable)]
fn summary<T: Number>(
    x: Row<T>,
    sum: &mut T::Wide,
    most: &mut T,
    least: &mut T,
    negatives: &mut usize,
    first_most: &mut isize,
) {
    let greatest = x.max();
    (*sum, *most, *least) = (x.sum().widen(), greatest, x.min());
    *negatives = x.count(|x| x < T::ZERO);
    *first_most = x.position(|x| x == greatest).map_or(-1, |at| at as isize);
}

#[op("(n) -> (n), (n), (n)", not_differentiable)]
fn marked<T: Number>(x: Row<T>, doubled: RowMut<T>, places: RowMut<i32>, _unset: RowMut<T>) {
    doubled.assign(x + x);
    places.assign(x.enumerate().map(|(at, x)| at as i32 + x.to_i32()));
}

/// Whole numbers that every float holds exactly.
fn small_numbers(len: usize) -> Vec<f64> {
    (0..len).map(|at| ((at + 3) * (at + len) % 61) as f64 - 30.0).collect()
}

fn doubles(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.cast(DType::FLOAT64)?.to_vec()
}

#[test]
fn each_element_counts_once_at_every_length() -> Result<()> {
    for &len in LENGTHS {
        let values = small_numbers(len);
        let most = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let expected = [
            values.iter().sum(),
            most,
            values.iter().copied().fold(f64::INFINITY, f64::min),
            values.iter().filter(|&&x| x < 0.0).count() as f64,
            values.iter().position(|&x| x == most).map_or(-1.0, |at| at as f64),
        ];
        for dtype in [DType::FLOAT16, DType::BFLOAT16, DType::FLOAT32, DType::FLOAT64] {
            let x = Tensor::from_slice([len], &values)?.cast(dtype)?;
            for (got, expected) in <[Tensor; 5]>::from(summary::call(&x)?).iter().zip(expected) {
                assert_eq!(doubles(got)?, [expected], "{len} of {dtype}");
            }
            let (doubled, places, unset) = marked::call(&x)?;
            assert!(doubles(&doubled)?.into_iter().eq(values.iter().map(|x| x + x)));
            assert!(doubles(&places)?.into_iter().eq((0..len).map(|at| at as f64 + values[at])));
            assert_eq!(doubles(&unset)?, vec![0.0; len]);
        }
    }
    Ok(())
}

#[test]
fn a_nan_anywhere_is_the_extreme() -> Result<()> {
    for &len in &LENGTHS[1..] {
        for at in [0, len / 2, len - 1] {
            let mut values = vec![1.0_f32; len];
            values[at] = f32::NAN;
            let (_, most, least, ..) = summary::call(&Tensor::from_vec([len], values)?)?;
            assert!(doubles(&most)?[0].is_nan() && doubles(&least)?[0].is_nan(), "{at} of {len}");
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(miri, ignore)]
fn a_long_sum_is_accurate() -> Result<()> {
    let len = 1 << 22;
    let (sum, ..) = summary::call(&Tensor::full([len], 0.1_f32)?)?;
    let error = doubles(&sum)?[0] / (f64::from(0.1_f32) * len as f64) - 1.0;
    assert!(error.abs() < 1e-6, "{error}");

    let (sum, ..) = summary::call(&Tensor::full([len], f32::MAX)?)?;
    assert_eq!(doubles(&sum)?, [f64::INFINITY]);
    Ok(())
}

#[test]
fn a_panic_in_any_piece_of_a_row_is_the_error() -> Result<()> {
    #[op("(n) -> (n)", types = [f32])]
    fn fussy<T: Number>(x: Row<T>, y: RowMut<T>) {
        let checked = x.map(|x| if x < T::ZERO { panic!("a negative value") } else { x });
        y.assign(x / checked.sum());
    }
    let len = LENGTHS[LENGTHS.len() - 1];
    for at in [0, len / 2, len - 1] {
        let mut values = vec![1.0_f32; len];
        values[at] = -1.0;
        let error = fussy::call(&Tensor::from_vec([len], values)?).unwrap_err();
        assert_eq!(error.to_string(), "fussy(): the Rust function panicked: a negative value");
    }
    Ok(())
}

#[test]
fn a_panic_that_the_function_catches_leaves_nothing_unwritten() -> Result<()> {
    #[op("(n) -> (n)")]
    fn stubborn(x: Row<f32>, y: RowMut<f32>) {
        let checked = x.map(|x| if x < 0.0 { panic!("a negative value") } else { x });
        _ = catch_unwind(AssertUnwindSafe(|| checked.sum()));
        _ = catch_unwind(AssertUnwindSafe(|| y.assign(checked)));
    }
    let mut values = vec![1.0_f32; LENGTHS[LENGTHS.len() - 1]];
    values[20] = -1.0;
    // One thread sets the result to zeros. Threads that share the row fail.
    match stubborn::call(&Tensor::from_slice([values.len()], &values)?) {
        Ok(y) => assert_eq!(y.to_vec::<f32>()?, vec![0.0; values.len()]),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Panic),
    }
    Ok(())
}

#[test]
fn a_closure_sees_only_what_is_in_the_row() -> Result<()> {
    #[op("(n), (m) -> (n)")]
    fn picked(indices: Row<usize>, table: &[f32], y: RowMut<f32>) {
        y.assign(indices.map(|index| table[index - 1]));
    }
    let table = Tensor::from_slice([1], &[5.0_f32])?;
    for &len in LENGTHS {
        let y = picked::call(&Tensor::full([len], 1_i64)?, &table)?;
        assert_eq!(y.to_vec::<f32>()?, vec![5.0; len]);
    }
    Ok(())
}

#[test]
fn rows_of_two_lengths_and_an_index_past_the_end_are_errors() -> Result<()> {
    #[op("(n), (m) -> ()", types = [f32])]
    fn careless<T: Number>(a: Row<T>, b: Row<T>, index: usize, y: &mut T) {
        *y = (a * b).at(index);
    }
    let [two, three] = [2, 3].map(|len| Tensor::full([len], 3.0_f32).unwrap());
    assert_eq!(careless::call(&two, &two, 1)?.to_vec::<f32>()?, [9.0]);
    let message = |b, index| careless::call(&two, b, index).unwrap_err().to_string();
    assert!(message(&three, 0).ends_with("expected rows of one length, got 2 and 3"));
    assert!(message(&two, 2).ends_with("index 2 is out of bounds for length 2"));
    Ok(())
}

/// How many of `k` bins are taken.
#[op("(n) -> ()", scratch = "(k)")]
fn distinct(x: &[usize], k: usize, count: &mut usize, is_seen: Scratch<u8>) {
    assert_eq!(is_seen.len(), k);
    x.iter().for_each(|&bin| is_seen[bin] = 1);
    *count = is_seen.iter().map(|&it| usize::from(it)).sum();
}

#[test]
fn scratch_starts_as_zeros_in_each_call() -> Result<()> {
    let bins = Tensor::from_slice([2, 3], &[0_i64, 1, 2, 4, 4, 4])?;
    assert_eq!(distinct::call(&bins, 5)?.to_vec::<i64>()?, [3, 1]);
    Ok(())
}

#[test]
#[cfg_attr(miri, ignore)]
fn scratch_that_does_not_fit_is_an_error() -> Result<()> {
    let bins = Tensor::from_slice([1], &[0_i64])?;
    for k in [1 << 60, isize::MAX as usize] {
        assert_eq!(distinct::call(&bins, k).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    Ok(())
}
