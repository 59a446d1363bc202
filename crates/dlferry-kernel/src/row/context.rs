//! What the rows of one call share: how their work is done, and what is noted about it.

use crate::derive::{Journal, Replay};
use crate::memory::Vectors;

/// Every field is a constant once the function has been inlined, apart from the team.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub vectors: Vectors,
    /// Other threads that run this very call, and take pieces of its rows.
    pub team: Option<&'a dyn Team>,
    /// Where the reductions are noted, while a gradient is derived.
    pub journal: Option<Journal<'a>>,
    /// Set while the function runs for one element of its rows.
    pub replay: Option<Replay<'a>>,
}

impl Context<'_> {
    #[inline(always)]
    pub fn new(vectors: Vectors) -> Self {
        Self { vectors, team: None, journal: None, replay: None }
    }
}

/// What a team does next.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Reduction,
    /// Writing the result that starts at this address.
    Result(usize),
}

/// One thread's view of the threads that run the same call.
///
/// Each of them runs the whole function, and they take the pieces of each task in turn. A thread waits
/// only for pieces that another has begun, so the team needs no two threads to run at once.
///
/// # Safety
/// Between all the threads, `claim` must give each piece of a result once, and no other number.
#[allow(unsafe_code)]
pub unsafe trait Team {
    /// Joins the task that this thread has come to, which has that many pieces.
    fn begin(&self, task: Task, pieces: usize);
    /// A piece of that task which no thread has taken.
    fn claim(&self) -> Option<usize>;
    /// Gives the others the total of a piece.
    fn publish(&self, piece: usize, total: f64);
    /// The total of a piece, as soon as it has been published.
    fn wait_for(&self, piece: usize) -> f64;
}
