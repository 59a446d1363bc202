//! Calls a function on tensors: makes or checks the results, and borrows all the memory.

#![allow(unsafe_code)]

use std::ptr::null_mut;

use arrayvec::ArrayVec;

use super::definition::{Definition, Function, Instance, ScalarValue};
use super::host::{self, Launcher, Operand, PerTensor};
use super::shapes::{Plain, Shapes};
use crate::borrow::Access;
use crate::element::about_argument;
use crate::engine::threads::Threads;
use crate::engine::walk::Role;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::storage::Fill;
use crate::{DType, Packing, Tensor};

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

/// What is asked of one result of a derivative function.
pub(crate) struct Outline {
    pub shape: Vec<usize>,
    pub is_wanted: bool,
}

/// The arguments of one call of an operator's forward or backward function.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub definition: &'a Definition,
    pub function: &'a Function,
    pub inputs: &'a [Option<&'a Tensor>],
    pub scalars: &'a [ScalarValue],
    pub launcher: Launcher<'a>,
}

/// What an operator's `call` does.
pub fn call<const RESULTS: usize>(
    definition: &Definition,
    inputs: &[Option<&Tensor>],
    scalars: &[ScalarValue],
) -> Result<[Tensor; RESULTS]> {
    let function = &definition.forward;
    let call = Call::on_own_threads(definition, function, inputs, scalars);
    let mut results = ArrayVec::new();
    let mut make = || {
        for (parameter, &number) in function.scalars.iter().zip(scalars) {
            parameter.check(number)?;
        }
        call.make(
            call.instance()?,
            |_| DType::INT64,
            |result| {
                results.push(result);
                Ok(())
            },
        )
    };
    make().map_err(|error| about(function, error))?;
    Ok(results.into_inner().expect("an operator has as many results as its `call`"))
}

/// Puts the function's name in front of a message.
#[cold]
pub(super) fn about(function: &Function, error: Error) -> Error {
    match error.kind() {
        // The source of such an error has the details, and decides the Python exception.
        ErrorKind::Io => error,
        kind => Error::new(kind, format_args!("{}(): {error}", function.name)),
    }
}

/// Fails unless every tensor of `out` can be written, and none overlaps another.
pub(crate) fn check_disjoint(out: &[&Tensor]) -> Result<()> {
    let claims: Result<Vec<_>> = out.iter().map(|out| out.claim(Access::Write)).collect();
    claims.map(drop).map_err(|error| about_argument("out", error))
}

impl<'a> Operand<'a> {
    /// A result that nobody wants, and that has no memory.
    #[inline(always)]
    pub fn discarded(dtype: DType, shape: &'a [usize]) -> Self {
        Self { data: null_mut(), dtype, shape, len: 0, strides: Some(&[]), role: Role::Discard }
    }

    #[inline(always)]
    pub fn of(tensor: &'a Tensor, role: Role) -> Self {
        let strides = (!tensor.is_contiguous()).then(|| tensor.strides());
        Self {
            data: tensor.data_ptr(),
            dtype: tensor.dtype(),
            shape: tensor.shape(),
            len: tensor.len(),
            strides,
            role,
        }
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn on_own_threads(
        definition: &'a Definition,
        function: &'a Function,
        inputs: &'a [Option<&'a Tensor>],
        scalars: &'a [ScalarValue],
    ) -> Self {
        Self {
            definition,
            function,
            inputs,
            scalars,
            launcher: &|work| work(Threads::own(), &|| Ok(())),
        }
    }

