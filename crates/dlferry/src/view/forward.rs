//! Gives the methods of views to every type that can lend one.

/// For a type, generic over `T` and `R`, that has `view(&self)`.
macro_rules! forward_reads {
    ($holder:ty) => {
        impl<T: $crate::Element, R: $crate::Rank> $holder {
            /// The length of each axis.
            #[inline]
            pub fn shape(&self) -> R::Shape<'_> {
                self.view().shape()
            }

            /// The step of each axis, in elements.
            #[inline]
            pub fn strides(&self) -> R::Strides<'_> {
                self.view().strides()
            }

            /// The number of axes.
            #[inline]
            pub fn ndim(&self) -> usize {
                self.view().ndim()
            }

            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.view().len()
            }

            /// Whether there are no elements.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.view().is_empty()
            }

            /// Whether the elements are in row-major order with no gaps.
            #[inline]
            pub fn is_contiguous(&self) -> bool {
                self.view().is_contiguous()
            }

            /// The address of element `[0, 0, ...]`. It dangles if there are no elements.
            #[inline]
            pub fn as_ptr(&self) -> *const T {
                self.view().as_ptr()
            }

            /// The element at `index`, or `None` if there is none.
            #[inline]
            pub fn get(&self, index: impl $crate::IndexFor<R>) -> Option<&T> {
                self.view().get(index)
            }

            /// The elements as one slice, if they are contiguous.
            #[inline]
            pub fn as_slice(&self) -> Option<&[T]> {
                self.view().as_slice()
            }

            /// The elements in row-major order.
            #[inline]
            pub fn iter(&self) -> $crate::Iter<'_, T, R> {
                self.view().iter()
            }

            /// As [`View::outer_iter`](crate::View::outer_iter).
            #[inline]
            pub fn outer_iter(
                &self,
            ) -> impl ExactSizeIterator<Item = $crate::View<'_, T, R::Inner>> + DoubleEndedIterator
            where
                R: $crate::OuterRank,
            {
                self.view().outer_iter()
            }

            /// As [`View::zip`](crate::View::zip).
            #[inline]
            pub fn zip<'b, U: $crate::Element>(
                &self,
                other: &'b impl $crate::AsView<U>,
            ) -> $crate::Result<std::iter::Zip<$crate::Iter<'_, T, R>, $crate::Iter<'b, U>>> {
                self.view().zip(other)
            }

            /// As [`View::map`](crate::View::map).
            #[inline]
            pub fn map<U: $crate::Element>(
                &self,
                f: impl FnMut(T) -> U,
            ) -> $crate::Result<$crate::Tensor> {
                self.view().map(f)
            }

            /// As [`View::zip_map`](crate::View::zip_map).
            #[inline]
            pub fn zip_map<U: $crate::Element, V: $crate::Element>(
                &self,
                other: &impl $crate::AsView<U>,
                f: impl FnMut(T, U) -> V,
            ) -> $crate::Result<$crate::Tensor> {
                self.view().zip_map(other, f)
            }

            /// As [`View::to_vec`](crate::View::to_vec).
            pub fn to_vec(&self) -> $crate::Result<Vec<T>> {
                self.view().to_vec()
            }
        }

        /// Panics if the index is out of bounds, as a slice does.
        impl<T: $crate::Element, R: $crate::Rank, I: $crate::IndexFor<R>> std::ops::Index<I>
            for $holder
        {
            type Output = T;

            #[inline]
            fn index(&self, index: I) -> &T {
                self.view().at(index)
            }
        }

        impl<'s, T: $crate::Element, R: $crate::Rank> IntoIterator for &'s $holder {
            type Item = &'s T;
            type IntoIter = $crate::Iter<'s, T, R>;

            #[inline]
            fn into_iter(self) -> Self::IntoIter {
                self.iter()
            }
        }

        impl<T: $crate::Element, R: $crate::Rank> std::fmt::Debug for $holder {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.view().fmt(f)
            }
        }
    };
}

/// For a type, generic over `T` and `R`, that has `view_mut(&mut self)`.
macro_rules! forward_writes {
    ($holder:ty) => {
        impl<T: $crate::Element, R: $crate::Rank> $holder {
            /// The element at `index`, or `None` if there is none.
            #[inline]
            pub fn get_mut(&mut self, index: impl $crate::IndexFor<R>) -> Option<&mut T> {
                self.view_mut().into_element(index)
            }

            /// The elements as one slice, if they are contiguous.
            #[inline]
            pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
                self.view_mut().into_slice()
            }

            /// The elements in row-major order.
            #[inline]
            pub fn iter_mut(&mut self) -> $crate::IterMut<'_, T, R> {
                self.view_mut().into_iter()
            }

            /// A view for each index of the first axis; none at rank 0. They are disjoint,
            /// and can go to different threads.
            #[inline]
            pub fn outer_iter_mut(
                &mut self,
            ) -> impl ExactSizeIterator<Item = $crate::ViewMut<'_, T, R::Inner>> + DoubleEndedIterator
            where
                R: $crate::OuterRank,
            {
                self.view_mut().into_outer_iter()
            }

            /// Calls `f` on each element, in row-major order.
            #[inline]
            pub fn for_each_mut(&mut self, f: impl FnMut(&mut T)) {
                self.iter_mut().for_each(f);
            }

            /// Sets every element to `value`.
            #[inline]
            pub fn fill(&mut self, value: T) {
                self.for_each_mut(|element| *element = value);
            }

            /// Calls `f` on each element and its counterpart in `other`, in row-major order.
            ///
            /// # Errors
            /// If the shapes differ. Nothing has been written then.
            #[inline]
            pub fn zip_mut_with<U: $crate::Element>(
                &mut self,
                other: &impl $crate::AsView<U>,
                f: impl FnMut(&mut T, U),
            ) -> $crate::Result<()> {
                let other = other.as_view();
                // Checked first too, so that a refusal does not count as a write.
                $crate::view::same_shape(self.shape().as_ref(), other.shape())?;
                self.view_mut().into_pairs(other, f)
            }
        }

        impl<T: $crate::Element, R: $crate::Rank, I: $crate::IndexFor<R>> std::ops::IndexMut<I> for $holder {
            #[inline]
            fn index_mut(&mut self, index: I) -> &mut T {
                self.view_mut().into_at(index)
            }
        }

        impl<'s, T: $crate::Element, R: $crate::Rank> IntoIterator for &'s mut $holder {
            type Item = &'s mut T;
            type IntoIter = $crate::IterMut<'s, T, R>;

            #[inline]
            fn into_iter(self) -> Self::IntoIter {
                self.iter_mut()
            }
        }
    };
}

pub(crate) use {forward_reads, forward_writes};
