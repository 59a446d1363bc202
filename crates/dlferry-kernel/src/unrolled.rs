//! Loops that are written out, so that the index is a constant and a step that has nothing to do is
//! never compiled.

/// The most steps of such a loop, and so the most parameters of a function and slots of a number.
pub const MOST: usize = 16;

/// Runs `$body` with the constant `$index` at each number below the constant `$count`.
macro_rules! unrolled {
    ($index:ident in 0..$count:expr => $body:expr) => {{
        $crate::unrolled::unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }};
    ($index:ident, $count:expr, $body:expr, $($step:literal)*) => {$(
        if const { $step < $count } {
            const $index: usize = $step;
            $body;
        }
    )*};
}
pub(crate) use unrolled;
