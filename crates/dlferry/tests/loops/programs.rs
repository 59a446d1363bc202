//! Small programs of the kind that the loops are for, against plain arithmetic in `f64`.

use dlferry::prelude::*;
use dlferry::{Float, Result, Zip, narrow_slice, vectorize, widen_slice};

use crate::counting;

fn rms_norm<T: Float>(x: View<'_, T>, w: View<'_, T>, eps: f64) -> Result<Tensor> {
    let width = x.shape().last().copied().unwrap_or(1);
    w.expect_shape("w", [width])?;
    let result = Tensor::zeros(x.shape(), T::DTYPE)?;
    for (x, y) in x.rows().zip(result.write::<T>()?.rows_mut()) {
        let squares = Zip::new(x)?.widened().reduce(T::Wide::ZERO, |v| v * v, |a, b| a + b);
        let scale = T::Wide::from_f64(1.0 / (squares.to_f64() / width as f64 + eps).sqrt());
        Zip::new((y, x, w))?.widened().for_each(|y, x, w| *y = x * scale * w);
    }
    Ok(result)
}

fn softmax<T: Float>(x: View<'_, T>) -> Result<Tensor> {
    let result = Tensor::zeros(x.shape(), T::DTYPE)?;
    let mut buffer = Vec::new();
    let mut powers = Vec::new();
    for (x, y) in x.rows().zip(result.write::<T>()?.rows_mut()) {
        let x = x.contiguous_slice()?;
        let x = widen_slice(&x, &mut buffer)?;
        let most = Zip::new(x)?.reduce(T::Wide::NEG_INFINITY, |v| v, Float::max);
        powers.clear();
        powers.extend(x.iter().map(|&v| (v - most).exp()));
        let sum = Zip::new(&powers)?.reduce(T::Wide::ZERO, |v| v, |a, b| a + b);
        vectorize!(|| powers.iter_mut().for_each(|v| *v /= sum));
        narrow_slice(&powers, y.into_slice().unwrap())?;
    }
    Ok(result)
}

fn axpy<T: Float>(a: f64, x: View<'_, T>, y: View<'_, T>) -> Result<Tensor> {
    let a = T::Wide::from_f64(a);
    Zip::new((x, y))?.parallel().widened().map_narrowed::<T>(|x, y| a * x + y)
}

/// Values that every float holds exactly, in a layout whose rows are not contiguous.
fn input(dtype: DType) -> (Tensor, Vec<f64>) {
    let x = Tensor::from_fn([70, 3, 2], |[i, j, k]| ((i * 7 + j * 3 + k) % 23) as f64 / 4.0 - 2.0);
    let x = x.unwrap().cast(dtype).unwrap().permute([2, 1, 0]).unwrap();
    (x.clone(), values(&x))
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::FLOAT64).unwrap().to_vec().unwrap()
}

/// Each float, and the relative error of a result that was rounded to it.
const FLOATS: [(DType, f64); 4] = [
    (DType::FLOAT16, 1e-3),
    (DType::BFLOAT16, 4e-3),
    (DType::FLOAT32, 1e-6),
    (DType::FLOAT64, 1e-14),
];

#[track_caller]
fn assert_close(got: &Tensor, wanted: impl Iterator<Item = f64>, (dtype, error): (DType, f64)) {
    let wanted: Vec<f64> = wanted.collect();
    assert_eq!((got.dtype(), got.len()), (dtype, wanted.len()));
    for (got, wanted) in values(got).into_iter().zip(wanted) {
        assert!((got - wanted).abs() <= error * wanted.abs(), "{dtype}: {got} for {wanted}");
    }
}

#[test]
fn rms_norm_of_every_float() -> Result<()> {
    for float in FLOATS {
        let (x, plain) = input(float.0);
        let w = x.select(0, 1)?.select(0, 2)?;
        let weights = values(&w);
        let got = dispatch!([x, w], T in Float => rms_norm(x.view(), w.view(), 1e-6)?)?;
        let wanted = plain.chunks(70).flat_map(|row| {
            let rms = (row.iter().map(|v| v * v).sum::<f64>() / 70.0 + 1e-6).sqrt();
            row.iter().zip(&weights).map(move |(x, w)| x / rms * w)
        });
        assert_close(&got, wanted, float);
    }
    Ok(())
}

#[test]
fn softmax_of_every_float() -> Result<()> {
    for float in FLOATS {
        let (x, plain) = input(float.0);
        let got = dispatch!([x], T in Float => softmax(x.view())?)?;
        let wanted = plain.chunks(70).flat_map(|row| {
            let sum: f64 = row.iter().map(|v| v.exp()).sum();
            row.iter().map(move |v| v.exp() / sum)
        });
        assert_close(&got, wanted, float);
    }
    Ok(())
}

#[test]
fn axpy_of_every_float_broadcasts() -> Result<()> {
    for float in FLOATS {
        let (y, plain) = input(float.0);
        let x = counting([3, 1]).cast(float.0)?;
        let strides = y.strides().to_vec();
        let got = dispatch!([x, y], T in Float => axpy(0.5, x.view(), y.view())?)?;
        let wanted = plain.iter().enumerate().map(|(at, y)| 0.5 * (at / 70 % 3) as f64 + y);
        assert_close(&got, wanted, float);
        assert_eq!(got.strides(), strides, "laid out as the operand that is not broadcast");
    }
    Ok(())
}

#[test]
fn a_result_stays_channels_last() -> Result<()> {
    let batch = counting([2, 4, 5, 3]).permute([0, 3, 1, 2])?;
    let bias = View::from_slice([3, 1, 1], &[100.0_f32, 200.0, 300.0])?;
    let got = Zip::new((&batch.read::<f32>()?, bias))?.map(|x, bias| x + bias)?;
    assert_eq!(got.strides(), batch.strides());
    assert_eq!(got.read::<f32>()?[[1, 2, 3, 4]], 419.0);

    let outer = Zip::new((bias, &[1.0_f32, 2.0]))?.map(|a, b| a * b)?;
    assert!(outer.is_contiguous() && outer.shape() == [3, 1, 2]);
    Ok(())
}

#[test]
fn six_operands_and_a_closure_with_state() -> Result<()> {
    let mut sums = vec![0_u8; 3];
    let mut calls = 0;
    let digits = [1_u8, 2, 3];
    Zip::new((&mut sums, &digits, &digits[..], &[10_u8], &digits, &digits))?.for_each(
        |sum, a, b, c, d, e| {
            *sum = a + b + c + d + e;
            calls += 1;
        },
    );
    assert_eq!((sums, calls), (vec![14, 18, 22], 3));
    Ok(())
}
