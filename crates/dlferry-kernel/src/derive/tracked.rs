//! A number with its slopes, and the rule for the derivative of each function.
//!
//! At kinks and ties the rules are PyTorch's.

use core::cmp::Ordering;
use core::fmt;
use core::iter::{Product, Sum};
use core::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Rem, Sub, SubAssign};

use crate::Number;
use crate::memory::{Chunk, Planes, Vectors};
use crate::number::Arithmetic;

/// What a number's slopes are taken against.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// One direction, whose tangents are read with the inputs.
    Tangent,
    /// A call's single values, and then its reductions.
    Reductions,
    /// The current element of each row.
    Elements,
    /// A node of a tape.
    Tape,
}

/// The derivatives of a number of type `N`. They can be scaled and added, and that is all that the
/// rules need.
///
/// # Safety
/// Any bits must be valid slopes, and zeros must be those of a constant.
#[allow(unsafe_code)]
pub unsafe trait Slopes<N: Number>: Copy + Send + Sync {
    const KIND: Kind;
    /// Those of a constant.
    const NONE: Self;
    /// How many slots there are. A tape has none.
    const COUNT: usize;
    type Lanes: Copy;
    /// A chunk of numbers with these slopes, as it comes from memory.
    type Loaded: Copy;

    /// # Safety
    /// The planes must hold the chunk, and the processor must have its vectors.
    unsafe fn load_lanes(planes: Planes, chunk: Chunk) -> Self::Loaded;
    fn loaded_lane(loaded: &Self::Loaded, lane: usize) -> Tracked<N, Self>;

    fn scaled(self, factor: N) -> Self;
    fn plus(self, other: Self) -> Self;

    fn slot(&self, _slot: usize) -> N {
        N::ABSENT
    }

    /// The slopes that have `slope` in one slot, and nothing in the others.
    fn only(_slot: usize, _slope: N) -> Self {
        Self::NONE
    }

    /// Tells a tape that the number with these slopes is a result, which has that gradient.
    fn seed(self, _gradient: N) {}

    /// Adds the slopes of a chunk to the totals of their lanes.
    ///
    /// # Safety
    /// The processor must have the chunk's vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn added_chunk(totals: Self::Lanes, slopes: Self::Lanes, chunk: Chunk) -> Self::Lanes;
    /// Adds each lane of the second group to its twin in the first.
    ///
    /// # Safety
    /// The processor must have the vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn added_groups(lanes: Self::Lanes, vectors: Vectors) -> Self::Lanes;
    /// Adds up the lanes of the first group.
    ///
    /// # Safety
    /// The processor must have the vectors.
    #[cfg(not(dlferry_gpu))]
    unsafe fn total(lanes: Self::Lanes, vectors: Vectors) -> Self;
    /// Adds up the slopes that the threads of a group have.
    #[cfg(dlferry_gpu)]
    fn added_across(self, group: Vectors) -> Self;
    fn splat(self) -> Self::Lanes;
    fn lane(lanes: &Self::Lanes, lane: usize) -> Self;
    fn set_lane(lanes: &mut Self::Lanes, lane: usize, slopes: Self);
}

/// A value and its derivatives. If `N` has derivatives too, those are second ones.
#[derive(Clone, Copy)]
pub struct Tracked<N, D> {
    pub value: N,
    pub slopes: D,
}

impl<N: Number, D: Slopes<N>> Tracked<N, D> {
    /// A value that depends on nothing which these slopes are taken against.
    #[inline(always)]
    pub const fn fixed(value: N) -> Self {
        Self { value, slopes: D::NONE }
    }

    /// The outcome of a function of this number, which has that slope here.
    #[inline(always)]
    fn chain(self, value: N, slope: N) -> Self {
        Self { value, slopes: self.slopes.scaled(slope) }
    }

    /// The outcome of a function of two numbers, which has those slopes here.
    #[inline(always)]
    fn chain_both(self, other: Self, value: N, [first, second]: [N; 2]) -> Self {
        Self { value, slopes: self.slopes.scaled(first).plus(other.slopes.scaled(second)) }
    }

    /// The one of the two that is chosen, unless they tie.
    #[inline(always)]
    fn chosen(self, other: Self, value: N) -> Self {
        let slopes = if self.value == other.value {
            self.slopes.plus(other.slopes).scaled(N::of(0.5))
        } else if self.value == value {
            self.slopes
        } else {
            other.slopes
        };
        Self { value, slopes }
    }
}

