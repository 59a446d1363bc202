//! Shapes and strides: pure arithmetic, no pointers.

mod broadcast;
mod dense;
mod extent;
mod sort;
mod transform;

pub(crate) use broadcast::{common_shape, is_broadcast};
pub(crate) use dense::dense_start;
pub(crate) use extent::{Extent, is_contiguous, offset_at, row_major};
pub(crate) use sort::sort_axes;

use crate::error::{Result, bail};

/// The most axes that a tensor can have.
pub(crate) const MAX_RANK: usize = 64;

/// Up to this rank a layout allocates nothing.
const INLINE_RANK: usize = 6;

#[derive(Clone)]
struct Axes<const N: usize> {
    shape: [usize; N],
    strides: [isize; N],
}

impl<const N: usize> Axes<N> {
    const ZERO: Self = Self { shape: [0; N], strides: [0; N] };
}

/// A shape and its strides in elements. Nothing about them is checked here: see [`Extent`].
#[derive(Clone)]
pub struct Layout {
    ndim: usize,
    inline: Axes<INLINE_RANK>,
    spilled: Option<Box<Axes<MAX_RANK>>>,
    /// The strides that axes of length 1 had before measuring replaced them, or 0. No element
    /// depends on them, but PyTorch reads a tensor's memory format from them.
    unit_strides: [u32; INLINE_RANK],
}

impl Layout {
    /// A layout of `ndim` zeroed axes.
    #[inline]
    pub(crate) fn blank(ndim: usize) -> Result<Self> {
        let spilled = if ndim > INLINE_RANK { Some(spill(ndim)?) } else { None };
        Ok(Self { ndim, inline: Axes::ZERO, spilled, unit_strides: [0; INLINE_RANK] })
    }

    /// Whether the layout has allocated nothing.
    #[inline(always)]
    pub(crate) fn is_inline(&self) -> bool {
        self.spilled.is_none()
    }

    /// A layout of the given (length, stride) pairs.
    pub(crate) fn from_axes(axes: impl Iterator<Item = (usize, isize)> + Clone) -> Result<Self> {
        let mut layout = Self::blank(axes.clone().count())?;
        for (axis, (length, stride)) in axes.enumerate() {
            layout.set_axis(axis, length, stride);
        }
        Ok(layout)
    }

    fn set_axis(&mut self, axis: usize, length: usize, stride: isize) {
        let (shape, strides) = self.parts_mut();
        (shape[axis], strides[axis]) = (length, stride);
        self.remember_stride(axis, if length == 1 { stride } else { 0 });
    }

    /// Notes the stride that an axis of length 1 came with, unless it is negative or huge, which
    /// some consumers refuse.
    #[inline]
    fn remember_stride(&mut self, axis: usize, stride: isize) {
        // With one axis there is no order of axes to tell.
        if let Some(slot) = self.unit_strides.get_mut(axis).filter(|_| self.ndim > 1) {
            *slot = stride.try_into().unwrap_or(0);
        }
    }

    /// Notes the strides that the axes of length 1 came with. `unit` of them make one element.
    pub(crate) fn remember_strides(&mut self, given: &[isize], unit: isize) {
        for (axis, &stride) in given.iter().enumerate() {
            if self.shape().get(axis) == Some(&1) && stride % unit == 0 {
                self.remember_stride(axis, stride / unit);
            }
        }
    }

    #[inline]
    pub(crate) fn forget_given_strides(&mut self) {
        self.unit_strides = [0; INLINE_RANK];
    }

    #[inline]
    pub(crate) fn has_given_strides(&self) -> bool {
        self.unit_strides.iter().fold(0, |all, stride| all | stride) != 0
    }

    /// The stride of `axis` as it was given. It differs only on an axis of length 1.
    pub(crate) fn given_stride(&self, axis: usize) -> isize {
        match self.unit_strides.get(axis) {
            Some(&stride @ 1..) => stride as isize,
            _ => self.strides()[axis],
        }
    }

    /// A layout with the given strides, or row-major ones.
    #[inline(always)]
    pub(crate) fn new(shape: &[usize], strides: Option<&[isize]>) -> Result<Self> {
        let mut layout = Self::blank(shape.len())?;
        let (own_shape, own_strides) = layout.parts_mut();
        // A loop, because a call to memcpy costs more than these few words.
        own_shape.iter_mut().zip(shape).for_each(|(own, given)| *own = *given);
        match strides {
            None => row_major(shape, own_strides),
            Some(strides) if strides.len() == shape.len() => own_strides.copy_from_slice(strides),
            Some(strides) => bail!(
                Shape,
                "expected one stride for each axis of shape {shape:?}, got strides {strides:?}"
            ),
        }
        Ok(layout)
    }

    #[inline]
    pub(crate) fn ndim(&self) -> usize {
        self.ndim
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> &[usize] {
        match &self.spilled {
            None => &self.inline.shape[..self.ndim],
            Some(axes) => &axes.shape[..self.ndim],
        }
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[isize] {
        match &self.spilled {
            None => &self.inline.strides[..self.ndim],
            Some(axes) => &axes.strides[..self.ndim],
        }
    }

    #[inline]
    pub(crate) fn parts_mut(&mut self) -> (&mut [usize], &mut [isize]) {
        let ndim = self.ndim;
        match &mut self.spilled {
            None => (&mut self.inline.shape[..ndim], &mut self.inline.strides[..ndim]),
            Some(axes) => (&mut axes.shape[..ndim], &mut axes.strides[..ndim]),
        }
    }

    /// The (length, stride) of each axis.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }
}

#[cold]
fn spill(ndim: usize) -> Result<Box<Axes<MAX_RANK>>> {
    if ndim > MAX_RANK {
        bail!(Shape, "a tensor has at most {MAX_RANK} axes, got {ndim}");
    }
    Ok(Box::new(Axes::ZERO))
}
