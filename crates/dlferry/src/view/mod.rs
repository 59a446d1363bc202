//! Typed access to host memory.
//!
//! | File | Holds |
//! |---|---|
//! | `strided` | [`Strided`], a reference with a shape and strides, which is inside every view |
//! | `part`, `claimed` | the two owners of a shape and strides that can lend a `Strided` |
//! | `walk` | visiting every element of a `Strided` |
//! | `views`, `guard`, `iter`, `parallel` | the public types, which need no `unsafe` of their own |
//! | `methods` | the methods that all the public types share |

mod claimed;
mod guard;
mod iter;
mod lend;
mod methods;
#[cfg(feature = "rayon")]
mod parallel;
mod part;
mod rank;
mod strided;
mod views;
mod walk;

pub(crate) use claimed::Claimed;
pub use guard::{ReadGuard, WriteGuard};
pub use iter::Iter;
pub(crate) use lend::{Lend, LendMut};
pub(crate) use methods::{read_methods, write_methods};
#[cfg(feature = "rayon")]
pub use parallel::ParallelRows;
pub(crate) use part::Part;
pub use rank::{AnyRank, Fixed, IndexFor, OuterRank, Rank};
pub use strided::Rows;
pub(crate) use strided::{Reference, Strided};
pub use views::{Subview, SubviewMut, View, ViewMut};

use crate::error::{Result, bail};

/// A [`View`] with one axis.
pub type View1<'a, T> = View<'a, T, Fixed<1>>;
/// A [`View`] with two axes.
pub type View2<'a, T> = View<'a, T, Fixed<2>>;
/// A [`View`] with three axes.
pub type View3<'a, T> = View<'a, T, Fixed<3>>;
/// A [`View`] with four axes.
pub type View4<'a, T> = View<'a, T, Fixed<4>>;
/// A [`ViewMut`] with one axis.
pub type ViewMut1<'a, T> = ViewMut<'a, T, Fixed<1>>;
/// A [`ViewMut`] with two axes.
pub type ViewMut2<'a, T> = ViewMut<'a, T, Fixed<2>>;
/// A [`ViewMut`] with three axes.
pub type ViewMut3<'a, T> = ViewMut<'a, T, Fixed<3>>;
/// A [`ViewMut`] with four axes.
pub type ViewMut4<'a, T> = ViewMut<'a, T, Fixed<4>>;

#[inline]
pub(crate) fn same_shape(a: &[usize], b: &[usize]) -> Result<()> {
    if !a.iter().eq(b) {
        bail!(Shape, "expected tensors of one shape, got {a:?} and {b:?}");
    }
    Ok(())
}
