//! Gives the methods of views to every type that can lend one.

/// For a type, generic over `T` and `R`, that has `view(&self)`.
macro_rules! forward_reads {
    (without_subviews $holder:ty) => {
        impl<T: $crate::Element, R: $crate::Rank> $crate::view::Lend for $holder {
            type Element = T;
            type Rank = R;

            #[inline]
            fn lend(&self) -> $crate::View<'_, T, R> {
                self.view()
            }
        }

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

            /// As [`View::as_slice_memory_order`](crate::View::as_slice_memory_order).
            #[inline]
            pub fn as_slice_memory_order(&self) -> Option<&[T]> {
                self.view().as_slice_memory_order()
            }

            /// As [`View::contiguous_slice`](crate::View::contiguous_slice).
            #[inline]
            pub fn contiguous_slice(&self) -> $crate::Result<std::borrow::Cow<'_, [T]>> {
                self.view().contiguous_slice()
            }

            /// As [`View::rows`](crate::View::rows).
            #[inline]
            pub fn rows(&self) -> $crate::Rows<'_, T, R> {
                self.view().rows()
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

            /// As [`View::zeros_like`](crate::View::zeros_like).
            pub fn zeros_like<U: $crate::Element>(&self) -> $crate::Result<$crate::Tensor> {
                self.view().zeros_like::<U>()
            }

            /// As [`Tensor::expect_shape`](crate::Tensor::expect_shape).
            #[inline]
            pub fn expect_shape(&self, name: &str, shape: impl AsRef<[usize]>) -> $crate::Result<()> {
                self.view().expect_shape(name, shape)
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
    ($holder:ty) => {
        $crate::view::forward_reads!(without_subviews $holder);

        impl<T: $crate::Element, R: $crate::Rank> $holder {
            /// As [`View::slice`](crate::View::slice).
            pub fn slice(
                &self,
                axis: usize,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::Subview<'_, T, R>> {
                self.view().slice(axis, range)
            }

            /// As [`View::permute`](crate::View::permute).
            pub fn permute(
                &self,
                axes: impl AsRef<[usize]>,
            ) -> $crate::Result<$crate::Subview<'_, T, R>> {
                self.view().permute(axes)
            }

            /// As [`View::reshape`](crate::View::reshape).
            pub fn reshape<I: Copy + TryInto<i128>>(
                &self,
                shape: impl AsRef<[I]>,
            ) -> $crate::Result<$crate::Subview<'_, T>> {
                self.view().reshape(shape)
            }

            /// As [`View::broadcast`](crate::View::broadcast).
            pub fn broadcast(
                &self,
                shape: impl AsRef<[usize]>,
            ) -> $crate::Result<$crate::Subview<'_, T>> {
                self.view().broadcast(shape)
            }
        }
    };
}

/// For a type, generic over `T` and `R`, that has `view_mut(&mut self)`.
macro_rules! forward_writes {
    (without_subviews $holder:ty) => {
        impl<T: $crate::Element, R: $crate::Rank> $crate::view::LendMut for $holder {
            #[inline]
            fn lend_mut(&mut self) -> $crate::ViewMut<'_, T, R> {
                self.view_mut()
            }
        }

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

            /// [`View::as_slice_memory_order`](crate::View::as_slice_memory_order), to write.
            #[inline]
            pub fn as_mut_slice_memory_order(&mut self) -> Option<&mut [T]> {
                self.view_mut().into_slice_memory_order()
            }

            /// [`View::rows`](crate::View::rows), to write. They can go to different threads.
            #[inline]
            pub fn rows_mut(&mut self) -> $crate::RowsMut<'_, T, R> {
                self.view_mut().into_rows()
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

            /// Calls `f` on each element, in row-major order. If the order does not matter,
            /// [`Zip::for_each`](crate::Zip) is faster on other layouts.
            ///
            /// `f` may be given a copy, which is then written back. For the elements' own
            /// addresses, use `iter_mut`.
            #[inline]
            pub fn for_each_mut(&mut self, f: impl FnMut(&mut T)) {
                self.view_mut().into_each($crate::engine::sweep::Order::RowMajor, f);
            }

            /// Sets every element to `value`.
            #[inline]
            pub fn fill(&mut self, value: T) {
                let order = $crate::engine::sweep::Order::Any;
                self.view_mut().into_each(order, move |element| *element = value);
            }

            /// Calls `f` on each element and its counterpart in `other`, in row-major order, as
            /// `for_each_mut` does. [`Zip`](crate::Zip) also broadcasts, and is faster on other
            /// layouts.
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
    ($holder:ty) => {
        $crate::view::forward_writes!(without_subviews $holder);

        impl<T: $crate::Element, R: $crate::Rank> $holder {
            /// [`View::slice`](crate::View::slice), to write.
            pub fn slice_mut(
                &mut self,
                axis: usize,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::SubviewMut<'_, T, R>> {
                $crate::SubviewMut::whole(self.view_mut())?.slice_mut(axis, range)
            }

            /// [`View::permute`](crate::View::permute), to write.
            pub fn permute_mut(
                &mut self,
                axes: impl AsRef<[usize]>,
            ) -> $crate::Result<$crate::SubviewMut<'_, T, R>> {
                $crate::SubviewMut::whole(self.view_mut())?.permute_mut(axes)
            }

            /// [`View::reshape`](crate::View::reshape), to write.
            pub fn reshape_mut<I: Copy + TryInto<i128>>(
                &mut self,
                shape: impl AsRef<[I]>,
            ) -> $crate::Result<$crate::SubviewMut<'_, T>> {
                $crate::SubviewMut::whole(self.view_mut())?.reshape_mut(shape)
            }
        }
    };
}

pub(crate) use {forward_reads, forward_writes};
