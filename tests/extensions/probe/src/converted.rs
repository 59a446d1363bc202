//! Arguments that convert, that ignore autograd, or that come in containers.

use pyo3::prelude::*;

#[pymodule(submodule, gil_used = false)]
pub mod converted {
    use std::collections::{BTreeMap, HashMap};

    use dlferry::prelude::*;
    use dlferry::python::{Items, NoGrad};
    use dlferry::{Complex, Zip};
    use pyo3::prelude::*;

    use crate::allocations;

    type Object<'py> = Bound<'py, PyAny>;

    /// A copy of what a `TensorLike` of that dtype sees, and the address at which it sees it.
    #[pyfunction]
    fn seen_as(x: &Object<'_>, dtype: DType) -> PyResult<(Tensor, usize)> {
        dispatch!(dtype, T in [
            Bool, u8, i8, i32, i64, u64, i128, bf16, f32, f64, Complex<f32>, [f32; 2]
        ] => {
            let x = x.extract::<TensorLike<'_, T>>()?;
            Ok((Tensor::from_vec(x.shape(), x.to_vec()?)?, x.as_ptr().addr()))
        })?
    }

    #[pyfunction]
    fn allocations_to_share(x: &Object<'_>) -> PyResult<usize> {
        allocations::during(|| x.extract::<TensorLike<'_, f32>>().map(drop))
    }

    #[pyfunction]
    fn while_reading<'py>(_x: TensorLike<'py, f32>, call: &Object<'py>) -> PyResult<Object<'py>> {
        call.call0()
    }

    #[pyfunction]
    fn areas(boxes: NoGrad<TensorLike2<'_, f64>>) -> PyResult<Object<'_>> {
        let count = boxes.shape()[0];
        boxes.expect_shape("boxes", [count, 4])?;
        let area =
            |[i]: [usize; 1]| (boxes[[i, 2]] - boxes[[i, 0]]) * (boxes[[i, 3]] - boxes[[i, 1]]);
        Tensor::from_fn([count], area)?.into_like(&boxes)
    }

    /// Only the first argument ignores autograd.
    #[pyfunction]
    fn dot(a: NoGrad<TensorRef<'_, f32>>, b: TensorRef<'_, f32>) -> PyResult<(f32, usize)> {
        Ok((Zip::new((&a, &b))?.reduce(0.0, |a, b| a * b, |a, b| a + b), a.as_ptr().addr()))
    }

    #[pyfunction]
    fn kept(x: NoGrad<Tensor>) -> Tensor {
        x.0
    }

    #[pyfunction]
    fn halve_(mut weights: NoGrad<Items<Vec<TensorMut<'_, f32>>>>) {
        weights.iter_mut().for_each(|weight| weight.for_each_mut(|value| *value /= 2.0));
    }

    #[pyfunction]
    fn sums(xs: Items<Vec<TensorRef<'_, f32>>>) -> Vec<f32> {
        xs.iter().map(|x| x.iter().sum()).collect()
    }

    #[pyfunction]
    fn sizes(xs: Items<HashMap<String, Tensor>>) -> HashMap<String, usize> {
        xs.0.into_iter().map(|(name, x)| (name, x.len())).collect()
    }

    #[pyfunction]
    fn flattened(xs: Items<BTreeMap<i64, Items<Vec<TensorLike<'_, u8>>>>>) -> Vec<u8> {
        xs.values().flat_map(|list| list.iter().flatten().copied()).collect()
    }
}
