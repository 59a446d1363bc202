//! Reads a header, and checks it against the bytes that follow it.

use std::io::{self, Read};

use serde::Deserialize;

use super::json::{self, ByName};
use super::{Contents, dtypes, foreign};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::tensor::measure;
use crate::{DType, Packing, Tensor};

/// How many bytes give the header's length.
pub(super) const PREFIX: usize = 8;
/// The limit of the format's reference implementation.
pub(super) const MAX_HEADER: usize = 100_000_000;
pub(super) const METADATA: &str = "__metadata__";

/// A header whose tensors cover each byte of the data exactly once.
pub(super) struct Header {
    entries: ByName<Entry>,
    /// Where the data starts in the message.
    pub data_start: usize,
    pub data_len: usize,
}

impl Header {
    /// Reads the header and its length, and nothing past them.
    pub(super) fn read(reader: &mut dyn Read) -> Result<Self> {
        let len = declared_len(&read_up_to(reader, PREFIX)?)?;
        let text = read_up_to(reader, len)?;
        // The signatures of zip and gzip can also be read as a length within the limit.
        if text.len() > PREFIX && !text.trim_ascii_start().starts_with(b"{") {
            foreign::refuse(&len.to_le_bytes())?;
        }
        if text.len() < len {
            return Err(truncated("header", len, text.len()));
        }
        let entries = json::parse(&text, "safetensors header")?;
        Ok(Self { data_len: covered(&entries)?, data_start: PREFIX + len, entries })
    }

    /// Checks the number of bytes that follow the header.
    pub(super) fn expect_data(&self, got: usize) -> Result<()> {
        let expected = self.data_len;
        if got < expected {
            return Err(truncated("data", expected, got));
        } else if got > expected {
            bail!(Data, "the safetensors header describes {expected} bytes of data, got {got}");
        }
        Ok(())
    }

    /// The tensors in `data`, which is all that follows the header. The result has yet to go
    /// through [`metadata::join`](super::metadata::join).
    pub(super) fn into_contents(self, data: &Tensor) -> Result<Contents> {
        self.expect_data(data.len())?;
        let mut tensors = Vec::with_capacity(self.entries.pairs.len());
        for (name, Entry { dtype, shape, offsets: [start, end] }) in self.entries.pairs {
            let bytes = data.slice(0, start..end)?.into_read_only();
            tensors.push((name, bytes.reinterpret(shape, dtype)?));
        }
        Ok(Contents { tensors, metadata: self.entries.metadata.unwrap_or_default() })
    }
}

/// The length of the header, given the first [`PREFIX`] bytes of the input, or all of a shorter
/// one.
pub(super) fn declared_len(start: &[u8]) -> Result<usize> {
    let len = start.first_chunk().copied().map(usize::from_le_bytes);
    if let Some(len @ ..=MAX_HEADER) = len {
        return Ok(len);
    }
    foreign::refuse(start)?;
    let len = len.ok_or_else(|| truncated("header's length", PREFIX, start.len()))?;
    if foreign::is_json(start) {
        bail!(Data, "expected safetensors, got JSON; if it is an index, pass its path to load");
    }
    bail!(
        Data,
        "not safetensors, or corrupt: the header claims {len} bytes, and the limit is {MAX_HEADER}"
    )
}

/// Reads `len` bytes, or fewer if the input ends. Memory grows only as bytes arrive.
pub(super) fn read_up_to(reader: &mut dyn Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match reader.take(len as u64).read_to_end(&mut bytes) {
        Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
            bail!(OutOfMemory, "not enough memory to read {len} bytes")
        }
        outcome => Ok(outcome.map(|_| bytes)?),
    }
}

/// The description of one tensor, as the JSON has it.
#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct RawEntry {
    dtype: String,
    shape: Vec<serde_json::Number>,
    data_offsets: [serde_json::Number; 2],
}

/// The description of one tensor, whose offsets span exactly the bytes that its shape needs.
#[derive(Deserialize)]
#[serde(try_from = "RawEntry")]
struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    offsets: [usize; 2],
}

impl TryFrom<RawEntry> for Entry {
    type Error = Error;

    fn try_from(RawEntry { dtype, shape, data_offsets: [start, end] }: RawEntry) -> Result<Self> {
        let dtype = dtypes::from_name(&dtype)?;
        let shape = shape.into_iter().map(size).collect::<Result<Vec<_>>>()?;
        let offsets = [size(start)?, size(end)?];
        let Some(got) = offsets[1].checked_sub(offsets[0]) else {
            bail!(Data, "its data_offsets {offsets:?} run backwards");
        };
        let (_, extent) = measure(&shape, dtype, Packing::Packed)?;
        let expected = extent.span;
        if !(extent.len % 8 * dtype.item_bits(Packing::Packed)).is_multiple_of(8) {
            bail!(Data, "{dtype}{shape:?} ends within a byte, which safetensors does not allow");
        } else if got != expected {
            bail!(Data, "{dtype}{shape:?} takes {expected} bytes, but its data_offsets span {got}");
        }
        Ok(Self { dtype, shape, offsets })
    }
}

fn size(number: serde_json::Number) -> Result<usize> {
    let fault = if number.is_i64() { "is negative" } else { "overflows or is no integer" };
    let size =
        number.as_u64().ok_or_else(|| error!(Data, "a shape or offset {fault}: {number}"))?;
    Ok(size as usize)
}

/// The number of bytes that the entries cover, if they cover each byte once, under distinct names.
fn covered(entries: &ByName<Entry>) -> Result<usize> {
    if let Some(name) = entries.repeated_name() {
        bail!(Data, "invalid safetensors header: two tensors are named {name}");
    }
    let mut sorted: Vec<_> = entries.pairs.iter().collect();
    sorted.sort_unstable_by_key(|(_, entry)| entry.offsets);
    sorted.into_iter().try_fold(0, |reached, (name, Entry { offsets, .. })| {
        let fault = match *offsets {
            [start, end] if start == reached => return Ok(end),
            [start, _] if start < reached => "overlap another tensor's",
            _ => "leave a gap before them",
        };
        Err(about(name, error!(Data, "its data_offsets {offsets:?} {fault}")))
    })
}

fn truncated(part: &str, expected: usize, got: usize) -> Error {
    error!(Data, "truncated safetensors: expected {expected} bytes for the {part}, got {got}")
}

/// Names the tensor that an error is about.
pub(super) fn about(name: &str, error: Error) -> Error {
    Error::new(error.kind(), format_args!("tensor {}: {error}", Quoted(name)))
}
