//! RMSNorm over slices, with a hand-written backward function, to compare the derived one with.

use dlferry::{Float, Result, Zip};

/// x / rms(x) * w, along the last axis.
#[dlferry::op("(d), (d) -> (d)", backward = rms_norm_backward)]
pub fn rms_norm_by_hand<T: Float>(
    x: &[T],
    w: &[T],
    y: &mut [T],
    #[default(1e-6)] eps: f64,
) -> Result<()> {
    let scale = inverse_rms(x, eps)?;
    for ((y, &x), &w) in y.iter_mut().zip(x).zip(w) {
        *y = x * scale * w;
    }
    Ok(())
}

#[dlferry::backward]
fn rms_norm_backward<T: Float>(
    x: &[T],
    w: &[T],
    eps: f64,
    grad_y: &[T],
    grad_x: &mut [T],
    grad_w: &mut [T],
) -> Result<()> {
    let scale = inverse_rms(x, eps)?;
    let along_x = Zip::new((grad_y, w, x))?.reduce(T::ZERO, |g, w, x| g * w * x, |a, b| a + b);
    let pull = along_x * scale * scale / T::from_f64(x.len() as f64);
    Zip::new((grad_x, grad_w, grad_y, w, x))?.for_each(|grad_x, grad_w, g, w, x| {
        (*grad_x, *grad_w) = ((g * w - x * pull) * scale, g * x * scale);
    });
    Ok(())
}

#[inline(always)]
fn inverse_rms<T: Float>(x: &[T], eps: f64) -> Result<T> {
    let squares = Zip::new(x)?.reduce(T::ZERO, |x| x * x, |a, b| a + b);
    Ok(T::from_f64(1.0 / (squares.to_f64() / x.len() as f64 + eps).sqrt()))
}
