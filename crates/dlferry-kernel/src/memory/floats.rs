//! `f32` in memory, which may be float16 or bfloat16 there.

#![allow(unsafe_code)]

#[cfg(all(target_arch = "x86_64", not(miri)))]
use super::x86;
use super::{Chunk, Format, LANES, Plane, Planes, Stored, Vectors};
use crate::cast::{HALF, decode_bfloat16, encode_bfloat16};

/// Converts each lane, with the x86 function of that name if the level has it.
macro_rules! converted {
    ($lanes:expr, $vectors:expr, $avx2:ident, $avx512:ident, |$value:ident| $plainly:expr) => {{
        let lanes = $lanes;
        match $vectors {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Vectors::Avx2 => x86::$avx2(lanes),
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Vectors::Avx512 => x86::$avx512(lanes),
            _ => {
                let mut results = [Default::default(); LANES];
                for lane in 0..LANES {
                    let $value = lanes[lane];
                    results[lane] = $plainly;
                }
                results
            }
        }
    }};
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
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            if plane.format == Format::Native {
                return chunk.load(plane);
            }
            if plane.format == Format::Absent {
                return [0.0; LANES];
            }
            let codes = chunk.load::<u16>(plane);
            if plane.format == Format::Bfloat {
                converted!(codes, chunk.vectors, widen_bfloats, widen_bfloats_512, |code| {
                    decode_bfloat16(code)
                })
            } else {
                converted!(codes, chunk.vectors, widen_halves, widen_halves_512, |code| {
                    HALF.decode(code.into())
                })
            }
        }
    }

    #[inline(always)]
    unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            if plane.format == Format::Native {
                return chunk.store(plane, lanes);
            }
            let codes = match plane.format {
                Format::Bfloat => {
                    converted!(lanes, chunk.vectors, narrow_bfloats, narrow_bfloats_512, |value| {
                        encode_bfloat16(value)
                    })
                }
                Format::Half => {
                    converted!(lanes, chunk.vectors, narrow_halves, narrow_halves_512, |value| {
                        HALF.encode(value) as u16
                    })
                }
                Format::Totals => return chunk.add(plane, lanes),
                _ => return,
            };
            chunk.store::<u16>(plane, codes);
        }
    }
}
