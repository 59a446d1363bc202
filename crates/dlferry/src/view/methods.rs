//! The methods that views, guards and typed arguments all have.
//!
//! They are macros, and not a trait, so that users need not import anything, and so that what a
//! [`View`](crate::View) gives out can outlive the view itself.

/// Defines the methods that read, for a type that is generic over `T` and `R` and has `view(&self)`.
///
/// `T` has the bound that is named, or else `Element`. A method that needs a dtype asks for `Element`
/// itself.
///
/// Results borrow from `self`, unless the long form names other lifetimes. In that form, `elements`
/// is the lifetime of references to elements. `parts` is the lifetime of slices, permutations and
/// the like, and comes with the [`Part`](super::Part) that they are made from.
macro_rules! read_methods {
    ([$($a:lifetime)?] $holder:ty, T: $bound:path, elements: $life:lifetime, parts: $parts:lifetime = |$this:ident| $part:expr) => {
        const _: () = {
            use std::borrow::Cow;
            use std::{fmt, ops};

            use $crate::element::checked_dtype;
            use $crate::tensor::expect_shape;
            use $crate::view::{Lend, same_shape};
            use $crate::{
                Element, IndexFor, Iter, OuterRank, Rank, Result, Rows, Subview, Tensor, View,
            };

            impl<$($a,)? T: $bound, R: Rank> $holder {
                /// The length of each axis.
                #[inline]
                pub fn shape(&self) -> R::Shape<$life> {
                    self.view().0.public_axes().0
                }

                /// The step of each axis, in elements.
                #[inline]
                pub fn strides(&self) -> R::Strides<$life> {
                    self.view().0.public_axes().1
                }

                /// The number of axes.
                #[inline]
                pub fn ndim(&self) -> usize {
                    self.shape().as_ref().len()
                }

                /// The number of elements.
                #[inline]
                pub fn len(&self) -> usize {
                    self.view().0.len()
                }

                /// Whether there are no elements.
                #[inline]
                pub fn is_empty(&self) -> bool {
                    self.len() == 0
                }

                /// Whether the elements are in row-major order with no gaps.
                #[inline]
                pub fn is_contiguous(&self) -> bool {
                    self.as_slice().is_some()
                }

                /// The address of element `[0, 0, ...]`. It dangles if there are no elements.
                #[inline]
                pub fn as_ptr(&self) -> *const T {
                    self.view().0.first().as_ptr()
                }

                /// The element at `index`, or `None` if there is none.
                #[inline]
                pub fn get(&self, index: impl IndexFor<R>) -> Option<&$life T> {
                    self.view().0.get(index)
                }

                /// The elements as one slice, if they are contiguous.
                #[inline]
                pub fn as_slice(&self) -> Option<&$life [T]> {
                    self.view().0.into_slice().ok()
                }

                /// The elements as one slice in the order of their addresses, if they leave no
                /// gaps. The axes may be in any order, such as column-major or channels-last.
                #[inline]
                pub fn as_slice_memory_order(&self) -> Option<&$life [T]> {
                    self.view().0.into_slice_memory_order()
                }

                /// The elements as one row-major slice, which is a copy only if they are not
                /// contiguous.
                ///
                /// # Errors
                /// If memory runs out.
                #[inline]
                pub fn contiguous_slice(&self) -> Result<Cow<$life, [T]>>
                where
                    T: Element,
                {
                    self.as_slice().map_or_else(|| self.to_vec().map(Cow::Owned), |flat| Ok(flat.into()))
                }

                /// A view along the last axis for each index of the other axes, in row-major
                /// order. At rank 0 there is one row of one element.
                #[inline]
                pub fn rows(&self) -> Rows<&$life T, R> {
                    self.view().0.rows()
                }

                /// The elements in row-major order.
                #[inline]
                pub fn iter(&self) -> Iter<&$life T, R> {
                    self.view().0.iter()
                }

                /// A view for each index of the first axis, such as a matrix's rows. At rank 0
                /// there are none.
                #[inline]
                pub fn outer_iter(
                    &self,
                ) -> impl ExactSizeIterator<Item = View<$life, T, R::Inner>>
                + DoubleEndedIterator
                + use<$life, T, R>
                where
                    R: OuterRank,
                {
                    self.view().0.outer()
                }

                /// The elements side by side with those of `other`, in row-major order. `other`
                /// can be a view, a guard or a typed argument.
                ///
                /// # Errors
                /// If the shapes differ.
                #[inline]
                pub fn zip<'b, U: Element, S: Rank>(
                    &self,
                    other: &'b impl Lend<Element = U, Rank = S>,
                ) -> Result<std::iter::Zip<Iter<&$life T, R>, Iter<&'b U, S>>> {
                    let other = other.lend();
                    same_shape(self.shape().as_ref(), other.shape().as_ref())?;
                    Ok(self.iter().zip(other))
                }

                /// A new row-major tensor of the same shape, with `f` of each element, called in
                /// row-major order. If the order does not matter, [`Zip::map`](crate::Zip) is
                /// faster on other layouts.
                ///
                /// # Errors
                /// If memory runs out.
                #[inline]
                pub fn map<U: Element>(&self, f: impl FnMut(T) -> U) -> Result<Tensor>
                where
                    T: Element,
                {
                    self.view().0.map(f)
                }

                /// A new row-major tensor of the same shape, with `f` of each pair of elements,
                /// called in row-major order. `other` can be a view, a guard or a typed argument.
                /// [`Zip`](crate::Zip) also broadcasts, and is faster on other layouts.
                ///
                /// # Errors
                /// If the shapes differ, or memory runs out.
                #[inline]
                pub fn zip_map<U: Element, V: Element>(
                    &self,
                    other: &impl Lend<Element = U>,
                    f: impl FnMut(T, U) -> V,
                ) -> Result<Tensor>
                where
                    T: Element,
                {
                    self.view().0.zip_map(other.lend().0, f)
                }

                /// The elements, copied in row-major order.
                ///
                /// # Errors
                /// If memory runs out, as it may for a large broadcast view.
                pub fn to_vec(&self) -> Result<Vec<T>>
                where
                    T: Element,
                {
                    self.view().0.to_vec()
                }

                /// A tensor of zeros of this shape, with its axes in the same order in memory and
                /// no gaps: an output to fill beside this input. It is row-major if this input is
                /// broadcast.
                ///
                /// # Errors
                /// If memory runs out.
                pub fn zeros_like<U: Element>(&self) -> Result<Tensor> {
                    Tensor::zeros_in_order(self.view().0.axes(), checked_dtype::<U>())
                }

                /// Checks the shape of the argument called `name`.
                ///
                /// # Errors
                /// If it is not `shape`. The error names the argument and both shapes.
                #[inline]
                pub fn expect_shape(&self, name: &str, shape: impl AsRef<[usize]>) -> Result<()> {
                    expect_shape(name, shape.as_ref(), self.shape().as_ref())
                }

                fn part(&self) -> Result<$crate::view::Part<&$parts T, R>> {
                    let $this = self;
                    Ok($part)
                }

                /// The indices of `axis` that are in `range`, without a copy.
                ///
                /// # Errors
                /// If the axis does not exist, or the range is out of bounds.
                pub fn slice(
                    &self,
                    axis: usize,
                    range: impl ops::RangeBounds<usize>,
                ) -> Result<Subview<$parts, T, R>> {
                    self.part()?.slice(axis, range).map(Subview)
                }

                /// The axes reordered, without a copy: axis `i` of the result is axis `axes[i]`.
                ///
                /// # Errors
                /// Unless `axes` names each axis once.
                pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Subview<$parts, T, R>> {
                    self.part()?.permute(axes.as_ref()).map(Subview)
                }

                /// The elements in row-major order under another shape, without a copy. One
                /// length may be -1, for whatever is left.
                ///
                /// # Errors
                /// If the number of elements differs, and with
                /// [`CopyNeeded`](crate::ErrorKind::CopyNeeded) if no strides describe the result.
                pub fn reshape<I: Copy + TryInto<i128>>(
                    &self,
                    shape: impl AsRef<[I]>,
                ) -> Result<Subview<$parts, T>> {
                    self.part()?.reshape(shape.as_ref()).map(Subview)
                }

                /// The elements repeated to fill `shape`, without a copy.
                ///
                /// # Errors
                /// If NumPy's rules of broadcasting do not allow it.
                pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Subview<$parts, T>> {
                    self.part()?.broadcast(shape.as_ref()).map(Subview)
                }
            }

            impl<$($a,)? T: Element, R: Rank> Lend for $holder {
                type Element = T;
                type Rank = R;

                #[inline]
                fn lend(&self) -> View<'_, T, R> {
                    self.view()
                }
            }

            /// Panics if the index is out of bounds, as a slice does.
            impl<$($a,)? T: $bound, R: Rank, I: IndexFor<R>> ops::Index<I> for $holder {
                type Output = T;

                #[inline]
                fn index(&self, index: I) -> &T {
                    self.view().0.at(index)
                }
            }

            impl<'s, $($a,)? T: $bound, R: Rank> IntoIterator for &'s $holder {
                type Item = &'s T;
                type IntoIter = Iter<&'s T, R>;

                #[inline]
                fn into_iter(self) -> Self::IntoIter {
                    self.iter()
                }
            }

            impl<$($a,)? T: Element, R: Rank> fmt::Debug for $holder {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    let elements = self.view().0;
                    let (shape, strides) = elements.axes();
                    write!(f, "view of {}{shape:?} with strides {strides:?}", T::DTYPE)
                }
            }
        };
    };
    ($holder:ty, T: $bound:path) => {
        $crate::view::read_methods!(
            [] $holder, T: $bound,
            elements: '_, parts: '_ = |holder| $crate::view::Part::whole(holder.view().0)?
        );
    };
    ($holder:ty) => {
        $crate::view::read_methods!($holder, T: $crate::Element);
    };
}

