//! What can stand for a view without naming its element type, as a loop's operands must.

use super::{Fixed, Rank, Strided, View, ViewMut};
use crate::Element;

/// A holder of elements that can be read.
///
/// Users cannot name this trait, so they cannot implement it. Loops rely on that: they check the
/// shape of one lent view, and then run on another.
pub trait Lend {
    type Element: Element;
    type Rank: Rank;

    fn lend(&self) -> View<'_, Self::Element, Self::Rank>;
}

/// A holder of elements that can be written.
pub trait LendMut: Lend {
    fn lend_mut(&mut self) -> ViewMut<'_, Self::Element, Self::Rank>;
}

macro_rules! lend_as_slice {
    ($([$($generics:tt)*] $holder:ty),*) => {$(
        impl<T: Element, $($generics)*> Lend for $holder {
            type Element = T;
            type Rank = Fixed<1>;

            #[inline]
            fn lend(&self) -> View<'_, T, Fixed<1>> {
                View(Strided::of_slice(&self[..]))
            }
        }

        impl<T: Element, $($generics)*> LendMut for $holder {
            #[inline]
            fn lend_mut(&mut self) -> ViewMut<'_, T, Fixed<1>> {
                ViewMut(Strided::of_slice(&mut self[..]))
            }
        }
    )*};
}

lend_as_slice!([] [T], [] Vec<T>, [const N: usize] [T; N]);
