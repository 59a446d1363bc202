//! The one error type.

mod excerpt;
mod rejected;

use std::{fmt, io};

pub use dlferry_kernel::ErrorKind;
pub(crate) use excerpt::Quoted;
pub use excerpt::abridged;
pub use rejected::Rejected;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from any part of the library. Its message says what was expected, what came,
/// and the remedy if there is one. An [`io::Error`] behind it is its
/// [`source`](std::error::Error::source), and has the details.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    io: Option<io::Error>,
}

impl Error {
    /// Makes an error, so that your own checks can fail the way the library's do.
    #[cold]
    #[inline(never)]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Inner { kind, message: message.to_string(), io: None }))
    }

    /// Makes one of the library's own errors, which may quote input of any length. The middle of a
    /// long message is left out.
    #[cold]
    #[inline(never)]
    pub(crate) fn abridged(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, abridged(message))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Changes the kind, and keeps the message.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        // A report prints the source after the message, so the message must not repeat it.
        let category = cause.kind().to_string();
        let message = if cause.to_string() == category {
            "I/O failed".to_owned()
        } else {
            format!("I/O failed ({category})")
        };
        Self(Box::new(Inner { kind: ErrorKind::Io, message, io: Some(cause) }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.io {
            Some(cause) => write!(f, "{:?}: {cause}", self.0.kind),
            None => write!(f, "{:?}: {}", self.0.kind, self.0.message),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.io.as_ref().map(|error| error as _)
    }
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::abridged($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns early with [`error!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+).into())
    };
}

/// Implements `Debug` as the type's `Display`.
macro_rules! debug_as_display {
    ($($type:ty),*) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    )*};
}

pub(crate) use {bail, debug_as_display, error};
