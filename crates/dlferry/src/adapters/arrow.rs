//! Arrow's primitive arrays, fixed-size lists and fixed-shape tensors, both ways.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use ::bytes::Bytes;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, FixedSizeListArray, PrimitiveArray};
use arrow_buffer::{Buffer, ScalarBuffer};
use arrow_schema::Field;
use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use serde_json::{Value, json};

use super::checks::{expect_slice, their_dtype};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::{DType, Rejected, Tensor};

const FIXED_SHAPE_TENSOR: &str = "arrow.fixed_shape_tensor";

/// One of Arrow's number types.
#[derive(Clone, Copy)]
struct Primitive {
    values: fn(&dyn Array) -> Option<Buffer>,
    array: fn(Option<Buffer>) -> ArrayRef,
}

impl Primitive {
    const fn of<T: ArrowPrimitiveType>() -> Self {
        Self {
            values: |array| Some(array.as_primitive_opt::<T>()?.values().inner().clone()),
            array: |values| {
                let values = values.map_or_else(|| Vec::new().into(), ScalarBuffer::from);
                Arc::new(PrimitiveArray::<T>::new(values, None))
            },
        }
    }
}

const PRIMITIVES: &[(DType, Primitive)] = &[
    (DType::INT8, Primitive::of::<Int8Type>()),
    (DType::INT16, Primitive::of::<Int16Type>()),
    (DType::INT32, Primitive::of::<Int32Type>()),
    (DType::INT64, Primitive::of::<Int64Type>()),
    (DType::UINT8, Primitive::of::<UInt8Type>()),
    (DType::UINT16, Primitive::of::<UInt16Type>()),
    (DType::UINT32, Primitive::of::<UInt32Type>()),
    (DType::UINT64, Primitive::of::<UInt64Type>()),
    (DType::FLOAT16, Primitive::of::<Float16Type>()),
    (DType::FLOAT32, Primitive::of::<Float32Type>()),
    (DType::FLOAT64, Primitive::of::<Float64Type>()),
];

/// Shares an array of integers or floats, read-only. Each level of fixed-size lists around them
/// adds an axis. Nulls are refused.
///
/// ```
/// use arrow_array::{Array, ArrayRef};
/// use dlferry::Tensor;
///
/// let lists = ArrayRef::try_from(Tensor::from_vec([3, 2], vec![0, 1, 2, 3, 4, 5])?)?;
/// let last_rows = Tensor::try_from(&*lists.slice(1, 2))?;
/// assert_eq!(last_rows.shape(), [2, 2]);
/// assert_eq!(last_rows.to_vec::<i32>()?, [2, 3, 4, 5]);
/// # Ok::<(), dlferry::Error>(())
/// ```
impl TryFrom<&dyn Array> for Tensor {
    type Error = Error;

    fn try_from(whole: &dyn Array) -> Result<Self> {
        let mut array = whole;
        let mut shape = vec![whole.len()];
        let mut nulls = whole.null_count();
        while let Some(lists) = array.as_fixed_size_list_opt() {
            shape.push(lists.value_length() as usize);
            array = lists.values();
            nulls += array.null_count();
        }
        let found = PRIMITIVES.iter().find_map(|(dtype, row)| Some((*dtype, (row.values)(array)?)));
        let Some((dtype, values)) = found else {
            bail!(
                DType,
                "expected an Arrow array of integers or floats, or of fixed-size lists of them, \
                 got {}; cast it in Arrow first",
                whole.data_type()
            );
        };
        if nulls > 0 {
            bail!(
                Unsupported,
                "a tensor has no nulls, but the Arrow array has {nulls}; fill or drop them"
            );
        }
        Self::from_owner::<u8>([values.len()], values)?.reinterpret(shape, dtype)
    }
}

/// Shares a contiguous host tensor: one axis as a primitive array, and each further one as a
/// level of fixed-size lists. The memory stays borrowed for reading until Arrow lets go of it.
impl TryFrom<Tensor> for ArrayRef {
    type Error = Rejected<Tensor>;

    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        Rejected::attempt(tensor, |tensor| nested(tensor, tensor.shape()))
    }
}