/// 1, -1, or 0 at zero.
#[inline(always)]
fn sign<N: Number>(x: N) -> N {
    if x == N::ZERO { N::ZERO } else { x.signum() }
}

/// `1 / x`, but 0 at zero.
#[inline(always)]
fn recip_or_zero<N: Number>(x: N) -> N {
    if x == N::ZERO { N::ZERO } else { x.recip() }
}

macro_rules! operators {
    ($($operator:ident $method:ident $(, $assigning:ident $assign:ident)?: |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl<N: Number, D: Slopes<N>> $operator for Tracked<N, D> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $result
            }
        }

        $(impl<N: Number, D: Slopes<N>> $assigning for Tracked<N, D> {
            #[inline(always)]
            fn $assign(&mut self, other: Self) {
                *self = self.$method(other);
            }
        })?
    )*};
}

operators! {
    Add add, AddAssign add_assign: |a, b| Self { value: a.value + b.value, slopes: a.slopes.plus(b.slopes) };
    Sub sub, SubAssign sub_assign: |a, b| Self { value: a.value - b.value, slopes: a.slopes.plus((-b).slopes) };
    Mul mul, MulAssign mul_assign: |a, b| a.chain_both(b, a.value * b.value, [b.value, a.value]);
    Div div, DivAssign div_assign: |a, b| {
        let quotient = a.value / b.value;
        let recip = b.value.recip();
        a.chain_both(b, quotient, [recip, -quotient * recip])
    };
    Rem rem: |a, b| a.chain_both(b, a.value % b.value, [N::ONE, -(a.value / b.value).trunc()]);
}

impl<N: Number, D: Slopes<N>> Neg for Tracked<N, D> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.chain(-self.value, -N::ONE)
    }
}

impl<N: Number, D: Slopes<N>> Sum for Tracked<N, D> {
    #[inline(always)]
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, Add::add)
    }
}

impl<N: Number, D: Slopes<N>> Product for Tracked<N, D> {
    #[inline(always)]
    fn product<I: Iterator<Item = Self>>(factors: I) -> Self {
        factors.fold(Self::ONE, Mul::mul)
    }
}

impl<N: Number, D> PartialEq for Tracked<N, D> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<N: Number, D> PartialOrd for Tracked<N, D> {
    crate::inlined! {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> { self.value.partial_cmp(&other.value) }
        fn lt(&self, other: &Self) -> bool { self.value < other.value }
        fn le(&self, other: &Self) -> bool { self.value <= other.value }
        fn gt(&self, other: &Self) -> bool { self.value > other.value }
        fn ge(&self, other: &Self) -> bool { self.value >= other.value }
    }
}

impl<N: Number, D: Slopes<N>> Default for Tracked<N, D> {
    #[inline(always)]
    fn default() -> Self {
        Self::ZERO
    }
}

impl<N: Number, D> fmt::Debug for Tracked<N, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.value, f)
    }
}

impl<N: Number, D> fmt::Display for Tracked<N, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.value, f)
    }
}

impl<N: Number, D: Slopes<N>> Arithmetic for Tracked<N, D> {}

