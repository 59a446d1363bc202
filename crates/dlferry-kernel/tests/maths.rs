//! Checks every mathematical function against an independent reference, and holds its bound in ULP.
//!
//! Run with `--nocapture` to see the largest error of each function.

use std::ops::{Add, Div, Mul, Neg, Sub};
use std::thread;

use dlferry_kernel::maths::{double, single};

#[test]
fn f32_functions_keep_their_bounds() {
    let mut report = Report::default();
    check_own_f32(&mut report, 65_521);
    check_other_f32(&mut report, 65_521, 50_000);
    report.finish();
}

#[test]
fn f64_functions_keep_their_bounds() {
    let mut report = Report::default();
    check_f64(&mut report, 1_000);
    report.finish();
}

#[test]
#[ignore = "takes minutes, even with --release"]
fn every_f32() {
    let mut report = Report::default();
    check_own_f32(&mut report, 1);
    check_other_f32(&mut report, 251, 100_000_000);
    check_f64(&mut report, 1_000_000);
    report.finish();
}

#[test]
fn results_that_people_expect_to_be_exact_are_exact() {
    for n in -149..128 {
        let power = 2f64.powi(n) as f32;
        assert_eq!(single::exp2(n as f32), power);
        assert_eq!(single::log2(power), n as f32);
        assert_eq!(single::powf(2.0, n as f32), power);
        assert_eq!(single::powi(2.0, n), power);
    }
    for n in 0..=10 {
        assert_eq!(single::log10(10u64.pow(n) as f32), n as f32);
        assert_eq!(single::powf(10.0, n as f32), 10u64.pow(n) as f32);
    }
    for x in (1..4096).map(|x| x as f32) {
        assert_eq!([single::powf(x, 1.0), single::powf(x * x, 0.5)], [x, x]);
        assert_eq!(single::powf(-x, 2.0), x * x);
    }
    assert_eq!([single::exp(0.0), single::cos(0.0), single::sigmoid(0.0)], [1.0, 1.0, 0.5]);
    assert_eq!([double::exp(0.0), double::sigmoid(0.0), double::powi(10.0, -2)], [1.0, 0.5, 0.01]);
    assert_eq!(double::powi(2.0, -1074), f64::from_bits(1));
}

#[test]
fn saturating_functions_reach_their_limits_and_stay_within_them() {
    for x in [200.0, 1e4, 1e30, f32::MAX, f32::INFINITY] {
        assert_eq!([single::erf(x), single::tanh(x), single::sigmoid(x)], [1.0; 3]);
        assert_eq!([single::erf(-x), single::tanh(-x), single::exp_m1(-x)], [-1.0; 3]);
        assert_eq!([single::exp(-x), single::exp2(-x), single::sigmoid(-x)], [0.0; 3]);
        let x = f64::from(x) * 4.0;
        assert_eq!([double::tanh(x), double::sigmoid(x), -double::exp_m1(-x)], [1.0; 3]);
        assert_eq!([double::exp(-x), double::sigmoid(-x)], [0.0; 2]);
    }
    for x in (0..30_000).map(|i| i as f32 / 1000.0) {
        for y in [single::erf(x), single::tanh(x), single::sigmoid(x), single::exp(-x)] {
            assert!((0.0..=1.0).contains(&y), "{y} at {x}");
        }
        assert!(double::tanh(x.into()) <= 1.0 && double::sigmoid(x.into()) <= 1.0, "at {x}");
    }
}

// The bounds.

// The standard library lacks these functions, or computes them with less care than C's library.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn asinh(x: f64) -> f64;
    safe fn acosh(x: f64) -> f64;
    safe fn atanh(x: f64) -> f64;
}

/// Rust treats every NaN alike, but some systems' `pow` makes an exception of a signalling NaN.
fn quiet(x: f64) -> f64 {
    if x.is_nan() { f64::NAN } else { x }
}

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

