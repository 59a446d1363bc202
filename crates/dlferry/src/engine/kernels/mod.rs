//! The loops that depend on the processor, and the choice between them.

pub(super) mod blocks;
pub(super) mod elementwise;
pub(super) mod float_mode;
#[cfg(all(target_arch = "aarch64", not(miri)))]
mod neon;
pub(super) mod prefetch;
pub(super) mod screen;
pub(super) mod tables;
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86;

use std::sync::atomic::{AtomicU8, Ordering};

use blocks::BlockKernels;
use elementwise::{
    Body, FloatLoops, Loop, PORTABLE_FLOAT_LOOPS, PackFours, PackSixes, UnpackFours, UnpackSixes,
};

use screen::ScreenedLoop;

use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};

/// The environment variable that forces a [`Level`].
const SETTING: &str = "DLFERRY_SIMD";

/// A set of kernels. Only [`Level::available`] hands out those that need processor features,
/// so holding one proves that it can run.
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
}

/// The levels of this build with their names, slowest first.
const LEVELS: &[(Level, &str)] = &[
    (Level::Scalar, "scalar"),
    (Level::Portable, "portable"),
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    (Level::Neon, "neon"),
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    (Level::Avx2, "avx2"),
];

/// An index into [`LEVELS`], once one is chosen.
static CHOSEN: AtomicU8 = AtomicU8::new(u8::MAX);

impl Level {
    /// The level that copies and loops use. It is chosen without a lock, which a fork could leave
    /// held.
    #[inline]
    pub fn current() -> Result<Self> {
        match LEVELS.get(usize::from(CHOSEN.load(Ordering::Relaxed))) {
            Some((level, _)) => Ok(*level),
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
        #[inline(never)]
        fn plainly<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => x86::loops::call_with_avx2(work),
            _ => plainly(work),
        }
    }

    #[cold]
    pub(super) fn choose(setting: &str) -> Result<Self> {
        if setting.is_empty() {
            return Ok(Self::available().next_back().unwrap_or(Self::Portable));
        }
        match Self::available().find(|level| level.name().eq_ignore_ascii_case(setting)) {
            Some(level) => Ok(level),
            None => {
                let names = Self::available().map(Self::name).collect::<Vec<_>>().join(", ");
                let got = Quoted(setting);
                bail!(Argument, "{SETTING} must be one of {names} on this machine, got {got}")
            }
        }
    }

    /// The levels that this processor can run, slowest first.
    pub fn available() -> impl DoubleEndedIterator<Item = Self> {
        LEVELS.iter().map(|(level, _)| *level).filter(|level| match level {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => x86::has_avx2(),
            _ => true,
        })
    }

    fn name(self) -> &'static str {
        LEVELS[self as usize].1
    }

    /// The loop of `B` for this level.
    pub(super) fn compile<B: Body>(self) -> Loop {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => x86::loops::with_avx2::<B>,
            _ => B::run,
        }
    }

    /// The loop of `B` with a screen in it, for a source of floats or else of integers, if this
    /// level has those.
    pub(super) fn compile_screened<B: Body, const FLOATS: bool>(self) -> Option<ScreenedLoop> {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => Some(x86::loops::screened_with_avx2::<B, FLOATS>),
            _ => None,
        }
    }

    /// The level's own loop from `f32` to a small float or a small integer, with a screen in it.
    pub(super) fn screened_from_f32(self, _to: DType) -> Option<ScreenedLoop> {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => x86::loops::screened_from_f32(_to),
            _ => None,
        }
    }

    pub(super) fn float_loops(self) -> &'static FloatLoops {
        match self {
            Self::Scalar | Self::Portable => &PORTABLE_FLOAT_LOOPS,
            #[cfg(all(target_arch = "aarch64", not(miri)))]
            Self::Neon => &neon::FLOAT_LOOPS,
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => &x86::loops::FLOAT_LOOPS,
        }
    }

    /// The loop from `f32` or `f64` to an integer dtype, if this level has one of its own.
    pub(super) fn truncation(self, _from: DType, _to: DType) -> Option<Loop> {
        match self {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => x86::loops::truncation(_from, _to),
            _ => None,
        }
    }

    /// The loops that unpack and pack groups of values that fill whole bytes: two values of
    /// 4 bits, or else four of 6.
    pub(super) fn group_loops(self, width: usize) -> [Loop; 2] {
        match self {
            _ if width == 4 => [self.compile::<UnpackFours>(), self.compile::<PackFours>()],
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => [x86::loops::unpack_sixes, x86::loops::pack_sixes],
            _ => [UnpackSixes::run, PackSixes::run],
        }
    }

    /// The kernels that rearrange bytes in registers, if this level has them.
    pub(super) fn block_kernels(self) -> Option<&'static BlockKernels> {
        match self {
            Self::Scalar | Self::Portable => None,
            #[cfg(all(target_arch = "aarch64", not(miri)))]
            Self::Neon => Some(&neon::BLOCK_KERNELS),
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            Self::Avx2 => Some(&x86::blocks::BLOCK_KERNELS),
        }
    }
}
