//! One operator as several builds of an extension might define it. `PROBE_BUILD` chooses which.

use dlferry::python::add_operator;
use pyo3::prelude::*;

macro_rules! build {
    ($module:ident, $signature:literal, $element:ty, $value:expr) => {
        mod $module {
            use dlferry::Float;

            #[dlferry::op($signature, not_differentiable)]
            pub fn rebuilt<T: Float>(_x: &[T], y: &mut [$element]) {
                y.fill(<$element>::from_f64($value));
            }
        }
    };
}

build!(first, "(n) -> (n)", T::Wide, 1.0);
build!(longer, "(n) -> (n + 1)", T::Wide, 1.0);
build!(narrower, "(n) -> (n)", f32, 1.0);
build!(doubled, "(n) -> (n)", T::Wide, 2.0);

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    match std::env::var("PROBE_BUILD").as_deref() {
        Ok("longer") => add_operator::<longer::rebuilt>(module),
        Ok("narrower") => add_operator::<narrower::rebuilt>(module),
        Ok("doubled") => add_operator::<doubled::rebuilt>(module),
        _ => add_operator::<first::rebuilt>(module),
    }
}
