//! What each framework can take, as measured. Conversions consult nothing else.

use super::Framework;
use crate::DType as D;
use crate::storage::ALIGNMENT;
use crate::{DType, Packing};

/// The strides that a framework takes, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layouts {
    Any,
    NoNegativeStrides,
    /// Contiguous in some order of the axes.
    Dense,
    RowMajor,
}

/// The address that a framework needs for the first element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alignment {
    Any,
    /// That of one number. Compiled kernels assume it, though the import does not check.
    Natural,
    /// That of a whole element on a device, and for `complex128`, whose kernels crash on less.
    /// Other host data can lie anywhere, as weights in older safetensors files do.
    MostlyAny,
    Bytes(usize),
}

/// What a framework does with read-only memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadOnly {
    /// It keeps the mark, or never writes.
    Safe,
    /// It ignores the mark, or asks for a capsule that has none.
    MayWrite,
}

pub(super) struct Accepts {
    pub title: &'static str,
    /// What `convert` calls it.
    pub name: &'static str,
    pub module: &'static str,
    pub dtypes: &'static [&'static [DType]],
    /// How it stores sub-byte values, and how many make one element.
    pub subbyte: (Packing, u16),
    pub layouts: Layouts,
    pub alignment: Alignment,
    pub read_only: ReadOnly,
    /// Whether it has arrays on other devices than the host.
    pub devices: bool,
    /// Why it copies host memory itself whatever it is given, if it does.
    pub copies_host: Option<&'static str>,
}

impl Accepts {
    #[inline(always)]
    pub(super) fn has(&self, dtype: DType) -> bool {
        self.dtypes.iter().any(|group| group.contains(&dtype))
    }
}

const COMMON: &[DType] = &[
    D::FLOAT32,
    D::UINT8,
    D::INT64,
    D::FLOAT16,
    D::INT32,
    D::INT8,
    D::INT16,
    D::UINT16,
    D::UINT32,
    D::UINT64,
];
const STANDARD: &[DType] = &[D::FLOAT64, D::BOOL, D::COMPLEX64, D::COMPLEX128];
const POPULAR_FLOAT8: &[DType] =
    &[D::FLOAT8_E4M3FN, D::FLOAT8_E4M3FNUZ, D::FLOAT8_E5M2, D::FLOAT8_E5M2FNUZ, D::FLOAT8_E8M0FNU];
const OTHER_FLOAT8: &[DType] = &[D::FLOAT8_E3M4, D::FLOAT8_E4M3, D::FLOAT8_E4M3B11FNUZ];

/// JAX halves these without a word, unless `jax_enable_x64` is set.
pub(super) const NEEDS_JAX_X64: &[DType] = &[D::INT64, D::UINT64, D::FLOAT64, D::COMPLEX128];

/// JAX 0.7 takes a transposed tensor and reads it as row-major. This release is known not to.
pub(super) const JAX_KEEPS_STRIDES_SINCE: (u32, u32) = (0, 10);

/// Some earlier releases refuse fp4 in a capsule on the CPU, and are given a NumPy array instead.
pub(super) const JAX_IMPORTS_SUBBYTE_SINCE: (u32, u32) = (0, 12);

const NUMPY: Accepts = Accepts {
    title: "NumPy",
    name: "numpy",
    module: "numpy",
    dtypes: &[
        COMMON,
        STANDARD,
        // These through ml_dtypes.
        &[D::BFLOAT16, D::COMPLEX32, D::BCOMPLEX32, D::INT4, D::UINT4],
        POPULAR_FLOAT8,
        OTHER_FLOAT8,
        &[D::FLOAT6_E2M3FN, D::FLOAT6_E3M2FN, D::FLOAT4_E2M1FN],
    ],
    subbyte: (Packing::Padded, 1),
    layouts: Layouts::Any,
    alignment: Alignment::Any,
    read_only: ReadOnly::Safe,
    devices: false,
    copies_host: None,
};

const TORCH: Accepts = Accepts {
    title: "PyTorch",
    name: "torch",
    module: "torch",
    dtypes: &[COMMON, STANDARD, &[D::BFLOAT16, D::COMPLEX32, D::FLOAT4_E2M1FN], POPULAR_FLOAT8],
    subbyte: (Packing::Packed, 2),
    layouts: Layouts::NoNegativeStrides,
    alignment: Alignment::MostlyAny,
    read_only: ReadOnly::MayWrite,
    devices: true,
    copies_host: None,
};

const JAX: Accepts = Accepts {
    title: "JAX",
    name: "jax",
    module: "jax.dlpack",
    dtypes: &[COMMON, STANDARD, &[D::BFLOAT16, D::FLOAT4_E2M1FN], POPULAR_FLOAT8, OTHER_FLOAT8],
    subbyte: (Packing::Packed, 1),
    layouts: Layouts::Dense,
    alignment: Alignment::Bytes(ALIGNMENT),
    read_only: ReadOnly::Safe,
    devices: true,
    copies_host: None,
};

const PYARROW: Accepts = Accepts {
    title: "PyArrow",
    name: "pyarrow",
    module: "pyarrow",
    dtypes: &[COMMON, &[D::FLOAT64]],
    subbyte: (Packing::Packed, 1),
    layouts: Layouts::NoNegativeStrides,
    alignment: Alignment::Natural,
    read_only: ReadOnly::Safe,
    devices: false,
    copies_host: None,
};

const TENSORFLOW: Accepts = Accepts {
    title: "TensorFlow",
    name: "tensorflow",
    module: "tensorflow",
    dtypes: &[COMMON, STANDARD, &[D::BFLOAT16]],
    subbyte: (Packing::Packed, 1),
    layouts: Layouts::RowMajor,
    // On less, its first operation aborts the process.
    alignment: Alignment::Bytes(ALIGNMENT),
    read_only: ReadOnly::MayWrite,
    devices: true,
    copies_host: None,
};

const MLX: Accepts = Accepts {
    title: "MLX",
    name: "mlx",
    module: "mlx.core",
    dtypes: &[COMMON, &[D::FLOAT64, D::BOOL, D::COMPLEX64, D::BFLOAT16]],
    subbyte: (Packing::Packed, 1),
    layouts: Layouts::NoNegativeStrides,
    alignment: Alignment::Natural,
    read_only: ReadOnly::Safe,
    devices: true,
    copies_host: Some("MLX copies all host memory that it imports"),
};

const CUPY: Accepts = Accepts {
    title: "CuPy",
    name: "cupy",
    module: "cupy",
    dtypes: &[COMMON, STANDARD],
    subbyte: (Packing::Packed, 1),
    layouts: Layouts::Any,
    alignment: Alignment::Natural,
    read_only: ReadOnly::MayWrite,
    devices: true,
    copies_host: Some("CuPy arrays live on the GPU"),
};

impl Framework {
    #[inline]
    pub(super) const fn accepts(self) -> &'static Accepts {
        match self {
            Self::NumPy => &NUMPY,
            Self::Torch => &TORCH,
            Self::Jax => &JAX,
            Self::PyArrow => &PYARROW,
            Self::TensorFlow => &TENSORFLOW,
            Self::Mlx => &MLX,
            Self::CuPy => &CUPY,
        }
    }
}
