//! What a loop takes, and what its closure is given.

use super::kernel::Lent;
use crate::view::{Lend, LendMut};
use crate::{Element, Rank, View, ViewMut};

/// One operand of a [`Zip`](crate::Zip).
///
/// | Operand | The closure is given |
/// |---|---|
/// | a [`View`]; `&` an argument, a guard, a view, a slice, an array or a `Vec` | `T` |
/// | a [`ViewMut`]; `&mut` any of those that can be written | `&mut T` |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an operand of a loop",
    note = "pass `&x` to read an argument, a guard, a view or a slice, and `&mut x` to write it",
    note = "borrow a `Tensor` first, with `read::<T>()` or `write::<T>()`"
)]
pub trait Operand: sealed::Sealed {
    /// The type that the operand holds.
    type Element: Element;
    /// What the closure is given for each element.
    type Item<'a>;

    #[doc(hidden)]
    type Lent: for<'a> Lent<Item<'a> = Self::Item<'a>>;
    #[doc(hidden)]
    type Rank: Rank;

    /// A look at the shape, which does not count as a write.
    #[doc(hidden)]
    fn peek(&self) -> View<'_, Self::Element, Self::Rank>;
    #[doc(hidden)]
    fn lend(self) -> Self::Lent;
}

/// One [`Operand`], or a tuple of up to six.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither an operand of a loop, nor a tuple of up to six",
    note = "pass `&x` to read an argument, a guard, a view or a slice, and `&mut x` to write it",
    note = "borrow a `Tensor` first, with `read::<T>()` or `write::<T>()`"
)]
pub trait Operands: sealed::Sealed {
    /// The operands as a tuple, even if there is one.
    type Tuple;

    #[doc(hidden)]
    fn into_tuple(self) -> Self::Tuple;
    /// Calls `inspect` with the shape of each operand, and whether it is written.
    #[doc(hidden)]
    fn with_shapes<T>(tuple: &Self::Tuple, inspect: impl FnOnce(&[&[usize]], &[bool]) -> T) -> T;
}

/// An operand whose elements the closure sees in their [wide](crate::Widen) type.
#[derive(Clone, Copy, Debug)]
pub struct Widened<A>(pub(super) A);

mod sealed {
    pub trait Sealed {}
}

impl<T, R: Rank> sealed::Sealed for View<'_, T, R> {}

impl<T: Element, R: Rank> Operand for View<'_, T, R> {
    type Element = T;
    type Item<'a> = T;
    type Lent = Self;
    type Rank = R;

    #[inline]
    fn peek(&self) -> View<'_, T, R> {
        *self
    }

    #[inline]
    fn lend(self) -> Self {
        self
    }
}

impl<T, R: Rank> sealed::Sealed for ViewMut<'_, T, R> {}

impl<T: Element, R: Rank> Operand for ViewMut<'_, T, R> {
    type Element = T;
    type Item<'a> = &'a mut T;
    type Lent = Self;
    type Rank = R;

    #[inline]
    fn peek(&self) -> View<'_, T, R> {
        self.view()
    }

    #[inline]
    fn lend(self) -> Self {
        self
    }
}

impl<H: Lend + ?Sized> sealed::Sealed for &H {}

impl<'h, H: Lend + ?Sized> Operand for &'h H {
    type Element = H::Element;
    type Item<'a> = H::Element;
    type Lent = View<'h, H::Element, H::Rank>;
    type Rank = H::Rank;

    #[inline]
    fn peek(&self) -> View<'_, H::Element, H::Rank> {
        H::lend(self)
    }

    #[inline]
    fn lend(self) -> Self::Lent {
        H::lend(self)
    }
}

impl<H: LendMut + ?Sized> sealed::Sealed for &mut H {}

impl<'h, H: LendMut + ?Sized> Operand for &'h mut H {
    type Element = H::Element;
    type Item<'a> = &'a mut H::Element;
    type Lent = ViewMut<'h, H::Element, H::Rank>;
    type Rank = H::Rank;

    #[inline]
    fn peek(&self) -> View<'_, H::Element, H::Rank> {
        H::lend(self)
    }

    #[inline]
    fn lend(self) -> Self::Lent {
        self.lend_mut()
    }
}

impl<A> sealed::Sealed for Widened<A> {}

impl<A: Operand> Operand for Widened<A>
where
    Widened<A::Lent>: Lent,
{
    type Element = A::Element;
    type Item<'a> = <Widened<A::Lent> as Lent>::Item<'a>;
    type Lent = Widened<A::Lent>;
    type Rank = A::Rank;

    #[inline]
    fn peek(&self) -> View<'_, A::Element, A::Rank> {
        self.0.peek()
    }

    #[inline]
    fn lend(self) -> Self::Lent {
        Widened(self.0.lend())
    }
}

impl<A: Operand> Operands for A {
    type Tuple = (A,);

    #[inline]
    fn into_tuple(self) -> (A,) {
        (self,)
    }

    #[inline]
    fn with_shapes<T>(tuple: &(A,), inspect: impl FnOnce(&[&[usize]], &[bool]) -> T) -> T {
        <(A,)>::with_shapes(tuple, inspect)
    }
}

/// Expands a macro for each number of operands, with a type, a name and an index for each.
macro_rules! for_each_arity {
    ($macro:ident) => {
        $macro!(A a 0);
        $macro!(A a 0, B b 1);
        $macro!(A a 0, B b 1, C c 2);
        $macro!(A a 0, B b 1, C c 2, D d 3);
        $macro!(A a 0, B b 1, C c 2, D d 3, E e 4);
        $macro!(A a 0, B b 1, C c 2, D d 3, E e 4, F f 5);
    };
}
pub(super) use for_each_arity;

macro_rules! operands {
    ($($type:ident $name:ident $index:tt),+) => {
        impl<$($type),+> sealed::Sealed for ($($type,)+) {}

        impl<$($type: Operand),+> Operands for ($($type,)+) {
            type Tuple = Self;

            #[inline]
            fn into_tuple(self) -> Self {
                self
            }

            #[inline]
            fn with_shapes<T>(tuple: &Self, inspect: impl FnOnce(&[&[usize]], &[bool]) -> T) -> T {
                inspect(&[$(tuple.$index.peek().shape().as_ref()),+], &[$($type::Lent::WRITES),+])
            }
        }
    };
}
for_each_arity!(operands);
