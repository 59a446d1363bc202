//! Every private name of PyTorch that dlferry uses, by the rule in `frameworks/private.rs`.

use std::ops::RangeInclusive;

use pyo3::prelude::*;

use crate::python::frameworks::private::PrivateNames;
use crate::python::frameworks::spec::{Object, Release};

const TESTED: RangeInclusive<Release> = (2, 6)..=(2, 16);

pub(super) static NAMES: PrivateNames = PrivateNames {
    framework: &super::SPEC,
    rows: &[(FORWARD_AD_LEVEL, TESTED, "call `unpack_dual` on each tensor")],
};

pub(super) const FORWARD_AD_LEVEL: &str = "torch.autograd.forward_ad._current_level";

/// The object of a dotted name in the table. `None` if the switch is off, the release is untested
/// or the name is missing.
pub(super) fn lookup<'py>(py: Python<'py>, name: &str) -> Option<Object<'py>> {
    NAMES.lookup(py, name)
}
