"""Fit the polynomials of `dlferry_kernel::maths`, and print them as Rust. Needs NumPy and mpmath.

    python scripts/fit_polynomials.py | rustfmt > crates/dlferry-kernel/src/maths/coefficients.rs

Another BLAS may move a last digit. After any change, run the test `every_f32` again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

mp.mp.prec = 200

Function = Callable[[Any], Any]
Array = NDArray[np.float64]


@dataclass
class Fit:
    """A polynomial P that minimises the largest `weight(x) * |P(x) - target(x)|` on an interval."""

    name: str
    meaning: str
    bits: int
    terms: int
    interval: tuple[float, float]
    target: Function
    weight: Function


def minimax(basis: Array, values: Array) -> Array:
    """Lawson's algorithm: least squares, with ever more emphasis on the points that fit worst."""
    emphasis = np.ones(len(values))
    for _ in range(400):
        root = np.sqrt(emphasis / emphasis.sum())
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=1e-15)[0]
        emphasis = root**2 * np.abs(basis @ solution - values) + 1e-300
    return np.asarray(solution, dtype=np.float64)


def solve(fit: Fit) -> tuple[list[Any], float]:
    """Return the coefficients, lowest power first, and the largest weighted error."""
    low, high = fit.interval
    nodes = [(1 - mp.cospi(mp.mpf(2 * i + 1) / 1200)) / 2 for i in range(600)]
    points = [low + (high - low) * node for node in nodes]
    rows = [(x, fit.target(x), fit.weight(x)) for x in points]
    basis = np.array([[float(w * x**k) for k in range(fit.terms)] for x, _, w in rows])
    norms = np.abs(basis).max(axis=0)
    coefficients = [mp.mpf(0)] * fit.terms

    def residual() -> Array:
        return np.array([float(w * (y - mp.polyval(coefficients[::-1], x))) for x, y, w in rows])

    def refit(first: int) -> None:
        steps = minimax((basis / norms)[:, first:], residual()) / norms[first:]
        for k, step in enumerate(steps, first):
            coefficients[k] += float(step)

    # The coefficients are rounded one at a time, so that the later ones make up for the rounding.
    rounded = np.float32 if fit.bits == 32 else np.float64
    refit(0)
    for k in range(fit.terms):
        refit(k)
        coefficients[k] = mp.mpf(float(rounded(float(coefficients[k]))))
    return [rounded(float(c)) for c in coefficients], float(np.abs(residual()).max())


def per_ulp(y: Any) -> Any:
    """The weight that turns an error in `y` into ULP of `f32`."""
    return mp.mpf(2) ** (23 - mp.floor(mp.log(abs(y), 2)))


def exp_tail(r: Any) -> Any:
    return (mp.expm1(r) - r) / r**2


def atanh_ratio(z: Any) -> Any:
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def erf_far_weight(d: Any) -> Any:
    """Fit more closely at the start, where rounding costs most, and at the end, which must be 1."""
    rest = mp.erfc(1 + d) + 3e-8
    return 4 * rest**0.75 * 2**24 * (1 + 3 * rest) * (4 if d > 2.99 else 1)


def of_root(function: Function) -> Function:
    """Turn a function of x into a function of x squared."""
    return lambda z: function(mp.sqrt(z))


HALF_LN_2 = (-0.3466, 0.3466)
ATANH_SQUARES = (0.0, 0.02944)
EIGHTH_TURN_SQUARES = (0.0, 0.617)

