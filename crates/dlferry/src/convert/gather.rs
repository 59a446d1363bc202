//! Chooses and prepares the kernel that rearranges one tile.

use super::axes::{Axes, Axis, Ends, Offset, positions, split_inner, split_run, volume, windows};
use super::items::{ItemLoop, item_loop};
use super::kernels::Level;
use super::kernels::blocks::{BLOCK, CELLS, Shuffle, Term, Transposition};
use super::prefetch::Ahead;
use super::staging::Buffer;

/// A shuffle with this many loads for each block is slower than two passes.
const MANY_TERMS: usize = 7;

/// A kernel with its tables.
pub(super) enum Gather {
    Transpose(unsafe fn(&Transposition, Ends, &mut Ahead), Transposition),
    Shuffle(unsafe fn(&Shuffle, Ends, &mut Ahead), Shuffle),
    /// One kernel into a buffer, and another out of it.
    Relay(Box<[Gather; 2]>, Buffer),
    Items {
        copy_row: ItemLoop,
        size: usize,
        row: Axis,
        cells: Vec<Offset>,
    },
}

impl Gather {
    /// Plans a copy of items of `size` bytes along simplified `axes`.
    pub fn new(axes: &[Axis], size: usize, level: Level) -> Self {
        let (run, axes) = split_run(axes, size, size);
        let size = run * size;
        if let Some(kernels) = level.block_kernels() {
            if let Some(plan) = plan_transposition(axes, size) {
                return Self::Transpose(kernels.transpose[size.ilog2() as usize], plan);
            }
            if let Some(plan) = plan_shuffle(axes, size) {
                if plan.terms.len() >= MANY_TERMS * plan.blocks.len()
                    && let Some((first, onward, bytes)) = plan_short_transposition(axes, size)
                {
                    let first = Self::Transpose(kernels.transpose[size.ilog2() as usize], first);
                    let both = Box::new([first, Self::by_items(&onward, size)]);
                    return Self::Relay(both, Buffer::new(bytes));
                }
                return Self::Shuffle(kernels.shuffle, plan);
            }
        }
        Self::by_items(axes, size)
    }

    fn by_items(axes: &[Axis], size: usize) -> Self {
        let (run, axes) = split_run(axes, size, size);
        let size = run * size;
        // A short row would spend its time in the call.
        let long = axes.iter().position(|axis| axis.len >= 8);
        let long = long.or_else(|| (0..axes.len()).max_by_key(|&index| axes[index].len));
        let mut axes = axes.to_vec();
        let row = long.map_or(Axis::UNIT, |index| axes.remove(index));
        Self::Items { copy_row: item_loop(size), size, row, cells: positions(&axes) }
    }

    /// # Safety
    /// Both sides must hold the planned items at `ends`, and be disjoint. The bytes between
    /// the source's items must be mapped.
    pub unsafe fn run(&mut self, ends: Ends, ahead: &mut Ahead) {
        // SAFETY: the plans stay within those items and gaps, and came from a usable level.
        unsafe {
            match self {
                Self::Transpose(kernel, plan) => kernel(plan, ends, ahead),
                Self::Shuffle(kernel, plan) => kernel(plan, ends, ahead),
                Self::Relay(both, buffer) => {
                    both[0].run(Ends { dst: buffer.start(), ..ends }, ahead);
                    both[1].run(Ends { src: buffer.start(), ..ends }, ahead);
                }
                &mut Self::Items { copy_row, size, row, ref cells } => {
                    let piece = (1024 / size).max(1);
                    for &cell in cells {
                        for done in (0..row.len).step_by(piece) {
                            let len = piece.min(row.len - done);
                            ahead.fetch(len * size);
                            copy_row(ends.at(cell + row.offset(done)), Axis { len, ..row }, size);
                        }
                    }
                }
            }
        }
    }
}

/// Looks for two separate sets of axes: one contiguous in the source, one in the destination.
fn plan_transposition(axes: &[Axis], size: usize) -> Option<Transposition> {
    if size > BLOCK || !size.is_power_of_two() {
        return None;
    }
    let mut rest = axes.to_vec();
    let mut start = Offset::default();
    let (mut across, mut down) = (Vec::new(), Vec::new());
    loop {
        let [width, height] = [&across, &down].map(|axes| (size * volume(axes)) as isize);
        let wider = rest.iter().position(|axis| axis.src.abs() == width);
        let taller = rest.iter().position(|axis| axis.dst == height);
        match (wider, taller) {
            (Some(index), _) if taller.is_none() || width < height => {
                let mut axis = rest.remove(index);
                if axis.src < 0 {
                    start = start + axis.offset(axis.len - 1);
                    (axis.src, axis.dst) = (-axis.src, -axis.dst);
                }
                across.push(axis);
            }
            (_, Some(index)) => down.push(rest.remove(index)),
            _ if width.min(height) < BLOCK as isize => return None,
            _ => break,
        }
    }
    Some(Transposition {
        rows: positions(&down).iter().map(|row| row.src).collect(),
        columns: positions(&across).iter().map(|column| column.dst).collect(),
        cells: positions(&rest).iter().map(|&cell| cell + start).collect(),
    })
}

