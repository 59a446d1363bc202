//! How many threads a large copy, loop or operator uses, and the pools that provide them.
//!
//! Every use of threads in the engine goes through [`Threads::share`].

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use super::DefaultFloatMode;

/// The limit that the user has set, or 0.
pub(crate) static OWN_LIMIT: AtomicUsize = AtomicUsize::new(0);
/// The limit of the first extension in a Python process, which all the others use as well.
static SHARED_LIMIT: OnceLock<&AtomicUsize> = OnceLock::new();

/// More threads than this rarely get more memory bandwidth.
const DEFAULT_LIMIT: usize = 8;
const MAX_LIMIT: usize = 256;

fn limit() -> &'static AtomicUsize {
    SHARED_LIMIT.get().unwrap_or(&&OWN_LIMIT)
}

/// Uses another extension's limit from now on. A limit that has been set here is carried over.
#[cfg(feature = "pyo3")]
pub(crate) fn share_limit(shared: &'static AtomicUsize) {
    if SHARED_LIMIT.set(shared).is_ok()
        && let own @ 1.. = OWN_LIMIT.load(Ordering::Relaxed)
    {
        set_num_threads(own);
    }
}

/// Sets the most threads that one copy, cast, operator or [parallel loop](crate::ParallelZip) uses,
/// the caller's included. The limit is for the whole process, so in Python it holds for every
/// extension that is built on dlferry. The most is 256.
///
/// 0 restores the default, which is the value of `OMP_NUM_THREADS`, or else one thread for each
/// core, up to 8. Without the `rayon` feature, all work stays on the calling thread.
pub fn set_num_threads(count: usize) {
    limit().store(count.min(MAX_LIMIT), Ordering::Relaxed);
}

/// The most threads that one copy, cast or loop uses. See [`set_num_threads`].
pub fn num_threads() -> usize {
    static DEFAULT: OnceLock<usize> = OnceLock::new();
    let default = || {
        // The variable can be a list, with a number for each level of nesting.
        let variable = std::env::var("OMP_NUM_THREADS").unwrap_or_default();
        match variable.split(',').next().map(|first| first.trim().parse()) {
            Some(Ok(count @ 1..)) => MAX_LIMIT.min(count),
            _ => std::thread::available_parallelism().map_or(1, usize::from).min(DEFAULT_LIMIT),
        }
    };
    match limit().load(Ordering::Relaxed) {
        _ if !cfg!(feature = "rayon") => 1,
        0 => *DEFAULT.get_or_init(default),
        limit => limit,
    }
}

/// One thread's part of some work. It is given the thread's number.
pub(crate) type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// A source of threads: dlferry's own, or those of the framework that has called an operator.
pub(crate) trait Pool {
    /// Calls `work` on up to `threads` threads, of which the caller's may be one. It returns when all
    /// those calls have.
    fn run(&self, threads: usize, work: Work<'_>);
}

/// The threads that dlferry starts itself.
pub(crate) struct OwnPool;

impl Pool for OwnPool {
    #[cfg_attr(not(feature = "rayon"), expect(unused_variables))]
    fn run(&self, threads: usize, work: Work<'_>) {
        #[cfg(feature = "rayon")]
        if let Some(pool) = pool::with_threads(num_threads() - 1) {
            pool.in_place_scope(|scope| {
                (1..threads.min(num_threads()))
                    .for_each(|thread| scope.spawn(move |_| work(thread)));
                work(0);
            });
        }
    }
}

/// The threads that one piece of work may use.
#[derive(Clone, Copy)]
pub(crate) struct Threads<'a> {
    pub pool: &'a dyn Pool,
    pub most: usize,
}

impl<'a> Threads<'a> {
    pub fn own() -> Self {
        Self { pool: &OwnPool, most: num_threads() }
    }

    /// Up to `most` threads of a framework's pool, and no more than [`set_num_threads`] has allowed.
    #[cfg(all(feature = "op", feature = "pyo3"))]
    pub fn of(pool: &'a dyn Pool, most: usize) -> Self {
        let limit = Some(limit().load(Ordering::Relaxed)).filter(|&limit| limit > 0);
        Self { pool, most: most.clamp(1, limit.unwrap_or(MAX_LIMIT)) }
    }

    /// Calls `work` on some of the threads, each in the default floating-point mode. Between them, the
    /// threads' iterators give each number below `count` once.
    pub fn share(self, count: usize, work: &(dyn Fn(&mut dyn Iterator<Item = usize>) + Sync)) {
        let threads = self.most.min(count);
        if threads < 2 {
            let _mode = DefaultFloatMode::enter();
            return work(&mut (0..count));
        }
        let dealer = Dealer::new(count, threads);
        let take_turns = |thread: usize| {
            let _mode = DefaultFloatMode::enter();
            work(&mut std::iter::from_fn(|| dealer.next(thread)));
        };
        // A panic must not unwind into a framework's pool, so it is passed on from here.
        let panic = Mutex::new(None);
        self.pool.run(threads, &|thread| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| take_turns(thread))) {
                let _ = panic.lock().map(|mut panic| *panic = Some(payload));
            }
        });
        if let Ok(Some(payload)) = panic.into_inner() {
            resume_unwind(payload);
        }
        // A pool can be refused its threads, or fail.
        if dealer.has_more() {
            take_turns(0);
        }
    }
}

/// Gives out each number below a count once.
///
/// The numbers are dealt out in runs, one for each thread, as the frameworks deal out a tensor. A
/// thread then tends to find its part in its own cache. It goes on to what others have left.
pub(crate) struct Dealer {
    /// The next number of each run, and its end.
    runs: Vec<(AtomicUsize, usize)>,
}

impl Dealer {
    pub fn new(count: usize, threads: usize) -> Self {
        let start = |run: usize| run * count / threads;
        Self {
            runs: (0..threads).map(|run| (AtomicUsize::new(start(run)), start(run + 1))).collect(),
        }
    }

    pub fn next(&self, thread: usize) -> Option<usize> {
        let (earlier, later) = self.runs.split_at(thread % self.runs.len());
        let mut left =
            later.iter().chain(earlier).filter(|(next, end)| next.load(Ordering::Relaxed) < *end);
        left.find_map(|(next, end)| {
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| it < end)
        })
    }

    fn has_more(&self) -> bool {
        self.runs.iter().any(|(next, end)| next.load(Ordering::Relaxed) < *end)
    }
}

/// Calls `work` once with each number below `count`, on up to [`num_threads`] threads.
pub(crate) fn for_each(count: usize, work: Work<'_>) {
    Threads::own().share(count, &|numbers| numbers.for_each(work));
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
