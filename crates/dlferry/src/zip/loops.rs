//! The public loops, and their checks on shapes.

use std::fmt;

use super::kernel::{Loop, Settings};
use super::operand::{Operand, Operands, Widened, for_each_arity};
use crate::engine::Level;
use crate::error::{Result, bail};
use crate::layout::common_shape;
use crate::{Element, Tensor, Widen};

/// A loop over one to six [operands](Operand), broadcast together as in NumPy, in whatever order
/// is fastest for their layouts.
///
/// ```
/// use dlferry::{Tensor, Zip};
///
/// let x = Tensor::from_vec([2, 2], vec![1.0_f32, 2.0, 3.0, 4.0])?;
/// let mut x = x.write::<f32>()?;
///
/// Zip::new((&mut x, &[10.0, 100.0]))?.for_each(|x, scale| *x *= scale);
/// let halves = Zip::new(&x)?.map(|x| x / 2.0)?;
/// let sum = Zip::new(&x)?.reduce(0.0, f64::from, |a, b| a + b);
///
/// assert_eq!((halves.to_vec::<f32>()?, sum), (vec![5.0, 100.0, 15.0, 200.0], 640.0));
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// The closure takes one argument for each operand, and is called once for each index. It is
/// inlined into a loop for the processor's vector instructions, which are chosen at run time.
/// The compiler will not inline a long closure, or a long function that it calls, unless that is
/// marked `#[inline(always)]`.
///
/// A `&mut T` may point to a copy of the element, which is then written back. Floats are rounded
/// to nearest and keep their subnormals, whatever mode the calling thread is in.
///
/// If the closure panics, the panic reaches the caller, and a result that was being made is
/// dropped. Each element of a written operand is then either as it was or as the closure left it.
///
/// The methods are the same for each number of operands.
#[must_use = "a Zip does nothing until map, for_each or reduce is called"]
pub struct Zip<O> {
    operands: O,
    settings: Settings,
}

/// A [`Zip`] that shares large loops between threads, from [`Zip::parallel`].
///
/// They are the threads of [`set_num_threads`](crate::set_num_threads), so without the `rayon`
/// feature there is only the caller's. The results do not depend on their number.
#[must_use = "a ParallelZip does nothing until map, for_each or reduce is called"]
pub struct ParallelZip<O>(Zip<O>);

impl<O> Zip<O> {
    /// A loop over one operand or a tuple of them.
    ///
    /// # Errors
    /// If the shapes do not broadcast, or an operand that is written would have to. Nothing has
    /// been written then. Also if `DLFERRY_SIMD` names no vector level of this processor.
    #[inline]
    pub fn new<I: Operands<Tuple = O>>(operands: I) -> Result<Self> {
        let operands = operands.into_tuple();
        let shape = I::with_shapes(&operands, |shapes, written| {
            let alike = shapes[1..].iter().all(|shape| shape.iter().eq(shapes[0]));
            if alike { Ok(None) } else { broadcast(shapes, written).map(Some) }
        })?;
        let settings = Settings { shape, level: Level::current()?, row_major: false };
        Ok(Self { operands, settings })
    }

    /// Makes the result of `map` or `map_narrowed` row-major, whatever the operands' layouts.
    ///
    /// ```
    /// let pixels = dlferry::View::from_slice([2, 3], &[1_u8, 2, 3, 4, 5, 6])?;
    /// let planes = dlferry::Zip::new(&pixels.permute([1, 0])?)?.row_major_result().map(f32::from)?;
    /// assert_eq!(planes.read::<f32>()?.as_slice(), Some(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0][..]));
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn row_major_result(mut self) -> Self {
        self.settings.row_major = true;
        self
    }

    /// Lets the loop use several threads, if it has at least 65,536 elements.
    ///
    /// ```
    /// let mut values = vec![2.0_f32; 100_000];
    /// dlferry::Zip::new(&mut values)?.parallel().for_each(|v| *v = v.powf(3.0));
    /// assert!(values.iter().all(|&v| v == 8.0));
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    #[inline]
    pub fn parallel(self) -> ParallelZip<O> {
        ParallelZip(self)
    }

    #[cfg(test)]
    pub(super) fn at_level(mut self, level: Level) -> Self {
        self.settings.level = level;
        self
    }
}

impl<O> ParallelZip<O> {
    /// Makes the result of `map` or `map_narrowed` row-major, whatever the operands' layouts.
    #[inline]
    pub fn row_major_result(self) -> Self {
        Self(self.0.row_major_result())
    }
}

fn broadcast(shapes: &[&[usize]], written: &[bool]) -> Result<Vec<usize>> {
    let common = common_shape(shapes)?;
    match shapes.iter().zip(written).find(|(shape, written)| **written && **shape != common) {
        Some((shape, _)) => bail!(
            Shape,
            "cannot write to shape {shape:?} in a loop over shape {common:?}: a destination is \
             never broadcast, so it must have the loop's shape"
        ),
        None => Ok(common),
    }
}

impl<O> fmt::Debug for Zip<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Zip").finish_non_exhaustive()
    }
}

