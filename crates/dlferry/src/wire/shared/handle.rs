//! Where a tensor lies in its segment, as bytes that mean the same in every process.
//!
//! They are little-endian 64-bit words: the dtype and flags, the offset in bytes of the first
//! element, the shape, and the strides.

use super::segment::Segment;
use crate::error::{Result, bail, error};
use crate::{DType, Packing, Tensor};

/// The segment that holds `tensor`, and the description that [`rebuild`] takes.
pub fn describe(tensor: &Tensor) -> Result<(Segment, Vec<u8>)> {
    let Some(segment) = Segment::holding(tensor) else {
        bail!(Argument, "expected a tensor in shared memory, got {tensor}; call share() first");
    };
    let (code, bits, lanes) = tensor.dtype().parts();
    let [lanes_low, lanes_high] = lanes.to_le_bytes();
    let padded = tensor.packing() == Packing::Padded;
    let writable = !tensor.is_read_only();
    let mut bytes = vec![code, bits, lanes_low, lanes_high, padded.into(), writable.into(), 0, 0];
    bytes.extend((tensor.data_ptr().addr() - segment.start().addr()).to_le_bytes());
    bytes.extend(tensor.shape().iter().flat_map(|length| length.to_le_bytes()));
    bytes.extend(tensor.strides().iter().flat_map(|stride| stride.to_le_bytes()));
    Ok((segment, bytes))
}

/// The tensor that [`describe`] saw, if it lies within `segment`.
pub fn rebuild(segment: &Segment, description: &[u8]) -> Result<Tensor> {
    locate(segment, description)
        .map_err(|error| error!(Data, "invalid handle to a shared tensor: {error}"))
}

fn locate(segment: &Segment, description: &[u8]) -> Result<Tensor> {
    let ([[code, bits, lanes @ .., padded, writable, 0, 0], offset, axes @ ..], []) =
        description.as_chunks::<8>()
    else {
        bail!(Data, "its {} bytes describe no tensor", description.len());
    };
    let dtype = DType::new(*code, *bits, u16::from_le_bytes(*lanes))?;
    let (shape, strides) = axes.split_at(axes.len() / 2);
    let shape: Vec<_> = shape.iter().copied().map(usize::from_le_bytes).collect();
    let strides: Vec<_> = strides.iter().copied().map(isize::from_le_bytes).collect();
    let packing = if *padded == 0 { Packing::Packed } else { Packing::Padded };
    let offset = usize::from_le_bytes(*offset);
    let tensor = segment.tensor(offset, dtype, packing, &shape, &strides)?;
    Ok(if *writable == 0 { tensor.into_read_only() } else { tensor })
}
