//! The gradient of a function with any loops, from a record of what it computed.
//!
//! A number knows one earlier number that it depends on, and its slope against that. So a function of
//! one number records nothing. Only a *join* of two numbers that both have a derivative is recorded.
//! The tape holds one call at a time, and belongs to the thread that makes the call.

#![allow(unsafe_code)]

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use arrayvec::ArrayVec;
use dlferry_kernel::Accumulator;
use dlferry_kernel::derive::{Dual, Kind, Slopes, Tracked};
use dlferry_kernel::lend::{Callable, List, MOST_PARAMETERS, Sources, call_packed};
use dlferry_kernel::memory::{Chunk, GROUP, LANES, Planes, Stored, Vectors};
use dlferry_kernel::row::Context;

use crate::Number;
use crate::error::{Error, Result, bail, error};

/// The most joins of one call.
const MOST_JOINS: usize = 1 << 26;
/// The index of the first number of the inputs. The indices below it are those of joins, from 1 up.
const FIRST_INPUT: usize = 1 << 31;

pub type Taped<N> = Tracked<N, Cause<N>>;

/// The slope against one join or one number of an input. The index 0 stands for nothing.
#[derive(Clone, Copy)]
pub struct Cause<N> {
    index: u32,
    slope: N,
}

struct Join<N> {
    causes: [Cause<N>; 2],
    /// The gradient of the sum of the two, so far.
    adjoint: N,
}

pub struct Tape<N> {
    joins: Vec<Join<N>>,
    is_recording: bool,
    /// Why the joins of this call are not all there.
    failure: Option<Error>,
}

/// A number that gradients are derived in.
pub trait Recorded: Number + 'static {
    fn with_tape<R>(work: impl FnOnce(&mut Tape<Self>) -> R) -> R;
}

macro_rules! recorded {
    ($($number:ty),*) => {$(
        impl Recorded for $number {
            #[inline(always)]
            fn with_tape<R>(work: impl FnOnce(&mut Tape<Self>) -> R) -> R {
                thread_local!(static TAPE: RefCell<Tape<$number>> = const {
                    RefCell::new(Tape { joins: Vec::new(), is_recording: false, failure: None })
                });
                TAPE.with_borrow_mut(work)
            }
        }
    )*};
}
recorded!(f32, f64, Dual<f32>, Dual<f64>);

impl<N: Recorded> Tape<N> {
    /// Records a join, and gives its index.
    #[inline]
    fn record(causes: [Cause<N>; 2], adjoint: N) -> u32 {
        N::with_tape(|tape| {
            if tape.joins.len() == tape.joins.capacity() && !tape.grow() {
                return 0;
            }
            tape.joins.push(Join { causes, adjoint });
            tape.joins.len() as u32
        })
    }

    /// Makes more room, and says whether it could. If not, the call goes on, and fails at its end.
    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> bool {
        assert!(self.is_recording, "a number with a derivative cannot be used on another thread");
        let len = self.joins.len();
        let remedy = "use shorter cores, or write a backward function";
        if self.failure.is_some() {
            return false;
        } else if len >= MOST_JOINS {
            let error = error!(
                Unsupported,
                "one call takes more than the {MOST_JOINS} steps that a tape records; {remedy}"
            );
            self.failure = Some(error);
        } else if self.joins.try_reserve_exact(len.max(1024)).is_err() {
            self.failure = Some(error!(
                OutOfMemory,
                "cannot allocate a tape of more than {len} steps; {remedy}"
            ));
        }
        self.failure.is_none()
    }

    /// Passes each join's adjoint on to its causes, from the last to the first, which empties the tape.
    #[inline(never)]
    fn sweep(&mut self, inputs: &[(usize, Accumulator<'_, N>)]) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        while let Some(Join { causes, adjoint }) = self.joins.pop() {
            for Cause { index, slope } in causes {
                let gradient = N::scaled(slope, adjoint);
                match index as usize {
                    0 => {}
                    index @ ..FIRST_INPUT => self.joins[index - 1].adjoint += gradient,
                    index => {
                        let input = inputs.iter().rfind(|(first, _)| *first <= index);
                        input.inspect(|(first, totals)| totals.add(index - first, gradient));
                    }
                }
            }
        }
        Ok(())
    }
}

// SAFETY: a cause is an integer and a number, which any bits make. The index 0 stands for nothing.
unsafe impl<N: Recorded> Slopes<N> for Cause<N> {
    const KIND: Kind = Kind::Tape;
    const NONE: Self = Self { index: 0, slope: N::ABSENT };
    const COUNT: usize = 0;
    type Lanes = [Self; LANES];
    type Loaded = [Taped<N>; LANES];

    #[inline(always)]
    unsafe fn load_lanes(planes: Planes, chunk: Chunk) -> Self::Loaded {
        // SAFETY: the planes hold the chunk, and each lane's index lies within it.
        std::array::from_fn(|lane| unsafe { Taped::read_at(planes, chunk.index(lane)) })
    }

    #[inline(always)]
    fn loaded_lane(loaded: &Self::Loaded, lane: usize) -> Taped<N> {
        loaded[lane]
    }