impl<O> fmt::Debug for ParallelZip<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParallelZip").finish_non_exhaustive()
    }
}

// Each closure is wrapped in one that takes a tuple, and that must not stand in the way of
// inlining.
macro_rules! loops {
    ($($type:ident $name:ident $index:tt),+) => {
        impl<$($type: Operand),+> Zip<($($type,)+)> {
            /// Shows the closure each element in its [wide](Widen) type. The floats of 8 and 16
            /// bits are converted a block at a time, and those that are written are rounded once.
            #[inline]
            pub fn widened(self) -> Zip<($(Widened<$type>,)+)>
            where
                $($type::Element: Widen),+
            {
                Zip { operands: ($(Widened(self.operands.$index),)+), settings: self.settings }
            }

            /// Calls `each` for every index.
            #[inline]
            pub fn for_each(self, mut each: impl FnMut($($type::Item<'_>),+)) {
                self.lend().for_each(#[inline(always)] move |($($name,)+)| each($($name),+));
            }

            /// A new tensor of what `each` returns. Its axes lie in memory as those of the first
            /// operand that is not broadcast do, or else in row-major order, and it has no gaps.
            ///
            /// # Errors
            /// If memory runs out.
            #[inline]
            pub fn map<U: Element>(
                self,
                mut each: impl FnMut($($type::Item<'_>),+) -> U,
            ) -> Result<Tensor> {
                self.lend().map::<U, U>(#[inline(always)] move |($($name,)+)| each($($name),+))
            }

            /// `map` to a tensor of `U` from values of its [wide](Widen) type, which are rounded a
            /// block at a time.
            ///
            /// # Errors
            /// If memory runs out.
            #[inline]
            pub fn map_narrowed<U: Widen>(
                self,
                mut each: impl FnMut($($type::Item<'_>),+) -> U::Wide,
            ) -> Result<Tensor> {
                self.lend().map::<U, _>(#[inline(always)] move |($($name,)+)| each($($name),+))
            }

            /// Combines what `each` returns for every index, in any order and grouping. `identity`
            /// starts each of many partial results, so combining with it must change nothing.
            ///
            /// The values are combined in small blocks, and the blocks in pairs. So the error of
            /// a sum of floats hardly grows with its length, whatever the layouts.
            #[inline]
            pub fn reduce<S: Copy>(
                self,
                identity: S,
                mut each: impl FnMut($($type::Item<'_>),+) -> S,
                combine: impl Fn(S, S) -> S,
            ) -> S {
                self.lend().reduce(
                    identity,
                    #[inline(always)] move |($($name,)+)| each($($name),+),
                    combine,
                )
            }

            #[inline(always)]
            fn lend(self) -> Loop<($($type::Lent,)+)> {
                Loop { lent: ($(self.operands.$index.lend(),)+), settings: self.settings }
            }
        }

        impl<$($type: Operand),+> ParallelZip<($($type,)+)> {
            /// Shows the closure each element in its [wide](Widen) type.
            #[inline]
            pub fn widened(self) -> ParallelZip<($(Widened<$type>,)+)>
            where
                $($type::Element: Widen),+
            {
                ParallelZip(self.0.widened())
            }

            /// Calls `each` for every index, on any of the threads.
            #[inline]
            pub fn for_each(self, each: impl Fn($($type::Item<'_>),+) + Sync) {
                self.0.lend().for_each_on_threads(
                    #[inline(always)] move |($($name,)+)| each($($name),+),
                );
            }

            /// A new tensor of what `each` returns, laid out as by the `map` of a [`Zip`].
            ///
            /// # Errors
            /// If memory runs out.
            #[inline]
            pub fn map<U: Element>(
                self,
                each: impl Fn($($type::Item<'_>),+) -> U + Sync,
            ) -> Result<Tensor> {
                self.0.lend().map_on_threads::<U, U>(
                    #[inline(always)] move |($($name,)+)| each($($name),+),
                )
            }

            /// A new tensor of `U`, from values of its [wide](Widen) type that `each` returns.
            ///
            /// # Errors
            /// If memory runs out.
            #[inline]
            pub fn map_narrowed<U: Widen>(
                self,
                each: impl Fn($($type::Item<'_>),+) -> U::Wide + Sync,
            ) -> Result<Tensor> {
                self.0.lend().map_on_threads::<U, _>(
                    #[inline(always)] move |($($name,)+)| each($($name),+),
                )
            }

            /// Combines what `each` returns for every index, starting each partial result from
            /// `identity`. It may group the values differently from the `reduce` of a [`Zip`].
            #[inline]
            pub fn reduce<S: Copy + Send + Sync>(
                self,
                identity: S,
                each: impl Fn($($type::Item<'_>),+) -> S + Sync,
                combine: impl Fn(S, S) -> S + Sync,
            ) -> S {
                self.0.lend().reduce_on_threads(
                    identity,
                    #[inline(always)] move |($($name,)+)| each($($name),+),
                    combine,
                )
            }
        }
    };
}
for_each_arity!(loops);
