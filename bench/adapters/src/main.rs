//! What the ndarray and image conversions cost beside dlpark's, for a tiny and a large tensor.
//!
//! Both libraries start and end at the same types. Making the inputs and freeing their elements is
//! not timed. Every round times each case, and the fastest batch counts.

use std::hint::black_box;
use std::time::Instant;

use dlferry::{Fixed, ManagedTensor, ReadGuard, SharedPixels, Tensor};
use dlpark::TryFromDlpack;
use dlpark::allocation::{dynamic, fixed};
use dlpark::interop::image::DlpackContainer;
use dlpark::versioned::Dlpack;
use image::{ImageBuffer, Rgb, RgbImage};
use ndarray::{Array3, ArrayView3, ArrayViewD};

const ROUNDS: usize = 500;
const BATCH: usize = 64;

/// Images of 48 bytes and of 48 MiB. The large ones are never touched, so they take no memory.
const SIDES: [usize; 2] = [4, 4096];

/// Nanoseconds for each conversion of one batch of images with this side.
type Case = fn(usize) -> f64;

fn time<I, O>(make: impl Fn() -> I, convert: impl Fn(I) -> O) -> f64 {
    let mut inputs: Vec<_> = (0..BATCH).map(|_| make()).collect();
    let mut outputs = Vec::with_capacity(BATCH);
    let start = Instant::now();
    outputs.extend(inputs.drain(..).map(|input| convert(black_box(input))));
    black_box(&outputs);
    start.elapsed().as_nanos() as f64 / BATCH as f64
}

fn array(side: usize) -> Array3<u8> {
    Array3::zeros((side, side, 3))
}

fn image(side: usize) -> RgbImage {
    RgbImage::new(side as u32, side as u32)
}

/// An import from start to end: the result is dropped too, and so the deleter called.
fn time_import<O>(side: usize, convert: impl Fn(ManagedTensor) -> O) -> f64 {
    let source = Tensor::try_from(array(side)).unwrap();
    time(|| source.clone().into_dlpack(), |managed| _ = black_box(&convert(managed)))
}

fn dlpark_import(managed: ManagedTensor) -> Dlpack {
    let raw = managed.into_raw();
    // SAFETY: a live managed tensor, whose ownership passes on.
    unsafe { Dlpack::from_raw(raw.as_ptr().cast()) }.unwrap()
}

/// Each conversion, by dlferry and by dlpark.
//
// SAFETY: dlpark is given only tensors that are valid, and that nothing else reaches.
const CASES: &[(&str, [Case; 2])] = &[
    (
        "Array3 to DLPack",
        [
            |side| time(|| array(side), |array| Tensor::try_from(array).unwrap().into_dlpack()),
            |side| {
                let export = |array| -> Dlpack {
                    unsafe { dynamic::Initialized::try_from(Box::new(array)).unwrap().finish() }
                };
                time(|| array(side), export)
            },
        ],
    ),
    (
        "RgbImage to DLPack",
        [
            |side| time(|| image(side), |image| Tensor::try_from(image).unwrap().into_dlpack()),
            |side| {
                let export = |image| -> Dlpack {
                    unsafe { fixed::Initialized::try_from(Box::new(image)).unwrap().finish() }
                };
                time(|| image(side), export)
            },
        ],
    ),
    (
        "DLPack to ArrayViewD",
        [
            |side| {
                let view = |managed| {
                    let tensor = Tensor::from_dlpack(managed).unwrap();
                    let guard = ReadGuard::<u8>::try_from(tensor).unwrap();
                    black_box(&ArrayViewD::from(guard.view()));
                };
                time_import(side, view)
            },
            |side| {
                let view = |managed| {
                    let tensor = dlpark_import(managed);
                    black_box(&unsafe { ArrayViewD::<u8>::try_from_dlpack(&tensor, ()) }.unwrap());
                };
                time_import(side, view)
            },
        ],
    ),
    (
        "DLPack to ArrayView3",
        [
            |side| {
                time_import(side, |managed| {
                    let tensor = Tensor::from_dlpack(managed).unwrap();
                    let guard = ReadGuard::<u8, Fixed<3>>::try_from(tensor).unwrap();
                    black_box(&ArrayView3::from(guard.view()));
                })
            },
            |side| {
                time_import(side, |managed| {
                    let tensor = dlpark_import(managed);
                    let view = unsafe { ArrayViewD::<u8>::try_from_dlpack(&tensor, ()) }.unwrap();
                    black_box::<&ArrayView3<u8>>(&view.into_dimensionality().unwrap());
                })
            },
        ],
    ),
    (
        "DLPack to ImageBuffer",
        [
            |side| {
                let own = |managed| -> ImageBuffer<Rgb<u8>, SharedPixels<u8>> {
                    Tensor::from_dlpack(managed).unwrap().try_into().unwrap()
                };
                time_import(side, own)
            },
            |side| {
                let own = |managed| -> ImageBuffer<Rgb<u8>, DlpackContainer<_, u8>> {
                    unsafe { ImageBuffer::try_from_dlpack(dlpark_import(managed), ()) }.unwrap()
                };
                time_import(side, own)
            },
        ],
    ),
];

fn main() {
    let mut best = [[[f64::INFINITY; 2]; SIDES.len()]; CASES.len()];
    for _ in 0..ROUNDS {
        for ((_, libraries), best) in CASES.iter().zip(&mut best) {
            for (side, best) in SIDES.into_iter().zip(best) {
                for (case, best) in libraries.iter().zip(best) {
                    // Twice, since the first batch finds the code and the allocator cold.
                    *best = best.min(case(side)).min(case(side));
                }
            }
        }
    }
    println!("{:22} {:>9} {:>12} {:>11} {:>6}", "", "bytes", "dlferry, ns", "dlpark, ns", "ratio");
    for ((name, _), best) in CASES.iter().zip(best) {
        for (side, [ours, theirs]) in SIDES.into_iter().zip(best) {
            let bytes = side * side * 3;
            let ratio = ours / theirs;
            let result = if ratio <= 1.0 { "met" } else { "MISSED" };
            println!("{name:22} {bytes:9} {ours:12.1} {theirs:11.1} {ratio:6.2}  {result}");
        }
    }
}
