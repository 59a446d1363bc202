//! Builds the cast between two dtypes as a short chain of loops over contiguous values.
//!
//! A loop for every pair of dtypes would take minutes to compile. Values instead pass through
//! `f32`, `f64` or a native integer, a cache-sized chunk at a time. No chain rounds twice.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::Mode;
use super::bounds::{CHECKED, Ends};
use super::check::Check;
use super::items::copy_run;
use super::kernels::Level;
use super::kernels::elementwise::{Body, DecodeBfloat16, Loop, Params, define_body};
use super::kernels::float_mode::DefaultFloatMode;
use super::kernels::screen::{Screen, ScreenedLoop};
use super::small_float::SmallFloat;
use crate::dtype::{DType, FloatFormat, Kind, Specials};
use crate::element::Widen;
use crate::number::{Scalar, float_format, integer_range, narrow, ones};

/// The longest chain takes a 64-bit integer to a clamped `complex32`.
const MAX_STAGES: usize = 5;
/// The values that go through the whole chain together.
const CHUNK: usize = 512;
/// The source bytes that are checked together. They must fit the first cache.
const CHECKED_BYTES: usize = 16 << 10;
const LARGEST_ITEM: usize = 16;
/// The two kinds of source that a loop can screen.
const FLOATS: bool = true;
const INTEGERS: bool = false;

/// Turns items of one size into items of another. A sub-byte value takes the low bits of a
/// byte; the others are ignored in the source and zero in the destination.
pub(super) struct Cast {
    pub src_size: usize,
    pub dst_size: usize,
    /// 2 where the loops see the parts of complex numbers, else 1.
    parts: usize,
    level: Level,
    /// In checked builds, the size of the values that the last stage writes.
    written_size: usize,
    /// How many of `stages` are initialised.
    len: usize,
    stages: [MaybeUninit<(Loop, Params)>; MAX_STAGES],
    check: Option<Check>,
    /// For a checked cast, the first stage with a screen in it, if there is such a loop.
    screened: Option<ScreenedLoop>,
}

/// Appends the loop that applies a function to each value. With `screening`, it also gets a twin
/// with a screen in it, for when it comes first in a checked cast.
macro_rules! stage {
    ($cast:ident screening $floats:expr, $($function:tt)+) => {{
        define_body!(Function, $($function)+);
        $cast.offer_screened($cast.level.compile_screened::<Function, { $floats }>());
        $cast.push($cast.level.compile::<Function>(), Function::SIZES, Params::None)
    }};
    ($cast:ident, $($function:tt)+) => {
        stage!($cast with Params::None, $($function)+)
    };
    ($cast:ident with $params:expr, $($function:tt)+) => {{
        define_body!(Function, $($function)+);
        $cast.push($cast.level.compile::<Function>(), Function::SIZES, $params)
    }};
}

/// Expands `$body` with `$name` standing for the listed type that `$key` selects.
macro_rules! select_type {
    ($key:expr, $name:ident in {$($pattern:pat => $rust:ty),+}, $body:expr) => {
        match $key {
            $($pattern => {
                type $name = $rust;
                $body
            })+
        }
    };
}

/// [`select_type`] for the integer dtypes of 8 to 64 bits.
macro_rules! select_integer {
    ($dtype:expr, $name:ident, $body:expr) => {
        select_type!(($dtype.is_signed_integer(), $dtype.bits()), $name in {
            (true, 8) => i8, (true, 16) => i16, (true, 32) => i32, (true, _) => i64,
            (false, 8) => u8, (false, 16) => u16, (false, 32) => u32, (false, _) => u64
        }, $body)
    };
}

impl Cast {
    /// The cast that moves items of `size` bytes as they are.
    #[inline(always)]
    pub fn identity(size: usize, level: Level) -> Self {
        Self {
            src_size: size,
            dst_size: size,
            parts: 1,
            level,
            written_size: 0,
            len: 0,
            stages: [const { MaybeUninit::uninit() }; MAX_STAGES],
            check: None,
            screened: None,
        }
    }

    /// By the default rules, between dtypes that are the same or that [`super::check_cast`] accepts.
    pub fn between(from: DType, to: DType, level: Level) -> Self {
        let mut cast = Self::identity(from.itemsize(), level);
        if from != to {
            cast.set_dtypes(from, to, Mode::Cast);
        }
        cast
    }