/// Defines the methods that write, for a type that is generic over `T` and `R` and has
/// `view_mut(&mut self)`. `without_parts` leaves out `slice_mut`, `permute_mut` and `reshape_mut`.
/// `T` has the bound that is named, or else `Element`.
macro_rules! write_methods {
    (without_parts $holder:ty, T: $bound:path) => {
        const _: () = {
            use $crate::view::{Lend, LendMut, same_shape};
            use $crate::{Element, IndexFor, Iter, OuterRank, Rank, Result, Rows, ViewMut};

            impl<T: $bound, R: Rank> $holder {
                /// The element at `index` to write, or `None` if there is none.
                #[inline]
                pub fn get_mut(&mut self, index: impl IndexFor<R>) -> Option<&mut T> {
                    self.view_mut().0.get(index)
                }

                /// The elements as one mutable slice, if they are contiguous.
                #[inline]
                pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
                    self.view_mut().into_slice()
                }

                /// The elements as one mutable slice in the order of their addresses, if they leave
                /// no gaps. The axes may be in any order, such as column-major or channels-last.
                #[inline]
                pub fn as_mut_slice_memory_order(&mut self) -> Option<&mut [T]> {
                    self.view_mut().0.into_slice_memory_order()
                }

                /// A mutable view along the last axis for each index of the other axes, in
                /// row-major order. The rows can go to different threads.
                #[inline]
                pub fn rows_mut(&mut self) -> Rows<&mut T, R> {
                    self.view_mut().0.rows()
                }

                /// The elements in row-major order, to write.
                #[inline]
                pub fn iter_mut(&mut self) -> Iter<&mut T, R> {
                    self.view_mut().0.iter()
                }

                /// A mutable view for each index of the first axis. At rank 0 there are none. The
                /// views can go to different threads.
                #[inline]
                pub fn outer_iter_mut(
                    &mut self,
                ) -> impl ExactSizeIterator<Item = ViewMut<'_, T, R::Inner>> + DoubleEndedIterator
                where
                    R: OuterRank,
                {
                    self.view_mut().0.outer()
                }

                /// Calls `f` on each element, in row-major order. If the order does not matter,
                /// [`Zip::for_each`](crate::Zip) is faster on other layouts.
                ///
                /// `f` may be given a copy, which is then written back. For the elements' own
                /// addresses, use `iter_mut`.
                #[inline]
                pub fn for_each_mut(&mut self, f: impl FnMut(&mut T))
                where
                    T: Element,
                {
                    self.view_mut().0.for_each(true, f);
                }

                /// Sets every element to `value`.
                #[inline]
                pub fn fill(&mut self, value: T)
                where
                    T: Element,
                {
                    self.view_mut().0.for_each(false, move |element| *element = value);
                }

                /// Calls `f` on each element and its counterpart in `other`, in row-major order, as
                /// `for_each_mut` does. `other` can be a view, a guard or a typed argument.
                /// [`Zip`](crate::Zip) also broadcasts, and is faster on other layouts.
                ///
                /// # Errors
                /// If the shapes differ. Nothing has been written then.
                #[inline]
                pub fn zip_mut_with<U: Element>(
                    &mut self,
                    other: &impl Lend<Element = U>,
                    f: impl FnMut(&mut T, U),
                ) -> Result<()>
                where
                    T: Element,
                {
                    let other = other.lend();
                    // Checked before `view_mut`, so that a refusal does not count as a write.
                    same_shape(self.shape().as_ref(), other.shape().as_ref())?;
                    self.view_mut().0.zip_with(other.0, f)
                }
            }

            impl<T: Element, R: Rank> LendMut for $holder {
                #[inline]
                fn lend_mut(&mut self) -> ViewMut<'_, T, R> {
                    self.view_mut()
                }
            }

            impl<T: $bound, R: Rank, I: IndexFor<R>> std::ops::IndexMut<I> for $holder {
                #[inline]
                fn index_mut(&mut self, index: I) -> &mut T {
                    self.view_mut().0.at(index)
                }
            }

            impl<'s, T: $bound, R: Rank> IntoIterator for &'s mut $holder {
                type Item = &'s mut T;
                type IntoIter = Iter<&'s mut T, R>;

                #[inline]
                fn into_iter(self) -> Self::IntoIter {
                    self.iter_mut()
                }
            }
        };
    };
    ($holder:ty) => {
        $crate::view::write_methods!($holder, T: $crate::Element);
    };
    ($holder:ty, T: $bound:path) => {
        $crate::view::write_methods!(without_parts $holder, T: $bound);

        const _: () = {
            use $crate::view::Part;
            use $crate::{Rank, Result, SubviewMut};

            impl<T: $bound, R: Rank> $holder {
                /// The indices of `axis` that are in `range`, to write.
                pub fn slice_mut(
                    &mut self,
                    axis: usize,
                    range: impl std::ops::RangeBounds<usize>,
                ) -> Result<SubviewMut<'_, T, R>> {
                    Part::whole(self.view_mut().0)?.slice(axis, range).map(SubviewMut)
                }

                /// The axes reordered as by [`permute`](Self::permute), to write.
                pub fn permute_mut(&mut self, axes: impl AsRef<[usize]>) -> Result<SubviewMut<'_, T, R>> {
                    Part::whole(self.view_mut().0)?.permute(axes.as_ref()).map(SubviewMut)
                }

                /// The elements under another shape as by [`reshape`](Self::reshape), to write.
                pub fn reshape_mut<I: Copy + TryInto<i128>>(
                    &mut self,
                    shape: impl AsRef<[I]>,
                ) -> Result<SubviewMut<'_, T>> {
                    Part::whole(self.view_mut().0)?.reshape(shape.as_ref()).map(SubviewMut)
                }
            }
        };
    };
}

pub(crate) use {read_methods, write_methods};
