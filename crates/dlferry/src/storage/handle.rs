//! The handle, and the count of its clones.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering, fence};

use super::nesting;

/// Two words that mean something to one kind of owner.
pub(crate) type Context = [*mut c_void; 2];

/// What can be done to one kind of owner, from any thread.
pub(crate) struct OwnerKind {
    /// Gives the memory back. It may be called once, with the context of a storage of this kind.
    pub release: unsafe fn(Context),
    /// Tells the owner that Rust wrote to the memory. The storage must be of this kind.
    pub written: Option<unsafe fn(&Storage)>,
    /// Whether `release` can lead to the release of another storage.
    pub nests: bool,
    /// Whether `release` runs a destructor that we know nothing about.
    pub opaque: bool,
    /// Whether nothing but the storage's handles can reach the memory.
    pub private: bool,
}

/// A shared handle that keeps memory alive.
///
/// Most tensors are never cloned, so the counter is only allocated by the first clone.
pub(crate) struct Storage {
    handles: AtomicPtr<AtomicUsize>,
    context: Context,
    kind: &'static OwnerKind,
}

// SAFETY: `Storage::new` requires an owner whose functions work on any thread.
unsafe impl Send for Storage {}
// SAFETY: the owner's functions work on any thread, and the counter is atomic.
unsafe impl Sync for Storage {}

impl Storage {
    /// # Safety
    /// `kind`'s functions must be sound to call with `context` on any thread: `written`
    /// any number of times, then `release` once.
    #[inline]
    pub(crate) unsafe fn new(context: Context, kind: &'static OwnerKind) -> Self {
        Self { handles: AtomicPtr::new(null_mut()), context, kind }
    }

    /// Whether no count of handles has been allocated, as the first clone would have done.
    #[inline(always)]
    pub(crate) fn was_never_cloned(&self) -> bool {
        self.handles.load(Ordering::Acquire).is_null()
    }

    /// Takes `owner`, and returns where it now rests. It stays there, untouched, until the
    /// last handle is dropped.
    pub(crate) fn from_owner<O: Send + 'static>(owner: O) -> (Self, *mut O) {
        Self::boxing::<O, false>(owner)
    }

    /// Takes an owner that shares its memory with nobody, and returns where it now rests.
    pub(crate) fn from_sole_owner<O: Send + 'static>(owner: O) -> (Self, *mut O) {
        Self::boxing::<O, true>(owner)
    }

    fn boxing<O: Send + 'static, const PRIVATE: bool>(owner: O) -> (Self, *mut O) {
        /// # Safety
        /// The context must be the one made below, and never be used again.
        unsafe fn release<O>([owner, _]: Context) {
            // SAFETY: the first word is the box made below, and this is its only release.
            drop(unsafe { Box::from_raw(owner.cast::<O>()) });
        }
        let owner = Box::into_raw(Box::new(owner));
        let kind = &const {
            OwnerKind {
                release: release::<O>,
                written: None,
                nests: true,
                opaque: true,
                private: PRIVATE,
            }
        };
        // SAFETY: `O` may be dropped on any thread and at any time.
        (unsafe { Self::new([owner.cast(), null_mut()], kind) }, owner)
    }

    /// Takes a vector's buffer, and returns the address of its first element.
    pub(crate) fn from_vec<T: Copy + Send>(values: Vec<T>) -> (Self, *mut T) {
        /// # Safety
        /// The context must be the one made below, and never be used again.
        unsafe fn release<T>([buffer, capacity]: Context) {
            // SAFETY: these are the parts of the vector below, whose elements need no drop.
            drop(unsafe { Vec::from_raw_parts(buffer.cast::<T>(), 0, capacity.addr()) });
        }
        let mut values = ManuallyDrop::new(values);
        let buffer = values.as_mut_ptr();
        let context = [buffer.cast(), ptr::without_provenance_mut(values.capacity())];
        let kind = &const {
            OwnerKind {
                release: release::<T>,
                written: None,
                nests: false,
                opaque: false,
                private: true,
            }
        };
        // SAFETY: a buffer may be freed on any thread.
        (unsafe { Self::new(context, kind) }, buffer)
    }

    /// Tells the owner that Rust wrote to the memory.
    #[inline]
    pub(crate) fn mark_written(&self) {
        if let Some(written) = self.kind.written {
            // SAFETY: the function belongs to this storage's kind, and this handle keeps the owner alive.
            unsafe { written(self) }
        }
    }

    #[inline]
    pub(crate) fn is_opaque(&self) -> bool {
        self.kind.opaque
    }

    /// Whether the owner is anything but one of our own allocations or a `Vec`.
    #[inline]
    pub(crate) fn has_foreign_owner(&self) -> bool {
        self.kind.nests
    }

    #[inline]
    pub(crate) fn context(&self) -> Context {
        self.context
    }

    #[inline]
    pub(crate) fn is_of_kind(&self, kind: &'static OwnerKind) -> bool {
        ptr::eq(self.kind, kind)
    }

    /// Whether the owner wants to hear of writes.
    #[inline]
    pub(crate) fn is_watched_by_owner(&self) -> bool {
        self.kind.written.is_some()
    }

    /// Whether there is no other handle.
    #[inline]
    pub(crate) fn is_sole_handle(&self) -> bool {
        // SAFETY: the counter lives as long as any handle.
        let count = unsafe { self.handles.load(Ordering::Acquire).as_ref() };
        count.is_none_or(|count| count.load(Ordering::Acquire) == 1)
    }

    /// Whether this handle is the only way to the memory.
    pub(crate) fn is_private(&self) -> bool {
        self.layers().all(|layer| layer.kind.private && layer.is_sole_handle())
    }

    #[cold]
    fn start_counting(&self) -> *mut AtomicUsize {
        let fresh = Box::into_raw(Box::new(AtomicUsize::new(1)));
        match self.handles.compare_exchange(null_mut(), fresh, Ordering::AcqRel, Ordering::Acquire)
        {
            Ok(_) => fresh,
            Err(winner) => {
                // SAFETY: another thread's counter won, so nobody has seen `fresh`.
                drop(unsafe { Box::from_raw(fresh) });
                winner
            }
        }
    }
}

