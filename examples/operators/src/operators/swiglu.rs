use dlferry::Number;

/// silu(a) * b, where silu(a) is a * sigmoid(a).
#[dlferry::op("(), () -> ()", backward = auto)]
pub fn swiglu<T: Number>(a: T, b: T, y: &mut T) {
    *y = a * a.sigmoid() * b;
}
