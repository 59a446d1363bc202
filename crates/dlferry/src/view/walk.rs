//! Visiting every element of a view: one at a time for iterators, and otherwise with the engine.

#![allow(unsafe_code)]

use super::{Rank, Reference, Strided, same_shape};
use crate::element::checked_dtype;
use crate::engine::Side;
use crate::engine::walk::{Operand, Order, Role, Walk};
use crate::error::Result;
use crate::layout::{Layout, offset_at};
use crate::storage::Fill;
use crate::{Element, Packing, Tensor};

/// Planning costs more than it saves on fewer elements than this.
const FEW_ELEMENTS: usize = if cfg!(any(test, fuzzing)) { 4 } else { 256 };

/// The elements of a view in row-major order, taken as *runs* of evenly spaced elements. A run is
/// as many of the innermost axes as can be merged.
#[derive(Clone)]
pub(super) struct Cursor<P, R: Rank> {
    /// Only the elements that have not been given out may be reached through this.
    whole: Strided<P, R>,
    /// The number of axes outside a run.
    outer: usize,
    run_len: usize,
    /// Elements from one in a run to the next.
    step: isize,
    /// The number of runs begun, and of all runs but those that `next_back` has finished.
    begun: usize,
    runs: usize,
    /// The offset of the next element of the current run, and how many the run has left.
    next: isize,
    left: usize,
    /// The length of the last run, which `next_back` shortens, and that run's offset once it has.
    last_len: usize,
    last_start: isize,
}

impl<P: Reference, R: Rank> Cursor<P, R> {
    #[inline]
    pub(super) fn new(whole: Strided<P, R>) -> Self {
        let (shape, strides) = whole.axes();
        let mut outer = shape.len();
        let mut run_len = 1;
        let mut step = 1;
        for (&length, &stride) in shape.iter().zip(strides).rev() {
            if length > 1 && run_len == 1 {
                step = stride;
            } else if length == 0 || length > 1 && stride != step.wrapping_mul(run_len as isize) {
                break;
            }
            outer -= 1;
            run_len *= length;
        }
        let runs = shape[..outer].iter().product();
        let last_len = run_len;
        Self {
            whole,
            outer,
            run_len,
            step,
            begun: 0,
            runs,
            next: 0,
            left: 0,
            last_len,
            last_start: 0,
        }
    }

    #[inline]
    fn len_of_run(&self, run: usize) -> usize {
        if run + 1 == self.runs { self.last_len } else { self.run_len }
    }

    #[inline]
    fn start_of_run(&self, run: usize) -> isize {
        /// Not inlined, and given copies, so that a loop over `next` keeps its state in registers.
        #[inline(never)]
        fn start<T: Copy, R: Rank>(whole: Strided<&T, R>, outer: usize, run: usize) -> isize {
            let (shape, strides) = whole.axes();
            offset_at(&shape[..outer], strides, run)
        }
        start(self.whole.shared(), self.outer, run)
    }

    /// Element `index` of the run, or the rest of a run, that begins at the offset `start`.
    ///
    /// # Safety
    /// The element must exist, and must not have been given out.
    #[inline]
    unsafe fn element(&self, start: isize, index: usize) -> P {
        // SAFETY: the element is one of the view's, and this is the only reference made to it.
        unsafe { P::to(self.whole.first().offset(start + index as isize * self.step)) }
    }
}

impl<P: Reference, R: Rank> Iterator for Cursor<P, R> {
    type Item = P;

    #[inline]
    fn next(&mut self) -> Option<P> {
        if self.left == 0 {
            if self.begun == self.runs {
                return None;
            }
            self.next = self.start_of_run(self.begun);
            self.left = self.len_of_run(self.begun);
            self.begun += 1;
        }
        // SAFETY: the current run has an element left, and the next lines move past it.
        let element = unsafe { self.element(self.next, 0) };
        self.next = self.next.wrapping_add(self.step);
        self.left -= 1;
        Some(element)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let later = self.runs - self.begun;
        let cut_off = if later > 0 { self.run_len - self.last_len } else { 0 };
        let len = self.left + later * self.run_len - cut_off;
        (len, Some(len))
    }

    #[inline]
    fn fold<B, F: FnMut(B, P) -> B>(self, state: B, mut visit: F) -> B {
        let mut fold_run = |state, start: isize, len: usize| {
            // SAFETY: this is called once for what is left of each run, and `self` is consumed.
            (0..len).fold(state, |state, index| visit(state, unsafe { self.element(start, index) }))
        };
        let mut state = fold_run(state, self.next, self.left);
        // Dividing to find a run is slow, so it is done only once along the next axis out.
        let (shape, strides) = self.whole.axes();
        let (rows, row_stride) =
            self.outer.checked_sub(1).map_or((1, 0), |axis| (shape[axis], strides[axis]));
        let mut run = self.begun;
        while run < self.runs {
            let mut start = offset_at(&shape[..self.outer], strides, run);
            let batch = if run == 0 { rows } else { rows - run % rows };
            for _ in 0..batch.min(self.runs - run) {
                state = fold_run(state, start, self.len_of_run(run));
                start = start.wrapping_add(row_stride);
                run += 1;
            }
        }
        state
    }
}

