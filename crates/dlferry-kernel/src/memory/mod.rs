//! Reads and writes values where they are stored, one at a time or a chunk at a time.
//!
//! A float of 16 bits is widened as it is read, and rounded as it is written.

#![allow(unsafe_code)]

#[cfg(not(dlferry_gpu))]
mod cpu;
#[cfg(dlferry_gpu)]
mod gpu;

use core::ptr::null_mut;

#[cfg(not(dlferry_gpu))]
pub use cpu::{Chunk, GROUP, LANES, Vectors};
#[cfg(not(dlferry_gpu))]
pub(crate) use cpu::{Grouped, in_groups, joined_up};
#[cfg(dlferry_gpu)]
pub use gpu::{Chunk, LANES, Vectors};

/// How the values of a [`Plane`] are stored.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Format {
    /// As the type that they are read as.
    Native,
    /// As float16, for values that are read as `f32`.
    Half,
    /// As bfloat16, for values that are read as `f32`.
    Bfloat,
}

/// What is behind a [`Plane`].
#[derive(Clone, Copy, PartialEq)]
// A whole word leaves no padding to copy.
#[repr(usize)]
pub enum Content {
    /// The values, in its format.
    Values,
    /// Totals, to which floats are added when they are written. They are not read. They are `f64` on the
    /// CPU, and on a GPU they have the type of the floats.
    Totals,
    /// Nothing. The values are read as zeros, and what is written is dropped.
    Absent,
}

/// Consecutive values in memory. A number with derivatives is read from a plane for each of its parts.
///
/// A plane *holds* a range of values of a type if it is absent, or if those values are aligned, lie
/// in one allocation and have its format. Values that are read must be initialised and stay as they
/// are, and nothing else may touch values that are written.
#[derive(Clone, Copy)]
pub struct Plane {
    pub start: *mut u8,
    pub format: Format,
    pub content: Content,
    /// From one value to the next, counted in values. Only a GPU reads rows that have gaps.
    #[cfg(dlferry_gpu)]
    pub step: isize,
}

/// The planes of a value and of its first two tangents. A number is written to the first plane alone,
/// which gets the number's last part.
pub type Planes = [Plane; 3];

impl Plane {
    pub const ABSENT: Self = Self { content: Content::Absent, ..Self::of::<u8>(null_mut()) };

    #[inline(always)]
    pub const fn of<E>(start: *mut E) -> Self {
        Self {
            start: start.cast(),
            format: Format::Native,
            content: Content::Values,
            #[cfg(dlferry_gpu)]
            step: 1,
        }
    }

    /// The planes of a number whose tangents are zero.
    #[inline(always)]
    pub fn alone(self) -> Planes {
        [self, Self::ABSENT, Self::ABSENT]
    }

    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.content != Content::Absent
    }

    #[inline(always)]
    pub(crate) fn at<E>(self, index: usize) -> *mut E {
        #[cfg(dlferry_gpu)]
        let index = index.wrapping_mul(self.step as usize);
        self.start.cast::<E>().wrapping_add(index)
    }
}

/// What a row can hold. Its lanes keep each part of a number in an array of its own, as vector
/// instructions need them.
///
/// # Safety
/// The functions must touch only the values that they are asked for, and a write must set them all.
/// Any bits must be a valid value.
#[diagnostic::on_unimplemented(
    message = "a row cannot hold `{Self}`",
    note = "its elements are `T`, floats, integers or `dlferry::Bool`; take anything else as a slice"
)]
pub unsafe trait Stored: Copy {
    type Lanes: Copy;
    /// Lanes as they come from memory, without the parts that are not stored there.
    type Loaded: Copy;

    fn loaded_lane(loaded: &Self::Loaded, lane: usize) -> Self;
    fn splat(value: Self) -> Self::Lanes;
    fn lane(lanes: &Self::Lanes, lane: usize) -> Self;
    fn set_lane(lanes: &mut Self::Lanes, lane: usize, value: Self);

    /// # Safety
    /// The planes must hold the value.
    unsafe fn read_at(planes: Planes, index: usize) -> Self;

    /// # Safety
    /// The plane must hold the value.
    unsafe fn write_at(plane: Plane, index: usize, value: Self);

    /// # Safety
    /// The planes must hold the chunk.
    unsafe fn load_lanes(planes: Planes, chunk: Chunk) -> Self::Loaded;

    /// # Safety
    /// The plane must hold the chunk.
    unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes);
}

/// The items of [`Stored`] for a type whose lanes are one array.
#[doc(hidden)]
#[macro_export]
macro_rules! lanes_in_an_array {
    () => {
        type Lanes = [Self; $crate::memory::LANES];
        type Loaded = Self::Lanes;

        #[inline(always)]
        fn loaded_lane(loaded: &Self::Lanes, lane: usize) -> Self {
            loaded[lane]
        }

        #[inline(always)]
        fn splat(value: Self) -> Self::Lanes {
            [value; $crate::memory::LANES]
        }

        #[inline(always)]
        fn lane(lanes: &Self::Lanes, lane: usize) -> Self {
            lanes[lane]
        }

        #[inline(always)]
        fn set_lane(lanes: &mut Self::Lanes, lane: usize, value: Self) {
            lanes[lane] = value;
        }
    };
}
