//! Elements as `f64`.

use super::float8::*;
use super::{Bool, Element, Widen};

/// An element that is a real number, or a boolean taken as 0 or 1.
pub trait Real: Element {
    /// The nearest `f64`.
    fn to_f64(self) -> f64;
}

impl Real for Bool {
    #[inline]
    fn to_f64(self) -> f64 {
        self.get().into()
    }
}

macro_rules! reals {
    ($($rust:ty),*) => {$(
        impl Real for $rust {
            #[inline]
            fn to_f64(self) -> f64 {
                self.widen() as f64
            }
        }
    )*};
}

reals!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f32, f64);
reals!(F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0Fnu);
#[cfg(feature = "half")]
reals!(half::f16, half::bf16);
