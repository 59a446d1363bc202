//! Calls an operator on small arrays without making a `Tensor` of each.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::call::{PerTensor, plan};
use super::definition::{Definition, Number};
use super::dense::{self, Dense};
use crate::borrow::{Access, Claim};
use crate::engine::batch::is_large;
use crate::storage::Fill;
use crate::tensor::Descriptor;
use crate::{DType, Error, Packing, Tensor};

const MOST_AXES: usize = 6;

/// A small, row-major array in host memory, borrowed for reading.
pub(crate) struct Small<'a> {
    data: *mut u8,
    dtype: DType,
    ndim: u8,
    shape: [usize; MOST_AXES],
    _claim: Claim,
    memory: PhantomData<&'a [u8]>,
}

impl Small<'_> {
    /// `None` for any other array, or one that cannot be borrowed.
    ///
    /// # Safety
    /// If the description is valid, the memory must be as it says for the result's lifetime.
    #[inline(always)]
    pub unsafe fn new(given: &Descriptor<'_>) -> Option<Self> {
        let mut shape = [0; MOST_AXES];
        let mut strides = [0; MOST_AXES];
        let ndim = given.shape.len();
        let axes = (shape.get_mut(..ndim)?, &mut strides[..ndim]);
        given.device.is_host().then_some(())?;
        let (data, extent, _claim) = given.claim(axes, 1, Access::Read).ok()?;
        let dtype = given.dtype;
        let ndim = ndim as u8;
        let memory = PhantomData;
        let suits = extent.contiguous && !is_large(extent.len);
        suits.then_some(Self { data, dtype, ndim, shape, _claim, memory })
    }

    #[inline]
    fn dense(&self) -> Dense<'_> {
        Dense { data: self.data, dtype: self.dtype, shape: &self.shape[..self.ndim.into()] }
    }
}

/// Gives `keep` each result, as `Call::make` does. `false` if the call needs a plan after all.
#[inline(always)]
pub(crate) fn make<E: From<Error>>(
    definition: &Definition,
    inputs: &[Option<Small<'_>>],
    scalars: &[Number],
    mut keep: impl FnMut(Tensor) -> Result<(), E>,
) -> Result<bool, E> {
    let mut results = PerTensor::new();
    let mut tensors = PerTensor::new();
    for input in &inputs[..definition.forward.reads] {
        tensors.push(input.as_ref().map(Small::dense));
    }
    let outlines = tensors.iter().map(|input| input.map(|it| (it.dtype, it.shape)));
    let instance = plan(definition, outlines, scalars, DType::INT64, |_, dtype, shape| {
        // SAFETY: it is handed out only once `dense::run` has written it.
        results.push(unsafe { Tensor::allocate(shape, dtype, Packing::Packed, Fill::Uninit) }?);
        Ok(())
    })?;
    for result in &results {
        tensors.push(Some(Dense {
            data: result.data_ptr(),
            dtype: result.dtype(),
            shape: result.shape(),
        }));
    }
    // SAFETY: the inputs are borrowed, and the results are ours alone.
    let Some(outcome) = (unsafe { dense::run((&definition.forward, instance), &tensors, scalars) })
    else {
        return Ok(false);
    };
    outcome?;
    drop(tensors);
    while !results.is_empty() {
        keep(results.remove(0))?;
    }
    Ok(true)
}
