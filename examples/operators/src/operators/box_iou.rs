use dlferry::Number;

/// The intersection over union of each box in `a` with each in `b`. A box is x1, y1, x2, y2.
#[dlferry::op("(n, 4), (m, 4) -> (n, m)", not_differentiable)]
pub fn box_iou<T: Number>(a: &[[T; 4]], b: &[[T; 4]], iou: &mut [T]) {
    for (a, row) in a.iter().zip(iou.chunks_mut(b.len().max(1))) {
        for (b, iou) in b.iter().zip(row) {
            let overlap = |axis: usize| a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis]);
            let shared = overlap(0).max(T::ZERO) * overlap(1).max(T::ZERO);
            *iou = shared / (area(a) + area(b) - shared);
        }
    }
}

#[inline(always)]
fn area<T: Number>(&[x1, y1, x2, y2]: &[T; 4]) -> T {
    (x2 - x1) * (y2 - y1)
}
