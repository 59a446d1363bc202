//! Indices, shapes and axes as Python spells them.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PySlice, PyTuple};

use crate::Tensor;
use crate::error::bail;
use crate::python::interp::values::{integers, per_axis, qualified_name};

/// A position that counts from the end if it is negative.
fn position(index: i128, length: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + length as i128 } else { index })
        .ok()
        .filter(|at| *at < length)
}

/// The integers of `f(2, 3)` or of `f((2, 3))`.
pub(super) fn spread_or_listed(
    first: &Bound<'_, PyAny>,
    more: &Bound<'_, PyTuple>,
) -> PyResult<Vec<i128>> {
    if more.is_empty() {
        return integers(first);
    }
    Ok([vec![first.extract()?], per_axis(more)?].concat())
}

pub(super) fn permute(tensor: &Tensor, axes: &[i128]) -> PyResult<Tensor> {
    let ndim = tensor.ndim();
    let known: Option<Vec<usize>> = axes.iter().map(|&axis| position(axis, ndim)).collect();
    let Some(known) = known else {
        bail!(Argument, "expected each axis of a {ndim}-D tensor once, got {axes:?}");
    };
    Ok(tensor.permute(known)?)
}

/// NumPy's basic indexing: integers, slices, one `...` and `None`. The result is a view.
pub(super) fn get(tensor: &Tensor, index: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let items: Vec<_> = index
        .cast::<PyTuple>()
        .map_or_else(|_| vec![index.clone()], |items| items.iter().collect());
    let ellipses = items.iter().filter(|item| item.is_instance_of::<PyEllipsis>()).count();
    let consumed = items.iter().filter(|item| !item.is_none()).count() - ellipses;
    if ellipses > 1 {
        bail!(Index, "an index can have only one ellipsis");
    }
    let Some(skipped) = tensor.ndim().checked_sub(consumed) else {
        bail!(Index, "too many indices for {tensor}: got {consumed}")
    };
    let mut view = tensor.clone();
    let mut axis = 0;
    for item in &items {
        if item.is_instance_of::<PyEllipsis>() {
            axis += skipped;
        } else if item.is_none() {
            let (before, after) = view.shape().split_at(axis);
            view = view.reshape_view([before, &[1], after].concat())?;
            axis += 1;
        } else if let Ok(slice) = item.cast::<PySlice>() {
            view = sliced(&view, axis, slice)?;
            axis += 1;
        } else {
            let index = integer(item)?;
            let length = view.shape()[axis];
            let Some(at) = position(index, length) else {
                bail!(Index, "index {index} is out of bounds for an axis of length {length}");
            };
            view = view.select(axis, at)?;
        }
    }
    Ok(view)
}

fn integer(item: &Bound<'_, PyAny>) -> PyResult<i128> {
    // NumPy reads a boolean as a mask, so taking it as 0 or 1 would mislead.
    match item.extract() {
        Ok(index) if !item.is_instance_of::<PyBool>() => Ok(index),
        _ => {
            let got = qualified_name(&item.get_type());
            bail!(Index, "expected integers, slices, ... and None in an index, got {got}")
        }
    }
}

fn sliced(tensor: &Tensor, axis: usize, slice: &Bound<'_, PySlice>) -> PyResult<Tensor> {
    let length = tensor.shape()[axis];
    let picked = slice.indices(length as isize)?;
    let first = picked.start as usize;
    let step = picked.step.unsigned_abs();
    let Some(reach) = picked.slicelength.checked_sub(1).map(|steps| steps * step) else {
        return Ok(tensor.slice(axis, ..0)?);
    };
    Ok(if picked.step > 0 {
        tensor.slice_step(axis, first..=first + reach, step)?
    } else {
        tensor.slice_step(axis, first - reach..=first, step)?.flip(axis)?
    })
}
