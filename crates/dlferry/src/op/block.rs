//! Runs a function on some consecutive cores, once they are found to suit the types that it takes.

#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrayvec::ArrayVec;
use dlferry_kernel::lend::{Container, MOST_PARAMETERS, Outline, Source};
use dlferry_kernel::memory::{Format, Plane};
use dlferry_kernel::row::Team;

use super::definition::{Function, Instance, ScalarValue, Wire};
use super::forms::Form;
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
    /// The shape of each core of its scratch.
    pub(super) scratch: &'a [Vec<usize>],
    pub(super) scalars: &'a [ScalarValue],
    pub(super) level: Level,
    pub(super) team: Option<&'a dyn Team>,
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
        unsafe { self.check_indices(0..function.reads) }?;
        // The tensors hold plain numbers, which a panic cannot leave invalid.
        catch_unwind(AssertUnwindSafe(|| (instance.run)(&mut self))).map_err(panicked)??;
        if !self.is_done {
            bail!(Panic, "the function was never called");
        }
        // SAFETY: the results have now been set. A team has none that hold indices in a row.
        unsafe { self.check_indices(function.reads..function.tensors.len()) }
    }

    /// # Safety
    /// The cores of those tensors must have been set.
    #[inline(always)]
    unsafe fn check_indices(&self, tensors: std::ops::Range<usize>) -> Result<()> {
        for at in tensors {
            let form = &self.function.instances[0].forms[at];
            if form.holds_indices
                && let Some(cores) = self.tensors[at].as_ref().filter(|it| it.role != Role::Discard)
            {
                let name = self.function.tensors[at].name;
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

/// What a function's numbers are, and so which of a wire's tensors are used.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Numbers {
    Plain,
    Tangents,
    /// They have slots, and give the inputs' gradients.
    Slots,
    /// They are on a tape, and give the inputs' gradients in accumulators.
    Taped,
}

/// All that the Rust types say about a function's parameters.
pub(super) struct Parameters {
    pub forms: &'static [Form],
    pub outlines: &'static [Outline; MOST_PARAMETERS],
    /// For each parameter, whether its core is packed in a buffer.
    pub are_buffered: [bool; MOST_PARAMETERS],
    pub numbers: Numbers,
    /// Whether each core is one value. The steps are then constants, so the loop can use vectors.
    pub is_dense: bool,
}

/// A plane for each call of a block.
#[derive(Clone, Copy)]
struct Track {
    first: Plane,
    step: isize,
}

/// A [`Source`] for each call of a block.
#[derive(Clone, Copy)]
struct Tracks<'a> {
    is_present: bool,
    planes: [Track; 3],
    gradient: Track,
    buffer: *mut u8,
    len: usize,
    shape: &'a [usize],
}

const NO_TRACK: Track = Track { first: Plane::ABSENT, step: 0 };
const NO_TRACKS: Tracks<'_> = Tracks {
    is_present: false,
    planes: [NO_TRACK; 3],
    gradient: NO_TRACK,
    buffer: std::ptr::null_mut(),
    len: 0,
    shape: &[],
};

/// The calls of a block, whose memory suits some [`Parameters`].
pub(super) struct Calls<'a> {
    pub len: usize,
    pub team: Option<&'a dyn Team>,
    tracks: ArrayVec<Tracks<'a>, MOST_PARAMETERS>,
}

impl<'a> Calls<'a> {
    #[inline(always)]
    pub fn of(block: &Block<'a>) -> Self {
        Self { len: block.len, team: block.team, tracks: ArrayVec::new() }
    }

