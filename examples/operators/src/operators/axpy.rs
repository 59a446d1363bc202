use dlferry::Number;

/// a * x + y, for a number `a`.
#[dlferry::op("(), () -> ()", backward = auto)]
pub fn axpy<T: Number>(a: f64, x: T, y: T, z: &mut T) {
    *z = T::of(a) * x + y;
}
