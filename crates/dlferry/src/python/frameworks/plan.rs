//! Whether a framework can share a tensor, and the one copy that it takes if not.

use pyo3::intern;
use pyo3::prelude::*;

use super::Framework;
use super::accepts::{
    Accepts, Alignment, JAX_IMPORTS_SUBBYTE_SINCE, JAX_KEEPS_STRIDES_SINCE, Layouts, NEEDS_JAX_X64,
    ReadOnly,
};
use crate::dtype::Kind;
use crate::error::{Result, bail};
use crate::layout::overlaps_itself;
use crate::{CopyMode, DType, ErrorKind, Packing, Tensor};

/// What a caller asks of a conversion.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The dtype to cast to.
    pub dtype: Option<DType>,
    /// Whether the result must be row-major.
    pub contiguous: bool,
    /// Whether it may, or must, be a copy.
    pub copy: CopyMode,
    /// Whether a cast clamps.
    pub saturate: bool,
}

/// Why a tensor cannot be shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::python) enum Obstacle {
    Cast(DType, DType),
    Packing,
    NotContiguous,
    NegativeStrides,
    NotDense,
    NotRowMajor,
    Misaligned(usize),
    ReadOnly,
}

/// The form in which a framework is to get a tensor.
pub(in crate::python) struct Plan {
    dtype: DType,
    packing: Packing,
    pub obstacle: Option<Obstacle>,
}

impl Obstacle {
    pub(in crate::python) fn reason(self, title: &str) -> String {
        match self {
            Self::Cast(from, to) => format!("it is cast from {from} to {to}"),
            Self::Packing => format!("{title} stores sub-byte values in another form"),
            Self::NotContiguous => "it is not contiguous, as was asked".to_owned(),
            Self::NegativeStrides => format!("{title} does not take negative strides"),
            Self::NotDense => {
                format!("{title} does not take strides that skip, repeat or reverse elements")
            }
            Self::NotRowMajor => format!("{title} takes only contiguous, row-major strides"),
            Self::Misaligned(bytes) => format!("{title} needs the data aligned to {bytes} bytes"),
            Self::ReadOnly => format!(
                "it is read-only, and {title} would let it be written; assume_writable shares it anyway"
            ),
        }
    }
}

impl Plan {
    /// Replaces `tensor` with an equivalent view if the framework spells its dtype differently.
    /// With no framework, the result is for our own `Tensor`, which takes anything.
    pub(in crate::python) fn new(
        py: Python<'_>,
        tensor: &mut Tensor,
        target: Option<Framework>,
        request: &Request,
    ) -> PyResult<Self> {
        let wanted = request.dtype.unwrap_or(tensor.dtype());
        let (dtype, mut packing) = match target {
            Some(target) => spelling(py, target, wanted)?,
            None if wanted == tensor.dtype() => (wanted, tensor.packing()),
            None => (wanted, Packing::Packed),
        };
        let is_jax = target == Some(Framework::Jax);
        let goes_by_numpy = is_jax
            && dtype.is_subbyte()
            && tensor.device().is_host()
            && jax_is_before(py, JAX_IMPORTS_SUBBYTE_SINCE)?;
        if goes_by_numpy {
            packing = Packing::Padded;
        }
        if dtype != tensor.dtype() && dtype.lane() == tensor.dtype().lane() {
            regroup_lanes(tensor, dtype)?;
        }
        let obstacle = if dtype.lane() != tensor.dtype().lane() {
            Some(Obstacle::Cast(tensor.dtype(), dtype))
        } else if dtype != tensor.dtype() || packing != tensor.packing() {
            Some(Obstacle::Packing)
        } else if tensor.is_empty() {
            None
        } else if goes_by_numpy {
            Some(Obstacle::Packing)
        } else if request.contiguous && !tensor.is_contiguous() {
            Some(Obstacle::NotContiguous)
        } else if is_jax && !tensor.is_contiguous() && jax_is_before(py, JAX_KEEPS_STRIDES_SINCE)? {
            Some(Obstacle::NotRowMajor)
        } else {
            target.and_then(|target| obstacle(target.accepts(), tensor))
        };
        Ok(Self { dtype, packing, obstacle })
    }

    /// The copy, which every framework can share.
    pub(in crate::python) fn copy(&self, tensor: &Tensor, saturate: bool) -> Result<Tensor> {
        if self.packing == Packing::Packed {
            return if saturate {
                tensor.cast_saturating(self.dtype)
            } else {
                tensor.cast(self.dtype)
            };
        }
        let shape = lane_shape(tensor, self.dtype)?;
        let bytes = Tensor::zeros(&shape, DType::UINT8.with_lanes(self.dtype.itemsize() as u16)?)?;
        let padded = bytes.reinterpret_as(&shape, self.dtype, Packing::Padded)?;
        if saturate { padded.copy_from_saturating(tensor) } else { padded.copy_from(tensor) }?;
        Ok(padded)
    }
}

/// Whether this is the usual case: a CPU tensor of whole bytes that `target` shares as it is.
#[inline(always)]
pub(super) fn needs_no_plan(tensor: &Tensor, target: Framework, request: &Request) -> bool {
    let (accepts, dtype) = (target.accepts(), tensor.dtype());
    request.dtype.is_none()
        && request.copy != CopyMode::Always
        && tensor.device().is_cpu()
        && tensor.is_contiguous()
        && accepts.copies_host.is_none()
        && dtype.bits() >= 8
        && accepts.has(dtype)
        && !(target == Framework::Jax && NEEDS_JAX_X64.contains(&dtype))
        && obstacle(accepts, tensor).is_none()
}

