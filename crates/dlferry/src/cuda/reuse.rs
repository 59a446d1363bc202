//! Memory that need not be held while work on it is queued, because its owner can be made to wait.

use crate::Stream;
use crate::storage::Storage;

/// A storage's companion, which says that its owner overwrites or reuses the memory only in the
/// order of one stream.
///
/// Work on another stream makes this one wait, and can then release the memory at once. That
/// matters to JAX, which refuses to donate an array for as long as its memory is held.
pub(crate) struct ReusedOn {
    pub stream: Stream,
    /// What that work holds instead. It keeps the stream alive, and does not hinder the reuse.
    pub keeper: Storage,
}
