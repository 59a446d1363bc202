//! XLA's own threads, through the pool in a call frame.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::{Arc, PoisonError, RwLock};

use super::frame::Frame;
use crate::engine::threads::{Pool, Work};

/// The work, for as long as its handler is running. A task holds the lock while it does its part.
///
/// The handler may itself be on one of the pool's threads, and all the others may be busy. So it
/// never waits for a task to start. A task that starts late finds `None`, and does nothing.
type Offer = RwLock<Option<Work<'static>>>;

/// Withdraws an offer, also if the handler's own part panics.
struct Withdrawal(Arc<Offer>);

impl Drop for Withdrawal {
    fn drop(&mut self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// # Safety
/// `data` must be a box that `run` has leaked, and never be used again.
unsafe extern "C" fn task(data: *mut c_void) {
    // SAFETY: XLA runs each task once, with the box that was leaked for it.
    let (offer, thread) = *unsafe { Box::<(Arc<Offer>, usize)>::from_raw(data.cast()) };
    if let Some(work) = *offer.read().unwrap_or_else(PoisonError::into_inner) {
        work(thread);
    }
}

impl Pool for Frame<'_> {
    fn run(&self, threads: usize, work: Work<'_>) {
        // SAFETY: the work is used only under the read lock, and is withdrawn before this returns.
        let offered = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let offer = Withdrawal(Arc::new(RwLock::new(Some(offered))));
        for thread in 1..threads {
            let data = Box::into_raw(Box::new((offer.0.clone(), thread)));
            // SAFETY: the task takes the box, on any thread. If XLA refuses it, the box is ours again.
            unsafe {
                if !self.schedule(task, data.cast()) {
                    drop(Box::from_raw(data));
                }
            }
        }
        work(0);
    }
}
