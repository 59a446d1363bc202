//! Casts and loops run in the default floating-point mode, whatever the thread's own.
//!
//! A thread may flush subnormals to zero, round another way or trap, as after
//! `torch.set_flush_denormal(True)`, and a pool thread keeps the mode of the one that started it.

#[cfg(all(target_arch = "aarch64", not(miri)))]
pub(crate) use super::neon::DefaultFloatMode;
#[cfg(all(target_arch = "x86_64", not(miri)))]
pub(crate) use super::x86::loops::DefaultFloatMode;

/// Other processors keep the thread's mode.
#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
pub(crate) struct DefaultFloatMode;

#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
impl DefaultFloatMode {
    pub fn enter() -> Self {
        Self
    }
}
