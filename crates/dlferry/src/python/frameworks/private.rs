//! The rule for using another project's private names.
//!
//! A wheel outlives the releases of PyTorch and JAX that it was built beside. So each framework's
//! private names are listed in its `private.rs`, and nowhere else. A name is used only in the
//! releases that it was tested on, and every use has a public fallback that is only slower.
//! `DLFERRY_PRIVATE_APIS=0` makes every use take its fallback.

use std::ops::RangeInclusive;

use pyo3::prelude::*;

use super::spec::{Object, Release, Spec};

/// A private name, the releases that it was tested on, and what is done without it.
pub(crate) type Row = (&'static str, RangeInclusive<Release>, &'static str);

/// One framework's private names.
pub(crate) struct PrivateNames {
    pub framework: &'static Spec,
    pub rows: &'static [Row],
}

impl PrivateNames {
    /// Whether the switch is on, and the installed release is one that `name` was tested on.
    pub(crate) fn allows(&self, py: Python<'_>, name: &str) -> bool {
        let row = self.rows.iter().find(|row| row.0 == name);
        debug_assert!(row.is_some(), "{name} is not in the table of private names");
        let is_on = std::env::var_os("DLFERRY_PRIVATE_APIS").is_none_or(|value| value != "0");
        let release = self.framework.release(py);
        is_on && row.zip(release).is_some_and(|((_, tested, _), release)| tested.contains(&release))
    }

    /// The object of a dotted name, if that is allowed and present. This is slow, so keep the result.
    pub(crate) fn lookup<'py>(&self, py: Python<'py>, name: &str) -> Option<Object<'py>> {
        if !self.allows(py, name) {
            return None;
        }
        py.import("pkgutil").ok()?.call_method1("resolve_name", (name,)).ok()
    }
}
