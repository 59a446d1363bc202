//! Runs an operator's CUDA body on arrays that have memory.
//!
//! A body takes dense arrays with equal leading axes. Others are copied by their own framework.

#![allow(unsafe_code)]

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::eager::{Scalars, one_or_tuple, read_scalars};
use super::native::{Arguments, about_argument};
use crate::borrow::Access;
use crate::cuda::Gpu;
use crate::error::bail;
use crate::op::call::PerTensor;
use crate::op::definition::{Definition, Function, Number};
use crate::op::device::{self, DeviceArray};
use crate::op::shapes::{Lengths, Plain, Shapes, broadcast};
use crate::python::cuda::{CudaMut, CudaRef, Launch};
use crate::python::frameworks::spec::{GpuCopies, Object, Spec};
use crate::python::interp::values::shape_of;
use crate::python::protocol::dlpack::stated_device;
use crate::{DType, Device};

type Input<'py> = Option<CudaRef<'py, ()>>;

/// Where a body writes one result.
struct Place<'py> {
    array: CudaMut<'py, ()>,
    /// The caller's array, if that is another, which gets the values afterwards.
    destination: Option<Object<'py>>,
}

fn copies_of(spec: Option<&Spec>) -> Option<&GpuCopies> {
    spec?.operators.as_ref()?.gpu.as_ref()
}

/// Whether the call is for a CUDA body, which its first input decides.
#[inline]
pub(super) fn is_chosen(
    definition: &Definition,
    arguments: Arguments<'_, '_>,
    spec: Option<&Spec>,
) -> PyResult<bool> {
    let mut inputs = arguments.inputs().filter_map(Result::transpose);
    let Some(first) = (!definition.forward.cuda.is_empty()).then(|| inputs.next()).flatten() else {
        return Ok(false);
    };
    match copies_of(spec) {
        Some(copies) => (copies.is_on_gpu)(&*first?),
        None => Ok(stated_device(&*first?)?.is_some_and(Device::is_cuda_memory)),
    }
}

/// One call, from its inputs to its launch.
struct Call<'a, 'py> {
    py: Python<'py>,
    definition: &'a Definition,
    function: &'a Function,
    copies: Option<&'a GpuCopies>,
    inputs: &'a [Input<'py>],
    leading: &'a [usize],
    launch: Launch<'py>,
}

fn borrow_inputs<'py>(
    arguments: Arguments<'_, 'py>,
    inputs: &mut PerTensor<Input<'py>>,
) -> PyResult<()> {
    for (input, parameter) in arguments.inputs().zip(arguments.function.inputs()) {
        let borrowed = input?.map(|input| CudaRef::untyped(&input, Access::Read)).transpose();
        let py = arguments.values.py();
        inputs.push(borrowed.map_err(|error| about_argument(py, parameter.name, error))?);
    }
    Ok(())
}