impl Clone for Storage {
    #[inline]
    fn clone(&self) -> Self {
        let mut handles = self.handles.load(Ordering::Acquire);
        if handles.is_null() {
            handles = self.start_counting();
        }
        // SAFETY: the counter lives as long as any handle. It has 64 bits, so leaked clones
        // cannot wrap it.
        unsafe { &*handles }.fetch_add(1, Ordering::Relaxed);
        Self { handles: AtomicPtr::new(handles), ..*self }
    }
}

impl Drop for Storage {
    /// Passes its fields by value, so that whatever holds it can stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        let [first, second] = self.context;
        // SAFETY: these are the fields of a handle that is being dropped.
        unsafe { drop_handle(*self.handles.get_mut(), first, second, self.kind) }
    }
}

/// # Safety
/// The arguments must be the fields of a handle, which this consumes.
#[inline(never)]
unsafe fn drop_handle(
    handles: *mut AtomicUsize,
    first: *mut c_void,
    second: *mut c_void,
    kind: &OwnerKind,
) {
    if !handles.is_null() {
        // SAFETY: the counter lives as long as any handle.
        if unsafe { &*handles }.fetch_sub(1, Ordering::Release) != 1 {
            return;
        }
        fence(Ordering::Acquire);
        // SAFETY: this was the last handle, so nothing else points to the counter.
        drop(unsafe { Box::from_raw(handles) });
    }
    let release = Release(kind.release, [first, second]);
    if kind.nests { nesting::run(release) } else { release.run() }
}

/// The release of an owner whose last handle has gone. Only [`drop_handle`] makes one.
pub(super) struct Release(unsafe fn(Context), Context);

impl Release {
    #[inline(always)]
    pub(super) fn run(self) {
        // SAFETY: `Storage::new` requires that the function can be called once with this context.
        // This consumes the only value that can make that call.
        unsafe { (self.0)(self.1) }
    }
}
