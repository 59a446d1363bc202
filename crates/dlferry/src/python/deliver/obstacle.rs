//! What in a tensor's form stops a consumer from sharing it.

use crate::dlpack::{LEGACY_PADDED, LEGACY_READ_ONLY};
use crate::layout::dense_start;
use crate::number::real_part;
use crate::python::frameworks::accepts::{Accepts, Alignment, Layouts};
use crate::{DType, Tensor};

/// Why a tensor cannot be shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Cast(DType, DType),
    Packing,
    NotContiguous,
    NegativeStrides,
    NotDense,
    NotRowMajor,
    Misaligned(usize),
    ReadOnly,
    NotPrivate,
    UncleanBools,
    /// The tensor could be shared, but a copy was asked for.
    Asked,
}

impl Obstacle {
    pub(super) fn reason(self, accepts: &Accepts) -> String {
        let title = accepts.title;
        match self {
            Self::Packing if accepts.is_legacy_capsule => LEGACY_PADDED.to_owned(),
            Self::ReadOnly if accepts.is_legacy_capsule => LEGACY_READ_ONLY.to_owned(),
            Self::Cast(from, to) => format!("it is cast from {from} to {to}"),
            Self::Packing => {
                format!("{title} stores sub-byte values in another form")
            }
            Self::NotContiguous => "it is not contiguous, as was asked".to_owned(),
            Self::NegativeStrides => format!("{title} does not take negative strides"),
            Self::NotDense => {
                format!("{title} does not take strides that skip, repeat or reverse elements")
            }
            Self::NotRowMajor => format!("{title} takes only contiguous, row-major strides"),
            Self::Misaligned(bytes) => format!("{title} needs the data aligned to {bytes} bytes"),
            Self::UncleanBools => {
                format!("it stores true as a byte other than 1, which {title} would miscount")
            }
            Self::NotPrivate => format!(
                "other code can reach its memory, which {title} would treat as its own; \
                 copy=False shares it all the same"
            ),
            Self::Asked => "a copy was asked for".to_owned(),
            Self::ReadOnly => format!(
                "it is read-only, and {title} would let it be written; \
                 dlferry.from_dlpack(x, assume_writable=True) drops the mark"
            ),
        }
    }
}

/// For a tensor that is not empty, and whose memory holds elements of `dtype`.
#[inline(always)]
pub(super) fn find(accepts: &Accepts, tensor: &Tensor, dtype: DType) -> Option<Obstacle> {
    let on_host = tensor.device().is_host();
    if on_host && accepts.copies_host.is_some() && accepts.layouts == Layouts::Any {
        return None;
    }
    if !tensor.is_contiguous()
        && let Some(obstacle) = in_strides(accepts, tensor)
    {
        return Some(obstacle);
    }
    let alignment = match accepts.alignment {
        Alignment::Any => 1,
        Alignment::Bytes { host, .. } if on_host => host,
        Alignment::Bytes { device, .. } => device,
        Alignment::MostlyAny if on_host && dtype != DType::COMPLEX128 => 1,
        Alignment::MostlyAny => dtype.itemsize(),
        Alignment::Natural => real_part(dtype).itemsize(),
    };
    if tensor.data_ptr().addr() & (alignment - 1) != 0 && tensor.device().is_addressable() {
        return Some(Obstacle::Misaligned(alignment));
    }
    (tensor.is_read_only() && accepts.loses_read_only).then_some(Obstacle::ReadOnly)
}

/// For a tensor that is neither contiguous nor empty.
fn in_strides(accepts: &Accepts, tensor: &Tensor) -> Option<Obstacle> {
    let shape = tensor.shape();
    let strides = tensor.strides();
    let is_reversed = strides.iter().any(|stride| *stride < 0);

    match accepts.layouts {
        // No framework follows strides within a byte.
        _ if accepts.subbyte_lanes.is_some() && !tensor.item_bits().is_multiple_of(8) => {
            Some(Obstacle::Packing)
        }
        Layouts::DenseColumns if tensor.ndim() == 1 => Some(Obstacle::NotContiguous),
        Layouts::NoNegativeStrides | Layouts::DenseColumns if is_reversed => {
            Some(Obstacle::NegativeStrides)
        }
        Layouts::Dense if is_reversed || dense_start(shape, strides).is_none() => {
            Some(Obstacle::NotDense)
        }
        Layouts::RowMajor => Some(Obstacle::NotRowMajor),
        _ => None,
    }
}

/// Whether a host tensor of `bool` has a byte other than 0 and 1. A tensor that Rust is writing counts
/// as clean, since it cannot be looked at.
pub(super) fn has_unclean_bools(tensor: &Tensor) -> bool {
    let Ok(bytes) = tensor.as_bytes_of_bools().read::<u8>() else { return false };
    let all_bits = match bytes.as_slice() {
        Some(bytes) => bytes.iter().fold(0, |bits, byte| bits | byte),
        None => bytes.iter().fold(0, |bits, byte| bits | byte),
    };
    all_bits > 1
}
