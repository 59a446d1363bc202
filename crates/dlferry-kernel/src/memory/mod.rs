//! Reads and writes values where they are stored, one at a time or a chunk at a time.
//!
//! A float of 16 bits is widened as it is read, and rounded as it is written.

#![allow(unsafe_code)]

mod floats;
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86;

use core::ptr::null_mut;

/// How many values of a row are computed at once. It is the same at every vector level, so the order
/// of a sum is too.
pub const LANES: usize = 16;

/// The instructions that the calling code has been compiled with, and that the processor has.
#[derive(Clone, Copy, PartialEq)]
pub enum Vectors {
    Portable,
    /// AVX2, F16C and FMA.
    Avx2,
    /// Those, and the parts F, BW, DQ and VL of AVX-512.
    Avx512,
}

/// How the values of a [`Plane`] are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// As the type that they are read as.
    Native,
    /// As float16, for values that are read as `f32`.
    Half,
    /// As bfloat16, for values that are read as `f32`.
    Bfloat,
    /// As `f64` totals, to which floats are added when they are written. They are not read.
    Totals,
    /// Nowhere. They are read as zeros, and what is written is dropped.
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
}

/// The planes of a value and of its first two tangents. A number is written to the first plane alone,
/// which gets the number's last part.
pub type Planes = [Plane; 3];

impl Plane {
    pub const ABSENT: Self = Self { start: null_mut(), format: Format::Absent };

    #[inline(always)]
    pub fn of<E>(start: *mut E) -> Self {
        Self { start: start.cast(), format: Format::Native }
    }

    /// The planes of a number whose tangents are zero.
    #[inline(always)]
    pub fn alone(self) -> Planes {
        [self, Self::ABSENT, Self::ABSENT]
    }

    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.format != Format::Absent
    }

    #[inline(always)]
    pub(crate) fn at<E>(self, index: usize) -> *mut E {
        self.start.cast::<E>().wrapping_add(index)
    }
}

/// From 1 to [`LANES`] consecutive values. The lanes that are left over repeat the first value, so
/// a user's closure sees only what is in the row.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    pub count: usize,
    pub vectors: Vectors,
}

impl Chunk {
    /// The index of the value that a lane has.
    #[inline(always)]
    pub fn index(self, lane: usize) -> usize {
        self.start + if lane < self.count { lane } else { 0 }
    }

    /// # Safety
    /// The plane must hold the chunk, as values of `E`.
    #[inline(always)]
    unsafe fn load<E: Copy + Default>(self, plane: Plane) -> [E; LANES] {
        let first = plane.at::<E>(self.start);
        // SAFETY: each way reads only the chunk's values, with instructions that the processor has.
        unsafe {
            if self.count == LANES {
                return first.cast::<[E; LANES]>().read();
            }
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            if let Some(lanes) = x86::load_some(first, self) {
                return lanes;
            }
            padded(core::slice::from_raw_parts(first, self.count))
        }
    }

    /// # Safety
    /// The plane must hold the chunk, as values of `E`.
    #[inline(always)]
    unsafe fn store<E: Copy>(self, plane: Plane, lanes: [E; LANES]) {
        let first = plane.at::<E>(self.start);
        // SAFETY: each way writes only the chunk's values, with instructions that the processor has.
        unsafe {
            if self.count == LANES {
                return first.cast::<[E; LANES]>().write(lanes);
            }
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            if x86::store_some(first, lanes, self) {
                return;
            }
            first.copy_from_nonoverlapping({ lanes }.as_ptr(), self.count);
        }
    }
}

impl Chunk {
    /// # Safety
    /// The plane must hold the chunk, as initialised totals.
    #[inline(always)]
    unsafe fn add<E: Copy + Into<f64>>(self, plane: Plane, lanes: [E; LANES]) {
        // SAFETY: the plane holds the chunk as values of `f64`, which can be read and written.
        unsafe {
            let mut totals = self.load::<f64>(plane);
            for lane in 0..LANES {
                totals[lane] += lanes[lane].into();
            }
            self.store(plane, totals);
        }
    }
}

#[cold]
#[inline(never)]
fn padded<E: Copy + Default>(values: &[E]) -> [E; LANES] {
    let first = values.first().copied().unwrap_or_default();
    core::array::from_fn(|lane| values.get(lane).copied().unwrap_or(first))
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
    unsafe fn load_lanes(planes: Planes, chunk: Chunk) -> Self::Lanes;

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

/// Implements [`Stored`] for types that are never converted.
macro_rules! stored_as_they_are {
    ($($element:ty $(: $totals:ident)?),*) => {$(
        // SAFETY: each function passes on the very values that it is asked for.
        unsafe impl Stored for $element {
            crate::lanes_in_an_array!();

            #[inline(always)]
            unsafe fn read_at([plane, ..]: Planes, index: usize) -> Self {
                // SAFETY: the plane is present, so it holds the value in the native format.
                if plane.is_present() { unsafe { plane.at::<Self>(index).read() } } else { Self::default() }
            }

            #[inline(always)]
            unsafe fn write_at(plane: Plane, index: usize, value: Self) {
                if plane.is_present() {
                    // SAFETY: the plane is present, so it holds the value in the native format.
                    unsafe { plane.at::<Self>(index).write(value) }
                }
            }

            #[inline(always)]
            unsafe fn load_lanes([plane, ..]: Planes, chunk: Chunk) -> Self::Lanes {
                // SAFETY: the plane is present, so it holds the chunk in the native format.
                if plane.is_present() { unsafe { chunk.load(plane) } } else { [Self::default(); LANES] }
            }

            #[inline(always)]
            unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
                $(if plane.format == Format::$totals {
                    // SAFETY: the plane holds the chunk's totals.
                    return unsafe { chunk.add(plane, lanes) };
                })?
                if plane.is_present() {
                    // SAFETY: the plane is present, so it holds the chunk in the native format.
                    unsafe { chunk.store(plane, lanes) }
                }
            }
        }
    )*};
}

stored_as_they_are!(crate::Bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f64: Totals);
#[cfg(feature = "half")]
stored_as_they_are!(half::f16, half::bf16);
