//! `f32` in memory, which may be float16 or bfloat16 there.

#![allow(unsafe_code)]

use super::groups::{on_avx512, on_x86};
#[cfg(all(target_arch = "x86_64", not(miri)))]
use super::x86;
use super::{Chunk, Content, Format, GROUP, LANES, Plane, Planes, Stored, load_few, store_few};
use crate::cast::{HALF, decode_bfloat16, encode_bfloat16};

/// Defines how a chunk is read and written in a format of 16 bits. The x86 functions are used where the
/// level has them.
macro_rules! narrow_formats {
    ($($load:ident $store:ident: $widen:ident $narrow:ident, $decode:expr, $encode:expr;)*) => {$(
        /// # Safety
        /// The plane must hold the chunk in this format, and the processor must have its vectors. The
        /// chunk must have whole groups.
        #[inline(always)]
        unsafe fn $load(plane: Plane, chunk: Chunk) -> [f32; LANES] {
            #[inline]
            fn plainly(codes: [u16; GROUP]) -> [f32; GROUP] {
                codes.map($decode)
            }
            on_avx512!(chunk, x86::avx512::$widen(plane.lanes(chunk).read()));
            chunk.gather(#[inline(always)] |at| {
                // SAFETY: the plane holds each group of the chunk.
                let codes = unsafe { plane.group(at).read() };
                on_x86!(chunk.vectors, x86::$widen(codes));
                plainly(codes)
            })
        }

        /// # Safety
        /// As for reading.
        #[inline(always)]
        unsafe fn $store(plane: Plane, chunk: Chunk, lanes: [f32; LANES]) {
            #[inline]
            fn plainly(values: [f32; GROUP]) -> [u16; GROUP] {
                values.map($encode)
            }
            on_avx512!(chunk, plane.lanes::<u16>(chunk).write(x86::avx512::$narrow(lanes)));
            chunk.scatter(lanes, #[inline(always)] |at, values| {
                on_x86!(chunk.vectors, plane.group::<u16>(at).write(x86::$narrow(values)));
                // SAFETY: the plane holds each group of the chunk.
                unsafe { plane.group::<u16>(at).write(plainly(values)) }
            });
        }
    )*};
}

narrow_formats! {
    load_halves store_halves: widen_halves narrow_halves,
        |code| HALF.decode(code.into()), |value| HALF.encode(value) as u16;
    load_bfloats store_bfloats: widen_bfloats narrow_bfloats, decode_bfloat16, encode_bfloat16;
}

// SAFETY: each function touches only the values that it is asked for, in the plane's format.
unsafe impl Stored for f32 {
    crate::lanes_in_an_array!();

    #[inline(always)]
    unsafe fn read_at([plane, ..]: Planes, index: usize) -> Self {
        // SAFETY: the plane holds the value in its format.
        unsafe {
            match plane.format {
                _ if !plane.is_present() => 0.0,
                Format::Native => plane.at::<Self>(index).read(),
                Format::Half => HALF.decode(plane.at::<u16>(index).read().into()),
                Format::Bfloat => decode_bfloat16(plane.at::<u16>(index).read()),
            }
        }
    }

    #[inline(always)]
    unsafe fn write_at(plane: Plane, index: usize, value: Self) {
        // SAFETY: the plane holds the value in its format.
        unsafe {
            match plane.format {
                _ if !plane.is_present() => {}
                _ if plane.content == Content::Totals => {
                    *plane.at::<f64>(index) += f64::from(value)
                }
                Format::Native => plane.at::<Self>(index).write(value),
                Format::Half => plane.at::<u16>(index).write(HALF.encode(value) as u16),
                Format::Bfloat => plane.at::<u16>(index).write(encode_bfloat16(value)),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_lanes([plane, ..]: Planes, chunk: Chunk) -> Self::Lanes {
        plane.prefetch::<Self>(chunk);
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            match plane.format {
                _ if chunk.count < GROUP => chunk.gather(
                    #[inline(always)]
                    |_| load_few(plane, chunk.count),
                ),
                _ if !plane.is_present() => [0.0; LANES],
                Format::Half => load_halves(plane, chunk),
                Format::Bfloat => load_bfloats(plane, chunk),
                Format::Native => {
                    on_avx512!(chunk, x86::avx512::whole(plane.lanes(chunk).read()));
                    chunk.gather(
                        #[inline(always)]
                        |at| plane.group(at).read(),
                    )
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_lanes(plane: Plane, chunk: Chunk, lanes: Self::Lanes) {
        // SAFETY: the plane holds the chunk in its format, and the processor has the chunk's vectors.
        unsafe {
            match plane.format {
                _ if chunk.count < GROUP => chunk.scatter(
                    lanes,
                    #[inline(always)]
                    |_, it| store_few(plane, chunk.count, it),
                ),
                _ if !plane.is_present() => {}
                _ if plane.content == Content::Totals => {
                    on_avx512!(chunk, {
                        let totals = plane.lanes::<f64>(chunk);
                        totals.write(x86::avx512::add_to_totals(totals.read(), lanes));
                    });
                    chunk.add(plane, lanes);
                }
                Format::Half => store_halves(plane, chunk, lanes),
                Format::Bfloat => store_bfloats(plane, chunk, lanes),
                Format::Native => {
                    on_avx512!(chunk, plane.lanes::<f32>(chunk).write(x86::avx512::whole(lanes)));
                    chunk.scatter(
                        lanes,
                        #[inline(always)]
                        |at, it| plane.group(at).write(it),
                    );
                }
            }
        }
    }
}
