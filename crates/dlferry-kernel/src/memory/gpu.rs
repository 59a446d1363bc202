//! Reads and writes a row on a GPU, where the threads of a *group* share it.
//!
//! A thread takes either one value at a time, wherever it lies, or a *pack* of neighbours in one access
//! of up to 16 bytes.

#![allow(unsafe_code)]

use core::mem::{transmute_copy, zeroed};
use core::ops::Add;

use super::{Content, Format, Plane, Planes, Stored};
use crate::cast::{decode_bfloat16, encode_bfloat16};
pub use crate::gpu::group::Group as Vectors;
use crate::gpu::machine::{narrow_to_half, widen_half};
pub use crate::launch::WIDEST_PACK as LANES;

/// The values of a row that one thread computes at once: one, or a pack.
///
/// A plane *holds* a pack only if its step is 1, and the pack is aligned to its size or to 16 bytes.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    /// The number of values, which is a power of two.
    pub width: usize,
    pub vectors: Vectors,
}

impl Chunk {
    /// The index of the value that a lane has.
    #[inline]
    pub fn index(self, lane: usize) -> usize {
        self.start + lane
    }
}

/// Sixteen bytes, which the hardware moves in one access.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Quad([u32; 4]);

/// Lanes with the alignment of the widest access.
#[repr(C, align(16))]
struct Aligned<E>([E; LANES]);

/// Copies a pack in the fewest accesses. The size is a constant, so only one of the branches is compiled.
///
/// # Safety
/// The size must be a power of two. Both places must have that many bytes, aligned to it or to 16.
#[inline]
unsafe fn copy_pack(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: each access has at most `bytes`, and needs no more alignment than the places have.
    // Unlike `read` and `write`, these expressions check that alignment in the tests' build.
    unsafe {
        match bytes {
            1 => *to = *from,
            2 => *to.cast::<u16>() = *from.cast(),
            4 => *to.cast::<u32>() = *from.cast(),
            8 => *to.cast::<u64>() = *from.cast(),
            _ => {
                for at in 0..bytes / size_of::<Quad>() {
                    *to.cast::<Quad>().add(at) = *from.cast::<Quad>().add(at);
                }
            }
        }
    }
}

/// The values of a chunk, as they are stored. The lanes past its width are zeros.
///
/// # Safety
/// The plane must be present, and hold the chunk as values of `E`. Zeros must be a valid `E`.
#[inline]
unsafe fn load<E: Copy>(plane: Plane, chunk: Chunk) -> [E; LANES] {
    // SAFETY: the lanes have room for any chunk, and the plane holds this one.
    unsafe {
        let mut lanes = zeroed::<Aligned<E>>();
        let first = plane.at::<E>(chunk.start);
        copy_pack(first.cast(), (&raw mut lanes).cast(), chunk.width * size_of::<E>());
        lanes.0
    }
}

/// # Safety
/// The plane must be present, and hold the chunk as values of `E`.
#[inline]
unsafe fn store<E: Copy>(plane: Plane, chunk: Chunk, lanes: [E; LANES]) {
    let lanes = Aligned(lanes);
    let first = plane.at::<E>(chunk.start);
    // SAFETY: the lanes have the values of any chunk, and the plane holds this one.
    unsafe { copy_pack((&raw const lanes).cast(), first.cast(), chunk.width * size_of::<E>()) }
}

/// What `convert` makes of each lane of a chunk.
#[inline]
fn converted<E: Copy + Default>(chunk: Chunk, convert: impl Fn(usize) -> E) -> [E; LANES] {
    let mut lanes = [E::default(); LANES];
    for (lane, value) in lanes.iter_mut().enumerate().take(chunk.width) {
        *value = convert(lane);
    }
    lanes
}

/// # Safety
/// The plane must hold the chunk as totals of `F`.
#[inline]
unsafe fn add<F: Copy + Default + Add<Output = F>>(plane: Plane, chunk: Chunk, lanes: [F; LANES]) {
    // SAFETY: the plane holds the chunk, and totals can be read and written.
    unsafe {
        let totals = load::<F>(plane, chunk);
        store(
            plane,
            chunk,
            converted(
                chunk,
                #[inline]
                |lane| totals[lane] + lanes[lane],
            ),
        );
    }
}

/// The chunk of one value.
#[inline]
fn single(index: usize) -> Chunk {
    Chunk { start: index, width: 1, vectors: Vectors::ALONE }
}

