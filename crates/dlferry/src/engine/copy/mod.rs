//! Changes layout and dtype in one pass over memory.
//!
//! | Part | Job |
//! |---|---|
//! | `run` | share a copy between threads, and pick a route for each share |
//! | `items` | the route for few items or long runs: plain loops, with no plan |
//! | `tiled` | the route for any other layouts |
//! | `packed` | wrap those routes for values that share bytes |

mod items;
mod packed;
mod run;
mod tiled;

pub(super) use items::{cast_row, copy_run, item_loop};
pub(super) use packed::BitPtr;
pub(super) use run::Transfer;
pub(super) use tiled::is_cached;