impl<'a, 'py> Call<'a, 'py> {
    /// Replaces each input that is not dense, or lacks a leading axis, with a copy.
    #[inline]
    fn new(
        (definition, function): (&'a Definition, &'a Function),
        spec: Option<&'a Spec>,
        inputs: &'a mut [Input<'py>],
        leading: &'a [usize],
    ) -> PyResult<Self> {
        let copies = copies_of(spec);
        for (input, parameter) in inputs.iter_mut().zip(function.inputs()) {
            let Some(input) = input else { continue };
            let shape = input.claim.shape();
            let (own, core) = shape.split_at(shape.len().saturating_sub(parameter.core.len()));
            if input.claim.extent.contiguous && own.iter().eq(leading) {
                continue;
            }
            let name = parameter.name;
            let shape = [leading, core].concat();
            let Some(copies) = copies else {
                bail!(
                    Layout,
                    "argument '{name}': on a GPU, pass a contiguous array of shape {shape:?}"
                )
            };
            *input = CudaRef::untyped(&(copies.expand)(input.as_ref(), &shape)?, Access::Read)?;
        }
        let first = inputs.iter().flatten().next().expect("an input chose the CUDA body");
        let py = first.as_ref().py();
        let launch = Launch::on(first)?;
        Ok(Self { py, definition, function, copies, launch, inputs, leading })
    }

    #[inline]
    fn fresh(&self, shape: &[usize], dtype: DType) -> PyResult<Place<'py>> {
        let array = self.launch.empty_as(shape, dtype, CudaMut::untyped)?;
        Ok(Place { array, destination: None })
    }

    /// The caller's array if the body can write that, and otherwise a fresh one in its place.
    fn place_for(
        &self,
        array: &Object<'py>,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Place<'py>> {
        let is_fit = |it: &CudaMut<'_, ()>| it.claim.extent.contiguous && it.claim.shape() == shape;
        match (CudaMut::untyped(array), self.copies) {
            (Ok(array), _) if is_fit(&array) => return Ok(Place { array, destination: None }),
            (Ok(_), Some(_)) => {}
            // It overlaps an input.
            (Err(error), Some(_)) if error.is_instance_of::<PyBufferError>(array.py()) => {}
            (Ok(_), None) => bail!(Layout, "on a GPU, pass a contiguous array"),
            (Err(error), _) => return Err(error),
        }
        Ok(Place { destination: Some(array.clone()), ..self.fresh(shape, dtype)? })
    }

    /// Queues the body's work, and gives `keep` the array that each place stands for.
    #[inline]
    fn run(
        self,
        places: &mut PerTensor<Option<Place<'py>>>,
        scalars: &[Number],
        mut keep: impl FnMut(Object<'py>),
    ) -> PyResult<()> {
        let launch = &self.launch;
        let mut arrays = PerTensor::new();
        let names = self.function.tensors.iter().map(|tensor| tensor.name);
        let py = self.py;
        let named = |name| move |error| about_argument(py, name, error);
        for (input, name) in self.inputs.iter().zip(names) {
            let address = input.as_ref().map(|input| launch.read_strided(input)).transpose();
            arrays.push(address.map_err(named(name))?.zip(input.as_ref()).map(dense).transpose()?);
        }
        for place in places.iter_mut().flatten() {
            launch.write_strided(&mut place.array).map_err(named("out"))?;
        }
        for result in places.iter().map(|place| place.as_ref().map(|place| &*place.array)) {
            arrays.push(result.map(|it| dense((it.claim.address, it))).transpose()?);
        }
        let function = (self.function, self.definition.forward.scalars);
        // Python code has run since the launch began, and may have chosen another device.
        let gpu = Gpu::enter(launch.device())?;
        // SAFETY: each array is contiguous, is borrowed, and has been ordered with the launch.
        unsafe { device::run(function, &arrays, scalars, launch.stream()) }?;
        drop((arrays, gpu));
        drop(self.launch);
        for Place { array, destination } in places.drain(..).flatten() {
            let array = array.into_pyobject(py)?;
            if let Some((destination, copies)) = destination.as_ref().zip(self.copies) {
                (copies.store)(destination, &array)?;
            }
            keep(destination.unwrap_or(array));
        }
        Ok(())
    }
}

/// Checked here, since a subclass or a mode can replace the framework's copies and its allocator.
#[inline]
fn dense<'a>((address, array): (u64, &'a CudaRef<'_, ()>)) -> crate::Result<DeviceArray<'a>> {
    let dtype = array.claim.dtype;
    let shape = array.claim.shape();
    if !array.claim.extent.contiguous {
        bail!(
            Malformed,
            "asked for a contiguous {dtype}{shape:?}, the framework gave a strided one"
        );
    }
    Ok(DeviceArray { address, dtype, shape })
}

/// The forward function's results: one array, or a tuple of them.
#[inline(never)]
pub(super) fn run<'py>(
    definition: &Definition,
    arguments: Arguments<'_, 'py>,
    spec: Option<&Spec>,
    out: Option<&[Object<'py>]>,
) -> PyResult<Object<'py>> {
    let py = arguments.values.py();
    let function = arguments.function;
    let mut scalars = Scalars::new();
    read_scalars(arguments, &mut scalars)?;
    function.check_scalars(&scalars)?;
    if let Some(out) = out {
        // Before the inputs are borrowed, since only those may overlap a result.
        let borrows: PyResult<PerTensor<_>> = out.iter().map(CudaMut::untyped).collect();
        drop(borrows.map_err(|error| about_argument(py, "out", error))?);
    }
    let mut inputs = PerTensor::new();
    let mut leading = Lengths::new();
    borrow_inputs(arguments, &mut inputs)?;
    let instance =
        function.instance(inputs.iter().map(|it| it.as_ref().map(|it| it.claim.dtype)))?;

    // The cores of all the results, one after another.
    let mut cores = Vec::new();
    {
        let given: PerTensor<_> =
            inputs.iter().map(|it| Some(it.as_ref()?.claim.shape())).collect();
        let scalar = |index: usize| Ok(scalars[index].integer() as usize);
        let mut shapes = Shapes::new((definition, &Plain), &given, &scalar);
        shapes.check(&mut leading)?;
        let rank = leading.len();
        for result in function.outputs() {
            shapes.append_core(result, &mut leading)?;
            cores.extend(leading.drain(rank..));
        }
    }
    let call = Call::new((definition, function), spec, &mut inputs, &leading)?;
    let mut places = PerTensor::new();
    let mut cores = cores.into_iter();
    let mut shape = Lengths::new();
    for (index, result) in function.outputs().iter().enumerate() {
        shape.clear();
        shape.extend(call.leading.iter().copied().chain(cores.by_ref().take(result.core.len())));
        let dtype_with = |indices| function.dtype(instance, function.reads + index, indices);
        let Some(out) = out else {
            places.push(Some(call.fresh(&shape, dtype_with(DType::INT64))?));
            continue;
        };
        let place = || {
            let given = CudaRef::untyped(&out[index], Access::Read)?;
            let name = result.name;
            let got = given.claim.shape();
            let dtype = given.claim.dtype;
            if !function.takes(instance, function.reads + index, dtype) {
                bail!(DType, "expected {} for '{name}', got {dtype}", dtype_with(DType::INT64));
            }
            if got != &shape[..] {
                bail!(Shape, "expected shape {shape:?} for '{name}', got {got:?}");
            }
            call.launch.read_strided(&given)?;
            drop(given);
            call.place_for(&out[index], &shape, dtype)
        };
        places.push(Some(place().map_err(|error| about_argument(py, "out", error))?));
    }
    let mut results = PerTensor::new();
    call.run(&mut places, &scalars, |result| results.push(result))?;
    one_or_tuple(py, &mut results)
}

