//! The one place that decides between sharing and copying. `explain` prints a plan, and every
//! conversion runs a plan.

use pyo3::prelude::*;

use super::narrowing;
use super::obstacle::{self, Obstacle};
use crate::engine::{Conversion, Mode};
use crate::error::{Result, bail};
use crate::layout::sort_axes;
use crate::python::frameworks::accepts::{Accepts, Devices};
use crate::python::interp::detach::{copy_on_device, detach_if_large, to_device};
use crate::python::protocol::Import;
use crate::tensor::expect_host;
use crate::{CopyMode, DType, Device, Packing, Tensor};

/// What a caller asks of a conversion.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The dtype to cast to.
    pub dtype: Option<DType>,
    /// The device to move to.
    pub device: Option<Device>,
    /// Whether the result must be row-major.
    pub contiguous: bool,
    /// Whether the result may, or must, be a copy.
    pub copy: CopyMode,
    /// Whether a cast clamps.
    pub saturate: bool,
    /// Whether a cast that does not clamp fails instead of losing a value.
    pub checks_values: bool,
    /// Whether the caller knows that nothing else will read or write the source's memory.
    pub is_private: bool,
    /// Whether 64-bit values become 32-bit ones for a target that lacks them.
    pub narrow: bool,
    /// Whether the caller has `dtype=` and `narrow=`, so that an error may advise them.
    pub has_keywords: bool,
}

/// The steps from an import to a tensor that a consumer can share, in the order in which they run.
pub(crate) struct Plan<'a> {
    accepts: &'a Accepts,
    /// Why the import itself gives a copy.
    import_copy: Option<&'static str>,
    relocation: Option<Relocation>,
    /// Whether to view the values with another number of them in an element.
    regroup: bool,
    /// Why a copy in this dtype and packing is made.
    copy: Option<Obstacle>,
    dtype: DType,
    packing: Packing,
    mode: Mode,
    /// The 64-bit dtype that was wanted, if the cast is made because the consumer lacks it.
    narrowed_from: Option<DType>,
    keeps_given_strides: bool,
    /// Why the consumer then copies for itself.
    consumer_copy: Option<&'static str>,
}

#[derive(Clone, Copy)]
struct Relocation {
    from: Device,
    to: Device,
    copies: bool,
    was_asked_for: bool,
}

impl<'a> Plan<'a> {
    /// # Errors
    /// If the conversion is impossible, or needs a copy that the request rules out.
    pub(crate) fn new(import: &Import, accepts: &'a Accepts, request: &Request) -> Result<Self> {
        let tensor = import.outline();
        let import_copy = import.reason_to_copy(request.copy)?;
        let wanted = request.dtype.unwrap_or(tensor.dtype());
        let narrowed = narrowing::narrowed(wanted, accepts, request)?;
        let relocation = Relocation::of(tensor, accepts, request.device)?;
        let on_host = relocation.map_or(tensor.device(), |step| step.to).is_host();
        let is_moved = relocation.is_some_and(|step| step.copies);
        // A copy by the import or to another device gives row-major, aligned and writable memory.
        let is_fresh = import.is_unshareable() || is_moved;

        let (dtype, mut packing) = spelling(tensor, narrowed.unwrap_or(wanted), accepts, request)?;
        let needs_padded_copy = on_host && accepts.padded_copies.contains(&dtype);
        if needs_padded_copy {
            packing = Packing::Padded;
        }
        let has_other_lanes = dtype != tensor.dtype() && dtype.lane() == tensor.dtype().lane();
        if has_other_lanes {
            tensor.shape_as(dtype)?;
        }
        let regroup = has_other_lanes
            && tensor.packing() == Packing::Packed
            && (is_fresh || tensor.is_contiguous());
        let consumer_copy = accepts.copies_host.filter(|_| on_host && !tensor.is_empty());

        let obstacle = if dtype.lane() != tensor.dtype().lane() {
            Some(Obstacle::Cast(tensor.dtype(), dtype))
        } else if has_other_lanes != regroup || packing != tensor.packing() {
            Some(Obstacle::Packing)
        } else if tensor.is_empty() {
            None
        } else if needs_padded_copy {
            Some(Obstacle::Packing)
        } else if is_fresh {
            None
        } else if request.contiguous && !tensor.is_contiguous() {
            Some(Obstacle::NotContiguous)
        } else {
            let needs_a_look = accepts.needs_clean_bools && dtype == DType::BOOL && on_host;
            let is_private =
                request.is_private || import_copy.is_some() || tensor.storage().is_private();
            // With `copy=False`, the caller has chosen to share.
            let is_exposed =
                accepts.needs_private_memory && !is_private && request.copy != CopyMode::Never;
            match obstacle::find(accepts, tensor, dtype) {
                None if is_exposed => Some(Obstacle::NotPrivate),
                None if needs_a_look && obstacle::has_unclean_bools(tensor) => {
                    Some(Obstacle::UncleanBools)
                }
                found => found,
            }
        };
        let copies_anyway = import_copy.is_some() || is_moved || consumer_copy.is_some();
        let asked = (request.copy == CopyMode::Always && !copies_anyway).then_some(Obstacle::Asked);
        let copy = obstacle.or(asked);
        // Nobody named a narrowed dtype, so that cast is checked even for a lone array.
        let mode = match (request.saturate, request.checks_values || narrowed.is_some()) {
            (true, _) => Mode::Saturate,
            (false, true) => Mode::Checked,
            (false, false) => Mode::Cast,
        };
        let plan = Self {
            accepts,
            import_copy,
            relocation,
            regroup,
            copy,
            dtype,
            packing,
            mode,
            narrowed_from: narrowed.and(Some(wanted)),
            keeps_given_strides: accepts.keeps_given_strides && !request.contiguous,
            consumer_copy,
        };
        if request.copy == CopyMode::Never {
            request.copy.decide(tensor, plan.reason_to_copy().as_deref())?;
        }
        Ok(plan)
    }

