//! Loops over a contiguous view beside the same loops over a slice, and what a borrow costs
//! among many. `make bench-views` runs it.

use std::hint::black_box;
use std::time::Instant;

use dlferry::{DType, Result, Tensor};

const SHAPE: [usize; 3] = [4, 16, 64];

/// The nanoseconds of each call: the fastest of many batches, taken in turn.
fn fastest<const N: usize>(mut calls: [&mut dyn FnMut(); N]) -> [f64; N] {
    const BATCH: u32 = 100;
    let mut best = [f64::INFINITY; N];
    for _ in 0..2000 {
        for (call, best) in calls.iter_mut().zip(&mut best) {
            let start = Instant::now();
            (0..BATCH).for_each(|_| call());
            *best = best.min(start.elapsed().as_secs_f64() * 1e9 / f64::from(BATCH));
        }
    }
    best
}

fn row(name: &str, [ours, theirs]: [f64; 2]) {
    println!("| {name} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
}

/// Times one loop, written once, on a view and on a slice.
macro_rules! compare {
    ($name:literal, $view:expr, $slice:expr, |$elements:ident| $body:expr) => {
        let on_view = &mut || {
            let $elements = black_box(&mut *$view);
            black_box(&$body);
        };
        let on_slice = &mut || {
            let $elements = black_box(&mut *$slice);
            black_box(&$body);
        };
        row($name, fastest([on_view, on_slice]));
    };
}

fn loops() -> Result<()> {
    let ones = || Tensor::full(SHAPE, 1_u32)?.write::<u32>();
    let mut ours = ones()?;
    let mut theirs = ones()?;
    let other = ones()?;
    let view = &mut ours.view_mut();
    let slice = theirs.as_mut_slice().unwrap();
    println!("| 4,096 `u32` | view, ns | slice, ns | ratio |\n|---|--:|--:|--:|");
    compare!("`iter().fold`", view, slice, |x| x.iter().fold(0_u32, |sum, v| sum.wrapping_add(*v)));
    compare!("`for v in x.iter()`", view, slice, |x| {
        let mut sum = 0_u32;
        for v in x.iter() {
            sum = sum.wrapping_add(*v);
        }
        sum
    });
    compare!("`for v in x.iter_mut()`", view, slice, |x| for v in x.iter_mut() {
        *v ^= 5;
    });
    let flat = other.as_slice().unwrap();
    let on_view = &mut || black_box(&mut *view).zip_mut_with(&other, |a, b| *a ^= b).unwrap();
    let on_slice = &mut || black_box(&mut *slice).iter_mut().zip(flat).for_each(|(a, b)| *a ^= b);
    row("`zip_mut_with`", fastest([on_view, on_slice]));
    Ok(())
}

fn borrows() -> Result<()> {
    let rows = Tensor::zeros([10_001, 16], DType::UINT32)?.unstack(0)?;
    let mut borrow = || _ = black_box(rows[5000].write::<u32>().unwrap());
    println!("\n| Live borrows | a new one, ns |\n|---|--:|");
    let mut others = rows[..5000].iter().chain(&rows[5001..]).map(Tensor::write::<u32>);
    let mut live = Vec::new();
    for count in [0, 100, 10_000] {
        live.extend(others.by_ref().take(count - live.len()).collect::<Result<Vec<_>>>()?);
        println!("| {count} | {:.0} |", fastest([&mut borrow])[0]);
    }
    Ok(())
}

fn main() -> Result<()> {
    loops()?;
    borrows()
}
