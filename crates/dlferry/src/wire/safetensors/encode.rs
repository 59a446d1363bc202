//! Lays named tensors out as a message.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::json;

use super::header::{MAX_HEADER, METADATA, PREFIX, about};
use super::{dtypes, metadata, ties};
use crate::engine::{Conversion, Mode};
use crate::error::{Quoted, Result, bail, error};
use crate::storage::ALIGNMENT;
use crate::tensor::measure;
use crate::wire::outgoing::{Cast, Message, Part, nbytes_as};
use crate::{DType, Packing, Tensor};

const FP4_PAIRS: DType = DType::FLOAT4_E2M1FN.times(2);

impl Message {
    /// Checks everything that could stop the writing.
    pub fn safetensors(
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        metadata: &[(&str, &str)],
    ) -> Result<Self> {
        let owned: Vec<_> = tensors.into_iter().collect();
        lay_out(&ties::note(named(&owned)?, false), metadata)
    }
}

/// A tensor as it is to be stored.
pub(super) struct Stored<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor,
    pub dtype: DType,
    /// How it is cast, if its own dtype is another.
    mode: Mode,
    /// The names of the later tensors that are tied to it.
    pub aliases: Vec<&'a str>,
}

impl Stored<'_> {
    pub(super) fn nbytes(&self) -> usize {
        nbytes_as(self.tensor, self.dtype)
    }

    pub(super) fn cast_to(&mut self, dtype: DType, mode: Mode) -> Result<()> {
        // Pairs of fp4 are stored as values.
        let dtype = if dtype == FP4_PAIRS { dtype.lane() } else { dtype };
        let own = self.tensor.dtype();
        if !(own == FP4_PAIRS && dtype == own.lane()) {
            Conversion::new(own, dtype, mode).map_err(|error| about(self.name, error))?;
            self.dtype = dtype;
            self.mode = mode;
        }
        Ok(())
    }
}

/// Checks the names.
pub(super) fn named(tensors: &[(impl AsRef<str>, impl Borrow<Tensor>)]) -> Result<Vec<Stored<'_>>> {
    let mut names = BTreeSet::new();
    let mut all = Vec::with_capacity(tensors.len());
    for (name, tensor) in tensors {
        let name = name.as_ref();
        let tensor: &Tensor = tensor.borrow();
        if name == METADATA {
            bail!(Argument, "safetensors reserves the name {name:?}; rename the tensor");
        } else if !names.insert(name) {
            bail!(Argument, "two tensors are named {}", Quoted(name));
        }
        all.push(Stored {
            name,
            tensor,
            dtype: tensor.dtype(),
            mode: Mode::Cast,
            aliases: Vec::new(),
        });
    }
    Ok(all)
}

pub(super) fn lay_out(tensors: &[Stored<'_>], metadata: &[(&str, &str)]) -> Result<Message> {
    // The format allows no gaps. With the roundest sizes first, each tensor still starts on a
    // multiple of its item size, and on 64 bytes if its own size is a multiple of that.
    let mut order: Vec<usize> = (0..tensors.len()).collect();
    order.sort_by_key(|&i| Reverse((tensors[i].nbytes() | ALIGNMENT).trailing_zeros()));
    let mut offsets = vec![[0, 0]; tensors.len()];
    let mut end = 0usize;
    for &i in &order {
        // An overflow is reported when the tensor is pushed.
        offsets[i] = [end, end.saturating_add(tensors[i].nbytes())];
        end = offsets[i][1];
    }

    let mut message = Message::of_bytes(header(tensors, &offsets, metadata)?)?;
    for &Stored { name, tensor, dtype, mode, .. } in order.into_iter().map(|i| &tensors[i]) {
        let cast = (dtype != tensor.dtype()).then(|| Cast { dtype, mode, name: name.to_owned() });
        message
            .push_part(Part { tensor: tensor.clone(), cast })
            .map_err(|error| about(name, error))?;
    }
    Ok(message)
}

/// The length, the JSON, and spaces up to a 64-byte boundary.
fn header(
    tensors: &[Stored<'_>],
    offsets: &[[usize; 2]],
    metadata: &[(&str, &str)],
) -> Result<Vec<u8>> {
    let mut members = Vec::with_capacity(tensors.len() + 1);
    let metadata = metadata::complete(metadata, tensors)?;
    if !metadata.is_empty() {
        members.push(format!(r#""{METADATA}":{}"#, json!(metadata)));
    }
    for (stored, [start, end]) in tensors.iter().zip(offsets) {
        let (dtype, shape) = stored_as(stored).map_err(|error| about(stored.name, error))?;
        let name = json!(stored.name);
        let shape = json!(shape);
        members.push(format!(
            r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#
        ));
    }
    let text = format!("{{{}}}", members.join(","));
    let len = (PREFIX + text.len()).next_multiple_of(ALIGNMENT) - PREFIX;
    if len > MAX_HEADER {
        bail!(
            Argument,
            "the names and metadata take {len} bytes; the limit is {MAX_HEADER}, so store long \
             lists and texts as tensors"
        );
    }
    let mut bytes = [&len.to_le_bytes(), text.as_bytes()].concat();
    bytes.resize(PREFIX + len, b' ');
    Ok(bytes)
}

/// The format counts fp4 values one by one, where PyTorch counts pairs.
fn stored_as(&Stored { tensor, mut dtype, .. }: &Stored<'_>) -> Result<(&'static str, Vec<usize>)> {
    let mut shape = tensor.shape_as(dtype)?.into_owned();
    if dtype == FP4_PAIRS {
        let pairs = shape.pop().unwrap_or(1);
        shape.push(pairs.saturating_mul(2));
        dtype = dtype.lane();
    }
    let name = dtypes::name(dtype).ok_or_else(|| {
        error!(DType, "safetensors has no dtype {dtype}; cast to one of {}", dtypes::listed())
    })?;
    let values = tensor.len() % 8 * usize::from(tensor.dtype().lanes());
    if !(values * dtype.item_bits(Packing::Packed)).is_multiple_of(8) {
        bail!(Shape, "safetensors needs whole bytes, but {dtype}{shape:?} ends within one; pad it");
    }
    // An empty tensor can have a shape that overflows only once it is packed or unpaired.
    measure(&shape, dtype, Packing::Packed).map_err(|cause| {
        error!(Shape, "{tensor} could not be loaded again, since {cause}; shorten its axes")
    })?;
    Ok((name, shape))
}
