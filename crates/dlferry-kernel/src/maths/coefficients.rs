//! Written by `scripts/fit_polynomials.py`. Polynomials have their lowest power first.

#![allow(clippy::approx_constant, reason = "a fit only comes near to a constant")]

/// `e^r = 1 + r P(r)`, with P fitted from -0.3466 to 0.3466.
/// Its largest weighted error is 1.1 ULP of `f32`.
pub const EXP: [f32; 5] = [0.99999946, 0.49999145, 0.16668175, 0.041898496, 0.008262467];

/// `2^r = 1 + r P(r)`, with P fitted from -0.5 to 0.5.
/// Its largest weighted error is 0.035 ULP of `f32`.
pub const EXP2: [f32; 6] =
    [0.6931472, 0.24022646, 0.055503596, 0.009618653, 0.0013390982, 0.00015291618];

/// `e^r = 1 + r + r^2 P(r)`, with P fitted from -0.3466 to 0.3466.
/// Its largest weighted error is 0.0073 ULP of `f32`.
pub const EXP_M1: [f32; 6] =
    [0.5, 0.16666666, 0.041666493, 0.008333547, 0.0013932313, 0.00019760977];

/// `e^-r = 1 + r P(r)`, with P fitted from -0.3466 to 0.3466.
/// Its largest weighted error is 0.052 ULP of `f32`.
pub const SIGMOID: [f32; 6] =
    [-1.0, 0.49999994, -0.16666521, 0.041668255, -0.008368662, 0.0013821452];

/// `tanh x = x + x^3 P(x^2)`, with P fitted from 0 to 0.49.
/// Its largest weighted error is 0.18 ULP of `f32`.
pub const TANH_NEAR: [f32; 5] = [-0.33333215, 0.13329546, -0.053584885, 0.020154519, -0.0051906374];

/// `e^2r = 1 + r P(r)`, with P fitted from -0.1733 to 0.1733.
/// Its largest weighted error is 1.5 ULP of `f32`.
pub const TANH_FAR: [f32; 5] = [1.9999994, 1.999966, 1.3334118, 0.6703654, 0.2652709];

/// `erf x = x + x P(x^2)`, with P fitted from 0 to 1.
/// Its largest weighted error is 0.64 ULP of `f32`.
pub const ERF_NEAR: [f32; 6] =
    [0.12837912, -0.3761231, 0.11279995, -0.026704367, 0.0049077123, -0.0005585082];

/// `erf(1 + d) = 1 - P(d)^4`, with P fitted from 0 to 3.
/// Its largest weighted error is 1.2 ULP of `f32`.
pub const ERF_FAR: [f32; 8] = [
    0.62976956,
    -0.41549066,
    0.0044012372,
    0.050407555,
    -0.0027711028,
    -0.0066417637,
    0.0020407643,
    -0.00019366381,
];

/// `ln(1 + f) = f + f^2 P(f)`, with P fitted from -0.2929 to 0.4143.
/// Its largest weighted error is 0.51 ULP of `f32`.
pub const LN: [f32; 8] = [
    -0.4999999,
    0.33333948,
    -0.25001782,
    0.19962147,
    -0.16570134,
    0.1491707,
    -0.14309064,
    0.08738332,
];

/// `sin r = r + r^3 P(r^2)`, with P fitted from 0 to 0.617.
/// Its largest weighted error is 0.067 ULP of `f32`.
pub const SIN: [f32; 3] = [-0.16666655, 0.008332189, -0.00019518285];

/// `cos r = 1 + r^2 P(r^2)`, with P fitted from 0 to 0.617.
/// Its largest weighted error is 0.0018 ULP of `f32`.
pub const COS: [f32; 4] = [-0.5, 0.041666646, -0.0013887301, 2.4430661e-05];

/// `log2((1 + s) / (1 - s)) = s P(s^2)`, with P fitted from 0 to 0.02944.
/// Its largest weighted error is 3.8e+04 ULP of `f64`.
pub const POWF_LOG2: [f64; 5] = [
    2.885390081790086,
    0.96179667334224,
    0.5770835848623583,
    0.41167272592615406,
    0.3407299676754314,
];

/// `2^r = 1 + r P(r)`, with P fitted from -0.5 to 0.5.
/// Its largest weighted error is 1.8e+07 ULP of `f64`.
pub const POWF_EXP2: [f64; 6] = [
    0.6931472028550661,
    0.2402264791363387,
    0.05550332471130662,
    0.009618437357189723,
    0.0013398874412004684,
    0.0001535336202089296,
];

/// `e^r = 1 + r + r^2 P(r)`, with P fitted from -0.3466 to 0.3466.
/// Its largest weighted error is 0.17 ULP of `f64`.
pub const DOUBLE_EXP: [f64; 10] = [
    0.5000000000000006,
    0.1666666666666665,
    0.04166666666657631,
    0.008333333333360468,
    0.0013888888931371966,
    0.00019841269769294074,
    2.4801505634961532e-05,
    2.7557370455713662e-06,
    2.762587779700791e-07,
    2.5063702316263266e-08,
];

/// `ln((1 + s) / (1 - s)) = 2s + s^3 P(s^2)`, with P fitted from 0 to 0.02944.
/// Its largest weighted error is 0.011 ULP of `f64`.
pub const DOUBLE_LN: [f64; 7] = [
    0.6666666666666734,
    0.39999999999416536,
    0.28571428742067323,
    0.22222198599799792,
    0.18183563177771764,
    0.15314075301677157,
    0.1479573943514525,
];

/// The turns in a radian, as a sum of three parts.
pub const TURNS: [f64; 3] = [0.15915494309189535, -9.839338337591243e-18, -5.360718141446502e-34];

/// The turns in a radian modulo 2^-53, as a sum of three parts.
pub const TURNS_TAIL: [f64; 3] =
    [7.34273885092955e-17, 2.5454160968749273e-33, -1.3078912181292997e-49];
