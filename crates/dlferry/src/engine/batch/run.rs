//! Carries out a batch.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::pass::{Access, Pass};
use super::tile::{Move, TilePlan};
use super::{Batch, BatchAxis, Calls, Duty, Kernel, MAX_MEMBERS, Member, SHARE_WORK, sums};
use crate::dtype::DType;
use crate::element::Element;
use crate::engine::axes::{Axis, Stepping, walk};
use crate::engine::bounds::{CHECKED, Cursor, Ends};
use crate::engine::sweep::joint::Offsets;
use crate::engine::{Conversion, DefaultFloatMode, Mode, Side, on_threads};
use crate::error::{Result, bail};
use crate::layout::MAX_RANK;
use crate::storage::{Fill, Storage};

/// More shares than threads even out threads that start late.
const SHARES_PER_THREAD: usize = 8;

// SAFETY: its pointer is only used in unsafe code, which gives each thread its own tiles.
unsafe impl Sync for Member<'_> {}

/// Each member's totals in one part of a group.
type Totals = Vec<Vec<f64>>;

impl Batch<'_> {
    /// Gives `kernel` the cores at every index, on up to `threads` threads, and stops at its first
    /// error. Where members are summed over different axes, it gets each index once for each.
    ///
    /// # Safety
    /// Each member but a discarded one must lie in one allocation and have no more leading axes
    /// than the batch, and one that is read must be initialised. One that is written must be
    /// writable, and share no byte with itself or another, except as `Overwrite` allows. The casts
    /// to and from what the kernel sees must exist, and the kernel must keep to the duties.
    pub unsafe fn run(&self, threads: usize, kernel: Kernel<'_>) -> Result<()> {
        let written = self.members.iter().filter(|member| member.is_written());
        let mut written = written.filter(|member| !member.side.shape.contains(&0)).peekable();
        if self.leading.contains(&0) || written.peek().is_none() {
            // SAFETY: the caller's promise.
            return written.try_for_each(|empty_sum| unsafe { set_to_zero(&empty_sum.side) });
        }
        let threads = threads.min(self.work / SHARE_WORK).max(1);
        // SAFETY: the caller's promise, and each pass is this batch's.
        self.passes().iter().try_for_each(|pass| unsafe { self.run_pass(pass, threads, kernel) })
    }

    /// # Safety
    /// As for [`Batch::run`], and the pass must be one of this batch's.
    unsafe fn run_pass(&self, pass: &Pass, threads: usize, kernel: Kernel<'_>) -> Result<()> {
        let parts = pass.groups * pass.group_parts;
        let threads = threads.min(parts);
        let is_split = pass.group_parts > 1;
        let share = parts.div_ceil(threads * SHARES_PER_THREAD);
        let next = AtomicUsize::new(0);
        let failure = OnceLock::new();
        let unfinished = vec![OnceLock::<Totals>::new(); if is_split { parts } else { 0 }];
        let work = || {
            let _mode = DefaultFloatMode::enter();
            let mut worker = Worker::new(self, pass)?;
            let firsts = std::iter::repeat_with(|| next.fetch_add(share, Ordering::Relaxed));
            let firsts = firsts.take_while(|&first| first < parts && failure.get().is_none());
            for part in firsts.flat_map(|first| first..parts.min(first + share)) {
                for tile in pass.tiles_of(part) {
                    // SAFETY: the caller's promise, and each part is taken by one thread.
                    unsafe { worker.run_tile(tile, kernel) }?;
                }
                if is_split {
                    unfinished[part].get_or_init(|| worker.totals.clone());
                    worker.clear_totals();
                } else if pass.summed != 0 {
                    // SAFETY: as above, and the part is a whole group.
                    unsafe { worker.store_totals() };
                }
            }
            Ok(())
        };
        let work = |_| drop(work().map_err(|error| failure.set(error)));
        if threads == 1 {
            work(0)
        } else {
            on_threads(threads, &work)
        }
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        if is_split {
            let _mode = DefaultFloatMode::enter();
            let mut worker = Worker::new(self, pass)?;
            for (group, parts) in unfinished.chunks(pass.group_parts).enumerate() {
                for part in parts.iter().filter_map(OnceLock::get) {
                    let totals = worker.totals.iter_mut().flatten();
                    totals.zip(part.iter().flatten()).for_each(|(total, part)| *total += part);
                }
                worker.move_to(group * pass.group_tiles);
                // SAFETY: the caller's promise, and the other threads have finished.
                unsafe { worker.store_totals() };
            }
        }
        Ok(())
    }
}

