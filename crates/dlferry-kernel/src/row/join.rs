//! The ways in which a row's elements are combined.

use crate::Number;

/// How elements are combined.
#[derive(PartialEq)]
pub enum Joining {
    Sum,
    Max,
    Min,
}

pub trait Join {
    const KIND: Joining;

    fn identity<T: Number>() -> T;
    fn join<T: Number>(a: T, b: T) -> T;
}

pub struct Sum;
pub struct Extreme<const IS_MAX: bool>;

impl Join for Sum {
    const KIND: Joining = Joining::Sum;

    #[inline(always)]
    fn identity<T: Number>() -> T {
        T::ZERO
    }

    #[inline(always)]
    fn join<T: Number>(a: T, b: T) -> T {
        a + b
    }
}

impl<const IS_MAX: bool> Join for Extreme<IS_MAX> {
    const KIND: Joining = if IS_MAX { Joining::Max } else { Joining::Min };

    #[inline(always)]
    fn identity<T: Number>() -> T {
        if IS_MAX { T::NEG_INFINITY } else { T::INFINITY }
    }

    /// A NaN wins. Only the first comparison waits for `a`, which is the running total.
    #[inline(always)]
    fn join<T: Number>(a: T, b: T) -> T {
        let is_better = if IS_MAX { b > a } else { b < a };
        let better = if is_better { b } else { a };
        if b.is_nan() { b } else { better }
    }
}
