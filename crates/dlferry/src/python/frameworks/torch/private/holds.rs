//! Keeping a block of PyTorch's CPU memory alive after PyTorch has freed it.
//!
//! This puts a function of its own in place of the storage's deleter. When PyTorch frees memory that
//! is held, the real deleter is called later, by the last hold. Other extensions do the same, each
//! around the deleter that it finds.
//!
//! That works for the memory of PyTorch's CPU allocator, for memory that it has adopted, as from
//! NumPy or from dlferry, and for a slice of another storage. PyTorch recognises the other kinds by
//! their deleters, which must therefore stay.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyList;

use super::Fields;
use crate::python::frameworks::spec::Object;
use crate::python::interp::owners::{self, Owner};
use crate::python::interp::siblings::shared_value;
use crate::storage::Storage;
use crate::sync::fork_safe_global;

type Deleter = unsafe extern "C" fn(*mut c_void);

/// Memory whose deleter has been replaced, and has not yet been called.
struct Block {
    deleter: Deleter,
    /// One for each hold, and one for PyTorch until it frees the block.
    references: usize,
}

fork_safe_global! {
    /// By the context that the deleter is called with. Slices of one storage have the same context,
    /// and each keeps that storage alive, so it is enough to put off the deleter of one slice.
    fn blocks() -> BTreeMap<usize, Block> = BTreeMap::new();
}

/// Gives up one reference to a block, and frees the block if that was the last.
///
/// # Safety
/// The reference must be the caller's: PyTorch's, when it calls this as a deleter, or a hold's.
unsafe extern "C" fn release(context: *mut c_void) {
    let mut blocks = blocks();
    let Entry::Occupied(mut block) = blocks.entry(context.addr()) else { return };
    block.get_mut().references -= 1;
    if block.get().references == 0 {
        let deleter = block.remove().deleter;
        drop(blocks);
        // SAFETY: nothing uses the block, and this is the one call that PyTorch would have made.
        unsafe { deleter(context) }
    }
}

/// The context of a block, with one of its references.
struct Hold;

impl Owner for Hold {
    unsafe fn release(_: Python<'_>, context: *mut c_void) {
        // SAFETY: a hold is released once, and has one reference to give up.
        unsafe { release(context) }
    }
}

/// Holds a tensor's memory, if its deleter is known to be one that can be replaced. A caller that
/// has made sure that the tensor is on the CPU passes what [`hold_deleters`] gave.
#[inline(always)]
pub(crate) fn hold(tensor: Fields<'_>, others: Option<&HoldDeleters>) -> Option<Storage> {
    let (_, context) = tensor.deleter()?;
    let others = others.map(|others| &others.0[..]).or(tensor.is_surely_on_cpu().then_some(&[]))?;
    let mut blocks = blocks();
    let block = match blocks.entry(context.addr().get()) {
        Entry::Occupied(block) => block.into_mut(),
        Entry::Vacant(slot) => {
            // SAFETY: `release` calls the old deleter once, through the block that is made here. The
            // old value is one of the known deleters, so it is a function of this type.
            let deleter = unsafe {
                let old = tensor.replace_deleter(release as Deleter as *mut c_void, others)?;
                std::mem::transmute::<*mut c_void, Deleter>(old)
            };
            slot.insert(Block { deleter, references: 1 })
        }
    };
    block.references += 1;
    drop(blocks);
    // SAFETY: the reference that was just counted is the storage's to give up.
    Some(unsafe { owners::storage::<Hold>(context) })
}

/// The addresses of the deleters that extensions in this process put in PyTorch's storages.
pub(crate) struct HoldDeleters(Vec<usize>);

/// Lists the deleters of all extensions, and adds this extension's own so that the others can put
/// theirs around it.
pub(crate) fn hold_deleters(py: Python<'_>) -> PyResult<HoldDeleters> {
    let list: Object<'_> =
        shared_value(py, "dlferry.torch_deleters", PyList::empty(py).into_any())?;
    let own = release as Deleter as usize;
    if !list.contains(own)? {
        list.call_method1("append", (own,))?;
    }
    list.extract().map(HoldDeleters)
}
