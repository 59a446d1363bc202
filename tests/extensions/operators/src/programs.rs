//! Operators that interpret a program, one for each way of deriving a gradient. A test can then make up
//! any number of functions without compiling them. `tests/support/interpreter.py` is their twin.
//!
//! Nothing here is inlined, so each interpreter is compiled only once for each type of number.

use dlferry::python::add_operator;
use dlferry::{Number, Row, RowMut, op};
use pyo3::prelude::*;

/// An operation, the register that gets its outcome, and the registers of its three operands.
type Instruction = [i64; 5];
type Registers<T> = [T; 8];

#[inline(never)]
fn outcome<T: Number>(operation: i64, a: T, b: T, c: T) -> T {
    match operation {
        0 => a + b,
        1 => a - b,
        2 => a * b,
        3 => a / b,
        4 => a % b,
        5 => -a,
        6 => a.constant(),
        7 if a < b => a * c,
        7 => b - c,
        8 => a.abs(),
        9 => a.signum(),
        10 => a.copysign(b),
        11 => a.max(b),
        12 => a.min(b),
        13 => a.clamp(b, c),
        14 => a.floor(),
        15 => a.ceil(),
        16 => a.trunc(),
        17 => a.fract(),
        18 => a.round(),
        19 => a.round_ties_even(),
        20 => a.mul_add(b, c),
        21 => a.recip(),
        22 => a.sqrt(),
        23 => a.rsqrt(),
        24 => a.cbrt(),
        25 => a.hypot(b),
        26 => a.powi(b.to_i32()),
        27 => a.powf(b),
        28 => a.exp(),
        29 => a.exp2(),
        30 => a.exp_m1(),
        31 => a.ln(),
        32 => a.log2(),
        33 => a.log10(),
        34 => a.ln_1p(),
        35 => a.sigmoid(),
        36 => a.erf(),
        37 => a.erfc(),
        38 => a.sin(),
        39 => a.cos(),
        40 => {
            let (sine, cosine) = a.sin_cos();
            sine * b + cosine
        }
        41 => a.tan(),
        42 => a.asin(),
        43 => a.acos(),
        44 => a.atan(),
        45 => a.atan2(b),
        46 => a.sinh(),
        47 => a.cosh(),
        48 => a.tanh(),
        49 => a.asinh(),
        50 => a.acosh(),
        51 => a.atanh(),
        _ => panic!("there is no operation {operation}"),
    }
}

/// Runs some instructions, and gives the outcome of the last.
#[inline(never)]
fn run<T: Number>(code: &[Instruction], registers: &mut Registers<T>) -> T {
    let mut last = registers[0];
    for &[operation, target, a, b, c] in code {
        let [a, b, c] = [a, b, c].map(|at| registers[at as usize]);
        last = outcome(operation, a, b, c);
        registers[target as usize] = last;
    }
    last
}

/// Registers that hold some values over and over.
fn filled<T: Number>(values: &[T]) -> Registers<T> {
    std::array::from_fn(|at| values[at % values.len()])
}

/// Gives the program's outcome, and its first two registers.
#[op("(p, 5), (), (), (2) -> (), (2)", backward = auto, types = [f64])]
fn program_on_values<T: Number>(
    code: &[[i64; 5]],
    a: T,
    b: T,
    pair: &[T; 2],
    last: &mut T,
    firsts: &mut [T; 2],
) {
    let mut registers = filled(&[a, b, pair[0], pair[1]]);
    *last = run(code, &mut registers);
    *firsts = [registers[0], registers[1]];
}

/// The program is a list of stages. Each starts with its kind, the register that gets its outcome, its
/// number of instructions, whether it works on `other`, and an index. Its instructions are run for
/// each element, and the kind says what becomes of that row. The last stage gives `y`.
#[op("(p, 5), (n), (n), (m), () -> (n), ()", backward = auto, types = [f64])]
fn program_on_rows<T: Number>(
    code: &[[i64; 5]],
    x: Row<T>,
    w: Row<T>,
    other: Row<T>,
    start: T,
    y: RowMut<T>,
    total: &mut T,
) {
    *total = run_stages(code, [x, w, other], start, y);
}

#[inline(never)]
fn run_stages<T: Number>(
    mut code: &[Instruction],
    [x, w, other]: [Row<T>; 3],
    start: T,
    y: RowMut<T>,
) -> T {
    let mut registers = filled(&[start, T::of(0.5)]);
    loop {
        let [kind, target, count, is_other, index] = code[0];
        let (stage, rest) = code[1..].split_at(count as usize);
        let pairs = if is_other == 0 { x.zip(w) } else { other.zip(other) };
        let before = registers;
        let row = pairs.enumerate().map(|(index, (first, second))| {
            let mut own = before;
            own[..3].copy_from_slice(&[first, second, T::of(index as f64 / 32.0)]);
            run(stage, &mut own)
        });
        if rest.is_empty() {
            y.assign(row);
            return registers.into_iter().sum();
        }
        registers[target as usize] = match kind {
            0 => run(stage, &mut registers),
            1 => row.sum(),
            2 => row.mean(),
            3 => row.max(),
            4 => row.min(),
            5 => row.at(index as usize),
            6 if before[3] < before[4] => row.mean(),
            6 => before[5],
            _ => T::of(row.count(|it| it > before[3]) as f64 / 32.0) * before[4],
        };
        code = rest;
    }
}

/// Runs the program for pairs of elements, in loops that carry a value along and that can end early.
#[op("(p, 5), (n), (m) -> (n), ()", backward = auto, types = [f64])]
fn program_on_slices<T: Number>(code: &[[i64; 5]], x: &[T], w: &[T], y: &mut [T], total: &mut T) {
    let mut carried = T::of(0.5);
    for (i, &x) in x.iter().enumerate() {
        for &w in w {
            let last = run(code, &mut filled(&[x, w, carried, y[i / 2]]));
            y[i] += last;
            carried = last.sin();
            if carried > w {
                break;
            }
        }
    }
    *total = carried;
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_operator::<program_on_rows>(module)?;
    add_operator::<program_on_slices>(module)?;
    add_operator::<program_on_values>(module)
}
