//! What a leaf holds.

use bytes::Bytes;
use prost::Message;

use super::proto::{self, Bounds, BoxSpec, Interval, Space, SpaceSpec};
use super::{DataType, Numbering, encode_leaf};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::tensor::measure;
use crate::wire::message::typed;
use crate::{DType, MAX_RANK, Packing, Tensor};

/// The `SpaceSpec` of a box: a tensor's shape and dtype, and the bounds of its values if it has
/// any. Bounds are carried, and no leaf is checked against them.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    shape: Vec<usize>,
    data_type: DataType,
    bounds: Option<(Tensor, Tensor)>,
}

impl Spec {
    /// An unbounded box.
    ///
    /// # Errors
    /// If the type is unspecified, or the shape overflows or has more than 64 axes.
    pub fn new(shape: impl AsRef<[usize]>, data_type: DataType) -> Result<Self> {
        let shape = shape.as_ref().to_vec();
        measure(&shape, data_type.try_into()?, Packing::Packed)?;
        Ok(Self { shape, data_type, bounds: None })
    }

    /// The unbounded box of a tensor's shape and dtype.
    ///
    /// # Errors
    /// If the dtype has no [`DataType`].
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor.shape(), tensor.dtype().try_into()?)
    }

    /// Sets the bounds: two tensors of rank 0 for uniform bounds, or of the box's shape for
    /// elementwise bounds.
    ///
    /// # Errors
    /// If the bounds have another shape, or another dtype than the box.
    pub fn with_bounds(self, low: Tensor, high: Tensor) -> Result<Self> {
        let dtype = DType::try_from(self.data_type)?;
        let shape = &self.shape;
        if low.dtype() != dtype || high.dtype() != dtype {
            bail!(DType, "expected bounds of {dtype}, got {low} and {high}");
        } else if low.shape() != high.shape() || (low.ndim() > 0 && low.shape() != shape) {
            bail!(Shape, "expected both bounds of shape [] or {shape:?}, got {low} and {high}");
        }
        Ok(Self { bounds: Some((low, high)), ..self })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements, which is never [`DataType::Unspecified`].
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The lowest and highest values, as [`with_bounds`](Self::with_bounds) takes them.
    pub fn bounds(&self) -> Option<(&Tensor, &Tensor)> {
        self.bounds.as_ref().map(|(low, high)| (low, high))
    }

    /// The read-only tensor that is exactly the flat `bytes`, with `batch` before the box's axes.
    #[doc(hidden)]
    pub fn tensor_in(&self, bytes: &Tensor, batch: &[usize]) -> Result<Tensor> {
        let shape = [batch, &self.shape].concat();
        Ok(typed(bytes, &shape, self.data_type.try_into()?, Packing::Packed)?.into_read_only())
    }

    /// Encodes the `SpaceSpec` message.
    ///
    /// # Errors
    /// If the type has no number in `numbering`, or the bounds cannot be read.
    pub fn encode(&self, numbering: Numbering) -> Result<Bytes> {
        let bounds = match self.bounds() {
            None => Bounds::Unbounded(true),
            Some((low, high)) => {
                let variant = if low.ndim() == 0 { Bounds::Uniform } else { Bounds::Elementwise };
                variant(Interval { low: encode_leaf(low)?, high: encode_leaf(high)? })
            }
        };
        let message = SpaceSpec {
            shape: self.shape.iter().map(|&length| length as i64).collect(),
            dtype: self.data_type.number(numbering)?,
            space: Some(Space::Box(BoxSpec { bounds: Some(bounds) })),
        };
        Ok(message.encode_to_vec().into())
    }

    /// Decodes a `SpaceSpec` message.
    ///
    /// # Errors
    /// If it is invalid, or describes another kind of space than a box.
    pub fn decode(message: &[u8], numbering: Numbering) -> Result<Self> {
        // No encoding of an axis takes more: a key, a length and a value of 10 bytes each.
        const AXIS_BYTES: usize = 30;
        let corrupt = proto::corrupt("SpaceSpec");
        let nbytes = proto::survey(message, 0).map_err(&corrupt)?.nbytes;
        if nbytes > MAX_RANK * AXIS_BYTES {
            bail!(Data, "a tensor has at most {MAX_RANK} axes, got a shape of {nbytes} bytes");
        }
        // Given a slice, prost would copy the bounds itself, and abort if memory ran out.
        let mut copy = Tensor::reserve(message.len())?;
        copy.extend_from_slice(message);
        let message = SpaceSpec::decode(Bytes::from(copy)).map_err(corrupt)?;
        Self::from_message(message, numbering).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => error,
            _ => Error::new(ErrorKind::Data, format_args!("in a SpaceSpec: {error}")),
        })
    }

    fn from_message(message: SpaceSpec, numbering: Numbering) -> Result<Self> {
        let SpaceSpec { shape, dtype, space } = message;
        let bounds = match space {
            Some(Space::Box(BoxSpec { bounds })) => bounds,
            Some(other) => bail!(Data, "expected a Box space, got a {} space", other.name()),
            None => bail!(Data, "expected a Box space, got no known kind of space"),
        };
        let Ok(shape) = shape.iter().map(|&it| it.try_into()).collect::<Result<Vec<usize>, _>>()
        else {
            bail!(Data, "expected no negative dimension, got shape {shape:?}");
        };
        let spec = Self::new(&shape, DataType::from_number(dtype, numbering)?)?;
        let (Interval { low, high }, shape) = match bounds {
            None | Some(Bounds::Unbounded(_)) => return Ok(spec),
            Some(Bounds::Uniform(interval)) => (interval, &[][..]),
            Some(Bounds::Elementwise(interval)) => (interval, &shape[..]),
        };
        let dtype = spec.data_type.try_into()?;
        let bound = |bytes: Bytes| {
            typed(&bytes.into(), shape, dtype, Packing::Packed)
                .map_err(|error| Error::new(error.kind(), format_args!("a bound has the {error}")))
        };
        spec.with_bounds(bound(low)?, bound(high)?)
    }
}
