//! What a loop allocates, counted for each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use dlferry::prelude::*;
use dlferry::{Result, Zip};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(bytes: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + bytes, most.max(now + bytes)));
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller promises a layout whose size is not zero, which is all that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the block came from `alloc` above, and so from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that `work` leaves allocated, and the most that it held.
fn allocated_by(work: impl FnOnce()) -> (isize, isize) {
    HELD.set((0, 0));
    work();
    HELD.get()
}

fn transposed(dtype: DType) -> Result<Tensor> {
    Tensor::zeros([1024, 1100, 2], dtype)?.select(2, 0)?.permute([1, 0])
}

#[test]
fn staging_takes_under_2_mib() -> Result<()> {
    let mut rows = Tensor::zeros([1100, 1024], DType::FLOAT32)?.write::<f32>()?;
    let mut halves = transposed(DType::FLOAT16)?.write::<f16>()?;
    let mut columns = transposed(DType::FLOAT32)?.write::<f32>()?;
    let dense = || Tensor::zeros([2048, 1024], DType::FLOAT32)?.permute([1, 0]);
    let mut first = dense()?.write::<f32>()?;
    let second = dense()?.read::<f32>()?;
    let uses = [
        allocated_by(|| first.zip_mut_with(&second, |a, b| *a += b).unwrap()),
        allocated_by(|| {
            let zip = Zip::new((&mut rows, &mut halves, &columns)).unwrap();
            zip.widened().for_each(|a, b, c| *a += *b + c);
        }),
        allocated_by(|| columns.for_each_mut(|v| *v += 1.0)),
        allocated_by(|| columns.zip_mut_with(&halves, |v, half| *v += half.to_f32()).unwrap()),
    ];
    for (left, most) in uses {
        assert!(left == 0 && (1..2 << 20).contains(&most), "{left} left of {most}");
    }
    Ok(())
}

#[test]
fn a_loop_over_one_row_allocates_nothing() {
    let mut y = [f16::ONE; 3000];
    let x = [bf16::ONE; 3000];
    let mut add = || Zip::new((&mut y, &x)).unwrap().widened().for_each(|y, x| *y += x);
    // The first loop of a process reads the environment.
    add();
    assert_eq!(allocated_by(add), (0, 0));
    assert_eq!(y, [f16::from_f32(3.0); 3000]);
}

#[test]
fn a_panic_leaks_nothing() -> Result<()> {
    let rows = Tensor::zeros([1100, 1024], DType::FLOAT32)?.read::<f32>()?;
    let columns = transposed(DType::FLOAT32)?.read::<f32>()?;
    let (left, most) = allocated_by(|| {
        let mut calls = 0..50_000;
        let stop = || resume_unwind(Box::new(()));
        let zip = Zip::new((&rows, &columns)).unwrap();
        let work = || zip.map(|_, _| calls.next().unwrap_or_else(stop));
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
    });
    assert!(left == 0 && most > 1100 * 1024 * 4, "{left} left of {most}");
    Ok(())
}

/// Bytes that each lie in a cache line of their own make the longest tables.
#[test]
fn staging_sparse_bytes_takes_under_2_mib() -> Result<()> {
    let bytes = |shape: &[usize]| Tensor::zeros(shape, DType::UINT8);
    let sparse = bytes(&[2100, 2100, 70])?.select(2, 0)?.permute([1, 0])?.read::<u8>()?;
    let mut rows = bytes(&[2100, 2100])?.write::<u8>()?;
    let mut cube = bytes(&[170; 3])?.write::<u8>()?;
    let turned = |order: [usize; 3]| bytes(&[170; 3])?.permute(order)?.read::<u8>();
    let first = turned([0, 2, 1])?;
    let second = turned([2, 1, 0])?;
    let uses = [
        allocated_by(|| Zip::new((&mut rows, &sparse)).unwrap().for_each(|a, b| *a = b)),
        allocated_by(|| rows.zip_mut_with(&sparse, |a, b| *a = b).unwrap()),
        allocated_by(|| {
            Zip::new((&mut cube, &first, &second)).unwrap().for_each(|a, b, c| *a = b ^ c)
        }),
    ];
    assert!(uses.iter().all(|&(left, most)| left == 0 && most < 2 << 20), "{uses:?}");
    Ok(())
}
