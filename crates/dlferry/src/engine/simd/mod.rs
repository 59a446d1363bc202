//! The loops that depend on the processor, and the choice between them.

pub mod blocks;
pub mod elementwise;
#[cfg(all(target_arch = "aarch64", not(miri)))]
mod neon;
pub mod prefetch;
pub mod screen;
pub mod tables;
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86;

use std::sync::atomic::{AtomicU8, Ordering};

use blocks::BlockKernels;
use dlferry_kernel::memory::Vectors;
use elementwise::{
    Body, DecodeByte, DecodeHalf, EncodeBfloat16, EncodeByte, EncodeHalf, Loop, PackSixes,
    ScreenedLoop, UnpackSixes,
};
#[cfg(all(target_arch = "aarch64", not(miri)))]
pub(crate) use neon::{DefaultFloatMode, prefetch_line};
#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
pub(crate) use other::{DefaultFloatMode, prefetch_line};
#[cfg(all(target_arch = "x86_64", not(miri)))]
pub(crate) use x86::{blocks::prefetch_line, loops::DefaultFloatMode};

use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};

/// The environment variable that forces a [`Level`].
const SETTING: &str = "DLFERRY_SIMD";

/// A set of kernels. Only [`Level::available`] hands out the levels that need processor features,
/// so holding a level proves that it can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    /// The reference: one value at a time.
    Scalar,
    /// What the compiler makes of plain loops for the target's baseline.
    Portable,
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    Neon,
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    Avx2,
    /// For the loops that users write. Copies and casts are bound by memory, and use the kernels of
    /// AVX2 here too.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    Avx512,
}

/// A loop, and its twin with a screen in it if it has one.
type Twins = (Loop, Option<ScreenedLoop>);

/// The kernels that a level may have written by hand. A byte holds any signed float of 8 bits or
/// fewer.
pub(super) struct Kernels {
    level: Level,
    name: &'static str,
    is_available: fn() -> bool,
    pub encode_half: Loop,
    pub decode_half: Loop,
    pub encode_bfloat16: Loop,
    pub encode_byte: Loop,
    pub decode_byte: Loop,
    /// The loops that unpack and pack groups of four 6-bit values.
    pub sixes: [Loop; 2],
    /// The loop from `f32` to a narrower float, with a screen in it.
    pub screened_encoder: fn(DType) -> Option<ScreenedLoop>,
    /// The loop from `f32` or `f64` to an integer.
    pub truncation: fn(DType, DType) -> Option<Twins>,
    /// The kernels that rearrange bytes in registers.
    pub blocks: Option<&'static BlockKernels>,
}

const PORTABLE: Kernels = Kernels {
    level: Level::Portable,
    name: "portable",
    is_available: || true,
    encode_half: EncodeHalf::RUN,
    decode_half: DecodeHalf::RUN,
    encode_bfloat16: EncodeBfloat16::RUN,
    encode_byte: EncodeByte::RUN,
    decode_byte: DecodeByte::RUN,
    sixes: [UnpackSixes::RUN, PackSixes::RUN],
    screened_encoder: |_| None,
    truncation: |_, _| None,
    blocks: None,
};

/// The kernels of each [`Level`] in turn, slowest first.
static LEVELS: &[Kernels] = &[
    Kernels { level: Level::Scalar, name: "scalar", ..PORTABLE },
    PORTABLE,
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    neon::KERNELS,
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    x86::loops::KERNELS,
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    Kernels {
        level: Level::Avx512,
        name: "avx512",
        is_available: x86::has_avx512,
        ..x86::loops::KERNELS
    },
];

/// An index into [`LEVELS`], once a level is chosen.
static CHOSEN: AtomicU8 = AtomicU8::new(u8::MAX);

impl Level {
    /// The level that copies and loops use. It is chosen without a lock, which a fork could leave
    /// held.
    #[inline]
    pub fn current() -> Result<Self> {
        match LEVELS.get(usize::from(CHOSEN.load(Ordering::Relaxed))) {
            Some(kernels) => Ok(kernels.level),
            None => Self::choose_by_setting(),
        }
    }