/// Implements [`Stored`]. Only floats can be added to totals, of which `u16` may have the bits, and only `f32` can be narrow.
macro_rules! stored {
    ($($element:ty $(: $add:path $(, $narrow:ident)?)?;)*) => {$(
        // SAFETY: each function touches only the values that it is asked for, in the plane's format.
        unsafe impl Stored for $element {
            crate::lanes_in_an_array!();

            #[inline]
            unsafe fn read_at(planes: Planes, index: usize) -> Self {
                // SAFETY: a plane that holds a value holds the chunk of just that value.
                unsafe { Self::load_lanes(planes, single(index))[0] }
            }

            #[inline]
            unsafe fn write_at(plane: Plane, index: usize, value: Self) {
                // SAFETY: a plane that holds a value holds the chunk of just that value.
                unsafe { Self::store_lanes(plane, single(index), [value; LANES]) }
            }

            #[inline]
            unsafe fn load_lanes([plane, ..]: Planes, chunk: Chunk) -> Self::Lanes {
                // SAFETY: a plane that is present holds the chunk in its format.
                unsafe {
                    match plane.format {
                        _ if !plane.is_present() => [Self::default(); LANES],
                        $($(Format::Half | Format::Bfloat => $narrow::load(plane, chunk),)?)?
                        _ => load(plane, chunk),
                    }
                }
            }

            #[inline]
            unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
                // SAFETY: a plane that is present holds the chunk: as totals, or else in its format.
                unsafe {
                    match (plane.content, plane.format) {
                        (Content::Absent, _) => {}
                        $((Content::Totals, _) => $add(plane, chunk, lanes),
                        $((_, Format::Half | Format::Bfloat) => $narrow::store(plane, chunk, lanes),)?)?
                        _ => store(plane, chunk, lanes),
                    }
                }
            }
        }
    )*};
}

stored! {
    crate::Bool; i8; i16; i32; i64; isize; u8; u32; u64; usize;
    u16: narrow::add;
    half::f16: narrow::add;
    half::bf16: narrow::add;
    f32: add, narrow;
    f64: add;
}

/// Values of `f32` that are stored in 16 bits.
mod narrow {
    use super::*;

    /// # Safety
    /// The plane must hold the chunk in its format, which is narrow.
    #[inline]
    pub unsafe fn load(plane: Plane, chunk: Chunk) -> [f32; LANES] {
        // SAFETY: both narrow formats are stored as 16 bits.
        unsafe { widened(plane, chunk, super::load::<u16>(plane, chunk)) }
    }

    /// Adds floats of 16 bits, which have the plane's format, to its totals of `f32`.
    ///
    /// # Safety
    /// The plane must hold the chunk as such totals, and `E` must have 16 bits.
    #[inline]
    pub unsafe fn add<E>(plane: Plane, chunk: Chunk, codes: [E; LANES]) {
        // SAFETY: the codes have 16 bits, and the plane holds the totals.
        unsafe { super::add(plane, chunk, widened(plane, chunk, codes)) }
    }

    /// # Safety
    /// `E` must have 16 bits.
    #[inline]
    unsafe fn widened<E>(plane: Plane, chunk: Chunk, codes: [E; LANES]) -> [f32; LANES] {
        // SAFETY: two codes of 16 bits are laid out as a word.
        let words: [u32; LANES / 2] = unsafe { transmute_copy(&codes) };
        converted(
            chunk,
            #[inline]
            |lane| {
                let code = (words[lane / 2] >> (16 * (lane % 2))) as u16;
                match plane.format {
                    Format::Half => widen_half(code.into()),
                    _ => decode_bfloat16(code),
                }
            },
        )
    }

    /// # Safety
    /// The plane must hold the chunk in its format, which is narrow.
    #[inline]
    pub unsafe fn store(plane: Plane, chunk: Chunk, lanes: [f32; LANES]) {
        let mut words = [0_u32; LANES / 2];
        for lane in 0..chunk.width {
            let code = match plane.format {
                Format::Half => narrow_to_half(lanes[lane]),
                _ => encode_bfloat16(lanes[lane]).into(),
            };
            words[lane / 2] |= code << (16 * (lane % 2));
        }
        // SAFETY: both narrow formats are stored as 16 bits. Two of those are laid out as a word.
        unsafe { super::store::<u16>(plane, chunk, transmute_copy(&words)) }
    }
}
