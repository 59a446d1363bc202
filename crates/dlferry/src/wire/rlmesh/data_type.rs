//! rlmesh's dtypes, and their two numberings.

use std::fmt;
use std::str::FromStr;

use crate::DType;
use crate::error::{Error, Quoted, Result, error};

/// Which release's numbers a peer uses for [`DataType`]. The numbers from 3 to 13 differ between
/// releases under one package name. A message cannot tell which it uses, so there is no default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Numbering {
    /// 0.1.0, and its release candidates from rc.2. It has no `bfloat16`.
    V0_1_0,
    /// 0.1.0-beta.3 and 0.1.0-rc.1.
    Beta3,
}

impl Numbering {
    fn order(self) -> &'static [DataType] {
        use DataType::*;
        match self {
            Self::V0_1_0 => &DataType::ALL[..13],
            Self::Beta3 => &[
                Unspecified,
                Bool,
                Uint8,
                Int32,
                Int64,
                Float16,
                Float32,
                Float64,
                Int8,
                Int16,
                Uint16,
                Uint32,
                Uint64,
                Bfloat16,
            ],
        }
    }
}

/// The release, as in `0.1.0-beta.3`.
impl fmt::Display for Numbering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V0_1_0 => "0.1.0",
            Self::Beta3 => "0.1.0-beta.3",
        })
    }
}

macro_rules! data_types {
    ($($variant:ident $dtype:ident),*) => {
        /// The element types of rlmesh. `TryFrom` converts to and from [`DType`], which has the
        /// size and the kind of each type.
        ///
        /// ```
        /// use dlferry::DType;
        /// use dlferry::rlmesh::{DataType, Numbering};
        ///
        /// let float = DataType::try_from(DType::FLOAT32)?;
        /// assert_eq!(float.number(Numbering::V0_1_0)?, 11);
        /// assert_eq!(DataType::from_number(11, Numbering::Beta3)?, DataType::Uint32);
        /// # Ok::<(), dlferry::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            /// What an absent field reads as. It has no size and no [`DType`].
            Unspecified,
            $(
                #[doc = concat!("[`DType::", stringify!($dtype), "`].")]
                $variant,
            )*
        }

        impl DataType {
            /// Every type of either numbering.
            pub const ALL: &'static [Self] = &[Self::Unspecified, $(Self::$variant),*];

            fn dtype(self) -> Option<DType> {
                match self {
                    Self::Unspecified => None,
                    $(Self::$variant => Some(DType::$dtype),)*
                }
            }
        }
    };
}

// In the order of `Numbering::V0_1_0`.
data_types! {
    Bool BOOL, Uint8 UINT8, Uint16 UINT16, Uint32 UINT32, Uint64 UINT64, Int8 INT8, Int16 INT16,
    Int32 INT32, Int64 INT64, Float16 FLOAT16, Float32 FLOAT32, Float64 FLOAT64, Bfloat16 BFLOAT16
}

impl DataType {
    /// The type that a message means by `number`.
    ///
    /// # Errors
    /// If `numbering` has no such number.
    pub fn from_number(number: i32, numbering: Numbering) -> Result<Self> {
        let order = numbering.order();
        let found = usize::try_from(number).ok().and_then(|index| order.get(index));
        found.copied().ok_or_else(|| {
            let last = order.len() - 1;
            error!(Data, "unknown dtype number {number}; rlmesh {numbering} has 0 to {last}")
        })
    }

    /// The number that stands for this type in a message.
    ///
    /// # Errors
    /// If `numbering` lacks the type.
    pub fn number(self, numbering: Numbering) -> Result<i32> {
        let index = numbering.order().iter().position(|other| *other == self);
        index
            .map(|index| index as i32)
            .ok_or_else(|| error!(DType, "rlmesh {numbering} has no dtype {self}; cast to float32"))
    }

    /// rlmesh's lower-case name, which [`str::parse`] matches exactly.
    pub fn name(self) -> &'static str {
        self.dtype().and_then(DType::name).unwrap_or("unspecified")
    }
}

impl TryFrom<DType> for DataType {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<Self> {
        Self::ALL.iter().copied().find(|own| own.dtype() == Some(dtype)).ok_or_else(|| {
            error!(DType, "rlmesh has no dtype {dtype}; cast to one of {}", specified_names())
        })
    }
}

impl TryFrom<DataType> for DType {
    type Error = Error;

    fn try_from(data_type: DataType) -> Result<Self> {
        data_type.dtype().ok_or_else(|| {
            error!(DType, "the dtype is unspecified; expected one of {}", specified_names())
        })
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|own| own.name() == name).ok_or_else(|| {
            let name = Quoted(name);
            error!(Argument, "unknown rlmesh dtype {name}; valid names are {}", specified_names())
        })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

fn specified_names() -> String {
    DataType::ALL[1..].iter().map(|own| own.name()).collect::<Vec<_>>().join(", ")
}
