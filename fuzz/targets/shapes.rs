//! Operators on any shapes and scalars, against their signatures worked out in exact arithmetic.
//! A call that suits the signature must give every core to the function once, and any other must
//! be refused.

#![no_main]
#![forbid(unsafe_code)]

use dlferry::{DType, ErrorKind, Tensor, View2, ViewMut2, op};
use dlferry_fuzz::{Layout, broadcast_position, for_each_index, noise};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

/// Results above this many elements, or calls, are only slow.
const MOST: i128 = 1 << 14;

fn sum<'a>(core: impl IntoIterator<Item = &'a i32>) -> i32 {
    core.into_iter().fold(1, |sum, value| sum.wrapping_add(*value))
}

// Each function adds the sums of its inputs to every element, so a second call would show.

#[op("(n), (m) -> (n - m + 1)")]
fn window(x: &[i32], y: &[i32], z: &mut [i32]) {
    z.iter_mut().for_each(|z| *z += sum(x) ^ sum(y));
}

#[op("(n, m), (m, 2) -> (n * k, min(m, k)) where k >= 0")]
fn repeat(x: View2<'_, i32>, y: &[[i32; 2]], k: i64, mut z: ViewMut2<'_, i32>) {
    assert!(k >= 0);
    z.iter_mut().for_each(|z| *z += sum(x.iter()) ^ sum(y.as_flattened()));
}

#[op("(n), (n / k) -> (max(n - k, 2)) where k < n")]
fn pool(x: &[i32], y: &[i32], k: usize, z: &mut [i32]) {
    assert!(k < x.len() && y.len() == x.len() / k);
    z.iter_mut().for_each(|z| *z += sum(x) ^ sum(y));
}

#[op("(), () -> ()")]
fn pair(x: &i32, y: &i32, z: &mut i32) {
    *z += sum([x]) ^ sum([y]);
}

/// An operator, the ranks of its inputs' cores, and its result's core if the cores suit it.
type Case = (
    fn(&Tensor, &Tensor, i64) -> dlferry::Result<Tensor>,
    [usize; 2],
    fn(&[i128], &[i128], i128) -> Option<Vec<i128>>,
);

const CASES: [Case; 4] = [
    (|x, y, _| window::call(x, y), [1, 1], |x, y, _| Some(vec![x[0] - y[0] + 1])),
    (repeat::call, [2, 2], |x, y, k| {
        (y == [x[1], 2] && k >= 0).then(|| vec![x[0] * k, x[1].min(k)])
    }),
    (
        |x, y, k| pool::call(x, y, k as usize),
        [1, 1],
        |x, y, k| (0 < k && k < x[0] && y[0] == x[0] / k).then(|| vec![(x[0] - k).max(2)]),
    ),
    (|x, y, _| pair::call(x, y), [0, 0], |_, _, _| Some(Vec::new())),
];

/// Mostly small, and otherwise near a limit of the arithmetic.
fn number(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.int_in_range(0..=15)? {
        15 => {
            (1_u64 << input.int_in_range(0..=63)?).wrapping_add_signed(input.int_in_range(-2..=2)?)
        }
        14 => input.int_in_range(0..=40)?,
        other => [1, 2, 3, 1, 2, 4, 0][other % 7],
    })
}

/// A tensor with a huge axis is empty, or repeats one element. `None` if none has that shape.
fn tensor(input: &mut Unstructured<'_>) -> Result<Option<Tensor>> {
    let ones = if input.int_in_range(0..=31)? == 31 { input.int_in_range(58..=64)? } else { 0 };
    let mut shape = vec![1; ones];
    for _ in 0..input.int_in_range(0..=5)? {
        shape.push(number(input)? as usize);
    }
    if shape.contains(&0) || shape.len() > 64 || count(&exact(&shape)) > MOST {
        return Ok(Tensor::full([], 7_i32).unwrap().broadcast(shape).ok());
    }
    let layout = Layout::new(input, &shape, DType::INT32, true)?;
    let bytes = Tensor::from_vec([layout.nbytes], noise(layout.nbytes, 1)).unwrap();
    Ok(Some(layout.tensor(&bytes)))
}

