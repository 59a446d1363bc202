use dlferry::{Number, Row, RowMut};

/// x / rms(x) * w, along the last axis.
#[dlferry::op("(d), (d) -> (d)", backward = auto)]
pub fn rms_norm<T: Number>(x: Row<T>, w: Row<T>, y: RowMut<T>, #[default(1e-6)] eps: f64) {
    let scale = ((x * x).mean() + T::of(eps)).rsqrt();
    y.assign(x * scale * w);
}
