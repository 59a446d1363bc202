//! Announces Rust's writes by address. PyTorch must hear of a write to one of its tensors even if
//! the write goes through a tensor that has another owner.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Footprint;

/// How many regions are watched, and the function that hears of each write while that is not 0.
type Listener = (&'static AtomicUsize, fn(Footprint));

static LISTENER: OnceLock<Listener> = OnceLock::new();

/// Sets the listener. Only the first call has any effect.
pub(crate) fn listen(count: &'static AtomicUsize, tell: fn(Footprint)) {
    LISTENER.get_or_init(|| (count, tell));
}

/// Whether a write need be announced at all.
#[inline(always)]
pub(crate) fn is_anything_watched() -> bool {
    LISTENER.get().is_some_and(|(count, _)| count.load(Ordering::Relaxed) != 0)
}

/// Says that Rust has written to a measured layout whose first element is at `address`.
#[inline(always)]
pub(crate) fn announce_write(address: usize, axes: (&[usize], &[isize]), item_bits: usize) {
    #[cold]
    #[inline(never)]
    fn announce(address: usize, axes: (&[usize], &[isize]), item_bits: usize) {
        if let Some(((_, tell), footprint)) =
            LISTENER.get().zip(Footprint::of(address, axes, item_bits))
        {
            tell(footprint);
        }
    }
    if is_anything_watched() {
        announce(address, axes, item_bits);
    }
}
