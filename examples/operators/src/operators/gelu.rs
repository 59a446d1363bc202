use dlferry::Number;

/// x times the standard normal distribution function of x. This is the exact GELU.
#[dlferry::op("() -> ()", backward = auto)]
pub fn gelu<T: Number>(x: T, y: &mut T) {
    *y = T::of(0.5) * x * (T::ONE + (x * T::FRAC_1_SQRT_2).erf());
}
