//! The frameworks, each described in one file by a [`Spec`].

pub(super) mod accepts;
mod arrow;
mod cupy;
mod jax;
mod mlx;
pub(super) mod numpy;
pub(super) mod pil;
mod private;
pub(super) mod spec;
mod tensorflow;
pub(super) mod torch;

use std::str::FromStr;

use crate::error::{Error, error};
use spec::Spec;

/// A Python framework that tensors can be returned to.
///
/// It parses from the names that `dlferry.convert` takes: `numpy`, `torch`, `jax`,
/// `pyarrow`, `tensorflow`, `mlx` and `cupy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Framework {
    /// A `numpy.ndarray`. Dtypes that NumPy lacks need the `ml_dtypes` package.
    NumPy,
    /// A `torch.Tensor`.
    Torch,
    /// A `jax.Array`.
    Jax,
    /// A `pyarrow.Tensor`.
    PyArrow,
    /// A `tensorflow.Tensor`.
    TensorFlow,
    /// An `mlx.core.array`.
    Mlx,
    /// A `cupy.ndarray`.
    CuPy,
}

/// In the order of the enum, which is also the order in which they are asked about an unknown type.
pub(super) const ALL: &[(Framework, &Spec)] = &[
    (Framework::NumPy, &numpy::SPEC),
    (Framework::Torch, &torch::SPEC),
    (Framework::Jax, &jax::SPEC),
    (Framework::PyArrow, &arrow::SPEC),
    (Framework::TensorFlow, &tensorflow::SPEC),
    (Framework::Mlx, &mlx::SPEC),
    (Framework::CuPy, &cupy::SPEC),
];

const _: () = {
    let mut index = 0;
    while index < ALL.len() {
        assert!(ALL[index].0 as usize == index, "the list must be in the order of the enum");
        index += 1;
    }
};

impl Framework {
    #[inline]
    pub(super) fn spec(self) -> &'static Spec {
        ALL[self as usize].1
    }

    #[cold]
    fn from_loose_name(text: &str) -> Result<Self, Error> {
        let is_it = |name: &&str| name.eq_ignore_ascii_case(text.trim());
        let found =
            ALL.iter().find(|(_, spec)| is_it(&spec.name) || spec.aliases.iter().any(is_it));
        found.map(|(framework, _)| *framework).ok_or_else(|| {
            let names: Vec<_> = ALL.iter().map(|(_, spec)| spec.name).collect();
            error!(Argument, "unknown framework {text:?}; valid names are {}", names.join(", "))
        })
    }
}

/// Ignores case and surrounding space, and takes the usual short names too.
impl FromStr for Framework {
    type Err = Error;

    #[inline]
    fn from_str(text: &str) -> Result<Self, Error> {
        let exact = ALL.iter().find(|(_, spec)| spec.name == text);
        exact.map_or_else(|| Self::from_loose_name(text), |(framework, _)| Ok(*framework))
    }
}