# fmt: off
FITS = [
    Fit("EXP", "e^r = 1 + r P(r)", 32, 5, HALF_LN_2,
        lambda r: mp.expm1(r) / r, lambda r: abs(r) * per_ulp(mp.exp(r))),
    Fit("EXP2", "2^r = 1 + r P(r)", 32, 6, (-0.5, 0.5),
        lambda r: (2**r - 1) / r, lambda r: abs(r) * per_ulp(2**r)),
    Fit("EXP_M1", "e^r = 1 + r + r^2 P(r)", 32, 6, HALF_LN_2,
        exp_tail, lambda r: r**2 / abs(mp.expm1(r)) * 2**24),
    Fit("SIGMOID", "e^-r = 1 + r P(r)", 32, 6, HALF_LN_2,
        lambda r: mp.expm1(-r) / r, lambda r: abs(r) * mp.exp(r) * 2**24),
    Fit("TANH_NEAR", "tanh x = x + x^3 P(x^2)", 32, 5, (0.0, 0.7**2),
        of_root(lambda x: (mp.tanh(x) - x) / x**3),
        of_root(lambda x: x**3 * per_ulp(mp.tanh(x)))),
    Fit("TANH_FAR", "e^2r = 1 + r P(r)", 32, 5, (-0.1733, 0.1733),
        lambda r: mp.expm1(2 * r) / r, lambda r: abs(r) * mp.exp(-2 * r) * 2**24),
    Fit("ERF_NEAR", "erf x = x + x P(x^2)", 32, 6, (0.0, 1.0),
        of_root(lambda x: mp.erf(x) / x - 1), of_root(lambda x: x * per_ulp(mp.erf(x)))),
    Fit("ERF_FAR", "erf(1 + d) = 1 - P(d)^4", 32, 8, (0.0, 3.0),
        lambda d: mp.erfc(1 + d) ** 0.25, erf_far_weight),
    Fit("LN", "ln(1 + f) = f + f^2 P(f)", 32, 8, (-0.2929, 0.4143),
        lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / abs(mp.log1p(f)) * 2**24),
    Fit("SIN", "sin r = r + r^3 P(r^2)", 32, 3, EIGHTH_TURN_SQUARES,
        of_root(lambda r: (mp.sin(r) - r) / r**3), of_root(lambda r: r**3 / mp.sin(r) * 2**24)),
    Fit("COS", "cos r = 1 + r^2 P(r^2)", 32, 4, EIGHTH_TURN_SQUARES,
        of_root(lambda r: (mp.cos(r) - 1) / r**2), lambda z: z * 2**24),
    Fit("POWF_LOG2", "log2((1 + s) / (1 - s)) = s P(s^2)", 64, 5, ATANH_SQUARES,
        lambda z: atanh_ratio(z) / mp.ln2, lambda z: mp.ln2 / atanh_ratio(z) * 2**53),
    Fit("POWF_EXP2", "2^r = 1 + r P(r)", 64, 6, (-0.5, 0.5),
        lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r * 2**53),
    Fit("DOUBLE_EXP", "e^r = 1 + r + r^2 P(r)", 64, 10, HALF_LN_2,
        exp_tail, lambda r: r**2 / abs(mp.expm1(r)) * 2**53),
    Fit("DOUBLE_LN", "ln((1 + s) / (1 - s)) = 2s + s^3 P(s^2)", 64, 7, ATANH_SQUARES,
        lambda z: (atanh_ratio(z) - 2) / z, lambda z: z / 2 * 2**53),
]
# fmt: on


def print_turns(name: str, meaning: str, value: Any) -> None:
    parts: list[float] = []
    for _ in range(3):
        parts.append(float(value - mp.fsum(parts)))
    print(f"\n/// {meaning}, as a sum of three parts.\npub const {name}: [f64; 3] = {parts};")


def main() -> None:
    print("//! Written by `scripts/fit_polynomials.py`. Polynomials have their lowest power first.")
    print('\n#![allow(clippy::approx_constant, reason = "a fit only comes near to a constant")]')
    for fit in FITS:
        coefficients, error = solve(fit)
        low, high = fit.interval
        listed = ", ".join(map(str, coefficients))
        print(f"\n/// `{fit.meaning}`, with P fitted from {low:.4g} to {high:.4g}.")
        print(f"/// Its largest weighted error is {error:.2g} ULP of `f{fit.bits}`.")
        print(f"pub const {fit.name}: [f{fit.bits}; {fit.terms}] = [{listed}];")
    with mp.workprec(400):
        turns = 1 / (2 * mp.pi)
        print_turns("TURNS", "The turns in a radian", turns)
        print_turns("TURNS_TAIL", "The turns in a radian modulo 2^-53", turns % mp.mpf(2) ** -53)


if __name__ == "__main__":
    main()
