//! Carries out a walk.

#![allow(unsafe_code)]

use std::iter::zip;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;

use super::block::{Block, Kernel, Position};
use super::tiles::{Stage, Tile, TilePlan, Tiles};
use super::{LOOP_OPERANDS, Operand, Role, SHARE_WORK, Share, Walk, sums};
use crate::element::Element;
use crate::engine::axes::{Axes, Axis, Offset, for_each_offset, pieces, split_inner};
use crate::engine::bounds::{Buffer, Cursor, Ends};
use crate::engine::copy::{cast_row, item_loop};
use crate::engine::simd::prefetch::LINE;
use crate::engine::threads::Threads;
use crate::engine::{DefaultFloatMode, MINIATURE};
use crate::error::{Result, error};

/// The bytes of each operand's buffer for part of a row. Several fit in L1.
const ROW_BUFFER: usize = if MINIATURE { 192 } else { 4096 };
/// More shares than threads even out threads that start late.
const SHARES_PER_THREAD: usize = 8;
/// So many tiles are enough for any number of threads, and so many calls hide the cost of a tile.
const MANY_TILES: usize = 256;
const LONG_TILE: usize = 4096;

// SAFETY: only this file uses an operand's pointer, and it gives each thread its own tiles.
unsafe impl Sync for Operand<'_> {}

