//! Loops that turn each value of a run into another, in plain Rust that the compiler vectorises.

#![allow(unsafe_code)]

use crate::dtype::DType;
use crate::number::narrow::{self, Narrow};

/// Converts a number of contiguous values. The pointers need no alignment.
///
/// # Safety
/// The source must be readable and the destination writable for that many, and the two must be
/// disjoint. The processor must have the features of the level that the loop came from.
pub(in crate::engine) type Loop = unsafe fn(&Params, *const u8, *mut u8, usize);

/// What a [`Loop`] needs to know at run time.
#[derive(Clone, Copy)]
pub(in crate::engine) enum Params {
    None,
    Mask(u64),
    Range(f64, f64),
    Limits(i64, u64),
    Narrow(Narrow),
    Scalars { from: DType, to: DType, saturate: bool },
}

/// A loop that is compiled once for each instruction set.
pub(in crate::engine) trait Body {
    /// The bytes of one value in the source, and in the destination.
    const SIZES: [usize; 2];

    /// # Safety
    /// `src` must be readable and `dst` writable for `count` values, and the two disjoint.
    unsafe fn run(params: &Params, src: *const u8, dst: *mut u8, count: usize);
}

/// Defines the [`Body`] that applies a function to each value. The function's second
/// argument, if any, is a pattern for the [`Params`].
macro_rules! define_body {
    ($name:ident, |$x:ident: $from:ty $(, $params:pat_param)?| -> $to:ty $body:block) => {
        pub(in crate::engine) struct $name;

        impl $crate::engine::kernels::elementwise::Body for $name {
            const SIZES: [usize; 2] = [size_of::<$from>(), size_of::<$to>()];

            /// # Safety
            /// As the trait says.
            #[inline(always)]
            unsafe fn run(_params: &Params, src: *const u8, dst: *mut u8, count: usize) {
                $(let $params = *_params else { return };)?
                let mut index = 0;
                while index < count {
                    // SAFETY: the caller promises `count` values in the source.
                    let $x = unsafe { src.cast::<$from>().add(index).read_unaligned() };
                    #[allow(clippy::unnecessary_cast)]
                    let value: $to = $body;
                    // SAFETY: and as many in the destination.
                    unsafe { dst.cast::<$to>().add(index).write_unaligned(value) };
                    index += 1;
                }
            }
        }
    };
}

pub(in crate::engine) use define_body;

define_body!(EncodeByte, |x: f32, Params::Narrow(format)| -> u8 { format.encode(x) as u8 });
define_body!(DecodeByte, |x: u8, Params::Narrow(format)| -> f32 { format.decode(x.into()) });
define_body!(EncodeHalf, |x: f32, Params::Narrow(format)| -> u16 { format.encode(x) as u16 });
define_body!(DecodeHalf, |x: u16, Params::Narrow(format)| -> f32 { format.decode(x.into()) });
define_body!(EncodeBfloat16, |x: f32| -> u16 { narrow::encode_bfloat16(x) });
define_body!(DecodeBfloat16, |x: u16| -> u32 { u32::from(x) << 16 });
define_body!(EncodeScale, |x: f32| -> u8 { narrow::encode_scale(x, false) });
define_body!(DecodeScale, |x: u8| -> f32 { narrow::decode_scale(x) });

define_body!(UnpackFours, |x: u8| -> u16 { (u16::from(x) | u16::from(x) << 4) & 0x0f0f });
define_body!(PackFours, |x: u16| -> u8 { (x & 0xf | x >> 4 & 0xf0) as u8 });
define_body!(UnpackSixes, |x: [u8; 3]| -> u32 {
    let x = u32::from_le_bytes([x[0], x[1], x[2], 0]);
    let x = x & 0xfff | x << 4 & 0x0fff_0000;
    x & 0x003f_003f | x << 2 & 0x3f00_3f00
});
define_body!(PackSixes, |x: u32| -> [u8; 3] {
    let x = x & 0x003f_003f | x >> 2 & 0x0fc0_0fc0;
    let [a, b, c, _] = (x & 0xfff | x >> 4 & 0xff_f000).to_le_bytes();
    [a, b, c]
});

/// The casts from `f32` and back that are worth writing by hand. A byte holds any signed
/// format of 8 bits or fewer.
pub(in crate::engine) struct FloatLoops {
    pub encode_half: Loop,
    pub decode_half: Loop,
    pub encode_bfloat16: Loop,
    pub encode_byte: Loop,
    pub decode_byte: Loop,
}

pub(super) const PORTABLE_FLOAT_LOOPS: FloatLoops = FloatLoops {
    encode_half: EncodeHalf::run,
    decode_half: DecodeHalf::run,
    encode_bfloat16: EncodeBfloat16::run,
    encode_byte: EncodeByte::run,
    decode_byte: DecodeByte::run,
};