    #[cold]
    #[inline(never)]
    fn choose_by_setting() -> Result<Self> {
        let setting = std::env::var_os(SETTING).unwrap_or_default();
        let level = Self::choose(&setting.to_string_lossy())?;
        CHOSEN.store(level as u8, Ordering::Relaxed);
        Ok(level)
    }

    /// [`Level::current`] for callers that cannot fail, and so pass over an invalid setting.
    #[inline]
    pub fn current_or_portable() -> Self {
        Self::current().unwrap_or(Self::Portable)
    }

    /// Calls `work` from a function that is compiled for this level. Only code that is inlined
    /// into that function gains by it. If `work` captures just one or two references, they become
    /// arguments, and the optimiser knows that nothing aliases them.
    #[inline(always)]
    pub fn call<T>(self, work: impl FnOnce() -> T) -> T {
        self.call_with_vectors::<true, T>(
            #[inline(always)]
            move |_| work(),
        )
    }

    /// [`call`](Self::call) for work that gains too little from AVX-512 to be compiled for it as well.
    #[inline(always)]
    pub fn call_without_avx512<T>(self, work: impl FnOnce() -> T) -> T {
        self.call_with_vectors::<false, T>(
            #[inline(always)]
            move |_| work(),
        )
    }

    /// [`call`](Self::call) for work that needs to know which instructions it may use.
    #[inline(always)]
    pub fn call_with_vectors<const HAS_AVX512: bool, T>(
        self,
        work: impl FnOnce(Vectors) -> T,
    ) -> T {
        #[inline(never)]
        fn plainly<T>(work: impl FnOnce(Vectors) -> T) -> T {
            work(Vectors::Portable)
        }
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if HAS_AVX512 && self == Self::Avx512 {
            return x86::levels::call_with_avx512(work);
        } else if matches!(self, Self::Avx2 | Self::Avx512) {
            return x86::levels::call_with_avx2(work);
        }
        plainly(work)
    }

    /// The level that `setting` names, or the fastest if it is empty.
    #[cold]
    pub(super) fn choose(setting: &str) -> Result<Self> {
        let name = |level: Self| level.kernels().name;
        let suits = |level: &Self| setting.is_empty() || name(*level).eq_ignore_ascii_case(setting);
        let Some(level) = Self::available().rfind(suits) else {
            let names = Self::available().map(name).collect::<Vec<_>>().join(", ");
            let got = Quoted(setting);
            bail!(Argument, "{SETTING} must be one of {names} on this machine, got {got}");
        };
        Ok(level)
    }

    /// The levels that this processor can run, slowest first.
    pub fn available() -> impl DoubleEndedIterator<Item = Self> {
        LEVELS.iter().filter(|kernels| (kernels.is_available)()).map(|kernels| kernels.level)
    }

    #[inline]
    pub(super) fn kernels(self) -> &'static Kernels {
        &LEVELS[self as usize]
    }

    /// The loop of `B` for this level.
    pub(super) fn compile<B: Body>(self) -> Loop {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 | Self::Avx512 => x86::loops::with_avx2::<B>,
            _ => B::RUN,
        }
    }

    /// The loop of `B` with a screen in it, for a source of floats or else of integers, if this
    /// level has such loops.
    pub(super) fn compile_screened<B: Body, const FLOATS: bool>(self) -> Option<ScreenedLoop> {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 | Self::Avx512 => Some(x86::loops::screened_with_avx2::<B, FLOATS>),
            _ => None,
        }
    }
}

/// Other processors keep the thread's floating-point mode, and prefetch nothing.
#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod other {
    pub struct DefaultFloatMode;

    impl DefaultFloatMode {
        pub fn enter() -> Self {
            Self
        }
    }

    pub fn prefetch_line(_: *const u8) {}
}