impl Walk<'_> {
    /// Visits each position of a loop, in code that is compiled for the walk's vector level.
    ///
    /// # Safety
    /// The operands and `visit` must meet the conditions of [`Walk::run_loop`].
    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a call through a reference may not be inlined")]
    pub unsafe fn for_each(&self, mut visit: impl FnMut(Position<'_>)) {
        let kernel = |block: &Block| {
            let visit = &mut visit;
            block.for_each(
                self.level,
                #[inline(always)]
                move |at| visit(at),
            );
        };
        // SAFETY: the caller vouches for the operands, and the kernel only calls `visit`.
        unsafe { self.run_loop(Share::WHOLE, kernel) }
    }

    /// Gives `kernel` every index of one share of a loop, once. The operands have no cores.
    ///
    /// If the kernel panics, staged elements that it has updated in row-major order are still
    /// written back.
    ///
    /// # Safety
    /// Each operand must be aligned and lie in one allocation, and be initialised unless its role
    /// is `Write`. An operand that is written must be writable, and share no byte with itself or
    /// with another. The kernel must keep to the roles. Meanwhile, other threads may only run the
    /// other shares of the same count.
    #[inline(always)]
    pub unsafe fn run_loop(&self, share: Share, mut kernel: impl FnMut(&Block)) {
        let kernel: Kernel<'_> = &mut |block| {
            kernel(block);
            Ok(())
        };
        if share.count == 1
            && let Some(len) = self.flat_len()
        {
            let mut block = Block {
                starts: [null_mut(); _],
                row: Axis::UNIT.with_len(len),
                rows: Axis::UNIT,
                is_dense: true,
            };
            for (at, Operand { side, .. }) in self.operands.iter().enumerate() {
                block.starts[at] = side.data;
                block.row.strides[at] = side.dtype.itemsize() as isize;
            }
            _ = kernel(&block);
        } else if !self.shape.contains(&0) {
            // SAFETY: the caller vouches for the operands and the kernel, and the walk has indices.
            unsafe { self.plan_and_run(share, kernel) }.expect("there is memory for a tile");
        }
    }

    /// # Safety
    /// The conditions of [`Walk::run_loop`] must hold, and the walk must not be empty.
    #[inline(never)]
    unsafe fn plan_and_run(&self, share: Share, kernel: Kernel<'_>) -> Result<()> {
        let mut axes = Axes::new();
        let mut start = self.list_axes(&mut axes);
        if share.count > 1 {
            // The outermost of the axes that are long enough to cut evenly, or else the longest.
            let at = (0..axes.len()).max_by_key(|&at| axes[at].len.min(4 * share.count));
            let Some(part) = axes.cut(at.unwrap_or(0), share, 1) else { return Ok(()) };
            start = start + part;
        }
        let staged = self.staged_by_rows(split_inner(&axes).0);
        let stages_rows = staged.contains(&true);
        // SAFETY: the axes lead from the start to the elements that the caller vouches for.
        unsafe {
            if self.wants_tiles(&axes, stages_rows) {
                Worker::new(&Tiles::new(self, &axes, start, usize::MAX))?.run(Share::WHOLE, kernel)
            } else if stages_rows {
                self.run_by_rows(&axes, &self.cursors(&start), staged, kernel)
            } else {
                let (mut block, outer) = Block::new(self, &axes);
                self.run_blocks(&mut block, outer, &self.cursors(&start), kernel)
            }
        }
    }

    /// Gives `kernel` the cores at every index of an operator's call, on some of `threads`,
    /// and stops at the first error. The calls handle about `work` values in all.
    ///
    /// An operand that is written and broadcast gets the sum, and must hold floats. Where operands
    /// are summed over different axes, the kernel gets each index once for each set of axes. So it is
    /// also given the operands, with the roles that they have in the present pass.
    ///
    /// # Safety
    /// Each operand that is not discarded must lie in one allocation, and be initialised if it is
    /// read. An operand that is written must be writable, and share no byte with itself or another,
    /// except as `Overwrite` allows. The casts to and from the dtypes that the kernel sees must
    /// exist, and the kernel must keep to the roles.
    pub unsafe fn run_operator<const N: usize>(
        &self,
        work: usize,
        threads: Threads<'_>,
        kernel: &(dyn Fn(&Block<N>, &[Operand<'_>]) -> Result<()> + Sync),
    ) -> Result<()> {
        let written = self.operands.iter().filter(|operand| operand.is_written());
        let mut written = written.filter(|operand| !operand.side.shape.contains(&0)).peekable();
        if self.shape.contains(&0) || written.peek().is_none() {
            // If there are no calls, only a sum has elements, and they are zeros.
            return written.try_for_each(|sum| {
                let operands = &[Operand::new(sum.side, Role::Overwrite)];
                let walk = Walk { shape: sum.side.shape, operands, ..*self };
                // SAFETY: the sum is writable. Its role puts it in a buffer, which starts as zeros.
                unsafe { walk.run_operator::<N>(0, threads, &|_, _| Ok(())) }
            });
        }
        let threads = Threads { most: threads.most.min(work / SHARE_WORK).max(1), ..threads };
        // Slow calls on small cores must still make enough tiles for the threads.
        // But many calls on one large core may each touch little of it, and need long tiles.
        let calls = self.shape.iter().product::<usize>();
        let most = (SHARE_WORK / (work / calls).max(1)).max(LONG_TILE.min(calls / MANY_TILES));
        for operands in self.passes() {
            let walk = Walk { operands: &operands, ..*self };
            let mut axes = Axes::new();
            let start = walk.list_axes(&mut axes);
            let tiles = Tiles::new(&walk, &axes, start, most);

            let parts = tiles.group_parts(work);
            let is_split = parts > 1;
            let count = if is_split {
                tiles.groups * parts
            } else {
                tiles.groups.min(SHARES_PER_THREAD * threads.most)
            };
            let partial_totals =
                vec![OnceLock::<Vec<Vec<f64>>>::new(); if is_split { count } else { 0 }];
            let failure = OnceLock::new();
            let take_shares = |indices: &mut dyn Iterator<Item = usize>| -> Result<()> {
                let mut worker = Worker::new(&tiles)?;
                for index in indices.take_while(|_| failure.get().is_none()) {
                    // SAFETY: the caller vouches for the operands, and each share is taken once.
                    unsafe {
                        worker.run(Share { index, count }, &mut |block| kernel(block, &operands))
                    }?;
                    if is_split {
                        partial_totals[index]
                            .get_or_init(|| worker.totals.iter().map(|it| it.to_vec()).collect());
                        worker.totals.iter_mut().for_each(|totals| totals.fill(0.0));
                    }
                }
                Ok(())
            };
            threads.share(count, &|indices| {
                _ = take_shares(indices).map_err(|error| failure.set(error));
            });
            failure.into_inner().map_or(Ok(()), Err)?;

            for (group, parts) in partial_totals.chunks(parts).enumerate() {
                let _mode = DefaultFloatMode::enter();
                let mut worker = Worker::new(&tiles)?;
                for part in parts.iter().filter_map(OnceLock::get) {
                    let pairs = part.iter().zip(&mut worker.totals);
                    pairs.for_each(|(part, totals)| sums::add_each(part, totals));
                }
                // SAFETY: the caller vouches for the operands, and the other threads have finished.
                unsafe { worker.store_totals(group * tiles.group_len) };
            }
        }
        Ok(())
    }

    /// Where each operand is at `offset`.
    #[inline(always)]
    fn cursors<const N: usize>(&self, offset: &Offset<N>) -> [Cursor; N] {
        let mut cursors = [Cursor::of_buffer(null_mut::<u8>(), 0); N];
        for (at, operand) in self.operands.iter().enumerate() {
            cursors[at] = operand.side.cursor().offset(offset.0[at]);
        }
        cursors
    }

    /// Gives `kernel` the block at each position along `outer`, until it fails.
    ///
    /// # Safety
    /// The block and the axes must lead from `starts` to cores that are as the kernel expects.
    #[inline(always)]
    unsafe fn run_blocks<const N: usize>(
        &self,
        block: &mut Block<N>,
        outer: &[Axis<N>],
        starts: &[Cursor; N],
        kernel: Kernel<'_, N>,
    ) -> Result<()> {
        // Most tiles are one block, and then stepping the offsets of all `N` places would show.
        if outer.is_empty() {
            for (at, operand) in self.operands.iter().enumerate() {
                block.place(at, operand, starts[at]);
            }
            return kernel(block);
        }
        let mut outcome = Ok(());
        for_each_offset(outer, Offset::ZERO, &mut |first| {
            for (at, operand) in self.operands.iter().enumerate() {
                block.place(at, operand, starts[at].offset(first.0[at]));
            }
            if outcome.is_ok() {
                outcome = kernel(block);
            }
        });
        outcome
    }

    /// Stages part of a row at a time, on the stack, so that a loop over one short row is cheap.
    ///
    /// # Safety
    /// The conditions of [`Walk::run_loop`] must hold for the elements along `axes` from `starts`.
    #[inline(never)]
    unsafe fn run_by_rows(
        &self,
        axes: &[Axis<LOOP_OPERANDS>],
        starts: &[Cursor; LOOP_OPERANDS],
        staged: [bool; LOOP_OPERANDS],
        kernel: Kernel<'_>,
    ) -> Result<()> {
        #[repr(align(64))]
        struct RowBuffers([MaybeUninit<[u8; ROW_BUFFER]>; LOOP_OPERANDS]);
        let mut buffers = RowBuffers([MaybeUninit::uninit(); LOOP_OPERANDS]);
        let (row, outer) = split_inner(axes);
        let mut seen_row = row;
        let mut most = row.len;
        for at in self.places().filter(|&at| staged[at]) {
            let size = self.operands[at].seen.itemsize();
            seen_row.strides[at] = size as isize;
            most = most.min(ROW_BUFFER >> size.next_power_of_two().ilog2());
        }
        let buffers = buffers.0.each_mut().map(|buffer| Cursor::of_buffer(buffer.as_mut_ptr(), 1));
        let mut block = Block::new(self, &[seen_row]).0;
        for_each_offset(outer, Offset::ZERO, &mut |first| {
            for (done, len) in pieces(row.len, most) {
                let held =
                    |at: usize| starts[at].offset(first.0[at] + row.strides[at] * done as isize);
                let inward = |at: usize| Axis::new(len, row.strides[at], seen_row.strides[at]);
                block.row.len = len;
                for (at, operand) in self.operands.iter().enumerate() {
                    block.place(at, operand, if staged[at] { buffers[at] } else { held(at) });
                    // A value that repeats along the row is still there from the first piece.
                    if staged[at] && operand.is_loaded() && (done == 0 || row.strides[at] != 0) {
                        let ends = Ends { src: held(at), dst: buffers[at] };
                        // SAFETY: the piece is inside the row, and fits the buffer.
                        unsafe { self.copy_piece(operand, ends, inward(at), true) };
                    }
                }
                // A loop's kernel cannot fail.
                _ = kernel(&block);
                for (at, operand) in self.operands.iter().enumerate() {
                    if staged[at] && operand.is_written() {
                        let ends = Ends { src: buffers[at], dst: held(at) };
                        // SAFETY: the piece is inside the row, and the kernel has filled the
                        // buffer.
                        unsafe { self.copy_piece(operand, ends, inward(at).backwards(), false) };
                    }
                }
            }
        });
        Ok(())
    }

    /// Copies part of a row from a loop's operand to its buffer, or back unless `is_load`.
    ///
    /// # Safety
    /// Both ends must hold the items along `axis`, the buffer in the dtype that the kernel sees.
    #[inline(always)]
    unsafe fn copy_piece(&self, operand: &Operand<'_>, ends: Ends, axis: Axis, is_load: bool) {
        let size = operand.side.dtype.itemsize();
        // SAFETY: the ends hold the items, and a widened operand is seen as `f32`, of 4 bytes.
        unsafe {
            let Some(small) = operand.widened else { return item_loop(size)(ends, axis, size) };
            let sizes = if is_load { [size, 4] } else { [4, size] };
            let convert =
                if is_load { small.decoder(self.level) } else { small.encoder(self.level) };
            cast_row(ends, axis, sizes, &move |Ends { src, dst }, len| {
                convert(&small.params, src.span(len * sizes[0]), dst.span(len * sizes[1]), len);
            });
        }
    }
}

/// Totals that start at a cache line, since a vector that straddles two is slow to write.
struct Sums {
    values: Vec<f64>,
    skipped: usize,
}

impl Sums {
    fn new(count: usize) -> Result<Self> {
        let spare = if count == 0 { 0 } else { LINE / size_of::<f64>() };
        let mut values = Vec::<f64>::new();
        let refusal = |_| error!(OutOfMemory, "cannot allocate {count} totals of a gradient");
        values.try_reserve_exact(count.saturating_add(spare)).map_err(refusal)?;
        let skipped = values.as_ptr().align_offset(LINE).min(spare);
        values.resize(skipped + count, 0.0);
        Ok(Self { values, skipped })
    }
}

impl std::ops::Deref for Sums {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        &self.values[self.skipped..]
    }
}

impl std::ops::DerefMut for Sums {
    fn deref_mut(&mut self) -> &mut [f64] {
        &mut self.values[self.skipped..]
    }
}

/// What one thread needs to run tiles. Each list has an entry for each stage, but only operators have totals.
struct Worker<'a, const N: usize> {
    tiles: &'a Tiles<'a, N>,
    /// Each buffer, with the offset and the edges of the tile that it holds.
    buffers: Vec<(Buffer, Option<(isize, u64)>)>,
    totals: Vec<Sums>,
    /// The last plans for an even and an odd number of edges. Neighbouring tiles differ by one edge
    /// if at all, so two plans are seldom made again, and they take little memory.
    plans: [Option<TilePlan<N>>; 2],
}