    /// Makes an identity convert between two lane types that [`super::check_cast`] accepts.
    pub fn set_dtypes(&mut self, from: DType, to: DType, mode: Mode) {
        (self.src_size, self.dst_size) = (from.itemsize(), to.itemsize());
        if mode == Mode::Checked {
            self.check = Check::new(from, to);
            // Tiles are padded with zeros, which this dtype would report as lost. The scalar level
            // uses no tiles.
            if to == DType::FLOAT8_E8M0FNU {
                self.level = Level::Scalar;
            }
        }
        self.push_stages(from, to, mode == Mode::Saturate);
        if CHECKED {
            assert_eq!(self.next_input_size() * self.parts, self.dst_size, "{from} to {to}");
        }
    }

    #[inline(always)]
    fn push_stages(&mut self, from: DType, to: DType, saturate: bool) {
        let saturate = saturate && !holds_every_float(to, from);
        let is_wide = |dtype: DType| dtype.bits() == 128 && dtype.is_integer();
        if self.level == Level::Scalar || is_wide(from) || is_wide(to) {
            let sizes = [self.src_size, self.dst_size];
            return self.push(by_scalars, sizes, Params::Scalars { from, to, saturate });
        }
        match (from.kind(), to.kind()) {
            (Some(Kind::Complex(from)), Some(Kind::Complex(to))) => {
                self.parts = 2;
                self.real(from, to, saturate);
            }
            (_, Some(Kind::Complex(part))) => {
                self.real(from, part, saturate);
                select_type!(part.bits(), T in {16 => u16, 32 => u32, _ => u64}, {
                    stage!(self, |x: T| -> [T; 2] { [x, 0] })
                });
            }
            _ => self.real(from, to, saturate),
        }
    }

    pub fn is_identity(&self) -> bool {
        self.len == 0 && self.check.is_none()
    }

    /// A value that a checked cast has lost so far.
    pub fn lost(&self) -> Option<Scalar> {
        self.check.as_ref()?.lost()
    }

    pub fn level(&self) -> Level {
        self.level
    }

    /// Converts `count` contiguous items.
    ///
    /// # Safety
    /// The source must be readable and the destination writable for that many, and the two must
    /// be disjoint.
    #[inline]
    pub unsafe fn run(&self, ends: Ends, count: usize) {
        // SAFETY: both functions ask for what the caller has promised.
        unsafe {
            match &self.check {
                None => self.run_stages(ends, count),
                Some(check) => self.run_checked(check, ends, count),
            }
        }
    }

    #[inline(always)]
    fn stages(&self) -> &[(Loop, Params)] {
        // SAFETY: `push` has written the first `len` stages.
        unsafe { std::slice::from_raw_parts(self.stages.as_ptr().cast(), self.len) }
    }

    /// # Safety
    /// As for [`Cast::run`].
    #[inline]
    unsafe fn run_stages(&self, ends: Ends, count: usize) {
        let src = ends.src.span(count * self.src_size);
        let dst = ends.dst.span(count * self.dst_size);
        // SAFETY: each way touches only the `count` items that the caller vouches for.
        unsafe {
            match self.stages() {
                [] => copy_run(ends, count * self.src_size),
                [(run, params)] => run(params, src, dst, count * self.parts),
                _ => _ = self.run_chain(None, src, dst, count * self.parts),
            }
        }
    }

    /// # Safety
    /// As for [`Cast::run`].
    #[inline(never)]
    unsafe fn run_checked(&self, check: &Check, ends: Ends, count: usize) {
        let screened = self.screened.zip(check.screen.as_ref());
        let step = CHECKED_BYTES / self.src_size;
        for done in (0..count).step_by(step) {
            let len = step.min(count - done);
            let piece = Ends {
                src: ends.src.offset((done * self.src_size) as isize),
                dst: ends.dst.offset((done * self.dst_size) as isize),
            };
            let src = piece.src.span(len * self.src_size);
            let dst = piece.dst.span(len * self.dst_size);
            // SAFETY: the piece is inside both sides, and nothing writes to its source meanwhile.
            unsafe {
                let is_suspect =
                    screened.is_none() || self.run_chain(screened, src, dst, len * self.parts);
                if screened.is_none() || (is_suspect && check.is_of_integers()) {
                    self.run_stages(piece, len);
                }
                if is_suspect {
                    check.inspect(std::slice::from_raw_parts(src, len * self.src_size), self.level);
                }
            }
        }
    }

