//! Who may touch memory now.
//!
//! Rust's references promise that nobody writes what another reads. A tensor cannot keep
//! that promise by its type: clones share memory, and two Python objects, even of different
//! frameworks, can cover the same bytes. So every view registers the *addresses* that it
//! reaches, and a view that conflicts with a live one is refused.
//!
//! Only Rust code that goes through this library is tracked. Foreign code must not write,
//! resize or free memory while Rust borrows it, nor read it while Rust writes. Two mappings
//! of the same pages at different addresses are not recognised as the same memory.
//!
//! A claim must be stored with whatever keeps its memory alive, and dropped first. Then
//! forgetting a claim leaks its memory too, so that the addresses are never used again.

pub(crate) mod abi;
mod ledger;
#[cfg(all(test, dlferry_loom))]
mod model;
mod overlap;
mod regions;
mod registry;
pub(crate) mod table;
pub(crate) mod watch;

use crate::error::{Error, Result, error};
use crate::layout::Extent;
pub(crate) use abi::Pattern;
use abi::Table;
pub(crate) use overlap::{Footprint, Region, overlaps_itself};
pub(crate) use regions::RegionMap;

/// What a borrow may do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    #[inline(always)]
    pub(crate) fn of(write: bool) -> Self {
        if write { Self::Write } else { Self::Read }
    }

    #[inline]
    fn excludes(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }

    /// The kinds of borrow that this kind conflicts with.
    #[inline]
    fn conflicts(self) -> impl Iterator<Item = Self> {
        [Self::Write, Self::Read].into_iter().filter(move |held| held.excludes(self))
    }
}

/// A registered borrow, which ends when dropped. Empty tensors need no entry.
pub(crate) struct Claim(Option<(&'static Table, usize)>);

impl Claim {
    /// Registers a borrow of the measured layout whose first element is at `address`.
    #[inline(always)]
    pub(crate) fn new(
        address: usize,
        (shape, strides): (&[usize], &[isize]),
        item_bits: usize,
        extent: Extent,
        access: Access,
    ) -> Result<Self> {
        let start = address - extent.before;
        let region = Region { start, end: start + extent.span, pattern: None };
        if extent.span == 0 {
            Ok(Self(None))
        } else if extent.contiguous {
            Self::register(region, access)
        } else {
            Self::strided(region, shape, strides, item_bits, access)
        }
    }

    #[inline(never)]
    fn strided(
        hull: Region<'_>,
        shape: &[usize],
        strides: &[isize],
        item_bits: usize,
        access: Access,
    ) -> Result<Self> {
        if access == Access::Write && overlaps_itself(shape, strides) {
            return Err(error!(
                Layout,
                "cannot write to a tensor that may overlap itself, as a broadcast or expanded \
                 one does (shape {shape:?}, strides {strides:?}); write to a copy"
            ));
        }
        let pattern = Pattern::of(shape, strides, item_bits);
        Self::register(Region { pattern: pattern.as_ref(), ..hull }, access)
    }

    #[inline(always)]
    fn register(region: Region<'_>, access: Access) -> Result<Self> {
        Ok(Self(Some(table::acquire(region, access).ok_or_else(|| conflict(access))?)))
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        if let Some((table, token)) = self.0 {
            (table.release)(token);
        }
    }
}

#[cold]
fn conflict(access: Access) -> Error {
    let (wanted, held) = match access {
        Access::Read => ("reading", "writing"),
        Access::Write => ("writing", "reading or writing"),
    };
    error!(
        Borrowed,
        "cannot borrow a tensor for {wanted}: it overlaps memory that is already borrowed for \
         {held}, perhaps by another argument; pass a copy"
    )
}
