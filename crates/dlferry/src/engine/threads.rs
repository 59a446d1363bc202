//! How many threads a large copy or loop uses, and the pool that provides them.
//!
//! Every use of threads in the engine goes through [`share`].

use std::sync::atomic::{AtomicUsize, Ordering};

use super::DefaultFloatMode;

/// 0 until it is set or first needed.
static LIMIT: AtomicUsize = AtomicUsize::new(0);

/// More threads than this rarely get more memory bandwidth.
const DEFAULT_LIMIT: usize = 8;
const MAX_LIMIT: usize = 256;

/// Sets the most threads that one copy, cast or [parallel loop](crate::ParallelZip) uses, the
/// caller's included, for the whole process. 0 restores the default: one for each core, up to 8.
/// The most is 256.
///
/// Without the `rayon` feature they stay on the calling thread, and this does nothing.
pub fn set_num_threads(count: usize) {
    LIMIT.store(count.min(MAX_LIMIT), Ordering::Relaxed);
}

/// The most threads that one copy, cast or loop uses. See [`set_num_threads`].
pub fn num_threads() -> usize {
    match LIMIT.load(Ordering::Relaxed) {
        _ if !cfg!(feature = "rayon") => 1,
        0 => {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let default = cores.min(DEFAULT_LIMIT);
            let kept = LIMIT.compare_exchange(0, default, Ordering::Relaxed, Ordering::Relaxed);
            kept.err().unwrap_or(default)
        }
        limit => limit,
    }
}

/// Calls `work` once with each number below `count`, on up to [`num_threads`] threads.
pub(crate) fn for_each(count: usize, work: &(dyn Fn(usize) + Sync)) {
    share(count, num_threads(), &|numbers| numbers.for_each(work));
}

/// Calls `work` on up to `threads` threads, the caller's included, each in the default
/// floating-point mode. Between them, the threads' iterators give each number below `count` once.
#[cfg_attr(not(feature = "rayon"), expect(unused_variables))]
pub fn share(
    count: usize,
    threads: usize,
    work: &(dyn Fn(&mut dyn Iterator<Item = usize>) + Sync),
) {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let _mode = DefaultFloatMode::enter();
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        work(&mut taken.take_while(|&number| number < count));
    };
    #[cfg(feature = "rayon")]
    if let threads @ 2.. = threads.min(count)
        && let Some(pool) = pool::with_threads(num_threads() - 1)
    {
        return pool.in_place_scope(|scope| {
            (1..threads.min(num_threads())).for_each(|_| scope.spawn(|_| take_turns()));
            take_turns();
        });
    }
    take_turns();
}

/// A pool of our own, because the global one of rayon 1.x hangs in a forked child:
/// <https://github.com/rayon-rs/rayon/issues/708>.
#[cfg(feature = "rayon")]
mod pool {
    use std::sync::{Arc, Mutex};

    use rayon::{ThreadPool, ThreadPoolBuilder};

    use crate::sync::PerProcess;

    /// A forked child inherits neither the threads nor a usable lock.
    static POOL: PerProcess<Mutex<Option<Arc<ThreadPool>>>> = PerProcess::new();

    /// A pool of `count` threads, unless that is 0 or the system refuses them.
    pub fn with_threads(count: usize) -> Option<Arc<ThreadPool>> {
        if count == 0 {
            return None;
        }
        let mut pool = POOL.get().lock().ok()?;
        if pool.as_ref().is_none_or(|pool| pool.current_num_threads() != count) {
            let builder = ThreadPoolBuilder::new().num_threads(count);
            *pool =
                builder.thread_name(|index| format!("dlferry-{index}")).build().ok().map(Arc::new);
        }
        pool.clone()
    }
}
