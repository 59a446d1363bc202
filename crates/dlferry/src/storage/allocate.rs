//! Our own allocations.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr;

use super::{Context, OwnerKind, Storage};
use crate::error::{Result, error};

/// JAX copies, and TensorFlow aborts, on memory that is aligned to less.
pub(crate) const ALIGNMENT: usize = 64;

/// What fresh memory holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fill {
    Uninit,
    Zeros,
}

static ALLOCATION: OwnerKind =
    OwnerKind { release, written: None, nests: false, opaque: false, private: true };

/// # Safety
/// The context must come from [`Storage::allocate`], and never be used again.
unsafe fn release([block, size]: Context) {
    // SAFETY: `Storage::allocate` made this block with this layout, and this is its only release.
    unsafe { alloc::dealloc(block.cast(), Layout::from_size_align_unchecked(size.addr(), 1)) }
}

impl Storage {
    /// Allocates `bytes` bytes, and returns their aligned address.
    ///
    /// The block is aligned by hand: asking the allocator for it is slower, and rules out
    /// the untouched zero pages that make large `zeros` free.
    #[inline]
    pub(crate) fn allocate(bytes: usize, fill: Fill) -> Result<(Self, *mut u8)> {
        let failed = || error!(OutOfMemory, "cannot allocate {bytes} bytes");
        let size = bytes.saturating_add(ALIGNMENT - 1);
        let layout = Layout::from_size_align(size, 1).map_err(|_| failed())?;
        // SAFETY: the size is not zero.
        let block = unsafe {
            if fill == Fill::Zeros { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) }
        };
        if block.is_null() {
            return Err(failed());
        }
        let data = block.map_addr(|address| address.next_multiple_of(ALIGNMENT));
        advise_huge_pages(data, bytes);
        let context = [block.cast(), ptr::without_provenance_mut(size)];
        // SAFETY: a block may be freed on any thread.
        Ok((unsafe { Self::new(context, &ALLOCATION) }, data))
    }
}

/// Page faults dominate the first write to a large buffer, and huge pages take far fewer.
#[cfg(all(target_os = "linux", not(miri)))]
#[inline]
pub(crate) fn advise_huge_pages(data: *mut u8, bytes: usize) {
    const WORTHWHILE: usize = 4 << 20;
    const PAGE: usize = 4096;
    if bytes >= WORTHWHILE {
        let skipped = data.align_offset(PAGE);
        // SAFETY: this advice changes no contents, whatever the range, and a refusal is harmless.
        unsafe {
            libc::madvise(data.wrapping_add(skipped).cast(), bytes - skipped, libc::MADV_HUGEPAGE)
        };
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
pub(crate) fn advise_huge_pages(_data: *mut u8, _bytes: usize) {}
