//! Loops that promise no order, and so can run at the speed of memory.
//!
//! | Part | Job |
//! |---|---|
//! | `loops` | the public loops, and their checks on shapes |
//! | `operand` | what a loop takes, and what its closure is given |
//! | `kernel` | joins a closure to the engine's untyped walk |
//! | `slices` | vector levels and wide floats for loops of the user's own |

mod kernel;
mod loops;
mod operand;
mod slices;
#[cfg(test)]
mod tests;

pub use loops::{ParallelZip, Zip};
pub use operand::{Operand, Operands, Widened};
pub use slices::{narrow_slice, vectorize, widen_slice};
