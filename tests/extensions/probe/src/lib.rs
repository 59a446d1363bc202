//! A second, separately built extension, which does what the example has no reason to do.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod allocations;
mod converted;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
mod dlferry_probe {
    use std::sync::Mutex;
    use std::time::Duration;

    use dlferry::prelude::*;
    use pyo3::prelude::*;

    use crate::allocations;
    #[pymodule_export]
    use crate::converted::converted;

    type Object<'py> = Bound<'py, PyAny>;
    type Borrowed = (usize, Vec<usize>, Vec<isize>, Vec<f32>, bool);

    static KEPT: Mutex<Vec<Tensor>> = Mutex::new(Vec::new());

    /// What a typed argument sees: address, shape, strides, values, and whether it is flat.
    #[pyfunction]
    fn borrowed(x: TensorRef<'_, f32>) -> PyResult<Borrowed> {
        let shape = x.shape().to_vec();
        let strides = x.strides().to_vec();
        Ok((x.as_ptr().addr(), shape, strides, x.to_vec()?, x.as_slice().is_some()))
    }

    /// The argument as this extension's own `Tensor`.
    #[pyfunction]
    fn kept(x: Tensor) -> Tensor {
        x
    }

    #[pyfunction]
    fn like<'py>(x: Tensor, example: AnyTensor<'py>) -> PyResult<Object<'py>> {
        x.into_like(&example)
    }

    #[pyfunction]
    fn indices_like<'py>(indices: Vec<usize>, example: AnyTensor<'py>) -> PyResult<Object<'py>> {
        Tensor::from_indices([indices.len()], &indices)?.into_like_narrowed(&example)
    }

    #[pyfunction]
    fn allocations_to_borrow(x: &Object<'_>) -> PyResult<usize> {
        allocations::during(|| x.extract::<TensorRef<'_, f32>>().map(drop))
    }

    #[pyfunction]
    fn allocations_to_keep(x: &Object<'_>) -> PyResult<usize> {
        allocations::during(|| x.extract::<Tensor>().map(drop))
    }

    #[pyfunction]
    fn while_reading<'py>(_x: TensorRef<'py, f32>, call: &Object<'py>) -> PyResult<Object<'py>> {
        call.call0()
    }

    #[pyfunction]
    fn while_writing<'py>(_x: TensorMut<'py, f32>, call: &Object<'py>) -> PyResult<Object<'py>> {
        call.call0()
    }

    /// Gives a framework a tensor that is being written, as this extension's first exchange.
    #[pyfunction]
    fn while_writing_for<'py>(framework: &str, call: &Object<'py>) -> PyResult<Object<'py>> {
        let tensor = Tensor::full([4], 1.0_f32)?;
        let _writer = tensor.write::<f32>()?;
        call.call1((tensor.into_framework(
            call.py(),
            framework.parse()?,
            dlferry::CopyMode::Never,
        )?,))
    }

    #[pyfunction]
    fn forget_borrow(x: TensorMut<'_, f32>) {
        std::mem::forget(x);
    }

    #[pyfunction]
    fn panic_with(_a: TensorRef<'_, f32>, _b: Tensor) {
        panic!("the function's own panic");
    }

    /// Writes through an owned tensor, on a thread that Python knows nothing of.
    #[pyfunction]
    fn fill_on_thread(py: Python<'_>, x: Tensor, value: f32) -> PyResult<()> {
        let fill = move || x.write::<f32>().map(|mut elements| elements.fill(value));
        Ok(py.detach(|| std::thread::spawn(fill).join()).expect("filling does not panic")?)
    }

    #[pyfunction]
    fn fill_detached(py: Python<'_>, x: Tensor, value: f32) -> PyResult<()> {
        Ok(py.detach(move || x.write::<f32>().map(|mut elements| elements.fill(value)))?)
    }

    /// Drops the tensor on a thread and joins, and leaves the release to happen by itself.
    #[pyfunction]
    fn drop_on_thread(x: Tensor) {
        std::thread::spawn(move || drop(x)).join().expect("dropping does not panic");
    }

    /// Drops the tensor on a thread that nobody joins.
    #[pyfunction]
    fn drop_later(x: Tensor, seconds: f64) {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_secs_f64(seconds));
            drop(x);
        });
    }

    #[pyfunction]
    fn keep_in_static(x: Tensor) {
        KEPT.lock().expect("nothing panics under the lock").push(x);
    }

    /// A tensor over a `Vec` that starts `skew` elements past a 64-byte boundary.
    #[pyfunction]
    fn from_vec(len: usize, skew: usize) -> PyResult<Tensor> {
        let whole = Tensor::from_vec([len + 32], vec![1.0_f32; len + 32])?;
        let start = whole.data_ptr().align_offset(64) / 4 + skew;
        Ok(whole.slice(0, start..start + len)?)
    }

    /// A new result, as an array like `example`, with the address that the `Vec` gave it.
    #[pyfunction]
    fn vec_like<'py>(
        len: usize,
        skew: usize,
        example: &Object<'py>,
    ) -> PyResult<(Object<'py>, usize)> {
        let tensor = from_vec(len, skew)?;
        let address = tensor.data_ptr().addr();
        Ok((tensor.into_like(example)?, address))
    }

    /// Gives `call` ones as a PyTorch tensor, then writes to them from Rust.
    #[pyfunction]
    fn overwrite_after<'py>(call: &Object<'py>) -> PyResult<Object<'py>> {
        let tensor = Tensor::full([3], 1.0_f32)?;
        let result = call.call1((tensor.clone().into_torch(call.py())?,))?;
        tensor.write::<f32>()?.fill(100.0);
        Ok(result)
    }

    /// Holds a write guard on every column of a matrix at once.
    #[pyfunction]
    fn number_columns(matrix: Tensor) -> PyResult<()> {
        let columns = matrix.unstack(1)?;
        let guards = columns.iter().map(Tensor::write::<f32>).collect::<Result<Vec<_>, _>>()?;
        guards.into_iter().enumerate().for_each(|(index, mut column)| column.fill(index as f32));
        Ok(())
    }

    /// A tensor that holds `token` until its memory is released.
    #[pyfunction]
    fn holding(token: Py<PyAny>) -> PyResult<Tensor> {
        struct Owner([f32; 4], #[expect(dead_code, reason = "only dropped")] Py<PyAny>);
        impl AsMut<[f32]> for Owner {
            fn as_mut(&mut self) -> &mut [f32] {
                &mut self.0
            }
        }
        Ok(Tensor::from_owner_mut([4], Owner([0.0, 1.0, 2.0, 3.0], token))?)
    }
}
