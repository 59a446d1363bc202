//! Views of a core, for a GPU. A core is always row-major, so these are a slice with a shape. They have the
//! methods of dlferry's views that read and write elements.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::ops::{Index, IndexMut};
use core::slice;

use crate::launch::MOST_VIEW_AXES;
use crate::lend::{Container, Outline, Parameter, Source};
use crate::row::Context;

/// The shape of a view with `N` axes.
#[derive(Clone, Copy)]
pub struct Fixed<const N: usize>([usize; N]);

#[derive(Clone, Copy)]
pub struct View<'a, T, R> {
    values: &'a [T],
    shape: R,
}

pub struct ViewMut<'a, T, R> {
    values: &'a mut [T],
    shape: R,
}

macro_rules! aliases {
    ($($rank:literal $view:ident $written:ident),*) => {$(
        pub type $view<'a, T> = View<'a, T, Fixed<$rank>>;
        pub type $written<'a, T> = ViewMut<'a, T, Fixed<$rank>>;
    )*};
}
aliases!(1 View1 ViewMut1, 2 View2 ViewMut2, 3 View3 ViewMut3, 4 View4 ViewMut4);

/// An array of indices, or a plain index for one axis.
pub trait IndexFor<const N: usize> {
    fn indices(self) -> [usize; N];
}

impl<const N: usize> IndexFor<N> for [usize; N] {
    #[inline(always)]
    fn indices(self) -> Self {
        self
    }
}

impl IndexFor<1> for usize {
    #[inline(always)]
    fn indices(self) -> [usize; 1] {
        [self]
    }
}

impl<const N: usize> Fixed<N> {
    /// An element's place in the slice. It is past the end if any index is out of bounds.
    #[inline(always)]
    fn offset(self, index: impl IndexFor<N>) -> usize {
        let mut offset = 0_usize;
        for (index, len) in index.indices().into_iter().zip(self.0) {
            if index >= len {
                return usize::MAX;
            }
            offset = offset * len + index;
        }
        offset
    }

    /// The number of rows, and the length of each.
    #[inline(always)]
    fn rows(self) -> (usize, usize) {
        (self.0[..N - 1].iter().product(), self.0[N - 1])
    }
}

macro_rules! views {
    ($($view:ident<$life:lifetime> $is_written:literal $access:ident;)*) => {$(
        impl<'a, T: Copy, const N: usize> $view<'a, T, Fixed<N>> {
            pub fn shape(&self) -> [usize; N] {
                self.shape.0
            }

            pub fn ndim(&self) -> usize {
                N
            }

            pub fn len(&self) -> usize {
                self.values.len()
            }

            pub fn is_empty(&self) -> bool {
                self.values.is_empty()
            }

            pub fn get(&self, index: impl IndexFor<N>) -> Option<&$life T> {
                self.values.get(self.shape.offset(index))
            }

            pub fn as_slice(&self) -> Option<&$life [T]> {
                Some(self.values)
            }

            pub fn iter(&self) -> slice::Iter<$life, T> {
                self.values.iter()
            }

            pub fn view(&self) -> View<'_, T, Fixed<N>> {
                View { values: self.values, shape: self.shape }
            }

            pub fn rows(&self) -> impl ExactSizeIterator<Item = View1<$life, T>> + DoubleEndedIterator {
                let (count, len) = self.shape.rows();
                let values: &[T] = self.values;
                (0..count).map(move |row| View { values: &values[row * len..][..len], shape: Fixed([len]) })
            }
        }

        impl<T, const N: usize, I: IndexFor<N>> Index<I> for $view<'_, T, Fixed<N>> {
            type Output = T;

            #[inline(always)]
            #[track_caller]
            fn index(&self, index: I) -> &T {
                &self.values[self.shape.offset(index)]
            }
        }

        impl<'s, T, const N: usize> IntoIterator for &'s $view<'_, T, Fixed<N>> {
            type Item = &'s T;
            type IntoIter = slice::Iter<'s, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.values.iter()
            }
        }

        // SAFETY: it reads or zeroes the whole core, as its outline says.
        unsafe impl<E: Copy + 'static, const N: usize> Parameter for $view<'_, E, Fixed<N>> {
            type Element = E;
            const OUTLINE: Outline = {
                assert!(N <= MOST_VIEW_AXES, "on a GPU, a view has at most four axes");
                Outline::of::<E>(Container::View { rank: N }, $is_written)
            };
            type Lent<'a> = $view<'a, E, Fixed<N>>;

            #[inline(always)]
            unsafe fn lend<'a>(source: Source<'a>, _: &'a Cell<bool>, _: Context<'a>) -> Self::Lent<'a> {
                let shape = Fixed(core::array::from_fn(|axis| source.shape[axis]));
                // SAFETY: the source suits the parameter, so its plane holds the core as it is.
                $view { values: unsafe { source.$access(source.len) }, shape }
            }
        }
    )*};
}

views! {
    View<'a> false read;
    ViewMut<'_> true write;
}

impl<'a, T: Copy, const N: usize> ViewMut<'a, T, Fixed<N>> {
    pub fn get_mut(&mut self, index: impl IndexFor<N>) -> Option<&mut T> {
        self.values.get_mut(self.shape.offset(index))
    }

    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        Some(self.values)
    }

    pub fn into_slice(self) -> Option<&'a mut [T]> {
        Some(self.values)
    }

    pub fn iter_mut(&mut self) -> slice::IterMut<'_, T> {
        self.values.iter_mut()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T, Fixed<N>> {
        ViewMut { values: self.values, shape: self.shape }
    }

    pub fn fill(&mut self, value: T) {
        self.values.fill(value);
    }

    pub fn rows_mut(&mut self) -> impl ExactSizeIterator<Item = ViewMut1<'_, T>> {
        let (count, len) = self.shape.rows();
        let mut rest = &mut *self.values;
        (0..count).map(move |_| {
            let values;
            (values, rest) = core::mem::take(&mut rest).split_at_mut(len);
            ViewMut { values, shape: Fixed([len]) }
        })
    }
}

impl<T, const N: usize, I: IndexFor<N>> IndexMut<I> for ViewMut<'_, T, Fixed<N>> {
    #[inline(always)]
    #[track_caller]
    fn index_mut(&mut self, index: I) -> &mut T {
        &mut self.values[self.shape.offset(index)]
    }
}

impl<'a, T, const N: usize> IntoIterator for View<'a, T, Fixed<N>> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}

impl<'a, T, const N: usize> IntoIterator for ViewMut<'a, T, Fixed<N>> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter_mut()
    }
}
