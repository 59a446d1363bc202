//! What a consumer can take without a copy. A conversion's plan depends on nothing else about
//! the consumer.

use crate::DType as D;
use crate::{DType, Packing};

/// The strides that a consumer takes, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layouts {
    Any,
    NoNegativeStrides,
    /// No negative strides, and no gaps if there is only one axis.
    DenseColumns,
    /// Contiguous in some order of the axes.
    Dense,
    RowMajor,
}

/// The address that a consumer needs for the first element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Alignment {
    Any,
    /// The alignment of one number. Compiled kernels assume it, though the import does not check.
    Natural,
    /// The alignment of a whole element on a device, and for `complex128`, whose kernels crash on less.
    /// Other host data can lie anywhere, as weights in older safetensors files do.
    MostlyAny,
    Bytes {
        host: usize,
        device: usize,
    },
}

/// The devices on which a consumer has arrays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Devices {
    /// It takes each device under the name that the tensor gives.
    Any,
    /// Pinned memory must be called the CPU's.
    AllButPinned,
    /// Pinned memory must be called the CPU's, and managed memory its CUDA device's.
    AllButPinnedAndManaged,
    CpuOnly,
}

#[derive(Clone, Copy)]
pub(crate) struct Accepts {
    /// What messages call the consumer.
    pub title: &'static str,
    /// `None` for every dtype.
    pub dtypes: Option<&'static [&'static [DType]]>,
    /// How it stores values of less than a byte. `None` for either way.
    pub packing: Option<Packing>,
    /// How many values of less than a byte make one element. `None` for any number.
    pub subbyte_lanes: Option<u16>,
    /// The dtypes that it takes from the host only as a padded copy.
    pub padded_copies: &'static [DType],
    /// Whether it computes wrong values from a `bool` whose byte is neither 0 nor 1.
    pub needs_clean_bools: bool,
    /// Whether it assumes that nothing else uses an array's memory. JAX expects the values never to
    /// change, and writes over them when the array is donated.
    pub needs_private_memory: bool,
    pub layouts: Layouts,
    /// Whether axes of length 1 keep the strides that they came with. If not they get row-major
    /// ones, without which JAX and PyArrow do not count the tensor as row-major.
    pub keeps_given_strides: bool,
    pub alignment: Alignment,
    /// Whether it would let read-only memory be written: it ignores the mark, or asks for a
    /// capsule that has none.
    pub loses_read_only: bool,
    /// Whether it loses the read-only mark, and needs packing, because its capsule has no flags.
    pub is_legacy_capsule: bool,
    pub devices: Devices,
    /// Why it copies host memory itself whatever it is given, if it does.
    pub copies_host: Option<&'static str>,
    /// The setting to turn on, if for want of it the consumer would halve 64-bit values.
    pub missing_64_bit_setting: Option<&'static str>,
}

impl Accepts {
    /// Our own `Tensor`, and a versioned capsule.
    pub(crate) const ANYTHING: Self = Self {
        title: "dlferry",
        dtypes: None,
        packing: None,
        subbyte_lanes: None,
        padded_copies: &[],
        needs_clean_bools: false,
        needs_private_memory: false,
        layouts: Layouts::Any,
        keeps_given_strides: true,
        alignment: Alignment::Any,
        loses_read_only: false,
        is_legacy_capsule: false,
        devices: Devices::Any,
        copies_host: None,
        missing_64_bit_setting: None,
    };

    /// What most frameworks have in common.
    pub(crate) const FRAMEWORK: Self = Self {
        packing: Some(Packing::Packed),
        subbyte_lanes: Some(1),
        keeps_given_strides: false,
        devices: Devices::AllButPinned,
        ..Self::ANYTHING
    };

    /// A library of which nothing is known.
    pub(crate) const UNKNOWN: Self =
        Self { title: "the other library", loses_read_only: true, ..Self::ANYTHING };

    /// A legacy capsule, which has no flags.
    pub(crate) const LEGACY_CAPSULE: Self =
        Self { is_legacy_capsule: true, packing: Some(Packing::Packed), ..Self::UNKNOWN };

    #[inline(always)]
    pub(crate) fn has(&self, dtype: DType) -> bool {
        self.dtypes.is_none_or(|groups| groups.iter().any(|group| group.contains(&dtype)))
    }
}

/// The dtypes that every framework has.
pub(crate) const COMMON: &[DType] = &[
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
/// The other dtypes of the array API standard.
pub(crate) const STANDARD: &[DType] = &[D::FLOAT64, D::BOOL, D::COMPLEX64, D::COMPLEX128];
pub(crate) const POPULAR_FLOAT8: &[DType] =
    &[D::FLOAT8_E4M3FN, D::FLOAT8_E4M3FNUZ, D::FLOAT8_E5M2, D::FLOAT8_E5M2FNUZ, D::FLOAT8_E8M0FNU];
pub(crate) const OTHER_FLOAT8: &[DType] = &[D::FLOAT8_E3M4, D::FLOAT8_E4M3, D::FLOAT8_E4M3B11FNUZ];