    /// Runs one stage or more. `screened` takes the place of the first, and the result says whether
    /// it caught anything.
    ///
    /// # Safety
    /// As for [`Cast::run`], with `count` counting parts. `screened` must be this cast's own.
    #[inline(never)]
    unsafe fn run_chain(
        &self,
        screened: Option<(ScreenedLoop, &Screen)>,
        src: *const u8,
        dst: *mut u8,
        count: usize,
    ) -> bool {
        #[repr(align(64))]
        struct Scratch([[u8; CHUNK * LARGEST_ITEM]; 2]);
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let stages = self.stages();
        let src_size = self.src_size / self.parts;
        let dst_size = self.dst_size / self.parts;
        // A lone stage needs no scratch.
        let chunk = if stages.len() == 1 { usize::MAX } else { CHUNK };
        let mut is_caught = false;
        for done in (0..count).step_by(chunk) {
            let len = chunk.min(count - done);
            // SAFETY: the chunk is inside both sides, and fits either half of the scratch if that
            // is used. Each stage reads the type that the one before wrote.
            unsafe {
                let mut input = src.add(done * src_size);
                for (index, (run, params)) in stages.iter().enumerate() {
                    let output = if index + 1 == stages.len() {
                        dst.add(done * dst_size)
                    } else {
                        (&raw mut (*scratch.as_mut_ptr()).0[index % 2]).cast()
                    };
                    match screened.filter(|_| index == 0) {
                        Some((run, screen)) => is_caught |= run(params, screen, input, output, len),
                        None => run(params, input, output, len),
                    }
                    input = output;
                }
            }
        }
        is_caught
    }

    /// Notes the screened twin of the loop that is about to be appended.
    fn offer_screened(&mut self, twin: Option<ScreenedLoop>) {
        if self.len == 0 {
            self.screened = twin;
        }
    }

    /// The size of the values that a further stage would be given.
    fn next_input_size(&self) -> usize {
        if self.len == 0 { self.src_size / self.parts } else { self.written_size }
    }

    /// Appends a loop that turns values of one size into values of another.
    fn push(&mut self, run: Loop, [input_size, output_size]: [usize; 2], params: Params) {
        if CHECKED {
            assert!(input_size == self.next_input_size() && output_size <= LARGEST_ITEM);
            self.written_size = output_size;
        }
        self.stages[self.len].write((run, params));
        self.len += 1;
    }

    fn real(&mut self, from: DType, to: DType, saturate: bool) {
        if from == to {
            return;
        }
        let native = self.widen_to_native(from);
        match to.kind() {
            Some(Kind::Bool) => self.compare_with_zero(native),
            Some(Kind::Float(format)) => self.round_to_float(native, to, format, saturate),
            _ if native.is_float() => self.truncate_float(native, to),
            _ => self.resize_integer(native, to, saturate),
        }
        if to.bits() == 4 && to.is_integer() {
            stage!(self, |x: u8| -> u8 { x & 0xf });
        }
    }

    /// Converts exactly to a type that the processor computes with, and returns it.
    fn widen_to_native(&mut self, from: DType) -> DType {
        match (from, SmallFloat::of(from, false)) {
            (DType::BOOL, _) => {
                self.compare_with_zero(DType::UINT8);
                return DType::UINT8;
            }
            (DType::INT4, _) => {
                stage!(self, |x: i8| -> i8 { x << 4 >> 4 });
                return DType::INT8;
            }
            (DType::UINT4, _) => {
                stage!(self, |x: u8| -> u8 { x & 0xf });
                return DType::UINT8;
            }
            (_, None) => return from,
            (_, Some(small)) => {
                if from == DType::BFLOAT16 {
                    self.offer_screened(self.level.compile_screened::<DecodeBfloat16, FLOATS>());
                }
                self.push(small.decoder(self.level), [from.itemsize(), 4], small.params)
            }
        }
        DType::FLOAT32
    }

    fn compare_with_zero(&mut self, from: DType) {
        let significant = ones(u32::from(from.bits()) - u32::from(from.is_float())) as u64;
        select_type!(from.bits(), T in {8 => u8, 16 => u16, 32 => u32, _ => u64}, {
            stage!(self with Params::Mask(significant), |x: T, Params::Mask(mask)| -> u8 {
                (x & mask as T != 0).into()
            })
        });
    }

