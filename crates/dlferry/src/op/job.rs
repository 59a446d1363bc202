//! Runs one function over memory that is given, results included.

#![allow(unsafe_code)]

use arrayvec::ArrayVec;

use super::block::{self, Cores};
use super::definition::{Function, Instance, Number};
use super::host::{self, Launcher, Operand, PerTensor};
use super::shapes::{Lengths, Plain, broadcast};
use crate::engine::batch::{Batch, Calls, Duty, MAX_MEMBERS, Member};
use crate::engine::{Conversion, Level, Mode, Side};
use crate::error::{Result, bail};
use crate::layout::is_broadcast;
use crate::{DType, Packing};

/// A call whose tensors are being listed, in the order of the function's.
struct Job<'a> {
    function: &'a Function,
    instance: &'a Instance,
    members: ArrayVec<Member<'a>, MAX_MEMBERS>,
    places: ArrayVec<Option<u8>, MAX_MEMBERS>,
    leading: Lengths<usize>,
}

/// Runs a function on the engine, which broadcasts, tiles, stages and sums its tensors.
///
/// # Safety
/// The operands must be as [`host::run`](super::host::run) needs them.
#[inline(never)]
pub(super) unsafe fn run(
    function: &Function,
    instance: &Instance,
    operands: &[Option<Operand<'_>>],
    scalars: &[Number],
    launcher: Launcher<'_>,
) -> Result<()> {
    let mut row_major_strides = PerTensor::new();
    for shape in operands.iter().map(|operand| operand.map_or(&[][..], |it| it.shape)) {
        row_major_strides.push(Lengths::new());
        let strides = row_major_strides.last_mut().expect("one was just added");
        strides.extend(shape.iter().map(|_| 0));
        crate::layout::row_major(shape, strides);
    }
    let mut job = Job::new(function, instance);
    for (operand, own) in operands.iter().zip(&row_major_strides) {
        match *operand {
            None => job.skip()?,
            Some(Operand { duty: Duty::Discard, shape, .. }) => job.discard(shape)?,
            Some(Operand { data, dtype, shape, strides, duty }) => {
                let side = Side {
                    data,
                    offset: 0,
                    dtype,
                    packing: Packing::Packed,
                    shape,
                    strides: strides.unwrap_or(own),
                };
                job.add(side, strides.is_none(), duty)?;
            }
        }
    }
    let ready = job.ready(scalars)?;
    let mut outcome = None;
    let mut work = |threads| outcome = Some(unsafe { ready.run(threads) });
    if ready.is_large() {
        launcher(&mut work)
    } else {
        work(1)
    }
    outcome.expect("a launcher calls its work")
}

struct Ready<'a> {
    batch: Batch<'a>,
    places: &'a [Option<u8>],
    scalars: &'a [Number],
    instance: &'a Instance,
}

impl<'a> Job<'a> {
    #[inline(always)]
    fn new(function: &'a Function, instance: &'a Instance) -> Self {
        let members = ArrayVec::new();
        let places = ArrayVec::new();
        let leading = ArrayVec::new();
        Self { function, instance, members, places, leading }
    }

    /// Adds an optional tensor that is absent.
    #[inline]
    fn skip(&mut self) -> Result<()> {
        let at = self.places.len();
        if !self.instance.forms[at].is_optional {
            bail!(NotATensor, "argument '{}' is required", self.function.tensors[at].name);
        }
        self.places.push(None);
        Ok(())
    }

    /// Adds a result that is not wanted, of which only the core's shape matters.
    fn discard(&mut self, shape: &'a [usize]) -> Result<()> {
        let at = self.places.len();
        if self.instance.forms[at].is_optional {
            return self.skip();
        }
        let shape = &shape[shape.len().saturating_sub(self.function.tensors[at].core.len())..];
        let dtype = self.function.dtype(self.instance, at, DType::INT64);
        // So that no product of its lengths overflows.
        crate::tensor::measure(shape, DType::COMPLEX128, Packing::Packed)?;
        let data = std::ptr::null_mut();
        let strides = &[0; crate::MAX_RANK][..shape.len()];
        let side = Side { data, offset: 0, dtype, packing: Packing::Packed, shape, strides };
        self.add(side, false, Duty::Discard)
    }

