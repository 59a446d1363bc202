//! The Python types of arguments and results. None names PyTorch or JAX, which may not be installed,
//! and take a type checker long to read.

use std::marker::PhantomData;

use pyo3::inspect::{PyClassNameStaticExpr, PyStaticExpr as Hint};
use pyo3::{type_hint_identifier as named, type_hint_subscript, type_hint_union};

use super::SupportsDLPack;
use crate::{DType, Element};

pub(crate) const ANY: Hint = named!("typing", "Any");

/// It becomes `Any` in a module that does not export the protocol.
pub(crate) const PROTOCOL: Hint = Hint::PyClass(PyClassNameStaticExpr::new(
    &Hint::Name { id: "SupportsDLPack" },
    SupportsDLPack::_PYO3_INTROSPECTION_ID,
));

const NDARRAY: Hint = named!("numpy.typing", "NDArray");
const OTHERS: Hint = type_hint_union!(PROTOCOL, named!("typing_extensions", "Buffer"));

/// NumPy's own stubs give `__dlpack__` only to arrays of numbers, which leaves out `bool`.
pub(crate) const ARRAY: Hint = type_hint_union!(type_hint_subscript!(NDARRAY, ANY), OTHERS);

pub(crate) const ARRAY_LIKE: Hint = type_hint_union!(named!("numpy.typing", "ArrayLike"), PROTOCOL);

pub(crate) struct Of<T>(PhantomData<T>);

impl<T: Element> Of<T> {
    /// It shows the dtype, which no protocol can state.
    pub(crate) const ARRAY: Hint =
        type_hint_union!(type_hint_subscript!(NDARRAY, named!("numpy", scalar(T::DTYPE))), OTHERS);
}

/// The name of NumPy's scalar type.
const fn scalar(dtype: DType) -> &'static str {
    match dtype {
        DType::BOOL => "bool_",
        DType::INT8 => "int8",
        DType::INT16 => "int16",
        DType::INT32 => "int32",
        DType::INT64 => "int64",
        DType::UINT8 => "uint8",
        DType::UINT16 => "uint16",
        DType::UINT32 => "uint32",
        DType::UINT64 => "uint64",
        DType::FLOAT16 => "float16",
        DType::FLOAT32 => "float32",
        DType::FLOAT64 => "float64",
        DType::COMPLEX64 => "complex64",
        DType::COMPLEX128 => "complex128",
        _ => "generic",
    }
}

/// The generic `collections.abc.$name[...]`.
macro_rules! collection {
    ($name:literal, $($item:expr),+) => {
        pyo3::inspect::PyStaticExpr::Subscript {
            value: &pyo3::type_hint_identifier!("collections.abc", $name),
            slice: &pyo3::inspect::PyStaticExpr::Tuple { elts: &[$($item),+] },
        }
    };
}
pub(crate) use collection;