    fn round_to_float(&mut self, from: DType, to: DType, format: FloatFormat, saturate: bool) {
        let direct = to == DType::FLOAT32 || to == DType::FLOAT64;
        let mut native = from;
        if from.is_integer() {
            let single = to == DType::FLOAT32 || (from.bits() <= 32 && !direct);
            native = if single { DType::FLOAT32 } else { DType::FLOAT64 };
            match from {
                DType::INT32 if !direct => stage!(self, |x: i32| -> f32 {
                    narrow::fold_low_byte(x as u32, x.unsigned_abs()) as i32 as f32
                }),
                DType::UINT32 if !direct => {
                    stage!(self, |x: u32| -> f32 { narrow::fold_low_byte(x, x) as f32 })
                }
                DType::INT64 if single => {
                    // AVX2 converts only 32-bit integers, and the screen catches all larger ones.
                    define_body!(Small, |x: i64| -> f32 { x as i32 as f32 });
                    self.offer_screened(self.level.compile_screened::<Small, INTEGERS>());
                    stage!(self, |x: i64| -> f32 { x as f32 })
                }
                _ if single => {
                    select_integer!(
                        from,
                        T,
                        stage!(self screening INTEGERS, |x: T| -> f32 { x as f32 })
                    )
                }
                DType::INT64 if !direct => stage!(self, |x: i64| -> f64 {
                    narrow::i64_to_f64(narrow::fold_low_bits(x as u64, x.unsigned_abs()) as i64)
                }),
                DType::INT64 => {
                    stage!(self screening INTEGERS, |x: i64| -> f64 { narrow::i64_to_f64(x) })
                }
                DType::UINT64 if !direct => {
                    stage!(self, |x: u64| -> f64 { narrow::fold_low_bits(x, x) as f64 })
                }
                _ => select_integer!(from, T, stage!(self, |x: T| -> f64 { x as f64 })),
            }
        }
        match (native, to) {
            _ if native == to => {}
            (DType::FLOAT32, DType::FLOAT64) => stage!(self, |x: f32| -> f64 { x.into() }),
            (DType::FLOAT64, DType::FLOAT32) => {
                stage!(self screening FLOATS, |x: f64| -> f32 { x as f32 })
            }
            (DType::FLOAT64, _) => {
                stage!(self screening FLOATS, |x: f64| -> f32 { narrow::round_to_odd(x) })
            }
            _ => {}
        }
        // The loops for 8 bits and fewer clamp by themselves.
        if saturate && to.bits() >= 16 {
            let max = Params::Range(-format.max(), format.max());
            select_type!(to, T in {DType::FLOAT64 => f64, _ => f32}, {
                stage!(self with max, |x: T, Params::Range(low, high)| -> T {
                    let x = if x < low as T { low as T } else { x };
                    if x > high as T { high as T } else { x }
                })
            });
        }
        if to == DType::FLOAT8_E8M0FNU && saturate {
            stage!(self, |x: f32| -> u8 { narrow::encode_scale(x, true) });
        } else if let Some(small) = SmallFloat::of(to, saturate) {
            self.offer_screened(self.level.screened_from_f32(to));
            self.push(small.encoder(self.level), [4, to.itemsize()], small.params);
        }
    }

    /// Gives what `as` would, but `as` vectorises badly: clamping and then converting is faster.
    fn truncate_float(&mut self, from: DType, to: DType) {
        if let Some(run) = self.level.truncation(from, to) {
            if from == DType::FLOAT32 {
                self.offer_screened(self.level.screened_from_f32(to));
            }
            return self.push(run, [from.itemsize(), to.itemsize()], Params::None);
        }
        macro_rules! clamped {
            ($float:ty, $integer:ty) => {{
                let (low, high) = integer_range(to);
                let range = Params::Range(low as f64, high as f64);
                stage!(self with range, |x: $float, Params::Range(low, high)| -> $integer {
                    let x = if x.is_nan() { 0.0 } else { x };
                    let x = if x > low as $float { x } else { low as $float };
                    let x = if x < high as $float { x } else { high as $float };
                    // SAFETY: the float holds both limits exactly, and they fit an `i32`.
                    unsafe { x.to_int_unchecked::<i32>() as $integer }
                })
            }};
        }
        match (from, to.itemsize()) {
            (DType::FLOAT32, 1) => clamped!(f32, u8),
            (DType::FLOAT32, 2) => clamped!(f32, u16),
            (DType::FLOAT32, _) => {
                stage!(self, |x: f32| -> f64 { x.into() });
                self.truncate_float(DType::FLOAT64, to);
            }
            _ if to == DType::UINT32 => stage!(self, |x: f64| -> u32 { x as u32 }),
            _ if to == DType::UINT64 => stage!(self, |x: f64| -> u64 { x as u64 }),
            _ if to == DType::INT64 => stage!(self, |x: f64| -> i64 { x as i64 }),
            _ => {
                clamped!(f64, i32);
                self.resize_integer(DType::INT32, to, false);
            }
        }
    }