/// Checks functions of one `f32` on every `stride`th float.
macro_rules! sweep {
    ($report:ident, $stride:ident: $($name:ident $bound:literal $reference:expr;)*) => {$(
        let function = Levels(#[inline(always)] |x: f32| single::$name(x));
        let worst = sweep($stride, &function, $reference);
        $report.add(concat!("f32 ", stringify!($name)), $bound, worst);
    )*};
}

fn check_own_f32(report: &mut Report, stride: u64) {
    sweep! { report, stride:
        exp 2.0 f64::exp;
        exp2 2.0 f64::exp2;
        exp_m1 2.0 f64::exp_m1;
        sigmoid 2.0 sigmoid;
        tanh 2.0 f64::tanh;
        erf 2.0 |x| erf(x);
        ln 2.0 f64::ln;
        log2 2.0 f64::log2;
        log10 2.0 f64::log10;
        ln_1p 2.0 f64::ln_1p;
        sin 2.0 f64::sin;
        cos 2.0 f64::cos;
        rsqrt 1.5 |x| 1.0 / x.sqrt();
        round 0.0 f64::round;
    }
    for x in specials::<f32>() {
        let (sin, cos) = single::sin_cos(x);
        assert!(same(sin, single::sin(x)) && same(cos, single::cos(x)), "sin_cos({x:e})");
    }
}

fn check_other_f32(report: &mut Report, stride: u64, count: u64) {
    sweep! { report, stride:
        sqrt 0.5 f64::sqrt;
        floor 0.0 f64::floor;
        ceil 0.0 f64::ceil;
        trunc 0.0 f64::trunc;
        round_ties_even 0.0 f64::round_ties_even;
        cbrt 1.0 f64::cbrt;
        erfc 1.0 |x| erfc(x);
        tan 1.0 f64::tan;
        asin 1.0 f64::asin;
        acos 1.0 f64::acos;
        atan 1.0 f64::atan;
        sinh 2.0 f64::sinh;
        cosh 2.0 f64::cosh;
        asinh 2.0 |x| asinh(x);
        acosh 1.0 |x| acosh(x);
        atanh 2.0 |x| atanh(x);
    }
    macro_rules! pairs {
        ($($name:ident $bound:literal $count:expr, $draw:ident;)*) => {$(
            let function = Levels(#[inline(always)] |(x, y): (f32, f32)| single::$name(x, y));
            let error = |(x, y): (f32, f32), got| error_f32(got, f64::$name(x.into(), y.into()));
            let worst = sample(special_pairs(), $count, $draw, &function, error);
            report.add(concat!("f32 ", stringify!($name)), $bound, worst);
        )*};
    }
    pairs! {
        powf 1.0 count, draw_power;
        atan2 2.0 count / 10, draw_pair;
        hypot 2.0 count / 10, draw_pair;
    }
    let powi = Levels(|(x, n)| single::powi(x, n));
    let error = |(x, n): (f32, i32), got| {
        let bound = f64::max(2.0, 0.5 + f64::from(n).abs() / 2f64.powi(29));
        error_f32(got, f64::from(x).powf(n.into())) / bound
    };
    let worst = sample(special_whole_powers(), count / 10, draw_whole_power, &powi, error);
    report.add("f32 powi, as a share of its bound", 1.0, worst);
    assert_eq!(single::mul_add(0.1, 10.0, -1.0), 2f32.powi(-26));
}

fn check_f64(report: &mut Report, count: u64) {
    // The first reference decides the special results, and the second measures the others.
    macro_rules! precise {
        ($($name:ident $bound:literal $plain:expr, $wide:expr;)*) => {$(
            let function = Levels(#[inline(always)] |x: f64| double::$name(x));
            let error = |x: f64, got| {
                let wide: fn(Wide) -> Wide = $wide;
                let plain: fn(f64) -> f64 = $plain;
                error_f64(got, plain(x), || x.is_finite().then(|| wide(x.into())))
            };
            let worst = sample(specials(), count, draw, &function, error);
            report.add(concat!("f64 ", stringify!($name)), $bound, worst);
        )*};
    }
    precise! {
        exp 2.0 f64::exp, Wide::exp;
        exp_m1 2.0 f64::exp_m1, Wide::exp_m1;
        sigmoid 2.0 sigmoid, |x| Wide::ONE / ((-x).exp() + 1.0);
        tanh 2.0 f64::tanh, |x| (x + x).exp_m1() / ((x + x).exp() + 1.0);
        ln 2.0 f64::ln, Wide::ln;
        ln_1p 2.0 f64::ln_1p, Wide::ln_1p;
        rsqrt 1.5 |x| 1.0 / x.sqrt(), |x| Wide::ONE / x.sqrt();
        sqrt 0.5 f64::sqrt, Wide::sqrt;
        exp2 1.0 f64::exp2, |x| (x * Wide::LN_2).exp();
        log2 1.0 f64::log2, |x| x.ln() / Wide::LN_2;
        log10 1.0 f64::log10, |x| x.ln() / Wide::from(10.0).ln();
        cbrt 1.0 f64::cbrt, |x| x.odd(|x| (x.ln() / 3.0).exp());
        erf 2.0 |x| erf(x), |x| x.odd(Wide::erf);
        erfc 4.0 |x| erfc(x), Wide::erfc;
        sinh 2.0 f64::sinh, |x| (x.exp_m1() - (-x).exp_m1()) / 2.0;
        cosh 2.0 f64::cosh, |x| (x.exp() + (-x).exp()) / 2.0;
        asinh 2.0 |x| asinh(x), |x| x.odd(|x| (x + x * x / ((x * x + 1.0).sqrt() + 1.0)).ln_1p());
        acosh 2.5 |x| acosh(x), |x| (x + (x * x - 1.0).sqrt()).ln();
        atanh 2.0 |x| atanh(x), |x| (x.ln_1p() - (-x).ln_1p()) / 2.0;
    }

    // The system's trigonometric functions are within 1 ULP, so a distance of 1 proves a bound of
    // 2.
    macro_rules! plain {
        ($($name:ident $bound:literal)*) => {$(
            let function = Levels(#[inline(always)] |x: f64| double::$name(x));
            let error = |x: f64, got| error_f64(got, x.$name(), || None);
            let worst = sample(specials(), count, draw, &function, error);
            report.add(concat!("f64 ", stringify!($name), ", from the system's"), $bound, worst);
        )*};
    }
    plain! { sin 1.0 cos 1.0 tan 1.0 asin 1.0 acos 1.0 atan 1.0 }
    plain! { round 0.0 floor 0.0 ceil 0.0 trunc 0.0 round_ties_even 0.0 }
    let error = |(y, x): (f64, f64), got| error_f64(got, y.atan2(x), || None);
    let atan2 = Levels(|(y, x)| double::atan2(y, x));
    let worst = sample(special_pairs(), count, draw_pair, &atan2, error);
    report.add("f64 atan2, from the system's", 1.0, worst);

    let error = |(x, y): (f64, f64), got| {
        let square = |x: f64| Wide::from(x) * x;
        error_f64(got, x.hypot(y), || Some((square(x) + square(y)).sqrt()))
    };
    let hypot = Levels(|(x, y)| double::hypot(x, y));
    report.add("f64 hypot", 2.0, sample(special_pairs(), count, draw_pair, &hypot, error));

    let error = |(x, y): (f64, f64), got| {
        let plain = quiet(x).powf(quiet(y));
        let wide = || (Wide::from(x.abs()).ln() * y).exp() * plain.signum();
        error_f64(got, plain, || (x != 0.0 && x.is_finite() && y.is_finite()).then(wide))
    };
    let powf = Levels(|(x, y)| double::powf(x, y));
    report.add("f64 powf", 1.0, sample(special_pairs(), count, draw_power, &powf, error));

    let share = |(x, n): (f64, i32), got| error((x, n.into()), got) / f64::from(n).abs().max(1.0);
    let powi = Levels(|(x, n)| double::powi(x, n));
    let worst = sample(special_whole_powers(), count, draw_whole_power, &powi, share);
    report.add("f64 powi, as a share of its bound", 1.0, worst);

    for x in specials::<f64>() {
        let (sin, cos) = double::sin_cos(x);
        assert!(same(sin, double::sin(x)) && same(cos, double::cos(x)), "sin_cos({x:e})");
    }
    assert_eq!(double::mul_add(0.1, 10.0, -1.0), 2f64.powi(-54));
}

// The measurement of errors.

/// The largest error found, and the input that gave it.
type Worst = (f64, String);

/// Collects the functions that break their bounds, so that one run shows them all.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn add(&mut self, name: &str, bound: f64, (error, input): Worst) {
        let line = format!("{name}: {error:.3} at {input}");
        println!("{line}");
        if error > bound {
            self.0.push(format!("{line} is over {bound}"));
        }
    }

    fn finish(self) {
        assert!(self.0.is_empty(), "{:#?}", self.0);
    }
}

fn same<T: Float>(a: T, b: T) -> bool {
    let (a, b): (f64, f64) = (a.into(), b.into());
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// Judges a result that is NaN or has the wrong sign, or that should be 0, infinite or NaN.
#[inline(always)]
fn special_error(got: f64, expected: f64) -> Option<f64> {
    if same(got, expected) && !expected.is_normal() {
        return Some(0.0);
    }
    let wrong_sign = got.is_sign_negative() != expected.is_sign_negative();
    let special = got.is_nan() || expected == 0.0 || !expected.is_finite();
    (wrong_sign || special).then_some(f64::INFINITY)
}

#[inline(always)]
fn error_f32(got: f32, expected: f64) -> f64 {
    let exponent = ((expected.to_bits() >> 52) & 0x7ff).max(1023 - 126);
    let per_ulp = f64::from_bits((2 * 1023 + 23u64).wrapping_sub(exponent) << 52);
    let error = (f64::from(got) - expected).abs() * per_ulp;
    if got.is_normal() && expected.is_finite() {
        error
    } else if got.is_infinite() && got == expected as f32 {
        0.0
    } else {
        special_error(got.into(), expected).unwrap_or(error)
    }
}

fn error_f64(got: f64, plain: f64, wide: impl Fn() -> Option<Wide>) -> f64 {
    // A result of half the least subnormal may round either way.
    let least = plain == 0.0 && got == f64::from_bits(1).copysign(plain);
    if let (Some(error), false) = (special_error(got, plain), least) {
        return error;
    }
    let expected = wide().unwrap_or(plain.into());
    let ulp = (expected.exponent - 53).max(-1074);
    let error = (expected - got).scaled(-ulp).rounded().abs();
    if error.is_nan() { f64::INFINITY } else { error }
}

/// A function, which is compiled once for each vector level.
struct Levels<F>(F);

impl<F> Levels<F> {
    /// Applies the function at the best level, and checks that the lower levels give the same bits
    /// for the first `compared` inputs.
    fn apply<I: Input, T: Float>(&self, inputs: &[I], compared: usize) -> Vec<T>
    where
        F: Fn(I) -> T,
    {
        let few = &inputs[..compared.min(inputs.len())];
        let baseline: Vec<T> = map(few, &self.0);
        let agreed = |outputs: Vec<T>| {
            for ((input, &expected), &got) in few.iter().zip(&baseline).zip(&outputs) {
                assert!(same(got, expected), "the vector levels differ at {input:?}");
            }
            outputs
        };
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            if is_x86_feature_detected!("avx512dq") {
                // SAFETY: the processor has AVX-512DQ, as was just detected.
                agreed(unsafe { map_avx512(few, &self.0) });
            }
            // SAFETY: the processor has AVX2 and FMA, as was just detected.
            return agreed(unsafe { map_avx2(inputs, &self.0) });
        }
        agreed(map(inputs, &self.0))
    }
}

#[inline(always)]
fn map<I: Input, T: Float>(inputs: &[I], function: &impl Fn(I) -> T) -> Vec<T> {
    let mut outputs = vec![T::near(0.0); inputs.len()];
    for (output, &input) in outputs.iter_mut().zip(inputs) {
        *output = function(input);
    }
    outputs
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn map_avx2<I: Input, T: Float>(inputs: &[I], function: &impl Fn(I) -> T) -> Vec<T> {
    map(inputs, function)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512dq")]
fn map_avx512<I: Input, T: Float>(inputs: &[I], function: &impl Fn(I) -> T) -> Vec<T> {
    map(inputs, function)
}

/// Finds the largest error among the `specials` and the `count` inputs that `input` numbers.
fn search<I: Input, T: Float>(
    specials: Vec<I>,
    count: u64,
    input: impl Fn(u64) -> I + Sync,
    function: &Levels<impl Fn(I) -> T + Sync>,
    error: impl Fn(I, T) -> f64 + Sync,
) -> Worst {
    const BLOCK: u64 = 8192;
    let visit = |worst: &mut Worst, inputs: &[I], compared| {
        for (&input, got) in inputs.iter().zip(function.apply(inputs, compared)) {
            let error = error(input, got);
            if error > worst.0 {
                *worst = (error, format!("{input:?}"));
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let work = |first: usize| {
        let mut worst = Worst::default();
        for start in (0..count).step_by(BLOCK as usize).skip(first).step_by(threads) {
            let inputs: Vec<I> = (start..count.min(start + BLOCK)).map(&input).collect();
            visit(&mut worst, &inputs, 128);
        }
        worst
    };
    let mut worst = (0.0, "every input".into());
    visit(&mut worst, &specials, specials.len());
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || work(first))).collect();
        let found = workers.into_iter().map(|worker| worker.join().unwrap());
        found.fold(worst, |worst, next| if next.0 > worst.0 { next } else { worst })
    })
}

fn sweep(
    stride: u64,
    function: &Levels<impl Fn(f32) -> f32 + Sync>,
    reference: impl Fn(f64) -> f64 + Sync,
) -> Worst {
    let input = |index| f32::from_bits((index * stride) as u32);
    let error = |x: f32, got| error_f32(got, reference(x.into()));
    search(specials(), (1 << 32) / stride, input, function, error)
}

fn sample<I: Input, T: Float>(
    specials: Vec<I>,
    count: u64,
    draw: fn(&mut Random) -> I,
    function: &Levels<impl Fn(I) -> T + Sync>,
    error: impl Fn(I, T) -> f64 + Sync,
) -> Worst {
    search(specials, count, |index| draw(&mut Random(index << 8)), function, error)
}

// The inputs.

trait Input: Copy + std::fmt::Debug + Sync {}
impl<I: Copy + std::fmt::Debug + Sync> Input for I {}

trait Float: Input + Into<f64> + Neg<Output = Self> {
    /// A little more than the magnitude of the least subnormal's exponent.
    const RANGE: f64;
    fn near(x: f64) -> Self;
    fn with_bits(bits: u64) -> Self;
    fn neighbours(self) -> [Self; 3];
}

macro_rules! float {
    ($($float:ident $range:literal)*) => {$(
        impl Float for $float {
            const RANGE: f64 = $range;
            fn near(x: f64) -> Self {
                x as _
            }
            fn with_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }
            fn neighbours(self) -> [Self; 3] {
                [self.next_down(), self, self.next_up()]
            }
        }
    )*};
}
float!(f32 152.0 f64 1077.0);

/// Returns the `values` and their neighbours, with both signs.
fn around<T: Float>(values: &[f64]) -> Vec<T> {
    values.iter().flat_map(|&x| T::near(x).neighbours()).flat_map(|x| [x, -x]).collect()
}

/// The values at which C defines special cases, and the ends of the formats.
fn edges<T: Float>() -> Vec<T> {
    let whole = [2f64.powi(23), 2f64.powi(24), 2f64.powi(52), 2f64.powi(53)];
    let ends = [f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE, f64::INFINITY, f64::NAN];
    [around(&[0.0, 0.5, 1.0, 2.0, 3.0]), around(&whole), around(&ends)].concat()
}

/// The edges, and the values at which a function changes its method or leaves the format's range.
fn specials<T: Float>() -> Vec<T> {
    let methods = [0.7, 1.5, 2.5, 4.0, 10.0, 20.0, 40.0, 2f64.powi(76), 1e-30, 1e-300];
    let limits = [89.0, 110.0, 176.0, 254.0, 710.0, 750.5, 1418.0, 1e4, 1e9];
    let exponents = [126.0, 128.0, 149.0, 150.0, 1022.0, 1024.0, 1074.0, 1075.0];
    let logarithms = exponents.map(|n| n * std::f64::consts::LN_2);
    // The last three are among the `f32` that lie nearest to a multiple of a quarter turn.
    let angles = [std::f64::consts::FRAC_PI_2, 252.898_21, 2.199_938_5e10, 7.729_179e28];
    let values = [&methods[..], &limits, &exponents, &logarithms, &angles].concat();
    [edges(), around(&values)].concat()
}

fn special_pairs<T: Float>() -> Vec<(T, T)> {
    edges().into_iter().flat_map(|x| edges().into_iter().map(move |y| (x, y))).collect()
}

fn special_whole_powers<T: Float>() -> Vec<(T, i32)> {
    let exponents = || (-5..=5).chain([-149, -1074, i32::MIN, i32::MIN + 1, i32::MAX]);
    edges().into_iter().flat_map(|x| exponents().map(move |n| (x, n))).collect()
}

/// A generator that hashes a counter, so that a sample does not depend on the number of threads.
struct Random(u64);

impl Random {
    fn bits(&mut self) -> u64 {
        self.0 += 1;
        (0..3)
            .fold(self.0, |x, _| (x ^ (x >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            .rotate_left(32)
    }

    fn below(&mut self, limit: u64) -> i32 {
        (self.bits() % limit) as i32
    }

    /// Returns a number between -1 and 1.
    fn signed(&mut self) -> f64 {
        self.bits() as i64 as f64 / 2f64.powi(63)
    }
}

/// Draws from all floats, from those near 1, and from the ordinary ones.
fn draw<T: Float>(random: &mut Random) -> T {
    match random.below(4) {
        0 => T::with_bits(random.bits()),
        1 => T::near(1.0 + random.signed() / 2f64.powi(random.below(24))),
        _ => T::near(random.signed() * 2f64.powi(random.below(14) - 3)),
    }
}

fn draw_pair<T: Float>(random: &mut Random) -> (T, T) {
    (draw(random), draw(random))
}

/// Draws a base, and an exponent that spreads the results over the whole range of the format.
fn draw_power<T: Float>(random: &mut Random) -> (T, T) {
    let x: T = draw(random);
    let y = random.signed() * T::RANGE / x.into().abs().log2();
    (x, T::near(if random.below(2) == 0 { y } else { y.round() }))
}

fn draw_whole_power<T: Float>(random: &mut Random) -> (T, i32) {
    let (x, y) = draw_power::<T>(random);
    (x, if random.below(2) == 0 { y.into() as i32 } else { random.below(17) - 8 })
}

// The reference for `f64`.

/// `(high + low) 2^exponent`, a number of about 100 bits that neither overflows nor underflows.
/// Unless the number is 0, the magnitude of `high` is from 1/2 to 1.
#[derive(Clone, Copy)]
struct Wide {
    high: f64,
    low: f64,
    exponent: i32,
}

impl Wide {
    const ONE: Self = Self { high: 0.5, low: 0.0, exponent: 1 };
    const LN_2: Self =
        Self { high: std::f64::consts::LN_2, low: 2.3190468138462996e-17, exponent: 0 };
    const QUARTER_PI: Self =
        Self { high: std::f64::consts::FRAC_PI_4, low: 3.061616997868383e-17, exponent: 0 };

    /// Returns `(a + b) 2^exponent`.
    fn new(a: f64, b: f64, exponent: i32) -> Self {
        let (sum, lost) = exact_sum(a, b);
        let (high, shift) = libm::frexp(sum);
        // Zero has the least exponent, so that a sum takes the exponent of its other term.
        let exponent = if sum == 0.0 { -1_000_000 } else { exponent + shift };
        Self { high, low: libm::scalbn(lost, -shift), exponent }
    }

    fn scaled(self, shift: i32) -> Self {
        Self { exponent: self.exponent + shift, ..self }
    }

    fn rounded(self) -> f64 {
        libm::scalbn(self.high, self.exponent)
    }

    /// Extends a function of positive numbers to an odd function.
    fn odd(self, function: fn(Self) -> Self) -> Self {
        if self.high < 0.0 { -function(-self) } else { function(self) }
    }

    /// Sums the series that starts with `self`, and whose `k`th term is `ratio(k)` times the last.
    fn series(self, ratio: impl Fn(f64) -> Self) -> Self {
        let mut sum = self;
        let mut term = self;
        for k in 1..200 {
            term = term * ratio(k.into());
            sum = sum + term;
            if term.exponent < sum.exponent - 90 || term.high == 0.0 {
                break;
            }
        }
        sum
    }

    fn sqrt(self) -> Self {
        let guess = Self::from(self.scaled(-(self.exponent & !1)).rounded().sqrt());
        let guess = guess.scaled(self.exponent >> 1);
        (guess + self / guess).scaled(-1)
    }

    fn exp(self) -> Self {
        let x = if self.exponent > 12 { Self::from(4096f64.copysign(self.high)) } else { self };
        let n = (x.rounded() / std::f64::consts::LN_2).round();
        ((x - Self::LN_2 * n).exp_m1() + 1.0).scaled(n as i32)
    }

    fn exp_m1(self) -> Self {
        if self.exponent < 0 { self.series(|k| self / (k + 1.0)) } else { self.exp() - 1.0 }
    }

    fn ln(self) -> Self {
        let n = self.exponent - i32::from(self.high < 0.75);
        Self::LN_2 * f64::from(n) + (self.scaled(-n) - 1.0).ln_1p()
    }

    fn ln_1p(self) -> Self {
        if self.exponent >= 0 {
            return (self + 1.0).ln();
        }
        // One step of Newton's method doubles the precision of the guess.
        let guess = Self::from(self.rounded().ln_1p());
        let reached = guess.exp_m1();
        guess + (self - reached) / (reached + 1.0)
    }

    /// Returns `e^(-x^2) / sqrt(pi)`.
    fn bell(self) -> Self {
        (-self * self).exp() / Self::QUARTER_PI.scaled(2).sqrt()
    }

    fn erf(self) -> Self {
        if self.rounded() > 3.5 {
            return Self::ONE - self.erfc();
        }
        self.series(|k| self * self / (k + 0.5)) * self.bell() * 2.0
    }

    fn erfc(self) -> Self {
        if self.rounded() <= 3.5 {
            return Self::ONE - self.odd(Self::erf);
        }
        // This is Laplace's continued fraction.
        let step = |rest, k: i32| self + Self::from(f64::from(k) / 2.0) / rest;
        self.bell() / (1..60).rev().fold(self, step)
    }
}

/// Returns the rounded sum, and what the rounding lost.
fn exact_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

impl From<f64> for Wide {
    fn from(x: f64) -> Self {
        Self::new(x, 0.0, 0)
    }
}

impl Neg for Wide {
    type Output = Self;
    fn neg(self) -> Self {
        Self { high: -self.high, low: -self.low, ..self }
    }
}

impl<T: Into<Self>> Add<T> for Wide {
    type Output = Self;
    fn add(self, other: T) -> Self {
        let other = other.into();
        let (large, small) =
            if self.exponent >= other.exponent { (self, other) } else { (other, self) };
        let factor = libm::scalbn(1.0, small.exponent - large.exponent);
        let (sum, lost) = exact_sum(large.high, small.high * factor);
        Self::new(sum, lost + (large.low + small.low * factor), large.exponent)
    }
}

impl<T: Into<Self>> Sub<T> for Wide {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        self + -other.into()
    }
}

impl<T: Into<Self>> Mul<T> for Wide {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        let other = other.into();
        let product = self.high * other.high;
        let lost = self.high.mul_add(other.high, -product);
        let crossed = self.high * other.low + self.low * other.high;
        Self::new(product, lost + crossed, self.exponent + other.exponent)
    }
}

impl<T: Into<Self>> Div<T> for Wide {
    type Output = Self;
    fn div(self, other: T) -> Self {
        let other = other.into();
        let quotient = self.high / other.high;
        let rest = (-quotient).mul_add(other.high, self.high) + self.low - quotient * other.low;
        Self::new(quotient, rest / other.high, self.exponent - other.exponent)
    }
}
