//! Plain loops that move items of any size along one axis, with no plan.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use crate::engine::axes::{Axis, Offset, for_each_offset, pieces, split_inner, split_run};
use crate::engine::bounds::{Cursor, Ends};
use crate::engine::cast::Cast;

/// The best loop that copies items of `size` bytes along an axis.
///
/// To call the loop, both sides must hold the items and be disjoint, and its last argument must be
/// `size`.
#[inline]
pub fn item_loop(size: usize) -> unsafe fn(Ends, Axis, usize) {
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

/// Copies or casts the items along `axes`, in that order.
///
/// # Safety
/// Both sides must hold every item, and be disjoint.
#[inline]
pub unsafe fn copy(axes: &[Axis], ends: Ends, cast: &Cast) {
    if cast.is_identity() {
        // A run that both sides hold back to back moves as one item.
        let (run, axes) = split_run(axes, cast.src_size, cast.src_size);
        let (row, outer) = split_inner(axes);
        let size = run * cast.src_size;
        let copy_items = item_loop(size);
        // SAFETY: each row is part of the items that the caller vouches for.
        for_each_offset(outer, Offset::ZERO, &mut |at| unsafe {
            copy_items(ends.at(at), row, size)
        });
    } else {
        let (row, outer) = split_inner(axes);
        let sizes = [cast.src_size, cast.dst_size];
        // SAFETY: each row is part of the items that the caller vouches for, and the cast is given
        // only runs of that row or of a buffer.
        for_each_offset(outer, Offset::ZERO, &mut |at| unsafe {
            cast_row(ends.at(at), row, sizes, &|ends, len| cast.run(ends, len));
        });
    }
}

/// Converts the items of a row, of these sizes, with a function that takes only runs.
///
/// # Safety
/// Both sides must hold every item, and be disjoint. `cast` must set each item of its destination.
#[inline(always)]
pub unsafe fn cast_row(ends: Ends, row: Axis, sizes: [usize; 2], cast: &impl Fn(Ends, usize)) {
    if row == Axis::run(row.len, sizes[0], sizes[1]) {
        cast(ends, row.len);
    } else {
        // SAFETY: the caller vouches for the row and for `cast`.
        unsafe { cast_with_gaps(ends, row, sizes, cast) }
    }
}

/// Collects part of a row, casts it and spreads it out again.
///
/// # Safety
/// The conditions of [`cast_row`] must hold.
#[inline(never)]
unsafe fn cast_with_gaps(
    ends: Ends,
    row: Axis,
    [src_size, dst_size]: [usize; 2],
    cast: &dyn Fn(Ends, usize),
) {
    const BYTES: usize = 4096;
    let mut buffers = [MaybeUninit::<[u8; BYTES]>::uninit(); 2];
    let [before, after] = buffers.each_mut().map(|it| Cursor::of_buffer(it.as_mut_ptr(), 1));
    for (done, len) in pieces(row.len, BYTES / src_size.max(dst_size)) {
        let Ends { mut src, dst } = ends.at(row.offset(done));
        // SAFETY: the piece is inside the row, and fits either buffer.
        unsafe {
            if row.src() != src_size as isize {
                let inward = Axis::new(len, row.src(), src_size as isize);
                item_loop(src_size)(Ends { src, dst: before }, inward, src_size);
                src = before;
            }
            if row.dst() == dst_size as isize {
                cast(Ends { src, dst }, len);
            } else {
                cast(Ends { src, dst: after }, len);
                let outward = Axis::new(len, dst_size as isize, row.dst());
                item_loop(dst_size)(Ends { src: after, dst }, outward, dst_size);
            }
        }
    }
}

/// # Safety
/// Both sides must hold `skip + N` bytes, and be disjoint.
#[inline(always)]
unsafe fn move_bytes<const N: usize>(ends: Ends, skip: usize) {
    // SAFETY: the `N` bytes after `skip` are inside both sides, which are disjoint.
    unsafe { ends.src.address().add(skip).copy_to_nonoverlapping(ends.dst.address().add(skip), N) }
}

/// # Safety
/// The arguments must be as [`item_loop`] requires.
unsafe fn exact<const N: usize>(ends: Ends, axis: Axis, _: usize) {
    ends.check_row(axis, N);
    // SAFETY: every step lands on an item of `N` bytes.
    unsafe {
        if axis.src() == 0 && axis.dst() == N as isize {
            let value = ends.src.address().cast::<MaybeUninit<[u8; N]>>().read();
            std::slice::from_raw_parts_mut(ends.dst.address().cast(), axis.len).fill(value);
        } else {
            (0..axis.len).for_each(|step| move_bytes::<N>(ends.at(axis.offset(step)), 0));
        }
    }
}

/// The loop for sizes from `N` to twice that. Its two moves overlap.
///
/// # Safety
/// The arguments must be as [`item_loop`] requires.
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
pub unsafe fn copy_run(ends: Ends, len: usize) {
    const SHORT: usize = 2048;
    let src = ends.src.span(len);
    let dst = ends.dst.span(len);
    let trails = (1..32).contains(&(dst.addr().wrapping_sub(src.addr()) % 4096));
    // SAFETY: the pieces make up the caller's run.
    unsafe {
        if cfg!(target_arch = "x86_64") && trails && (SHORT..1 << 20).contains(&len) {
            for (done, len) in pieces(len, SHORT) {
                src.add(done).copy_to_nonoverlapping(dst.add(done), len);
            }
        } else {
            src.copy_to_nonoverlapping(dst, len);
        }
    }
}

/// # Safety
/// The arguments must be as [`item_loop`] requires.
unsafe fn by_memcpy(ends: Ends, axis: Axis, size: usize) {
    for step in 0..axis.len {
        let item = ends.at(axis.offset(step));
        // SAFETY: every step lands on an item of `size` bytes.
        unsafe { copy_run(item, size) };
    }
}