    /// Adds a measured tensor, if it is one that the batch can take.
    #[inline]
    fn add(&mut self, side: Side<'a>, is_contiguous: bool, duty: Duty) -> Result<()> {
        let at = self.places.len();
        let tensor = &self.function.tensors[at];
        let form = &self.instance.forms[at];
        assert_eq!(duty == Duty::Read, at < self.function.reads);
        let name = tensor.name;
        let core_rank = tensor.core.len();
        let rank = side.shape.len().checked_sub(core_rank);
        let is_plain = |dtype: DType| dtype.lanes() == 1 && dtype.bits().is_multiple_of(8);
        let suits = self.function.takes(self.instance, at, side.dtype)
            && is_plain(side.dtype)
            && is_plain(form.dtype)
            && (!form.holds_indices || form.dtype == DType::INT64);
        match rank {
            Some(rank) if suits && broadcast(&Plain, &mut self.leading, &side.shape[..rank])? => {}
            _ => bail!(Shape, "'{name}' cannot be {}{:?} in this call", side.dtype, side.shape),
        }
        if side.dtype != form.dtype {
            Conversion::new(side.dtype, form.dtype, Mode::Cast)?;
            Conversion::new(form.dtype, side.dtype, Mode::Cast)?;
        }
        let seen = form.dtype;
        let holds_indices = form.holds_indices;
        self.places.push(Some(self.members.len() as u8));
        self.members.push(Member {
            name,
            side,
            is_contiguous,
            core_rank,
            duty,
            seen,
            holds_indices,
        });
        Ok(())
    }

    #[inline]
    fn ready(&'a self, scalars: &'a [Number]) -> Result<Ready<'a>> {
        const SUMMED: [DType; 4] =
            [DType::FLOAT16, DType::BFLOAT16, DType::FLOAT32, DType::FLOAT64];
        let leading = &self.leading[..];
        let count = |count: usize, &len: &usize| count.checked_mul(len.max(1));
        let Some(calls) = leading.iter().try_fold(1, count).filter(|&it| it <= isize::MAX as usize)
        else {
            bail!(Shape, "the element count of the broadcast shape {leading:?} overflows");
        };
        for Member { name, side, core_rank, duty, seen, .. } in &self.members {
            let rank = side.shape.len() - core_rank;
            if matches!(duty, Duty::Write | Duty::Overwrite)
                && !(SUMMED.contains(seen) && SUMMED.contains(&side.dtype))
                && !side.shape.contains(&0)
                && (leading.contains(&0)
                    || is_broadcast(&side.shape[..rank], &side.strides[..rank], leading))
            {
                bail!(DType, "'{name}' is broadcast, and {} cannot be summed", side.dtype);
            }
        }
        let Self { function, instance, members, places, .. } = self;
        let cores = places.iter().map(|place| place.map(|at| members[usize::from(at)].core()));
        let work = calls.saturating_mul(host::work_of_a_call(function, cores));
        let is_elementwise = function.is_elementwise();
        let level = Level::current()?;
        let batch = Batch { leading, members, is_elementwise, work, level };
        Ok(Ready { batch, places, scalars, instance })
    }
}

impl<'a> Ready<'a> {
    #[inline]
    fn is_large(&self) -> bool {
        crate::engine::batch::is_large(self.batch.work)
    }

    /// Unless it fails, every element that is to be written has been.
    ///
    /// # Safety
    /// Each tensor must lie in one allocation, and one that is read must be initialised. One that
    /// is written must be writable, and share no byte with itself or another, except as
    /// [`Duty::Overwrite`] allows. No other code may write any, or read one that is written.
    #[inline]
    unsafe fn run(&self, threads: usize) -> Result<()> {
        let Self { ref batch, places, scalars, instance } = *self;
        let member =
            |place: &Option<u8>| place.map(|at| (usize::from(at), &batch.members[usize::from(at)]));
        let kernel = |calls: &Calls| {
            let mut tensors = PerTensor::new();
            for place in places {
                tensors.push(member(place).map(|(at, member)| Cores {
                    start: calls.starts[at],
                    step: calls.steps[at],
                    shape: member.core(),
                    dtype: member.seen,
                    is_written: member.duty != Duty::Read,
                }));
            }
            // SAFETY: this is what a batch gives its kernel, and every member has one place.
            unsafe { block::run(instance, (calls.len, &tensors), scalars, batch.level) }
        };
        // SAFETY: the caller's promise; `Job` checked the shapes and the casts, and a block keeps
        // to the duties.
        unsafe { batch.run(threads, &kernel) }
    }
}