/// The dtype and packing in which `target` holds values of `wanted`.
fn spelling(py: Python<'_>, target: Framework, wanted: DType) -> PyResult<(DType, Packing)> {
    let Accepts { title, subbyte: (packing, lanes), .. } = *target.accepts();
    let is_subbyte = wanted.bits() < 8;
    let listed = if is_subbyte { wanted.lane() } else { wanted };
    if !target.accepts().has(listed) {
        bail!(Unsupported, "{title} has no dtype {wanted}; choose one that it has with dtype=");
    }
    if target == Framework::Jax && NEEDS_JAX_X64.contains(&wanted) && !jax_has_x64(py)? {
        bail!(
            Unsupported,
            "JAX would narrow {wanted} to half its width; set jax_enable_x64, or choose the \
             narrower dtype with dtype="
        );
    }
    Ok(if is_subbyte { (wanted.with_lanes(lanes)?, packing) } else { (wanted, Packing::Packed) })
}

fn jax(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    Framework::Jax.import(py)?;
    py.import(intern!(py, "jax"))
}

fn jax_has_x64(py: Python<'_>) -> PyResult<bool> {
    jax(py)?.getattr(intern!(py, "config"))?.getattr(intern!(py, "jax_enable_x64"))?.is_truthy()
}

fn jax_is_before(py: Python<'_>, release: (u32, u32)) -> PyResult<bool> {
    jax(py)?.getattr(intern!(py, "__version_info__"))?.lt(release)
}

#[inline(always)]
fn obstacle(accepts: &Accepts, tensor: &Tensor) -> Option<Obstacle> {
    let on_host = tensor.device().is_host();
    if on_host && accepts.copies_host.is_some() && accepts.layouts == Layouts::Any {
        return None;
    }
    if !tensor.is_contiguous()
        && let Some(obstacle) = layout_obstacle(accepts.layouts, tensor)
    {
        return Some(obstacle);
    }
    let alignment = match (accepts.alignment, tensor.dtype().kind()) {
        (Alignment::Bytes(bytes), _) if on_host => bytes,
        // XLA's kernels load 16 bytes at a time, and refuse a parameter that is aligned to less.
        (Alignment::Bytes(_), _) => 16,
        (Alignment::Any, _) => 1,
        (Alignment::MostlyAny, _) if on_host && tensor.dtype() != DType::COMPLEX128 => 1,
        (Alignment::MostlyAny, _) => tensor.dtype().itemsize(),
        (_, Some(Kind::Complex(part))) => part.itemsize(),
        _ => tensor.dtype().itemsize(),
    };
    if tensor.data_ptr().addr() & (alignment - 1) != 0 && tensor.device().is_addressable() {
        return Some(Obstacle::Misaligned(alignment));
    }
    (tensor.is_read_only() && accepts.read_only == ReadOnly::MayWrite).then_some(Obstacle::ReadOnly)
}

/// For a tensor that is neither contiguous nor empty.
fn layout_obstacle(layouts: Layouts, tensor: &Tensor) -> Option<Obstacle> {
    let (shape, strides) = (tensor.shape(), tensor.strides());
    let is_reversed = strides.iter().any(|stride| *stride < 0);
    let is_dense = || {
        let last: isize =
            shape.iter().zip(strides).map(|(length, stride)| (*length as isize - 1) * stride).sum();
        !is_reversed && last as usize + 1 == tensor.len() && !overlaps_itself(shape, strides)
    };
    match layouts {
        _ if !tensor.item_bits().is_multiple_of(8) => Some(Obstacle::Packing),
        Layouts::NoNegativeStrides if is_reversed => Some(Obstacle::NegativeStrides),
        Layouts::Dense if !is_dense() => Some(Obstacle::NotDense),
        Layouts::RowMajor => Some(Obstacle::NotRowMajor),
        _ => None,
    }
}

/// Views packed values with another number of them in an element, if their layout allows.
#[cold]
fn regroup_lanes(tensor: &mut Tensor, dtype: DType) -> Result<()> {
    let shape = lane_shape(tensor, dtype)?;
    if tensor.packing() == Packing::Packed {
        match tensor.reinterpret(shape, dtype) {
            Ok(regrouped) => *tensor = regrouped,
            Err(error) if error.kind() == ErrorKind::Layout => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The shape that holds the tensor's values in elements of `dtype`.
fn lane_shape(tensor: &Tensor, dtype: DType) -> Result<Vec<usize>> {
    let (from, to) = (usize::from(tensor.dtype().lanes()), usize::from(dtype.lanes()));
    let (&last, outer) = tensor.shape().split_last().unwrap_or((&1, &[]));
    match last.checked_mul(from) {
        _ if from == to => Ok(tensor.shape().to_vec()),
        Some(values) if values.is_multiple_of(to) => Ok([outer, &[values / to]].concat()),
        _ => bail!(Shape, "the last axis of {tensor} does not fill whole elements of {dtype}"),
    }
}
