//! One function for each kind of argument and result, and operators of each form.

#![forbid(unsafe_code)]

use dlferry::{Bool, Float};
use pyo3::prelude::*;

/// `x * gain + bias`, with "quotes", a \ and a café.
///
///   This line is indented.
#[dlferry::op("(), () -> ()")]
fn affine<T: Float>(gain: f64, x: T, bias: Option<T>, #[default(false)] negate: bool, y: &mut T) {
    let value = x * T::from_f64(gain) + bias.unwrap_or(T::ZERO);
    *y = if negate { -value } else { value };
}

#[dlferry::op("(n), (n) -> (k), (k)")]
fn first_kept<T: Float>(keep: &[Bool], x: &[T], k: usize, values: &mut [T], at: &mut [usize]) {
    for (slot, index) in (0..k).zip((0..x.len()).filter(|&index| keep[index].get())) {
        (values[slot], at[slot]) = (x[index], index);
    }
}

/// Operators of one name, written in one place, whose declarations must stay apart.
macro_rules! inverses {
    ($($module:ident $element:ty),*) => {$(
        mod $module {
            #[dlferry::op("() -> ()")]
            pub fn invert(x: &$element, y: &mut $element) {
                *y = !x;
            }
        }
    )*};
}
inverses!(narrow u8, wide u32);

#[pymodule(gil_used = false)]
mod dlferry_typed {
    use std::collections::HashMap;

    use dlferry::cuda::{CudaMut, CudaRef};
    use dlferry::prelude::*;
    use dlferry::python::{Items, NoGrad};
    #[pymodule_export]
    use dlferry::{
        Tensor,
        python::{ArrayT, SupportsDLPack},
    };
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{affine, first_kept, narrow::invert};

    #[pyfunction]
    fn total(x: TensorRef<'_, f32>) -> f32 {
        x.iter().sum()
    }

    #[pyfunction]
    fn clear_(mut x: TensorMut<'_, bf16>) -> TensorMut<'_, bf16> {
        x.fill(bf16::ZERO);
        x
    }

    #[pyfunction]
    #[pyo3(signature = (x: "ArrayT") -> "ArrayT")]
    fn copied(x: AnyTensor<'_>) -> PyResult<Bound<'_, PyAny>> {
        x.copy()?.into_like(&x)
    }

    #[pyfunction]
    fn cast(x: Tensor, dtype: DType) -> PyResult<(Tensor, DType, Device)> {
        Ok((x.cast(dtype)?, dtype, x.device()))
    }

    #[pyfunction]
    fn lengths(xs: NoGrad<Items<Vec<TensorLike1<'_, f64>>>>) -> Vec<usize> {
        xs.iter().map(|x| x.len()).collect()
    }

    #[pyfunction]
    fn count_on(device: Device, xs: Items<HashMap<String, AnyTensor<'_>>>) -> usize {
        xs.values().filter(|x| x.device() == device).count()
    }

    #[pyfunction]
    fn on_gpu<'py>(x: CudaRef<'py, f32>, y: CudaMut<'py, f32>) -> (usize, CudaMut<'py, f32>) {
        (x.len(), y)
    }
}
