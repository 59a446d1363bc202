//! Visiting layouts in row-major order, as runs of evenly spaced elements.

/// The innermost axes of `K` layouts of one shape, merged as far as all of them allow.
#[derive(Clone, Copy)]
pub(super) struct Runs<const K: usize> {
    /// The number of axes outside a run.
    pub outer: usize,
    /// The number of runs. Lowering it leaves out the last ones.
    pub count: usize,
    /// Elements in each run.
    pub len: usize,
    /// For each layout, elements from one in a run to the next.
    pub steps: [isize; K],
}

impl<const K: usize> Runs<K> {
    #[inline]
    pub(super) fn new(shape: &[usize], strides: [&[isize]; K]) -> Self {
        let mut outer = shape.len();
        let mut len = 1;
        let mut steps = [1; K];
        if shape.contains(&0) {
            return Self { outer: 0, count: 0, len: 0, steps };
        }
        for (axis, &length) in shape.iter().enumerate().rev() {
            let here = strides.map(|strides| strides[axis]);
            if length > 1 && len == 1 {
                steps = here;
            } else if length > 1 && here != steps.map(|step| step.wrapping_mul(len as isize)) {
                break;
            }
            (outer, len) = (axis, len * length);
        }
        Self { outer, count: shape[..outer].iter().product(), len, steps }
    }

    /// Folds over the offsets at which the runs from number `from` on begin.
    #[inline]
    pub(super) fn fold<B>(
        self,
        shape: &[usize],
        strides: [&[isize]; K],
        from: usize,
        mut state: B,
        mut visit: impl FnMut(B, [isize; K]) -> B,
    ) -> B {
        // Dividing to find a run is slow, so it is only done once along the next axis out.
        let (rows, row_strides) = match self.outer.checked_sub(1) {
            Some(axis) => (shape[axis], strides.map(|strides| strides[axis])),
            None => (1, [0; K]),
        };
        let mut run = from;
        while run < self.count {
            let mut offsets = strides.map(|strides| offset(&shape[..self.outer], strides, run));
            let batch = if run == 0 { rows } else { rows - run % rows };
            let batch = batch.min(self.count - run);
            for _ in 0..batch {
                state = visit(state, offsets);
                offsets = std::array::from_fn(|k| offsets[k].wrapping_add(row_strides[k]));
            }
            run += batch;
        }
        state
    }
}

/// The offset of element number `index`, in row-major order, of the leading axes `shape`.
#[inline]
pub(super) fn offset(shape: &[usize], strides: &[isize], mut index: usize) -> isize {
    let mut offset = 0;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        if index < length {
            return offset + index as isize * stride;
        }
        offset += (index % length) as isize * stride;
        index /= length;
    }
    offset
}
