//! The `dtype=` of a function that takes many arrays: one dtype for all, or a mapping.

use dlferry::{DType, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyString};

use crate::value_error;

#[derive(Clone)]
pub(crate) enum Casts {
    All(DType),
    Mapped(Vec<(Key, DType)>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Key {
    /// One of the names in [`KINDS`].
    Kind(&'static str),
    Exactly(DType),
}

type Kind = (&'static str, fn(DType) -> bool);

/// The names that stand for many dtypes, each with the test for those dtypes.
const KINDS: [Kind; 3] =
    [("float", DType::is_float), ("int", DType::is_integer), ("complex", DType::is_complex)];

fn kind_of(dtype: DType) -> Option<&'static str> {
    KINDS.iter().find(|(_, includes)| includes(dtype)).map(|kind| kind.0)
}

impl Casts {
    /// The dtype that an array of `from` is to get, if there is a rule for it.
    pub(crate) fn of(&self, from: DType) -> Option<DType> {
        let rules = match self {
            Self::All(dtype) => return Some(*dtype),
            Self::Mapped(rules) => rules,
        };
        let find = |key| rules.iter().find(|rule| rule.0 == key).map(|rule| rule.1);
        find(Key::Exactly(from)).or_else(|| find(Key::Kind(kind_of(from)?)))
    }

    /// [`of`](Self::of) for a tensor of a checkpoint. One with no axes is a counter or a setting,
    /// such as an optimiser's step, so it is cast only by a rule that names its dtype.
    pub(crate) fn of_stored(&self, tensor: &Tensor) -> Option<DType> {
        let exactly = Key::Exactly(tensor.dtype());
        let is_named =
            matches!(self, Self::Mapped(rules) if rules.iter().any(|it| it.0 == exactly));
        self.of(tensor.dtype()).filter(|_| tensor.ndim() > 0 || is_named)
    }

    /// Whether a tensor of a checkpoint keeps its dtype only because it has no axes.
    pub(crate) fn spares(&self, tensor: &Tensor) -> bool {
        self.of_stored(tensor).is_none()
            && self.of(tensor.dtype()).is_some_and(|to| to != tensor.dtype())
    }

    /// Refuses one dtype for arrays of both integers and floats. Integers such as token ids are
    /// almost never meant to be cast along with the floats.
    ///
    /// Each dtype comes with whether a rule for its kind would reach the array.
    pub(crate) fn expect_one_kind(
        &self,
        dtypes: impl IntoIterator<Item = (DType, bool)>,
    ) -> PyResult<()> {
        let Self::All(to) = self else { return Ok(()) };
        let (integers, others): (Vec<_>, Vec<_>) = (dtypes.into_iter())
            .filter(|(dtype, _)| kind_of(*dtype).is_some())
            .partition(|(dtype, _)| dtype.is_integer());
        let example = |of: &[(DType, bool)]| of.iter().find(|it| it.1).or(of.first()).copied();
        let (Some(integer), Some(other)) = (example(&integers), example(&others)) else {
            return Ok(());
        };
        let key = |(dtype, is_reached): (DType, bool)| match kind_of(dtype) {
            Some(kind) if is_reached => kind.to_owned(),
            _ => dtype.to_string(),
        };
        let pair = if to.is_integer() { [integer, other] } else { [other, integer] };
        let [first, second] = pair.map(key);
        let verb = if integer.1 && other.1 { "would cast" } else { "covers" };
        Err(value_error(format_args!(
            "dtype=\"{to}\" {verb} both integers ({}) and floats ({}); write \
             dtype={{\"{first}\": \"{to}\"}} to cast one kind, and add \"{second}\": \"{to}\" to \
             cast both",
            integer.0, other.0
        )))
    }
}

impl Key {
    fn parse(key: &Bound<'_, PyAny>) -> PyResult<Self> {
        match KINDS.iter().find(|kind| key.cast::<PyString>().is_ok_and(|name| name == kind.0)) {
            Some(kind) => Ok(Self::Kind(kind.0)),
            None => key.extract().map(Self::Exactly).inspect_err(|error: &PyErr| {
                let note = r#"a key of dtype= is a dtype, or one of "float", "int" and "complex""#;
                // The error stands without its note.
                let _ = error.add_note(key.py(), note);
            }),
        }
    }
}

impl FromPyObject<'_, '_> for Casts {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // Asking whether an object is a `Mapping` is slow, so most dtypes are ruled out first.
        let may_map = !object.is_instance_of::<PyString>()
            && object.hasattr(pyo3::intern!(object.py(), "items"))?;
        let Some(mapping) = may_map.then(|| object.cast::<PyMapping>().ok()).flatten() else {
            return object.extract().map(Self::All);
        };
        let mut rules: Vec<(Key, DType)> = Vec::new();
        for item in mapping.items()? {
            let (name, to): (Bound<'_, PyAny>, DType) = item.extract()?;
            let key = Key::parse(&name)?;
            if let Some((_, other)) = rules.iter().find(|rule| rule.0 == key && rule.1 != to) {
                return Err(value_error(format_args!(
                    "dtype= maps {name} to both {other} and {to}; remove one"
                )));
            }
            rules.push((key, to));
        }
        Ok(Self::Mapped(rules))
    }
}