/// For a first axis that falls short of a block: transposes into a buffer where it is padded to
/// one. Also returns the axes from there to the destination, and the buffer's size.
fn plan_short_transposition(axes: &[Axis], size: usize) -> Option<(Transposition, Axes, usize)> {
    let (short, outer) = split_inner(axes);
    let padded = BLOCK / size;
    if !(MANY_TERMS..padded).contains(&short.len) {
        return None;
    }
    let (mut inward, mut onward) = (Axes::new(), Axes::new());
    inward.push(Axis { len: padded, src: 0, dst: size as isize });
    onward.push(Axis { src: size as isize, ..short });
    let mut bytes = BLOCK;
    for &axis in outer {
        inward.push(Axis { dst: bytes as isize, ..axis });
        onward.push(Axis { src: bytes as isize, ..axis });
        bytes *= axis.len;
    }
    let mut plan = plan_transposition(&inward, size)?;
    // The padding repeats the last real row.
    for (index, row) in plan.rows.iter_mut().enumerate() {
        *row += short.offset((index % padded).min(short.len - 1)).src;
    }
    onward.simplify();
    Some((plan, onward, bytes))
}

/// Takes a short contiguous piece of the destination as the pattern that repeats, and works
/// out where its bytes come from. This covers channels, reversals, picks and repeats.
fn plan_shuffle(axes: &[Axis], size: usize) -> Option<Shuffle> {
    if size >= BLOCK {
        return None;
    }
    let mut pattern = Axes::new();
    pattern.push(Axis { len: size, src: 1, dst: 1 });
    let (mut cut, mut outer) = split_inner(axes);
    if cut.dst != size as isize {
        return None;
    }
    while let [next, rest @ ..] = outer
        && next.dst == cut.offset(cut.len).dst
        && next.dst < 64
    {
        pattern.push(cut);
        (cut, outer) = (*next, rest);
    }
    let steps = pattern_steps(cut);
    pattern.push(Axis { len: steps, ..cut });

    let sources: Vec<isize> = positions(&pattern).iter().map(|byte| byte.src).collect();
    let (first, last) = (*sources.iter().min()?, *sources.iter().max()?);
    // Loads must stay between the pattern's own bytes: the tensor may end with them.
    let last_load = last + 1 - BLOCK as isize;
    if sources.len() < BLOCK || last_load < first {
        return None;
    }
    let (mut blocks, mut terms) = (Vec::new(), Vec::new());
    for at in windows(sources.len(), BLOCK) {
        let before = terms.len();
        push_terms(&sources[at..at + BLOCK], last_load, &mut terms);
        blocks.push((at as isize, terms.len() - before));
    }

    // The cells go in the source's order, so that neighbours share its cache lines.
    let (near, far): (Vec<Axis>, Vec<Axis>) =
        outer.iter().partition(|axis| axis.source_rank() < cut.source_rank());
    let (near, mut cells) = (positions(&near), Vec::new());
    for row in positions(&far) {
        for step in windows(cut.len, steps) {
            cells.extend(near.iter().map(|&cell| row + cut.offset(step) + cell));
        }
    }
    cells.resize(cells.len().next_multiple_of(CELLS), *cells.last()?);
    Some(Shuffle { blocks, terms, cells: cells.as_chunks().0.to_vec() })
}

/// How much of `axis` a pattern takes: whole blocks if possible, and about two cache lines.
fn pattern_steps(axis: Axis) -> usize {
    let step = axis.dst as usize;
    let period = BLOCK >> step.trailing_zeros().min(BLOCK.ilog2());
    let period = if period * step <= 256 { period } else { 1 };
    let enough_source = BLOCK.checked_div(axis.src.unsigned_abs()).unwrap_or(0);
    let wanted = 128usize.div_ceil(step).max(enough_source);
    let pieces = (axis.len / wanted).max(1);
    axis.len.div_ceil(pieces).next_multiple_of(period).min(axis.len)
}

/// Covers the `sources` of one block with as few loads as possible.
fn push_terms(sources: &[isize], last_load: isize, terms: &mut Vec<Term>) {
    let mut covered = isize::MIN;
    while let Some(&lowest) = sources.iter().filter(|&&source| source >= covered).min() {
        let offset = lowest.min(last_load);
        covered = offset + BLOCK as isize;
        let picks = std::array::from_fn(|byte| match sources[byte] {
            source if (lowest..covered).contains(&source) => (source - offset) as u8,
            _ => Term::NOTHING,
        });
        terms.push(Term { picks, offset });
    }
}
