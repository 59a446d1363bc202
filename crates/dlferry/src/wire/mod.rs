//! Tensors beyond the process.