impl Pass {
    fn tiles_of(&self, part: usize) -> Range<usize> {
        if self.group_tiles == 1 {
            return part..part + 1;
        }
        let group = part / self.group_parts;
        let part = part % self.group_parts;
        let first = |part: usize| {
            let within = part as u128 * self.group_tiles as u128 / self.group_parts as u128;
            group * self.group_tiles + within as usize
        };
        first(part)..first(part + 1)
    }
}

/// # Safety
/// The side must be floats that can be written, with no overlap.
unsafe fn set_to_zero(side: &Side<'_>) -> Result<()> {
    let mut zero = 0_u64;
    let strides = &[0; MAX_RANK][..side.shape.len()];
    assert!(side.dtype.itemsize() <= size_of_val(&zero), "only floats are summed");
    let zeros = Side { data: (&raw mut zero).cast(), strides, ..*side };
    // SAFETY: the source is one element that repeats; the rest is the caller's promise.
    unsafe { Conversion::new(side.dtype, side.dtype, Mode::Cast)?.copy(side, &zeros) };
    Ok(())
}

/// One member's room for a tile. It starts as zeros, so it never holds anything uninitialised.
struct Buffer {
    start: Cursor,
    bytes: usize,
    /// The offset and the edges of the tile that was last loaded.
    holds: Option<(isize, u64)>,
    _memory: Option<Storage>,
}

impl Buffer {
    fn new(bytes: Option<usize>) -> Result<Self> {
        let memory = bytes.map(|bytes| Storage::allocate(bytes, Fill::Zeros)).transpose()?;
        let (_memory, start) = memory.map_or((None, null_mut()), |(owner, at)| (Some(owner), at));
        let bytes = bytes.unwrap_or(0);
        Ok(Self { start: Cursor::of_buffer(start, bytes), bytes, holds: None, _memory })
    }

    fn values<T: Element>(&self) -> &[T] {
        assert!(self._memory.is_some());
        // SAFETY: the memory is initialised and aligned for any element. It is only written
        // through `start`, by the worker that owns the buffer, which keeps no such slice meanwhile.
        unsafe {
            std::slice::from_raw_parts(self.start.address().cast(), self.bytes / size_of::<T>())
        }
    }

    /// Fails if the buffer has an index that is negative or above `most`.
    fn check_indices(&self, member: &Member<'_>, most: u64) -> Result<()> {
        match self.values::<u64>().iter().copied().max().filter(|&index| index > most) {
            None => Ok(()),
            Some(index) if member.duty == Duty::Read => bail!(
                Index,
                "argument '{}': expected indices from 0 up, got {}",
                member.name,
                index as i64
            ),
            Some(index) => bail!(
                Index,
                "result '{}': the index {index} does not fit in {}; use int64, which in JAX \
                 needs jax_enable_x64",
                member.name,
                member.side.dtype
            ),
        }
    }
}

/// One thread's buffers and plans, and the tile that it is at.
struct Worker<'a> {
    batch: &'a Batch<'a>,
    pass: &'a Pass,
    origins: Vec<Cursor>,
    buffers: Vec<Buffer>,
    totals: Totals,
    plans: Vec<TilePlan>,
    plan: usize,
    offsets: Offsets<MAX_MEMBERS>,
}

impl<'a> Worker<'a> {
    fn new(batch: &'a Batch<'a>, pass: &'a Pass) -> Result<Self> {
        let members = || batch.members.iter().enumerate();
        let buffer = |(at, member): (usize, &Member<'_>)| {
            let bytes = pass.cores[at].saturating_mul(member.seen_core_bytes());
            Buffer::new((pass.access[at] != Access::InPlace).then_some(bytes))
        };
        let buffers = members().map(buffer).collect::<Result<_>>()?;
        let origin = |Member { side, .. }: &Member<'_>| Cursor::new(side.data, || side.reach());
        Ok(Self {
            batch,
            pass,
            origins: batch.members.iter().map(origin).collect(),
            buffers,
            totals: members().map(|(at, member)| vec![0.0; pass.totals_len(at, member)]).collect(),
            plans: Vec::new(),
            plan: 0,
            offsets: pass.start,
        })
    }