/// Each of `gradients` is an array to write, or else the shape of one that is not wanted.
pub(super) fn run_backward<'py>(
    definition: &Definition,
    arguments: Arguments<'_, 'py>,
    spec: Option<&Spec>,
    gradients: &[Object<'py>],
) -> PyResult<()> {
    let function = arguments.function;
    let mut scalars = Scalars::new();
    read_scalars(arguments, &mut scalars)?;
    let mut inputs = PerTensor::new();
    let mut leading = Lengths::new();
    borrow_inputs(arguments, &mut inputs)?;
    let instance =
        function.instance(inputs.iter().map(|it| it.as_ref().map(|it| it.claim.dtype)))?;
    let shape_of_gradient = |gradient: &Object<'_>| match gradient.is_instance_of::<PyTuple>() {
        true => shape_of(gradient),
        false => Ok(CudaRef::untyped(gradient, Access::Read)?.claim.shape().to_vec()),
    };
    let shapes = gradients.iter().map(shape_of_gradient).collect::<PyResult<Vec<_>>>()?;
    let given = inputs.iter().map(|input| Some(input.as_ref()?.claim.shape()));
    let all = given.chain(shapes.iter().map(|shape| Some(&shape[..])));
    for (shape, tensor) in all.zip(function.tensors).filter_map(|(shape, it)| Some((shape?, it))) {
        let own = &shape[..shape.len().saturating_sub(tensor.core.len())];
        if shape.len() > crate::MAX_RANK || !broadcast(&Plain, &mut leading, own)? {
            bail!(Shape, "'{}' cannot have shape {shape:?} in this call", tensor.name);
        }
    }
    let call = Call::new((definition, function), spec, &mut inputs, &leading)?;
    let mut places = PerTensor::new();
    for (at, (gradient, shape)) in (function.reads..).zip(gradients.iter().zip(&shapes)) {
        let core = &shape[shape.len().saturating_sub(function.tensors[at].core.len())..];
        let shape = [call.leading, core].concat();
        let dtype = function.dtype(instance, at, DType::INT64);
        places.push(match gradient.is_instance_of::<PyTuple>() {
            true if function.is_optional(at) => None,
            true => Some(call.fresh(&shape, dtype)?),
            false => Some(call.place_for(gradient, &shape, dtype)?),
        });
    }
    call.run(&mut places, &scalars, drop)
}