    fn resize_integer(&mut self, from: DType, to: DType, saturate: bool) {
        let (from_low, from_high) = integer_range(from);
        let (low, high) = integer_range(to);
        if saturate && (from_low < low || from_high > high) {
            let limits = Params::Limits(low.max(from_low) as i64, high.min(from_high) as u64);
            select_integer!(from, T, {
                stage!(self with limits, |x: T, Params::Limits(low, high)| -> T {
                    x.max(low as T).min(high as T)
                })
            });
        }
        macro_rules! resize {
            ($($signed:pat, $from:ty => $($to:ty),+;)+) => {
                match (from.is_signed_integer(), from.itemsize(), to.itemsize()) {
                    $($(($signed, a, b) if (a, b) == (size_of::<$from>(), size_of::<$to>()) => {
                        stage!(self screening INTEGERS, |x: $from| -> $to { x as $to })
                    })+)+
                    _ => {}
                }
            };
        }
        resize! {
            true, i8 => u16, u32, u64;
            true, i16 => u32, u64;
            true, i32 => u64;
            _, u8 => u16, u32, u64;
            _, u16 => u8, u32, u64;
            _, u32 => u8, u16, u64;
            _, u64 => u8, u16, u32;
        }
    }
}

/// Sets each of `wide` from the value beside it, with no planning.
#[inline]
pub(crate) fn widen_run<T: Widen>(values: &[T], wide: &mut [T::Wide], level: Level) {
    let Some(small) = SmallFloat::of_element::<T>() else {
        return wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
    };
    let count = values.len().min(wide.len());
    let _mode = DefaultFloatMode::enter();
    let src = values.as_ptr().cast();
    let dst = wide.as_mut_ptr().cast();
    // SAFETY: both slices hold that many, and the wide type of a small float is `f32`.
    unsafe { small.decoder(level)(&small.params, src, dst, count) }
}

/// The reverse of [`widen_run`].
#[inline]
pub(crate) fn narrow_run<T: Widen>(wide: &[T::Wide], values: &mut [T], level: Level) {
    let Some(small) = SmallFloat::of_element::<T>() else {
        return values.iter_mut().zip(wide).for_each(|(value, &wide)| *value = T::narrow(wide));
    };
    let count = values.len().min(wide.len());
    let _mode = DefaultFloatMode::enter();
    let src = wide.as_ptr().cast();
    let dst = values.as_mut_ptr().cast();
    // SAFETY: as in `widen_run`.
    unsafe { small.encoder(level)(&small.params, src, dst, count) }
}

/// Whether `to` has infinities and room for all of `from`, so that nothing can overflow.
fn holds_every_float(to: DType, from: DType) -> bool {
    let format = |dtype: DType| match dtype.kind() {
        Some(Kind::Complex(part)) => float_format(part),
        _ => float_format(dtype),
    };
    format(to).is_some_and(|to| {
        to.specials == Specials::Ieee && format(from).is_some_and(|from| from.max() <= to.max())
    })
}

/// The loop of the scalar reference. It also serves the 128-bit integers.
///
/// # Safety
/// As for a [`Loop`], over items of the dtypes in `params`.
unsafe fn by_scalars(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let Params::Scalars { from, to, saturate } = *params else { return };
    let src_size = from.itemsize();
    let dst_size = to.itemsize();
    for index in 0..count {
        let mut bytes = [0; LARGEST_ITEM];
        // SAFETY: item `index` is inside the source, and no known lane is larger than `bytes`.
        unsafe { src.add(index * src_size).copy_to_nonoverlapping(bytes.as_mut_ptr(), src_size) };
        let value = Scalar::decode(u128::from_le_bytes(bytes), from);
        let bytes = value.and_then(|value| value.encode(to, saturate)).unwrap_or(0).to_le_bytes();
        // SAFETY: the same for the destination.
        unsafe { dst.add(index * dst_size).copy_from_nonoverlapping(bytes.as_ptr(), dst_size) };
    }
}
