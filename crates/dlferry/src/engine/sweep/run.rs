//! Carries out a sweep.

#![allow(unsafe_code)]

use std::array::from_fn;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::block::{Block, Kernel, Position};
use super::joint::{JointAxis, MAX_TRACKS, Offsets, split_inner};
use super::route::{Route, Stage, Staged, TilePlan, Tiles};
use super::{Role, Share, Sweep, Track};
use crate::engine::axes::{Axes, Axis, Stepping, walk};
use crate::engine::bounds::{CHECKED, Cursor, Ends};
use crate::engine::items::item_loop;
use crate::engine::{Level, MINIATURE};

/// The bytes of each operand's buffer for part of a row. Several fit in L1.
const ROW_BUFFER: usize = if MINIATURE { 192 } else { 4096 };

type Cursors = [Cursor; MAX_TRACKS];

// SAFETY: the pointers are only used by `run`, whose callers give each thread its own share.
unsafe impl Sync for Sweep<'_> {}

impl Sweep<'_> {
    /// Visits each position of a share, in a loop that is compiled for the sweep's level.
    ///
    /// # Safety
    /// As for [`Sweep::run`].
    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a call through a reference may not be inlined")]
    pub unsafe fn for_each(&self, share: Share, mut visit: impl FnMut(Position<'_>)) {
        let kernel = &mut |block: &Block| {
            let visit = &mut visit;
            self.level.call(
                #[inline(always)]
                move || {
                    block.for_each(
                        #[inline(always)]
                        |at| visit(at),
                    );
                },
            );
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.run(share, kernel) }
    }

    /// [`Sweep::for_each`] with a closure that threads share. Behind a second reference, what it
    /// captures would seem to alias the elements, and the loop would not use vectors.
    ///
    /// # Safety
    /// As for [`Sweep::run`].
    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a call through a reference may not be inlined")]
    pub unsafe fn for_each_shared(&self, share: Share, visit: &impl Fn(Position<'_>)) {
        let kernel = &mut |block: &Block| {
            self.level.call(
                #[inline(always)]
                move || {
                    block.for_each(
                        #[inline(always)]
                        |at| visit(at),
                    );
                },
            );
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.run(share, kernel) }
    }

    /// Gives `kernel` every index of a share, once.
    ///
    /// If the kernel panics, staged elements that it has updated in row-major order are still
    /// written back.
    ///
    /// # Safety
    /// Each operand must be aligned and lie in one allocation, and be initialised unless its role
    /// is `Create`. One that is written must be writable, and share no byte with itself or with
    /// another. The kernel must keep to the roles, and meanwhile other threads may only run the
    /// other shares of the same count.
    #[inline(always)]
    pub unsafe fn run(&self, share: Share, kernel: Kernel<'_>) {
        if share.count == 1
            && let Some(len) = self.flat_len()
        {
            let mut starts = [null_mut(); MAX_TRACKS];
            let mut row = JointAxis::UNIT.with_len(len);
            for (at, Track { side, .. }) in self.tracks.iter().enumerate() {
                (starts[at], row.strides[at]) = (side.data, side.dtype.itemsize() as isize);
            }
            kernel(&Block { starts, row, rows: JointAxis::UNIT, dense: true });
        } else {
            // SAFETY: the caller's promise is the same.
            unsafe { self.plan_and_run(share, kernel) }
        }
    }

    /// # Safety
    /// As for [`Sweep::run`].
    #[inline(never)]
    unsafe fn plan_and_run(&self, share: Share, kernel: Kernel<'_>) {
        let mut axes = Axes::new();
        let Some(start) = self.list_axes(share, &mut axes) else { return };
        let starts = from_fn(|at| match self.tracks.get(at) {
            Some(track) => Cursor::new(track.side.data, || track.side.reach()).offset(start.0[at]),
            None => Cursor::of_buffer(null_mut::<u8>(), 0),
        });
        // SAFETY: the axes lead from the starts to the caller's elements.
        unsafe {
            match self.route(&axes) {
                Route::Direct => self.run_in_place(&axes, &starts, kernel),
                Route::Rows(staged) => self.run_by_rows(&axes, &starts, staged, kernel),
                Route::Tiles(staged, lens) => {
                    self.run_by_tiles(&axes, &starts, staged, &lens, kernel);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Sweep::run`], for elements of the seen dtypes along `axes` from `starts`.
    #[inline(always)]
    unsafe fn run_in_place(&self, axes: &[JointAxis], starts: &Cursors, kernel: Kernel<'_>) {
        let (row, outer) = split_inner(axes);
        let (rows, outer) = split_inner(outer);
        let sizes = self.tracks.iter().map(|track| track.seen().itemsize());
        let dense = sizes.clone().zip(row.strides).all(|(size, stride)| stride == size as isize);
        let mut block = Block { starts: [null_mut(); MAX_TRACKS], row, rows, dense };
        walk(outer, Offsets::default(), &mut |first| {
            block.starts = from_fn(|at| starts[at].offset(first.0[at]).address());
            if CHECKED {
                let ends = [row, rows].map(|axis| axis.distance(axis.len - 1));
                for corner in [first, first + ends[0], first + ends[1], first + ends[0] + ends[1]] {
                    for (at, size) in sizes.clone().enumerate() {
                        starts[at].offset(corner.0[at]).span(size);
                    }
                }
            }
            kernel(&block);
        });
    }

    /// Allocates nothing, so that a loop over one short row is cheap.
    ///
    /// # Safety
    /// As for [`Sweep::run`], for the elements along `axes` from `starts`.
    #[inline(never)]
    unsafe fn run_by_rows(
        &self,
        axes: &[JointAxis],
        starts: &Cursors,
        staged: Staged,
        kernel: Kernel<'_>,
    ) {
        let mut buffers = [const { MaybeUninit::<RowBuffer>::uninit() }; MAX_TRACKS + 1];
        let [spare, buffers @ ..] = &mut buffers;
        let spare = Cursor::of_buffer(spare.as_mut_ptr(), 1);
        let (row, outer) = split_inner(axes);
        let mut seen_row = row;
        let mut seen = *starts;
        let mut most = row.len;
        let staged_tracks = || self.tracks.iter().enumerate().filter(|(at, _)| staged[*at]);
        for (at, track) in staged_tracks() {
            seen_row.strides[at] = track.seen().itemsize() as isize;
            seen[at] = Cursor::of_buffer(buffers[at].as_mut_ptr(), 1);
            most = most.min(ROW_BUFFER >> track.seen().itemsize().next_power_of_two().ilog2());
        }
        let mut piece = |first: Offsets, len: usize, is_first: bool| {
            let held = |at: usize| starts[at].offset(first.0[at]);
            let of = |at: usize, buffer| Piece {
                held: held(at),
                stride: row.strides[at],
                len,
                buffer,
                spare,
            };
            // SAFETY: the piece is inside the row, and fits each buffer. Each buffer is filled,
            // by a load or by the kernel, before it is read.
            unsafe {
                for (at, track) in self.tracks.iter().enumerate() {
                    // A value that repeats along the row is still there from the first piece.
                    let loaded = !is_first && row.strides[at] == 0;
                    if !staged[at] {
                        seen[at] = held(at);
                    } else if track.role != Role::Create && !loaded {
                        of(at, seen[at]).load(track, self.level);
                    }
                }
                self.run_in_place(&[seen_row.with_len(len)], &seen, kernel);
                for (at, track) in staged_tracks().filter(|(_, track)| track.role != Role::Read) {
                    of(at, seen[at]).store(track, self.level);
                }
            }
        };
        walk(outer, Offsets::default(), &mut |first| {
            for done in (0..row.len).step_by(most) {
                piece(first + row.distance(done), most.min(row.len - done), done == 0);
            }
        });
    }

    /// # Safety
    /// As for [`Sweep::run`], for the elements along `axes` from `starts`.
    #[inline(never)]
    unsafe fn run_by_tiles(
        &self,
        axes: &[JointAxis],
        starts: &Cursors,
        staged: Staged,
        lens: &[usize],
        kernel: Kernel<'_>,
    ) {
        let mut tiles = Tiles::new(axes, lens);
        let mut planned: Option<TilePlan> = None;
        let mut next = Some(Offsets::default());
        while let Some(first) = next {
            // The old buffers go before the new ones come.
            planned = planned.filter(|plan| plan.lens == tiles.lens);
            let plan =
                planned.get_or_insert_with(|| TilePlan::new(self, axes, staged, &tiles.lens));
            next = tiles.advance();
            let tile: Cursors = from_fn(|at| starts[at].offset(first.0[at]));
            let mut seen = tile;
            for Stage { track, buffer, load, holds, .. } in &mut plan.stages {
                let at = *track;
                seen[at] = buffer.start();
                // A broadcast operand's tile is often the same as the last.
                if let Some(load) = load.as_mut().filter(|_| *holds != Some(first.0[at])) {
                    let ahead = next.map(|next| starts[at].offset(next.0[at]));
                    // SAFETY: the tile is inside the operand, and the buffer is made for it.
                    unsafe { load.run(Ends { src: tile[at], dst: seen[at] }, ahead) };
                    *holds = Some(first.0[at]);
                }
            }
            let _write_back = OnDrop(|| {
                for Stage { track, store, .. } in &mut plan.stages {
                    if let Some(store) = store {
                        // SAFETY: as above. A buffer is never uninitialised, even after a panic.
                        unsafe { store.run(Ends { src: seen[*track], dst: tile[*track] }, None) };
                    }
                }
            });
            // SAFETY: the plan's axes lead through the buffers, and the other operands' tiles.
            unsafe { self.run_in_place(&plan.axes, &seen, kernel) };
        }
    }
}

#[repr(align(64))]
struct RowBuffer(#[expect(dead_code, reason = "reached through pointers")] [u8; ROW_BUFFER]);

/// Part of a row of one operand, and the buffer that the kernel sees it in.
struct Piece {
    held: Cursor,
    stride: isize,
    len: usize,
    buffer: Cursor,
    /// Holds the narrow values of a row with gaps, since casts take only runs.
    spare: Cursor,
}

impl Piece {
    /// # Safety
    /// The operand must have the piece, and both buffers must have room for it as it is seen.
    #[inline]
    unsafe fn load(&self, track: &Track<'_>, level: Level) {
        let size = track.side.dtype.itemsize();
        let len = self.len;
        let run = if track.is_cast() { self.run(size) } else { self.buffer };
        // SAFETY: the caller's promise.
        unsafe {
            if run.address() != self.held.address() {
                let axis = Axis { len, src: self.stride, dst: size as isize };
                item_loop(size)(Ends { src: self.held, dst: run }, axis, size);
            }
            if let Some(small) = track.widened {
                let src = run.span(len * size);
                let dst = self.buffer.span(len * 4);
                small.decoder(level)(&small.params, src, dst, len);
            }
        }
    }

    /// # Safety
    /// As for [`Piece::load`]. The buffer must be filled, and the operand writable.
    #[inline]
    unsafe fn store(&self, track: &Track<'_>, level: Level) {
        let size = track.side.dtype.itemsize();
        let len = self.len;
        let run = if track.is_cast() { self.run(size) } else { self.buffer };
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(small) = track.widened {
                let src = self.buffer.span(len * 4);
                let dst = run.span(len * size);
                small.encoder(level)(&small.params, src, dst, len);
            }
            if run.address() != self.held.address() {
                let axis = Axis { len, src: size as isize, dst: self.stride };
                item_loop(size)(Ends { src: run, dst: self.held }, axis, size);
            }
        }
    }

    /// Where the narrow values, of `size` bytes, lie without gaps.
    #[inline]
    fn run(&self, size: usize) -> Cursor {
        if self.stride == size as isize { self.held } else { self.spare }
    }
}

/// Calls a function at the end of a scope, even in a panic.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
