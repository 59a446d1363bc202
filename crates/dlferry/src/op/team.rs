//! Threads that share one call, by taking pieces of its long rows in turn.
//!
//! Each thread runs the whole function. A row promises no order, so the threads can split each
//! reduction and each result between them. Only the first thread's other results are kept.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dlferry_kernel::lend::Container;
use dlferry_kernel::row::{Task, Team};

use super::block::Cores;
use super::forms::Form;
use super::host::PerTensor;
use super::workspace::Workspace;
use crate::engine::threads::{Dealer, Threads};
use crate::engine::walk::Role;
use crate::error::{Error, Result, error};

/// A row of fewer elements is not worth waking a thread for.
const LONG_ROW: usize = 1 << 16;

/// A thread takes this many pieces at once, so that it seldom writes to memory that the others use.
const BATCH: usize = 16;

/// Whether threads can share a call that has these parameters, and gain by it. Each comes with the
/// number of values in its core.
pub(super) fn is_worthwhile<'a>(
    mut parameters: impl Iterator<Item = (&'a Form, usize)> + Clone,
) -> bool {
    let is_row = |form: &Form| form.container == Container::Row;
    let is_shareable =
        |form: &Form| form.container == Container::One || is_row(form) && !form.holds_indices;
    parameters.clone().all(|(form, _)| !form.is_written || is_shareable(form))
        && parameters.any(|(form, len)| is_row(form) && len >= LONG_ROW)
}

/// Calls `run` on each thread, with the cores of one call and the thread's view of the team.
pub(super) fn share(
    threads: Threads<'_>,
    forms: &[Form],
    tensors: &[Option<Cores<'_>>],
    run: impl Fn(&[Option<Cores<'_>>], &dyn Team) -> Result<()> + Sync,
) -> Result<()> {
    let board = Board { threads: threads.most, tasks: Mutex::default(), failure: OnceLock::new() };
    let take_part = |thread: usize| {
        let mut own: PerTensor<_> = tensors.iter().copied().collect();
        let mut spare = Workspace::default();
        for (cores, form) in own.iter_mut().zip(forms).filter(|_| thread > 0) {
            if let Some(cores) = cores
                .as_mut()
                .filter(|it| it.role != Role::Read && form.container != Container::Row)
            {
                cores.start = spare.room(cores.shape.iter().product(), cores.dtype.itemsize())?;
            }
        }
        let member =
            Member { board: &board, thread, reductions: Cell::new(0), share: RefCell::new(None) };
        run(&own, &member)?;
        member.begin_share(None);
        Ok(())
    };
    threads.share(threads.most, &|numbers| {
        numbers.for_each(|thread| _ = take_part(thread).map_err(|error| board.failure.set(error)));
    });
    board.failure.into_inner().map_or(Ok(()), Err)
}

/// What the threads of a team know of each other's work.
struct Board {
    threads: usize,
    tasks: Mutex<Vec<Arc<Progress>>>,
    failure: OnceLock<Error>,
}

struct Progress {
    task: Task,
    /// How many reductions came before this one. It is 0 for a result, which its address identifies.
    number: usize,
    pieces: usize,
    batches: Dealer,
    totals: Vec<OnceLock<[f64; BATCH]>>,
}

struct Member<'a> {
    board: &'a Board,
    thread: usize,
    reductions: Cell<usize>,
    share: RefCell<Option<Share>>,
}

/// One thread's part in a task.
struct Share {
    task: Arc<Progress>,
    /// The pieces that are left of its batch, and the totals of the others.
    left: Range<usize>,
    totals: [f64; BATCH],
    /// Whether it has found that no piece is left.
    is_done: bool,
}

impl Member<'_> {
    /// A function could catch a panic of its own, and leave pieces unwritten. That fails the call.
    fn begin_share(&self, share: Option<Share>) {
        if self.share.replace(share).is_some_and(|last| !last.is_done) {
            _ = self.board.failure.set(error!(Panic, "the Rust function panicked in a row"));
        }
    }

    fn with_share<R>(&self, work: impl FnOnce(&mut Share) -> R) -> R {
        work(self.share.borrow_mut().as_mut().expect("a task has begun"))
    }
}

// SAFETY: all the threads find the same dealer for a result, and it gives out each batch once.
unsafe impl Team for Member<'_> {
    fn begin(&self, task: Task, pieces: usize) {
        let number = if task == Task::Reduction {
            self.reductions.replace(self.reductions.get() + 1)
        } else {
            0
        };
        let mut tasks = self.board.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            tasks.iter().rfind(|it| (it.task, it.number, it.pieces) == (task, number, pieces));
        let task = known.cloned().unwrap_or_else(|| {
            let count = pieces.div_ceil(BATCH);
            let batches = Dealer::new(count, self.board.threads);
            let progress = Arc::new(Progress {
                task,
                number,
                pieces,
                batches,
                totals: vec![OnceLock::new(); count],
            });
            tasks.push(progress.clone());
            progress
        });
        self.begin_share(Some(Share { task, left: 0..0, totals: [0.0; _], is_done: false }));
    }

    fn claim(&self) -> Option<usize> {
        self.with_share(|Share { task, left, is_done, .. }| {
            if left.start == left.end {
                let batch = task.batches.next(self.thread);
                *is_done = batch.is_none();
                let first = batch? * BATCH;
                *left = first..task.pieces.min(first + BATCH);
            }
            left.next()
        })
    }

    fn publish(&self, piece: usize, total: f64) {
        self.with_share(|Share { task, left, totals, .. }| {
            totals[piece % BATCH] = total;
            if left.start == left.end {
                _ = task.totals[piece / BATCH].set(*totals);
            }
        });
    }

    fn wait_for(&self, piece: usize) -> f64 {
        loop {
            let total =
                self.with_share(|it| Some(it.task.totals[piece / BATCH].get()?[piece % BATCH]));
            if let Some(total) = total {
                return total;
            }
            // The thread that has the piece may have failed, and its error is the one that is reported.
            if self.board.failure.get().is_some() {
                resume_unwind(Box::new(()));
            }
            std::thread::yield_now();
        }
    }
}
