//! A Python extension written with dlferry. Every function takes NumPy, PyTorch and JAX
//! arrays alike, and none copies its input.

#![forbid(unsafe_code)]

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
mod dlferry_example {

    use dlferry::prelude::*;
    use dlferry::python::Framework;
    use dlferry::{CopyMode, Zip};
    use pyo3::exceptions::{PyIndexError, PyRuntimeError, PyValueError};
    use pyo3::prelude::*;

    /// The ImageNet statistics that most vision models expect, for red, green and blue.
    const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    const STD: [f32; 3] = [0.229, 0.224, 0.225];

    /// Element [0, 0] of a 2-D float32 tensor.
    #[pyfunction]
    fn first(x: TensorRef2<'_, f32>) -> PyResult<f32> {
        x.get([0, 0]).copied().ok_or_else(|| PyIndexError::new_err("the tensor is empty"))
    }

    /// The sum of a tensor of any real dtype and rank.
    #[pyfunction]
    fn total(x: Tensor) -> PyResult<f64> {
        // Values of fewer than 8 bits have no Rust type to be read as.
        let x =
            if x.dtype().bits() < 8 && x.dtype().is_known() { x.cast(DType::FLOAT32)? } else { x };
        Ok(dispatch!([x], T in real => {
            Zip::new(&x)?.widened().reduce(0.0, |v| v.to_f64(), |a, b| a + b)
        })?)
    }

    /// The number of true elements of a bool tensor.
    #[pyfunction]
    fn count_true(x: TensorRef<'_, Bool>) -> PyResult<usize> {
        Ok(Zip::new(&x)?.reduce(0, |flag| usize::from(flag.get()), |a, b| a + b))
    }

    /// Multiplies a float32 tensor by `k`, in place.
    #[pyfunction]
    fn scale_(mut x: TensorMut<'_, f32>, k: f32) -> PyResult<()> {
        Zip::new(&mut x)?.for_each(|v| *v *= k);
        Ok(())
    }

    /// `dst += src`, for float32 tensors of one shape.
    #[pyfunction]
    fn add_into(mut dst: TensorMut<'_, f32>, src: TensorRef<'_, f32>) -> PyResult<()> {
        src.expect_shape("src", dst.shape())?;
        Zip::new((&mut dst, &src))?.for_each(|d, s| *d += s);
        Ok(())
    }

    /// `a + b`, for float32 tensors of one shape, as the same kind of array as `a`, and with its
    /// axes in the same order in memory.
    #[pyfunction]
    fn add<'py>(a: TensorRef<'py, f32>, b: TensorRef<'py, f32>) -> PyResult<Bound<'py, PyAny>> {
        b.expect_shape("b", a.shape())?;
        Zip::new((&a, &b))?.map(|x, y| x + y)?.into_like(&a)
    }

    /// `n` float32 ones, as a Tensor that any framework can import.
    #[pyfunction]
    fn ones(n: usize) -> PyResult<Tensor> {
        Ok(Tensor::full([n], 1.0_f32)?)
    }

    /// `n` float32 ones, as a NumPy array.
    #[pyfunction]
    fn ones_numpy(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        Tensor::full([n], 1.0_f32)?.into_numpy(py)
    }

    /// `n` float32 ones, as a PyTorch tensor.
    #[pyfunction]
    fn ones_torch(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        Tensor::full([n], 1.0_f32)?.into_torch(py)
    }

    /// `n` float32 ones, as a JAX array.
    #[pyfunction]
    fn ones_jax(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        Tensor::full([n], 1.0_f32)?.into_framework(py, Framework::Jax, CopyMode::IfNeeded)
    }

    /// A uint8 H x W x 3 image as float32 3 x H x W, scaled to 0..1 and normalised with the
    /// ImageNet mean and standard deviation, as the same kind of array.
    #[pyfunction]
    fn preprocess<'py>(py: Python<'py>, image: TensorRef3<'py, u8>) -> PyResult<Bound<'py, PyAny>> {
        normalise(py, image.view())?.into_like(&image)
    }

    /// `preprocess`, with the addresses that Rust read from and wrote to.
    #[pyfunction]
    fn preprocess_traced<'py>(
        py: Python<'py>,
        image: TensorRef3<'py, u8>,
    ) -> PyResult<(Bound<'py, PyAny>, usize, usize)> {
        let planes = normalise(py, image.view())?;
        let written = planes.data_ptr().addr();
        Ok((planes.into_like(&image)?, image.as_ptr().addr(), written))
    }

    fn normalise(py: Python<'_>, image: View3<'_, u8>) -> PyResult<Tensor> {
        if image.shape()[2] != 3 {
            let message = format!("expected an image of shape [H, W, 3], got {:?}", image.shape());
            return Err(PyValueError::new_err(message));
        }
        let mean = MEAN.map(|mean| 255.0 * mean);
        let gain = STD.map(|std| 1.0 / (255.0 * std));
        let mean = View::from_slice([3, 1, 1], &mean)?;
        let gain = View::from_slice([3, 1, 1], &gain)?;
        let planes = image.permute([2, 0, 1])?;
        let pixels = Zip::new((&planes, mean, gain))?.row_major_result();
        Ok(py.detach(|| pixels.map(|pixel, mean, gain| (f32::from(pixel) - mean) * gain))?)
    }

    /// Moves the tensor to a Rust thread, drops it there and joins, all while attached.
    #[pyfunction]
    fn drop_on_thread(py: Python<'_>, x: Tensor) -> PyResult<()> {
        let dropped = std::thread::spawn(move || drop(x)).join();
        // That thread could not touch Python. The release would follow by itself; this is sooner.
        dlferry::python::release_pending(py);
        dropped.map_err(|_| PyRuntimeError::new_err("the thread panicked"))
    }
}
