//! Derivatives from a function itself.
//!
//! | Part | Job |
//! |---|---|
//! | `tracked` | a number with its slopes, and the rule for each function |
//! | `slots` | slopes against a few values that are known in advance |
//! | `storage` | how such a number is read, written and reduced |
//! | `journal` | what is noted about a call's reductions |
//! | `reverse` | the gradient of a function of values and rows |
//! | `replay` | the part of that which runs for each element of the rows |
//!
//! The tape, which any other function needs, is in dlferry, since it allocates.

mod journal;
mod replay;
mod reverse;
mod slots;
mod storage;
mod tracked;

pub use journal::{Journal, MOST_CONSTANTS, MOST_REDUCTIONS, Replay};
pub use reverse::{Failure, Replayed, Seeded, Seeds, reverse};
pub use slots::{Dual, Slots};
pub use tracked::{Kind, Slopes, Tracked};

/// A way to run a function on numbers with derivatives.
#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// It writes the tangents of the results.
    Tangent,
    /// It writes their second derivatives along two directions.
    SecondTangent,
    /// It writes the gradients of the inputs.
    Reverse,
    /// It writes the tangents of those gradients.
    ReverseTangent,
}