    /// Finds the memory of each parameter. It fails unless that suits the parameter, and unless the
    /// calls will write every tensor that is to be written.
    #[inline(never)]
    pub fn prepare(&mut self, block: &mut Block<'a>, parameters: &Parameters) -> Result<()> {
        let Block { function, tensors, scratch, .. } = *block;
        block.workspace.reset();
        let is_reverse = matches!(parameters.numbers, Numbers::Slots | Numbers::Taped);
        let mut written = 0_u64;
        for (at, form) in parameters.forms.iter().enumerate() {
            let own =
                Wire { model: at as u8, planes: [Some(at as u8), None, None], gradient: None };
            let wire = function.wires.get(at).unwrap_or(&own);
            let shape = match tensors.get(usize::from(wire.model)) {
                Some(cores) => cores.as_ref().map(|cores| cores.shape),
                None => scratch.get(usize::from(wire.model) - tensors.len()).map(Vec::as_slice),
            };
            let Some(shape) = shape else {
                if !form.is_optional {
                    return Err(unsuited());
                }
                self.tracks.push(NO_TRACKS);
                continue;
            };
            let values = shape.iter().fold(1_usize, |values, &len| values.saturating_mul(len));
            let len = if form.lanes == 1 { values } else { values / form.lanes };
            if len * form.lanes != values || form.container == Container::One && len != 1 {
                return Err(unsuited());
            }
            // The threads of a team share just the results that the definition says are rows.
            let is_row = |form: &Form| form.container == Container::Row;
            if self.team.is_some()
                && (parameters.numbers != Numbers::Plain
                    || function.instances[0].forms.get(at).map(is_row) != Some(is_row(form)))
            {
                return Err(unsuited());
            }
            let mut track = |tensor: Option<u8>, form: &Form| {
                let Some((tensor, Some(cores))) =
                    tensor.and_then(|at| Some((at, tensors.get(usize::from(at))?)))
                else {
                    return Ok(NO_TRACK);
                };
                let is_first = !form.is_written || written >> tensor & 1 == 0;
                written |= u64::from(form.is_written) << tensor;
                let has_even_steps = !parameters.is_dense
                    || self.len == 1
                    || cores.step == form.dtype.itemsize() as isize;
                let is_as_long = std::ptr::eq(cores.shape, shape) || cores.shape == shape;
                cores
                    .track(form)
                    .filter(|_| is_first && has_even_steps && is_as_long)
                    .ok_or_else(unsuited)
            };
            let mut tracks = Tracks { is_present: true, len, shape, ..NO_TRACKS };
            if !(is_reverse && form.is_active && form.is_written) {
                tracks.planes[0] = track(wire.planes[0], form)?;
            }
            if parameters.numbers != Numbers::Plain && form.is_active {
                if !form.is_written {
                    tracks.planes[1] = track(wire.planes[1], form)?;
                    tracks.planes[2] = track(wire.planes[2], form)?;
                }
                if is_reverse {
                    tracks.gradient = track(
                        wire.gradient,
                        &form.of_gradient(parameters.numbers == Numbers::Taped),
                    )?;
                }
            }
            if parameters.are_buffered[at] {
                tracks.buffer = block.workspace.room(len, parameters.outlines[at].size)?;
            }
            let is_packed = form.is_active && parameters.numbers != Numbers::Plain;
            let may_be_absent =
                is_packed || matches!(form.container, Container::Row | Container::Accumulator);
            if !(tracks.planes[0].first.is_present() || form.is_written && may_be_absent) {
                let count = if parameters.is_dense { self.len } else { values };
                tracks.planes[0] = stand_in(block.workspace, form, count, parameters.is_dense)?;
            }
            self.tracks.push(tracks);
        }
        let is_written = |(at, cores): (usize, &Option<Cores<'_>>)| {
            cores.as_ref().is_none_or(|it| it.role == Role::Read || written >> at & 1 == 1)
        };
        if tensors.iter().enumerate().all(is_written) { Ok(()) } else { Err(unsuited()) }
    }