    #[inline(always)]
    fn scaled(self, factor: N) -> Self {
        Self { slope: N::scaled(self.slope, factor), ..self }
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        match (self.index, other.index) {
            (0, _) => other,
            (_, 0) => self,
            (a, b) if a == b => Self { slope: self.slope + other.slope, ..self },
            _ => Self { index: Tape::record([self, other], N::ABSENT), slope: N::ONE },
        }
    }

    #[inline(always)]
    fn seed(self, gradient: N) {
        if self.index != 0 {
            Tape::record([self, Self::NONE], gradient);
        }
    }

    unsafe fn added_chunk(
        mut totals: Self::Lanes,
        slopes: Self::Lanes,
        chunk: Chunk,
    ) -> Self::Lanes {
        (chunk.skipped..chunk.count)
            .for_each(|lane| totals[lane] = totals[lane].plus(slopes[lane]));
        totals
    }

    unsafe fn added_groups(mut lanes: Self::Lanes, _: Vectors) -> Self::Lanes {
        (0..GROUP).for_each(|lane| lanes[lane] = lanes[lane].plus(lanes[GROUP + lane]));
        lanes
    }

    unsafe fn total(lanes: Self::Lanes, _: Vectors) -> Self {
        lanes.into_iter().take(GROUP).fold(Self::NONE, Self::plus)
    }

    #[inline(always)]
    fn splat(self) -> Self::Lanes {
        [self; LANES]
    }

    #[inline(always)]
    fn lane(lanes: &Self::Lanes, lane: usize) -> Self {
        lanes[lane]
    }

    #[inline(always)]
    fn set_lane(lanes: &mut Self::Lanes, lane: usize, cause: Self) {
        lanes[lane] = cause;
    }
}

/// The time during which this thread has a tape. It keeps the tape of any call that it interrupts.
pub(super) struct Recording<N: Recorded> {
    outer: Tape<N>,
    on_this_thread: PhantomData<*const ()>,
}

impl<N: Recorded> Recording<N> {
    /// `memory` is what an earlier recording has left.
    pub fn start(memory: Option<Box<dyn Any + Send>>) -> Self {
        let mut joins: Vec<_> =
            memory.and_then(|it| it.downcast().ok()).map_or_else(Vec::new, |it| *it);
        joins.clear();
        let own = Tape { joins, is_recording: true, failure: None };
        Self {
            outer: N::with_tape(|tape| std::mem::replace(tape, own)),
            on_this_thread: PhantomData,
        }
    }

    pub fn finish(self) -> Box<dyn Any + Send> {
        Box::new(N::with_tape(|tape| std::mem::take(&mut tape.joins)))
    }

    /// Makes one call, and adds the gradient of each input to its totals.
    ///
    /// # Safety
    /// The sources must be as [`call_packed`] needs them. The planes of an active input must hold its
    /// core as numbers `N`, and its gradient plane must suit an accumulator. The gradient plane of an
    /// active result must hold its core as floats.
    #[inline(always)]
    pub unsafe fn differentiate<'a, C: Callable<Taped<N>, Error = Error>>(
        &self,
        function: &C,
        sources: impl Sources<'a>,
        vectors: Vectors,
    ) -> Result<()> {
        // The index of each input's first number, or 0 if nobody wants its gradient.
        let mut firsts = [0; MOST_PARAMETERS];
        let mut inputs = ArrayVec::<_, MOST_PARAMETERS>::new();
        let mut next = FIRST_INPUT;
        for (at, outline) in const { &C::List::OUTLINES }[..C::List::COUNT].iter().enumerate() {
            let source = sources(at);
            if outline.is_active() && !outline.is_written && source.gradient.is_present() {
                let count = source.len * outline.numbers;
                // SAFETY: the gradient plane suits an accumulator of the core's numbers.
                inputs.push((next, unsafe { Accumulator::new(source.gradient, count, false) }));
                firsts[at] = next;
                next += count;
            }
        }
        if next > 2 * FIRST_INPUT {
            bail!(
                Unsupported,
                "a tape takes cores of up to {FIRST_INPUT} numbers in all; write a backward function"
            );
        }
        // SAFETY: the planes hold each number that is read, and the caller vouches for the rest.
        unsafe {
            call_packed(
                function,
                sources,
                Context::new(vectors),
                #[inline(always)]
                |at, index| {
                    let cause = Cause { index: (firsts[at] + index) as u32, slope: N::ONE };
                    let slopes = if firsts[at] == 0 { Cause::NONE } else { cause };
                    Tracked { value: N::read_at(sources(at).planes, index), slopes }
                },
                #[inline(always)]
                |at, index, result| {
                    result.slopes.seed(N::read_at(sources(at).gradient.alone(), index))
                },
            )
        }?;
        N::with_tape(|tape| tape.sweep(&inputs))
    }
}

impl<N: Recorded> Drop for Recording<N> {
    fn drop(&mut self) {
        N::with_tape(|tape| std::mem::swap(tape, &mut self.outer));
    }
}
