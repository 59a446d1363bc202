//! Loops that turn each value of a run into another, in plain Rust that the compiler vectorises.

#![allow(unsafe_code)]

use super::screen::Screen;
use crate::dtype::DType;
use crate::element::Element;
use crate::number::narrow::{self, Narrow};

/// Converts a number of contiguous values. The pointers need no alignment.
///
/// # Safety
/// The source must be readable and the destination writable for that many, and the two must be
/// disjoint. The processor must have the features of the level that the loop came from.
pub type Loop = unsafe fn(&Params, *const u8, *mut u8, usize);

/// A [`Loop`] that also says whether the screen may catch a value of its source. To save time it
/// errs on the side of `true`: for infinity and NaN, and for a very short run. If it says `true` of
/// integers, its results do not count, since it may have taken the integers to be small.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a [`Loop`].
pub type ScreenedLoop = unsafe fn(&Params, &Screen, *const u8, *mut u8, usize) -> bool;

/// What a [`Loop`] needs to know at run time.
#[derive(Clone, Copy)]
pub enum Params {
    None,
    Mask(u64),
    Range(f64, f64),
    Limits(i64, u64),
    Narrow(Narrow),
    Scalars { from: DType, to: DType, saturate: bool },
}

/// A function of one value, whose loop is compiled once for each instruction set.
pub trait Body: Sized {
    type From: Element;
    type To: Element;

    /// The bytes of one value in the source, and in the destination.
    const SIZES: [usize; 2] = [size_of::<Self::From>(), size_of::<Self::To>()];
    /// The loop for the target's baseline.
    const RUN: Loop = run::<Self>;

    /// The function, unless `params` are of another kind than it takes.
    fn function(params: &Params) -> Option<impl Fn(Self::From) -> Self::To>;
}

/// Defines a [`Body`] from a closure. Its second argument, if any, is a pattern for the [`Params`].
macro_rules! define_body {
    ($name:ident, |$x:ident: $from:ty $(, $params:pat_param)?| -> $to:ty $body:block) => {
        pub struct $name;

        impl Body for $name {
            type From = $from;
            type To = $to;

            #[inline(always)]
            #[allow(clippy::unnecessary_cast)]
            fn function(_params: &Params) -> Option<impl Fn($from) -> $to> {
                $(let $params = *_params else { return None };)?
                Some(#[inline(always)] move |$x: $from| $body)
            }
        }
    };
}

/// Expands `$body` with `$name` standing for the listed type that `$key` selects.
macro_rules! select_type {
    ($key:expr, $name:ident in {$($pattern:pat => $rust:ty),+}, $body:expr) => {
        match $key {
            $(#[allow(clippy::unnecessary_cast, reason = "it is needed for the other types")]
            $pattern => {
                type $name = $rust;
                $body
            })+
        }
    };
}

/// Expands `$body` with `$name` standing for the unsigned integer of `$size` bytes.
macro_rules! select_word {
    ($size:expr, $name:ident, $body:expr) => {
        select_type!($size, $name in {1 => u8, 2 => u16, 4 => u32, _ => u64}, $body)
    };
}

pub(crate) use {define_body, select_type, select_word};

/// Applies the function of `B` to each value.
///
/// # Safety
/// The pointers must meet the conditions of a [`Loop`].
#[inline(always)]
pub unsafe fn run<B: Body>(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let Some(function) = B::function(params) else { return };
    let mut index = 0;
    while index < count {
        // SAFETY: both sides hold `count` values, and any bits are a valid element.
        unsafe {
            let value = function(src.cast::<B::From>().add(index).read_unaligned());
            dst.cast::<B::To>().add(index).write_unaligned(value);
        }
        index += 1;
    }
}

/// The loop of `B` with a screen in it, for a source of floats or else of integers.
///
/// # Safety
/// The pointers must meet the conditions of a [`Loop`].
#[inline(always)]
#[cfg_attr(not(all(target_arch = "x86_64", not(miri))), expect(dead_code))]
pub unsafe fn run_screened<B: Body, const FLOATS: bool>(
    params: &Params,
    &Screen { keep, first, span }: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    let [src_size, dst_size] = B::SIZES;
    const { assert!(matches!(B::SIZES[0], 1 | 2 | 4 | 8)) };
    select_word!(src_size, Word, {
        // SAFETY: each index is below `count`, so the value is inside both of the caller's runs.
        let numbers = (0..count).map(|index| unsafe {
            let source = src.add(index * src_size);
            let bits = source.cast::<Word>().read_unaligned();
            run::<B>(params, source, dst.add(index * dst_size), 1);
            bits
        });
        if FLOATS && src_size == 8 {
            // AVX2 has no maximum of 64-bit numbers, and the upper half is enough to err safely.
            let upper = |bits: u64| (bits >> 32) as u32;
            numbers.map(|x| upper(x as u64) & upper(keep)).fold(0, Ord::max) >= upper(first)
        } else if FLOATS {
            numbers.map(|x| x & keep as Word).fold(0, Ord::max) >= first as Word
        } else {
            // The integers that are not caught number a power of two, and the bias moves them to 0.
            let bias = !first.wrapping_add(span) as Word;
            let sums = numbers.map(|x| x.wrapping_add(bias));
            sums.fold(0, |all, sum| all | sum) >= (first as Word).wrapping_add(bias)
        }
    })
}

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

/// Defines the [`Body`] that truncates floats as `as` does, but to the limits in its parameters.
/// `as` vectorises badly, so clamping and then converting is faster.
macro_rules! define_truncation {
    ($name:ident, $float:ty => $integer:ty, within $low:ty, $high:ty) => {
        define_body!($name, |x: $float, Params::Limits(low, high)| -> $integer {
            let low = <$float>::from(low as $low);
            let high = <$float>::from(high as $high);
            let x = if x.is_nan() { 0.0 } else { x };
            let x = if x > low { x } else { low };
            let x = if x < high { x } else { high };
            // SAFETY: the value is between two limits whose types fit in an `i32`.
            unsafe { x.to_int_unchecked::<i32>() as $integer }
        });
    };
}

define_truncation!(SingleToByte, f32 => u8, within i8, u8);
define_truncation!(SingleToShort, f32 => u16, within i16, u16);
define_truncation!(DoubleToInt, f64 => i32, within i32, i32);