    /// Whether the plan can fail for the values themselves, which only running it shows.
    pub(crate) fn depends_on_values(&self) -> bool {
        let Some(Obstacle::Cast(from, to)) = self.copy else { return false };
        self.mode == Mode::Checked && Conversion::can_lose_values(from, to)
    }

    /// Whether a tensor is sure to have an empty plan: the usual case, which needs none made.
    #[inline(always)]
    pub(crate) fn is_needless(tensor: &Tensor, accepts: &Accepts, request: &Request) -> bool {
        let dtype = tensor.dtype();
        let is_needless = request.dtype.is_none()
            && request.device.is_none()
            && request.copy != CopyMode::Always
            && tensor.device().is_cpu()
            && (tensor.is_contiguous() || !request.contiguous)
            && (accepts.keeps_given_strides && !request.contiguous || !tensor.has_given_strides())
            && accepts.copies_host.is_none()
            && !accepts.needs_private_memory
            && dtype.bits() >= 8
            && !(accepts.needs_clean_bools && dtype == DType::BOOL)
            && accepts.has(dtype)
            && !dtype.is_subbyte()
            && obstacle::find(accepts, tensor, dtype).is_none();
        debug_assert!(!is_needless || Plan::is_empty_for(tensor, accepts, request));
        is_needless
    }

    /// Whether a tensor's plan has no steps. Debug builds check each path that makes no plan by this.
    pub(crate) fn is_empty_for(tensor: &Tensor, accepts: &Accepts, request: &Request) -> bool {
        Plan::new(&tensor.clone().into(), accepts, request).is_ok_and(|plan| {
            plan.reason_to_copy().is_none() && plan.relocation.is_none() && !plan.regroup
        })
    }

    /// Whether running the plan copies.
    pub(crate) fn copies(&self) -> bool {
        self.import_copy.is_some()
            || self.relocation.is_some_and(|step| step.copies)
            || self.copy.is_some()
    }

    /// Why the conversion makes its first copy, if it makes any.
    pub(crate) fn reason_to_copy(&self) -> Option<String> {
        let title = self.accepts.title;
        (self.import_copy.map(str::to_owned))
            .or_else(|| self.relocation?.reason_to_copy(title))
            .or_else(|| Some(self.copy?.reason(self.accepts)))
            .or_else(|| self.consumer_copy.map(str::to_owned))
    }

    /// `import` must be the one that was planned for.
    #[inline(always)]
    pub(crate) fn run(&self, py: Python<'_>, import: Import) -> PyResult<Tensor> {
        // The commonest plan runs by itself, since each of the other steps moves the tensor.
        if self.is_one_copy(&import) && import.outline().device().is_host() {
            return self.copy_on_host(py, import.outline());
        }
        self.run_steps(py, import)
    }

    /// Whether the copy is the plan's only step.
    #[inline(always)]
    fn is_one_copy(&self, import: &Import) -> bool {
        self.copy.is_some() && import.is_plain() && self.relocation.is_none() && !self.regroup
    }

    /// Whether the plan only copies the bytes as they are.
    pub(super) fn is_one_plain_copy(&self, import: &Import) -> bool {
        self.is_one_copy(import)
            && !matches!(self.copy, Some(Obstacle::Cast(..) | Obstacle::Packing))
    }