    /// Where a parameter's core is in one call.
    ///
    /// # Safety
    /// `prepare` must have succeeded for these parameters, and they must have one at `at`. The block
    /// must have that call.
    #[inline(always)]
    pub unsafe fn source(&self, parameters: &Parameters, at: usize, call: usize) -> Source<'a> {
        // SAFETY: `prepare` has listed each parameter.
        let (tracks, form) =
            unsafe { (self.tracks.get_unchecked(at), parameters.forms.get_unchecked(at)) };
        let has_formats = matches!(form.container, Container::Row | Container::Accumulator);
        // All that is known while compiling is restated, so that the loop need not ask.
        let plane = {
            #[inline(always)]
            |Track { first, step }: Track, has_formats: bool, is_certain: bool| {
                let step = if parameters.is_dense { form.dtype.itemsize() as isize } else { step };
                let format =
                    if is_certain || first.is_present() { Format::Native } else { Format::Absent };
                let start = first.start.wrapping_offset(step.wrapping_mul(call as isize));
                Plane { start, format: if has_formats { first.format } else { format } }
            }
        };
        let [value, first, second] = tracks.planes;
        let is_taped_input = parameters.numbers == Numbers::Taped && !form.is_written;
        Source {
            is_present: tracks.is_present || !form.is_optional,
            planes: [
                plane(value, has_formats, !form.is_written),
                plane(first, has_formats, false),
                plane(second, has_formats, false),
            ],
            gradient: plane(tracks.gradient, has_formats || is_taped_input, false),
            buffer: tracks.buffer,
            is_buffer_filled: call > 0 && value.step | first.step | second.step == 0,
            len: if form.container == Container::One { 1 } else { tracks.len },
            shape: tracks.shape,
        }
    }
}

impl Form {
    /// The form of the tensor that has a parameter's gradient.
    pub(super) fn of_gradient(&self, is_taped: bool) -> Self {
        let container = match self.container {
            _ if is_taped && !self.is_written => Container::Accumulator,
            Container::Accumulator => Container::Slice,
            container => container,
        };
        Self { container, is_written: !self.is_written, ..*self }
    }
}

impl Cores<'_> {
    /// `None` unless the cores suit a tensor of that form.
    #[inline(always)]
    fn track(&self, form: &Form) -> Option<Track> {
        let format = match (self.role, self.dtype) {
            (role, _) if (role == Role::Read) == form.is_written => return None,
            (Role::Discard, _) if form.can_add() => return Some(NO_TRACK),
            (Role::Sum, DType::FLOAT64) if form.can_add() => Format::Totals,
            (_, dtype) if dtype != form.lent_as(dtype) => return None,
            (_, DType::FLOAT16) if form.dtype == DType::FLOAT32 => Format::Half,
            (_, DType::BFLOAT16) if form.dtype == DType::FLOAT32 => Format::Bfloat,
            _ => Format::Native,
        };
        Some(Track { first: Plane { start: self.start, format }, step: self.step })
    }
}

/// Room for `count` values of a parameter that no tensor stands behind.
///
/// An input of this kind is a result's gradient, which a backward function is differentiated by. The
/// function is linear in it, so any value would do. It is 1, as the function may skip a gradient of 0.
#[cold]
fn stand_in(workspace: &mut Workspace, form: &Form, count: usize, is_dense: bool) -> Result<Track> {
    let size = form.dtype.itemsize();
    let start = workspace.room(count, size)?;
    for index in (0..count).take_while(|_| !form.is_written) {
        // SAFETY: there is aligned room for `count` values of the form's dtype.
        unsafe {
            match form.dtype {
                DType::FLOAT32 => start.cast::<f32>().add(index).write(1.0),
                DType::FLOAT64 => start.cast::<f64>().add(index).write(1.0),
                _ => return Err(unsuited()),
            }
        }
    }
    Ok(Track { first: Plane::of(start), step: if is_dense { size as isize } else { 0 } })
}

#[cold]
fn unsuited() -> Error {
    error!(Shape, "the tensors do not suit the function's parameters")
}