impl<'a, const N: usize> Worker<'a, N> {
    fn new(tiles: &'a Tiles<'a, N>) -> Result<Self> {
        let mut buffers = Vec::with_capacity(tiles.stages.len());
        for stage in &tiles.stages {
            buffers.push((Buffer::new(stage.buffer_bytes)?, None));
        }
        let stages = tiles.stages.iter().filter(|_| cfg!(feature = "op"));
        let totals = stages.map(|it| Sums::new(it.totals)).collect::<Result<_>>()?;
        Ok(Self { tiles, buffers, totals, plans: [None, None] })
    }

    /// Runs the tiles of a share, and stores the totals of each group that is wholly in the share.
    ///
    /// # Safety
    /// The operands and the kernel must meet the conditions of [`Walk::run_loop`] or
    /// [`Walk::run_operator`]. Meanwhile, other threads may only run other shares of this count.
    unsafe fn run(&mut self, share: Share, kernel: Kernel<'_, N>) -> Result<()> {
        let tiles = self.tiles;
        let stores_totals =
            share.count <= tiles.groups && tiles.walk.operands.iter().any(Operand::is_summed);
        for number in tiles.numbers(share) {
            // SAFETY: the tile is in this share alone, and so is its group if that is stored.
            unsafe {
                self.run_tile(number, kernel)?;
                if stores_totals && (number + 1).is_multiple_of(tiles.group_len) {
                    self.store_totals(number);
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The conditions of [`Worker::run`] must hold, and no other thread may run this tile.
    unsafe fn run_tile(&mut self, number: usize, kernel: Kernel<'_, N>) -> Result<()> {
        let Tiles { walk, stages, .. } = self.tiles;
        let mut tile = self.tiles.first();
        self.tiles.advance(&mut tile, number);
        let TilePlan { block, outer, copies, .. } = plan_for(&mut self.plans, self.tiles, &tile);
        let held = |at: usize| walk.operands[at].side.cursor().offset(tile.offset.0[at]);
        let mut seen = walk.cursors(&tile.offset);
        for (index, (&Stage { at, totals, .. }, copies)) in zip(stages, &*copies).enumerate() {
            let (buffer, holds) = &mut self.buffers[index];
            seen[at] = match totals > 0 && walk.operands[at].can_repeat() {
                true => Cursor::of_buffer(self.totals[index].as_mut_ptr(), totals),
                false => buffer.start(),
            };
            // A broadcast operand's tile is often the same as the last.
            let wanted = Some((tile.offset.0[at], tile.edges));
            if let Some(load) = copies.load.as_ref().filter(|_| *holds != wanted) {
                *holds = wanted;
                let next = || walk.cursors(&self.tiles.locate(number + 1).offset)[at];
                // SAFETY: the tile is inside the operand, and the buffer is made for it.
                unsafe { load.run(Ends { src: held(at), dst: seen[at] }, next) };
            }
        }

        // SAFETY: the plan's axes lead through the buffers, and through the other operands' tiles.
        let run = || unsafe { walk.run_blocks(block, outer, &seen, kernel) };
        // After a panic, what the kernel has written is still stored. After an error, it is not.
        let panic = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(outcome) => outcome.map(|()| None)?,
            Err(panic) => Some(panic),
        };

        #[cfg_attr(not(feature = "op"), expect(unused_variables, reason = "only operators sum"))]
        for (index, (&Stage { at, .. }, copies)) in zip(stages, copies).enumerate() {
            let operand = &walk.operands[at];
            // SAFETY: the kernel has finished with the buffer, which is made for the tile. The tile
            // is inside the operand, and no other thread has it.
            unsafe {
                if operand.is_summed() {
                    #[cfg(feature = "op")]
                    if !operand.can_add {
                        let (buffer, totals) = (&self.buffers[index].0, &mut self.totals[index]);
                        crate::dispatch!(operand.seen, T in Float => {
                            sums::add::<T>(buffer.values(), totals, &copies.adding, walk.level)
                        })?;
                    }
                } else if let Some(store) = &copies.store {
                    store.run(Ends { src: seen[at], dst: held(at) }, || seen[at]);
                }
            }
        }
        panic.map_or(Ok(()), |panic| resume_unwind(panic))
    }

    /// Stores the totals of the group that has the tile with that number, and clears them.
    ///
    /// # Safety
    /// The conditions of [`Worker::run`] must hold, and no other thread may store this group.
    unsafe fn store_totals(&mut self, number: usize) {
        let tile = self.tiles.locate(number);
        let held = self.tiles.walk.cursors(&tile.offset);
        let copies = &plan_for(&mut self.plans, self.tiles, &tile).copies;
        for ((stage, copies), totals) in zip(&self.tiles.stages, copies).zip(&mut self.totals) {
            if let Some(store) = copies.store.as_ref().filter(|_| stage.totals > 0) {
                let src = Cursor::of_buffer(totals.as_mut_ptr(), totals.len());
                // SAFETY: the tile is inside the operand, and the totals are made for it.
                unsafe { store.run(Ends { src, dst: held[stage.at] }, || src) };
                totals.fill(0.0);
            }
        }
    }
}

/// The plan for a tile's shape, which is made unless `plans` has it.
#[inline(always)]
fn plan_for<'a, const N: usize>(
    plans: &'a mut [Option<TilePlan<N>>; 2],
    tiles: &Tiles<'_, N>,
    tile: &Tile<N>,
) -> &'a mut TilePlan<N> {
    let plan = &mut plans[tile.edges.count_ones() as usize % 2];
    if plan.as_ref().is_some_and(|plan| plan.edges != tile.edges) {
        *plan = None;
    }
    plan.get_or_insert_with(|| tiles.plan(tile.edges))
}

impl Buffer {
    /// The buffer's contents, as numbers.
    ///
    /// # Safety
    /// Nothing may write to the buffer while the slice is in use.
    unsafe fn values<T: Element>(&self) -> &[T] {
        // SAFETY: the memory is initialised and aligned for any element, and nothing writes to it.
        unsafe {
            std::slice::from_raw_parts(self.start().address().cast(), self.bytes() / size_of::<T>())
        }
    }
}
