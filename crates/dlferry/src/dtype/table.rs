//! The one description of each dtype. Names, predicates, sizes and casts derive from it.

use dlferry_sys::*;

use dlferry_kernel::cast::{FloatFormat, Specials};

use super::DType;

/// What one lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    Int,
    UInt,
    Float(FloatFormat),
    /// A real and an imaginary part of this dtype.
    Complex(DType),
    Handle,
}

pub(super) struct Row {
    pub dtype: DType,
    pub name: &'static str,
    pub kind: Kind,
}

const fn float(exponent: u32, mantissa: u32, bias: i32, specials: Specials) -> Kind {
    Kind::Float(FloatFormat { exponent, mantissa, bias, specials })
}

macro_rules! dtypes {
    ($($constant:ident $name:literal $code:ident $bits:literal $kind:expr;)*) => {
        impl DType {
            $(
                #[doc = concat!("`", $name, "`.")]
                pub const $constant: Self = Self::join($code.0, $bits, 1);
            )*

            /// Every known dtype of one lane.
            pub const ALL: &'static [Self] = &[$(Self::$constant),*];
        }

        pub(super) const TABLE: &[Row] = {
            use {Kind::*, Specials::*};
            &[$(Row { dtype: DType::$constant, name: $name, kind: $kind }),*]
        };
    };
}

dtypes! {
    BOOL               "bool"               kDLBool               8   Bool;
    INT4               "int4"               kDLInt                4   Int;
    INT8               "int8"               kDLInt                8   Int;
    INT16              "int16"              kDLInt                16  Int;
    INT32              "int32"              kDLInt                32  Int;
    INT64              "int64"              kDLInt                64  Int;
    INT128             "int128"             kDLInt                128 Int;
    UINT4              "uint4"              kDLUInt               4   UInt;
    UINT8              "uint8"              kDLUInt               8   UInt;
    UINT16             "uint16"             kDLUInt               16  UInt;
    UINT32             "uint32"             kDLUInt               32  UInt;
    UINT64             "uint64"             kDLUInt               64  UInt;
    UINT128            "uint128"            kDLUInt               128 UInt;
    FLOAT16            "float16"            kDLFloat              16  float(5, 10, 15, Ieee);
    BFLOAT16           "bfloat16"           kDLBfloat             16  float(8, 7, 127, Ieee);
    FLOAT32            "float32"            kDLFloat              32  float(8, 23, 127, Ieee);
    FLOAT64            "float64"            kDLFloat              64  float(11, 52, 1023, Ieee);
    COMPLEX32          "complex32"          kDLComplex            32  Complex(DType::FLOAT16);
    BCOMPLEX32         "bcomplex32"         kDLBcomplex           32  Complex(DType::BFLOAT16);
    COMPLEX64          "complex64"          kDLComplex            64  Complex(DType::FLOAT32);
    COMPLEX128         "complex128"         kDLComplex            128 Complex(DType::FLOAT64);
    FLOAT8_E3M4        "float8_e3m4"        kDLFloat8_e3m4        8   float(3, 4, 3, Ieee);
    FLOAT8_E4M3        "float8_e4m3"        kDLFloat8_e4m3        8   float(4, 3, 7, Ieee);
    FLOAT8_E4M3B11FNUZ "float8_e4m3b11fnuz" kDLFloat8_e4m3b11fnuz 8   float(4, 3, 11, NanNegativeZero);
    FLOAT8_E4M3FN      "float8_e4m3fn"      kDLFloat8_e4m3fn      8   float(4, 3, 7, NanAllOnes);
    FLOAT8_E4M3FNUZ    "float8_e4m3fnuz"    kDLFloat8_e4m3fnuz    8   float(4, 3, 8, NanNegativeZero);
    FLOAT8_E5M2        "float8_e5m2"        kDLFloat8_e5m2        8   float(5, 2, 15, Ieee);
    FLOAT8_E5M2FNUZ    "float8_e5m2fnuz"    kDLFloat8_e5m2fnuz    8   float(5, 2, 16, NanNegativeZero);
    FLOAT8_E8M0FNU     "float8_e8m0fnu"     kDLFloat8_e8m0fnu     8   float(8, 0, 127, NanAllOnes);
    FLOAT6_E2M3FN      "float6_e2m3fn"      kDLFloat6_e2m3fn      6   float(2, 3, 1, Finite);
    FLOAT6_E3M2FN      "float6_e3m2fn"      kDLFloat6_e3m2fn      6   float(3, 2, 3, Finite);
    FLOAT4_E2M1FN      "float4_e2m1fn"      kDLFloat4_e2m1fn      4   float(2, 1, 1, Finite);
    HANDLE             "handle"             kDLOpaqueHandle       64  Handle;
}

const CODES: usize = kDLBcomplex.0 as usize + 1;
const NO_ROW: u8 = u8::MAX;

/// Rows by code and by the highest set bit of the width, which no two rows of a code share.
const ROWS: &[[u8; 8]; CODES] = &{
    let mut rows = [[NO_ROW; 8]; CODES];
    let mut index = 0;
    while index < TABLE.len() {
        let dtype = TABLE[index].dtype;
        let slot = &mut rows[dtype.code() as usize][dtype.bits().ilog2() as usize];
        assert!(*slot == NO_ROW);
        *slot = index as u8;
        index += 1;
    }
    rows
};

impl DType {
    /// The place of the lane type in [`DType::ALL`].
    #[inline]
    pub(crate) const fn index(self) -> Option<usize> {
        if self.code() as usize >= CODES || self.bits() == 0 {
            return None;
        }
        let index = ROWS[self.code() as usize][self.bits().ilog2() as usize] as usize;
        if index < TABLE.len() && TABLE[index].dtype.bits() == self.bits() {
            Some(index)
        } else {
            None
        }
    }
}
