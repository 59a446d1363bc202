//! Lends cores to the user's function, as the types that it takes.

#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use super::definition::{Container, Form, Instance, Number};
use crate::element::checked_dtype;
use crate::engine::Level;
use crate::error::{Error, Result, bail, error};
use crate::{DType, Element, Fixed, View, ViewMut};

/// One tensor's cores for some consecutive calls. Each is row-major.
#[derive(Clone, Copy)]
pub(super) struct Cores<'a> {
    pub start: *mut u8,
    /// The bytes from one to the next.
    pub step: isize,
    pub shape: &'a [usize],
    pub dtype: DType,
    pub is_written: bool,
}

/// Some consecutive calls of a function.
pub struct Block<'a> {
    len: usize,
    /// For each tensor parameter, unless it is absent.
    tensors: &'a [Option<Cores<'a>>],
    scalars: &'a [Number],
    level: Level,
    /// Whether every element of every written core has been set.
    is_done: bool,
}

/// Makes `len` calls. Unless it fails, every core that is to be written has been.
///
/// # Safety
/// Each tensor must have that many cores, aligned to the size of their dtype. Those that are read
/// must be initialised, and stay as they are. Nothing else may touch those that are written, and
/// they must not overlap the other cores of their call.
#[inline]
pub(super) unsafe fn run(
    instance: &Instance,
    (len, tensors): (usize, &[Option<Cores<'_>>]),
    scalars: &[Number],
    level: Level,
) -> Result<()> {
    let mut block = Block { len, tensors, scalars, level, is_done: false };
    // The tensors hold plain numbers, which a panic cannot leave invalid.
    catch_unwind(AssertUnwindSafe(|| (instance.run)(&mut block))).map_err(panicked)??;
    if !block.is_done {
        bail!(Panic, "the function was never called");
    }
    Ok(())
}

#[cold]
pub(super) fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
    error!(Panic, "the Rust function panicked: {}", text.unwrap_or("with no message"))
}

impl Block<'_> {
    /// The value of a scalar parameter.
    #[inline]
    pub fn scalar(&self, index: usize) -> Number {
        self.scalars[index]
    }

    /// Makes every call, from code that is compiled for the vector level. `L` lists the types of
    /// the tensor parameters as `(A, (B, ()))`.
    ///
    /// # Panics
    /// If those do not suit the memory.
    #[inline(always)]
    pub fn each<L: List>(&mut self, call: impl Fn(L::Lent<'_>) -> Result<()>) -> Result<()> {
        let sources = L::prepare(self, 0, L::IS_DENSE);
        let len = self.len;
        self.level.call(
            #[inline(always)]
            move || {
                for index in 0..len {
                    // SAFETY: the block has `len` calls, and what one call is lent is gone before the next.
                    call(unsafe { L::lend(&sources, index, L::IS_DENSE) })?;
                }
                Result::<()>::Ok(())
            },
        )?;
        self.is_done = true;
        Ok(())
    }
}

/// What a user's function returns.
#[diagnostic::on_unimplemented(
    message = "an operator's function cannot return `{Self}`",
    note = "write results through `&mut` parameters, and return nothing or `dlferry::Result<()>`"
)]
pub trait Outcome {
    /// Whether the call went well.
    fn into_result(self) -> Result<()>;
}

impl Outcome for () {
    #[inline(always)]
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: Into<Error>> Outcome for Result<(), E> {
    #[inline(always)]
    fn into_result(self) -> Result<()> {
        self.map_err(Into::into)
    }
}

/// An element of a core.
///
/// # Safety
/// The type must be `LANES` values of `DTYPE` with no padding, and any bits must be a valid value.
pub unsafe trait Item: Copy + 'static {
    const DTYPE: DType;
    const LANES: usize;
    const IS_INDEX: bool = false;
    const IS_UNSIGNED_INDEX: bool = false;
}

// SAFETY: an `Element` makes the promise of `Item` about its dtype, which is split into lanes here.
unsafe impl<E: Element> Item for E {
    const DTYPE: DType = checked_dtype::<E>().lane();
    const LANES: usize = E::DTYPE.lanes() as usize;
}

// SAFETY: the crate builds for 64-bit targets only, where any `i64` is a valid `usize`.
unsafe impl Item for usize {
    const DTYPE: DType = DType::INT64;
    const LANES: usize = 1;
    const IS_INDEX: bool = true;
    const IS_UNSIGNED_INDEX: bool = true;
}

