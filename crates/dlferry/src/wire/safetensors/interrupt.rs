//! Lets the caller stop a long write, as Python must on Ctrl-C.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

/// A callback that long work polls. An error from the callback stops the work.
pub struct Interrupt {
    poll: fn() -> io::Result<()>,
    polled_at: Cell<Instant>,
}

impl Interrupt {
    /// The time between two polls. Python has to take the GIL for each poll.
    pub const INTERVAL: Duration = Duration::from_millis(50);

    /// `poll` must not fail with [`io::ErrorKind::Interrupted`], which writers take as "try again".
    pub fn new(poll: fn() -> io::Result<()>) -> Self {
        Self { poll, polled_at: Cell::new(Instant::now()) }
    }

    /// An interrupt that never stops the work.
    pub(super) fn never() -> Self {
        Self::new(|| Ok(()))
    }

    /// Polls the callback.
    pub fn check(&self) -> io::Result<()> {
        let answer = (self.poll)();
        self.polled_at.set(Instant::now());
        answer
    }

    /// Polls the callback if [`INTERVAL`](Self::INTERVAL) has passed since the last poll.
    pub fn check_if_due(&self) -> io::Result<()> {
        if self.polled_at.get().elapsed() >= Self::INTERVAL { self.check() } else { Ok(()) }
    }
}
