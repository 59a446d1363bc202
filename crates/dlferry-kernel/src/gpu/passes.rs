//! What a kernel calls: the user's function, its tangent or its gradient.

#![allow(unsafe_code)]

use core::marker::PhantomData;

use super::failure::{Error, expect};
use super::group::Group;
use super::kernel::Variant;
use crate::Number;
use crate::derive::{Failure, Pass, Replayed, Seeded, Seeds, reverse};
use crate::launch::Interface;
use crate::lend::{
    self, Callable, MOST_PARAMETERS, Outline, Sources, call_with_tangents, have_one_core,
};
use crate::memory::Format;
use crate::row::Context;
use crate::scalar::{ScalarKind, ScalarValue};

/// What the attributes say about a function, whatever its element type.
pub trait Declared {
    /// A bit for each parameter whose elements are `T`.
    const GENERIC: u16 = 0;
    /// Each scalar's kind, and whether it is optional.
    const SCALARS: &[(ScalarKind, bool)] = &[];
    /// For each parameter, a number that it shares with those that the signature gives the same core.
    const CORES: &[u8] = &[];
    const IS_BACKWARD: bool = false;
}

/// The user's function, for the element type `T`.
pub trait Body<T>: Declared {
    /// There are none if the function is only for the CPU.
    const OUTLINES: [Outline; MOST_PARAMETERS];

    fn with_scalars(scalars: &[ScalarValue]) -> impl Callable<T, Error = Error>;
}

/// What a kernel does for each call.
pub trait Work {
    const INTERFACE: Interface;
    const SCALARS: &[(ScalarKind, bool)];
    const IS_BACKWARD: bool;
    /// Whether it can write gradients, which may have to be summed or may not be wanted.
    const ADDS: bool = Self::IS_BACKWARD || Self::INTERFACE.pass.is_some();
    /// Whether it can run on a GPU at all.
    const IS_POSSIBLE: bool = Self::INTERFACE.count > 0;

    /// # Safety
    /// The sources must suit the parameters as the interface holds them.
    unsafe fn call<'a>(scalars: &[ScalarValue], sources: impl Sources<'a>, group: Group);
}

const fn interface<B: Body<T>, T>(pass: Option<Pass>) -> Interface {
    Interface::new(&B::OUTLINES, B::GENERIC, B::SCALARS.len(), pass)
}

/// The function `B`, on plain elements `T`.
pub struct Plainly<B, T>(PhantomData<(B, T)>);

impl<B: Body<T>, T> Work for Plainly<B, T> {
    const INTERFACE: Interface = interface::<B, T>(None);
    const SCALARS: &[(ScalarKind, bool)] = B::SCALARS;
    const IS_BACKWARD: bool = B::IS_BACKWARD;

    #[inline(always)]
    unsafe fn call<'a>(scalars: &[ScalarValue], sources: impl Sources<'a>, group: Group) {
        // SAFETY: with no derivatives, every core is held as the function takes it.
        let outcome =
            unsafe { lend::call(&B::with_scalars(scalars), sources, Context::new(group)) };
        outcome.unwrap_or_else(|error| error.raise());
    }
}

/// The function `B`, on numbers `T` that have one tangent or two.
pub struct WithTangents<B, T>(PhantomData<(B, T)>);

impl<B: Body<T>, T: Number> Work for WithTangents<B, T> {
    const INTERFACE: Interface =
        interface::<B, T>(Some(if T::PLANES == 2 { Pass::Tangent } else { Pass::SecondTangent }));
    const SCALARS: &[(ScalarKind, bool)] = B::SCALARS;
    const IS_BACKWARD: bool = B::IS_BACKWARD;

    #[inline(always)]
    unsafe fn call<'a>(scalars: &[ScalarValue], sources: impl Sources<'a>, group: Group) {
        // SAFETY: the planes hold each core, and each packed one has a local place or a buffer.
        let outcome =
            unsafe { call_with_tangents(&B::with_scalars(scalars), sources, Context::new(group)) };
        outcome.unwrap_or_else(|error| error.raise());
    }
}

/// The gradient of the function `B`, in numbers `N`. The counts must be those of its [`Seeds`].
pub struct Reversed<B, N, const SLOTS: usize, const ROWS: usize>(PhantomData<(B, N)>);

impl<B, N: Number, const SLOTS: usize, const ROWS: usize> Work for Reversed<B, N, SLOTS, ROWS>
where
    B: Body<Seeded<N, SLOTS>> + Body<Replayed<N, ROWS>>,
{
    const INTERFACE: Interface = {
        let pass = Some(if N::IS_PLAIN { Pass::Reverse } else { Pass::ReverseTangent });
        let first = interface::<B, Seeded<N, SLOTS>>(pass);
        assert!(first.fingerprint == interface::<B, Replayed<N, ROWS>>(pass).fingerprint);
        first
    };
    const SCALARS: &[(ScalarKind, bool)] = B::SCALARS;
    const IS_BACKWARD: bool = B::IS_BACKWARD;
    const IS_POSSIBLE: bool = {
        let seeds = Seeds::of(&<B as Body<Seeded<N, SLOTS>>>::OUTLINES);
        seeds.is_possible && seeds.slots == SLOTS && seeds.rows == ROWS
    };

    #[inline(always)]
    unsafe fn call<'a>(scalars: &[ScalarValue], sources: impl Sources<'a>, group: Group) {
        let first = <B as Body<Seeded<N, SLOTS>>>::with_scalars(scalars);
        let again = <B as Body<Replayed<N, ROWS>>>::with_scalars(scalars);
        let has_one_length =
            const { have_one_core(&<B as Body<Seeded<N, SLOTS>>>::OUTLINES, B::CORES) };
        // SAFETY: the lists and the slots have been checked above. The host has checked the lengths against
        // the signature, and the planes hold each core.
        match unsafe { reverse((&first, &again), sources, group, has_one_length) } {
            Ok(()) => {}
            Err(Failure::Function(error)) => error.raise(),
            Err(Failure::TooManyReductions) => expect(
                false,
                "the function makes too many reductions for its gradient to be derived; write a backward function",
            ),
        }
    }
}

/// The variant that takes any strides and formats.
pub struct Strided;

impl Variant for Strided {
    const PACKS: Option<Format> = None;
}

/// The variant for packs, whose generic tensors hold `Held` and are seen as `Seen`.
pub struct InPacks<Held, Seen>(PhantomData<(Held, Seen)>);

impl<E> Variant for InPacks<E, E> {
    const PACKS: Option<Format> = Some(Format::Native);
}

impl Variant for InPacks<half::f16, f32> {
    const PACKS: Option<Format> = Some(Format::Half);
}

impl Variant for InPacks<half::bf16, f32> {
    const PACKS: Option<Format> = Some(Format::Bfloat);
}

/// Defines a kernel. `dlferry-build` makes an entry point of each function whose name has its prefix.
#[doc(hidden)]
#[macro_export]
macro_rules! __kernel {
    ($symbol:literal, $work:ty, $variant:ty) => {
        const _: () = {
            use $crate::__private::op::{Arguments, Interface, Work, run};

            const IT: Interface = <$work as Work>::INTERFACE;

            // SAFETY: the attribute puts a hash of the function in the symbol.
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn kernel(
                arguments: Arguments<{ IT.scalars }, { IT.count }, { IT.places }>,
            ) {
                // SAFETY: only dlferry launches a kernel, with an argument that it has checked.
                unsafe { run::<$work, $variant, _, _, _>(&arguments) }
            }
        };
    };
}
