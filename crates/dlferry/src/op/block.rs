//! Runs a function on some consecutive cores.

#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use dlferry_kernel::row::Team;

use super::definition::{Function, Instance, ScalarValue};
use super::indices;
use super::workspace::Workspace;
use crate::DType;
use crate::engine::Level;
use crate::engine::walk::Role;
use crate::error::{Error, Result, bail, error};

/// One tensor's cores for some consecutive calls. Each is row-major.
#[derive(Clone, Copy)]
pub(super) struct Cores<'a> {
    pub start: *mut u8,
    /// The bytes from one to the next.
    pub step: isize,
    pub shape: &'a [usize],
    pub dtype: DType,
    /// The dtype of the tensor itself, if the cores are a copy.
    pub held: DType,
    /// `Sum` says that the cores are `f64` totals to add to, and `Discard` that they need not be set.
    pub role: Role,
}

// SAFETY: it only has addresses. Running a block is unsafe, and says who may touch the memory.
unsafe impl Sync for Cores<'_> {}

/// Some consecutive calls of a function.
pub struct Block<'a> {
    pub(super) function: &'a Function,
    pub(super) len: usize,
    /// For each of the function's tensors, unless it is absent.
    pub(super) tensors: &'a [Option<Cores<'a>>],
    /// The dtype of all the tensors that can be narrow.
    pub(super) floats: DType,
    /// The shape of each core of its scratch.
    pub(super) scratch: &'a [Vec<usize>],
    pub(super) scalars: &'a [ScalarValue],
    pub(super) level: Level,
    /// It is one word, since reading two that were just written stalls a small call.
    pub(super) team: Option<&'a &'a dyn Team>,
    pub(super) workspace: &'a mut Workspace,
    /// Whether every element of every written core has been set. It starts as false.
    pub(super) is_done: bool,
}

impl Block<'_> {
    /// Makes the calls. Unless it fails, every core that is to be written has been.
    ///
    /// # Safety
    /// Each tensor must have `len` cores, aligned to the size of their dtype. Those that are read, and
    /// totals, must be initialised. Those that are read must stay as they are. Nothing else may touch
    /// those that are written, except for a team's other threads in a row. They must not overlap the
    /// other cores of their call.
    #[inline(always)]
    pub(super) unsafe fn run(mut self, instance: &Instance) -> Result<()> {
        let function = self.function;
        // SAFETY: the inputs are initialised.
        unsafe { self.check_indices(function, 0..function.reads) }?;
        // The tensors hold plain numbers, which a panic cannot leave invalid.
        catch_unwind(AssertUnwindSafe(|| (instance.run)(&mut self))).map_err(panicked)??;
        if !self.is_done {
            bail!(Panic, "the function was never called");
        }
        // SAFETY: the results have now been set. A team has none that hold indices in a row.
        unsafe { self.check_indices(function, function.reads..function.tensors.len()) }
    }

    /// `function` is the block's, which is a constant only until the block has been lent out.
    ///
    /// # Safety
    /// The cores of those tensors must have been set.
    #[inline(always)]
    unsafe fn check_indices(
        &self,
        function: &Function,
        tensors: std::ops::Range<usize>,
    ) -> Result<()> {
        for at in tensors {
            let form = &function.instances[0].forms[at];
            if form.holds_indices
                && let Some(cores) = self.tensors[at].as_ref().filter(|it| it.role != Role::Discard)
            {
                let name = function.tensors[at].name;
                // SAFETY: the block has `len` cores, which the caller says have been set.
                unsafe { indices::check(name, form, cores, self.len, self.level) }?;
            }
        }
        Ok(())
    }
}

#[cold]
pub(super) fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
    error!(Panic, "the Rust function panicked: {}", text.unwrap_or("with no message"))
}
