//! Plans transpositions in registers.

use crate::engine::axes::{Axis, DST, Offset, SRC, positions, volume};
use crate::engine::simd::tables::{Form, Transposition};

/// For a matrix of fewer bytes, starting the loops costs more than running them.
const LEAST_BYTES: usize = 96;

/// Looks for two separate sets of axes: one contiguous in the source, one in the destination.
pub(super) fn plan(axes: &[Axis], size: usize) -> Option<Transposition> {
    if !Form::takes_items_of(size) {
        return None;
    }
    let mut rest = axes.to_vec();
    let mut start = Offset::ZERO;
    let mut across = Vec::new();
    let mut down = Vec::new();
    loop {
        let [width, height] = [&across, &down].map(|axes| (size * volume(axes)) as isize);
        let wider = rest.iter().position(|axis| axis.src().abs() == width);
        let taller = rest.iter().position(|axis| axis.dst() == height);
        match (wider, taller) {
            (Some(index), _) if taller.is_none() || width < height => {
                let mut axis = rest.remove(index);
                if axis.src() < 0 {
                    start = start + axis.reverse();
                }
                across.push(axis);
            }
            (_, Some(index)) => down.push(rest.remove(index)),
            _ => break,
        }
    }
    let height = volume(&down);
    let width = volume(&across);
    if height * width * size < LEAST_BYTES || Form::of(size, height, width).is_none() {
        return None;
    }
    Transposition::new(
        size,
        positions(&down).iter().map(|row| row.0[SRC]).collect(),
        positions(&across).iter().map(|column| column.0[DST]).collect(),
        positions(&rest).iter().map(|&cell| cell + start).collect(),
    )
}
