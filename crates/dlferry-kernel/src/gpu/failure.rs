//! Panics and errors. Each becomes a device-side assertion, so that no wrong value can be read.

#![allow(unsafe_code)]

use core::fmt::{self, Display};
use core::panic::{Location, PanicInfo};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::machine;
use crate::ErrorKind;

pub type Result<T, E = Error> = core::result::Result<T, E>;

/// An error on a GPU. It has no message, since nothing is formatted there, but it knows where it was made.
#[derive(Clone, Copy, Debug)]
pub struct Error {
    kind: ErrorKind,
    location: &'static Location<'static>,
}

impl Error {
    #[inline(always)]
    #[track_caller]
    pub fn new(kind: ErrorKind, _message: impl Display) -> Self {
        Self { kind, location: Location::caller() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[inline(always)]
    pub(super) fn raise(self) -> ! {
        fail("the Rust function returned an error", self.location)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.kind, self.location)
    }
}

/// Only a literal message is shown. Formatting would make each kernel larger, and slower to load.
#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let message = info.message().as_str();
    let message = message.unwrap_or("the Rust function panicked, as for an index out of bounds");
    fail(message, info.location().unwrap_or(Location::caller()))
}

/// Fails the assertion. Only the first thread to come here reports it, and any other just ends.
#[cold]
#[inline(never)]
pub(super) fn fail(message: &str, location: &Location<'_>) -> ! {
    const MOST: usize = 255;
    static HAS_FAILED: AtomicU32 = AtomicU32::new(0);
    // The driver needs strings that end with a zero, which Rust's do not.
    static mut TEXTS: [[u8; MOST + 1]; 2] = [[0; _]; _];

    if HAS_FAILED.swap(1, Relaxed) == 0 {
        let copy = |place: usize, text: &str| {
            let start = (&raw mut TEXTS).cast::<[u8; MOST + 1]>().wrapping_add(place).cast::<u8>();
            // The end of a long path says more than its start.
            let skipped = if place == 0 { 0 } else { text.len().saturating_sub(MOST) };
            for (at, byte) in text.bytes().skip(skipped).take(MOST).enumerate() {
                // SAFETY: only this thread writes the texts, and it leaves the last zero of each alone.
                unsafe { start.add(at).write_volatile(byte) };
            }
            start.cast()
        };
        let message = copy(0, message);
        let file = copy(1, location.file());
        // SAFETY: all three strings end with a zero.
        unsafe { machine::fail_assertion(message, file, location.line(), c"dlferry".as_ptr(), 1) };
    }
    machine::exit()
}

/// Fails at the caller's line. Unlike a panic, it needs no stack.
#[inline(always)]
#[track_caller]
pub(crate) fn fail_here(message: &str) -> ! {
    fail(message, Location::caller())
}

/// Fails one of dlferry's own assertions.
#[inline(always)]
#[track_caller]
pub(super) fn expect(holds: bool, message: &str) {
    if !holds {
        fail_here(message);
    }
}
