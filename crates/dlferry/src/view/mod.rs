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

macro_rules! fixed_ranks {
    ($($n:literal $shared:ident $mutable:ident)*) => {$(
        #[doc = concat!("A [`View`] of rank ", $n, ".")]
        pub type $shared<'a, T> = View<'a, T, Fixed<$n>>;
        #[doc = concat!("A [`ViewMut`] of rank ", $n, ".")]
        pub type $mutable<'a, T> = ViewMut<'a, T, Fixed<$n>>;
    )*};
}
fixed_ranks! {
    1 View1 ViewMut1
    2 View2 ViewMut2
    3 View3 ViewMut3
    4 View4 ViewMut4
}

#[inline]
pub(crate) fn same_shape(a: &[usize], b: &[usize]) -> Result<()> {
    if !a.iter().eq(b) {
        bail!(Shape, "expected tensors of one shape, got {a:?} and {b:?}");
    }
    Ok(())
}