    #[inline]
    fn move_to(&mut self, mut tile: usize) {
        let pass = self.pass;
        let mut edges = 0;
        self.offsets = pass.start;
        for cut in &pass.cuts {
            let axis = &pass.axes[cut.axis];
            let len = pass.tile[cut.axis].len;
            let first = tile % cut.tiles * len;
            tile /= cut.tiles;
            edges |= u64::from(axis.len - first < len) << cut.axis;
            let offsets = self.offsets.0.iter_mut().take(self.origins.len());
            offsets.zip(&axis.strides).for_each(|(at, stride)| *at += stride * first as isize);
        }
        self.plan = self.plans.iter().position(|plan| plan.edges == edges).unwrap_or_else(|| {
            self.plans.push(TilePlan::new(self.batch, pass, edges));
            self.plans.len() - 1
        });
    }

    /// # Safety
    /// As for [`Batch::run`]. The pass must have the tile, and no other thread may run it.
    unsafe fn run_tile(&mut self, tile: usize, kernel: Kernel<'_>) -> Result<()> {
        self.move_to(tile);
        let Self { batch, pass, origins, buffers, offsets, .. } = self;
        let plan = &mut self.plans[self.plan];
        let held = |at: usize| origins[at].offset(offsets.0[at]);
        for Move { member: at, transfer } in &mut plan.loads {
            let buffer = &mut buffers[*at];
            let tile = Some((offsets.0[*at], plan.edges));
            if buffer.holds != tile {
                // SAFETY: the tile is inside the member, and the buffer is made for it.
                unsafe { transfer.run(Ends { src: held(*at), dst: buffer.start }, None) };
                buffer.holds = tile;
                if batch.members[*at].holds_indices {
                    buffer.check_indices(&batch.members[*at], i64::MAX as u64)?;
                }
            }
        }

        let (row, outer) = plan.axes.split_first().unwrap_or((&BatchAxis::UNIT, &[]));
        let mut calls =
            Calls { len: row.len, steps: row.strides, starts: [null_mut(); MAX_MEMBERS] };
        let mut outcome = Ok(());
        walk(outer, Offsets::default(), &mut |first| {
            for (at, member) in batch.members.iter().enumerate() {
                let is_in_place = pass.access[at] == Access::InPlace;
                let start = if is_in_place { held(at) } else { buffers[at].start };
                let start = start.offset(first.0[at]);
                calls.starts[at] = start.address();
                if CHECKED {
                    start.span(member.seen_core_bytes());
                    start.offset(row.distance(row.len - 1).0[at]).span(member.seen_core_bytes());
                }
            }
            if outcome.is_ok() {
                outcome = kernel(&calls);
            }
        });
        outcome?;

        for Move { member: at, transfer } in &mut plan.stores {
            let member = &batch.members[*at];
            let buffer = &buffers[*at];
            if member.holds_indices {
                buffer.check_indices(member, u64::MAX >> (65 - member.side.dtype.bits()))?;
            }
            // SAFETY: as for a load.
            unsafe { transfer.run(Ends { src: buffer.start, dst: held(*at) }, None) };
        }
        for (Move { member: at, .. }, axes) in &plan.sums {
            add(&buffers[*at], &batch.members[*at], &mut self.totals[*at], axes, batch);
        }
        Ok(())
    }

    /// Stores the totals of the current tile's group, and clears them.
    ///
    /// # Safety
    /// As for [`Batch::run`], and no other thread may store this group's.
    unsafe fn store_totals(&mut self) {
        for (Move { member: at, transfer }, _) in &mut self.plans[self.plan].sums {
            let totals = &mut self.totals[*at];
            let src = Cursor::of_buffer(totals.as_mut_ptr(), totals.len());
            let dst = self.origins[*at].offset(self.offsets.0[*at]);
            // SAFETY: the tile is inside the member, and the totals are made for it.
            unsafe { transfer.run(Ends { src, dst }, None) };
        }
        self.clear_totals();
    }

    fn clear_totals(&mut self) {
        self.totals.iter_mut().for_each(|totals| totals.fill(0.0));
    }
}

fn add(buffer: &Buffer, member: &Member<'_>, totals: &mut [f64], axes: &[Axis], batch: &Batch<'_>) {
    match member.seen {
        DType::FLOAT32 => sums::add(buffer.values::<f32>(), totals, axes, batch.level),
        DType::FLOAT64 => sums::add(buffer.values::<f64>(), totals, axes, batch.level),
        DType::FLOAT16 => sums::add(buffer.values::<half::f16>(), totals, axes, batch.level),
        DType::BFLOAT16 => sums::add(buffer.values::<half::bf16>(), totals, axes, batch.level),
        other => unreachable!("only floats are summed, and {other} is none"),
    }
}
