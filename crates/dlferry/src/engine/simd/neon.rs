//! NEON, which every AArch64 processor has.

#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::asm;
use std::marker::PhantomData;

use super::blocks::{self, BlockKernels, Pair};
use super::elementwise::{DecodeHalf, EncodeHalf, Params, run};
use super::prefetch::LINE;
use super::tables::BLOCK;
use super::{Kernels, Level, PORTABLE};

/// The compiler already builds the other loops from NEON.
pub const KERNELS: Kernels = Kernels {
    level: Level::Neon,
    name: "neon",
    encode_half,
    decode_half,
    blocks: Some(&BLOCK_KERNELS),
    ..PORTABLE
};

/// Rounds `f32` to `float16`. It is assembly, because the half-precision intrinsics are
/// unstable in Rust 1.89.
///
/// # Safety
/// The pointers must meet the conditions of a `Loop`.
unsafe fn encode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let whole = count / 8 * 8;
    // SAFETY: the vectors and the tail together are the caller's `count` values.
    unsafe {
        for index in (0..whole).step_by(8) {
            let floats = vld1q_u8_x2(src.add(index * 4));
            let halves: uint8x16_t;
            asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                "fcvtn2 {0:v}.8h, {2:v}.4s",
                out(vreg) halves, in(vreg) floats.0, in(vreg) floats.1,
                options(pure, nomem, nostack),
            );
            vst1q_u8(dst.add(index * 2), halves);
        }
        run::<EncodeHalf>(params, src.add(whole * 4), dst.add(whole * 2), count % 8);
    }
}

