//! The totals that workers keep for the gradient of a broadcast input, and adding them up.

use dlferry_kernel::launch::{AXES, Holding};

use super::crew::Crew;
use super::{ALIGNED, Run, Sweep};
use crate::DType;
use crate::error::Result;
use crate::op::gpu::array::Array;
use crate::op::gpu::binding::Bound;
use crate::op::gpu::plan::Plan;
use crate::op::gpu::transfer::Link;

/// The totals that the workers keep for one place.
pub(super) struct Totals {
    pub tensor: usize,
    pub dtype: DType,
    pub address: usize,
    pub pitch: usize,
    /// Their offset in shared memory, or 0.
    pub shared: usize,
}

impl Sweep<'_> {
    /// The totals that the sweep needs, which have no memory yet.
    pub(super) fn totals(&self) -> Vec<Totals> {
        let mut all = Vec::new();
        for (lodged, parameter) in
            self.binding.parameters.iter().zip(&self.binding.interface.parameters)
        {
            let is_summed =
                |&&tensor: &&usize| self.tensors[tensor].is_some_and(|it| it.summed != 0);
            for &tensor in lodged.tensors.iter().flatten().filter(is_summed) {
                let is_double =
                    parameter.unit == size_of::<f64>() || parameter.holding == Holding::Accumulator;
                let dtype = if is_double { DType::FLOAT64 } else { DType::FLOAT32 };
                let values =
                    if self.is_of_packs() { self.width } else { lodged.len * parameter.units };
                all.push(Totals {
                    tensor,
                    dtype,
                    address: 0,
                    pitch: values * dtype.itemsize(),
                    shared: 0,
                });
            }
        }
        all
    }

    /// Sums the workers' totals into their tensor.
    pub(super) fn add_up(&self, totals: &Totals, crew: &Crew, plan: &mut Plan) -> Result<()> {
        let Some(Bound { array, .. }) = self.tensors[totals.tensor] else { return Ok(()) };
        let mut summed = Vec::new();
        let mut kept = Vec::new();
        // The totals are row-major, so each axis steps over all those that are listed before it.
        let mut from = totals.dtype.itemsize() as isize;
        let mut list = |len: usize, to: Option<isize>| {
            if to.is_some() { &mut kept } else { &mut summed }.push(Link {
                len,
                from,
                to: to.unwrap_or(0),
            });
            from *= len as isize;
        };
        array.core().iter().rev().for_each(|axis| list(axis.len, Some(axis.stride)));
        let stride = |run: &Run| (!run.is_summed).then(|| run.strides[totals.tensor]);
        if self.is_of_packs() {
            list(self.width, stride(&self.runs[0]).map(|stride| stride / self.width as isize));
        }
        let (runs, outer) = self.runs.split_at(self.runs.len().min(AXES));
        if runs[0].is_summed {
            list(crew.parts, None);
        }
        runs.iter().filter(|run| !run.is_summed).for_each(|run| list(run.len, stride(run)));
        if !runs[0].is_summed {
            list(crew.parts, None);
        }
        outer.iter().for_each(|run| list(run.len, stride(run)));
        plan.sum((totals.address, totals.dtype), (array.address, array.dtype), summed, kept)
    }
}

/// Zeroes a gradient that is the sum over no calls.
pub(in crate::op::gpu) fn sum_of_nothing(array: &Array, plan: &mut Plan) -> Result<()> {
    let kept =
        array.axes.iter().map(|axis| Link { len: axis.len, from: 0, to: axis.stride }).collect();
    plan.sum(
        (ALIGNED, DType::FLOAT32),
        (array.address, array.dtype),
        vec![Link { len: 0, from: 0, to: 0 }],
        kept,
    )
}