// SAFETY: the crate builds for 64-bit targets only, where an `isize` is an `i64`.
unsafe impl Item for isize {
    const DTYPE: DType = DType::INT64;
    const LANES: usize = 1;
    const IS_INDEX: bool = true;
}

const fn form<E: Item>(container: Container, is_written: bool) -> Form {
    let size = E::DTYPE.itemsize();
    assert!(E::DTYPE.bits() as usize == 8 * size, "an operator's elements must fill whole bytes");
    assert!(size.is_multiple_of(align_of::<E>()), "an element must be aligned as its lanes are");
    Form {
        dtype: E::DTYPE,
        lanes: E::LANES,
        container,
        is_written,
        is_optional: false,
        holds_indices: E::IS_INDEX,
        is_unsigned_index: E::IS_UNSIGNED_INDEX,
    }
}

/// One parameter's cores in a block, found to suit its form.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    start: *mut u8,
    step: isize,
    /// The elements of one core.
    len: usize,
    core: &'a [usize],
}

impl<'a> Source<'a> {
    /// `None` for an optional parameter that has no tensor.
    #[inline(always)]
    fn new(block: &Block<'a>, parameter: usize, form: Form, is_dense: bool) -> Option<Self> {
        let Some(Cores { start, step, shape, dtype, is_written }) = block.tensors[parameter] else {
            assert!(form.is_optional, "a required tensor is missing");
            return None;
        };
        let values = shape.iter().product::<usize>();
        let size = form.dtype.itemsize() as isize;
        assert!(
            (dtype, is_written) == (form.dtype, form.is_written)
                && values.is_multiple_of(form.lanes)
                && (form.container != Container::One || values == form.lanes)
                && (!is_dense || step == size || block.len == 1),
            "a tensor does not suit its parameter"
        );
        Some(Self { start, step, len: values / form.lanes, core: shape })
    }

    /// # Safety
    /// The source must have been made for a form of `E` that reads, and the block have that call.
    #[inline(always)]
    unsafe fn read<'b, E: Item>(self, index: usize, len: usize) -> &'b [E] {
        // SAFETY: a block has aligned, initialised cores, which nothing writes during a call.
        unsafe { slice::from_raw_parts(self.start.offset(self.step * index as isize).cast(), len) }
    }

    /// # Safety
    /// The source must have been made for a form of `E` that writes, and the block must have that
    /// call. Nothing else may refer to the core.
    #[inline(always)]
    unsafe fn write<'b, E: Item>(self, index: usize, len: usize) -> &'b mut [E] {
        // SAFETY: a block has aligned cores that nothing else touches. They may be
        // uninitialised, or hold another call's values, until they are zeroed here.
        unsafe {
            let first = self.start.offset(self.step * index as isize).cast::<E>();
            first.write_bytes(0, len);
            slice::from_raw_parts_mut(first, len)
        }
    }

    #[inline(always)]
    fn shape<const N: usize>(self) -> [usize; N] {
        *self.core.first_chunk().expect("a view has no more axes than its core")
    }
}

/// The type of a tensor parameter.
///
/// # Safety
/// `lend` must keep to `FORM`, and set every element of a core that is written.
#[diagnostic::on_unimplemented(
    message = "an operator's function cannot take `{Self}`",
    note = "a tensor is a reference, a slice or a view of fixed rank, or an `Option` of one",
    note = "its elements are numbers, arrays of them, `dlferry::Bool`, or `usize` or `isize` for indices"
)]
pub unsafe trait Parameter {
    /// What the type says about its tensor.
    const FORM: Form;
    /// The type, for one call.
    type Lent<'a>;

    /// # Safety
    /// `source` must have been made for `FORM`, and its block have that call. The result must be
    /// gone before the next is made.
    unsafe fn lend<'a>(source: Option<Source<'_>>, index: usize) -> Self::Lent<'a>;
}

/// Stands for an element that is taken by value.
pub struct Copied<E>(PhantomData<E>);

macro_rules! parameters {
    ($([$($generics:tt)*] $own:ty => $lent:ty: $container:expr, $is_written:literal,
        |$source:ident, $index:ident| $lend:expr;)*) => {$(
        // SAFETY: each reads or writes the whole core, as its form says.
        unsafe impl<$($generics)*> Parameter for $own {
            const FORM: Form = form::<E>($container, $is_written);
            type Lent<'a> = $lent;

            #[inline(always)]
            unsafe fn lend<'a>(source: Option<Source<'_>>, $index: usize) -> Self::Lent<'a> {
                // SAFETY: the source was made for this form, and only an optional form has none. The
                // caller promises that the block has this call, and that nothing else is lent.
                unsafe {
                    let $source = source.unwrap_unchecked();
                    $lend
                }
            }
        }
    )*};
}

