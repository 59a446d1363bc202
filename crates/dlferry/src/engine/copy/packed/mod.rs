//! Copies where one side or both pack several values into a byte.
//!
//! Tile by tile, packed values get a byte each, those bytes are moved and cast, and they
//! are packed again. Only `run` touches memory.

mod bits;
mod run;

pub use bits::BitPtr;
pub use run::copy;
