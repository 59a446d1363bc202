//! The error that hands an owned input back.

use std::fmt;

use crate::error::{Error, ErrorKind};

/// A conversion that failed, with its input untouched. `?` turns it into an [`Error`].
pub struct Rejected<T>(Box<(Error, T)>);

impl<T> Rejected<T> {
    #[cold]
    pub(crate) fn new(error: Error, input: T) -> Self {
        Self(Box::new((error, input)))
    }

    /// Runs a conversion that only borrows its input, and gives the input back if it fails.
    #[inline]
    pub(crate) fn attempt<U>(
        input: T,
        convert: impl FnOnce(&T) -> Result<U, Error>,
    ) -> Result<U, Self> {
        convert(&input).map_err(|error| Self::new(error, input))
    }

    pub(crate) fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Rejected<U> {
        let (error, input) = *self.0;
        Rejected::new(error, wrap(input))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0.kind()
    }

    /// The value that was to be converted.
    pub fn into_input(self) -> T {
        self.0.1
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.0.0
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.0, f)
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.0, f)
    }
}

impl<T> std::error::Error for Rejected<T> {}

#[cfg(feature = "pyo3")]
impl<T> From<Rejected<T>> for pyo3::PyErr {
    fn from(rejected: Rejected<T>) -> Self {
        Error::from(rejected).into()
    }
}
