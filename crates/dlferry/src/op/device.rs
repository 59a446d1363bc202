//! Runs a function's CUDA body on device memory that is given, results included.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::block::panicked;
use super::definition::{Function, Length, MAX_AXES, Number, ScalarParameter};
use super::shapes::{Arithmetic, Plain};
use crate::cuda::{DeviceView, DeviceViewMut};
use crate::element::checked_dtype;
use crate::error::{Error, Result, bail, error};
use crate::{DType, Element};

/// A dense, row-major array on the stream's device.
#[derive(Clone, Copy)]
pub(crate) struct DeviceArray<'a> {
    pub address: u64,
    pub dtype: DType,
    pub shape: &'a [usize],
}

/// The arguments of one call, whose shapes have been checked.
pub struct DeviceCall<'a> {
    arrays: &'a [Option<DeviceArray<'a>>],
    reads: usize,
    scalars: &'a [Number],
    stream: &'a Arc<CudaStream>,
}

impl<'a> DeviceCall<'a> {
    /// The stream to queue work on.
    #[inline]
    pub fn stream(&self) -> &'a Arc<CudaStream> {
        self.stream
    }

    /// One of the function's scalars.
    #[inline]
    pub fn scalar(&self, index: usize) -> Number {
        self.scalars[index]
    }

    /// `None` unless the array is there, has elements of `T`, and is written or not as said.
    #[inline]
    fn view<T: Element>(&self, at: usize, is_written: bool) -> Option<DeviceView<'a, T>> {
        let DeviceArray { address, dtype, shape } = self.arrays[at]?;
        let suits = dtype == checked_dtype::<T>() && is_written == (at >= self.reads);
        // SAFETY: the promise of `run`'s caller.
        suits.then(|| unsafe { DeviceView::new(address, shape, self.stream) })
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
        // SAFETY: it is a result, for which `run`'s caller has promised that.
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

/// Queues the work of the first body that takes these dtypes. `lengths` are the scalars that the
/// lengths of cores refer to, which are the forward function's.
///
/// # Safety
/// Work that is queued on `stream` must be able to read each array, and to write each result,
/// which nothing else may reach. The stream's device must be current.
#[inline]
pub(crate) unsafe fn run(
    (function, lengths): (&Function, &[ScalarParameter]),
    arrays: &[Option<DeviceArray<'_>>],
    scalars: &[Number],
    stream: &Arc<CudaStream>,
) -> Result<()> {
    function.check_scalars(scalars)?;
    let scalar = |index: usize| {
        let own = function.scalars.iter().position(|it| it.name == lengths[index].name)?;
        Some(scalars[own].integer() as usize)
    };
    check(function, arrays, &scalar)?;
    let shapes = arrays.iter().map(|array| array.map(|it| it.shape));
    for (at, array) in arrays.iter().enumerate().skip(function.reads) {
        let Some(result) = array else { continue };
        function.check_room_for_indices(at, result.dtype, shapes.clone())?;
    }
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

/// A kernel trusts the signature, and the frameworks let anyone call a function with any shapes.
#[inline]
fn check(
    function: &Function,
    arrays: &[Option<DeviceArray<'_>>],
    scalar: &dyn Fn(usize) -> Option<usize>,
) -> Result<()> {
    let mut leading = None;
    let mut axes = [None; MAX_AXES];
    let present =
        || function.tensors.iter().zip(arrays).filter_map(|(it, array)| Some((it, (*array)?)));
    let misfit = |name: &str, array: DeviceArray<'_>| {
        error!(Shape, "'{name}' cannot be {}{:?} in this call", array.dtype, array.shape)
    };
    for (tensor, array) in present() {
        let rank = array.shape.len().checked_sub(tensor.core.len());
        let (own, core) = array.shape.split_at(rank.ok_or_else(|| misfit(tensor.name, array))?);
        if !leading.get_or_insert(own).iter().eq(own) {
            return Err(misfit(tensor.name, array));
        }
        if !array.shape.contains(&0) && array.address % array.dtype.itemsize() as u64 != 0 {
            bail!(Layout, "'{}' is misaligned for {}; pass a copy", tensor.name, array.dtype);
        }
        for (length, &len) in tensor.core.iter().zip(core) {
            if let Length::Axis(name) = *length {
                axes[name].get_or_insert(len);
            }
        }
    }
    for (tensor, array) in present() {
        for (length, &len) in tensor.core.iter().rev().zip(array.shape.iter().rev()) {
            if value(length, &axes, scalar).is_some_and(|expected| expected != len) {
                return Err(misfit(tensor.name, array));
            }
        }
    }
    Ok(())
}

/// `None` if it depends on something that the function does not take.
fn value(
    length: &Length,
    axes: &[Option<usize>],
    scalar: &dyn Fn(usize) -> Option<usize>,
) -> Option<usize> {
    match *length {
        Length::Literal(len) => Some(len),
        Length::Axis(name) => axes[name],
        Length::Scalar(index) => scalar(index),
        Length::Computed(a, operation, b) => {
            let a = value(a, axes, scalar)?;
            let b = value(b, axes, scalar)?;
            // No axis is that long.
            Some(Plain.apply(&a, operation, &b).unwrap_or(usize::MAX))
        }
    }
}

#[cold]
fn no_body(function: &Function, arrays: &[Option<DeviceArray<'_>>]) -> Error {
    if function.cuda.is_empty() {
        return error!(
            Unsupported,
            "its backward function has no CUDA body; give it one with #[backward(cuda = ...)]"
        );
    }
    let pairs = function.tensors.iter().zip(arrays);
    let given: Vec<_> = pairs
        .filter_map(|(it, array)| Some(format!("'{}' of {}", it.name, (*array)?.dtype)))
        .collect();
    let given = given.join(", ");
    error!(DType, "no CUDA body takes {given}; cast the inputs, or move them to the CPU")
}