/// # Safety
/// The pointers must meet the conditions of a `Loop`.
unsafe fn decode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let whole = count / 8 * 8;
    // SAFETY: the vectors and the tail together are the caller's `count` values.
    unsafe {
        for index in (0..whole).step_by(8) {
            let (low, high);
            asm!(
                "fcvtl {0:v}.4s, {2:v}.4h",
                "fcvtl2 {1:v}.4s, {2:v}.8h",
                out(vreg) low, out(vreg) high, in(vreg) vld1q_u8(src.add(index * 2)),
                options(pure, nomem, nostack),
            );
            vst1q_u8_x2(dst.add(index * 4), uint8x16x2_t(low, high));
        }
        run::<DecodeHalf>(params, src.add(whole * 2), dst.add(whole * 4), count % 8);
    }
}

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub fn prefetch_line(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

const BLOCK_KERNELS: BlockKernels = BlockKernels {
    transpose: [
        blocks::transpose::<Blocks, 16>,
        blocks::transpose::<Blocks, 8>,
        blocks::transpose::<Blocks, 4>,
        blocks::transpose::<Blocks, 2>,
        blocks::transpose::<Blocks, 1>,
    ],
    shuffle: blocks::shuffle::<Blocks>,
    // Arm cores bypass the cache by themselves when whole lines are written in sequence.
    // SAFETY: the caller promises that many lines on both sides.
    stream: |src, dst, lines| unsafe { src.copy_to_nonoverlapping(dst, lines * LINE) },
    fence: || {},
};

#[derive(Clone, Copy)]
#[repr(C)]
struct Blocks(uint8x16_t, uint8x16_t);

#[inline]
#[target_feature(enable = "neon")]
fn zip(a: uint8x16_t, b: uint8x16_t, size: usize) -> [uint8x16_t; 2] {
    macro_rules! zip_as {
        ($to_items:ident, $low:ident, $high:ident, $to_bytes:ident) => {{
            let a = $to_items(a);
            let b = $to_items(b);
            [$to_bytes($low(a, b)), $to_bytes($high(a, b))]
        }};
    }
    match size {
        1 => [vzip1q_u8(a, b), vzip2q_u8(a, b)],
        2 => zip_as!(vreinterpretq_u16_u8, vzip1q_u16, vzip2q_u16, vreinterpretq_u8_u16),
        4 => zip_as!(vreinterpretq_u32_u8, vzip1q_u32, vzip2q_u32, vreinterpretq_u8_u32),
        _ => zip_as!(vreinterpretq_u64_u8, vzip1q_u64, vzip2q_u64, vreinterpretq_u8_u64),
    }
}

impl Pair for Blocks {
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn zero() -> Self {
        Self(vdupq_n_u8(0), vdupq_n_u8(0))
    }

    #[inline]
    unsafe fn load(first: *const u8, second: *const u8) -> Self {
        // SAFETY: the caller promises a block at each address.
        unsafe { Self(vld1q_u8(first), vld1q_u8(second)) }
    }

    #[inline]
    unsafe fn load_with_gaps(first: *const u8, second: *const u8, offset: isize) -> Self {
        let (a, b);
        // SAFETY: the caller promises that both blocks are mapped.
        unsafe {
            asm!(
                "ldr {0:q}, [{2}, {4}]",
                "ldr {1:q}, [{3}, {4}]",
                out(vreg) a, out(vreg) b, in(reg) first, in(reg) second, in(reg) offset,
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        Self(a, b)
    }

    #[inline]
    unsafe fn store(self, first: *mut u8, second: *mut u8) {
        // SAFETY: the caller promises a block at each address.
        unsafe {
            vst1q_u8(first, self.0);
            vst1q_u8(second, self.1);
        }
    }

    #[inline]
    unsafe fn load_ends(first: *const u8, second: *const u8, len: usize) -> Self {
        // SAFETY: the caller promises `len` bytes at each address.
        let block = |at: *const u8| unsafe { vcombine_u8(vld1_u8(at), vld1_u8(at.add(len - 8))) };
        Self(block(first), block(second))
    }

    #[inline]
    unsafe fn store_ends(self, first: *mut u8, second: *mut u8, len: usize) {
        for (at, block) in [(first, self.0), (second, self.1)] {
            // SAFETY: the caller promises `len` bytes at each address.
            unsafe {
                vst1_u8(at, vget_low_u8(block));
                vst1_u8(at.add(len - 8), vget_high_u8(block));
            }
        }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn zip(self, other: Self, size: usize) -> [Self; 2] {
        if size == BLOCK {
            return [Self(self.0, other.0), Self(self.1, other.1)];
        }
        let first = zip(self.0, other.0, size);
        let second = zip(self.1, other.1, size);
        [Self(first[0], second[0]), Self(first[1], second[1])]
    }

    #[inline]
    unsafe fn merge(self, source: Self, picks: &[u8; BLOCK]) -> Self {
        // SAFETY: `picks` is one block.
        unsafe {
            let picks = vld1q_u8(picks.as_ptr());
            Self(vqtbx1q_u8(self.0, source.0, picks), vqtbx1q_u8(self.1, source.1, picks))
        }
    }
}

/// Puts this thread in the default floating-point mode, which casts and loops assume, until it is
/// dropped.
///
/// A thread may flush subnormals to zero, round another way or trap, as after
/// `torch.set_flush_denormal(True)`, and a pool thread keeps the mode of the thread that started
/// it.
pub struct DefaultFloatMode {
    /// The thread's own FPCR, if it had to be changed.
    replaced: Option<u64>,
    this_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    #[inline(always)]
    pub fn enter() -> Self {
        let own: u64;
        // SAFETY: this only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) own, options(nomem, nostack, preserves_flags)) };
        let replaced = (own != 0).then_some(own);
        if replaced.is_some() {
            // SAFETY: all zeros is the mode that Rust assumes.
            unsafe { asm!("msr fpcr, xzr", options(nostack, preserves_flags)) };
        }
        Self { replaced, this_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(own) = self.replaced {
            // SAFETY: this is the mode that the thread was in before.
            unsafe { asm!("msr fpcr, {}", in(reg) own, options(nostack, preserves_flags)) };
        }
    }
}