fn exact(shape: &[usize]) -> Vec<i128> {
    shape.iter().map(|&length| length as i128).collect()
}

fn count(shape: &[i128]) -> i128 {
    shape.iter().fold(1, |count, length| count.saturating_mul(*length))
}

fn broadcast(a: &[i128], b: &[i128]) -> Option<Vec<i128>> {
    let rank = a.len().max(b.len());
    let at = |shape: &[i128], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |at| shape[at])
    };
    let joined = |axis| match (at(a, axis), at(b, axis)) {
        (1, length) | (length, 1) => Some(length),
        (a, b) => (a == b).then_some(a),
    };
    (0..rank).map(joined).collect()
}

/// The result's leading axes and its core.
fn expected((_, ranks, rule): Case, inputs: [&Tensor; 2], k: i64) -> Option<[Vec<i128>; 2]> {
    let [x, y] = inputs.map(|input| exact(input.shape()));
    let (x_leading, x_core) = x.split_at(x.len().checked_sub(ranks[0])?);
    let (y_leading, y_core) = y.split_at(y.len().checked_sub(ranks[1])?);
    let leading = broadcast(x_leading, y_leading)?;
    let core = rule(x_core, y_core, k.into())?;
    let is_possible = core.iter().all(|length| *length >= 0) && leading.len() + core.len() <= 64;
    is_possible.then_some([leading, core])
}

/// The sum of each core, and the leading axes.
fn sums(input: &Tensor, rank: usize) -> (Vec<i32>, &[usize]) {
    let (leading, core) = input.shape().split_at(input.ndim() - rank);
    let values = input.to_vec::<i32>().unwrap();
    let len = core.iter().product::<usize>();
    (
        (0..leading.iter().product()).map(|at: usize| sum(&values[at * len..][..len])).collect(),
        leading,
    )
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let case @ (call, ranks, _) = *input.choose(&CASES)?;
    let k = number(input)? as i64;
    dlferry::set_num_threads(input.int_in_range(1..=2)?);
    let (Some(x), Some(y)) = (tensor(input)?, tensor(input)?) else { return Ok(()) };
    let shown = format!("{x} and {y}, with ranks {ranks:?} and k = {k}");
    let Some([leading, core]) = expected(case, [&x, &y], k) else {
        let error = call(&x, &y, k).expect_err(&shown);
        assert!(matches!(error.kind(), ErrorKind::Shape | ErrorKind::Argument), "{shown}: {error}");
        return Ok(());
    };
    let shape = [&leading[..], &core].concat();
    let nonzero: Vec<_> = shape.iter().map(|length| 1.max(*length)).collect();
    if count(&nonzero) > (isize::MAX / 4) as i128 {
        let error = call(&x, &y, k).expect_err(&shown);
        assert_ne!(error.kind(), ErrorKind::Panic, "{shown}: {error}");
        return Ok(());
    }
    let is_large = count(&shape) > MOST || x.len().max(y.len()) as i128 > MOST;
    if count(&shape) > 0 && is_large {
        return Ok(());
    }
    let result = call(&x, &y, k).expect(&shown);
    assert_eq!(exact(result.shape()), shape, "{shown}");
    if !result.is_empty() {
        let [(xs, x_leading), (ys, y_leading)] = [sums(&x, ranks[0]), sums(&y, ranks[1])];
        let mut values = Vec::new();
        for_each_index(&result.shape()[..leading.len()], |index| {
            let value =
                xs[broadcast_position(index, x_leading)] ^ ys[broadcast_position(index, y_leading)];
            values.extend((0..count(&core)).map(|_| value));
        });
        assert!(result.to_vec::<i32>().unwrap() == values, "a wrong value: {shown}");
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
