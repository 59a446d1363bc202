//! What an element is.

mod names;
mod table;

use dlferry_sys::{DLDataType, DLDataTypeCode, kDLBool, kDLFloat4_e2m1fn};

use crate::error::{Error, Result, bail};
pub(crate) use dlferry_kernel::cast::{FloatFormat, Specials};
pub(crate) use table::Kind;
use table::{Row, TABLE};

/// The type of a tensor's elements: DLPack's (code, bits, lanes).
///
/// A dtype that this release does not know is still a valid value, so that a tensor of a
/// newer type can be held and passed on. It cannot be read.
///
/// ```
/// use dlferry::DType;
///
/// assert_eq!(DType::of::<f32>(), DType::FLOAT32);
/// assert_eq!("torch.bfloat16".parse::<DType>()?, DType::BFLOAT16);
/// assert_eq!(DType::FLOAT4_E2M1FN.with_lanes(2)?.to_string(), "float4_e2m1fn_x2");
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType(u32);

/// How elements that do not fill whole bytes are stored. It means nothing for other dtypes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Back to back, the first element in the lowest bits.
    #[default]
    Packed,
    /// Each element in the low bits of its own bytes.
    Padded,
}

impl DType {
    const fn join(code: u8, bits: u8, lanes: u16) -> Self {
        Self(code as u32 | (bits as u32) << 8 | (lanes as u32) << 16)
    }

    /// The dtype with DLPack's type code, bits per lane and number of lanes.
    ///
    /// # Errors
    /// If `bits` or `lanes` is 0, or the code has one width and `bits` is another.
    #[inline]
    pub fn new(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        if bits == 0 || lanes == 0 {
            bail!(Malformed, "a dtype needs bits and lanes above 0, got {bits} bits, {lanes} lanes")
        }
        let dtype = Self::join(code, bits, lanes);
        // The standard allows only one width for bool, and for each float of 8, 6 and 4 bits.
        if (kDLBool.0..=kDLFloat4_e2m1fn.0).contains(&code)
            && !dtype.is_known()
            && let Some(row) = TABLE.iter().find(|row| row.dtype.code() == code)
        {
            bail!(Malformed, "{} has {} bits, got {bits} bits", row.name, row.dtype.bits())
        }
        Ok(dtype)
    }

    /// DLPack's type code.
    pub const fn code(self) -> u8 {
        self.0 as u8
    }

    /// The width of one lane.
    pub const fn bits(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// The number of values in one element.
    pub const fn lanes(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The (code, bits, lanes) that [`DType::new`] takes.
    pub const fn parts(self) -> (u8, u8, u16) {
        (self.code(), self.bits(), self.lanes())
    }

    /// The vector type with `lanes` values of this one's lane type.
    ///
    /// # Errors
    /// If `lanes` is 0.
    pub fn with_lanes(self, lanes: u16) -> Result<Self> {
        Self::new(self.code(), self.bits(), lanes)
    }

    /// The vector type with `lanes` times as many lanes, for use in constants.
    pub(crate) const fn times(self, lanes: usize) -> Self {
        let lanes = self.lanes() as usize * lanes;
        assert!(lanes >= 1 && lanes <= u16::MAX as usize, "a dtype has 1 to 65535 lanes");
        Self::join(self.code(), self.bits(), lanes as u16)
    }

    /// The type of one lane.
    pub const fn lane(self) -> Self {
        Self::join(self.code(), self.bits(), 1)
    }

    /// The bytes that one element takes on its own, rounded up.
    pub const fn itemsize(self) -> usize {
        self.item_bits(Packing::Padded) / 8
    }

    /// The bits from one element to the next.
    pub(crate) const fn item_bits(self, packing: Packing) -> usize {
        let bits = self.bits() as usize * self.lanes() as usize;
        match packing {
            Packing::Packed => bits,
            Packing::Padded => bits.next_multiple_of(8),
        }
    }

    /// The bytes that `count` elements take together, or `None` above `isize::MAX`.
    #[inline]
    pub const fn nbytes(self, count: usize, packing: Packing) -> Option<usize> {
        let bytes = (count as u128 * self.item_bits(packing) as u128).div_ceil(8);
        if bytes <= isize::MAX as u128 { Some(bytes as usize) } else { None }
    }

    /// Whether an element ends within a byte, so that [`Packing`] matters.
    pub const fn is_subbyte(self) -> bool {
        !self.item_bits(Packing::Packed).is_multiple_of(8)
    }

    /// Whether the lane type is one of [`DType::ALL`].
    pub fn is_known(self) -> bool {
        self.row().is_some()
    }

    /// Whether the lanes are booleans.
    pub fn is_bool(self) -> bool {
        matches!(self.kind(), Some(Kind::Bool))
    }

    /// Whether the lanes are signed or unsigned integers.
    pub fn is_integer(self) -> bool {
        self.is_signed_integer() || self.is_unsigned_integer()
    }

    /// Whether the lanes are signed integers.
    pub fn is_signed_integer(self) -> bool {
        matches!(self.kind(), Some(Kind::Int))
    }

    /// Whether the lanes are unsigned integers.
    pub fn is_unsigned_integer(self) -> bool {
        matches!(self.kind(), Some(Kind::UInt))
    }

    /// Whether the lanes are real floats of any width.
    pub fn is_float(self) -> bool {
        matches!(self.kind(), Some(Kind::Float(_)))
    }

    /// Whether the lanes are complex numbers.
    pub fn is_complex(self) -> bool {
        matches!(self.kind(), Some(Kind::Complex(_)))
    }

    /// Whether the lanes are opaque handles.
    pub fn is_handle(self) -> bool {
        matches!(self.kind(), Some(Kind::Handle))
    }

    /// What the lanes are, if they are known.
    pub(crate) const fn kind(self) -> Option<Kind> {
        match self.row() {
            Some(row) => Some(row.kind),
            None => None,
        }
    }

    const fn row(self) -> Option<&'static Row> {
        match self.index() {
            Some(index) => Some(&TABLE[index]),
            None => None,
        }
    }
}

impl TryFrom<DLDataType> for DType {
    type Error = Error;

    #[inline]
    fn try_from(raw: DLDataType) -> Result<Self> {
        Self::new(raw.code.0, raw.bits, raw.lanes)
    }
}

impl From<DType> for DLDataType {
    #[inline]
    fn from(dtype: DType) -> Self {
        Self { code: DLDataTypeCode(dtype.code()), bits: dtype.bits(), lanes: dtype.lanes() }
    }
}
