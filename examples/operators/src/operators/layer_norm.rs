use dlferry::{Number, Row, RowMut};

/// (x - mean(x)) / sqrt(var(x) + eps) * w + b, along the last axis.
#[dlferry::op("(d), (d), (d) -> (d)", backward = auto)]
pub fn layer_norm<T: Number>(
    x: Row<T>,
    w: Row<T>,
    b: Row<T>,
    y: RowMut<T>,
    #[default(1e-5)] eps: f64,
) {
    let centred = x - x.mean();
    let scale = ((centred * centred).mean() + T::of(eps)).rsqrt();
    y.assign(centred * scale * w + b);
}
