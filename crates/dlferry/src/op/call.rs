//! Calls a function on tensors: borrows them, and makes or checks the results.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use arrayvec::ArrayVec;

use super::definition::{Definition, Function, Instance, Number};
pub(crate) use super::job::about;
use super::job::{Job, Ready};
use super::shapes::{Lengths, Plain, Shapes};
use crate::borrow::Access;
use crate::element::about_argument;
use crate::engine::batch::{Duty, MAX_MEMBERS};
use crate::error::{Result, bail};
use crate::storage::Fill;
use crate::{DType, Packing, Tensor, num_threads};

/// Something for each of a function's tensors.
pub(crate) type PerTensor<T> = ArrayVec<T, MAX_MEMBERS>;

/// Runs large work, and chooses its most threads. Python releases the interpreter around it.
pub(crate) type Launch<'a> = &'a dyn for<'b> Fn(Work<'b>) -> Result<Done<'b>>;

/// A job whose tensors are borrowed.
pub(crate) struct Work<'a>(&'a Ready<'a>);

/// Proof that the work of this lifetime has been done.
pub(crate) struct Done<'a>(PhantomData<fn(&'a ()) -> &'a ()>);

impl<'a> Work<'a> {
    #[inline]
    pub fn run(self, threads: usize) -> Result<Done<'a>> {
        // SAFETY: each tensor is fresh, or is borrowed, which proves that what is written is
        // disjoint from all but the inputs that it replaces. A job makes one `Work`.
        unsafe { self.0.run(threads) }.map(|()| Done(PhantomData))
    }
}

/// Where a result goes.
#[derive(Clone, Copy)]
pub(crate) enum Destination<'a> {
    Tensor(&'a Tensor),
    /// Memory that nothing else refers to, and that may be uninitialised.
    Fresh(&'a Fresh),
    /// Nowhere, and this would be its shape.
    Unwanted(&'a [usize]),
}

/// A result that has not been written yet.
pub(crate) struct Fresh(Tensor);

/// The arguments of one call.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub inputs: &'a [Option<&'a Tensor>],
    pub scalars: &'a [Number],
    pub launch: Launch<'a>,
}

/// What an operator's `call` does.
pub fn call<const RESULTS: usize>(
    definition: &Definition,
    inputs: &[Option<&Tensor>],
    scalars: &[Number],
) -> Result<[Tensor; RESULTS]> {
    let mut results = ArrayVec::new();
    let call = Call { inputs, scalars, launch: &|work| work.run(num_threads()) };
    let keep = |result| {
        results.push(result);
        Result::<()>::Ok(())
    };
    call.make(definition, DType::INT64, keep).map_err(|error| about(&definition.forward, error))?;
    Ok(results.into_inner().expect("an operator has as many results as its `call`"))
}

/// An input's dtype and shape, unless it is absent.
type Outline<'a> = Option<(DType, &'a [usize])>;

/// Checks the arguments, and shows `visit` each result's place, dtype and shape. Indices have the
/// dtype `index`.
#[inline(always)]
pub(super) fn plan<'a>(
    definition: &Definition,
    inputs: impl Iterator<Item = Outline<'a>> + Clone,
    scalars: &[Number],
    index: DType,
    mut visit: impl FnMut(usize, DType, &[usize]) -> Result<()>,
) -> Result<&'static Instance> {
    let function = &definition.forward;
    let mut given = PerTensor::new();
    function.check_scalars(scalars)?;
    let instance = function.instance(inputs.clone().map(|input| Some(input?.0)))?;
    inputs.for_each(|input| given.push(input.map(|(_, shape)| shape)));
    let scalar = |index: usize| Ok(scalars[index].integer() as usize);
    let mut shapes = Shapes::new((definition, &Plain), &given, &scalar);
    let mut shape = Lengths::new();
    shapes.check(&mut shape)?;
    let leading = shape.len();
    for (at, result) in (function.reads..).zip(function.outputs()) {
        shape.truncate(leading);
        shapes.append_core(result, &mut shape)?;
        visit(at, function.dtype(instance, at, index), &shape)?;
    }
    Ok(instance)
}

