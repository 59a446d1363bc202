//! Plain loops that move items of any size along one axis.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::axes::{Axis, Offset, split_inner, split_run, walk};
use super::bounds::Ends;

/// Copies the items, of a given size, along an axis.
///
/// # Safety
/// Both sides must hold them and be disjoint, and the loop must be [`item_loop`]'s for that size.
pub(super) type ItemLoop = unsafe fn(Ends, Axis, usize);

/// The best loop for items of `size` bytes.
#[inline]
pub(super) fn item_loop(size: usize) -> ItemLoop {
    match size {
        1 => exact::<1>,
        2 => exact::<2>,
        3 => in_two_moves::<2>,
        4 => exact::<4>,
        5..8 => in_two_moves::<4>,
        8 => exact::<8>,
        9..16 => in_two_moves::<8>,
        16 => exact::<16>,
        17..=32 => in_two_moves::<16>,
        33..=64 => in_two_moves::<32>,
        _ => by_memcpy,
    }
}

/// Copies items of `size` bytes in the destination's order, with no planning.
///
/// # Safety
/// Both sides must hold every item, and be disjoint.
#[inline]
pub(super) unsafe fn copy(axes: &[Axis], ends: Ends, size: usize) {
    let (run, axes) = split_run(axes, size, size);
    let (inner, outer) = split_inner(axes);
    let copy_row = item_loop(run * size);
    // SAFETY: each row is part of what the caller vouches for.
    walk(outer, Offset::default(), &mut |row| unsafe { copy_row(ends.at(row), inner, run * size) });
}

/// # Safety
/// Both sides must hold `skip + N` bytes, and be disjoint.
#[inline(always)]
unsafe fn move_bytes<const N: usize>(ends: Ends, skip: usize) {
    // SAFETY: the caller's promise.
    unsafe { ends.src.address().add(skip).copy_to_nonoverlapping(ends.dst.address().add(skip), N) }
}

/// # Safety
/// As for an [`ItemLoop`].
unsafe fn exact<const N: usize>(ends: Ends, axis: Axis, _: usize) {
    ends.check_row(axis, N);
    // SAFETY: every step lands on an item of `N` bytes.
    unsafe {
        if axis.src == 0 && axis.dst == N as isize {
            let value = ends.src.address().cast::<MaybeUninit<[u8; N]>>().read();
            std::slice::from_raw_parts_mut(ends.dst.address().cast(), axis.len).fill(value);
        } else {
            (0..axis.len).for_each(|step| move_bytes::<N>(ends.at(axis.offset(step)), 0));
        }
    }
}

/// For sizes from `N` to twice that: the two moves overlap.
///
/// # Safety
/// As for an [`ItemLoop`].
unsafe fn in_two_moves<const N: usize>(ends: Ends, axis: Axis, size: usize) {
    debug_assert!((N..=2 * N).contains(&size));
    ends.check_row(axis, size);
    for step in 0..axis.len {
        let item = ends.at(axis.offset(step));
        // SAFETY: these are the first and the last `N` bytes of an item.
        unsafe {
            move_bytes::<N>(item, 0);
            move_bytes::<N>(item, size - N);
        }
    }
}

/// `memcpy`, but around its worst case. For middling sizes, glibc 2.36 uses
/// `rep movsb`, which on Zen 3 is 15 times slower if the destination's offset in its page is just
/// above the source's, as it often is: <https://sourceware.org/bugzilla/show_bug.cgi?id=30994>.
///
/// # Safety
/// Both sides must hold `len` bytes, and be disjoint.
#[inline]
pub(super) unsafe fn copy_run(ends: Ends, len: usize) {
    const SHORT: usize = 2048;
    let src = ends.src.span(len);
    let dst = ends.dst.span(len);
    let trails = (1..32).contains(&(dst.addr().wrapping_sub(src.addr()) % 4096));
    // SAFETY: the pieces make up the caller's run.
    unsafe {
        if cfg!(target_arch = "x86_64") && trails && (SHORT..1 << 20).contains(&len) {
            for done in (0..len).step_by(SHORT) {
                src.add(done).copy_to_nonoverlapping(dst.add(done), SHORT.min(len - done));
            }
        } else {
            src.copy_to_nonoverlapping(dst, len);
        }
    }
}

/// # Safety
/// As for an [`ItemLoop`].
unsafe fn by_memcpy(ends: Ends, axis: Axis, size: usize) {
    for step in 0..axis.len {
        let item = ends.at(axis.offset(step));
        // SAFETY: every step lands on an item of `size` bytes.
        unsafe { copy_run(item, size) };
    }
}
