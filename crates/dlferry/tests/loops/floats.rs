//! The conversions of single values and of slices, against casts.

use dlferry::prelude::*;
use dlferry::{F8E4M3Fn, Float, Widen, narrow_slice, widen_slice};

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// Widens every code, and narrows the values at, between and beside them.
fn check_conversions<T: Widen<Wide = f32> + Real>(codes: Tensor) -> dlferry::Result<()> {
    let narrow = codes.reinterpret(codes.shape(), T::DTYPE)?;
    let values = narrow.to_vec::<T>()?;
    let wide = narrow.cast(DType::FLOAT32)?.to_vec::<f32>()?;
    assert!(values.iter().zip(&wide).all(|(value, &wide)| same(value.widen(), wide)));
    assert!(values.iter().zip(&wide).all(|(value, &wide)| same(value.to_f64() as f32, wide)));
    let mut buffer = vec![1.0; 7];
    for part in [&values[..], &values[..3]] {
        let widened = widen_slice(part, &mut buffer)?;
        assert!(
            widened.len() == part.len() && widened.iter().zip(&wide).all(|(&a, &b)| same(a, b))
        );
    }

    let middles = wide.windows(2).map(|pair| pair[0] / 2.0 + pair[1] / 2.0);
    let near: Vec<f32> = middles.flat_map(|v| [v.next_down(), v, v.next_up()]).collect();
    let wanted = Tensor::from_slice([near.len()], &near)?.cast(T::DTYPE)?.to_vec::<T>()?;
    let mut got = vec![values[0]; near.len()];
    narrow_slice(&near, &mut got)?;
    for ((&value, got), wanted) in near.iter().zip(got).zip(wanted) {
        assert!(same(got.widen(), wanted.widen()), "{value}");
        assert!(same(T::narrow(value).widen(), wanted.widen()), "{value}");
    }
    Ok(())
}

#[test]
fn every_narrow_value_converts_as_a_cast_does() -> dlferry::Result<()> {
    let codes = Tensor::from_vec([1 << 16], (0..=u16::MAX).collect())?;
    check_conversions::<f16>(codes.clone())?;
    check_conversions::<bf16>(codes)?;
    check_conversions::<F8E4M3Fn>(Tensor::from_vec([256], (0..=u8::MAX).collect())?)
}

#[test]
fn a_wide_slice_is_not_copied() {
    let values = [1.0_f64, 2.0];
    let mut buffer = Vec::new();
    assert_eq!(widen_slice(&values, &mut buffer).unwrap().as_ptr(), values.as_ptr());
    let mut out = [0.0_f64; 2];
    narrow_slice(&values, &mut out).unwrap();
    assert_eq!(out, values);
}

fn check_arithmetic<T: Float>() {
    let of = T::from_f64;
    let mut value = of(1.5) * of(4.0) - T::ONE / of(2.0) + -T::ONE;
    value += T::ONE;
    value *= of(2.0);
    value -= of(2.0);
    value /= of(4.0);
    assert_eq!([value, T::ZERO, T::ONE].into_iter().sum::<T>(), of(3.25));
    let functions = [T::abs, T::sqrt, T::exp, T::ln, T::tanh, T::sin, T::cos, T::floor];
    let plain = [f64::abs, f64::sqrt, f64::exp, f64::ln, f64::tanh, f64::sin, f64::cos, f64::floor];
    for (function, plain) in functions.into_iter().zip(plain) {
        let got = function(value).to_f64();
        let wanted = plain(2.25);
        assert!((got - wanted).abs() <= T::EPSILON.to_f64() * wanted.abs(), "{got} for {wanted}");
    }
    let nan = T::INFINITY + T::NEG_INFINITY;
    assert!(nan.is_nan() && !T::INFINITY.is_nan() && T::ONE + T::EPSILON > T::ONE);
    assert_eq!([nan.max(value), value.min(nan), (-value).abs()], [value; 3]);
    assert_eq!(
        [value.max(T::ONE), value.min(T::ONE), value.powf(of(0.5))],
        [value, T::ONE, of(1.5)]
    );
}

#[test]
fn arithmetic_of_every_float() {
    check_arithmetic::<f16>();
    check_arithmetic::<bf16>();
    check_arithmetic::<f32>();
    check_arithmetic::<f64>();
}

#[test]
fn from_f64_rounds_once() {
    // Through the nearest `f32` this would be a tie, and would round down to 1.
    let above_a_tie = |epsilon: f64| 1.0 + epsilon / 2.0 + 1e-12;
    let half = <f16 as Float>::from_f64(above_a_tie(f16::EPSILON.to_f64()));
    let brain = <bf16 as Float>::from_f64(above_a_tie(bf16::EPSILON.to_f64()));
    assert_eq!((half, brain), (f16::ONE + f16::EPSILON, bf16::ONE + bf16::EPSILON));
}
