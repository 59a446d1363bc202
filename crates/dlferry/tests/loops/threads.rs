//! Loops on several threads.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use dlferry::{Result, Tensor, Zip, set_num_threads};
use rayon::prelude::*;

use crate::counting;

/// The number of threads is one setting for the whole process.
fn with_threads(count: usize) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    set_num_threads(count);
    turn
}

/// Calls `act` on the first pool thread that comes here, and keeps the caller waiting until then.
fn on_a_pool_thread(act: impl Fn() + Sync) -> impl Fn() + Sync {
    let caller = thread::current().id();
    let arrived = AtomicBool::new(false);
    let deadline = Instant::now() + Duration::from_secs(60);
    move || {
        if thread::current().id() != caller && !arrived.swap(true, Ordering::Relaxed) {
            act();
        }
        while !arrived.load(Ordering::Relaxed) {
            assert!(Instant::now() < deadline, "no pool thread took a share");
            thread::yield_now();
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() -> Result<()> {
    let x = Tensor::from_fn([700, 600], |[i, j]| ((i * 600 + j) as f32).sin())?.read::<f32>()?;
    let mut sums = HashSet::new();
    for count in 1..=3 {
        let _turn = with_threads(count);
        sums.insert(Zip::new(&x)?.parallel().reduce(0.0, |v| v, |a, b| a + b).to_bits());
        assert_eq!(Zip::new(&x)?.parallel().map(f32::exp)?, x.map(f32::exp)?);
    }
    assert_eq!(sums.len(), 1);
    Ok(())
}

#[test]
fn a_panic_on_a_pool_thread_reaches_the_caller() -> Result<()> {
    let _turn = with_threads(2);
    let x = counting([1 << 17]);
    let meet = on_a_pool_thread(|| std::panic::resume_unwind(Box::new("from the pool")));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        Zip::new(&mut x.write::<f32>()?)?.parallel().map(|v| (meet(), *v).1)
    }));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"from the pool"));

    let meet = on_a_pool_thread(|| ());
    let count =
        Zip::new(&mut x.write::<f32>()?)?.parallel().reduce(0, |_| (meet(), 1).1, |a, b| a + b);
    assert_eq!(count, 1 << 17, "the borrow has ended, and the pool still works");
    Ok(())
}

#[test]
fn rows_are_indexed_parallel_iterators() -> Result<()> {
    let x = counting([5, 7, 3]).permute([1, 0, 2])?.read::<f32>()?;
    let out = x.zeros_like::<f32>()?;
    let mut y = out.write::<f32>()?;
    let pairs = x.rows().into_par_iter().zip(y.rows_mut()).with_max_len(2);
    pairs.enumerate().for_each(|(index, (x, mut y))| y.fill(x[0] + index as f32));
    let firsts: Vec<f32> = y.rows().into_par_iter().rev().map(|row| row[2]).collect();
    let wanted = x.rows().enumerate().map(|(index, row)| row[0] + index as f32);
    assert!(wanted.rev().eq(firsts));
    Ok(())
}