/// The elements of a contiguous tensor in lists of `shape`.
fn nested(tensor: &Tensor, shape: &[usize]) -> Result<ArrayRef> {
    let primitive = their_dtype(tensor, "Arrow", PRIMITIVES)?;
    expect_rows(tensor)?;
    expect_slice(tensor, "Arrow")?;
    let bytes = Bytes::try_from(tensor.clone())?;
    // The arrow crate (60) panics on a misaligned buffer, even an empty one.
    let mut array = (primitive.array)((!bytes.is_empty()).then(|| bytes.into()));
    for (axis, &length) in shape.iter().enumerate().skip(1).rev() {
        let size = i32::try_from(length).map_err(|_| {
            error!(
                Shape,
                "an Arrow list holds at most 2^31 - 1 values, but {tensor} needs {length}"
            )
        })?;
        // Nullable, as other Arrow libraries make it, so that the types compare equal.
        let item = Arc::new(Field::new_list_field(array.data_type().clone(), true));
        let count = shape[..axis].iter().product();
        let lists = FixedSizeListArray::try_new_with_length(item, size, array, None, count);
        array = Arc::new(lists.map_err(|refusal| error!(Shape, "{tensor}: {refusal}"))?);
    }
    Ok(array)
}

fn expect_rows(tensor: &Tensor) -> Result<()> {
    if tensor.ndim() == 0 {
        bail!(Rank, "an Arrow array needs at least one axis, got {tensor}; reshape it to [1]");
    }
    Ok(())
}

impl Tensor {
    /// Shares a column, read-only. If `field` marks it as an `arrow.fixed_shape_tensor`, its
    /// rows have that type's shape and permutation. Any other is converted as a plain array.
    ///
    /// # Errors
    /// For nulls, for values that are no numbers, and for metadata that does not fit the array.
    pub fn from_arrow_column(field: &Field, array: &dyn Array) -> Result<Self> {
        let flat = Self::try_from(array)?;
        if field.extension_type_name() != Some(FIXED_SHAPE_TENSOR) {
            return Ok(flat);
        }
        let metadata = field.extension_type_metadata().unwrap_or_default();
        (flat.ndim() == 2).then(|| unflatten(&flat, metadata)).flatten().ok_or_else(|| {
            error!(
                Data,
                "column {} is marked {FIXED_SHAPE_TENSOR}, but its metadata {} does \
                 not describe its {}",
                Quoted(field.name()),
                Quoted(metadata),
                array.data_type()
            )
        })
    }

    /// Shares a host tensor as an `arrow.fixed_shape_tensor` column called `name`, with a row
    /// for each index of the first axis. Pairs of the other axes may be swapped in memory. The
    /// memory stays borrowed for reading until Arrow lets go of it.
    ///
    /// # Errors
    /// If Arrow lacks the dtype, there is no axis, or the layout needs a copy.
    pub fn to_arrow_column(&self, name: impl Into<String>) -> Result<(Field, ArrayRef)> {
        expect_rows(self)?;
        let mut order: Vec<_> = (0..self.ndim()).collect();
        if !self.is_contiguous() {
            order[1..].sort_by_key(|&axis| Reverse(self.strides()[axis]));
        }
        let stored = self.permute(&order)?;
        // PyArrow 27 misreads a permutation that is not its own inverse.
        if !stored.is_contiguous() || (0..order.len()).any(|axis| order[order[axis]] != axis) {
            expect_slice(self, "Arrow")?;
        }
        let row_shape = &stored.shape()[1..];
        let array = nested(&stored, &[self.shape()[0], row_shape.iter().product()])?;

        let mut metadata = json!({ "shape": row_shape });
        if !order.is_sorted() {
            metadata["permutation"] = order[1..].iter().map(|axis| axis - 1).collect();
        }
        let field =
            Field::new(name, array.data_type().clone(), false).with_metadata(HashMap::from([
                (EXTENSION_TYPE_NAME_KEY.to_owned(), FIXED_SHAPE_TENSOR.to_owned()),
                (EXTENSION_TYPE_METADATA_KEY.to_owned(), metadata.to_string()),
            ]));
        Ok((field, array))
    }
}

/// Gives the rows of a matrix the shape and permutation in `metadata`.
///
/// Arrow's specification calls the key `permutation`, while the arrow crate (60) reads and writes
/// only `permutations`. So its parser is of no use here, and both are taken.
fn unflatten(flat: &Tensor, metadata: &str) -> Option<Tensor> {
    let metadata: Value = serde_json::from_str(metadata).ok()?;
    let numbers = |list: &Value| serde_json::from_value::<Vec<usize>>(list.clone()).ok();
    let row_shape = numbers(&metadata["shape"])?;
    if row_shape.iter().try_fold(1, |len: usize, &length| len.checked_mul(length))?
        != flat.shape()[1]
    {
        return None;
    }
    let stored = flat.reinterpret([&flat.shape()[..1], &row_shape].concat(), flat.dtype()).ok()?;
    match ["permutation", "permutations"].iter().map(|key| &metadata[key]).find(|v| !v.is_null()) {
        None => Some(stored),
        Some(permutation) => {
            let inner = numbers(permutation)?.into_iter().map(|axis| axis.saturating_add(1));
            stored.permute([0].into_iter().chain(inner).collect::<Vec<_>>()).ok()
        }
    }
}
