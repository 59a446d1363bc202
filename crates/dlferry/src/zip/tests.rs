//! Every loop against a naive one, over random layouts and at each vector level. In unit tests
//! the thresholds are small, so that small tensors take every route, and every plan is checked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use crate::engine::Level;
use crate::{Element, F8E4M3Fn, Tensor, Widen, Zip};

/// A random layout inside a buffer whose other elements must stay as they are.
struct Sample {
    whole: Tensor,
    part: Tensor,
    /// Where each element of the part is in the whole, in row-major order.
    places: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Repeats {
    Allowed,
    Never,
}

impl Sample {
    /// Axes in a random order, some reversed or with gaps. Where allowed, some are missing, have
    /// length 1 or have stride 0.
    fn new<T: Element>(
        rng: &mut TestRng,
        shape: &[usize],
        repeats: Repeats,
        value: fn(u32) -> T,
    ) -> Self {
        let repeat = |rng: &mut TestRng| repeats == Repeats::Allowed && rng.random_ratio(1, 9);
        let dropped = if repeat(rng) { rng.random_range(0..=shape.len()) } else { 0 };
        let own: Vec<_> =
            shape[dropped..].iter().map(|&n| if repeat(rng) { 1 } else { n }).collect();
        let mut order: Vec<usize> = (0..own.len()).rev().collect();
        if rng.random() {
            order.sort_by_cached_key(|_| rng.next_u32());
        }
        let mut strides = vec![0; own.len()];
        let mut first = 0;
        let mut span = 1;
        for axis in order {
            if repeat(rng) {
                continue;
            }
            let stride = match rng.random_range(0..14) {
                0 => span * rng.random_range(2..4),
                1 => span + rng.random_range(1..4),
                _ => span,
            };
            let reach = stride * own[axis].saturating_sub(1);
            let reversed = rng.random_ratio(1, 8);
            strides[axis] = if reversed { -(stride as isize) } else { stride as isize };
            first += if reversed { reach } else { 0 };
            span += reach;
        }
        let whole = Tensor::from_fn([span], |_| value(rng.next_u32())).unwrap();
        let part = whole.as_strided(&own, strides, first).unwrap();
        let broadcast = part.broadcast(shape).unwrap();
        let mut places = vec![first];
        for (&len, &stride) in shape.iter().zip(broadcast.strides()) {
            let row = |&start: &usize| {
                (0..len as isize).map(move |index| start.wrapping_add_signed(index * stride))
            };
            places = places.iter().flat_map(row).collect();
        }
        Self { whole, part, places }
    }

    fn memory<T: Element>(&self) -> Vec<T> {
        self.whole.to_vec().unwrap()
    }

    /// The elements in row-major order, broadcast to the whole shape.
    fn values<T: Element>(&self) -> Vec<T> {
        let memory = self.memory();
        self.places.iter().map(|&place| memory[place]).collect()
    }

    /// What the memory would hold after `update` of each element, given its row-major number.
    fn updated<T: Element>(&self, mut update: impl FnMut(&mut T, usize)) -> Vec<T> {
        let mut memory = self.memory();
        self.places.iter().enumerate().for_each(|(index, &at)| update(&mut memory[at], index));
        memory
    }
}

fn random_shape(rng: &mut TestRng) -> Vec<usize> {
    let mut left = rng.random_range(1..6000_usize);
    let mut shape = Vec::new();
    for _ in 0..rng.random_range(0..=5) {
        let most = [2, 4, 20, 130, left][rng.random_range(0..5)].min(left);
        let len = if rng.random() { most } else { rng.random_range(1..=most) };
        shape.push(if rng.random_ratio(1, 60) { 0 } else { len });
        left /= len;
    }
    shape.sort_by_cached_key(|_| rng.next_u32());
    shape
}

/// Read one index at a time, so that no loop is compared with itself.
fn row_major<T: Element>(tensor: &Tensor) -> Vec<T> {
    tensor.read::<T>().unwrap().iter().copied().collect()
}

fn small_float(random: u32) -> F8E4M3Fn {
    F8E4M3Fn::from_f32((random % 200) as f32 / 16.0 - 6.0)
}

fn mix(a: u8, b: u32, c: [u8; 3], d: u64) -> u64 {
    let low = u64::from(b) * 257 + u64::from(a) + 3 * u64::from(c[0]) + 5 * u64::from(c[2]);
    low.wrapping_add(d.wrapping_mul(11))
}

/// Runs a check on one shape, at each level, with and without threads.
fn each_way(seed: [u8; 32], check: impl Fn(&mut TestRng, &[usize], Level, bool)) {
    let rng = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    let shape = random_shape(rng);
    for level in Level::available() {
        let threads = rng.random();
        check(rng, &shape, level, threads);
    }
}

/// Calls one of the methods that both kinds of loop have.
macro_rules! run {
    ($zip:expr, $level:expr, $threads:expr, $($call:tt)+) => {{
        let zip = $zip.unwrap().at_level($level);
        if $threads { zip.parallel().$($call)+ } else { zip.$($call)+ }
    }};
}

fn config() -> ProptestConfig {
    let default = ProptestConfig::default();
    ProptestConfig {
        cases: if cfg!(miri) { 2 } else { default.cases },
        failure_persistence: None,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(13),
        ..default
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn map_of_four(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let a = Sample::new(rng, shape, Repeats::Allowed, |n| n as u8);
            let b = Sample::new(rng, shape, Repeats::Never, |n| n);
            let c = Sample::new(rng, shape, Repeats::Allowed, |n| [n as u8, 0, (n >> 8) as u8]);
            let d = Sample::new(rng, shape, Repeats::Allowed, u64::from);
            let ra = a.part.read().unwrap();
            let rb = b.part.read().unwrap();
            let rc = c.part.read().unwrap();
            let rd = d.part.read().unwrap();
            let got = run!(Zip::new((&ra, &rb, &rc, &rd)), level, threads, map(mix)).unwrap();
            let a = a.values();
            let b = b.values();
            let c = c.values();
            let d = d.values();
            let wanted: Vec<_> = (0..a.len()).map(|i| mix(a[i], b[i], c[i], d[i])).collect();
            assert_eq!((got.shape(), row_major(&got)), (shape, wanted));
        });
    }

