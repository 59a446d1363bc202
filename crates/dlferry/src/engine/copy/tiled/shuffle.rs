//! Plans shuffles: patterns of the destination that are assembled from loads of the source.

use crate::engine::axes::{Axes, Axis, DST, SRC, positions, split_inner, windows};
use crate::engine::simd::tables::{BLOCK, CELLS, Shuffle, Term};
use crate::layout::sort_axes;

/// Takes a short contiguous piece of the destination as the pattern that repeats, and works
/// out where its bytes come from. This covers channels, reversals, picks and repeats.
pub(super) fn plan(axes: &[Axis], size: usize) -> Option<Shuffle> {
    if size >= BLOCK {
        return None;
    }
    let mut pattern = Axes::new();
    pattern.push(Axis::new(size, 1, 1));
    let (mut cut, mut outer) = split_inner(axes);
    if cut.dst() != size as isize {
        return None;
    }
    while let [next, rest @ ..] = outer
        && next.dst() == cut.offset(cut.len).0[DST]
        && next.dst() < 64
    {
        pattern.push(cut);
        (cut, outer) = (*next, rest);
    }
    let steps = pattern_steps(cut);
    pattern.push(cut.with_len(steps));

    let sources: Vec<isize> = positions(&pattern).iter().map(|byte| byte.0[SRC]).collect();
    let first = *sources.iter().min()?;
    let last = *sources.iter().max()?;
    // Loads must stay between the pattern's own bytes: the tensor may end with them.
    let last_load = last + 1 - BLOCK as isize;
    if sources.len() < BLOCK || last_load < first {
        return None;
    }
    let mut blocks = Vec::new();
    let mut terms = Vec::new();
    for at in windows(sources.len(), BLOCK) {
        let before = terms.len();
        push_terms(&sources[at..at + BLOCK], last_load, &mut terms);
        blocks.push((at as isize, terms.len() - before));
    }

    // The cells go in the source's order, so that neighbours share its cache lines.
    let (mut near, far): (Vec<Axis>, Vec<Axis>) =
        outer.iter().partition(|axis| axis.source_key() < cut.source_key());
    sort_axes(&mut near, |axis| axis.source_key());
    let near = positions(&near);
    let mut cells = Vec::new();
    for row in positions(&far) {
        for step in windows(cut.len, steps) {
            cells.extend(near.iter().map(|&cell| row + cut.offset(step) + cell));
        }
    }
    cells.resize(cells.len().next_multiple_of(CELLS), *cells.last()?);
    // Where it can, each cell of a group takes its own quarter: the hardware prefetcher is fastest
    // on several sequential streams.
    let is_sequential = outer.is_empty() && last - first < cut.offset(steps).0[SRC];
    let groups = cells.len() / CELLS;
    let index =
        |group, cell| if is_sequential { cell * groups + group } else { group * CELLS + cell };
    let group = |group| std::array::from_fn(|cell| cells[index(group, cell)]);
    Some(Shuffle::new(blocks, terms, (0..groups).map(group).collect(), is_sequential))
}

/// How much of `axis` a pattern takes: whole blocks if possible, and about two cache lines.
fn pattern_steps(axis: Axis) -> usize {
    let step = axis.dst() as usize;
    let period = BLOCK >> step.trailing_zeros().min(BLOCK.ilog2());
    let period = if period * step <= 256 { period } else { 1 };
    let enough_source = BLOCK.checked_div(axis.src().unsigned_abs()).unwrap_or(0);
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
