//! The format's names for dtypes.

use crate::DType;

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

pub(super) fn name(dtype: DType) -> Option<&'static str> {
    NAMES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub(super) fn from_name(name: &str) -> Option<DType> {
    NAMES.iter().find(|row| row.0 == name).map(|row| row.1)
}

/// The dtypes of the format, by our names, for an error message.
pub(super) fn listed() -> String {
    NAMES.iter().map(|row| row.1.to_string()).collect::<Vec<_>>().join(", ")
}