const MISSHAPEN: &str = "a view's elements take the rest of its core's axes";

parameters! {
    [E: Item] Copied<E> => E: Container::One, false, |it, at| it.read(at, 1)[0];
    [E: Item] &E => &'a E: Container::One, false, |it, at| &it.read(at, 1)[0];
    [E: Item] &mut E => &'a mut E: Container::One, true, |it, at| &mut it.write(at, 1)[0];
    [E: Item] &[E] => &'a [E]: Container::Slice, false, |it, at| it.read(at, it.len);
    [E: Item] &mut [E] => &'a mut [E]: Container::Slice, true, |it, at| it.write(at, it.len);
    [E: Element, const N: usize] View<'_, E, Fixed<N>> => View<'a, E, Fixed<N>>:
        Container::View { rank: N }, false,
        |it, at| View::from_slice(it.shape(), it.read(at, it.len)).expect(MISSHAPEN);
    [E: Element, const N: usize] ViewMut<'_, E, Fixed<N>> => ViewMut<'a, E, Fixed<N>>:
        Container::View { rank: N }, true,
        |it, at| ViewMut::from_slice(it.shape(), it.write(at, it.len)).expect(MISSHAPEN);
}

// SAFETY: a core that is there goes to `P`, whose form is the same.
unsafe impl<P: Parameter> Parameter for Option<P> {
    const FORM: Form = Form { is_optional: true, ..P::FORM };
    type Lent<'a> = Option<P::Lent<'a>>;

    #[inline(always)]
    unsafe fn lend<'a>(source: Option<Source<'_>>, index: usize) -> Self::Lent<'a> {
        // SAFETY: the source was made for this form, which differs from that of `P` only in being
        // optional.
        source.is_some().then(|| unsafe { P::lend(source, index) })
    }
}

/// The types of a function's tensor parameters.
///
/// # Safety
/// `lend` must lend every parameter that `prepare` was shown.
pub unsafe trait List {
    /// Whether each is one value. The steps are then constants, so the loop can use vectors.
    const IS_DENSE: bool;
    type Sources<'a>;
    type Lent<'a>;

    fn prepare<'a>(block: &Block<'a>, first: usize, is_dense: bool) -> Self::Sources<'a>;

    /// # Safety
    /// The sources must come from `prepare` with the same `is_dense`, and their block must have that
    /// call. The result must be gone before the next is made.
    unsafe fn lend<'a>(from: &Self::Sources<'_>, index: usize, is_dense: bool) -> Self::Lent<'a>;
}

// SAFETY: `prepare` panics unless no parameter is left, so there is nothing to lend.
unsafe impl List for () {
    const IS_DENSE: bool = true;
    type Sources<'a> = ();
    type Lent<'a> = ();

    #[inline(always)]
    fn prepare(block: &Block<'_>, first: usize, _: bool) {
        assert!(first == block.tensors.len(), "a tensor has no parameter");
    }

    #[inline(always)]
    unsafe fn lend<'a>((): &(), _: usize, _: bool) -> Self::Lent<'a> {}
}

// SAFETY: `lend` lends the first parameter itself, and `Rest` lends all the others.
unsafe impl<P: Parameter, Rest: List> List for (P, Rest) {
    const IS_DENSE: bool =
        matches!(P::FORM.container, Container::One) && P::FORM.lanes == 1 && Rest::IS_DENSE;
    type Sources<'a> = (Option<Source<'a>>, Rest::Sources<'a>);
    type Lent<'a> = (P::Lent<'a>, Rest::Lent<'a>);

    #[inline(always)]
    fn prepare<'a>(block: &Block<'a>, first: usize, is_dense: bool) -> Self::Sources<'a> {
        (Source::new(block, first, P::FORM, is_dense), Rest::prepare(block, first + 1, is_dense))
    }

    #[inline(always)]
    unsafe fn lend<'a>(from: &Self::Sources<'_>, index: usize, is_dense: bool) -> Self::Lent<'a> {
        let step = const { P::FORM.dtype.itemsize() as isize };
        let source = from.0.map(|source| if is_dense { Source { step, ..source } } else { source });
        // SAFETY: `prepare` made each source for its parameter's form, and checked that a dense step
        // is the size of one value. The caller promises that the block has this call.
        unsafe { (P::lend(source, index), Rest::lend(&from.1, index, is_dense)) }
    }
}