    /// The instance of the function that takes the inputs' dtypes.
    #[inline(always)]
    pub fn instance(self) -> Result<&'static Instance> {
        let inputs = self.inputs;
        self.function.instance(move |at| inputs[at].map(Tensor::dtype))
    }

    /// [`Shapes::plan`] for these arguments of the forward function.
    #[inline(always)]
    pub fn plan(
        self,
        instance: &Instance,
        index: impl Fn(usize) -> DType,
        visit: impl FnMut(usize, DType, &[usize]) -> Result<()>,
    ) -> Result<()> {
        let Self { definition, function, inputs, scalars, .. } = self;
        let mut given = PerTensor::new();
        for input in &inputs[..function.reads] {
            given.push(input.map(Tensor::shape));
        }
        let given = &given[..function.reads];
        let scalar = &move |index: usize| Ok(scalars[index].integer() as usize);
        Shapes { definition, function, arithmetic: &Plain, given, scalar }
            .plan(instance, index, visit)
    }

    /// The dtype of indices for each result that goes to `out`, by its place among the tensors.
    fn index_dtypes(self, out: &[&Tensor]) -> impl Fn(usize) -> DType {
        let reads = self.function.reads;
        move |at| if out[at - reads].dtype() == DType::INT32 { DType::INT32 } else { DType::INT64 }
    }

    /// Plans the call, and checks that `out` has the results' dtypes and shapes.
    pub fn check_out(self, instance: &Instance, out: &[&Tensor]) -> Result<()> {
        self.plan(instance, self.index_dtypes(out), |at, dtype, shape| {
            let out = out[at - self.function.reads];
            let name = self.function.tensors[at].name;
            if out.dtype() != dtype {
                bail!(DType, "argument 'out': expected {dtype} for '{name}', got {}", out.dtype());
            }
            if out.shape() != shape {
                let got = out.shape();
                bail!(Shape, "argument 'out': expected shape {shape:?} for '{name}', got {got:?}");
            }
            Ok(())
        })
    }

    /// Gives `keep` each result, in new host memory. `index` gives the dtype of indices.
    #[inline(always)]
    pub fn make<E: From<Error>>(
        self,
        instance: &Instance,
        index: impl Fn(usize) -> DType,
        mut keep: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        let count = self.function.outputs().len();
        let mut fresh = PerTensor::new();
        self.plan(
            instance,
            index,
            #[inline(always)]
            |_, dtype, shape| self.allocate(dtype, shape, &mut fresh),
        )?;
        let mut destinations = PerTensor::new();
        for result in &fresh[..count] {
            destinations.push(Destination::Fresh(result));
        }
        self.run(instance, &destinations[..count])?;
        drop(destinations);
        if count > 1 {
            fresh.reverse();
        }
        while let Some(Fresh(written)) = fresh.pop() {
            keep(written)?;
        }
        Ok(())
    }

    /// Adds a result, which is row-major. An elementwise function's result is laid out as the first input
    /// of its shape is, apart from an input that is itself broadcast.
    #[inline(always)]
    fn allocate(self, dtype: DType, shape: &[usize], fresh: &mut PerTensor<Fresh>) -> Result<()> {
        let inputs = &self.inputs[..self.function.reads];
        if let Some(first) = inputs[0]
            && first.is_contiguous()
            && first.dtype() == dtype
            && first.shape().iter().eq(shape)
        {
            // SAFETY: the input is contiguous. A `Fresh` is never read, and gives its tensor up only
            // once it has been written.
            fresh.push(Fresh(unsafe { first.allocate_another() }?));
            return Ok(());
        }
        let is_strided = |input: &Option<&Tensor>| input.is_some_and(|it| !it.is_contiguous());
        let is_model = |input: &&&Tensor| input.shape() == shape && !input.strides().contains(&0);
        let mut model = None;
        if self.function.is_elementwise() && inputs.iter().any(is_strided) {
            model = inputs.iter().flatten().find(is_model);
        }
        // SAFETY: a `Fresh` is never read, and gives its tensor up only once it has been written.
        let tensor = unsafe {
            match model.map(|model| model.strides()) {
                None => Tensor::allocate(shape, dtype, Packing::Packed, Fill::Uninit),
                model => Tensor::build_like(shape, model, (dtype, Fill::Uninit), |_| ()),
            }
        };
        fresh.push(Fresh(tensor?));
        Ok(())
    }

    /// Writes the results to `out`, which is in host memory and may overlap the inputs.
    pub fn write(self, out: &[&Tensor]) -> Result<()> {
        let instance = self.instance()?;
        self.check_out(instance, out)?;
        let is_in_the_way = |(at, out): (usize, &&Tensor)| {
            self.inputs.iter().enumerate().any(|(input, tensor)| {
                tensor.is_some_and(|it| {
                    it.overlaps(out) && !replaces(self.function, (at, out), (input, it))
                })
            })
        };
        if !out.iter().enumerate().any(is_in_the_way) {
            let destinations: PerTensor<_> = out.iter().copied().map(Destination::Tensor).collect();
            return self.run_outlined(instance, &destinations);
        }
        check_disjoint(out)?;
        let mut places = out.iter();
        self.make(instance, self.index_dtypes(out), |result| {
            places.next().map_or(Ok(()), |out| out.copy_from(&result))
        })
    }

    /// Runs a backward function, whose results are summed to the shapes that they have.
    #[cfg(test)]
    pub fn write_gradients(self, out: &[Destination<'_>]) -> Result<()> {
        self.run_outlined(self.instance()?, out)
    }

    /// Runs a derivative function, and gives `keep` each gradient that is wanted, in new host memory.
    pub fn make_gradients<E: From<Error>>(
        self,
        outlines: &[Outline],
        mut keep: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        let function = self.function;
        let instance = self.instance()?;
        let mut fresh = PerTensor::new();
        for (at, outline) in (function.reads..).zip(outlines) {
            let dtype = function.dtype(instance, at, DType::INT64);
            if outline.is_wanted {
                self.allocate(dtype, &outline.shape, &mut fresh)?;
            }
        }
        let mut wanted = fresh.iter();
        let mut destinations = PerTensor::new();
        for outline in outlines {
            let gradient = if outline.is_wanted { wanted.next() } else { None };
            destinations
                .push(gradient.map_or(Destination::Unwanted(&outline.shape), Destination::Fresh));
        }
        self.run_outlined(instance, &destinations)?;
        drop(destinations);
        fresh.drain(..).try_for_each(|Fresh(written)| keep(written))
    }

    #[inline(never)]
    fn run_outlined(self, instance: &Instance, out: &[Destination<'_>]) -> Result<()> {
        self.run(instance, out)
    }

    /// Unless it fails, every destination has been written.
    #[inline(always)]
    fn run(self, instance: &Instance, out: &[Destination<'_>]) -> Result<()> {
        let Self { definition, function, inputs, scalars, launcher } = self;
        assert!((inputs.len(), out.len()) == (function.reads, function.outputs().len()));
        let mut operands = PerTensor::new();
        let mut borrows = PerTensor::new();
        // A bit for each result that replaces an input.
        let mut overwriting = 0_u32;
        for (at, &input) in inputs.iter().enumerate() {
            operands.push(input.map(|input| Operand::of(input, Role::Read)));
            let Some(input) = input else { continue };
            let mut is_replaced = false;
            for (result, destination) in out.iter().enumerate() {
                if let Destination::Tensor(out) = destination
                    && replaces(function, (result, out), (at, input))
                {
                    is_replaced = true;
                    overwriting |= 1 << result;
                }
            }
            // The borrow of a result covers an input that it replaces.
            if !is_replaced {
                let name = function.tensors[at].name;
                borrows
                    .push(input.borrow(Access::Read).map_err(|error| about_argument(name, error))?);
            }
        }
        for (at, destination) in out.iter().enumerate() {
            operands.push(Some(match *destination {
                Destination::Fresh(Fresh(tensor)) => Operand::of(tensor, Role::Write),
                Destination::Tensor(tensor) => {
                    let borrow = tensor.borrow(Access::Write);
                    borrows.push(borrow.map_err(|error| about_argument("out", error))?);
                    let is_read = overwriting >> at & 1 == 1;
                    Operand::of(tensor, if is_read { Role::Overwrite } else { Role::Write })
                }
                Destination::Unwanted(_) if function.is_optional(function.reads + at) => {
                    operands.push(None);
                    continue;
                }
                Destination::Unwanted(shape) => {
                    let dtype = function.dtype(instance, function.reads + at, DType::INT64);
                    Operand::discarded(dtype, shape)
                }
            }));
        }
        // SAFETY: each tensor is fresh, or is borrowed in host memory. The borrows prove that a
        // result shares memory with nothing but the inputs that it replaces.
        unsafe { host::run((definition, function), instance, &operands, scalars, launcher) }
    }
}

/// Whether the result with that index goes to `out` exactly where an input is, core for core.
pub(crate) fn replaces(
    function: &Function,
    (result, out): (usize, &Tensor),
    (at, input): (usize, &Tensor),
) -> bool {
    let result = &function.outputs()[result];
    (input.data_ptr(), input.dtype()) == (out.data_ptr(), out.dtype())
        && (input.shape(), input.strides()) == (out.shape(), out.strides())
        && function.tensors[at].core.len() == result.core.len()
        // A sum is stored while other calls still read.
        && !result.is_gradient()
}
