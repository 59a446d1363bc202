use dlferry::{Number, Row, RowMut};

/// exp(x) / sum(exp(x)), along the last axis. An element of minus infinity gives 0.
#[dlferry::op("(n) -> (n)", backward = auto)]
pub fn softmax<T: Number>(x: Row<T>, y: RowMut<T>) {
    // The shift keeps `exp` from overflowing. It cancels, so it needs no derivative.
    let most = x.max().constant();
    let powers = x.map(|x| (x - most).exp());
    y.assign(powers * powers.sum().recip());
}
