//! Copies where one side or both pack several values into a byte.
//!
//! Tile by tile, packed values get a byte each, `strided` moves and casts those bytes, and they
//! are packed again. Only `run` touches memory.

mod bits;
mod run;
mod unpacked;

pub(super) use bits::BitPtr;
pub(super) use run::copy;
