//! burn's `TensorData`, both ways.

use burn_std::{AllocationProperty, BoolStore, Bytes, DType as Burn, Reader, TensorData, Writer};

use super::checks::{expect_plain_bools, expect_slice, their_dtype};
use crate::error::{Result, bail, error};
use crate::tensor::measure;
use crate::{DType, Packing, Rejected, Tensor};

const DTYPES: &[(DType, Burn)] = &[
    (DType::BOOL, Burn::Bool(BoolStore::Native)),
    (DType::INT8, Burn::I8),
    (DType::INT16, Burn::I16),
    (DType::INT32, Burn::I32),
    (DType::INT64, Burn::I64),
    (DType::UINT8, Burn::U8),
    (DType::UINT16, Burn::U16),
    (DType::UINT32, Burn::U32),
    (DType::UINT64, Burn::U64),
    (DType::FLOAT16, Burn::F16),
    (DType::BFLOAT16, Burn::BF16),
    (DType::FLOAT32, Burn::F32),
    (DType::FLOAT64, Burn::F64),
];

/// Takes over the data's memory. It is writable, unless burn shares it with other data.
/// Quantized data is refused.
///
/// ```
/// use burn_std::TensorData; // Also `burn::tensor::TensorData`.
/// use dlferry::Tensor;
///
/// let tensor = Tensor::try_from(TensorData::from([[1, 2], [3, 4]]))?;
/// assert_eq!(TensorData::try_from(tensor.select(0, 1)?)?, TensorData::from([3, 4]));
/// # Ok::<(), dlferry::Error>(())
/// ```
impl TryFrom<TensorData> for Tensor {
    type Error = Rejected<TensorData>;

    fn try_from(data: TensorData) -> Result<Self, Self::Error> {
        let dtype = match inspect(&data) {
            Ok(dtype) => dtype,
            Err(error) => return Err(Rejected::new(error, data)),
        };
        let (mut bytes, shape, _) = data.into_parts();
        let flat = if bytes.write(Writer::new().no_copy()).is_ok() {
            Self::from_owner_mut([bytes.len()], Owner(bytes))
        } else {
            Self::from_owner([bytes.len()], Owner(bytes))
        };
        let tensor = flat.and_then(|flat| flat.reinterpret(shape.as_slice(), dtype));
        Ok(tensor.expect("the shape was checked, and burn keeps the length equal to it"))
    }
}

/// The dtype of data that can be converted. Data that burn loads lazily is loaded here.
fn inspect(data: &TensorData) -> Result<DType> {
    let dtype = match data.dtype() {
        Burn::Flex32 => DType::FLOAT32,
        Burn::Bool(BoolStore::U8) => DType::BOOL,
        theirs => match DTYPES.iter().find(|row| row.1 == theirs) {
            Some(row) => row.0,
            None => bail!(DType, "no dtype stands for burn's {theirs:?}; convert or dequantize it"),
        },
    };
    measure(data.shape().as_slice(), dtype, Packing::Packed)?;
    let loaded = data.bytes().read(Reader::new());
    loaded.map(|_| dtype).map_err(|cause| error!(Io, "burn cannot load its data: {cause:?}"))
}

struct Owner(Bytes);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Owner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Shares a contiguous host tensor. The memory stays borrowed for reading until burn lets go of
/// it, and burn copies it before any write.
impl TryFrom<Tensor> for TensorData {
    type Error = Rejected<Tensor>;

    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        Rejected::attempt(tensor, share)
    }
}

fn share(tensor: &Tensor) -> Result<TensorData> {
    let dtype = their_dtype(tensor, "burn", DTYPES)?;
    expect_slice(tensor, "burn")?;
    let bytes = if tensor.is_empty() {
        // burn 0.22 refuses a misaligned buffer, even an empty one.
        Bytes::from_elems(Vec::<u64>::new())
    } else {
        Bytes::from_shared(tensor.clone().try_into()?, AllocationProperty::Other)
    };
    expect_plain_bools(tensor, "burn")?;
    TensorData::try_from_bytes(bytes, tensor.shape().to_vec(), dtype)
        .map_err(|refusal| error!(Shape, "burn cannot hold {tensor}: {refusal}"))
}
