//! Rows as rayon's parallel iterators.

use rayon::iter::plumbing::{Consumer, Producer, ProducerCallback, UnindexedConsumer, bridge};
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

use super::{Fixed, Rank, Reference, Rows};

/// [`Rows`] as an indexed parallel iterator. It runs in the rayon pool that it is
/// used from, not on the threads of [`set_num_threads`](crate::set_num_threads).
///
/// ```
/// use rayon::prelude::*;
///
/// let matrix = dlferry::Tensor::full([3, 2], 0_u32)?;
/// let mut elements = matrix.write::<u32>()?;
/// elements.rows_mut().into_par_iter().zip(1..4).for_each(|(mut row, n)| row.fill(n));
/// assert_eq!(elements.to_vec()?, [1, 1, 2, 2, 3, 3]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ParallelRows<I>(I);

impl<P: Reference<View<Fixed<1>>: Send> + Send, R: Rank> IntoParallelIterator for Rows<P, R> {
    type Item = <Self as Iterator>::Item;
    type Iter = ParallelRows<Self>;

    fn into_par_iter(self) -> Self::Iter {
        ParallelRows(self)
    }
}

impl<P: Reference<View<Fixed<1>>: Send> + Send, R: Rank> ParallelIterator
    for ParallelRows<Rows<P, R>>
{
    type Item = P::View<Fixed<1>>;

    fn drive_unindexed<C: UnindexedConsumer<Self::Item>>(self, consumer: C) -> C::Result {
        bridge(self, consumer)
    }

    fn opt_len(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

impl<P: Reference<View<Fixed<1>>: Send> + Send, R: Rank> IndexedParallelIterator
    for ParallelRows<Rows<P, R>>
{
    fn len(&self) -> usize {
        self.0.len()
    }

    fn drive<C: Consumer<Self::Item>>(self, consumer: C) -> C::Result {
        bridge(self, consumer)
    }

    fn with_producer<C: ProducerCallback<Self::Item>>(self, callback: C) -> C::Output {
        callback.callback(self)
    }
}

#[doc(hidden)]
impl<P: Reference<View<Fixed<1>>: Send> + Send, R: Rank> Producer for ParallelRows<Rows<P, R>> {
    type Item = P::View<Fixed<1>>;
    type IntoIter = Rows<P, R>;

    fn into_iter(self) -> Rows<P, R> {
        self.0
    }

    fn split_at(self, index: usize) -> (Self, Self) {
        let (front, back) = self.0.split_at(index);
        (Self(front), Self(back))
    }
}