impl<P: Reference, R: Rank> DoubleEndedIterator for Cursor<P, R> {
    #[inline]
    fn next_back(&mut self) -> Option<P> {
        let (start, index) = if self.begun == self.runs {
            self.left = self.left.checked_sub(1)?;
            (self.next, self.left)
        } else {
            if self.last_len == self.run_len {
                self.last_start = self.start_of_run(self.runs - 1);
            }
            let index = self.last_len - 1;
            self.last_len = if index == 0 { self.run_len } else { index };
            self.runs -= usize::from(index == 0);
            (self.last_start, index)
        };
        // SAFETY: this is the last element that was left, and the lines above have removed it.
        Some(unsafe { self.element(start, index) })
    }
}

impl<P: Reference<Element: Element>, R: Rank> Strided<P, R> {
    /// The view as an operand of a walk.
    #[inline]
    pub(super) fn operand(&self, role: Role) -> Operand<'_> {
        let data = self.first().as_ptr().cast();
        let (shape, strides) = self.axes();
        let dtype = checked_dtype::<P::Element>();
        Operand::new(
            Side { data, offset: 0, dtype, packing: Packing::Padded, shape, strides },
            role,
        )
    }
}

impl<T: Element, R: Rank> Strided<&T, R> {
    #[inline]
    pub(crate) fn map<U: Element>(self, mut f: impl FnMut(T) -> U) -> Result<Tensor> {
        let shape = self.axes().0;
        // SAFETY: the view may be read, and the walk sets every element of the result.
        unsafe {
            Tensor::build_like(shape, None, (checked_dtype::<U>(), Fill::Uninit), |result| {
                let operands = [self.operand(Role::Read), Operand::new(result, Role::Write)];
                Walk::new(shape, &operands, Order::RowMajor).for_each(
                    #[inline(always)]
                    move |at| at.element::<U>(1).write(f(*at.element(0))),
                );
            })
        }
    }

    #[inline]
    pub(crate) fn zip_map<U: Element, V: Element>(
        self,
        other: Strided<&U, impl Rank>,
        mut f: impl FnMut(T, U) -> V,
    ) -> Result<Tensor> {
        let shape = self.axes().0;
        same_shape(shape, other.axes().0)?;
        // SAFETY: both views have this shape and may be read, and the walk sets every element of
        // the result.
        unsafe {
            Tensor::build_like(shape, None, (checked_dtype::<V>(), Fill::Uninit), |result| {
                let result = Operand::new(result, Role::Write);
                let operands = [self.operand(Role::Read), other.operand(Role::Read), result];
                Walk::new(shape, &operands, Order::RowMajor).for_each(
                    #[inline(always)]
                    move |at| at.element::<V>(2).write(f(*at.element(0), *at.element(1))),
                );
            })
        }
    }

    pub(crate) fn to_vec(self) -> Result<Vec<T>> {
        let len = self.len();
        let mut values = Tensor::reserve::<T>(len)?;
        match self.into_slice() {
            Ok(flat) => values.extend_from_slice(flat),
            Err(_) if len < FEW_ELEMENTS => Cursor::new(self).for_each(|value| values.push(*value)),
            Err(_) => {
                let source = self.operand(Role::Read);
                let layout = Layout::new(source.side.shape, None)?;
                let data = values.as_mut_ptr().cast();
                let strides = layout.strides();
                let operands =
                    [source, Operand::new(Side { data, strides, ..source.side }, Role::Write)];
                // SAFETY: the view may be read, and the walk fills the room that was reserved.
                unsafe {
                    Walk::new(layout.shape(), &operands, Order::Any)
                        .for_each(|at| at.element::<T>(1).write(*at.element(0)));
                    values.set_len(len);
                }
            }
        }
        Ok(values)
    }
}

impl<T: Element, R: Rank> Strided<&mut T, R> {
    /// Calls `f` on each element: in row-major order if `in_order`, and else in the fastest order.
    #[inline]
    pub(crate) fn for_each(self, in_order: bool, mut f: impl FnMut(&mut T)) {
        if self.len() < FEW_ELEMENTS {
            return self.iter().for_each(f);
        }
        let order = if in_order { Order::RowMajor } else { Order::Any };
        // SAFETY: the elements are distinct, and only `self` can reach them.
        unsafe {
            Walk::new(self.axes().0, &[self.operand(Role::Update)], order).for_each(
                #[inline(always)]
                move |at| f(&mut *at.element(0)),
            );
        }
    }

    /// Calls `f` on each element and its counterpart in `other`, in row-major order.
    #[inline]
    pub(crate) fn zip_with<U: Element>(
        mut self,
        other: Strided<&U, impl Rank>,
        mut f: impl FnMut(&mut T, U),
    ) -> Result<()> {
        let shape = other.axes().0;
        same_shape(self.axes().0, shape)?;
        if self.len() < FEW_ELEMENTS {
            if let (Ok(ours), Ok(theirs)) = (self.reborrow().into_slice(), other.into_slice()) {
                ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| f(ours, *theirs));
            } else {
                for (mut ours, theirs) in self.rows().zip(other.rows()) {
                    (0..ours.len()).for_each(|index| f(&mut ours[index], theirs[index]));
                }
            }
            return Ok(());
        }
        let operands = [self.operand(Role::Update), other.operand(Role::Read)];
        // SAFETY: both views have this shape. Only `self` can reach its elements, which are
        // distinct, and the other view's elements may be read.
        unsafe {
            Walk::new(shape, &operands, Order::RowMajor).for_each(
                #[inline(always)]
                move |at| f(&mut *at.element(0), *at.element(1)),
            );
        }
        Ok(())
    }
}