    #[test]
    fn a_result_has_its_inputs_order_of_axes(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let x = Sample::new(rng, shape, Repeats::Never, |n| n);
            let view = x.part.read::<u32>().unwrap();
            let got = run!(Zip::new(&view), level, threads, map(|x| x ^ 1)).unwrap();
            assert!(row_major::<u32>(&got).iter().map(|x| x ^ 1).eq(x.values::<u32>()));
            assert_eq!(got.strides(), view.zeros_like::<u8>().unwrap().strides());
            let mut order: Vec<usize> = (0..shape.len()).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(x.part.strides()[axis].abs()));
            assert!(got.permute(order).unwrap().is_contiguous());
            let flat = run!(Zip::new(&view), level, threads, row_major_result().map(|x| x)).unwrap();
            assert_eq!(flat.read().unwrap().as_slice(), Some(&x.values::<u32>()[..]));
            assert_eq!(got.is_contiguous(), got.read::<u32>().unwrap().is_contiguous());
        });
    }

    #[test]
    fn for_each_with_two_destinations(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let x = Sample::new(rng, shape, Repeats::Allowed, |n| n);
            let y = Sample::new(rng, shape, Repeats::Never, |n| n);
            let z = Sample::new(rng, shape, Repeats::Never, |n| n as u16);
            let xs = x.values::<u32>();
            let ys = y.values::<u32>();
            let wanted_y = y.updated(|y: &mut u32, i| *y = y.wrapping_add(xs[i]));
            let wanted_z = z.updated(|z: &mut u16, i| *z ^= ys[i] as u16);
            let step = |x: u32, y: &mut u32, z: &mut u16| {
                *z ^= *y as u16;
                *y = y.wrapping_add(x);
            };
            {
                let mut y = y.part.write().unwrap();
                let mut z = z.part.write().unwrap();
                let x = x.part.read().unwrap();
                run!(Zip::new((&x, &mut y, &mut z)), level, threads, for_each(step));
            }
            assert_eq!((y.memory(), z.memory()), (wanted_y, wanted_z));
        });
    }

    #[test]
    fn reduce_of_two(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let x = Sample::new(rng, shape, Repeats::Allowed, |n| n);
            let y = Sample::new(rng, shape, Repeats::Allowed, |n| n as u8);
            let term = |x: u32, y: u8| (u64::from(x) * u64::from(y), 1_usize);
            let add = |a: (u64, usize), b: (u64, usize)| (a.0 + b.0, a.1 + b.1);
            let terms = x.values().into_iter().zip(y.values()).map(|(x, y)| term(x, y));
            let x = x.part.broadcast(shape).unwrap().read().unwrap();
            let y = y.part.read().unwrap();
            let got = run!(Zip::new((&x, &y)), level, threads, reduce((0, 0), term, add));
            assert_eq!(got, terms.fold((0, 0), add));
        });
    }

    #[test]
    fn widened_operands_and_results(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let y = Sample::new(rng, shape, Repeats::Never, small_float);
            let x = Sample::new(rng, shape, Repeats::Allowed, small_float);
            let k = Sample::new(rng, shape, Repeats::Allowed, |n| (n % 8) as f32 / 4.0);
            let xs = x.values::<F8E4M3Fn>();
            let ks = k.values::<f32>();
            let step = |y: &mut f32, x: f32, k: f32| {
                *y += k * x;
                *y * 0.3
            };
            let mut wanted = Vec::new();
            let wanted_y = y.updated(|y: &mut F8E4M3Fn, i| {
                let mut wide = y.widen();
                wanted.push(F8E4M3Fn::narrow(step(&mut wide, xs[i].widen(), ks[i])));
                *y = F8E4M3Fn::narrow(wide);
            });
            let got = {
                let mut y = y.part.write::<F8E4M3Fn>().unwrap();
                let x = x.part.read::<F8E4M3Fn>().unwrap();
                let k = k.part.read::<f32>().unwrap();
                let zip = Zip::new((&mut y, &x, &k));
                run!(zip, level, threads, widened().map_narrowed::<F8E4M3Fn>(step)).unwrap()
            };
            assert_eq!((row_major(&got), y.memory()), (wanted, wanted_y));
        });
    }

    #[test]
    fn a_panic_leaves_each_element_old_or_new(seed: [u8; 32]) {
        each_way(seed, |rng, shape, level, threads| {
            let y = Sample::new(rng, shape, Repeats::Never, |n| n & !1);
            let z = Sample::new(rng, shape, Repeats::Never, |n| n & !1);
            let before = [y.memory::<u32>(), z.memory()];
            let count = y.places.len();
            let calls = AtomicUsize::new(0);
            let fatal = rng.random_range(0..=count);
            let step = |y: &mut u32, z: &mut u32| {
                if calls.fetch_add(1, Ordering::Relaxed) == fatal {
                    std::panic::resume_unwind(Box::new(fatal));
                }
                (*y, *z) = (*y | 1, *z | 1);
                0_u8
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let mut y = y.part.write().unwrap();
                let mut z = z.part.write().unwrap();
                run!(Zip::new((&mut y, &mut z)), level, threads, map(step)).unwrap();
            }));
            let payload = outcome.err().map(|payload| *payload.downcast::<usize>().unwrap());
            assert_eq!(payload, (fatal < count).then_some(fatal));
            let finished = calls.into_inner() - usize::from(fatal < count);
            for (after, before) in [y.memory::<u32>(), z.memory()].into_iter().zip(before) {
                assert!(after.iter().map(|value| value & !1).eq(before));
                assert_eq!(after.iter().filter(|&value| value & 1 == 1).count(), finished);
            }
        });
    }

    /// These take the level from `DLFERRY_SIMD`.
    #[test]
    fn the_methods_of_views_keep_row_major_order(seed: [u8; 32]) {
        let rng = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let shape = random_shape(rng);
        let x = Sample::new(rng, &shape, Repeats::Allowed, |n| n);
        let y = Sample::new(rng, &shape, Repeats::Never, |n| n as u16);
        let xs = x.values::<u32>();
        let ys = y.values::<u16>();
        let x = x.part.broadcast(&shape).unwrap().read::<u32>().unwrap();
        assert_eq!(x.to_vec().unwrap(), xs);

        let mut seen = Vec::new();
        let got = x.map(|x| { seen.push(x); x }).unwrap();
        assert!(got.is_contiguous() && seen == xs && row_major::<u32>(&got) == xs);

        let mut seen = Vec::new();
        let got = x.zip_map(&y.part.read::<u16>().unwrap(), |x, y| { seen.push(x); y }).unwrap();
        assert!(got.is_contiguous() && seen == xs && row_major::<u16>(&got) == ys);

        let wanted = y.updated(|y: &mut u16, i| *y ^= (xs[i] as u16).wrapping_add(i as u16));
        let mut calls = 0..;
        let step = |y: &mut u16, x| *y ^= (x as u16).wrapping_add(calls.next().unwrap());
        y.part.write().unwrap().zip_mut_with(&x, step).unwrap();
        assert_eq!(y.memory::<u16>(), wanted);

        // What was written before a panic stays written.
        let fatal = rng.random_range(0..=2 * ys.len());
        let wanted = y.updated(|y: &mut u16, i| *y = if i < fatal { i as u16 } else { *y });
        let mut calls = 0..fatal;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let stop = || std::panic::resume_unwind(Box::new(()));
            let step = |y: &mut u16| *y = calls.next().unwrap_or_else(stop) as u16;
            y.part.write().unwrap().for_each_mut(step);
        }));
        assert_eq!((outcome.is_err(), y.memory()), (fatal < ys.len(), wanted));

        let wanted = y.updated(|y: &mut u16, _| *y = 7);
        y.part.write().unwrap().fill(7_u16);
        assert_eq!(y.memory::<u16>(), wanted);
    }

    #[test]
    fn rows_and_slices_in_memory_order(seed: [u8; 32]) {
        let rng = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let shape = random_shape(rng);
        let x = Sample::new(rng, &shape, Repeats::Allowed, |n| n);
        let view = x.part.broadcast(&shape).unwrap().read::<u32>().unwrap();
        assert_eq!(view.rows().len(), shape.iter().rev().skip(1).product::<usize>());
        assert!(view.rows().flatten().eq(&x.values::<u32>()));
        let backwards = view.rows().rev().flat_map(|row| row.iter().rev());
        assert!(backwards.eq(x.values::<u32>().iter().rev()));

        let mut places = x.places.clone();
        places.sort_unstable();
        let memory = x.memory::<u32>();
        let dense = places.is_sorted_by(|a, b| a + 1 == *b);
        let wanted = dense.then(|| places.iter().map(|&place| memory[place]).collect::<Vec<_>>());
        assert_eq!(view.as_slice_memory_order(), wanted.as_deref());
    }
}
