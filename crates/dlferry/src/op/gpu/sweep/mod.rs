//! Plans the launches that make every call once.
//!
//! The gradient of a broadcast input is summed along some leading axes. Each worker then takes calls that
//! differ only along those axes, and adds to totals of its own. A transfer adds up the workers' totals in a
//! fixed order. Gradients that are summed along different axes each need a *sweep* of their own.
//!
//! | Part | Job |
//! |---|---|
//! | this file | order and join the leading axes, and choose the kernel |
//! | `crew` | how many workers there are, and how many threads each has |
//! | `totals` | the workers' totals, and adding them up |
//! | `launches` | the memory and the argument of each launch |

mod crew;
mod launches;
mod totals;

use dlferry_kernel::launch::Kind;
use dlferry_kernel::memory::Format;

pub(super) use totals::sum_of_nothing;

use super::binding::{Binding, Bound};
use super::kernels::Kernel;
use super::plan::Plan;
use crate::error::Result;
use crate::op::host::PerTensor;

/// An address for a core that has no values. A slice needs one that is aligned and is not null.
const ALIGNED: usize = 256;
/// The most that the workers' rooms take in the workspace, unless one worker needs more. Totals have as much.
const ROOM_BYTES: usize = 256 << 20;
/// From so many single values on, a ragged end is worth a launch of its own, so that the rest go in packs.
const MANY_VALUES: usize = 1 << 16;

/// Some leading axes that follow each other in every tensor.
#[derive(Clone)]
struct Run {
    len: usize,
    is_summed: bool,
    /// In bytes, for each tensor.
    strides: PerTensor<isize>,
}

/// The calls of one launch, or of several if there are too many axes.
#[derive(Clone)]
pub(super) struct Sweep<'a> {
    binding: &'a Binding,
    kernel: &'static Kernel,
    /// The tensors that take part.
    tensors: PerTensor<Option<&'a Bound>>,
    /// The bytes from the start of each tensor to the first call's core.
    offsets: PerTensor<isize>,
    /// Innermost first. The summed ones stand together, before the others or after them.
    runs: Vec<Run>,
    /// The values in a pack, or 1.
    width: usize,
}

impl<'a> Sweep<'a> {
    /// The sweep for the results that are summed along the axes of `summed`. The first also writes the
    /// results that are not summed.
    pub fn new(binding: &'a Binding, kernel: &'static Kernel, summed: u64, is_first: bool) -> Self {
        let takes_part =
            |it: &&Bound| !it.is_written || it.summed == summed || it.summed == 0 && is_first;
        let tensors: PerTensor<_> =
            binding.tensors.iter().map(|it| it.as_ref().filter(takes_part)).collect();
        let run = |(back, &len): (usize, &usize)| Run {
            len,
            is_summed: summed >> back & 1 == 1,
            strides: tensors
                .iter()
                .map(|it| it.map_or(0, |it| it.array.leading_axis(back).stride))
                .collect(),
        };
        let mut runs: Vec<_> =
            binding.leading.iter().enumerate().filter(|(_, len)| **len != 1).map(run).collect();
        let is_innermost_summed = runs.first().is_some_and(|run| run.is_summed);
        runs.sort_by_key(|run| run.is_summed != is_innermost_summed);
        runs.dedup_by(|outer, inner| {
            let mut strides = outer.strides.iter().zip(&inner.strides);
            let follows = outer.is_summed == inner.is_summed
                && strides.all(|(&outer, &own)| outer == own.wrapping_mul(inner.len as isize));
            inner.len *= if follows { outer.len } else { 1 };
            follows
        });
        Self {
            binding,
            kernel,
            offsets: tensors.iter().map(|_| 0).collect(),
            tensors,
            runs,
            width: 1,
        }
    }

    /// Plans the sweep, with the kernel for packs as far as the tensors allow. Its generic ones have `format`.
    pub fn plan(
        mut self,
        packs: Option<&'static Kernel>,
        format: Format,
        plan: &mut Plan,
    ) -> Result<()> {
        let Some(packs) = packs else { return self.launch(plan) };
        let width = packs.interface.pack_width(format);
        if !self.holds_packs(width, format) {
            return self.launch(plan);
        }
        if packs.interface.kind == Kind::Values {
            let Run { len, is_summed, .. } = self.runs[0];
            if len % width != 0 {
                if self.runs.len() > 1 || is_summed || len < MANY_VALUES {
                    return self.launch(plan);
                }
                let mut end = self.clone();
                end.runs[0].len = len % width;
                end.offsets = end.runs[0]
                    .strides
                    .iter()
                    .map(|stride| stride * (len - len % width) as isize)
                    .collect();
                end.launch(plan)?;
            }
            self.runs[0].len /= width;
            self.runs[0].strides.iter_mut().for_each(|stride| *stride *= width as isize);
        }
        Self { kernel: packs, width, ..self }.launch(plan)
    }

    /// Whether every tensor that the kernel would move in packs has them, aligned.
    fn holds_packs(&self, width: usize, format: Format) -> bool {
        let interface = self.binding.interface;
        let holds = |at: usize, tensor: usize, bound: &Bound| {
            let parameter = interface.parameters[at];
            let unit = parameter.stored_unit(format);
            let bytes = (width * unit).min(16);
            let array = &bound.array;
            let is_aligned = |runs: &[Run]| {
                array.address.is_multiple_of(bytes)
                    && runs.iter().all(|run| run.strides[tensor] % bytes as isize == 0)
            };
            bound.summed != 0
                || array.dtype.itemsize() == unit
                    && match (interface.kind, &self.runs[..]) {
                        (Kind::Values, [first, rest @ ..]) => match first.strides[tensor] {
                            0 => !bound.is_written,
                            stride => stride == unit as isize && is_aligned(rest),
                        },
                        (_, runs) => array.core_step(unit) == Some(1) && is_aligned(runs),
                    }
        };
        let mut parameters =
            self.binding.parameters.iter().enumerate().filter(|(at, _)| interface.is_in_packs(*at));
        (interface.kind == Kind::Rows || !self.runs.is_empty())
            && parameters.all(|(at, lodged)| {
                let mut tensors = lodged.tensors.iter().flatten();
                (interface.kind == Kind::Values || lodged.len % width == 0)
                    && tensors.all(|&tensor| {
                        self.tensors[tensor].is_none_or(|bound| holds(at, tensor, bound))
                    })
            })
    }

    /// Whether each call of the schedule stands for a pack of calls.
    fn is_of_packs(&self) -> bool {
        self.width > 1 && self.binding.interface.kind == Kind::Values
    }
}
