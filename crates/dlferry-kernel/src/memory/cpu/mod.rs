//! Reads and writes a row on the CPU, a vector at a time.

#![allow(unsafe_code)]

mod floats;
mod groups;
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86;

pub(crate) use groups::Grouped;

use super::{Content, Format, Plane, Planes, Stored};
use crate::row::Sum;

/// How many values of a row are computed at once. It is the same at every vector level, so the order
/// of a sum is too.
pub const LANES: usize = 2 * GROUP;
/// How many values are computed at once at the end of a row.
pub const GROUP: usize = 8;

/// The instructions that the calling code has been compiled with, and that the processor has.
#[derive(Clone, Copy, PartialEq)]
pub enum Vectors {
    Portable,
    /// AVX2, F16C and FMA.
    Avx2,
    /// Those, and the parts F, BW, DQ and VL of AVX-512.
    Avx512,
}

impl Plane {
    #[inline(always)]
    fn group<E>(self, first: usize) -> *mut [E; GROUP] {
        self.at::<E>(first).cast()
    }

    #[inline(always)]
    #[allow(dead_code)]
    fn lanes<E>(self, chunk: Chunk) -> *mut [E; LANES] {
        self.at::<E>(chunk.start).cast()
    }

    /// Asks the cache for the values that the next call is likely to want in this chunk.
    #[inline(always)]
    #[allow(unused_variables)]
    fn prefetch<E>(self, chunk: Chunk) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if let Some(ahead) = chunk.ahead {
            let size =
                if self.format == Format::Native { size_of::<E>() } else { size_of::<u16>() };
            x86::prefetch(self.start.wrapping_add(size * (chunk.start + ahead)));
        }
    }
}

/// Consecutive values of a row: [`LANES`] of them, or at its end one [`GROUP`].
///
/// The last group steps back into the values before it, so that it is read and written whole. In a row
/// that is shorter than a group, the lanes that are left over repeat the first value. Either way, a
/// user's closure sees only what is in the row.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    /// The number of lanes.
    pub width: usize,
    /// The lanes that an earlier chunk has had already.
    pub skipped: usize,
    /// The number of values. It is the width, unless the row is shorter than a group.
    pub count: usize,
    pub vectors: Vectors,
    /// How many values further on a read also prefetches.
    pub ahead: Option<usize>,
}

impl Chunk {
    /// The index of the value that a lane has.
    #[inline(always)]
    pub fn index(self, lane: usize) -> usize {
        self.start + if lane < self.count { lane } else { 0 }
    }

    /// Gathers lanes from `group`, which gives a group of values from their first index.
    #[inline(always)]
    fn gather<E: Copy>(self, group: impl Fn(usize) -> [E; GROUP]) -> [E; LANES] {
        let low = group(self.start);
        joined_up([low, if self.width == LANES { group(self.start + GROUP) } else { low }])
    }

    /// Gives `group` each group of the lanes, with the index of its first value.
    #[inline(always)]
    fn scatter<E: Copy>(self, lanes: [E; LANES], group: impl Fn(usize, [E; GROUP])) {
        let [low, high] = in_groups(lanes);
        group(self.start, low);
        if self.width == LANES {
            group(self.start + GROUP, high);
        }
    }

    /// # Safety
    /// The plane must hold the chunk, as initialised totals, and the processor must have its vectors.
    /// The chunk must have whole groups.
    #[inline(always)]
    unsafe fn add<E: Grouped>(self, plane: Plane, lanes: [E; LANES]) {
        self.scatter(
            lanes,
            // SAFETY: the plane holds each group as values of `f64`, which can be read and written.
            #[inline(always)]
            |at, group| unsafe {
                let group = if self.width == LANES { group } else { E::fresh(group, self) };
                let totals = plane.group::<f64>(at);
                totals.write(f64::joined::<Sum>(
                    totals.read(),
                    E::doubled(group, self.vectors),
                    self.vectors,
                ));
            },
        );
    }
}

#[inline(always)]
pub(crate) fn in_groups<E: Copy>(lanes: [E; LANES]) -> [[E; GROUP]; 2] {
    // SAFETY: two groups are laid out as the lanes are.
    unsafe { (&raw const lanes).cast::<[[E; GROUP]; 2]>().read() }
}

#[inline(always)]
pub(crate) fn joined_up<E: Copy>(groups: [[E; GROUP]; 2]) -> [E; LANES] {
    // SAFETY: two groups are laid out as the lanes are.
    unsafe { (&raw const groups).cast::<[E; LANES]>().read() }
}

/// Reads a row that is shorter than a group.
///
/// # Safety
/// The plane must hold the first `count` values, and at least one.
#[cold]
#[inline(never)]
unsafe fn load_few<E: Stored>(plane: Plane, count: usize) -> [E; GROUP] {
    // SAFETY: each index is less than `count`.
    core::array::from_fn(|lane| unsafe {
        E::read_at(plane.alone(), if lane < count { lane } else { 0 })
    })
}

/// Writes a row that is shorter than a group.
///
/// # Safety
/// The plane must hold the first `count` values.
#[cold]
#[inline(never)]
unsafe fn store_few<E: Stored>(plane: Plane, count: usize, values: [E; GROUP]) {
    for (index, value) in values.into_iter().enumerate().take(count) {
        // SAFETY: the index is less than `count`.
        unsafe { E::write_at(plane, index, value) };
    }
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
                // SAFETY: the plane holds the value in its format.
                unsafe {
                    match plane.content {
                        Content::Absent => {}
                        $(Content::$totals => *plane.at::<Self>(index) += value,)?
                        _ => plane.at::<Self>(index).write(value),
                    }
                }
            }

            #[inline(always)]
            unsafe fn load_lanes([plane, ..]: Planes, chunk: Chunk) -> Self::Lanes {
                // SAFETY: the plane holds the chunk in its format.
                unsafe {
                    match plane.content {
                        _ if chunk.count < GROUP => chunk.gather(#[inline(always)] |_| load_few(plane, chunk.count)),
                        Content::Absent => [Self::default(); LANES],
                        _ => {
                            plane.prefetch::<Self>(chunk);
                            chunk.gather(#[inline(always)] |at| plane.group(at).read())
                        }
                    }
                }
            }

            #[inline(always)]
            unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
                // SAFETY: the plane holds the chunk in its format.
                unsafe {
                    match plane.content {
                        _ if chunk.count < GROUP => chunk.scatter(lanes, #[inline(always)] |_, it| store_few(plane, chunk.count, it)),
                        Content::Absent => {}
                        $(Content::$totals => chunk.add(plane, lanes),)?
                        _ => chunk.scatter(lanes, #[inline(always)] |at, it| plane.group(at).write(it)),
                    }
                }
            }
        }
    )*};
}

stored_as_they_are!(crate::Bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f64: Totals);
#[cfg(feature = "half")]
stored_as_they_are!(half::f16, half::bf16);