impl<'a> Call<'a> {
    #[inline]
    fn outlines(self) -> impl Iterator<Item = Outline<'a>> + Clone {
        self.inputs.iter().map(|input| input.map(|it| (it.dtype(), it.shape())))
    }

    #[inline]
    fn shapes(self) -> impl Iterator<Item = Option<&'a [usize]>> {
        self.inputs.iter().map(|input| input.map(Tensor::shape))
    }

    /// Gives `keep` each result, in new memory. Indices have the dtype `index`.
    #[inline(always)]
    pub fn make<E: From<crate::Error>>(
        self,
        definition: &Definition,
        index: DType,
        mut keep: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        let function = &definition.forward;
        let mut fresh = PerTensor::new();
        let instance =
            plan(definition, self.outlines(), self.scalars, index, |at, dtype, shape| {
                function.check_room_for_indices(at, dtype, self.shapes())?;
                fresh.push(self.allocate(function, dtype, shape)?);
                Ok(())
            })?;
        let mut destinations = PerTensor::new();
        destinations.extend(fresh.iter().map(Destination::Fresh));
        self.run(function, instance, &destinations)?;
        drop(destinations);
        fresh.drain(..).try_for_each(|Fresh(written)| keep(written))
    }

    /// Row-major, or for an elementwise function laid out as the first input of its shape is.
    #[inline(always)]
    fn allocate(self, function: &Function, dtype: DType, shape: &[usize]) -> Result<Fresh> {
        let model = self.inputs.iter().flatten().find(|input| input.shape().iter().eq(shape));
        let model = model.filter(|model| !model.is_contiguous() && function.is_elementwise());
        // SAFETY: a `Fresh` is never read, and gives its tensor up only once a job has written it.
        let tensor = unsafe {
            match model.map(|model| model.strides()) {
                None => Tensor::allocate(shape, dtype, Packing::Packed, Fill::Uninit),
                model => Tensor::build_like(shape, model, (dtype, Fill::Uninit), |_| ()),
            }
        };
        tensor.map(Fresh)
    }

    /// Writes the results to `out`, which may overlap the inputs.
    pub fn write(self, definition: &Definition, out: &[&Tensor]) -> Result<()> {
        let function = &definition.forward;
        let check = |at: usize, dtype: DType, shape: &[usize]| {
            let out = out[at - function.reads];
            let name = function.tensors[at].name;
            let is_index = function.instances[0].forms[at].holds_indices;
            if out.dtype() != dtype && !(is_index && out.dtype() == DType::INT32) {
                bail!(DType, "argument 'out': expected {dtype} for '{name}', got {}", out.dtype());
            }
            if out.shape() != shape {
                let got = out.shape();
                bail!(Shape, "argument 'out': expected shape {shape:?} for '{name}', got {got:?}");
            }
            function.check_room_for_indices(at, out.dtype(), self.shapes())
        };
        let instance = plan(definition, self.outlines(), self.scalars, DType::INT64, check)?;
        let is_in_the_way = |(at, out): (usize, &&Tensor)| {
            let mut inputs = self.inputs.iter().enumerate();
            inputs.any(|(input, tensor)| {
                tensor.is_some_and(|tensor| tensor.overlaps(out))
                    && !self.is_replaced(function, input, (function.reads + at, out))
            })
        };
        if !out.iter().enumerate().any(is_in_the_way) {
            let destinations: PerTensor<_> = out.iter().copied().map(Destination::Tensor).collect();
            return self.run(function, instance, &destinations);
        }
        let spares = out.iter().map(|out| Tensor::zeros(out.shape(), out.dtype()));
        let spares = spares.collect::<Result<Vec<_>>>()?;
        let borrows = out.iter().map(|out| out.borrow(Access::Write));
        drop(borrows.collect::<Result<Vec<_>>>().map_err(|error| about_argument("out", error))?);
        self.run(function, instance, &spares.iter().map(Destination::Tensor).collect::<Vec<_>>())?;
        out.iter().zip(&spares).try_for_each(|(out, spare)| out.copy_from(spare))
    }

    /// Runs a backward function, whose results are summed to the shapes that they have.
    pub fn write_gradients(self, function: &Function, out: &[Destination<'_>]) -> Result<()> {
        function.check_scalars(self.scalars)?;
        self.run(function, function.instance(self.outlines().map(|input| Some(input?.0)))?, out)
    }

    /// Whether a result goes exactly where an input is, core for core.
    fn is_replaced(self, function: &Function, input: usize, (at, out): (usize, &Tensor)) -> bool {
        let core_rank = |at: usize| function.tensors[at].core.len();
        self.inputs[input].is_some_and(|tensor| {
            (tensor.data_ptr(), tensor.dtype()) == (out.data_ptr(), out.dtype())
                && (tensor.shape(), tensor.strides()) == (out.shape(), out.strides())
                && core_rank(input) == core_rank(at)
                // A sum is stored while other calls still read.
                && !function.tensors[at].is_gradient
        })
    }

    /// Unless it fails, every destination has been written.
    #[inline]
    fn run(self, function: &Function, instance: &Instance, out: &[Destination<'_>]) -> Result<()> {
        assert!(self.inputs.len() + out.len() == function.tensors.len());
        let mut job = Job::new(function, instance);
        let mut borrows = PerTensor::new();
        let replaces = |input: usize, at: usize| match out[at] {
            Destination::Tensor(out) => {
                self.is_replaced(function, input, (self.inputs.len() + at, out))
            }
            _ => false,
        };
        for (at, input) in self.inputs.iter().enumerate() {
            let Some(input) = input else {
                job.skip()?;
                continue;
            };
            // The result's borrow covers an input that it replaces.
            if !(0..out.len()).any(|out| replaces(at, out)) {
                let named = |error| about_argument(function.tensors[at].name, error);
                borrows.push(input.borrow(Access::Read).map_err(named)?);
            }
            job.add(input.side(), input.is_contiguous(), Duty::Read)?;
        }
        for (at, destination) in out.iter().enumerate() {
            match *destination {
                Destination::Unwanted(shape) => job.discard(shape)?,
                Destination::Fresh(Fresh(it)) => {
                    job.add(it.side(), it.is_contiguous(), Duty::Write)?
                }
                Destination::Tensor(it) => {
                    let borrow = it.borrow(Access::Write);
                    borrows.push(borrow.map_err(|error| about_argument("out", error))?);
                    let is_read = (0..self.inputs.len()).any(|input| replaces(input, at));
                    let duty = if is_read { Duty::Overwrite } else { Duty::Write };
                    job.add(it.side(), it.is_contiguous(), duty)?;
                }
            }
        }
        let ready = job.ready(self.scalars)?;
        let work = Work(&ready);
        let done = if ready.is_large() { (self.launch)(work) } else { work.run(1) };
        done.map(drop)
    }
}
