//! Types that go around another argument type, and change how it is taken.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, DerefMut};

#[cfg(feature = "experimental-inspect")]
use pyo3::inspect::PyStaticExpr;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyString};

use super::frameworks::torch::ignoring_autograd;
use super::interp::values::{about_item, qualified_name};
#[cfg(feature = "experimental-inspect")]
use super::typing::hints::collection;
use crate::error::{abridged, bail};
use crate::view::{Lend, LendMut};
use crate::{View, ViewMut};

/// An argument that also takes PyTorch tensors which require grad or have a tangent.
///
/// Autograd does not see the call, as under `torch.no_grad()`. That suits a function through which no
/// gradient should flow, such as a metric or NMS. It goes around any argument type, and covers every
/// tensor in that.
///
/// ```no_run
/// use dlferry::{Zip, prelude::*, python::NoGrad};
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn count_above(scores: NoGrad<TensorRef<'_, f32>>, limit: f32) -> PyResult<usize> {
///     Ok(Zip::new(&scores)?.reduce(0, |score| usize::from(score > limit), |a, b| a + b))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct NoGrad<A>(pub A);

/// A `Vec`, `HashMap` or `BTreeMap` of arguments, whose errors name the index or the key.
///
/// A `Vec` takes any iterable but a string or a mapping, and a map takes any mapping.
///
/// ```no_run
/// use std::collections::BTreeMap;
///
/// use dlferry::{prelude::*, python::Items};
/// use pyo3::prelude::*;
///
/// #[pyfunction]
/// fn count_weights(state: Items<BTreeMap<String, TensorRef<'_, f32>>>) -> usize {
///     state.values().map(|weights| weights.len()).sum()
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Items<C>(pub C);

macro_rules! stand_for_contents {
    ($($wrapper:ident)*) => {$(
        impl<A> Deref for $wrapper<A> {
            type Target = A;

            fn deref(&self) -> &A {
                &self.0
            }
        }

        impl<A> DerefMut for $wrapper<A> {
            fn deref_mut(&mut self) -> &mut A {
                &mut self.0
            }
        }
    )*};
}
stand_for_contents!(NoGrad Items);

impl<'a, 'py, A: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for NoGrad<A> {
    type Error = A::Error;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = A::INPUT_TYPE;

    #[inline]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> Result<Self, A::Error> {
        ignoring_autograd(|| A::extract(object)).map(Self)
    }
}

/// The object that the caller passed.
impl<'py, A: AsRef<Bound<'py, PyAny>>> AsRef<Bound<'py, PyAny>> for NoGrad<A> {
    fn as_ref(&self) -> &Bound<'py, PyAny> {
        self.0.as_ref()
    }
}

impl<A: Lend> Lend for NoGrad<A> {
    type Element = A::Element;
    type Rank = A::Rank;

    #[inline]
    fn lend(&self) -> View<'_, A::Element, A::Rank> {
        self.0.lend()
    }
}

impl<A: LendMut> LendMut for NoGrad<A> {
    #[inline]
    fn lend_mut(&mut self) -> ViewMut<'_, A::Element, A::Rank> {
        self.0.lend_mut()
    }
}

impl<'py, A: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Items<Vec<A>> {
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = collection!("Iterable", A::INPUT_TYPE);

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        // Iterating over these would give characters or keys.
        if object.is_instance_of::<PyString>() || object.cast::<PyMapping>().is_ok() {
            let got = qualified_name(&object.get_type());
            bail!(NotATensor, "expected a list or another iterable of items, got {got}");
        }
        let extract = |(index, item): (usize, PyResult<Bound<'py, PyAny>>)| {
            py.check_signals()?;
            item?
                .extract::<A>()
                .map_err(|error| about_item(py, &format!("[{index}]"), error.into()))
        };
        object.try_iter()?.enumerate().map(extract).collect::<PyResult<_>>().map(Self)
    }
}

impl<'py, K, A, S> FromPyObject<'_, 'py> for Items<HashMap<K, A, S>>
where
    K: FromPyObjectOwned<'py> + Eq + Hash,
    A: FromPyObjectOwned<'py>,
    S: BuildHasher + Default,
{
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = collection!("Mapping", K::INPUT_TYPE, A::INPUT_TYPE);

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        entries::<K, A, _>(&object).map(Self)
    }
}

impl<'py, K, A> FromPyObject<'_, 'py> for Items<BTreeMap<K, A>>
where
    K: FromPyObjectOwned<'py> + Ord,
    A: FromPyObjectOwned<'py>,
{
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const INPUT_TYPE: PyStaticExpr = collection!("Mapping", K::INPUT_TYPE, A::INPUT_TYPE);

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        entries::<K, A, _>(&object).map(Self)
    }
}

fn entries<'py, K: FromPyObjectOwned<'py>, A: FromPyObjectOwned<'py>, C: FromIterator<(K, A)>>(
    object: &Bound<'py, PyAny>,
) -> PyResult<C> {
    let Ok(mapping) = object.cast::<PyMapping>() else {
        let got = qualified_name(&object.get_type());
        bail!(NotATensor, "expected a dict or another mapping, got {got}");
    };
    let extract = |entry: Bound<'py, PyAny>| {
        let (key, value): (Bound<'py, PyAny>, Bound<'py, PyAny>) = entry.extract()?;
        let named = |error| about_item(key.py(), &abridged(format_args!("[{key:?}]")), error);
        Ok((
            key.extract::<K>().map_err(|error| named(error.into()))?,
            value.extract::<A>().map_err(|error| named(error.into()))?,
        ))
    };
    // A list of its own, since taking an item can run Python code that changes the mapping.
    mapping.items()?.iter().map(extract).collect()
}
