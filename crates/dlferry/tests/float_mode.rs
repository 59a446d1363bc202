//! Casts and loops give the same values whatever floating-point mode a thread has or inherited.
//!
//! This is a program of its own, so that the pool's threads start while the mode is changed.

#![cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]

use std::arch::asm;
use std::hint::black_box;

use dlferry::{DType, Result, Scalar, Tensor, Zip};

/// Flushing subnormals, rounding down, rounding up, and trapping on every exception.
#[cfg(target_arch = "x86_64")]
const MODES: [u64; 4] = [0x9fc0, 0x3f80, 0x5f80, 0];
/// Flushing subnormals, rounding down, rounding up, and Arm's alternative half precision.
#[cfg(target_arch = "aarch64")]
const MODES: [u64; 4] = [1 << 24, 2 << 22, 1 << 22, 1 << 26];

/// Sets the control register, and returns what it held.
fn swap_mode(mode: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: the test does no float arithmetic of its own while the mode is changed.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) old, in(reg) mode);
    }
    old
}

fn in_mode<T>(mode: u64, work: impl FnOnce() -> T) -> T {
    let usual = swap_mode(mode);
    let result = black_box(work)();
    // The low bits of MXCSR record exceptions.
    assert_eq!(swap_mode(usual) & !0x3f, mode, "the thread's own mode was not restored");
    result
}

#[test]
fn casts_ignore_the_mode_of_every_thread() -> Result<()> {
    dlferry::set_num_threads(4);
    let subnormals = Tensor::full([1 << 20], 1e-40f32)?;
    let wanted = Tensor::full([1 << 20], f64::from(1e-40f32))?;
    assert_eq!(in_mode(MODES[0], || subnormals.cast(DType::FLOAT64))?, wanted);
    assert_eq!(subnormals.cast(DType::FLOAT64)?, wanted);

    let values = [1e-310, 1e-40, -3e-39, 1e-7, 0.0, 0.1, -0.3, 1.0 / 3.0, 7e4, 1e19, f64::INFINITY];
    let values = Tensor::from_fn([66], |[i]| values[i % values.len()])?;
    let reals = || DType::ALL.iter().filter(|dtype| !dtype.is_handle() && !dtype.is_complex());
    for source in reals().map(|&from| values.cast(from)) {
        let source = source?;
        for (&to, mode) in reals().flat_map(|to| MODES.map(|mode| (to, mode))) {
            let got = in_mode(mode, || source.cast(to))?;
            assert!(got == source.cast(to)?, "{source} to {to} in mode {mode:#x}");
        }
    }
    Ok(())
}

#[test]
fn loops_ignore_the_mode_of_every_thread() -> Result<()> {
    dlferry::set_num_threads(4);
    let x = Tensor::from_fn([1 << 17], |[i]| [1e-40_f32, 0.1][i % 2])?.read::<f32>()?;
    let third = |x: f32| x / 3.0;
    let results = || -> Result<_> {
        let one = || Zip::new(&x);
        let many = || Zip::new(&x).map(Zip::parallel);
        let mut first = x.to_vec()?;
        let mut second = x.to_vec()?;
        Zip::new(&mut first)?.for_each(|x| *x = third(*x));
        Zip::new(&mut second)?.parallel().for_each(|x| *x = third(*x));
        let add = |a, b| a + b;
        let sums = [one()?.reduce(0.0, third, add), many()?.reduce(0.0, third, add)];
        Ok((one()?.map(third)?, many()?.map(third)?, first, second, sums))
    };
    let got = MODES.map(|mode| in_mode(mode, results));
    let wanted = results()?;
    assert!(wanted.1 == x.map(third)?);
    for (got, mode) in got.into_iter().zip(MODES) {
        assert!(got? == wanted, "in mode {mode:#x}");
    }
    Ok(())
}

#[test]
fn single_values_keep_their_subnormals() -> Result<()> {
    let float = Tensor::zeros([], DType::FLOAT32)?;
    let flag = Tensor::zeros([], DType::BOOL)?;
    let read = in_mode(MODES[0], || {
        flag.set_scalar(&[], black_box(1e-310))?;
        float.set_scalar(&[], black_box(1e-40f32))?;
        float.scalar(&[])
    })?;
    assert_eq!((read, flag.scalar(&[])?), (Scalar::Float(1e-40f32.into()), Scalar::Bool(true)));
    Ok(())
}
