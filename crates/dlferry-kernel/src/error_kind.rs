//! The kinds of error, which a function can name on any device.

/// What went wrong, for code that reacts to it. Each variant names the Python exception
/// that it becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The tensor has another dtype than the one needed. `TypeError`.
    DType,
    /// The tensor has another rank than the one needed. `TypeError`.
    Rank,
    /// The tensor is on another device than the one needed. `TypeError`.
    Device,
    /// The object is no tensor. `TypeError`.
    NotATensor,
    /// Shapes disagree, or a shape is impossible. `ValueError`.
    Shape,
    /// An index is past the end of its axis. `IndexError`.
    Index,
    /// Some other argument is invalid. `ValueError`.
    Argument,
    /// Stored or received bytes are invalid. `ValueError`.
    Data,
    /// The strides or the alignment do not allow the operation. `BufferError`.
    Layout,
    /// The memory must not be written. `BufferError`.
    ReadOnly,
    /// Another live borrow covers some of the memory. `BufferError`.
    Borrowed,
    /// A producer's description of its tensor is invalid. `BufferError`.
    Malformed,
    /// The tensor is valid, but the other side cannot take it. `BufferError`.
    Unsupported,
    /// Only a copy would do, and copying was ruled out. `BufferError`.
    CopyNeeded,
    /// An allocation failed. `MemoryError`.
    OutOfMemory,
    /// The operating system reported a failure. `OSError`.
    Io,
    /// A device driver is missing or reported a failure. `RuntimeError`.
    Driver,
    /// An operator's function panicked. `RuntimeError`.
    Panic,
}
