//! Releasing memory once the device has finished with it, without making the caller wait.
//!
//! One thread, started on first use, polls the events and sleeps while there are none. A host
//! callback would be simpler, but owners call the driver when they are released, which a
//! callback must not, and it would stall the stream.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult;

use super::streams::{Capture, Event, Gpu};
use crate::error::Result;
use crate::storage::{ReusedOn, Storage, without_unwinding};
use crate::sync::{PerProcess, at_exit};
use crate::{Device, Stream};

const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// The longest wait for the thread, which may be dropping an owner that needs the caller's GIL.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// When an owner may be dropped.
pub(super) enum Due {
    Now,
    At(Event),
    /// After the work on a stream that cannot take an event until a capture ends.
    AfterCapture(Stream),
    /// After the work on every stream.
    Idle,
}

fn is_captured(gpu: &Gpu, stream: Stream) -> bool {
    gpu.capture(stream).is_ok_and(|capture| capture != Capture::None)
}

impl Due {
    /// After the work that is now queued on a stream, which the owner keeps alive.
    pub(super) fn after(gpu: &Gpu, stream: Stream) -> Self {
        if is_captured(gpu, stream) {
            return Self::AfterCapture(stream);
        }
        let event = gpu.record(stream);
        // Another thread may just have begun a capture, which a query of the event would ruin.
        if is_captured(gpu, stream) {
            return Self::AfterCapture(stream);
        }
        event.map_or(Self::Idle, Self::At)
    }

    /// Whether the time has come. After an error the device runs nothing more, so an error counts too.
    fn has_come(&mut self, gpu: &Gpu) -> bool {
        if let Self::AfterCapture(stream) = *self {
            *self = Self::after(gpu, stream);
        }
        match self {
            Self::Now => true,
            Self::At(event) => event.is_reached(),
            Self::AfterCapture(_) => false,
            Self::Idle => {
                let refusal = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
                !is_captured(gpu, Stream::DEFAULT)
                    && !gpu.synchronize_all().is_err_and(|error| error.0 == refusal)
            }
        }
    }
}

struct Deferred {
    device: Device,
    due: Due,
    _held: Vec<Storage>,
}

static QUEUE: Mutex<Vec<Deferred>> = Mutex::new(Vec::new());
static SWEEPER: OnceLock<Option<Thread>> = OnceLock::new();
/// Set in the process that started the thread. A forked child has neither the thread nor the use
/// of the device.
static HAS_SWEEPER: PerProcess<AtomicBool> = PerProcess::new();
/// Held while the thread may be in the driver.
static SWEEPING: Mutex<()> = Mutex::new(());
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IN_DRIVER: AtomicUsize = AtomicUsize::new(0);

/// Makes a call that may wait for the device, and that the exit must wait for however long it takes.
pub(super) fn before_exit<R>(call: impl FnOnce() -> R) -> R {
    IN_DRIVER.fetch_add(1, Ordering::SeqCst);
    let outcome = call();
    IN_DRIVER.fetch_sub(1, Ordering::SeqCst);
    outcome
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// Keeps memory from being reused until the work that is now queued on `stream` has run.
    ///
    /// While the stream is capturing, no work is queued and it is dropped at once: whoever
    /// replays a graph keeps its memory alive.
    pub(crate) fn release_after(&self, stream: Stream, held: Vec<Storage>) {
        let event = match self.capture(stream) {
            Ok(Capture::Own) => return,
            capture => capture.and_then(|_| self.record(stream)),
        };
        match event {
            Ok(event) => self.release_when(Due::At(event), held),
            Err(_) => drop(self.synchronize(stream)),
        }
    }

    /// Keeps memory from being reused until it is due. Memory whose owner can be made to wait is
    /// released before this returns.
    pub(super) fn release_when(&self, due: Due, mut held: Vec<Storage>) {
        for storage in &mut held {
            if let Due::At(event) = &due
                && let Some(ReusedOn { stream, keeper }) = storage.inner_companion()
                && self.wait_for(event, *stream).is_ok()
            {
                *storage = keeper.clone();
            }
        }
        drop_later(self.device(), due, held);
    }

    /// Waits for the device and releases all that can be, to make room.
    pub(super) fn reclaim(&self) -> Result<()> {
        // The thread may have some in hand, and owners defer what they hold in turn.
        for _ in 0..4 {
            self.synchronize_all()?;
            // The thread may have found the queue empty meanwhile, and gone to sleep.
            if sweep()
                && let Some(Some(sweeper)) = SWEEPER.get()
            {
                sweeper.unpark();
            }
            if !await_sweep() {
                break;
            }
        }
        Ok(())
    }
}

/// Waits until the thread has nothing in hand, and says whether that came in time.
fn await_sweep() -> bool {
    let deadline = Instant::now() + LONGEST_WAIT;
    while matches!(SWEEPING.try_lock(), Err(TryLockError::WouldBlock)) {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(POLL_INTERVAL / 4);
    }
    true
}

/// The thread, which is started if need be. `None` if it cannot be.
pub(super) fn sweeper() -> Option<&'static Thread> {
    SWEEPER.get_or_init(start).as_ref()
}

/// Drops `held` on the thread, with `device` current, when it is due.
pub(super) fn drop_later(device: Device, due: Due, held: Vec<Storage>) {
    let deferred = Deferred { device, due, _held: held };
    let sweeper = sweeper();
    if !HAS_SWEEPER.get().load(Ordering::Relaxed) {
        return mem::forget(deferred);
    }
    lock(&QUEUE).push(deferred);
    match sweeper {
        Some(sweeper) => sweeper.unpark(),
        None => drop(sweep()),
    }
}

fn start() -> Option<Thread> {
    /// The driver was loaded earlier, so it is torn down later.
    extern "C" fn stop() {
        IS_EXITING.store(true, Ordering::Relaxed);
        // Windows has already ended the thread, wherever it was.
        if cfg!(unix) && HAS_SWEEPER.get().load(Ordering::Relaxed) {
            // An owner may wait forever for the GIL, if the thread that exits holds it.
            while !await_sweep() && IN_DRIVER.load(Ordering::SeqCst) > 0 {}
        }
    }
    HAS_SWEEPER.get().store(true, Ordering::Relaxed);
    at_exit(stop);
    let sweeper = thread::Builder::new().name("dlferry-cuda".to_owned()).spawn(|| {
        loop {
            let sweeping = lock(&SWEEPING);
            let is_waiting = !IS_EXITING.load(Ordering::Relaxed) && sweep();
            drop(sweeping);
            if is_waiting { thread::sleep(POLL_INTERVAL) } else { thread::park() }
        }
    });
    sweeper.ok().map(|sweeper| sweeper.thread().clone())
}

/// Releases what is due, and says whether anything is left.
fn sweep() -> bool {
    let waiting = mem::take(&mut *lock(&QUEUE));
    let mut left = Vec::new();
    for mut deferred in waiting {
        if IS_EXITING.load(Ordering::Relaxed) {
            mem::forget(deferred);
            continue;
        }
        let Ok(gpu) = Gpu::enter(deferred.device) else { continue };
        gpu.despite_captures(|| {
            if before_exit(|| deferred.due.has_come(&gpu)) {
                // An owner that panics must not end the thread.
                without_unwinding(|| drop(deferred));
            } else {
                left.push(deferred);
            }
        });
    }
    let mut queue = lock(&QUEUE);
    queue.append(&mut left);
    !queue.is_empty()
}