macro_rules! fixed_constants {
    ([] $($(#[$doc:meta])* const $name:ident = $value:tt;)*; $($functions:tt)*) => {
        $(const $name: Self = Self::fixed(N::$name);)*
    };
}

/// Defines functions by their slopes, in terms of the argument `$x` and the outcome `$y`.
macro_rules! slopes {
    ($($name:ident |$x:pat_param, $y:pat_param| $slope:expr;)*) => {$(
        #[inline(always)]
        fn $name(self) -> Self {
            let outcome = self.value.$name();
            let $x = self.value;
            let $y = outcome;
            self.chain(outcome, $slope)
        }
    )*};
}

/// Defines functions that are flat wherever they are continuous.
macro_rules! steps {
    ($($name:ident)*) => {$(
        #[inline(always)]
        fn $name(self) -> Self {
            Self::fixed(self.value.$name())
        }
    )*};
}

impl<N: Number, D: Slopes<N>> Number for Tracked<N, D> {
    type Wide = Self;

    crate::with_number_items!(fixed_constants);

    steps!(constant signum floor ceil trunc round round_ties_even);

    slopes! {
        abs |x, _| sign(x);
        fract |_, _| N::ONE;
        recip |_, y| -y * y;
        sqrt |_, y| N::of(0.5) / y;
        rsqrt |_, y| N::of(-0.5) * y * y * y;
        cbrt |_, y| (N::of(3.0) * y * y).recip();
        exp |_, y| y;
        exp2 |_, y| y * N::LN_2;
        exp_m1 |x, _| x.exp();
        ln |x, _| x.recip();
        log2 |x, _| N::LOG2_E / x;
        log10 |x, _| N::LOG10_E / x;
        ln_1p |x, _| (N::ONE + x).recip();
        sigmoid |_, y| y * (N::ONE - y);
        erf |x, _| N::FRAC_2_SQRT_PI * (-x * x).exp();
        erfc |x, _| -N::FRAC_2_SQRT_PI * (-x * x).exp();
        tan |_, y| y.mul_add(y, N::ONE);
        asin |x, _| x.mul_add(-x, N::ONE).rsqrt();
        acos |x, _| -x.mul_add(-x, N::ONE).rsqrt();
        atan |x, _| x.mul_add(x, N::ONE).recip();
        sinh |x, _| x.cosh();
        cosh |x, _| x.sinh();
        tanh |_, y| y.mul_add(-y, N::ONE);
        asinh |x, _| x.hypot(N::ONE).recip();
        acosh |x, _| (x - N::ONE).rsqrt() * (x + N::ONE).rsqrt();
        atanh |x, _| x.mul_add(-x, N::ONE).recip();
    }

    crate::inlined! {
        fn widen(self) -> Self { self }
        fn narrow(wide: Self) -> Self { wide }
        fn of(value: f64) -> Self { Self::fixed(N::of(value)) }
        fn from_f64(value: f64) -> Self { Self::of(value) }
        fn constant_f64(self) -> f64 { self.value.constant_f64() }
        fn to_index(self) -> usize { self.value.to_index() }
        fn to_i32(self) -> i32 { self.value.to_i32() }
        fn is_nan(self) -> bool { self.value.is_nan() }
        fn is_finite(self) -> bool { self.value.is_finite() }
        fn is_infinite(self) -> bool { self.value.is_infinite() }
        fn is_sign_negative(self) -> bool { self.value.is_sign_negative() }
        fn max(self, other: Self) -> Self { self.chosen(other, self.value.max(other.value)) }
        fn min(self, other: Self) -> Self { self.chosen(other, self.value.min(other.value)) }
        fn sin(self) -> Self { self.sin_cos().0 }
        fn cos(self) -> Self { self.sin_cos().1 }

        fn sin_cos(self) -> (Self, Self) {
            let (sine, cosine) = self.value.sin_cos();
            (self.chain(sine, cosine), self.chain(cosine, -sine))
        }

        fn copysign(self, other: Self) -> Self {
            let slope = sign(self.value) * N::ONE.copysign(other.value);
            self.chain(self.value.copysign(other.value), slope)
        }

        fn clamp(self, least: Self, most: Self) -> Self {
            let raised = if self < least { least } else { self };
            if raised > most { most } else { raised }
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self {
            let value = self.value.mul_add(factor.value, addend.value);
            Self { value, ..self * factor + addend }
        }

        fn hypot(self, other: Self) -> Self {
            let length = self.value.hypot(other.value);
            let recip = recip_or_zero(length);
            self.chain_both(other, length, [self.value * recip, other.value * recip])
        }

        fn atan2(self, x: Self) -> Self {
            let recip = recip_or_zero(self.value.hypot(x.value));
            let slopes = [x.value * recip * recip, -self.value * recip * recip];
            self.chain_both(x, self.value.atan2(x.value), slopes)
        }

        fn powi(self, exponent: i32) -> Self {
            let lower = self.value.powi(exponent.saturating_sub(1));
            self.chain(self.value.powi(exponent), N::scaled(N::of(exponent.into()), lower))
        }

        fn powf(self, exponent: Self) -> Self {
            let base = self.value;
            let power = base.powf(exponent.value);
            let by_base = N::scaled(exponent.value, base.powf(exponent.value - N::ONE));
            let is_flat = base == N::ZERO && exponent.value >= N::ZERO;
            let by_exponent = if is_flat { N::ZERO } else { power * base.ln() };
            self.chain_both(exponent, power, [by_base, by_exponent])
        }
    }
}
