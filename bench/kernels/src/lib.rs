//! The loops that bench/loops.py times and the operators that bench/language.py times, beyond those
//! of the examples.

#![forbid(unsafe_code)]

mod rms_norm;
mod soft_dtw;

#[pyo3::pymodule(gil_used = false)]
mod dlferry_kernels {
    use dlferry::prelude::*;
    use dlferry::{Float, Zip};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{rms_norm::rms_norm_by_hand, soft_dtw::soft_dtw};

    type Array<'py> = PyResult<Bound<'py, PyAny>>;

    #[pyfunction]
    fn double_by_from_fn<'py>(x: TensorRef2<'py, f32>) -> Array<'py> {
        Tensor::from_fn(x.shape(), |[i, j]| 2.0 * x[[i, j]])?.into_like(&x)
    }

    #[pyfunction]
    fn double_by_map<'py>(x: TensorRef2<'py, f32>) -> Array<'py> {
        x.map(|v| 2.0 * v)?.into_like(&x)
    }

    #[pyfunction]
    fn double_by_zip<'py>(x: TensorRef2<'py, f32>) -> Array<'py> {
        Zip::new(&x)?.map(|v| 2.0 * v)?.into_like(&x)
    }

    #[pyfunction]
    fn zip_map<'py>(x: TensorRef<'py, f32>, y: TensorRef<'py, f32>) -> Array<'py> {
        x.zip_map(&y, |x, y| x + y)?.into_like(&x)
    }

    #[pyfunction]
    fn for_each_mut(mut x: TensorMut<'_, f32>, k: f32) {
        x.for_each_mut(|v| *v *= k);
    }

    #[pyfunction]
    fn zip_mut_with(mut x: TensorMut<'_, f32>, y: TensorRef<'_, f32>) -> PyResult<()> {
        Ok(x.zip_mut_with(&y, |x, y| *x += y)?)
    }

    #[pyfunction]
    fn fill(mut x: TensorMut<'_, f32>, value: f32) {
        x.fill(value);
    }

    /// `for_each_mut` through the iterator, which visits each element where it lies.
    #[pyfunction]
    fn iter_mut(mut x: TensorMut<'_, f32>, k: f32) {
        x.iter_mut().for_each(|v| *v *= k);
    }

    /// A loop that is bound by arithmetic, on that many threads.
    #[pyfunction]
    fn gelu<'py>(x: TensorRef<'py, f32>, threads: usize) -> Array<'py> {
        dlferry::set_num_threads(threads);
        let gelu = |x: f32| 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh());
        Zip::new(&x)?.parallel().map(gelu)?.into_like(&x)
    }

    #[pyfunction]
    fn axpy<'py>(a: f64, x: AnyTensor<'py>, y: Tensor) -> Array<'py> {
        fn axpy<T: Float>(a: f64, x: View<'_, T>, y: View<'_, T>) -> dlferry::Result<Tensor> {
            let a = T::Wide::from_f64(a);
            Zip::new((x, y))?.widened().map_narrowed::<T>(|x, y| a * x + y)
        }
        dispatch!([x, y], T in Float => axpy(a, x.view(), y.view())?)?.into_like(&x)
    }

    #[pyfunction]
    fn rms_norm(x: Tensor, w: Tensor, out: Tensor) -> PyResult<()> {
        fn row<T: Float>(x: View1<T>, w: View<T>, y: ViewMut1<T>) -> dlferry::Result<()> {
            let squares = Zip::new(x)?.widened().reduce(T::Wide::ZERO, |v| v * v, |a, b| a + b);
            let scale = T::Wide::from_f64(1.0 / (squares.to_f64() / x.len() as f64 + 1e-6).sqrt());
            Zip::new((y, x, w))?.widened().for_each(|y, x, w| *y = x * scale * w);
            Ok(())
        }
        out.expect_shape("out", x.shape())?;
        Ok(dispatch!([x, w, mut out], T in Float => {
            x.rows().zip(out.rows_mut()).try_for_each(|(x, y)| row(x, w.view(), y))?;
        })?)
    }
}
