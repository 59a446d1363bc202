//! A CUDA kernel for PyTorch, CuPy and JAX arrays alike. It runs on the caller's stream, and
//! nothing is copied or synchronised.

mod axpy;
mod head;
mod kernel;
mod own_stream;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
mod dlferry_cuda_example {
    use dlferry::cuda::{CudaMut, CudaRef, Launch};
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    use crate::kernel;
    #[pymodule_export]
    use crate::own_stream::{download, round_trip, upload};

    /// Operators with CUDA bodies.
    #[pymodule]
    mod operators {
        use dlferry::python::add_operator;
        use pyo3::prelude::*;

        #[pymodule_init]
        fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
            add_operator::<crate::axpy::axpy>(module)?;
            add_operator::<crate::head::head>(module)
        }
    }

    /// `a * x + y`, for float32 arrays of one shape, as the same kind of array as `x`.
    #[pyfunction]
    fn axpy<'py>(
        a: f32,
        x: CudaRef<'py, f32>,
        y: CudaRef<'py, f32>,
    ) -> PyResult<CudaMut<'py, f32>> {
        expect_same_shape(x.shape(), y.shape())?;
        let launch = Launch::on(&x)?;
        let xs = launch.read(&x)?;
        let ys = launch.read(&y)?;
        let mut out = launch.empty(x.shape())?;
        kernel::axpy(launch.stream(), &mut launch.write(&mut out)?, a, &xs, Some(&ys))?;
        Ok(out)
    }

    /// `y += a * x`, in place, on the stream of `x`.
    #[pyfunction]
    fn axpy_<'py>(a: f32, x: CudaRef<'py, f32>, mut y: CudaMut<'py, f32>) -> PyResult<()> {
        expect_same_shape(x.shape(), y.shape())?;
        let launch = Launch::on(&x)?;
        kernel::axpy(launch.stream(), &mut launch.write(&mut y)?, a, &launch.read(&x)?, None)?;
        Ok(())
    }

    /// The address that a kernel would get for the first element, whatever the strides.
    #[pyfunction]
    fn address(x: CudaRef<'_, f32>) -> PyResult<u64> {
        Launch::on(&x)?.read_strided(&x)
    }

    /// Does all that a kernel of three arrays needs but launch it, and returns its stream.
    #[pyfunction]
    fn stream_for<'py>(
        x: CudaRef<'py, f32>,
        y: CudaRef<'py, f32>,
        z: CudaRef<'py, f32>,
    ) -> PyResult<usize> {
        let launch = Launch::on(&x)?;
        std::hint::black_box([launch.read(&x)?, launch.read(&y)?, launch.read(&z)?]);
        Ok(launch.stream().cu_stream().addr())
    }

    /// The PTX of some CUDA C++, from whichever NVRTC is installed.
    #[pyfunction]
    #[pyo3(signature = (source, *options))]
    fn compile_ptx(source: &str, options: Vec<String>) -> PyResult<String> {
        let options: Vec<_> = options.iter().map(String::as_str).collect();
        Ok(dlferry::cuda::compile_ptx(source, &options)?.to_src())
    }

    fn expect_same_shape(x: &[usize], y: &[usize]) -> PyResult<()> {
        if x != y {
            return Err(PyValueError::new_err(format!("expected one shape, got {x:?} and {y:?}")));
        }
        Ok(())
    }
}
