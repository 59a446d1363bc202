//! The format's names for dtypes.

use crate::DType;
use crate::error::{Quoted, Result, error};

const NAMES: &[(&str, DType)] = &[
    ("BOOL", DType::BOOL),
    ("U8", DType::UINT8),
    ("U16", DType::UINT16),
    ("U32", DType::UINT32),
    ("U64", DType::UINT64),
    ("I8", DType::INT8),
    ("I16", DType::INT16),
    ("I32", DType::INT32),
    ("I64", DType::INT64),
    ("F16", DType::FLOAT16),
    ("BF16", DType::BFLOAT16),
    ("F32", DType::FLOAT32),
    ("F64", DType::FLOAT64),
    ("C64", DType::COMPLEX64),
    ("F8_E4M3", DType::FLOAT8_E4M3FN),
    ("F8_E4M3FNUZ", DType::FLOAT8_E4M3FNUZ),
    ("F8_E5M2", DType::FLOAT8_E5M2),
    ("F8_E5M2FNUZ", DType::FLOAT8_E5M2FNUZ),
    ("F8_E8M0", DType::FLOAT8_E8M0FNU),
    ("F6_E2M3", DType::FLOAT6_E2M3FN),
    ("F6_E3M2", DType::FLOAT6_E3M2FN),
    ("F4", DType::FLOAT4_E2M1FN),
];

pub(super) fn name(dtype: DType) -> Result<&'static str> {
    NAMES.iter().find(|row| row.1 == dtype).map(|row| row.0).ok_or_else(|| {
        let known: Vec<_> = NAMES.iter().map(|row| row.1.to_string()).collect();
        error!(DType, "safetensors has no dtype {dtype}; cast to one of {}", known.join(", "))
    })
}

pub(super) fn from_name(name: &str) -> Result<DType> {
    let found = NAMES.iter().find(|row| row.0 == name).map(|row| row.1);
    found.ok_or_else(|| error!(Data, "unknown safetensors dtype {}", Quoted(name)))
}
