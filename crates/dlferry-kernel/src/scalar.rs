//! The Rust types of an operator's scalar parameters.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScalarKind {
    Float,
    Integer {
        least: i64,
        most: i64,
    },
    Bool,
    /// One of these names. Its number is its place among them.
    Choice(&'static [&'static str]),
}

// With a tag of one byte, the compiler would copy the rest in pieces that stall the processor.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScalarValue {
    Float(f64),
    Integer(i128),
    Bool(bool),
    /// An optional scalar that is left out.
    Absent,
}

impl ScalarValue {
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.integer() as f64,
        }
    }

    #[inline]
    pub fn integer(self) -> i128 {
        match self {
            Self::Float(value) => value as i128,
            Self::Integer(value) => value,
            Self::Bool(value) => value.into(),
            Self::Absent => 0,
        }
    }

    #[inline]
    pub fn bool(self) -> bool {
        self.integer() != 0
    }
}

/// The type of a scalar parameter.
#[diagnostic::on_unimplemented(
    message = "expected a tensor (`T`, a reference or a view) or a scalar, or an `Option` of either; \
               got `{Self}`",
    note = "a scalar is f64, f32, i64, i32, isize, usize, u32, bool, or an enum with \
            `#[derive(dlferry::Choice)]`"
)]
pub trait ScalarType: Sized {
    /// Which values it takes.
    const KIND: ScalarKind;
    /// Whether it takes [`ScalarValue::Absent`] too.
    const IS_OPTIONAL: bool = false;

    /// The value of a number that has been checked against [`KIND`](Self::KIND).
    fn from_number(number: ScalarValue) -> Self;

    /// The number that stands for the value.
    fn into_number(self) -> ScalarValue;
}

macro_rules! scalar_types {
    ($($own:ty: $kind:expr, $variant:ident, $read:ident;)*) => {$(
        impl ScalarType for $own {
            const KIND: ScalarKind = $kind;

            #[inline(always)]
            fn from_number(number: ScalarValue) -> Self {
                number.$read() as Self
            }

            #[inline(always)]
            fn into_number(self) -> ScalarValue {
                ScalarValue::$variant(self as _)
            }
        }
    )*};
}

const fn integers(least: i64, most: i64) -> ScalarKind {
    ScalarKind::Integer { least, most }
}

scalar_types! {
    f64: ScalarKind::Float, Float, float;
    f32: ScalarKind::Float, Float, float;
    i64: integers(i64::MIN, i64::MAX), Integer, integer;
    isize: integers(i64::MIN, i64::MAX), Integer, integer;
    usize: integers(0, i64::MAX), Integer, integer;
    i32: integers(i32::MIN as i64, i32::MAX as i64), Integer, integer;
    u32: integers(0, u32::MAX as i64), Integer, integer;
    bool: ScalarKind::Bool, Bool, bool;
}

impl<S: ScalarType> ScalarType for Option<S> {
    const KIND: ScalarKind = S::KIND;
    const IS_OPTIONAL: bool = true;

    #[inline(always)]
    fn from_number(number: ScalarValue) -> Self {
        (number != ScalarValue::Absent).then(|| S::from_number(number))
    }

    #[inline(always)]
    fn into_number(self) -> ScalarValue {
        self.map_or(ScalarValue::Absent, S::into_number)
    }
}
