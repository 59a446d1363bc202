//! Threads that share one call, by taking parts of its long rows in turn.
//!
//! Each thread runs the whole function. A row promises no order, so the threads can split each
//! reduction and each result between them. Only the first thread's other results are kept.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dlferry_kernel::lend::Container;
use dlferry_kernel::row::{PART, Task, Team};

use super::block::Cores;
use super::forms::Form;
use super::host::PerTensor;
use super::workspace::Workspace;
use crate::engine::threads::{Dealer, Threads};
use crate::engine::walk::Role;
use crate::error::{Error, Result};

/// A row of fewer elements is not worth waking a thread for.
const LONG_ROW: usize = 4 * PART;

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
    run: &(dyn Fn(&[Option<Cores<'_>>], &dyn Team) -> Result<()> + Sync),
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
        run(
            &own,
            &Member { board: &board, thread, reductions: Cell::new(0), task: RefCell::new(None) },
        )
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
    parts: Dealer,
    totals: Vec<OnceLock<f64>>,
}

struct Member<'a> {
    board: &'a Board,
    thread: usize,
    reductions: Cell<usize>,
    task: RefCell<Option<Arc<Progress>>>,
}

impl Member<'_> {
    fn with_task<R>(&self, work: impl FnOnce(&Progress) -> R) -> R {
        work(self.task.borrow().as_ref().expect("a task has begun"))
    }
}

// SAFETY: all the threads find the same dealer for a result, and it gives out each part once.
unsafe impl Team for Member<'_> {
    fn begin(&self, task: Task, parts: usize) {
        let number = if task == Task::Reduction {
            self.reductions.replace(self.reductions.get() + 1)
        } else {
            0
        };
        let mut tasks = self.board.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            tasks.iter().rfind(|it| (it.task, it.number, it.totals.len()) == (task, number, parts));
        let progress = known.cloned().unwrap_or_else(|| {
            let totals = vec![OnceLock::new(); parts];
            let progress = Arc::new(Progress {
                task,
                number,
                parts: Dealer::new(parts, self.board.threads),
                totals,
            });
            tasks.push(progress.clone());
            progress
        });
        self.task.replace(Some(progress));
    }

    fn claim(&self) -> Option<usize> {
        self.with_task(|task| task.parts.next(self.thread))
    }

    fn publish(&self, part: usize, total: f64) {
        self.with_task(|task| _ = task.totals[part].set(total));
    }

    fn wait_for(&self, part: usize) -> f64 {
        loop {
            if let Some(total) = self.with_task(|task| task.totals[part].get().copied()) {
                return total;
            }
            // The thread that has the part may have failed, and its error is the one that is reported.
            if self.board.failure.get().is_some() {
                resume_unwind(Box::new(()));
            }
            std::thread::yield_now();
        }
    }
}
