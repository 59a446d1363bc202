//! Runs a function's CUDA body on device memory that is given, results included.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::Element;
use crate::cuda::{DeviceView, DeviceViewMut};
use crate::element::checked_dtype;
use crate::error::{Error, Result, bail, error};
use crate::op::block::panicked;
use crate::op::definition::{Definition, Function, ScalarValue};
use crate::op::host::{Operand, PerTensor};
use crate::op::shapes::{Lengths, Plain, Shapes};

/// The arguments of one call, whose shapes have been checked.
pub struct DeviceCall<'a> {
    arrays: &'a [Option<Operand<'a>>],
    reads: usize,
    scalars: &'a [ScalarValue],
    stream: &'a Arc<CudaStream>,
}

impl<'a> DeviceCall<'a> {
    /// The stream to queue work on.
    #[inline]
    pub fn stream(&self) -> &'a Arc<CudaStream> {
        self.stream
    }

    /// The function's scalars.
    #[inline]
    pub fn scalars(&self) -> &'a [ScalarValue] {
        self.scalars
    }

    /// `None` if the array is absent, has another dtype, or differs in whether it is written.
    #[inline]
    fn view<T: Element>(&self, at: usize, is_written: bool) -> Option<DeviceView<'a, T>> {
        let Operand { data, dtype, shape, .. } = self.arrays[at]?;
        let suits = dtype == checked_dtype::<T>() && is_written == (at >= self.reads);
        // SAFETY: only `run` makes a call. Its caller promises that work on the stream can read the
        // array, and it has checked that the array is row-major.
        suits.then(|| unsafe { DeviceView::new(data.addr() as u64, shape, self.stream) })
    }
}

/// A type that a CUDA body can take for a tensor.
#[diagnostic::on_unimplemented(
    message = "a CUDA body takes a tensor as `DeviceView<'_, T>`, or as `DeviceViewMut<'_, T>` if \
               it is written, or as an `Option` of one; not as `{Self}`"
)]
pub trait DeviceParameter<'a>: Sized {
    /// Whether it is a result.
    const IS_WRITTEN: bool;
    /// Whether it can be left out.
    const IS_OPTIONAL: bool = false;

    /// `None` if the call's tensor is of another dtype.
    fn lend(call: &DeviceCall<'a>, at: usize) -> Option<Self>;
}

impl<'a, T: Element> DeviceParameter<'a> for DeviceView<'a, T> {
    const IS_WRITTEN: bool = false;

    #[inline]
    fn lend(call: &DeviceCall<'a>, at: usize) -> Option<Self> {
        call.view(at, false)
    }
}

impl<'a, T: Element> DeviceParameter<'a> for DeviceViewMut<'a, T> {
    const IS_WRITTEN: bool = true;

    #[inline]
    fn lend(call: &DeviceCall<'a>, at: usize) -> Option<Self> {
        // SAFETY: the array is a result, and the caller of `run` promises that work on the stream can
        // write a result, and that nothing else reaches it.
        call.view(at, true).map(|view| unsafe { view.into_mut() })
    }
}

impl<'a, P: DeviceParameter<'a>> DeviceParameter<'a> for Option<P> {
    const IS_WRITTEN: bool = P::IS_WRITTEN;
    const IS_OPTIONAL: bool = true;

    #[inline]
    fn lend(call: &DeviceCall<'a>, at: usize) -> Option<Self> {
        if call.arrays[at].is_none() { Some(None) } else { P::lend(call, at).map(Some) }
    }
}

/// Lends a tensor as the type that the body takes, which must agree with the function's own.
#[inline]
pub fn lend<'a, P: DeviceParameter<'a>, const IS_WRITTEN: bool, const IS_OPTIONAL: bool>(
    call: &DeviceCall<'a>,
    at: usize,
) -> Option<P> {
    const {
        assert!(
            P::IS_WRITTEN == IS_WRITTEN && P::IS_OPTIONAL == IS_OPTIONAL,
            "a CUDA body takes `DeviceViewMut` just where its function writes, and an `Option` \
             just where that takes one"
        );
    }
    P::lend(call, at)
}

/// Queues the work of the first body that takes these dtypes.
///
/// # Safety
/// Work that is queued on `stream` must be able to read each array, and to write each result,
/// which nothing else may reach. The stream's device must be current.
#[inline]
pub(crate) unsafe fn run(
    definition: &Definition,
    function: &Function,
    arrays: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
    stream: &Arc<CudaStream>,
) -> Result<()> {
    check(definition, function, arrays, scalars)?;
    // A launch of no blocks would be an error.
    if arrays[function.reads..].iter().flatten().all(|result| result.shape.contains(&0)) {
        return Ok(());
    }
    let call = DeviceCall { arrays, reads: function.reads, scalars, stream };
    for body in function.cuda {
        if catch_unwind(AssertUnwindSafe(|| body(&call))).map_err(panicked)?? {
            // cudarc keeps some errors for later.
            return Ok(stream.context().check_err()?);
        }
    }
    Err(no_body(function, arrays))
}

/// Checks all that a kernel takes on trust. The frameworks let anyone call a function with any
/// shapes, and a subclass or a mode can replace their copies and their allocators.
#[inline]
fn check(
    definition: &Definition,
    function: &Function,
    arrays: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
) -> Result<()> {
    let given: PerTensor<_> = arrays.iter().map(|array| array.map(|it| it.shape)).collect();
    let scalar = &|index: usize| Ok(scalars[index].integer() as usize);
    let shapes = Shapes { definition, function, arithmetic: &Plain, given: &given, scalar };
    let mut leading = None;
    for (at, (tensor, array)) in function.tensors.iter().zip(arrays).enumerate() {
        let Some(Operand { data, dtype, shape, strides, .. }) = *array else { continue };
        let own = tensor.leading(shape);
        if !leading.get_or_insert(own).iter().eq(own) {
            bail!(Shape, "'{}' cannot be {dtype}{shape:?} in this call", tensor.name);
        }
        if strides.is_some() {
            bail!(
                Malformed,
                "asked for a contiguous {dtype}{shape:?}, the framework gave a strided one"
            );
        }
        if !shape.contains(&0) && data.addr() % dtype.itemsize() != 0 {
            bail!(Layout, "'{}' is misaligned for {dtype}; pass a copy", tensor.name);
        }
        shapes.check_room_for_indices(at, dtype)?;
    }
    shapes.check(&mut Lengths::new())
}

#[cold]
fn no_body(function: &Function, arrays: &[Option<Operand<'_>>]) -> Error {
    let pairs = function.tensors.iter().zip(arrays);
    let given: Vec<_> = pairs
        .filter_map(|(it, array)| Some(format!("'{}' of {}", it.name, (*array)?.dtype)))
        .collect();
    let given = given.join(", ");
    error!(DType, "no CUDA body takes {given}; cast the inputs, or move them to the CPU")
}
