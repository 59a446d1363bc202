//! All that separately built extensions share. Builds made years apart meet here, so nothing in
//! this file may change. A struct with a version may gain fields at its end, under a higher one.

use std::mem::offset_of;

/// The names under which extensions find each other in Python.
pub(crate) mod names {
    use std::ffi::CStr;

    /// The key in the interpreter's private dictionary, and the name of the capsule there, that
    /// lead to the process's one [`Table`](super::Table).
    pub(crate) const BORROW_TABLE: &CStr = c"dlferry.borrow_table";
    /// The key, and the name of the capsule, that lead to the process's one
    /// [`WatchTable`](super::WatchTable).
    pub(crate) const WATCH_TABLE: &CStr = c"dlferry.watch_table";
    /// The module of the Python package that pickles and shares any extension's `Tensor`.
    pub(crate) const PICKLE_MODULE: &str = "dlferry._pickle";
    /// The function in [`PICKLE_MODULE`] that pickles a tensor, given it and a pickle protocol.
    pub(crate) const REDUCE: &str = "reduce";
    /// The function in [`PICKLE_MODULE`] that copies a tensor into shared memory.
    pub(crate) const SHARE: &str = "share";
    /// The function in [`PICKLE_MODULE`] that says whether a tensor is in shared memory.
    pub(crate) const IS_SHARED: &str = "is_shared";
}

/// A layout with more separate axes than this counts its innermost gaps as its own.
pub(super) const PATTERN_AXES: usize = 8;

/// `count` further repeats, `stride` apart.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(super) struct Repeat {
    pub stride: usize,
    pub count: usize,
}

/// Which bytes of a range with gaps are used: runs of `run` bytes, repeated along each of the
/// first `axes` entries of `repeats`, whose strides are in bytes and do not decrease.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct Pattern {
    pub(super) run: usize,
    pub(super) axes: usize,
    pub(super) repeats: [Repeat; PATTERN_AXES],
}

/// The arguments are a region's start, end and pattern, and whether it is for writing.
pub(super) type Query<Reply> = extern "C" fn(usize, usize, Option<&Pattern>, bool) -> Reply;

/// One extension's registry of borrows, as the others call it.
#[repr(C)]
pub(crate) struct Table {
    pub(super) version: u64,
    /// Returns a token, or [`CONFLICT`]. A published table never returns [`REPLACED`].
    pub(super) acquire: Query<usize>,
    pub(super) release: extern "C" fn(token: usize),
    pub(super) welcome: extern "C" fn(Guest),
}

/// The first version of each table, which has all the fields that it has here.
pub(crate) const TABLE_VERSION: u64 = 1;

pub(super) const CONFLICT: usize = usize::MAX;
pub(super) const REPLACED: usize = usize::MAX - 1;

/// A registry that joined while it may have had live borrows, and still answers for them.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Guest(pub Query<GuestReply>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct GuestReply(u32);

impl GuestReply {
    pub(super) const CLEAR: Self = Self(0);
    pub(super) const BLOCKED: Self = Self(1);
    /// Nothing blocks the borrow, and the guest has no borrows left, so it need not be asked again.
    pub(super) const GONE: Self = Self(2);
}

/// The calls through which every extension reaches the process's one list of watched memory. That
/// is memory which PyTorch has been given while Rust can still write to it. A region is passed as
/// its start, its end and its pattern.
#[repr(C)]
pub(crate) struct WatchTable {
    pub version: u64,
    /// How many watches there are. While it is 0, a writer need call nothing.
    pub count: &'static std::sync::atomic::AtomicUsize,
    /// Starts to watch a region, and returns a token. The last argument is a Python function of no
    /// arguments, which this takes a reference to. The thread must be attached.
    pub watch: unsafe extern "C" fn(usize, usize, Option<&Pattern>, *mut std::ffi::c_void) -> usize,
    pub unwatch: extern "C" fn(token: usize),
    pub is_watched: extern "C" fn(usize, usize, Option<&Pattern>) -> bool,
    /// Calls the function of each watch that meets a region: now if the thread is attached.
    pub written: extern "C" fn(usize, usize, Option<&Pattern>),
}

const _: () = {
    assert!(size_of::<WatchTable>() == 48 && offset_of!(WatchTable, version) == 0);
    assert!(offset_of!(WatchTable, count) == 8 && offset_of!(WatchTable, watch) == 16);
    assert!(offset_of!(WatchTable, unwatch) == 24 && offset_of!(WatchTable, is_watched) == 32);
    assert!(offset_of!(WatchTable, written) == 40);
};

// The numbers are those of the first release, written out so that no constant above can move them.
const _: () = {
    assert!(size_of::<Repeat>() == 16);
    assert!(offset_of!(Repeat, stride) == 0 && offset_of!(Repeat, count) == 8);
    assert!(size_of::<Pattern>() == 144 && align_of::<Pattern>() == 8);
    assert!(offset_of!(Pattern, run) == 0 && offset_of!(Pattern, axes) == 8);
    assert!(offset_of!(Pattern, repeats) == 16);
    assert!(size_of::<Table>() == 32 && offset_of!(Table, version) == 0);
    assert!(offset_of!(Table, acquire) == 8 && offset_of!(Table, release) == 16);
    assert!(offset_of!(Table, welcome) == 24);
    assert!(size_of::<Guest>() == 8 && size_of::<GuestReply>() == 4);
    assert!(CONFLICT == 0xffff_ffff_ffff_ffff && REPLACED == 0xffff_ffff_ffff_fffe);
    assert!(GuestReply::CLEAR.0 == 0 && GuestReply::BLOCKED.0 == 1 && GuestReply::GONE.0 == 2);
};

#[cfg(test)]
mod tests {
    use super::names::*;

    #[test]
    fn the_names_are_those_that_released_extensions_use() {
        assert_eq!(BORROW_TABLE, c"dlferry.borrow_table");
        assert_eq!(WATCH_TABLE, c"dlferry.watch_table");
        assert_eq!([PICKLE_MODULE, REDUCE, SHARE], ["dlferry._pickle", "reduce", "share"]);
        assert_eq!(IS_SHARED, "is_shared");
    }
}
