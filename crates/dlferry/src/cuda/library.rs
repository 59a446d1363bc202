//! Finding NVIDIA's libraries. cudarc panics if one is missing, and can be asked only when it is
//! built to load them itself, which is the user's choice.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use libloading::Library;

/// The first of NVIDIA's libraries with one of these file names that loads. It stays loaded.
pub(super) fn first_of(names: &[&str]) -> Option<ManuallyDrop<Library>> {
    // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
    let library = names.iter().find_map(|name| unsafe { Library::new(*name) }.ok())?;
    Some(ManuallyDrop::new(library))
}