    fn run_steps(&self, py: Python<'_>, import: Import) -> PyResult<Tensor> {
        let mut tensor = import.into_values(py)?;
        if let Some(relocation) = self.relocation {
            tensor = relocation.run(py, tensor)?;
        }
        if self.regroup {
            tensor = tensor.reinterpret(tensor.shape_as(self.dtype)?, self.dtype)?;
        }
        match self.copy {
            None if self.keeps_given_strides => Ok(tensor),
            None => Ok(tensor.without_given_strides()),
            Some(_) if tensor.device().is_host() => self.copy_on_host(py, &tensor),
            // There are no kernels for the device.
            Some(Obstacle::Cast(..) | Obstacle::Packing) => {
                let copy = self.copy_on_host(py, &to_device(py, &tensor, Device::CPU)?)?;
                to_device(py, &copy, Device::cuda(tensor.device().id()))
            }
            Some(Obstacle::NotPrivate) => copy_in_memory_order(py, &tensor),
            Some(_) => copy_on_device(py, &tensor),
        }
    }

    #[inline(always)]
    fn copy_on_host(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
        let Self { accepts, dtype, packing, mode, .. } = *self;
        Ok(detach_if_large(py, tensor.nbytes(), || match self.narrowed_from {
            Some(wide) => tensor.converted_or(dtype, packing, mode, &|lost| {
                narrowing::refusal(lost, wide, dtype, accepts)
            }),
            // A cast gives 0 or 1, where a copy would keep each byte.
            None if accepts.needs_clean_bools && [dtype, tensor.dtype()] == [DType::BOOL; 2] => {
                tensor.as_bytes_of_bools().cast(DType::BOOL)
            }
            None => tensor.converted(dtype, packing, mode),
        })?)
    }
}

/// A copy on the device with the same order of axes. The driver makes that by itself if the tensor
/// has no gaps, where a row-major copy would go by way of the host.
fn copy_in_memory_order(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    let mut order: Vec<usize> = (0..tensor.ndim()).collect();
    sort_axes(&mut order, |&axis| !tensor.strides()[axis].unsigned_abs());
    let mut inverse: Vec<usize> = (0..tensor.ndim()).collect();
    sort_axes(&mut inverse, |&position| order[position]);
    Ok(copy_on_device(py, &tensor.permute(order)?)?.permute(inverse)?)
}

impl Relocation {
    fn of(tensor: &Tensor, accepts: &Accepts, wanted: Option<Device>) -> Result<Option<Self>> {
        let from = tensor.device();
        let to = match (wanted, accepts.devices) {
            (Some(device), _) => device,
            (None, Devices::Any) => from,
            _ if from.is_host() => Device::CPU,
            (None, Devices::CpuOnly) => {
                if !(cfg!(feature = "cudarc") && from.is_cuda_memory()) {
                    expect_host(&tensor.descriptor())?;
                }
                Device::CPU
            }
            (None, Devices::AllButPinnedAndManaged) if from.is_cuda_memory() => {
                Device::cuda(from.id())
            }
            _ => from,
        };
        Ok((to != from).then(|| Self {
            from,
            to,
            copies: !tensor.is_reachable_from(to),
            was_asked_for: wanted.is_some(),
        }))
    }

    fn reason_to_copy(self, title: &str) -> Option<String> {
        self.copies.then(|| match self.was_asked_for {
            true => "another device was asked for".to_owned(),
            false => format!("it is on {}, and {title} has only host arrays", self.from),
        })
    }

    fn run(self, py: Python<'_>, tensor: Tensor) -> PyResult<Tensor> {
        let is_unpinning = self.from.is_host() && self.to == Device::CPU;
        let is_renaming = !self.copies && self.to.is_cuda();
        // All else needs the driver, if only to wait before the host reads managed memory.
        if is_unpinning || is_renaming {
            Ok(tensor.seen_from(self.to))
        } else {
            to_device(py, &tensor, self.to)
        }
    }
}

/// The dtype and packing in which the consumer holds the values that are wanted.
fn spelling(
    tensor: &Tensor,
    wanted: DType,
    accepts: &Accepts,
    request: &Request,
) -> Result<(DType, Packing)> {
    let is_subbyte = wanted.bits() < 8;
    if !accepts.has(if is_subbyte { wanted.lane() } else { wanted }) {
        let title = accepts.title;
        let remedy =
            if request.has_keywords { "choose another with dtype=" } else { "cast it first" };
        bail!(Unsupported, "{title} has no dtype {wanted} that it can import; {remedy}");
    }
    let dtype = match accepts.subbyte_lanes {
        Some(lanes) if is_subbyte => wanted.with_lanes(lanes)?,
        _ => wanted,
    };
    let packing = match accepts.packing {
        _ if !dtype.is_subbyte() => Packing::Packed,
        Some(packing) => packing,
        None if dtype == tensor.dtype() => tensor.packing(),
        None => Packing::Packed,
    };
    Ok((dtype, packing))
}
