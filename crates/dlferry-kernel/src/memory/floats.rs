//! `f32` in memory, which may be float16 or bfloat16 there.

#![allow(unsafe_code)]

use super::groups::on_x86;
#[cfg(all(target_arch = "x86_64", not(miri)))]
use super::x86;
use super::{Chunk, Format, GROUP, LANES, Plane, Planes, Stored, Vectors, load_few, store_few};
use crate::cast::{HALF, decode_bfloat16, encode_bfloat16};

/// Defines conversions of a group, each with the x86 function of its name if the level has that.
macro_rules! conversions {
    ($($name:ident: $from:ty => $to:ty, $plainly:expr;)*) => {$(
        /// # Safety
        /// The processor must have the vectors.
        #[inline(always)]
        #[allow(unused_variables)]
        unsafe fn $name(group: [$from; GROUP], vectors: Vectors) -> [$to; GROUP] {
            #[inline]
            fn plainly(group: [$from; GROUP]) -> [$to; GROUP] {
                group.map($plainly)
            }
            on_x86!(vectors, x86::$name(group));
            plainly(group)
        }
    )*};
}

conversions! {
    widen_halves: u16 => f32, |code| HALF.decode(code.into());
    widen_bfloats: u16 => f32, decode_bfloat16;
    narrow_halves: f32 => u16, |value| HALF.encode(value) as u16;
    narrow_bfloats: f32 => u16, encode_bfloat16;
}

// SAFETY: each function touches only the values that it is asked for, in the plane's format.
unsafe impl Stored for f32 {
    crate::lanes_in_an_array!();

    #[inline(always)]
    unsafe fn read_at([plane, ..]: Planes, index: usize) -> Self {
        // SAFETY: the plane holds the value in its format.
        unsafe {
            match plane.format {
                Format::Native => plane.at::<Self>(index).read(),
                Format::Half => HALF.decode(plane.at::<u16>(index).read().into()),
                Format::Bfloat => decode_bfloat16(plane.at::<u16>(index).read()),
                Format::Totals | Format::Absent => 0.0,
            }
        }
    }

    #[inline(always)]
    unsafe fn write_at(plane: Plane, index: usize, value: Self) {
        // SAFETY: the plane holds the value in its format.
        unsafe {
            match plane.format {
                Format::Native => plane.at::<Self>(index).write(value),
                Format::Half => plane.at::<u16>(index).write(HALF.encode(value) as u16),
                Format::Bfloat => plane.at::<u16>(index).write(encode_bfloat16(value)),
                Format::Totals => *plane.at::<f64>(index) += f64::from(value),
                Format::Absent => {}
            }
        }
    }

    #[inline(always)]
    unsafe fn load_lanes([plane, ..]: Planes, chunk: Chunk) -> Self::Lanes {
        let vectors = chunk.vectors;
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            if chunk.count < GROUP {
                chunk.gather(
                    #[inline(always)]
                    |_| load_few(plane, chunk.count),
                )
            } else if plane.format == Format::Native {
                chunk.gather(
                    #[inline(always)]
                    |at| plane.group(at).read(),
                )
            } else if plane.format == Format::Bfloat {
                chunk.gather(
                    #[inline(always)]
                    |at| widen_bfloats(plane.group(at).read(), vectors),
                )
            } else if plane.format == Format::Half {
                chunk.gather(
                    #[inline(always)]
                    |at| widen_halves(plane.group(at).read(), vectors),
                )
            } else {
                [0.0; LANES]
            }
        }
    }

    #[inline(always)]
    unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
        let vectors = chunk.vectors;
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            if chunk.count < GROUP {
                chunk.scatter(
                    lanes,
                    #[inline(always)]
                    |_, it| store_few(plane, chunk.count, it),
                );
            } else if plane.format == Format::Native {
                chunk.scatter(
                    lanes,
                    #[inline(always)]
                    |at, it| plane.group(at).write(it),
                );
            } else if plane.format == Format::Bfloat {
                chunk.scatter(
                    lanes,
                    #[inline(always)]
                    |at, it| plane.group(at).write(narrow_bfloats(it, vectors)),
                );
            } else if plane.format == Format::Totals {
                chunk.add(plane, lanes);
            } else if plane.format == Format::Half {
                chunk.scatter(
                    lanes,
                    #[inline(always)]
                    |at, it| plane.group(at).write(narrow_halves(it, vectors)),
                );
            }
        }
    }
}
