//! Copies tile by tile, so that both sides are touched in long runs whatever their orders.
//!
//! A tile is usually gathered into an *outbox*, a buffer in the destination's order, and leaves
//! it in whole runs, through the cast if there is one. An awkward source is first compacted into
//! an *inbox*. Only `run` touches memory; the other files make its plan.

mod gather;
mod plan;
mod run;
mod shuffle;
mod staging;
mod transposition;

pub use plan::{Cached, Plan, is_cached};
pub use run::copy;
pub use staging::redirect;
