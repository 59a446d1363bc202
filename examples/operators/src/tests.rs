//! Compares each hand-written backward function with the gradient that dlferry derives.

use dlferry::{Result, Tensor};

use crate::operators::kepler::kepler;
use crate::operators::lookup::lookup;
use crate::operators::soft_dtw::soft_dtw;

/// Values from -1 to 1 with no pattern, which differ from one length to another.
fn waves(shape: &[usize]) -> Result<Tensor> {
    let len: usize = shape.iter().product();
    Tensor::from_vec(shape, (len..2 * len).map(|at| ((at * at) as f64).sin()).collect())
}

#[test]
fn the_implicit_rule_agrees_with_newtons_steps() -> Result<()> {
    let m =
        Tensor::from_slice([7, 1], &[0.0, 1e-3, 0.5, -2.0, core::f64::consts::PI, 7.0, -100.0])?;
    let e = Tensor::from_slice([4], &[0.0, 0.3, 0.9, 0.999])?;
    kepler::check_backward(&m, &e)
}

#[test]
fn the_sweep_of_soft_dtw_agrees_with_the_tape() -> Result<()> {
    for (n, m) in [(1, 1), (1, 5), (7, 3), (20, 33)] {
        for gamma in [0.1, 1.0] {
            soft_dtw::check_backward(&waves(&[2, n])?, &waves(&[m])?, gamma)?;
        }
    }
    Ok(())
}

#[test]
fn the_scatter_of_lookup_agrees_with_the_tape() -> Result<()> {
    let x = Tensor::from_slice([8], &[-1.0, 0.0, 0.25, 0.5, 2.0, 3.75, 4.0, 9.0])?;
    for len in [1, 2, 5] {
        lookup::check_backward(&waves(&[len])?, &x)?;
    }
    Ok(())
}
